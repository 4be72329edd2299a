"""The audit's charts of concepts and generator distinctness. Each builder returns None if there is no data."""

from collections.abc import Iterable

import pandas as pd

from interp.audit.formatting import format_evidence
from interp.audit.report.view import CohortView
from interp.audit.tables import Audit
from interp.figures import audit_marks as marks
from interp.figures.audit_marks import (
    Chart,
    MarkStyle,
    build_dot_plot,
    build_layer,
    build_nominal_axis,
    classify_significance,
    combine_layers,
    make_axis_keys,
    truncate_middle,
)
from interp.figures.theme import ACCENT, BLUE, GREEN, GREY

INTERVAL_CAPTION = (
    "Lines are 95% intervals, not adjusted for the number of tests. They do not decide what is a discovery."
)
_SHIFT_COUNT, _MAX_REENCODING_CONCEPTS = 4, 12
_CLASSIFIER_INPUT_LABELS = {
    "vocabulary": "The audit’s concepts",
    "random concepts": "As many random concepts",
    "embedding": "The whole embedding",
    "file metadata": "File metadata alone",
}


def format_flagged_labels(table: pd.DataFrame) -> list[str]:
    """Return the truncated labels of `table`. Warning suffixes are appended afterwards, so they are never cut off."""
    rows = table.reindex(columns=["weak", "compression"], fill_value=False).itertuples(index=False)
    suffixes = [
        (" (weak)" if is_weak else "") + (" (compression?)" if is_compression_sensitive else "")
        for is_weak, is_compression_sensitive in rows
    ]
    return [
        truncate_middle(label, max(20, 36 - len(suffix))) + suffix
        for label, suffix in zip(table["label"], suffixes, strict=True)
    ]


def build_estimate_rows(table: pd.DataFrame, column: str, names: Iterable[str], format_spec: str) -> pd.DataFrame:
    """Return the rows for `build_dot_plot`, from `column` of a `table` with intervals and tests."""
    rows = table.assign(
        name=make_axis_keys(names := list(names)), value=table[column], series=classify_significance(table)
    )
    tooltips = (
        f"{name}: {row.value:{format_spec}} "
        f"({format_evidence(row, format_spec) or 'too few prompts for an interval or a test'})"
        for name, row in zip(names, rows.itertuples(), strict=True)
    )
    return rows.assign(tip=list(tooltips))


