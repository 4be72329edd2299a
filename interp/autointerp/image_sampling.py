"""Sampling the images from which a concept is labelled, and the held-out images on which its label is scored.

Image ids are hashes, so sorting by id is a fixed shuffle. Labelling samples from the start of that order and scoring
from its end. Each concept takes the first eligible images, so most images serve many concepts and a model processes
each only once.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from interp.corpus.records import read_usable_records
from interp.exemplars.image_lookup import ImageLookup
from interp.runtime.context import Context
from interp.workspace.dictionaries import DictionaryStore
from sae.imaging.near_duplicates import match_hashes

QUANTILE_COUNT = 4
_LABELLING_POOL_SIZE = 384
_MAX_WEAKER_IMAGES, _MIN_INACTIVE_IMAGES = 64, 36
_MAX_ACTIVATING_CANDIDATES = 320
_TEST_POOL_SIZE_PER_KIND = 1024
_MERGE_THRESHOLD = 4_000_000


class ContrastSample(NamedTuple):
    """The ids of images that activate a concept, and of images that do not."""

    activating: list[str]
    """Strongest first."""
    inactive: list[str]
    """Matched by kind. In a test sample there is one for each activating image, in the same order."""


class ContrastSampler:
    """Reads the codes one shard at a time, and retains a few hundred candidate images for each of `concepts`."""

    def __init__(self, context: Context, dictionary_store: DictionaryStore, concepts: Sequence[int]) -> None:
        self._store, self._manifest, self._dictionary_store = (
            context.store,
            context.store.read_manifest(),
            dictionary_store,
        )
        self._concepts, self._column_by_concept = (
            list(concepts),
            {concept: index for index, concept in enumerate(concepts)},
        )
        self.image_lookup = ImageLookup(self._store, self._manifest)
        records = read_usable_records(self._store, self._manifest).drop_duplicates("image_id")
        rows = self.image_lookup.find_rows(records.image_id)
        self._kinds = np.full(len(self.image_lookup), -1)  # -1 for an image without a record.
        self._kinds[rows[rows >= 0]] = pd.factorize(records.kind, sort=True)[0][rows >= 0]
        self._shuffled_rows = self.image_lookup.rows_by_id[self._kinds[self.image_lookup.rows_by_id] >= 0]

    def sample_for_labelling(self, concept: int, exemplar_ids: Iterable[str]) -> ContrastSample:
        """Return images of `concept` other than `exemplar_ids`, from a pool of at most half of the workspace."""
        rows, codes = self._labelling_pool
        activations = codes[:, [self._column_by_concept[concept]]].toarray().ravel()
        exemplar_rows = self.image_lookup.find_rows(exemplar_ids)
        is_eligible = self._is_distinct_from(rows, exemplar_rows)
        selected_indices = np.flatnonzero(is_eligible & (activations > 0))[:_MAX_WEAKER_IMAGES]
        distinct_rows = self.image_lookup.select_distinct_rows(
            np.concatenate([exemplar_rows[exemplar_rows >= 0], rows[selected_indices]]),
            len(exemplar_rows) + len(selected_indices),
        )
        selected_indices = selected_indices[np.isin(rows[selected_indices], distinct_rows)]
        weaker_rows = rows[selected_indices[np.argsort(-activations[selected_indices], kind="stable")]]
        activating_rows = np.concatenate([exemplar_rows, weaker_rows])
        matched_rows = self._match_by_kind(
            np.resize(activating_rows, max(len(activating_rows), _MIN_INACTIVE_IMAGES)),
            rows[is_eligible & (activations <= 0)],
        )
        return ContrastSample(
            self.image_lookup.get_ids(weaker_rows), self.image_lookup.get_ids(matched_rows[matched_rows >= 0])
        )

    def sample_for_testing(self, concept: int, seen_ids: Iterable[str], images_per_quantile: int) -> ContrastSample:
        """Return up to `images_per_quantile` images from each activation quantile of `concept`, and inactive matches.

        The images in `seen_ids` and their near-duplicates are excluded.
        """
        column, seen_rows = self._column_by_concept[concept], self.image_lookup.find_rows(seen_ids)
        rows, activations = self._activating_candidates[column]
        is_eligible = self._is_distinct_from(rows, seen_rows)
        rows, activations = rows[is_eligible], activations[is_eligible]
        is_eligible = self._is_first_occurrence(rows)
        rows, activations = rows[is_eligible], activations[is_eligible]
        quantile_groups = np.array_split(np.argsort(-activations, kind="stable"), QUANTILE_COUNT)
        selected_indices = np.sort(np.concatenate([np.sort(group)[:images_per_quantile] for group in quantile_groups]))

        other_rows, codes = self._testing_pool
        other_rows = np.delete(other_rows, codes.indices[codes.indptr[column] : codes.indptr[column + 1]])
        rank_in_kind = pd.Series(self._kinds[other_rows]).groupby(self._kinds[other_rows]).cumcount().to_numpy()
        other_rows = other_rows[rank_in_kind < len(seen_rows) + 4 * len(selected_indices)]  # Limits the comparisons.
        other_rows = other_rows[self._is_distinct_from(other_rows, np.concatenate([seen_rows, rows[selected_indices]]))]
        matched_rows = self._match_by_kind(rows[selected_indices], other_rows[self._is_first_occurrence(other_rows)])
        order = np.argsort(-activations[selected_indices], kind="stable")
        order = order[matched_rows[order] >= 0]
        return ContrastSample(
            self.image_lookup.get_ids(rows[selected_indices][order]), self.image_lookup.get_ids(matched_rows[order])
        )

    def _match_by_kind(self, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        """Return, for each of `rows`, the next unused row of `other_rows` with the same kind, or -1 if none remains."""
        matched_rows = np.full(len(rows), -1)
        for kind in np.unique(self._kinds[rows]):
            indices, candidates = np.flatnonzero(self._kinds[rows] == kind), other_rows[self._kinds[other_rows] == kind]
            matched_rows[indices[: len(candidates)]] = candidates[: len(indices)]
        return matched_rows

    def _find_duplicate_pairs(self, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        """Return a boolean matrix [rows, other_rows] that is true for identical images and near-duplicates."""
        return match_hashes(
            self.image_lookup.get_perceptual_hashes(rows), self.image_lookup.get_perceptual_hashes(other_rows)
        ) | (rows[:, None] == other_rows)

    def _is_distinct_from(self, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        return self._find_duplicate_pairs(rows, other_rows[other_rows >= 0]).sum(1) == 0

    def _is_first_occurrence(self, rows: np.ndarray) -> np.ndarray:
        return np.tril(self._find_duplicate_pairs(rows, rows), -1).sum(1) == 0

    def _read_codes(self, rows: np.ndarray) -> sparse.csc_array:
        """Return the codes of `rows` as a matrix [rows, concepts]."""
        blocks, order = [sparse.csr_array((0, len(self._concepts)), dtype=np.float32)], [np.empty(0, np.int64)]
        for shard, indices, shard_rows in self.image_lookup.group_by_shard(rows):
            blocks.append(self._dictionary_store.read_codes(shard.name)[0][shard_rows][:, self._concepts])
            order.append(indices)
        return sparse.vstack(blocks, format="csr")[np.argsort(np.concatenate(order))].tocsc()

    @cached_property
    def _labelling_pool(self) -> tuple[np.ndarray, sparse.csc_array]:
        rows = self._shuffled_rows[: min(_LABELLING_POOL_SIZE, len(self._shuffled_rows) // 2)]
        return rows, self._read_codes(rows)

    @cached_property
    def _testing_pool(self) -> tuple[np.ndarray, sparse.csc_array]:
        rows = pd.Series(self._shuffled_rows[::-1])
        pool_rows = rows.groupby(self._kinds[rows]).head(_TEST_POOL_SIZE_PER_KIND).to_numpy()
        return pool_rows, self._read_codes(pool_rows)

    @cached_property
    def _activating_candidates(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each concept, the rows and activations of a uniform sample of its images, in sampling order."""
        order = self._shuffled_rows[::-1]
        columns, draw_indices, activations = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32)
        max_draw_index = np.full(len(self._concepts), len(order))
        pending_blocks: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        pending_count, shards = 0, list(self.image_lookup.group_by_shard(order))
        for shard_number, (shard, indices, shard_rows) in enumerate(shards, 1):
            codes = self._dictionary_store.read_codes(shard.name)[0][shard_rows][:, self._concepts].tocoo()
            is_candidate = indices[codes.row] < max_draw_index[codes.col]
            pending_blocks.append((codes.col[is_candidate], indices[codes.row[is_candidate]], codes.data[is_candidate]))
            if (pending_count := pending_count + is_candidate.sum()) < _MERGE_THRESHOLD and shard_number < len(shards):
                continue
            columns, draw_indices, activations = map(
                np.concatenate, zip((columns, draw_indices, activations), *pending_blocks, strict=True)
            )
            sort_order = np.argsort(columns * len(order) + draw_indices)
            rank = np.arange(len(sort_order)) - columns[sort_order].searchsorted(columns[sort_order])
            last_entries, retained_entries = (
                sort_order[rank == _MAX_ACTIVATING_CANDIDATES - 1],
                sort_order[rank < _MAX_ACTIVATING_CANDIDATES],
            )
            max_draw_index[columns[last_entries]] = draw_indices[last_entries]
            columns, draw_indices, activations = (
                columns[retained_entries],
                draw_indices[retained_entries],
                activations[retained_entries],
            )
            pending_blocks, pending_count = [], 0
        starts = columns.searchsorted(np.arange(1, len(self._concepts)))
        return list(zip(np.split(order[draw_indices], starts), np.split(activations, starts), strict=True))
