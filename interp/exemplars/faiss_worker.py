"""The subprocess that does all FAISS work, and never imports torch. It reads a JSON request and writes a JSON reply."""

import json
import sys
from collections.abc import Callable, Iterable
from typing import Any

import faiss
import numpy as np
import pandas as pd
from scipy import sparse

from interp.corpus.records import iter_live_shards
from interp.exemplars.faiss_client import USER_ERROR_EXIT_CODE
from interp.workspace.atomic_files import write_bytes
from interp.workspace.errors import translate_read_errors
from interp.workspace.manifest import Manifest
from interp.workspace.shards import Shard
from interp.workspace.store import Store
from sae.errors import LouvreError

EXEMPLARS_PER_CONCEPT = 48
_HEAP_BATCH_SIZE = 32


def find_top_images(shards: Iterable[sparse.csr_array], concept_count: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each concept's `k` largest codes, and their row indices across `shards`, padded with row -1."""
    heap = faiss.ResultHeap(concept_count, k, keep_max=True)
    offset = 0
    for codes in shards:
        columns = codes.tocsc()
        starts, ends = columns.indptr[:-1], columns.indptr[1:]
        # The heap takes dense blocks. Passing only concepts with remaining codes minimises the padding.
        for batch_start in range(0, int((ends - starts).max()), _HEAP_BATCH_SIZE):
            concepts = np.flatnonzero(starts + batch_start < ends)
            indices = starts[concepts, None] + batch_start + np.arange(_HEAP_BATCH_SIZE)
            activations = np.where(indices < ends[concepts, None], columns.data.take(indices, mode="clip"), -np.inf)
            heap.add_result_subset(
                concepts, activations, columns.indices.take(indices, mode="clip").astype(np.int64) + offset
            )
        offset += codes.shape[0]
    heap.finalize()
    return heap.D, heap.I


def build_indexes(store: Store, dictionary: str, manifest: dict[str, Any]) -> None:
    """Write the missing image indexes, and the dictionary's exemplars."""
    snapshot, dictionary_store = Manifest.model_validate(manifest), store.get_dictionary_store(dictionary)
    # A worker outlives a killed parent, so it acquires its own lock.
    with store.lock_artefact("faiss", wait=True):
        active_shards = list(iter_live_shards(store, snapshot))
        for shard, _, _ in active_shards:
            if not shard.index_path.exists():
                embeddings = shard.read_embeddings().astype(np.float32)
                faiss_index = faiss.index_factory(embeddings.shape[1], "SQfp16", faiss.METRIC_INNER_PRODUCT)
                faiss_index.add(embeddings)
                write_bytes(shard.index_path, faiss.serialize_index(faiss_index).tobytes())
        codes = (dictionary_store.read_codes(shard.name)[0][rows] for shard, _, rows in active_shards)
        activations, rows = find_top_images(codes, dictionary_store.record.concepts, EXEMPLARS_PER_CONCEPT)
        concepts, ranks = np.nonzero(rows >= 0)
        image_ids = pd.concat([shard_ids for _, shard_ids, _ in active_shards]).array[rows[concepts, ranks]]
        table = {
            "concept": concepts,
            "rank": ranks + 1,
            "image_id": image_ids,
            "activation": activations[concepts, ranks],
        }
        dictionary_store.exemplars.write(pd.DataFrame(table), snapshot.content_hash)


def search_images(
    store: Store,
    vector: list[float],
    k: int,
    by_distance: bool,
    active_shards: Iterable[tuple[Shard, pd.Series, np.ndarray]] | None = None,
) -> list[tuple[str, float]]:
    """Return (image id, score) for the `k` images nearest to `vector`, or with the largest inner product.

    The score is the distance if `by_distance`, else the inner product. Repeated searches can pass a cached list of the
    live shards as `active_shards`.
    """
    query = np.array([vector], np.float32)
    hits: list[tuple[str, float]] = []
    for shard, shard_ids, rows in active_shards or iter_live_shards(store, store.read_manifest()):
        if shard_ids.empty:
            continue
        with translate_read_errors(shard.index_path):
            faiss_index = faiss.read_index(str(shard.index_path), faiss.IO_FLAG_MMAP_IFC)
        faiss_index.metric_type = faiss.METRIC_L2 if by_distance else faiss.METRIC_INNER_PRODUCT
        selector, parameters = faiss.IDSelectorBatch(rows), faiss.SearchParameters()
        parameters.sel = selector
        scores, result_rows = faiss_index.search(query, min(k, len(rows)), params=parameters)
        scores = np.sqrt(scores) if by_distance else scores
        hits += zip(shard_ids.iloc[np.searchsorted(rows, result_rows[0])], scores[0].tolist(), strict=True)
    return sorted(hits, key=lambda hit: hit[1], reverse=not by_distance)[:k]


_TASKS: dict[str, Callable[..., Any]] = {"index": build_indexes, "search": search_images}

if __name__ == "__main__":
    request = json.load(sys.stdin)
    try:
        json.dump(_TASKS[request["task"]](Store(request["root"]), **request["arguments"]), sys.stdout)
    except LouvreError as error:
        print(error, file=sys.stderr)
        sys.exit(USER_ERROR_EXIT_CODE)