def add_generator_keys(view: CohortView, table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with each group's axis key as `name`, in table order, and its URL as `link`."""
    groups = table["group"].unique()
    axis_keys = dict(zip(groups, make_axis_keys([truncate_middle(group) for group in groups]), strict=True))
    return table.assign(name=table["group"].map(axis_keys), link=table["group"].map(view.link))


def sort_by_generator(view: CohortView, table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` sorted in the order of `view.names`."""
    indices = {name: index for index, name in enumerate(view.names)}
    return table.sort_values("group", key=lambda groups: groups.map(indices), kind="stable")


def build_deviation_chart(view: CohortView) -> Chart | None:
    table = view["deviations"].query("rank == 1").sort_values("effect", ascending=False)
    if table.empty:
        return None
    names = (
        f"{truncate_middle(group)}: {label}"
        for group, label in zip(table["group"], format_flagged_labels(table), strict=True)
    )
    rows = build_estimate_rows(table, "effect", names, "+.2f").assign(link=table["group"].map(view.link))
    spec = build_dot_plot(rows, ["Difference in mean activation", "← less than the others · more →"], width=760)
    caption = (
        f"Against {view.peers}. {INTERVAL_CAPTION} Each concept was picked for being the largest, so its size is "
        "likely to be overstated."
    )
    if table["ci_low"].isna().any():
        caption += " A dot with no line is active too rarely in that generator for an interval."
    return Chart("deviations", "Each generator’s leading concept", caption, table, spec, wide=True)


def build_category_chart(view: CohortView) -> Chart | None:
    table = view["categories"].dropna(subset="effect")
    if table.empty:
        return None
    rows = add_generator_keys(view, sort_by_generator(view, table))
    titles = rows.groupby("category")["category_name"].first().fillna("Unnamed")
    series = {
        f"{direction}: {verdict}": MarkStyle(colour, filled=verdict == "discovery")
        for direction, colour in (("More", ACCENT), ("Less", BLUE))
        for verdict in ("discovery", "could be chance")
    }
    rows = rows.assign(
        column=rows["category"].map(
            dict(zip(titles.index, make_axis_keys([truncate_middle(title, 36) for title in titles]), strict=True))
        ),
        series=(rows["effect"] > 0).map({True: "More: ", False: "Less: "})
        + rows["discovery"].map({True: "discovery", False: "could be chance"}),
        size=rows["effect"].abs(),
        tip=[
            f"{row.group}, {row.category_name}: {row.effect:+.2f} ({format_evidence(row, '+.2f')})"
            for row in rows.itertuples()
        ],
    )
    size_legend = marks.build_legend(
        "Size of the difference", columns=4, tickCount=4, symbolFillColor=GREY, symbolStrokeWidth=0
    )
    encoding = marks.build_style_encoding(series, rows) | {
        "x": build_nominal_axis("column", labelAngle=-30, grid=True),
        "y": build_nominal_axis("name", grid=True),
        "size": {"field": "size", "type": "quantitative", "scale": {"range": [0, 280]}, "legend": size_legend},
    }
    spec = combine_layers([build_layer(rows, "point", encoding, opacity=1, strokeWidth=1.2)], 22 * len(view.names), 700)
    caption = (
        f"Each category’s summed activation against {view.peers}. A category with more concepts can differ by more. "
        "The intervals are in the table `categories`."
    )
    return Chart("categories", "Differences by category", caption, table, spec, wide=True)


def build_stability_chart(view: CohortView) -> Chart | None:
    table = view["stability"].dropna(subset="split_half").sort_values("split_half", ascending=False)
    if table.empty:
        return None
    series_labels = {"split_half": "Its own other half", "baseline": "Other generators", "centred": "Its own, centred"}
    series = dict(
        zip(
            series_labels.values(),
            [MarkStyle(ACCENT), MarkStyle(GREY, False), MarkStyle(GREEN, True, "diamond")],
            strict=True,
        )
    )
    rows = (
        add_generator_keys(view, table)
        .melt(["group", "name", "link"], list(series_labels), "series")
        .dropna(subset="value")
    )
    rows["series"] = rows["series"].map(series_labels)
    rows["tip"] = [f"{row.group}. {row.series}: {row.value:.3f}" for row in rows.itertuples()]
    spec = build_dot_plot(rows, ["Cosine similarity of two halves", "more alike →"], series, origin=None)
    caption = (
        "One half of a generator’s images against its own other half, and against the other generators’. Only the gap "
        "between those two speaks for a look of its own. Centred, with what all share taken out, a generator with no "
        "such look is near 0. These are means over random halvings, with no interval."
    )
    return Chart("stability", "Does a profile repeat?", caption, table, spec)


def build_classifier_chart(view: CohortView) -> Chart | None:
    table = view["classifier"]
    if table.empty:
        return None
    rows = build_estimate_rows(table, "multiple", table["inputs"].replace(_CLASSIFIER_INPUT_LABELS), ".1f")
    spec = build_dot_plot(rows, ["Accuracy, as a multiple of chance", "1 is guessing · better →"], origin=1)
    caption = (
        f"A classifier names the generator of single held-out images; a guess is right {table['chance'].iloc[0]:.1%} "
        "of the time. Lines are 95% intervals. The baselines are not tested: where one does as well as the audit’s "
        "concepts, what tells the generators apart need not be style."
    )
    return Chart("classifier", "Can generators be told apart?", caption, table, spec)


def build_confusion_chart(view: CohortView) -> Chart | None:
    table = view["confusion"]
    if table.empty:
        return None
    rows = add_generator_keys(view, sort_by_generator(view, table))
    axis_keys = rows.groupby("group")["name"].first()
    rows = rows.assign(
        column=rows["predicted"].map(axis_keys),
        series=rows["group"].eq(rows["predicted"]).map({True: "Right", False: "Wrong"}),
        tip=[f"{row.group} taken for {row.predicted}: {row.share:.0%} ({row.n_images:,})" for row in rows.itertuples()],
        text=rows["share"].map("{:.0%}".format),
    )[rows["n_images"] > 0]
    is_small, domain = len(axis_keys) <= 10, {"scale": {"domain": sorted(axis_keys)}}
    axes = {
        "x": build_nominal_axis("column", "Taken for", labelAngle=-45) | domain,
        "y": build_nominal_axis("name", "Made by") | domain,
    }
    fraction_legend = marks.build_legend(
        "Share of the row", format=".0%", values=[0.05, 0.25, 1], columns=3, symbolFillColor=GREY
    )
    del fraction_legend["symbolOpacity"]
    opacity_encoding = {
        "field": "share",
        "type": "quantitative",
        "scale": {"domain": [0, 1], "range": [0, 1], "type": "sqrt"},
    }
    colour_encoding = {"field": "series", "scale": {"domain": ["Right", "Wrong"], "range": [ACCENT, BLUE]}}
    encoding = axes | {
        "opacity": opacity_encoding | {"legend": fraction_legend},
        "color": colour_encoding | {"legend": marks.build_legend("Answer")},
    }
    text_layer = build_layer(
        rows if is_small else rows[:0], "text", axes | {"text": {"field": "text"}}, color=marks.TEXT_COLOUR, fontSize=11
    )
    height, width = (
        (34 * len(axis_keys), marks.DEFAULT_WIDTH)
        if is_small
        else (marks.ROW_HEIGHT * len(axis_keys), 190 + 21 * len(axis_keys))
    )
    spec = combine_layers([build_layer(rows, "rect", encoding), text_layer], height, width)
    caption = "The classifier’s answers from the audit’s concepts. Each row adds up to 100%; a blank cell is 0."
    return Chart("confusion", "Which are mistaken for which?", caption, table, spec, wide=not is_small)


def build_shift_chart(view: CohortView, group_a: str, group_b: str, chart_number: int) -> Chart | None:
    table = view.get_top_shifts(group_a, group_b, _SHIFT_COUNT).sort_values("effect")
    if table.empty:
        return None
    rows = build_estimate_rows(table, "effect", format_flagged_labels(table), "+.2f")
    spec = build_dot_plot(rows, ["Change in mean activation", "← shed · gained →"])
    caption = INTERVAL_CAPTION
    if not table["discovery"].any():
        caption = f"None of these is a discovery: they are the largest changes, and each could be chance. {caption}"
    return Chart(f"shifts-{chart_number}", f"Shed and gained from {group_a} to {group_b}", caption, table, spec)


def build_reencoding_chart(audit: Audit) -> Chart | None:
    table = audit.join_labels(audit["reencoding"]).dropna(subset="label")
    table = table.sort_values("shift", key=abs, ascending=False)[:_MAX_REENCODING_CONCEPTS].sort_values("shift")
    if table.empty:
        return None
    rows = build_estimate_rows(table.assign(discovery=table["moved"]), "shift", format_flagged_labels(table), "+.3f")
    # The re-encoding check has a separate test, whose results are not discoveries of the audit.
    rows["series"] = rows["moved"].map({True: "Moved", False: "Not shown to move"})
    series = {"Moved": MarkStyle(BLUE), "Not shown to move": MarkStyle(GREY, filled=False)}
    spec = build_dot_plot(rows, ["Change in mean activation", "← less after re-encoding · more →"], series)
    caption = (
        "The largest changes when the same images are saved again with lossy compression, in the units of the "
        "generators’ differences. Lines are 95% intervals."
    )
    return Chart("reencoding", "What compression alone moves", caption, table, spec)
