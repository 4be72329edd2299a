"""Storage of a dictionary's audit: a directory of tables, and a pointer file that names the current directory."""

import io
import json
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow.parquet as pq

from interp.workspace.atomic_files import delete_stored_file
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.errors import translate_read_errors
from interp.workspace.parquet import TableFile
from interp.workspace.store import Store

if TYPE_CHECKING:
    import pandas as pd


class _LazyTables(Mapping[str, "pd.DataFrame"]):
    """Tables that are parsed on first access.

    All bytes are read on construction, so that a later audit can delete the files.
    """

    def __init__(self, paths: dict[str, Path]) -> None:
        self._paths, self._file_contents = paths, dict[str, bytes]()
        for name, path in paths.items():
            with translate_read_errors(path):
                self._file_contents[name] = path.read_bytes()
        self._parsed_tables: dict[str, pd.DataFrame] = {}

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self._parsed_tables:
            with translate_read_errors(self._paths[name]):
                table = pq.read_table(io.BytesIO(self._file_contents[name]), page_checksum_verification=True)
                self._parsed_tables[name] = table.to_pandas()
        return self._parsed_tables[name].copy(deep=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_contents)

    def __len__(self) -> int:
        return len(self._file_contents)


def get_report_directory(store: Store, dictionary_store: DictionaryStore) -> Path:
    """Return the default output directory for the report of `dictionary_store`."""
    return store.root / "reports" / dictionary_store.id


class AuditStore:
    """The stored audit of one dictionary."""

    def __init__(self, dictionary_store: DictionaryStore) -> None:
        self._pointer, self._root = TableFile(dictionary_store.path / "audit.parquet"), dictionary_store.path / "audit"

    def has_audit(self) -> bool:
        return self._pointer.exists()

    def list_files(self, logged_names: Collection[str]) -> list[Path]:
        """Return the paths of the current audit's tables that exist or are among `logged_names`."""
        paths: set[Path] = set()
        for row in self._pointer.read_rows():
            directory = self._root / row["folder"]
            paths.update(directory.glob("[!.]*"))
            paths.update(directory / Path(name).name for name in logged_names if f"/audit/{directory.name}/" in name)
        return sorted(paths)

    def delete_pointer(self) -> None:
        """Delete the pointer file. The next `write_audit` deletes the tables."""
        delete_stored_file(self._pointer.path)

    def read_methods(self) -> dict[str, Any]:
        """Return the methods metadata of the current audit."""
        return json.loads(self._pointer.read_rows()[0]["methods"])

    def read_audit(self, table_names: Iterable[str]) -> tuple[Mapping[str, pd.DataFrame], dict[str, Any]]:
        """Return the tables in `table_names` and the methods metadata, all from the same audit."""
        row = self._pointer.read_rows()[0]
        paths = {name: self._get_table_file(row["folder"], name).path for name in table_names}
        return _LazyTables(paths), json.loads(row["methods"])

    def write_audit(self, tables: Mapping[str, pd.DataFrame], methods: Mapping[str, Any]) -> None:
        """Store `tables` and `methods` as the current audit. The previous audit is retained for concurrent readers."""
        import pandas as pd

        directory_name = uuid.uuid4().hex[:12]
        retained_names = {directory_name, *(row["folder"] for row in self._pointer.read_rows())}
        for name, table in tables.items():
            self._get_table_file(directory_name, name).write(table, methods["inputs"])
        self._pointer.write(
            pd.DataFrame([{"folder": directory_name, "methods": json.dumps(methods)}]), methods["inputs"]
        )
        for path in self._root.iterdir():
            if path.is_dir() and path.name not in retained_names:
                shutil.rmtree(path)

    def _get_table_file(self, directory_name: str, name: str) -> TableFile:
        return TableFile(self._root / directory_name / f"{name}.parquet")
