"""Calibration of the threshold that replaces the batch top-k after training."""

import math
from dataclasses import replace

import numpy as np
import torch

from sae.dictionary import Dictionary
from sae.errors import UserError
from sae.ops.devices import find_device

MAX_ROWS = 32_768
TILE_SIZE = 2**23


def select_calibration_rows(embeddings: np.ndarray, dim: int) -> np.ndarray:
    """Validate `embeddings` (n, dim), and return at most `MAX_ROWS` evenly spaced rows."""
    if embeddings.ndim != 2 or embeddings.shape[1] != dim or not len(embeddings):
        raise UserError(f"Calibration needs embeddings of shape (n, {dim}) with n above 0, got {embeddings.shape}.")
    rows = embeddings[:: math.ceil(len(embeddings) / MAX_ROWS)]
    if not np.isfinite(rows).all():
        raise UserError("A calibration embedding contains NaN or infinity. Remove it and try again.")
    return rows


def calibrate(dictionary: Dictionary, embeddings: np.ndarray, k: int, device: str = "auto") -> Dictionary:
    """Return `dictionary` with one threshold for all concepts, at which `embeddings` have a mean L0 of `k`.

    The L0 is lower if there are too few positive pre-activations.
    """
    rows, torch_device = select_calibration_rows(embeddings, dictionary.space.dim), find_device(device)
    if k < 1:
        raise UserError(f"k must be 1 or more, not {k}.")
    encoder, bias = (
        torch.tensor(array, device=torch_device) for array in (dictionary.encoder, dictionary.encoder_bias)
    )
    top_count, tile_rows = k * len(rows) + 1, max(1, TILE_SIZE // dictionary.concept_count)
    top_values, cutoff = [torch.zeros(top_count, device=torch_device)], 0.0
    for start in range(0, len(rows), tile_rows):
        tile = torch.addmm(
            bias, torch.from_numpy(rows[start : start + tile_rows].astype(np.float32)).to(torch_device), encoder.T
        )
        top_values.append(tile[tile > cutoff])
        if sum(map(len, top_values)) > 2 * top_count or start + tile_rows >= len(rows):
            top_values = [torch.cat(top_values).topk(top_count, sorted=False).values]
            cutoff = float(top_values[0].min())
    # Midway between the smallest active value and the largest inactive one, so that rounding flips neither.
    threshold = float(top_values[0].topk(2, largest=False).values.mean()) if cutoff else 0
    return replace(dictionary, threshold=np.full(dictionary.concept_count, threshold, np.float32))
