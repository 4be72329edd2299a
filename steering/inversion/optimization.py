"""Shared parts of both inversions: the objective, the optimiser, and the random views that the encoder takes.

Only the encoder runs on an accelerator: the gradient of resampling is not deterministic on CUDA, and rendering is
cheap.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, cross_entropy, grid_sample

from sae.encoders import Encoder

SEED = 0
EPSILON = 1e-20

_LEARNING_RATE = 0.1
_ORTHOGONAL_WEIGHT = 0.1
"""The weight of the error orthogonal to the residual, relative to that along it. At 1, textures stay nearly white."""
_INVERSE_TEMPERATURE = 16
"""Of the ranking loss: it penalises other scores within about 1/16 of the target's top score."""


@dataclass(frozen=True)
class AugmentedView:
    """One step's random crop and noise, the same for every image. Only changes that are robust to them are learned."""

    grid: Tensor
    noise: Tensor

    @classmethod
    def from_crop(cls, centre: Sequence[float], extent: Sequence[float], tilt: float, noise: Tensor) -> AugmentedView:
        """Return the view at `centre` (x and y from -1 to 1) with `extent` as fractions of the width and height.

        `noise` is (1, 3, side, side), and sets the view's size.
        """
        (x, y), (width, height) = centre, extent
        affine = torch.tensor([[[width, -width * tilt, x], [height * tilt, height, y]]])
        return cls(affine_grid(affine, list(noise.shape), align_corners=False), noise)

    def apply(self, pixels: Tensor) -> Tensor:
        """Return the view of each image in `pixels` (n, 3, height, width)."""
        grid = self.grid.expand(len(pixels), -1, -1, -1)
        return grid_sample(pixels, grid, padding_mode="reflection", align_corners=False) + self.noise


class InversionObjective:
    """Per-row losses for reaching `target_shifts` (n, dim), in the raw embedding and along the `readout` directions."""

    def __init__(self, target_shifts: Tensor, readout: Tensor) -> None:
        self.target_shifts, self._directions, self._target_scores = target_shifts, readout.T, target_shifts @ readout.T

    def compute_embedding_loss(self, shifts: Tensor) -> Tensor:
        """Return the loss of `shifts` in the raw embedding, whose largest components are colour and coarse texture."""
        return _compute_shift_loss(shifts, self.target_shifts)

    def compute_readout_loss(self, shifts: Tensor, ranking_weight: float = 0) -> Tensor:
        """Return the loss of `shifts` in the readout scores, which distinguish a concept from similar ones.

        `ranking_weight` weights a penalty on other scores exceeding the target's top score.
        """
        scores = shifts @ self._directions
        top_score, top_index = self._target_scores.max(1)
        ranking_loss = cross_entropy(
            _INVERSE_TEMPERATURE * scores / top_score[:, None].clamp(min=EPSILON), top_index, reduction="none"
        )
        return _compute_shift_loss(scores, self._target_scores) + ranking_weight * ranking_loss


def embed_to_cpu(encoder: Encoder, pixels: Tensor) -> Tensor:
    return encoder.embed_pixels(pixels.to(encoder.device)).cpu()


def make_optimizer_step(
    tensors: list[Tensor], step_count: int, learning_rate_factor: float = 1.0
) -> Callable[[Tensor], None]:
    """Return a function that takes one Adam step on the sum of its losses. The rate decays in the second half."""
    optimiser = torch.optim.Adam(tensors, learning_rate_factor * _LEARNING_RATE, betas=(0.8, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, 1.7 - 1.4 * step / step_count))

    def take_step(losses: Tensor) -> None:
        optimiser.zero_grad()
        losses.sum().backward(inputs=tensors)
        optimiser.step()
        schedule.step()

    return take_step


def _compute_shift_loss(shifts: Tensor, target_shifts: Tensor) -> Tensor:
    """Return the squared error of `shifts` relative to `target_shifts`, with the orthogonal part down-weighted."""
    squared_norm = target_shifts.square().sum(1).clamp(min=EPSILON)
    parallel_fraction = (shifts * target_shifts).sum(1) / squared_norm
    orthogonal_error = shifts.square().sum(1) / squared_norm - parallel_fraction**2
    return (1 - parallel_fraction) ** 2 + _ORTHOGONAL_WEIGHT * orthogonal_error
