import hashlib
import shutil
from copy import copy
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from diffusers import (
    DDIMScheduler,
    DDPMScheduler,
    KandinskyV22Img2ImgPipeline,
    KandinskyV22Pipeline,
    UNet2DConditionModel,
    VQModel,
)
from PIL import Image
from safetensors.torch import load_file, save_file
from torch._dynamo.exc import TorchDynamoException
from torch.utils.flop_counter import FlopCounterMode

from sae.encoders import embed_images
from sae.errors import LouvreError, ModelUnavailableError, UserError
from sae.images import read_image
from steering import kandinsky, kandinsky_sampler
from steering.decoders import load_decoder
from steering.kandinsky import KandinskyDecoder
from steering.prototypes import render_prototypes
from steering.sphere import render_sphere, render_white_sphere
from tests.support import tiny_pipelines

STEPS = {"PROTOTYPE_STEPS": 3, "STEPS": 7}
WEIGHTS = "diffusion_pytorch_model.safetensors"
RESIDUALS = np.random.default_rng(0).normal(size=(3, 32)).astype(np.float32)


@pytest.fixture(scope="module")
def saved_pipeline_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kandinsky")
    tiny_pipelines.build_kandinsky().save_pretrained(directory)
    return directory


@pytest.fixture(autouse=True)
def model_directory(saved_pipeline_directory, clip_directory, tmp_path, monkeypatch):
    """A local copy that replaces the hub's model, with the tiny CLIP as its encoder."""
    directory = shutil.copytree(saved_pipeline_directory, tmp_path / "model")
    checksum = hashlib.sha256((clip_directory / "model.safetensors").read_bytes()).hexdigest()
    for name, value in {"KANDINSKY": str(directory), "ENCODER_SHA256": checksum, "SIZE": 64, **STEPS}.items():
        monkeypatch.setattr(kandinsky, name, value)
    return directory


def decode_sphere(decoder, residuals):
    return np.stack(decoder.decode(render_sphere, residuals, np.eye(32))).astype(int)


def replace_space(encoder, **changes):
    encoder = copy(encoder)
    encoder.space = replace(encoder.space, **changes)
    return encoder


def make_photograph(width, height):
    coarse_pixels = np.random.default_rng(1).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse_pixels).resize((width, height), Image.Resampling.BICUBIC)


@pytest.fixture
def stock_generator(clip_encoder, clip_directory, model_directory):
    """A function that runs diffusers' pipeline under DDIM, as its documentation describes."""

    def generate_images(pipeline_class, source, residuals, **options):
        pipeline = pipeline_class.from_pretrained(model_directory)
        pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, set_alpha_to_one=False)
        pipeline.scheduler.step = partial(pipeline.scheduler.step, use_clipped_model_output=True)
        model = transformers.CLIPVisionModelWithProjection.from_pretrained(clip_directory)
        images = pipeline(
            image_embeds=torch.from_numpy(embed_images(clip_encoder, [source]) + residuals),
            negative_image_embeds=model(torch.zeros(len(residuals), 3, 32, 32)).image_embeds,
            generator=[torch.Generator().manual_seed(0) for _ in residuals],
            **options,
        ).images
        return np.stack(images).astype(int)

    return generate_images


def test_decode_matches_stock_pipeline_with_ddim(clip_encoder, stock_generator):
    expected = stock_generator(
        KandinskyV22Pipeline, render_white_sphere(64), RESIDUALS, height=64, width=64, num_inference_steps=3
    )
    assert np.abs(decode_sphere(load_decoder("kandinsky", clip_encoder), RESIDUALS) - expected).max() <= 1


