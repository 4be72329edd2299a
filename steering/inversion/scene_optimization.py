"""Inversion on a scene: optimise a surface texture that moves its embedding along a residual."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sae.encoders import Encoder
from steering.inversion.optimization import SEED, AugmentedView, InversionObjective, embed_to_cpu, make_optimizer_step
from steering.inversion.texture import RGB_TO_OPPONENTS, ChannelRates, blend_layers, compute_roughness
from steering.scenes import Scene

_GAIN = 6.0
"""The factor on the residual. A concept's activation is small relative to the shift that any texture causes."""
_LAYER_RATES: dict[int, ChannelRates] = {
    1: (0.8, 0.6, 0.4),
    7: (0.1, 0.15, 0.08),
    14: (0.5, 0.2, 0.1),
    28: (1.0, 0.3, 0.15),
    56: (1.2, 0.2, 0.1),
    112: (0.8, 0.1, 0.05),
    224: (0.3, 0.02, 0.02),
}
"""By each layer's side. The low rates for local hue prevent rainbow artefacts."""
_LAYER_AREAS = [side**2 for side in _LAYER_RATES]
_COLOUR_COSTS, _COLOUR_SCALES = torch.tensor([0.5, 0.0, 0.007]), torch.tensor([1, 1, 0.04])
"""Mean colour penalties. Without them, optimisation turns ochre into acid yellow, and brown into purple or black.

Past a slight tint the penalty saturates, so that a green or magenta concept can still be rendered.
"""
_ROUGHNESS_COST = 0.05
_NOISE_STD = 0.02


@dataclass(frozen=True)
class _Stage:
    steps: int
    side: int
    """The side of the encoder's views, in pixels."""
    min_crop_fraction: float
    readout_weight: float
    """The weight of the readout loss. The embedding loss has the remainder."""
    ranking_weight: float = 0

    def sample_view(self, generator: torch.Generator) -> AugmentedView:
        zoom, x_position, y_position, rotation = torch.rand(4, generator=generator).tolist()
        crop = self.min_crop_fraction + (1 - self.min_crop_fraction) * zoom
        # Even a full view is shifted, so that the texture cannot align with the encoder's patch grid.
        max_offset = 0.06 + 0.7 * (1 - crop)
        centre = (2 * x_position - 1) * max_offset, (2 * y_position - 1) * max_offset
        noise = _NOISE_STD * torch.randn(1, 3, self.side, self.side, generator=generator)
        return AugmentedView.from_crop(
            centre, (crop, crop), (rotation - 0.5) * 0.3 * (1 - self.min_crop_fraction), noise
        )


def get_render_size(encoder: Encoder) -> int:
    """Return the side, in pixels, at which scenes are rendered for `encoder`."""
    return max(encoder.space.size, *_LAYER_RATES)


def optimize_scene(
    encoder: Encoder, scene: Scene, residuals: Tensor, readout: Tensor, mean_embedding: Tensor | None
) -> Tensor:
    """Return an image of `scene` for each of `residuals`. `mean_embedding` is that of an average image, if known."""
    side, size = encoder.space.size, get_render_size(encoder)
    # Half-size views cost a quarter as much, and find the overall style. Full views then isolate the concept.
    coarse_stage = _Stage(36, side // 2, 0.5, 0.2) if encoder.any_size else _Stage(36, side, 0.7, 0.2)
    stages = (coarse_stage, _Stage(6, side, 1.0, 0.8, ranking_weight=0.06))
    objective = InversionObjective(_GAIN * residuals, readout)
    untextured_scene = scene(torch.ones(1, 3, size, size))
    # One tensor per image: within a shared tensor, Adam's rounding would depend on the position.
    parameters = [torch.zeros(3, sum(_LAYER_AREAS), requires_grad=True) for _ in residuals]
    take_step = make_optimizer_step(parameters, sum(stage.steps for stage in stages))
    generator = torch.Generator().manual_seed(SEED)
    for stage in stages:
        views = [stage.sample_view(generator) for _ in range(stage.steps)]
        # A crop moves the embedding too, so each step measures from the same view of the plain scene.
        base_embeddings = embed_to_cpu(encoder, torch.cat([view.apply(untextured_scene) for view in views]))
        for view, base_embedding in zip(views, base_embeddings, strict=True):
            layers = _split_layers(parameters)
            texture = _render_texture(layers, min(size, stage.side * 5 // 4))
            shifts = embed_to_cpu(encoder, view.apply(scene(texture))) - base_embedding
            embedding_loss = objective.compute_embedding_loss(
                shifts
                if mean_embedding is None
                else shifts - _compute_mean_offset(objective.target_shifts, mean_embedding - base_embedding)
            )
            loss = torch.lerp(
                embedding_loss, objective.compute_readout_loss(shifts, stage.ranking_weight), stage.readout_weight
            )
            colour = (texture.mean((2, 3))[:, None] - 0.5).mul(RGB_TO_OPPONENTS).sum(2)
            take_step(
                loss
                + (_COLOUR_COSTS * (colour / _COLOUR_SCALES).square().log1p()).sum(1)
                + _ROUGHNESS_COST * compute_roughness(layers[-3:])
            )
    return scene(_render_texture(_split_layers(parameters), size))


def _compute_mean_offset(target_shifts: Tensor, shift_to_mean: Tensor) -> Tensor:
    """Return the shift towards the mean embedding, relative to which concepts are defined.

    An untextured white scene is far from that mean; measured from it, the texture takes the colours of real images. The
    shift is scaled down for small `target_shifts`.
    """
    return (2 * target_shifts.norm(dim=1, keepdim=True) / shift_to_mean.norm()).clamp(max=1) * shift_to_mean


def _split_layers(parameters: list[Tensor]) -> list[Tensor]:
    flat_layers = torch.stack(parameters).split(_LAYER_AREAS, 2)
    return [layer.unflatten(2, (side, side)) for layer, side in zip(flat_layers, _LAYER_RATES, strict=True)]


def _render_texture(layers: list[Tensor], size: int) -> Tensor:
    """Return the RGB texture of `layers`. At zero it is mid-grey, so it darkens and lightens equally, up to white."""
    return 1.15 * blend_layers(layers, _LAYER_RATES.values(), (size, size)).sigmoid()
