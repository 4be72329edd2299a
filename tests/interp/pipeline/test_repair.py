"""`run` rebuilds only the corrupt files, and the workspace's tables are then unchanged."""

import shutil

import numpy as np
import pytest

from interp import Workspace
from sae.errors import LouvreError
from tests.conftest import use_counting_labeller
from tests.support.fault_injection import assert_tables_equal, collect_tables
from tests.support.file_corruption import (
    delete_file,
    flip_bit,
    get_relative_path,
    list_embedding_files,
    list_files,
    truncate_file,
)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, sample_directory, tiny_settings):
    """The path and tables of a workspace with two shards.

    The second shard's source is inside the workspace, so that each copy can delete it independently.
    """
    workspace = Workspace(tmp_path_factory.mktemp("built"), **tiny_settings)
    workspace.add(sample_directory)
    (local_source := workspace.path / "own").mkdir()
    for index, path in enumerate(sorted(sample_directory.glob("*/*.webp"))[:6]):
        (local_source / f"{index}.webp").write_bytes(path.read_bytes() + b"another id")
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_counting_labeller(monkeypatch)
        workspace.run(local_source, top=2)
    workspace.edit(0, name="my own name")
    workspace.audit(reencode=False)
    return workspace.path, collect_tables(workspace)


@pytest.fixture
def workspace(baseline, tmp_path, labellers):
    yield Workspace(shutil.copytree(baseline[0], tmp_path / "w"))
    assert not labellers


def get_shard_files(workspace, index=1):
    return workspace._store.get_shard(list(workspace._store.read_manifest().shards)[index]).files


def get_modification_times(workspace):
    shards = list_files(workspace, "shards/*")
    return {
        get_relative_path(workspace, path): path.stat().st_mtime_ns
        for path in shards + list_files(workspace, "dictionaries/**/*.*")
    }


def run_and_verify(workspace):
    """Run and verify `workspace`. Return the repair's details, and the paths that were written."""
    original_times = get_modification_times(workspace)
    outcomes = workspace.run(top=2)
    assert {outcome.state for outcome in outcomes} == {"done"} and workspace.verify().sound
    written_paths = {
        path for path, _ in get_modification_times(workspace).items() - original_times.items() if ".locks" not in path
    }
    return outcomes[0].details, written_paths


@pytest.mark.parametrize(
    ("file_kind", "corrupt_file", "expected_write_count"),
    [
        ("embeddings", flip_bit, 1),
        ("embeddings", delete_file, 1),
        ("thumbnails", truncate_file, 2),
        ("rows", delete_file, 2),
    ],
)
def test_run_with_one_corrupt_shard_file_restores_it_without_encoder(
    workspace, baseline, monkeypatch, file_kind, corrupt_file, expected_write_count
):
    monkeypatch.setattr("sae.encoders.PretrainedEncoder", None)
    corrupt_file(path := get_shard_files(workspace)[file_kind])
    if corrupt_file is flip_bit:
        workspace.verify()
    details, written_paths = run_and_verify(workspace)
    assert details["files"] == [get_relative_path(workspace, path)] and len(written_paths) == expected_write_count
    assert_tables_equal(collect_tables(workspace), baseline[1])


def test_run_with_deleted_shard_embeds_only_that_shard(workspace, baseline):
    intact_shard = get_shard_files(workspace, 0)["rows"].stem
    for path in get_shard_files(workspace).values():
        delete_file(path)
    details, written_paths = run_and_verify(workspace)
    assert details["embedded"] == 6 and not [
        path for path in written_paths if intact_shard in path or "prototypes" in path
    ]
    assert_tables_equal(collect_tables(workspace), baseline[1])


def test_run_with_offline_source_rebuilds_derived_files(workspace, baseline, tmp_path):
    shutil.move(workspace.path / "own", tmp_path)
    table_names = ("fit", "exemplars", "layout", "stale", "deviations", "audit/*/findings")
    for pattern in (*(f"*/*/{table}.parquet" for table in table_names), "*/*/codes/*", "*/*/by-concept/*", "*/*.faiss"):
        flip_bit(list_files(workspace, pattern)[0])
    assert len(workspace.verify().damage) == 9
    details, written_paths = run_and_verify(workspace)
    assert (
        details["embedded"] == 0 and sum(path.startswith("shards") or "/codes/" in path for path in written_paths) == 2
    )
    assert_tables_equal(collect_tables(workspace), baseline[1])


def test_run_with_corrupt_records_and_rows_restores_both(workspace, baseline):
    truncate_file(workspace._store.get_records_table("own").path), delete_file(get_shard_files(workspace)["rows"])
    run_and_verify(workspace)
    assert_tables_equal(collect_tables(workspace), baseline[1])


