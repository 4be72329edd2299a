"""Conversion of any pixel format and colour space to 8-bit sRGB, composited on white."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

_SRGB = ImageCms.createProfile("sRGB")
_SRGB_GAMMA = 0.45455
_WHITE_IS_ZERO, _SIGNED = 0, 2


def make_8_bit_converter(image: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """Return a function that converts a region of `image` to L, LA, RGB, RGBA or CMYK, which can be averaged."""
    if image.mode.startswith("I") or image.mode == "F":
        return _make_grey_scaler(image)
    if image.mode in ("CMYK", "LAB"):
        mode = "CMYK" if image.mode == "CMYK" else "RGB"
    else:
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        if image.has_transparency_data:
            mode += "A"
    return lambda region: region if region.mode == mode else region.convert(mode)


def _make_grey_scaler(image: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """Return a function that scales high-bit-depth grey regions of `image` to 8 bits. Pillow would clip at 255."""
    tags, transparent_value = getattr(image, "tag_v2", {}), image.info.get("transparency")
    bit_depth = tags.get(ExifTags.Base.BitsPerSample, [16])[0]
    is_signed = tags.get(ExifTags.Base.SampleFormat, [1])[0] == _SIGNED
    white_level = 2 ** (bit_depth - 1 if is_signed else bit_depth) - 1
    if image.mode == "F" or (image.mode == "I" and (not tags or (is_signed and bit_depth == 32))):
        # These modes have no standard white level: use the smallest common one that is at least half the maximum.
        max_value: Any = image.getextrema()[1]
        white_level = next((level for level in (1, 255, 65535) if not max_value > 2 * level), 2**31 - 1)
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO

    def scale_region(region: Image.Image) -> Image.Image:
        raw_levels = np.asarray(region, dtype=np.float32)
        if white_level == 2**32 - 1:
            raw_levels = raw_levels % 2**32  # Pillow stores them as signed integers.
        levels = np.nan_to_num(raw_levels * (255 / white_level)).round().clip(0, 255).astype(np.uint8)
        grey_image = Image.fromarray(255 - levels if is_inverted else levels)
        if transparent_value is not None:
            grey_image.putalpha(Image.fromarray(raw_levels != transparent_value))
        return grey_image

    return scale_region


def to_srgb(image: Image.Image, image_metadata: dict[Any, Any]) -> Image.Image:
    """Convert `image`, an output of `make_8_bit_converter`, to sRGB on white. `image_metadata` is from its file."""
    alpha = None
    if image.mode.endswith("A"):
        alpha, image = image.getchannel("A"), image.convert(image.mode[:-1])
    if transform := _build_icc_transform(image_metadata.get("icc_profile") or b"", image.mode):
        image = transform.apply(image)
    elif (
        (gamma := image_metadata.get("gamma")) and "srgb" not in image_metadata and abs(gamma / _SRGB_GAMMA - 1) > 0.05
    ):
        # A PNG gamma chunk. Writers store 1/2.2 for plain sRGB, which must decode as in any other format.
        image = image.point(lambda level: round(255 * (level / 255) ** (_SRGB_GAMMA / gamma)))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


@lru_cache(maxsize=32)
def _build_icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from the ICC `profile` to sRGB, or None.

    Cached: building it can take longer than decoding.
    """
    # Like image viewers, ignore a profile that is corrupt or belongs to another colour space.
    with suppress(OSError, ImageCms.PyCMSError):
        return ImageCms.buildTransform(ImageCms.ImageCmsProfile(io.BytesIO(profile)), _SRGB, mode, "RGB")
    return None
