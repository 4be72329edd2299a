"""Detecting that a newly added directory or archive is an existing source that has moved."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pandas as pd

from interp.corpus.catalog import find_catalog
from interp.corpus.columns import build_location_table
from interp.corpus.directory_scan import compute_image_id, is_hidden
from interp.corpus.scanning.scan import SourceScan
from interp.corpus.sources.locations import read_locations, to_locations
from interp.corpus.sources.uris import (
    get_file_base_uri,
    get_path_base_uri,
    get_source_uri,
    is_source_available,
    is_url,
    resolve_source_name,
)
from interp.workspace.manifest import Source
from interp.workspace.store import Store

MOVE_CHECK_SAMPLE_SIZE = 8


def find_missing_sources(store: Store) -> Iterator[tuple[str, Source]]:
    """Yield the name and options of each local source that has records but is no longer at its path."""
    for name, source in store.read_manifest().sources.items():
        if _is_missing(store, name) and store.get_records_table(name).exists():
            yield name, source


def _is_missing(store: Store, name: str) -> bool:
    """Return whether the source `name` has left its path, which may still be an empty mount point or a symlink."""
    if is_url(name):
        return False
    path = store.get_source_path(name)
    with suppress(OSError):
        if path.is_dir() and all(is_hidden(child.name) for child in path.iterdir()):
            return True
    return not is_source_available(store, name) or store.get_source_name(path) != name


def find_moved_source(store: Store, uri: str, new_source: Source, source_scan: SourceScan) -> tuple[str, Source] | None:
    """Return the name and options of a missing source whose paths and images mostly match `source_scan`, or None.

    The returned options have their catalog path rebased to `uri`.
    """
    root = get_path_base_uri(uri, new_source)
    for name, source in find_missing_sources(store):
        if source.space:
            continue
        stored_records = (
            store.get_records_table(name).read(["path", "bytes", "image_id"], status="ok").drop_duplicates()
        )
        matching_files = stored_records.rename(columns={"image_id": "was"}).merge(
            source_scan.files, on=["path", "bytes"]
        )
        sampled_files = matching_files.sample(min(MOVE_CHECK_SAMPLE_SIZE, len(matching_files)), random_state=0)
        new_file_count = (
            0 if new_source.form == "list" else len(source_scan.files)
        )  # A catalog may select part of an archive.
        if 2 * len(matching_files) <= max(len(stored_records), new_file_count) or not _has_same_contents(
            get_file_base_uri(uri, new_source), sampled_files
        ):
            continue
        catalog = relocate_catalog(store, source, get_path_base_uri(get_source_uri(store, name), source), root)
        # A copy without the catalog must not replace the records that the catalog gave.
        if (
            new_source.catalog
            or new_source.form == "list"
            or not source.catalogued
            or _has_catalog(store, catalog, root, source_scan)
            or any(Path(root, file_name).is_file() for file_name in source.catalog_checksums if "/" not in file_name)
        ):
            return name, source.model_copy(update={"catalog": catalog})
    return None


def relocate_catalog(store: Store, source: Source, old_root: str, root: str) -> str | None:
    """Return the catalog name of `source`, rebased from `old_root` to `root` if it was inside the source."""
    if source.catalog and (uri := get_source_uri(store, source.catalog)).startswith(f"{old_root}/"):
        return resolve_source_name(store, root + uri.removeprefix(old_root))
    return source.catalog


def _has_catalog(store: Store, catalog_name: str | None, root: str, source_scan: SourceScan) -> bool:
    if catalog_name:
        return is_source_available(store, catalog_name)
    directory = Path(root)
    is_local_directory = not is_url(root) and directory.is_dir()
    return bool(source_scan.catalogs or (is_local_directory and find_catalog(directory)))


def _has_same_contents(base_uri: str, files: pd.DataFrame) -> bool:
    """Return whether each of `files` has the image id in its `was` column, hashing those without an `image_id`."""
    hashed_files, unhashed_files = files[files.image_id.notna()], files[files.image_id.isna()]
    return bool(hashed_files.image_id.eq(hashed_files.was).all()) and all(
        isinstance(file_bytes, bytes) and compute_image_id(file_bytes) == unhashed_files.was.iloc[index]
        for index, file_bytes in read_locations(to_locations(build_location_table(base_uri, unhashed_files)))
    )
