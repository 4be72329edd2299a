"""The audit's tables for display: selected columns, rounded values, and text instead of nulls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import pandas as pd

from interp.audit.report.view import CohortView
from interp.audit.tables import Audit
from interp.figures.audit import sort_by_generator
from interp.figures.audit_trends import REFERENCE_COLOURS, format_measure_name


class GroupCell(NamedTuple):
    """A cell with a group's name, which a page can render as a link."""

    text: str
    kind: str = "generated"


Cells = Sequence[str | GroupCell]


@dataclass(frozen=True)
class ReportTable:
    name: str
    title: str
    caption: str
    table: pd.DataFrame
    columns: Mapping[str, Cells]
    text_column_count: int = 1
    """The number of leading text columns. The remaining columns are numeric."""
    collapsed: bool = False
    """Whether it starts collapsed, because it only repeats a figure's values."""

    @property
    def rows(self) -> list[tuple[str | GroupCell, ...]]:
        return list(zip(*self.columns.values(), strict=True))


def _format_cells(cell_values: pd.Series, format_spec: str = "", null_text: str = "not known") -> Cells:
    return [null_text if pd.isna(cell_value) else format(cell_value, format_spec) for cell_value in cell_values]


def _build_group_cells(table: pd.DataFrame) -> Cells:
    return [GroupCell(name) for name in table["group"]]


def _format_intervals(table: pd.DataFrame, column: str, prefix: str, format_spec: str, no_interval_text: str) -> Cells:
    def format_interval(estimate: float, low: float, high: float) -> str:
        if pd.isna(estimate):
            return "part of the reference"
        interval_text = no_interval_text if pd.isna(low) else f"{low:{format_spec}} to {high:{format_spec}}"
        return f"{estimate:{format_spec}} ({interval_text})"

    return [format_interval(*row) for row in table[[column, f"{prefix}_low", f"{prefix}_high"]].to_numpy()]


def build_generators_table(view: CohortView) -> ReportTable:
    fit = view["fit"].drop(columns=["n_images", "kind"]).drop_duplicates("group")
    table = sort_by_generator(view, view["generators"].merge(fit, on="group", how="left"))
    columns = {"Generator": _build_group_cells(table)}
    if table[["family", "release_date"]].notna().any(axis=None):
        columns |= {"Family": _format_cells(table["family"]), "Released": _format_cells(table["release_date"])}
    numeric_columns = {"Images": _format_cells(table["n_images"], ",")}
    numeric_columns |= {"Prompts": _format_cells(table["n_prompts"], ",")} if table["n_prompts"].any() else {}
    if view["deviations"]["p"].notna().any():
        numeric_columns["Discoveries"] = _format_cells(table["n_discoveries"], ",")
    numeric_columns |= {
        "Fit (R²)": _format_cells(table["r2"], ".2f"),
        "Active concepts": _format_cells(table["l0"], ".0f"),
        "Covered": _format_cells(table["vocabulary_share"], ".0%"),
    }
    caption = (
        "Fit is the share of a generator’s variance that the dictionary reconstructs. Active concepts are for an "
        "average image. Covered is the share of its activation in the audited concepts: the rest is not examined. "
        "These three are over all of a generator’s images."
    )
    return ReportTable("generators", "The generators", caption, table, {**columns, **numeric_columns}, len(columns))


def build_references_table(view: CohortView) -> ReportTable | None:
    table = sort_by_generator(view, view["references"])
    measures = [measure for measure in (*REFERENCE_COLOURS, "margin") if table[measure].notna().any()]
    if not measures:
        return None
    numeric_columns = {
        format_measure_name(view, name): _format_intervals(table, name, name, ".3f", "too few prompts")
        for name in measures
    }
    caption = "Cosine similarities, with unadjusted 95% intervals."
    has_no_cohort = view.cohort is None
    if has_no_cohort:
        caption += " Each generator is on its own prompts, so the rows cannot be compared."
    columns = {"Generator": _build_group_cells(table), **numeric_columns}
    return ReportTable(
        "similarities", "The similarities in numbers", caption, table, columns, collapsed=not has_no_cohort
    )


def build_nearest_artists_table(view: CohortView) -> ReportTable | None:
    table = view["nearest"]
    if table.empty:
        return None
    nearest_rows = sort_by_generator(view, table.query("rank == 1"))
    second_artists = table.query("rank == 2").set_index("group")["artist"].reindex(nearest_rows["group"])
    columns: dict[str, Cells] = {
        "Generator": _build_group_cells(nearest_rows),
        "Nearest artist": [GroupCell(name, "artwork") for name in nearest_rows["artist"]],
        "Next": ["no other" if pd.isna(name) else GroupCell(name, "artwork") for name in second_artists],
        "Similarity": _format_cells(nearest_rows["similarity"], ".3f"),
        "Stays nearest": _format_cells(nearest_rows["first"], ".0%", "too few prompts"),
    }
    caption = (
        "By the cosine of aesthetic profiles. The last column is the share of resamples in which the artist is still "
        "the nearest. Likeness is no evidence of what a generator was trained on."
    )
    return ReportTable("nearest", "Nearest artists", caption, table, columns, 3)


