"""The white sphere: a subject without style, on which a concept's effect is visible."""

import math
from functools import cache
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import grid_sample, normalize

from steering.scenes import render_untextured_scene

_RADIUS = 0.88
"""As a fraction of half the image's side."""
_LIGHT_DIRECTION = (-0.45, -0.55, 0.70)
"""With x to the right, y down and z towards the viewer."""
_WRAP = 0.97
"""The texture is foreshortened towards the rim. At 1, as on a true sphere, the compression is unbounded."""


class _ShadingMaps(NamedTuple):
    """The shading terms of each pixel."""

    coverage: Tensor
    ground: Tensor
    light: Tensor
    gloss: Tensor
    texture_coordinates: Tensor


def render_white_sphere(size: int) -> Image.Image:
    """Render a white sphere of side `size`, lit from the upper left, with a shadow on a neutral grey ground."""
    return render_untextured_scene(render_sphere, size)


def render_sphere(texture: Tensor) -> Tensor:
    """The sphere as a `Scene`. `texture` changes only its surface, not its outline, the lighting or the ground."""
    maps = _compute_shading_maps(texture.shape[-1])
    positions = maps.texture_coordinates.expand(len(texture), -1, -1, -1)
    diffuse_colour = maps.light * grid_sample(texture, positions, padding_mode="border", align_corners=False)
    # Diffuse shading is invisible on a dark texture, but a specular highlight is visible.
    surface = diffuse_colour + (1 - diffuse_colour) * maps.gloss
    return torch.lerp(maps.ground, surface, maps.coverage)


@cache
@torch.inference_mode(False)  # The cached tensors must be usable in a later backward pass.
def _compute_shading_maps(size: int) -> _ShadingMaps:
    coordinates = ((torch.arange(size) + 0.5) * 2 / size - 1) / _RADIUS
    x, y = torch.meshgrid(coordinates, coordinates, indexing="xy")
    distance = torch.hypot(x, y)
    radius = distance.clamp(1e-6, 1)
    z = (1 - radius**2).sqrt()
    normals = torch.stack([x, y, z], dim=-1)
    light_direction = normalize(torch.tensor(_LIGHT_DIRECTION), dim=0)
    specular_cosine = (normals @ normalize(light_direction + torch.tensor([0, 0, 1]), dim=0)).clamp(0, 1)
    bounce_light = 0.1 * y.clamp(min=0) * (1 - z)
    shadow = torch.exp(-(((x - 0.25) / 0.75) ** 2) - ((y - 0.97) / 0.13) ** 2)
    arc = torch.asin(radius * _WRAP) / math.asin(_WRAP)
    return _ShadingMaps(
        coverage=((1 - distance) * _RADIUS * size / 2 + 0.5).clamp(0, 1),
        ground=(0.52 + 0.05 * y) * (1 - 0.7 * shadow),
        light=0.2 + 0.79 * ((normals @ light_direction + 0.15) / 1.15).clamp(0, 1) + bounce_light,
        gloss=0.35 * specular_cosine**60 + 0.18 * specular_cosine**8,
        texture_coordinates=normals[None, ..., :2] * (arc / radius)[..., None],
    )
