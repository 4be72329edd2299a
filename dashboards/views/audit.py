"""The Audit page: one cohort and section at a time, with the report's sentences, figures and tables."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import streamlit as st
from markupsafe import Markup

from dashboards import urls
from dashboards.charts import show_download_button
from dashboards.components.cards import (
    render_concept_chip,
    render_concept_name,
    render_image_link,
    render_small_concept_card,
)
from dashboards.components.deviations import render_compression_mark
from dashboards.components.sentences import find_named_group, render_code_spans, render_sentences
from dashboards.markup import render_definitions, render_grid, render_note, render_table, show_html, tag
from dashboards.session import Session, current_session
from interp.audit.formatting import format_evidence
from interp.audit.report.view import CohortView, views
from interp.audit.tables import SECTIONS, Audit
from interp.display import report_images, report_sections
from interp.display.report_tables import GroupCell, ReportTable
from interp.figures.audit import build_shift_chart
from interp.figures.audit_marks import Chart
from interp.stats.reporting import Sentence

TABS = {
    "findings": "Findings",
    "scope": "Generators",
    "deviations": "Concepts",
    "stability": "Stability and classifier",
    "references": "References",
    "drift": "Drift",
    "convergence": "Convergence",
    "releases": "Releases",
    "confounds": "Confounds",
    "methods": "Methods",
}


_MAX_TOP_DISCOVERIES = 6
_TABS_WITHOUT_COHORT = ("findings", "scope", "references", "confounds", "methods")


def _render_cell(session: Session, cell: str | GroupCell) -> str:
    if not isinstance(cell, GroupCell):
        return cell
    return urls.render_group_link(group) if (group := find_named_group(session.collection.members, cell)) else cell.text


def _show_chart(chart: Chart) -> None:
    show_html(tag("h3.exhibit", chart.title))
    with st.container(key=f"audit-{'wide' if chart.wide else 'half'}-{chart.name}"):
        st.vega_lite_chart(spec=chart.spec | {"background": "transparent"}, width="stretch")
    show_html(tag("p.note.audit", *render_code_spans(chart.caption)))
    show_download_button(chart.table, chart.name)


def _show_table(session: Session, report_table: ReportTable) -> None:
    rows = ([_render_cell(session, cell) for cell in row] for row in report_table.rows)
    body = (
        render_table(list(report_table.columns), rows, report_table.text_column_count),
        render_note(report_table.caption),
    )
    if report_table.collapsed:
        show_html(tag("details.listing", tag("summary", report_table.title), *body))
    else:
        show_html(tag("div.listing", tag("h3.exhibit", report_table.title), *body))
        show_download_button(report_table.table, report_table.name)


def _show_section(
    session: Session, view: CohortView, section: report_sections.ReportSection, extra_sentences: Sequence[Sentence] = ()
) -> None:
    show_html(render_sentences(session, view.audit, [*section.sentences, *extra_sentences]))
    half_width_charts = [chart for chart in section.charts if not chart.wide]
    for start in range(0, len(half_width_charts), 2):
        for column, chart in zip(st.columns(2, gap="large"), half_width_charts[start : start + 2], strict=False):
            with column:
                _show_chart(chart)
    for chart in section.charts:
        if chart.wide:
            _show_chart(chart)
    for report_table in section.tables:
        _show_table(session, report_table)


def _render_caveat_marks(row: Any) -> Markup:
    return render_compression_mark(row) + ("" if row.discovery else tag("span.badge", "could be chance"))


def _render_change(row: Any, name: Markup, positive_text: str, negative_text: str) -> Markup:
    direction = tag("b.more", positive_text) if row.effect > 0 else tag("b.less", negative_text)
    return tag("div.change", direction, name, _render_caveat_marks(row))


def _show_discoveries(session: Session, view: CohortView) -> None:
    generators = [generator for generator in report_images.select_top_deviations(view) if generator.discovery_count]
    rows = [
        (
            _render_cell(session, GroupCell(generator.group)) if row is generator.rows[0] else "",
            _render_change(row, render_concept_chip(session.collection, row.concept), "More", "Less"),
            f"{row.effect:+.2f} ({format_evidence(row, '+.2f')})",
            f"{row.z:+.1f}",
        )
        for generator in generators
        for row in generator.rows
    ]
    if rows:
        legend = render_note(
            f"Up to {report_images.MAX_CARDS_PER_GENERATOR} for each generator. z only describes; it is no test."
        )
        table_html = render_table(["Generator", "Concept", "Difference in mean activation", "z"], rows, 2)
        show_html(tag("div.listing", tag("h3.exhibit", "The leading discoveries"), table_html, legend))
        show_download_button(view["deviations"], "all-deviations", "Download every concept’s test")


def _show_release_comparison(session: Session, view: CohortView) -> None:
    pairs = {f"{row.a} → {row.b}": (row.a, row.b) for row in view["releases"].itertuples()}
    if not pairs:
        return
    earlier_release, later_release = pairs[
        urls.show_selectbox("Two releases", "pair", dict(zip(pairs, pairs, strict=True)))
    ]
    left_column, right_column = st.columns(2, gap="large")
    with left_column:
        if chart := build_shift_chart(view, earlier_release, later_release, 1):
            _show_chart(chart)
    with right_column:
        cards = [
            tag(
                "div",
                render_grid(
                    "before-after",
                    (render_image_link(session.collection, image_id) for image_id in (row.image_a, row.image_b)),
                ),
                _render_change(row, render_concept_name(session.collection, row.concept), "Gained", "Shed"),
                tag("div.note.prompt", row.prompt if pd.notna(row.prompt) else f"Prompt {row.prompt_key}"),
            )
            for row in report_images.select_shift_pairs(view, earlier_release, later_release)
        ]
        if cards:
            order_text = (
                _render_cell(session, GroupCell(earlier_release)),
                " is on the left and ",
                _render_cell(session, GroupCell(later_release)),
                " on the right. ",
            )
            show_html(
                tag("h3.exhibit", "On the same prompts"),
                render_note(*order_text, report_images.PAIRS_CAPTION),
                render_grid("changes", cards),
            )


def _render_top_discoveries(session: Session, view: CohortView) -> Markup:
    """Return cards for the top discovery of each of the generators with the most discoveries."""
    rows = [cards.rows[0] for cards in report_images.select_top_deviations(view) if cards.discovery_count][
        :_MAX_TOP_DISCOVERIES
    ]
    cards = (
        tag(
            "div",
            render_small_concept_card(session.collection, row.concept),
            _render_change(row, tag("span.name", _render_cell(session, GroupCell(row.group))), "More in", "Less in"),
        )
        for row in rows
    )
    return render_grid("small.leading", cards) if rows else Markup()


def _show_findings(session: Session, view: CohortView) -> None:
    rows = (
        element
        for section_name, section_sentences in report_sections.summarize_findings(view).items()
        for element in (
            tag("dt", tag("a", SECTIONS[section_name], href=urls.build_updated_url("audit", view=section_name))),
            tag("dd", render_sentences(session, view.audit, section_sentences)),
        )
    )
    missing_reasons = [
        sentence
        for sentence in report_sections.get_audit_sentences(view.audit, *SECTIONS)
        if sentence.level == "missing"
    ]
    show_html(
        _render_top_discoveries(session, view),
        render_note(report_sections.DISCOVERY_NOTE),
        tag("dl.audit", *rows) if view.cohort is not None else render_sentences(session, view.audit, missing_reasons),
        tag("h2", "Limits"),
        render_sentences(
            session,
            view.audit,
            report_sections.get_audit_sentences(view.audit, "scope")[:1] + report_sections.get_limitations(view.audit),
        ),
    )
    show_download_button(view.audit["findings"], "findings", "Download every sentence")


def _show_methods(audit: Audit) -> None:
    terms = ((term, tag("span", *render_code_spans(text))) for term, text in report_sections.TERMS.items())
    show_html(
        tag(
            "div.audit",
            tag("p", audit.methods["paragraph"]),
            render_definitions(report_sections.get_provenance(audit).items()),
            tag("h2", "Terms"),
            render_definitions(terms),
        )
    )


def _show_tab(session: Session, view: CohortView, tab_name: str) -> None:
    if tab_name == "findings":
        _show_findings(session, view)
    elif tab_name == "methods":
        _show_methods(view.audit)
    else:
        notes = [
            sentence
            for sentence in report_sections.get_audit_sentences(view.audit, tab_name)
            if sentence.level == "note"
        ]
        _show_section(
            session,
            view,
            report_sections.build_section(view, tab_name),
            notes if tab_name in ("references", "drift") else [],
        )
    if tab_name == "deviations":
        _show_discoveries(session, view)
        show_html(tag("h2", SECTIONS["categories"]))
        _show_section(session, view, report_sections.build_section(view, "categories"))
    elif tab_name == "releases":
        _show_release_comparison(session, view)
    elif tab_name == "confounds":
        show_html(tag("h2", "For all cohorts"))
        _show_section(session, view, report_sections.build_confounds_section(view.audit))


def _load_cohort_views(session: Session) -> dict[str, CohortView]:
    """Return the audit's views, keyed by the value of the `cohort` parameter."""
    members = session.collection.members

    def get_group_url(name: str) -> str | None:
        return urls.build_group_url(group) if (group := find_named_group(members, GroupCell(name))) else None

    return {view.cohort or "(none)": view for view in views(session.workspace.read_audit(), get_group_url)}


