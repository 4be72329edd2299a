"""The monitor on real diffusers pipelines with tiny weights: saved checkpoints, and the training callback."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from sae.errors import LouvreError, ModelUnavailableError, UserError
from steering.checkpoints import replace_components
from steering.lora import ADAPTER_FILE_NAME, add_adapter, serialize_adapter
from steering.pipelines import load_pipeline
from steering.training_state import as_sample
from tests.support.tiny_pipelines import build_stable_diffusion

FAST_OPTIONS = {"limit": 5, "batch_size": 5, "arguments": {"num_inference_steps": 1}}


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "tiny"
    build_stable_diffusion().save_pretrained(directory)
    return directory


def save_adapter(directory, weight_scale):
    unet = build_stable_diffusion().unet
    for weights in add_adapter(unet, 2, 2, 0).values():
        weights.data.normal_(0, weight_scale)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / ADAPTER_FILE_NAME).write_bytes(serialize_adapter(unet))


def test_monitor_resamples_adapter_only_when_weights_change(workspace_copy, base_model, tmp_path):
    run_directory = tmp_path / "run"
    for name, weight_scale in (("checkpoint-9", 1), ("checkpoint-10", 0), ("", 0)):
        save_adapter(run_directory / name, weight_scale)
    first_details = workspace_copy.monitor(run_directory, base=base_model, **FAST_OPTIONS).details
    assert [(row["checkpoint"], row["drift"] > 0) for row in first_details["checkpoints"]] == [
        ("base", False),
        ("checkpoint-9", True),
        ("checkpoint-10", False),
    ]
    (run_directory / "base_model.json").write_text(json.dumps({"base_model_name_or_path": str(base_model)}))
    assert (first_details["new"], workspace_copy.monitor(run_directory, **FAST_OPTIONS).details["new"]) == (3, 0)
    save_adapter(run_directory / "checkpoint-9", 2)
    rerun_details = workspace_copy.monitor(run_directory, base=base_model, **FAST_OPTIONS).details
    assert (
        rerun_details["new"] == 1
        and rerun_details["checkpoints"][1]["drift"] != first_details["checkpoints"][1]["drift"]
    )
    with pytest.raises(UserError, match="was sampled with seeds 0 to 0, not 3 to 3"):
        workspace_copy.monitor(run_directory, base=base_model, name="run", seed=3, **FAST_OPTIONS)


def test_saved_unet_saved_pipeline_and_live_pipeline_give_equal_margins(workspace_copy, base_model, tmp_path):
    tuned_pipeline = build_stable_diffusion()
    tuned_pipeline.unet.conv_out.weight.data *= -1
    tuned_pipeline.unet.save_pretrained(tmp_path / "parts" / "unet")
    tuned_pipeline.save_pretrained(tmp_path / "whole")
    rows = workspace_copy.monitor([tmp_path / "parts", tmp_path / "whole"], base=base_model, **FAST_OPTIONS).details[
        "checkpoints"
    ]
    live_row = workspace_copy.monitor_callback(**FAST_OPTIONS)(0, tuned_pipeline)
    assert rows[0]["margin"] != rows[1]["margin"] == rows[2]["margin"] == live_row["margin"]


def rename_to_legacy_keys(directory):
    """Rename the tensors in `directory` to the keys of Stable Diffusion 1.5's files, from older library versions."""

    def rename_keys(component, map_key, **extra_tensors):
        [file] = (directory / component).glob("*.safetensors")
        save_file({map_key(name): weights.clone() for name, weights in load_file(file).items()} | extra_tensors, file)

    def map_attention_key(name):
        for current_key, legacy_key in {
            "to_q": "query",
            "to_k": "key",
            "to_v": "value",
            "to_out.0": "proj_attn",
        }.items():
            name = name.replace(current_key, legacy_key)
        return name

    rename_keys("vae", map_attention_key)
    rename_keys(
        "text_encoder", "text_model.{}".format, **{"text_model.embeddings.position_ids": torch.arange(77)[None]}
    )
    rename_keys("safety_checker", lambda name: name.replace("vision_model.", "vision_model." * 2))


