"""The gallery of concepts, and their map."""

import pandas as pd
import streamlit as st

from dashboards import urls
from dashboards.charts import show_download_button
from dashboards.components.cards import render_concept_card
from dashboards.components.concept_map import render_concept_map
from dashboards.components.filters import show_concept_filters
from dashboards.markup import render_grid, render_note, show_html, tag
from dashboards.session import Session, current_session
from interp.text import format_count

PAGE_SIZE = 24


def _show_gallery(session: Session, concepts: pd.DataFrame) -> None:
    page_slice, pager = urls.paginate_items("concepts", len(concepts), PAGE_SIZE)
    legend = (
        " The sphere is its prototype: a plain white ball, given only that concept."
        if session.has_results("render")
        else ""
    )
    show_html(
        render_note(f"{format_count(len(concepts), 'concept')}, each with the images that show it most.{legend}"),
        render_grid(
            "cards", (render_concept_card(session.collection, concept) for concept in concepts.index[page_slice])
        ),
        pager,
    )
    show_download_button(lambda: session.collection.reader.get_shareable_concepts(concepts.index), "concepts")


def _show_map(session: Session, concepts: pd.DataFrame) -> None:
    layout = session.collection.reader.layout
    if layout is None:
        session.suggest_command("This dictionary has no map yet.", "index")
        return
    show_html(render_concept_map(session.collection, layout, concepts))
    show_download_button(
        lambda: concepts[["label", "weak", "category"]].reset_index().merge(layout[["concept", "x", "y"]]), "map"
    )


def show_concepts_page(session: Session) -> None:
    view, tabs = urls.render_tabs("concepts", "view", {"": "Gallery", "map": "Map"})
    show_html(tag("div.masthead", tag("h1", "Concepts"), tabs if session.has_results("index") else ""))
    if not session.require_stages("index"):
        return
    session.show_stage_notice("index", "render", "label")
    concepts = show_concept_filters(session)
    if concepts is None:
        return
    if concepts.empty:
        st.info("No concept matches. Try fewer words, or clear the filters.")
    elif view:
        _show_map(session, concepts)
    else:
        _show_gallery(session, concepts)


show_concepts_page(current_session())
