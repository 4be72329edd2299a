"""The reserved columns of a source's records, and memory-efficient operations on them."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from interp.corpus.sources.locations import escape_path
from interp.corpus.sources.uris import ABSOLUTE_URI_PATTERN

LOCATION_COLUMNS = {"at_file": "str", "at_packing": "str", "at_column": "str", "at_offset": "Int64"}
"""`at_file` is escaped by `escape_path`, and is null where `path` is the file's name."""
SCAN_COLUMNS = {"path": "str", "bytes": "Int64", "modified": "Int64", "status": "str", "image_id": "str"}
SCAN_COLUMNS |= {"at_generation": "str"}
"""`at_generation` holds the image's generation parameters, as JSON."""
FILE_COLUMNS = SCAN_COLUMNS | LOCATION_COLUMNS | {"at_folder": "str"}
"""`at_folder` replaces the directory of `path` when groups are named: a shard does not count as a directory."""
INTERNAL_COLUMNS = ("bytes", "modified", "at_generation", "at_sidecar", *LOCATION_COLUMNS)
"""No result depends on these. `at_sidecar` is like `at_generation`, for the settings in a sidecar file."""
RESERVED_COLUMNS = (*(name for name in FILE_COLUMNS if name != "path"), "offline", "file", "source")


def add_missing_columns(frame: pd.DataFrame, dtypes: dict[str, str]) -> pd.DataFrame:
    """Return `frame` with an all-null column for each entry of `dtypes` that it lacks."""
    missing_columns = {
        name: pd.Series(index=frame.index, dtype=dtype) for name, dtype in dtypes.items() if name not in frame
    }
    return frame.assign(**missing_columns)


def is_in(keys: pd.Series, candidates: pd.Series | Iterable[str]) -> pd.Series:
    """Return a mask of the non-null `keys` that occur in `candidates`.

    Unlike `Series.isin`, this does not create a Python object for each candidate.
    """
    value_set = pa.array(candidates if isinstance(candidates, pd.Series) else list(candidates), pa.large_string())
    mask = pc.is_in(pa.array(keys, pa.large_string()), value_set=value_set)
    return pd.Series(mask.to_numpy(zero_copy_only=False), keys.index) & keys.notna()


def find_indices(keys: pd.Series, candidates: pd.Series) -> np.ndarray:
    """Return the first index of each of `keys` in `candidates`, or -1. A merge would copy both tables."""
    indices = pc.index_in(pa.array(keys, pa.large_string()), pa.array(candidates, pa.large_string()), skip_nulls=True)
    return indices.fill_null(-1).to_numpy().copy()


def join_uris(base_uri: str, names: pd.Series) -> pd.Series:
    """Prefix the relative `names` with `base_uri`. Absolute paths and URLs are unchanged."""
    return (f"{base_uri}/" + names).mask(names.str.match(ABSOLUTE_URI_PATTERN), names)


def build_location_table(base_uri: str, records: pd.DataFrame) -> pd.DataFrame:
    """Return `image_id` and the fields of `Location` for `records`, whose file names are relative to `base_uri`."""
    records = add_missing_columns(records, LOCATION_COLUMNS | {"bytes": "Int64"})
    return pd.DataFrame(
        {
            "image_id": records.image_id,
            "file": join_uris(escape_path(base_uri), records.at_file.fillna(records.path.str.replace("%", "%25"))),
            "packing": records.at_packing.fillna(""),
            "column": records.at_column.fillna(""),
            "offset": records.at_offset.fillna(0).astype("int64"),
            "size": records["bytes"].fillna(0).astype("int64"),
        }
    )


def sort_by_storage_order(location_table: pd.DataFrame) -> pd.DataFrame:
    """Sort the container members in `location_table` by file and offset. Standalone files come first, in order."""
    in_container = location_table.packing.ne("")
    return (
        pd.concat([location_table[~in_container], location_table[in_container].sort_values(["file", "offset"])])
        if in_container.any()
        else location_table
    )
