"""How each generator of a cohort deviates from the others, per concept."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from interp.stats.cells import Cohort
from interp.stats.multiple_testing import apply_fdr_control
from interp.stats.permutation import compute_cell_scores, compute_permutation_p_values
from interp.stats.resampling import compute_t_quantile

COLUMNS = {"cohort": "str", "group": "str", "concept": "int64"}
COLUMNS |= dict.fromkeys(["z", "effect", "ci_low", "ci_high", "p", "q"], "float64") | {"q_covers": "str"}
MIN_ACTIVE_PROMPTS = 5  # with fewer prompts, activations are too skewed for a t interval
_VARIANCE_POOLING_FRACTION = 0.3  # at 0.15, coverage falls below 92% for small groups


def compute_exported_deviations(rows: pd.DataFrame, codes: sparse.csr_array) -> pd.DataFrame:
    """Run the audit's test on all concepts, dividing the whole error rate among the cohorts.

    `rows` is as for `Cohort.from_rows`, with a `cohort` column.
    """
    cohort_tables = [
        compute_deviations(Cohort.from_rows(name, cohort_table, codes, paired=True, seed=0))
        for name, cohort_table in rows.groupby("cohort")
    ]
    table = (
        pd.concat(cohort_tables, ignore_index=True)
        if cohort_tables
        else pd.DataFrame(columns=list(COLUMNS)).astype(COLUMNS)
    )
    apply_fdr_control({"deviations": table})
    return table.assign(q_covers="this table alone")[list(COLUMNS)].astype(COLUMNS)


def compute_deviations(cohort: Cohort, families: np.ndarray | None = None) -> pd.DataFrame:
    """Return the table of `compute_effects` with a p-value per row.

    Where the test statistic and the effect have opposite signs, neither direction is supported, and p is 1.
    """
    table, balanced_cohort = compute_effects(cohort, families), cohort.balanced_subset
    cell_scores = compute_cell_scores(balanced_cohort.cells, balanced_cohort.cell_prompt)
    p_values = compute_permutation_p_values(
        cell_scores, balanced_cohort.cell_generator, balanced_cohort.cell_prompt
    ).ravel()[table.index]
    direction = _estimate_paired_effects(balanced_cohort.replace_cells(cell_scores))[1].ravel()[table.index]
    return table.assign(p=np.maximum(p_values, direction * table["effect"] <= 0)).reset_index(drop=True)


def compute_effects(cohort: Cohort, families: np.ndarray | None = None) -> pd.DataFrame:
    """Return a row per generator and concept that is active in `cohort`.

    `families` has each generator's family index.
    """
    offset, effect, standard_error, degrees = (
        _estimate_paired_effects if cohort.paired else _estimate_unpaired_effects
    )(cohort)
    active_counts = np.array([generator_cells.count_nonzero(axis=0) for generator_cells in cohort.cells_by_generator])
    half_width = np.where(active_counts >= MIN_ACTIVE_PROMPTS, compute_t_quantile(degrees) * standard_error, np.nan)
    tolerance = 1e-9 * cohort.means.mean(axis=0)  # equal profiles differ by rounding error alone
    families = np.arange(len(offset)) if families is None else families
    weights = 1 / np.bincount(families)[families]
    centred_offset = offset - np.average(offset, axis=0, weights=weights)
    standard_deviation = np.maximum(np.sqrt(np.average(centred_offset**2, axis=0, weights=weights)), standard_error)
    table = cohort.to_frame(
        z=_standardize_offsets(offset, np.sqrt((offset**2).mean(axis=0)), tolerance),
        z_family=_standardize_offsets(centred_offset, standard_deviation, tolerance),
        effect=effect,
        ci_low=effect - half_width,
        ci_high=effect + half_width,
        n_active=active_counts,
    )
    return table[np.tile(active_counts.any(axis=0), len(offset))]


def compute_category_deviations(
    cohort: Cohort, categories: pd.Series, families: np.ndarray | None = None
) -> pd.DataFrame:
    """Return the deviations of each category's summed activation. `categories` has each concept's category, or null."""
    category_indices, names = pd.factorize(categories, sort=True)
    categorized_concepts = np.flatnonzero(category_indices >= 0)
    membership = sparse.csr_array(
        (np.ones(len(categorized_concepts)), (categorized_concepts, category_indices[categorized_concepts])),
        shape=(len(category_indices), len(names)),
    )
    table = compute_deviations(replace(cohort, codes=cohort.codes @ membership), families)
    return table.assign(category=names[table.pop("concept").to_numpy()])


def _standardize_offsets(offset: np.ndarray, standard_deviation: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Return `offset / standard_deviation`, or 0 where the divisor is at most `tolerance`."""
    return np.divide(offset, standard_deviation, out=np.zeros_like(offset), where=standard_deviation > tolerance)


