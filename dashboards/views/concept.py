"""The Concept page: one concept's images, label, related concepts and top groups."""

import pandas as pd
import streamlit as st
from markupsafe import Markup

from dashboards import urls
from dashboards.charts import show_chart, show_download_button
from dashboards.collection import Collection, GroupRef
from dashboards.components import model_panels
from dashboards.components.cards import (
    render_bundled_exemplars,
    render_image_tile,
    render_marks,
    render_prototype,
    render_small_concept_card,
)
from dashboards.components.concept_facts import render_concept_facts
from dashboards.components.concept_map import build_map_url
from dashboards.markup import render_bar_row, render_grid, render_image, render_note, show_html, tag
from dashboards.session import Session, current_session
from interp.figures.concepts import build_histogram_figure
from interp.stats.profile_differences import rank_groups_by_concept

MAX_EXEMPLARS = 12
MAX_GROUPS = 8
MAX_RELATED_CONCEPTS = 6
IMAGES_PER_QUANTILE = 6
_QUANTILE_LABELS = {0.9: "Strong", 0.5: "Typical", 0.1: "Faint"}
_HEADINGS_BY_KIND = {"artwork": "Artists", "generated": "Generators", "": "Other groups"}


def _render_header(session: Session, concept: int) -> Markup:
    collection = session.collection
    row = collection.concepts.loc[concept]
    prototype_html = render_prototype(collection, concept)
    control_image = render_image(collection.reader.read_control_image(concept), "The ball without any concept")
    caption = tag("figcaption", control_image, "Prototype: a white ball, given this concept")
    actions = {}
    if not session.read_only:
        actions["Edit the label"] = urls.build_url("review", id=concept)
    if (layout := collection.reader.layout) is not None:
        actions["Find it on the map"] = build_map_url(collection, layout, concept)
    details = [
        render_note(f"Concept {concept}") if row.named else "",
        tag("div.marked", tag("h1", row["name"]), render_marks(collection, concept)),
        tag("p.lead", row.description) if pd.notna(row.description) else "",
        render_concept_facts(session, row),
        tag("nav.actions", *(tag("a", text, href=href) for text, href in actions.items())),
    ]
    return tag("div.hero", tag("figure", prototype_html, caption) if prototype_html else "", tag("div", *details))


def _render_tiles(collection: Collection, rows: pd.DataFrame) -> Markup:
    tiles = (
        render_image_tile(collection, row.image_id, f"{row.activation:.1f}", "Strength") for row in rows.itertuples()
    )
    return render_grid("tiles", tiles)


def _render_exemplars(collection: Collection, concept: int, top_images: pd.DataFrame) -> Markup:
    elements = [tag("h2", "Images that show it most"), _render_tiles(collection, top_images)]
    if top_images.empty:
        elements.append(render_note("No image in this workspace shows this concept."))
    if bundled_images := render_bundled_exemplars(collection, concept):
        elements += [tag("h2", "Images that came with the dictionary"), render_grid("tiles", bundled_images)]
    return tag("section", *elements)


def _render_weaker_examples(collection: Collection, concept: int, top_images: pd.DataFrame) -> Markup:
    samples = collection.reader.find_quantile_images(concept, list(_QUANTILE_LABELS), IMAGES_PER_QUANTILE)
    rows = [
        tag(
            "div.level",
            tag("div", tag("div.title", _QUANTILE_LABELS[quantile]), render_note(f"{1 - quantile:.0%} are stronger")),
            _render_tiles(collection, images),
        )
        for quantile, images in samples[~samples.image_id.isin(top_images.image_id)].groupby("quantile", sort=False)
    ]
    legend = render_note("From further down the images that have it at all. A label often fits only the strong ones.")
    return tag("section", tag("h2", "Weaker examples"), legend, *rows) if rows else Markup()


