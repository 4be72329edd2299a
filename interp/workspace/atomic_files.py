"""Atomic file writes and locks: after a crash, a file has either its old or its new content."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from interp.workspace.checksums import LOCK_DIRECTORY, Checksum, compute_checksum, find_checksum_entry
from interp.workspace.errors import LockHeldError, get_marker_path, translate_write_errors
from interp.workspace.outputs import prepare_replacement

TEMPORARY_FILE_PREFIX = ".draft-"
TEMPORARY_LOCK_PREFIX = ".drafting-"
_LOCK_TIMEOUT_SECONDS = 1
"""Long enough for another writer to finish a small file."""


def hash_values(*hash_inputs: object) -> str:
    """Return the first 16 hex digits of the SHA-256 of `hash_inputs`, which must be JSON-serialisable."""
    return hashlib.sha256(json.dumps(hash_inputs, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def open_temporary_file(path: Path, timeout: float = _LOCK_TIMEOUT_SECONDS) -> Iterator[Path]:
    """Lock and yield a temporary path beside `path`, waiting up to `timeout` seconds for the lock.

    The temporary file is deleted on entry and on exit.
    """
    # The names are fixed, so that the next writer deletes the files of a killed process.
    temporary_path, lock_path = (
        path.with_name(TEMPORARY_FILE_PREFIX + path.name),
        path.with_name(TEMPORARY_LOCK_PREFIX + path.name),
    )
    with _hold_file_lock(lock_path, timeout, str(path)):
        try:
            temporary_path.unlink(missing_ok=True)
            yield temporary_path
        finally:
            temporary_path.unlink(missing_ok=True)
            with suppress(OSError):  # Windows cannot delete an open file.
                lock_path.unlink()


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, then record its checksum and atomically rename it to `path`.

    Inside `protect_outputs`, raise `UserError` instead of replacing a user's file.
    """
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_temporary_file(path) as temporary_path:
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            prepare_replacement(path, temporary_path)
            if log_entry := find_checksum_entry(path):
                log_entry.append_event("draft", file_checksum := compute_checksum(temporary_path))
            temporary_path.replace(path)
            if log_entry:
                log_entry.record_stored_event(file_checksum)
            get_marker_path(path).unlink(missing_ok=True)


def write_bytes(path: Path, file_bytes: bytes) -> None:
    """Write `file_bytes` to `path` atomically."""
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(file_bytes)


def delete_stored_file(path: Path) -> None:
    """Delete `path` and log the deletion, so that verification does not report the file as missing."""
    path.unlink(missing_ok=True)
    if log_entry := find_checksum_entry(path):
        with translate_write_errors(path):
            log_entry.append_event("gone", Checksum())
    get_marker_path(path).unlink(missing_ok=True)


@contextmanager
def lock_artefact(directory: Path, artefact: str, *, wait: bool = False) -> Iterator[None]:
    """Hold the exclusive lock on `artefact` in `directory`. The operating system releases it if the process dies.

    If another process holds the lock, block if `wait` is true, and raise `LockHeldError` otherwise.
    """
    with _hold_file_lock(directory / LOCK_DIRECTORY / artefact, -1 if wait else 0, f"the {artefact} of {directory}"):
        yield


@contextmanager
def _hold_file_lock(path: Path, timeout: float, resource_name: str) -> Iterator[None]:
    lock = FileLock(path)
    with translate_write_errors(path):
        try:
            lock.acquire(timeout=timeout)
        except Timeout:
            raise LockHeldError(
                f"Another louvre job is writing {resource_name}. Run this again when it has finished."
            ) from None
    try:
        yield
    finally:
        lock.release()