def compute_mean_and_error(rows: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of each column of `rows`, and its standard error."""
    row_count = rows.shape[0]
    mean = rows.sum(axis=0) / row_count
    sum_of_squares = np.bincount(rows.indices, rows.data**2, rows.shape[1])
    return mean, np.sqrt(np.maximum(sum_of_squares - row_count * mean**2, 0) / row_count / max(row_count - 1, 1))


def _pool_variances(cohort: Cohort, variances: np.ndarray) -> np.ndarray:
    """Raise each of `variances` by `_VARIANCE_POOLING_FRACTION` of its shortfall from the cohort's pooled variance.

    A sample that misses a concept's rare large activations has both a low mean and a small variance.
    """
    prompt_counts = cohort.has_cell.sum(axis=1, keepdims=True)
    return variances + _VARIANCE_POOLING_FRACTION * np.maximum(
        (variances * prompt_counts).mean(axis=0) / prompt_counts - variances, 0
    )


def _estimate_paired_effects(cohort: Cohort) -> tuple[np.ndarray, ...]:
    """Return the offset from the average, the effect, its standard error and its degrees of freedom.

    Each has a row per generator and broadcasts to (generators, concepts).
    """
    generator_counts = cohort.has_cell.sum(axis=0)
    offset, effect, standard_error = np.zeros((3, *cohort.means.shape))
    for index, (generator_cells, prompts) in enumerate(zip(cohort.cells_by_generator, cohort.has_cell, strict=True)):
        residuals = generator_cells - cohort.prompt_means[prompts]
        offset[index] = residuals.sum(axis=0) / generator_cells.shape[0]
        residuals.data *= (generator_counts[prompts] / (generator_counts[prompts] - 1)).repeat(
            np.diff(residuals.indptr)
        )
        effect[index], standard_error[index] = compute_mean_and_error(residuals)
    return (
        offset,
        effect,
        np.sqrt(_pool_variances(cohort, standard_error**2)),
        cohort.has_cell.sum(axis=1, keepdims=True) - 1,
    )


def _estimate_unpaired_effects(cohort: Cohort) -> tuple[np.ndarray, ...]:
    """Return the arrays of `_estimate_paired_effects` from all images, with Welch's degrees of freedom."""
    other_count, degrees = len(cohort.names) - 1, np.maximum(cohort.has_cell.sum(axis=1, keepdims=True) - 1, 1)
    offset = cohort.means - cohort.means.mean(axis=0)
    generator_variances = _pool_variances(
        cohort, np.array([compute_mean_and_error(cells)[1] ** 2 for cells in cohort.cells_by_generator])
    )
    variance = generator_variances + (generator_variances.sum(axis=0) - generator_variances) / other_count**2
    welch_terms = generator_variances**2 / degrees
    welch_terms = welch_terms + (welch_terms.sum(axis=0) - welch_terms) / other_count**4
    welch_degrees = np.divide(variance**2, welch_terms, out=np.ones_like(variance), where=welch_terms > 0)
    return offset, offset * (other_count + 1) / other_count, np.sqrt(variance), welch_degrees


def compute_profile_table(cohort: Cohort) -> pd.DataFrame:
    """Return each generator's mean, interval and presence, with seeds averaged per prompt. Zero means are omitted."""
    cell_presence = cohort.average_by_cell((cohort.codes[cohort.image_row] > 0).astype(np.float64))
    half_width, presence = np.full((2, *cohort.means.shape), np.nan)
    for index, generator_cells in enumerate(cohort.cells_by_generator):
        has_interval = generator_cells.count_nonzero(axis=0) >= MIN_ACTIVE_PROMPTS
        half_width[index, has_interval] = (
            compute_t_quantile(generator_cells.shape[0] - 1) * compute_mean_and_error(generator_cells)[1][has_interval]
        )
        presence[index] = np.minimum(
            cell_presence[cohort.cell_generator == index].sum(axis=0) / generator_cells.shape[0], 1
        )
    means = cohort.means
    # Activations are skewed upwards, so the upper end is that of the t interval on a logarithmic scale.
    ci_low, ci_high = np.maximum(means - half_width, 0), means * np.exp(half_width / np.where(means > 0, means, 1))
    table = cohort.to_frame(mean=means, ci_low=ci_low, ci_high=ci_high, presence=presence)
    return table[table["mean"] > 0].reset_index(drop=True)
