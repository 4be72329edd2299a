"""Split-half reliability: whether a profile depends on the generator or on the sample of prompts."""

from functools import lru_cache

import numpy as np
import pandas as pd

from interp.stats.cells import Cohort, InsufficientDataError
from interp.stats.permutation import MIN_PROMPTS
from interp.stats.resampling import normalize_vectors

SPLIT_COUNT = 10
_TOP_CONCEPT_COUNT = 5


def compute_stability(cohort: Cohort, seed: int) -> pd.DataFrame:
    """Return split-half agreement per generator. Each pair is compared on its shared prompts, with the same splits."""
    cohort = cohort.balanced_subset
    generator_count, has_cell = len(cohort.names), cohort.has_cell
    draws = np.random.default_rng(seed).random((SPLIT_COUNT, cohort.prompt_count))

    def split_prompts(prompts: np.ndarray) -> np.ndarray:
        in_first_half = draws < np.median(draws[:, prompts], axis=1, keepdims=True)
        return np.concatenate([in_first_half, ~in_first_half]) & prompts

    @lru_cache(2 * generator_count)
    def compute_half_profiles(generator: int, prompts: bytes) -> np.ndarray:
        return normalize_vectors(
            cohort.compute_weighted_sums(generator, split_prompts(np.frombuffer(prompts, bool)))
        ).reshape(2, SPLIT_COUNT, -1)

    within_agreement, between_agreement = np.full((2, generator_count, generator_count), np.nan)
    for generator_a, generator_b in zip(*np.triu_indices(generator_count, 1), strict=True):
        is_shared = has_cell[generator_a] & has_cell[generator_b]
        if is_shared.sum() >= MIN_PROMPTS:
            profiles_a, profiles_b = (
                compute_half_profiles(generator_a, is_shared.tobytes()),
                compute_half_profiles(generator_b, is_shared.tobytes()),
            )
            within_agreement[generator_a, generator_b], within_agreement[generator_b, generator_a] = (
                _compute_agreement(profiles_a, profiles_a),
                _compute_agreement(profiles_b, profiles_b),
            )
            between_agreement[generator_a, generator_b] = between_agreement[generator_b, generator_a] = (
                _compute_agreement(profiles_a, profiles_b)
            )
    if np.isnan(within_agreement).all():
        raise InsufficientDataError(
            f"Split-half agreement needs two generators with active concepts on {MIN_PROMPTS} {cohort.unit}s."
        )

    centred_agreement, confirmed_fraction = np.full((2, generator_count), np.nan)
    for generator in np.flatnonzero(has_cell.sum(axis=1) >= MIN_PROMPTS).tolist():
        weights = split_prompts(has_cell[generator]).astype(np.float64)
        offsets = (cohort.compute_weighted_sums(generator, weights) - weights @ cohort.prompt_means).reshape(
            2, SPLIT_COUNT, -1
        )
        centred_agreement[generator] = _compute_agreement(normalize_vectors(offsets), normalize_vectors(offsets))
        top_concepts = np.argsort(-offsets, axis=2)[..., :_TOP_CONCEPT_COUNT]
        confirmed_fraction[generator] = (np.take_along_axis(offsets[::-1], top_concepts, axis=2) > 0).mean()
    columns = {
        "split_half": pd.DataFrame(within_agreement).mean(axis=1),
        "baseline": pd.DataFrame(between_agreement).mean(axis=1),
    }
    return pd.DataFrame(columns).assign(
        cohort=cohort.name, group=cohort.names, centred=centred_agreement, confirmed=confirmed_fraction
    )


def _compute_agreement(profiles_a: np.ndarray, profiles_b: np.ndarray) -> float:
    """Return the mean cosine of each half of `profiles_a` with the opposite half of `profiles_b`.

    Both have the shape (2, splits, concepts).
    """
    return float(np.einsum("ijk,ijk", profiles_a, profiles_b[::-1]) / (2 * SPLIT_COUNT))
