"""Scoring how well an image matches a target. Only codes are used, never an image's kind or group."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

_SMOOTHING = 0.5  # In units of mean activation. The selection barely changes from 0.01 to 1.
_MIN_ACTIVATION_FRACTION = 0.5


@dataclass(frozen=True)
class TargetScorer:
    """Scores an image by the code-weighted mean of log(target mean / pool mean) over its concepts.

    Cosine similarity would reward concepts common to all images. The ratio rewards only those specific to the target.
    """

    weights: np.ndarray
    concept_mask: np.ndarray
    """1 for the included concepts, else 0."""
    min_activation: float
    """The lower bound of the denominator, so that a single weak activation cannot give the highest score."""

    @classmethod
    def from_profiles(
        cls, target_profile: np.ndarray, pool_profile: np.ndarray, concept_mask: np.ndarray
    ) -> TargetScorer:
        """Return a scorer from the mean codes `target_profile` and `pool_profile`, limited to `concept_mask`."""
        prior = _SMOOTHING * pool_profile[concept_mask].mean()
        weights = np.log((target_profile + prior) / (pool_profile + prior)) * concept_mask
        return cls(
            weights.astype(np.float32),
            concept_mask.astype(np.float32),
            _MIN_ACTIVATION_FRACTION * float(pool_profile[concept_mask].sum()),
        )

    def compute_scores(self, codes: sparse.csr_array) -> np.ndarray:
        return codes @ self.weights / np.maximum(codes @ self.concept_mask, self.min_activation)
