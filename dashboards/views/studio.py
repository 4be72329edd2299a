"""The Studio page: mix and edit a style profile, preview it on an image, and save it."""

from base64 import b64decode
from typing import Any

import streamlit as st
from markupsafe import Markup

from dashboards import groups, urls
from dashboards.collection import GroupRef
from dashboards.components import model_panels, uploads
from dashboards.components.cards import render_card, render_thumbnail
from dashboards.components.style_controls import SAVED_STYLE_PREFIX, show_style_editor
from dashboards.markup import render_grid, render_image, render_note, show_html, tag
from dashboards.server_options import READ_ONLY_MESSAGE
from dashboards.session import Session, current_session
from dashboards.workers.polling import poll_model_task
from interp.api.steering import DEFAULT_STYLIZE_SIZE, PREVIEW_SIZE
from interp.runtime.context import NO_IMAGES_MESSAGE
from sae.errors import UserError
from steering.styles import StyleProfile

MAX_SUGGESTED_IMAGES = 8
MAX_SUGGESTED_STYLES = 9
MAX_NAME_LENGTH = 48


def _suggest_images(session: Session) -> list[str]:
    """Return a few image ids to steer, from the largest groups, and photographs if there are any."""
    members = session.collection.members
    candidate_groups = [ids for group, ids in members.items() if group.kind == "photo"] or list(members.values())
    candidate_groups.sort(key=len, reverse=True)
    images_per_group = -(-MAX_SUGGESTED_IMAGES // max(len(candidate_groups), 1))
    return list(
        dict.fromkeys(
            image_id for ids in candidate_groups[:MAX_SUGGESTED_IMAGES] for image_id in ids[:images_per_group]
        )
    )[:MAX_SUGGESTED_IMAGES]


def _load_content_image(session: Session, suggested_ids: list[str]) -> tuple[Markup, dict[str, Any]] | None:
    """Return the markup and the worker reference of the image to steer, or None if there is none."""
    image_id = st.query_params.get("id", "")
    if image_id == uploads.UPLOAD_ID:
        upload = uploads.load_upload(session)
        return (render_image(upload.webp, upload.name), upload.reference) if upload else None
    image_id = image_id if session.collection.get_record(image_id) else next(iter(suggested_ids), "")
    if not image_id:
        return None
    image_html = tag("a.image", render_thumbnail(session.collection, image_id), href=urls.build_image_url(image_id))
    return image_html, model_panels.build_image_reference(session, image_id)


def _show_preview(session: Session, style: StyleProfile) -> None:
    suggested_ids, preview_container, status_container = (
        _suggest_images(session),
        st.container(key="easel"),
        st.container(key="studio-status"),
    )
    with status_container:
        content, steered_data = _load_content_image(session, suggested_ids), None
        size = DEFAULT_STYLIZE_SIZE if st.query_params.get("size") == "full" else PREVIEW_SIZE
        if content and style.concepts:
            # Omit the labels, so that renaming a concept does not invalidate the cached image.
            unnamed_style = StyleProfile(dictionary=style.dictionary).with_weights(style.weights)
            steered_data = poll_model_task(
                session, "steer_image", "Steering", image_reference=content[1], style=unnamed_style.to_toml(), size=size
            )
        if steered_data:
            with st.container(horizontal=True, vertical_alignment="center"):
                st.download_button(
                    "Download the picture",
                    b64decode(steered_data),
                    "steered.webp",
                    "image/webp",
                    on_click="ignore",
                    type="tertiary",
                    icon=":material/download:",
                )
                size_toggle = (
                    ("Back to quick previews", None)
                    if size == DEFAULT_STYLIZE_SIZE
                    else (f"Render at {DEFAULT_STYLIZE_SIZE} px", "full")
                )
                show_html(
                    tag(
                        "div.stay.note",
                        tag("a", size_toggle[0], href=urls.build_updated_url("studio", size=size_toggle[1])),
                    )
                )
    if content:
        with preview_container:
            show_html(_render_image_pair(*content, steered_data, is_pending=bool(style.concepts)))
    choices = (
        tag(
            "a.image",
            render_thumbnail(session.collection, image_id),
            href=urls.build_updated_url("studio", id=image_id),
        )
        for image_id in suggested_ids
    )
    picker_link = tag("a", "any image’s page", href=urls.build_url("image"))
    show_html(
        render_note("Another picture: one of these, an upload, or from ", picker_link, "."),
        tag("div.stay.grid.offered", *choices),
    )
    uploads.show_uploader()


def _render_image_pair(
    original_html: Markup, image_reference: dict[str, Any], steered_data: str | None, *, is_pending: bool
) -> Markup:
    """Return the original and steered images. While `is_pending`, the previous result is shown dimmed."""
    source_hash = hash(image_reference["data"])
    if steered_data:
        st.session_state["steered"] = (source_hash, steered_data)
    last_source_hash, last_steered_data = st.session_state.get("steered", (None, None))
    if steered_data or (is_pending and last_source_hash == source_hash):
        steered_html = render_image(
            b64decode(last_steered_data), "The steered picture", "steered" if steered_data else "outdated"
        )
    else:
        steered_html = tag(
            "div.pending",
            original_html if is_pending else "",
            "" if is_pending else "Choose a style, or add a concept.",
        )
    figures = (
        tag("figure", image_html, tag("figcaption", text))
        for image_html, text in ((original_html, "Before"), (steered_html, "After"))
    )
    return render_grid("easel", figures)


def _show_save_form(session: Session, style: StyleProfile) -> None:
    show_html(tag("h2", "Keep it"))
    edited_parameters = {"w", "strength", "concept"} & set(st.query_params)
    origin = f"{style.origin} Edited in the Studio.".strip() if edited_parameters else style.origin
    style = session.workspace.style_profile(style.model_copy(update={"origin": origin}))
    with st.form("save", border=False):
        name = st.text_input("Name", key="style-name", max_chars=MAX_NAME_LENGTH, placeholder="Such as misty harbour")
        with st.container(horizontal=True, vertical_alignment="center"):
            is_submitted = st.form_submit_button("Save the profile", type="primary", key="save-style")
            overwrite = st.checkbox("Replace a saved profile of this name", key="replace")
    if is_submitted:
        try:
            if not any(character.isalnum() for character in name):
                raise UserError("Give the profile a name with a letter or a digit in it.")
            path = session.acting().save_style(style.model_copy(update={"name": name.strip()}), replace=overwrite)
        except UserError as error:
            message = str(error).replace("--redo to replace it", "tick the box to replace it")
            show_html(tag("p.note.refusal", message))
        else:
            link = tag(
                "a",
                path.stem,
                href=urls.build_url("studio", style=f"{SAVED_STYLE_PREFIX}{path.stem}", id=st.query_params.get("id")),
            )
            show_html(
                tag("p.note.saved", "Saved as ", link, ". Its file works with louvre stylize:", tag("code", str(path)))
            )
    st.download_button(
        "Download the profile",
        style.to_toml(),
        "style.toml",
        "application/toml",
        on_click="ignore",
        type="tertiary",
        icon=":material/download:",
    )


def _show_suggested_styles(session: Session) -> None:
    candidate_groups = [
        group
        for group in groups.list_stored_groups(session)
        if group.kind != "photo" and not groups.is_too_small(session, group)
    ]
    if len(candidate_groups) < 2:
        candidate_groups = [
            GroupRef("cluster", name) for name in groups.list_groupings(session).get("cluster", [])
        ] or candidate_groups
    cards = (
        render_card(
            session.collection.lookup.load_thumbnails(groups.select_cover_images(session, group)[:3]),
            group.name,
            group.role.capitalize(),
            urls.build_updated_url("studio", style=group.key),
        )
        for group in candidate_groups[:: max(1, len(candidate_groups) // MAX_SUGGESTED_STYLES)][:MAX_SUGGESTED_STYLES]
    )
    show_html(render_note("Or start from one of these."), tag("div.stay", render_grid("categories", cards)))


def show_studio_page(session: Session) -> None:
    show_html(tag("h1", "Studio"))
    if session.read_only or not session.has_images:
        st.info(READ_ONLY_MESSAGE if session.read_only else NO_IMAGES_MESSAGE)
        return
    if not session.require_stages("index"):
        return
    if session.status.get_stage_state("index") == "stale":
        session.show_stage_notice("index")
        return
    show_html(
        render_note("A style is a list of concepts with weights. Mix some, move the sliders, and see it on a picture.")
    )
    left_column, right_column = st.container(key="studio").columns([6, 5], gap="large")
    with right_column:
        style = show_style_editor(session)
        if style.concepts:
            _show_save_form(session, style)
        elif not {"style", "concept"} & set(st.query_params):
            _show_suggested_styles(session)
    with left_column:
        _show_preview(session, style)


show_studio_page(current_session())