def test_decode_with_clipping_takes_steps_consistent_with_shipped_ddpm_scheduler(clip_encoder, monkeypatch):
    """With `eta` 1 and no added noise, a DDIM step is DDPM's posterior mean."""
    calls, original_step = [], DDIMScheduler.step

    def record_step(*arguments, **options):
        calls.append((arguments, options))
        return original_step(*arguments, **options)

    monkeypatch.setattr(DDIMScheduler, "step", record_step)
    decode_sphere(load_decoder("kandinsky", clip_encoder), RESIDUALS[:1])
    (scheduler, noise, timestep, latents), options = calls[0]
    zeros = torch.zeros_like(latents)
    monkeypatch.setattr("diffusers.schedulers.scheduling_ddpm.randn_tensor", lambda *_, **__: zeros)
    ddpm_scheduler = DDPMScheduler.from_config(scheduler.config)
    ddpm_scheduler.set_timesteps(scheduler.num_inference_steps)
    expected = ddpm_scheduler.step(noise, timestep, latents)
    assert expected.pred_original_sample.abs().max() == 1
    actual = original_step(scheduler, noise, timestep, latents, eta=1.0, variance_noise=zeros, **options)
    torch.testing.assert_close(actual.prev_sample, expected.prev_sample, atol=1e-4, rtol=0)


def test_stylize_with_wide_image_matches_stock_pipeline(clip_encoder, stock_generator, monkeypatch):
    monkeypatch.setattr(kandinsky, "SIZE", 90)
    image = make_photograph(128, 64)
    expected = stock_generator(KandinskyV22Pipeline, image, RESIDUALS[:1], height=64, width=128, num_inference_steps=7)
    assert np.abs(KandinskyDecoder(clip_encoder).stylize(image, RESIDUALS[0], np.eye(32)) - expected[0]).max() <= 1


def test_stylize_with_keep_layout_matches_stock_img2img_pipeline(clip_encoder, stock_generator, monkeypatch):
    monkeypatch.setattr(kandinsky, "SIZE", 90)
    image = make_photograph(128, 64)
    # Given a height and a width, the stock pipeline swaps them.
    options = {"image": image, "height": None, "width": None, "num_inference_steps": 7}
    expected = stock_generator(KandinskyV22Img2ImgPipeline, image, RESIDUALS[:1], **options)
    stylized_image = load_decoder("kandinsky-img2img", clip_encoder).stylize(image, RESIDUALS[0], np.eye(32))
    assert np.abs(stylized_image - expected[0]).max() <= 1


@pytest.mark.parametrize("keep_layout", [False, True])
def test_stylize_with_any_size_and_mode_preserves_size(clip_encoder, keep_layout):
    decoder = KandinskyDecoder(clip_encoder, keep_layout)
    for size, mode in [((76, 100), "RGBA"), ((100, 76), "L"), ((300, 3), "RGB")]:
        stylized_image = decoder.stylize(make_photograph(*size).convert(mode), RESIDUALS[0], np.eye(32))
        assert (stylized_image.size, stylized_image.mode) == (size, "RGB")


@pytest.mark.parametrize(
    ("size", "expected"), [((100, 100), (512, 512)), ((512, 341), (640, 448)), ((3, 900), (64, 1024))]
)
def test_generation_size_has_model_area_in_multiples_of_64(monkeypatch, size, expected):
    monkeypatch.setattr(kandinsky, "SIZE", 512)
    assert kandinsky._compute_generation_size(*size) == expected


def test_stylize_with_tiny_strength_takes_one_step(clip_encoder, monkeypatch):
    monkeypatch.setattr(kandinsky, "IMG2IMG_STRENGTH", 0.01)
    reported_fractions = []
    KandinskyDecoder(clip_encoder, keep_layout=True).stylize(
        make_photograph(64, 64), RESIDUALS[0], np.eye(32), reported_fractions.append
    )
    assert reported_fractions == [1]


@pytest.mark.parametrize("keep_layout", [False, True])
def test_decode_called_repeatedly_uses_same_noise(clip_encoder, keep_layout):
    decoder = KandinskyDecoder(clip_encoder, keep_layout)
    first_image, other_image, repeated_image = (
        decode_sphere(decoder, strength * RESIDUALS[:1]) for strength in (1, 3, 1)
    )
    np.testing.assert_array_equal(first_image, repeated_image)
    assert np.abs(first_image - other_image).max() > 1


