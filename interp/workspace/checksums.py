"""`checksums.log`: the size and CRC-32 of every version of every stored file.

The log is append-only. One line is written before a file is renamed to its final path and one after, so a crash never
leaves a valid file without a line.
"""

import os
import threading
import zlib
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock

CHECKSUM_LOG_FILE = "checksums.log"
LOCK_DIRECTORY = ".locks"
MANIFEST_FILE = "louvre.json"
MANAGED_DIRECTORIES = ("records", "shards", "dictionaries", "sweeps", "monitors", "scans")
_MAX_PATH_DEPTH = 5
_MAX_CACHED_LOGS = 4
_MAX_CACHED_FILE_VERSIONS = 2**16


class Checksum(NamedTuple):
    size: int = 0
    crc: int = 0


class FileVersion(NamedTuple):
    """The file metadata that changes when a file is modified or replaced."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def get_file_version(path: Path) -> FileVersion | None:
    """Return the version of the file at `path`, or None if it does not exist."""
    try:
        file_status = path.stat()
    except FileNotFoundError:
        return None
    return FileVersion(file_status.st_ino, file_status.st_size, file_status.st_mtime_ns, file_status.st_ctime_ns)


def compute_checksum(path: Path) -> Checksum:
    """Return the size and CRC-32 of the file at `path`."""
    size = crc = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**20):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return Checksum(size, crc)


class ChecksumEntry(NamedTuple):
    """A file's key in the checksum log: the workspace `root` and the file's relative path `name`."""

    root: Path
    name: str

    def append_event(self, event: Literal["draft", "stored", "gone"], file_checksum: Checksum) -> None:
        """Append `event` with `file_checksum` to the log. A "draft" event is flushed to disk."""
        text = f"{event} {file_checksum.size} {file_checksum.crc:08x} {self.name}".encode()
        with (
            FileLock(self.root / LOCK_DIRECTORY / CHECKSUM_LOG_FILE),
            (self.root / CHECKSUM_LOG_FILE).open("ab") as log_file,
        ):
            # The newline is written first, to terminate a previous line that a full disk truncated.
            log_file.write(b"\n%08x %s" % (zlib.crc32(text), text))
            if event == "draft":
                log_file.flush()
                os.fsync(log_file.fileno())

    def record_stored_event(self, file_checksum: Checksum) -> None:
        """Append a "stored" event.

        `OSError`, such as a full disk, is ignored because the file itself is already stored.
        """
        with suppress(OSError):
            self.append_event("stored", file_checksum)


def find_checksum_entry(path: Path) -> ChecksumEntry | None:
    """Return the log entry of `path`, or None if no workspace manages the file.

    Workspaces of formats 1 and 2 have no checksum log, so their files have no entry until the manifest is next saved.
    """
    for depth, root in enumerate(path.parents[:_MAX_PATH_DEPTH], 1):
        if path.parts[-depth] in (*MANAGED_DIRECTORIES, MANIFEST_FILE) and (root / CHECKSUM_LOG_FILE).exists():
            return ChecksumEntry(root, "/".join(path.parts[-depth:]))
    return None


class ChecksumLog:
    """The parsed checksum log of the workspace at `root`. Lines with an invalid CRC are skipped."""

    def __init__(self, root: Path) -> None:
        self._path, self._data = root / CHECKSUM_LOG_FILE, b""
        self._version: FileVersion | None = None
        self._checksums_by_name: defaultdict[str, set[Checksum]] = defaultdict(set)
        self.stored_names: set[str] = set()
        """The names whose file must match a recorded checksum. Other files may date from format 1 or 2."""
        self.read_new_lines()

    def read_new_lines(self) -> None:
        """Parse the lines appended since the last call, or all lines if the log was replaced."""
        if (version := get_file_version(self._path)) == self._version:
            return
        data = self._path.read_bytes() if version else b""
        if not data.startswith(self._data):
            self._data, self._checksums_by_name, self.stored_names = b"", defaultdict(set), set()
        # The last line is parsed again, because it may have been read while it was being written.
        offset = self._data.rfind(b"\n") + 1
        self._data, self._version = data, version
        for line in data[offset:].split(b"\n"):
            if line[:8] != b"%08x" % zlib.crc32(line[9:]) or not line[9:]:
                continue
            event, size, crc, name = line[9:].decode().split(" ", 3)
            if event == "gone":
                self.stored_names.discard(name)
                continue
            self._checksums_by_name[name].add(Checksum(int(size), int(crc, 16)))
            if event == "stored":
                self.stored_names.add(name)

    def get_checksums(self, name: str) -> set[Checksum]:
        """Return every checksum that was recorded for the file `name`."""
        return self._checksums_by_name.get(name, set())

    def is_mismatch(self, name: str, file_checksum: Checksum) -> bool:
        """Return whether `name` is a stored file and `file_checksum` matches none of its recorded checksums."""
        return name in self.stored_names and file_checksum not in self.get_checksums(name)


_get_shared_log = lru_cache(_MAX_CACHED_LOGS)(ChecksumLog)
_shared_log_lock = threading.Lock()


def has_checksum_mismatch(path: Path) -> bool:
    """Return whether the file `path` exists, has recorded checksums and matches none of them.

    A process reads each version of a file only once for this.
    """
    version = get_file_version(path)
    return version is not None and _is_mismatched_version(path, version)


@lru_cache(_MAX_CACHED_FILE_VERSIONS)
def _is_mismatched_version(path: Path, version: FileVersion) -> bool:
    """Implement `has_checksum_mismatch`. `version` only extends the cache key."""
    if (entry := find_checksum_entry(path)) is None:
        return False
    with _shared_log_lock:
        (checksum_log := _get_shared_log(entry.root)).read_new_lines()
        if entry.name not in checksum_log.stored_names:
            return False
    file_checksum = compute_checksum(path)
    with _shared_log_lock:
        checksum_log.read_new_lines()  # A concurrent job may have just replaced the file.
        return checksum_log.is_mismatch(entry.name, file_checksum)
