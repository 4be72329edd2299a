"""A BatchTopK step on the CPU. Only the encoder's forward product is dense, and it is computed in tiles."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, linear

from sae.ops.sparse_products import compute_paired_products, compute_segment_offsets, view_as_integers
from sae.training.recipe import Recipe
from sae.training.state import TrainerState

TILE_SIZE = 2**22
"""The number of pre-activations per tile."""
CHUNK_SIZE = 2**19
"""The number of weights per update chunk. Their gradient and moments stay in the cache between operations."""
THRESHOLD_ESTIMATE_FACTOR = 0.93
"""Candidates must exceed this fraction of the last step's threshold."""
MAX_SPARSE_FRACTION = 0.03
"""The fraction of active codes above which a dense product is faster than a sampled one."""


class ActiveCodes(NamedTuple):
    """A batch's active codes, sorted by concept and then by row."""

    concepts: Tensor
    rows: Tensor
    values: Tensor


def select_batch_top_k(
    inputs: Tensor, encoder: Tensor, bias: Tensor, k: int, threshold_estimate: float = 0
) -> ActiveCodes:
    """Return the `k * len(inputs)` largest positive pre-activations, in the dtype of `inputs`.

    Ties go to the lower concept index. A `threshold_estimate` just below the smallest selected value saves time; one
    that is too high costs a second pass.
    """
    top_count, tile_width = k * len(inputs), max(1, TILE_SIZE // len(inputs))
    cutoff, candidate_count = view_as_integers(inputs.new_tensor([threshold_estimate]))[0], 0
    indices: list[np.ndarray] = []
    keys: list[np.ndarray] = []
    for start in range(0, len(encoder), tile_width):
        weight = encoder[start : start + tile_width].to(inputs.dtype)
        tile = view_as_integers(linear(inputs, weight, bias[start : start + tile_width].to(inputs.dtype)))
        # A value at or below the current cutoff cannot be in the final top-k.
        tile_indices = np.flatnonzero(tile > cutoff)
        rows, columns = np.divmod(tile_indices.astype(np.int32), np.int32(len(weight)))
        indices.append((columns + np.int64(start)) * len(inputs) + rows)
        keys.append(tile[tile_indices])
        candidate_count += len(tile_indices)
        if candidate_count > (top_count if start + tile_width >= len(encoder) else 2 * top_count):
            top_indices, top_keys = _select_top_candidates(np.concatenate(indices), np.concatenate(keys), top_count)
            indices, keys, cutoff, candidate_count = [top_indices], [top_keys], top_keys.min(), top_count
    if candidate_count < top_count and threshold_estimate:
        return select_batch_top_k(inputs, encoder, bias, k)
    sorted_indices, order = torch.from_numpy(np.concatenate(indices)).sort()
    return ActiveCodes(
        sorted_indices // len(inputs),
        sorted_indices % len(inputs),
        torch.from_numpy(np.concatenate(keys))[order].view(inputs.dtype),
    )


def _select_top_candidates(indices: np.ndarray, keys: np.ndarray, top_count: int) -> tuple[np.ndarray, np.ndarray]:
    threshold_key = np.partition(keys, -top_count)[-top_count]
    greater_indices, tied_indices = np.flatnonzero(keys > threshold_key), np.flatnonzero(keys == threshold_key)
    selected_indices = np.concatenate(
        [greater_indices, tied_indices[np.argsort(indices[tied_indices])[: top_count - len(greater_indices)]]]
    )
    return indices[selected_indices], keys[selected_indices]


class CpuStep:
    """A callable that takes one Adam step on Equation 1 for a batch, and returns its `STEP_METRICS`."""

    def __init__(self, state: TrainerState, recipe: Recipe, dtype: torch.dtype) -> None:
        self.state, self.recipe, self.dtype = state, recipe, dtype
        self.decoder = state.weights.decoder.to(dtype)
        self.threshold = 0.0
        # Reused between steps: allocating this much memory takes longer than filling it.
        self.error = torch.empty(0)

    def reload_weights(self) -> None:
        """Refresh the low-precision copy of the weights after `state` was modified externally."""
        self.decoder.copy_(self.state.weights.decoder)

    def __call__(self, batch: Tensor) -> Tensor:
        weights = self.state.weights
        inputs = self.state.standardiser(batch, self.dtype)
        codes = select_batch_top_k(
            inputs, weights.encoder, weights.encoder_bias, self.recipe.k, THRESHOLD_ESTIMATE_FACTOR * self.threshold
        )
        self.threshold = float(codes.values.min()) if len(codes.values) else 0
        rows, row_order = codes.rows.sort(stable=True)
        error = embedding_bag(
            codes.concepts[row_order],
            self.decoder,
            compute_segment_offsets(rows, len(inputs))[:-1],
            mode="sum",
            per_sample_weights=codes.values[row_order],
        )
        self.error.resize_(inputs.shape).copy_(error.sub_(inputs)).add_(weights.decoder_bias)
        mse = self.error.norm(dim=1).square().sum() / inputs.numel()
        self.error *= 2 / inputs.numel()
        dead_fraction = self._update_weights(inputs, self.error, error.copy_(self.error), codes)
        return torch.tensor([mse, dead_fraction, self.threshold])

    def _update_weights(self, inputs: Tensor, error: Tensor, rounded_error: Tensor, codes: ActiveCodes) -> Tensor:
        """Apply Adam, given the reconstruction's gradient in both precisions. Return the fraction of dead concepts."""
        state, recipe, (encoder, _, decoder, _) = self.state, self.recipe, self.state.weights
        learning_rate, completed_steps = (
            recipe.get_learning_rate(state.completed_steps),
            torch.tensor(float(state.completed_steps)),
        )
        concept_offsets = compute_segment_offsets(codes.concepts, len(encoder))
        if recipe.k > MAX_SPARSE_FRACTION * len(encoder) and len(inputs) * len(encoder) <= 4 * TILE_SIZE:
            code_gradients = linear(self.decoder, rounded_error)[codes.concepts, codes.rows].float()
        else:
            code_gradients = compute_paired_products(decoder, error, codes.concepts, codes.rows)

        # The reanimation term pulls each dead concept's encoder row towards the batch mean.
        is_dead = concept_offsets.diff() == 0
        state.used |= ~is_dead
        reanimation_gradient, mean = (
            is_dead * (-recipe.reanimation / len(encoder)),
            (inputs.new_ones(1, len(inputs)) @ inputs)[0].float() / len(inputs),
        )
        state.apply_adam(
            "encoder_bias",
            reanimation_gradient.index_add(0, codes.concepts, code_gradients),
            learning_rate,
            completed_steps,
        )
        state.apply_adam("decoder_bias", error.sum(0), learning_rate, completed_steps)

        chunk_rows = max(1, CHUNK_SIZE // inputs.shape[1])
        chunks = [slice(start, min(start + chunk_rows, len(encoder))) for start in range(0, len(encoder), chunk_rows)]

        def sum_weighted_rows(source: Tensor, factors: Tensor, chunk: slice) -> Tensor:
            span = slice(int(concept_offsets[chunk.start]), int(concept_offsets[chunk.stop]))
            offsets, factors = concept_offsets[chunk] - span.start, factors[span].to(self.dtype)
            return embedding_bag(codes.rows[span], source, offsets, mode="sum", per_sample_weights=factors).float()

        for chunk in chunks:
            gradient = sum_weighted_rows(inputs, code_gradients, chunk).addr_(reanimation_gradient[chunk], mean)
            state.apply_adam("encoder", gradient, learning_rate * recipe.encoder_rate, completed_steps, chunk)

        # Decoder rows have length 1, so the part of the gradient that lies along a row is dropped.
        radial_gradients = torch.zeros(len(encoder)).index_add_(0, codes.concepts, code_gradients * codes.values)
        for chunk in chunks:
            rows = decoder[chunk]
            gradient = sum_weighted_rows(rounded_error, codes.values, chunk).addcmul_(
                rows, radial_gradients[chunk, None], value=-1
            )
            state.apply_adam("decoder", gradient, learning_rate, completed_steps, chunk)
            self.decoder[chunk] = rows.mul_(rows.norm(dim=1, keepdim=True).reciprocal_())
        return is_dead.float().mean()
