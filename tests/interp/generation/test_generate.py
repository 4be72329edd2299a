import json
import multiprocessing
import os
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from interp import Workspace
from interp.stats.cohorts import select_cohort_rows, select_prompted_rows
from sae.errors import LouvreError, UserError
from steering.sampling import NOT_FINITE, REFUSED, Sampler, SampleResult
from tests.support import tiny_pipelines

FAST_ARGUMENTS = {"num_inference_steps": 2, "height": 16, "width": 16}
FAST_FLAGS = ["--steps", 2, "--height", 16, "--width", 16]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    tiny_pipelines.build_stable_diffusion().save_pretrained(root / "sd")
    tiny_pipelines.build_stable_diffusion(seed=1).save_pretrained(root / "retrained")
    tiny_pipelines.build_flux().save_pretrained(root / "flux")
    return root


@pytest.fixture
def workspace(tmp_path, tiny_settings):
    return Workspace(tmp_path / "w", **tiny_settings)


def read_pixels_by_name(directory):
    return {path.name: np.asarray(Image.open(path), int) for path in directory.glob("*.png")}


def inject_failures(monkeypatch, get_failure):
    """Fail each prompt for which `get_failure` returns a reason or exception. Return the list of sampled prompts."""
    original_draw, requested_prompts = Sampler._generate_batch, []

    def sample_or_fail(self, batch):
        requested_prompts.append(batch[0].prompt)
        reason = get_failure(batch[0].prompt)
        if isinstance(reason, Exception):
            raise reason
        return [SampleResult(None, reason)] if reason else original_draw(self, batch)

    monkeypatch.setattr(Sampler, "_generate_batch", sample_or_fail)
    return requested_prompts


def test_generate_with_two_pipelines_forms_one_cohort(louvre, workspace, model_directory):
    workspace.generate(model_directory / "sd", limit=3, seeds=2, arguments=FAST_ARGUMENTS)
    exit_code, stdout, _ = louvre(
        "generate", model_directory / "flux", "--limit", 3, *FAST_FLAGS, "-w", workspace.path, "--json"
    )
    assert (exit_code, [stage["details"]["images"] for stage in json.loads(stdout)["stages"]]) == (0, [3, 3])
    images = workspace.read().images
    assert select_cohort_rows(select_prompted_rows(images)).groupby(["cohort", "group"]).size().to_dict() == {
        ("louvre-1", "flux"): 3,
        ("louvre-1", "sd"): 6,
    }
    assert images.seed.nunique() == 6
    record = json.loads((workspace.path / "generated" / "flux" / "generation.json").read_text())
    assert record["settings"].items() >= (FAST_ARGUMENTS | {"pipeline": "FluxPipeline", "true_cfg_scale": 1}).items()
    assert "guidance_scale" not in record["settings"]  # The model has no guidance embedding.
    assert record["runs"][0].keys() >= {"started", "device", "diffusers"}


