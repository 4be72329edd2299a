"""Quality metrics of a dictionary, as pure functions. The manual's page on dictionaries defines each."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from sae.dictionary import Dictionary
from sae.ops.vectors import normalize_rows

DUPLICATE_COSINE = 0.95
FIRING_RATE_EDGES = (0.0, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)
_TILE_ROWS = 2048


def compute_squared_errors(dictionary: Dictionary, embeddings: np.ndarray, codes: sparse.csr_array) -> np.ndarray:
    """Return the mean squared error of each row of `embeddings`, reconstructed from `codes`."""
    errors = np.empty(len(embeddings), np.float32)
    for start in range(0, len(embeddings), _TILE_ROWS):
        rows = slice(start, start + _TILE_ROWS)
        errors[rows] = np.square(dictionary.decode(codes[rows]) - embeddings[rows]).mean(axis=1)
    return errors


def compute_fit_metrics(dictionary: Dictionary, embeddings: np.ndarray, device: str = "auto") -> dict[str, float]:
    """Return the reconstruction metrics and the mean L0 of `dictionary` on `embeddings`, in their raw space."""
    codes = dictionary.encode(embeddings, device)
    errors = compute_squared_errors(dictionary, embeddings, codes)
    mse = float(errors.mean(dtype=np.float64))
    float_embeddings = embeddings.astype(np.float32, copy=False)
    means = float_embeddings.mean(axis=0, dtype=np.float64)
    variance = float(np.square(float_embeddings - means.astype(np.float32)).mean(dtype=np.float64))
    return {
        "r2": 1 - mse / variance if variance else 0.0,
        "r2_scalar_mean": 1 - mse / (variance + float(means.var())) if variance else 0.0,
        "mse": mse,
        "median_error": float(np.median(errors)),
        "l0": codes.nnz / len(embeddings),
    }


def compute_usage_metrics(dictionary: Dictionary, blocks: Iterable[np.ndarray], device: str = "auto") -> dict[str, Any]:
    """Return the firing statistics of the concepts over `blocks` of embeddings, the window for `dead_share`."""
    row_count = 0
    firing_counts, activation_sums, squared_sums = (np.zeros(dictionary.concept_count) for _ in range(3))
    weighted_direction_sums = np.zeros_like(dictionary.decoder)
    for block in blocks:
        codes = dictionary.encode(block, device)
        # Centred, because the large common mean of raw embeddings gives any two images a high cosine.
        weighted_direction_sums += codes.T @ normalize_rows(block - dictionary.decoder_bias)
        firing_counts += np.bincount(codes.indices, minlength=len(firing_counts))
        activation_sums += np.bincount(codes.indices, codes.data, len(firing_counts))
        squared_sums += np.bincount(codes.indices, np.square(codes.data, dtype=np.float64), len(firing_counts))
        row_count += len(block)
    has_pairs = firing_counts > 1
    # The activation-weighted mean cosine over all pairs of images, without forming the pairs.
    mean_cosines = (np.square(weighted_direction_sums).sum(axis=1) - squared_sums)[has_pairs] / (
        activation_sums**2 - squared_sums
    )[has_pairs]
    return {
        "dead_share": float((firing_counts == 0).mean()),
        "dead_window": row_count,
        "firing_rate_histogram": np.histogram(firing_counts[firing_counts > 0] / row_count, FIRING_RATE_EDGES)[
            0
        ].tolist(),
        "monosemanticity": float(mean_cosines.mean()) if has_pairs.any() else None,
    }


def compute_stable_rank(decoder: np.ndarray) -> float:
    """Return the squared Frobenius norm of `decoder` divided by its squared spectral norm."""
    eigenvalues = np.linalg.eigvalsh((decoder.T @ decoder).astype(np.float64))
    return float(eigenvalues.sum() / eigenvalues[-1])


def _iterate_cosine_tiles(rows: np.ndarray, other_rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the start index of each tile of `rows`, and the tile's cosines with `other_rows`."""
    unit_rows, other_unit_rows = normalize_rows(rows), normalize_rows(other_rows)
    return (
        (start, unit_rows[start : start + _TILE_ROWS] @ other_unit_rows.T)
        for start in range(0, len(unit_rows), _TILE_ROWS)
    )


def compute_duplicate_fraction(decoder: np.ndarray) -> float:
    """Return the fraction of `decoder` rows whose cosine with another row is at least `DUPLICATE_COSINE`."""
    duplicate_count = 0
    for start, cosines in _iterate_cosine_tiles(decoder, decoder):
        np.fill_diagonal(cosines[:, start:], -1)
        duplicate_count += int((cosines.max(axis=1) >= DUPLICATE_COSINE).sum())
    return duplicate_count / len(decoder)


def compute_agreement(dictionary: Dictionary, other_dictionary: Dictionary) -> dict[str, float]:
    """Return statistics of each concept's best cosine in the other dictionary, averaged over both directions."""
    row_maxima, column_maxima = zip(
        *(
            (tile.max(1), tile.max(0))
            for _, tile in _iterate_cosine_tiles(dictionary.decoder, other_dictionary.decoder)
        ),
        strict=True,
    )
    best_cosines = [np.concatenate(row_maxima), np.max(column_maxima, axis=0)]
    return {
        "mean_cosine": float(np.mean([cosines.mean() for cosines in best_cosines])),
        "share_above_0.9": float(np.mean([(cosines >= 0.9).mean() for cosines in best_cosines])),
    }
