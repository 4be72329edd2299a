"""Walking a local directory, and computing image ids from file contents."""

import hashlib
import os
import stat
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import batched
from pathlib import Path

import pandas as pd

from interp.corpus.sources.locations import Location, escape_path, format_read_error, read_file, unescape_path
from interp.workspace.bundles import HEADER_FILE
from interp.workspace.store import MANIFEST_FILE
from sae.images import SUFFIXES

MANAGED_DIRECTORY_MARKERS = (MANIFEST_FILE, HEADER_FILE)
"""A directory with one of these files is a workspace or bundle. It is skipped: its images are prototypes."""
ENTRY_COLUMNS = {"path": "str", "at_file": "str", "bytes": "Int64", "modified": "Int64", "status": "str"}
IMAGE_SUFFIX_PATTERN = r"(?i)\.(" + "|".join(suffix[1:] for suffix in sorted(SUFFIXES)) + ")$"
UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {".jxl", ".jxr", ".jp2", ".j2k", ".psd", ".psb", ".xcf", ".kra", ".svg", ".eps", ".exr", ".hdr", ".hif", ".tga"}
    | {".dds", ".pcx", ".pbm", ".pgm", ".ppm", ".pnm", ".qoi", ".dcm"}
)
_SYSTEM_DIRECTORY_NAMES = frozenset(
    {"__macosx", "network trash folder", "temporary items"}  # macOS
    | {"$recycle.bin", "system volume information"}  # Windows
    | {"@eadir", "@tmp", "@sharebin", "#recycle", "#snapshot"}  # Synology
    | {"@recycle", "@recently-snapshot", "@__thumb"}  # QNAP
    | {"lost+found", "~snapshot"}
)
_ENTRY_BATCH_SIZE = 65_536

FileEntry = tuple[str, str | None, int, int, str | None]


