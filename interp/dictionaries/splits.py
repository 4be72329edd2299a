"""Splitting a workspace's images into training, threshold calibration and test sets."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from interp.corpus.records import iter_live_shards, read_usable_records
from interp.corpus.sources.uris import resolve_source_name
from interp.workspace.manifest import Manifest
from interp.workspace.store import Store
from sae.errors import UserError
from sae.training.batches import Part

HELD_OUT_FRACTION = 0.08
MAX_HELD_OUT_IMAGES = 32_768
_BLOCK_SIZE = 16_384
_HASH_KEY = "louvre-splits-01"


def assign_splits(keys: list[pd.Series]) -> np.ndarray:
    """Return "train", "calibration" or "test" for each image, by the hash of its key: equal keys share a split.

    `keys` is ordered from coarse to fine. The first that populates every split is used, since five prompts cannot.
    """
    image_count = len(keys[0])
    fraction = min(HELD_OUT_FRACTION, MAX_HELD_OUT_IMAGES / max(image_count, 1))
    for key in keys:
        unit_hashes = pd.util.hash_array(key.to_numpy(dtype=object), hash_key=_HASH_KEY, categorize=False) / 2**64
        is_test, is_calibration = unit_hashes < fraction, unit_hashes >= 1 - fraction
        if all(fraction / 3 <= mask.sum() / max(image_count, 1) <= 2 * fraction for mask in (is_test, is_calibration)):
            break
    else:
        # With so few images, hashing left a split too small: cut the same order at fixed counts.
        ranks, held_out_count = unit_hashes.argsort().argsort(), np.ceil(fraction * image_count)
        is_test, is_calibration = ranks < held_out_count, ranks >= image_count - held_out_count
    return np.array(["train", "calibration", "test"], dtype=object)[np.where(is_test, 2, is_calibration)]


class Splits:
    """The workspace's images, by shard and split."""

    def __init__(self, store: Store, manifest: Manifest, mixture: Mapping[str, float]) -> None:
        self._store = store
        frames = [
            pd.DataFrame({"image_id": ids, "shard": shard.name, "row": rows}).assign(
                perceptual_hash=shard.images.read(["perceptual_hash"]).perceptual_hash.to_numpy()[rows]
            )
            for shard, ids, rows in iter_live_shards(store, manifest)
        ]
        if not frames:
            raise UserError("This workspace has no images to train on. Run `louvre add DIR`.")
        images = pd.concat(frames, ignore_index=True)
        records = read_usable_records(store, manifest)
        prompts = records.assign(prompt=records.prompt.fillna(records.prompt_id)).dropna(subset="prompt")
        prompts = prompts.sort_values("prompt").drop_duplicates("image_id").set_index("image_id").prompt
        # The perceptual hash is 0 for a uniform image and for a precomputed embedding.
        perceptual_hashes = images.pop("perceptual_hash")
        perceptual_hashes = perceptual_hashes.astype("str").where(perceptual_hashes != 0, images.image_id)
        images["split"] = assign_splits(
            [images.image_id.map(prompts).astype("str").fillna(perceptual_hashes), perceptual_hashes, images.image_id]
        )
        images["weight"] = (
            images.image_id.map(_compute_image_weights(store, records, mixture)).fillna(1.0) if mixture else 1.0
        )
        self.images = images

    def count_images(self, split: str) -> int:
        """Return the number of images in `split`. Training images with a mixture weight of 0 are excluded."""
        return int(((self.images.split == split) & ((self.images.weight > 0) | (split != "train"))).sum())

    def build_training_parts(self) -> list[Part]:
        training_images = self.images[(self.images.split == "train") & (self.images.weight > 0)]
        return [
            Part(self._store.get_shard(name).embeddings_path, group.row.to_numpy(), weight)
            for (name, weight), group in training_images.groupby(["shard", "weight"])
        ]

    def read_split(self, split: str) -> np.ndarray:
        """Return the float32 embeddings of `split`."""
        return self._read_embeddings(self.images[self.images.split == split])

    def sample_embeddings(self, limit: int) -> Iterator[np.ndarray]:
        """Yield the embeddings of up to `limit` images from all splits, in blocks that are each a random sample."""
        images = self.images.sample(min(limit, len(self.images)), random_state=0)
        return (
            self._read_embeddings(images[start : start + _BLOCK_SIZE]) for start in range(0, len(images), _BLOCK_SIZE)
        )

    def _read_embeddings(self, images: pd.DataFrame) -> np.ndarray:
        rows_by_shard = images.groupby("shard").row
        blocks = [self._store.get_shard(name).read_embeddings()[rows.to_numpy()] for name, rows in rows_by_shard]
        return np.concatenate(blocks, dtype=np.float32)


def _find_sources(store: Store, name: str) -> list[str]:
    """Return the sources that match `name` by path or by base name, which is independent of the working directory."""
    return [
        source
        for source in store.read_manifest().sources
        if source == resolve_source_name(store, name) or Path(source).name == name
    ]


def _compute_image_weights(store: Store, records: pd.DataFrame, mixture: Mapping[str, float]) -> pd.Series:
    """Return the `mixture` weight by image id.

    The weights of a kind and a source multiply. An image with several records takes the largest.
    """
    weights = pd.Series(1.0, index=records.index)
    for name, weight in mixture.items():
        mask = (records.kind == name) | records.source.isin(_find_sources(store, name))
        if not mask.any():
            raise UserError(f"The mixture names {name!r}, but no image has that kind or source. See `louvre status`.")
        weights[mask] *= weight
    return weights.groupby(records.image_id).max()
