"""The audit's charts of references and of change between releases. Each builder returns None if there is no data."""

import numpy as np
import pandas as pd

from interp.audit.report.view import CohortView
from interp.figures import audit_marks as marks
from interp.figures.audit import INTERVAL_CAPTION, add_generator_keys, build_estimate_rows
from interp.figures.audit_marks import (
    TEXT_COLOUR,
    Chart,
    MarkStyle,
    build_dot_plot,
    build_layer,
    build_quantitative_axis,
    combine_layers,
    truncate_middle,
)
from interp.figures.theme import ACCENT, BLUE, GREY

REFERENCE_COLOURS = {"photo": BLUE, "artwork": ACCENT}
_HEIGHT, _LINE_HEIGHT, _MAX_PAIR_LABELS = 270, 13, 20
_YEAR_AXIS_TITLE = ["Release date: later →"]


def format_measure_name(view: CohortView, measure: str) -> str:
    return "Margin" if measure == "margin" else f"Similarity to {truncate_middle(view.get_reference_name(measure), 20)}"


def _format_margin_directions(view: CohortView) -> str:
    return (
        f"← {truncate_middle(view.get_reference_name('artwork'), 16)} · "
        f"{truncate_middle(view.get_reference_name('photo'), 16)} →"
    )


def _add_interval_columns(table: pd.DataFrame, column: str) -> pd.DataFrame:
    rows = table.assign(value=table[column], ci_low=table[f"{column}_low"], ci_high=table[f"{column}_high"])
    return rows.assign(tip=[f"{row.group}: {row.value:.3f}" for row in rows.itertuples()])


def build_similarity_chart(view: CohortView) -> Chart | None:
    table = view["references"].dropna(subset=list(REFERENCE_COLOURS), how="all")
    if table.empty:
        return None
    table = table.sort_values(["margin", *REFERENCE_COLOURS], ascending=False)
    names, ordered_rows = (
        {
            reference_kind: truncate_middle(view.get_reference_name(reference_kind), 20)
            for reference_kind in REFERENCE_COLOURS
        },
        add_generator_keys(view, table),
    )
    rows = pd.concat(
        [
            _add_interval_columns(ordered_rows, reference_kind).assign(series=name)
            for reference_kind, name in names.items()
        ]
    )
    series = {names["photo"]: MarkStyle(BLUE), names["artwork"]: MarkStyle(ACCENT, shape="diamond")}
    spec = build_dot_plot(rows, ["Cosine similarity", "nearer the reference →"], series, origin=None, dodge=True)
    caption = "Each generator’s aesthetic profile against a reference’s. Lines are unadjusted 95% intervals."
    return Chart("references", "Similarity to the references", caption, table, spec)


def build_margin_chart(view: CohortView) -> Chart | None:
    table = view["references"].dropna(subset="margin").sort_values("margin", ascending=False)
    if table.empty:
        return None
    ordered_rows, series = (
        add_generator_keys(view, table),
        {"Margin": MarkStyle(marks.TEXT_COLOUR), "Similar subjects": MarkStyle(GREY, False)},
    )
    matched_rows = ordered_rows.assign(margin=ordered_rows["margin_matched"], margin_low=np.nan, margin_high=np.nan)
    named_tables = zip((ordered_rows, matched_rows), series, strict=True)
    rows = pd.concat(
        [_add_interval_columns(series_rows, "margin").assign(series=name) for series_rows, name in named_tables]
    )
    spec = build_dot_plot(rows, ["Margin: which is nearer", _format_margin_directions(view)], series)
    caption = (
        f"The similarity to {view.get_reference_name('photo')} minus that to {view.get_reference_name('artwork')}. "
        "Lines are unadjusted 95% intervals: one that crosses 0 leaves the answer open."
    )
    if table["margin_matched"].notna().any():
        caption += " Rings use only the reference images whose subjects are nearest the generator’s."
    return Chart("margins", "Which reference is nearer?", caption, table, spec)


