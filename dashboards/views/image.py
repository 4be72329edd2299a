"""The Image page: a stored or uploaded image with its concepts, similar images and nearest groups."""

from base64 import b64decode
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import streamlit as st
from markupsafe import Markup

from dashboards import groups, urls
from dashboards.charts import show_download_button
from dashboards.collection import GroupRef
from dashboards.components import model_panels, nearest_groups, uploads
from dashboards.components.cards import render_concept_card, render_image_tile, render_thumbnail
from dashboards.components.profile_cards import join_concept_labels, render_meter
from dashboards.components.style_controls import get_last_style_parameters
from dashboards.markup import render_definitions, render_grid, render_image, render_note, show_html, tag
from dashboards.session import Session, current_session
from dashboards.workers.polling import poll_model_task, poll_similar_images
from interp.display.cards import CardImage
from interp.results.data_urls import to_data_url
from interp.text import format_count

IMAGES_PER_PAGE = 36
CONCEPTS_PER_PAGE = 8
MAX_SIMILAR_IMAGES = 12
_HIDDEN_COLUMNS = ["image_id", "path", "kind", "group", "status", "source", "offline"]


def _show_image_picker(session: Session) -> None:
    show_html(tag("h1", "Image"))
    if not session.require_stages("index"):
        return
    show_html(render_note("Pick a picture to see what it is made of, and what lies near it."))
    left_column, right_column = (
        st.columns(2, gap="medium") if model_panels.can_run_models(session) else (st.container(), None)
    )
    with left_column:
        query = urls.show_search_box("Find a picture", "q", "Words in its file name, group or prompt")
    if right_column:
        with right_column:
            uploads.show_uploader()
    image_ids = groups.get_cached_result(
        session, "images", query, lambda: session.collection.reader.record_index.search_images(query)
    )
    page_slice, pager = urls.paginate_items("image", len(image_ids), IMAGES_PER_PAGE)
    tiles = (render_image_tile(session.collection, image_id) for image_id in image_ids[page_slice])
    show_html(render_note(format_count(len(image_ids), "image")), render_grid("tiles", tiles), pager)


def _show_header(session: Session, image_id: str, image_html: Markup, name: str, metadata: dict[str, str]) -> None:
    st.set_page_config(page_title=name)
    studio_link = tag(
        "a", "Steer it in the Studio", href=urls.build_url("studio", id=image_id, **get_last_style_parameters())
    )
    actions = tag("nav.actions", studio_link) if model_panels.can_run_models(session) else ""
    show_html(
        tag("nav.steps", tag("a", "Pick another image", href=urls.build_url("image"))),
        tag(
            "div.hero.whole",
            tag("figure", image_html) if image_html else "",
            tag("div", tag("h1", name), render_definitions(metadata.items()), actions),
        ),
    )


def _show_concepts(session: Session, codes: pd.DataFrame, get_reference: Callable[[], dict[str, Any]]) -> None:
    collection = session.collection
    show_html(tag("h2", "Its concepts"))
    if codes.empty:
        show_html(render_note("No concept is active in this image."))
        return
    page_slice, pager = urls.paginate_items("image", len(codes), CONCEPTS_PER_PAGE)
    rows, overlays = codes[page_slice], []
    legend = render_note(
        f"{format_count(len(codes), 'concept')}, the strongest first, each with the images that show it most."
    )
    if model_panels.can_run_models(session) and model_panels.show_opt_in_button("heat", "Show where each one fires"):
        heat_map_reply = poll_model_task(
            session, "render_heat_maps", "Mapping", image_references=[get_reference()], concepts=rows.concept.tolist()
        )
        if heat_map_reply:
            overlays = [
                CardImage(to_data_url(b64decode(overlay_base64)), "Heat map", "Heat map")
                for overlay_base64 in heat_map_reply["overlays"]
            ]
            legend = model_panels.render_heat_legend(heat_map_reply["exact"])
    cards = [
        render_concept_card(
            collection,
            row.concept,
            render_meter(row.activation, codes.activation.max(), f"Strength {row.activation:.1f}"),
            [*overlays[index : index + 1], *collection.lookup.select_images(row.concept, 5)],
        )
        for index, row in enumerate(rows.itertuples())
    ]
    show_html(legend, render_grid("cards", cards), tag("div.stay", pager))
    show_download_button(lambda: join_concept_labels(collection, codes), "concepts")


