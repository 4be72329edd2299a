"""Decoding image files to upright 8-bit sRGB. All of louvre decodes images through this module.

Importing it changes Pillow for the whole process: it raises the pixel limit to `MAX_PIXELS`, enlarges the memory
blocks, registers the HEIF plugin and ignores two kinds of warning.
"""

import io
import warnings
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from sae.colour import make_8_bit_converter, to_srgb
from sae.errors import UserError
from sae.ops.concurrency import WeightedSemaphore

pillow_heif.register_heif_opener()

# An allow-list: for some other formats, such as EPS, Pillow starts an external program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp", ".tif", ".tiff"}
    | {".avif", ".heic", ".heif"}
)
MAX_PIXELS = 250_000_000

# Pillow warns at this count and raises at twice it. `Image.open` and the codecs read this global and have no
# per-call limit, so it must be set process-wide: the default rejects scans of over 179 megapixels.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# It also warns of corrupt EXIF (harmless) and truncated TIFFs (which raise later), without naming the file.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")
# The C allocator returns only blocks this large to the system; smaller ones stay in each thread's arena.
Image.core.set_block_size(64 * 2**20)

_DECODING_SEMAPHORE = WeightedSemaphore(MAX_PIXELS)
"""Limits the total number of full-size pixels that all threads have in memory."""
_STRIP_PIXELS = 2**20
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(UserError):
    """An image file cannot be decoded. The message is the reason, short enough for a table cell."""


def read_image(file: bytes | str | Path, min_side: int | None = None, *, jpeg_side: int | None = None) -> Image.Image:
    """Return the first frame of `file`, upright, in 8-bit sRGB, composited on white.

    `info` contains the file's `format` and `stored_size`. With `min_side`, the image is box-filtered by the largest
    power of two that leaves at least `min_side` pixels per side. The JPEG decoder does this natively and skips most of
    its work; other formats get the same reduction, so that the result does not depend on the format. `jpeg_side`
    overrides `min_side` for JPEG files.
    """
    image_bytes = file if isinstance(file, bytes) else Path(file).read_bytes()
    if not image_bytes:
        raise UnreadableImageError("empty file")
    try:
        return _decode_image(image_bytes, min_side, jpeg_side)
    except UnidentifiedImageError as error:
        is_tiff = image_bytes.startswith(tuple(TiffImagePlugin.PREFIXES))
        raise UnreadableImageError(
            "TIFF that is cut short or of an unsupported kind" if is_tiff else "not an image"
        ) from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"larger than {MAX_PIXELS // 10**6} megapixels") from error
    except MemoryError as error:
        raise UnreadableImageError("too large for the free memory") from error
    except Exception as error:  # Each codec raises different exception types for corrupt data.
        raise UnreadableImageError(f"damaged: {' '.join(str(error).split())}") from error


def _decode_image(image_bytes: bytes, min_side: int | None, jpeg_side: int | None) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(image_bytes), formats=FORMATS)
    image_format, (width, height) = image.format, image.size
    factor = compute_reduction_factor(image, min_side)
    if image_format in ("JPEG", "MPO"):
        factor = min(8, compute_reduction_factor(image, jpeg_side)) if jpeg_side else factor
        image.draft(None, (width // factor, height // factor))
        factor //= round(width / image.width)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        _fix_16_bit_planes(image)
    # A progressive JPEG's decoder keeps every coefficient in memory, at any scale.
    with _DECODING_SEMAPHORE.reserve_amount(
        width * height if image.info.get("progressive") else image.width * image.height
    ):
        try:
            normalized_image = normalize_image(image, factor)
        finally:
            image.close()
    normalized_image.info = {"format": image_format, "stored_size": (width, height)}
    return normalized_image


def _fix_16_bit_planes(image: TiffImagePlugin.TiffImageFile) -> None:
    """Correct the raw mode of uncompressed 16-bit colour planes, which Pillow silently reads as 8-bit."""
    if image.tag_v2.get(ExifTags.Base.BitsPerSample, [1])[0] == 16 and len(image.getbands()) > 1:
        raw_mode_suffix = ";16L" if image.tag_v2.prefix == b"II" else ";16B"
        for index, tile in enumerate(image.tile):
            if isinstance(tile.args, tuple) and len(tile.args[0]) == 1:
                image.tile[index] = tile._replace(args=(tile.args[0] + raw_mode_suffix, *tile.args[1:]))


def compute_reduction_factor(image: Image.Image, min_side: int | None) -> int:
    """Return the largest power of two by which `image` can be reduced while keeping `min_side` pixels per side."""
    return 2 ** max(0, (min(image.size) // min_side).bit_length() - 1) if min_side else 1


def normalize_image(image: Image.Image, factor: int = 1) -> Image.Image:
    """Return a copy of the opened `image`: upright, in 8-bit sRGB, composited on white, and reduced by `factor`."""
    image.load()
    normalized_image = to_srgb(_reduce_in_strips(image, factor), image.info)
    transpose_method = _TRANSPOSE_BY_ORIENTATION.get(_read_orientation(image))
    normalized_image.info = {}
    return normalized_image if transpose_method is None else normalized_image.transpose(transpose_method)


def _reduce_in_strips(image: Image.Image, factor: int) -> Image.Image:
    """Convert `image` to 8 bits and reduce it by `factor`, in strips, so that only one full-size copy is in memory."""
    convert, (width, height) = make_8_bit_converter(image), image.size
    strip_height = factor * max(1, _STRIP_PIXELS // (width * factor))
    strips = (
        convert(image.crop((0, top, width, min(top + strip_height, height)))) for top in range(0, height, strip_height)
    )
    first_strip = next(strips).reduce(factor)
    reduced_image = Image.new(first_strip.mode, (first_strip.width, -(-height // factor)))
    reduced_image.paste(first_strip)
    for index, strip in enumerate(strips, 1):
        reduced_image.paste(strip.reduce(factor), (0, index * first_strip.height))
    return reduced_image


def _read_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Like image viewers, ignore EXIF data that is corrupt in any way.
        return 1


def crop_centre_square(image: Image.Image, size: int) -> Image.Image:
    """Return the largest central square of `image`, resized to `size`. For an encoder, use `sae.imaging.resizing`."""
    return ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)


def compute_perceptual_hash(image: Image.Image) -> int:
    """Return the signs of 64 brightness gradients of `image`, which are mostly robust to resizing and compression."""
    grey_levels = np.asarray(image.convert("L").resize((9, 8), Image.Resampling.BOX))
    return int.from_bytes(np.packbits(grey_levels[:, 1:] > grey_levels[:, :-1]).tobytes(), signed=True)
