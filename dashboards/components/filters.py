"""Search, filters and sort order for concepts, bound to URL parameters."""

from collections.abc import Callable

import pandas as pd
import streamlit as st

from dashboards import urls
from dashboards.collection import Collection
from dashboards.components import model_panels
from dashboards.session import Session

RowFunction = Callable[[pd.DataFrame], pd.Series]
MAX_QUERY_WORDS = 12
_STATUS_FILTERS: dict[str, tuple[str, RowFunction]] = {
    "aesthetic": ("About the look", lambda table: table.aesthetic.fillna(False)),
    "other": ("About the subject", lambda table: ~table.aesthetic.fillna(True) & table.named & ~table.excluded),
    "unlabelled": ("Not labelled", lambda table: table.label.isna()),
    "verified": ("Verified", lambda table: table.verified),
    "edited": ("Edited", lambda table: table.edited),
    "stale": ("Stale", lambda table: table.stale),
    "excluded": ("Excluded", lambda table: table.excluded),
}
# Each function returns an ascending sort key.
_SORT_ORDERS: dict[str, tuple[str, RowFunction]] = {
    "common": ("Most common", lambda table: -table.n_images),
    "rare": ("Rarest", lambda table: table.n_images.where(table.n_images > 0)),
    "peak": ("Strongest peak", lambda table: -table.max_activation),
    "score": ("Best score", lambda table: -table.score),
    "name": ("Name", lambda table: table.name.where(table.named).str.lower()),
    "number": ("Number", lambda table: table.index.to_series()),
}
_SEARCH_COLUMNS = ["name", "description", "runners_up", "category_name", "subcategory"]


def _build_score_filters(weak_threshold: float) -> dict[str, tuple[str, RowFunction]]:
    return {
        "0.9": ("0.9 or more", lambda table: table.score >= 0.9),
        "0.8": ("0.8 or more", lambda table: table.score >= 0.8),
        "sound": (f"{weak_threshold} or more", lambda table: table.score >= weak_threshold),
        "weak": ("Weak", lambda table: table.weak),
        "none": ("Not scored", lambda table: table.score.isna()),
    }


def _show_option_selector(
    label: str, name: str, default_label: str, options: dict[str, tuple[str, RowFunction]]
) -> RowFunction | None:
    selected_key = urls.show_selectbox(
        label, name, {"": default_label} | {key: text for key, (text, _) in options.items()}
    )
    return options[selected_key][1] if selected_key else None


def _build_search_texts(concepts: pd.DataFrame) -> pd.DataFrame:
    joined_texts = concepts.name.str.cat(concepts[_SEARCH_COLUMNS[1:]], sep="\n", na_rep="")
    return pd.DataFrame({"name": concepts.name.str.casefold(), "all": joined_texts.str.casefold()})


def find_matching_concepts(collection: Collection, query: str) -> pd.Index:
    """Return the concept whose id is `query`, then those with all its words in the label, then in any text."""
    texts = collection.get_cached_result("search", lambda: _build_search_texts(collection.concepts))
    matches = pd.DataFrame(True, texts.index, texts.columns)
    for word in query.casefold().split()[:MAX_QUERY_WORDS]:
        for column in texts:
            matches[column] &= texts[column].str.contains(word, regex=False)
    id_matches = texts.index[texts.index == urls.parse_integer(query.strip())]
    return id_matches.append([texts.index[matches[column]] for column in texts]).unique()


def show_concept_filters(session: Session) -> pd.DataFrame | None:
    """Show the controls and return the selected concepts, or None while a semantic search is running."""
    collection, concepts = session.collection, session.collection.concepts
    with st.container(horizontal=True, key="filters"):
        query = urls.show_search_box("Search", "q", "A word such as ink, or a number")
        search_modes = {"": "Labels", "meaning": "Meaning (any words)"}
        semantic_search = model_panels.has_text_search(session) and urls.show_selectbox("Search by", "by", search_modes)
        category = urls.show_selectbox("Category", "category", {"": "All categories", **collection.categories.name})
        predicates = [_show_option_selector("Show", "show", "All concepts", _STATUS_FILTERS)]
        if concepts.score.count() or "score" in st.query_params:
            score_filters = _build_score_filters(collection.reader.score_distribution.weak_threshold)
            predicates.append(_show_option_selector("Label’s score", "score", "Any", score_filters))
        sort_key = _show_option_selector("Order", "order", "Best match" if query else "Most important", _SORT_ORDERS)
    if query.strip():
        ranked_ids = (
            model_panels.search_concepts_by_text(session, query)
            if semantic_search
            else find_matching_concepts(collection, query)
        )
        if ranked_ids is None:
            return None
        concepts = concepts.loc[ranked_ids]
    if category:
        concepts = concepts[concepts.category == category]
    for predicate in filter(None, predicates):
        concepts = concepts[predicate(concepts)]
    return concepts.loc[sort_key(concepts).sort_values(kind="stable").index] if sort_key else concepts
