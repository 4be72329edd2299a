"""Inputs for benchmarks/pipeline.py. Each seed gives different styles, crops, sizes and embeddings."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from large_workspace import build_records_table
from PIL import Image, ImageFilter, ImageOps

from interp.corpus.sample import load_subject_photographs
from sae.hub import silence_transformers

FILTERS = (
    ImageFilter.SMOOTH_MORE,
    ImageFilter.EDGE_ENHANCE_MORE,
    ImageFilter.SHARPEN,
    ImageFilter.BoxBlur(3),
    ImageFilter.CONTOUR,
)
DIM, BLOCK_ROWS = 1280, 10_000


class RandomStyle:
    """A random mix of colours, a filter, a number of tones and a texture."""

    def __init__(self, rng: np.random.Generator) -> None:
        mix = np.eye(3) + rng.normal(0, 0.3, (3, 3))
        self.colours = np.c_[mix, 128 - 128 * mix.sum(1) + rng.normal(0, 25, 3)].ravel().tolist()
        self.filter, self.bits = FILTERS[rng.integers(len(FILTERS))], int(rng.integers(2, 9))
        grain = rng.integers(0, 256, (*rng.integers(8, 256, 2), 3), np.uint8)
        self.texture, self.texture_opacity = Image.fromarray(grain).resize((768, 768)), rng.uniform(0, 0.3)

    def __call__(self, image: Image.Image) -> Image.Image:
        image = ImageOps.posterize(image.convert("RGB", self.colours).filter(self.filter), self.bits)
        return Image.blend(image, self.texture.crop((0, 0, *image.size)), self.texture_opacity)


def compose_scene(photographs: list[Image.Image], rng: np.random.Generator) -> Image.Image:
    """Return a crop of one of `photographs`, 256 to 512 px per side, with a small copy of another pasted on it."""
    size = rng.integers(256, 513, 2)
    background, foreground = (photographs[index] for index in rng.integers(len(photographs), size=2))
    extent = size / size.max() * background.width * rng.uniform(0.4, 0.99)
    corner = rng.uniform(0, background.width - extent)
    image = background.resize(size.tolist(), Image.Resampling.BILINEAR, (*corner, *corner + extent))
    image.paste(
        foreground.resize([rng.integers(48, 160)] * 2, Image.Resampling.BILINEAR), rng.integers(0, 200, 2).tolist()
    )
    return image


def save_image(image: Image.Image, path: Path, quality: int) -> None:
    image.save(path, compress_level=1, quality=quality)


def write_images(directory: Path, image_count: int, seed: int) -> None:
    """Write 40% artworks (JPEG and PNG), 20% photographs and 40% generated PNGs with shared prompts."""
    rng, photographs, rows = np.random.default_rng([seed, image_count]), list(load_subject_photographs().values()), []
    group_count = 2 * math.ceil(math.sqrt(image_count / 80))
    groups = [("photo", "photos", image_count // 5)]
    for kind, name in (("artwork", "artist"), ("generated", "generator")):
        groups += [(kind, f"{name}-{index}", 2 * image_count // 5 // group_count) for index in range(group_count)]
    for group_index, (kind, group, size) in enumerate(groups):
        (directory / group).mkdir(parents=True)
        apply_style, files = RandomStyle(rng), []
        for index in range(size):
            row = {"kind": kind, "group": group}
            if kind == "generated":
                image = apply_style(compose_scene(photographs, np.random.default_rng([seed, image_count, index])))
                row |= {
                    "prompt": f"scene {index}",
                    "family": f"family-{group_index % 2}",
                    "release_date": 2000 + group_index,
                }
            else:
                image = compose_scene(photographs, rng)
                image = apply_style(image) if kind == "artwork" else image
            is_png = kind == "generated" or (kind == "artwork" and index % 4 == 0)
            rows.append(row | {"path": f"{group}/{index}.{'png' if is_png else 'jpg'}"})
            files.append((image, directory / rows[-1]["path"], int(rng.integers(70, 96))))
        with ThreadPoolExecutor() as pool:
            list(pool.map(save_image, *zip(*files, strict=True)))
    pd.DataFrame(rows, dtype="str").to_csv(directory / "catalog.csv", index=False)


def write_generator(directory: Path) -> None:
    from tests.support.tiny_pipelines import build_stable_diffusion

    silence_transformers()
    build_stable_diffusion().save_pretrained(directory)


def write_embeddings(directory: Path, row_count: int, seed: int) -> None:
    """Write `row_count` random float16 rows, and a catalog that assigns them to 630 groups."""
    rng = np.random.default_rng([seed, row_count])
    block = rng.standard_normal((BLOCK_ROWS, DIM), np.float32).astype("<f2")
    with (directory / "embeddings.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f2", "fortran_order": False, "shape": (row_count, DIM)})
        for _ in range(row_count // BLOCK_ROWS):  # Shuffled columns give new rows, ten times as fast as drawing them.
            file.write(block.take(rng.permutation(DIM), 1).tobytes())
    build_records_table(row_count)[["path", "kind", "group"]].to_parquet(directory / "catalog.parquet")
