"""Listing the files of a source without opening them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pandas as pd

from interp.corpus.directory_scan import (
    MANAGED_DIRECTORY_MARKERS,
    UNSUPPORTED_IMAGE_SUFFIXES,
    FileEntry,
    build_entry_table,
    create_entry,
    find_files,
    is_hidden,
    is_image,
    stat_local_file,
)
from interp.corpus.scanning.archives import CATALOG_NAME_PATTERN
from interp.corpus.scanning.containers import CONTAINER_SUFFIX_PATTERN, hash_to_integer
from interp.corpus.sources.uris import get_filesystem, get_parent_uri, is_url, join_uri, translate_network_errors
from interp.tabular.tables import TABLE_SUFFIXES as TABLES
from interp.workspace.manifest import SourceForm
from interp.workspace.paths import slugify_name
from sae.errors import UserError

_DATA_FILE_PATTERN = re.compile(rf"{CONTAINER_SUFFIX_PATTERN}|\.npy$")
_RAW_AND_VIDEO_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".iiq", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw"}
    | {".x3f", ".3gp", ".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".mts", ".webm", ".wmv"}
)
_UNSUPPORTED_CONTAINER_SUFFIXES = frozenset({".7z", ".rar", ".arrow", ".h5", ".hdf5", ".mdb", ".tfrecord", ".pdf"})
_UNSUPPORTED_FORMATS = (
    (_RAW_AND_VIDEO_SUFFIXES, "opens no RAW files or videos", "To include one, export it as a JPEG."),
    (UNSUPPORTED_IMAGE_SUFFIXES, "cannot decode these image formats", "To include them, convert them to PNG."),
    (_UNSUPPORTED_CONTAINER_SUFFIXES, "cannot open these containers", "If they hold images, extract those."),
)
"""The suffixes of each class of unsupported file, with the reason and the hint for its note."""
_UNSUPPORTED_SUFFIXES = _RAW_AND_VIDEO_SUFFIXES | UNSUPPORTED_IMAGE_SUFFIXES | _UNSUPPORTED_CONTAINER_SUFFIXES
_CATALOG_FILE_PATTERN = re.compile(CATALOG_NAME_PATTERN, re.IGNORECASE)
_VERSION_KEYS = (
    "blob_id",
    "ETag",
    "etag",
    "generation",
    "md5Hash",
    "mtime",
    "LastModified",
    "last_modified",
    "created",
)
_SUPPORTED_SOURCES = "a directory of images, a zip, tar or Parquet file, a catalog, or a .npy file of embeddings"


def detect_source_form(uri: str) -> SourceForm:
    """Return the form of the source at `uri`, from the file system if it is local, and from the name if it is a URL."""
    path, is_remote = Path(uri), is_url(uri)
    if "*" in path.name and (is_remote or (not path.exists() and path.parent.is_dir())):
        return "pattern"
    if not is_remote and not path.exists():
        raise UserError(f"{uri!r} does not exist. {_suggest_existing_path(path) or f'Give {_SUPPORTED_SOURCES}.'}")
    if not is_remote and path.is_dir():
        return "folder"
    if _DATA_FILE_PATTERN.search(path.name):
        return "file"
    if path.suffix.lower() in TABLES:
        return "list"
    if is_remote and not is_image(path.name):
        return "folder"
    raise UserError(f"{uri} is a file that cannot be a source. Give {_SUPPORTED_SOURCES}.")


def _suggest_existing_path(missing_path: Path) -> str | None:
    """Return a "Did you mean" hint if `missing_path` is a misspelt sibling, or one that the shell split at a space."""
    siblings = (
        path for path in missing_path.parent.glob("[!.]*") if _DATA_FILE_PATTERN.search(path.name) or path.is_dir()
    )
    names_by_slug = {slugify_name(path.name): path.name for path in siblings}
    input_slug = slugify_name(missing_path.name)
    if spaced_names := sorted(
        name for name in names_by_slug.values() if slugify_name(name.partition(" ")[0]) == input_slug and " " in name
    ):
        return f"Did you mean {spaced_names[0]!r}? A name with spaces needs quotes around it."
    close_matches = get_close_matches(input_slug, names_by_slug, 1, 0.85)
    return (
        f"Did you mean {names_by_slug[close_matches[0]]!r}?"
        if close_matches and names_by_slug[close_matches[0]] != missing_path.name
        else None
    )


def find_entries(uri: str, form: SourceForm, unsupported_counts: Counter[str] | None = None) -> pd.DataFrame:
    """Return the `ENTRY_COLUMNS` of the images, containers, catalogs and .npy files at `uri`; for a URL also .txt
    files.

    `unsupported_counts` is incremented, by suffix, for the files in `_UNSUPPORTED_FORMATS`.
    """

    def should_include(name: str) -> bool:
        if _is_supported_file(name) or _CATALOG_FILE_PATTERN.match(name):
            return True
        if unsupported_counts is not None and (suffix := name[name.rfind(".") :].lower()) in _UNSUPPORTED_SUFFIXES:
            unsupported_counts[suffix] += 1
        return False

    parent_uri, _, name = uri.rpartition("/")
    root, pattern = (uri, "*") if form == "folder" else (parent_uri, name)
    try:
        if form == "file":
            return build_entry_table(iter([_stat_file(uri, name)]))
        if is_url(uri):
            return build_entry_table(_list_remote_entries(root, pattern, should_include))
    except FileNotFoundError:
        raise UserError(f"There is nothing at {uri}, or it is private. Check the URL and your access.") from None
    return find_files(Path(root or "/"), should_include, pattern)


def format_unsupported_note(unsupported_counts: Counter[str]) -> str:
    notes = []
    for suffixes, reason, hint in _UNSUPPORTED_FORMATS:
        if counts := [
            f"{count:,} {suffix}" for suffix, count in unsupported_counts.most_common() if suffix in suffixes
        ]:
            notes.append(f"Not read, since louvre {reason}: {', '.join(counts)}. {hint}")
    return " ".join(notes)


def find_catalog_entries(catalog_uri: str, paths: pd.Series) -> pd.DataFrame:
    """Return the entries of the existing files and containers that hold `paths`, from the catalog at `catalog_uri`."""
    containers = paths.str.extract(rf"(?i)^(.*?(?:{CONTAINER_SUFFIX_PATTERN.removeprefix('(?i)').replace('$', '')}))/")[
        0
    ]
    entries_by_name: dict[str, FileEntry | None] = {}
    for path, container in zip(paths, containers, strict=True):
        for name in [path] if pd.isna(container) else [container, path]:
            if name not in entries_by_name:
                entries_by_name[name] = _find_catalog_entry(join_uri(get_parent_uri(catalog_uri), name), name)
            if entries_by_name[name]:
                break
    return build_entry_table(filter(None, entries_by_name.values()))


def _find_catalog_entry(file: str, name: str) -> FileEntry | None:
    if is_url(file) and is_image(name):
        return create_entry(name, 0, 0)  # A metadata request per image would cost as much as its download.
    try:
        return _stat_file(file, name) if _is_supported_file(name) and (is_url(file) or Path(file).is_file()) else None
    except OSError:
        return None


def _is_supported_file(name: str) -> bool:
    return is_image(name) or bool(_DATA_FILE_PATTERN.search(name))


def _stat_file(file: str, name: str) -> FileEntry:
    if not is_url(file):
        return stat_local_file(file, name)
    filesystem, path = get_filesystem(file)
    filesystem.invalidate_cache()
    with translate_network_errors(file):
        return _create_remote_entry(name, filesystem.info(path))


def _create_remote_entry(name: str, file_info: Mapping[str, Any]) -> FileEntry:
    version = next((str(file_info[key]) for key in _VERSION_KEYS if file_info.get(key)), "")
    return create_entry(name, file_info.get("size") or 0, hash_to_integer(version))


def _list_remote_entries(url: str, pattern: str, name_filter: Callable[[str], bool]) -> Iterator[FileEntry]:
    filesystem, root = get_filesystem(url)
    filesystem.invalidate_cache()
    with translate_network_errors(url):
        info_by_path = filesystem.find(root, detail=True)
    if not info_by_path:
        raise FileNotFoundError(url)
    managed_directories = tuple(
        f"{get_parent_uri(path)}/" for path in info_by_path if path.rpartition("/")[2] in MANAGED_DIRECTORY_MARKERS
    )
    # Strip the root by depth, because a server may rewrite it, as the Hugging Face Hub does with a revision.
    depth = root.rstrip("/").count("/") + 1
    for path, file_info in info_by_path.items():
        components = path.split("/")[depth:]
        if (
            not components
            or any(map(is_hidden, components))
            or path.startswith(managed_directories)
            or not fnmatchcase(components[0], pattern)
        ):
            continue
        file_name = components[-1].lower()
        if name_filter(file_name) or file_name.endswith(".txt"):
            with translate_network_errors(url):  # A web server's index gives only names.
                complete_info = (
                    file_info
                    if file_info.get("size") is not None or not _DATA_FILE_PATTERN.search(file_name)
                    else filesystem.info(path)
                )
            yield _create_remote_entry("/".join(components), complete_info)
