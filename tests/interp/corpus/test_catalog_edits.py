import shutil

import pandas as pd
import pytest

from interp import Workspace


@pytest.fixture
def source_directory(sample_directory, tmp_path):
    return shutil.copytree(sample_directory, tmp_path / "pictures")


@pytest.fixture
def workspace(source_directory, tmp_path, tiny_settings):
    profiled_workspace = Workspace(tmp_path / "w", **tiny_settings)
    profiled_workspace.add(source_directory)
    profiled_workspace.train()
    profiled_workspace.profile()
    return profiled_workspace


def rename_group(catalog_path):
    catalog_path.write_text(catalog_path.read_text().replace(",synthetic-low-poly,", ",renamed,"))


@pytest.mark.parametrize("job", ["profile", "audit", "export", "run"])
def test_job_after_catalog_edit_refreshes_records_without_embedding(
    workspace, source_directory, tmp_path, labellers, job
):
    shard_paths = sorted((workspace.path / "shards").glob("*.npy"))
    assert workspace.status().get_stage_state("add") == "done"
    rename_group(source_directory / "catalog.csv")
    assert workspace.status().get_stage_state("add") == "stale"
    options = {"export": {"table": "images", "path": tmp_path / "t.csv"}, "run": {"top": 1}}
    getattr(workspace, job)(**options.get(job, {}))
    assert workspace.status().get_stage_state("add") == "done" and "renamed" in set(workspace.read().images.group)
    assert sorted((workspace.path / "shards").glob("*.npy")) == shard_paths


def test_external_catalog_edit_is_detected_and_deletion_is_ignored(workspace, source_directory, tmp_path):
    external_catalog = (source_directory / "catalog.csv").rename(tmp_path / "mine.csv")
    assert workspace.status().get_stage_state("add") == "done"
    workspace.add(source_directory, catalog=external_catalog)
    rename_group(external_catalog)
    workspace.export("profiles", tmp_path / "t.csv")
    assert "renamed" in set(pd.read_csv(tmp_path / "t.csv").group)
    shutil.rmtree(source_directory)
    external_catalog.unlink()
    assert workspace.status().get_stage_state("add") == "done"
