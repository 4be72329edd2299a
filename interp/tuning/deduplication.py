"""Filtering a ranking to the images that duplicate neither a target image nor a higher-ranked one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from interp.exemplars.image_lookup import ImageLookup
from sae.images import read_image
from sae.imaging.near_duplicates import CROPPED_BITS, match_hashes
from sae.imaging.padding import is_blank

DUPLICATE_DISTANCE_FRACTION = 0.02
"""Embeddings are duplicates within this fraction of the mean squared distance between the target's images."""
_MAX_BLOCK_SIZE, _TILE_SIZE, _VARIANCE_SAMPLE_SIZE, _MIN_TARGET_IMAGES = 8192, 256, 1024, 5


class DeduplicationResult(NamedTuple):
    """The selected rows, and the number of images skipped for each reason."""

    rows: np.ndarray
    target_duplicate_count: int
    pool_duplicate_count: int
    blank_count: int


def _read_embeddings_by_shard(image_lookup: ImageLookup, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each shard, indices into `rows` and their float32 embeddings."""
    for shard, indices, shard_rows in image_lookup.group_by_shard(rows):
        yield indices, shard.read_embeddings()[shard_rows].astype(np.float32)


def _gather_embeddings(image_lookup: ImageLookup, rows: np.ndarray) -> np.ndarray:
    indices, vectors = map(np.concatenate, zip(*_read_embeddings_by_shard(image_lookup, rows), strict=True))
    return vectors[indices.argsort()]


class _NearestNeighbours:
    """Tracks each candidate's nearest image among those compared so far, and whether any matches its hash."""

    def __init__(self, image_lookup: ImageLookup, rows: np.ndarray, centre: np.ndarray) -> None:
        self._image_lookup, self._centre, self.rows = image_lookup, centre, rows
        vectors = _gather_embeddings(image_lookup, rows) - centre  # Centred, or float32 would lose small distances.
        self._squared_norms = np.einsum("ij,ij->i", vectors, vectors)
        # With a last column of ones, one product gives |b|² − 2a·b.
        self._vectors = np.column_stack([-2 * vectors, np.ones(len(rows), np.float32)])
        self._nearest_distances, self._nearest_rows = np.full(len(rows), np.inf), np.zeros(len(rows), np.int64)
        self._has_hash_match = np.zeros(len(rows), bool)

    def compare_with_rows(self, rows: np.ndarray, *, are_candidates: bool = False) -> None:
        """Compare the candidates with `rows`. If `are_candidates`, compare each only with those ranked before it."""
        candidate_hashes = self._image_lookup.get_perceptual_hashes(self.rows)
        for indices, vectors in _read_embeddings_by_shard(self._image_lookup, rows):
            vectors -= self._centre
            other_vectors = np.column_stack([vectors, np.einsum("ij,ij->i", vectors, vectors)]).T
            other_hashes = self._image_lookup.get_perceptual_hashes(rows[indices])
            for start in range(0, len(self.rows), _TILE_SIZE):
                tile_indices = np.arange(start, min(start + _TILE_SIZE, len(self.rows)))
                distances, is_not_earlier = (
                    self._vectors[tile_indices] @ other_vectors,
                    indices >= tile_indices[:, None] if are_candidates else None,
                )
                if is_not_earlier is not None:
                    distances[is_not_earlier] = np.inf
                nearest_indices = distances.argmin(axis=1)
                nearest_distances = (
                    distances[np.arange(len(tile_indices)), nearest_indices] + self._squared_norms[tile_indices]
                )
                is_nearer = nearest_distances < self._nearest_distances[tile_indices]
                self._nearest_distances[tile_indices[is_nearer]], self._nearest_rows[tile_indices[is_nearer]] = (
                    nearest_distances[is_nearer],
                    rows[indices[nearest_indices[is_nearer]]],
                )
                if other_hashes.any():
                    hash_matches = match_hashes(candidate_hashes[tile_indices], other_hashes)
                    self._has_hash_match[tile_indices] |= (
                        hash_matches if is_not_earlier is None else hash_matches & ~is_not_earlier
                    ).any(axis=1)

    def find_duplicates(self, max_distance: float) -> np.ndarray:
        """Return a mask of the candidates with a hash match, or a neighbour within the squared `max_distance`.

        A crop changes the hash and the embedding slightly, so borderline cases are decided by comparing thumbnails.
        """
        is_duplicate, get_hashes = (
            self._has_hash_match | (self._nearest_distances <= max_distance),
            self._image_lookup.get_perceptual_hashes,
        )
        for index in np.flatnonzero(~is_duplicate & np.isfinite(self._nearest_distances)):
            row, nearest_row = self.rows[index : index + 1], self._nearest_rows[index : index + 1]
            if match_hashes(get_hashes(row), get_hashes(nearest_row), CROPPED_BITS).item():
                is_duplicate[index] = self._image_lookup.is_same_image(row.item(), nearest_row.item())
        return is_duplicate


def _is_blank(image_lookup: ImageLookup, row: int) -> bool:
    thumbnail = image_lookup.read_thumbnail(image_lookup.get_ids(np.array([row]))[0])
    return bool(thumbnail and len(thumbnail) < 1000 and is_blank(read_image(thumbnail)))


def deduplicate_ranking(
    image_lookup: ImageLookup, ranking: np.ndarray, target_rows: np.ndarray, limit: int
) -> DeduplicationResult:
    """Return the first `limit` rows of `ranking` that are not blank and not duplicates.

    `ranking` and `target_rows` are rows of `image_lookup`. The result for a smaller `limit` is a prefix of this one.
    """
    sample_rows = (
        target_rows[:: -(-len(target_rows) // _VARIANCE_SAMPLE_SIZE)]
        if len(target_rows) >= _MIN_TARGET_IMAGES
        else ranking[:_VARIANCE_SAMPLE_SIZE]
    )
    vectors = _gather_embeddings(image_lookup, sample_rows)
    centre, max_distance = vectors.mean(axis=0), DUPLICATE_DISTANCE_FRACTION * 2 * float(vectors.var(axis=0).sum())
    reason_codes, selected_count = np.zeros(0, np.int64), 0
    while selected_count < limit and (processed_count := len(reason_codes)) < len(ranking):
        # Each block costs a pass over the target, so it includes extra candidates.
        rows = ranking[
            processed_count : processed_count
            + min(_MAX_BLOCK_SIZE, max(int(1.1 * (limit - selected_count)) + 32, processed_count // 2))
        ]
        neighbours = _NearestNeighbours(image_lookup, rows, centre)
        neighbours.compare_with_rows(target_rows)
        duplicates_target = neighbours.find_duplicates(max_distance)
        neighbours = _NearestNeighbours(image_lookup, rows, centre)
        neighbours.compare_with_rows(ranking[:processed_count])
        neighbours.compare_with_rows(rows, are_candidates=True)
        blank_mask = np.array([_is_blank(image_lookup, row) for row in rows])
        reason_codes = np.append(
            reason_codes,
            np.select([blank_mask, duplicates_target, neighbours.find_duplicates(max_distance)], [3, 1, 2]),
        )
        selected_count = int((reason_codes == 0).sum())
    selected_indices = np.flatnonzero(reason_codes == 0)[:limit]
    examined_codes = reason_codes[: selected_indices[-1]] if len(selected_indices) == limit else reason_codes
    return DeduplicationResult(ranking[selected_indices], *np.bincount(examined_codes, minlength=4)[1:].tolist())
