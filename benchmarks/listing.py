"""What `add` costs apart from embedding: listing, hashing and recording tiny entries, at two sizes and a second time.

python benchmarks/listing.py [--entries 25000 100000] [--layouts zip tar]
"""

import argparse
import io
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from interp import Workspace

LAYOUTS = {"folder": "in", "zip": "in.zip", "tar": "in.tar", "tar.gz": "in.tar.gz", "parquet": "in.parquet"}
LAYOUTS |= {"npy": "in.npy"}


def write_source(path: Path, layout: str, entry_count: int) -> None:
    entries = ((f"{index // 1000:03}/{index:07}.jpg", f"image {index}".encode()) for index in range(entry_count))
    if layout == "folder":
        for name, data in entries:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
    elif layout == "zip":
        with zipfile.ZipFile(path, "w") as zip_archive:
            for name, data in entries:
                zip_archive.writestr(name, data)
    elif layout == "parquet":
        cells = [{"bytes": data, "path": name} for name, data in entries]
        pq.write_table(pa.table({"image": cells}), path, row_group_size=100)
    elif layout == "npy":
        np.save(path, np.random.default_rng(0).standard_normal((entry_count, 64), dtype=np.float32))
    else:
        with tarfile.open(path, "w:gz" if layout == "tar.gz" else "w") as tar_archive:
            for name, data in entries:
                member = tarfile.TarInfo(name)
                member.size = len(data)
                tar_archive.addfile(member, io.BytesIO(data))


def measure_add(path: Path) -> None:
    """Time `add` twice on `path`.

    Run it in a new process to isolate the peak memory. The entries are not images, so embedding is mocked.
    """
    workspace, seconds = Workspace(path.with_name("w")), []
    with patch("interp.corpus.image_ingestor.embed_files", return_value={}):
        for _ in range(2):
            start = time.process_time()
            workspace.add(path, space="x" if path.suffix == ".npy" else None)
            seconds.append(time.process_time() - start)
    print(f"{seconds[0]:8.1f} {seconds[1]:8.1f} {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, nargs="+", default=[25_000, 100_000])
    parser.add_argument("--layouts", nargs="+", default=list(LAYOUTS), choices=list(LAYOUTS))
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure_add(arguments.measure)
        return
    print("layout    entries  first s  again s  peak GB")
    for layout in arguments.layouts:
        for entry_count in arguments.entries:
            with tempfile.TemporaryDirectory() as directory:
                write_source(path := Path(directory) / LAYOUTS[layout], layout, entry_count)
                print(f"{layout:8} {entry_count:8}", end=" ", flush=True)
                subprocess.run([sys.executable, __file__, "--measure", str(path)], check=True)


if __name__ == "__main__":
    main()