def to_printable_name(name: str) -> str:
    """Return the file name `name` as valid Unicode in NFC form, with undecodable bytes backslash-escaped."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def is_hidden(name: str) -> bool:
    """Return whether `name` is a dot file, a system's thumbnail or recycle directory, or Lightroom's previews."""
    return name.startswith(".") or name.lower() in _SYSTEM_DIRECTORY_NAMES or name.endswith(".lrdata")


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def compute_image_id(file_bytes: bytes | memoryview) -> str:
    """Return the image id of the file contents `file_bytes`: the first 32 hex digits of their SHA-256."""
    return hashlib.sha256(file_bytes).hexdigest()[:32]


def identify_file(file: Path) -> tuple[str | None, str | None]:
    """Return `(image_id, None)` for `file`, or `(None, reason)` if it cannot be read."""
    file_bytes = read_file(Location(str(file.absolute())))
    return (None, file_bytes) if isinstance(file_bytes, str) else (compute_image_id(file_bytes), None)


def find_images(root: Path) -> pd.DataFrame:
    """Return one row per image under `root`, sorted by path.

    The columns are `path` (relative to `root`), `file` (to open), `bytes`, `modified`, and `status` (null unless it
    failed).
    """
    entry_table = find_files(root, is_image)
    names = [
        path if pd.isna(name) else unescape_path(name)
        for path, name in zip(entry_table.path, entry_table.pop("at_file"), strict=True)
    ]
    files = pd.Series([root / name for name in names], dtype=object)
    return entry_table.assign(file=files.mask(entry_table.status.str.startswith("cannot"), None))


def find_files(root: Path, name_filter: Callable[[str], bool], pattern: str = "*") -> pd.DataFrame:
    """Return the `ENTRY_COLUMNS` of the files under `root` whose names pass `name_filter`.

    `pattern` is a glob that applies only to the direct children of `root`.
    """
    return build_entry_table(_walk_directory(str(root), "", (root.resolve(),), set(), name_filter, pattern))


def build_entry_table(rows: Iterator[FileEntry]) -> pd.DataFrame:
    """Collect `rows` into a table sorted by path. Only one batch at a time is in memory as Python objects."""

    def to_table(batch: Iterable[FileEntry]) -> pd.DataFrame:
        return pd.DataFrame(list(batch), columns=list(ENTRY_COLUMNS), dtype=object).astype(ENTRY_COLUMNS)

    tables = list(map(to_table, batched(rows, _ENTRY_BATCH_SIZE, strict=False))) or [to_table([])]
    entry_table = pd.concat(tables).sort_values(["path", "at_file"], na_position="first", ignore_index=True)
    # Two files whose names differ only in Unicode normalization have the same printable name.
    duplicate_paths = entry_table.path[entry_table.path.eq(entry_table.path.shift())]
    for (row_index, path), duplicate_index in zip(
        duplicate_paths.items(), duplicate_paths.groupby(duplicate_paths).cumcount(), strict=True
    ):
        entry_table.loc[row_index, "path"] = append_copy_number(path, duplicate_index + 2)
    return entry_table


def append_copy_number(path: str, copy_number: int) -> str:
    """Return `path` with `copy_number` before its extension, as in "a (2).png"."""
    stem, _, extension = path.rpartition(".")
    return f"{stem} ({copy_number}).{extension}"


def create_entry(name: str, size: int, modification_stamp: int, status: str | None = None) -> FileEntry:
    """Return the entry for the file `name`. Its on-disk name is kept only if it differs from the printable one."""
    path = to_printable_name(name)
    return path, None if path == name else escape_path(name), size, modification_stamp, status


def stat_local_file(file: str, name: str) -> FileEntry:
    """Return the entry, named `name`, for the local path `file`. A failure is recorded in its status."""
    try:
        file_stat = os.stat(file)  # noqa: PTH116
    except OSError as error:
        return create_entry(name, 0, 0, format_read_error(error))
    return create_entry(
        name, file_stat.st_size, file_stat.st_mtime_ns, None if stat.S_ISREG(file_stat.st_mode) else "not an image"
    )


def _walk_directory(
    directory: str,
    prefix: str,
    ancestors: tuple[Path, ...],
    link_targets: set[Path],
    name_filter: Callable[[str], bool],
    pattern: str,
) -> Iterator[FileEntry]:
    """Yield the entries under `directory` recursively, with `prefix` before their names.

    `ancestors` are the resolved paths from the root down to `directory`, and `link_targets` the directories already
    reached through symlinks.
    """
    try:
        with os.scandir(directory) as directory_entries:
            children = sorted(
                (child.name, child.is_symlink(), child.is_dir(follow_symlinks=False)) for child in directory_entries
            )
    except OSError as error:
        yield create_entry(prefix, 0, 0, format_read_error(error))
        return
    if prefix and any(name in MANAGED_DIRECTORY_MARKERS for name, _, _ in children):
        return
    for name, is_link, is_directory in children:
        if is_hidden(name) or (pattern != "*" and not fnmatchcase(name, pattern)):
            continue
        file = f"{directory}/{name}"
        if is_directory or (is_link and os.path.isdir(file)):  # noqa: PTH112
            real_path = Path(file).resolve() if is_link else ancestors[-1] / name
            if is_link:
                # Skip a symlink to an ancestor, and one inside another symlink whose target is already covered.
                is_inside_link = ancestors[-1] != ancestors[0] / prefix
                is_already_covered = real_path in link_targets or real_path.is_relative_to(ancestors[0])
                if any(ancestor.is_relative_to(real_path) for ancestor in ancestors) or (
                    is_inside_link and is_already_covered
                ):
                    continue
                link_targets.add(real_path)
            yield from _walk_directory(
                file, f"{prefix}{name}/", (*ancestors, real_path), link_targets, name_filter, "*"
            )
        elif name_filter(name):
            yield stat_local_file(file, prefix + name)


def strip_image_suffix(paths: pd.Series) -> pd.Series:
    return paths.str.replace(IMAGE_SUFFIX_PATTERN, "", regex=True)
