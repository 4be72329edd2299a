"""The Overview page: the workspace's contents, main results and unfinished stages."""

from collections import Counter
from itertools import chain, zip_longest

import streamlit as st
from markupsafe import Markup

from dashboards import urls
from dashboards.collection import Collection
from dashboards.components import findings
from dashboards.components.cards import render_card, render_concept_card, render_group_card
from dashboards.components.sentences import render_code_spans
from dashboards.markup import render_definitions, render_grid, render_note, show_html, tag
from dashboards.navigation import get_page_title
from dashboards.session import Session, current_session
from interp.text import format_count

MAX_CONCEPTS = 8
MAX_CATEGORIES = 14
MAX_GROUPS = 8
MAX_SOURCES = 12
_STAGE_TITLES = {
    "add": "Images",
    "train": "Dictionary",
    "index": "Exemplars",
    "profile": "Profiles",
    "render": "Prototypes",
    "label": "Labels",
}


def _get_stage_title(stage: str) -> str:
    return _STAGE_TITLES.get(stage, stage.capitalize())


def _render_totals(session: Session) -> Markup:
    collection = session.collection
    kind_counts = Counter(group.kind for group in collection.members)
    artist_count, generator_count = kind_counts.pop("artwork", 0), kind_counts.pop("generated", 0)
    totals = [
        (session.status.images, "image", "image"),
        (artist_count, "artist", "artists"),
        (generator_count, "generator", "generators"),
        (kind_counts.total(), "other group" if artist_count or generator_count else "group", "artists"),
    ]
    if session.has_results("index"):
        totals += [
            (len(collection.concepts), "concept", "concepts"),
            (collection.concepts.label.count(), "label", "runs"),
        ]
    formatted_totals = (
        (*format_count(total, noun).split(maxsplit=1), page) for total, noun, page in totals if total or noun == "image"
    )
    return tag(
        "div.totals",
        *(tag("a", tag("b", total), " ", noun, href=urls.build_url(page)) for total, noun, page in formatted_totals),
    )


def _render_status(session: Session) -> Markup:
    status = session.status
    rows = [
        tag(
            "div.stage",
            tag("span", _get_stage_title(stage.name)),
            tag(f"span.state.{stage.state}", stage.state),
            tag(
                "span.note",
                stage.detail,
                tag("code", session.get_stage_command(stage.name)) if stage.state in ("missing", "stale") else "",
            ),
        )
        for stage in status.stages
    ]
    facts = [
        ("Workspace", session.redact_path(status.workspace)),
        ("Encoder", session.redact_path(status.space or "None yet")),
    ]
    if status.spending:
        facts.append(("Hosted models", str(status.spending)))
    for name, source in list(status.sources.items())[:MAX_SOURCES]:
        skipped_text = "".join(
            f"; {skipped_count:,} skipped: {reason}" for reason, skipped_count in source["skipped"].items()
        )
        facts.append(
            ("Source", f"{session.redact_path(name)} ({format_count(source['records'], 'record')}{skipped_text})")
        )
    if len(status.sources) > MAX_SOURCES:
        facts.append(("", f"and {len(status.sources) - MAX_SOURCES:,} more"))
    return tag("div", tag("h2", "This workspace"), *rows, render_definitions(facts))


def _render_top_concepts(collection: Collection) -> Markup:
    see_all_link = tag("a", "See them all", href=urls.build_url("concepts"))
    categories = [
        render_card(
            collection.lookup.select_images(row.first, 3),
            row.name,
            format_count(row.size, "concept") + ("" if row.aesthetic else " · not aesthetic"),
            urls.build_taxonomy_url(row.Index),
        )
        for row in collection.categories.head(MAX_CATEGORIES).itertuples()
    ]
    return tag(
        "div",
        tag("h2", "Leading concepts"),
        render_note("Recurring visual traits, found in the images themselves. ", see_all_link),
        render_grid(
            "cards", (render_concept_card(collection, concept) for concept in collection.concepts.index[:MAX_CONCEPTS])
        ),
        *([tag("h2", "Categories"), render_grid("categories", categories)] if categories else []),
    )


def _render_groups(session: Session) -> Markup:
    collection = session.collection
    groups_by_size = sorted(collection.members, key=lambda group: -len(collection.members[group]))
    groups_by_kind = ([group for group in groups_by_size if group.kind == kind] for kind in sorted(collection.kinds))
    groups = sorted([group for group in chain.from_iterable(zip_longest(*groups_by_kind)) if group][:MAX_GROUPS])
    truncation_text = f"{len(groups)} of {len(groups_by_size):,}. " if len(groups) < len(groups_by_size) else ""
    see_all_link = tag("a", f"All {get_page_title(session, 'artists').lower()}", href=urls.build_url("artists"))
    cards = render_grid("cards", (render_group_card(collection, group) for group in groups))
    return tag(
        "div",
        tag("h2", "Groups"),
        render_note(truncation_text, see_all_link if session.has_results("index") else ""),
        cards,
    )


def show_overview_page(session: Session) -> None:
    status, collection = session.status, session.collection
    show_html(tag("h1", "Overview"), _render_totals(session))
    for warning in status.warnings:
        show_html(tag("p.warning.audit", *render_code_spans(session.redact_sources(warning))))
    unfinished_stages = [stage.name for stage in status.stages if stage.state in ("missing", "stale")]
    if unfinished_stages:
        names = ", ".join(_get_stage_title(stage).lower() for stage in unfinished_stages)
        st.info(f"Missing or out of date: {names}. If a job is running, reload to follow it. If not, run:")
        command = session.get_stage_command(unfinished_stages[0]) if session.dictionary else session.get_next_command()
        st.code(command, language=None, wrap_lines=True)
    if session.has_results("index"):
        show_html(_render_top_concepts(collection))
    has_profiles = (
        session.has_results("index") and session.has_results("profile") and not collection.concepts.excluded.all()
    )
    if has_profiles and len(collection.reader.signatures):
        findings.show_signatures(collection)
    elif collection.members:
        show_html(_render_groups(session))
    if has_profiles:
        findings.show_reference_similarities(collection)
        findings.show_audit_findings(session)
    show_html(_render_status(session))


show_overview_page(current_session())