def test_sampler_on_meta_device_does_not_synchronise(model_directory):
    """A meta tensor has no data, so any operation that would synchronise with a GPU raises."""
    unet, movq = (
        UNet2DConditionModel.from_pretrained(model_directory / "unet"),
        VQModel.from_pretrained(model_directory / "movq"),
    )
    sampler = kandinsky_sampler.KandinskySampler(unet.to("meta"), movq.to("meta"), torch.zeros(1, 32))
    assert sampler.generate_images(torch.zeros(2, 32), 64, 128, 2, lambda fraction: None).shape == (2, 3, 128, 64)


def test_sampler_uses_fewer_flops_than_stock_pipeline(clip_encoder, stock_generator):
    decoder = KandinskyDecoder(clip_encoder)
    with FlopCounterMode(display=False) as sampler_counter:
        decode_sphere(decoder, RESIDUALS)
    with FlopCounterMode(display=False) as stock_counter:
        stock_generator(
            KandinskyV22Pipeline, render_white_sphere(64), RESIDUALS, height=64, width=64, num_inference_steps=3
        )
    unet_flops = [
        sum(counter.get_flop_counts()["UNet2DConditionModel"].values()) for counter in (sampler_counter, stock_counter)
    ]
    # 16 passes instead of 18, and each is cheaper.
    assert unet_flops[0] < 0.97 * 16 / 18 * unet_flops[1]


def test_decode_in_float16_approximates_float32(clip_encoder):
    unet = kandinsky._load_model(UNet2DConditionModel, "unet", torch.float16)
    movq = kandinsky._load_model(VQModel, "movq", torch.float16)
    assert {tensor.dtype for model in (unet, movq) for tensor in model.parameters()} == {torch.float16}
    decoder = KandinskyDecoder(clip_encoder, keep_layout=True)
    float32_images = decode_sphere(decoder, RESIDUALS[:1])
    decoder.sampler = kandinsky_sampler.KandinskySampler(unet, movq, decoder.sampler._negative)
    assert np.abs(decode_sphere(decoder, RESIDUALS[:1]) - float32_images).mean() < 1


@pytest.fixture
def compiling_decoder(clip_encoder, monkeypatch):
    """A decoder that compiles after one image, as one on CUDA does after `COMPILE_AFTER`."""
    monkeypatch.setattr(kandinsky_sampler, "COMPILE_AFTER", 1)
    decoder = KandinskyDecoder(clip_encoder)
    decoder.sampler._may_compile = True
    return decoder


def test_sampler_in_long_run_compiles_one_graph(compiling_decoder, monkeypatch):
    graphs = []
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    eager_images = decode_sphere(compiling_decoder, RESIDUALS[:1])
    assert not graphs
    np.testing.assert_array_equal(decode_sphere(compiling_decoder, RESIDUALS[:1]), eager_images)
    decode_sphere(compiling_decoder, RESIDUALS[1:2]), decode_sphere(compiling_decoder, RESIDUALS)
    assert len(graphs) == 1


def test_sampler_without_compiler_falls_back_to_eager_mode(compiling_decoder, monkeypatch):
    def raise_compile_error(*inputs):
        raise TorchDynamoException("no compiler")

    monkeypatch.setattr(torch, "compile", lambda function, **options: raise_compile_error)
    np.testing.assert_array_equal(
        decode_sphere(compiling_decoder, RESIDUALS[:1]), decode_sphere(compiling_decoder, RESIDUALS[:1])
    )


def test_decode_depends_on_residual_and_not_on_batch(clip_encoder):
    decoder = load_decoder("kandinsky", clip_encoder)
    batch_images = decode_sphere(decoder, RESIDUALS)
    assert np.abs(batch_images[2] - decode_sphere(decoder, RESIDUALS[2:])[0]).max() <= 1
    assert np.abs(batch_images[2] - batch_images[0]).max() > 10


@pytest.mark.parametrize("guidance", [1.0, 4.0])
def test_decode_with_float64_residuals_casts_them(clip_encoder, monkeypatch, guidance):
    monkeypatch.setattr(kandinsky_sampler, "GUIDANCE", guidance)
    assert decode_sphere(load_decoder("kandinsky", clip_encoder), RESIDUALS.astype(np.float64)).shape == (3, 64, 64, 3)


