"""CPU time to read a catalog in each format at two sizes, and to read an image's generation metadata."""

import argparse
import hashlib
import io
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from interp.corpus.catalog import read_catalog
from interp.corpus.metadata.generation_parameters import parse_generation_parameters
from interp.tabular.tables import write_table


def measure_cpu_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    start = time.process_time()
    for _ in range(repeats):
        function()
    return (time.process_time() - start) / repeats


def build_catalog(row_count: int) -> pd.DataFrame:
    seeds = pd.Series(range(row_count))
    names, groups = seeds.astype("str"), "model-" + (seeds % 26).astype("str")
    return pd.DataFrame(
        {
            "path": groups + "/" + names + ".png",
            "kind": "generated",
            "group": groups,
            "release_date": "2024-08",
            "prompt_id": names.str.zfill(7),
            "prompt": "boots, on a doormat, number " + names,
            "seed": seeds,
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="xlsx gets a twentieth: it is slow to write")
    requested_rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as directory:
        for suffix, max_rows in (
            (".csv", requested_rows),
            (".jsonl", requested_rows),
            (".parquet", requested_rows),
            (".xlsx", requested_rows // 20),
        ):
            for row_count in (max_rows // 10, max_rows):
                path = Path(directory, f"catalog{suffix}")
                write_table(build_catalog(row_count), path)
                print(f"{suffix:9}{row_count:>10,} rows {measure_cpu_seconds(partial(read_catalog, path)):6.2f} s")
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1000, 1500, 3), dtype=np.uint8))
    for image_format in ("JPEG", "PNG", "WEBP"):
        noise.save(file := io.BytesIO(), image_format)
        data = file.getvalue()
        metadata_seconds, hash_seconds = (
            measure_cpu_seconds(partial(function, data), 50)
            for function in (parse_generation_parameters, hashlib.sha256)
        )
        print(
            f"{image_format:5}{len(data) / 1e6:4.1f} MB: metadata {metadata_seconds * 1e3:.3f} ms, "
            f"hashing {hash_seconds * 1e3:.3f} ms"
        )


if __name__ == "__main__":
    main()