def test_load_pipeline_with_legacy_keys_restores_weights(tmp_path):
    expected_pipeline, modified_pipeline = build_stable_diffusion(seed=1), build_stable_diffusion()
    expected_pipeline.save_pretrained(tmp_path)
    rename_to_legacy_keys(tmp_path)
    replace_components(modified_pipeline, [tmp_path / name for name in ("vae", "text_encoder", "safety_checker")])
    for pipeline in (modified_pipeline, load_pipeline(str(tmp_path), "cpu").pipeline):
        for name in ("vae", "text_encoder", "safety_checker"):
            torch.testing.assert_close(
                getattr(pipeline, name).state_dict(), getattr(expected_pipeline, name).state_dict()
            )


def test_monitor_with_unreadable_component_raises(workspace_copy, base_model, tmp_path):
    pipeline, component_directory = build_stable_diffusion(), tmp_path / "parts"
    pipeline.vae.save_pretrained(component_directory / "vae")
    pipeline.unet.save_pretrained(component_directory / "unet", safe_serialization=False)
    with pytest.raises(ModelUnavailableError, match=r"Could not load \S+unet"):
        workspace_copy.monitor(component_directory, base=base_model, **FAST_OPTIONS)
    [file] = component_directory.glob("vae/*.safetensors")
    save_file({name: weights.clone() for name, weights in load_file(file).items() if name != "quant_conv.bias"}, file)
    with pytest.raises(ModelUnavailableError, match=r"it lacks quant_conv\.bias"):
        replace_components(pipeline, [component_directory / "vae"])


@pytest.mark.parametrize("requested_base", [None, "maker/model"])
def test_monitor_loads_adapter_base_at_recorded_revision(workspace_copy, tmp_path, monkeypatch, requested_base):
    def fail_to_load(model, device, precision, revision, variant):
        raise ModelUnavailableError(f"{model} {revision} {variant}")

    monkeypatch.setattr("steering.pipelines.load_pipeline", fail_to_load)
    (tmp_path / ADAPTER_FILE_NAME).touch()
    base_config = {"base_model_name_or_path": "maker/model", "revision": "0abc", "variant": "fp16"}
    (tmp_path / "base_model.json").write_text(json.dumps(base_config))
    with pytest.raises(ModelUnavailableError, match="maker/model 0abc fp16"):
        workspace_copy.monitor(tmp_path, base=requested_base, **FAST_OPTIONS)


def test_gate_with_invalid_weights_or_other_prompts_raises(workspace_copy, base_model, tmp_path):
    gate_options = {"baseline": tmp_path / "baseline.json", "max_drift": 0.5}
    workspace_copy.monitor(base_model, save_baseline=gate_options["baseline"], **FAST_OPTIONS)
    assert workspace_copy.monitor(base_model, **gate_options, **FAST_OPTIONS).details["gate"]["passed"]
    save_file({"other.lora_A.weight": torch.ones(2, 2)}, tmp_path / "odd.safetensors")
    with pytest.raises(ModelUnavailableError, match="Could not load the adapter"):
        workspace_copy.monitor(tmp_path / "odd.safetensors", base=base_model, **gate_options, **FAST_OPTIONS)
    for overrides, expected_message in (
        ({"limit": 6}, "prompts 5 of louvre-1"),
        ({"seed": 1}, "seeds 0 to 0, not 1 to 1"),
    ):
        with pytest.raises(UserError, match=f"The baseline was sampled with {expected_message}"):
            workspace_copy.monitor(base_model, **gate_options, **FAST_OPTIONS | overrides)
    with pytest.raises(LouvreError, match="Every sample of tiny failed"):
        workspace_copy.monitor(base_model, **gate_options, **FAST_OPTIONS | {"arguments": {"height": 3, "width": 3}})


