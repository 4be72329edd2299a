"""The state of a training run, and its conversion to a dictionary."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from sae.dictionary import Dictionary
from sae.space import Space

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
STEP_METRICS = ("mse", "dead", "threshold")
"""What a step returns for its batch: the squared error per element, the fraction of concepts active in no row, and
the smallest selected activation."""


class Weights(NamedTuple):
    """Float32, as in `Dictionary`, but for standardised embeddings."""

    encoder: Tensor
    encoder_bias: Tensor
    decoder: Tensor
    decoder_bias: Tensor


class Standardiser(NamedTuple):
    """The input transform for training: `(inputs - mean) @ matrix`."""

    mean: Tensor
    matrix: Tensor
    """Symmetric (dim, dim), or a scalar without whitening."""

    def __call__(self, inputs: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        output = torch.empty_like(inputs, dtype=dtype)
        scale = torch.ones_like(self.mean) if self.matrix.ndim else self.matrix.expand_as(self.mean).contiguous()
        shift = -self.mean * scale
        # Centring comes before rounding, because the mean can be much larger than the variation.
        if inputs.is_cpu:  # In chunks that fit in the cache.
            for chunk, destination in zip(inputs.split(256), output.split(256), strict=True):
                destination.copy_(chunk.to(torch.float32, copy=True).mul_(scale).add_(shift))
        else:
            torch.addcmul(shift, inputs, scale, out=output)
        return output @ self.matrix.to(dtype) if self.matrix.ndim else output


@dataclass
class TrainerState:
    standardiser: Standardiser
    weights: Weights
    first: Weights
    """Adam's running mean of the gradient."""
    second: Weights
    """Adam's running mean of its square."""
    history: Tensor
    """(steps, STEP_METRICS), filled up to `completed_steps`."""
    used: Tensor
    """For each concept, whether it has been active since the last reinitialisation."""
    completed_steps: int = 0

    @classmethod
    def from_weights(cls, standardiser: Standardiser, weights: Weights, steps: int) -> TrainerState:
        """Return the state at step 0 of `steps`, with zero moments."""
        first_moment, second_moment = (Weights(*map(torch.zeros_like, weights)) for _ in range(2))
        history = weights.encoder.new_zeros(steps, len(STEP_METRICS))
        return cls(
            standardiser, weights, first_moment, second_moment, history, torch.zeros_like(weights.encoder_bias).bool()
        )

    def get_weight_and_moments(self, name: str, rows: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor]:
        """Return views of `rows` of the weight `name` and of its two Adam moments."""
        weight, first_moment, second_moment = (
            getattr(group, name)[rows] for group in (self.weights, self.first, self.second)
        )
        return weight, first_moment, second_moment

    def apply_adam(
        self,
        name: str,
        gradient: Tensor,
        learning_rate: float | Tensor,
        completed_steps: Tensor,
        rows: slice = slice(None),
    ) -> None:
        """Apply one Adam update to `rows` of the weight `name`, which has had `completed_steps` updates."""
        weight, first_moment, second_moment = self.get_weight_and_moments(name, rows)
        adam(
            [weight], [gradient], [first_moment], [second_moment], [], [completed_steps.clone()],
            fused=True, amsgrad=False, maximize=False, lr=learning_rate,
            beta1=BETA1, beta2=BETA2, eps=EPSILON, weight_decay=0,
        )  # fmt: skip


def fold_standardiser(weights: Weights, standardiser: Standardiser, space: Space) -> Dictionary:
    """Return the equivalent dictionary for raw embeddings, with thresholds of 0 and unnormalised decoder rows."""
    mean, matrix = standardiser
    inverse_matrix = torch.linalg.inv(matrix.double()).float() if matrix.ndim else 1 / matrix
    multiply_tensors = torch.matmul if matrix.ndim else torch.mul
    encoder, decoder = multiply_tensors(weights.encoder, matrix), multiply_tensors(weights.decoder, inverse_matrix)
    raw_weights = (
        encoder,
        weights.encoder_bias - encoder @ mean,
        decoder,
        multiply_tensors(weights.decoder_bias, inverse_matrix) + mean,
    )
    arrays = {name: tensor.cpu().numpy() for name, tensor in zip(Weights._fields, raw_weights, strict=True)}
    return Dictionary(space, **arrays, threshold=np.zeros(len(encoder), np.float32), top_k=0)
