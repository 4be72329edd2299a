"""Detection of near-duplicate images: copies that were resized, recompressed or slightly cropped."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from sae.images import crop_centre_square

NEAR_DUPLICATE_BITS = 5
CROPPED_BITS = 20
"""A slight crop changes up to this many bits of a perceptual hash. 1% of unrelated pairs are as close."""

_MIN_DUPLICATE_CORRELATION = 0.75
_DESCRIPTOR_SIZE, _WINDOW_SIZE = 40, 28
_ZOOM_FACTORS = 1.03 ** np.arange(-5, 6)


def match_hashes(hashes: np.ndarray, other_hashes: np.ndarray, max_distance: int = NEAR_DUPLICATE_BITS) -> np.ndarray:
    """Return a mask (hashes, other_hashes) of the int64 perceptual hashes within a Hamming distance of `max_distance`.

    A hash of 0 matches nothing.
    """
    row_hashes, column_hashes = hashes.view(np.uint64)[:, None], other_hashes.view(np.uint64)
    return (np.bitwise_count(row_hashes ^ column_hashes) <= max_distance) & (row_hashes != 0) & (column_hashes != 0)


class EdgeDescriptor(NamedTuple):
    """Low-resolution brightness gradients of an image."""

    edges: np.ndarray
    centre_windows: np.ndarray
    """The gradients of the central window at each zoom factor, flattened and normalised to length 1."""


def compute_edge_descriptor(image: Image.Image) -> EdgeDescriptor:
    """Return the edge descriptor of the centre square of `image`."""
    grey_image = crop_centre_square(image.convert("L"), 2 * _DESCRIPTOR_SIZE)
    margins = _DESCRIPTOR_SIZE - _WINDOW_SIZE * _ZOOM_FACTORS
    centre_windows = np.stack([_compute_edges(grey_image, _WINDOW_SIZE, margin).ravel() for margin in margins])
    return EdgeDescriptor(
        _compute_edges(grey_image, _DESCRIPTOR_SIZE, 0),
        centre_windows / (np.linalg.norm(centre_windows, axis=1, keepdims=True) + 1e-6),
    )


def _compute_edges(grey_image: Image.Image, size: int, margin: float) -> np.ndarray:
    box = (margin, margin, grey_image.width - margin, grey_image.height - margin)
    levels = np.asarray(grey_image.resize((size, size), Image.Resampling.BILINEAR, box), dtype=np.float32)
    gradients = np.stack([levels[2:, 1:-1] - levels[:-2, 1:-1], levels[1:-1, 2:] - levels[1:-1, :-2]])
    # Strong edges saturate. Otherwise a horizon common to two images would dominate the correlation.
    return np.tanh(gradients / 16)


def compute_correlation(descriptor: EdgeDescriptor, other_descriptor: EdgeDescriptor) -> float:
    """Return the peak normalised correlation of `descriptor`'s centre with `other_descriptor`, over zoom and shift."""
    windows = sliding_window_view(other_descriptor.edges, (2, _WINDOW_SIZE - 2, _WINDOW_SIZE - 2)).reshape(
        -1, descriptor.centre_windows.shape[1]
    )
    window_norms = np.sqrt(np.einsum("ij,ij->i", windows, windows)) + 1e-6
    return float((descriptor.centre_windows @ windows.T / window_norms).max())


def is_same_image(descriptor: EdgeDescriptor, other_descriptor: EdgeDescriptor) -> bool:
    """Return whether the descriptors `descriptor` and `other_descriptor` belong to copies of one image."""
    return compute_correlation(descriptor, other_descriptor) >= _MIN_DUPLICATE_CORRELATION
