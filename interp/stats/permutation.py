"""The exact null of shuffling generator labels within each prompt.

Under that null a generator's value on a prompt is one of the prompt's values, each as likely as any other, and prompts
are independent. So the distribution of its sum over prompts is a convolution, which an FFT gives without sampling.
"""

from functools import lru_cache

import numpy as np
from scipy import fft, sparse

from interp.stats.profile_sums import build_pooling_matrix

MIN_CELLS = 10
MIN_PROMPTS = 5
MIN_P_VALUE = 1e-12  # below this, a p-value is dominated by the FFT's rounding error
_MIN_GRID_SIZE = 1024
_GRID_SIZE_PER_SQRT_PROMPT = 112  # a sum's deviation grows with the square root of its term count
_TAIL_EXPONENT = 32  # less than e⁻³² of the null lies outside the grid
_MIN_SPECTRUM_MAGNITUDE = 1e-16
_PROMPT_BATCH_SIZE = 64
_POOLED_VARIANCE_WEIGHT = 0.3  # at 0, a prompt whose cells barely differ would have full weight


class PromptCoverage:
    """Which generator has which prompt. Generators with the same prompts share one null distribution."""

    def __init__(self, cell_generator: np.ndarray, cell_prompt: np.ndarray) -> None:
        self.has_cell = np.zeros((cell_generator.max() + 1, cell_prompt.max() + 1), bool)
        self.has_cell[cell_generator, cell_prompt] = True
        unique_patterns = {row.tobytes(): row for row in self.has_cell}
        self._patterns = np.array(list(unique_patterns.values()))
        self._pattern_indices = np.array([list(unique_patterns).index(row.tobytes()) for row in self.has_cell])

    def compute_p_values(self, cell_values: np.ndarray, prompts: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return each generator's two-sided p-value.

        `cell_values` is (generators, `prompts`); other prompts are all zero.
        """
        return _compute_concept_p_values(cell_values, self._patterns[:, prompts], self._pattern_indices)


def compute_cell_scores(cells: sparse.csr_array, cell_prompt: np.ndarray) -> sparse.csr_array:
    """Return the terms of the test statistic: each cell's square root, divided by the roots' deviation on its prompt.

    Roots keep a few large activations from dominating a concept that recurs. The division keeps prompts that request
    the concept from dominating the others. Both are invariant to shuffling within a prompt, so the test stays exact.
    """
    square_roots, sizes = cells.astype(np.float64).sqrt(), np.bincount(cell_prompt)
    if not square_roots.nnz:
        return square_roots
    averaging_matrix = build_pooling_matrix(
        cell_prompt, np.arange(len(cell_prompt)), 1 / sizes[cell_prompt], (len(sizes), len(cell_prompt))
    )
    variances = averaging_matrix @ cells - (averaging_matrix @ square_roots).power(2)
    variances.sum_duplicates()  # sorted rows are searched by bisection
    prompt_variances = variances[cell_prompt.repeat(np.diff(square_roots.indptr)), square_roots.indices]
    variance = prompt_variances + _POOLED_VARIANCE_WEIGHT * variances.sum(axis=0)[square_roots.indices] / len(sizes)
    square_roots.data /= np.sqrt(np.where(variance > 0, variance, 1))
    return square_roots


def compute_permutation_p_values(
    cells: sparse.csr_array, cell_generator: np.ndarray, cell_prompt: np.ndarray
) -> np.ndarray:
    """Return two-sided p-values of shape (generators, concepts); NaN for a concept with too little support.

    Row i of the non-negative `cells` has the codes of `cell_generator[i]` on `cell_prompt[i]`. Each prompt must have at
    least two cells.
    """
    coverage = PromptCoverage(cell_generator, cell_prompt)
    p_values = np.full((len(coverage.has_cell), cells.shape[1]), np.nan)
    columns = cells.tocsc()
    # The support filter counts cells and prompts only. A filter that used the labels would bias the p-values.
    for concept in np.flatnonzero(np.diff(columns.indptr) >= MIN_CELLS):
        span = slice(columns.indptr[concept], columns.indptr[concept + 1])
        rows = columns.indices[span]
        is_active = np.bincount(cell_prompt[rows]) > 0
        active_prompts = np.flatnonzero(is_active)
        if len(active_prompts) >= MIN_PROMPTS:
            cell_values = np.zeros((len(p_values), len(active_prompts)))
            cell_values[cell_generator[rows], is_active.cumsum()[cell_prompt[rows]] - 1] = columns.data[span]
            p_values[:, concept] = coverage.compute_p_values(cell_values, active_prompts)
    return p_values


def _compute_concept_p_values(cell_values: np.ndarray, patterns: np.ndarray, pattern_indices: np.ndarray) -> np.ndarray:
    """Return the p-values of `cell_values`, (generators, prompts). Generator g has `patterns[pattern_indices[g]]`."""
    has_cell = patterns[pattern_indices]
    prompt_count, generator_counts = cell_values.shape[1], has_cell.sum(axis=0)
    probabilities = has_cell / generator_counts
    # Up to a constant, the sum of these is the effect: the difference from the other generators' mean.
    cell_values = (
        (cell_values - cell_values.min(axis=0, where=has_cell, initial=np.inf))
        * has_cell
        * (generator_counts / (generator_counts - 1))
    )
    max_sum = cell_values.max(axis=0).sum()
    if max_sum == 0:
        return np.ones(len(cell_values))

    # Rounding to a grid ignores the labels, so the test is exact for the rounded values.
    if prompt_count <= _PROMPT_BATCH_SIZE:
        grid_size, start = _MIN_GRID_SIZE, np.zeros(len(patterns), np.int64)
        steps = np.rint(cell_values * ((grid_size - 1 - prompt_count / 2) / max_sum)).astype(np.int64)
    else:
        point_count = max(_MIN_GRID_SIZE, _GRID_SIZE_PER_SQRT_PROMPT * np.sqrt(prompt_count))
        steps = np.rint(
            cell_values * (0.95 * point_count / _compute_null_window(cell_values, probabilities, patterns)[1])
        ).astype(np.int64)
        lower_bounds, width = _compute_null_window(steps, probabilities, patterns)
        grid_size, start = 256 * (int(width + 2) // 256 + 1), lower_bounds.astype(np.int64)

    # The convolution is circular, so a sum's probability is at its index modulo the grid size.
    null_distribution = fft.irfft(
        _compute_null_spectra(steps % grid_size, probabilities, patterns, grid_size), grid_size
    )
    if start.any():
        null_distribution = np.take_along_axis(
            null_distribution, (start[:, None] + np.arange(grid_size)) % grid_size, axis=1
        )
    observed_sums = np.clip(steps.sum(axis=1) - start[pattern_indices], 0, grid_size - 1)
    lower_tail = null_distribution.cumsum(axis=1)[pattern_indices, observed_sums]
    upper_tail = 1 - lower_tail + null_distribution[pattern_indices, observed_sums]
    return np.clip(2 * np.minimum(lower_tail, upper_tail), MIN_P_VALUE, 1)


def _compute_null_window(
    cell_values: np.ndarray, probabilities: np.ndarray, patterns: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the lower bound of each pattern's null, and a width that covers them all, by Bernstein's inequality."""
    weighted_values, max_values = cell_values * probabilities, cell_values.max(axis=0)
    means = weighted_values.sum(axis=0)
    variance = max(((cell_values * weighted_values).sum(axis=0) - means**2).sum(), 0)
    range_term = _TAIL_EXPONENT * max_values.max() / 3
    margin, centre = range_term + np.sqrt(range_term**2 + 2 * _TAIL_EXPONENT * variance), patterns @ means
    lower_bounds = np.maximum(centre - margin, 0)
    return lower_bounds, float((np.minimum(centre + margin, max_values.sum()) - lower_bounds).max())


def _compute_null_spectra(
    steps: np.ndarray, probabilities: np.ndarray, patterns: np.ndarray, grid_size: int
) -> np.ndarray:
    """Return the product of the prompts' spectra for each of `patterns`.

    No factor exceeds 1, so a negligible frequency is dropped permanently. The widest prompts come first and eliminate
    most frequencies, after which a prompt costs a few multiplications. The time is thus linear in prompts.
    """
    order = np.argsort(-steps.max(axis=0), kind="stable")
    frequencies = np.arange(grid_size // 2 + 1)
    product = np.ones((len(patterns), len(frequencies)), np.complex128)
    processed_count = 0
    while processed_count < len(order):
        batch = order[
            processed_count : processed_count + min(max(processed_count, _PROMPT_BATCH_SIZE), 8 * _PROMPT_BATCH_SIZE)
        ]
        processed_count += len(batch)
        level_count = int(steps[:, batch].max()) + 1
        use_direct_dft = level_count * len(frequencies) < 16 * grid_size
        width = level_count if use_direct_dft else grid_size
        bin_indices = (steps[:, batch] + width * np.arange(len(batch))).ravel()
        masses = np.bincount(bin_indices, probabilities[:, batch].ravel(), width * len(batch)).reshape(-1, width)
        if use_direct_dft:
            dft_basis = _compute_roots_of_unity(grid_size)[np.arange(level_count)[:, None] * frequencies % grid_size]
            factors = (masses @ dft_basis.view(np.float64)).view(np.complex128)
        else:
            factors = fft.rfft(masses)[:, frequencies if len(frequencies) <= grid_size // 2 else slice(None)]
        is_common = np.logical_and.reduce(patterns[:, batch])
        product *= factors.prod(axis=0, where=is_common[:, None])
        if not is_common.all():
            for row, pattern in zip(product, patterns[:, batch], strict=True):
                row *= factors[pattern & ~is_common].prod(axis=0)
        if processed_count < len(order):
            is_significant = np.abs(product).max(axis=0) > _MIN_SPECTRUM_MAGNITUDE
            frequencies, product = frequencies[is_significant], product[:, is_significant]
    spectra = np.zeros((len(patterns), grid_size // 2 + 1), np.complex128)
    spectra[:, frequencies] = product
    return spectra


@lru_cache(32)
def _compute_roots_of_unity(grid_size: int) -> np.ndarray:
    return np.exp(-2j * np.pi * np.arange(grid_size) / grid_size)
