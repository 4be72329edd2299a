"""Reading a data set's own image metadata: Parquet columns, WebDataset JSON and img2dataset tables."""

import json
import re
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from interp.corpus.catalog import IMAGE_KINDS
from interp.corpus.columns import RESERVED_COLUMNS
from interp.corpus.dates import parse_iso_date
from interp.tabular.typed_formats import to_string_frame

MAX_METADATA_COLUMNS = 64
_IMG2DATASET_INTERNAL_COLUMNS = ("status", "error_message", "exif", "sha256", "sha512", "md5")
_GROUP_ALIASES = ("generator", "artist", "label")
_CAPTION_COLUMNS = ("caption", "text")


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, with underscores for whitespace and hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def normalize_metadata(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with normalized column names.

    A published data set cannot be corrected by the user, so a reserved or invalid column is not an error: it gets the
    prefix `catalog_`.
    """
    if "error_message" in table:
        table = table.drop(columns=list(_IMG2DATASET_INTERNAL_COLUMNS), errors="ignore")
    table = table.rename(columns=normalize_column_name)
    table = table.loc[:, ~table.columns.duplicated()].iloc[:, :MAX_METADATA_COLUMNS]
    conflicting_columns = ["path", *RESERVED_COLUMNS, *(name for name in table if name.startswith("at_"))]
    if "kind" in table and table.kind.dropna().str.lower().isin(IMAGE_KINDS).all():
        table["kind"] = table.kind.str.lower()
    else:
        conflicting_columns.append("kind")
    if "release_date" in table:
        try:
            dates = {text: parse_iso_date(text) for text in table.release_date.dropna().unique()}
            table["release_date"] = table.release_date.map(dates).astype("str")
        except ValueError:
            conflicting_columns.append("release_date")
    return table.rename(columns={name: f"catalog_{name}" for name in conflicting_columns})


def read_scalar_columns(parquet_file: pq.ParquetFile) -> pd.DataFrame:
    """Return the scalar, non-binary columns of `parquet_file` as strings.

    A Hugging Face `ClassLabel` becomes its name.
    """
    schema = parquet_file.schema_arrow
    scalar_columns = [
        field.name for field in schema if not pa.types.is_nested(field.type) and "binary" not in str(field.type)
    ]
    scalar_columns = [name for name in scalar_columns if not name.startswith("__index_level_") and name != "exif"]
    table = to_string_frame(parquet_file.read(scalar_columns, use_threads=False).select(scalar_columns)).reindex(
        range(parquet_file.metadata.num_rows)
    )
    for column, names in _read_class_names(schema).items():
        if column in table and pa.types.is_integer(schema.field(column).type):
            table[column] = table[column].map({str(class_index): str(name) for class_index, name in enumerate(names)})
    return table.astype("str")


def _read_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {
            name: feature["names"]
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("names")
        }
    except KeyError, TypeError, ValueError, AttributeError:
        return {}


def read_download_table(file: BinaryIO) -> tuple[pd.DataFrame, int] | None:
    """Return the successful rows of an img2dataset table by key, and the failure count; None if `file` is another
    table.
    """
    parquet_file = pq.ParquetFile(file)
    if not {"key", "status"} <= set(parquet_file.schema_arrow.names):
        return None
    table = read_scalar_columns(parquet_file)
    successful_rows = table[table.status.eq("success")].drop_duplicates("key")
    successful_rows = normalize_metadata(
        successful_rows.drop(columns=list(_IMG2DATASET_INTERNAL_COLUMNS), errors="ignore")
    )
    return successful_rows.set_index(successful_rows.key.rename(None)), len(table) - len(successful_rows)


def get_sample_keys(paths: pd.Series) -> pd.Series:
    """Return the WebDataset key of each of `paths`: the file name up to its first dot."""
    return paths.str.replace(r"^.*/", "", regex=True).str.replace(r"\..*", "", regex=True)


def infer_catalog_columns(files: pd.DataFrame, *, infer_kind: bool, infer_group: bool) -> pd.DataFrame:
    """Derive catalog columns from conventional columns of `files`. `infer_kind` and `infer_group` enable those two."""
    inferred_values = pd.DataFrame(index=files.index)
    if infer_group and (aliases := [name for name in _GROUP_ALIASES if name in files]):
        inferred_values["group"] = files[aliases[0]]
        if "artist" in aliases[1:]:  # With a generator, `artist` is the artist that the prompt imitates.
            inferred_values["group"] = inferred_values["group"].fillna(files["artist"])
    if "artist" in files and "style" in files:
        inferred_values["movement"] = files["style"].str.replace("_", " ")
        if infer_kind:
            inferred_values["kind"] = "artwork"
    return inferred_values


def get_captions(records: pd.DataFrame) -> pd.Series:
    """Return the `caption`, or else the `text`, of each of `records`. It is a prompt only if the image is generated."""
    captions = pd.Series(index=records.index, dtype="str")
    for name in _CAPTION_COLUMNS:
        captions = captions.fillna(records[name]) if name in records else captions
    return captions
