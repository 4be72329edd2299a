"""Scanning one container, which is an archive or a Parquet file, into one row per image."""

import re
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from interp.corpus.columns import FILE_COLUMNS, add_missing_columns
from interp.corpus.scanning.archives import ARCHIVE_SUFFIX_PATTERN, ImageInspector, scan_tar, scan_zip
from interp.corpus.scanning.dataset_metadata import (
    get_sample_keys,
    normalize_metadata,
    read_download_table,
    read_scalar_columns,
)
from interp.corpus.sources.container_readers import CORRUPTION_ERRORS
from interp.corpus.sources.locations import escape_path, format_read_error
from interp.corpus.sources.uris import SEQUENTIAL_READ_BYTES, get_parent_uri, is_url, open_uri
from interp.workspace.atomic_files import hash_values
from sae.errors import LouvreError, UserError

CONTAINER_SUFFIX_PATTERN = rf"(?i){ARCHIVE_SUFFIX_PATTERN}|\.parquet$"
SHARD_NAME_PATTERN = (
    r"(?i)(^|[-_.])(0\d{2,}|\d{5,}|(part|shard|chunk|data|train|test|val|validation)[-_]?\d+)"
    r"(-of-\d+)?(-[0-9a-f-]{8,})?(\.c\d+|\.snappy|\.zstd)*\.(zip|parquet|tar|tgz|tar\.\w+)$"
)
"""Matches the numbered shards of one data set, such as `00000.tar` or `train-00000-of-00072.parquet`."""
CORRUPT_ARCHIVE_STATUS = "damaged archive"
NO_IMAGE_COLUMN_STATUS = "no image column"
_IMAGE_COLUMN_NAMES = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes")
_INDEX_READ_BYTES = 2**16


class Container(NamedTuple):
    """An archive or Parquet file of a source."""

    file: str
    name: str
    """The on-disk path, relative to the source's directory."""
    path: str
    """The printable form of `name`, as stored in records."""
    is_source_root: bool
    """Whether it is the source itself, in which case record paths are relative to it."""
    bytes: int
    modified: int
    column: str | None = None
    downloads: str | None = None
    """The Parquet file of the same name, in which img2dataset describes a shard."""
    is_extra_column: bool = False
    """Whether `column` is not the source's first image column, in which case record paths end in its name."""

    @property
    def stamp(self) -> int:
        extra_values = [True] if self.is_extra_column else []
        return hash_to_integer(self.name, self.bytes, self.modified, self.column, self.downloads is None, *extra_values)

    @property
    def is_tar(self) -> bool:
        return not self.name.lower().endswith((".zip", ".parquet"))


def hash_to_integer(*hash_inputs: object) -> int:
    """Return a stable 60-bit hash of `hash_inputs`."""
    return int(hash_values(*hash_inputs)[:15], 16)


def scan_container(container: Container, inspect_image: ImageInspector) -> pd.DataFrame:
    """Return one row per image in `container`, plus a row with a `status` if the container is empty or unreadable.

    `at_stamp` is the container's stamp, and `at_failed` the number of downloads that img2dataset omitted from it.
    """
    stamp, version = container.stamp, hash_to_integer(container.bytes, container.modified, container.column)
    try:
        rows, failure_reason = _scan_members(container, version, inspect_image)
    except LouvreError:
        raise
    except OSError as error:
        rows, failure_reason, stamp = pd.DataFrame(), format_read_error(error), 0  # Stamp 0 forces a rescan next time.
    rows = add_missing_columns(rows, FILE_COLUMNS)
    rows["at_folder"] = _get_member_directories(container, rows.path)
    if not container.is_source_root:
        rows["path"] = f"{container.path}/" + rows.path
    if failure_reason or rows.empty:
        container_row = pd.DataFrame({"path": [container.path], "status": [failure_reason or "no images inside"]})
        rows = pd.concat([rows, add_missing_columns(container_row, FILE_COLUMNS)], ignore_index=True)
    return rows.assign(at_file=escape_path(container.name), at_stamp=stamp)


def _get_member_directories(container: Container, member_paths: pd.Series) -> pd.Series:
    """Return the grouping directory of each of `member_paths`.

    A container is a directory unless it is a numbered shard.
    """
    parent_directory, _, name = container.path.rpartition("/")
    if not re.search(SHARD_NAME_PATTERN, name):
        container_directory = "" if container.is_source_root else re.sub(CONTAINER_SUFFIX_PATTERN, "", container.path)
    elif name.endswith(".parquet") and get_parent_uri(container.file).endswith("/data"):
        container_directory = (
            get_parent_uri(parent_directory) if parent_directory else ".."
        )  # Every Hugging Face data set has its shards in `data/`.
    else:
        container_directory = parent_directory
    member_directories = ("/" + member_paths).str.replace(r"/[^/]*$", "", regex=True)
    return container_directory + member_directories if container_directory else member_directories.str.removeprefix("/")


