"""Each concept's nearest neighbours, and a 2D layout that keeps neighbours close."""

import numpy as np
import pandas as pd

from sae.ops.vectors import normalize_rows

RELATED_CONCEPT_COUNT = 10
_BLOCK_SIZE, _EPOCHS, _NEGATIVES_PER_NEIGHBOUR = 1024, 200, 3


def compute_concept_map(decoder: np.ndarray) -> pd.DataFrame:
    """Return one row per concept: `x`, `y`, and the `related` concepts with their cosine `similarity` in `decoder`."""
    directions = normalize_rows(decoder)
    neighbours, similarities = find_nearest_neighbours(directions, min(RELATED_CONCEPT_COUNT, len(directions) - 1))
    x, y = _embed_in_plane(directions, neighbours).T
    return pd.DataFrame(
        {"concept": np.arange(len(x)), "x": x, "y": y, "related": list(neighbours), "similarity": list(similarities)}
    )


def find_nearest_neighbours(directions: np.ndarray, neighbour_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and cosines of the `neighbour_count` nearest other rows, for each unit row of `directions`."""
    neighbours, similarities = (
        np.empty((len(directions), neighbour_count), np.int32),
        np.empty((len(directions), neighbour_count), np.float32),
    )
    for start in range(0, len(directions), _BLOCK_SIZE):
        cosines = directions[start : start + _BLOCK_SIZE] @ directions.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        # For rows this long, a few argmax passes are faster than a partition.
        for rank in range(neighbour_count):
            max_indices = np.arange(len(cosines)), cosines.argmax(axis=1)
            neighbours[start : start + _BLOCK_SIZE, rank], similarities[start : start + _BLOCK_SIZE, rank] = (
                max_indices[1],
                cosines[max_indices],
            )
            cosines[max_indices] = -np.inf
    return neighbours, similarities


def _embed_in_plane(directions: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Return 2D coordinates from UMAP's forces: `neighbours` attract and random pairs repel.

    Points are represented as complex numbers during the optimisation.
    """
    point_count, rng = len(directions), np.random.default_rng(0)
    centred_directions = directions - directions.mean(axis=0)
    axes = rng.normal(size=(centred_directions.shape[1], 2)).astype(np.float32)
    for _ in range(8):  # Power iteration: the top two principal axes initialise the global structure.
        axes = np.linalg.qr(centred_directions.T @ (centred_directions @ axes))[0]
    initial_coordinates = centred_directions @ axes
    points = (initial_coordinates[:, 0] + 1j * initial_coordinates[:, -1]).astype(np.complex64)
    points *= 3 / max(points.std(), 1e-12)
    heads, tails = np.repeat(np.arange(point_count), neighbours.shape[1]), neighbours.ravel()
    weights = np.tile(1 / np.sqrt(np.arange(1, neighbours.shape[1] + 1, dtype=np.float32)), point_count)
    for learning_rate in np.linspace(0.5, 0, _EPOCHS, endpoint=False, dtype=np.float32):
        offsets = points[tails] - points[heads]
        attraction = weights * offsets / (1 + np.abs(offsets) ** 2)
        displacements = attraction.reshape(neighbours.shape).sum(axis=1)
        np.subtract.at(displacements, tails, attraction)
        offsets = (
            points[:, None]
            - points[rng.integers(point_count, size=(point_count, _NEGATIVES_PER_NEIGHBOUR * RELATED_CONCEPT_COUNT))]
        )
        squared_distances = np.abs(offsets) ** 2
        points += learning_rate * (
            displacements + (offsets / ((0.1 + squared_distances) * (1 + squared_distances))).sum(axis=1)
        )
    return np.stack([points.real, points.imag], axis=1)
