"""Style profiles (Equation 2) of reference images, which need not be in the workspace and are not added to it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from interp.exemplars.image_lookup import select_distinct_hashes
from interp.profiles.computation import STYLE_POLICY, compute_profile
from interp.runtime.context import Context
from interp.styles.groups import build_style_profile, format_duplicate_note
from interp.styles.image_io import ImageInput, list_image_files, load_image
from interp.text import format_count
from sae.encoders import embed_images
from sae.errors import UserError
from sae.images import compute_perceptual_hash
from sae.imaging.resizing import get_min_decode_side, resize_for_encoder
from steering.styles import StyleProfile

_BATCH_SIZE = 64


def build_style_from_references(context: Context, name: str, references: Sequence[ImageInput]) -> StyleProfile:
    """Embed `references` and return their style profile. A directory expands to its images.

    An unreadable image in a directory is reported and skipped; one that is named directly raises `UserError`.
    """
    image_inputs: list[tuple[ImageInput, bool]] = []
    for reference in references:
        if isinstance(reference, str | Path) and Path(reference).expanduser().is_dir():
            image_inputs += [(file, True) for file in list_image_files(Path(reference), context.progress.say).values()]
        else:
            image_inputs.append((reference, False))
    if STYLE_POLICY.max_images is not None and len(image_inputs) > STYLE_POLICY.max_images:
        raise UserError(
            f"{name} has {len(image_inputs):,} references, and the limit is {STYLE_POLICY.max_images:,}. "
            "Give fewer, or add them with `louvre add` and name their group."
        )
    square_images: list[Image.Image] = []
    space = context.encoder.space
    for image_input, is_from_directory in image_inputs:
        try:
            square_images.append(resize_for_encoder(load_image(image_input, get_min_decode_side(space)), space))
        except UserError as error:
            if not is_from_directory:
                raise
            context.progress.say(f"{error} It is left out.")
    if not square_images:
        raise UserError(f"{name} has no readable image. Give at least one reference.")
    unique_squares = [
        square_images[index]
        for index in select_distinct_hashes(map(compute_perceptual_hash, square_images), len(square_images))
    ]
    embeddings = []
    with context.progress.task(
        f"Embedding {format_count(len(unique_squares), 'reference')}", len(unique_squares)
    ) as report_progress:
        for start in range(0, len(unique_squares), _BATCH_SIZE):
            embeddings.append(embed_images(context.encoder, unique_squares[start : start + _BATCH_SIZE]))
            report_progress(start + len(embeddings[-1]))
    codes = context.get_dictionary_store().dictionary.encode(np.concatenate(embeddings), context.settings.device)
    profile = compute_profile([codes], codes.shape[1], STYLE_POLICY)
    note = format_duplicate_note(len(square_images) - len(unique_squares))
    return build_style_profile(context, name, profile.mean, profile.presence, profile.unit_count, note)
