"""The monitor's charts: each metric by checkpoint, and the concepts that moved."""

from collections.abc import Sequence
from textwrap import wrap

import pandas as pd

from interp.figures.audit_marks import (
    TEXT_COLOUR,
    Chart,
    MarkStyle,
    VegaSpec,
    as_svg,
    build_dot_plot,
    build_layer,
    build_legend,
    build_nominal_axis,
    build_quantitative_axis,
    combine_layers,
    make_axis_keys,
    truncate_middle,
)
from interp.figures.theme import ACCENT, BLUE, GREEN, GREY, PALETTE
from interp.monitoring.run_tables import RunTables
from interp.monitoring.summary import format_concept_name

_HEIGHT, _MAX_CONCEPT_LINES, _MAX_CONCEPT_DOTS, _MAX_AXIS_LABELS = 200, 6, 12, 12


def _build_checkpoint_axis(run: RunTables) -> tuple[pd.DataFrame, VegaSpec]:
    """Return the checkpoints with a column `x`, and its encoding: the step if steps increase, else the name."""
    table = run.checkpoints
    if (
        len(table) > 1
        and table["step"].notna().all()
        and table["step"].is_unique
        and table["step"].is_monotonic_increasing
    ):
        return table.assign(x=table["step"]), build_quantitative_axis(
            "x", ["Step"], {"nice": False, "padding": 10}, format=",d", tickMinStep=1
        )
    axis_keys = make_axis_keys([truncate_middle(name.removeprefix("checkpoint-"), 18) for name in table["checkpoint"]])
    axis = build_nominal_axis(
        "x", "Checkpoint", labelAngle=-30 if len(table) > 4 else 0, labelOverlap=len(table) > _MAX_AXIS_LABELS
    )
    return table.assign(x=axis_keys), axis | {"scale": {"type": "point", "domain": axis_keys}}


def _build_series_spec(
    run: RunTables, column: str, title: list[str], colour: str, *guides: tuple[str, float | None]
) -> VegaSpec:
    """Return a line chart of `column`, with confidence intervals if it is a change.

    Each of `guides` is (column, None) for a dashed line, or (name, level) for a horizontal rule.
    """
    table, x_encoding = _build_checkpoint_axis(run)
    rows = table.assign(value=table[column]).dropna(subset="value")
    rows["tip"] = [
        f"{name}: {plotted_value:.4f}" for name, plotted_value in zip(rows["checkpoint"], rows["value"], strict=True)
    ]
    y_encoding = build_quantitative_axis("value", title, {"padding": 10})
    layers = []
    for name, level in guides:
        if level is None:
            layers.append(
                build_layer(
                    rows.drop(columns="tip").assign(value=rows[name]),
                    "line",
                    {"x": x_encoding, "y": y_encoding},
                    color=GREY,
                    strokeDash=[4, 3],
                )
            )
        else:
            layers.append(
                build_layer(
                    pd.DataFrame({"value": [level]}), "rule", {"y": y_encoding}, color=TEXT_COLOUR, opacity=0.55
                )
            )
    if column.endswith("_change"):
        interval_encoding = {
            "x": x_encoding,
            "y": y_encoding | {"field": f"{column}_low"},
            "y2": {"field": f"{column}_high"},
        }
        layers.append(
            build_layer(
                rows.dropna(subset=f"{column}_low"),
                "rule",
                interval_encoding,
                color=colour,
                strokeWidth=1.6,
                opacity=0.6,
            )
        )
    layers.append(
        build_layer(rows.drop(columns="tip"), "line", {"x": x_encoding, "y": y_encoding}, color=colour, strokeWidth=1.6)
    )
    layers.append(
        build_layer(rows, "point", {"x": x_encoding, "y": y_encoding}, color=colour, filled=True, size=46, opacity=1)
    )
    return combine_layers(layers, _HEIGHT)


def build_metric_charts(run: RunTables) -> list[Chart]:
    """Return a chart for each metric of `run` that has values."""
    table, zero_guide, direction_label = run.checkpoints, [("zero", 0.0)], "← artworks · photographs →"
    margin_caption, change_caption = (
        "Similarity to photographs minus that to artworks.",
        "Lines are 95% intervals, paired over prompts.",
    )
    drift_caption = "Cosine distance between the profiles. Dashed: what noise alone would give."
    guides: list[tuple[str, float | None]] = [("drift_floor", None)]
    if (limit := (run.summary["gate"] or {}).get("max_drift")) is not None:
        drift_caption, guides = f"{drift_caption} Solid grey: the limit.", [*guides, ("limit", limit)]
    chart_definitions: list[tuple[str, str, str, list[str], str, Sequence[tuple[str, float | None]]]] = [
        ("margin", "Photo-versus-art margin", margin_caption, ["Margin", direction_label], BLUE, []),
        ("margin_change", "Change in the margin", change_caption, ["Change", direction_label], BLUE, zero_guide),
        ("clip_score", "Prompt adherence", "Cosine of each sample to its prompt.", ["CLIP score"], GREEN, []),
        ("drift", "Drift", drift_caption, ["Drift"], ACCENT, guides),
        (
            "target_change",
            "Change in similarity to the target",
            change_caption,
            ["Change", "nearer →"],
            ACCENT,
            zero_guide,
        ),
    ]
    return [
        Chart(column, title, caption, table, _build_series_spec(run, column, axis_title, colour, *chart_guides))
        for column, title, caption, axis_title, colour, chart_guides in chart_definitions
        # The reference checkpoint's own change is always 0, so a chart of changes needs a second value.
        if table[column].notna().sum() >= (2 if column.endswith("_change") or column == "drift" else 1)
    ]


