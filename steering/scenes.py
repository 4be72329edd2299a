"""Scenes: the subjects that a decoder steers, as functions of a surface texture."""

from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor

Scene = Callable[[Tensor], Tensor]
"""Maps textures (n, 3, side, side) to images of that shape, differentiably, on the CPU. A texture of 1 is neutral."""


def render_untextured_scene(scene: Scene, size: int) -> Image.Image:
    """Render `scene` with a white texture, as a square image of side `size`."""
    return to_images(scene(torch.ones(1, 3, size, size)))[0]


def to_images(pixels: Tensor) -> list[Image.Image]:
    """Convert `pixels` (n, 3, height, width), clipped to [0, 1], to RGB images."""
    levels = (pixels.detach().float().clamp(0, 1) * 255).round().byte()
    return [Image.fromarray(image_levels) for image_levels in levels.permute(0, 2, 3, 1).cpu().numpy()]