def test_run_with_truncated_records_restores_them_without_embedding(workspace, baseline, monkeypatch):
    monkeypatch.setattr("sae.encoders.PretrainedEncoder", None)
    for path in list_files(workspace, "records/*"):
        truncate_file(path)
    assert run_and_verify(workspace)[1] == set() and len(list_files(workspace, "damaged/*/records/*")) == 2
    assert_tables_equal(collect_tables(workspace), baseline[1])


@pytest.mark.parametrize("pattern", ["*/*/prototypes/*", "*/*/prototypes.parquet"])
def test_repair_with_truncated_prototypes_renders_them_again(workspace, pattern):
    prototype_paths = workspace.read().concepts.prototype
    truncate_file(list_files(workspace, pattern)[0])
    assert [outcome.state for outcome in workspace.repair()] == ["done"] and workspace.verify().sound
    assert workspace.read().concepts.prototype.equals(prototype_paths)


def test_run_with_deleted_dictionary_record_recovers_dictionary(workspace, baseline):
    delete_file(list_files(workspace, "*/*/dictionary.json")[0])
    run_and_verify(workspace)
    assert (
        workspace.read().concepts.equals(baseline[1]["concepts"])
        and workspace.dictionaries()[0]["origin"] == "recovered"
    )


def test_repair_with_corrupt_labels_and_weights_fails_and_training_restores_weights(workspace, baseline):
    [labels], [weights] = list_files(workspace, "*/*/labels.sqlite"), list_files(workspace, "*/*/weights.*")
    valid_bytes = labels.read_bytes()
    truncate_file(labels), truncate_file(weights)
    [outcome] = workspace.repair()
    assert outcome.state == "failed" and outcome.message.count("Restore it from a copy") == 2
    assert labels.read_bytes() == valid_bytes[:-1]
    labels.write_bytes(valid_bytes)
    workspace.train()
    assert workspace.verify().sound
    assert_tables_equal(collect_tables(workspace), baseline[1])


def test_run_with_corrupt_shard_and_offline_source_changes_nothing_until_source_returns(workspace, baseline, tmp_path):
    shutil.move(workspace.path / "own", tmp_path)
    truncate_file(get_shard_files(workspace)["embeddings"]), truncate_file(get_shard_files(workspace)["index"])
    original_times = get_modification_times(workspace)
    with pytest.raises(LouvreError, match=r"6 images of it cannot be read, such as 0.webp in own\. Nothing was del"):
        workspace.run(top=2)
    assert get_modification_times(workspace) == original_times
    shutil.move(tmp_path / "own", workspace.path)
    run_and_verify(workspace)
    assert_tables_equal(collect_tables(workspace), baseline[1])


def test_run_with_unrecoverable_thumbnails_fails_only_repair(workspace, tmp_path):
    shutil.move(workspace.path / "own", tmp_path)
    delete_file(get_shard_files(workspace)["thumbnails"])
    assert [outcome.stage for outcome in workspace.run(top=2) if outcome.state != "done"] == ["repair"]
    assert workspace.repair(drop_lost=True)[0].details["dropped"] == 0 and workspace.verify().sound


def test_repair_with_drop_lost_drops_deleted_images(workspace, baseline, louvre):
    image_count = workspace.status().images
    for path in (
        workspace.path / "own" / "2.webp",
        get_shard_files(workspace)["embeddings"],
        get_shard_files(workspace)["index"],
    ):
        delete_file(path)
    assert "louvre repair --drop-lost" in louvre("run", "-w", workspace.path)[2]
    exit_code, stdout, _ = louvre("repair", "--drop-lost", "-w", workspace.path)
    assert exit_code == 0 and "5 images embedded again, 1 dropped" in stdout and workspace.verify().sound
    images = workspace.read().images
    assert images.path[images.status == "lost with a damaged shard"].tolist() == ["2.webp"]
    assert workspace.status().images == image_count - 1 and workspace.read().concepts.label.equals(
        baseline[1]["concepts"].label
    )


@pytest.mark.parametrize(
    ("dtype", "deleted_pattern"), [(np.float32, "*.npy"), (np.float16, "*.parquet"), (np.float32, "*")]
)
def test_repair_of_precomputed_embeddings_keeps_their_dtype(tmp_path, dtype, deleted_pattern):
    np.save(tmp_path / "vectors.npy", np.random.default_rng(0).normal(size=(50, 8)).astype(dtype))
    workspace = Workspace(tmp_path / "w")
    workspace.add(tmp_path / "vectors.npy", space="made-up")
    expected = list_embedding_files(workspace)[0].read_bytes(), collect_tables(workspace)
    for path in list_files(workspace, f"shards/{deleted_pattern}"):
        delete_file(path)
    assert [outcome.state for outcome in workspace.repair()] == ["done"] and workspace.verify().sound
    assert list_embedding_files(workspace)[0].read_bytes() == expected[0]
    assert_tables_equal(collect_tables(workspace), expected[1])
