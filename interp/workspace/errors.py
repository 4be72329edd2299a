"""Translation of storage failures (corruption, full disk, permissions, locks) into one-line errors with the fix."""

import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from tokenize import TokenError

import pyarrow as pa
from safetensors import SafetensorError

from interp.workspace.checksums import MANIFEST_FILE, has_checksum_mismatch
from sae.errors import LouvreError

CORRUPTION_MARKER_PREFIX = ".damaged-"
_VERIFY_HINT = "`louvre status --verify` says what to do."
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_ONLY_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS)
# The exceptions that file parsers raise on corrupt input. NumPy evaluates a header as Python source.
_PARSE_ERRORS = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, SyntaxError, TokenError)
_markers_enabled = ContextVar("markers_enabled", default=True)


class LockHeldError(LouvreError):
    """Another job holds the lock."""


class CorruptFileError(LouvreError):
    """A stored file differs from what was written."""


class MissingFileError(CorruptFileError, FileNotFoundError):
    """A stored file does not exist, for example because another job has just deleted it."""


class DiskFullError(LouvreError, OSError):
    """The disk or a quota is full."""


class ReadOnlyWorkspaceError(LouvreError, PermissionError):
    """The user may not write to the workspace, or its file system is mounted read-only."""


def verify_checksum(path: Path) -> None:
    """Mark the stored file `path` as corrupt and raise `CorruptFileError` if it fails its checksum."""
    if has_checksum_mismatch(path):
        mark_file_corrupt(path)
        raise make_corrupt_file_error(path)


@contextmanager
def translate_read_errors(path: Path, *, verify: bool = True) -> Iterator[None]:
    """Translate errors from parsing the stored file `path` into `CorruptFileError` or `MissingFileError`.

    A corrupt file may parse without an error, so it is rejected first if it has a corruption marker or, with `verify`,
    fails its checksum. The manifest may also equal its backup, so `Store.require_valid_manifest` verifies it.
    """
    try:
        if _markers_enabled.get():
            if _is_marked(path):
                raise make_corrupt_file_error(path)
            if verify and path.name != MANIFEST_FILE:
                verify_checksum(path)
        yield
    except LouvreError, PermissionError, MemoryError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{path} is missing. {_VERIFY_HINT}") from error
    except (*_PARSE_ERRORS, RuntimeError, pa.ArrowException, SafetensorError) as error:
        raise make_corrupt_file_error(path) from error


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Translate errors from writing `path` into `DiskFullError` or `ReadOnlyWorkspaceError`."""
    try:
        yield
    except LouvreError:
        raise
    except (OSError, SafetensorError) as error:
        # Arrow and safetensors preserve the system's error message, but not always its errno.
        if any(getattr(error, "errno", 0) == code or os.strerror(code) in str(error) for code in _DISK_FULL_ERRNOS):
            raise make_disk_full_error(path) from error
        if isinstance(error, OSError) and (read_only_error := _make_read_only_error(error, path)):
            raise read_only_error from error
        raise


def _make_read_only_error(error: OSError, path: Path) -> ReadOnlyWorkspaceError | None:
    """Return the translation of `error` from writing `path`, or None unless it denies access inside a workspace."""
    if error.errno not in _READ_ONLY_ERRNOS:
        return None
    denied_path = Path(os.fsdecode(error.filename or path)).absolute()
    for root in denied_path.parents:
        if (root / MANIFEST_FILE).is_file():
            return ReadOnlyWorkspaceError(
                f"The workspace {root} is read-only, and this command must write to it "
                f"({os.strerror(error.errno)}: {denied_path.relative_to(root)}). "
                "Make it writable, or give -w a writable copy."
            )
    return None


@contextmanager
def translate_sqlite_errors(path: Path) -> Iterator[None]:
    """Translate errors from the SQLite file `path` into `LouvreError` subclasses. Programming errors propagate."""
    try:
        yield
    except sqlite3.IntegrityError, sqlite3.ProgrammingError:
        raise
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        error_name = getattr(error, "sqlite_errorname", "")
        if error_name.startswith(("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHM", "SQLITE_IOERR_TRUNCATE")):
            raise make_disk_full_error(path) from error
        if error_name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
            raise LockHeldError(f"Another program is writing {path}. Run this again when it has finished.") from error
        if error_name.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_IOERR")):
            raise LouvreError(f"Cannot use {path}: {error}. Check its permissions and the free disk space.") from error
        raise make_corrupt_file_error(path) from error


def make_corrupt_file_error(path: Path) -> CorruptFileError:
    return CorruptFileError(f"{path} is damaged. {_VERIFY_HINT}")


def make_disk_full_error(path: Path) -> DiskFullError:
    return DiskFullError(
        f"No disk space is left to write {path}. Free some space and run this again: finished work is kept."
    )


def get_marker_path(path: Path) -> Path:
    return path.with_name(CORRUPTION_MARKER_PREFIX + path.name)


def mark_file_corrupt(path: Path) -> None:
    """Write a corruption marker for `path`, so that `run` finds the corruption without reading the whole file."""
    with suppress(OSError):  # Verification must also work on a full or read-only disk.
        get_marker_path(path).write_text(_get_file_identity(path) if path.exists() else "")


@contextmanager
def ignore_corruption_markers() -> Iterator[None]:
    """Make `translate_read_errors` skip corruption markers and checksums inside the block: only parse errors count."""
    token = _markers_enabled.set(False)
    try:
        yield
    finally:
        _markers_enabled.reset(token)


def _is_marked(path: Path) -> bool:
    """Return whether `path` has a current corruption marker. Restoring the file invalidates its marker."""
    try:
        return get_marker_path(path).read_text() == _get_file_identity(path)
    except OSError:
        return False


def _get_file_identity(path: Path) -> str:
    file_status = path.stat()
    return f"{file_status.st_ino} {file_status.st_ctime_ns}"
