"""The training interface of a Stable Diffusion pipeline: VAE encoding and decoding, noising and UNet prediction."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sae.errors import DivergenceError, UserError
from sae.images import crop_centre_square
from steering.pipelines import suppress_library_logs

_XL_PIPELINE = "StableDiffusionXLPipeline"
_SUPPORTED_PIPELINES = ("StableDiffusionPipeline", _XL_PIPELINE)
_ERROR_HINT = "Give a text-to-image model of the Stable Diffusion 1, 2 or XL kind."


class Prediction(NamedTuple):
    loss: Tensor
    """The standard diffusion loss: the mean squared error of the noise or the velocity."""
    clean_latents: Tensor
    """The clean latents that the prediction implies."""


class Denoiser:
    def __init__(self, pipeline: Any, resolution: int | None = None) -> None:
        """`resolution` is the side of the square training images, by default the model's native size."""
        _check_pipeline_supported(pipeline)
        self.pipeline, self.device, self.dtype = pipeline, pipeline.unet.device, pipeline.unet.dtype
        factor = pipeline.vae_scale_factor
        self.resolution = int(np.min(pipeline.unet.config.sample_size)) * factor if resolution is None else resolution
        if self.resolution < 8 or self.resolution > 4096 or self.resolution % factor:
            raise UserError(f"--resolution must be a multiple of {factor} from 8 to 4096, not {self.resolution}.")
        self.encoded_shape = (2, pipeline.vae.config.latent_channels, *[self.resolution // factor] * 2)
        self._alphas_cumprod = pipeline.scheduler.alphas_cumprod.to(self.device, torch.float32)
        self.timestep_count = len(self._alphas_cumprod)
        for component in pipeline.components.values():
            if isinstance(component, torch.nn.Module):
                component.eval().requires_grad_(False)

    @torch.no_grad()
    def encode_image(self, image: Image.Image) -> np.ndarray:
        """Return the mean and standard deviation of the latent of the centre square of `image`.

        The result is float16 (2, channels, rows, columns), scaled as the UNet's input.
        """
        vae = self.pipeline.vae
        pixels = torch.from_numpy(np.array(crop_centre_square(image, self.resolution))).permute(2, 0, 1) / 127.5 - 1
        posterior = vae.encode(pixels[None].to(self.device, vae.dtype)).latent_dist
        moments = (torch.cat([posterior.mean, posterior.std]).float() * vae.config.scaling_factor).half()
        if not moments.isfinite().all():
            raise DivergenceError("The model's VAE gave numbers that are not finite. Try --precision float32.")
        return moments.cpu().numpy()

    def decode_latents(self, latents: Tensor) -> Tensor:
        """Decode `latents` to pixels in about [0, 1], differentiably."""
        vae = self.pipeline.vae
        return vae.decode((latents / vae.config.scaling_factor).to(vae.dtype)).sample.float() / 2 + 0.5

    def compute_prediction(
        self, latents: Tensor, noise: Tensor, timesteps: Tensor, captions: Sequence[str]
    ) -> Prediction:
        """Add `noise` to `latents` at `timesteps`, and return the UNet's prediction conditioned on `captions`."""
        # In half precision the first timesteps would have no noise at all, so only the UNet runs in it.
        alphas_cumprod = self._alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        signal_scale, noise_scale = alphas_cumprod.sqrt(), (1 - alphas_cumprod).sqrt()
        noisy_latents, conditioning = (
            signal_scale * latents + noise_scale * noise,
            self._build_conditioning(list(captions)),
        )
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            output = self.pipeline.unet(noisy_latents.to(self.dtype), timesteps, **conditioning).sample.float()
        if self.pipeline.scheduler.config.prediction_type == "epsilon":
            # A schedule may end with no signal at all.
            target, clean_latents = noise, (noisy_latents - noise_scale * output) / signal_scale.clamp(min=1e-3)
        else:
            target, clean_latents = (
                signal_scale * noise - noise_scale * latents,
                signal_scale * noisy_latents - noise_scale * output,
            )
        return Prediction(torch.nn.functional.mse_loss(output, target), clean_latents)

    @torch.no_grad()
    def _build_conditioning(self, captions: list[str]) -> dict[str, Any]:
        with suppress_library_logs():  # Otherwise each truncated caption is logged at every step.
            text_embeddings = self.pipeline.encode_prompt(
                captions, device=self.device, num_images_per_prompt=1, do_classifier_free_guidance=False
            )
        if type(self.pipeline).__name__ != _XL_PIPELINE:
            return {"encoder_hidden_states": text_embeddings[0]}
        # The original size, the crop's corner, and the target size.
        side = self.resolution
        time_ids = torch.tensor([[side, side, 0, 0, side, side]] * len(captions), device=self.device)
        return {
            "encoder_hidden_states": text_embeddings[0],
            "added_cond_kwargs": {"text_embeds": text_embeddings[2], "time_ids": time_ids},
        }


def _check_pipeline_supported(pipeline: Any) -> None:
    name = type(pipeline).__name__
    if name not in _SUPPORTED_PIPELINES:
        raise UserError(f"A {name} cannot be fine-tuned here. {_ERROR_HINT}")
    unet_config, vae_config, scheduler = pipeline.unet.config, pipeline.vae.config, pipeline.scheduler
    prediction_type = scheduler.config.get("prediction_type")
    is_flow_matching = scheduler.config.get("use_flow_sigmas") or not hasattr(scheduler, "alphas_cumprod")
    causes = {
        f"its {type(scheduler).__name__} has no discrete noise schedule": is_flow_matching,
        f"it predicts {prediction_type!r}, not epsilon or v_prediction": prediction_type
        not in ("epsilon", "v_prediction"),
        "its UNet takes a mask or an image too": unet_config.in_channels != vae_config.latent_channels,
        "it is distilled, which this training would undo": unet_config.time_cond_proj_dim is not None,
        "its VAE shifts its latents": vae_config.get("latents_mean") is not None,
    }
    if cause := next((cause for cause, applies in causes.items() if applies), None):
        raise UserError(f"This model cannot be fine-tuned here: {cause}. {_ERROR_HINT}")
    if name == _XL_PIPELINE and vae_config.get("force_upcast") and pipeline.vae.dtype == torch.float16:
        raise UserError("This model's VAE overflows in float16. Give --precision bfloat16 or float32.")
