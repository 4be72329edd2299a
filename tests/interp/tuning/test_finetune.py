import json
import shutil
import zipfile

import pandas as pd
import pytest
import torch

from interp import Workspace
from interp.tuning.training_images import find_training_images
from sae.errors import LouvreError, UserError
from steering.finetuning import Tuner
from steering.pipelines import load_pipeline
from tests.support import tiny_pipelines

FAST_OPTIONS = {"steps": 3, "every": 2, "batch_size": 2, "learning_rate": 0.02, "rank": 2, "monitor": False}
MONITOR_OPTIONS = {"limit": 4, "batch_size": 4, "arguments": {"num_inference_steps": 1}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "tiny"
    tiny_pipelines.build_stable_diffusion().save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def group(finished_workspace):
    return finished_workspace.read().images.group.iloc[0]


@pytest.fixture
def image_directory(sample_directory, tmp_path):
    """A directory with a.png to d.png."""
    (tmp_path / "few").mkdir()
    files = sorted(path for path in sample_directory.rglob("*.*") if path.suffix != ".csv" and path.name[0] != ".")
    for name, file in zip("abcd", files, strict=False):
        shutil.copy(file, tmp_path / "few" / f"{name}.png")
    return tmp_path / "few"


@pytest.fixture
def missing_workspace(tmp_path):
    """A workspace that does not exist. Training without a target needs none."""
    return Workspace(tmp_path / "nowhere")


def read_captions_by_name(workspace, *sources, use_image_captions=True):
    table = find_training_images(workspace._create_context(), sources, "plain", use_image_captions).table
    return dict(zip(table.path.str[-5], table.caption, strict=True))


def read_weight_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.safetensors")}


def test_finetune_on_selection_writes_adapter_for_monitor_and_generate(louvre, workspace_copy, model, group, tmp_path):
    selection_path, output_directory, workspace_flags = (
        tmp_path / "chosen.csv",
        tmp_path / "out",
        ("-w", workspace_copy.path),
    )
    workspace_copy.select(group, 6, selection_path)
    options = ["--steps", 2, "--every", 1, "--learning-rate", 0.05, "--limit", 4, "--sample-steps", 1, "--json"]
    exit_code, stdout, stderr = louvre(
        "finetune", model, selection_path, "--like", group, "-o", output_directory, *options, *workspace_flags
    )
    assert exit_code == 0, stderr
    assert "6 images to train on" in stderr
    details = json.loads(stdout)["details"]
    training_checkpoints = workspace_copy.read_monitor(details["monitor"]).checkpoints
    assert training_checkpoints.step.tolist() == [0, 1, 2]
    assert training_checkpoints.target.nunique() == 3
    assert pd.read_csv(output_directory / "losses.csv").notna().all(axis=None)

    workspace_copy.monitor(output_directory, name="after", like=[group], limit=4, arguments={"num_inference_steps": 1})
    assert workspace_copy.read_monitor("after").checkpoints.target.tolist() == pytest.approx(
        training_checkpoints.target.tolist(), abs=2e-3
    )

    generate_command = ("generate", model, "--limit", 1, "--steps", 1, *workspace_flags)
    assert louvre(*generate_command)[0] == louvre(*generate_command, "--lora", output_directory)[0] == 0
    base_image, adapter_image = (
        next((workspace_copy.path / "generated" / name).glob("*.png")) for name in ("tiny", "tiny-out")
    )
    assert base_image.read_bytes() != adapter_image.read_bytes()
    exit_code, _, stderr = louvre(*generate_command, "--lora", output_directory / "checkpoint-1", "--group", "tiny+out")
    assert exit_code != 0
    assert "another --lora" in stderr


def test_finetune_after_interruption_equals_uninterrupted_run(workspace_copy, model, group, tmp_path, monkeypatch):
    def run_finetune(name):
        return workspace_copy.finetune(
            model, group, tmp_path / name, like=group, **FAST_OPTIONS | {"monitor": MONITOR_OPTIONS}
        )

    class SimulatedKillError(BaseException):
        pass

    def raise_interrupt(*_):
        raise SimulatedKillError

    workspace_copy.finetune(model, group, tmp_path / "whole", like=group, **FAST_OPTIONS)
    with monkeypatch.context() as patch, pytest.raises(SimulatedKillError):
        patch.setattr(
            Tuner, "serialize_state", raise_interrupt
        )  # After an adapter is written, and before its state is.
        run_finetune("cut")
    with monkeypatch.context() as patch, pytest.raises(SimulatedKillError):
        patch.setattr("interp.monitoring.callback.sample_checkpoint_images", raise_interrupt)
        run_finetune("cut")
    details = run_finetune("cut").details
    assert details["resumed_from"] == 2
    assert read_weight_files(tmp_path / "cut") == read_weight_files(tmp_path / "whole")
    assert workspace_copy.read_monitor(details["monitor"]).checkpoints.step.tolist() == [0, 2, 3]


def test_finetune_resumes_only_with_more_steps_and_same_settings(missing_workspace, model, image_directory, tmp_path):
    output_directory = tmp_path / "out"

    def run_finetune(**changes):
        return missing_workspace.finetune(model, image_directory, output_directory, **FAST_OPTIONS | changes)

    run_finetune(steps=1)
    assert run_finetune().details["resumed_from"] == 1
    original_weights = read_weight_files(output_directory)
    assert run_finetune().details["resumed_from"] == 3
    with pytest.raises(UserError, match="has completed 3 steps"):
        run_finetune(steps=2)
    with pytest.raises(UserError, match=r"began with --learning-rate 0.02, not 0.5; other captions"):
        run_finetune(learning_rate=0.5, caption="else")
    (image_directory / "a.png").rename(tmp_path / "a.png")
    with pytest.raises(UserError, match="began with other images"):
        run_finetune()
    assert read_weight_files(output_directory) == original_weights
    (tmp_path / "a.png").rename(image_directory / "renamed.png")
    (output_directory / "resume" / "state.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"state.safetensors is corrupt"):
        run_finetune(steps=4)
    assert not missing_workspace.path.exists()


def test_finetune_with_changed_hub_cache_resumes_at_recorded_revision(
    missing_workspace, model, image_directory, tmp_path, monkeypatch
):
    def load_fake_revision(name, device, precision, revision, variant):
        requested_revisions.append(revision)
        return load_pipeline(str(model), "cpu")._replace(
            revision="0abc", weights=f"{len(requested_revisions)} variants"
        )

    requested_revisions = []
    monkeypatch.setattr("interp.tuning.finetune.load_pipeline", load_fake_revision)
    missing_workspace.finetune("maker/model", image_directory, tmp_path / "out", **FAST_OPTIONS | {"steps": 1})
    assert (
        missing_workspace.finetune(
            "maker/model", image_directory, tmp_path / "out", **FAST_OPTIONS | {"steps": 2}
        ).details["resumed_from"]
        == 1
    )
    assert requested_revisions == [None, "0abc"]


def test_finetune_without_checkpoint_accepts_new_settings(
    missing_workspace, model, image_directory, tmp_path, monkeypatch
):
    def raise_out_of_memory(_):
        raise torch.OutOfMemoryError

    (image_directory / "broken.png").write_bytes(b"no picture")
    with monkeypatch.context() as patch, pytest.raises(LouvreError, match=r"ran out of memory. Add --save-memory"):
        patch.setattr(Tuner, "step", raise_out_of_memory)
        missing_workspace.finetune(model, image_directory, tmp_path / "out", **FAST_OPTIONS)
    assert (
        missing_workspace.finetune(model, image_directory, tmp_path / "out", **FAST_OPTIONS, resolution=8).details[
            "images"
        ]
        == 4
    )
    assert list(json.loads((tmp_path / "out" / "finetune.json").read_text())["left_out"].values()) == ["not an image"]


def test_captions_prefer_catalog_then_sidecar_then_prompt(missing_workspace, image_directory):
    (image_directory / "catalog.csv").write_text("path,caption,prompt\na.png,stated,x\nb.png,,x\nc.png,,asked\n")
    for name in "ab":
        (image_directory / f"{name}.txt").write_text("beside\n")
    shutil.copy(image_directory / "a.png", image_directory / "e.png")
    assert read_captions_by_name(missing_workspace, image_directory) == {
        "a": "stated",
        "b": "beside",
        "c": "asked",
        "d": "plain",
    }
    assert set(read_captions_by_name(missing_workspace, image_directory, use_image_captions=False).values()) == {
        "plain"
    }


def test_captions_are_read_from_dataset_metadata_and_archives(missing_workspace, image_directory, tmp_path):
    with zipfile.ZipFile(tmp_path / "few.zip", "w") as archive:
        archive.write(image_directory / "a.png", "a.png")
        archive.writestr("a.txt", "packed")
    (image_directory / "metadata.jsonl").write_text('{"file_name": "b.png", "text": "listed"}\n')
    assert read_captions_by_name(missing_workspace, tmp_path / "few.zip") == {"a": "packed"}
    assert read_captions_by_name(missing_workspace, image_directory)["b"] == "listed"


def test_training_images_with_many_missing_files_raises(missing_workspace, image_directory, tmp_path):
    (tmp_path / "chosen.csv").write_text("path\nfew/a.png\nfew/gone.png\n")
    with pytest.raises(UserError, match=r"Too many are missing to train on the rest: 1 of 2 images, such as .*gone"):
        read_captions_by_name(missing_workspace, tmp_path / "chosen.csv")


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ("nobody", {}, "no file or directory 'nobody'. No group"),
        (None, {"weight": 1}, "--weight needs a target"),
        (None, {"like": "nobody"}, "No group, movement, family or kind is called 'nobody'"),
        (None, {"like": "artwork", "weight": float("nan")}, "--weight must be 0 or more"),
        (None, {"steps": 0}, "must be 1 or more"),
        (None, {"lr": 1}, "has no setting 'lr'"),
        (None, {"resolution": 9}, "--resolution must be a multiple of 2"),
    ],
)
def test_finetune_with_invalid_request_raises_before_writing(
    finished_workspace, model, image_directory, tmp_path, images, options, message
):
    with pytest.raises(UserError, match=message):
        finished_workspace.finetune(model, images or image_directory, tmp_path / "out", **FAST_OPTIONS | options)
    assert not (tmp_path / "out").exists()


def test_finetune_into_unrelated_directory_raises(missing_workspace, model, image_directory):
    with pytest.raises(UserError, match="holds files that `louvre finetune` did not make"):
        missing_workspace.finetune(model, image_directory, image_directory, **FAST_OPTIONS)


def test_finetune_without_peft_names_the_extra(missing_workspace, model, image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("steering.lora.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install 'louvre-interp\[finetune\]'"):
        missing_workspace.finetune(model, image_directory, tmp_path / "out", **FAST_OPTIONS)


def test_profile_loss_on_target_images_is_near_zero(finished_workspace, sample_directory, group):
    from sae.encoders import to_pixels
    from sae.images import read_image

    paths = finished_workspace.read().images.query("group == @group").path
    pixels = to_pixels(
        finished_workspace._create_context().encoder, [read_image(sample_directory / path) for path in paths]
    )
    loss = finished_workspace.profile_loss(group).eval()
    assert loss(pixels) < 0.01 < loss(1 - pixels)
