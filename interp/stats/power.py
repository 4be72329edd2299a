"""The smallest shift that an audit can detect, estimated by injecting shifts into its own permuted codes."""

import numpy as np
import pandas as pd
from scipy import sparse

from interp.stats.cells import Cohort
from interp.stats.permutation import MIN_CELLS, MIN_PROMPTS, PromptCoverage, compute_cell_scores

POWER = 0.8
_TRIAL_COUNT, _BISECTION_STEPS = 30, 7
_MAX_FRACTION = 30.0


def estimate_detectable_shift(cohort: Cohort, threshold: float, seed: int) -> tuple[float, float]:
    """Return the increase in one generator's mean on one concept that gives p < `threshold` in `POWER` of trials.

    It is returned in units of activation, and as the fraction of prompts to which the concept's own activations are
    added. A fraction above 1 means all prompts, at that multiple of the activations. Both are NaN if no increase
    suffices.
    """
    cohort, rng = cohort.balanced_subset, np.random.default_rng(seed)
    if cohort.prompt_count < MIN_PROMPTS or not cohort.cells.nnz:
        return np.nan, np.nan
    coverage, columns = PromptCoverage(cohort.cell_generator, cohort.cell_prompt), cohort.cells.tocsc()
    activations, cell_counts = cohort.codes[cohort.image_row].tocsc(), np.diff(columns.indptr)
    concepts = np.flatnonzero(cell_counts >= MIN_CELLS if cell_counts.max() >= MIN_CELLS else cell_counts)
    prompt_order, trials = np.argsort(cohort.cell_prompt, kind="stable"), []
    for concept in rng.choice(concepts, _TRIAL_COUNT):
        cell_values, concept_activations = np.zeros(coverage.has_cell.shape), activations[:, [concept]].data
        permutation = np.argsort(cohort.cell_prompt + rng.random(len(prompt_order)))
        cell_values[cohort.cell_generator[prompt_order], cohort.cell_prompt[prompt_order]] = columns[
            :, [concept]
        ].toarray()[permutation, 0]
        fraction = _find_min_detectable_fraction(coverage, cell_values, concept_activations, threshold, rng)
        trials.append((fraction * concept_activations.mean(), fraction))
    shift, fraction = np.quantile(trials, POWER, axis=0, method="higher")
    return (float(shift), float(fraction)) if np.isfinite(fraction) else (np.nan, np.nan)


def _find_min_detectable_fraction(
    coverage: PromptCoverage,
    cell_values: np.ndarray,
    activations: np.ndarray,
    threshold: float,
    rng: np.random.Generator,
) -> float:
    """Bisect for the least prompt fraction at which adding `activations` to `cell_values` gives p < `threshold`."""
    generator = rng.integers(len(cell_values))
    prompts = rng.permutation(np.flatnonzero(coverage.has_cell[generator]))
    added_activations, cells = rng.choice(activations, len(prompts)), np.nonzero(coverage.has_cell)

    def is_detected(fraction: float) -> bool:
        shifted_values, prompt_count = cell_values.copy(), int(fraction * len(prompts))
        shifted_values[generator, prompts[:prompt_count]] += max(fraction, 1) * added_activations[:prompt_count]
        active_prompts = np.flatnonzero(shifted_values.any(axis=0))
        if np.count_nonzero(shifted_values) < MIN_CELLS or len(active_prompts) < MIN_PROMPTS:
            return False
        shifted_values[cells] = compute_cell_scores(
            sparse.csr_array(shifted_values[cells][:, None]), cells[1]
        ).toarray()[:, 0]
        return bool(coverage.compute_p_values(shifted_values[:, active_prompts], active_prompts)[generator] < threshold)

    # A concept that is otherwise absent is not tested until it is active in `MIN_CELLS` cells.
    low, high = min(MIN_CELLS / len(prompts), 1), _MAX_FRACTION
    if not is_detected(high):
        return np.inf
    for _ in range(_BISECTION_STEPS):
        middle = np.sqrt(low * high)
        low, high = (low, middle) if is_detected(middle) else (middle, high)
    return high


def describe_detectable_shift(shift: float, fraction: float, unit: str) -> str:
    """Return the sentence that reports the result of `estimate_detectable_shift`. `unit` is "prompt" or similar."""
    if pd.isna(shift):
        return (
            f"With so few {unit}s, a shift in a single concept could not be detected, however large: only many at once "
            "can be. A lack of discoveries says little here."
        )
    condition = f"to {fraction:.0%} of the {unit}s at its usual strength"
    condition = condition if fraction <= 1 else f"to every {unit} at {fraction:.1f} times its usual strength"
    return (
        f"The smallest shift in one concept that would be found 80% of the time is {shift:.2g} in mean activation, as "
        f"when it is added {condition}. Smaller differences may have been missed."
    )
