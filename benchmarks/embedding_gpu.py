"""GPU utilisation while a full-size ViT-bigG-14 with random weights embeds JPEG tar shards. Nothing is downloaded.

python benchmarks/embedding_gpu.py [--images N] [--side PIXELS ...]

Utilisation is the pipeline's rate divided by the model's rate on a batch that is already on the GPU.
"""

import argparse
import io
import tarfile
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from kandinsky import RandomBigG
from PIL import Image

from interp.corpus.directory_scan import compute_image_id
from interp.corpus.embedding import ShardInput, embed_shards
from interp.corpus.sources.locations import Location
from sae.encoders import get_batch_size

IMAGES_PER_SHARD = 1024


def encode_jpeg(side: int, seed: int) -> bytes:
    """Return a 4:3 JPEG whose short side is `side`. Smooth colour plus grain compresses like a photograph."""
    generator = np.random.default_rng(seed)
    colour = Image.fromarray(generator.integers(256, size=(24, 32, 3), dtype=np.uint8)).resize((side * 4 // 3, side))
    pixels = np.asarray(colour) + generator.normal(0, 8, (side, side * 4 // 3, 1))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def write_shard(path: Path, images: list[bytes]) -> ShardInput:
    """Write `IMAGES_PER_SHARD` members to the tar at `path`. A trailer gives each copy of `images` its own id."""
    image_ids = []
    with tarfile.open(path, "w") as archive:
        for index in range(IMAGES_PER_SHARD):
            data = images[index % len(images)] + f"{path.name}:{index}".encode()
            member = tarfile.TarInfo(f"{index}.jpg")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
            image_ids.append(compute_image_id(data))
    with tarfile.open(path) as archive:
        return {
            image_id: Location(str(path), "tar", "", member.offset_data, member.size)
            for image_id, member in zip(image_ids, archive, strict=True)
        }


@torch.inference_mode()
def measure_model_rate(encoder: RandomBigG, batch_count: int = 20) -> float:
    """Return images a second over `batch_count` batches that need no decoding or copying."""
    pixels = torch.rand(get_batch_size(encoder), 3, 224, 224, device=encoder.device)
    encoder.embed_pixels(pixels).cpu()
    start = time.perf_counter()
    for _ in range(batch_count):
        embeddings = encoder.embed_pixels(pixels)
    embeddings.cpu()
    return batch_count * len(pixels) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=8192)
    parser.add_argument("--side", type=int, nargs="+", default=[256, 512, 1024])
    options = parser.parse_args()
    encoder = RandomBigG(torch.device("cuda"), torch.bfloat16, layers=48)
    model_rate = measure_model_rate(encoder)
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} threads: the model alone {model_rate:.0f}/s")
    for side in options.side:
        images = [encode_jpeg(side, seed) for seed in range(32)]
        with TemporaryDirectory() as directory:
            shard_count = max(1, options.images // IMAGES_PER_SHARD)
            shards = [write_shard(Path(directory, f"{index}.tar"), images) for index in range(shard_count)]
            start = time.perf_counter()
            image_count = sum(len(shard.rows) for shard in embed_shards(encoder, shards))
            rate = image_count / (time.perf_counter() - start)
        print(f"{image_count} JPEGs of {side} px: {rate:.0f}/s, utilisation {rate / model_rate:.0%} (target: 90%)")


if __name__ == "__main__":
    main()
