"""Sampling from a model during its training, without affecting the training."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from sae.errors import UserError
from sae.images import normalize_image
from steering.sampling import Request, SampleResult, classify_sample

NO_IMAGE = "no image"
_ACCEPTED_TYPES = "a PIL image, or an array or tensor of bytes or of numbers from 0 to 1"
_MAX_OVERSHOOT = 0.25  # A decoder overshoots 0 and 1 a little. Pixels from −1 to 1 do by far more.


@contextmanager
def preserve_training_state(modules: Iterable[torch.nn.Module] = ()) -> Iterator[None]:
    """Put `modules` in evaluation mode for the block. On exit, restore each submodule's mode and all random states."""
    training_flags = {component: component.training for module in modules for component in module.modules()}
    random_states = random.getstate(), np.random.get_state()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = [torch.accelerator.current_device_index()] if accelerator else []
    try:
        with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cuda"), torch.no_grad():
            for component in training_flags:
                component.training = False
            yield
    finally:
        for component, was_training in training_flags.items():
            component.training = was_training
        random.setstate(random_states[0])
        np.random.set_state(random_states[1])


def list_modules(model: Any) -> list[torch.nn.Module]:
    """Return the torch modules among `model` and its pipeline components."""
    components = [model, *getattr(model, "components", {}).values()]
    return [component for component in components if isinstance(component, torch.nn.Module)]


def copy_pipeline(pipeline: Any) -> Any:
    """Return a copy of `pipeline` with shared weights and its own schedulers, because sampling mutates a scheduler."""
    pipeline_copy = copy.copy(pipeline)
    for name, component in pipeline.components.items():
        if name.endswith("scheduler"):
            setattr(pipeline_copy, name, copy.deepcopy(component))
    pipeline_copy.set_progress_bar_config(disable=True)
    return pipeline_copy


def generate_samples(generate_image: Callable[[str, int], Any], requests: Iterable[Request]) -> Iterator[SampleResult]:
    """Yield the result of `generate_image(prompt, seed)` for each of `requests`.

    The global random generators are seeded too, for a function that uses them. Call it inside
    `preserve_training_state`.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    for prompt, seed in requests:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if accelerator:
            torch.get_device_module(accelerator).manual_seed(seed)
        yield as_sample(generate_image(prompt, seed))


def as_sample(image: Any) -> SampleResult:
    """Convert `image` to a result. None means a refused image. An array may be channels-first or channels-last."""
    if image is None:
        return SampleResult(None, NO_IMAGE)
    if isinstance(image, Image.Image):
        image = np.asarray(normalize_image(image.copy()))
    elif isinstance(image, torch.Tensor):
        image = (image.detach().float() if image.is_floating_point() else image).cpu().numpy()
    if not isinstance(image, np.ndarray) or not (image.dtype == np.uint8 or image.dtype.kind == "f"):
        raise UserError(f"A sample must be {_ACCEPTED_TYPES}, not {getattr(image, 'dtype', type(image).__name__)}.")
    pixels = image[0] if image.ndim == 4 and len(image) == 1 else image[..., None] if image.ndim == 2 else image
    if pixels.ndim == 3 and pixels.shape[-1] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[-1] not in (1, 3) or not pixels.size:
        raise UserError(f"A sample must be one image with 1 or 3 channels, not an array of shape {image.shape}.")
    pixels = pixels / 255 if pixels.dtype == np.uint8 else pixels
    if np.isfinite(pixels).all() and np.mean(np.abs(pixels - 0.5) > 0.5 + _MAX_OVERSHOOT) > 0.05:
        raise UserError(f"A sample runs from {pixels.min():.3g} to {pixels.max():.3g}. Give {_ACCEPTED_TYPES}.")
    return classify_sample(pixels, is_refused=False)
