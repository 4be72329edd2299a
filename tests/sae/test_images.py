import contextlib
import io
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from sae.images import UnreadableImageError, compute_perceptual_hash, read_image
from sae.ops.concurrency import WeightedSemaphore


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@pytest.fixture
def sample_image():
    blocks = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((96, 64), Image.Resampling.BICUBIC)


def compute_distance(first, second):
    return np.abs(np.asarray(first, dtype=float) - np.asarray(second)).mean()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "AVIF", "HEIF", "GIF"])
def test_read_image_with_each_format_returns_same_pixels(sample_image, format):
    assert compute_distance(read_image(encode_image(sample_image, format)), sample_image) < 8


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "PNG"])
def test_read_image_with_exif_rotation_applies_it(sample_image, format):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert (
        compute_distance(
            read_image(encode_image(sample_image.rotate(90, expand=True), format, exif=exif)), sample_image
        )
        < 8
    )


def test_read_image_with_cmyk_or_16_bit_grey_preserves_levels(sample_image):
    assert compute_distance(read_image(encode_image(sample_image.convert("CMYK"), "TIFF")), sample_image) < 1
    grey_image = sample_image.convert("L")
    assert (
        compute_distance(
            read_image(encode_image(Image.fromarray(np.asarray(grey_image).astype(np.uint16) * 257))),
            grey_image.convert("RGB"),
        )
        == 0
    )


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_read_image_with_transparency_composites_on_white(mode):
    options = {"transparency": 0} if mode == "P" else {}
    assert read_image(encode_image(Image.new(mode, (4, 4), 0), **options)).getpixel((0, 0)) == (255, 255, 255)


def test_read_image_applies_valid_icc_profile_and_ignores_corrupt_one():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    red_image = Image.new("RGB", (4, 4), (255, 0, 0))
    assert (
        compute_distance(
            read_image(encode_image(red_image, icc_profile=swapped_profile)), Image.new("RGB", (4, 4), (0, 0, 255))
        )
        < 2
    )
    assert compute_distance(read_image(encode_image(red_image, icc_profile=b"nonsense")), red_image) == 0


def test_read_image_with_large_jpeg_reduces_to_at_least_min_side(sample_image):
    image = read_image(encode_image(sample_image.resize((3000, 2000)), "JPEG"), min_side=448)
    assert (image.size, image.info["stored_size"]) == ((750, 500), (3000, 2000))


