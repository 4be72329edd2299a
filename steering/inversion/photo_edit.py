"""The edits that inversion can apply to a photograph: palette, detail, a slight warp, and an added texture.

None of these can move or replace an object, which preserves the content. All are defined relative to the image size, so
edits optimised on a small copy apply at any size.
"""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample, interpolate

from steering.inversion.texture import OPPONENTS_TO_RGB, RGB_TO_OPPONENTS, ChannelRates, blend_layers, compute_roughness

# Resolutions are in cells along the side of a square of the image's area.
_TEXTURE_RATES: dict[int, ChannelRates] = {
    28: (0.03, 0.02, 0.012),
    56: (0.06, 0.03, 0.018),
    112: (0.08, 0.022, 0.012),
    224: (0.04, 0.004, 0.002),
}
_FINE_RESOLUTION, _COARSE_RESOLUTION = 148, 44
"""The resolutions that split the photograph's detail into two frequency bands."""
_DETAIL_RESOLUTION, _WARP_RESOLUTION, _EDGE_RESOLUTION = 10, 42, 84

_TONES = (0, 0.25, 0.5, 0.75, 1)
"""The brightness levels that each have a separate tint."""
_HUE_SCALE = 6
_IDENTITY_HUES = torch.eye(4 + len(_TONES))[2:4] / _HUE_SCALE
"""The palette coefficients that reproduce the photograph's two hue channels."""
_PALETTE_RATES = torch.tensor([[0.03], [0.035], [0.02]])
_SATURATION_COSTS = torch.tensor([10.0, 150.0])
"""Penalties on added red-blue and magenta-green colour, which appears as an artefact. Desaturation has no penalty."""
_EXPOSURE_COST, _ROUGHNESS_COST = 1.0, 0.04
_WARP_RATE = 0.0045
_MIN_EDGE_CORRELATION, _MIN_EDGE_CONTRAST = 0.8, 0.7
"""The correlation and the relative contrast of a region's edges below which the edge loss is positive."""


def _compute_grid_shape(aspect: float, resolution: int) -> tuple[int, int]:
    return max(2, round(resolution / math.sqrt(aspect))), max(2, round(resolution * math.sqrt(aspect)))


class EditParameters:
    """The optimised parameters. At zero they leave a photograph unchanged."""

    def __init__(self, aspect: float) -> None:
        self.palette = torch.zeros(3, 4 + len(_TONES))
        self.detail = torch.zeros(1, 2, 1, 1)
        self.local_detail = torch.zeros(1, 2, *_compute_grid_shape(aspect, _DETAIL_RESOLUTION))
        self.warp = torch.zeros(1, 2, *_compute_grid_shape(aspect, _WARP_RESOLUTION))
        self.texture_layers = [
            torch.zeros(1, 3, *_compute_grid_shape(aspect, resolution)) for resolution in _TEXTURE_RATES
        ]
        self.tensors = [self.palette, self.detail, self.local_detail, self.warp, *self.texture_layers]
        for tensor in self.tensors:
            tensor.requires_grad_()


