"""Rendering a concept's exemplars and prototype as one grid image."""

import io
import math
from collections.abc import Sequence
from functools import cache

from PIL import Image, ImageDraw, ImageFont

from sae.images import crop_centre_square

_CELL_SIZE, _GAP_SIZE, _COLUMN_COUNT = 224, 6, 4
_CAPTION_HEIGHT = 40
_BACKGROUND_COLOUR = (128, 128, 128)


def render_evidence_grid(exemplars: Sequence[Image.Image], prototype: Image.Image | None) -> Image.Image:
    """Return `exemplars` in rows of four, with the captioned `prototype`, if any, to their right."""
    stride, column_count = _CELL_SIZE + _GAP_SIZE, min(len(exemplars), _COLUMN_COUNT)
    width, height = column_count * stride - _GAP_SIZE, math.ceil(len(exemplars) / _COLUMN_COUNT) * stride - _GAP_SIZE
    size = (
        (width + 4 * _GAP_SIZE + _CELL_SIZE, max(height, _CAPTION_HEIGHT + _CELL_SIZE))
        if prototype
        else (width, height)
    )
    grid = Image.new("RGB", size, _BACKGROUND_COLOUR)
    for index, image in enumerate(exemplars):
        row, column = divmod(index, _COLUMN_COUNT)
        grid.paste(_crop_to_cell(image), (column * stride, row * stride))
    if prototype:
        left, top = grid.width - _CELL_SIZE, (grid.height - _CELL_SIZE - _CAPTION_HEIGHT) // 2
        grid.paste(_render_caption(), (left, top))
        grid.paste(_crop_to_cell(prototype), (left, top + _CAPTION_HEIGHT))
    return grid


def encode_jpeg(grid: Image.Image) -> bytes:
    buffer = io.BytesIO()
    grid.save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def _crop_to_cell(image: Image.Image) -> Image.Image:
    if min(image.size) != _CELL_SIZE:
        return crop_centre_square(image, _CELL_SIZE)
    left, top = (image.width - _CELL_SIZE) // 2, (image.height - _CELL_SIZE) // 2  # Most thumbnails need no resizing.
    return image.crop((left, top, left + _CELL_SIZE, top + _CELL_SIZE))


@cache
def _render_caption() -> Image.Image:
    caption = Image.new("RGB", (_CELL_SIZE, _CAPTION_HEIGHT))
    ImageDraw.Draw(caption).text(
        (_CELL_SIZE / 2, _CAPTION_HEIGHT / 2), "PROTOTYPE", font=ImageFont.load_default(26), anchor="mm"
    )
    return caption
