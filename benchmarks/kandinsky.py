"""Kandinsky prototypes against diffusers' stock pipeline, on full-size random weights. Nothing is downloaded.

On a GPU: `python benchmarks/kandinsky.py`. It needs about 20 GB there, and some minutes to compile.
On a CPU, in 8 GB: `python benchmarks/kandinsky.py --size 128 --steps 3 --rounds 1 --encoder-layers 1`.
Only the count of operations, in seconds: `python benchmarks/kandinsky.py --rounds 0`.
"""

import argparse
import time
from collections.abc import Callable
from unittest.mock import patch

import numpy as np
import torch
from diffusers import KandinskyV22Pipeline, UNet2DConditionModel, VQModel
from torch.utils.flop_counter import FlopCounterMode
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from sae.dictionary import Dictionary
from sae.ops.devices import find_device
from sae.space import Space
from steering import kandinsky, kandinsky_sampler
from steering.prototypes import render_prototypes
from steering.sphere import render_sphere

DIM, CONCEPT_COUNT, PROTOTYPE_COUNT = 1280, 20_480, 16_400


def build_full_size_models() -> dict[str, torch.nn.Module]:
    unet = UNet2DConditionModel(
        in_channels=4,
        out_channels=8,
        sample_size=64,
        block_out_channels=(384, 768, 1152, 1536),
        layers_per_block=3,
        down_block_types=("ResnetDownsampleBlock2D", *["SimpleCrossAttnDownBlock2D"] * 3),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        up_block_types=(*["SimpleCrossAttnUpBlock2D"] * 3, "ResnetUpsampleBlock2D"),
        attention_head_dim=64,
        cross_attention_dim=768,
        encoder_hid_dim=DIM,
        encoder_hid_dim_type="image_proj",
        addition_embed_type="image",
        resnet_time_scale_shift="scale_shift",
    )
    movq = VQModel(
        block_out_channels=(128, 256, 256, 512),
        layers_per_block=2,
        down_block_types=(*["DownEncoderBlock2D"] * 3, "AttnDownEncoderBlock2D"),
        up_block_types=("AttnUpDecoderBlock2D", *["UpDecoderBlock2D"] * 3),
        latent_channels=4,
        vq_embed_dim=4,
        num_vq_embeddings=16384,
        norm_type="spatial",
    )
    assert [model.num_parameters() for model in (unet, movq)] == [1_253_057_288, 67_832_495]
    return {"unet": unet.eval(), "movq": movq.eval()}


class RandomBigG:
    any_size = False

    def __init__(self, device: torch.device, dtype: torch.dtype, layers: int) -> None:
        config = CLIPVisionConfig(
            hidden_size=1664,
            intermediate_size=8192,
            num_hidden_layers=layers,
            num_attention_heads=16,
            patch_size=14,
            projection_dim=DIM,
            hidden_act="gelu",
        )
        with device:
            self.model = CLIPVisionModelWithProjection(config).to(dtype).eval().requires_grad_(False)
        self.device = device
        self.space = Space(kandinsky.KANDINSKY_ENCODER, DIM, "transformers", "image_encoder", size=224)

    def embed_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels.to(self.device, self.model.dtype)).image_embeds.float()


