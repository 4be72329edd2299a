"""The sentences, charts and tables of each audit section, independent of the layout."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd

from interp.audit.report.view import CohortView
from interp.audit.tables import SECTIONS, Audit
from interp.display import report_tables
from interp.display.report_tables import ReportTable
from interp.figures import audit as figures
from interp.figures import audit_trends as trends
from interp.figures.audit_marks import Chart
from interp.stats.reporting import DISCOVERY_Q, Sentence

DISCOVERY_NOTE = (
    f"A discovery is a result with q under {DISCOVERY_Q}: of all the audit’s discoveries, at most {DISCOVERY_Q:.0%} "
    "are expected to be false. Anything else could be chance, which does not mean that there is no difference."
)
TERMS = {
    "Concept": "A visual property that the dictionary found in images. Its activation is how strongly an image shows "
    "it. Labels come from a model unless someone edited them, and may be wrong: check them against the pictures.",
    "Aesthetic profile": "A generator’s mean activation of each audited concept.",
    "Cohort": "Generators that were given the same prompts, or that all lack prompts. Numbers hold within one cohort.",
    "Margin": "A generator’s similarity to the photographic reference minus that to the art-historical one.",
    "Noise floor": "The distance that two samples of one and the same generator would be apart.",
    "Weak label": "The label was tested, and does not pick out the concept’s images reliably. The difference stands, "
    "but its name is in doubt. A label without the mark may never have been tested: `louvre score` does that.",
    "May be compression": "The generators’ file formats differ, and compression alone moves this concept at least "
    "half as far as the difference that was found.",
}
NO_COHORT_NOTE = "A generator that shares too few prompts with the others is compared with none of them."
_CODE_SPAN_PATTERN = re.compile(r"`(louvre [^`]*|--[^`]*|[a-z_.]+)`")
_AUDIT_WIDE_SECTIONS = ("scope", "releases", "confounds")
"""Sections whose audit-wide `missing` sentences are listed as limits, and not under every cohort."""
_MAX_SUMMARY_FINDINGS = {"deviations": 1, "stability": 2, "references": 1, "convergence": 1, "releases": 1}
_EXHIBIT_BUILDERS: dict[str, Callable[[CohortView], Sequence[Chart | ReportTable | None]]] = {
    "scope": lambda view: [report_tables.build_generators_table(view)],
    "deviations": lambda view: [figures.build_deviation_chart(view)],
    "categories": lambda view: [figures.build_category_chart(view)],
    "stability": lambda view: [
        figures.build_stability_chart(view),
        figures.build_classifier_chart(view),
        figures.build_confusion_chart(view),
    ],
    "references": lambda view: [
        *([] if view.cohort is None else [trends.build_similarity_chart(view), trends.build_margin_chart(view)]),
        report_tables.build_references_table(view),
        report_tables.build_nearest_artists_table(view),
    ],
    "drift": lambda view: [
        *(trends.drift(view, measure) for measure in (*trends.REFERENCE_COLOURS, "margin")),
        trends.build_slope_chart(view),
        report_tables.build_drift_years_table(view),
        report_tables.build_drift_families_table(view),
    ],
    "convergence": lambda view: [
        trends.build_convergence_chart(view),
        trends.build_convergence_change_chart(view),
        report_tables.build_convergence_pairs_table(view),
    ],
    "releases": lambda view: [trends.build_release_chart(view)],
    "confounds": lambda view: [
        report_tables.build_formats_table(figures.sort_by_generator(view, view["formats"])),
        report_tables.build_failed_images_table(view),
    ],
}


class ReportSection(NamedTuple):
    name: str
    title: str
    sentences: list[Sentence]
    charts: list[Chart]
    tables: list[ReportTable]


def _parse_sentences(rows: pd.DataFrame) -> list[Sentence]:
    return [Sentence(*row) for row in rows[list(Sentence._fields)].itertuples(index=False)]


def _assemble_section(
    name: str, sentences: list[Sentence], exhibits: Sequence[Chart | ReportTable | None]
) -> ReportSection:
    charts = [exhibit for exhibit in exhibits if isinstance(exhibit, Chart)]
    return ReportSection(
        name, SECTIONS[name], sentences, charts, [exhibit for exhibit in exhibits if isinstance(exhibit, ReportTable)]
    )


def get_audit_sentences(audit: Audit, *section_names: str) -> list[Sentence]:
    """Return the sentences of `section_names` that apply to the whole `audit`."""
    table = audit["findings"]
    return _parse_sentences(table[table["cohort"].isna() & table["section"].isin(section_names)])


def get_cohort_sentences(view: CohortView, section_name: str) -> list[Sentence]:
    """Return the cohort's sentences in `section_name`, or if there are none the audit's reason for that."""
    if view.cohort is None:
        return []
    table = view["findings"]
    cohort_sentences = _parse_sentences(table[table["section"].eq(section_name)])
    missing_reasons = [
        sentence
        for sentence in get_audit_sentences(view.audit, section_name)
        if sentence.level == "missing" and section_name not in _AUDIT_WIDE_SECTIONS
    ]
    insufficient_data_reasons = _parse_sentences(table.query("section == 'deviations' and level == 'missing'"))
    return (cohort_sentences + missing_reasons) or (insufficient_data_reasons if section_name != "confounds" else [])


def build_section(view: CohortView, section_name: str) -> ReportSection:
    """Return the section `section_name` for the cohort of `view`."""
    return _assemble_section(
        section_name, get_cohort_sentences(view, section_name), _EXHIBIT_BUILDERS[section_name](view)
    )


def build_confounds_section(audit: Audit) -> ReportSection:
    """Return the section with the checks that run once for all cohorts."""
    return _assemble_section(
        "confounds",
        get_audit_sentences(audit, "confounds"),
        [figures.build_reencoding_chart(audit), report_tables.build_reference_formats_table(audit)],
    )


def summarize_findings(view: CohortView) -> dict[str, list[Sentence]]:
    """Return by section name the top findings of `view`, or else the reason that there are none."""
    sentences_by_section = {
        "scope": [sentence for sentence in get_cohort_sentences(view, "scope") if sentence.level != "finding"]
    }
    for name in ("deviations", "stability", "references", "drift", "convergence", "releases"):
        sentences = get_cohort_sentences(view, name)
        findings = [sentence for sentence in sentences if sentence.level == "finding"]
        if name == "drift":
            # There is one sentence for each row. A trend within families is summarised only if it is a discovery.
            top_mask = view["drift"]["scope"].eq("all") | view["drift"]["discovery"]
            findings = [sentence for sentence, is_top in zip(findings, top_mask, strict=False) if is_top]
        selected_sentences = findings[: _MAX_SUMMARY_FINDINGS.get(name)] + [
            sentence for sentence in sentences if sentence.level == "missing"
        ]
        if name == "deviations":
            # The top deviation, and the smallest detectable difference.
            selected_sentences += findings[1:2] + [sentence for sentence in sentences if sentence.level == "note"]
        sentences_by_section[name] = selected_sentences
    sentences_by_section["confounds"] = get_cohort_sentences(view, "confounds")
    return {name: section_sentences for name, section_sentences in sentences_by_section.items() if section_sentences}


def split_code_spans(text: str) -> list[tuple[str, bool]]:
    """Split `text`, a sentence written by louvre, into (segment, whether it is a command or column name)."""
    return [(segment, index % 2 == 1) for index, segment in enumerate(_CODE_SPAN_PATTERN.split(text))]


def get_limitations(audit: Audit) -> list[Sentence]:
    """Return the notes that qualify every cohort's findings, except those that a section already states."""
    return [
        sentence
        for sentence in get_audit_sentences(audit, *SECTIONS)
        if sentence.level == "note" or (sentence.level == "missing" and sentence.section in _AUDIT_WIDE_SECTIONS)
    ]


def get_provenance(audit: Audit) -> dict[str, str]:
    """Return the hashes, seed and versions needed to check a reproduction of `audit`."""
    methods, hashes = audit.methods, audit.methods["hashes"]
    return {
        "Audit": methods["inputs"],
        "Images": hashes["images"],
        "Embedding space": hashes["space"],
        "Dictionary": hashes["dictionary"],
        "Vocabulary": f"{hashes['vocabulary']} ({methods['vocabulary']})",
        "Seed": str(methods["seed"]),
        "Versions": ", ".join(f"{name} {version}" for name, version in methods["versions"].items()),
    }
