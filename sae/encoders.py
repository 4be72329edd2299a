"""The encoder protocol and its implementation: pixels to embeddings, through transformers, timm or open_clip."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sae.backbones import BACKBONES, Backbone
from sae.errors import LouvreError, ModelUnavailableError, summarize_error
from sae.hub import download_model, identify_weights
from sae.imaging.resizing import resize_for_encoder
from sae.ops.cpu_kernels import use_fast_kernels
from sae.ops.devices import find_device, get_fast_dtype
from sae.space import EncoderSpec, Precision, Space

_ERROR_HINT = "Check the name, --library and the connection, or give --encoder a local directory."


class Encoder(Protocol):
    """A model that maps images to embeddings in `space`."""

    space: Space
    device: torch.device
    any_size: bool
    """Whether `embed_pixels` also takes squares of other sizes than `space.size`."""

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """Map `pixels` (n, 3, side, side) in [0, 1] to float32 embeddings (n, dim), differentiably."""
        ...

    def embed_regions(self, pixels: Tensor) -> Sequence[Tensor]:
        """Return feature maps (n, channels, rows, columns) whose concatenated spatial means are the embedding.

        The result is empty if the embedding is not such a mean.
        """
        ...


class PretrainedEncoder:
    """A pretrained vision model, with its pixel normalisation and a fixed precision."""

    def __init__(self, spec: EncoderSpec, device: str | torch.device = "auto") -> None:
        self.device = find_device(device)
        precision: Precision = "bfloat16" if get_fast_dtype(self.device) == torch.bfloat16 else "float32"
        if spec.precision != "auto":
            precision = spec.precision
        self._dtype: torch.dtype = getattr(torch, precision)
        model_directory = download_model(
            spec.model, spec.subfolder, spec.revision, spec.library, error_hint=_ERROR_HINT
        )
        try:
            self._backbone: Backbone = BACKBONES[spec.library](model_directory / spec.subfolder, spec.layers)
            self._backbone.to(self.device, self._dtype).eval().requires_grad_(False)
            self._mean, self._std = (
                torch.tensor(channel_statistics, device=self.device).view(3, 1, 1)
                for channel_statistics in (self._backbone.mean, self._backbone.std)
            )
            size = self._backbone.size
            dim = self.embed_pixels(torch.zeros(1, 3, size, size)).shape[1]
        except LouvreError:
            raise
        except Exception as error:  # Each of the three libraries raises different exception types.
            cause = summarize_error(error)
            raise ModelUnavailableError(
                f"{spec.library} could not load {spec.model} ({cause}). {_ERROR_HINT}"
            ) from error
        self.any_size = self._backbone.any_size
        self.space = Space(
            model=str(model_directory.resolve()) if Path(spec.model).expanduser().is_dir() else spec.model,
            dim=dim,
            library=spec.library,
            subfolder=spec.subfolder,
            revision=model_directory.name if model_directory.parent.name == "snapshots" else None,
            weights=identify_weights(model_directory, spec),
            layers=spec.layers,
            pooling="mean patch token" if spec.layers else "model output",
            size=size,
            resize=self._backbone.resize if spec.resize == "auto" else spec.resize,
            precision=precision,
        )

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        return self._backbone(self._normalise_pixels(pixels)).float()

    def embed_regions(self, pixels: Tensor) -> Sequence[Tensor]:
        return (
            [layer.float() for layer in self._backbone.compute_feature_maps(self._normalise_pixels(pixels))]
            if self._is_mean_pooled
            else []
        )

    def _normalise_pixels(self, pixels: Tensor) -> Tensor:
        return ((pixels.to(self.device) - self._mean) / self._std).to(self._dtype)

    @cached_property
    def _is_mean_pooled(self) -> bool:
        """Whether the embedding is the mean of the last feature map: true for a ResNet, false for a ConvNeXt.

        No configuration records this, so it is tested on a random image.
        """
        if self.space.layers:
            return True
        noise = torch.rand(1, 3, self.space.size, self.space.size, generator=torch.Generator().manual_seed(0))
        feature_maps, embedding = (
            self._backbone.compute_feature_maps(self._normalise_pixels(noise)),
            self.embed_pixels(noise),
        )
        if not feature_maps or feature_maps[0].ndim != 4 or feature_maps[0].shape[1] != self.space.dim:
            return False
        tolerance = max(torch.finfo(self._dtype).eps, 1e-5)
        return bool((feature_maps[0].float().mean((2, 3)) - embedding).norm() <= tolerance * embedding.norm())


def to_pixels(encoder: Encoder, images: Sequence[Image.Image]) -> Tensor:
    """Return the input of `embed_pixels` for `images`, each resized to a square by the space's resize rule."""
    return _to_device_pixels(encoder, stack_squares(encoder, images))


def stack_squares(encoder: Encoder, images: Sequence[Image.Image]) -> Tensor:
    """Return `images` as uint8 (n, side, side, 3): a quarter of float32's bytes, pinned for a fast copy to CUDA."""
    size = encoder.space.size
    square_images = torch.empty(
        (len(images), size, size, 3), dtype=torch.uint8, pin_memory=encoder.device.type == "cuda"
    )
    for destination, image in zip(square_images.numpy(), images, strict=True):
        destination[:] = resize_for_encoder(image, encoder.space)
    return square_images


def _to_device_pixels(encoder: Encoder, square_images: Tensor) -> Tensor:
    return square_images.to(encoder.device, non_blocking=square_images.is_pinned()).permute(0, 3, 1, 2) / 255


def get_batch_size(encoder: Encoder) -> int:
    """Return the batch size for `encoder`. A CPU is fastest while a batch's activations fit in its cache."""
    return 4 if encoder.device.type == "cpu" else 64


def embed_batch(encoder: Encoder, square_images: Tensor) -> np.ndarray:
    """Return the float32 embeddings (n, dim) of `square_images`, the output of `stack_squares`."""
    if not len(square_images):
        return np.empty((0, encoder.space.dim), dtype=np.float32)
    with torch.inference_mode(), use_fast_kernels(encoder.device):
        return encoder.embed_pixels(_to_device_pixels(encoder, square_images)).cpu().numpy()


def embed_images(encoder: Encoder, images: Sequence[Image.Image]) -> np.ndarray:
    """Return the float32 embeddings (n, dim) of RGB `images`, as `sae.images.read_image` returns them."""
    batch_size = get_batch_size(encoder)
    batches = (
        stack_squares(encoder, images[start : start + batch_size]) for start in range(0, len(images) or 1, batch_size)
    )
    return np.concatenate([embed_batch(encoder, square_images) for square_images in batches])


@contextmanager
def open_model_thread_pool(thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool of `thread_count` threads, in each of which torch is single-threaded.

    Concurrent batches need no synchronisation, and their results do not depend on the number of cores.
    """
    original_thread_count = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(thread_count, initializer=_limit_torch_to_one_thread) as pool:
            yield pool
    finally:
        torch.set_num_threads(original_thread_count)


def _limit_torch_to_one_thread() -> None:
    torch.get_num_threads()  # A thread's first call initialises its count, overriding an earlier setting.
    torch.set_num_threads(1)
