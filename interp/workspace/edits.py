"""User edits of a dictionary's labels, in an SQLite file apart from the model's labels. Even undo only appends rows."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.labels import Label
from interp.workspace.sqlite import Database
from interp.workspace.taxonomies import Category

_SCHEMA = """
CREATE TABLE IF NOT EXISTS edits (
    id INTEGER PRIMARY KEY,
    change INTEGER NOT NULL,
    concept INTEGER NOT NULL,
    field TEXT NOT NULL,
    value TEXT NOT NULL,
    origin TEXT NOT NULL,
    created TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
CREATE TABLE IF NOT EXISTS undone (
    edit INTEGER PRIMARY KEY REFERENCES edits,
    created TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
"""


class VerifiedLabel(NamedTuple):
    """The model's label at the time when a user verified the concept. Later labels do not replace it."""

    label: Label | None
    source: str | None


_FIELD_ADAPTERS: dict[str, TypeAdapter[Any]] = {
    "name": TypeAdapter(str | None),
    "description": TypeAdapter(str | None),
    "category": TypeAdapter(Category | None),
    "subcategory": TypeAdapter(str | None),
    "aesthetic": TypeAdapter(bool),
    "verified": TypeAdapter(VerifiedLabel | None),
    "excluded": TypeAdapter(bool),
}
EDITABLE_FIELDS = tuple(_FIELD_ADAPTERS)
FieldValues = dict[str, Any]
"""Values by field name. None resets `name` to the model's label, and clears any other field."""


class Edit(NamedTuple):
    id: int
    change: int
    """The change number, shared by all edits of one call or import. They are undone together."""
    concept: int
    field: str
    value: Any
    origin: str
    created: str
    undone: bool


class EditStore:
    """The edit history of one dictionary."""

    def __init__(self, dictionary_store: DictionaryStore) -> None:
        self._database = Database(dictionary_store.path / "edits.sqlite", _SCHEMA)

    def read_history(self) -> list[Edit]:
        """Return all edits, oldest first."""
        rows = self._database.fetch_rows(
            "SELECT id, change, concept, field, value, origin, created, id IN (SELECT edit FROM undone) "
            "FROM edits ORDER BY id"
        )
        with self._database.translate_parse_errors():
            return [
                Edit(
                    edit_id,
                    change,
                    concept,
                    field,
                    _FIELD_ADAPTERS[field].validate_json(field_value),
                    origin,
                    created_at,
                    bool(is_undone),
                )
                for edit_id, change, concept, field, field_value, origin, created_at, is_undone in rows
            ]

    def get_active_edits(self) -> dict[int, FieldValues]:
        """Return, for each concept, the latest value of each field among the edits that are not undone."""
        fields_by_concept: dict[int, FieldValues] = {}
        for edit in self.read_history():
            if not edit.undone:
                fields_by_concept.setdefault(edit.concept, {})[edit.field] = edit.value
        return fields_by_concept

    def add_edits(self, edits: Mapping[int, FieldValues], origin: str) -> int | None:
        """Store `edits` as one change in one transaction. Return the change number, or None if `edits` is empty."""
        rows = [
            (concept, field, _FIELD_ADAPTERS[field].dump_json(field_value).decode(), origin)
            for concept, fields in edits.items()
            for field, field_value in fields.items()
        ]
        if not rows:
            return None
        with self._database.open_transaction() as connection:
            (change,) = connection.execute("SELECT coalesce(max(change), 0) + 1 FROM edits").fetchone()
            connection.executemany(
                "INSERT INTO edits (change, concept, field, value, origin) VALUES (?, ?, ?, ?, ?)",
                [(change, *row) for row in rows],
            )
        return change

    def undo_edits(self, edits: Iterable[Edit]) -> None:
        """Record `edits` as undone."""
        with self._database.open_transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO undone (edit) VALUES (?)", [(edit.id,) for edit in edits])
