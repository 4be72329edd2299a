"""Resizing and cropping an image to an encoder's square input, by the resize rule of its space."""

from PIL import Image

from sae.images import compute_reduction_factor, read_image
from sae.space import FIRST_RESIZE, Space

_OVERSAMPLING = 3
"""Box-filtering an image to less than this multiple of the encoder's size changes embeddings measurably."""


def get_min_decode_side(space: Space) -> int:
    """Return the `min_side` at which to read an image for `space`. A larger value gives the same encoder input."""
    return space.size * (8 if space.resize == FIRST_RESIZE else _OVERSAMPLING)


def read_for_encoder(image_bytes: bytes, space: Space) -> Image.Image:
    """Decode `image_bytes` at the smallest size that `resize_for_encoder` needs for `space`."""
    return read_image(
        image_bytes, get_min_decode_side(space), jpeg_side=2 * space.size if space.resize == FIRST_RESIZE else None
    )


def resize_for_encoder(image: Image.Image, space: Space) -> Image.Image:
    """Return `image` as the square of side `space.size` that the encoder takes."""
    if (factor := compute_reduction_factor(image, get_min_decode_side(space))) > 1:
        image = image.reduce(factor)
    return image.resize((space.size, space.size), get_resampling(space), compute_crop_box(image.size, space))


def get_resampling(space: Space) -> Image.Resampling:
    """Return the filter that the resize rule of `space` names."""
    return Image.Resampling.BILINEAR if "bilinear" in space.resize else Image.Resampling.BICUBIC


def compute_crop_box(size: tuple[int, int], space: Space) -> tuple[float, float, float, float]:
    """Return the left, top, right and bottom of the encoder's input in an image of `size`.

    As in the models' own processors, the short side is resized first, and the crop is then aligned to whole pixels.
    """
    (width, height), short_side = size, min(size)
    if space.is_stretched:
        return 0, 0, width, height
    if space.resize == FIRST_RESIZE:
        return (width - short_side) / 2, (height - short_side) / 2, (width + short_side) / 2, (height + short_side) / 2
    (left, right), (top, bottom) = (
        _compute_crop_interval(side, space.size * side // short_side, space) for side in size
    )
    return left, top, right, bottom


def _compute_crop_interval(side: int, resized_side: int, space: Space) -> tuple[float, float]:
    """Return the interval of the source's `side` pixels that maps to the central `space.size` of `resized_side`."""
    size = space.size
    # torchvision rounds the offset, and transformers truncates it.
    start = round((resized_side - size) / 2) if "rounded" in space.resize else (resized_side - size) // 2
    return start * side / resized_side, (start + size) * side / resized_side
