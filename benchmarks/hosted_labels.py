"""The request rate of `louvre label` relative to a slow server's limit, and whether its memory use is constant.

    python -m benchmarks.hosted_labels WORKSPACE [--concepts 20480] [--provider gemini]

WORKSPACE supplies the thumbnails, and is not modified: a copy gets a random dictionary and a prototype for each
concept. The server runs on the same cores, and waits a second before each reply.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from interp import Workspace
from interp.workspace.dictionaries import DictionaryRecord
from interp.workspace.store import Store
from sae.dictionary import Dictionary
from tests.support.mock_llm_server import MOCK_API_KEY, MockLlmServer

LATENCY, CONCURRENCY = 1.0, 64


def prepare_workspace(source: Path, path: Path, concept_count: int) -> None:
    store = Store(shutil.copytree(source, path))
    manifest = store.read_manifest()
    prototype_path = next(iter(store.get_dictionary_store(str(manifest.dictionary)).path.glob("prototypes/*.webp")))
    embeddings = np.concatenate([store.get_shard(name).read_embeddings() for name in manifest.shards]).astype(
        np.float32
    )
    directions = np.random.default_rng(0).standard_normal((concept_count, embeddings.shape[1]), dtype=np.float32)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    mean = embeddings.mean(0)
    threshold = np.quantile(directions @ (embeddings - mean).T, 0.99, axis=1).astype(np.float32)
    dictionary = Dictionary(
        encoder=directions,
        encoder_bias=-directions @ mean,
        threshold=threshold,
        decoder=directions,
        decoder_bias=mean,
        space=manifest.space,
    )
    dictionary_store = store.get_dictionary_store(dictionary.id)
    dictionary_store.write_dictionary(dictionary, DictionaryRecord(concepts=concept_count))
    dictionary_store.get_prototype_path(0).parent.mkdir()
    for concept in range(concept_count):
        os.link(prototype_path, dictionary_store.get_prototype_path(concept))
    dictionary_store.prototypes.write(
        pd.DataFrame({"concept": range(concept_count), "decoder": "inversion", "rise_rank": 1})
    )
    Workspace(path).use(dictionary.id)
    Workspace(path).index()


def read_memory_mb(pid: int) -> float:
    return int(subprocess.run(["ps", "-o", "rss=", "-p", str(pid)], capture_output=True).stdout or 0) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--concepts", type=int, default=20_480)
    parser.add_argument("--provider", default="gemini", choices=["gemini", "openai"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, MockLlmServer(latency=LATENCY, record_payloads=False) as server:
        prepare_workspace(options.workspace, path := Path(directory) / "w", options.concepts)
        command = [Path(sys.executable).with_name("louvre"), "label", "-w", path, "--top", "all", "--max-cost", "100"]
        command += [*server.get_cli_flags(options.provider), "--concurrency", str(CONCURRENCY)]
        start, memory = time.monotonic(), {}
        process = subprocess.Popen(
            command, env=os.environ | {"GOOGLE_API_KEY": MOCK_API_KEY, "OPENAI_API_KEY": MOCK_API_KEY}
        )
        while process.poll() is None:
            if 0 < len(server.calls) < options.concepts:
                memory[10 * len(server.calls) // options.concepts] = read_memory_mb(process.pid)
            time.sleep(0.5)
        seconds, ideal_seconds = time.monotonic() - start, len(server.calls) * LATENCY / CONCURRENCY
    print(
        f"{len(server.calls):,} calls in {seconds:.1f} s, start-up included: "
        f"{ideal_seconds / seconds:.1%} of the ideal rate"
    )
    print("MB at each tenth of the job:", *(f"{value:.0f}" for value in memory.values()))


if __name__ == "__main__":
    main()
