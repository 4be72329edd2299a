import json
import shutil
from functools import partialmethod
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from sae.errors import ModelUnavailableError, UserError
from steering.pipelines import load_pipeline
from steering.sampling import BLANK, NOT_FINITE, REFUSED, Request, Sampler, derive_noise_seed
from tests.support import mock_hub, tiny_pipelines

FAST_ARGUMENTS = {"num_inference_steps": 2, "height": 16, "width": 16}
REQUESTS = [Request("a kettle", 1), Request("a goat", 2), Request("a kettle", 3)]


@pytest.fixture(scope="module")
def saved_pipelines(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    tiny_pipelines.build_stable_diffusion().save_pretrained(root / "sd")
    tiny_pipelines.build_flux().save_pretrained(root / "flux")
    return root


@pytest.fixture
def model_directory(saved_pipelines, tmp_path):
    return shutil.copytree(saved_pipelines / "sd", tmp_path / "sd")


@pytest.fixture
def pipeline(saved_pipelines):
    return load_pipeline(str(saved_pipelines / "sd"), "cpu").pipeline


def stack_pixels(samples):
    return np.stack([np.asarray(sample.image) for sample in samples]).astype(int)


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_sample_depends_only_on_prompt_and_seed(saved_pipelines, name):
    sampler = Sampler(
        load_pipeline(str(saved_pipelines / name), "cpu").pipeline, FAST_ARGUMENTS | {"negative_prompt": "mud"}
    )
    unbatched_pixels = stack_pixels(sampler.sample(REQUESTS))
    # Not through `sample`, whose retry would hide a batch that fails.
    assert np.abs(stack_pixels(sampler._generate_batch(REQUESTS[::-1]))[::-1] - unbatched_pixels).max() <= 1
    assert np.abs(unbatched_pixels[0] - unbatched_pixels[2]).mean() > 5


def test_sample_matches_diffusers_output(pipeline):
    expected = pipeline("a kettle", generator=torch.Generator().manual_seed(1), **FAST_ARGUMENTS).images[0]
    assert np.array_equal(stack_pixels(Sampler(pipeline, FAST_ARGUMENTS).sample(REQUESTS[:1]))[0], expected)


def test_noise_seed_is_stable_and_differs_by_prompt_and_seed():
    assert derive_noise_seed("p001", 0) == 1474918581
    assert len({derive_noise_seed(name, seed) for name in ("p1", "p2", "1p") for seed in (0, 1, 11)}) == 9


@pytest.mark.parametrize(
    ("parameter_path", "value", "reason"),
    [
        ("safety_checker.concept_embeds_weights", -5.0, REFUSED),
        ("vae.decoder.conv_out.bias", float("nan"), NOT_FINITE),
        ("vae.decoder.conv_out.bias", -99.0, BLANK),
    ],
)
def test_sample_with_failed_image_returns_reason(pipeline, parameter_path, value, reason):
    component, _, name = parameter_path.partition(".")
    getattr(pipeline, component).get_parameter(name).data.fill_(value)
    assert list(Sampler(pipeline, FAST_ARGUMENTS).sample(REQUESTS[:2], 2)) == [(None, reason)] * 2


def test_sample_with_exception_fails_only_that_prompt(pipeline, monkeypatch):
    encode = pipeline.encode_prompt

    def encode_or_raise(prompt, *args, **kwargs):
        if "a goat" in prompt:
            raise RuntimeError("no\ngoats")
        return encode(prompt, *args, **kwargs)

    monkeypatch.setattr(pipeline, "encode_prompt", encode_or_raise)
    failures = [sample.failure for sample in Sampler(pipeline, FAST_ARGUMENTS).sample(REQUESTS, 3)]
    assert failures == [None, "error: RuntimeError: no goats", None]


def test_sampler_settings_include_defaults_and_reject_unknown_keys(pipeline):
    assert (
        Sampler(pipeline, FAST_ARGUMENTS).get_settings().items() >= (FAST_ARGUMENTS | {"guidance_scale": 7.5}).items()
    )
    for name in ("steps", "generator", "kwargs"):
        with pytest.raises(UserError, match=f"no setting '{name}'.*num_inference_steps"):
            Sampler(pipeline, {name: 1})


def generate_stock_pixels(pipeline, **arguments):
    output = pipeline("a kettle", generator=torch.Generator().manual_seed(1), **FAST_ARGUMENTS, **arguments)
    return np.asarray(output.images[0])


def build_flux_with_default_cfg():
    """Return a pipeline with Qwen-Image's guidance: no embedding, and a default `true_cfg_scale` of 4."""
    pipeline = tiny_pipelines.build_flux()
    call = partialmethod(type(pipeline).__call__, true_cfg_scale=4.0)
    pipeline.__class__ = type("DefaultCfgPipeline", (type(pipeline),), {"__call__": call})
    return pipeline


@pytest.mark.parametrize(
    ("build_pipeline", "arguments", "expected_scale"),
    [
        (tiny_pipelines.build_flux, {"true_cfg_scale": 4}, 4),
        (build_flux_with_default_cfg, {}, 4),
        (build_flux_with_default_cfg, {"guidance_scale": 6}, 6),
        (build_flux_with_default_cfg, {"guidance_scale": 1, "true_cfg_scale": 3}, 3),
    ],
)
def test_sampler_with_true_cfg_scale_applies_and_records_guidance(build_pipeline, arguments, expected_scale):
    pipeline = build_pipeline()
    pipeline.text_encoder_2.eval()
    sampler = Sampler(pipeline, FAST_ARGUMENTS | arguments)
    expected = generate_stock_pixels(pipeline, true_cfg_scale=expected_scale, negative_prompt=" ")
    np.testing.assert_array_equal(stack_pixels(sampler.sample(REQUESTS[:1]))[0], expected)
    assert not np.array_equal(generate_stock_pixels(pipeline, true_cfg_scale=expected_scale), expected)
    settings = sampler.get_settings()
    assert (settings["true_cfg_scale"], settings["negative_prompt"]) == (expected_scale, " ")
    assert "guidance_scale" not in settings


@pytest.mark.parametrize("build_pipeline", [tiny_pipelines.build_flux, build_flux_with_default_cfg])
def test_sampler_settings_omit_guidance_arguments_without_effect(build_pipeline):
    settings = Sampler(build_pipeline(), {"guidance_scale": 0, "negative_prompt": "mud"}).get_settings()
    assert settings["true_cfg_scale"] == 1 and not settings.keys() & {"guidance_scale", "negative_prompt"}


def test_sampler_accepts_guidance_scale_only_with_guidance_embedding():
    sampler = Sampler(tiny_pipelines.build_flux(guidance_embeds=True), {"guidance_scale": 5})
    assert sampler.get_settings()["guidance_scale"] == 5
    with pytest.raises(UserError, match=r"ignores guidance_scale, so 5 would have no effect.*true_cfg_scale"):
        Sampler(tiny_pipelines.build_flux(), {"guidance_scale": 5})


@pytest.mark.parametrize("is_distilled", [False, True])
def test_sampler_settings_for_flux2_klein_have_guidance_scale_unless_distilled(is_distilled):
    from diffusers import Flux2KleinPipeline

    pipeline = Flux2KleinPipeline(None, None, None, None, None, is_distilled=is_distilled)
    assert ("guidance_scale" in Sampler(pipeline).get_settings()) is not is_distilled


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")])
def test_load_pipeline_out_of_memory_raises_with_hint(saved_pipelines, monkeypatch, error):
    monkeypatch.setattr("diffusers.DiffusionPipeline.to", Mock(side_effect=error))
    with pytest.raises(ModelUnavailableError, match=r"sd does not fit in the free memory of cpu\. Use --precision"):
        load_pipeline(str(saved_pipelines / "sd"), "cpu")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    yield from mock_hub.serve_hub({}, tmp_path, monkeypatch)


def test_load_pipeline_with_hub_timeout_uses_cache(saved_pipelines, hub, tmp_path, monkeypatch):
    cache_directory = tmp_path / "cache" / "models--owner--name"
    shutil.copytree(saved_pipelines / "sd", cache_directory / "snapshots" / mock_hub.COMMIT)
    (cache_directory / "refs").mkdir()
    (cache_directory / "refs" / "main").write_text(mock_hub.COMMIT)
    monkeypatch.setattr("sae.hub._MAX_TIMEOUT_SECONDS", 0.1)
    hub.silent = True
    loaded_pipeline = load_pipeline("owner/name", "cpu")
    assert (loaded_pipeline.revision, loaded_pipeline.unconfirmed) == (mock_hub.COMMIT, True)


def test_load_pipeline_with_hub_id_returns_commit_and_confirmation(saved_pipelines, tmp_path, monkeypatch):
    from huggingface_hub import constants

    commit, cache_directory = "a" * 40, tmp_path / "models--someone--tiny"
    shutil.copytree(saved_pipelines / "sd", cache_directory / "snapshots" / commit)
    (cache_directory / "refs").mkdir()
    (cache_directory / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    loaded_pipeline = load_pipeline("someone/tiny", "cpu")
    assert (loaded_pipeline.revision, loaded_pipeline.weights) == (
        commit,
        load_pipeline(str(saved_pipelines / "sd"), "cpu").weights,
    )
    assert loaded_pipeline.unconfirmed
    for hub_commit, expected in ((commit, False), ("b" * 40, True)):
        hub_info = SimpleNamespace(sha=hub_commit)
        monkeypatch.setattr("steering.pipelines.model_info", lambda model, revision, hub_info=hub_info: hub_info)
        assert load_pipeline("someone/tiny", "cpu").unconfirmed is expected


def test_load_pipeline_with_variant_of_one_component_loads_that_variant(model_directory):
    weights_path = model_directory / "unet" / "diffusion_pytorch_model.safetensors"
    zeros = {name: torch.zeros_like(tensor) for name, tensor in load_file(weights_path).items()}
    save_file(zeros, weights_path.with_suffix(".fp16.safetensors"), {"format": "pt"})
    loaded_pipeline = load_pipeline(str(model_directory), "cpu", variant="fp16")
    assert not loaded_pipeline.pipeline.unet.conv_in.weight.any()
    assert not loaded_pipeline.unconfirmed


@pytest.mark.parametrize("file", ["unet/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"])
def test_load_pipeline_with_component_loaded_by_diffusers_checks_its_weights(model_directory, file, monkeypatch):
    monkeypatch.setattr("steering.pipelines._find_model_classes", lambda pipeline_class, directory: {})
    load_pipeline(str(model_directory), "cpu")
    save_file(dict(list(load_file(model_directory / file).items())[1:]), model_directory / file, {"format": "pt"})
    with pytest.raises(ModelUnavailableError, match=f"lacks some weights .* in {file.partition('/')[0]}"):
        load_pipeline(str(model_directory), "cpu")


@pytest.mark.parametrize("file", ["unet/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"])
def test_load_pipeline_with_missing_weights_raises(model_directory, file):
    save_file(dict(list(load_file(model_directory / file).items())[1:]), model_directory / file, {"format": "pt"})
    with pytest.raises(ModelUnavailableError, match="lacks some weights"):
        load_pipeline(str(model_directory), "cpu")


def test_load_pipeline_with_pickled_weights_raises(model_directory):
    file = model_directory / "unet" / "diffusion_pytorch_model.safetensors"
    torch.save(load_file(file), file.with_suffix(".bin"))
    file.unlink()
    with pytest.raises(ModelUnavailableError, match="safetensors"):
        load_pipeline(str(model_directory), "cpu")


@pytest.mark.parametrize(("key", "file"), [("_class_name", "own.py"), ("unet", "unet/own.py")])
def test_load_pipeline_with_custom_code_does_not_run_it(model_directory, key, file):
    (model_directory / file).write_text(f"open({str(model_directory / 'ran')!r}, 'w').close()\n")
    index = json.loads((model_directory / "model_index.json").read_text())
    (model_directory / "model_index.json").write_text(json.dumps(index | {key: ["own", "Own"]}))
    with pytest.raises(ModelUnavailableError, match="code"):
        load_pipeline(str(model_directory), "cpu")
    assert not (model_directory / "ran").exists()