def _generate_until_killed(path, tiny, model):
    import torch

    torch.set_num_threads(1)  # A forked process has none of its parent's threads.
    original_save, saved_files = Image.Image.save, []

    def save_or_crash(image, file, *arguments):
        saved_files.append(file)
        if len(saved_files) == 3:
            file.write_bytes(b"half")
            os.kill(os.getpid(), signal.SIGKILL)
        original_save(image, file, *arguments)

    Image.Image.save = save_or_crash
    Workspace(path, **tiny).generate(model, limit=5, arguments=FAST_ARGUMENTS)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_generate_after_kill_resumes_with_identical_images(
    workspace, model_directory, tiny_settings, tmp_path, monkeypatch
):
    child = multiprocessing.get_context("fork").Process(
        target=_generate_until_killed, args=(workspace.path, tiny_settings, model_directory / "sd"), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == -signal.SIGKILL
    requested_prompts = inject_failures(monkeypatch, lambda prompt: None)
    assert workspace.generate(model_directory / "sd", limit=5, arguments=FAST_ARGUMENTS)[1].details["images"] == 5
    assert len(requested_prompts) == 3
    workspace.generate(model_directory / "sd", tmp_path / "whole", limit=5, arguments=FAST_ARGUMENTS)
    resumed_images, expected_images = (
        read_pixels_by_name(workspace.path / "generated" / "sd"),
        read_pixels_by_name(tmp_path / "whole"),
    )
    assert resumed_images.keys() == expected_images.keys() and all(
        np.abs(resumed_images[name] - expected_images[name]).max() <= 1 for name in expected_images
    )


def test_generate_with_changed_settings_for_directory_or_group_raises(workspace, model_directory, tmp_path):
    workspace.generate(model_directory / "sd", limit=1, arguments=FAST_ARGUMENTS)
    original_images = read_pixels_by_name(workspace.path / "generated" / "sd")
    with pytest.raises(UserError, match=r"generated with guidance_scale 7\.5, not 2\. Repeat those settings"):
        workspace.generate(model_directory / "sd", limit=2, arguments=FAST_ARGUMENTS | {"guidance_scale": 2})
    with pytest.raises(UserError, match="generated with other weights"):
        workspace.generate(model_directory / "retrained", group="sd", limit=2, arguments=FAST_ARGUMENTS)
    with pytest.raises(UserError, match=r"sd is already the name.*other weights"):
        workspace.generate(
            model_directory / "retrained", tmp_path / "elsewhere", group="sd", limit=2, arguments=FAST_ARGUMENTS
        )
    np.testing.assert_equal(read_pixels_by_name(workspace.path / "generated" / "sd"), original_images)


def test_generate_with_stored_unapplied_guidance_resumes_only_unguided(workspace, model_directory):
    workspace.generate(model_directory / "flux", limit=1, arguments=FAST_ARGUMENTS)
    record_path = workspace.path / "generated" / "flux" / "generation.json"
    record = json.loads(record_path.read_text())
    unapplied_settings = record["settings"] | {"guidance_scale": 3.5, "true_cfg_scale": 4}
    record_path.write_text(json.dumps(record | {"settings": unapplied_settings}))
    with pytest.raises(
        UserError, match=r"generated with true_cfg_scale 1\.0, not 4; negative_prompt unset, not empty\."
    ):
        workspace.generate(model_directory / "flux", limit=2, arguments=FAST_ARGUMENTS | {"true_cfg_scale": 4})
    assert workspace.generate(model_directory / "flux", limit=2, arguments=FAST_ARGUMENTS)[0].details["new"] == 1
    assert json.loads(record_path.read_text())["settings"] == record["settings"]


def test_generate_after_variant_download_resumes(workspace, model_directory, tmp_path, monkeypatch):
    cache_directory = tmp_path / "hub" / "models--someone--tiny"
    unet = shutil.copytree(model_directory / "sd", cache_directory / "snapshots" / ("a" * 40)) / "unet"
    (cache_directory / "refs").mkdir()
    (cache_directory / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache_directory.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    workspace.generate("someone/tiny", limit=1, arguments=FAST_ARGUMENTS)
    shutil.copy(unet / "diffusion_pytorch_model.safetensors", unet / "diffusion_pytorch_model.fp16.safetensors")
    assert workspace.generate("someone/tiny", group="tiny ", limit=2, arguments=FAST_ARGUMENTS)[0].details["new"] == 1


def test_generate_after_directory_deletion_raises(workspace, model_directory):
    workspace.generate(model_directory / "sd", limit=2, arguments=FAST_ARGUMENTS)
    shutil.rmtree(workspace.path / "generated" / "sd")
    with pytest.raises(UserError, match=r"still contains the earlier images.*louvre remove"):
        workspace.generate(model_directory / "sd", limit=1, arguments=FAST_ARGUMENTS | {"guidance_scale": 2})


def test_generate_with_changed_prompt_text_raises(workspace, model_directory, tmp_path):
    bank = tmp_path / "bank.csv"
    bank.write_text("prompt_set,prompt_id,prompt\nmine,../A,=a cat\n")
    for _ in range(2):
        workspace.generate(model_directory / "sd", bank=bank, arguments=FAST_ARGUMENTS)
    assert "'=a cat" in (workspace.path / "generated" / "sd" / "catalog.csv").read_text()
    bank.write_text("prompt_set,prompt_id,prompt\nmine,../A,a dog\n")
    with pytest.raises(UserError, match=r"another prompt for a-\w+_0.png"):
        workspace.generate(model_directory / "sd", bank=bank, arguments=FAST_ARGUMENTS)


def test_generate_with_more_prompts_preserves_catalog_edits(workspace, model_directory):
    workspace.generate(model_directory / "sd", limit=1, arguments=FAST_ARGUMENTS)
    catalog = workspace.path / "generated" / "sd" / "catalog.csv"
    pd.read_csv(catalog, dtype=str).assign(family="Mine", note="kept").to_csv(catalog, index=False, sep=";")
    assert workspace.generate(model_directory / "sd", limit=2, arguments=FAST_ARGUMENTS)[0].details["new"] == 1
    assert workspace.read().images[["family", "note"]].iloc[0].tolist() == ["Mine", "kept"]


def test_generate_records_failures_and_retries_only_errors(workspace, model_directory, monkeypatch):
    first_prompt, second_prompt, third_prompt = workspace.prompts().prompt[:3]
    reasons = {first_prompt: REFUSED, second_prompt: MemoryError("full")}
    requested_prompts = inject_failures(monkeypatch, reasons.get)
    assert workspace.generate(model_directory / "sd", limit=3, arguments=FAST_ARGUMENTS)[0].details["failed"] == {
        REFUSED: 1,
        "error": 1,
    }
    statuses = [f"not generated: {REFUSED}", "not generated: error: MemoryError: full", "ok"]
    assert workspace.read().images.status.tolist() == statuses
    reasons.clear()
    workspace.generate(model_directory / "sd", limit=3, arguments=FAST_ARGUMENTS)
    assert requested_prompts == [first_prompt, second_prompt, third_prompt, second_prompt]
    assert workspace.read().images.status.tolist() == [statuses[0], "ok", "ok"]


def test_generate_with_consecutive_failures_stops_and_allows_new_settings(workspace, model_directory, monkeypatch):
    with monkeypatch.context() as patch:
        requested_prompts = inject_failures(patch, lambda prompt: NOT_FINITE)
        with pytest.raises(LouvreError, match=r"8 images in a row failed.*--precision float32"):
            workspace.generate(model_directory / "sd", precision="bfloat16", arguments=FAST_ARGUMENTS)
    assert len(requested_prompts) == 8
    workspace.generate(model_directory / "sd", limit=2, arguments=FAST_ARGUMENTS)
    assert workspace.read().images.status.tolist() == ["ok", "ok"]


def test_generate_into_unrelated_directory_raises(workspace, model_directory, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "catalog.csv").write_text("path\n")
    with pytest.raises(UserError, match="files that `louvre generate` did not create"):
        workspace.generate(model_directory / "sd", tmp_path / "mine")
    with pytest.raises(UserError, match="not a recorded output"):
        workspace.prepare_hosted("dall-e-3", tmp_path / "mine")
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["catalog.csv"]


def test_generate_into_managed_directory_raises(workspace):
    for create_output in (workspace.generate, workspace.prepare_hosted):
        with pytest.raises(UserError, match="among the workspace's own files"):
            create_output("model", workspace.path / "shards" / "mine")


def test_generate_with_revision_of_local_model_raises(workspace, model_directory):
    with pytest.raises(UserError, match="is a directory, which has no revisions"):
        workspace.generate(model_directory / "sd", revision="v2")


def test_add_hosted_directory_reads_images_and_failures(louvre, workspace, model_directory, tmp_path):
    directory = tmp_path / "hosted"
    assert louvre("generate", "dall-e-3", "--hosted", "-o", directory, "--limit", 4, "-w", workspace.path)[0] == 0
    assert not workspace.path.exists()
    catalog = pd.read_csv(directory / "catalog.csv", dtype=str)
    assert (directory / "prompts.txt").read_text().splitlines() == catalog.prompt.tolist()
    for path, suffix in zip(catalog.path, [".png", ".webp", ".JPG"], strict=False):
        Image.effect_noise((32, 32), 60).save((directory / path).with_suffix(suffix))
    catalog.loc[3, "failure"] = "policy"
    catalog.to_csv(directory / "catalog.csv", index=False)
    workspace.add(directory)
    assert workspace.read().images.status.tolist() == ["ok", "ok", "ok", "not generated: policy"]
    workspace.generate(model_directory / "sd", limit=4, arguments=FAST_ARGUMENTS)
    assert select_cohort_rows(select_prompted_rows(workspace.read().images)).group.value_counts().to_dict() == {
        "dall-e-3": 3,
        "sd": 3,
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seeds", 0], "--seeds must be 1 or more"),
        (["--seeds", 10**12], "more than 1,000,000 images"),
        (["--limit", 0], "--limit must be 1 or more"),
        (["--hosted", "--steps", 4], "--hosted runs no model"),
        (["--precision", "fp8"], "no precision 'fp8'"),
        ([], "is not a directory with a model_index.json"),
    ],
)
def test_generate_with_invalid_flags_exits_with_usage_error(louvre, tmp_path, flags, message):
    exit_code, _, error = louvre("generate", tmp_path / "nothing", *flags, "-w", tmp_path / "w")
    assert exit_code == 2 and message in error
