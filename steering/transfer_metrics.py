"""The five style transfer metrics in the LouvreSAE paper's Appendix C.2. The manual gives the formulas.

Each class takes RGB images, computes in float32, and has `weights`, the SHA-256 of its checkpoint.
"""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import mse_loss

from sae.hub import hash_file
from steering.metric_weights import find_vgg_weights, load_clip, load_vgg_weights
from steering.paper_results import VGG16, VGG19

VGG_SIZE = 224
LPIPS_SIZE = 256
STYLE_LAYERS = (1, 6, 11, 20, 29)
"""relu1_1 to relu5_1, as indices in torchvision's `features`."""
CONTENT_LAYER = 20

_MEAN, _STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


class VggStyle(NamedTuple):
    """Sufficient statistics of a set of works for an image's mean style loss against them."""

    grams: list[Tensor]
    """The mean Gram matrix of each layer."""
    mean_loss: float
    """The works' own mean loss against those."""


class VggLosses:
    def __init__(self, weights_path: Path | None = None, device: str | torch.device = "cpu") -> None:
        from torchvision.models import vgg

        weights_path = find_vgg_weights(weights_path, VGG19, "--vgg19")
        self._layers = vgg.make_layers(vgg.cfgs["E"])[: STYLE_LAYERS[-1] + 1]
        load_vgg_weights(self._layers.named_children(), weights_path, "--vgg19")
        self._layers.to(device).eval()
        self._device, self.weights = device, hash_file(weights_path)

    def compute_style(self, works: Sequence[Image.Image]) -> VggStyle:
        """Return the style statistics of `works`."""
        grams = [self._extract_features(work)[0] for work in works]
        means = [torch.stack(layer).mean(0) for layer in zip(*grams, strict=True)]
        return VggStyle(means, float(np.mean([_compute_gram_loss(work_grams, means) for work_grams in grams])))

    def compute_content(self, image: Image.Image) -> Tensor:
        """Return the activations of `image` at `CONTENT_LAYER`."""
        return self._extract_features(image)[1]

    def compute_losses(self, image: Image.Image, style: VggStyle, content: Tensor) -> tuple[float, float]:
        """Return the style loss of `image`, averaged over the works of `style`, and its loss against `content`."""
        grams, feature_maps = self._extract_features(image)
        return _compute_gram_loss(grams, style.grams) + style.mean_loss, mse_loss(feature_maps, content).item()

    @torch.inference_mode()
    def _extract_features(self, image: Image.Image) -> tuple[list[Tensor], Tensor]:
        feature_maps = ((_to_square_pixels(image, VGG_SIZE) - _MEAN) / _STD).to(self._device)
        activations = {}
        for layer_index, layer in enumerate(self._layers):
            feature_maps = layer(feature_maps)
            if layer_index in STYLE_LAYERS:  # A ReLU's output: the next layer, a convolution, does not write over it.
                activations[layer_index] = feature_maps[0].flatten(1)
        return [rows @ rows.T / rows.numel() for rows in activations.values()], activations[CONTENT_LAYER]


class Lpips:
    def __init__(self, weights_path: Path | None = None, device: str | torch.device = "cpu") -> None:
        # The network inside torchmetrics' metric, which itself cannot be constructed without torchvision's download.
        from torchmetrics.functional.image.lpips import _NoTrainLpips

        weights_path = find_vgg_weights(weights_path, VGG16, "--vgg16")
        self._network = _NoTrainLpips(net="vgg", pnet_rand=True, pretrained=False)
        # torch loads this pre-1.6 format only by unpickling. The file is part of torchmetrics, so it is trusted.
        with (files("torchmetrics.functional.image") / "lpips_models" / "vgg.pth").open("rb") as file:
            self._network.load_state_dict(torch.load(file, map_location="cpu", weights_only=False), strict=False)
        layers = (layer for block in self._network.net.children() for layer in block.named_children())
        load_vgg_weights(layers, weights_path, "--vgg16")
        self._network.to(device)
        self._device, self.weights = device, hash_file(weights_path)

    @torch.inference_mode()
    def compute_distance(self, image: Image.Image, other_image: Image.Image) -> float:
        first_pixels, second_pixels = (
            2 * _to_square_pixels(source_image, LPIPS_SIZE).to(self._device) - 1
            for source_image in (image, other_image)
        )
        return float(self._network(first_pixels, second_pixels).item())


class ClipScores:
    def __init__(self, directory: Path | None = None, device: str | torch.device = "cpu") -> None:
        self._model, self._processor, weights_path = load_clip(directory)
        self._model.to(device).eval()
        self._device, self.weights = device, hash_file(weights_path)

    @torch.inference_mode()
    def compute_cosines(self, image: Image.Image, texts: Sequence[str]) -> list[float]:
        """Return the cosine of `image` with each of `texts`.

        Torchmetrics' CLIPScore is 100 times that, clipped at 0.
        """
        max_length = self._model.config.text_config.max_position_embeddings
        inputs = self._processor(
            text=list(texts), images=image, padding=True, truncation=True, max_length=max_length, return_tensors="pt"
        )
        output = self._model(**inputs.to(self._device))
        return [float(cosine) for cosine in output.text_embeds @ output.image_embeds[0]]


def _to_square_pixels(image: Image.Image, size: int) -> Tensor:
    """Return `image` as (1, 3, size, size) in [0, 1], stretched and not cropped."""
    levels = np.array(image.resize((size, size), Image.Resampling.BILINEAR))
    return torch.from_numpy(levels).permute(2, 0, 1)[None] / 255


def _compute_gram_loss(grams: Sequence[Tensor], other_grams: Sequence[Tensor]) -> float:
    return float(
        np.mean([mse_loss(gram, other_gram).item() for gram, other_gram in zip(grams, other_grams, strict=True)])
    )
