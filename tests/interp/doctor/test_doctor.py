import json
import shutil
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from interp import Workspace
from interp.doctor import diagnosis as job
from interp.doctor import model_checks as trials
from interp.doctor import requirements as needs
from steering.scenes import render_untextured_scene
from tests.support.mock_llm_server import COST_PER_CALL, MOCK_API_KEY

DiskUsage = namedtuple("Usage", "total used free")


@pytest.fixture
def local_settings(tiny_settings, tiny_encoder):
    """Settings that name only local models."""
    return {"encoder": tiny_settings["encoder"], **{name: {"model": str(tiny_encoder)} for name in ("label", "score")}}


@pytest.fixture
def mock_hub(monkeypatch):
    """A hub on which each model is 2 GB, with an empty cache. The value lists the requested models."""
    requested_models = []

    def download_snapshot(model, *, dry_run=False, local_files_only=False, **_):
        if local_files_only or model == "no/such":
            raise OSError("not found")
        assert dry_run
        requested_models.append(model)
        return [SimpleNamespace(filename="model.safetensors", file_size=2 * 10**9, will_download=True)]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    return requested_models


def run_doctor(directory, settings, **options):
    return {outcome.stage: outcome for outcome in Workspace(directory / "w", **settings).doctor(**options)}


def get_failures(outcomes):
    return {name: outcome.message for name, outcome in outcomes.items() if outcome.state == "failed"}


def test_doctor_with_cached_models_passes_and_writes_nothing(tmp_path, local_settings):
    outcomes = run_doctor(tmp_path, local_settings)
    assert not get_failures(outcomes) and {"device", "encoder", "label", "score", "disk"} <= outcomes.keys()
    assert not list(tmp_path.iterdir())


def test_doctor_with_paper_preset_reports_every_missing_requirement(tmp_path, louvre, mock_hub):
    exit_code, stdout, _ = louvre("doctor", "-w", tmp_path / "w", "--preset", "paper", "--device", "cpu", "--json")
    outcomes = {stage["stage"]: stage for stage in json.loads(stdout)["stages"]}
    assert exit_code == 1 and "need a GPU" in outcomes["device"]["message"]
    assert all("GEMINI_API_KEY" in outcomes[name]["message"] for name in ("label", "taxonomy"))
    assert outcomes["decoder"]["details"]["download"] == 4 * 10**9


def test_disk_check_counts_shared_model_once(tmp_path, mock_hub, monkeypatch):
    # The labeller and the judge are one model, so the default preset downloads two.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: DiskUsage(0, 0, 5.1e9))
    assert not get_failures(run_doctor(tmp_path, {}))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: DiskUsage(0, 0, 3.9e9))
    assert "cannot take 4.0 GB of models" in get_failures(run_doctor(tmp_path, {}))["disk"]


def test_doctor_with_unavailable_model_fails_one_check_and_skips_deep_checks(tmp_path, mock_hub):
    outcomes = run_doctor(tmp_path, {"encoder": {"model": "no/such"}}, deep=True)
    assert list(get_failures(outcomes)) == ["encoder"] and "Could not download no/such" in outcomes["encoder"].message
    assert {outcomes[name].state for name in ("embedding", "render", "naming")} == {"skipped"}


@pytest.fixture
def skipped_render_check(monkeypatch):
    monkeypatch.setattr(
        trials.ModelChecks, "check_rendering", lambda self: needs.Outcome("render", "", state="skipped")
    )


@pytest.mark.parametrize("provider", ["gemini", "openai"])
def test_label_check_without_consent_sends_no_request(tmp_path, local_settings, server, provider, skipped_render_check):
    options = server.get_api_options(provider)
    assert not get_failures(run_doctor(tmp_path, local_settings, **options))
    assert "Nothing was spent" in get_failures(run_doctor(tmp_path, local_settings, deep=True, **options))["naming"]
    assert (
        "pass --max-cost"
        in get_failures(run_doctor(tmp_path, local_settings, deep=True, max_cost=1e-6, **options))["naming"]
    )
    assert not server.calls
    label_outcome = run_doctor(tmp_path, local_settings, deep=True, max_cost=0.05, **options)["naming"]
    assert label_outcome.details == {"name": "look 0", "cost": pytest.approx(COST_PER_CALL)}
    assert len(server.calls) == 1 and server.calls[0].image


def test_label_check_counts_against_workspace_budget(tmp_path, local_settings, server, skipped_render_check):
    options = server.get_api_options("gemini") | {"deep": True, "yes": True}
    (tmp_path / "w").mkdir()
    (tmp_path / "w" / "louvre.toml").write_text("[hosted]\nbudget = 0.01\n")
    server.fault = lambda call: "no usage"  # The call then costs its reservation, which is over half the budget.
    assert not get_failures(run_doctor(tmp_path, local_settings, **options))
    assert "pass the budget" in get_failures(run_doctor(tmp_path, local_settings, **options))["naming"]
    assert len(server.calls) == 1
    workspace = Workspace(tmp_path / "w", **local_settings)
    workspace._create_context().prepare_workspace()
    assert workspace.status().spending.by_job.keys() == {"doctor"}


