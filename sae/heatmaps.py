"""Spatial maps of a concept's pre-activation over an image.

The pre-activation is linear in the embedding. If the embedding is a mean over patches, the pre-activation is the mean
of the same linear function of each patch, and those values are an exact map. For other encoders the map is estimated by
occlusion: from the decrease in the pre-activation when each cell of the image is masked.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sae.dictionary import Dictionary
from sae.encoders import Encoder, to_pixels
from sae.errors import UserError
from sae.ops.cpu_kernels import use_fast_kernels

OCCLUSION_GRID_SIZE = 5


@dataclass(frozen=True)
class HeatMaps:
    values: np.ndarray
    """(concepts, rows, columns), over the encoder's input. Each map's mean is its concept's pre-activation."""
    exact: bool
    """Whether the values are the per-patch terms of that mean, rather than estimates."""
    stretched: bool = False
    """Whether the maps cover the whole image, stretched to a square, rather than its centre square."""


def compute_heat_maps(
    encoder: Encoder, dictionary: Dictionary, image: Image.Image, concepts: Sequence[int]
) -> HeatMaps:
    """Return the heat map of each of `concepts` over `image`. `dictionary` must be in the space of `encoder`."""
    if encoder.space.id != dictionary.space.id:
        raise UserError(f"The dictionary was trained on {dictionary.space}, not {encoder.space}. Use its own encoder.")
    with torch.inference_mode(), use_fast_kernels(encoder.device):  # The same rounding as in `embed_batch`.
        pixels = to_pixels(encoder, [image])
        regions = encoder.embed_regions(pixels)
        layers = [layer[0].cpu().numpy() for layer in regions or [_estimate_map_by_occlusion(encoder, pixels)]]
    weights = np.split(dictionary.encoder[list(concepts)], np.cumsum([len(layer) for layer in layers])[:-1], axis=1)
    grid_size = max(layer.shape[-1] for layer in layers)
    heat_values = sum(
        _upsample_maps(np.tensordot(layer_weights, layer, 1), grid_size)
        for layer_weights, layer in zip(weights, layers, strict=True)
    )
    heat_values = heat_values + dictionary.encoder_bias[list(concepts), None, None]
    return HeatMaps(heat_values, exact=bool(regions), stretched=encoder.space.is_stretched)


def _upsample_maps(maps: np.ndarray, grid_size: int) -> np.ndarray:
    """Resample `maps` to a finer grid of side `grid_size` by cell overlap, which preserves each map's mean."""
    source_size = maps.shape[-1]
    overlap = (
        np.eye(source_size, dtype=np.float32)
        .repeat(grid_size, axis=0)
        .reshape(grid_size, source_size, source_size)
        .mean(axis=1)
    )
    return overlap @ maps @ overlap.T


def _estimate_map_by_occlusion(encoder: Encoder, pixels: Tensor) -> Tensor:
    """Return the cell embeddings (1, dim, rows, columns) implied by occlusion, assuming that they are mean-pooled."""
    image_size, cell_count = pixels.shape[-1], OCCLUSION_GRID_SIZE**2
    band_index = torch.arange(image_size, device=pixels.device) * OCCLUSION_GRID_SIZE // image_size
    cell_index = band_index[:, None] * OCCLUSION_GRID_SIZE + band_index
    masks = cell_index == torch.arange(cell_count, device=pixels.device).view(-1, 1, 1, 1)
    occluded_pixels = torch.where(masks, pixels.mean((2, 3), keepdim=True), pixels)
    occluded_embeddings = torch.cat(
        [encoder.embed_pixels(batch) for batch in occluded_pixels.split(OCCLUSION_GRID_SIZE)]
    )
    cell_embeddings = encoder.embed_pixels(pixels) + cell_count * (occluded_embeddings.mean(0) - occluded_embeddings)
    return cell_embeddings.T.reshape(1, -1, OCCLUSION_GRID_SIZE, OCCLUSION_GRID_SIZE)
