"""Screening: a low-precision dense product, plus a bound on its error, finds every code that could be active.

A screen takes float32 rows and returns the sorted flat indices of those codes, with a few false positives. The bound is
Cauchy-Schwarz on the rounding error of each factor, plus the worst-case error of float32 summation.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from sae.ops.devices import get_fast_dtype
from sae.ops.sparse_products import view_as_integers

TILE_SIZE = 2**22
"""The number of scores per tile on a CPU, chosen so that a tile fits in its cache."""
MAX_INT8_CANDIDATE_FRACTION = 0.02
"""If more than this fraction of the scores pass the int8 screen, rescoring costs more than int8 saves."""


class Screen:
    """The fastest screen for the device of `weight`. `centre` should approximate the mean embedding."""

    def __init__(
        self, weight: Tensor, bias: Tensor, threshold: Tensor, centre: Tensor, decoder: Tensor, top_k: int
    ) -> None:
        # Real embeddings have a few huge dimensions, which a whitening encoder weighs little. Moving scale from one
        # factor to the other keeps the product and tightens the bound. The decoder shows which dimensions they are.
        ratios = (weight.norm(dim=0) / decoder.norm(dim=0)).sqrt()
        gains = (ratios / ratios.nanmedian()).nan_to_num(1).clamp(1 / 64, 64)
        self.top_k, self._build_product = top_k, partial(_QuantizedProduct, weight, bias, threshold, centre, gains)
        # Without AVX-512 VNNI, torch multiplies int8 in a plain loop. It misreads a single column, and sums in 32 bits.
        has_vnni = weight.is_cpu and torch.cpu.get_capabilities().get("avx512_vnni", False)
        use_int8 = has_vnni and not top_k and 1 < weight.shape[1] < 2**17
        self.product = self._build_product(torch.int8 if use_int8 else get_fast_dtype(weight.device))

    def __call__(self, inputs: Tensor) -> Tensor:
        product = self.product
        if product.dtype.is_floating_point:
            return product.screen_top_k(inputs, self.top_k) if self.top_k else product.screen_floats(inputs)
        indices = product.screen_integers(inputs)
        if len(indices) > MAX_INT8_CANDIDATE_FRACTION * len(inputs) * len(product.offset):
            self.product = self._build_product(get_fast_dtype(inputs.device))
        return indices


class _QuantizedRows(NamedTuple):
    values: Tensor
    scales: Tensor
    """The quantisation step of each row."""
    norms: Tensor
    """The norm of each row before rounding."""
    error_norms: Tensor
    """The norm of each row's rounding error."""


def _quantize_rows(inputs: Tensor, centre: Tensor | float, gains: Tensor, dtype: torch.dtype) -> _QuantizedRows:
    """Return `(inputs - centre) * gains` rounded to `dtype`."""
    output = _QuantizedRows(torch.empty_like(inputs, dtype=dtype), *inputs.new_ones(3, len(inputs)))
    chunk_size = 256 if inputs.is_cpu else 2**14
    for chunk, quantized_values, scales, norms, error_norms in zip(
        *(tensor.split(chunk_size) for tensor in (inputs, *output)), strict=True
    ):
        residual = (chunk - centre).mul_(gains)
        norms.copy_(residual.norm(dim=1))
        if dtype.is_floating_point:
            residual -= quantized_values.copy_(residual)
        else:
            scales.copy_(residual.abs().amax(1).div_(127).clamp_(min=1e-18))
            integer_values = (residual / scales[:, None]).round_()
            quantized_values.copy_(integer_values)
            residual -= integer_values.mul_(scales[:, None])
        error_norms.copy_(residual.norm(dim=1))
    return output


