"""Sparse encoding of embeddings: screen in low precision, then rescore the candidates in float32.

Each candidate code is computed independently, so a row's codes are bitwise identical in any batch.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from sae.errors import UserError
from sae.ops.concurrency import prefetch_items
from sae.ops.screening import Screen
from sae.ops.sparse_products import compute_paired_products, compute_segment_offsets

BATCH_SIZE = 4096
"""Rows per batch. On a GPU a batch is up to four times as large, within `MAX_GPU_SCORES` scores."""
MAX_GPU_SCORES = 2**29


class SparseEncoder:
    """The arrays of a `Dictionary`, copied to `device` and prepared for screening."""

    def __init__(
        self,
        *,
        encoder: np.ndarray,
        encoder_bias: np.ndarray,
        decoder: np.ndarray,
        decoder_bias: np.ndarray,
        threshold: np.ndarray,
        top_k: int,
        device: torch.device,
    ) -> None:
        def to_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.require(array, np.float32, ["C", "W"])).to(device)

        self.device = device
        self.weight, self.bias, self.threshold = to_device(encoder), to_device(encoder_bias), to_device(threshold)
        self.top_k = min(top_k, len(encoder))
        centre = to_device(decoder_bias)  # The decoder bias approximates the mean embedding.
        self._screen = Screen(self.weight, self.bias, self.threshold, centre, to_device(decoder), self.top_k)

    def encode_embeddings(self, embeddings: np.ndarray) -> sparse.csr_array:
        """Return the codes (n, concepts) of `embeddings` (n, dim). Raise `UserError` for a non-finite row."""
        concept_count, is_cuda = len(self.weight), self.device.type == "cuda"
        batch_size = BATCH_SIZE
        if is_cuda:
            batch_size *= min(4, max(1, MAX_GPU_SCORES // (BATCH_SIZE * concept_count)))
        batch_codes = [sparse.csr_array((0, concept_count), dtype=np.float32)]
        for start, host_batch in prefetch_items(_iterate_batches(embeddings, batch_size, pin_memory=is_cuda)):
            batch = host_batch.to(self.device, non_blocking=True).float()
            if not (is_finite := batch.norm(dim=1).isfinite()).all():
                row = start + int(is_finite.int().argmin())
                raise UserError(f"Embedding {row} contains NaN, infinity or values that overflow float32. Remove it.")
            batch_codes.append(self._encode_batch(batch))
        return sparse.vstack(batch_codes, format="csr")

    def _encode_batch(self, batch: Tensor) -> sparse.csr_array:
        concept_count = len(self.weight)
        flat_indices = self._screen(batch)
        rows, concepts = flat_indices // concept_count, flat_indices % concept_count
        row_offsets = compute_segment_offsets(rows, len(batch))
        preactivations = self._rescore_candidates(batch, rows, concepts)
        is_active = preactivations > self.threshold[concepts]
        if self.top_k:
            order = preactivations.argsort(descending=True, stable=True)
            order = order[rows[order].argsort(stable=True)]
            is_active[order] &= torch.arange(len(order), device=batch.device) - row_offsets[rows] < self.top_k
        active_indices = is_active.nonzero().squeeze(1)
        active_offsets = torch.searchsorted(active_indices, row_offsets)
        arrays = preactivations[active_indices], concepts[active_indices].int(), active_offsets.int()
        return sparse.csr_array(tuple(array.cpu().numpy() for array in arrays), shape=(len(batch), concept_count))

    def _rescore_candidates(self, batch: Tensor, rows: Tensor, concepts: Tensor) -> Tensor:
        if len(self.weight) < 2 * len(batch):
            return compute_paired_products(batch, self.weight, rows, concepts) + self.bias[concepts]
        # The same dot products, with the random accesses going to the smaller matrix.
        sorted_concepts, order = concepts.sort()
        dot_products = compute_paired_products(self.weight, batch, sorted_concepts, rows[order])
        return torch.empty_like(dot_products).index_copy_(0, order, dot_products) + self.bias[concepts]


def _iterate_batches(embeddings: np.ndarray, batch_size: int, pin_memory: bool) -> Iterator[tuple[int, Tensor]]:
    """Yield the start index and the rows of each batch. Copying pinned memory to a GPU is several times faster."""
    for start in range(0, len(embeddings), batch_size):
        rows = embeddings[start : start + batch_size]
        batch = torch.from_numpy(np.require(rows, np.float16 if rows.dtype == np.float16 else np.float32, ["C", "W"]))
        yield start, batch.pin_memory() if pin_memory else batch
