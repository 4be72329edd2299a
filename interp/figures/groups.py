"""Figures about groups of images."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from interp.figures.theme import ACCENT, BLUE, GREEN, GREY, build_layout, escape_plotly_text
from interp.results.data_urls import to_data_url

_MAP_SIZE_PIXELS, _MAX_LABEL_LENGTH, _MAX_LABELS = (950, 440), 24, 80
_THUMBNAIL_SPACING = (0.11, 0.19)
# Artworks and photographs have the colours that the audit gives them.
_KIND_STYLES = {
    "artwork": ("Artists", ACCENT, "circle"),
    "generated": ("Generators", GREEN, "diamond"),
    "photo": ("Photographs", BLUE, "square"),
}


def build_references_figure(references: pd.DataFrame) -> go.Figure:
    """Return a scatter plot of `references`. A group on the diagonal is equally similar to both references."""
    figure = go.Figure(layout=build_layout("Similarity to the artworks", "Similarity to the photographs", height=470))
    for kind, rows in references.groupby("kind"):
        name, colour, symbol = _KIND_STYLES.get(kind, ("Other groups", GREY, "cross"))
        figure.add_scatter(
            x=rows.artwork,
            y=rows.photo,
            name=name,
            mode="markers",
            marker={"color": colour, "symbol": symbol, "size": 10, "opacity": 0.85},
            text=rows.group.map(escape_plotly_text),
            hovertemplate="%{text}<br>artworks %{x:.2f}, photographs %{y:.2f}<extra></extra>",
        )
    cosines = references[["artwork", "photo"]]
    low, high = cosines.min(axis=None) - 0.05, cosines.max(axis=None) + 0.05
    annotation_style = {"xref": "paper", "yref": "paper", "showarrow": False, "font": {"color": GREY}}
    diagonal = {"type": "line", "x0": low, "y0": low, "x1": high, "y1": high, "layer": "below"}
    return figure.update_layout(
        xaxis_range=[low, high],
        yaxis_range=[low, high],
        shapes=[diagonal | {"line": {"color": GREY, "dash": "dot", "width": 1}}],
        annotations=[
            annotation_style | {"text": "↖ nearer the photographs", "x": 0.02, "y": 0.98},
            annotation_style | {"text": "nearer the artworks ↘", "x": 0.98, "y": 0.02},
        ],
    )


def build_group_map_figure(
    points: pd.DataFrame,
    links: pd.Series | None = None,
    is_highlighted: pd.Series | None = None,
    thumbnails: pd.Series | None = None,
) -> go.Figure:
    """Return a map of the groups in `points`. Each links to its URL in `links`; `is_highlighted` ones are emphasised.

    If every point has one of `thumbnails` (WebP), these replace the markers.
    """
    is_highlighted = pd.Series(False, points.index) if is_highlighted is None else is_highlighted
    has_thumbnails = thumbnails is not None and bool(thumbnails.notna().all())
    coordinates = points[["x", "y"]] - points[["x", "y"]].min()
    coordinates /= coordinates.max().clip(lower=1e-9)
    points = points.assign(
        **(_separate_points(coordinates) if has_thumbnails else coordinates), link=links, webp=thumbnails
    )
    points = points.assign(side="top center" if has_thumbnails else _choose_label_positions(points, is_highlighted))
    axes = {"xaxis": {"visible": False, "range": [-0.1, 1.1]}, "yaxis": {"visible": False, "range": [-0.08, 1.14]}}
    has_multiple_kinds, traces = points.kind.nunique() > 1, []
    for kind, rows in points.groupby("kind", observed=True):
        name, colour, symbol = _KIND_STYLES.get(kind, ("Other groups", GREY if has_multiple_kinds else BLUE, "circle"))
        trace = go.Scatter(
            x=rows.x,
            y=rows.y,
            name=name,
            mode="markers+text",
            marker={"color": colour, "symbol": symbol}
            | ({"size": 56, "opacity": 0} if has_thumbnails else {"size": 11}),
            text=rows.group.map(_truncate_label).where(rows.side.notna() & ~is_highlighted[rows.index], ""),
            textposition=rows.side.fillna("top center"),
            textfont_size=12 if has_thumbnails else 11,
            cliponaxis=False,
            hovertext=rows.group.map(escape_plotly_text),
            hoverinfo="text",
            customdata=None if links is None else rows.link,
            meta=None if links is None else "links",
        )
        traces.append(trace)
    ring_marker = {"symbol": "circle-open", "size": 22, "color": ACCENT, "line_width": 2.5}
    highlight_trace = go.Scatter(
        x=points.x[is_highlighted],
        y=points.y[is_highlighted],
        mode="markers+text",
        marker={"size": 56, "opacity": 0} if has_thumbnails else ring_marker,
        text=points.group[is_highlighted].map(_truncate_label),
        textposition="top center",
        textfont={"size": 14, "weight": 600, "color": ACCENT},
        cliponaxis=False,
        hoverinfo="skip",
        showlegend=False,
    )
    image_style = {"xref": "x", "yref": "y", "xanchor": "center", "yanchor": "middle", "sizex": 0.19, "sizey": 0.125}
    images = [
        image_style | {"x": row.x, "y": row.y, "source": to_data_url(row.webp)}
        for row in points.itertuples()
        if has_thumbnails
    ]
    layout_options = {"showlegend": has_multiple_kinds and not has_thumbnails, "images": images}
    return go.Figure([*traces, highlight_trace], build_layout("", "", height=580) | axes | layout_options)


def _separate_points(coordinates: pd.DataFrame) -> pd.DataFrame:
    """Return `coordinates` displaced within the unit square, so that thumbnails and labels do not overlap."""
    spacing = np.array(_THUMBNAIL_SPACING)
    # The jitter separates groups with equal profiles.
    scaled_coordinates = coordinates.to_numpy() / spacing + np.random.default_rng(0).normal(0, 1e-3, coordinates.shape)
    for _ in range(60):
        offsets = scaled_coordinates[:, None] - scaled_coordinates
        distances = np.abs(offsets).max(axis=2, keepdims=True).clip(min=1e-9)
        scaled_coordinates = (
            scaled_coordinates + (offsets / distances * (1 - distances).clip(min=0)).sum(axis=1) / 4
        ).clip(0, 1 / spacing)
    return pd.DataFrame(scaled_coordinates * spacing, coordinates.index, coordinates.columns)


def _truncate_label(name: str) -> str:
    return escape_plotly_text(name if len(name) <= _MAX_LABEL_LENGTH else name[: _MAX_LABEL_LENGTH - 1] + "…")


def _choose_label_positions(points: pd.DataFrame, has_priority: pd.Series) -> pd.Series:
    """Return each label's position, above or below its point, or null if both overlap at `_MAP_SIZE_PIXELS`.

    Points with `has_priority` are always labelled.
    """
    coordinates, names, priority_mask = (
        points[["x", "y"]].to_numpy() * _MAP_SIZE_PIXELS,
        points.group.tolist(),
        has_priority.to_numpy(),
    )
    occupied_boxes = [(x, y, 6.0) for x, y in coordinates.tolist()]
    positions: list[str | None] = [None] * len(points)
    for row in np.argsort(~priority_mask, kind="stable")[:_MAX_LABELS]:
        (x, y), half_width = coordinates[row].tolist(), 3.0 * min(len(names[row]), _MAX_LABEL_LENGTH)
        for position, label_y in (("top center", y + 14), ("bottom center", y - 14)):
            if priority_mask[row] or all(
                abs(x - box_x) > half_width + box_half_width or abs(label_y - box_y) > 12
                for box_x, box_y, box_half_width in occupied_boxes
            ):
                positions[row] = position
                occupied_boxes.append(
                    (x, label_y + 8, 1.3 * half_width) if priority_mask[row] else (x, label_y, half_width)
                )
                break
    return pd.Series(positions, points.index, "str")
