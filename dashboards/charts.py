"""Charts, and download buttons for their tables."""

from collections.abc import Callable
from functools import partial

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from interp.tabular.tables import escape_formulas

type TableSource = pd.DataFrame | Callable[[], pd.DataFrame]
"""A function is called only when the download starts."""


def show_chart(figure: go.Figure, table: TableSource, name: str) -> None:
    """Show `figure` with a download of `table`. `name` is the file's stem, and must be unique on the page.

    If a trace's `meta` is "links", clicking a point opens the URL that is its `customdata` or the first item of it.
    """
    figure.layout.dragmode = False  # Drag-to-zoom interferes with scrolling.
    st.plotly_chart(figure, config={"displayModeBar": False}, key=f"chart-{name}")
    show_download_button(table, name)


def show_download_button(table: TableSource, name: str, label: str = "Download the table") -> None:
    """Show a button that downloads `table` as CSV. `name` and `label` must not contain workspace text."""
    st.download_button(
        label,
        partial(encode_csv, table),
        f"{name}.csv",
        "text/csv",
        key=f"download-{name}",
        on_click="ignore",
        type="tertiary",
        icon=":material/download:",
    )


def encode_csv(table: TableSource) -> bytes:
    """Return `table` as CSV, with formulas escaped in every text column and a UTF-8 byte-order mark for Excel."""
    frame = table() if callable(table) else table
    text_columns = [name for name, dtype in frame.dtypes.items() if dtype.kind == "O"]
    return escape_formulas(frame.astype(dict.fromkeys(text_columns, "str"))).to_csv(index=False).encode("utf-8-sig")