def drift(view: CohortView, measure: str) -> Chart | None:
    """Return a chart of `measure` ("margin", "photo" or "artwork") by release date, or None with under two dates."""
    table = view["drift_points"].dropna(subset=measure)
    if table["year"].nunique() < 2:
        return None
    colour, title = REFERENCE_COLOURS.get(measure, GREY), format_measure_name(view, measure)
    y_title = [title, _format_margin_directions(view) if measure == "margin" else "nearer →"]
    years = range(int(table["year"].min()), int(table["year"].max()) + 2)
    x_encoding = build_quantitative_axis(
        "year", _YEAR_AXIS_TITLE, {"domain": [years[0], years[-1]]}, format="d", values=list(years), labelOverlap=True
    )
    base_encoding = {"x": x_encoding, "y": build_quantitative_axis("value", y_title, {"padding": 10})}
    interval_encoding = {"x": x_encoding, "y": base_encoding["y"] | {"field": "ci_low"}, "y2": {"field": "ci_high"}}

    points = table.assign(value=table[measure], link=table["group"].map(view.link), series="A generator")
    points["tip"] = [f"{row.group} ({row.family}): {row.value:.3f}" for row in points.itertuples()]
    means = view["drift_years"][view["drift_years"]["measure"].eq(measure)]
    means = means.assign(value=means["mean"], year=means["year"] + 0.5, series="A year’s mean")
    means["tip"] = [f"Mean of {int(row.year)}: {row.value:.3f}" for row in means.itertuples()]
    series = {"A generator": MarkStyle(colour), "A year’s mean": MarkStyle(TEXT_COLOUR, False, "diamond")}
    families = points[["year", "value", "family"]]
    layers = [
        build_layer(
            families, "line", base_encoding | {"detail": {"field": "family"}}, color=colour, strokeWidth=1, opacity=0.4
        )
    ]
    caption = "Thin lines join a family’s releases. No line is fitted: too few families differ in date."
    for fit in view["drift"].query("measure == @measure and scope == 'all'").itertuples():
        # A least-squares line passes through the mean, so the interval's bounds pivot on that point.
        fit_years = np.array([table["year"].min(), table["year"].mean(), table["year"].max()])
        fit_line = pd.DataFrame({"year": fit_years, "value": fit.intercept + fit.slope * fit_years})
        slope_bounds = {
            bound: fit_line["value"][1] + getattr(fit, bound) * (fit_years - fit_years[1])
            for bound in ("ci_low", "ci_high")
        }
        dashes = [1, 0] if fit.discovery else [6, 4]
        layers.insert(
            0, build_layer(fit_line.assign(**slope_bounds), "area", interval_encoding, color=colour, opacity=0.14)
        )
        layers.append(build_layer(fit_line, "line", base_encoding, color=colour, strokeWidth=2.6, strokeDash=dashes))
        verdict = "a discovery" if fit.discovery else "dashed because it could be chance"
        caption = (
            f"The heavy line is the least-squares fit, {fit.slope:+.4f} a year, {verdict}. The fan spans the 95% "
            "interval of its slope. Thin lines join a family’s releases."
        )
    if means["ci_low"].notna().any():
        caption += " A year’s mean has a 95% interval where it has enough families."
    all_points = pd.concat([points, means])
    layers.append(build_layer(means.dropna(subset="ci_low"), "rule", interval_encoding, color=TEXT_COLOUR))
    layers.append(
        build_layer(
            all_points,
            "point",
            base_encoding | marks.build_style_encoding(series, all_points),
            size=44,
            opacity=0.9,
            strokeWidth=1.3,
        )
    )
    return Chart(f"drift-{measure}", f"{title}, by release date", caption, table, combine_layers(layers, _HEIGHT))


def build_slope_chart(view: CohortView) -> Chart | None:
    table = view["drift"].sort_values("measure", key=lambda names: pd.Series(pd.factorize(names)[0]), kind="stable")
    if table.empty:
        return None
    names = (
        f"{'Margin' if row.measure == 'margin' else 'To ' + truncate_middle(view.get_reference_name(row.measure), 16)}"
        f", {'across' if row.scope == 'all' else 'within'}"
        for row in table.itertuples()
    )
    spec = build_dot_plot(
        build_estimate_rows(table, "slope", names, "+.4f"), ["Change in similarity a year", "← falls · rises →"]
    )
    caption = f"Across all generators, and within families that have several releases. {INTERVAL_CAPTION}"
    return Chart("drift-slopes", "The slopes", caption, table, spec)


def _space_labels(label_positions: np.ndarray, min_gap: float, max_height: float) -> np.ndarray:
    """Return label heights for the ascending `label_positions`, at least `min_gap` apart and at most `max_height`."""
    offsets = min_gap * np.arange(len(label_positions))
    return np.minimum(np.maximum.accumulate(label_positions - offsets), max_height - offsets[-1]) + offsets


def _format_pair_names(table: pd.DataFrame) -> pd.Series:
    return (
        table["family_a"].map(lambda name: truncate_middle(name, 16))
        + " – "
        + table["family_b"].map(lambda name: truncate_middle(name, 16))
    )


