"""What the profile loss adds to a training step: `python benchmarks/profile_loss.py [DIR]`.

Counts the operations and activations of Stable Diffusion 1.5's real architecture, on the meta device, which needs no
weights. With the DIR that benchmarks/finetune.py has written, it also times steps of the tiny model through the real
encoder.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from interp import Workspace
from steering.denoiser import Denoiser
from steering.finetuning import TrainingExamples, Tuner
from steering.lora import add_adapter
from steering.pipelines import load_pipeline
from steering.tuning_recipe import TuningRecipe


def count_teraflops(forward: Callable[[Tensor], Tensor], *shape: int) -> float:
    """Return the TFLOP of the forward and backward passes for one input of `shape`."""
    with FlopCounterMode(display=False) as counter:
        forward(torch.zeros(1, *shape, device="meta", requires_grad=True)).sum().backward()
    return counter.get_total_flops() / 1e12


def measure_activation_gb(forward: Callable[[Tensor], Tensor], *shape: int) -> float:
    """Return the GB of float32 activations saved for one input's backward pass. Fused attention saves no scores."""
    storage_sizes = {}

    def record_storage(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            storage_sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    def compute_fused_attention(query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> Tensor:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]

    with (
        patch("torch.nn.functional.scaled_dot_product_attention", compute_fused_attention),
        saved_tensors_hooks(record_storage, lambda saved_tensor: saved_tensor),
    ):
        forward(torch.zeros(1, *shape, device="meta", requires_grad=True))
    return sum(storage_sizes.values()) / 1e9


def count_operations() -> None:
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel(cross_attention_dim=768)
        add_adapter(unet, TuningRecipe.rank, TuningRecipe.rank, seed=0)
        blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
        vae = diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)
        dino_config = {"hidden_size": 384, "num_hidden_layers": 7, "num_attention_heads": 6}
        clip_config = {
            "hidden_size": 1664,
            "intermediate_size": 8192,
            "num_hidden_layers": 48,
            "num_attention_heads": 16,
        }
        encoders = {
            "DINOv2-S to block 7": transformers.Dinov2Model(transformers.Dinov2Config(**dino_config)),
            "CLIP ViT-bigG/14": transformers.CLIPVisionModel(
                transformers.CLIPVisionConfig(patch_size=14, **clip_config)
            ),
        }
        text_states, timestep = torch.zeros(1, 77, 768), torch.zeros(1)
    passes = {
        "UNet": lambda latent: unet(latent.detach(), timestep, text_states).sample,
        "decoder": lambda latent: vae.requires_grad_(False).decode(latent).sample,
    }
    summary = ", ".join(f"{name} {measure_activation_gb(forward, 4, 64, 64):.1f}" for name, forward in passes.items())
    print(f"GB of float32 activations an image at 512 px: {summary}")
    unet_tflop, decoder_tflop = (count_teraflops(forward, 4, 64, 64) for forward in passes.values())
    print(
        f"TFLOP an image at 512 px: UNet ({unet.num_parameters() / 1e6:.0f}M) {unet_tflop:.2f}, "
        f"decoder {decoder_tflop:.2f}"
    )
    recipe = TuningRecipe()
    low_noise_counts = np.random.default_rng(0).binomial(recipe.batch_size, recipe.profile_noise, 10**5)
    for name, encoder in encoders.items():
        encoder_tflop = count_teraflops(
            lambda pixels, model=encoder: model.requires_grad_(False)(pixels)[0], 3, 224, 224
        )
        print(f"  {name}: {encoder_tflop:.3f}. A step of {recipe.batch_size} images costs", end="")
        for profile_batch in (1, 2, 4):
            ratio = 1 + low_noise_counts.clip(max=profile_batch).mean() * (decoder_tflop + encoder_tflop) / (
                recipe.batch_size * unet_tflop
            )
            print(f" {ratio:.2f}x at --profile-batch {profile_batch};", end="")
        print()


def time_steps(directory: Path) -> None:
    loss = Workspace(directory / "workspace", device="cpu").profile_loss("artwork")
    tuners = {}
    for profile_batch in (0, 1, 2, 4):
        denoiser = Denoiser(load_pipeline(str(directory / "model"), "cpu").pipeline)
        examples = TrainingExamples([denoiser.encode_image(Image.new("RGB", (8, 8), "grey"))], [""])
        tuners[profile_batch] = Tuner(
            denoiser, examples, TuningRecipe(weight=min(profile_batch, 0.1), profile_batch=profile_batch or 1), loss
        )
    seconds = np.zeros((13, len(tuners)))
    for step, index in np.ndindex(seconds.shape):
        start = time.process_time()
        list(tuners.values())[index].step()
        seconds[step, index] = time.process_time() - start
    baseline, *step_times = seconds[1:].mean(0)
    print(f"The tiny model, CPU time a step: {1000 * baseline:.0f} ms without the loss")
    for profile_batch, step_time in zip((1, 2, 4), step_times, strict=True):
        print(f"  --profile-batch {profile_batch}: {1000 * step_time:.0f} ms, {step_time / baseline:.2f}x")


if __name__ == "__main__":
    count_operations()
    if sys.argv[1:]:
        time_steps(Path(sys.argv[1]))
