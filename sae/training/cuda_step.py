"""A BatchTopK step on a GPU, replayed as one CUDA graph, without host synchronisation."""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from sae.ops.cuda_kernels import compute_reconstruction_error, update_rows
from sae.ops.cuda_topk import GROUP, select_top_indices
from sae.ops.sparse_products import compute_paired_products, compute_segment_offsets
from sae.training.recipe import Recipe
from sae.training.state import BETA1, BETA2, EPSILON, TrainerState

_ADAM_CONSTANTS = (BETA1, BETA2, EPSILON)


class CudaStep:
    """The CUDA equivalent of `CpuStep`. All batches must have the same shape."""

    def __init__(self, state: TrainerState, recipe: Recipe, dtype: torch.dtype) -> None:
        self.state, self.recipe, self.dtype = state, recipe, dtype
        # The last group is padded with all-zero concepts, which are never active.
        self.padding = -recipe.concepts % GROUP
        self.encoder = pad(state.weights.encoder, (0, 0, 0, self.padding)).to(dtype)
        self.decoder = state.weights.decoder.to(dtype)
        self.schedule = state.history.new_tensor(
            [self._compute_scalars(completed_steps) for completed_steps in range(recipe.steps)]
        )
        self.scalars = self.schedule[0].clone()
        self.side = torch.get_device_module(self.decoder.device).Stream(self.decoder.device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def _compute_scalars(self, completed_steps: int) -> tuple[float, ...]:
        learning_rate = self.recipe.get_learning_rate(completed_steps)
        step_size, correction = (
            learning_rate / (1 - BETA1 ** (completed_steps + 1)),
            (1 - BETA2 ** (completed_steps + 1)) ** -0.5,
        )
        # For the decoder's kernel, the biases, and the encoder's kernel.
        return step_size, correction, learning_rate, completed_steps, step_size * self.recipe.encoder_rate, correction

    def reload_weights(self) -> None:
        """Refresh the low-precision copies of the weights after `state` was modified externally."""
        self.encoder[: self.recipe.concepts] = self.state.weights.encoder
        self.decoder.copy_(self.state.weights.decoder)

    def __call__(self, batch: Tensor) -> Tensor:
        self.scalars.copy_(self.schedule[self.state.completed_steps])
        with torch.cuda.device(batch.device):
            if self.graph:
                self.batch.copy_(batch)
                self.graph.replay()
                return self.measures
            # The first step compiles the kernels. Capturing the graph afterwards runs nothing.
            metrics = self._run_step(batch)
            self.graph = torch.cuda.CUDAGraph()
            self.batch: Tensor = torch.empty_like(batch)
            with torch.cuda.graph(self.graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self.measures: Tensor = self._run_step(self.batch)
            return metrics

    def _run_step(self, batch: Tensor) -> Tensor:
        state, weights, recipe = self.state, self.state.weights, self.recipe
        inputs = state.standardiser(batch, self.dtype)
        preactivations = linear(inputs, self.encoder, pad(weights.encoder_bias, (0, self.padding)).to(self.dtype))
        indices = select_top_indices(preactivations, recipe.k * len(inputs))
        activations = preactivations.take(indices).float().relu()
        rows = (indices // preactivations.shape[1]).int()
        concepts = (indices % preactivations.shape[1]).int().clamp(max=recipe.concepts - 1)
        scale, reanimation_gradient = 2 / inputs.numel(), -recipe.reanimation / recipe.concepts

        # Many small kernels prepare the backward pass. On a second stream they overlap with the decoding.
        device_module = torch.get_device_module(inputs.device)
        main_stream, side_stream = device_module.current_stream(), self.side
        side_stream.wait_stream(main_stream)
        with device_module.stream(side_stream):
            # If too few values are positive, the remainder sort after the last concept and are ignored.
            sorted_concepts, order = concepts.masked_fill(activations == 0, recipe.concepts).sort(stable=True)
            codes = concept_offsets, _, sorted_rows = (
                compute_segment_offsets(sorted_concepts, recipe.concepts),
                sorted_concepts,
                rows[order],
            )
            paired_concepts = concepts[order]
        error, squared_errors = compute_reconstruction_error(
            inputs,
            self.decoder,
            weights.decoder_bias,
            compute_segment_offsets(rows, len(inputs)),
            concepts,
            activations,
        )
        main_stream.wait_stream(side_stream)
        code_gradients = compute_paired_products(self.decoder, error, paired_concepts, sorted_rows) * scale
        ones, learning_rate, completed_steps = inputs.new_ones(1, len(inputs)), self.scalars[2], self.scalars[3]

        # Likewise, the metrics and the small kernels of one matrix's update overlap with the other's update.
        side_stream.wait_stream(main_stream)
        with device_module.stream(side_stream):
            decoder = state.get_weight_and_moments("decoder")
            update_rows(
                decoder, self.decoder, self.scalars, codes, activations[order] * scale, error, None, _ADAM_CONSTANTS
            )
            state.apply_adam("decoder_bias", (ones @ error)[0].float() * scale, learning_rate, completed_steps)
        threshold = activations.masked_fill(activations == 0, torch.inf).min().nan_to_num(posinf=0)
        is_active = concept_offsets.diff() > 0
        state.used |= is_active
        dead_mask, dead_gradient = (
            (~is_active).float(),
            (ones @ inputs)[0].float() * (reanimation_gradient / len(inputs)),
        )
        metrics = torch.stack([squared_errors.sum() / inputs.numel(), dead_mask.mean(), threshold])
        encoder = state.get_weight_and_moments("encoder")
        bias_gradient = update_rows(
            encoder, self.encoder, self.scalars[4:], codes, code_gradients, inputs, dead_gradient, _ADAM_CONSTANTS
        )
        state.apply_adam(
            "encoder_bias", bias_gradient.add_(dead_mask, alpha=reanimation_gradient), learning_rate, completed_steps
        )
        main_stream.wait_stream(side_stream)
        return metrics
