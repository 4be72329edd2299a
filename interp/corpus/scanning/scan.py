"""Scanning a source's files into one row per image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import pandas as pd

from interp.corpus.columns import FILE_COLUMNS, add_missing_columns, build_location_table, is_in
from interp.corpus.directory_scan import IMAGE_SUFFIX_PATTERN, compute_image_id
from interp.corpus.metadata.generation_parameters import parse_generation_parameters
from interp.corpus.scanning.archives import CATALOG_NAME_PATTERN, MAX_CATALOG_MB
from interp.corpus.scanning.containers import (
    CONTAINER_SUFFIX_PATTERN,
    SHARD_NAME_PATTERN,
    Container,
    join_download_table,
    load_download_table,
    scan_container,
)
from interp.corpus.sources.locations import read_locations, to_locations, unescape_path
from interp.corpus.sources.uris import is_url, join_uri
from interp.progress import Progress
from interp.text import format_count
from interp.workspace.manifest import Source

_MIN_SHARD_TO_IMAGE_SIZE_RATIO = 10
_CACHE_ONLY_COLUMNS = ["at_stamp", "at_catalog", "at_failed"]


@dataclass
class SourceScan:
    """The images and catalogs that a source contains."""

    files: pd.DataFrame
    """`FILE_COLUMNS`, and the data set's own metadata for each image."""
    scans: pd.DataFrame | None = None
    """The members of all containers, to be cached. None if the cache is up to date."""
    pending_archives: list[Container] = field(default_factory=list)
    """Remote tar files. Scanning one downloads it, so that is deferred until its images can be embedded too."""
    catalogs: dict[str, bytes | Path] = field(default_factory=dict)
    """The catalog files in subdirectories, in archives or under the URL, by path."""
    notes: list[str] = field(default_factory=list)


def inspect_image(image_bytes: bytes) -> tuple[str, str | None]:
    """Return the image id of the file contents `image_bytes`, and its generation parameters as JSON or None."""
    return compute_image_id(image_bytes), parse_generation_parameters(image_bytes)


def is_container_source(entry_table: pd.DataFrame, previous_result: bool | None) -> bool:
    """Return whether the source with `entry_table` consists of containers rather than standalone images.

    One zip file among photos, or one image among shards, does not change the result. `previous_result` is kept unless
    all containers have been replaced by standalone images.
    """
    standalone_files, containers = (
        entry_table[_match_pattern(entry_table.path, IMAGE_SUFFIX_PATTERN)],
        entry_table[_match_pattern(entry_table.path, CONTAINER_SUFFIX_PATTERN)],
    )
    if previous_result is not None:
        return previous_result and (standalone_files.empty or not containers.empty)
    if standalone_files.empty:
        return not containers.empty
    shards = containers[
        _match_pattern(containers.path, SHARD_NAME_PATTERN)
        & ~is_in(_strip_container_suffix(containers.path), _get_directories(standalone_files.path))
    ]
    return bool(shards["bytes"].sum() > _MIN_SHARD_TO_IMAGE_SIZE_RATIO * standalone_files["bytes"].sum())


