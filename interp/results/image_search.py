"""Repeated nearest-neighbour queries in one process. This module imports FAISS, so never import it beside torch."""

from functools import lru_cache

import numpy as np
import pandas as pd

from interp.corpus.records import iter_live_shards
from interp.exemplars.faiss_worker import search_images
from interp.workspace.shards import Shard
from interp.workspace.store import Store


@lru_cache(maxsize=1)
def _load_live_shards(workspace_path: str, contents_hash: str) -> list[tuple[Shard, pd.Series, np.ndarray]]:
    """Return the live shards, cached by `contents_hash`: reading a million ids takes far longer than a search."""
    store = Store(workspace_path)
    return list(iter_live_shards(store, store.read_manifest()))


def find_nearest_images(workspace_path: str, vector: list[float], limit: int) -> list[tuple[str, float]]:
    """Return the ids and distances of the `limit` images nearest to `vector`, the nearest first."""
    store = Store(workspace_path)
    shards = _load_live_shards(workspace_path, store.read_manifest().content_hash)
    return search_images(store, vector, limit, by_distance=True, active_shards=shards)