def _show_similar_images(session: Session, image_id: str, embedding: np.ndarray) -> None:
    show_html(tag("h2", "Similar images"))
    if session.status.get_stage_state("index") != "done":
        session.show_stage_notice("index")
    elif (hits := poll_similar_images(session, embedding, MAX_SIMILAR_IMAGES + 1)) is not None:
        table = pd.DataFrame(
            [hit for hit in hits if hit[0] != image_id][:MAX_SIMILAR_IMAGES], columns=["image_id", "distance"]
        )
        tiles = (
            render_image_tile(session.collection, row.image_id, f"{row.distance:.1f}", "Distance")
            for row in table.itertuples()
        )
        show_html(render_note("The nearest first, each with its distance from this one."), render_grid("tiles", tiles))
        show_download_button(table, "similar-images")


def _show_nearest_groups(session: Session, codes: pd.DataFrame, image_group: GroupRef | None) -> None:
    session.show_stage_notice("profile")
    if session.has_results("profile"):
        default_cohort = (
            next(iter(groups.get_shared_cohorts(session, image_group)), None)
            if image_group and image_group.kind == "generated"
            else None
        )
        cohort, links = nearest_groups.select_cohort(session, "image", default_cohort)
        if nearest_groups.show_nearest_groups(session, codes.concept, codes.activation, cohort, links) and image_group:
            show_html(
                render_note(
                    "This image is itself part of ",
                    urls.render_group_link(image_group),
                    ", which brings that group nearer.",
                )
            )


def _show_stored_image(session: Session, image_id: str) -> None:
    reader = session.collection.reader
    records = reader.record_index.get_image_records(image_id)
    first_record, image_groups = (
        records.iloc[0],
        list(dict.fromkeys(map(GroupRef, records.kind, records.group, strict=True))),
    )
    catalog_values = first_record.drop(_HIDDEN_COLUMNS, errors="ignore").dropna().map(str)
    metadata: dict[str, str] = {
        image_groups[0].role.capitalize(): tag("span.several", *map(urls.render_group_link, image_groups)),
        **{
            groups.get_grouping_title(name): groups.link_catalog_value(session, name, text, text)
            for name, text in catalog_values.items()
        },
        "File": session.redact_path(first_record.path),
    }
    image_html = render_thumbnail(session.collection, image_id)
    _show_header(session, image_id, image_html, first_record.path.rpartition("/")[2], metadata)
    if session.require_stages("index"):
        codes = reader.read_activations([image_id])[["concept", "activation"]]
        if len(codes) or session.status.get_stage_state("index") == "done":
            _show_concepts(session, codes, lambda: model_panels.build_image_reference(session, image_id))
        _show_similar_images(session, image_id, reader.read_embedding(image_id))
        _show_nearest_groups(session, codes, image_groups[0])


def _show_uploaded_image(session: Session) -> None:
    if upload := uploads.load_upload(session):
        metadata = {"Uploaded": "It is not added to the workspace, and is gone once this tab is closed or reloaded."}
        _show_header(session, uploads.UPLOAD_ID, render_image(upload.webp, upload.name), upload.name, metadata)
        _show_concepts(session, upload.codes, lambda: upload.reference)
        _show_similar_images(session, uploads.UPLOAD_ID, upload.embedding)
        _show_nearest_groups(session, upload.codes, None)
    else:
        _show_image_picker(session)


def show_image_page(session: Session) -> None:
    image_id = st.query_params.get("id")
    if image_id == uploads.UPLOAD_ID and model_panels.can_run_models(session) and session.has_results("index"):
        _show_uploaded_image(session)
    elif image_id and session.collection.get_record(image_id):
        _show_stored_image(session, image_id)
    else:
        if image_id:
            st.info("There is no such image in this workspace.")
        _show_image_picker(session)


show_image_page(current_session())
