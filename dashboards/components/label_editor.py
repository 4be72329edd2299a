"""The form that edits one concept, and the list of changes that can be undone."""

import hashlib
from collections.abc import Callable
from textwrap import shorten
from typing import Any, Literal

import pandas as pd
import streamlit as st

from dashboards.charts import show_download_button
from dashboards.components.cards import render_concept_name
from dashboards.markup import show_html, tag
from dashboards.session import Session, current_session
from interp.api import Workspace
from interp.autointerp.review import MAX_TEXT_LENGTHS
from interp.progress import Outcome
from interp.text import format_count
from sae.errors import LouvreError

MAX_LISTED_CHANGES = 3


def _run_edit(action: Callable[[Workspace], Outcome], next_concept: int | None) -> None:
    """Run `action` before the page reruns, and on success navigate to `next_concept` unless it is None."""
    try:
        st.session_state["outcome"] = ("done", action(current_session().acting()).message)
    except LouvreError as error:
        st.session_state["outcome"] = ("refused", str(error))
    else:
        if next_concept is not None:
            st.query_params["id"] = str(next_concept)


def show_last_outcome() -> None:
    state, message = st.session_state.pop("outcome", ("none", ""))
    show_html(tag(f"p.outcome.{state}", message, role="status"))


def _submit_form(
    concept: int, key: str, initial_values: dict[str, Any], next_concept: int | None, **flags: Any
) -> None:
    """Save the fields that differ from `initial_values`, since an edit pins its field against later runs."""
    submitted_values = {field: st.session_state[f"{key}-{field}"] for field in initial_values}
    changed_values: dict[str, Any] = {
        field: "" if field_value is None else field_value
        for field, field_value in submitted_values.items()
        if field_value != initial_values[field]
    }
    _run_edit(
        lambda workspace: workspace.edit(concept, **changed_values, **flags),
        concept if next_concept is None else next_concept,
    )


def show_edit_form(session: Session, concept: int, following_concept: int | None) -> None:
    """Show the form for `concept`. Verifying or excluding it navigates to `following_concept`."""
    row = session.collection.concepts.loc[concept]
    initial_values: dict[str, Any] = dict(row[["description", "subcategory"]].fillna(""))
    initial_values["name"] = row.bare_name if row.named else ""
    initial_values["category"] = row.category_name if pd.notna(row.category_name) else None
    initial_values["aesthetic"] = bool(pd.notna(row.aesthetic) and row.aesthetic)
    # The key changes with the stored values, so that the fields follow an undo.
    key = hashlib.sha256(repr((session.status.dictionary, int(concept), initial_values)).encode()).hexdigest()
    existing_categories = session.collection.get_cached_result("categories", session.workspace.categories)
    categories = list(
        dict.fromkeys(filter(None, [*(category.name for category in existing_categories), initial_values["category"]]))
    )

    def get_field_options(name: str) -> dict[str, Any]:
        return {"value": initial_values[name], "key": f"{key}-{name}", "max_chars": MAX_TEXT_LENGTHS[name]}

    def show_submit_button(
        label: str, next_concept: int | None = None, *, primary: bool = False, **flags: bool
    ) -> None:
        button_type: Literal["primary", "secondary"] = "primary" if primary else "secondary"
        st.form_submit_button(
            label,
            on_click=_submit_form,
            args=(concept, key, initial_values, next_concept),
            kwargs=flags,
            type=button_type,
        )

    with st.form(key, border=False):
        st.text_input("Name", placeholder="What do these pictures share?", **get_field_options("name"))
        st.text_area("Description", height=68, **get_field_options("description"))
        with st.container(horizontal=True):
            st.selectbox(
                "Category",
                categories,
                categories.index(initial_values["category"]) if initial_values["category"] else None,
                key=f"{key}-category",
                placeholder="Choose, or type a new one",
                accept_new_options=True,
            )
            st.text_input("Subcategory", **get_field_options("subcategory"))
        st.checkbox(
            "About the look, not the subject", initial_values["aesthetic"], f"{key}-aesthetic", disabled=row.excluded
        )
        with st.container(horizontal=True):
            show_submit_button("Save")  # First, because Enter submits with the first button.
            if row.verified:
                show_submit_button("Unverify", verified=False)
            else:
                show_submit_button("Verify", following_concept, primary=True, verified=True)
            if row.excluded:
                show_submit_button("Include", excluded=False)
            else:
                show_submit_button("Exclude", following_concept, excluded=True)


def _describe_edits(edits: pd.DataFrame) -> str:
    pairs = zip(edits.field, edits.value, strict=True)
    return " · ".join(
        f"{field}: {shorten(field_value, 50, placeholder='…') or 'cleared'}" for field, field_value in pairs
    )


def show_recent_changes(session: Session) -> None:
    edits = session.collection.get_cached_result("edits", session.workspace.edits)
    active_edits = edits[~edits.undone]
    if active_edits.empty:
        return
    show_html(tag("h3", "Latest changes"))
    for change_id in map(int, active_edits.change.unique()[::-1][:MAX_LISTED_CHANGES]):
        rows = active_edits[active_edits.change == change_id]
        concepts = rows.concept.unique().tolist()
        only_concept = concepts[0] if len(concepts) == 1 else None
        subject = (
            format_count(len(concepts), "concept")
            if only_concept is None
            else render_concept_name(session.collection, only_concept)
        )
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            show_html(
                tag("div", subject, tag("div.note", "From a sheet" if only_concept is None else _describe_edits(rows)))
            )
            undo_arguments = (lambda workspace, change_id=change_id: workspace.undo(change=change_id), only_concept)
            st.button("Undo", f"undo-{change_id}", on_click=_run_edit, args=undo_arguments)
    show_download_button(edits, "edits", "Download every edit")