def show_audit_page(session: Session) -> None:
    show_html(tag("h1", "Audit"))
    if not session.require_stages("index"):
        return
    if not session.has_results("audit"):
        session.suggest_command("The generators have not been audited yet.", "audit")
        return
    cohort_views = session.collection.get_cached_result("audit", lambda: _load_cohort_views(session))
    if next(iter(cohort_views.values())).audit.stale:
        session.suggest_command("Images, labels or edits have changed since this audit was made.", "audit")
    key, cohort_tabs = urls.render_tabs(
        "audit", "cohort", {key: view.cohort or view.title for key, view in cohort_views.items()}, "pair"
    )
    view = cohort_views[key]
    cohort_warning = ". Numbers from two cohorts cannot be compared." if len(cohort_views) > 1 else ""
    if len(cohort_views) > 1:
        show_html(tag("div.cohorts", tag("span.note", "Cohort (prompt set)"), cohort_tabs))
    tab_options = (
        TABS if view.cohort is not None else {name: TABS[name] for name in TABS if name in _TABS_WITHOUT_COHORT}
    )
    name, tabs = urls.render_tabs("audit", "view", tab_options, "pair")
    show_html(render_note(view.size + cohort_warning), tabs)
    if view.cohort is None:
        show_html(render_note(report_sections.NO_COHORT_NOTE))
    _show_tab(session, view, name)
    show_html(
        tag(
            "p.note.audit",
            "To pass this on as one file, with tables and figures: ",
            tag("code", session.get_stage_command("report")),
        )
    )


show_audit_page(current_session())
