"""The Review page: a queue of labels to check, one at a time beside its images."""

import pandas as pd
import streamlit as st
from markupsafe import Markup

from dashboards import urls
from dashboards.collection import Collection
from dashboards.components import label_editor
from dashboards.components.cards import (
    render_bundled_exemplars,
    render_concept_chip,
    render_concept_name,
    render_image_link,
    render_prototype,
)
from dashboards.components.concept_facts import render_score
from dashboards.markup import render_definitions, render_grid, render_note, show_html, tag
from dashboards.server_options import READ_ONLY_MESSAGE
from dashboards.session import Session, current_session
from interp.results.concept_names import format_label_source

MAX_EVIDENCE_IMAGES = 15
MAX_WEAKER_IMAGES = 5
MAX_UPCOMING_CONCEPTS = 8
_QUEUE_TITLES = {"": "Weakest first", "important": "Most important first", "stale": "Stale", "done": "Reviewed"}


def _build_queue(concepts: pd.DataFrame, order: str) -> pd.Index:
    """Return the concept ids of the queue `order`. The default sorts by score, then by the labeller's confidence."""
    reviewed_mask = concepts.verified | concepts.excluded
    pending_rows = concepts[concepts.label.notna() & ~reviewed_mask].sort_values(
        "mean_activation", ascending=False, kind="stable"
    )
    if order == "done":
        return concepts.index[reviewed_mask | concepts.edited]
    if order == "stale":
        return pending_rows.index[pending_rows.stale]
    return pending_rows.index if order else pending_rows.sort_values(["score", "confidence"], kind="stable").index


def _render_evidence(collection: Collection, concept: int) -> Markup:
    row, reader = collection.concepts.loc[concept], collection.reader
    prototype_images = [prototype_html] if (prototype_html := render_prototype(collection, concept)) else []
    top_ids = reader.top_ids(concept, MAX_EVIDENCE_IMAGES - len(prototype_images))
    exemplar_links = [render_image_link(collection, image_id) for image_id in top_ids]
    weaker_ids = reader.find_quantile_images(concept, [0.75], MAX_WEAKER_IMAGES).image_id
    weaker_links = [render_image_link(collection, image_id) for image_id in weaker_ids if image_id not in top_ids]
    return tag(
        "div.evidence",
        tag("h2", render_concept_name(collection, concept)),
        render_grid("samples", [*prototype_images, *(exemplar_links or render_bundled_exemplars(collection, concept))]),
        *([render_note("And where it is weaker:"), render_grid("samples", weaker_links)] if weaker_links else []),
        render_definitions({"Labelled by": format_label_source(row), "Score": render_score(row)}.items())
        if pd.notna(row.label)
        else "",
    )


def _render_upcoming_concepts(collection: Collection, concepts: pd.Index) -> Markup:
    chips = (
        render_concept_chip(collection, concept, urls.build_updated_url("review", id=concept)) for concept in concepts
    )
    return tag("div", tag("h2", "Up next"), render_grid("chips", chips)) if len(concepts) else Markup()


def _show_concept_review(session: Session, concept: int, queue: pd.Index) -> None:
    index = queue.get_loc(concept) if concept in queue else -1
    upcoming_concepts = queue[index + 1 :].append(queue[: max(index, 0)])[:MAX_UPCOMING_CONCEPTS]
    left_column, right_column = st.columns([3, 2], gap="large")
    with left_column:
        show_html(_render_evidence(session.collection, concept))
    with right_column:
        position_text = f"{index + 1:,} of {len(queue):,}" if index >= 0 else f"{len(queue):,} others in this queue"
        skip_link = (
            tag("a", "Skip →", href=urls.build_updated_url("review", id=upcoming_concepts[0]))
            if len(upcoming_concepts)
            else ""
        )
        show_html(tag("nav.steps.stay", tag("span.note", position_text), skip_link))
        label_editor.show_edit_form(session, concept, upcoming_concepts[0] if len(upcoming_concepts) else None)
        label_editor.show_last_outcome()
        label_editor.show_recent_changes(session)
    show_html(_render_upcoming_concepts(session.collection, upcoming_concepts))


def show_review_page(session: Session) -> None:
    order, tabs = urls.render_tabs("review", "order", _QUEUE_TITLES, reset_parameter="id")
    can_review = session.has_results("index") and not session.read_only
    show_html(tag("div.masthead", tag("h1", "Review"), tabs if can_review else ""))
    if session.read_only:
        st.info(READ_ONLY_MESSAGE)
    if session.read_only or not session.require_stages("index"):
        return
    session.show_stage_notice("label")
    collection, concepts = session.collection, session.collection.concepts
    if not order and concepts.label.count() and not concepts.score.count():
        session.suggest_command(
            "Labels have no scores yet, so those that the labeller was least sure of come first.", "score"
        )
    queue = collection.get_cached_result(f"queue {order}", lambda: _build_queue(concepts, order))
    if "id" not in st.query_params and queue.empty:
        st.info("Nothing is in this queue. Any concept’s page leads here, to edit it.")
        label_editor.show_last_outcome()
        label_editor.show_recent_changes(session)
    elif (concept := urls.get_requested_concept(concepts, next(iter(queue), 0))) is not None:
        _show_concept_review(session, concept, queue)


show_review_page(current_session())
