"""Detection of padding bars (letterboxing) and of blank images."""

import numpy as np
from PIL import Image

_MIN_BAR_FRACTION = 0.02
_RINGING_LINES = 3
"""The number of lines beside a sharp edge that compression and resizing distort."""
_NOISE_LEVEL = 10


def detect_padding(image: Image.Image) -> str:
    """Return "white" or "black" if the thumbnail `image` has such bars on two opposite sides, else "".

    The margins of a drawing on blank paper do not count: bars are straight, equal on two sides and absent on the
    others.
    """
    grey_levels = np.asarray(image.convert("L"))
    for colour, distances in (("white", 255 - grey_levels), ("black", grey_levels)):
        if distances[0, 0] <= _NOISE_LEVEL and (_has_horizontal_bars(distances) or _has_horizontal_bars(distances.T)):
            return colour
    return ""


def _has_horizontal_bars(distances: np.ndarray) -> bool:
    """Return whether there are bars at the top and bottom. `distances` is each pixel's distance from the bar colour."""
    content_mask = distances > _NOISE_LEVEL
    content_rows = np.flatnonzero(content_mask.mean(axis=1) > 0.02)
    if len(content_rows) <= 4 * _RINGING_LINES:
        return False
    top_height, bottom_height = int(content_rows[0]), len(distances) - 1 - int(content_rows[-1])
    if (
        min(top_height, bottom_height) < _MIN_BAR_FRACTION * len(distances)
        or abs(top_height - bottom_height) > 2 * _RINGING_LINES
    ):
        return False
    clean_height = max(1, min(top_height, bottom_height) - _RINGING_LINES)
    inner_mask = content_mask[top_height:-bottom_height]
    is_uniform = max(distances[:clean_height].mean(), distances[-clean_height:].mean()) <= 2
    is_straight = max(inner_mask[_RINGING_LINES].mean(), inner_mask[-1 - _RINGING_LINES].mean()) >= 0.75
    spans_width = min(inner_mask[:, 0].mean(), inner_mask[:, -1].mean()) >= 0.25
    return bool(is_uniform and is_straight and spans_width)


# The noise, in levels out of 255, that WebP compression leaves on a thumbnail of uniform colour.
_BRIGHTNESS_TOLERANCE = 2
_COLOUR_TOLERANCE = 10


def is_blank(image: Image.Image) -> bool:
    """Return whether `image` is a single uniform colour. A dark or nearly empty image with any mark is not blank."""
    brightness, colour = np.asarray(image.convert("L")), np.asarray(image.convert("RGB"))
    return bool(np.ptp(brightness) <= _BRIGHTNESS_TOLERANCE and np.ptp(colour, axis=(0, 1)).max() <= _COLOUR_TOLERANCE)