def build_drift_years_table(view: CohortView) -> ReportTable | None:
    table = view["drift_years"]
    if table["year"].nunique() < 2:
        return None
    yearly_counts = table.groupby("year")[["n_generators", "n_families"]].max()
    columns = {"Year": _format_cells(yearly_counts.index.to_series())}
    columns |= {
        "Generators": _format_cells(yearly_counts["n_generators"]),
        "Families": _format_cells(yearly_counts["n_families"]),
    }
    for measure, rows in table.groupby("measure", sort=False):
        yearly_rows = rows.set_index("year").reindex(yearly_counts.index)
        columns[format_measure_name(view, measure)] = _format_intervals(
            yearly_rows, "mean", "ci", ".3f", "too few families"
        )
    return ReportTable("drift-years", "By year of release", "Means, with 95% intervals over families.", table, columns)


def build_drift_families_table(view: CohortView) -> ReportTable | None:
    table = view["drift_families"]
    if table.empty:
        return None
    release_counts = table.groupby("family")["n_generators"].max()
    columns: dict[str, Cells] = {"Family": list(release_counts.index), "Releases": _format_cells(release_counts)}
    for measure, rows in table.groupby("measure", sort=False):
        slopes = rows.set_index("family")["slope"].reindex(release_counts.index)
        columns[format_measure_name(view, measure)] = _format_cells(slopes, "+.3f", "part of the reference")
    caption = (
        "Change a year; positive is a rise. A single family has too few releases for an interval, and releases that "
        "are weeks apart give steep slopes that mean little."
    )
    return ReportTable("drift-families", "Each family’s own slope", caption, table, columns, collapsed=True)


def build_convergence_pairs_table(view: CohortView) -> ReportTable | None:
    table = view["convergence_pairs"].sort_values("change")
    if table.empty:
        return None
    headings = {"early_a": "Early A", "early_b": "Early B", "late_a": "Late A", "late_b": "Late B"}
    columns: dict[str, Cells] = {heading: [*map(GroupCell, table[key])] for key, heading in headings.items()}
    for key in ("early", "late"):
        distances_and_floors = zip(table[key], table[f"{key}_floor"], strict=True)
        columns[f"{key.capitalize()} distance"] = [
            f"{distance:.3f} ({floor:.3f})" for distance, floor in distances_and_floors
        ]
    caption = "Cosine distances between families A and B, with the noise floor in brackets."
    return ReportTable("convergence-pairs", "The releases behind each pair", caption, table, columns, 4, collapsed=True)


def build_formats_table(table: pd.DataFrame) -> ReportTable | None:
    if table.empty:
        return None
    columns: dict[str, Cells] = {
        "Group": [GroupCell(row.group, row.kind) for row in table.itertuples()],
        "Formats": _format_cells(table["formats"]),
        "Median size": [f"{row.width:.0f} × {row.height:.0f}" for row in table.itertuples()],
        "Different sizes": _format_cells(table["sizes"], ","),
        "Width ÷ height": _format_cells(table["aspect"], ".2f"),
        "Cropped off": _format_cells(table["cropped"], ".0%"),
    }
    caption = (
        "Over all of a group’s images. Cropped off is the share outside the central square. Groups whose files differ "
        "can differ in concepts of grain, sharpness or framing for that reason alone."
    )
    all_identical = len(table[["formats", "width", "height"]].drop_duplicates()) == 1
    return ReportTable("formats", "The files", caption, table, columns, 2, collapsed=all_identical and len(table) > 6)


def build_failed_images_table(view: CohortView) -> ReportTable | None:
    table = view["failed"]
    if table.empty:
        return None
    columns: dict[str, Cells] = {"Generator": _build_group_cells(table)}
    columns |= {"Reason": _format_cells(table["reason"]), "Images": _format_cells(table["n"], ",")}
    return ReportTable("failed", "Images left out", "Over all of a generator’s prompt sets.", table, columns, 2)


def build_reference_formats_table(audit: Audit) -> ReportTable | None:
    table = audit["formats"]
    formats_table = build_formats_table(table[~table["group"].isin(audit["generators"]["group"])])
    return formats_table and replace(
        formats_table, name="reference-formats", title="The references’ files", collapsed=True
    )
