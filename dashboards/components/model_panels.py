"""Page sections that need a model. Each shows nothing where it does not apply, and loads the model on request."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any

import streamlit as st
from markupsafe import Markup

from dashboards import urls
from dashboards.components.cards import render_thumbnail
from dashboards.markup import render_grid, render_image, render_note, show_html, tag
from dashboards.session import Session
from dashboards.workers.polling import poll_model_task

MAX_HEAT_MAPS = 6
MAX_SEARCH_RESULTS = 48
MAX_QUERY_LENGTH = 300


def can_run_models(session: Session) -> bool:
    return session.has_images and not session.read_only


def show_opt_in_button(name: str, label: str) -> bool:
    """Return True if the URL parameter `name` is "1". Otherwise show a button that sets it, and return False."""
    if st.query_params.get(name) == "1":
        return True
    st.button(label, key=f"ask-{name}", on_click=st.query_params.update, args=[{name: "1"}])
    return False


def build_image_reference(session: Session, image_id: str) -> dict[str, Any]:
    """Return the reference by which a worker request identifies the stored image `image_id`."""
    reader = session.collection.reader
    thumbnail_base64 = b64encode(reader.read_thumbnail(image_id) or b"").decode()
    return {"image_id": image_id, "files": session.workspace.files_of(image_id, reader), "data": thumbnail_base64}


def render_heat_legend(is_exact: bool) -> Markup:
    method_text = (
        "The map is exact: the concept’s strength is its average."
        if is_exact
        else "The map is approximate: this encoder mixes all parts of an image, so each part is judged by covering it."
    )
    return render_note(
        f"Yellow is where the concept fires most in that picture, and blue is where it does not. {method_text}"
    )


def show_heat_maps(session: Session, concept: int, image_ids: Sequence[str]) -> None:
    image_ids = list(image_ids)[:MAX_HEAT_MAPS]
    if not can_run_models(session) or not image_ids:
        return
    show_html(tag("h2", "Where it fires"))
    if not show_opt_in_button("heat", "Show the heat maps"):
        return
    image_references = [build_image_reference(session, image_id) for image_id in image_ids]
    if heat_map_reply := poll_model_task(
        session, "render_heat_maps", "Mapping", image_references=image_references, concepts=[int(concept)]
    ):
        cells = (
            tag(
                "a.heat",
                render_thumbnail(session.collection, image_id),
                render_image(b64decode(overlay), "Heat map"),
                href=urls.build_image_url(image_id),
            )
            for image_id, overlay in zip(image_ids, heat_map_reply["overlays"], strict=True)
        )
        show_html(render_heat_legend(heat_map_reply["exact"]), render_grid("heats", cells))


def show_strength_sweep(session: Session, concept: int) -> None:
    if not can_run_models(session) or not session.collection.concepts.n_images[concept]:
        return
    studio_link = tag("a", "Try it on a picture", href=urls.build_url("studio", concept=concept))
    legend = render_note(
        "The white ball with more and more of this concept. At 1× it has as much as any image here. ", studio_link
    )
    show_html(tag("h2", "From faint to strong"), legend)
    peak = float(session.collection.concepts.max_activation[concept])
    if session.status.get_stage_state("index") != "done":
        session.show_stage_notice("index")
    elif show_opt_in_button("sweep", "Render the sweep") and (
        sweep_images := poll_model_task(session, "render_strength_sweep", "Rendering", concept=int(concept), peak=peak)
    ):
        cells = (
            tag(
                "figure", render_image(b64decode(image_base64), f"Strength {alpha:g}"), tag("figcaption", f"{alpha:g}×")
            )
            for alpha, image_base64 in sweep_images
        )
        show_html(render_grid("sweep", cells))


def has_text_search(session: Session) -> bool:
    return can_run_models(session) and session.workspace.has_text_tower()


def search_concepts_by_text(session: Session, query: str) -> list[int] | None:
    """Return the concepts nearest to `query`, the nearest first. None while progress or an error is shown."""
    return poll_model_task(
        session, "search_concepts", "Searching", text=query[:MAX_QUERY_LENGTH], limit=MAX_SEARCH_RESULTS
    )