def count_operations(size: int, steps: int) -> None:
    def count_teraflops(function: Callable[[], object]) -> float:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            function()
        return counter.get_total_flops() / 1e12

    with torch.device("meta"):
        unet, movq = build_full_size_models().values()
        latents, embedding = torch.zeros(1, 4, size // 8, size // 8), torch.zeros(1, DIM)

    def run_unet() -> object:
        return unet(latents, 0, None, added_cond_kwargs={"image_embeds": embedding})

    stock_tflop, movq_tflop = (
        count_teraflops(run_unet),
        count_teraflops(lambda: movq.decode(latents, force_not_quantize=True)),
    )
    kandinsky_sampler.KandinskySampler(unet, movq, embedding)
    louvre_tflop = count_teraflops(run_unet)
    print(
        f"TFLOP at {size} px: a UNet pass {stock_tflop:.3f} stock and {louvre_tflop:.3f} ours, "
        f"the MoVQ {movq_tflop:.3f}"
    )
    for step_count in sorted({steps, kandinsky.STEPS}):
        image_tflop = (2 * step_count - 1 + 1 / kandinsky_sampler.CUDA_BATCH_SIZE) * louvre_tflop + movq_tflop
        print(
            f"{step_count} steps: {2 * step_count * stock_tflop + movq_tflop:.1f} TFLOP a picture stock "
            f"and {image_tflop:.1f} ours; "
            f"{PROTOTYPE_COUNT:,} in an hour need {image_tflop * PROTOTYPE_COUNT / 3600:.0f} TFLOP/s"
        )


def time_pipelines(size: int, steps: int, rounds: int, encoder_layers: int) -> None:
    device = find_device()
    on_cuda = device.type == "cuda"
    dtype, batch_size = (torch.float16, kandinsky_sampler.CUDA_BATCH_SIZE) if on_cuda else (torch.float32, 1)

    def time_per_image(name: str, function: Callable[[], object], image_count: int) -> float:
        """Return seconds per image. `function` copies its images to the host, so no GPU work is pending."""
        function()
        start, start_cpu = time.perf_counter(), time.process_time()
        for _ in range(rounds):
            function()
        image_seconds, cpu_seconds = (
            (time.perf_counter() - start) / rounds / image_count,
            (time.process_time() - start_cpu) / rounds / image_count,
        )
        print(
            f"{name}: {image_seconds:.3f} s a picture ({cpu_seconds:.3f} s of CPU), "
            f"{3600 / image_seconds:,.0f} an hour",
            flush=True,
        )
        return image_seconds

    torch.manual_seed(0)
    with device:
        models = {name: model.half() if on_cuda else model for name, model in build_full_size_models().items()}
    encoder = RandomBigG(device, dtype, encoder_layers)
    directions = np.random.default_rng(0).standard_normal((CONCEPT_COUNT, DIM), np.float32) / DIM**0.5
    zeros = np.zeros(CONCEPT_COUNT, np.float32)
    dictionary = Dictionary(encoder.space, directions, zeros, directions, zeros[:DIM], zeros)
    print(
        f"{torch.cuda.get_device_name() if on_cuda else 'CPU'}, {dtype}, {size} px, {steps} steps, batch {batch_size}"
    )

    pipeline = KandinskyV22Pipeline(**models, scheduler=kandinsky_sampler.make_scheduler())
    pipeline.set_progress_bar_config(disable=True)

    def run_stock(image_count: int) -> object:
        embeddings = torch.from_numpy(directions[:image_count])
        return pipeline(embeddings, -embeddings, size, size, steps, kandinsky_sampler.GUIDANCE).images

    baselines = {
        image_count: time_per_image(
            f"stock, {image_count} a call", lambda image_count=image_count: run_stock(image_count), image_count
        )
        for image_count in sorted({1, batch_size})
    }

    kandinsky.SIZE, kandinsky.PROTOTYPE_STEPS = size, steps
    with patch.object(kandinsky, "_load_model", lambda kind, subfolder, dtype: models[subfolder]):
        decoder = kandinsky.KandinskyDecoder(encoder)

    def run_louvre() -> object:
        return decoder.decode(render_sphere, directions[:batch_size], directions)

    image_seconds = time_per_image("ours", run_louvre, batch_size)
    if on_cuda:
        kandinsky_sampler.COMPILE_AFTER, start = 0, time.perf_counter()
        run_louvre()
        print(f"compiling: {time.perf_counter() - start:.0f} s, once")
        image_seconds = time_per_image("ours, compiled as in a long run", run_louvre, batch_size)
    for image_count, baseline in baselines.items():
        print(
            f"{baseline / image_seconds:.2f} times the rate of the stock pipeline at {image_count} a call (target: 2)"
        )
    total_seconds = time_per_image(
        "ours, with files encoded, read back and checked",
        lambda: render_prototypes(decoder, encoder, dictionary, list(range(batch_size)), [10.0] * batch_size),
        batch_size,
    )
    print(
        f"{PROTOTYPE_COUNT:,} prototypes: {PROTOTYPE_COUNT * total_seconds / 60:.0f} minutes "
        "(target: 60 on an H100, at the defaults)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=kandinsky.SIZE)
    parser.add_argument("--steps", type=int, default=kandinsky.PROTOTYPE_STEPS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--encoder-layers", type=int, default=48)
    options = parser.parse_args()
    count_operations(options.size, options.steps)
    if options.rounds:
        time_pipelines(options.size, options.steps, options.rounds, options.encoder_layers)
