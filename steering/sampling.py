"""Running any diffusers text-to-image pipeline on prompts and seeds."""

import hashlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from sae.errors import UserError
from sae.imaging.padding import is_blank

REFUSED = "refused by the safety checker"
NOT_FINITE = "pixels are not numbers"
BLANK = "blank"
ERROR = "error"

_RESERVED_ARGUMENTS = ("prompt", "generator", "output_type", "return_dict", "num_images_per_prompt", "latents")
_NSFW_ATTRIBUTES = ("nsfw_content_detected", "nsfw_detected")
_EMPTY_NEGATIVE_PROMPT = " "
"""The unconditional prompt of diffusers' Qwen-Image examples."""


class Request(NamedTuple):
    """The prompt and the noise seed of one image."""

    prompt: str
    seed: int


class SampleResult(NamedTuple):
    """A generated image, or the reason for the failure."""

    image: Image.Image | None
    failure: str | None = None


def derive_noise_seed(prompt_id: str, seed: int) -> int:
    """Return a seed derived from `prompt_id` and `seed`. Shared noise would give all images one layout and tint."""
    return int.from_bytes(hashlib.sha256(f"{seed} {prompt_id}".encode()).digest()[:4]) >> 1


@dataclass
class Sampler:
    """Calls `pipeline` with `arguments`, such as `num_inference_steps`. Other parameters keep their defaults.

    A `true_cfg_scale` over 1 implies an empty `negative_prompt`: without one, diffusers skips the guidance.
    """

    pipeline: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        name, parameters = type(self.pipeline).__name__, self._get_parameters()
        if not {"prompt", "generator", "output_type"} <= parameters.keys():
            raise UserError(f"{name} does not draw images from a prompt and a seed. Give a text-to-image pipeline.")
        # Many pipelines ignore unknown keywords, which would make the recorded settings wrong.
        if invalid_keys := [key for key in self.arguments if key not in parameters or key in _RESERVED_ARGUMENTS]:
            valid_names = ", ".join(self.get_settings())
            raise UserError(f"{name} has no setting {invalid_keys[0]!r} that can be changed. It has {valid_names}.")
        self.arguments = self._resolve_guidance()

    def _resolve_guidance(self) -> dict[str, Any]:
        """Return `arguments`, completed so that the requested guidance is applied. Raise if it cannot be."""
        arguments, parameters = dict(self.arguments), self._get_parameters()
        default_cfg_scale = parameters["true_cfg_scale"].default if "true_cfg_scale" in parameters else None
        ignored_key = self._get_ignored_guidance_key()
        if ignored_key and isinstance(scale := arguments.get(ignored_key), int | float):
            if _enables_guidance(default_cfg_scale) and "true_cfg_scale" not in arguments:
                # `true_cfg_scale` is this model's only guidance scale.
                arguments["true_cfg_scale"] = arguments.pop(ignored_key)
            elif _enables_guidance(scale):
                hint = " For classifier-free guidance, use --option true_cfg_scale=N." if default_cfg_scale else ""
                raise UserError(f"This model ignores {ignored_key}, so {scale:g} would have no effect. Omit it.{hint}")
        cfg_scale = arguments.get("true_cfg_scale", default_cfg_scale)
        if _enables_guidance(cfg_scale) and arguments.get("negative_prompt") is None:
            arguments["negative_prompt"] = _EMPTY_NEGATIVE_PROMPT
        return arguments

    def _get_ignored_guidance_key(self) -> str | None:
        """Return the name of the guidance parameter that the pipeline accepts but this model ignores, if any."""
        parameters = self._get_parameters()
        if type(self.pipeline).__name__ == "Flux2KleinPipeline" and self.pipeline.config.is_distilled:
            return "guidance_scale"
        transformer_config = getattr(getattr(self.pipeline, "transformer", None), "config", None)
        if getattr(transformer_config, "guidance_embeds", True):
            return None
        if "distilled_guidance_scale" in parameters:
            return "distilled_guidance_scale"
        # In a pipeline without `true_cfg_scale`, `guidance_scale` is classifier-free and needs no embedding.
        return "guidance_scale" if "true_cfg_scale" in parameters else None

    def _get_parameters(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.pipeline.__call__).parameters
        return {
            name: parameter for name, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD
        }

    def get_settings(self) -> dict[str, Any]:
        """Return the effective arguments: the pipeline's scalar defaults, overridden by `arguments`."""
        defaults = {name: parameter.default for name, parameter in self._get_parameters().items()} | dict(
            self.arguments
        )
        settings = {
            name: default_value
            for name, default_value in defaults.items()
            if name not in _RESERVED_ARGUMENTS
            and name in self._get_parameters()
            and (name in self.arguments or isinstance(default_value, int | float | str))
        }
        return self.normalize_settings(settings)

    def normalize_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return `settings` as the pipeline applies them: without the guidance arguments that have no effect."""
        ignored_key = self._get_ignored_guidance_key()
        normalized = {name: value for name, value in settings.items() if name != ignored_key}
        if "true_cfg_scale" in settings and not (
            _enables_guidance(settings["true_cfg_scale"]) and settings.get("negative_prompt") is not None
        ):
            normalized["true_cfg_scale"] = 1.0
            normalized.pop("negative_prompt", None)
        return normalized

    def sample(self, requests: Iterable[Request], batch_size: int = 1) -> Iterator[SampleResult]:
        """Yield a result for each of `requests`, in order. An image depends only on its own prompt and seed."""
        for batch in batched(requests, batch_size, strict=False):
            yield from self._generate_with_fallback(batch)

    def _generate_with_fallback(self, batch: Sequence[Request]) -> list[SampleResult]:
        try:
            return self._generate_batch(batch)
        except Exception as error:  # An exception for one prompt must not abort a long run.
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        if len(batch) == 1:
            return [SampleResult(None, f"{ERROR}: {cause}")]
        # Retry outside the `except` block, after the failed call's memory is released.
        return [sample for request in batch for sample in self._generate_with_fallback([request])]

    def _generate_batch(self, batch: Sequence[Request]) -> list[SampleResult]:
        arguments = dict(self.arguments)
        if isinstance(arguments.get("negative_prompt"), str):
            arguments["negative_prompt"] = [arguments["negative_prompt"]] * len(batch)
        # Noise drawn on the CPU is the same on every device. Some pipelines take no list for a single image.
        generators = [torch.Generator().manual_seed(request.seed) for request in batch]
        output = self.pipeline(
            prompt=[request.prompt for request in batch],
            generator=generators if len(batch) > 1 else generators[0],
            output_type="np",
            **arguments,
        )
        flags = next(
            (attribute for name in _NSFW_ATTRIBUTES if (attribute := getattr(output, name, None)) is not None), None
        )
        refusal_flags = [False] * len(batch) if flags is None else flags
        return [
            classify_sample(pixels, bool(flag))
            for _, pixels, flag in zip(batch, output.images, refusal_flags, strict=True)
        ]


def _enables_guidance(scale: object) -> bool:
    return isinstance(scale, int | float) and scale > 1


def classify_sample(pixels: np.ndarray, is_refused: bool) -> SampleResult:
    """Return `pixels` (height, width, channels) in [0, 1] as an image, or a failure if refused, non-finite or blank."""
    if is_refused:
        return SampleResult(None, REFUSED)
    if not np.isfinite(pixels).all():
        return SampleResult(None, NOT_FINITE)
    levels = (np.asarray(pixels, np.float32).clip(0, 1) * 255).round().astype(np.uint8)
    image = Image.fromarray(levels[..., 0] if levels.shape[-1] == 1 else levels)
    return SampleResult(None, BLANK) if is_blank(image) else SampleResult(image)
