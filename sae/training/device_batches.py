"""Batches on the training device: from a resident copy if the rows fit there, else streamed from the shards."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sae.errors import UserError
from sae.ops.concurrency import prefetch_items
from sae.training.batches import TrainingRows

WINDOW_BYTES = 2**27
"""The number of bytes per read from the shards."""


def iterate_batches(
    rows: TrainingRows, batch_size: int, seed: int, start: int, stop: int, device: torch.device
) -> Iterator[Tensor]:
    """Yield the batches of steps `start` to `stop` on `device`. Resident and streamed rows give the same batches."""
    schedule = rows.schedule_batches(batch_size, seed, start, stop)
    row_bytes = rows.dim * rows.dtype.itemsize
    window_rows = max(1, WINDOW_BYTES // (row_bytes * batch_size)) * batch_size
    available_bytes = 0.6 * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 2 * WINDOW_BYTES
    if len(rows) * row_bytes <= available_bytes and len(rows) <= (stop - start) * batch_size:
        resident_rows = torch.empty(len(rows), rows.dim, dtype=getattr(torch, rows.dtype.name), device=device)
        windows = _read_windows(rows, iter([np.arange(len(rows))]), window_rows, device)
        for destination, window in zip(resident_rows.split(window_rows), windows, strict=True):
            destination.copy_(window)
        for epoch in prefetch_items(schedule):
            for row_indices in torch.from_numpy(epoch).to(device):
                yield resident_rows.index_select(0, row_indices)
    else:
        for window in _read_windows(rows, schedule, window_rows, device):
            yield from window.split(batch_size)


def validate_finite_rows(rows: TrainingRows, row_indices: np.ndarray, embeddings: Tensor) -> Tensor:
    """Return `embeddings`, read from `row_indices`. Raise `UserError`, naming the row, if one is not finite."""
    if not torch.stack(embeddings.aminmax()).isfinite().all():
        invalid_row = row_indices[int(embeddings.isfinite().all(1).int().argmin())]
        raise UserError(
            f"The embedding in {rows.describe_row(invalid_row)} contains NaN or infinity. Remove it and retrain."
        )
    return embeddings


def _read_windows(
    rows: TrainingRows, index_arrays: Iterator[np.ndarray], window_rows: int, device: torch.device
) -> Iterator[Tensor]:
    index_windows = (
        index_array.ravel()[start : start + window_rows]
        for index_array in index_arrays
        for start in range(0, index_array.size, window_rows)
    )
    for row_indices, embeddings in prefetch_items(
        (row_indices, rows.read(row_indices)) for row_indices in index_windows
    ):
        yield validate_finite_rows(rows, row_indices, torch.from_numpy(embeddings).to(device))
