"""How accurately a classifier identifies the generator of a single image, on held-out prompts."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from interp.stats.cells import Cohort
from interp.stats.resampling import VarianceEstimate

FOLD_COUNT = 5
MAX_CLASSIFIED_IMAGES = 10_000
_MAX_FEATURES = 2048
_RIDGE_PENALTY = 0.5  # per standardised feature

FeatureLoader = Callable[[np.ndarray], np.ndarray]
"""Maps row indices of the cohort's codes to the feature matrix of those images."""


def create_code_loader(codes: sparse.csr_array) -> FeatureLoader:
    """Return a loader of the square roots of the skewed `codes`, for the `_MAX_FEATURES` most frequent concepts."""

    def load_features(rows: np.ndarray) -> np.ndarray:
        selected_codes = codes[rows].astype(np.float32)
        frequent_concepts = np.argsort(-selected_codes.count_nonzero(axis=0), kind="stable")[:_MAX_FEATURES]
        return selected_codes[:, frequent_concepts].sqrt().toarray()

    return load_features


def evaluate_classifiers(cohort: Cohort, baselines: Mapping[str, FeatureLoader]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the accuracy from `cohort`'s codes and from each of `baselines`, and the confusion matrix of the codes."""
    cohort = cohort.balanced_subset
    is_within_limit = np.bincount(cohort.image_prompt).cumsum() <= MAX_CLASSIFIED_IMAGES
    cohort = cohort.select_images(
        (is_within_limit | (np.arange(len(is_within_limit)) < 4 * FOLD_COUNT))[cohort.image_prompt]
    )
    loaders = {"vocabulary": create_code_loader(cohort.codes), **baselines}
    predictions = {
        name: _predict_generators(cohort, load_features(cohort.image_row)) for name, load_features in loaders.items()
    }
    table = pd.DataFrame(
        [
            {"inputs": name, **_compute_accuracy(cohort, predicted_generators)}
            for name, predicted_generators in predictions.items()
        ]
    )
    table["p"] = table["p"].where(table["inputs"].eq("vocabulary"))  # the baselines are context, not claims

    generator_count = len(cohort.names)
    confusion_counts = np.bincount(
        cohort.image_generator * generator_count + predictions["vocabulary"],
        minlength=generator_count * generator_count,
    ).reshape(generator_count, generator_count)
    confusion = pd.DataFrame(
        {"group": cohort.names.repeat(generator_count), "predicted": np.tile(cohort.names, generator_count)}
    ).assign(
        cohort=cohort.name,
        n_images=confusion_counts.ravel(),
        share=(confusion_counts / confusion_counts.sum(axis=1, keepdims=True)).ravel(),
    )
    return table.assign(cohort=cohort.name, n_images=len(cohort.image_row)), confusion


def _predict_generators(cohort: Cohort, features: np.ndarray) -> np.ndarray:
    """Predict by cross-validated ridge regression on one-hot labels.

    Each fold's normal equations are those of all `features` minus those of its test rows.
    """
    features = features.astype(np.float32)
    features -= features.mean(axis=0)
    features /= np.maximum(features.std(axis=0), 1e-6)
    # Only generators that have the prompt are candidates, so gaps in coverage do not leak the label.
    has_prompt = cohort.has_cell.T[cohort.image_prompt]
    labels = np.eye(len(cohort.names))[cohort.image_generator] - has_prompt / has_prompt.sum(axis=1, keepdims=True)
    labels = labels.astype(np.float32)
    gram_matrix, targets = features.T @ features, features.T @ labels
    gram_matrix[np.diag_indices_from(gram_matrix)] += _RIDGE_PENALTY * len(gram_matrix) + 1e-3 * len(features)
    scores = np.zeros_like(labels)
    for fold in range(FOLD_COUNT):
        is_test = cohort.image_prompt % FOLD_COUNT == fold
        test_features = features[is_test]
        scores[is_test] = test_features @ linalg.cho_solve(
            linalg.cho_factor(gram_matrix - test_features.T @ test_features),
            targets - test_features.T @ labels[is_test],
        )
    return np.where(has_prompt, scores, -np.inf).argmax(axis=1)


def _compute_accuracy(cohort: Cohort, predictions: np.ndarray) -> dict[str, float]:
    """Return the accuracy of `predictions`. Cells have equal weight, so chance is one correct cell per prompt."""
    correct_weights = (predictions == cohort.image_generator) / np.bincount(cohort.image_cell)[cohort.image_cell]
    multiples = np.bincount(cohort.image_prompt, correct_weights)
    multiple, chance = multiples.mean(), cohort.prompt_count / len(cohort.cell_prompt)
    # Each prompt is in the others' training data, which can double the variance that the prompts show.
    variance_estimate = VarianceEstimate(np.asarray(2 * multiples.var(ddof=1) / len(multiples)), len(multiples) - 1)
    ci_low, ci_high = np.clip(variance_estimate.compute_interval(multiple), 0, 1 / chance)
    # A perfect classifier has zero variance, so the lower end is capped by the exact binomial bound.
    ci_low = min(ci_low, multiple * 0.025 ** (1 / len(multiples)))
    min_variance = 1 / (len(multiples) * len(cohort.names)) ** 2
    p_value = (
        VarianceEstimate(
            np.maximum(variance_estimate.variance, min_variance), variance_estimate.degrees
        ).compute_p_value(multiple - 1)
        if multiple > 1
        else 1.0
    )
    p_value = max(p_value, 0.5 ** len(multiples))
    return {
        "accuracy": multiple * chance,
        "chance": chance,
        "multiple": multiple,
        "ci_low": ci_low,
        "ci_high": ci_high,
        "p": p_value,
    }
