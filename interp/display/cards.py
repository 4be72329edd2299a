"""The view model of a concept card, which `templates/cards.html` renders in dashboards, notebooks and the report."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Literal, NamedTuple

import pandas as pd
from PIL import Image, ImageOps

from interp.display.environment import ENVIRONMENT
from interp.results.concept_names import LABEL_MARK_DESCRIPTIONS, PROTOTYPE_FLAG_MESSAGES, build_concept_display_table
from interp.results.data_urls import to_data_url
from interp.results.reader import Reader
from sae.space import strip_directory

_THUMBNAIL_QUALITY = 68


class CardImage(NamedTuple):
    url: str | None
    """None renders a placeholder."""
    alt_text: str
    tooltip: str | None = None
    caption: str | None = None
    kind: Literal["prototype", "exemplar"] = "exemplar"


class LabelMark(NamedTuple):
    """A badge beside a concept's label."""

    text: str
    css_class: str = ""
    tooltip: str | None = None


LABEL_MARKS = {name: LabelMark(name, name, meaning) for name, meaning in LABEL_MARK_DESCRIPTIONS.items()}
"""By the name of the boolean column that sets each mark."""


@dataclass(frozen=True)
class ConceptCard:
    concept: int
    label: str
    marks: Sequence[LabelMark]
    images: Sequence[CardImage]


@dataclass(frozen=True)
class CardImagePolicy:
    max_side: int | None
    """Images are cropped to a central square of at most this many pixels. None keeps the stored file."""
    include_failed_prototypes: bool
    """Whether to include a prototype that is blank or unchanged, and so shows nothing of its concept."""
    describe_images: bool
    """Whether the alt text and the tooltip name the image's file or the prototype's concept."""


INTERACTIVE_POLICY = CardImagePolicy(max_side=None, include_failed_prototypes=True, describe_images=True)
"""For the dashboards."""
DOCUMENT_POLICY = CardImagePolicy(max_side=144, include_failed_prototypes=False, describe_images=False)
"""For notebooks and reports, which embed hundreds of images and are shared."""


class ConceptLookup:
    """Builds the cards of one `reader`'s concepts. The concept table is read on first use."""

    def __init__(self, reader: Reader, policy: CardImagePolicy) -> None:
        self._reader = reader
        self._policy = policy
        self._encode_url: Callable[[bytes], str] = to_data_url
        if policy.max_side is not None:
            self._encode_url = cache(partial(encode_square_thumbnail, max_side=policy.max_side))

    @cached_property
    def concepts(self) -> pd.DataFrame:
        """A row for each concept, indexed by id, in display order."""
        return build_concept_display_table(self._reader.concepts)

    def build_card(self, concept: int, images: Sequence[CardImage]) -> ConceptCard:
        """Return the card of `concept` with its current label and marks, and `images`."""
        return ConceptCard(concept, self.concepts.at[concept, "name"], self.get_marks(concept), images)

    def get_marks(self, concept: int) -> list[LabelMark]:
        """Return the marks that qualify the label of `concept`."""
        return [mark for column, mark in LABEL_MARKS.items() if self.concepts.at[concept, column]]

    def select_images(self, concept: int, limit: int, image_ids: Iterable[str] | None = None) -> list[CardImage]:
        """Return at most `limit` images: the prototype of `concept`, if there is one, then its exemplars.

        `image_ids` replaces the exemplars, for example with one group's strongest images.
        """
        images = [prototype] if (prototype := self.load_prototype(concept)) else []
        if len(images) < limit:
            if image_ids is None:
                images += self.select_exemplars(concept, limit - len(images))
            else:
                images += self.load_thumbnails(image_ids)
        return images[:limit]

    def select_exemplars(self, concept: int, limit: int) -> list[CardImage]:
        """Return at most `limit` exemplars of `concept` from the workspace, or else from the dictionary's bundle."""
        exemplars = self.load_thumbnails(self._reader.top_ids(concept, limit))
        return exemplars or self.load_bundled_exemplars(concept)[:limit]

    def load_prototype(self, concept: int) -> CardImage | None:
        """Return the prototype of `concept`, or None if it is not rendered or the policy excludes it."""
        if (
            not self._policy.include_failed_prototypes
            and self.concepts.at[concept, "prototype_flag"] in PROTOTYPE_FLAG_MESSAGES
        ):
            return None
        if not (webp := self._reader.read_prototype(concept)):
            return None
        return self._build_image(webp, f"Prototype of {self.concepts.at[concept, 'name']}", "prototype")

    def load_bundled_exemplars(self, concept: int) -> list[CardImage]:
        """Return the exemplars of `concept` that the dictionary's bundle contained."""
        thumbnails = self._reader.read_bundled_thumbnails(concept)
        return [self._build_image(webp, "Came with the dictionary") for webp in thumbnails if webp]

    def load_thumbnails(self, image_ids: Iterable[str]) -> list[CardImage]:
        """Return the thumbnails of `image_ids`, skipping the images that have none."""
        return [image for image_id in image_ids if (image := self.load_thumbnail(image_id))]

    def load_thumbnail(self, image_id: str) -> CardImage | None:
        """Return the thumbnail of `image_id`, or None for a precomputed embedding or a deleted shard."""
        if not (webp := self._reader.read_thumbnail(image_id)):
            return None
        record = self._reader.get_record(image_id)
        return self._build_image(webp, "A removed image" if record is None else strip_directory(record.path))

    def get_thumbnail_url(self, image_id: str | float | None) -> str | None:
        """Return the data URL of a thumbnail, or None if there is none or `image_id` is a table's null."""
        image = self.load_thumbnail(image_id) if isinstance(image_id, str) else None
        return image.url if image else None

    def _build_image(
        self, webp: bytes, description: str, kind: Literal["prototype", "exemplar"] = "exemplar"
    ) -> CardImage:
        url = self._encode_url(webp)
        if self._policy.describe_images:
            return CardImage(url, description, tooltip=description, kind=kind)
        return CardImage(url, kind, kind=kind)


def encode_square_thumbnail(webp: bytes, max_side: int) -> str:
    """Return a data URL of the central square of `webp`, reduced to at most `max_side` pixels."""
    buffer = io.BytesIO()
    with Image.open(io.BytesIO(webp)) as image:
        side = min(max_side, *image.size)
        ImageOps.fit(image.convert("RGB"), (side, side)).save(buffer, "WEBP", quality=_THUMBNAIL_QUALITY, method=2)
    return to_data_url(buffer.getvalue())


def get_card_macros() -> Any:
    """Return the macros of `templates/cards.html` as attributes. Each returns `Markup`."""
    return ENVIRONMENT.get_template("cards.html").module