def scan_source(
    base_uri: str,
    entry_table: pd.DataFrame,
    source: Source,
    cached_scans: pd.DataFrame | None,
    progress: Progress,
    *,
    defer_downloads: bool,
) -> SourceScan:
    """Scan the files of `entry_table`, which are relative to `base_uri`. `cached_scans` are the `scans` of an earlier
    call.

    With `defer_downloads`, remote tar files are not read, but returned in `pending_archives`.
    """
    is_catalog = _match_pattern(entry_table.path, f"(?i)(^|/){CATALOG_NAME_PATTERN}") & (source.form != "file")
    is_container = _match_pattern(entry_table.path, CONTAINER_SUFFIX_PATTERN) & ~is_catalog
    is_standalone = _match_pattern(entry_table.path, IMAGE_SUFFIX_PATTERN) | (
        entry_table.status.notna() & entry_table.path.str.endswith("/")
    )
    standalone_files, containers = entry_table[is_standalone], entry_table[is_container]
    if source.form == "list":
        source_scan = _scan_containers(
            _build_containers(base_uri, containers, source), cached_scans, progress, defer_downloads=False
        )
        source_scan.files, source_scan.catalogs = (
            pd.concat([add_missing_columns(standalone_files, FILE_COLUMNS), source_scan.files]),
            {},
        )
    elif source.packed:
        source_scan = _scan_containers(
            _build_containers(base_uri, containers, source), cached_scans, progress, defer_downloads=defer_downloads
        )
        source_scan.files = pd.concat(
            [
                source_scan.files,
                add_missing_columns(standalone_files[standalone_files.path.str.endswith("/")], FILE_COLUMNS),
            ]
        )
        source_scan.notes += _format_ignored_notes(
            standalone_files[standalone_files.status.isna()], "loose image", base_uri
        )
    else:
        source_scan = SourceScan(add_missing_columns(standalone_files, FILE_COLUMNS))
        table_files = containers[
            is_in(containers.path, _get_directories(standalone_files.path).drop_duplicates() + ".parquet")
        ]
        containers = containers[~is_in(containers.path, _apply_download_tables(base_uri, table_files, source_scan))]
        source_scan.notes += _format_ignored_notes(containers, "archive or Parquet file", base_uri)
    if is_url(base_uri) and source.form in ("folder", "pattern"):
        table_files = entry_table[is_catalog & entry_table["bytes"].le(MAX_CATALOG_MB * 10**6)]
        source_scan.catalogs |= read_small_files(base_uri, table_files)
    elif source.form != "list":
        source_scan.catalogs |= find_nested_catalogs(base_uri, entry_table[is_catalog], source_scan.files.path)
    source_scan.files = source_scan.files.reset_index(drop=True)
    return source_scan


def read_small_files(base_uri: str, files: pd.DataFrame) -> dict[str, bytes]:
    """Return the contents of the readable `files`, by path. All are in memory at once."""
    file_locations, paths = (
        to_locations(build_location_table(base_uri, add_missing_columns(files, FILE_COLUMNS))),
        files.path.tolist(),
    )
    return {
        paths[index]: file_bytes
        for index, file_bytes in read_locations(file_locations)
        if isinstance(file_bytes, bytes)
    }


def find_nested_catalogs(base_uri: str, catalog_files: pd.DataFrame, image_paths: pd.Series) -> dict[str, Path]:
    """Return, by path, the `catalog_files` in subdirectories that are ancestors of any of `image_paths`."""
    if (catalog_files := catalog_files[catalog_files.path.str.contains("/")]).empty:
        return {}
    image_ancestors = {
        ancestor
        for directory in _get_directories(image_paths).unique()
        for ancestor in PurePosixPath(directory, "_").parents
    }
    path_location_pairs = zip(
        catalog_files.path,
        to_locations(build_location_table(base_uri, add_missing_columns(catalog_files, FILE_COLUMNS))),
        strict=True,
    )
    return {
        path: Path(location.file)
        for path, location in path_location_pairs
        if PurePosixPath(path).parent in image_ancestors
    }


def _match_pattern(paths: pd.Series, pattern: str) -> pd.Series:
    return paths.str.count(pattern).gt(0)


def _strip_container_suffix(paths: pd.Series) -> pd.Series:
    return paths.str.replace(CONTAINER_SUFFIX_PATTERN, "", regex=True)


def _get_directories(paths: pd.Series) -> pd.Series:
    return paths.str.replace(r"/?[^/]*$", "", regex=True)


def _format_ignored_notes(files: pd.DataFrame, noun: str, base_uri: str) -> list[str]:
    if files.empty:
        return []
    directory, _, name = join_uri(base_uri, files.path.iloc[0]).rpartition("/")
    pattern = f"{directory}/*.{name.rpartition('.')[2]}"
    return [f"Not read: {format_count(len(files), noun)}, such as {name}. To take those too: louvre add '{pattern}'"]


def _format_failed_download_notes(failed_count: int) -> list[str]:
    if not failed_count:
        return []
    return [f"Left out, since img2dataset could not download them: {format_count(failed_count, 'row')}."]


