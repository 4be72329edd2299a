"""The SQLite log of requests to hosted models. A row is inserted before a request is sent and updated when it ends."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.workspace.errors import translate_sqlite_errors
from interp.workspace.sqlite import Database

if TYPE_CHECKING:
    import pandas as pd

_SCHEMA = """
CREATE TABLE calls (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL,
    job TEXT NOT NULL,
    source TEXT NOT NULL,
    subject TEXT NOT NULL,
    picture TEXT,
    prompt TEXT NOT NULL,
    batch TEXT,
    status TEXT NOT NULL DEFAULT 'sent',
    used INTEGER NOT NULL DEFAULT 0,
    input_tokens INTEGER,
    output_tokens INTEGER,
    cost REAL NOT NULL,
    created TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
    model_version TEXT,
    reason TEXT,
    note TEXT NOT NULL,
    reply TEXT
);
CREATE INDEX calls_by_key ON calls (key);
CREATE INDEX calls_by_subject ON calls (job, source, subject);
CREATE TABLE batches (title TEXT PRIMARY KEY, file TEXT, name TEXT);
CREATE TABLE redos (job TEXT, source TEXT, after INTEGER NOT NULL, PRIMARY KEY (job, source));
"""
_IS_LATEST_CALL = "id IN (SELECT max(id) FROM calls GROUP BY job, source, subject)"
_COLUMNS = "job source subject status reason model_version input_tokens output_tokens cost batch created reply"


class RequestLog:
    """The request log of one dictionary. Reads work at any time; writes work inside `open`, from any thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    @contextmanager
    def open(self) -> Iterator[None]:
        """Open the log for writing in write-ahead mode, and record its checksum on exit."""
        with (database := Database(self.path, _SCHEMA)).open_transaction():
            pass  # Creates the file exactly once, even if two jobs start concurrently.
        with translate_sqlite_errors(self.path), closing(self._open_connection()) as self._connection:
            # Write-ahead logging makes a hundred commits a second cheap, and does not block readers.
            self._connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            try:
                yield
            finally:
                connection, self._connection = self._connection, None
                with suppress(sqlite3.OperationalError):  # A reader is active; the next job merges the WAL file.
                    connection.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE")
        with database.lock():
            database.record_checksum()

    def _open_connection(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, timeout=60, check_same_thread=False)
        connection.row_factory = sqlite3.Row
        return connection

    def _fetch_rows(self, query: str, *parameters: Any) -> list[sqlite3.Row]:
        if self._connection:
            with translate_sqlite_errors(self.path), self._lock:
                return self._connection.execute(query, parameters).fetchall()
        if not self.path.exists():
            return []
        with translate_sqlite_errors(self.path), closing(self._open_connection()) as connection:
            return connection.execute(query, parameters).fetchall()

    def _execute_transaction(self, query: str, rows: Iterable[Sequence[Any]]) -> list[int]:
        """Execute `query` for each of `rows` in one transaction. Return the ids of inserted rows."""
        assert self._connection
        with translate_sqlite_errors(self.path), self._lock, self._connection:
            return [self._connection.execute(query, row).lastrowid or 0 for row in rows]

    def insert_calls(self, rows: Sequence[Mapping[str, Any]]) -> list[int]:
        """Insert `rows`, which must have the same keys, and return their call ids."""
        query = f"INSERT INTO calls ({', '.join(rows[0])}) VALUES ({', '.join('?' * len(rows[0]))})"
        return self._execute_transaction(query, [list(row.values()) for row in rows])

    def update_calls(self, rows: Mapping[int, Mapping[str, Any]]) -> None:
        """Update calls from `rows`, which maps each call id to new values for the same set of columns."""
        columns = ", ".join(f"{column} = ?" for column in next(iter(rows.values())))
        self._execute_transaction(
            f"UPDATE calls SET {columns} WHERE id = ?", [(*row.values(), call_id) for call_id, row in rows.items()]
        )

    def fail_interrupted_calls(self, job: str) -> None:
        """Mark the online calls that a killed `job` left in flight as failed.

        They keep their reserved cost, because they may have been billed.
        """
        assignments = "status = 'failed', reason = 'the job was killed during the call'"
        self._execute_transaction(
            f"UPDATE calls SET {assignments} WHERE job = ? AND status = 'sent' AND batch IS NULL", [(job,)]
        )

    def get_latest_call(self, key: str) -> sqlite3.Row | None:
        """Return the latest call with the request key `key`, or None."""
        return next(iter(self._fetch_rows("SELECT * FROM calls WHERE key = ? ORDER BY id DESC LIMIT 1", key)), None)

    def get_statuses(self, job: str, source: str | None = None) -> dict[str, str]:
        """Return the latest status of each subject of `job`, for one `source` or for all."""
        query = (
            f"SELECT subject, status FROM calls WHERE job = ? AND source = coalesce(?, source) AND {_IS_LATEST_CALL}"
        )
        return dict(map(tuple, self._fetch_rows(f"{query} ORDER BY id", job, source)))

    def get_latest_calls(self, job: str, source: str) -> dict[str, sqlite3.Row]:
        """Return the `id`, `status`, `batch` and `note` of each subject's latest call."""
        query = f"SELECT subject, id, status, batch, note FROM calls WHERE job = ? AND source = ? AND {_IS_LATEST_CALL}"
        return {call["subject"]: call for call in self._fetch_rows(query, job, source)}

    def get_successful_calls(self, job: str, source: str, prefix: str) -> list[sqlite3.Row]:
        """Return the `note` and `reply` of the successful calls whose subject starts with `prefix`, oldest first."""
        query = "SELECT note, reply FROM calls WHERE job = ? AND source = ? AND status = 'ok' AND instr(subject, ?) = 1"
        return self._fetch_rows(f"{query} ORDER BY id", job, source, prefix)

    def get_pending_notes(self, job: str, source: str) -> dict[str, str]:
        """Return the notes, by subject, of calls that are paid for but unused: unsaved results and running batches."""
        pending_condition = "(status = 'ok' AND NOT used OR status = 'sent' AND batch NOT NULL)"
        query = f"SELECT subject, note FROM calls WHERE job = ? AND source = ? AND {pending_condition} ORDER BY id"
        return dict(map(tuple, self._fetch_rows(query, job, source)))

    def count_batched_calls(self, job: str) -> dict[str, int]:
        """Return, by source, the number of requests of `job` in batches that are not collected yet."""
        query = "SELECT source, count() FROM calls WHERE job = ? AND status = 'sent' AND batch NOT NULL GROUP BY source"
        return dict(map(tuple, self._fetch_rows(query, job)))

    def mark_results_used(self, job: str, source: str, subjects: Iterable[str]) -> None:
        """Record that the successful results for `subjects` have been saved."""
        query = "UPDATE calls SET used = 1 WHERE job = ? AND source = ? AND subject = ? AND status = 'ok'"
        self._execute_transaction(query, [(job, source, subject) for subject in subjects])

    def get_batch(self, title: str) -> dict[str, str | None]:
        """Return the uploaded `file` and the server's job `name` of the batch `title`. Unknown values are None."""
        rows = self._fetch_rows("SELECT file, name FROM batches WHERE title = ?", title)
        return dict(rows[0]) if rows else {"file": None, "name": None}

    def save_batch(self, title: str, file: str | None, name: str | None) -> None:
        self._execute_transaction("REPLACE INTO batches VALUES (?, ?, ?)", [(title, file, name)])

    def get_redo_boundary(self, job: str, source: str) -> int:
        """Return the id of the last call whose result a `--redo` ignores.

        An unfinished redo keeps its stored boundary, so that its requests are not paid for again.
        """
        query = "SELECT coalesce((SELECT after FROM redos WHERE job = ? AND source = ?), max(id), 0) FROM calls"
        return next((row[0] for row in self._fetch_rows(query, job, source)), 0)

    def start_redo(self, job: str, source: str, boundary_id: int) -> None:
        self._execute_transaction("REPLACE INTO redos VALUES (?, ?, ?)", [(job, source, boundary_id)])

    def end_redo(self, job: str, source: str) -> None:
        self._execute_transaction("DELETE FROM redos WHERE job = ? AND source = ?", [(job, source)])

    def summarize_calls(self) -> list[dict[str, Any]]:
        """Return one row for each job, source and status.

        `subjects` counts the subjects whose latest call has that status; `calls`, the tokens and `cost` cover all
        calls.
        """
        sum_expressions = ", ".join(
            f"total({column}) AS {column}" for column in ("input_tokens", "output_tokens", "cost")
        )
        query = (
            f"SELECT job, source, status, sum({_IS_LATEST_CALL}) AS subjects, count() AS calls, {sum_expressions} "
            "FROM calls"
        )
        return [dict(row) for row in self._fetch_rows(f"{query} GROUP BY job, source, status")]

    def summarize_costs(self) -> list[sqlite3.Row]:
        """Return US dollar totals for each `job`.

        The columns are `spent`, `assumed` (the part of `spent` without token counts) and `set_aside` (reserved for
        unfinished calls).
        """
        conditions = {
            "spent": "status != 'sent'",
            "assumed": "status != 'sent' AND (input_tokens IS NULL OR output_tokens IS NULL)",
            "set_aside": "status = 'sent'",
        }
        sum_expressions = ", ".join(f"total(cost * ({condition})) AS {name}" for name, condition in conditions.items())
        return self._fetch_rows(f"SELECT job, {sum_expressions} FROM calls GROUP BY job")

    def get_recent_usage(self, source: str, limit: int) -> list[sqlite3.Row]:
        """Return `job`, `has_image` and the token counts of the last `limit` billed calls of each job to `source`.

        Calls with a custom prompt are included.
        """
        query = (
            "SELECT job, picture NOT NULL AS has_image, input_tokens, output_tokens, "
            "row_number() OVER (PARTITION BY job ORDER BY id DESC) AS recency FROM calls "
            "WHERE instr(source || ' ', ?) = 1 AND input_tokens > 0 AND output_tokens NOT NULL"
        )
        return self._fetch_rows(f"SELECT * FROM ({query}) WHERE recency <= ?", f"{source} ", limit)

    def get_recent_batch_statuses(self, job: str, source: str, limit: int) -> list[str]:
        """Return the statuses of the last `limit` batched calls that the model answered."""
        query = (
            "SELECT status FROM calls WHERE job = ? AND source = ? AND batch NOT NULL "
            "AND status IN ('ok', 'truncated', 'malformed') ORDER BY id DESC LIMIT ?"
        )
        return [row["status"] for row in self._fetch_rows(query, job, source, limit)]

    def read_table(self) -> pd.DataFrame:
        """Return all calls, oldest first."""
        import pandas as pd

        dtypes = dict.fromkeys(_COLUMNS.split(), "str") | {"input_tokens": "Int64", "output_tokens": "Int64"}
        rows = self._fetch_rows(f"SELECT {', '.join(dtypes)} FROM calls ORDER BY id")
        return pd.DataFrame(map(tuple, rows), columns=list(dtypes)).astype(dtypes | {"cost": "float64"})


def get_doctor_request_log(root: Path) -> RequestLog:
    """Return the log of the calls of `doctor`, which belong to no dictionary, in the workspace `root`.

    Its directory is hidden, so that `root` still counts as empty if the workspace is not created yet.
    """
    return RequestLog(root / ".doctor" / "calls.sqlite")