class PhotoEditor:
    """A photograph, decomposed so that `EditParameters` apply to it differentiably."""

    def __init__(self, image: Image.Image) -> None:
        self.photograph = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].contiguous() / 255
        self.aspect, self._shape = image.width / image.height, (image.height, image.width)
        blurred_pixels, self._base = self._blur_photograph(_FINE_RESOLUTION), self._blur_photograph(_COARSE_RESOLUTION)
        self._fine, self._coarse = self.photograph - blurred_pixels, blurred_pixels - self._base
        # A new colour is a linear function of the old one, plus a tint for each brightness.
        brightness, *hues = RGB_TO_OPPONENTS @ blurred_pixels[0].flatten(1)
        tones = (0.7 * torch.exp(-(((brightness - tone) / 0.2) ** 2)) for tone in _TONES)
        linear_features = (
            torch.ones_like(brightness),
            2 * (brightness - brightness.mean()),
            *(_HUE_SCALE * hue for hue in hues),
        )
        self._colours = torch.stack([*linear_features, *tones])
        self._colour_moments = self._colours @ self._colours.T / len(brightness)
        self._positions = affine_grid(torch.eye(2, 3)[None], list(self.photograph.shape), align_corners=False)
        self._edges = self._compute_gradients(self.photograph)
        self._contrast = _pool_regions(self._edges.square()) + 1e-5

    def apply_edits(self, parameters: EditParameters) -> Tensor:
        """Return the photograph (1, 3, height, width) edited by `parameters`. Values may be outside [0, 1]."""
        fine_gain, coarse_gain = self._upsample_field(((parameters.detail + parameters.local_detail) / 4).tanh()).split(
            1, dim=1
        )
        recolouring = OPPONENTS_TO_RGB @ (_PALETTE_RATES * parameters.palette) @ self._colours
        pixels = (
            self.photograph
            + fine_gain * self._fine
            + 0.3 * coarse_gain * self._coarse
            + recolouring.view_as(self._base)
        )
        warp_scale = _WARP_RATE * torch.tensor([self.aspect**-0.5, self.aspect**0.5]).view(2, 1, 1)
        positions = self._positions + self._upsample_field(warp_scale * parameters.warp).permute(0, 2, 3, 1)
        pixels = grid_sample(pixels, positions, padding_mode="border", align_corners=False)
        return pixels + blend_layers(parameters.texture_layers, _TEXTURE_RATES.values(), self._shape)

    def compute_edge_loss(self, pixels: Tensor) -> Tensor:
        """Return how much of the photograph's edges `pixels` loses.

        Regions without edges, such as sky, are free to change.
        """
        edges = self._compute_gradients(pixels)
        edge_products = _pool_regions(edges * self._edges)
        edge_correlation = edge_products / ((_pool_regions(edges.square()) + 1e-4) * self._contrast).sqrt()
        region_losses = (_MIN_EDGE_CORRELATION - edge_correlation).relu() ** 2 + (
            _MIN_EDGE_CONTRAST - edge_products / self._contrast
        ).relu() ** 2
        return (region_losses * self._contrast.sqrt()).sum() / self._contrast.sqrt().sum()

    def compute_edit_penalty(self, parameters: EditParameters) -> Tensor:
        """Return a penalty on colour casts, exposure changes and speckle, so that they remain only if the style needs
        them.
        """
        hues = _IDENTITY_HUES + (_PALETTE_RATES * parameters.palette)[1:]
        added_saturation = (self._compute_saturation(hues) - self._compute_saturation(_IDENTITY_HUES)).relu()
        exposure = _PALETTE_RATES[0] * parameters.palette[0] @ self._colour_moments[0]
        return (
            _SATURATION_COSTS @ added_saturation**2
            + _EXPOSURE_COST * exposure**2
            + _ROUGHNESS_COST * compute_roughness(parameters.texture_layers[-2:])
        )

    def _compute_saturation(self, hues: Tensor) -> Tensor:
        return ((hues @ self._colour_moments * hues).sum(1) + 1e-4).sqrt()

    def _upsample_field(self, field: Tensor) -> Tensor:
        return interpolate(field, self._shape, mode="bilinear")

    def _downsample_pixels(self, pixels: Tensor, resolution: int) -> Tensor:
        return interpolate(pixels, _compute_grid_shape(self.aspect, resolution), mode="bilinear", antialias=True)

    def _blur_photograph(self, resolution: int) -> Tensor:
        return interpolate(self._downsample_pixels(self.photograph, resolution), self._shape, mode="bicubic")

    def _compute_gradients(self, pixels: Tensor) -> Tensor:
        grey_levels = self._downsample_pixels(pixels.mean(1, keepdim=True), _EDGE_RESOLUTION)
        return torch.cat(
            [
                grey_levels[..., 1:, 1:] - grey_levels[..., :-1, :-1],
                grey_levels[..., 1:, :-1] - grey_levels[..., :-1, 1:],
            ],
            dim=1,
        )


def _pool_regions(feature_maps: Tensor) -> Tensor:
    return avg_pool2d(feature_maps.sum(1, keepdim=True), 8, stride=4, padding=4)
