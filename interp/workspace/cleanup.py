"""Deletion of the files that killed jobs leave. A running job holds locks, so its files are not deleted."""

import os
from contextlib import suppress
from pathlib import Path

from interp.workspace.atomic_files import TEMPORARY_FILE_PREFIX, TEMPORARY_LOCK_PREFIX, open_temporary_file
from interp.workspace.checksums import MANAGED_DIRECTORIES
from interp.workspace.errors import CORRUPTION_MARKER_PREFIX, LockHeldError
from interp.workspace.store import Store

_SAFETENSORS_TEMPORARY_PATTERN = ".tmp??????"


def list_hidden_files(store: Store) -> list[Path]:
    """Return the temporary files and corruption markers in the directories that louvre writes to."""
    paths = list(store.root.glob(".d*"))
    for name in (*MANAGED_DIRECTORIES, "reports"):
        for directory, _, file_names in os.walk(store.root / name):
            paths += [Path(directory, file_name) for file_name in file_names if file_name.startswith(".d")]
    return paths


def list_marked_files(hidden_paths: list[Path]) -> set[Path]:
    """Return the files that have a corruption marker in `hidden_paths`."""
    return _resolve_target_paths(hidden_paths, CORRUPTION_MARKER_PREFIX)


def _resolve_target_paths(hidden_paths: list[Path], prefix: str) -> set[Path]:
    """Return the paths in `hidden_paths` whose name starts with `prefix`, with that prefix removed."""
    return {path.with_name(path.name.removeprefix(prefix)) for path in hidden_paths if path.name.startswith(prefix)}


def delete_temporary_files(hidden_paths: list[Path]) -> None:
    """Delete the temporary files in `hidden_paths` that no running job has locked."""
    for path in _resolve_target_paths(
        [path for path in hidden_paths if path.is_file()], TEMPORARY_FILE_PREFIX
    ) | _resolve_target_paths(hidden_paths, TEMPORARY_LOCK_PREFIX):
        with suppress(LockHeldError), open_temporary_file(path, timeout=0):
            pass  # Acquiring the lock deletes the temporary file.


def delete_orphaned_files(store: Store) -> None:
    """Delete the shards, codes and records that the manifest does not list, and partially written checkpoints."""
    if _list_orphaned_files(store):  # Lock only if there is work, because a held lock makes a new job fail.
        with suppress(LockHeldError), store.lock_shard_readers():
            for path in _list_orphaned_files(store):
                path.unlink()


def _list_orphaned_files(store: Store) -> list[Path]:
    manifest, root = store.read_manifest(), store.root
    record_paths = {store.get_records_table(name).path for name in manifest.sources}
    shard_paths = [*root.glob(f"shards/{'[0-9a-f]' * 16}.*"), *root.glob("dictionaries/*/codes/[!.]*.safetensors")]
    return [
        *(path for path in shard_paths if path.name.partition(".")[0] not in manifest.shards),
        *(path for path in root.glob(f"records/{'[0-9a-f]' * 16}.parquet") if path not in record_paths),
        *root.glob("checkpoints/*.partial"),
        *root.glob(f"checkpoints/{_SAFETENSORS_TEMPORARY_PATTERN}"),
    ]
