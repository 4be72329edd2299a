"""The markup of images, concepts and groups on every page."""

from collections.abc import Iterable, Sequence

import pandas as pd
from markupsafe import Markup

from dashboards.collection import Collection, GroupRef
from dashboards.markup import tag
from dashboards.urls import build_concept_url, build_group_url, build_image_url, render_group_link
from interp.display.cards import CardImage, get_card_macros
from interp.results.concept_names import LABEL_MARK_DESCRIPTIONS
from interp.text import format_count
from sae.space import strip_directory

_MAX_MOSAIC_IMAGES = 5


def render_images(images: Iterable[CardImage | None]) -> list[Markup]:
    """Return an `<img>` element for each of `images` that is not None."""
    return [get_card_macros().render_card_image(image) for image in images if image]


def render_thumbnail(collection: Collection, image_id: str) -> Markup:
    """Return the thumbnail of `image_id`, or empty markup if it has none."""
    return Markup().join(render_images([collection.lookup.load_thumbnail(image_id)]))


def render_image_link(collection: Collection, image_id: str) -> Markup:
    """Return a link to the page of `image_id`, with its thumbnail or else its file name."""
    record = collection.get_record(image_id)
    name = image_id if record is None else strip_directory(record.path)
    content = render_thumbnail(collection, image_id) or tag("div.blank", name)
    return content if record is None else tag("a.image", content, href=build_image_url(image_id))


def render_image_tile(
    collection: Collection, image_id: str, value_text: str = "", tooltip: str | None = None
) -> Markup:
    """Return a cell of a "tiles" grid: the image, its group, and `value_text` with its `tooltip`."""
    record = collection.get_record(image_id)
    group = "Removed" if record is None else render_group_link(GroupRef(record.kind, record.group))
    caption = tag("figcaption", tag("span.name", group), tag("span.figure", value_text, title=tooltip))
    return tag("figure", render_image_link(collection, image_id), caption)


def render_prototype(collection: Collection, concept: int) -> Markup:
    """Return the prototype of `concept`, or empty markup if it is not rendered."""
    return Markup().join(render_images([collection.lookup.load_prototype(concept)]))


def render_bundled_exemplars(collection: Collection, concept: int) -> list[Markup]:
    return render_images(collection.lookup.load_bundled_exemplars(concept))


def render_concept_images(collection: Collection, concept: int, limit: int) -> list[Markup]:
    """Return at most `limit` images of `concept`: its prototype, if there is one, then exemplars."""
    return render_images(collection.lookup.select_images(concept, limit))


def render_marks(collection: Collection, concept: int) -> Markup:
    """Return the badges that qualify the label of `concept`."""
    return get_card_macros().render_marks(collection.lookup.get_marks(concept), separator="")


def format_label_with_marks(collection: Collection, concept: int) -> str:
    """Return the label and marks of `concept` as plain text, for where badges do not fit."""

    def build_labels() -> dict[int, str]:
        table = collection.concepts
        suffixes = [table[mark].map({True: f" ({mark})", False: ""}) for mark in LABEL_MARK_DESCRIPTIONS]
        return table.name.str.cat(suffixes).to_dict()

    return collection.get_cached_result("marked names", build_labels)[concept]


def render_concept_name(collection: Collection, concept: int) -> Markup:
    """Return the label of `concept` as a link, followed by its marks."""
    name = tag("a.title", collection.concepts.name[concept], href=build_concept_url(concept))
    return tag("span.marked", name, render_marks(collection, concept))


def render_concept_chip(collection: Collection, concept: int, href: str | None = None) -> Markup:
    """Return a link to `href` or to the page of `concept`, with one small image, the label and its marks."""
    name = collection.concepts.name[concept]
    elements = [*render_concept_images(collection, concept, 1), tag("span", name), render_marks(collection, concept)]
    return tag("a.chip", *elements, href=href or build_concept_url(concept), title=name)


def render_card(images: Sequence[CardImage], title: str, detail: str, href: str) -> Markup:
    """Return a card that links to `href`, for a group or a category."""
    return get_card_macros().render_card(title, images, tag("div.note", detail), href=href)


def render_concept_card(
    collection: Collection, concept: int, detail: str | None = None, images: Sequence[CardImage] | None = None
) -> Markup:
    """Return the card of `concept`. `detail` may be markup without links.

    By default `detail` is its category and image count, and `images` are its prototype and exemplars.
    """
    row = collection.concepts.loc[concept]
    if detail is None:
        facts = [row.category_name if pd.notna(row.label) else "Not labelled", format_count(row.n_images, "image")]
        detail = " · ".join(fact for fact in facts if isinstance(fact, str))
    card_images = (
        collection.lookup.select_images(concept, _MAX_MOSAIC_IMAGES) if images is None else images[:_MAX_MOSAIC_IMAGES]
    )
    view_model = collection.lookup.build_card(concept, card_images)
    return get_card_macros().render_concept_card(view_model, tag("div.note", detail), href=build_concept_url(concept))


def render_small_concept_card(collection: Collection, concept: int, detail: str = "") -> Markup:
    """Return a card of `concept` with three images, for a "small" grid."""
    return render_concept_card(collection, concept, detail, collection.lookup.select_images(concept, 3))


def render_group_card(collection: Collection, group: GroupRef) -> Markup:
    members = collection.members[group]
    detail = f"{group.role.capitalize()} · {format_count(len(members), 'image')}"
    return render_card(
        collection.lookup.load_thumbnails(members[:_MAX_MOSAIC_IMAGES]), group.name, detail, build_group_url(group)
    )
