"""Computing a source's current records. No image is decoded and nothing is written, so invalid input fails early."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from interp.corpus.catalog import validate_kind
from interp.corpus.catalog_candidates import select_catalog_candidate
from interp.corpus.catalog_changes import compute_catalog_checksums, compute_catalog_stamp
from interp.corpus.catalog_inference import (
    DATASET_CAPTION_COLUMN,
    assign_prompt_ids_from_names,
    fill_prompts,
    format_layout_notes,
    infer_from_paths_and_columns,
)
from interp.corpus.catalog_matching import (
    LoadedCatalog,
    create_empty_catalog,
    discover_catalog,
    load_catalog,
    match_paths,
    merge_by_path,
)
from interp.corpus.columns import (
    FILE_COLUMNS,
    RESERVED_COLUMNS,
    SCAN_COLUMNS,
    add_missing_columns,
    build_location_table,
    find_indices,
    is_in,
)
from interp.corpus.deleted_files import detect_deleted_files, find_mount_points
from interp.corpus.directory_scan import to_printable_name
from interp.corpus.metadata.layouts import is_known_art_dataset
from interp.corpus.moved_sources import find_moved_source
from interp.corpus.output_layouts import fill_from_prompt_directories, skip_derived_images
from interp.corpus.precomputed.embedding_files import resolve_embedding_space
from interp.corpus.precomputed.embedding_selection import parse_row_addresses
from interp.corpus.precomputed.embedding_source import (
    EmbeddingSource,
    build_embedding_records,
    find_moved_embedding_source,
    list_embedding_files,
)
from interp.corpus.scanning.containers import NO_IMAGE_COLUMN_STATUS, Container
from interp.corpus.scanning.dataset_metadata import get_captions, infer_catalog_columns
from interp.corpus.scanning.file_listing import (
    detect_source_form,
    find_catalog_entries,
    find_entries,
    format_unsupported_note,
)
from interp.corpus.scanning.scan import SourceScan, is_container_source, scan_source
from interp.corpus.source_options import format_option_notes, merge_source_options
from interp.corpus.sources.container_readers import NO_IMAGE_STATUS
from interp.corpus.sources.locations import UNREADABLE_STATUS
from interp.corpus.sources.uris import (
    get_file_base_uri,
    get_path_base_uri,
    get_source_uri,
    resolve_source_name,
    validate_url,
)
from interp.progress import Progress
from interp.workspace.errors import CorruptFileError
from interp.workspace.manifest import ImageColumnOptions, Source
from interp.workspace.parquet import TableFile
from interp.workspace.paths import get_scan_table
from interp.workspace.store import Store
from sae.errors import UserError

NO_FILE_STATUS = "no image file at this path"
NOT_GENERATED_STATUS = "not generated"
_DOWNLOAD_HINT = "If it lists URLs, download those with img2dataset and add its output."
_GROUPING_OPTIONS = ("group", "group_level", "group_column")
_ESTIMATED_BYTES_PER_IMAGE = 30_000
"""For estimating the image count of an unscanned tar file. It is typical of img2dataset's output."""


