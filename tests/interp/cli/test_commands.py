import json
import subprocess
import sys

import pandas as pd
import pytest

from interp import Workspace
from interp.settings import PRESETS, apply_overrides
from interp.workspace.manifest import FORMAT_VERSION
from sae.errors import UserError

EXPECTED_COLUMNS = {
    "images": "image_id path kind group prompt_id status",
    "codes": "image_id concept activation",
    "concepts": "concept n_images mean_activation label label_source category aesthetic score prototype",
    "exemplars": "concept rank image_id activation",
    "taxonomy": "category subcategory aesthetic concept label",
    "profiles": "kind group cohort concept mean presence style_weight",
    "deviations": "cohort group concept z effect ci_low ci_high q",
    "references": "kind group cohort artwork photo margin basis",
    "curve": "step mse",
}


@pytest.mark.parametrize("table", EXPECTED_COLUMNS)
def test_export_csv_and_parquet_have_same_columns_and_row_count(louvre, finished_workspace, tmp_path, table):
    for name in ("t.csv", "t.parquet"):
        assert louvre("export", table, "-o", tmp_path / name, "-w", finished_workspace.path)[0] == 0
    csv_table, parquet_table = pd.read_csv(tmp_path / "t.csv"), pd.read_parquet(tmp_path / "t.parquet")
    assert set(EXPECTED_COLUMNS[table].split()) <= set(parquet_table) and list(csv_table) == list(parquet_table)
    assert len(csv_table) == len(parquet_table) > 0


def test_export_formula_is_escaped_in_csv_and_unchanged_in_parquet(louvre, workspace_copy, sample_directory, tmp_path):
    image = next(sample_directory.glob("*/*.webp")).relative_to(sample_directory)
    (tmp_path / "c.csv").write_text(f"path,group,=note\n{image},=1+1,@x\n")
    workspace_copy.add(sample_directory, catalog=tmp_path / "c.csv")
    workspace_copy.export("images", tmp_path / "t.csv")
    workspace_copy.export("images", tmp_path / "t.parquet")
    csv_table = pd.read_csv(tmp_path / "t.csv").set_index("path")
    assert csv_table.loc[str(image), ["group", "'=note"]].tolist() == ["'=1+1", "'@x"]
    assert "=1+1" in set(pd.read_parquet(tmp_path / "t.parquet").group)


@pytest.mark.parametrize(
    "command", ["run --top 8", "index", "profile", "render --top 8", "label --top 8", "taxonomy", "status", "sae list"]
)
def test_json_flag_prints_only_json_on_stdout(louvre, workspace_copy, command):
    exit_code, stdout, _ = louvre(*command.split(), "-w", workspace_copy.path, "--json")
    assert exit_code == 0 and json.loads(stdout)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("run nowhere", "does not exist"),
        ("run --top many", "--top takes a count"),
        ("run --preset huge", "no preset 'huge'"),
        ("run --dictionary zzz", "names 0 dictionaries"),
        ("add . --kind sculpture", "no kind 'sculpture'"),
        ("add .", "no image files"),
        ("train --concepts 4 --k 9", "cannot exceed"),
        ("train --set momentum=1", "train.momentum in the options: there is no such setting"),
        ("train --set whitening=2", "whitening must be at most 0.5"),
        ("train --weight statues=2", "no image has that kind or source"),
        ("train --steps none", "valid integer"),
        ("train --concepts 100000000000", "concepts must be at most"),
        ("sae import bunn", "does not exist"),
        ("sweep", "Give --axis"),
        ("export nothing -o t.csv", "no table 'nothing'"),
        ("export codes -o t.xlsx", "ending in .csv or .parquet"),
        ("export embeddings -o t.csv", "Parquet only"),
        ("remove nowhere", "not a source"),
        ("status --colour", "No such option"),
    ],
)
def test_usage_error_prints_one_line_and_exits_2(louvre, workspace_copy, monkeypatch, command, expected_message):
    monkeypatch.chdir(workspace_copy.path.parent)
    exit_code, stdout, stderr = louvre(*command.split(), "-w", workspace_copy.path)
    assert (exit_code, stdout, stderr.count("\n")) == (2, "", 1) and expected_message in stderr


def test_run_with_failed_stage_exits_1(louvre, workspace_copy):
    exit_code, _, stderr = louvre("run", "-w", workspace_copy.path, "--top", 2, "--provider", "gemini")
    assert exit_code == 1 and "Set GEMINI_API_KEY" in stderr


@pytest.mark.parametrize("command", ["run --help", "status", "export concepts -o t.csv", "run --top 8"])
def test_read_only_command_imports_neither_torch_nor_faiss(workspace_copy, command):
    arguments = [sys.executable, "-X", "importtime", "-c", "from interp.cli.main import main; main()", *command.split()]
    process = subprocess.run(
        [*arguments, "-w", workspace_copy.path], capture_output=True, text=True, cwd=workspace_copy.path.parent
    )
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "typer" in modules and not modules & {"torch", "faiss"}


def test_faiss_worker_and_main_process_do_not_share_libraries(finished_workspace):
    script = "import sys, interp.exemplars.faiss_worker; assert 'faiss' in sys.modules and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "torch" in sys.modules and "faiss" not in sys.modules


def test_settings_file_overrides_preset_and_is_overridden_by_flags(workspace_copy):
    (workspace_copy.path / "louvre.toml").write_text("\ufeff[train]\r\nk = 3\r\nseed = 4\r\n", encoding="utf-8")
    recipe = Workspace(workspace_copy.path, train={"seed": 5})._create_context().settings.train
    assert (recipe.concepts, recipe.k, recipe.seed) == (32, 3, 5)
    (workspace_copy.path / "louvre.toml").write_text("[profile]\nstrenght = 3\n")
    with pytest.raises(UserError, match=r"profile\.strenght in louvre\.toml: there is no such setting"):
        workspace_copy.status()


def test_status_after_profile_setting_change_reports_stale_profiles(workspace_copy):
    original_weights = workspace_copy.read().profiles.style_weight
    (workspace_copy.path / "louvre.toml").write_text("[profile]\nstrength = 10\n")
    assert workspace_copy.status().get_stage_state("profile") == "stale"
    workspace_copy.profile()
    pd.testing.assert_series_equal(workspace_copy.read().profiles.style_weight, 2 * original_weights)


def test_apply_overrides_with_other_encoder_resets_layers():
    assert apply_overrides(PRESETS["local"], {"encoder": {"model": "other"}}).encoder.layers == ()
    assert apply_overrides(PRESETS["local"], {"encoder": {"precision": "float32"}}).encoder.layers == (2, 4, 5, 7)


def test_status_with_newer_format_raises(workspace_copy):
    path = workspace_copy.path / "louvre.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="newer louvre"):
        workspace_copy.status()
