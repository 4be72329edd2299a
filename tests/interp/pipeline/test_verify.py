"""`status --verify`, and the errors that other commands give for a corrupt file."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from interp import Workspace
from interp.workspace import checksums
from interp.workspace.checksums import CHECKSUM_LOG_FILE, Checksum, ChecksumEntry, ChecksumLog
from interp.workspace.errors import CorruptFileError
from sae.errors import LouvreError
from tests.support.file_corruption import (
    CORRUPTIONS,
    delete_file,
    flip_bit,
    get_relative_path,
    list_embedding_files,
    list_files,
    truncate_file,
)

VERIFY_HINT = "`louvre status --verify` says what to do."


def find_corrupt_paths(workspace):
    return [damage.path for damage in workspace.verify().damage]


@pytest.fixture
def edited_workspace(workspace_copy):
    workspace_copy.edit(0, name="my own name")
    return workspace_copy


@pytest.fixture(params=[1, 2])
def old_format_workspace(request, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "data" / f"format-{request.param}.zip", tmp_path)
    return Workspace(tmp_path / "workspace")


def test_verify_valid_workspace_uses_checksums_without_torch(finished_workspace):
    script = "import sys, interp; v = interp.Workspace(sys.argv[1]).verify(); print(v, 'torch' in sys.modules)"
    stdout = subprocess.run(
        [sys.executable, "-c", script, finished_workspace.path], capture_output=True, text=True
    ).stdout
    assert stdout.endswith("no damage found. False\n")


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
def test_verify_reports_each_corrupt_file_until_restored(edited_workspace, corrupt_file):
    stored_paths = list_files(edited_workspace, "[rsd]*/**/*.*")
    stored_paths = [path for path in stored_paths if ".locks" not in path.parts and not path.stem.startswith("0000")]
    if corrupt_file is delete_file:  # These files are optional.
        stored_paths = [path for path in stored_paths if path.parent.name not in ("controls", "by-concept")]
    assert {".npy", ".parquet", ".faiss", ".safetensors", ".sqlite", ".webp", ".json"} <= {
        path.suffix for path in stored_paths
    }
    for path in stored_paths:
        valid_contents = path.read_bytes()
        corrupt_file(path)
        assert find_corrupt_paths(edited_workspace) == [get_relative_path(edited_workspace, path)]
        path.write_bytes(valid_contents)
    assert find_corrupt_paths(edited_workspace) == [] and not edited_workspace.status().warnings


def test_verify_command_with_corrupt_files_prints_fix_and_exits_1(workspace_copy, louvre):
    assert louvre("status", "--verify", "-w", workspace_copy.path)[0] == 0
    [codes], [weights] = list_files(workspace_copy, "*/*/codes/*"), list_files(workspace_copy, "*/*/weights.*")
    flip_bit(codes), flip_bit(weights), truncate_file(list_files(workspace_copy, "*/*/statistics.*")[0])
    exit_code, stdout, _ = louvre("status", "--verify", "-w", workspace_copy.path)
    assert (
        exit_code == 1
        and "3 damaged or missing" in stdout
        and stdout.endswith(f"Next: louvre run -w {workspace_copy.path}\n")
    )
    assert (
        f"{get_relative_path(workspace_copy, codes)} is changed since it was written. `louvre run` encodes the shard "
        "again." in stdout
    )
    damage = json.loads(louvre("status", "--verify", "--json", "-w", workspace_copy.path)[1])["verification"]["damage"]
    assert [item["path"] for item in damage if not item["repairable"]] == [get_relative_path(workspace_copy, weights)]


def test_verify_detects_changed_database_byte_but_accepts_sql_edit(edited_workspace):
    [path] = list_files(edited_workspace, "*/*/edits.sqlite")
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE edits SET value = replace(value, 'own', 'old')")
    assert edited_workspace.verify().sound and edited_workspace.verify().without_checksum == 0
    path.write_bytes(path.read_bytes().replace(b"my old", b"my odd"))
    assert find_corrupt_paths(edited_workspace) == [get_relative_path(edited_workspace, path)]


@pytest.mark.parametrize("corrupt_file", [truncate_file, delete_file, "digit"])
def test_corrupt_manifest_error_names_backup_copy(workspace_copy, louvre, corrupt_file):
    path = workspace_copy.path / "louvre.json"
    if corrupt_file == "digit":
        path.write_text(path.read_text().replace('"n_images": 1', '"n_images": 2'))
    else:
        corrupt_file(path)
    for command in (["status", "--verify"], ["run"]):
        exit_code, stdout, stderr = louvre(*command, "-w", workspace_copy.path)
        assert exit_code == 1 and "Copy louvre.json.copy over it." in stdout + stderr
    shutil.copyfile(workspace_copy.path / "louvre.json.copy", path)
    assert workspace_copy.verify().sound


@pytest.mark.parametrize("command", ["run", "sae use"])
def test_command_with_modified_manifest_keeps_backup_and_shards(workspace_copy, louvre, command):
    path, dictionary = workspace_copy.path / "louvre.json", workspace_copy.status().dictionary
    valid_contents, shards = path.read_text(), list_files(workspace_copy, "shards/*")
    path.write_text(valid_contents.replace(shards[0].stem, "0" * 16))
    arguments = [] if command == "run" else [dictionary]
    exit_code, _, stderr = louvre(*command.split(), *arguments, "-w", workspace_copy.path)
    assert (exit_code, stderr) == (1, f"louvre: {path} is damaged. Copy louvre.json.copy over it.\n")
    assert (workspace_copy.path / "louvre.json.copy").read_text() == valid_contents and list_files(
        workspace_copy, "shards/*"
    ) == shards


@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("records/*", "export images"),
        ("shards/*.parquet", "export embeddings"),
        ("shards/????????????????.npy", "export embeddings"),
        ("*/*/codes/*", "export codes"),
        ("*/*/statistics.parquet", "export concepts"),
        ("*/*/profiles.parquet", "export profiles"),
        ("*/*/dictionary.json", "status"),
        ("*/*/labels.sqlite", "status"),
        ("*/*/weights.safetensors", "sae export"),
    ],
)
def test_command_reading_truncated_file_prints_one_line_error(workspace_copy, louvre, tmp_path, pattern, command):
    [path] = list_files(workspace_copy, pattern)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 - 1])
    output = ["-o", tmp_path / "out.parquet"] if "export" in command else []
    assert louvre(*command.split(), *output, "-w", workspace_copy.path) == (
        1,
        "",
        f"louvre: {path} is damaged. {VERIFY_HINT}\n",
    )


def test_search_and_image_reads_of_truncated_files_raise(workspace_copy):
    reader = workspace_copy.read()
    image_id, concept = reader.images.image_id[0], reader.concepts.prototype.first_valid_index()
    for path in list_files(workspace_copy, "shards/*.[ft]*") + list_files(workspace_copy, "*/*/prototypes/*"):
        path.write_bytes(path.read_bytes()[:70])
    for read_function in (
        workspace_copy.similar_images,
        reader.read_thumbnail,
        lambda _: reader.read_prototype(concept),
    ):
        with pytest.raises(Exception, match=r"^\S+ is damaged\. `louvre status --verify`"):
            read_function(image_id)


def test_export_of_embeddings_marked_corrupt_raises(workspace_copy, tmp_path):
    flip_bit(list_embedding_files(workspace_copy)[0])
    workspace_copy.verify()
    assert (
        workspace_copy.status().next == "louvre run"
        and "Damaged or missing: 1 file" in workspace_copy.status().warnings[0]
    )
    with pytest.raises(CorruptFileError, match="is damaged"):
        workspace_copy.export("embeddings", tmp_path / "embeddings.parquet")


@pytest.mark.parametrize(
    ("pattern", "deleted_pattern", "command"),
    [
        ("shards/????????????????.npy", None, "train --steps 5"),
        ("shards/????????????????.npy", "*/*/codes/*", "index"),
        ("shards/????????????????.npy", "shards/*.faiss", "index"),
        ("shards/????????????????.npy", None, "export embeddings -o out.parquet"),
        ("shards/????????????????.npy", None, "audit --no-reencode"),
        ("*/*/codes/*", "*/*/statistics.parquet", "index"),
        ("*/*/codes/*", "*/*/profiles.parquet", "profile"),
        ("*/*/codes/*", None, "export codes -o out.parquet"),
        ("*/*/codes/*", None, "compare artwork photo"),
        ("*/*/codes/*", None, "select --like artwork"),
        ("shards/????????????????.npy", None, "select --like artwork"),
        ("*/*/codes/*", None, "style artwork"),
    ],
)
def test_job_with_flipped_bit_in_input_fails_without_prior_verify(
    workspace_copy, louvre, monkeypatch, pattern, deleted_pattern, command
):
    monkeypatch.chdir(workspace_copy.path.parent)
    [path] = list_files(workspace_copy, pattern)
    data = bytearray(path.read_bytes())
    numbers = np.load(path) if path.suffix == ".npy" else load_file(path)["data"]
    data[data.index(numbers.tobytes())] ^= 1  # The lowest bit of the first value, which no parser can detect.
    path.write_bytes(data)
    for other_path in list_files(workspace_copy, deleted_pattern) if deleted_pattern else []:
        delete_file(other_path)
    exit_code, _, stderr = louvre(*command.split(), "-w", workspace_copy.path)
    assert exit_code == 1 and stderr.endswith(f"louvre: {path} is damaged. {VERIFY_HINT}\n")
    assert "Damaged or missing: 1 file" in workspace_copy.status().warnings[0]


@pytest.mark.parametrize(
    ("pattern", "query"),
    [
        ("shards/*.faiss", lambda workspace, image_id: workspace.similar_images(image_id)),
        ("shards/????????????????.npy", lambda workspace, image_id: workspace.read().read_embedding(image_id)),
        ("*/*/by-concept/*", lambda workspace, image_id: workspace.read().find_strongest_images(0, [image_id])),
        ("*/*/codes/*", lambda workspace, image_id: workspace.group_profile("artwork")),
    ],
)
def test_query_with_bit_flipped_after_first_read_raises_until_restored(workspace_copy, pattern, query):
    [path], image_id = list_files(workspace_copy, pattern), workspace_copy.read().images.image_id[0]
    query(workspace_copy, image_id)
    flip_bit(path)
    with pytest.raises(LouvreError, match=re.escape(f"{path} is damaged")):
        query(workspace_copy, image_id)
    flip_bit(path)
    query(workspace_copy, image_id)


def test_repeated_query_computes_each_checksum_once(workspace_copy, monkeypatch):
    compute_checksum = Mock(wraps=checksums.compute_checksum)
    monkeypatch.setattr(checksums, "compute_checksum", compute_checksum)
    for _ in range(2):
        workspace_copy.compare("artwork", "photo")
    call_counts = Counter(call.args[0] for call in compute_checksum.call_args_list)
    assert set(list_files(workspace_copy, "*/*/codes/*")) <= call_counts.keys() and set(call_counts.values()) == {1}


@pytest.mark.parametrize(
    ("pattern", "original_bytes", "changed_bytes"),
    [
        ("louvre.json", b'"n_images": 1', b'"n_images": 3'),
        ("*/*/dictionary.json", b'"concepts": 32', b'"concepts": 33'),
    ],
)
def test_status_with_changed_digit_in_json_raises(workspace_copy, pattern, original_bytes, changed_bytes):
    [path] = list_files(workspace_copy, pattern)
    path.write_bytes(path.read_bytes().replace(original_bytes, changed_bytes))
    with pytest.raises(CorruptFileError, match=re.escape(f"{path} is damaged")):
        workspace_copy.status()


def test_checksum_log_reads_appended_lines_and_replaced_log(tmp_path):
    ChecksumEntry(tmp_path, "shards/a").append_event("stored", Checksum(1, 2))
    log = ChecksumLog(tmp_path)
    ChecksumEntry(tmp_path, "shards/b").append_event("stored", Checksum(3, 4))
    log.read_new_lines()
    assert log.stored_names == {"shards/a", "shards/b"}
    (tmp_path / CHECKSUM_LOG_FILE).unlink()
    ChecksumEntry(tmp_path, "shards/a").append_event("stored", Checksum(5, 6))
    log.read_new_lines()
    assert log.stored_names == {"shards/a"} and log.get_checksums("shards/a") == {Checksum(5, 6)}


@pytest.mark.skipif(sys.platform == "win32", reason="has no umask")
def test_written_files_respect_umask(tmp_path):
    np.save(tmp_path / "e.npy", np.random.default_rng(0).normal(size=(200, 8)).astype(np.float32))
    workspace = Workspace(tmp_path / "ours" / "w", train={"steps": 5, "concepts": 16, "k": 2})
    original_umask = os.umask(0o002)
    try:
        workspace.run(tmp_path / "e.npy", space="made-up")
        workspace.edit(0, name="my own name")
        for format in ("bundle", "saelens"):
            workspace.export_dictionary(tmp_path / "ours" / format, format=format)
    finally:
        os.umask(original_umask)
    assert [path for path in (tmp_path / "ours").rglob("*") if path.stat().st_mode & 0o666 != 0o664] == []


def test_remove_with_missing_records_raises_and_keeps_shards(workspace_copy, sample_directory, tmp_path):
    [records] = list_files(workspace_copy, "records/*")
    workspace_copy.add(shutil.copytree(next(sample_directory.glob("synthetic-*")), tmp_path / "other"))
    delete_file(records)
    with pytest.raises(CorruptFileError, match="is missing"):
        workspace_copy.remove(tmp_path / "other")
    assert find_corrupt_paths(workspace_copy) == [get_relative_path(workspace_copy, records)]


def test_verify_old_format_reports_missing_checksums_and_writes_nothing(old_format_workspace):
    original_contents = {
        path: path.read_bytes() for path in list_files(old_format_workspace, "**/*") if ".locks" not in path.parts
    }
    verification = old_format_workspace.verify()
    assert (
        verification.sound and verification.without_checksum > 10 and "can miss a changed byte" in verification.summary
    )
    assert {
        path: path.read_bytes() for path in list_files(old_format_workspace, "**/*") if ".locks" not in path.parts
    } == original_contents


def test_verify_old_format_cross_checks_shard_files(old_format_workspace):
    shard = list_files(old_format_workspace, "shards/*")[:4] + list_files(old_format_workspace, "*/*/codes/*")[:1]
    embedding_copies = [
        path for path in shard if path.suffix == ".faiss" or path in list_embedding_files(old_format_workspace)
    ]
    for corrupt_file, paths in [(truncate_file, shard), (delete_file, shard), (flip_bit, embedding_copies)]:
        for path in paths:
            valid_contents = path.read_bytes()
            corrupt_file(path)
            assert get_relative_path(old_format_workspace, path) in find_corrupt_paths(old_format_workspace) and set(
                find_corrupt_paths(old_format_workspace)
            ) <= {get_relative_path(old_format_workspace, other_path) for other_path in (path, *embedding_copies)}
            path.write_bytes(valid_contents)


def test_verify_upgraded_format_records_checksums(old_format_workspace):
    old_format_workspace.use(old_format_workspace.status().dictionary)
    assert (
        "They have one now" in old_format_workspace.verify().summary
        and old_format_workspace.verify().without_checksum == 0
    )
    flip_bit(path := list_files(old_format_workspace, "shards/*.thumbnails.npy")[0])
    assert find_corrupt_paths(old_format_workspace) == [get_relative_path(old_format_workspace, path)]


def test_exported_bundle_has_format_version_2(finished_workspace, tmp_path):
    finished_workspace.export_dictionary(tmp_path / "bundle")
    assert json.loads((tmp_path / "bundle" / "bundle.json").read_text())["format_version"] == 2


@given(offset=st.integers(0, 200), byte=st.integers(0, 255), is_truncated=st.booleans())
def test_corrupt_checksum_log_returns_no_wrong_checksum(tmp_path_factory, offset, byte, is_truncated):
    root, expected_checksum = tmp_path_factory.mktemp("log"), Checksum(12, 34)
    for event in ("draft", "stored"):
        ChecksumEntry(root, "shards/a b").append_event(event, expected_checksum)
    data = bytearray((root / CHECKSUM_LOG_FILE).read_bytes())
    data[offset % len(data)] = byte
    (root / CHECKSUM_LOG_FILE).write_bytes(data[: offset % len(data)] if is_truncated else data)
    ChecksumEntry(root, "shards/c").append_event("stored", expected_checksum)
    log = ChecksumLog(root)
    assert log.get_checksums("shards/a b") <= {expected_checksum} == log.get_checksums("shards/c")
    assert all(log.get_checksums(stored_name) == {expected_checksum} for stored_name in log.stored_names)
