"""Vector normalisation, t intervals and the jackknife."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

MIN_FAMILIES = 5


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` to unit length along the last axis.

    A zero vector becomes NaN, so that its cosine is undefined; `sae.ops.vectors` keeps it at zero.
    """
    norms = np.sqrt(np.einsum("...i,...i", vectors, vectors))[..., None]
    return vectors / np.where(norms > 1e-12, norms, np.nan)


def compute_t_quantile(degrees: ArrayLike) -> np.ndarray:
    """Return the half-width of a 95% t interval with `degrees` degrees of freedom, in standard errors."""
    return special.stdtrit(degrees, 0.975)


class VarianceEstimate(NamedTuple):
    """The variance of an estimate, and its degrees of freedom."""

    variance: np.ndarray
    degrees: ArrayLike

    def compute_interval(self, estimate: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the 95% t interval around `estimate`."""
        half_width = compute_t_quantile(self.degrees) * np.sqrt(self.variance)
        return estimate - half_width, estimate + half_width

    def compute_p_value(self, estimate: float) -> float:
        """Return the two-sided p-value of `estimate` against 0; NaN if the variance is 0."""
        if not self.variance > 1e-24:
            return np.nan
        return float(2 * special.stdtr(self.degrees, -abs(estimate) / np.sqrt(self.variance)))


def estimate_jackknife_variance(estimate: ArrayLike, leave_one_out_estimates: np.ndarray) -> VarianceEstimate:
    """Return the variance of `estimate`; `leave_one_out_estimates[k]` is the estimate without part k.

    Unlike the bootstrap, the jackknife does not underestimate the variance when there are few parts.
    """
    part_count = len(leave_one_out_estimates)
    return VarianceEstimate(
        (part_count - 1) / part_count * ((leave_one_out_estimates - estimate) ** 2).sum(axis=0), part_count - 1
    )


def combine_variances(*variance_estimates: VarianceEstimate) -> VarianceEstimate:
    """Return the sum of independent `variance_estimates`, with Satterthwaite's degrees of freedom."""
    variance = np.sum([variance_estimate.variance for variance_estimate in variance_estimates], axis=0)
    welch_denominator = np.sum(
        [variance_estimate.variance**2 / variance_estimate.degrees for variance_estimate in variance_estimates], axis=0
    )
    return VarianceEstimate(
        variance, np.maximum(variance**2 / np.where(welch_denominator > 0, welch_denominator, 1), 1)
    )
