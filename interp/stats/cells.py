"""A cohort's codes, arranged by generator and prompt. A cell is one generator's mean codes on one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from interp.stats.profile_sums import build_pooling_matrix

MAX_BLOCKS = 32
"""Prompts are resampled in at most this many blocks, so that resampling takes one pass for any prompt count."""


class InsufficientDataError(Exception):
    """There is too little data for a statistic. The message gives the reason, as a sentence."""


def compute_shuffle_order(frame: pd.DataFrame, seed: int) -> np.ndarray:
    """Return a permutation of the rows of `frame` that depends on their values and `seed`, not on their order."""
    return pd.util.hash_pandas_object(frame, index=False, hash_key=f"{123456789123456 + seed:016}").to_numpy().argsort()


@dataclass(frozen=True)
class Cohort:
    """The codes of generators that are compared with each other.

    Unpaired images are assigned at random to synthetic prompts, one image of each generator per prompt.
    """

    name: str | None
    names: np.ndarray
    """The generators."""
    paired: bool
    codes: sparse.csr_array
    image_row: np.ndarray
    """Each image's row of `codes`, in random order."""
    image_generator: np.ndarray
    image_prompt: np.ndarray
    """Prompts are numbered in random order."""

    @classmethod
    def from_rows(
        cls, name: str | None, rows: pd.DataFrame, codes: sparse.csr_array, *, paired: bool, seed: int
    ) -> Cohort:
        """Build a cohort from `rows`: each image's `group`, `image_id`, `row` of `codes` and, if `paired`, `prompt`."""
        rows = rows.iloc[compute_shuffle_order(rows[["group", "image_id"]], seed)]
        generator_indices, names = pd.factorize(rows["group"], sort=True)
        if paired:
            prompt_indices, keys = pd.factorize(rows["prompt"])
            prompt_indices = compute_shuffle_order(keys.to_frame(), seed).argsort()[prompt_indices]
        else:
            prompt_indices = rows.groupby("group").cumcount().to_numpy()
        return cls(name, names.to_numpy(), paired, codes, rows["row"].to_numpy(), generator_indices, prompt_indices)

    @cached_property
    def has_cell(self) -> np.ndarray:
        """A (generators, prompts) mask of the cells that exist."""
        has_cell = np.zeros((len(self.names), self.image_prompt.max(initial=-1) + 1), bool)
        has_cell[self.image_generator, self.image_prompt] = True
        return has_cell

    @property
    def prompt_count(self) -> int:
        return self.has_cell.shape[1]

    @property
    def unit(self) -> str:
        """The name of the independent unit: "prompt" or "image"."""
        return "prompt" if self.paired else "image"

    @cached_property
    def cell_generator(self) -> np.ndarray:
        """The generator index of each cell. Cells are ordered by generator, then by prompt."""
        return np.nonzero(self.has_cell)[0]

    @cached_property
    def cell_prompt(self) -> np.ndarray:
        return np.nonzero(self.has_cell)[1]

    @cached_property
    def image_cell(self) -> np.ndarray:
        return (self.has_cell.cumsum().reshape(self.has_cell.shape) - 1)[self.image_generator, self.image_prompt]

    @cached_property
    def cells(self) -> sparse.csr_array:
        return self.average_by_cell(self.codes[self.image_row])

    @cached_property
    def cells_by_generator(self) -> list[sparse.csr_array]:
        """Each generator's cells."""
        ends = self.has_cell.sum(axis=1).cumsum()
        return [self.cells[start:end] for start, end in zip([0, *ends[:-1]], ends, strict=True)]

    @cached_property
    def means(self) -> np.ndarray:
        """The aesthetic profiles, (generators, concepts)."""
        return np.array(
            [generator_cells.sum(axis=0) / generator_cells.shape[0] for generator_cells in self.cells_by_generator]
        )

    @cached_property
    def prompt_means(self) -> sparse.csr_array:
        return _compute_pool_means(self.cell_prompt, self.cells)

    def average_by_cell(self, image_values: sparse.csr_array) -> sparse.csr_array:
        """Average `image_values`, which has a row per image, into a row per cell."""
        return _compute_pool_means(self.image_cell, image_values)

    def compute_weighted_sums(self, generator: int, weights: np.ndarray) -> np.ndarray:
        """Return weighted sums of the cells of `generator`. `weights` has the shape (sums, prompts)."""
        return weights[:, self.has_cell[generator]].astype(np.float64) @ self.cells_by_generator[generator]

    def compute_block_sums(self, generator: int, block_count: int) -> np.ndarray:
        """Return the sums of `generator`'s cells, (`block_count`, concepts). Equal prompts give equal blocks."""
        generator_cells = self.cells_by_generator[generator]
        cell_indices = np.arange(generator_cells.shape[0])
        return (
            build_pooling_matrix(
                cell_indices % block_count, cell_indices, np.ones(len(cell_indices)), (block_count, len(cell_indices))
            )
            @ generator_cells
        ).toarray()

    @cached_property
    def balanced_subset(self) -> Cohort:
        """The prompts that at least two generators have, with each cell cut to its prompt's minimum seed count.

        A mean of fewer seeds is noisier, so labels are exchangeable only among cells with equal seed counts.
        """
        seed_counts = np.bincount(self.image_cell)
        min_seed_counts = np.full(self.prompt_count, seed_counts.max(initial=0))
        np.minimum.at(min_seed_counts, self.cell_prompt, seed_counts)
        min_seed_counts[self.has_cell.sum(axis=0) < 2] = 0
        order = np.argsort(self.image_cell, kind="stable")
        seed_indices = np.empty_like(order)
        seed_indices[order] = np.arange(len(order)) - (seed_counts.cumsum() - seed_counts).repeat(seed_counts)
        mask = seed_indices < min_seed_counts[self.image_prompt]
        return self if mask.all() else self.select_images(mask)

    def replace_cells(self, cells: sparse.csr_array) -> Cohort:
        """Return a cohort of the same design whose cells are `cells`, each treated as one image."""
        rows = np.arange(cells.shape[0])
        return replace(
            self, codes=cells, image_row=rows, image_generator=self.cell_generator, image_prompt=self.cell_prompt
        )

    def select_images(self, mask: np.ndarray) -> Cohort:
        """Return the cohort of the images in `mask`, with the remaining generators and prompts renumbered."""
        remaining_generators, generator_indices = np.unique(self.image_generator[mask], return_inverse=True)
        prompt_indices = np.unique(self.image_prompt[mask], return_inverse=True)[1]
        return replace(
            self,
            names=self.names[remaining_generators],
            image_row=self.image_row[mask],
            image_generator=generator_indices,
            image_prompt=prompt_indices,
        )

    def select_generators(self, names: Sequence[str]) -> Cohort:
        """Return the cohort of the generators `names`, in that order; if paired, on the prompts that all have."""
        generator_indices = pd.Index(self.names).get_indexer(names)
        is_shared = self.has_cell[generator_indices].all(axis=0) | (not self.paired)
        new_indices = np.full(len(self.names), -1)
        new_indices[generator_indices] = np.arange(len(generator_indices))
        reindexed_cohort = replace(
            self, names=self.names[generator_indices], image_generator=new_indices[self.image_generator]
        )
        return reindexed_cohort.select_images((reindexed_cohort.image_generator >= 0) & is_shared[self.image_prompt])

    def count_shared_prompts(self, names: Sequence[str]) -> int:
        return int(self.has_cell[pd.Index(self.names).get_indexer(names)].all(axis=0).sum())

    def to_frame(self, **columns: np.ndarray) -> pd.DataFrame:
        """Return `columns`, arrays of shape (generators, concepts), as a long table. `concept` is the column index."""
        column_count = self.codes.shape[1]
        keys = {
            "group": pd.array(self.names, "str").repeat(column_count),
            "concept": np.tile(range(column_count), len(self.names)),
        }
        return pd.DataFrame(keys | {name: array.ravel() for name, array in columns.items()}).assign(cohort=self.name)


def _compute_pool_means(pool_indices: np.ndarray, rows: sparse.csr_array) -> sparse.csr_array:
    """Return the mean of the `rows` in each pool; `pool_indices` has one entry per row."""
    sizes = np.bincount(pool_indices)
    return (
        build_pooling_matrix(
            pool_indices, np.arange(len(pool_indices)), 1 / sizes[pool_indices], (len(sizes), len(pool_indices))
        )
        @ rows
    )