def _render_related_concepts(collection: Collection, concept: int) -> Markup:
    sections = {}
    if (layout := collection.reader.layout) is not None:
        neighbours = zip(layout.related[concept][:MAX_RELATED_CONCEPTS], layout.similarity[concept], strict=False)
        sections["Similar concepts"] = {
            related_concept: f"Similarity {cosine:.2f}" for related_concept, cosine in neighbours if cosine > 0
        }
    cooccurring_rows = collection.reader.find_cooccurring_concepts(concept, MAX_RELATED_CONCEPTS).itertuples()
    sections["Often seen with"] = {row.concept: f"In {row.share:.0%} of its top images" for row in cooccurring_rows}
    elements = []
    for heading, details in sections.items():
        cards = [
            render_small_concept_card(collection, related_concept, text) for related_concept, text in details.items()
        ]
        elements += [tag("h2", heading), render_grid("small", cards)] if cards else []
    return tag("section", *elements)


def _show_top_groups(session: Session, concept: int) -> None:
    show_html(tag("h2", "Who uses it most"))
    session.show_stage_notice("profile")
    if not session.has_results("profile"):
        return
    group_rows = rank_groups_by_concept(session.collection.reader.profile_table.get_concept_rows(concept), concept)
    kinds = group_rows.kind.where(group_rows.kind.isin(_HEADINGS_BY_KIND), "")
    rows_by_heading = {
        heading: group_rows[kinds == kind].head(MAX_GROUPS)
        for kind, heading in _HEADINGS_BY_KIND.items()
        if any(kinds == kind)
    }
    max_mean = max((rows["mean"].max() for rows in rows_by_heading.values()), default=1)
    rankings = [
        tag(
            "div",
            tag("h3", heading) if len(rows_by_heading) > 1 else "",
            *(
                render_bar_row(
                    urls.render_group_link(GroupRef(row.kind, row.group)), row.mean / max_mean, f"{row.presence:.0%}"
                )
                for row in rows.itertuples()
            ),
        )
        for heading, rows in rows_by_heading.items()
    ]
    legend = "The bar is its mean strength in the group. The number is the share of the group’s images that have it."
    show_html(render_note(legend if rankings else "No group uses it."), render_grid("lists", rankings))
    if rankings:
        show_download_button(group_rows[["kind", "group", "concept", "mean", "presence", "n_images"]], "groups")


def _render_navigation(concepts: pd.DataFrame, concept: int) -> Markup:
    index = concepts.index.get_loc(concept)

    def render_step_link(text: str, target_index: int) -> Markup:
        """Return a link that keeps the `heat` parameter, but not `sweep`, which is too slow to start implicitly."""
        if not 0 <= target_index < len(concepts):
            return tag("span.off", text)
        return tag(
            "a", text, href=urls.build_url("concept", id=concepts.index[target_index], heat=st.query_params.get("heat"))
        )

    previous_link, next_link = render_step_link("← Previous", index - 1), render_step_link("Next →", index + 1)
    return tag("nav.steps", tag("a", "All concepts", href=urls.build_url("concepts")), previous_link, next_link)


def show_concept_page(session: Session) -> None:
    if not session.require_stages("index"):
        return
    collection, concepts = session.collection, session.collection.concepts
    concept = urls.get_requested_concept(concepts, concepts.index[0])
    if concept is None:
        return
    session.show_stage_notice("index", *([] if session.has_images else ["render"]))
    st.set_page_config(page_title=concepts.name[concept])
    top_images = collection.reader.top_images(concept, MAX_EXEMPLARS)
    show_html(
        _render_navigation(concepts, concept),
        _render_header(session, concept),
        _render_exemplars(collection, concept, top_images),
    )
    model_panels.show_heat_maps(session, concept, top_images.image_id.tolist())
    show_html(_render_weaker_examples(collection, concept, top_images))
    model_panels.show_strength_sweep(session, concept)
    show_html(_render_related_concepts(collection, concept))
    _show_top_groups(session, concept)
    if concepts.n_images[concept]:
        show_html(tag("h2", "How strongly it appears"), render_note("Among the images that have it at all."))
        histogram = collection.reader.get_histogram(concept)
        show_chart(build_histogram_figure(histogram), histogram, "histogram")


show_concept_page(current_session())