def test_read_image_with_unreadable_data_raises_with_reason(sample_image, monkeypatch):
    for data, reason in [
        (b"", "empty file"),
        (b"%!PS-Adobe", "not an image"),
        (encode_image(sample_image)[:400], "damaged"),
    ]:
        with pytest.raises(UnreadableImageError, match=reason):
            read_image(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(UnreadableImageError, match="megapixels"):
        read_image(encode_image(sample_image))


def test_perceptual_hash_is_robust_to_compression_but_not_rotation(sample_image):
    def count_differing_bits(other_image):
        return ((compute_perceptual_hash(sample_image) ^ compute_perceptual_hash(other_image)) % 2**64).bit_count()

    assert (
        count_differing_bits(read_image(encode_image(sample_image.resize((192, 128)), "JPEG", quality=60)))
        <= 5
        < count_differing_bits(sample_image.rotate(180))
    )


def encode_png(pixels, colour_type, **chunks):
    """Encode `pixels` as a 16-bit PNG, most kinds of which Pillow cannot write."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, colour_type, 0, 0, 0)
    parts = [name.encode() + data for name, data in {"IHDR": header, **chunks, "IDAT": zlib.compress(rows)}.items()]
    framed_chunks = (
        struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in [*parts, b"IEND"]
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed_chunks)


def encode_tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def to_16_bits(pixels):
    return pixels.astype(np.uint16) * 257


def encode_planar_tiff(pixels, **options):
    return encode_tiff(to_16_bits(pixels).transpose(2, 0, 1), photometric="rgb", planarconfig="separate", **options)


COLOUR_ENCODERS = {
    "16-bit PNG": lambda rgb: encode_png(to_16_bits(rgb), 2),
    "linear PNG": lambda rgb: encode_png((rgb / 255) ** 2.2 * 65535, 2, gAMA=struct.pack(">I", 100_000)),
    "PNG with the usual gamma": lambda rgb: encode_png(to_16_bits(rgb), 2, gAMA=struct.pack(">I", 45_455)),
    "16-bit TIFF": lambda rgb: encode_tiff(to_16_bits(rgb)),
    "16-bit planes": encode_planar_tiff,
    "big-endian planes": lambda rgb: encode_planar_tiff(rgb, byteorder=">"),
    "compressed planes": lambda rgb: encode_planar_tiff(rgb, compression="zlib"),
    "Lab": lambda rgb: encode_image(Image.fromarray(rgb).convert("LAB"), "TIFF"),
    "damaged EXIF": lambda rgb: encode_image(Image.fromarray(rgb), "WEBP", lossless=True, exif=b"Exif\0\0nonsense"),
}
GREY_ENCODERS = {
    "floats to 1": lambda grey_image: encode_tiff((grey_image / 255).astype(np.float32)),
    "floats to 255": lambda grey_image: encode_tiff(grey_image.astype(np.float32)),
    "32 bits": lambda grey_image: encode_tiff(grey_image.astype(np.uint32) * 0x01010101),
    "signed": lambda grey_image: encode_tiff((to_16_bits(grey_image) // 2).astype(np.int16)),
    "white is zero": lambda grey_image: encode_tiff(65535 - to_16_bits(grey_image), photometric="miniswhite"),
}


@pytest.mark.parametrize("encoding", COLOUR_ENCODERS | GREY_ENCODERS)
def test_read_image_with_each_pixel_encoding_returns_same_pixels(sample_image, encoding):
    sample_image = sample_image.convert("L") if encoding in GREY_ENCODERS else sample_image
    assert (
        compute_distance(
            read_image((COLOUR_ENCODERS | GREY_ENCODERS)[encoding](np.asarray(sample_image))),
            sample_image.convert("RGB"),
        )
        < 1
    )


def test_read_image_with_16_bit_or_premultiplied_alpha_composites_on_white():
    premultiplied_tiff = encode_tiff(
        np.full((4, 4, 4), (64, 0, 0, 128), np.uint8), photometric="rgb", extrasamples=["assocalpha"]
    )
    assert compute_distance(read_image(premultiplied_tiff), Image.new("RGB", (4, 4), (191, 127, 127))) < 1
    colour_keyed_image = read_image(encode_png(np.array([[7, 8]]), 0, tRNS=struct.pack(">H", 7)))
    assert np.asarray(colour_keyed_image)[0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize("format", ["JPEG", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_read_image_with_each_orientation_applies_it_once(sample_image, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encode_image(sample_image, exif=exif))))
    assert compute_distance(read_image(encode_image(sample_image, format, exif=exif.tobytes())), expected) < 8


@pytest.mark.parametrize("size", [(130, 100), (403, 301), (900, 1201)])
def test_read_image_with_min_side_matches_between_jpeg_and_png(size, monkeypatch):
    monkeypatch.setattr("sae.images._STRIP_PIXELS", 5000)
    noise = np.random.default_rng(0).integers(64, 192, size[::-1], dtype=np.uint8)
    jpeg = encode_image(Image.fromarray(noise), "JPEG", quality=90)
    jpeg_image, png_image = read_image(jpeg, 48), read_image(encode_image(read_image(jpeg)), 48)
    assert 48 <= min(png_image.size) < 96
    assert compute_distance(jpeg_image, png_image) < 0.6


def test_read_image_decodes_large_images_serially_and_small_ones_concurrently(sample_image, monkeypatch):
    def is_decoded_concurrently(data, timeout):
        barrier = threading.Barrier(2)

        def wait_at_barrier(image, factor):
            with contextlib.suppress(threading.BrokenBarrierError):
                barrier.wait(timeout)
            return sample_image.copy()

        monkeypatch.setattr("sae.images.normalize_image", wait_at_barrier)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(read_image, [data, data]))
        return not barrier.broken

    monkeypatch.setattr("sae.images._DECODING_SEMAPHORE", WeightedSemaphore(10_000))
    assert is_decoded_concurrently(encode_image(sample_image.resize((50, 50))), timeout=60)
    assert not is_decoded_concurrently(encode_image(sample_image.resize((90, 90))), timeout=0.2)


def test_read_image_with_oversized_or_unsupported_header_raises():
    header = struct.pack(">IIBBBBB", 16_000, 16_000, 16, 0, 0, 0, 0)
    with pytest.raises(UnreadableImageError, match="larger than 250 megapixels"):
        read_image(encode_png(np.zeros((1, 1)), 0, IHDR=header))
    with pytest.raises(UnreadableImageError, match=r"TIFF .* unsupported kind"):
        read_image(encode_tiff(np.zeros((4, 4, 3), np.float32), photometric="rgb"))
