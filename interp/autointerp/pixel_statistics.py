"""Colour and tone statistics computed from pixels, which a small vision-language model estimates poorly."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image

from sae.images import crop_centre_square

_IMAGE_SIZE = 64
_BORDER_WIDTH = 8
_TIE_TOLERANCE = 0.02  # Fractions that differ by less than this count as equal.
_STD_OFFSET = 0.05  # Prevents a trace of a rare colour from getting a large z-score.


def compute_pixel_scores(images: Sequence[Image.Image], contrast_images: Sequence[Image.Image]) -> dict[str, float]:
    """Return, for each measured term, about how many standard deviations `images` are above `contrast_images`."""
    (terms, fractions), (_, contrast_fractions) = _measure_images(images), _measure_images(contrast_images)
    z_scores = (fractions.mean(0) - contrast_fractions.mean(0)) / (contrast_fractions.std(0) + _STD_OFFSET)
    differences = fractions[:, None] - contrast_fractions
    rank_scores = np.mean(np.sign(differences) * (np.abs(differences) > _TIE_TOLERANCE), axis=(0, 1)) * np.sqrt(3)
    # The z-score alone overweights one outlier, and the rank alone an imperceptible difference.
    return dict(zip(terms, np.minimum(z_scores, rank_scores).tolist(), strict=True))


def measure_image(image: Image.Image) -> dict[str, float]:
    """Return the fraction of `image`, from 0 to 1, that matches each measured lexicon term."""
    return dict(_measure_pixels(crop_centre_square(image, _IMAGE_SIZE).tobytes()))


@lru_cache(1024)  # Many concepts share the same inactive images.
def _measure_pixels(pixels: bytes) -> dict[str, float]:
    image = Image.frombytes("RGB", (_IMAGE_SIZE, _IMAGE_SIZE), pixels)
    hue, saturation, value = np.moveaxis(np.asarray(image.convert("HSV")) / 255, -1, 0)
    grey = np.asarray(image.convert("L")) / 255
    chroma = saturation * value
    is_tinted, is_saturated = (chroma > 0.08) & (saturation > 0.2), (chroma > 0.3) & (saturation > 0.55)
    is_border = np.pad(np.zeros((_IMAGE_SIZE - 2 * _BORDER_WIDTH,) * 2, bool), _BORDER_WIDTH, constant_values=True)
    gradient_magnitude = np.hypot(*np.gradient(grey))

    def is_hue_between(start: float, end: float) -> np.ndarray:
        return (hue * 360 - start) % 360 < (end - start) % 360

    masks = {
        "red tones": is_hue_between(345, 15) & is_saturated,
        "orange tones": is_hue_between(15, 40) & is_saturated & (value > 0.6),
        "golden tones": is_hue_between(36, 52) & (saturation > 0.4) & (value > 0.55),
        "yellow tones": is_hue_between(45, 68) & (chroma > 0.25) & (value > 0.65),
        "green tones": is_hue_between(62, 160) & is_tinted,
        "teal tones": is_hue_between(160, 195) & is_tinted,
        "blue tones": is_hue_between(195, 255) & is_tinted,
        "deep blue": is_hue_between(195, 255) & (saturation > 0.5) & is_tinted & (value < 0.55),
        "pale blue": is_hue_between(185, 240) & is_tinted & (saturation < 0.5) & (value > 0.7),
        "purple tones": is_hue_between(255, 310) & is_tinted,
        "pink tones": is_hue_between(310, 5) & (chroma > 0.1) & (grey > 0.5),
        "brown tones": is_hue_between(12, 45) & is_tinted & (value < 0.6),
        "beige tones": is_hue_between(22, 58) & (chroma > 0.07) & (saturation < 0.4) & (value > 0.65),
        "grey tones": (chroma < 0.07) & (grey > 0.25) & (grey < 0.75),
        "white tones": (chroma < 0.1) & (grey > 0.78),
        "warm colours": is_hue_between(345, 55) & (chroma > 0.25),
        "cool colours": is_hue_between(160, 280) & is_tinted,
        "earth tones": is_hue_between(15, 80) & is_tinted & (value < 0.7),
        "vivid colours": (chroma > 0.45) & (saturation > 0.6),
        "muted colours": (chroma > 0.04) & (chroma < 0.2) & (grey > 0.25) & (grey < 0.75),
        "pastel colours": ~is_hue_between(15, 60) & (chroma > 0.1) & (chroma < 0.4) & (value > 0.78),
        "pale colours": (chroma > 0.03) & (chroma < 0.25) & (grey > 0.7),
        "dark palette": grey < 0.3,
        "low-key light": grey < 0.2,
        "high-key light": grey > 0.75,
        "black background": grey[is_border] < 0.07,
        "dark background": grey[is_border] < 0.2,
        "white background": (grey[is_border] > 0.9) & (chroma[is_border] < 0.06),
        "plain background": gradient_magnitude[is_border] < 0.008,
        "intricate detail": gradient_magnitude > 0.06,
        "black and white": np.quantile(chroma, 0.97) < 0.06,
        "high contrast": 2 * min(np.mean(grey < 0.2), np.mean(grey > 0.7)),
    }
    return {term: float(np.mean(mask)) for term, mask in masks.items()}


def _measure_images(images: Sequence[Image.Image]) -> tuple[list[str], np.ndarray]:
    rows = [measure_image(image) for image in images]
    return list(rows[0]), np.array([list(row.values()) for row in rows])
