"""The sample's procedural styles. Each maps a square RGB image and a seeded random generator to a styled image."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from scipy import ndimage
from scipy.spatial import Delaunay

SAMPLE_IMAGE_SIDE = 224
_Y, _X = np.mgrid[:SAMPLE_IMAGE_SIDE, :SAMPLE_IMAGE_SIDE].astype(np.float32)
_SUPERSAMPLED_SIDE = 2 * SAMPLE_IMAGE_SIDE  # Shapes are drawn at twice the size and downscaled, for antialiasing.

Rng = np.random.Generator


def _to_array(image: Image.Image) -> np.ndarray:
    return np.asarray(image, dtype=np.float32) / 255


def _to_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray((np.clip(pixels, 0, 1) * 255).astype(np.uint8))


def _blur_image(image: Image.Image, radius: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius))


def _adjust_saturation_and_gamma(image: Image.Image, saturation: float, gamma: float) -> Image.Image:
    gamma_corrected_image = image.point([round(255 * (level / 255) ** gamma) for level in range(256)] * 3)
    return ImageEnhance.Color(gamma_corrected_image).enhance(saturation)


def _to_greyscale(image: Image.Image) -> Image.Image:
    return ImageOps.autocontrast(image.convert("L"), cutoff=1)


def _generate_noise(rng: Rng, cell_count: int) -> np.ndarray:
    """Return smooth noise, interpolated from a grid of `cell_count` by `cell_count` normal samples."""
    coarse_noise = Image.fromarray(rng.standard_normal((cell_count, cell_count), dtype=np.float32))
    return np.asarray(coarse_noise.resize((SAMPLE_IMAGE_SIDE, SAMPLE_IMAGE_SIDE), Image.Resampling.BICUBIC))


def _detect_edges(image: Image.Image, radius: float) -> np.ndarray:
    """Return edge strength from 0 to 1 after a blur of `radius`, normalised so that every image has some edges."""
    strength = np.hypot(*np.gradient(_to_array(_blur_image(_to_greyscale(image), radius))))
    return np.minimum(strength / max(float(np.quantile(strength[::3, ::3], 0.97)), 0.02), 1)


def _sample_jittered_grid(rng: Rng, spacing: float) -> np.ndarray:
    """Return the integer (x, y) points of a jittered grid with cells of `spacing` pixels, in random order."""
    axis = np.arange(0, SAMPLE_IMAGE_SIDE, spacing)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    return rng.permutation(np.minimum(grid + rng.uniform(0, spacing, grid.shape), SAMPLE_IMAGE_SIDE - 1).astype(int))


def _sample_colours(
    image: Image.Image, points: np.ndarray, rng: Rng, hue_noise: float, brightness_noise: float
) -> list[tuple[int, ...]]:
    """Return the colours of `image` at `points`, with per-channel `hue_noise` and shared `brightness_noise` added."""
    colours = np.asarray(image)[points[:, 1], points[:, 0]]
    noise = rng.normal(0, hue_noise, colours.shape) + rng.normal(0, brightness_noise, (len(points), 1))
    return list(map(tuple, np.clip(colours + noise, 0, 255).astype(int).tolist()))


def _create_vignette(strength: float) -> np.ndarray:
    return (1 - strength * ((_X / SAMPLE_IMAGE_SIDE - 0.5) ** 2 + (_Y / SAMPLE_IMAGE_SIDE - 0.5) ** 2) * 2)[..., None]


def render_oil_strokes(image: Image.Image, rng: Rng) -> Image.Image:
    saturated_image = _adjust_saturation_and_gamma(image, 1.3, 0.8)
    gradient_y, gradient_x = np.gradient(ndimage.gaussian_filter(_to_array(image.convert("L")), 4))
    direction = np.arctan2(gradient_x + 0.001, -gradient_y + 0.001)  # along the contours; diagonal where there are none
    canvas = saturated_image.resize((_SUPERSAMPLED_SIDE, _SUPERSAMPLED_SIDE))
    draw = ImageDraw.Draw(canvas)
    coarse_points, fine_points = _sample_jittered_grid(rng, 6), _sample_jittered_grid(rng, 3.5)
    fine_points = fine_points[_detect_edges(image, 1.5)[fine_points[:, 1], fine_points[:, 0]] > 0.45]
    for points, length, width in ((coarse_points, 19, 8), (fine_points, 9, 4)):
        angle = direction[points[:, 1], points[:, 0]] + rng.normal(0, 0.12, len(points))
        half_stroke = length * np.column_stack([np.cos(angle), np.sin(angle)])
        strokes = np.hstack([2 * points - half_stroke, 2 * points + half_stroke]).tolist()
        for stroke, colour in zip(strokes, _sample_colours(saturated_image, points, rng, 6, 11), strict=True):
            draw.line(stroke, colour, width)
    return canvas.reduce(2).filter(ImageFilter.UnsharpMask(1.5, 90, 0))


def render_pointillist_dots(image: Image.Image, rng: Rng) -> Image.Image:
    saturated_image = _adjust_saturation_and_gamma(image, 1.4, 0.7)
    canvas = Image.blend(saturated_image, Image.new("RGB", saturated_image.size, "#f6efdc"), 0.5).resize(
        (_SUPERSAMPLED_SIDE, _SUPERSAMPLED_SIDE)
    )
    draw = ImageDraw.Draw(canvas)
    points = _sample_jittered_grid(rng, 3.6)
    dots = np.hstack([2 * points - 4, 2 * points + 4]).tolist()
    for dot, colour in zip(dots, _sample_colours(saturated_image, points, rng, 24, 6), strict=True):
        draw.ellipse(dot, colour)
    return canvas.reduce(2)


def render_watercolour_wash(image: Image.Image, rng: Rng) -> Image.Image:
    rows, columns = (
        np.clip(axis + 1.3 * _generate_noise(rng, 36), 0, SAMPLE_IMAGE_SIDE - 1).astype(int) for axis in (_Y, _X)
    )
    quantized_image = (
        _blur_image(_adjust_saturation_and_gamma(image, 1.35, 0.6), 1.6)
        .quantize(14, Image.Quantize.FASTOCTREE)
        .convert("RGB")
    )
    warped_image = _blur_image(Image.fromarray(np.asarray(quantized_image)[rows, columns]), 0.7)
    # Pigment density rises at region borders, varies with paper grain, and falls to zero at the margin.
    density = (
        0.72
        + 0.4 * _detect_edges(warped_image, 0.5)
        + 0.12 * _generate_noise(rng, 9)
        + 0.06 * _generate_noise(rng, 130)
    )
    margin = SAMPLE_IMAGE_SIDE / 2 - np.maximum(abs(_X - SAMPLE_IMAGE_SIDE / 2), abs(_Y - SAMPLE_IMAGE_SIDE / 2))
    density *= np.clip((margin - 7 + 3.5 * _generate_noise(rng, 14)) / 3, 0, 1)
    return _to_image((0.1 + 0.9 * _to_array(warped_image)) ** density[..., None] * np.array([0.99, 0.98, 0.95]))


def render_ink_engraving(image: Image.Image, rng: Rng) -> Image.Image:
    tone = _to_array(_blur_image(_to_greyscale(image), 0.8)) ** 0.65
    phase_offset = 5 * _to_array(_blur_image(_to_greyscale(image), 4)) + 0.5 * _generate_noise(
        rng, 6
    )  # Bends lines by local brightness.
    hatching = tone + 0.45 * np.sin(1.3 * (_Y + 0.45 * _X + phase_offset))
    cross_hatching = tone + 0.3 + 0.3 * np.sin(1.3 * (_X - 0.45 * _Y))
    brightness = np.clip((np.minimum(hatching, cross_hatching) - 0.4) * 3 + 0.5, 0, 1) * (
        1 - 0.8 * _detect_edges(image, 0.8) ** 3
    )
    return ImageOps.colorize(_to_image(brightness), "#14182b", "#f7f1e1")


def render_stained_glass(image: Image.Image, rng: Rng) -> Image.Image:
    points = _sample_jittered_grid(rng, 9)
    cell_indices = np.full((SAMPLE_IMAGE_SIDE, SAMPLE_IMAGE_SIDE), -1)
    cell_indices[points[:, 1], points[:, 0]] = np.arange(len(points))
    cell_indices = cell_indices[
        tuple(ndimage.distance_transform_edt(cell_indices < 0, return_distances=False, return_indices=True))
    ]
    cell_colours = (
        np.array(_sample_colours(_blur_image(_adjust_saturation_and_gamma(image, 1.8, 0.6), 2), points, rng, 12, 8))[
            cell_indices
        ]
        / 255
    )
    cell_borders = _to_image(
        (np.diff(cell_indices, axis=0, prepend=cell_indices[:1]) != 0)
        | (np.diff(cell_indices, prepend=cell_indices[:, :1]) != 0)
    )
    brightness = np.clip(1.2 - 1.3 * _to_array(_blur_image(cell_borders, 0.6)), 0.08, None)
    return _to_image(cell_colours * brightness[..., None])


def render_pop_halftone(image: Image.Image, rng: Rng) -> Image.Image:
    tone = _to_array(_blur_image(Image.blend(_to_greyscale(image), ImageOps.equalize(_to_greyscale(image)), 0.6), 1.2))
    palette = np.array([[22, 20, 52], [0, 140, 210], [240, 45, 115], [255, 220, 40], [255, 251, 235]]) / 255
    phase = rng.uniform(0, 2 * np.pi)
    halftone_screen = 0.5 + 0.25 * (np.cos(0.62 * (_X + _Y) + phase) + np.cos(0.62 * (_X - _Y)))
    level = np.clip(tone * 4.4 - 0.2, 0, 3.999)
    palette_index = level.astype(int)
    dots = np.clip((level - palette_index - halftone_screen) * 5 + 0.5, 0, 1)[..., None]
    outline = np.clip((0.95 - _detect_edges(image, 1.5)) * 6, 0.1, 1)[..., None]
    return _to_image((palette[palette_index] * (1 - dots) + palette[palette_index + 1] * dots) * outline)


def render_pixel_art(image: Image.Image, rng: Rng) -> Image.Image:
    downscaled_image = _adjust_saturation_and_gamma(image, 1.5, 0.8).reduce(7).filter(ImageFilter.UnsharpMask(1, 80, 0))
    return (
        downscaled_image.quantize(14, Image.Quantize.MAXCOVERAGE, 2)
        .convert("RGB")
        .resize(image.size, Image.Resampling.NEAREST)
    )


def render_low_poly(image: Image.Image, rng: Rng) -> Image.Image:
    fine_points = _sample_jittered_grid(rng, 7)
    border_points = [
        (offset, side) for offset in np.linspace(0, SAMPLE_IMAGE_SIDE, 8) for side in (0, SAMPLE_IMAGE_SIDE)
    ]
    vertices = np.vstack(
        [
            _sample_jittered_grid(rng, 22),
            fine_points[_detect_edges(image, 2)[fine_points[:, 1], fine_points[:, 0]] > 0.6],
            border_points,
            np.fliplr(border_points),
        ]
    )
    triangles = vertices[Delaunay(vertices).simplices]
    centres = np.minimum(triangles.mean(axis=1), SAMPLE_IMAGE_SIDE - 1).astype(int)
    colours = _sample_colours(_blur_image(_adjust_saturation_and_gamma(image, 1.25, 0.8), 1.5), centres, rng, 1, 7)
    canvas = Image.new("RGB", (_SUPERSAMPLED_SIDE, _SUPERSAMPLED_SIDE))
    draw = ImageDraw.Draw(canvas)
    for triangle, colour in zip((2 * triangles).reshape(-1, 6).tolist(), colours, strict=True):
        draw.polygon(triangle, colour)
    return canvas.reduce(2)


def render_sepia_grain(image: Image.Image, rng: Rng) -> Image.Image:
    tone = (
        _to_array(_blur_image(_to_greyscale(image), 0.7)) ** 0.8
        + 0.06 * _generate_noise(rng, 170)
        + 0.025 * _generate_noise(rng, 7)
    )
    tone[:, rng.integers(0, SAMPLE_IMAGE_SIDE, 4)] += 0.16  # scratches
    return ImageOps.colorize(_to_image(tone * _create_vignette(0.75)[..., 0]), "#24140a", "#fdf0d2", mid="#a67845")


def render_teal_tilt_shift(image: Image.Image, rng: Rng) -> Image.Image:
    graded_image = Image.blend(
        image, ImageOps.colorize(_to_greyscale(image), "#001c28", "#ffc27a", mid="#1f8c96"), 0.62
    )
    graded_image = ImageEnhance.Contrast(graded_image).enhance(1.35)
    blur_mask = _to_image(abs(_Y / SAMPLE_IMAGE_SIDE - rng.uniform(0.42, 0.58)) * 6 - 0.8)
    return _to_image(
        _to_array(Image.composite(_blur_image(graded_image, 4), graded_image, blur_mask)) * _create_vignette(0.4)
    )


def render_pastel_bloom(image: Image.Image, rng: Rng) -> Image.Image:
    tinted_image = Image.blend(
        image, ImageOps.colorize(_to_greyscale(image), "#5a4fcf", "#fff3dc", mid="#f58fc0"), 0.62
    )
    highlight_layer = Image.new("RGB", image.size)
    draw = ImageDraw.Draw(highlight_layer)
    for x, y, radius, brightness in (
        rng.uniform([0, 0, 5, 50], [SAMPLE_IMAGE_SIDE, SAMPLE_IMAGE_SIDE, 17, 130], (20, 4)).astype(int).tolist()
    ):
        draw.circle((x, y), radius, (brightness, brightness, brightness))
    halo = ImageEnhance.Brightness(_blur_image(tinted_image, 7)).enhance(0.45)
    return ImageChops.screen(ImageChops.screen(_blur_image(tinted_image, 0.8), halo), _blur_image(highlight_layer, 1))


def render_neon_outline(image: Image.Image, rng: Rng) -> Image.Image:
    blend_weight = (0.5 + 0.5 * np.sin((_X + _Y) / 55 + rng.uniform(0, 2 * np.pi)))[..., None]
    edge_colour = blend_weight * np.array([1, 0.15, 0.75]) + (1 - blend_weight) * np.array([0.05, 0.9, 1])
    edge_strength = _detect_edges(image, 1.2)[..., None] ** 2.2
    glow = _to_array(_blur_image(_to_image(edge_strength * edge_colour), 5))
    return _to_image(_to_array(image) * np.array([0.08, 0.05, 0.2]) + edge_strength * (edge_colour + 0.15) + 1.1 * glow)


class SampleStyle(NamedTuple):
    """A rendering function, and the catalog values of the group that it produces."""

    render: Callable[[Image.Image, Rng], Image.Image]
    kind: str
    movement: str | None = None
    family: str | None = None
    release_date: str | None = None


SAMPLE_STYLES = {
    "synthetic-oil-strokes": SampleStyle(render_oil_strokes, "artwork", movement="synthetic-painting"),
    "synthetic-pointillist-dots": SampleStyle(render_pointillist_dots, "artwork", movement="synthetic-painting"),
    "synthetic-watercolour-wash": SampleStyle(render_watercolour_wash, "artwork", movement="synthetic-painting"),
    "synthetic-ink-engraving": SampleStyle(render_ink_engraving, "artwork", movement="synthetic-graphic"),
    "synthetic-pop-halftone": SampleStyle(render_pop_halftone, "artwork", movement="synthetic-graphic"),
    "synthetic-stained-glass": SampleStyle(render_stained_glass, "artwork", movement="synthetic-graphic"),
    "synthetic-pixel-art": SampleStyle(
        render_pixel_art, "generated", family="synthetic-digital", release_date="2022-02"
    ),
    "synthetic-low-poly": SampleStyle(render_low_poly, "generated", family="synthetic-digital", release_date="2024-03"),
    "synthetic-sepia-grain": SampleStyle(
        render_sepia_grain, "generated", family="synthetic-film", release_date="2022-09"
    ),
    "synthetic-teal-tilt-shift": SampleStyle(
        render_teal_tilt_shift, "generated", family="synthetic-film", release_date="2025-01"
    ),
    "synthetic-neon-outline": SampleStyle(
        render_neon_outline, "generated", family="synthetic-glow", release_date="2023-04"
    ),
    "synthetic-pastel-bloom": SampleStyle(
        render_pastel_bloom, "generated", family="synthetic-glow", release_date="2024-10"
    ),
    "synthetic-untouched-crops": SampleStyle(lambda image, rng: image, "photo"),
}