class _QuantizedProduct:
    """The dictionary's encoder matrix rounded to one dtype, with bounds on the error of its scores."""

    def __init__(
        self, weight: Tensor, bias: Tensor, threshold: Tensor, centre: Tensor, gains: Tensor, dtype: torch.dtype
    ) -> None:
        self.threshold, self.centre, self.gains, self.dtype = threshold, centre, gains, dtype
        self.offset = torch.addmv(bias, weight, centre)
        self.weight = _quantize_rows(weight, 0, 1 / self.gains, dtype)
        _, _, norms, error_norms = self.weight
        summation_error = (weight.shape[1] + 16) * torch.finfo(torch.float32).eps
        constant_bound = summation_error * ((centre * self.gains).norm() * norms + bias.abs() + threshold)
        # A score's error is at most the product of these with its row's (1, error norm, norm).
        self.bounds = torch.stack([constant_bound, norms + error_norms, error_norms + summation_error * norms])

    def screen_integers(self, inputs: Tensor) -> Tensor:
        """Screen `inputs` in int8: twice as fast as bfloat16 but less precise, so each row has its own bound."""
        quantized_values, scales, norms, error_norms = _quantize_rows(inputs, self.centre, self.gains, self.dtype)
        # The bias, the threshold and the bound, in units of the integer product, are a matrix of rank 3.
        left, right = (
            torch.stack([torch.ones_like(scales), error_norms, norms], 1) / scales[:, None],
            self.bounds.clone(),
        )
        right[0] += self.offset - self.threshold
        right /= self.weight.scales

        def compute_scores(tile: slice) -> Tensor:
            products = torch._int_mm(quantized_values, self.weight.values[tile].T)
            # Converted in place, to stay in the cache.
            return products.view(torch.float32).copy_(products).addmm_(left, right[:, tile])

        return _find_positive_scores(compute_scores, len(inputs), len(self.offset), TILE_SIZE // 4)

    def screen_floats(self, inputs: Tensor) -> Tensor:
        """Return the flat indices of the scores of `inputs` that could exceed their thresholds."""
        quantized_values, error = self._quantize_with_bounds(inputs)
        # With the threshold moved into the bias only a score's sign matters, and rounding the score keeps that.
        bias = self.offset - self.threshold + error
        bias = (bias + torch.finfo(self.dtype).eps * (bias.abs() + self.threshold)).to(self.dtype)
        if inputs.is_cpu:
            return _find_positive_scores(
                lambda tile: linear(quantized_values, self.weight.values[tile], bias[tile]),
                len(inputs),
                len(bias),
                TILE_SIZE,
            )
        from sae.ops.cuda_topk import find_positive_indices

        return find_positive_indices(linear(quantized_values, self.weight.values, bias))

    def screen_top_k(self, inputs: Tensor, k: int) -> Tensor:
        """Return the flat indices of the scores of `inputs` that could be among their row's `k` largest."""
        (quantized_values, errors), epsilon = self._quantize_with_bounds(inputs), torch.finfo(self.dtype).eps
        error = errors.max() + 2 * epsilon * self.offset.abs().max()
        indices, tile_rows = [], max(1, 4 * TILE_SIZE // len(errors))
        for start in range(0, len(inputs), tile_rows):
            scores = linear(quantized_values[start : start + tile_rows], self.weight.values, self.offset.to(self.dtype))
            kth_score = scores.topk(k, sorted=False).values.amin(1, keepdim=True).float()
            cutoff = (kth_score - 2 * error - 3 * epsilon * kth_score.abs()).maximum(-error).to(self.dtype)
            indices.append((scores >= cutoff).flatten().nonzero().squeeze(1) + start * len(errors))
        return torch.cat(indices)

    def _quantize_with_bounds(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rounded `inputs`, and for each concept an error bound that is valid for all rows."""
        quantized_values, _, norms, error_norms = _quantize_rows(inputs, self.centre, self.gains, self.dtype)
        return quantized_values, self.bounds[0] + error_norms.max() * self.bounds[1] + norms.max() * self.bounds[2]


def _find_positive_scores(
    compute_scores: Callable[[slice], Tensor], row_count: int, concept_count: int, tile_size: int
) -> Tensor:
    """Return the sorted flat indices of the positive scores, computing about `tile_size` scores at a time."""
    indices, tile_width = [], max(1, tile_size // row_count)
    for start in range(0, concept_count, tile_width):
        tile = compute_scores(slice(start, start + tile_width))
        positive_indices = np.flatnonzero(view_as_integers(tile) > 0)
        if tile_width >= concept_count:
            return torch.from_numpy(positive_indices)
        indices.append(positive_indices + positive_indices // tile.shape[1] * (concept_count - tile.shape[1]) + start)
    return torch.from_numpy(np.sort(np.concatenate(indices)))
