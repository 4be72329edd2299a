"""The cosine distance between two profiles, the part of it that is sampling noise, and a test."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from interp.stats.cells import MAX_BLOCKS, Cohort
from interp.stats.resampling import VarianceEstimate, normalize_vectors

PERMUTATION_COUNT = 19_999


class Distance(NamedTuple):
    distance: float
    floor: float
    """The expected distance between two samples of this size from identical generators."""
    excess: float
    ci_low: float
    ci_high: float


def _compute_pair_block_sums(cohort: Cohort, generator_a: int, generator_b: int) -> tuple[np.ndarray, np.ndarray]:
    block_count = min(MAX_BLOCKS, cohort.has_cell[[generator_a, generator_b]].sum(axis=1).min())
    return cohort.compute_block_sums(generator_a, block_count), cohort.compute_block_sums(generator_b, block_count)


def estimate_distance(cohort: Cohort, generator_a: int = 0, generator_b: int = 1) -> Distance:
    """Return the cosine distance between two generators of `cohort`, which have the same prompts or are unpaired.

    It is half the squared difference of the unit profiles, so noise adds half that difference's variance to it.
    """
    blocks_a, blocks_b = _compute_pair_block_sums(cohort, generator_a, generator_b)
    block_count = len(blocks_a)
    difference = normalize_vectors(blocks_a.sum(axis=0)) - normalize_vectors(blocks_b.sum(axis=0))
    jackknife_differences = normalize_vectors(blocks_a.sum(axis=0) - blocks_a) - normalize_vectors(
        blocks_b.sum(axis=0) - blocks_b
    )
    residuals = jackknife_differences - jackknife_differences.mean(axis=0)
    cosine_distance, noise_floor = (
        difference @ difference / 2,
        (block_count - 1) / block_count * (residuals**2).sum() / 2,
    )
    interval = VarianceEstimate(
        (block_count - 1) / block_count * ((residuals @ difference) ** 2).sum(), block_count - 1
    ).compute_interval(cosine_distance - noise_floor)
    return Distance(*map(float, (cosine_distance, noise_floor, cosine_distance - noise_floor, *interval)))


def compute_distance_p_value(pair: Cohort, seed: int) -> float:
    """Return the fraction of within-prompt label swaps whose distance is at least that observed in `pair`."""
    blocks_a, blocks_b = _compute_pair_block_sums(pair.balanced_subset, 0, 1)
    midpoint, half_differences = (blocks_a + blocks_b).sum(axis=0) / 2, (blocks_a - blocks_b) / 2
    signs = _draw_signs(len(blocks_a), seed)
    # A swap's profiles are midpoint ± signs @ half_differences, so their cosine needs only inner products.
    offset_squares, cross_products, midpoint_square = (
        ((signs @ (half_differences @ half_differences.T)) * signs).sum(axis=1),
        signs @ (half_differences @ midpoint),
        midpoint @ midpoint,
    )
    norms = (midpoint_square + offset_squares) ** 2 - 4 * cross_products**2
    cosines = (midpoint_square - offset_squares) / np.sqrt(np.where(norms > 1e-12 * midpoint_square**2, norms, np.nan))
    return np.nan if np.isnan(cosines[0]) else float(1 - (cosines > cosines[0] + 1e-12).mean())


@lru_cache(4)
def _draw_signs(block_count: int, seed: int) -> np.ndarray:
    """Return a row of `block_count` random signs per permutation. The first row is the identity."""
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (PERMUTATION_COUNT + 1, block_count))
    signs[0] = 1
    return signs
