"""Embedding speed against a baseline loop, and the effect of the file format on an embedding.

python benchmarks/embedding.py speed [DIR]     # DIR: images to use instead of the sample's
python benchmarks/embedding.py formats [DIR]
"""

import argparse
import io
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from interp import Workspace
from interp.corpus.directory_scan import compute_image_id
from interp.corpus.embedding import embed_bytes
from interp.corpus.sample import load_photograph
from interp.settings import get_preset
from sae.encoders import PretrainedEncoder, embed_images
from sae.hub import download_model
from sae.images import SUFFIXES, read_image
from sae.ops.devices import get_fast_dtype

ENCODER_SPEC = get_preset("local").encoder
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "motorcycle_left", "ihc")
SCAN_SIZES = ((4000, 3000), (4032, 3024), (3001, 4003), (4288, 2848))


def load_tiles(directory: Path | None, rng: np.random.Generator, tile_count: int) -> list[Image.Image]:
    """Return `tile_count` images with a short side of 224 px, without upscaling."""
    if directory:
        files = sorted(file for file in directory.rglob("*") if file.suffix.lower() in SUFFIXES)
        images = [read_image(files[index], 672) for index in rng.permutation(len(files))[:tile_count]]
        return [image.resize([224 * side // min(image.size) for side in image.size]) for image in images]
    images, crops = [load_photograph(name) for name in PHOTOGRAPHS], []
    for index in range(tile_count):
        image, width = images[index % len(images)], rng.integers(224, 336)
        left, top = rng.integers(image.width - width), rng.integers(image.height - 224)
        crops.append(image.crop((left, top, left + width, top + 224)))
    return crops


def build_mosaic(tiles: list[Image.Image], size: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    """Return an image of `size` made of random `tiles`. Unlike an upscaled image, it has pixel-level detail."""
    image = Image.new("RGB", size)
    for top in range(0, size[1], 224):
        for left in range(0, size[0], 224):
            image.paste(tiles[rng.integers(len(tiles))], (left, top))
    return image


class ImageFileDataset(Dataset[torch.Tensor]):
    def __init__(self, files: list[Path], processor: Any) -> None:
        self._files, self._processor = files, processor

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._processor(Image.open(self._files[index]).convert("RGB"), return_tensors="pt").pixel_values[0]


class BaselineEmbedder:
    """A float32 DataLoader loop with the model's processor, truncated after the last layer that is used."""

    def __init__(self) -> None:
        directory = download_model(ENCODER_SPEC.model, error_hint="")
        self._model = transformers.AutoModel.from_pretrained(
            directory, num_hidden_layers=max(ENCODER_SPEC.layers)
        ).eval()
        self._processor = transformers.AutoImageProcessor.from_pretrained(directory, size={"shortest_edge": 224})

    def __call__(self, files: list[Path], worker_count: int, batch_size: int = 8) -> np.ndarray:
        blocks = []
        with torch.inference_mode():
            for pixels in DataLoader(ImageFileDataset(files, self._processor), batch_size, num_workers=worker_count):
                states = self._model(pixels, output_hidden_states=True).hidden_states
                blocks.append(
                    torch.cat([self._model.layernorm(states[layer])[:, 1:].mean(1) for layer in ENCODER_SPEC.layers], 1)
                )
        return torch.cat(blocks).numpy()


def compute_cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = first.astype(np.float64), second.astype(np.float64)
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def time_call(clock: Callable[[], float], function: Callable[[], Any]) -> tuple[float, Any]:
    start = clock()
    result = function()
    return clock() - start, result


def measure_speed(
    tiles: list[Image.Image], temporary_directory: Path, rng: np.random.Generator, arguments: argparse.Namespace
) -> None:
    """Time all of `add` (listing, hashing, thumbnails, writing) against the baseline, with both models loaded."""
    image_sets = {
        "224 px": tiles,
        "12 MP": (build_mosaic(tiles, SCAN_SIZES[index % len(SCAN_SIZES)], rng) for index in range(arguments.large)),
    }
    clock, baseline = time.process_time if arguments.cpu_time else time.perf_counter, BaselineEmbedder()
    native_precision = str(get_fast_dtype(torch.device("cpu"))).removeprefix("torch.")
    workspaces = {
        precision: Workspace(temporary_directory / precision, encoder={"precision": precision}, device="cpu")
        for precision in dict.fromkeys(arguments.precision or [native_precision, "float32"])
    }
    (warmup_directory := temporary_directory / "warm").mkdir()
    for angle in (90, 180):  # The first image fixes the space, and the second loads that space's encoder.
        tiles[0].rotate(angle).save(warmup_directory / f"{angle}.png")
        baseline([warmup_directory / f"{angle}.png"], 0)
        for workspace in workspaces.values():
            workspace.add(warmup_directory)
    for name, images in image_sets.items():
        (directory := temporary_directory / name).mkdir()
        for index, image in enumerate(images):
            image.save(directory / f"{index:04}.jpg", quality=90)
        files = sorted(directory.iterdir())
        image_ids = [compute_image_id(file.read_bytes()) for file in files]
        worker_counts = [0] if arguments.cpu_time else sorted({0, 1, 2, min(8, os.cpu_count() or 1)})
        runs = {workers: time_call(clock, partial(baseline, files, workers)) for workers in worker_counts}
        best_workers = min(runs, key=lambda workers: runs[workers][0])
        seconds, expected = runs[best_workers]
        print(
            f"{name}, {len(files)} files: usual loop {len(files) / seconds:.1f} a second, with {best_workers} workers"
        )
        for precision, workspace in workspaces.items():
            louvre_seconds, _ = time_call(clock, partial(workspace.add, directory))
            reader = workspace.read()
            similarities = compute_cosines(
                np.stack([reader.record_index.image_lookup.read_embedding(image_id) for image_id in image_ids]),
                expected,
            )
            print(
                f"  {precision}: {len(files) / louvre_seconds:.1f} a second, {seconds / louvre_seconds:.2f}x; "
                f"cosine at least {similarities.min():.5f}, mean {similarities.mean():.5f}"
            )


def compare_formats(tiles: list[Image.Image], rng: np.random.Generator, sample_count: int) -> None:
    """Compare embeddings of the same pixels from a JPEG, from a PNG, and from the JPEG decoded at full size.

    The shift is the norm of the mean difference.
    """
    encoder = PretrainedEncoder(replace(ENCODER_SPEC, precision="float32"), "cpu")
    for size in ((1024, 1024), (1344, 1344), (2048, 2048), (2691, 3001)):
        pairs = []
        for _ in range(sample_count):
            jpeg, png = io.BytesIO(), io.BytesIO()
            build_mosaic(tiles, size, rng).save(jpeg, "JPEG", quality=90)
            image = read_image(jpeg.getvalue())
            image.save(png, "PNG", compress_level=0)
            direct_resize = image.resize([224 * side // min(size) for side in size], Image.Resampling.BICUBIC)
            pairs.append(
                [*embed_bytes(encoder, [jpeg.getvalue(), png.getvalue()]), *embed_images(encoder, [direct_resize])]
            )
        jpeg_embeddings, *alternatives = np.array(pairs, dtype=np.float32).swapaxes(0, 1)
        for name, embeddings in zip(("PNG", "full size"), alternatives, strict=True):
            min_cosine, shift = (
                compute_cosines(jpeg_embeddings, embeddings).min(),
                np.linalg.norm((jpeg_embeddings - embeddings).mean(0)),
            )
            print(f"{size[0]} x {size[1]}, JPEG against {name}: cosine at least {min_cosine:.6f}, shift {shift:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "formats"))
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--small", type=int, default=256, help="Number of 224 px files")
    parser.add_argument("--large", type=int, default=48, help="Number of large files")
    parser.add_argument("--cpu-time", action="store_true", help="Count CPU time, for a busy machine")
    parser.add_argument("--precision", action="append", help="By default the fastest here, and float32")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rng = np.random.default_rng(0)
    tiles = load_tiles(arguments.directory, rng, arguments.small)
    if arguments.what == "formats":
        compare_formats(tiles, rng, arguments.large // 4)
        return
    with TemporaryDirectory() as temporary_directory:
        measure_speed(tiles, Path(temporary_directory), rng, arguments)


if __name__ == "__main__":
    main()