def test_label_check_distinguishes_invalid_key_from_malformed_reply(
    tmp_path, local_settings, server, monkeypatch, skipped_render_check
):
    server.fault = lambda call: "prose"
    assert (
        "was malformed"
        in get_failures(run_doctor(tmp_path, local_settings, deep=True, yes=True, **server.get_api_options("gemini")))[
            "naming"
        ]
    )
    monkeypatch.setenv("GEMINI_API_KEY", invalid_key := MOCK_API_KEY[::-1])
    message = get_failures(
        run_doctor(tmp_path, local_settings, deep=True, yes=True, **server.get_api_options("gemini"))
    )["naming"]
    assert "API key" in message and invalid_key not in message


def test_render_check_with_ineffective_decoder_fails(tmp_path, local_settings, server, monkeypatch):
    monkeypatch.setattr(trials, "mkdtemp", lambda prefix: tmp_path)
    options = {"deep": True, "yes": True, **server.get_api_options("gemini")}
    outcomes = run_doctor(tmp_path, local_settings, **options)
    assert not get_failures(outcomes) and Image.open(outcomes["render"].details["path"]).width > 100

    def decode_without_steering(self, scene, residuals, readout):
        return [render_untextured_scene(scene, 64) for _ in residuals]

    monkeypatch.setattr("steering.inversion.decoder.InversionDecoder.decode", decode_without_steering)
    assert "is unchanged" in get_failures(run_doctor(tmp_path, local_settings, **options))["render"]


def save_equivalent_clip_models(directory, activation):
    """Save the same random weights with transformers and with open_clip, and return the two directories."""
    import open_clip

    torch.manual_seed(0)
    vision_config = {"image_size": 28, "layers": 1, "width": 32, "head_width": 16, "patch_size": 7}
    text_config = {"context_length": 8, "vocab_size": 16, "width": 16, "heads": 2, "layers": 1}
    (open_clip_path := directory / "open_clip").mkdir()
    config = {"model_cfg": {"embed_dim": 12, "vision_cfg": vision_config, "text_cfg": text_config}}
    (open_clip_path / "open_clip_config.json").write_text(json.dumps(config))
    model = open_clip.create_model(f"local-dir:{open_clip_path}")
    model.visual.proj.data *= 12
    save_file(model.state_dict(), open_clip_path / "open_clip_model.safetensors")
    sizes = {"hidden_size": 32, "intermediate_size": 128, "projection_dim": 12, "image_size": 28, "patch_size": 7}
    transformers_model = transformers.CLIPVisionModelWithProjection(
        transformers.CLIPVisionConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, hidden_act=activation)
    )
    visual, vision_model = model.visual, transformers_model.vision_model
    block, layer = visual.transformer.resblocks[0], vision_model.encoder.layers[0]
    vision_model.embeddings.class_embedding.data = visual.class_embedding.data
    vision_model.embeddings.position_embedding.weight.data = visual.positional_embedding.data
    transformers_model.visual_projection.weight.data = visual.proj.data.T.contiguous()
    pairs = [(vision_model.embeddings.patch_embedding, visual.conv1), (layer.self_attn.out_proj, block.attn.out_proj)]
    for target_module, source_module in [*pairs, (layer.mlp.fc1, block.mlp.c_fc), (layer.mlp.fc2, block.mlp.c_proj)]:
        target_module.load_state_dict(source_module.state_dict())
    attention_parameters = zip("qkv", block.attn.in_proj_weight.chunk(3), block.attn.in_proj_bias.chunk(3), strict=True)
    for name, weight, bias in attention_parameters:
        getattr(layer.self_attn, f"{name}_proj").load_state_dict({"weight": weight, "bias": bias})
    transformers_model.save_pretrained(transformers_path := directory / "transformers")
    transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28).save_pretrained(transformers_path)
    return str(transformers_path), str(open_clip_path)


@pytest.mark.parametrize(("activation", "expected_failures"), [("gelu", set()), ("tanh", {"open_clip"})])
def test_open_clip_check_fails_only_if_encoders_differ(
    tmp_path, local_settings, server, monkeypatch, skipped_render_check, activation, expected_failures
):
    transformers_path, open_clip_path = save_equivalent_clip_models(tmp_path, activation)
    for module in (job, trials):
        monkeypatch.setattr(module, "KANDINSKY_ENCODER", transformers_path)
    monkeypatch.setattr(trials, "OPEN_CLIP_BIG_G", open_clip_path)
    settings, options = (
        local_settings | {"encoder": {"model": transformers_path}},
        {"deep": True, "yes": True, **server.get_api_options("gemini")},
    )
    outcomes = run_doctor(tmp_path, settings, **options)
    assert get_failures(outcomes).keys() == expected_failures and "cosine at least" in outcomes["open_clip"].message
    monkeypatch.setattr(trials, "KANDINSKY_NORM", 42 * 42)
    assert "off by that factor" in get_failures(run_doctor(tmp_path, settings, **options))["embedding"]
