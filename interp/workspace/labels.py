"""The `Label` type, and the append-only SQLite store of all labels of a dictionary's concepts."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from interp.settings import HOSTED_PROVIDERS
from interp.workspace.sqlite import Database
from sae.space import strip_directory

UNCLEAR = "unclear"
"""The name of a label for which the labeller found no fitting term."""

_SCHEMA = """
CREATE TABLE IF NOT EXISTS labels (
    id INTEGER PRIMARY KEY,
    concept INTEGER NOT NULL,
    source TEXT NOT NULL,
    name TEXT NOT NULL,
    category TEXT,
    subcategory TEXT,
    aesthetic INTEGER,
    runners_up TEXT NOT NULL,
    confidence REAL,
    exemplars TEXT NOT NULL,
    created TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
)
"""
_FORMAT_2_COLUMNS = ("description", "others")
"""Text columns that format 1 lacks. The first write adds them; until then they are read as null."""


@dataclass(frozen=True)
class Label:
    """A concept's name and its category in the taxonomy."""

    concept: int
    name: str
    category: str | None  # A stable id, such as "light".
    subcategory: str | None
    aesthetic: bool | None  # Describes appearance rather than subject; None if the labeller does not report it.
    runners_up: tuple[str, ...]  # The next best names, best first.
    confidence: float | None  # From 0 to 1. It ranks one labeller's labels and is not a calibrated probability.
    description: str | None = None  # One sentence.

    @classmethod
    def create_unclear(cls, concept: int, runners_up: tuple[str, ...] = (), confidence: float | None = 0.0) -> Label:
        """Return the label for a `concept` that no term fits."""
        return cls(concept, UNCLEAR, None, None, False, runners_up, confidence)


class LabelEntry(NamedTuple):
    """A stored label with its labeller (`source`) and the images that it was derived from."""

    label: Label
    source: str
    exemplars: Sequence[str]
    """Ids of the exemplars that the labeller received."""
    other_images: Sequence[str] = ()
    """Ids of the other images that the labeller received."""

    @property
    def is_paid(self) -> bool:
        """Whether a hosted model generated the label."""
        return self.source.partition(":")[0] in HOSTED_PROVIDERS


class LabelStore:
    """The labels of one dictionary, from all labellers."""

    def __init__(self, path: Path) -> None:
        self.path, self._database = path, Database(path, _SCHEMA)

    def add_entries(self, entries: Iterable[LabelEntry]) -> None:
        """Append `entries` in one transaction."""
        rows = [
            asdict(label)
            | {"concept": int(label.concept), "source": source, "runners_up": json.dumps(label.runners_up)}
            | {"exemplars": json.dumps(list(exemplars)), "others": json.dumps(list(other_images))}
            for label, source, exemplars, other_images in entries
        ]
        if not rows:
            return
        with self._database.open_transaction() as connection:
            existing_columns = {column[1] for column in connection.execute("PRAGMA table_info(labels)")}
            for column in _FORMAT_2_COLUMNS:
                if column not in existing_columns:
                    connection.execute(f"ALTER TABLE labels ADD COLUMN {column} TEXT")
            connection.executemany(f"INSERT INTO labels ({', '.join(rows[0])}) VALUES (:{', :'.join(rows[0])})", rows)

    def _query_entries(self, condition: str = "TRUE") -> list[LabelEntry]:
        # Read the column names after the rows: a column added in between is then only absent from the rows.
        rows = self._database.fetch_rows(f"SELECT * FROM labels WHERE {condition} ORDER BY id")
        column_names = [column[1] for column in self._database.fetch_rows("PRAGMA table_info(labels)")]
        with self._database.translate_parse_errors():
            return [_parse_entry(dict(zip(column_names, row, strict=False))) for row in rows]

    def get_latest_entries(self) -> list[LabelEntry]:
        """Return each labeller's latest entry for each concept, oldest first."""
        return self._query_entries("id IN (SELECT max(id) FROM labels GROUP BY concept, source)")

    def get_best_labels(self) -> dict[int, LabelEntry]:
        """Return each concept's newest entry, except that "unclear" never overrides another labeller's name."""
        ranked_entries = sorted(self.get_latest_entries(), key=lambda entry: entry.label.name != UNCLEAR)
        return {entry.label.concept: entry for entry in ranked_entries}

    def get_seen_images(self) -> dict[int, set[str]]:
        """Return, for each concept, the ids of all images that any labeller has received for it."""
        image_ids_by_concept: defaultdict[int, set[str]] = defaultdict(set)
        for entry in self._query_entries():
            image_ids_by_concept[entry.label.concept] |= {*entry.exemplars, *entry.other_images}
        return dict(image_ids_by_concept)


def strip_source_path(source: str) -> str:
    """Return `source` ("provider:model") without any local directory in the model name."""
    provider, _, model = source.partition(":")
    return f"{provider}:{strip_directory(model)}"


def _parse_entry(row: dict[str, Any]) -> LabelEntry:
    label = Label(
        concept=row["concept"],
        name=row["name"],
        category=row["category"],
        subcategory=row["subcategory"],
        aesthetic=None if row["aesthetic"] is None else bool(row["aesthetic"]),
        runners_up=tuple(json.loads(row["runners_up"])),
        confidence=row["confidence"],
        description=row.get("description"),
    )
    return LabelEntry(label, row["source"], json.loads(row["exemplars"]), json.loads(row.get("others") or "[]"))
