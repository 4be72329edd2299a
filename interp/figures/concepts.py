"""Figures about one concept."""

import pandas as pd
import plotly.graph_objects as go

from interp.figures.theme import ACCENT, build_layout


def build_histogram_figure(histogram: pd.DataFrame) -> go.Figure:
    """Return a bar chart of `histogram`, a concept's image counts by activation bin."""
    bars = go.Bar(
        x=(histogram.low + histogram.high) / 2,
        y=histogram.n_images,
        customdata=histogram[["low", "high"]],
        hovertemplate="%{y:,} at strength %{customdata[0]:.1f} to %{customdata[1]:.1f}<extra></extra>",
        marker_color=ACCENT,
    )
    return go.Figure(bars, build_layout("Strength (activation)", "Images", height=240) | {"bargap": 0.08})
