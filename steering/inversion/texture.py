"""Multi-resolution textures for inversion. Unconstrained pixels would reach any embedding as invisible noise."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import interpolate

OPPONENTS_TO_RGB = torch.tensor([[1, 1, 0.5], [1, 0, -0.7], [1, -1, 0.5]])
"""From brightness, red against blue, and magenta against green."""
RGB_TO_OPPONENTS = OPPONENTS_TO_RGB.inverse()

ChannelRates = tuple[float, float, float]
"""A layer's scale factor, and so its relative learning rate, in each of those three channels."""
_ROUGHNESS_WEIGHTS = torch.tensor([0.3, 1, 1])


def blend_layers(layers: Iterable[Tensor], rates: Iterable[ChannelRates], shape: tuple[int, int]) -> Tensor:
    """Return the sum of opponent-colour `layers` (n, 3, rows, columns), coarsest first, as RGB of size `shape`."""
    blended_texture = torch.zeros(1, 3, 1, 1)
    for layer, rate in zip(layers, rates, strict=True):
        blended_texture = (
            interpolate(blended_texture, layer.shape[2:], mode="bilinear") + torch.tensor(rate).view(3, 1, 1) * layer
        )
    return interpolate((OPPONENTS_TO_RGB @ blended_texture.flatten(2)).view_as(blended_texture), shape, mode="bilinear")


def compute_roughness(layers: Iterable[Tensor]) -> Tensor:
    """Return each image's mean square in `layers`, weighted towards hue. As a penalty, it keeps a flat style flat."""
    return sum(((_ROUGHNESS_WEIGHTS * layer.square().mean((2, 3))).sum(1) for layer in layers), torch.zeros(1))
