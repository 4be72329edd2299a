"""Formatting of table values and images for the notebook templates."""

import io
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from interp.results.concept_names import LABEL_MARK_DESCRIPTIONS
from interp.results.data_urls import to_data_url

_MAX_IMAGE_SIDE = 512
_FRACTION_COLUMNS = ("presence", "survival", "share", "dead_share")
_LABEL_COLUMNS = ("concept", "label", "name", *LABEL_MARK_DESCRIPTIONS)


def select_columns(table: pd.DataFrame, displayed_columns: Collection[str] = _LABEL_COLUMNS) -> list[str]:
    """Return the columns of `table` that are neither entirely null nor among `displayed_columns`."""
    return [name for name in table if name not in displayed_columns and table[name].notna().any()]


def format_value(cell_value: Any, column: Any = "") -> str:
    """Return `cell_value` as a cell's text. It is a percentage if `column` holds fractions."""
    if pd.api.types.is_scalar(cell_value) and pd.isna(cell_value):
        return ""
    if isinstance(cell_value, bool | np.bool_):
        return "yes" if cell_value else "no"
    if isinstance(cell_value, float | np.floating):
        if str(column).removesuffix("_a").removesuffix("_b") in _FRACTION_COLUMNS:
            return f"{cell_value:.0%}" if cell_value == 0 or cell_value >= 0.1 else f"{cell_value:.1%}"
        return f"{cell_value:,.0f}" if abs(float(cell_value)) >= 1000 else f"{cell_value:.3g}"
    return str(cell_value)


def encode_uncropped_image(image: Image.Image | str) -> str | None:
    """Return a data URL of `image`, or of the file at that path, uncropped. None if the file is missing."""
    if isinstance(image, str):
        return encode_uncropped_image(Image.open(image)) if Path(image).is_file() else None
    reduced_image, buffer = image.convert("RGB"), io.BytesIO()
    reduced_image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    reduced_image.save(buffer, "WEBP", quality=88, method=2)
    return to_data_url(buffer.getvalue())
