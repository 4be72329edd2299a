"""A cache of the local vision-language model's feature vector for each image. The file is safe to delete."""

from interp.workspace.sqlite import Database
from interp.workspace.store import Store

FEATURE_CACHE_FILE = "readings.sqlite"
_SCHEMA = "CREATE TABLE readings (key TEXT PRIMARY KEY, vector BLOB NOT NULL)"


class FeatureCache:
    """A persistent mapping from a hash of model and image to the bytes of a feature vector."""

    def __init__(self, store: Store) -> None:
        self._database = Database(store.root / FEATURE_CACHE_FILE, _SCHEMA)

    def get(self, key: str, /) -> bytes | None:
        rows = self._database.fetch_rows("SELECT vector FROM readings WHERE key = ?", key)
        return rows[0][0] if rows else None

    def __setitem__(self, key: str, vector: bytes, /) -> None:
        with self._database.open_transaction() as connection:
            connection.execute("INSERT OR IGNORE INTO readings VALUES (?, ?)", (key, vector))
