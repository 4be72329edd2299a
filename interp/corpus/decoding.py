"""Decoding an image file into everything that a shard stores except the embedding."""

import io
from typing import Any, NamedTuple

from PIL import Image

from interp.corpus import padding
from interp.corpus.directory_scan import compute_image_id
from sae.images import UnreadableImageError, compute_perceptual_hash, read_image
from sae.imaging.padding import detect_padding
from sae.imaging.resizing import read_for_encoder, resize_for_encoder
from sae.space import Space

THUMBNAIL_SIDE = 224


class DecodedImage(NamedTuple):
    """An image's metadata `row`, the `square` crop that the encoder takes, and its WebP `thumbnail`."""

    row: dict[str, Any]
    square: Image.Image
    thumbnail: bytes


def decode_image(image_id: str, image_bytes: bytes, space: Space) -> DecodedImage | str:
    """Decode `image_bytes` for `space`. If it is invalid or does not hash to `image_id`, return the reason."""
    if compute_image_id(image_bytes) != image_id:
        return "changed while it was being added"
    try:
        image = read_for_encoder(image_bytes, space)
    except UnreadableImageError as error:
        return str(error)
    encoder_input = resize_for_encoder(image, space)
    width, height = image.info["stored_size"]
    if min(image.size) < min(THUMBNAIL_SIDE, width, height):  # Decoded at a small encoder's input size.
        image = read_image(image_bytes, THUMBNAIL_SIDE)
    row = {"image_id": image_id, "width": width, "height": height, "format": image.info["format"]}
    thumbnail_image, thumbnail_buffer = _create_thumbnail(image), io.BytesIO()
    thumbnail_image.save(thumbnail_buffer, "WEBP", quality=80, method=0)
    row |= {
        "perceptual_hash": compute_perceptual_hash(encoder_input),
        padding.PADDING_COLUMN: detect_padding(thumbnail_image),
    }
    return DecodedImage(row, encoder_input, thumbnail_buffer.getvalue())


def _create_thumbnail(image: Image.Image) -> Image.Image:
    scale = min(1, THUMBNAIL_SIDE / min(image.size), 2 * THUMBNAIL_SIDE / max(image.size))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=1.5)
