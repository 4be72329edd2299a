"""The image index: exact, half precision, one memory-mapped file per shard, merged at search."""

import subprocess
import sys

import numpy as np
import pytest

from interp import Workspace

SHARD_SIZES, DIM = (70, 3, 90), 24
# Runs in a subprocess, because this process has imported torch.
SEARCH_SCRIPT = """
import json, pathlib, sys
import faiss, numpy as np
from interp.exemplars import faiss_worker
from interp.workspace.store import Store

store, read_index, index_sizes = Store(sys.argv[1]), faiss.read_index, []
def read_and_check_index(path, *flags):
    index = read_index(path, *flags)
    assert index.sa_code_size() == 2 * index.d and index.sq.qtype == faiss.ScalarQuantizer.QT_fp16
    assert sys.platform != "linux" or path in pathlib.Path("/proc/self/maps").read_text(), "not mapped"
    index_sizes.append(index.ntotal)
    return index
faiss.read_index = read_and_check_index
names = store.read_manifest().shards
ids = np.concatenate([store.get_shard(name).read_image_ids() for name in names])
vectors = np.concatenate([store.get_shard(name).read_embeddings() for name in names])
vectors = vectors.astype(np.float16).astype(np.float64)
for query in np.random.default_rng(1).normal(size=(5, vectors.shape[1])).astype(np.float32):
    for by_distance, k in [(True, 1), (True, 80), (False, 10), (False, 1000)]:
        index_sizes.clear()
        result_ids, scores = zip(*faiss_worker.search_images(store, query.tolist(), k, by_distance))
        exact = np.linalg.norm(vectors - query, axis=1) if by_distance else vectors @ query
        order = np.argsort(exact if by_distance else -exact)[:k]
        assert list(result_ids) == ids[order].tolist() and index_sizes == list(names.values())
        np.testing.assert_allclose(scores, exact[order], atol=1e-5)
"""


@pytest.fixture(scope="module")
def indexed_workspace(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("indexed"), np.random.default_rng(0)
    workspace = Workspace(root / "workspace")
    for size in SHARD_SIZES:
        np.save(root / f"{size}.npy", rng.normal(size=(size, DIM)).astype(np.float32))
        workspace.add(root / f"{size}.npy", space="made-up")
    workspace.train(steps=5, concepts=8, k=2)
    workspace.index()
    return workspace


def test_search_over_mapped_shards_equals_float16_brute_force(indexed_workspace):
    process = subprocess.run(
        [sys.executable, "-c", SEARCH_SCRIPT, indexed_workspace.path], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


def test_index_writes_one_float16_file_per_shard(indexed_workspace):
    store = indexed_workspace._store
    assert len(list(indexed_workspace.path.rglob("*.faiss"))) == len(SHARD_SIZES)
    for name, size in store.read_manifest().shards.items():
        shard = store.get_shard(name)
        assert 0 < shard.index_path.stat().st_size - 2 * size * DIM < 128
        np.testing.assert_allclose(shard.read_index_vectors(size, DIM), shard.read_embeddings(), rtol=2**-11, atol=1e-7)
