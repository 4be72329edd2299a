"""Kandinsky 2.2's denoising loop, for a batch of embeddings that share one initial noise.

It computes the same as diffusers' two pipelines under DDIM with `use_clipped_model_output`, up to rounding, in fewer
operations and without host synchronisation between steps.
"""

from collections.abc import Callable
from typing import Any

import torch
from diffusers import DDIMScheduler, UNet2DConditionModel, VQModel
from torch import Tensor, nn
from torch.nn.functional import conv_transpose2d, interpolate, silu

SIZE_MULTIPLE = 64
"""Image sides must be multiples of this: the MoVQ divides them by 8, and the UNet by 8 again."""
GUIDANCE = 4.0
CUDA_BATCH_SIZE = 16
COMPILE_AFTER = 512
"""The number of images after which the UNet is compiled. That takes minutes, which only a long run amortises."""

_SEED = 0
_MOVQ_BATCH_SIZE = 4  # Its full-size activations would otherwise set the peak of memory.
# The schedule that the model ships with. DDIM's own defaults differ, and would not cause an error.
_SCHEDULE = {
    "num_train_timesteps": 1000,
    "beta_schedule": "linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "clip_sample": True,
    "set_alpha_to_one": False,
    "steps_offset": 1,
}
# Doubling each pixel and then filtering with three taps is a transposed convolution with these four sums of them.
_TAPS = torch.tensor([[0.0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])

ProgressCallback = Callable[[float], None]


def make_scheduler() -> DDIMScheduler:
    """Return a DDIM scheduler with the model's noise schedule."""
    return DDIMScheduler(**_SCHEDULE)


class KandinskySampler:
    """Takes ownership of `unet`, which it modifies, and `movq`. `negative` (1, dim) is the negative embedding."""

    def __init__(self, unet: UNet2DConditionModel, movq: VQModel, negative_embedding: Tensor) -> None:
        for block in unet.up_blocks:
            if block.upsamplers:
                block.upsamplers = nn.ModuleList(_Upsampler(resnet) for resnet in block.upsamplers)
        self.unet, self.movq = (
            model.to(memory_format=torch.channels_last).eval().requires_grad_(False) for model in (unet, movq)
        )
        self._device, self._dtype = unet.device, unet.dtype
        self._negative = negative_embedding.detach().to(self._device, self._dtype)
        self.batch_size = CUDA_BATCH_SIZE if self._device.type == "cuda" else 1
        self._generated_count = 0
        self._compiled: Callable[..., Tensor] | None = None
        self._may_compile = self._device.type == "cuda"

    @torch.inference_mode()
    def generate_images(
        self, embeddings: Tensor, width: int, height: int, steps: int, report: ProgressCallback
    ) -> Tensor:
        """Return images (n, 3, height, width) in about [-1, 1], generated from `embeddings` alone."""
        scheduler = _make_step_scheduler(steps)
        noise = _sample_noise((1, self.unet.config.in_channels, height // 8, width // 8))
        return self._run_denoising(embeddings, noise, scheduler, scheduler.timesteps, report)

    @torch.inference_mode()
    def generate_from_image(
        self, embeddings: Tensor, pixels: Tensor, steps: int, strength: float, report: ProgressCallback
    ) -> Tensor:
        """Return images generated from `embeddings` and from `pixels` (1, 3, height, width) in [-1, 1].

        `pixels` is noised, and the final fraction `strength` of `steps` is run.
        """
        scheduler = _make_step_scheduler(steps)
        timesteps = scheduler.timesteps[-max(1, int(steps * strength)) :]
        clean_latents = self.movq.encode(pixels.to(self._device, self._dtype)).latents.float().cpu()
        # On the CPU, since `add_noise` moves the schedule to its input's device, where reading it would block.
        noisy_latents = scheduler.add_noise(clean_latents, _sample_noise(clean_latents.shape), timesteps[:1])
        return self._run_denoising(embeddings, noisy_latents, scheduler, timesteps, report)

    def _run_denoising(
        self,
        embeddings: Tensor,
        initial_latents: Tensor,
        scheduler: DDIMScheduler,
        timesteps: Tensor,
        report: ProgressCallback,
    ) -> Tensor:
        image_count = len(embeddings)
        conditions = torch.cat([self._negative.expand(image_count, -1), embeddings.to(self._device, self._dtype)])
        # Only the UNet is in half precision: rounding the latents too would add up over the steps.
        latents = initial_latents.to(self._device).expand(image_count, -1, -1, -1)
        for step_index, (timestep, device_timestep) in enumerate(
            zip(timesteps.tolist(), timesteps.to(self._device), strict=True)
        ):
            if step_index == 0:
                # All latents are still equal, so one pass with the negative embedding suffices.
                noise = self._predict_noise(
                    self._prepare_input(latents[:1], image_count + 1), device_timestep, conditions[image_count - 1 :]
                )
            else:
                noise = self._predict_batch(self._prepare_input(latents, 2), device_timestep, conditions)
            guided_noise = torch.lerp(noise[:-image_count].float(), noise[-image_count:].float(), GUIDANCE)
            # With `clip_sample`, the noise must be derived again from the clipped sample, as DDPM's posterior does.
            latents = scheduler.step(guided_noise, timestep, latents, use_clipped_model_output=True).prev_sample
            report((step_index + 1) / len(timesteps))
        self._generated_count += image_count
        chunks = latents.to(self._dtype).split(_MOVQ_BATCH_SIZE)
        return torch.cat([self.movq.decode(chunk, force_not_quantize=True).sample for chunk in chunks])

    def _prepare_input(self, latents: Tensor, copy_count: int) -> Tensor:
        return latents.to(self._dtype).repeat(copy_count, 1, 1, 1).contiguous(memory_format=torch.channels_last)

    def _predict_noise(self, latents: Tensor, device_timestep: Tensor, conditions: Tensor) -> Tensor:
        output = self.unet(
            latents, device_timestep, None, added_cond_kwargs={"image_embeds": conditions}, return_dict=False
        )[0]
        return output[:, : latents.shape[1]]  # The other half is a variance, which DDIM does not use.

    def _predict_batch(self, latents: Tensor, device_timestep: Tensor, conditions: Tensor) -> Tensor:
        """Predict the noise, compiled after `COMPILE_AFTER` images.

        Only full batches are, so that one shape is compiled.
        """
        if self._may_compile and self._generated_count >= COMPILE_AFTER and len(latents) == 2 * self.batch_size:
            from torch._dynamo.exc import TorchDynamoException

            self._compiled = self._compiled or torch.compile(self._predict_noise, dynamic=False, fullgraph=True)
            try:
                return self._compiled(latents, device_timestep.clone(), conditions)
            except TorchDynamoException:  # No Triton or no C compiler: fall back to eager mode.
                self._may_compile = False
        return self._predict_noise(latents, device_timestep, conditions)


class _Upsampler(nn.Module):
    """An upsampling `ResnetBlock2D` whose first convolution runs before the doubling, in 4/9 of the operations."""

    def __init__(self, resnet: Any) -> None:
        super().__init__()
        conv_weight = resnet.conv1.weight.detach()
        taps = _TAPS.to(conv_weight.device)
        folded_weight = torch.einsum("ay,bx,oiyx->ioab", taps, taps, conv_weight.float())
        self.weight, self.bias = nn.Parameter(folded_weight.to(conv_weight.dtype)), resnet.conv1.bias
        self.norm1, self.norm2, self.conv2 = resnet.norm1, resnet.norm2, resnet.conv2
        self.time_projection = resnet.time_emb_proj

    def forward(self, feature_maps: Tensor, time_embedding: Tensor) -> Tensor:
        hidden_states = conv_transpose2d(silu(self.norm1(feature_maps)), self.weight, self.bias, stride=2, padding=1)
        scale, shift = self.time_projection(silu(time_embedding))[:, :, None, None].chunk(2, dim=1)
        hidden_states = self.conv2(silu(torch.addcmul(shift, self.norm2(hidden_states), 1 + scale)))
        return hidden_states + interpolate(feature_maps, scale_factor=2.0, mode="nearest")


def _make_step_scheduler(steps: int) -> DDIMScheduler:
    scheduler = make_scheduler()
    scheduler.set_timesteps(steps)
    return scheduler


def _sample_noise(shape: tuple[int, ...]) -> Tensor:
    """Return noise from a newly seeded CPU generator, so that it is the same on any device and on every call."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(_SEED))