def _apply_download_tables(base_uri: str, table_files: pd.DataFrame, source_scan: SourceScan) -> list[str]:
    """Join img2dataset's tables to `source_scan.files`, and return the paths of those that were applied.

    In its `files` output format, `00000.parquet` describes the directory `00000`.
    """
    shard_tables = table_files.path[_match_pattern(table_files.path, SHARD_NAME_PATTERN)]
    if shard_tables.empty:
        return []
    shard_paths = set(shard_tables)
    row_groups = []
    applied_paths = []
    failed_count = 0
    for directory, rows in source_scan.files.groupby(_get_directories(source_scan.files.path)):
        if (table_path := f"{directory}.parquet") in shard_paths and (
            download_table := load_download_table(join_uri(base_uri, table_path))
        ):
            rows = join_download_table(rows, download_table[0]).assign(at_folder=table_path.rpartition("/")[0])
            applied_paths.append(table_path)
            failed_count += download_table[1]
        row_groups.append(rows)
    source_scan.files = pd.concat(row_groups)
    source_scan.notes += _format_failed_download_notes(failed_count)
    return applied_paths


def _build_containers(base_uri: str, entry_table: pd.DataFrame, source: Source) -> list[Container]:
    names = [
        path if pd.isna(name) else unescape_path(name)
        for path, name in zip(entry_table.path, entry_table.at_file, strict=True)
    ]
    name_set, stems = set(names), [re.sub(CONTAINER_SUFFIX_PATTERN, "", name) for name in names]
    containers = []
    for name, stem, row in zip(names, stems, entry_table.to_dict("records"), strict=True):
        container = Container(
            join_uri(base_uri, name), name, row["path"], source.form == "file", row["bytes"], row["modified"]
        )
        if container.is_tar and f"{stem}.parquet" in name_set:
            container = container._replace(downloads=join_uri(base_uri, f"{stem}.parquet"))
        containers.append(container._replace(column=source.image_column))
        if name.lower().endswith(".parquet"):
            extra_columns = [column for column in source.image_columns if column != source.image_column]
            containers += [container._replace(column=column, is_extra_column=True) for column in extra_columns]
    download_table_uris = {container.downloads for container in containers}
    return [container for container in containers if container.file not in download_table_uris]


def _scan_containers(
    containers: Sequence[Container], cached_scans: pd.DataFrame | None, progress: Progress, *, defer_downloads: bool
) -> SourceScan:
    empty_scans = add_missing_columns(pd.DataFrame(), FILE_COLUMNS | {"at_stamp": "int64"})
    cached_scans = empty_scans if cached_scans is None else cached_scans
    valid_scans = cached_scans[cached_scans.at_stamp.isin([container.stamp for container in containers])]
    cached_stamps = set(valid_scans.at_stamp.unique().tolist())
    unscanned_containers = [container for container in containers if container.stamp not in cached_stamps]
    pending_archives = [
        container
        for container in unscanned_containers
        if defer_downloads and container.is_tar and is_url(container.file)
    ]
    unscanned_containers = [
        container
        for container in unscanned_containers
        if not (defer_downloads and container.is_tar and is_url(container.file))
    ]
    scan_tables = [valid_scans] if len(valid_scans) or not unscanned_containers else []
    with progress.task("Listing archives", len(unscanned_containers)) as report_progress:
        for completed_count, container in enumerate(unscanned_containers, 1):
            scan_tables.append(scan_container(container, inspect_image))
            report_progress(completed_count)
    scans = pd.concat(scan_tables, ignore_index=True)
    source_scan = SourceScan(
        scans, scans if unscanned_containers or len(valid_scans) < len(cached_scans) else None, pending_archives
    )
    if "at_failed" in scans:
        source_scan.notes += _format_failed_download_notes(int(scans.drop_duplicates("at_stamp").at_failed.sum()))
    if "at_catalog" in scans:
        catalog_rows = scans[scans.at_catalog.notna()]
        source_scan.catalogs, source_scan.files = (
            dict(zip(catalog_rows.path, catalog_rows.at_catalog, strict=True)),
            scans.drop(catalog_rows.index),
        )
    source_scan.files = source_scan.files.drop(columns=_CACHE_ONLY_COLUMNS, errors="ignore")
    return source_scan