def build_concept_line_chart(run: RunTables, checkpoint: str | None = None) -> Chart | None:
    """Return a chart, across all checkpoints, of the concepts that moved most at `checkpoint`. None if none moved."""
    top_concepts = run.moved(checkpoint)[:_MAX_CONCEPT_LINES]
    if top_concepts.empty:
        return None
    table, x_encoding = _build_checkpoint_axis(run)
    names = {row["concept"]: truncate_middle(format_concept_name(row), 34) for _, row in top_concepts.iterrows()}
    compared_checkpoints = table[table["drift"].notna()][["checkpoint", "x"]]
    rows = (
        compared_checkpoints.merge(top_concepts[["concept"]], how="cross")
        .merge(run.concepts, how="left")
        .fillna({"effect": 0})
    )
    rows = rows.assign(value=rows["effect"], series=rows["concept"].map(names))
    scale = {"domain": list(names.values()), "range": list(PALETTE[: len(names)])}
    encoding = {"x": x_encoding, "y": build_quantitative_axis("value", ["Change in mean activation"], {"padding": 10})}
    encoding["color"] = {"field": "series", "scale": scale, "legend": build_legend()}
    tooltip_rows = rows.assign(
        tip=[f"{name}: {plotted_value:+.3f}" for name, plotted_value in zip(rows["series"], rows["value"], strict=True)]
    )
    layers = [
        build_layer(rows, "line", encoding, strokeWidth=1.6),
        build_layer(tooltip_rows, "point", encoding, filled=True, size=30, opacity=1),
    ]
    displayed_rows = run.concepts[run.concepts["concept"].isin(list(names))]
    return Chart(
        "concept-lines",
        "When they moved",
        "The largest changes, along the run.",
        displayed_rows,
        combine_layers(layers, _HEIGHT),
    )


def build_concept_dot_chart(run: RunTables, checkpoint: str | None = None) -> Chart | None:
    """Return a chart of the largest concept changes at `checkpoint`, by default the last. None if none moved."""
    moved_concepts = run.moved(checkpoint)
    if moved_concepts.empty:
        return None
    rows = moved_concepts[:_MAX_CONCEPT_DOTS].sort_values("effect", ascending=False)
    names = [format_concept_name(row) for _, row in rows.iterrows()]
    rows = rows.assign(
        name=make_axis_keys([truncate_middle(name, 34) for name in names]),
        value=rows["effect"],
        series=(rows["effect"] > 0).map({True: "Rose", False: "Fell"}),
        tip=[
            f"{name}: {mean_before:.2f} → {mean_after:.2f}"
            for name, mean_before, mean_after in zip(names, rows["before"], rows["after"], strict=True)
        ],
    )
    spec = build_dot_plot(rows, ["Change in mean activation"], {"Rose": MarkStyle(ACCENT), "Fell": MarkStyle(BLUE)})
    caption = "Lines are unadjusted 95% intervals."
    if len(rows) < len(moved_concepts):
        caption = f"The largest {len(rows)} of {len(moved_concepts):,}. {caption}"
    return Chart("concepts-moved", "Concepts that moved", caption, moved_concepts, spec)


def build_overview_chart(run: RunTables) -> Chart:
    """Return all charts of `run` as one, with a placeholder for an unavailable margin or CLIP score."""
    charts = [*build_metric_charts(run), build_concept_dot_chart(run), build_concept_line_chart(run)]
    panels = [_add_title(chart.spec, chart.title, chart.caption) for chart in charts if chart]
    optional_panels = {"margin": ("Photo-versus-art margin", "it needs usable samples, photographs and artworks")}
    optional_panels["clip_score"] = ("Prompt adherence", run.summary["no_clip"])
    for column, (title, reason) in optional_panels.items():
        if run.checkpoints[column].isna().all():
            placeholder_layer = build_layer(
                pd.DataFrame({"text": ["Unavailable"]}), "text", {"text": {"field": "text"}}, color=GREY, fontSize=16
            )
            panels.insert(
                0 if column == "margin" else 2,
                _add_title(combine_layers([placeholder_layer], _HEIGHT), title, f"{reason[0].upper()}{reason[1:]}."),
            )
    independent_scales = dict.fromkeys(("color", "fill", "stroke", "shape"), "independent")
    spec = {"concat": panels, "columns": 2, "spacing": 36, "padding": 16, "resolve": {"scale": independent_scales}}
    return Chart("monitor", run.name, f"Changes are from {run.summary['against']}.", run.checkpoints, spec)


def _add_title(spec: VegaSpec, title: str, caption: str) -> VegaSpec:
    heading = {"text": title, "subtitle": wrap(caption, 70), "anchor": "start", "frame": "group", "subtitleColor": GREY}
    return {"layer": spec["layer"], "width": 380, "height": spec["height"], "title": heading}


def render_chart(chart: Chart, suffix: str) -> bytes:
    """Render `chart` in the format of `suffix`: ".svg", ".png" or ".pdf"."""
    import vl_convert

    svg = as_svg(chart)
    if suffix == ".png":
        return vl_convert.svg_to_png(svg, scale=2)
    return vl_convert.svg_to_pdf(svg) if suffix == ".pdf" else svg.encode()
