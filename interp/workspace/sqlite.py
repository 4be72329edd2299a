"""Small SQLite files that are created atomically, so that readers never see one without its schema."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

from interp.workspace.atomic_files import lock_artefact, write_file_atomically
from interp.workspace.checksums import ChecksumEntry, compute_checksum, find_checksum_entry
from interp.workspace.errors import ignore_corruption_markers, translate_read_errors, translate_sqlite_errors


class Database:
    """An SQLite file at `path`, which the first transaction creates with `schema`."""

    def __init__(self, path: Path, schema: str = "") -> None:
        self.path, self._schema = path, schema

    def fetch_rows(self, query: str, *parameters: Any) -> list[Any]:
        """Return the result of `query`, or [] if the file does not exist. Reading never creates the file."""
        if not self.path.exists():
            return []
        with translate_sqlite_errors(self.path), closing(sqlite3.connect(self.path)) as connection:
            return connection.execute(query, parameters).fetchall()

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection for one transaction. It blocks only on another transaction on this file."""
        with self.lock(), translate_sqlite_errors(self.path):
            if not self.path.exists():
                with write_file_atomically(self.path) as temporary_path:
                    temporary_path.touch()  # SQLite creates files without group write permission, whatever the umask.
                    with closing(sqlite3.connect(temporary_path)) as connection:
                        connection.executescript(f"PRAGMA journal_mode = OFF; {self._schema}")
            with closing(sqlite3.connect(self.path)) as connection, connection:
                yield connection
                change_count = connection.total_changes
            if change_count:
                self.record_checksum()

    @contextmanager
    def translate_parse_errors(self) -> Iterator[None]:
        """Translate errors from parsing stored values, which SQLite does not validate, into `CorruptFileError`."""
        with ignore_corruption_markers(), translate_read_errors(self.path):
            yield

    def lock(self) -> AbstractContextManager[None]:
        return lock_artefact(self.path.parent, self.path.name, wait=True)

    def get_checksum_entry(self) -> ChecksumEntry | None:
        """Return the checksum log entry for the current value of SQLite's change counter.

        Keying by the counter means that a write by a killed job or another program invalidates no checksum. Return None
        in write-ahead mode, in which the counter does not advance.
        """
        with self.path.open("rb") as file:
            header = file.read(28)
        entry = find_checksum_entry(self.path)
        if entry is None or header[18:20] == b"\2\2":
            return None
        return entry._replace(name=f"{entry.name}#{int.from_bytes(header[24:])}")

    def record_checksum(self) -> None:
        if entry := self.get_checksum_entry():
            entry.record_stored_event(compute_checksum(self.path))