@dataclass
class SourceListing:
    """The records that `add` will store for the source `name`, and what it needs to ingest them."""

    name: str
    source: Source
    records: pd.DataFrame
    """The catalog's columns and `RESERVED_COLUMNS`. `status` is null where the file is new or has changed."""
    uncatalogued_paths: Sequence[str] = ()
    """Paths of the images that the catalog has no row for."""
    uncatalogued_offline_paths: frozenset[str] = frozenset()
    """Paths of offline files that the catalog does not name."""
    deleted_ids: pd.Series = field(default_factory=lambda: pd.Series(dtype="str"))
    """The image ids of the stored records that were dropped, because their files were deleted or renamed."""
    moved_from: str | None = None
    embeddings: EmbeddingSource | None = None
    """Set for a source of precomputed embeddings."""
    notes: list[str] = field(default_factory=list)
    scans: pd.DataFrame | None = None
    pending_archives: list[Container] = field(default_factory=list)
    """This field and `scans` are as in `SourceScan`. While any archive is pending, `records` is empty."""

    @property
    def new_image_count(self) -> int:
        """The number of images that no completed `add` has processed. It is an estimate for remote tar files."""
        estimated_count = sum(1 + archive.bytes // _ESTIMATED_BYTES_PER_IMAGE for archive in self.pending_archives)
        return int(self.records.path[self.records.status.isna()].nunique()) + estimated_count

    def get_locations(self, store: Store) -> pd.DataFrame:
        """Return a location table with one row per record, for `to_locations`."""
        return build_location_table(get_file_base_uri(get_source_uri(store, self.name), self.source), self.records)


def list_source(
    store: Store, path: str | Path, progress: Progress | None = None, *, defer_downloads: bool = True, **options: Any
) -> SourceListing:
    """List the source at `path`. `options` are fields of `Source`; omitted ones keep their stored values.

    With `defer_downloads`, remote tar files are not read, but returned in `pending_archives`.
    """
    name = _validate_source_name(store, path)
    uri, overrides = get_source_uri(store, name), _normalize_options(store, options)
    stored_source = store.read_manifest().sources.get(name) if store.exists() else None
    is_new = (
        store.exists() and not store.get_records_table(name).exists() and not (stored_source and stored_source.records)
    )
    form = detect_source_form(uri)
    source = merge_source_options(stored_source or Source(), overrides | {"form": form}, store.get_records_table(name))
    stamp = compute_catalog_stamp(store, name, source)  # Before reading, to detect concurrent edits.
    unsupported_counts: Counter[str] = Counter()
    entry_table = find_entries(uri, form, unsupported_counts) if form != "list" else None
    if entry_table is not None and entry_table.empty and unsupported_counts and not stored_source:
        raise UserError(f"There are no image files in {uri}. {format_unsupported_note(unsupported_counts)}")
    if entry_table is not None and entry_table.empty and form == "pattern" and not stored_source:
        raise UserError(f"No image, archive or Parquet file matches {uri}. Check the pattern.")
    if embedding_files := list_embedding_files(uri, source, entry_table):
        previous_location = (
            find_moved_embedding_source(store, get_file_base_uri(uri, source), embedding_files)
            if is_new and form != "list"
            else None
        )
        moved_from = None
        if previous_location:
            moved_from, previous_source = previous_location
            source = previous_source.model_copy(update=overrides | {"form": form})
        embedding_source = EmbeddingSource(
            resolve_embedding_space(store, uri, source.space, embedding_files), embedding_files
        )
        listing = _list_embedding_source(store, name, source, embedding_source, moved_from)
    elif source.space:
        raise UserError(f"--space is for precomputed embeddings, and {uri} contains none. Omit it.")
    else:
        source.packed = entry_table is None or is_container_source(
            entry_table, stored_source.packed if stored_source and stored_source.records else None
        )
        listing = _list_image_source(
            store,
            name,
            source,
            entry_table,
            overrides,
            progress or Progress(),
            is_new=is_new,
            defer_downloads=defer_downloads,
        )
    listing.source.catalog_stamp = compute_catalog_stamp(store, name, listing.source) if listing.moved_from else stamp
    if unsupported_counts:
        listing.notes.append(format_unsupported_note(unsupported_counts))
    if stored_source:
        has_new_images = bool(listing.records.status.isna().any())
        listing.notes += format_option_notes(
            stored_source, listing.source, has_new_images=has_new_images, overrides=overrides
        )
    if not listing.pending_archives:
        listing.records = assign_prompt_ids_from_names(
            listing.records, listing.source, uri, explicitly_requested=bool(overrides.get("match_names"))
        )
    return listing


def read_stored_scans(store: Store, name: str) -> pd.DataFrame | None:
    """Return the cached archive scans of the source `name`, or None if they are missing or corrupt."""
    with suppress(CorruptFileError):
        return get_scan_table(store, name).read()
    return None


def _is_valid_utf8(name: str) -> bool:
    return to_printable_name(name).count("\\") == name.count("\\")


def _validate_source_name(store: Store, path: str | Path) -> str:
    if not str(path):
        raise UserError("'' does not exist. Give a directory of images.")
    name = resolve_source_name(store, path)
    if not _is_valid_utf8(name):
        raise UserError(f"The name of {to_printable_name(name)} is not valid UTF-8. Rename the directory.")
    if name == ".":
        raise UserError("The source is the workspace itself. Give -w another directory.")
    return name


def _normalize_options(store: Store, options: dict[str, Any]) -> dict[str, Any]:
    """Validate `options` and drop the unset ones. A grouping option resets the other two to None."""
    overrides = {key: option_value for key, option_value in options.items() if option_value not in (None, "")}
    if len(grouping_options := [key for key in _GROUPING_OPTIONS if key in overrides]) > 1:
        flags = " and ".join("--" + key.replace("_", "-") for key in grouping_options)
        raise UserError(f"{flags} are mutually exclusive. Give one of them.")
    if "kind" in overrides:
        overrides["kind"] = validate_kind(overrides["kind"])
    if "catalog" in overrides:
        overrides["catalog"] = resolve_source_name(store, overrides["catalog"])
    return (dict.fromkeys(_GROUPING_OPTIONS) if grouping_options else {}) | overrides


def _load_explicit_catalog(store: Store, uri: str, source: Source) -> LoadedCatalog | None:
    if source.form != "list":
        return load_catalog(get_source_uri(store, source.catalog)) if source.catalog else None
    if source.catalog:
        raise UserError(f"{uri} is a catalog itself. Omit --catalog, or give the image directory.")
    return load_catalog(uri)


def _list_embedding_source(
    store: Store, name: str, source: Source, embedding_source: EmbeddingSource, moved_from: str | None
) -> SourceListing:
    uri = get_source_uri(store, name)
    catalog = _load_explicit_catalog(store, uri, source)
    if not catalog and source.form == "folder":
        catalog = discover_catalog(uri, {})
    stored_table = store.get_records_table(moved_from or name)
    records = build_embedding_records(
        embedding_source, source, catalog, stored_table.read() if stored_table.exists() else None
    )
    listing = SourceListing(name, source, records, moved_from=moved_from, embeddings=embedding_source)
    records = _drop_deleted_files(listing, get_file_base_uri(uri, source), records)
    return replace(listing, records=infer_from_paths_and_columns(records, source, None))


def _drop_deleted_files(
    listing: SourceListing, base_uri: str, files: pd.DataFrame, listed_files: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Return `files` without the offline ones that were deleted. Set `deleted_ids` and the mount points of `listing`.

    `listed_files` are the scanned files, including the unreadable ones; by default, those `files` that are not offline.
    """
    source, listed_files = listing.source, files[~files.offline] if listed_files is None else listed_files
    stored_mount_points = source.mount_points
    # A source that appears to have moved may be a partial copy of an unplugged drive.
    if files.offline.any() and not listing.moved_from:
        is_deleted = detect_deleted_files(base_uri, files[files.offline], listed_files, stored_mount_points)
        deleted_indices = is_deleted.index[is_deleted]
        listing.deleted_ids, files = files.image_id[deleted_indices], files.drop(deleted_indices).reset_index(drop=True)
    source.mount_points = find_mount_points(base_uri, listed_files)
    if files.offline.any():  # The mount points of offline files cannot be determined, so the stored ones are kept.
        source.mount_points = stored_mount_points and sorted({*stored_mount_points, *source.mount_points})
    return files


def _list_image_source(
    store: Store,
    name: str,
    source: Source,
    entry_table: pd.DataFrame | None,
    overrides: dict[str, Any],
    progress: Progress,
    *,
    is_new: bool,
    defer_downloads: bool,
) -> SourceListing:
    uri = get_source_uri(store, name)
    catalog, scan_options = _load_explicit_catalog(store, uri, source), source
    if entry_table is None:
        assert catalog
        for url in catalog.rows.path[catalog.rows.path.str.contains("://")]:
            validate_url(url)
        entry_table = find_catalog_entries(uri, catalog.rows.path.drop_duplicates())
        # A path such as `pairs.parquet/17.jpg_1` names its image column.
        named_columns = catalog.rows.path.str.extract(r"(?i)\.parquet/\d+\.([^/]+)$")[0].dropna().unique()
        scan_options = source.model_copy(update={"image_columns": dict.fromkeys(named_columns, ImageColumnOptions())})
    source_scan = scan_source(
        get_file_base_uri(uri, source),
        entry_table,
        scan_options,
        read_stored_scans(store, name),
        progress,
        defer_downloads=defer_downloads,
    )
    if _is_table_without_images(source_scan) and source.form == "file":
        source = source.model_copy(update={"form": "list"})
        try:
            return _list_image_source(
                store, name, source, None, overrides, progress, is_new=is_new, defer_downloads=defer_downloads
            )
        except UserError as error:
            raise UserError(f"{uri} holds no images, so it was read as a catalog. {error} {_DOWNLOAD_HINT}") from error
    if source_scan.pending_archives:
        empty_records = add_missing_columns(create_empty_catalog(), FILE_COLUMNS)
        return SourceListing(
            name, source, empty_records, scans=source_scan.scans, pending_archives=source_scan.pending_archives
        )
    moved_from = None
    if is_new and (previous_location := find_moved_source(store, uri, source, source_scan)):
        moved_from, previous_source = previous_location
        source = previous_source.model_copy(update=overrides | {"form": source.form, "packed": source.packed})
        catalog = catalog or _load_explicit_catalog(store, uri, source)
    listing = _join_records(
        store, SourceListing(name, source, source_scan.files, moved_from=moved_from), source_scan, catalog
    )
    stored_table = store.get_records_table(moved_from or name)
    is_uncatalogued = is_in(listing.records.path, pd.Series(listing.uncatalogued_paths, dtype="str"))
    listing.records = skip_derived_images(listing.records, is_uncatalogued | (not source.catalogued))
    notes = listing.notes + fill_prompts(
        listing.records, source, get_file_base_uri(uri, source), entry_table, stored_table
    )
    if source.form != "list":
        root = get_path_base_uri(uri, source)
        listing.records = fill_from_prompt_directories(listing.records, source, root, source_scan.catalogs)
    records = infer_from_paths_and_columns(listing.records, source, get_path_base_uri(uri, source))
    notes += format_layout_notes(listing.records, records, source)
    return replace(listing, records=records, notes=source_scan.notes + notes, scans=source_scan.scans)


def _is_table_without_images(source_scan: SourceScan) -> bool:
    return source_scan.files.status.tolist() == [NO_IMAGE_COLUMN_STATUS]


def _join_records(
    store: Store, listing: SourceListing, source_scan: SourceScan, catalog: LoadedCatalog | None
) -> SourceListing:
    """Return `listing` with records that combine the scanned files, the stored records and the rows of `catalog`."""
    source, stored_table = listing.source, store.get_records_table(listing.moved_from or listing.name)
    root = get_path_base_uri(get_source_uri(store, listing.name), source)
    files = _merge_stored_records(_add_dataset_metadata(source_scan.files, source, root), stored_table)
    if catalog and source.form == "list":
        files = files[is_in(files.path, catalog.rows.path)]
    base_uri = get_file_base_uri(get_source_uri(store, listing.name), source)
    files = _drop_deleted_files(listing, base_uri, files, source_scan.files)
    nested_paths = [path for path in source_scan.catalogs.values() if isinstance(path, Path) and not catalog]
    nested_names = [path.relative_to(base_uri).as_posix() for path in nested_paths]
    previous_catalog_names = set(source.catalog_checksums)
    source.catalog_checksums = compute_catalog_checksums(base_uri, filter(_is_valid_utf8, nested_names))
    _require_images(files, root, source_scan, catalog if source.form == "list" else None)
    catalog = catalog or discover_catalog(root, source_scan.catalogs)
    if not catalog and source.form == "folder":
        catalog, listing.notes = select_catalog_candidate(
            root, files, previous_catalog_names, in_containers=source.packed
        )
        source.catalog_checksums |= compute_catalog_checksums(root, [Path(catalog.uri).name] if catalog else [])
    source.catalogued = bool(catalog)
    catalog_rows = catalog.rows if catalog else create_empty_catalog()
    if catalog:
        catalog_rows = catalog_rows.assign(
            path=match_paths(catalog, files, root, in_containers=source.packed)
        ).drop_duplicates()
        is_uncatalogued = ~is_in(files.path, catalog_rows.path) & ~files.offline
        listing.uncatalogued_paths = files.path[is_uncatalogued & (files.status.isna() | files.image_id.notna())].array
    # An offline file that is no longer in the catalog keeps its stored metadata.
    stored_records = stored_table.read() if files.offline.any() else create_empty_catalog()
    retained_records = stored_records[
        is_in(stored_records.path, files.path[files.offline]) & ~is_in(stored_records.path, catalog_rows.path)
    ]
    catalog_rows = pd.concat(
        [catalog_rows, retained_records.drop(columns=list(RESERVED_COLUMNS), errors="ignore").drop_duplicates()]
    )
    records = merge_by_path(catalog_rows, files, "outer")
    records.loc[records.offline.isna(), "status"] = NO_FILE_STATUS
    if "failure" in records:
        has_failure_reason = records.status.eq(NO_FILE_STATUS) & records.failure.notna()
        records.loc[has_failure_reason, "status"] = f"{NOT_GENERATED_STATUS}: " + records.failure[has_failure_reason]
    records["offline"] = records.offline.eq(True)
    return replace(listing, records=records, uncatalogued_offline_paths=frozenset(retained_records.path))


def _add_dataset_metadata(files: pd.DataFrame, source: Source, root: str) -> pd.DataFrame:
    inferred_values = infer_catalog_columns(
        files, infer_kind=not source.kind and is_known_art_dataset(root), infer_group=not source.has_grouping_option
    )
    if source.image_columns:
        column_kinds = {column: options.kind or "unknown" for column, options in source.image_columns.items()}
        inferred_values["kind"] = files.at_column.map(column_kinds).astype("str")
    inferred_values[DATASET_CAPTION_COLUMN] = get_captions(files)
    return files.assign(
        **{
            column: files[column].fillna(inferred_values[column]) if column in files else inferred_values[column]
            for column in inferred_values
        }
    )


def _merge_stored_records(files: pd.DataFrame, stored_table: TableFile) -> pd.DataFrame:
    """Copy the ids of unchanged `files` from `stored_table`, and append a row for each offline file."""
    if not stored_table.exists():
        return files.assign(offline=False)
    stored_records = add_missing_columns(
        stored_table.read([name for name in stored_table.read_column_names() if name in SCAN_COLUMNS]), SCAN_COLUMNS
    )
    was_inspected = stored_records.image_id.notna() | stored_records.status.eq(NO_IMAGE_STATUS)
    # A file with unchanged size and modification stamp is not hashed again.
    stored_indices = find_indices(files.path, stored_records.path.where(was_inspected))
    for column in ("bytes", "modified"):
        stored_indices[
            ~files[column].eq(stored_records[column].array.take(stored_indices, allow_fill=True)).fillna(False)
        ] = -1
    stored_columns = {
        name: stored_records[name].array.take(stored_indices, allow_fill=True)
        for name in ("image_id", "status", "at_generation")
    }
    filled_columns = {name: files[name].fillna(pd.Series(cells, files.index)) for name, cells in stored_columns.items()}
    files = files.assign(**filled_columns, offline=False)
    # A missing or unreadable file is marked offline; its record is kept.
    readable_paths = files.path.mask(files.status.str.startswith(UNREADABLE_STATUS) & files.image_id.isna())
    is_offline = was_inspected & stored_records.status.eq("ok") & ~is_in(stored_records.path, readable_paths)
    if not is_offline.any():
        return files
    offline_records = add_missing_columns(stored_table.read(), FILE_COLUMNS)[list(FILE_COLUMNS)]
    offline_records = (
        offline_records[is_in(offline_records.path, stored_records.path[is_offline])]
        .drop_duplicates("path")
        .assign(offline=True)
    )
    return pd.concat([files[~is_in(files.path, offline_records.path)], offline_records], ignore_index=True)


def _require_images(files: pd.DataFrame, root: str, source_scan: SourceScan, selection: LoadedCatalog | None) -> None:
    if selection and files.empty and parse_row_addresses(selection).file.notna().any():
        raise UserError(f"{selection.uri} names precomputed embeddings. Name their model with --space NAME.")
    if selection and files.empty:
        raise UserError(f"No path in {selection.uri} names an image. Make them absolute, or relative to it.")
    is_failed_container = files.status.notna() & files.at_file.notna() & files.at_packing.isna() & files.image_id.isna()
    if len(files) and is_failed_container.all():
        raise UserError(f"There are no images in {root}. {files.path.iloc[0]}: {files.status.iloc[0]}.")
    if files.empty:
        error_hint = " ".join(source_scan.notes) or "Give a directory with JPEG, PNG, WebP or similar files."
        raise UserError(f"There are no image files in {root}. {error_hint}")
