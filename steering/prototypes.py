"""Prototypes: the white sphere steered along one concept, with a check that the image activates that concept."""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from sae.dictionary import Dictionary
from sae.encoders import Encoder, embed_images
from sae.errors import UserError
from sae.images import read_image
from steering.decoders import Decoder, check_spaces
from steering.sphere import render_sphere

_WEBP_QUALITY = 92
_CARD_SIZE = 112
_VISIBLE_LEVELS, _VISIBLE_FRACTION = 8, 0.02
"""Two images count as equal unless this fraction of their pixels differ by more than that many levels of 255."""

PrototypeFlag = Literal["ok", "blank", "unchanged"]


@dataclass(frozen=True)
class Prototype:
    concept: int
    webp: bytes
    """The encoded image."""
    rise_rank: int
    """1 if, from the unsteered sphere to this file, no other concept's pre-activation rose as much."""
    flag: PrototypeFlag
    """"blank" if the image is one uniform colour, and "unchanged" if it is visually equal to the unsteered sphere."""


class ControlImage(NamedTuple):
    """The unsteered sphere, after the same decoder and file format."""

    webp: bytes
    levels: np.ndarray
    preactivations: np.ndarray


def render_prototypes(
    decoder: Decoder,
    encoder: Encoder,
    dictionary: Dictionary,
    concepts: Sequence[int],
    max_activations: Sequence[float],
) -> list[Prototype]:
    """Render a batch of prototypes.

    `max_activations[i]` is the largest code of `concepts[i]`, and sets its strength.
    """
    check_spaces(decoder, encoder, dictionary)
    if len(concepts) != len(max_activations):
        raise UserError(f"Got {len(max_activations)} activations for {len(concepts)} concepts. Give one for each.")
    for concept, activation in zip(concepts, max_activations, strict=True):
        if not 0 <= concept < dictionary.concept_count:
            raise UserError(f"There is no concept {concept}. This dictionary has 0 to {dictionary.concept_count - 1}.")
        if not 0 <= activation < np.inf:
            raise UserError(f"Concept {concept} has activation {activation}. Give its largest code, 0 or more.")
    if len(concepts) == 0:
        return []
    # A residual is a difference between embeddings, so the decoder bias has no part in it.
    residuals = np.asarray(max_activations, dtype=np.float32)[:, None] * dictionary.decoder[list(concepts)]
    files, decoded_images = _render_residuals(decoder, dictionary, residuals)
    control_image = render_control(decoder, encoder, dictionary)  # type: ignore[arg-type]  # They hash by identity.
    increases = dictionary.compute_preactivations(embed_images(encoder, decoded_images)) - control_image.preactivations
    return [
        Prototype(
            int(concept),
            file,
            int((increase >= increase[concept]).sum()),
            _classify_prototype(_downsample_to_card(image), control_image.levels),
        )
        for concept, file, image, increase in zip(concepts, files, decoded_images, increases, strict=True)
    ]


@lru_cache(maxsize=1)
def render_control(decoder: Decoder, encoder: Encoder, dictionary: Dictionary) -> ControlImage:
    """Render the unsteered sphere. The last result is cached."""
    (file,), decoded_images = _render_residuals(
        decoder, dictionary, np.zeros((1, dictionary.space.dim), dtype=np.float32)
    )
    return ControlImage(
        file,
        _downsample_to_card(decoded_images[0]),
        dictionary.compute_preactivations(embed_images(encoder, decoded_images)),
    )


def _render_residuals(
    decoder: Decoder, dictionary: Dictionary, residuals: np.ndarray
) -> tuple[list[bytes], list[Image.Image]]:
    """Return the WebP files for `residuals`, and their decoded images. Threads keep the codec from stalling a GPU."""
    images = decoder.decode(render_sphere, residuals, dictionary.encoder)
    with ThreadPoolExecutor() as pool:
        files = list(pool.map(_to_webp, images))
        return files, list(pool.map(read_image, files))


def _to_webp(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "WEBP", quality=_WEBP_QUALITY)
    return file.getvalue()


def _downsample_to_card(image: Image.Image) -> np.ndarray:
    """Return the RGB levels of `image` at the size of a dashboard card, at which a change must be visible."""
    return np.asarray(image.resize((_CARD_SIZE, _CARD_SIZE), Image.Resampling.BOX), dtype=np.float32).reshape(-1, 3)


def _classify_prototype(levels: np.ndarray, control_levels: np.ndarray) -> PrototypeFlag:
    def is_similar_to(other_levels: np.ndarray) -> bool:
        return bool((np.abs(levels - other_levels).max(axis=1) > _VISIBLE_LEVELS).mean() < _VISIBLE_FRACTION)

    return "blank" if is_similar_to(levels.mean(axis=0)) else "unchanged" if is_similar_to(control_levels) else "ok"
