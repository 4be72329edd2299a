"""The colours and layout shared by all figures. The colours are legible on light and dark backgrounds."""

from html import escape
from typing import Any

from interp.text import sanitize_text

ACCENT, BLUE, GREEN, GREY = "#c2693e", "#4a86b8", "#5d9b7b", "#8f8a80"
PALETTE = (ACCENT, BLUE, GREEN, GREY, "#a374b5", "#c9a23f", "#c45f7d", "#52a5ad", "#7d7fc4", "#8b9a46")


def escape_plotly_text(text: str) -> str:
    """Escape `text`, because Plotly interprets HTML tags and links in labels and tooltips."""
    return escape(sanitize_text(text), quote=False)


def build_layout(x_title: str, y_title: str, height: int) -> dict[str, Any]:
    return {
        "xaxis": {"title": x_title},
        "yaxis": {"title": y_title},
        "height": height,
        "margin": {"l": 0, "r": 0, "t": 10, "b": 0},
        "legend": {"orientation": "h", "yanchor": "bottom", "y": 1},
    }