def test_decode_ignores_saved_scheduler_config(clip_encoder, model_directory):
    expected = decode_sphere(load_decoder("kandinsky", clip_encoder), RESIDUALS[:1])
    DDPMScheduler(variance_type="learned_range").save_pretrained(model_directory / "scheduler")
    np.testing.assert_array_equal(decode_sphere(load_decoder("kandinsky", clip_encoder), RESIDUALS[:1]), expected)


def test_load_decoder_with_float16_checkpoint_uses_float32_on_cpu(clip_encoder, model_directory):
    UNet2DConditionModel.from_pretrained(model_directory / "unet").half().save_pretrained(model_directory / "unet")
    assert load_decoder("kandinsky", clip_encoder).sampler.unet.dtype == torch.float32


def test_render_prototypes_with_kandinsky_prints_nothing(clip_encoder, colour_concepts, capfd):
    dictionary, strengths = colour_concepts
    prototypes = render_prototypes(
        load_decoder("kandinsky", clip_encoder), clip_encoder, dictionary, [0, 2], strengths[[0, 2]]
    )
    assert [read_image(prototype.webp).size for prototype in prototypes] == [(64, 64)] * 2
    assert capfd.readouterr() == ("", "")


def test_decode_with_non_finite_output_raises(clip_encoder):
    decoder = load_decoder("kandinsky", clip_encoder)
    decoder.sampler.unet.conv_out.bias.data.fill_(torch.nan)
    with pytest.raises(LouvreError, match="pixels that are not numbers"):
        decode_sphere(decoder, RESIDUALS[:1])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"weights": "0"}, "another encoder"), ({"layers": (1,)}, "inner layers"), ({"normalised": True}, "normalised")],
)
def test_load_decoder_with_other_space_raises_before_loading(clip_encoder, model_directory, changes, reason):
    shutil.rmtree(model_directory / "unet")
    with pytest.raises(UserError, match=f"its own encoder.* {reason}. Use --decoder inversion"):
        load_decoder("kandinsky", replace_space(clip_encoder, **changes))


def test_load_decoder_accepts_encoder_by_name(clip_encoder):
    named_encoder = replace_space(
        clip_encoder, model=kandinsky.KANDINSKY_ENCODER, subfolder="image_encoder", weights="0"
    )
    assert load_decoder("kandinsky", named_encoder).space == named_encoder.space


def test_load_decoder_out_of_memory_raises_with_hint(clip_encoder, monkeypatch):
    monkeypatch.setattr(kandinsky, "_load_model", lambda *_: Mock(to=Mock(side_effect=torch.OutOfMemoryError)))
    with pytest.raises(ModelUnavailableError, match=r"does not fit in the free memory of cpu.*--decoder inversion"):
        load_decoder("kandinsky", clip_encoder)


def test_load_decoder_without_weights_file_raises(clip_encoder, model_directory):
    (model_directory / "movq" / WEIGHTS).unlink()
    with pytest.raises(ModelUnavailableError, match=r"no weights .* --decoder inversion"):
        load_decoder("kandinsky", clip_encoder)


def test_load_decoder_with_corrupt_weights_raises(clip_encoder, model_directory):
    (model_directory / "movq" / WEIGHTS).write_bytes(b"cut short")
    with pytest.raises(ModelUnavailableError, match=r"Could not load .*movq"):
        load_decoder("kandinsky", clip_encoder)


def test_load_decoder_with_missing_tensor_raises(clip_encoder, model_directory, saved_pipeline_directory):
    tensors = load_file(saved_pipeline_directory / "unet" / WEIGHTS)
    del tensors["conv_out.bias"]
    save_file(tensors, model_directory / "unet" / WEIGHTS)
    with pytest.raises(ModelUnavailableError, match=r"lacks conv_out.bias"):
        load_decoder("kandinsky", clip_encoder)
