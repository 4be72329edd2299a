"""The paper's decoder: Kandinsky 2.2 generates an image from a CLIP image embedding."""

import hashlib
import math
from typing import Any

import numpy as np
import torch
from diffusers import UNet2DConditionModel, VQModel
from PIL import Image
from transformers.image_utils import OPENAI_CLIP_MEAN

from sae.encoders import Encoder, embed_images
from sae.errors import LouvreError, ModelUnavailableError, UserError, summarize_error
from sae.hub import download_model
from sae.space import Space
from steering.device_memory import move_to_device
from steering.kandinsky_sampler import SIZE_MULTIPLE, KandinskySampler, ProgressCallback
from steering.paper_results import KANDINSKY, KANDINSKY_ENCODER, KANDINSKY_REVISION
from steering.scenes import Scene, render_untextured_scene, to_images

ENCODER_SHA256 = "657723e09f46a7c3957df651601029f66b1748afb12b419816330f16ed45d64d"
"""The published checksum of its encoder's weight file, which identifies a copy under another name."""
SIZE = 512
"""A prototype's side in pixels. Other images are generated with about the same area."""
STEPS = 50
PROTOTYPE_STEPS = 25
"""Half of `STEPS`, since a dictionary has thousands of prototypes."""
IMG2IMG_STRENGTH = 0.3
"""The fraction of the steps that runs with `keep_layout`: diffusers' default `strength`."""

_ERROR_HINT = "Check the connection, or use --decoder inversion."
_MEMORY_HINT = "Use a larger GPU, --device cpu or --decoder inversion."


class KandinskyDecoder:
    """Generates from the steered embedding alone, as in the paper; with `keep_layout`, also from the noised image."""

    alpha = 2.0

    def __init__(self, encoder: Encoder, keep_layout: bool = False) -> None:
        _check_space(encoder.space)
        self._encoder, self._keep_layout = encoder, keep_layout
        self.space = encoder.space
        dtype = torch.float16 if encoder.device.type == "cuda" else torch.float32
        # The negative embedding for guidance is that of an input that is zero after normalisation, not of black.
        mean_pixels = torch.tensor(OPENAI_CLIP_MEAN).view(1, 3, 1, 1).expand(1, 3, self.space.size, self.space.size)
        unet, movq = (
            move_to_device(_load_model(model_class, subfolder, dtype), encoder.device, KANDINSKY, _MEMORY_HINT)
            for model_class, subfolder in ((UNet2DConditionModel, "unet"), (VQModel, "movq"))
        )
        self.sampler = KandinskySampler(
            unet, movq, negative_embedding=encoder.embed_pixels(mean_pixels.to(encoder.device))
        )
        self.batch_size = self.sampler.batch_size
        self._scenes: dict[Scene, tuple[Image.Image, np.ndarray]] = {}

    def decode(self, scene: Scene, residuals: np.ndarray, readout: np.ndarray) -> list[Image.Image]:
        if scene not in self._scenes:  # Every batch of a dictionary starts from the same sphere.
            image = render_untextured_scene(scene, SIZE)
            self._scenes = {scene: (image, embed_images(self._encoder, [image]))}
        image, embedding = self._scenes[scene]
        return self._generate_images(image, embedding + residuals, PROTOTYPE_STEPS, lambda fraction: None)

    def stylize(
        self,
        image: Image.Image,
        residual: np.ndarray,
        readout: np.ndarray,
        report: ProgressCallback = lambda fraction: None,
    ) -> Image.Image:
        image = image.convert("RGB")
        source_image = image.resize(_compute_generation_size(*image.size), Image.Resampling.BICUBIC)
        (generated_image,) = self._generate_images(
            source_image, embed_images(self._encoder, [image]) + residual, STEPS, report
        )
        return generated_image.resize(image.size, Image.Resampling.LANCZOS)

    def _generate_images(
        self, source_image: Image.Image, steered_embeddings: np.ndarray, steps: int, report: ProgressCallback
    ) -> list[Image.Image]:
        # The model was trained on raw embeddings, so the sum keeps its length.
        embeddings = torch.from_numpy(steered_embeddings)
        if self._keep_layout:
            initial_pixels = torch.from_numpy(np.array(source_image)).permute(2, 0, 1)[None] / 127.5 - 1
            pixels = self.sampler.generate_from_image(embeddings, initial_pixels, steps, IMG2IMG_STRENGTH, report)
        else:
            pixels = self.sampler.generate_images(embeddings, *source_image.size, steps, report)
        if not pixels.isfinite().all():
            raise LouvreError("Kandinsky gave pixels that are not numbers. Use --device cpu or --decoder inversion.")
        return to_images((pixels.float() + 1) / 2)


def _compute_generation_size(width: int, height: int) -> tuple[int, int]:
    """Return a size with about the same aspect ratio and `SIZE` squared pixels, the model's smallest training area."""
    scale = SIZE / math.sqrt(width * height) / SIZE_MULTIPLE
    max_multiple = 2 * SIZE // SIZE_MULTIPLE
    output_width, output_height = (
        SIZE_MULTIPLE * min(max_multiple, max(1, round(side * scale))) for side in (width, height)
    )
    return output_width, output_height


def _check_space(space: Space) -> None:
    # `Space.weights` is a hash over the files' own hashes.
    has_same_weights = space.weights == hashlib.sha256(bytes.fromhex(ENCODER_SHA256)).hexdigest()
    if not has_same_weights and (space.model, space.subfolder) != (KANDINSKY_ENCODER, "image_encoder"):
        reason = "come from another encoder"
    elif space.layers:
        reason = "come from inner layers"
    elif space.normalised:
        reason = "are normalised"
    else:
        return
    raise UserError(
        f"Kandinsky decodes only the raw output of its own encoder, {KANDINSKY_ENCODER}, but the embeddings of "
        f"{space} {reason}. Use --decoder inversion, or a new workspace with --preset paper."
    )


def _load_model(model_class: Any, subfolder: str, dtype: torch.dtype) -> Any:
    directory = download_model(KANDINSKY, subfolder, KANDINSKY_REVISION, error_hint=_ERROR_HINT) / subfolder
    try:
        model, loading_info = model_class.from_pretrained(
            directory, dtype=dtype, use_safetensors=True, low_cpu_mem_usage=False, output_loading_info=True
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise ModelUnavailableError(
            f"Could not load {directory} ({summarize_error(error)}). Delete that directory to download it again."
        ) from error
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise ModelUnavailableError(
            f"The checkpoint in {directory} lacks {missing_keys[0]}. Delete that directory to download it again."
        )
    return model
