"""The Overview's results: the audit's findings, each group's signature, and the reference similarities."""

import pandas as pd
import streamlit as st
from markupsafe import Markup

from dashboards import groups, urls
from dashboards.charts import show_chart, show_download_button
from dashboards.collection import Collection, GroupRef
from dashboards.components.cards import render_card, render_concept_name
from dashboards.markup import render_bar_legend, render_bar_row, render_grid, render_note, show_html, tag
from dashboards.session import Session
from interp.figures.groups import build_references_figure
from interp.text import format_count

MAX_SIGNATURES = 8
MAX_RANKING_ROWS = 14
_QUESTIONS = {
    "deviations": "Do the generators differ?",
    "stability": "Does each keep its look?",
    "references": "Nearer to art or to photography?",
    "drift": "Is that changing over the years?",
    "convergence": "Are they growing alike?",
    "releases": "Does a new release look different?",
}


def show_audit_findings(session: Session) -> None:
    """Show the first finding of each audit section, all from the first cohort."""
    findings = session.collection.reader.findings
    if findings is None:
        if any(
            group.kind == "generated" and not groups.is_too_small(session, group)
            for group in session.collection.members
        ):
            session.suggest_command("The generators have not been audited yet.", "audit")
        return
    findings = findings[(findings.level == "finding") & findings.section.isin(_QUESTIONS)]
    cohort = next(iter(findings.cohort.dropna()), None)
    top_findings = findings[findings.cohort.isna() | (findings.cohort == cohort)].drop_duplicates("section")
    audit_link = tag("a", "The whole audit, with its caveats", href=urls.build_url("audit"))
    show_html(tag("h2", "What the audit found"))
    session.show_stage_notice("audit")
    finding_elements = (
        tag(
            "div",
            tag(
                "h3", tag("a", _QUESTIONS[section_name], href=urls.build_url("audit", cohort=cohort, view=section_name))
            ),
            tag("p", text),
        )
        for section_name, text in zip(top_findings.section, top_findings.text, strict=True)
    )
    show_html(
        render_note(f"On the prompt set “{cohort}”. " if cohort else "", audit_link),
        render_grid("lists.sentences", finding_elements),
    )


def _select_signatures(collection: Collection) -> pd.DataFrame:
    """Return signatures with distinct concepts, alternating between kinds. `showing` holds their image ids."""
    reader = collection.reader
    signature_rows = reader.signatures.drop_duplicates("concept")
    top_rows = signature_rows.iloc[signature_rows.groupby("kind").cumcount().argsort(kind="stable")[:MAX_SIGNATURES]]
    image_tables = [
        reader.find_strongest_images(row.concept, reader.get_members(row.kind, row.group), 5)
        for row in top_rows.itertuples()
    ]
    return top_rows.assign(showing=[rows.image_id.tolist() for rows in image_tables]).sort_values("kind", kind="stable")


def show_signatures(collection: Collection) -> None:
    cards = [
        tag(
            "div.signature",
            render_card(
                collection.lookup.load_thumbnails(row.showing),
                row.group,
                "",
                urls.build_group_url(GroupRef(row.kind, row.group)),
            ),
            render_concept_name(collection, row.concept),
            tag("div.note", f"In {row.presence:.0%} of its images, {row.elsewhere:.0%} of the rest"),
        )
        for row in collection.get_cached_result("signatures", lambda: _select_signatures(collection)).itertuples()
    ]
    legend = "For some groups, the concept that they have most beyond all other images. Subjects can cause that too."
    show_html(tag("h2", "What marks a group out"), render_note(legend), render_grid("cards", cards))


def _render_ranking(table: pd.DataFrame, column: str) -> Markup:
    """Return bars for the groups of `table` by `column`. A long ranking keeps only its two ends."""
    is_signed = column == "margin"
    number_format = "+.2f" if is_signed else ".2f"
    ranked_rows = table.sort_values(column, ascending=False)
    max_value = (ranked_rows[column].abs().max() if is_signed else 0) or 1
    omitted_indices = ranked_rows.index[MAX_RANKING_ROWS // 2 : -MAX_RANKING_ROWS // 2]
    rows = [
        render_bar_row(
            urls.render_group_link(GroupRef(kind, name)),
            similarity / max_value,
            format(similarity, number_format),
            signed=is_signed,
        )
        for kind, name, similarity in ranked_rows.drop(omitted_indices)[["kind", "group", column]].itertuples(
            index=False
        )
    ]
    if len(omitted_indices):
        rows.insert(
            MAX_RANKING_ROWS // 2, tag("div.note", f"… {format_count(len(omitted_indices), 'group')} between …")
        )
    return tag("div.ranking", *rows)


def show_reference_similarities(collection: Collection) -> None:
    table = collection.reader.references
    table = table[table.cohort.isna()]
    column = next((name for name in ("margin", "artwork", "photo") if table[name].notna().any()), None)
    if column is None:
        return
    table = table.dropna(subset=column)
    basis_text = (
        f"Each group’s similarity (cosine) to the average artwork and the average photograph, over "
        f"{table.basis.iloc[0]}. A group is left out of its own average. Subjects can move it too."
    )
    if "generated" in collection.kinds:
        basis_text += " A generator counts with all its images here, and with one prompt set at a time in the audit."
    heading = tag("h2", "Nearer to artworks or to photographs?")
    if column != "margin":
        reference_name = "artworks" if column == "artwork" else "photographs"
        legend = render_note(
            f"{basis_text} Only {reference_name} serve as a reference here: a longer bar is nearer to them."
        )
        show_html(heading, legend, _render_ranking(table, column))
        show_download_button(table, "references")
        return
    show_html(heading, render_note(basis_text))
    left_column, right_column = st.columns(2, gap="large")
    with left_column:
        figure = build_references_figure(table)
        for trace, (kind, rows) in zip(figure.data, table.groupby("kind"), strict=True):
            trace.update(meta="links", customdata=[urls.build_group_url(GroupRef(kind, name)) for name in rows.group])
        show_chart(figure, table, "references")
    with right_column:
        show_html(
            render_note("The difference between the two."),
            render_bar_legend("artworks", "photographs"),
            _render_ranking(table, column),
        )