def build_convergence_chart(view: CohortView) -> Chart | None:
    table = view["convergence_pairs"].dropna(subset="change")
    if table.empty:
        return None
    height, max_height = 380, 1.05 * table[["early", "late", "early_floor", "late_floor"]].max(axis=None) or 1
    tick_options = {"values": [0, 1], "labelExpr": "datum.value ? 'Latest' : 'Earliest'", "labelFlush": False}
    x_encoding = build_quantitative_axis("when", ["Releases"], {"domain": [-0.12, 1.12], "nice": False}, **tick_options)
    y_encoding = build_quantitative_axis(
        "value", ["Cosine distance of two families", "← closer · further apart →"], {"domain": [0, max_height]}
    )
    series = {"Closer": BLUE, "Further apart": ACCENT, "Mean": TEXT_COLOUR, "Noise floor": GREY}
    scale = {"domain": list(series), "range": list(series.values())}
    base_encoding = {
        "x": x_encoding,
        "y": y_encoding,
        "color": {"field": "series", "scale": scale, "legend": marks.build_legend(symbolType="stroke")},
    }

    def stack_endpoints(rows: pd.DataFrame, suffix: str = "") -> pd.DataFrame:
        return pd.concat(
            rows.assign(when=index, value=rows[period + suffix]) for index, period in enumerate(("early", "late"))
        )

    pairs = table.assign(pair=table.index, text=_format_pair_names(table))
    pairs["series"] = (pairs["change"] < 0).map({True: "Closer", False: "Further apart"})
    pairs["tip"] = [f"{row.text}: {row.early:.3f} to {row.late:.3f}" for row in pairs.itertuples()]
    labels = pairs.loc[pairs["change"].abs().nlargest(_MAX_PAIR_LABELS).index].sort_values("late")
    labels = labels.assign(
        when=1.1, value=_space_labels(labels["late"].to_numpy(), _LINE_HEIGHT * max_height / height, max_height)
    )
    leader_lines = pd.concat([labels, labels.assign(when=1, value=labels["late"])]).drop(columns="tip")
    mean_rows, pair_encoding = view["convergence"], base_encoding | {"detail": {"field": "pair"}}
    layers = [
        build_layer(
            stack_endpoints(mean_rows, "_floor").assign(series="Noise floor"), "area", base_encoding, opacity=0.25
        ),
        build_layer(stack_endpoints(pairs), "line", pair_encoding, strokeWidth=1.4, opacity=0.75),
        build_layer(leader_lines, "line", pair_encoding, strokeWidth=0.6, opacity=0.5, strokeDash=[2, 2]),
        build_layer(stack_endpoints(mean_rows).assign(series="Mean"), "line", base_encoding, strokeWidth=3.2),
        build_layer(labels, "text", base_encoding | {"text": {"field": "text"}}, align="left", dx=3, fontSize=10.5),
    ]
    caption = (
        "Each line joins two families’ distance at their earliest contemporaneous releases to that at their latest. "
        "The grey band is the mean distance that sampling noise alone would give. Colours go by the change after each "
        "pair’s own noise is taken off, so a nearly level line may lean against its colour."
    )
    if len(labels) < len(pairs):
        caption += f" The {len(labels)} pairs that moved most are named."
    return Chart("convergence", "Family pairs, early and late", caption, table, combine_layers(layers, height))


def build_convergence_change_chart(view: CohortView) -> Chart | None:
    pairs, mean_rows = view["convergence_pairs"].dropna(subset="change").sort_values("change"), view["convergence"]
    if pairs.empty:
        return None
    table = pd.concat([mean_rows, pairs.assign(discovery=False)], ignore_index=True)
    rows = build_estimate_rows(
        table, "change", ["Mean of all pairs"] * len(mean_rows) + list(_format_pair_names(pairs)), "+.3f"
    )
    rows["tip"] = rows["tip"].str.replace(r" \(too few [^(]*$", "", regex=True)
    spec = build_dot_plot(rows, ["Change in distance above noise", "← closer · further apart →"])
    caption = "Pairs share families, so they are not independent and are not tested one by one. "
    has_interval = mean_rows["ci_low"].notna().any()
    caption += "The mean has a 95% interval over families." if has_interval else "There are too few to test the mean."
    return Chart("convergence-changes", "How much each pair moved", caption, table, spec)


def build_release_chart(view: CohortView) -> Chart | None:
    table = view["releases"].dropna(subset="excess")
    if table.empty:
        return None
    names = (f"{truncate_middle(row.a)} → {truncate_middle(row.b)}" for row in table.itertuples())
    rows = build_estimate_rows(table, "excess", names, ".3f").assign(link=table["b"].map(view.link))
    spec = build_dot_plot(rows, ["Cosine distance above the noise floor", "moved further →"], width=760)
    caption = (
        "Each release against the one before it in its family. A pair is a discovery by its distance or by one of its "
        f"concepts. {INTERVAL_CAPTION}"
    )
    return Chart("releases", "How far each release moved", caption, table, spec, wide=True)