def _scan_members(container: Container, version: int, inspect_image: ImageInspector) -> tuple[pd.DataFrame, str | None]:
    if container.name.lower().endswith(".parquet"):
        return _scan_parquet(container, version)
    download_table = load_download_table(container.downloads) if container.downloads else None
    with open_uri(container.file, SEQUENTIAL_READ_BYTES if container.is_tar else _INDEX_READ_BYTES) as file:
        if container.is_tar:
            archive_index = scan_tar(
                file, version, inspect_image, is_remote=is_url(container.file), read_sample_fields=not download_table
            )
        else:
            archive_index = scan_zip(file)
    rows = archive_index.to_table()
    if download_table:
        rows = join_download_table(rows, download_table[0]).assign(at_failed=download_table[1])
    return rows, f"{CORRUPT_ARCHIVE_STATUS}: {archive_index.corruption}" if archive_index.corruption else None


def load_download_table(uri: str) -> tuple[pd.DataFrame, int] | None:
    """Return `read_download_table` of the Parquet file at `uri`, or None if it is corrupt."""
    try:
        with open_uri(uri) as file:
            return read_download_table(file)
    except CORRUPTION_ERRORS:
        return None  # img2dataset was interrupted in this shard. The images that it wrote are valid.


def join_download_table(rows: pd.DataFrame, metadata_by_key: pd.DataFrame) -> pd.DataFrame:
    """Add the columns of `metadata_by_key` that `rows` lacks, matching on the WebDataset key of each path."""
    metadata = metadata_by_key.reindex(get_sample_keys(rows.path)).set_axis(rows.index)
    return rows.join(metadata.drop(columns=rows.columns, errors="ignore"))


def _scan_parquet(container: Container, version: int) -> tuple[pd.DataFrame, str | None]:
    with open_uri(container.file, _INDEX_READ_BYTES // 16) as file:
        try:
            parquet_file = pq.ParquetFile(file, pre_buffer=False)
            if not (column := select_image_column(parquet_file.schema_arrow, container.column, container.path)):
                return pd.DataFrame(), NO_IMAGE_COLUMN_STATUS
            rows, column_type = (
                normalize_metadata(read_scalar_columns(parquet_file)),
                parquet_file.schema_arrow.field(column).type,
            )
            if pa.types.is_struct(column_type) and "path" in column_type.names and "file_name" not in rows:
                file_names = parquet_file.read([f"{column}.path"], use_threads=False).flatten().column(0)
                rows["file_name"] = pd.Series(file_names.cast(pa.large_string()), dtype="str")
        except UserError:
            raise
        except CORRUPTION_ERRORS:
            return pd.DataFrame(), f"{CORRUPT_ARCHIVE_STATUS}: it is empty, cut short or not a Parquet file"
    if (
        split_match := re.match(r"(train|validation|test)-\d", container.name.rpartition("/")[2])
    ) and "split" not in rows:
        rows["split"] = split_match[1]
    row_indices = pd.Series(rows.index, dtype="Int64")
    location_columns = {
        "at_packing": "parquet",
        "at_column": column,
        "at_offset": row_indices,
        "bytes": 0,
        "modified": version,
    }
    path_suffix = f".{column}" if container.is_extra_column else ""
    return rows.assign(path=row_indices.astype("str") + path_suffix, **location_columns).astype(
        {"bytes": "Int64", "modified": "Int64"}
    ), None


def select_image_column(schema: pa.Schema, requested_column: str | None, container_name: str) -> str | None:
    """Return the image column of `schema`, or None: a Hugging Face struct of `bytes` and `path`, or a binary column.

    Raise `UserError` if `requested_column` is not one of them, or if the choice is ambiguous.
    """
    struct_columns = [field.name for field in schema if pa.types.is_struct(field.type) and "bytes" in field.type.names]
    binary_columns = [
        field.name for field in schema if not pa.types.is_nested(field.type) and "binary" in str(field.type)
    ]
    if requested_column:
        image_columns = struct_columns + binary_columns
        if not image_columns:
            return None
        if requested_column not in image_columns:
            choices = " or ".join(image_columns)
            raise UserError(
                f"{container_name} has no image column {requested_column!r}. Give --image-column {choices}."
            )
        return requested_column
    candidates = (
        struct_columns
        or [column for column in binary_columns if column.lower() in _IMAGE_COLUMN_NAMES]
        or binary_columns
    )
    if len(candidates) > 1 and "image" not in candidates:
        raise UserError(f"{container_name} has several image columns. Give --image-column {' or '.join(candidates)}.")
    return "image" if "image" in candidates else next(iter(candidates), None)
