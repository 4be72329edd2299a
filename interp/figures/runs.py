"""Figures about training and labelling."""

from collections.abc import Mapping
from itertools import cycle

import pandas as pd
import plotly.graph_objects as go

from interp.figures.theme import ACCENT, GREY, PALETTE, build_layout, escape_plotly_text

MAX_CURVE_POINTS = 400
_CURVE_AXES = {
    "mse": ("Reconstruction error", {"type": "log"}),
    "dead": ("Unused concepts", {"rangemode": "nonnegative"}),
}


def curves_figure(curves: Mapping[str, pd.DataFrame], measure: str) -> go.Figure:
    """Return a chart of `measure` ("mse" or "dead") by step, with one line for each of `curves`.

    A long run is averaged over windows of steps.
    """
    title, axis = _CURVE_AXES[measure]
    figure = go.Figure(layout=build_layout("Step", title, height=300) | {"showlegend": len(curves) > 1})
    for (name, curve), colour in zip(curves.items(), cycle(PALETTE)):
        points = curve.groupby(curve.index * MAX_CURVE_POINTS // max(len(curve), 1)).mean()
        figure.add_scatter(
            x=points.step,
            y=points[measure],
            name=escape_plotly_text(name),
            mode="lines",
            line={"color": colour, "width": 1.5},
            hovertemplate="%{y:.4~g} at step %{x:,.0f}",
        )
    return figure.update_yaxes(axis)


def build_frontier_figure(sweep: pd.DataFrame, settings: list[str]) -> go.Figure:
    """Return a scatter plot of the finished runs in `sweep`. `settings` are the columns shown in tooltips."""
    runs = sweep.dropna(subset="id").sort_values("r2")
    figure = go.Figure(layout=build_layout("Reconstruction (held-out R²)", "Variety (stable rank)", height=380))
    for name, rows, mode, marker in (
        ("Beaten on both", runs[~runs.frontier], "markers", {"color": GREY, "size": 9}),
        ("Frontier", runs[runs.frontier], "lines+markers", {"color": ACCENT, "size": 10}),
        ("Chosen", runs[runs.chosen], "markers", {"color": ACCENT, "size": 20, "symbol": "circle-open"}),
    ):
        tooltips = [
            ", ".join([row["id"], *(f"{key} {row[key]}" for key in settings)]) for row in rows.to_dict("records")
        ]
        figure.add_scatter(
            x=rows.r2,
            y=rows.stable_rank,
            name=name,
            mode=mode,
            marker=marker,
            line={"color": ACCENT, "width": 1},
            text=list(map(escape_plotly_text, tooltips)),
            hovertemplate="%{text}<br>R² %{x:.3f}, stable rank %{y:.1f}<extra></extra>",
        )
    return figure


def build_scores_figure(score_histogram: pd.DataFrame, weak_threshold: float) -> go.Figure:
    """Return a histogram of `score_histogram` (`n_labels` from `low` to `high`), in grey up to `weak_threshold`."""
    bars = go.Bar(
        x=(score_histogram.low + score_histogram.high) / 2,
        y=score_histogram.n_labels,
        customdata=score_histogram[["low", "high"]],
        hovertemplate="%{y:,} from %{customdata[0]:.2f} to %{customdata[1]:.2f}<extra></extra>",
        marker_color=[GREY if high <= weak_threshold else ACCENT for high in score_histogram.high],
    )
    return go.Figure(bars, build_layout("Score", "Labels", height=260) | {"bargap": 0.08})