def test_gate_with_cached_model_and_offline_hub_raises(workspace_copy, base_model, tmp_path, monkeypatch):
    cache_directory, file = tmp_path / "hub" / "models--maker--model", tmp_path / "baseline.json"
    shutil.copytree(base_model, cache_directory / "snapshots" / ("a" * 40))
    (cache_directory / "refs").mkdir()
    (cache_directory / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache_directory.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert workspace_copy.monitor("maker/model", save_baseline=file, **FAST_OPTIONS).state == "done"
    with pytest.raises(LouvreError, match="The hub did not respond for maker/model"):
        workspace_copy.monitor("maker/model", baseline=file, max_drift=0.5, **FAST_OPTIONS)


def test_callback_preserves_training_state(workspace_copy):
    def capture_state():
        modes = [component.training for component in pipeline.unet.modules()]
        random_states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return (
            random_states,
            modes,
            pipeline.scheduler.timesteps.tolist(),
            torch.is_grad_enabled(),
            dict(pipeline.config),
        )

    def generate_noise(prompt, seed):
        observed_modes.append(pipeline.unet.training)
        return (torch.rand(3, 16, 16) + np.random.rand() + random.random()) / 3

    pipeline, observed_modes = build_stable_diffusion(), []
    pipeline.unet.train().conv_in.eval()
    initial_state = capture_state()
    callback = workspace_copy.monitor_callback(**FAST_OPTIONS)
    callback(0, pipeline)
    first_row, second_row = (callback(step, generate_noise, modules=[pipeline.unet]) for step in (1, 2))
    assert capture_state() == initial_state and not any(observed_modes) and first_row["margin"] == second_row["margin"]


def test_callback_applies_autocast_to_model_only(workspace_copy):
    def generate_image(prompt, seed):
        observed_modes.append(torch.is_autocast_enabled("cpu"))
        return np.random.default_rng(seed).random((16, 16, 3))

    callback, observed_modes = workspace_copy.monitor_callback(limit=5), []
    callback(0, generate_image)
    with torch.autocast("cpu"):
        assert workspace_copy.monitor_callback(limit=5)(1, generate_image)["drift"] == 0 and torch.is_autocast_enabled(
            "cpu"
        )
    assert observed_modes == [False] * 5 + [True] * 5


def test_callback_with_image_list_supports_resume_and_gate(workspace_copy, tmp_path):
    callback = workspace_copy.monitor_callback("loop", limit=7)
    images = [np.random.default_rng(seed).integers(0, 255, (16, 16, 3), np.uint8) for _, seed in callback.requests]
    callback(0, images)
    workspace_copy.monitor(name="loop", save_baseline=tmp_path / "baseline.json")
    assert callback(20, [None] * 7)["margin"] is None
    assert workspace_copy.monitor(name="loop", baseline=tmp_path / "baseline.json", max_drift=0.5).state == "failed"
    row = callback(10, [None, np.full((16, 16, 3), np.nan), *map(Image.fromarray, images[2:])])
    assert (row["n_failed"], row["drift"]) == (2, 0)
    assert callback(10, images)["n_failed"] == 0
    resumed_callback = workspace_copy.monitor_callback("loop", limit=7)
    assert resumed_callback.steps() == [0, 10, 20]
    resumed_callback.forget(after=10)
    assert workspace_copy.read_monitor("loop").checkpoints.step.tolist() == [0, 10]
    with pytest.raises(UserError, match="Give an image for each of the 7"):
        resumed_callback(30, images[1:])
    with pytest.raises(UserError, match="was sampled with prompts 7 of louvre-1"):
        workspace_copy.monitor_callback("loop", limit=8)


def test_callback_with_many_consecutive_failures_records_all_of_them(workspace_copy):
    row = workspace_copy.monitor_callback(limit=10)(0, [np.full((16, 16, 3), np.nan)] * 10)
    assert (row["n_images"], row["n_failed"]) == (0, 10)


def test_as_sample_with_out_of_range_pixels_raises():
    pixels = torch.rand(3, 8, 8, generator=torch.Generator().manual_seed(0))
    assert as_sample(pixels).image == as_sample(pixels.permute(1, 2, 0).numpy()[None]).image
    for invalid_pixels in (2 * pixels - 1, 255 * pixels):
        with pytest.raises(UserError, match="A sample runs from"):
            as_sample(invalid_pixels)
