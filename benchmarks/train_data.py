"""Synthetic embeddings with planted directions, and timing utilities, for the training and encoding benchmarks."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from sae.space import Space
from sae.training.batches import Part

SHARD_ROWS = 2575


class PlantedData:
    """A row is a shared mean, `active_count` power-law directions with log-normal magnitudes, and noise.

    With `noise` at 0.5, elements vary by about 0.8 around a mean of about 0.8: the scale of raw CLIP embeddings.
    """

    def __init__(
        self, dim: int, direction_count: int, active_count: int, noise: float = 0.5, device: str = "cpu", seed: int = 0
    ):
        # Not the recipe's own seed, or a random start would draw exactly the planted directions.
        self.generator = torch.Generator(device).manual_seed(100 + seed)
        self.space, self.active, self.noise = Space("planted", dim), active_count, noise
        self.directions = normalize(self._sample_normal(direction_count, dim))
        self.mean = 0.8 * self._sample_normal(dim)
        self.frequencies = (torch.arange(direction_count, device=device) + 10.0) ** -0.8

    def _sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.generator.device)

    def sample_rows(self, row_count: int) -> Tensor:
        direction_indices = torch.multinomial(
            self.frequencies, row_count * self.active, True, generator=self.generator
        ).view(row_count, -1)
        magnitudes = (
            (0.4 * self._sample_normal(row_count, self.active)).exp() * 0.55 * (self.space.dim / self.active) ** 0.5
        )
        signal = embedding_bag(direction_indices, self.directions, mode="sum", per_sample_weights=magnitudes)
        return signal + self.mean + self.noise * self._sample_normal(row_count, self.space.dim)

    def compute_recovery(self, decoder: Tensor | np.ndarray) -> float:
        """Return the fraction of the directions that have a cosine above 0.9 with some row of `decoder`."""
        rows = normalize(torch.as_tensor(decoder, device=self.directions.device).detach())
        return float(((self.directions @ rows.T).amax(1) > 0.9).float().mean())

    def write_shards(self, row_count: int, directory: Path) -> list[Part]:
        parts = []
        for start in range(0, row_count, SHARD_ROWS):
            size = min(SHARD_ROWS, row_count - start)
            np.save(path := directory / f"{start}.npy", self.sample_rows(size).half().cpu().numpy())
            parts.append(Part(path, np.arange(size)))
        return parts


def read_clock(device: str) -> float:
    """Return `time.perf_counter()` after synchronising `device`."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def get_peak_gb(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return the result of `function(*arguments)` from a new process, which isolates its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
