"""Arithmetic on embeddings and directions that needs no torch."""

import numpy as np


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` scaled to length 1 along the last axis. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
