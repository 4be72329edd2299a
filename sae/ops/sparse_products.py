"""Primitives for sparse matrix products, shared by training and encoding."""

import warnings

import numpy as np
import torch
from torch import Tensor

from sae.ops.devices import find_device


def find_sparse_device(name: str) -> torch.device:
    """Return the device `name`, with the CPU replacing MPS, for which there are no sparse kernels."""
    device = find_device(name)
    if device.type != "cuda":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def view_as_integers(tensor: Tensor) -> np.ndarray:
    """View the floats `tensor` as flat integers, which NumPy compares faster.

    Signs and positive order are preserved.
    """
    return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32).numpy().ravel()


def compute_segment_offsets(segment_ids: Tensor, segment_count: int) -> Tensor:
    """Return the start offset of each segment in the sorted `segment_ids`, followed by the end of the last."""
    return torch.searchsorted(
        segment_ids, torch.arange(segment_count + 1, dtype=segment_ids.dtype, device=segment_ids.device)
    )


def compute_paired_products(left: Tensor, right: Tensor, left_rows: Tensor, right_rows: Tensor) -> Tensor:
    """Return the float32 dot product of `left[left_rows[i]]` and `right[right_rows[i]]` for each i.

    `left_rows` must be sorted. Each product is summed separately in a fixed order, so it does not depend on the other
    pairs.
    """
    if left.is_cuda:
        from sae.ops.cuda_kernels import compute_paired_products_on_gpu

        return compute_paired_products_on_gpu(left, right, left_rows, right_rows)
    row_offsets = compute_segment_offsets(left_rows, len(left))
    with warnings.catch_warnings(action="ignore"):  # Torch warns that sparse tensors are in beta.
        pattern = torch.sparse_csr_tensor(
            row_offsets, right_rows, torch.zeros(len(right_rows)), (len(left), len(right)), check_invariants=False
        )
    return torch.sparse.sampled_addmm(pattern, left, right.T, beta=0).values()
