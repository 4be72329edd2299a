"""The report's HTML page."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
from markupsafe import Markup

from interp.audit.formatting import format_evidence
from interp.audit.report.view import CohortView
from interp.audit.tables import SECTIONS, Audit
from interp.display import report_images, report_sections
from interp.display.cards import DOCUMENT_POLICY, CardImage, ConceptCard, ConceptLookup, LabelMark
from interp.display.environment import ENVIRONMENT
from interp.display.report_sections import ReportSection
from interp.figures.audit import build_shift_chart
from interp.figures.audit_marks import Chart
from interp.results.reader import Reader

MAX_RELEASE_PAIRS = 3


class ReleaseComparison(NamedTuple):
    row: Any
    chart: Chart
    pairs: list[Any]


class Chapter(NamedTuple):
    key: str
    """The prefix of its anchors and of its figures' file names."""
    view: CohortView
    sections: list[ReportSection]
    releases: list[ReleaseComparison]

    @property
    def charts(self) -> list[Chart]:
        return [chart for section in self.sections for chart in section.charts] + [
            release.chart for release in self.releases
        ]


def build_chapter(key: str, view: CohortView, section_names: Collection[str] = SECTIONS) -> Chapter:
    """Return the chapter for the cohort of `view`, with those of `section_names` that are not empty."""
    sections = [report_sections.build_section(view, name) for name in section_names]
    releases = [
        ReleaseComparison(row, chart, report_images.select_shift_pairs(view, row.a, row.b))
        for number, row in enumerate(view["releases"][:MAX_RELEASE_PAIRS].itertuples(), 1)
        if "releases" in section_names and (chart := build_shift_chart(view, row.a, row.b, number))
    ]
    return Chapter(
        key, view, [section for section in sections if section.sentences or section.charts or section.tables], releases
    )


def collect_charts(chapters: Sequence[Chapter], confounds_section: ReportSection | None) -> dict[str, Chart]:
    """Return the charts of `chapters` and `confounds_section`, keyed by the names that templates use."""
    charts = {f"{chapter.key}-{chart.name}": chart for chapter in chapters for chart in chapter.charts}
    return charts | {f"all-{chart.name}": chart for chart in (confounds_section.charts if confounds_section else [])}


def _compute_meter_offsets(row: Any, limit: float) -> dict[str, float | None]:
    """Return the positions of the effect and interval of `row`, in percent of a scale from -`limit` to `limit`."""
    estimates = {"at": row.effect, "low": row.ci_low, "high": row.ci_high}
    return {
        name: None if pd.isna(estimate) else round(50 + 50 * estimate / limit, 1)
        for name, estimate in estimates.items()
    }


def _compute_meter_limit(generators: Sequence[report_images.GeneratorDeviations]) -> float:
    """Return the largest absolute effect or interval bound in `generators`."""
    effect_bounds = pd.Series(
        [
            estimate
            for generator in generators
            for row in generator.rows
            for estimate in (row.effect, row.ci_low, row.ci_high)
        ]
    )
    return effect_bounds.abs().max()


def _get_audit_marks(row: Any) -> list[LabelMark]:
    """Return the marks that qualify `row`, a row of `deviations` or `shifts`."""
    marks = []
    if row.weak:
        marks.append(LabelMark("weak label", "doubt"))
    if row.compression:
        marks.append(LabelMark("may be compression", "doubt"))
    if not row.discovery:
        marks.append(LabelMark("could be chance"))
    return marks


def _build_deviation_card(reader: Reader, lookup: ConceptLookup, row: Any, has_images: bool) -> ConceptCard:
    """Return a card with an image of the concept of `row`, and beside it a different image from a generator."""
    images = []
    if has_images:
        other_ids = [image_id for image_id in reader.top_ids(row.concept, 2) if image_id != row.example_image_id][:1]
        [concept_image] = lookup.select_images(row.concept, 1, other_ids) or [CardImage(None, "exemplar")]
        generator = row.example_generator if pd.notna(row.example_generator) else ""
        caption = "its own" if row.effect > 0 else generator
        images = [
            concept_image._replace(caption=concept_image.kind),
            CardImage(lookup.get_thumbnail_url(row.example_image_id), generator, caption=caption),
        ]
    return ConceptCard(row.concept, row.label, _get_audit_marks(row), images)


def _build_shift_card(lookup: ConceptLookup, row: Any) -> ConceptCard:
    """Return a card with the two releases' images for one prompt."""
    images = [
        CardImage(lookup.get_thumbnail_url(image_id), generator, caption=generator)
        for image_id, generator in ((row.image_a, row.a), (row.image_b, row.b))
    ]
    return ConceptCard(row.concept, row.label, _get_audit_marks(row), images)


def _has_thumbnails(lookup: ConceptLookup, audit: Audit) -> bool:
    return any(map(lookup.get_thumbnail_url, audit["images"].groupby("group")["image_id"].first()))


def build_template_context(reader: Reader | None, svgs: Mapping[str, str]) -> dict[str, Any]:
    """Return the variables of `audit_macros.html`. `svgs` maps each figure's name to its SVG.

    Without a `reader`, `lookup` is None and only the macros that show no image can be called.
    """
    variables = {
        "report_sections": report_sections,
        "report_images": report_images,
        "SECTIONS": SECTIONS,
        "format_evidence": format_evidence,
        "compute_meter_offsets": _compute_meter_offsets,
        "compute_meter_limit": _compute_meter_limit,
        # Vega has escaped the text in the SVGs.
        "svgs": {name: Markup(svg) for name, svg in svgs.items()},
        "lookup": None,
    }
    if reader is None:
        return variables
    lookup = ConceptLookup(reader, DOCUMENT_POLICY)
    return variables | {
        "lookup": lookup,
        "build_deviation_card": partial(_build_deviation_card, reader, lookup),
        "build_shift_card": partial(_build_shift_card, lookup),
        "has_thumbnails": partial(_has_thumbnails, lookup),
    }


def render_report(
    audit: Audit, reader: Reader, chapters: Sequence[Chapter], svgs: Mapping[str, str], *, synthetic: bool
) -> str:
    """Return the self-contained HTML of `audit`. `svgs` maps each figure's name to its SVG."""
    template = ENVIRONMENT.get_template("report.html")
    return template.render(build_template_context(reader, svgs), audit=audit, chapters=chapters, synthetic=synthetic)
