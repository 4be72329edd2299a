"""Looking up embedded images by id: thumbnails, embeddings and near-duplicates."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from interp.workspace.manifest import Manifest
from interp.workspace.shards import Shard
from interp.workspace.store import Store
from sae.errors import UserError
from sae.images import UnreadableImageError, read_image
from sae.imaging.near_duplicates import (
    CROPPED_BITS,
    NEAR_DUPLICATE_BITS,
    EdgeDescriptor,
    compute_edge_descriptor,
    is_same_image,
)

_DESCRIPTOR_CACHE_SIZE = 512
# One byte longer than an id, so that a longer string is not truncated into a match.
_ID_DTYPE = "S33"
_COLUMN_DTYPES = {
    "image_id": _ID_DTYPE,
    "perceptual_hash": "int64",
    "thumbnail_start": "int64",
    "thumbnail_length": "int32",
}


class ImageLookup:
    """A thread-safe index of images. An image's *row* is its index in the concatenation of the manifest's shards."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._shards = [store.get_shard(name) for name in manifest.shards]
        self._starts = np.cumsum([0, *manifest.shards.values()])
        columns = {name: np.empty(self._starts[-1], dtype) for name, dtype in _COLUMN_DTYPES.items()}
        for shard, start, end in zip(self._shards, self._starts, self._starts[1:], strict=False):
            table = shard.images.read(list(columns))
            for name, column_array in columns.items():
                column_array[start:end] = table[name].to_numpy()
        self._ids, self._hashes, self._offsets, self._lengths = columns.values()
        self._get_descriptor = lru_cache(_DESCRIPTOR_CACHE_SIZE)(self._read_descriptor)
        self.rows_by_id = np.argsort(self._ids)
        """The rows sorted by id. Ids are hashes, so any prefix is an unbiased sample."""

    def __len__(self) -> int:
        return len(self._ids)

    def find_rows(self, image_ids: Iterable[str]) -> np.ndarray:
        """Return the row of each of `image_ids`, or -1 for an id that is in no shard."""
        if isinstance(image_ids, LazyImageIds):
            return image_ids.rows
        requested_ids = np.fromiter((image_id.encode() for image_id in image_ids), _ID_DTYPE)
        if not len(self):
            return np.full(len(requested_ids), -1)
        order, rows = (
            np.argsort(requested_ids),
            np.empty(len(requested_ids), np.int64),
        )  # Sorted lookups are cache-friendly.
        rows[order] = self.rows_by_id.take(
            self._ids.searchsorted(requested_ids[order], sorter=self.rows_by_id), mode="clip"
        )
        return np.where(self._ids[rows] == requested_ids, rows, -1)

    def get_ids(self, rows: np.ndarray) -> list[str]:
        return self._ids[rows].astype(str).tolist()

    def group_by_shard(self, rows: np.ndarray) -> Iterator[tuple[Shard, np.ndarray, np.ndarray]]:
        """Yield each shard that contains some of `rows`, with their indices in `rows` and their rows in the shard."""
        order = np.argsort(rows, kind="stable")
        boundaries = rows[order].searchsorted(self._starts)
        for shard_index in np.flatnonzero(np.diff(boundaries)):
            indices = order[boundaries[shard_index] : boundaries[shard_index + 1]]
            yield self._shards[shard_index], indices, rows[indices] - self._starts[shard_index]

    def _locate_row(self, row: int) -> tuple[Shard, int]:
        shard_index = self._starts.searchsorted(row, side="right") - 1
        return self._shards[shard_index], row - self._starts[shard_index]

    def read_thumbnail(self, image_id: str) -> bytes | None:
        """Return the WebP thumbnail of `image_id`, or None for a precomputed embedding or a removed image."""
        [row] = self.find_rows([image_id])
        return self._read_thumbnail_at(row)

    def _read_thumbnail_at(self, row: int) -> bytes | None:
        if row < 0 or not self._lengths[row]:
            return None
        try:
            return self._locate_row(row)[0].read_thumbnail(self._offsets[row], self._lengths[row])
        except FileNotFoundError:  # `remove` has deleted the shard meanwhile.
            return None

    def read_embedding(self, image_id: str) -> np.ndarray:
        """Return the float32 embedding of `image_id`, raising `UserError` if it is unknown."""
        [row] = self.find_rows([image_id])
        if row < 0:
            raise UserError(f"There is no image {image_id!r} in this workspace.")
        shard, index = self._locate_row(row)
        return shard.read_embeddings()[index].astype(np.float32)

    def get_perceptual_hashes(self, rows: np.ndarray) -> np.ndarray:
        """Return the perceptual hashes of `rows`."""
        return self._hashes[rows]

    def is_same_image(self, row: int, other_row: int) -> bool:
        """Return whether the thumbnails of `row` and `other_row` match up to a slight crop. This takes milliseconds."""
        descriptor, other_descriptor = self._get_descriptor(row), self._get_descriptor(other_row)
        return descriptor is not None and other_descriptor is not None and is_same_image(descriptor, other_descriptor)

    def _read_descriptor(self, row: int) -> EdgeDescriptor | None:
        thumbnail = self._read_thumbnail_at(row)
        try:
            return compute_edge_descriptor(read_image(thumbnail)) if thumbnail else None
        except UnreadableImageError:  # `status --verify` reports corrupt shards.
            return None

    def select_distinct_ids(self, image_ids: Iterable[str], limit: int) -> list[str]:
        """Return the first `limit` of `image_ids` that are not near-duplicates of earlier ones."""
        rows = self.find_rows(image_ids)
        return self.get_ids(self.select_distinct_rows(rows[rows >= 0], limit))

    def select_distinct_rows(self, rows: np.ndarray, limit: int) -> np.ndarray:
        """Return the first `limit` distinct `rows`. For thousands, `select_distinct_hashes` alone is much faster."""
        hashes = (self._hashes[row] for row in rows)
        selected_indices = select_distinct_hashes(
            hashes, limit, lambda index, other_index: self.is_same_image(rows[index], rows[other_index])
        )
        return rows[selected_indices].astype(np.int64)


def select_distinct_hashes(
    hashes: Iterable[int], limit: int, confirm_duplicate: Callable[[int, int], bool] | None = None
) -> list[int]:
    """Return the indices of the first `limit` `hashes` that are not near an earlier one. A hash of 0 never matches.

    `confirm_duplicate` decides for two indices whose hashes differ by at most `CROPPED_BITS`, as after a slight crop.
    """
    selected_hashes: dict[int, int] = {}
    for index, signed_hash in enumerate(hashes):
        if len(selected_hashes) == limit:
            break
        perceptual_hash = int(signed_hash) % 2**64
        for earlier_index, earlier_hash in selected_hashes.items() if perceptual_hash else ():
            hamming_distance = (perceptual_hash ^ earlier_hash).bit_count()
            if earlier_hash and (
                hamming_distance <= NEAR_DUPLICATE_BITS
                or (confirm_duplicate and hamming_distance <= CROPPED_BITS and confirm_duplicate(index, earlier_index))
            ):
                break
        else:
            selected_hashes[index] = perceptual_hash
    return list(selected_hashes)


class LazyImageIds(Sequence[str]):
    """A sequence of image ids stored as `rows` and decoded on access, so that a large group is cheap to create."""

    def __init__(self, image_lookup: ImageLookup, rows: np.ndarray) -> None:
        self._image_lookup, self.rows = image_lookup, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self._image_lookup.get_ids(self.rows[index])

    def __iter__(self) -> Iterator[str]:
        return iter(self[:])
