"""The SQLite store of a dictionary's induced taxonomies (trees). At most one is active, and none is ever deleted."""

from collections.abc import Mapping
from typing import NamedTuple

from pydantic import TypeAdapter

from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.sqlite import Database

LEXICON = "lexicon"

_SCHEMA = """
CREATE TABLE IF NOT EXISTS trees (
    id INTEGER PRIMARY KEY,
    source TEXT NOT NULL,
    seeded INTEGER NOT NULL,
    categories TEXT NOT NULL,
    created TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
CREATE TABLE IF NOT EXISTS placements (
    tree INTEGER NOT NULL REFERENCES trees,
    name TEXT NOT NULL,
    description TEXT NOT NULL,
    category TEXT,
    subcategory TEXT,
    synonym_of TEXT,
    PRIMARY KEY (tree, name, description)
);
CREATE TABLE IF NOT EXISTS choices (
    id INTEGER PRIMARY KEY,
    tree INTEGER REFERENCES trees,
    created TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
"""


class Category(NamedTuple):
    id: str
    name: str
    aesthetic: bool | None
    """Whether its concepts describe appearance rather than subject. None only for a user-created category."""
    subcategories: tuple[str, ...] = ()


class LabelText(NamedTuple):
    """The key by which a tree classifies a label. Concepts with the same name and description share a placement."""

    name: str
    description: str = ""


class Placement(NamedTuple):
    """A label's category and subcategory in a tree, and the name that it was merged into."""

    category: str | None = None
    """None for a label that the model processed and left unassigned."""
    subcategory: str | None = None
    synonym_of: str | None = None


class TaxonomyTree(NamedTuple):
    id: int
    source: str
    """Provider and model."""
    seeded: bool
    """Whether it started from the paper's seven categories."""
    categories: tuple[Category, ...]
    finished: bool
    """Whether it has ever been the active tree."""


_CATEGORIES_ADAPTER = TypeAdapter(tuple[Category, ...])


class TaxonomyStore:
    """The trees of one dictionary."""

    def __init__(self, dictionary_store: DictionaryStore) -> None:
        self._database = Database(dictionary_store.path / "trees.sqlite", _SCHEMA)

    def list_trees(self) -> list[TaxonomyTree]:
        """Return all trees, oldest first."""
        rows = self._database.fetch_rows(
            "SELECT id, source, seeded, categories, id IN (SELECT tree FROM choices) FROM trees ORDER BY id"
        )
        with self._database.translate_parse_errors():
            return [
                TaxonomyTree(
                    tree_id, source, bool(seeded), _CATEGORIES_ADAPTER.validate_json(categories), bool(finished)
                )
                for tree_id, source, seeded, categories, finished in rows
            ]

    def get_active_tree(self) -> TaxonomyTree | None:
        """Return the active tree, or None if the labels' own categories apply."""
        latest_choice = self._database.fetch_rows("SELECT tree FROM choices ORDER BY id DESC LIMIT 1")
        return next((tree for tree in self.list_trees() if (tree.id,) in latest_choice), None)

    def get_placements(self, tree: TaxonomyTree) -> dict[LabelText, Placement]:
        rows = self._database.fetch_rows(
            "SELECT name, description, category, subcategory, synonym_of FROM placements WHERE tree = ? ORDER BY rowid",
            tree.id,
        )
        return {LabelText(*row[:2]): Placement(*row[2:]) for row in rows}

    def create_tree(self, source: str, seeded: bool, categories: tuple[Category, ...]) -> TaxonomyTree:
        """Store and return a new tree. It has no effect on readers until it is passed to `set_active_tree`."""
        with self._database.open_transaction() as connection:
            (tree_id,) = connection.execute(
                "INSERT INTO trees (source, seeded, categories) VALUES (?, ?, ?) RETURNING id",
                (source, seeded, _CATEGORIES_ADAPTER.dump_json(categories).decode()),
            ).fetchone()
        return TaxonomyTree(tree_id, source, seeded, categories, finished=False)

    def add_placements(self, tree: TaxonomyTree, placements: Mapping[LabelText, Placement]) -> None:
        """Add `placements` to `tree`. A label that already has a placement keeps it."""
        rows = [(tree.id, *label_text, *placement) for label_text, placement in placements.items()]
        with self._database.open_transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO placements VALUES (?, ?, ?, ?, ?, ?)", rows)

    def set_active_tree(self, tree: TaxonomyTree | None) -> None:
        """Activate `tree`. None activates the labels' own categories."""
        with self._database.open_transaction() as connection:
            connection.execute("INSERT INTO choices (tree) VALUES (?)", (tree and tree.id,))
