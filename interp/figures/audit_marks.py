"""The building blocks of the audit's and the monitor's charts.

They are Vega-Lite specifications, which the dashboards render interactively and `as_svg` renders without a browser.
Text from a workspace enters them only as data, never as a field name or in an expression.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from interp.figures.svg_rendering import render_svg
from interp.figures.theme import ACCENT, GREY
from interp.text import isolate_direction, sanitize_text

VegaSpec = dict[str, Any]
TEXT_COLOUR = "currentColor"
DEFAULT_WIDTH, ROW_HEIGHT = 470, 19
_SORT_PREFIX_LENGTH = 5
_LINE_BREAK_OR_TAB_PATTERN = re.compile(r"[\t\n\r\u2028\u2029]")
# Vega looks strings up in plain JavaScript objects, where these inherited property names make its parser fail.
_OBJECT_PROPERTY_PATTERN = re.compile(
    r"constructor|hasOwnProperty|isPrototypeOf|propertyIsEnumerable|to(Locale)?String|valueOf"
    r"|__(proto|(define|lookup)[GS]etter)__"
)
_FONT = "Helvetica, Arial, sans-serif"
_SVG_CONFIG = {
    "font": _FONT,
    "aria": False,
    "view": {"stroke": None},
    "axis": {"gridColor": "#ebe8e2", "domain": False, "tickColor": "#ebe8e2", "labelColor": "#3d3933"},
}
_FONT_STYLE = {"labelFontSize": 11.5, "titleFontSize": 12, "titleFontWeight": "normal"}


@dataclass(frozen=True)
class Chart:
    name: str
    """The stem of its file names, unique within a cohort."""
    title: str
    caption: str
    table: pd.DataFrame
    """The plotted data, for download."""
    spec: VegaSpec
    wide: bool = False


class MarkStyle(NamedTuple):
    colour: str
    filled: bool = True
    shape: str = "circle"


DISCOVERY, NOT_SIGNIFICANT, UNTESTED = "Discovery", "Could be chance", "Not tested"
SIGNIFICANCE_STYLES = {
    DISCOVERY: MarkStyle(ACCENT),
    NOT_SIGNIFICANT: MarkStyle(GREY, filled=False),
    UNTESTED: MarkStyle(GREY, filled=False, shape="square"),
}


def classify_significance(table: pd.DataFrame) -> pd.Series:
    """Return the key in `SIGNIFICANCE_STYLES` for each row of `table`, from its `discovery` and `q`."""
    return table["discovery"].map({True: DISCOVERY, False: NOT_SIGNIFICANT}).mask(table["q"].isna(), UNTESTED)


def truncate_middle(text: str, max_length: int = 26) -> str:
    """Truncate `text` to `max_length` characters. The middle is removed, because version names differ at the end.

    Right-to-left text is isolated, because a label joins several names: "a → b" must not be displayed as "b → a".
    """
    return isolate_direction(text if len(text) <= max_length else f"{text[: max_length - 10]}…{text[-9:]}")


def _sanitize_spec(value: Any) -> Any:
    """Return a copy of the JSON `value` with every string sanitised and on one line.

    Data and scale domains change alike, so they still match. A control character makes the SVG renderer panic.
    """
    match value:
        case str() if _OBJECT_PROPERTY_PATTERN.fullmatch(sanitize_text(value)):
            return sanitize_text(value) + "\N{WORD JOINER}"
        case str():
            return _LINE_BREAK_OR_TAB_PATTERN.sub(" ", sanitize_text(value))
        case dict():
            return {key: _sanitize_spec(item) for key, item in value.items()}
        case list() | tuple():
            return [_sanitize_spec(item) for item in value]
    return value


def make_axis_keys(names: Sequence[str] | pd.Series) -> list[str]:
    """Prefix `names` with their index for `build_nominal_axis`, so that they keep their order and stay unique."""
    return [f"{index:0{_SORT_PREFIX_LENGTH}}{name}" for index, name in enumerate(names)]


def build_nominal_axis(field: str, title: str | list[str] | None = None, **axis_options: Any) -> VegaSpec:
    """Return the encoding of a nominal axis for `field`, whose values come from `make_axis_keys`."""
    label_options = {
        "labelExpr": f"slice(datum.value, {_SORT_PREFIX_LENGTH})",
        "labelLimit": 420,
        "labelOverlap": False,
    }
    layout_options = {"title": title, "ticks": False, "labelPadding": 6, "maxExtent": 420, "labelFlush": False}
    return {"field": field, "type": "nominal", "axis": label_options | layout_options | _FONT_STYLE | axis_options}


def build_quantitative_axis(
    field: str, title: Sequence[str], scale: VegaSpec | None = None, **axis_options: Any
) -> VegaSpec:
    """Return the encoding of a quantitative axis for `field`.

    `title` has a line for the metric and one for direction.
    """
    tick_options = (
        {"title": list(title), "tickCount": 5, "titlePadding": 8, "titleLimit": 420} | _FONT_STYLE | axis_options
    )
    return {"field": field, "type": "quantitative", "axis": tick_options, "scale": {"zero": False} | (scale or {})}


def build_legend(title: str | None = None, **options: Any) -> VegaSpec:
    return (
        {"title": title, "orient": "bottom", "columns": 2, "labelLimit": 200, "symbolOpacity": 1}
        | _FONT_STYLE
        | options
    )


def build_style_encoding(series: Mapping[str, MarkStyle], rows: pd.DataFrame) -> VegaSpec:
    """Return the stroke, fill and shape encodings for the column `series`, with one legend of the values in `rows`."""
    used_styles = {name: mark_style for name, mark_style in series.items() if name in set(rows["series"])}
    shared_legend = build_legend(symbolSize=55, symbolStrokeWidth=1.4)
    ranges = {
        "stroke": [mark_style.colour for mark_style in used_styles.values()],
        "fill": [mark_style.colour if mark_style.filled else "transparent" for mark_style in used_styles.values()],
        "shape": [mark_style.shape for mark_style in used_styles.values()],
    }
    return {
        channel: {
            "field": "series",
            "scale": {"domain": list(used_styles), "range": channel_range},
            "legend": shared_legend,
        }
        for channel, channel_range in ranges.items()
    }


def build_layer(rows: pd.DataFrame, mark: str, encoding: VegaSpec, **style: Any) -> VegaSpec:
    """Return a layer with one `mark` per row. A `tip` column becomes the tooltip, and a `link` column the hyperlink."""
    for channel, field in (("tooltip", "tip"), ("description", "tip"), ("href", "link")):
        if field in rows and rows[field].notna().any() and mark in ("point", "rect", "line"):
            encoding = encoding | {channel: {"field": field}}
    fields = dict.fromkeys(channel["field"] for channel in encoding.values() if "field" in channel)
    records = json.loads(rows[list(fields)].to_json(orient="records", double_precision=6))
    return {"data": {"values": records}, "mark": {"type": mark} | style, "encoding": encoding}


def combine_layers(layers: Sequence[VegaSpec], height: int, width: int = DEFAULT_WIDTH) -> VegaSpec:
    """Overlay the non-empty `layers`. `width` is that of the whole figure, and `height` that of the plot area."""
    nonempty_layers = [layer_spec for layer_spec in layers if layer_spec["data"]["values"]]
    return {
        "layer": _sanitize_spec(nonempty_layers),
        "width": width,
        "height": height,
        "autosize": {"type": "fit-x", "contains": "padding"},
    }


def build_dot_plot(
    rows: pd.DataFrame,
    title: Sequence[str],
    series: Mapping[str, MarkStyle] = SIGNIFICANCE_STYLES,
    *,
    origin: float | None = 0,
    dodge: bool = False,
    width: int = DEFAULT_WIDTH,
) -> VegaSpec:
    """Return a dot plot of `value` by `name` (from `make_axis_keys`), with any interval from `ci_low` to `ci_high`.

    A vertical rule marks `origin`. `dodge` offsets the series vertically.
    """
    rows = rows.dropna(subset="value").reindex(columns=rows.columns.union(["ci_low", "ci_high"]))
    style_encoding = build_style_encoding(series, rows)
    y_encoding = {"y": build_nominal_axis("name", grid=not dodge)} | (
        {"yOffset": {"field": "series", "scale": {"domain": list(series)}}} if dodge else {}
    )
    interval_encoding = {"x": build_quantitative_axis("ci_low", title), "x2": {"field": "ci_high"}}
    origin_rows = pd.DataFrame({"value": [origin]}).dropna()
    layers = [
        build_layer(
            origin_rows, "rule", {"x": build_quantitative_axis("value", title)}, color=TEXT_COLOUR, opacity=0.55
        ),
        *(
            build_layer(
                series_rows,
                "rule",
                y_encoding | interval_encoding,
                color=series[name].colour,
                strokeWidth=1.6,
                opacity=0.8,
            )
            for name, series_rows in rows.dropna(subset="ci_low").groupby("series")
        ),
        build_layer(
            rows,
            "point",
            y_encoding | style_encoding | {"x": build_quantitative_axis("value", title)},
            size=46,
            opacity=1,
            strokeWidth=1.4,
        ),
    ]
    row_count = rows["name"].nunique()
    return combine_layers(layers, row_count * (ROW_HEIGHT if row_count > 10 else 28), width)


def as_svg(chart: Chart) -> str:
    """Render `chart` as SVG, without a browser or network access."""
    svg = render_svg(_sanitize_spec(chart.spec) | {"config": _SVG_CONFIG})
    # A "transparent" fill makes a hollow mark hoverable, but SVG 1.1 renderers paint it black.
    return re.sub(r'(<[^<>]* fill=)"transparent"', r'\1"none"', svg)
