"""`louvre monitor` on directories of samples, and its gate."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import transformers
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from interp import Workspace
from interp.generation.prompt_bank import load_builtin_bank
from interp.monitoring.checkpoints import find_checkpoints
from interp.monitoring.config import MonitorConfig
from interp.monitoring.sample_directories import list_samples
from sae.errors import LouvreError, UserError
from tests.support.file_corruption import flip_bit, list_files
from tests.support.monitor_samples import edit_catalog, list_generators, list_sample_files
from tests.support.tiny_pipelines import _build_clip


def test_monitor_matches_audit_and_leaves_manifest_unchanged(workspace_copy, checkpoint_series, sample_directory):
    original_manifest = (workspace_copy.path / "louvre.json").read_bytes()
    workspace_copy.monitor(checkpoint_series)
    assert (workspace_copy.path / "louvre.json").read_bytes() == original_manifest
    workspace_copy.refresh_audit()
    audit_row = workspace_copy.read_audit()["references"].set_index("group").loc[list_generators(sample_directory)[-1]]
    columns = ["photo", "artwork", "margin", "margin_low", "margin_high"]
    last_row = workspace_copy.read_monitor().checkpoints.iloc[-1]
    np.testing.assert_allclose(last_row[columns].to_numpy(float), audit_row[columns].to_numpy(float), atol=1e-6)


def test_monitor_with_flipped_bit_in_stored_file_raises(workspace_copy, checkpoint_series):
    workspace_copy.monitor(checkpoint_series)
    for pattern in ("monitors/samples/*/embeddings.npy", "*/*/codes/*", "monitors/runs/*/run.json"):
        flip_bit(path := list_files(workspace_copy, pattern)[0])
        with pytest.raises(LouvreError, match=re.escape(f"{path} is damaged")):
            workspace_copy.monitor(name="steps")
        flip_bit(path)


def test_monitor_reports_drift_only_for_changed_samples(workspace_copy, checkpoint_series):
    outcome = workspace_copy.monitor(checkpoint_series, like="artwork")
    run = workspace_copy.read_monitor("steps")
    _, unchanged_row, changed_row = run.to_rows()
    assert run.checkpoints.step.tolist() == [0, 20, 100] and outcome.details["new"] == 2
    assert (
        unchanged_row["drift"],
        unchanged_row["margin_change"],
        unchanged_row["margin_change_high"],
        unchanged_row["n_moved"],
    ) == (0, 0, 0, 0)
    assert changed_row["drift"] > changed_row["drift_floor"] > 0 and changed_row["n_moved"] == len(run.moved()) > 0
    assert changed_row["margin_change"] == pytest.approx(changed_row["margin"] - unchanged_row["margin"], abs=1e-6)
    assert changed_row["margin_change_low"] < changed_row["margin_change"] < changed_row["margin_change_high"]
    assert changed_row["target"] == pytest.approx(changed_row["artwork"])
    assert changed_row["clip_score"] is None and "The CLIP score is unavailable" in outcome.message
    assert run.moved().label.iloc[0] in outcome.message


def test_monitor_with_more_checkpoints_scales_q_values(workspace_copy, checkpoint_series):
    workspace_copy.monitor([checkpoint_series / "checkpoint-0", checkpoint_series / "checkpoint-100"])
    single_q_values = workspace_copy.read_monitor().moved().set_index("concept").q
    shutil.copytree(checkpoint_series / "checkpoint-100", checkpoint_series / "checkpoint-20", dirs_exist_ok=True)
    workspace_copy.monitor(checkpoint_series)
    series_q_values = (
        workspace_copy.read_monitor().concepts.query("checkpoint == 'checkpoint-100'").set_index("concept").q
    )
    np.testing.assert_allclose(series_q_values[single_q_values.index], 2 * single_q_values)


def test_monitor_counts_blanks_and_placeholders_as_failures(workspace_copy, checkpoint_series):
    sample_files = list_sample_files(checkpoint_series / "checkpoint-20")
    Image.new("RGB", (40, 40)).save(sample_files[0])
    for file in sample_files[1:4]:
        shutil.copy(list_sample_files(checkpoint_series / "checkpoint-100")[0], file)
    sample_files[4].write_bytes(b"half a file")
    row = workspace_copy.monitor(checkpoint_series).details["checkpoints"][1]
    assert (row["n_failed"], row["drift"], row["margin_change"]) == (5, 0, 0)
    assert row["failures"] == "the same picture for several prompts (3), blank (1), not an image (1)"


def test_monitor_keeps_deleted_early_checkpoints(workspace_copy, checkpoint_series, tmp_path):
    workspace_copy.monitor(checkpoint_series)
    same_name_series = shutil.copytree(checkpoint_series, tmp_path / "other" / "steps")
    shutil.rmtree(checkpoint_series / "checkpoint-0")
    assert [row["step"] for row in workspace_copy.monitor(checkpoint_series).details["checkpoints"]] == [0, 20, 100]
    shutil.rmtree(checkpoint_series / "checkpoint-100")
    assert [row["step"] for row in workspace_copy.monitor(checkpoint_series).details["checkpoints"]] == [0, 20]
    workspace_copy.monitor(same_name_series / "checkpoint-100", name="steps")
    other_details = workspace_copy.monitor(same_name_series).details
    assert other_details["run"] != "steps" and other_details["new"] == 0
    workspace_copy.remove_monitor("steps")
    assert len(workspace_copy.monitor().details["checkpoints"]) == 3
    workspace_copy.remove_monitor(other_details["run"])
    assert not list(workspace_copy.path.glob("monitors/samples/*"))


def test_monitor_without_arguments_shows_hint_or_latest_run(workspace_copy, checkpoint_series, louvre):
    exit_code, text, _ = louvre("monitor", "-w", workspace_copy.path)
    assert exit_code == 0 and "No checkpoint has been monitored yet" in text
    workspace_copy.monitor(checkpoint_series, like="artwork")
    exit_code, text, _ = louvre("monitor", "-w", workspace_copy.path, "--json")
    details = json.loads(text)["details"]
    assert exit_code == 0 and (details["run"], details["new"], details["target"]) == ("steps", 0, "artwork")


def test_monitor_writes_plot_and_exports_tables(workspace_copy, checkpoint_series, tmp_path):
    workspace_copy.monitor(checkpoint_series, plot=tmp_path / "plot.png")
    assert Image.open(tmp_path / "plot.png").width > 1000
    [stored_plot] = workspace_copy.path.glob("monitors/runs/steps/*/plot.svg")
    assert all(
        expected_text in stored_plot.read_text()
        for expected_text in ("Photo-versus-art margin", "Unavailable", "Concepts that moved")
    )
    for table in ("monitor", "monitor-concepts"):
        workspace_copy.export(table, tmp_path / "table.csv")
        assert set(pd.read_csv(tmp_path / "table.csv").run) == {"steps"}


def test_clip_scores_match_reference_model(workspace_copy, checkpoint_series, sample_directory, tmp_path):
    text_model, tokenizer, sizes = _build_clip()
    vision_config = sizes | {"image_size": 28, "patch_size": 7}
    config = transformers.CLIPConfig(
        text_config=text_model.config.to_dict(), vision_config=vision_config, projection_dim=8
    )
    model = transformers.CLIPModel(config).eval()
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
    for part in (model, tokenizer, processor):
        part.save_pretrained(tmp_path / "clip")
    directory = checkpoint_series / "checkpoint-100"
    rows = workspace_copy.monitor(checkpoint_series, clip=tmp_path / "clip").details["checkpoints"]
    texts = tokenizer(pd.read_csv(directory / "catalog.csv").prompt.tolist(), padding=True, return_tensors="pt")
    output = model(
        **texts, **processor([Image.open(file) for file in list_sample_files(directory)], return_tensors="pt")
    )
    assert rows[-1]["clip_score"] == pytest.approx(
        (output.image_embeds * output.text_embeds).sum(1).mean().item(), abs=0.01
    )
    assert rows[-1]["clip_change"] == pytest.approx(rows[-1]["clip_score"] - rows[0]["clip_score"], abs=1e-6)
    clip_workspace = Workspace(tmp_path / "own", encoder={"model": str(tmp_path / "clip")})
    clip_workspace.add(sample_directory)
    clip_workspace.train(steps=20, concepts=16, k=4)
    assert clip_workspace.monitor(directory).details["checkpoints"][0]["clip_score"] == pytest.approx(
        rows[-1]["clip_score"]
    )
    (directory / "catalog.csv").unlink()
    assert "prompts are not known" in workspace_copy.monitor(directory, clip=tmp_path / "clip").details["no_clip"]


@pytest.fixture
def run_gate(workspace_copy, checkpoint_series, tmp_path, louvre):
    """A function that runs `louvre monitor` on a step, against a baseline of step 0."""
    workspace_copy.monitor(checkpoint_series / "checkpoint-0", save_baseline=tmp_path / "baseline.json")

    def run_command(step, *flags):
        checkpoint_paths = [] if step is None else [checkpoint_series / f"checkpoint-{step}"]
        exit_code, stdout, error = louvre(
            "monitor", *checkpoint_paths, "-w", workspace_copy.path, "--baseline", tmp_path / "baseline.json", *flags
        )
        return exit_code, stdout + error

    return run_command


def test_gate_sets_exit_code(run_gate, tmp_path):
    original_baseline = (tmp_path / "baseline.json").read_text()
    assert str(tmp_path) not in original_baseline
    assert run_gate(20, "--max-drift", 0)[0] == run_gate(100, "--max-drift", 0.99)[0] == 0
    exit_code, text = run_gate(100)
    assert exit_code == 0 and "No limit is given, so this is no gate" in text
    exit_code, text = run_gate(100, "--max-drift", 0.001, "--save-baseline", tmp_path / "baseline.json")
    assert exit_code == 1 and "checkpoint-100 fails the gate: drift is" in text
    assert (tmp_path / "baseline.json").read_text() == original_baseline
    assert run_gate(100, "--max-margin-change", 0)[0] == 1


@pytest.mark.parametrize("blank_count", [3, 12])
def test_gate_with_too_many_failed_samples_fails(run_gate, checkpoint_series, blank_count):
    for file in list_sample_files(checkpoint_series / "checkpoint-20")[:blank_count]:
        Image.new("RGB", (40, 40)).save(file)
    exit_code, text = run_gate(20, "--max-drift", 0.9)
    assert exit_code == 1 and f"{blank_count} of the baseline's 12 samples have no usable counterpart" in text
    assert run_gate(20, "--max-drift", 0.9, "--max-failed", 0.5)[0] == run_gate(20)[0] == (blank_count == 12)
    assert run_gate(20, "--max-failed", 0.1)[0] == 1


def test_gate_with_invalid_inputs_exits_with_usage_error(run_gate, checkpoint_series, tmp_path):
    def assert_usage_error(expected_text, *arguments):
        exit_code, text = run_gate(*arguments)
        assert exit_code == 2 and expected_text in text

    assert_usage_error("No checkpoint is given", None, "--max-drift", 0.1)
    assert_usage_error("must be from 0 to under 1", 20, "--max-drift", "nan")
    assert_usage_error("must be from 0 to under 1", 20, "--max-drift", 5)
    assert_usage_error(
        "is not a recorded output", 20, "--save-baseline", checkpoint_series / "checkpoint-0" / "catalog.csv"
    )
    edit_catalog(checkpoint_series / "checkpoint-20", seed=7)
    assert_usage_error("has other seeds", 20)
    edit_catalog(checkpoint_series / "checkpoint-100", prompt="something else")
    assert_usage_error("another text for the prompt", 100)
    file = tmp_path / "baseline.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"dictionary": "0123456789ab"}))
    assert_usage_error("The baseline is of the dictionary 0123456789ab", 0)
    file.write_text(file.read_text()[:-20])
    assert_usage_error("is not a baseline, or is corrupt", 0)


def test_gate_with_ambiguous_candidate_exits_with_usage_error(run_gate, checkpoint_series, tmp_path):
    def assert_usage_error(expected_text, *arguments):
        exit_code, text = run_gate(*arguments, "--max-drift", 0.001)
        assert exit_code == 2 and expected_text in text

    assert_usage_error(
        "checkpoint-20 is given last, but checkpoint-100 is later",
        None,
        *sorted(checkpoint_series.glob("checkpoint-*")),
    )
    assert_usage_error("No checkpoint is given, only --base", None, "--base", "maker/model")
    assert_usage_error("may be out of date", None, "--name", "checkpoint-0")
    assert_usage_error(
        "Rename that checkpoint",
        None,
        shutil.copytree(checkpoint_series / "checkpoint-100", tmp_path / "saved baseline"),
    )
    (checkpoint_series / "checkpoint-100").rename(checkpoint_series / "checkpoint-final")
    exit_code, text = run_gate(None, checkpoint_series, "--max-drift", 0.001)
    assert exit_code == 1 and "final fails the gate: drift is" in text


def test_gate_with_unpaired_extra_samples_fails(run_gate, checkpoint_series):
    old_rows, new_rows = (pd.read_csv(checkpoint_series / f"checkpoint-{step}" / "catalog.csv") for step in (20, 100))
    shutil.copytree(
        checkpoint_series / "checkpoint-100",
        checkpoint_series / "checkpoint-20" / "new",
        ignore=shutil.ignore_patterns("*.csv"),
    )
    combined_rows = pd.concat([old_rows, new_rows.assign(path="new/" + new_rows.path, seed=99)])
    combined_rows.to_csv(checkpoint_series / "checkpoint-20" / "catalog.csv", index=False)
    exit_code, text = run_gate(20, "--max-drift", 0.001)
    assert exit_code == 1 and "the baseline has no prompt and seed for 12 of its 24 samples" in text


def test_monitor_with_limit_and_no_baseline_raises(workspace_copy, checkpoint_series):
    with pytest.raises(UserError, match="A limit needs --baseline"):
        workspace_copy.monitor(checkpoint_series, max_drift=0.1)


def test_baseline_keeps_vocabulary_and_works_with_imported_bundle(
    workspace_copy, checkpoint_series, tiny_settings, tmp_path
):
    file, last_checkpoint = tmp_path / "baseline.json", checkpoint_series / "checkpoint-100"
    workspace_copy.monitor(checkpoint_series / "checkpoint-0", save_baseline=file)
    local_details = workspace_copy.monitor(last_checkpoint, baseline=file).details
    workspace_copy.export_dictionary(tmp_path / "bundle")
    other_workspace = Workspace(tmp_path / "elsewhere", encoder=tiny_settings["encoder"])
    other_workspace.import_dictionary(tmp_path / "bundle")
    imported_details = other_workspace.monitor(last_checkpoint, baseline=file, max_drift=0.99).details
    assert imported_details["gate"]["passed"]
    for column in ("drift", "margin", "margin_change"):
        assert imported_details["checkpoints"][-1][column] == pytest.approx(
            local_details["checkpoints"][-1][column], abs=1e-5
        )
    workspace_copy.edit(local_details["moved"][0]["concept"], excluded=True)
    assert (
        workspace_copy.monitor(last_checkpoint, baseline=file).details["checkpoints"][-1]["drift"]
        == local_details["checkpoints"][-1]["drift"]
    )


def test_list_samples_with_generate_file_names_matches_requests(tmp_path):
    requests = MonitorConfig(limit=3, seeds=2).requests
    for name in requests.path:
        (tmp_path / name).write_bytes(b"")
    (tmp_path / "img_1.png").write_bytes(b"")
    (tmp_path / "img_2.png").write_bytes(b"")
    (tmp_path / "img_2.txt").write_text("a  boat")
    png_info = PngInfo()
    png_info.add_text("parameters", "a kite\nSteps: 20, Sampler: Euler a, CFG scale: 7, Seed: 42, Size: 512x512")
    Image.new("RGB", (8, 8)).save(tmp_path / "00017.png", pnginfo=png_info)
    sample_rows = list_samples(tmp_path, load_builtin_bank())
    assert sample_rows.seed[sample_rows.prompt == "a kite"].tolist() == ["42"]
    columns = ["prompt_id", "prompt", "seed"]
    assert len(sample_rows.merge(requests[columns].astype("str"))) == 6
    assert (
        sample_rows.prompt_id.nunique() == 6
        and sample_rows.prompt.isna().sum() == 1
        and "a boat" in set(sample_rows.prompt)
    )


def test_find_checkpoints_sorts_by_step_and_rejects_incomplete_checkpoint(tmp_path):
    for name in ("style-000010", "style-000002", "style"):
        (tmp_path / f"{name}.safetensors").touch()
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "model_index.json").write_text("{}")
    checkpoints = find_checkpoints([tmp_path], tmp_path / "base", with_base=True)
    assert [(checkpoint.label, checkpoint.step) for checkpoint in checkpoints] == [
        ("base", 0),
        ("style-000002", 2),
        ("style-000010", 10),
        ("final", None),
    ]
    with pytest.raises(UserError, match="Give --base the pipeline"):
        find_checkpoints([tmp_path], None, with_base=True)
    (tmp_path / "checkpoint-5").mkdir()
    with pytest.raises(UserError, match="checkpoint-5 contains no checkpoint, or is still being written"):
        find_checkpoints([tmp_path], None, with_base=True)
