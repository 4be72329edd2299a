"""Rendering a concept's heat map over a greyscale image."""

import numpy as np
from PIL import Image, ImageOps

from sae.images import crop_centre_square


def overlay(image: Image.Image, heat: np.ndarray, side: int = 224, *, stretched: bool = False) -> Image.Image:
    """Return the encoder's square view of `image`, `side` pixels wide, blended with `heat` from `HeatMaps.values`.

    Each map is scaled from 0 to its 98th percentile. `stretched` is `HeatMaps.stretched`.
    """
    peak_value = np.quantile(heat, 0.98)  # A transformer has a few outlier patches.
    scaled_heat = np.clip(heat / peak_value, 0, 1) if peak_value > 0 else np.zeros_like(heat)
    resized_heat = Image.fromarray((255 * scaled_heat).astype(np.uint8)).resize((side, side), Image.Resampling.BICUBIC)
    colour_map = ImageOps.colorize(resized_heat, black="#0b1030", mid="#c8431f", white="#ffe566", midpoint=140)
    square_image = (
        image.resize((side, side), Image.Resampling.BICUBIC) if stretched else crop_centre_square(image, side)
    )
    grey_image = ImageOps.autocontrast(square_image.convert("L"), cutoff=1).convert("RGB")
    return Image.blend(grey_image, colour_map, 0.62)
