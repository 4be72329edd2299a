"""Formatting an evaluation's tables, for the terminal and the HTML page."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

TableRow = Mapping[str, Any]

HEADINGS = {
    "method": "Method",
    "P": "P",
    "source": "Source",
    "vgg_style": "VGG style ↓",
    "vgg_content": "VGG content ↓",
    "lpips": "LPIPS ↓",
    "clip_style": "CLIP style ↑",
    "clip_content": "CLIP content ↑",
    "toward_target": "Toward target",
    "toward_others": "Toward others",
    "advantage": "Advantage",
    "p": "p",
    "artists_ahead": "Artists ahead",
    "target_first": "Target first",
    "concepts": "Concepts",
    "empty_profiles": "Empty profiles",
    "extraction_seconds": "Style extraction (s)",
    "generation_seconds": "An image (s)",
    "hardware": "Hardware",
}
TITLES = {
    "table1": "Style and content (the paper's Table 1)",
    "movement": "Movement toward the target artist",
    "presence": "The presence threshold (the paper's Table 4)",
    "timing": "Time (the paper's Table 2)",
}
_FORMATS = {
    "vgg_style": ".2e",
    "vgg_content": ".2f",
    "lpips": ".3f",
    "clip_style": ".3f",
    "clip_content": ".3f",
    "toward_target": "+.3f",
    "toward_others": "+.3f",
    "advantage": "+.3f",
    "p": ".4f",
    "target_first": ".0%",
    "extraction_seconds": ".1f",
    "generation_seconds": ".1f",
}


def format_cells(rows: Sequence[TableRow], unavailable_metrics: Collection[str]) -> list[dict[str, tuple[str, str]]]:
    """Return each of `rows` as (value, interval) strings by heading. Missing values in `rows` are None."""
    columns = [column for column in HEADINGS if column in rows[0]]
    return [{HEADINGS[column]: _format_cell(row, column, unavailable_metrics) for column in columns} for row in rows]


def _format_cell(row: TableRow, column: str, unavailable_metrics: Collection[str]) -> tuple[str, str]:
    cell_value, low, high = (row.get(column + suffix) for suffix in ("", "_low", "_high"))
    if cell_value is None:
        return "unavailable" if column in unavailable_metrics and row.get("source") == "measured" else "", ""
    if isinstance(cell_value, str):
        return cell_value, ""
    # A published value keeps the paper's precision.
    format_spec = "g" if row.get("source") == "published" and column != "vgg_style" else _FORMATS.get(column, "g")
    return f"{cell_value:{format_spec}}", "" if low is None else f"{low:{format_spec}} to {high:{format_spec}}"


def format_unavailable_reasons(unavailable_metrics: Mapping[str, str]) -> list[str]:
    """Return one sentence per distinct reason in `unavailable_metrics`."""
    metrics_by_reason: dict[str, list[str]] = {}
    for metric, reason in unavailable_metrics.items():
        metrics_by_reason.setdefault(reason, []).append(HEADINGS.get(metric, metric).rstrip(" ↓↑"))
    return [f"Unavailable: {' and '.join(names)}. {reason}" for reason, names in metrics_by_reason.items()]
