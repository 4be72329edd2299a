"""A Stable Diffusion pipeline small enough to train on one core in minutes. It generates 64 px images."""

import string
from collections.abc import Callable, Sequence

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import l1_loss, mse_loss

from sae.images import crop_centre_square
from sae.ops.devices import get_fast_dtype

IMAGE_SIZE = 64
_CROP_SIZE = 32


def train_pipeline(
    vae_images: Sequence[Image.Image], unet_images: Sequence[Image.Image]
) -> diffusers.DiffusionPipeline:
    """Train the VAE on `vae_images`, so that it decodes every style, and the UNet on `unet_images`, without text."""
    torch.manual_seed(0)
    vae = _train_vae(_to_pixels(vae_images))
    pixels = _to_pixels(unet_images)
    pixels = torch.cat([pixels, pixels.flip(3)])
    with torch.no_grad():
        latents = torch.cat([vae.encode(batch).latent_dist.mode() for batch in pixels.split(32)])
    vae.register_to_config(scaling_factor=float(1 / latents.std()))
    text_encoder, tokenizer = _create_text_components()
    with torch.no_grad():
        text_states = text_encoder(tokenizer([""], padding="max_length", return_tensors="pt").input_ids)[0]
    # Stable Diffusion 2's schedule. A network this small learns an image's mean colour much faster with v-prediction.
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        steps_offset=1,
        prediction_type="v_prediction",
        timestep_spacing="trailing",
    )
    unet = _train_unet(latents * vae.config.scaling_factor, text_states, scheduler)
    return diffusers.StableDiffusionPipeline(
        vae, text_encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


def _to_pixels(images: Sequence[Image.Image]) -> Tensor:
    return (
        torch.from_numpy(np.stack([crop_centre_square(image, IMAGE_SIZE) for image in images])).permute(0, 3, 1, 2)
        / 127.5
        - 1
    )


def _create_text_components() -> tuple[nn.Module, transformers.CLIPTokenizer]:
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocab = {token: index for index, token in enumerate(["<|startoftext|>", "!", "<|endoftext|>", *letters])}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(vocab_size=len(vocab), bos_token_id=0, eos_token_id=2, pad_token_id=1, **sizes)
    # The maximum length fits only the start and end tokens, so every prompt is truncated to the empty prompt.
    return transformers.CLIPTextModel(config).eval(), transformers.CLIPTokenizer(vocab, [], model_max_length=2)


def _fit_model(model: nn.Module, compute_loss: Callable[[], Tensor], steps: int, learning_rate: float) -> None:
    model.to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, learning_rate, steps, pct_start=0.1, cycle_momentum=False)
    for step in range(steps):
        with torch.autocast("cpu", enabled=get_fast_dtype(torch.device("cpu")) == torch.bfloat16):
            loss = compute_loss()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % 500 == 0:
            print(f"{type(model).__name__}, step {step} of {steps}: loss {loss.item():.3f}", flush=True)
    model.to(memory_format=torch.contiguous_format).eval()


def _train_vae(pixels: Tensor) -> diffusers.AutoencoderKL:
    vae = diffusers.AutoencoderKL(
        block_out_channels=(16, 16, 32),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=4,
        mid_block_add_attention=False,
        sample_size=IMAGE_SIZE,
    )

    def compute_loss() -> Tensor:
        top, left = torch.randint(IMAGE_SIZE - _CROP_SIZE + 1, (2,)).tolist()
        crops = pixels[torch.randint(len(pixels), (8,)), :, top : top + _CROP_SIZE, left : left + _CROP_SIZE]
        posterior = vae.encode(crops).latent_dist
        return l1_loss(vae.decode(posterior.sample()).sample.float(), crops) + 1e-6 * posterior.kl().float().mean()

    _fit_model(vae, compute_loss, steps=1500, learning_rate=3e-3)
    return vae


def _train_unet(
    latents: Tensor, text_states: Tensor, scheduler: diffusers.DDIMScheduler
) -> diffusers.UNet2DConditionModel:
    unet = diffusers.UNet2DConditionModel(
        sample_size=latents.shape[-1],
        block_out_channels=(32, 48),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=text_states.shape[-1],
        attention_head_dim=1,
        norm_num_groups=8,
    )

    def compute_loss() -> Tensor:
        clean_latents = latents[torch.randint(len(latents), (16,))]
        noise, timesteps = torch.randn_like(clean_latents), torch.randint(len(scheduler), (len(clean_latents),))
        prediction = unet(
            scheduler.add_noise(clean_latents, noise, timesteps),
            timesteps,
            text_states.expand(len(clean_latents), -1, -1),
        ).sample
        return mse_loss(prediction.float(), scheduler.get_velocity(clean_latents, noise, timesteps))

    _fit_model(unet, compute_loss, steps=1500, learning_rate=3e-3)
    return unet
