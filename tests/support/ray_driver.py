"""`python -m tests.support.ray_driver DIRECTORY SOURCE`: run locally, then on a local Ray with one worker crash.

It then prints the Ray address, and serves as the head node for other tests until it is killed.
"""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import ray

from interp import Workspace
from interp.cli.main import main
from interp.runtime import ray_executor
from tests.conftest import use_counting_labeller

TOP_CONCEPT_COUNT = 18
"""Enough concepts for two render tasks."""


def wrap_with_single_crash(function, marker_path):
    """Wrap `function` so that the first worker to finish a task is killed before it returns the results."""

    def run_then_crash(models, items):
        results = list(function(models, items))
        with suppress(FileExistsError):
            marker_path.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return results

    return run_then_crash


def run_locally_and_on_ray(directory, source):
    monkeypatch, original_map = pytest.MonkeyPatch(), ray_executor.map_on_ray

    def map_with_crash(context, function, *arguments):
        is_embedding = function.__module__ == "interp.corpus.embedding"
        return original_map(
            context, wrap_with_single_crash(function, directory / "killed") if is_embedding else function, *arguments
        )

    use_counting_labeller(monkeypatch)
    Workspace(directory / "plain").run(source, top=TOP_CONCEPT_COUNT)
    monkeypatch.setattr(ray_executor, "map_on_ray", map_with_crash)
    # Each further worker would spend seconds on imports. Other tests use two.
    monkeypatch.setattr(ray_executor, "compute_pool_size", lambda *arguments: ray_executor.WorkerPoolSize(1, 1, 0))
    sys.argv = [
        "louvre",
        "run",
        source,
        "-w",
        str(directory / "ray"),
        "--top",
        str(TOP_CONCEPT_COUNT),
        "--ray",
        "--json",
    ]
    try:
        main()
    except SystemExit as exit_error:
        if exit_error.code:
            raise


if __name__ == "__main__":
    run_locally_and_on_ray(Path(sys.argv[1]), sys.argv[2])
    print("address", ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
