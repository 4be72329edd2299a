"""Whether stylised images move toward their target artist more than toward other artists, in a judge's embeddings.

Any stylisation makes a photograph more like every painter. Only the difference between artists is evidence of style.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from sae.ops.vectors import normalize_rows

PERMUTATION_COUNT = 9_999


class ArtistCentroids:
    """Held-out works, embedded as (artists, works, dim). Each dimension is standardised over those works."""

    def __init__(self, works: np.ndarray) -> None:
        standard_deviations = works.std((0, 1), dtype=np.float64)
        # Without a floor, a dimension that barely varies in paintings would dominate a photograph's direction.
        self._mean, self._scale = (
            works.mean((0, 1)),
            np.maximum(standard_deviations, max(0.1 * standard_deviations.mean(), 1e-12)),
        )
        self._works = self._standardise_embeddings(works)
        self._centres = normalize_rows(self._works.sum(1))

    def compute_similarity(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the cosines (..., artists) of `embeddings` (..., dim) with the centroid of each artist's works."""
        return self._standardise_embeddings(embeddings) @ self._centres.T

    def compute_recognition_accuracy(self) -> float:
        """Return the leave-one-out fraction of the works whose nearest centroid is that of their own artist."""
        cosines = self._works @ self._centres.T
        same_artist_cosines = (self._works * normalize_rows(self._works.sum(1, keepdims=True) - self._works)).sum(2)
        artist_indices = np.arange(len(same_artist_cosines))
        cosines[artist_indices, :, artist_indices] = -np.inf
        return float((same_artist_cosines > cosines.max(2)).mean())

    def _standardise_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        return normalize_rows((embeddings - self._mean) / self._scale)


@dataclass(frozen=True)
class Movement:
    toward_target: float
    toward_others: float
    advantage: float
    """The first minus the second."""
    low: float
    high: float
    """Its 95% interval over artists."""
    p: float
    """The one-sided p-value, from permuting the assignment of styles to artists."""
    artists_ahead: int
    """The number of artists with a positive advantage."""
    target_first: float
    """The fraction of images that moved most toward their own target."""


def measure_movement(shifts: np.ndarray) -> Movement:
    """Return the statistics of `shifts`, where `shifts[a, c, b]` is image c's gain in similarity to artist b in style
    a.

    Artists are the sampling unit: all images of one artist share one profile, so they are not independent.
    """
    means = shifts.mean(1)
    artist_count = len(means)
    artist_indices = np.arange(artist_count)
    target_shifts = means[artist_indices, artist_indices]
    other_shifts = (means.sum(1) - target_shifts) / (artist_count - 1)
    permutations = np.random.default_rng(0).permuted(np.tile(artist_indices, (PERMUTATION_COUNT, 1)), axis=1)
    exceedance_count = int((means[artist_indices, permutations].mean(1) >= target_shifts.mean() - 1e-12).sum())
    off_target_shifts = shifts.copy()
    off_target_shifts[artist_indices, :, artist_indices] = -np.inf
    advantage, low, high = compute_mean_interval(target_shifts - other_shifts)
    return Movement(
        toward_target=float(target_shifts.mean()),
        toward_others=float(other_shifts.mean()),
        advantage=advantage,
        low=low,
        high=high,
        p=(1 + exceedance_count) / (1 + PERMUTATION_COUNT),
        artists_ahead=int((target_shifts > other_shifts + 1e-12).sum()),
        target_first=float((shifts[artist_indices, :, artist_indices] > off_target_shifts.max(2)).mean()),
    )


def compute_mean_interval(observations: np.ndarray) -> tuple[float, float, float]:
    """Return the mean of `observations` and its 95% t interval, which is NaN for one value."""
    mean, value_count = float(observations.mean()), len(observations)
    half_width = (
        float(stats.t.ppf(0.975, value_count - 1) * observations.std(ddof=1) / value_count**0.5)
        if value_count > 1
        else np.nan
    )
    return mean, mean - half_width, mean + half_width
