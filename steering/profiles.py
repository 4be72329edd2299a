"""Style profiles: the concepts that are active in most of a group's images, each at its mean active value."""

import math
from typing import TYPE_CHECKING

import numpy as np

from sae.errors import UserError
from steering.styles import MAX_WEIGHT, ConceptWeight, StyleProfile

if TYPE_CHECKING:
    from scipy import sparse

_PRESENCE_TOLERANCE = 1e-7  # 6 images of 10 reach a presence of 0.6, in any order of summation
_SUGGESTED_CONCEPT_COUNT = 10


class EmptyProfileError(UserError):
    """No concept reaches the minimum presence. The message gives the highest presence and suggests a fix."""

    def __init__(self, message: str, min_presence: float | None = None) -> None:
        super().__init__(message)
        self.min_presence = min_presence
        """A suggested minimum presence that keeps several concepts, or None if no concept is active."""


def compute_style_weights(
    mean: np.ndarray, presence: np.ndarray, min_presence: float = 0.6, strength: float = 5.0
) -> np.ndarray:
    """Return Equation 2: `strength` times each concept's mean where active, or 0 below `min_presence`.

    `mean` is the mean activation over all images, including zeros, and `presence` the fraction in which it is positive.
    """
    if not 0 <= min_presence <= 1:
        raise UserError(f"The minimum presence is a fraction of images: give a number from 0 to 1, not {min_presence}.")
    is_selected = (presence > 0) & (presence >= min_presence - _PRESENCE_TOLERANCE)
    return np.where(is_selected, strength * mean / np.where(is_selected, presence, 1), 0)


def compute_survival(presence: np.ndarray, image_count: int, min_presence: float) -> np.ndarray:
    """Return the fraction of bootstrap resamples of `image_count` images in which Equation 2 keeps each concept.

    A resample's count of images with the concept is binomial, so the result is exact and needs no sampling.
    """
    from scipy.special import bdtrc

    min_count = max(1, math.ceil(image_count * (min_presence - _PRESENCE_TOLERANCE)))
    return bdtrc(min_count - 1, image_count, presence)


def shared_style(
    name: str,
    dictionary_id: str,
    mean: np.ndarray,
    presence: np.ndarray,
    n_images: int,
    min_presence: float = 0.6,
    strength: float = 5.0,
) -> StyleProfile:
    """Return Equation 2 as a profile, by descending weight.

    Raise `EmptyProfileError` if no concept has `min_presence`.
    """
    weights = compute_style_weights(mean, presence, min_presence, strength)
    reference_count_text = f"{n_images:,} image{'' if n_images == 1 else 's'}"
    if not weights.any():
        reason, suggested_presence = _explain_empty_profile(presence, reference_count_text, min_presence)
        raise EmptyProfileError(f"The profile of {name} is empty: {reason}", suggested_presence)
    if weights.max() > MAX_WEIGHT:
        raise UserError(f"An S of {strength:g} makes weights over {MAX_WEIGHT:,.0f}. Give a --strength such as 5.")
    selected_concepts = np.flatnonzero(weights)
    selected_concepts = selected_concepts[np.argsort(-weights[selected_concepts], kind="stable")]
    # One image resamples to itself, which would imply zero uncertainty.
    survival_rates = (
        compute_survival(presence[selected_concepts], n_images, min_presence).tolist()
        if n_images > 1
        else [None] * len(selected_concepts)
    )
    return StyleProfile(
        name=name,
        dictionary=dictionary_id,
        origin=f"Equation 2 on {reference_count_text}, with P {min_presence:g} and S {strength:g}.",
        concepts=tuple(
            ConceptWeight(
                concept=int(concept),
                weight=float(weights[concept]),
                presence=float(presence[concept]),
                survival=survival_rate,
            )
            for concept, survival_rate in zip(selected_concepts, survival_rates, strict=True)
        ),
    )


def compute_mean_and_presence(codes: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return each concept's mean activation over the rows of `codes`, and the fraction in which it is active."""
    image_count = codes.shape[0]
    return codes.sum(axis=0, dtype=np.float64) / image_count, (codes > 0).sum(axis=0) / image_count


def _explain_empty_profile(
    presence: np.ndarray, reference_count_text: str, min_presence: float
) -> tuple[str, float | None]:
    top_presences = np.sort(presence[presence > 0])[::-1][:_SUGGESTED_CONCEPT_COUNT]
    if not len(top_presences):
        return f"no concept is active in its {reference_count_text}. Try a dictionary trained on such images.", None
    suggested_presence = (
        math.floor(100 * top_presences[top_presences >= top_presences[0] / 2][-1] + _PRESENCE_TOLERANCE) / 100
    )
    return (
        f"no concept is active in {100 * min_presence:g}% of its {reference_count_text}; the commonest is in "
        f"{top_presences[0]:.0%}. Try --min-presence {suggested_presence:g}, which keeps "
        f"{int((presence >= max(suggested_presence, _PRESENCE_TOLERANCE) - _PRESENCE_TOLERANCE / 2).sum())}, or "
        "references that are more alike."
    ), suggested_presence
