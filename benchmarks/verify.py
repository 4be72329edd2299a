"""Time `verify` against a plain read of the same files, and time the check at the start of `run`.

python benchmarks/verify.py WORKSPACE

It works on a copy, which it first upgrades and gives checksums. The files are then in the page cache.
"""

import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from interp import Workspace


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


with TemporaryDirectory() as directory:
    workspace = Workspace(shutil.copytree(sys.argv[1], Path(directory) / "copy"))
    workspace.use(str(workspace.status().dictionary))
    report = workspace.verify()
    files = [path for path in workspace.path.rglob("*") if path.is_file()]
    read_time = min(time_call(lambda: [len(path.read_bytes()) for path in files]) for _ in range(3))
    verify_time, check_time = (
        min(time_call(function) for _ in range(3)) for function in (workspace.verify, workspace.repair)
    )
print(f"{report.files:,} files, {report.bytes / 1e6:,.0f} MB")
print(f"reading {read_time:.3f} s; verifying {verify_time:.3f} s ({report.bytes / verify_time / 1e6:,.0f} MB/s)")
print(f"the check before a run {check_time:.3f} s")
