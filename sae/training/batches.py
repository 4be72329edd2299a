"""The training rows: their shards, their sampling order, and reading them. This module does not import torch."""

import math
import mmap
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from sae.errors import UserError


@dataclass(frozen=True)
class Part:
    """A weighted subset of the rows of one shard."""

    array: np.ndarray | Path
    """An array (n, dim), possibly memory-mapped, or a .npy file. Files are open only during a read, without limit."""
    rows: np.ndarray
    weight: float = 1.0
    """The sampling frequency of each of these rows, relative to a row of another part."""


class _PartReader:
    """A validated `Part`. It caches a file's header, because the file is reopened for every read."""

    def __init__(self, training_part: Part, part_index: int, dim: int) -> None:
        self.part = training_part
        self.name = f"part {part_index}" if isinstance(training_part.array, np.ndarray) else str(training_part.array)
        try:
            array = (
                training_part.array
                if isinstance(training_part.array, np.ndarray)
                else np.lib.format.open_memmap(training_part.array, "r")
            )
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {self.name} ({error}). Restore it, or train without it.") from error
        if array.ndim != 2 or array.shape[1] != dim:
            raise UserError(f"Expected embeddings of shape (n, {dim}) in {self.name}, got {array.shape}.")
        if (
            training_part.rows.dtype.kind not in "iu"
            or training_part.rows.min() < 0
            or training_part.rows.max() >= len(array)
        ):
            raise UserError(f"The rows of {self.name} must be whole numbers from 0 to {len(array) - 1}.")
        self.shape, self.dtype, self.strides = array.shape, array.dtype, array.strides
        self.offset = getattr(array, "offset", 0)

    def read_rows(self, positions: np.ndarray) -> np.ndarray:
        rows = self.part.rows[positions]
        if isinstance(self.part.array, np.ndarray):
            return self.part.array[rows]
        with Path(self.part.array).open("rb") as file:
            memory_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        # Read-ahead around scattered rows would fetch the whole file from the disk on every read.
        if len(rows) < self.shape[0] / 8 and hasattr(memory_map, "madvise"):
            memory_map.madvise(mmap.MADV_RANDOM)
        return np.ndarray(self.shape, self.dtype, memory_map, self.offset, self.strides)[rows]


class TrainingRows:
    """The rows of all `parts` with a positive weight, indexed from 0."""

    def __init__(self, training_parts: Sequence[Part], dim: int) -> None:
        for training_part in training_parts:
            if not 0 <= training_part.weight < math.inf:
                raise UserError(f"A mixture weight must be 0 or more, not {training_part.weight}.")
        self._shards = [
            _PartReader(training_part, shard_index, dim)
            for shard_index, training_part in enumerate(training_parts)
            if training_part.weight and len(training_part.rows)
        ]
        self._offsets = np.cumsum([0] + [len(shard.part.rows) for shard in self._shards])
        self.dim = dim
        self.dtype = np.dtype(np.float16 if all(shard.dtype == np.float16 for shard in self._shards) else np.float32)

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def read(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the rows at `row_indices`, in that order, with one read per shard."""
        output = np.empty((len(row_indices), self.dim), self.dtype)
        order = np.argsort(row_indices)
        shard_bounds = np.searchsorted(row_indices[order], self._offsets)

        def read_shards(shard_indices: np.ndarray) -> None:
            for shard_index in shard_indices:
                output_indices = order[shard_bounds[shard_index] : shard_bounds[shard_index + 1]]
                output[output_indices] = self._shards[shard_index].read_rows(
                    row_indices[output_indices] - self._offsets[shard_index]
                )

        worker_count = min(8, os.cpu_count() or 1)
        with ThreadPoolExecutor(worker_count) as pool:
            list(pool.map(read_shards, np.array_split(np.flatnonzero(np.diff(shard_bounds)), worker_count)))
        return output

    def describe_row(self, row_index: int) -> str:
        """Return the shard and the row within it for `row_index`, for error messages."""
        shard_index = int(np.searchsorted(self._offsets, row_index, side="right")) - 1
        return (
            f"row {self._shards[shard_index].part.rows[row_index - self._offsets[shard_index]]} of "
            f"{self._shards[shard_index].name}"
        )

    def sample_epoch(self, seed: int, epoch_index: int) -> np.ndarray:
        """Return `len(self)` shuffled row indices. Each row's count is within 1 of that implied by its weight."""
        rng = np.random.default_rng([seed, epoch_index])
        weights = np.array([shard.part.weight for shard in self._shards], np.float64)
        if (weights == weights[0]).all():
            return rng.permutation(len(self))
        # Systematic sampling on the cumulative weights. The rows are shuffled first, or the selection of
        # rows that are a fixed distance apart would be correlated.
        order = np.concatenate(
            [start + rng.permutation(size) for start, size in zip(self._offsets, np.diff(self._offsets), strict=False)]
        )
        cumulative_weights = np.concatenate([[0], np.repeat(weights, np.diff(self._offsets)).cumsum()])
        cumulative_counts = np.floor(cumulative_weights / cumulative_weights[-1] * len(self) + rng.random()).astype(
            np.int64
        )
        return rng.permutation(np.repeat(order, np.diff(cumulative_counts)))

    def schedule_batches(self, batch_size: int, seed: int, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield the row indices of steps `start` to `stop`, as an array (steps, batch_size) for each epoch."""
        steps_per_epoch = len(self) // batch_size
        for epoch_index in count(start // steps_per_epoch):
            first_step = epoch_index * steps_per_epoch
            if max(start, first_step) >= stop:
                return
            batches = self.sample_epoch(seed, epoch_index)[: steps_per_epoch * batch_size].reshape(
                steps_per_epoch, batch_size
            )
            yield batches[max(start - first_step, 0) : stop - first_step]
