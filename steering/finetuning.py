"""Step-by-step training of a LoRA adapter, with the diffusion loss and the profile loss.

A step's images, noise and timesteps depend only on the seed and the step index. So they are the same for every loss
weight, and resuming needs no random generator state.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from sae.errors import DivergenceError, UserError
from steering.denoiser import Denoiser
from steering.lora import add_adapter
from steering.profile_loss import ProfileLoss
from steering.tuning_recipe import TuningRecipe

_ORDER_STREAM, _NOISE_STREAM = 0, 1


class TrainingExamples(NamedTuple):
    latents: Sequence[np.ndarray] | np.ndarray
    """The output of `Denoiser.encode` for each image."""
    captions: Sequence[str]


class StepLosses(NamedTuple):
    diffusion: float
    profile: float
    """NaN if no image of this step entered the profile loss."""


class Tuner:
    """Trains an adapter that it adds to the denoiser's pipeline. The pipeline then generates with that adapter."""

    def __init__(
        self,
        denoiser: Denoiser,
        examples: TrainingExamples,
        recipe: TuningRecipe,
        profile_loss: ProfileLoss | None = None,
        *,
        save_memory: bool = False,
    ) -> None:
        """`save_memory` enables gradient checkpointing in the UNet and the VAE."""
        if recipe.weight and profile_loss is None:
            raise UserError("A weight above 0 needs a profile loss. Give one.")
        if not len(examples.latents) or len(examples.latents) != len(examples.captions):
            raise UserError("Fine-tuning needs at least one image, and a caption for each.")
        self._denoiser, self._examples, self._recipe = denoiser, examples, recipe
        self._profile_loss = profile_loss if recipe.weight else None
        pipeline = denoiser.pipeline
        self._weights = add_adapter(pipeline.unet, recipe.rank, recipe.alpha or recipe.rank, recipe.seed)
        if save_memory:
            pipeline.unet.enable_gradient_checkpointing()
            pipeline.vae.enable_gradient_checkpointing()
        self._optimiser = torch.optim.AdamW(self._weights.values(), recipe.learning_rate)
        self._scaler = torch.amp.GradScaler(denoiser.device.type, enabled=denoiser.dtype == torch.float16)
        self.history: list[StepLosses] = []
        """The losses of each completed step."""

    @torch.inference_mode(False)
    def step(self) -> StepLosses:
        """Take one optimiser step and return its losses. Raise `DivergenceError` if they are not finite."""
        recipe, completed_steps = self._recipe, len(self.history)
        self._optimiser.zero_grad()
        diffusion_losses, profile_losses = np.array(
            [
                self._accumulate_gradient(completed_steps * recipe.accumulate + offset)
                for offset in range(recipe.accumulate)
            ]
        ).T
        self._scaler.unscale_(self._optimiser)
        gradient_norm = torch.nn.utils.clip_grad_norm_(self._weights.values(), 1.0)
        # In float16 an overflowing gradient is routine: the scaler skips the step and lowers its scale.
        tolerates_overflow = self._scaler.is_enabled() and self._scaler.get_scale() > 1
        if not np.isfinite(diffusion_losses).all() or not (tolerates_overflow or gradient_norm.isfinite()):
            raise DivergenceError(
                f"Step {completed_steps + 1} gave numbers that are not finite. "
                "Start a new run with a lower --learning-rate or --weight, or with --precision float32."
            )
        self._scaler.step(self._optimiser)
        self._scaler.update()
        profile_losses = profile_losses[~np.isnan(profile_losses)]
        self.history.append(
            StepLosses(float(diffusion_losses.mean()), float(profile_losses[-1]) if len(profile_losses) else np.nan)
        )
        return self.history[-1]

    def _accumulate_gradient(self, batch_index: int) -> StepLosses:
        """Add the gradient of the batch at `batch_index`, and return its losses."""
        recipe, denoiser = self._recipe, self._denoiser
        rows = select_batch_rows(len(self._examples.latents), recipe.batch_size, batch_index, recipe.seed)
        moments = np.stack([self._examples.latents[row] for row in rows]).astype(np.float32)
        rng = np.random.default_rng([recipe.seed, _NOISE_STREAM, batch_index])
        posterior_noise, noise = rng.standard_normal((2, *moments[:, 0].shape), np.float32)
        timesteps = rng.integers(denoiser.timestep_count, size=len(rows))
        arrays = (moments[:, 0] + moments[:, 1] * posterior_noise, noise, timesteps)
        latents, noise_tensor, timestep_tensor = (torch.from_numpy(array).to(denoiser.device) for array in arrays)
        loss, clean_latents = denoiser.compute_prediction(
            latents, noise_tensor, timestep_tensor, [self._examples.captions[row] for row in rows]
        )
        total_loss, distance = loss, torch.tensor(np.nan)
        low_noise_rows = np.flatnonzero(timesteps < recipe.profile_noise * denoiser.timestep_count)[
            : recipe.profile_batch
        ]
        if self._profile_loss is not None and len(low_noise_rows):
            distance = self._profile_loss(denoiser.decode_latents(clean_latents[low_noise_rows.tolist()]))
            # Small batches often have no low-noise image. Dividing by the fraction that do keeps the mean weight.
            batch_fraction = 1 - (1 - recipe.profile_noise) ** recipe.batch_size
            total_loss = loss + recipe.weight / batch_fraction * distance.to(loss.device)
        self._scaler.scale(total_loss / recipe.accumulate).backward()
        return StepLosses(loss.item(), distance.item())

    def serialize_state(self) -> bytes:
        """Return the state that `resume` takes, as the bytes of a safetensors file."""
        tensors: dict[str, Tensor] = {"history": torch.tensor(self.history, dtype=torch.float64).view(-1, 2)}
        tensors["scaler"] = torch.tensor(list(json.dumps(self._scaler.state_dict()).encode()), dtype=torch.uint8)
        for name, weights in self._weights.items():
            tensors[f"weights/{name}"] = weights.detach()
            tensors |= {f"adam/{name}/{key}": tensor for key, tensor in self._optimiser.state.get(weights, {}).items()}
        if self._profile_loss is not None:
            tensors |= {f"loss/{key}": tensor for key, tensor in self._profile_loss.state_dict().items()}
        return save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})

    @torch.no_grad()
    def resume(self, state: bytes) -> None:
        """Restore `state`, from a run with the same model, examples, recipe and target."""
        tensors = load(state)

        def select_by_prefix(prefix: str) -> dict[str, Any]:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        for name, weights in self._weights.items():
            weights.copy_(tensors[f"weights/{name}"])
        moments = {index: select_by_prefix(f"adam/{name}/") for index, name in enumerate(self._weights)}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
        self._scaler.load_state_dict(json.loads(bytes(tensors["scaler"].tolist())))
        if self._profile_loss is not None:
            self._profile_loss.load_state_dict(select_by_prefix("loss/"))
        self.history = [StepLosses(*row) for row in tensors["history"].tolist()]


def select_batch_rows(example_count: int, batch_size: int, batch_index: int, seed: int) -> list[int]:
    """Return the example indices of batch `batch_index`. Batches are consecutive slices of shuffled epochs."""
    positions = (
        divmod(index, example_count) for index in range(batch_index * batch_size, (batch_index + 1) * batch_size)
    )
    return [int(_shuffle_epoch(example_count, epoch, seed)[index]) for epoch, index in positions]


@lru_cache(maxsize=2)
def _shuffle_epoch(example_count: int, epoch: int, seed: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER_STREAM, epoch]).permutation(example_count)
