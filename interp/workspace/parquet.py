"""Parquet tables that store a hash of their inputs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from interp.workspace.atomic_files import write_file_atomically
from interp.workspace.errors import translate_read_errors

if TYPE_CHECKING:
    import pandas as pd


def open_table(path: Path) -> pq.ParquetFile:
    """Open the Parquet file `path` with page checksum verification."""
    return pq.ParquetFile(path, page_checksum_verification=True)


class TableFile:
    """A stored Parquet table, which may not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def exists(self) -> bool:
        return self.path.exists()

    def read_input_hash(self) -> str | None:
        """Return the `inputs` hash that was passed to `write`, or None if the table does not exist."""
        # Not verified, so that `status` reads only the footer. A corrupt hash just makes the table stale.
        with translate_read_errors(self.path, verify=False):
            return pq.read_metadata(self.path).metadata[b"inputs"].decode() if self.exists() else None

    def count_rows(self) -> int:
        with translate_read_errors(self.path):
            return pq.read_metadata(self.path).num_rows if self.exists() else 0

    def read_column_names(self) -> list[str]:
        with translate_read_errors(self.path):
            return pq.read_schema(self.path).names

    def read_rows(self) -> list[dict[str, Any]]:
        """Return all rows, or [] if the table does not exist. For small tables: it avoids the slow import of pandas."""
        with translate_read_errors(self.path):
            return open_table(self.path).read().to_pylist() if self.exists() else []

    def read(self, columns: list[str] | None = None, **required_values: Any) -> pd.DataFrame:
        """Return `columns` of the rows in which each column named in `required_values` has the given value."""
        filters = [(column, "==", required_value) for column, required_value in required_values.items()] or None
        # Read through one file handle, so that a concurrent replacement cannot mix two versions.
        with translate_read_errors(self.path), self.path.open("rb") as file:
            return pq.read_table(file, columns=columns, filters=filters, page_checksum_verification=True).to_pandas()

    def write(self, frame: pd.DataFrame, inputs: str = "") -> None:
        """Write `frame` atomically, with the hash `inputs` in its metadata."""
        table = pa.Table.from_pandas(frame, preserve_index=False)
        with write_file_atomically(self.path) as temporary_path:
            pq.write_table(
                table.replace_schema_metadata(table.schema.metadata | {b"inputs": inputs.encode()}),
                temporary_path,
                row_group_size=65_536,
                write_page_checksum=True,
            )
