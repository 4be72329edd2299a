"""The client of the FAISS worker. FAISS and torch each load an OpenMP runtime, and together they abort on macOS."""

import json
import subprocess
import sys
from typing import Any

from interp.workspace.store import Store
from sae.errors import LouvreError

USER_ERROR_EXIT_CODE = 10
"""The exit code of a worker whose last line on stderr is a user-facing error message."""


def call_faiss_worker(store: Store, task: str, **arguments: Any) -> Any:
    """Run `task` ("index" or "search") with `arguments` in a subprocess, and return its JSON result."""
    # -P: a directory named `interp` in the working directory must not shadow this package.
    process = subprocess.run(
        [sys.executable, "-P", "-m", "interp.exemplars.faiss_worker"],
        input=json.dumps({"root": str(store.root), "task": task, "arguments": arguments}),
        capture_output=True,
        text=True,
    )
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        raise LouvreError(cause if process.returncode == USER_ERROR_EXIT_CODE else f"The FAISS worker failed: {cause}")
    return json.loads(process.stdout)
