"""The rule for output paths: louvre replaces its own unedited output, and any other file only with `force`.

Each output's name and SHA-256 are appended to a hidden log in its directory. That directory is writable whenever the
output is, so the rule needs no workspace. An entry is flushed before the output is renamed to its final path, so a
crash leaves either version recognisable.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from interp.workspace.checksums import find_checksum_entry
from sae.errors import UserError

OUTPUT_LOG_FILE = ".louvre-outputs"
_protected_outputs: ContextVar[tuple[frozenset[Path], bool]] = ContextVar(
    "protected_outputs", default=(frozenset(), False)
)


@contextmanager
def protect_outputs(paths: Iterable[Path], *, force: bool) -> Iterator[None]:
    """Apply the rule to each atomic write to one of `paths` inside the block, at the moment of its rename."""
    token = _protected_outputs.set((frozenset(paths), force))
    try:
        yield
    finally:
        _protected_outputs.reset(token)


def prepare_replacement(path: Path, new_path: Path) -> None:
    """If `path` is protected, check that the file `new_path` may replace it, and record `new_path` as its output."""
    protected_paths, force = _protected_outputs.get()
    if path in protected_paths:
        digest = compute_digest(new_path)
        if not (force or _has_digest(path, digest)):  # Writing identical contents loses nothing.
            check_outputs([path], force=False)
        record_output(path, digest)


def check_outputs(paths: Iterable[Path], *, force: bool) -> None:
    """Raise `UserError` unless each of `paths` may be replaced. Slow jobs call this before they start."""
    for path in paths:
        if not force and os.path.lexists(path) and not _is_empty(path) and not is_unedited_output(path):
            is_recorded = _format_entry(path, "") in _read_logs(path)
            reason = "has changed since louvre wrote it" if is_recorded else "exists, and is not a recorded output"
            raise UserError(f"{path} {reason}. Give another path, or --force to replace it.")


def is_unedited_output(path: Path) -> bool:
    """Return whether the file or directory `path` has contents that louvre wrote under that name."""
    if not _is_file_or_directory(path):
        return False
    entries = _read_logs(path)
    return _format_entry(path, "") in entries and _format_entry(path, compute_digest(path)) in entries


def record_output(path: Path, digest: str) -> None:
    """Record that louvre wrote contents with the hash `digest` to `path`."""
    entry = _format_entry(path, digest)
    if find_checksum_entry(path) or entry in _read_logs(path):  # A workspace's managed directories get no log.
        return
    for log_path in _list_log_paths(path):
        with suppress(PermissionError), log_path.open("ab") as log_file:
            # The leading newline terminates an entry that a full disk truncated.
            log_file.write(b"\n" + entry)
            log_file.flush()
            os.fsync(log_file.fileno())
            return


def compute_digest(path: Path) -> str:
    """Return the SHA-256 of the file `path`, or of the names and contents of everything in the directory `path`."""
    if path.is_dir():
        hasher = hashlib.sha256()
        for child in sorted(path.iterdir()):
            hasher.update(_format_entry(child, compute_digest(child) if _is_file_or_directory(child) else ""))
        return hasher.hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_file_or_directory(path: Path) -> bool:
    return path.is_file(follow_symlinks=False) or path.is_dir(follow_symlinks=False)


def _has_digest(path: Path, digest: str) -> bool:
    return path.is_file(follow_symlinks=False) and compute_digest(path) == digest


def _is_empty(path: Path) -> bool:
    """Return whether `path` is an empty file or directory, such as one from `mktemp`."""
    return _is_file_or_directory(path) and not (any(path.iterdir()) if path.is_dir() else path.stat().st_size)


def _format_entry(path: Path, digest: str) -> bytes:
    return b"%s  %s\n" % (digest.encode(), os.fsencode(path.name))


def _list_log_paths(path: Path) -> list[Path]:
    """Return the log beside `path`, then this user's fallback for a shared directory whose log is not writable."""
    user_id = os.getuid() if hasattr(os, "getuid") else 0
    log_paths = [path.parent / OUTPUT_LOG_FILE, path.parent / f"{OUTPUT_LOG_FILE}-{user_id}"]
    return [log for log in log_paths if log.is_file(follow_symlinks=False) or not os.path.lexists(log)]


def _read_logs(path: Path) -> bytes:
    entries = b""
    for log_path in _list_log_paths(path):
        with suppress(FileNotFoundError, PermissionError):
            entries += log_path.read_bytes()
    return entries
