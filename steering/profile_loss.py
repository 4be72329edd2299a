"""The distance from a batch of images' aesthetic profile to a target profile, as a loss for any training loop."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor, nn

from sae.dictionary import Dictionary
from sae.encoders import Encoder
from sae.errors import UserError
from sae.imaging.resizing import compute_crop_box, get_resampling
from sae.space import Space


class ProfileLoss(nn.Module):
    """|profile - target|² / |target|², which is 0 at the target and 1 for images with no active concept.

    The profile is the running mean of the codes of the batch and of about `memory` earlier images. As in batch
    normalisation, the running statistics are updated only in training mode, and `state_dict` contains them.
    """

    target: Tensor
    concept_indices: Tensor
    weight: Tensor
    bias: Tensor
    threshold: Tensor
    total: Tensor
    seen: Tensor

    def __init__(
        self,
        encoder: Encoder,
        dictionary: Dictionary,
        target: ArrayLike,
        concepts: ArrayLike | None = None,
        memory: int = 32,
    ) -> None:
        """`target` has a mean code for every concept of `dictionary`.

        If `concepts` is given, only those enter the loss.
        """
        super().__init__()
        if encoder.space.id != dictionary.space.id:
            raise UserError(f"The dictionary is for {dictionary.space}, not {encoder.space}. Give its own encoder.")
        target_codes = np.asarray(target, np.float32)
        if (
            target_codes.shape != (dictionary.concept_count,)
            or not (np.isfinite(target_codes) & (target_codes >= 0)).all()
        ):
            raise UserError(f"A target is {dictionary.concept_count:,} mean codes, none negative. Give one a concept.")
        concept_indices = (
            np.arange(len(target_codes)) if concepts is None else np.unique(np.asarray(concepts, np.int64))
        )
        if not np.isin(concept_indices, np.arange(len(target_codes))).all():
            raise UserError(f"The dictionary's concepts are numbered 0 to {len(target_codes) - 1}. Give only those.")
        if not target_codes[concept_indices].any():
            raise UserError("The target shows none of the concepts that count. Give another target, or all concepts.")
        if memory < 0:
            raise UserError(f"The loss's memory must be a number of images, 0 or more, not {memory}.")
        self._encoder, self._top_k, self._memory = encoder, min(dictionary.top_k, len(target_codes)), memory
        constant_buffers = {
            "weight": dictionary.encoder,
            "bias": dictionary.encoder_bias,
            "threshold": dictionary.threshold,
        }
        for name, array in (constant_buffers | {"target": target_codes, "concept_indices": concept_indices}).items():
            self.register_buffer(name, torch.tensor(array, device=encoder.device), persistent=False)
        self.register_buffer("total", torch.zeros(len(concept_indices), device=encoder.device))
        self.register_buffer("seen", torch.zeros((), device=encoder.device))

    def compute_codes(self, pixels: Tensor) -> Tensor:
        """Return the codes (n, concepts) that `pixels` (n, 3, height, width) in [0, 1] would have as saved image files.

        A code below its threshold has no gradient, so it uses its pre-activation's, scaled by about the fraction of the
        target's images in which the concept is active. In total, an image's inactive concepts then have the same weight
        as its active ones, for any dictionary size.
        """
        if pixels.ndim != 4 or pixels.shape[1] != 3 or not len(pixels) or not pixels.is_floating_point():
            raise UserError(f"Expected floats of shape (n, 3, height, width), got {pixels.dtype} {list(pixels.shape)}.")
        with torch.autocast(self.weight.device.type, enabled=False):
            square_images = preprocess_pixels(pixels.to(self.weight.device, torch.float32), self._encoder.space)
            scores = nn.functional.linear(self._encoder.embed_pixels(square_images), self.weight, self.bias)
        is_active = scores > self.threshold
        if self._top_k:
            top_indices = scores.masked_fill(~is_active, -torch.inf).topk(self._top_k).indices
            is_active &= torch.zeros_like(is_active).scatter(1, top_indices, True)
        gradient_scales = is_active.sum(1, keepdim=True).clamp(min=1) * self.target / self.target.sum()
        return _apply_straight_through(
            scores * is_active, scores * torch.where(is_active, 1, gradient_scales.clamp(max=1))
        )

    def forward(self, pixels: Tensor) -> Tensor:
        return self.compute_distance(self.compute_codes(pixels))

    def compute_distance(self, codes: Tensor) -> Tensor:
        """Return the loss for `codes`, the output of `compute_codes`.

        A small batch's mean is far from the target even if the profile is correct, and minimising that distance
        collapses the images' diversity. So each image's gradient uses the leave-one-out error of the other images.
        """
        codes, target = codes[:, self.concept_indices], self.target[self.concept_indices]
        detached_codes, scale = codes.detach(), target.square().sum()
        decay = self._memory / (self._memory + len(detached_codes))
        code_sums, image_count = decay * self.total + detached_codes.sum(0), decay * self.seen + len(detached_codes)
        other_count = image_count - 1
        excess_codes = ((code_sums - detached_codes) - other_count * target) / other_count.clamp(min=1e-6)
        if self.training and code_sums.isfinite().all():
            self.total, self.seen = code_sums, image_count
        return (
            _apply_straight_through(
                (code_sums / image_count - target).square().sum(), 2 * (excess_codes * codes).sum(1).mean()
            )
            / scale
        )


def preprocess_pixels(pixels: Tensor, space: Space) -> Tensor:
    """Return, differentiably, what `sae.encoders.to_pixels` returns for `pixels` saved as 8-bit files."""
    shape = pixels.shape[2:]
    row_weights, column_weights = (
        _build_resampling_matrix(length, min(shape), space).to(pixels.device) for length in shape
    )
    return _quantize_to_8_bits(row_weights.T @ _quantize_to_8_bits(_quantize_to_8_bits(pixels) @ column_weights))


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _build_resampling_matrix(length: int, side: int, space: Space) -> Tensor:
    """Return Pillow's weights (length, size) for resizing the central `side` of `length` pixels."""
    left, _, right, _ = compute_crop_box((length, side), space)
    identity = Image.fromarray(np.eye(length, dtype=np.float32))
    weights = identity.resize((space.size, length), get_resampling(space), (left, 0, right, length))
    return torch.from_numpy(np.array(weights))


def _quantize_to_8_bits(pixels: Tensor) -> Tensor:
    """Clamp and round `pixels` to 8 bits. The gradient passes through for values in [0, 1], inclusive."""
    clamped_pixels = pixels.clamp(0, 1)
    return _apply_straight_through((clamped_pixels * 255).round() / 255, pixels * (pixels == clamped_pixels))


def _apply_straight_through(forward_value: Tensor, surrogate: Tensor) -> Tensor:
    """Return `forward_value`, with the gradient of `surrogate`."""
    return forward_value.detach() + (surrogate - surrogate.detach())
