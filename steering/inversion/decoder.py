"""A decoder for any encoder: optimises a scene's texture, or edits to a photograph, through the encoder itself."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sae.encoders import Encoder
from steering.inversion.photo_optimization import optimize_photograph
from steering.inversion.scene_optimization import get_render_size, optimize_scene
from steering.scenes import Scene, render_untextured_scene, to_images


class InversionDecoder:
    batch_size = 8
    alpha = 0.4

    def __init__(self, encoder: Encoder, typical: np.ndarray | None = None) -> None:
        """`typical` is an average image's embedding. With it, a scene's texture gets more natural colours."""
        self._encoder, self._mean_embedding = encoder, typical
        self.space = encoder.space

    @torch.inference_mode(False)
    def decode(self, scene: Scene, residuals: np.ndarray, readout: np.ndarray) -> list[Image.Image]:
        images = [render_untextured_scene(scene, get_render_size(self._encoder))] * len(residuals)
        mean_embedding = None if self._mean_embedding is None else _to_tensor(self._mean_embedding)
        nonzero_rows = np.flatnonzero(residuals.any(axis=1))
        for start in range(0, len(nonzero_rows), self.batch_size):
            rows = nonzero_rows[start : start + self.batch_size]
            # Rounding depends on the batch size and the optimisation amplifies it, so a short batch is padded.
            batch = _to_tensor(residuals[np.resize(rows, self.batch_size)])
            pixels = optimize_scene(self._encoder, scene, batch, _to_tensor(readout), mean_embedding)
            for row, image in zip(rows, to_images(pixels), strict=False):
                images[row] = image
        return images

    @torch.inference_mode(False)
    def stylize(
        self,
        image: Image.Image,
        residual: np.ndarray,
        readout: np.ndarray,
        report: Callable[[float], None] = lambda fraction: None,
    ) -> Image.Image:
        if not residual.any():
            return image.copy()
        return to_images(optimize_photograph(self._encoder, image, _to_tensor(residual), _to_tensor(readout), report))[
            0
        ]


def _to_tensor(array: np.ndarray) -> Tensor:
    return torch.as_tensor(array, dtype=torch.float32)
