"""The map of a dictionary: images where they fit, dots elsewhere, and a URL for each zoomed view."""

from itertools import cycle, product
from typing import NamedTuple

import numpy as np
import pandas as pd
import streamlit as st
from markupsafe import Markup

from dashboards import urls
from dashboards.collection import Collection
from dashboards.components.cards import format_label_with_marks, render_concept_images
from dashboards.markup import render_note, tag
from interp.figures.theme import GREY, PALETTE
from interp.text import format_count

MAX_IMAGE_MARKERS = 70
MAX_DOT_MARKERS = 500
ASPECT_RATIO = 1.8
MAX_ZOOM = 64
MIN_IMAGE_SPACING = 0.058
"""The minimum distance between two images, as a fraction of the map's width."""
_ZOOM_GRID_SHAPE = (6, 4)


class Viewport(NamedTuple):
    """The visible part of the unit square."""

    x: float = 0.5
    y: float = 0.5
    zoom: float = 1

    @classmethod
    def parse(cls, text: str) -> Viewport:
        try:
            x, y, zoom = map(float, text.split("_"))
        except ValueError:
            return cls()
        return cls(x, y, zoom) if -1 <= x <= 2 and -1 <= y <= 2 and 1 < zoom <= MAX_ZOOM else cls()

    def __str__(self) -> str:
        return f"{self.x:.4f}_{self.y:.4f}_{self.zoom:g}" if self.zoom > 1 else ""


def compute_positions(collection: Collection, layout: pd.DataFrame) -> pd.DataFrame:
    """Return the `x` and `y` of each concept in `layout`, scaled to the unit square with a margin."""

    def scale_positions() -> pd.DataFrame:
        points = layout.set_index("concept")[["x", "y"]]
        spans = (points.max() - points.min()).clip(lower=1e-9)
        return (points - points.min()) / spans * [0.92, 0.86] + [0.04, 0.06]

    return collection.get_cached_result("map_positions", scale_positions)


def build_map_url(collection: Collection, layout: pd.DataFrame, concept: int) -> str:
    """Return the URL of the map, centred on `concept` and zoomed to about 100 concepts."""
    x, y = compute_positions(collection, layout).loc[concept]
    return urls.build_url(
        "concepts", view="map", at=str(Viewport(x, y, round(np.sqrt(len(layout) / 100)))), mark=concept
    )


def _select_spaced_points(points: np.ndarray) -> list[int]:
    """Greedily select indices of `points` that are more than `MIN_IMAGE_SPACING` apart, starting at 0."""
    available_mask, selected_indices = np.ones(len(points), bool), list[int]()
    while available_mask.any() and len(selected_indices) < MAX_IMAGE_MARKERS:
        selected_indices.append(int(available_mask.argmax()))
        available_mask &= np.hypot(*((points - points[selected_indices[-1]]) / [1, ASPECT_RATIO]).T) > MIN_IMAGE_SPACING
    return selected_indices


def _render_zoom_links(viewport: Viewport) -> list[Markup]:
    """Return a grid of links behind the markers, so that a click on the background zooms in."""
    centres = product(*((np.arange(cell_count) + 0.5) / cell_count - 0.5 for cell_count in reversed(_ZOOM_GRID_SHAPE)))
    zoomed_viewports = [
        Viewport(viewport.x + x / viewport.zoom, viewport.y + y / viewport.zoom, viewport.zoom * 2) for y, x in centres
    ]
    links = [
        tag("a.zone", href=urls.build_updated_url("concepts", at=str(target)), tabindex="-1")
        for target in zoomed_viewports
    ]
    return links if viewport.zoom * 2 <= MAX_ZOOM else []


def render_concept_map(collection: Collection, layout: pd.DataFrame, concepts: pd.DataFrame) -> Markup:
    """Return the map of `concepts`. Earlier rows have priority for an image marker."""
    viewport, highlighted_concept = Viewport.parse(st.query_params.get("at", "")), urls.get_integer_parameter("mark")
    points = (
        compute_positions(collection, layout).loc[concepts.index] - [viewport.x, viewport.y]
    ) * viewport.zoom + 0.5
    points = points[((points - 0.5).abs() < [0.475, 0.455]).all(axis=1)]
    points = points.iloc[np.argsort(points.index != highlighted_concept, kind="stable")]
    image_indices = _select_spaced_points(points.to_numpy())
    displayed_points = points.iloc[list(dict.fromkeys([*image_indices, *range(min(len(points), MAX_DOT_MARKERS))]))]
    colours = dict(zip(collection.categories.index, cycle(colour for colour in PALETTE if colour != GREY)))
    rows = displayed_points.assign(category=concepts.category[displayed_points.index])
    markers = []
    for index, row in enumerate(rows.itertuples()):
        images = render_concept_images(collection, row.Index, 1) if index < len(image_indices) else []
        element = "a.pin.large" if images else "a.pin"
        if row.Index == highlighted_concept:
            element += ".here"
        style = f"left:{row.x:.1%};top:{row.y:.1%};--tint:{colours.get(row.category, GREY)}"
        markers.append(
            tag(
                element,
                *images,
                tag("span", format_label_with_marks(collection, row.Index)),
                href=urls.build_concept_url(row.Index),
                style=style,
            )
        )
    legend_colours = {name: colours[category] for category, name in collection.categories.name.items()} | {
        "No category": GREY
    }
    legend = (tag("span", name, style=f"--tint:{colour}") for name, colour in legend_colours.items())
    truncation_text = f"The first {len(displayed_points):,} of " if len(displayed_points) < len(points) else ""
    zoom_out_url = urls.build_updated_url("concepts", at=str(viewport._replace(zoom=viewport.zoom / 2)))
    return tag(
        "div",
        render_note(
            f"{truncation_text}{format_count(len(points), 'concept')} in view. ",
            "Similar ones lie together; long distances mean little. ",
            "Click the ground to move closer. ",
            tag("a.stay", "Move away", href=zoom_out_url) if viewport.zoom > 1 else "",
        ),
        tag("div.pan", tag("div.atlas", tag("div.zones.stay", *_render_zoom_links(viewport)), *markers)),
        tag("div.legend", *legend),
    )
