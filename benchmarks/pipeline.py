"""Time every command, its Python call and its page, and write the tables of docs/methods/benchmarks.md. Linux only.

python benchmarks/pipeline.py [small] [large] [scale]    those parts, or all; this is `make bench`
python benchmarks/pipeline.py --first-run [DIR]       a whole default run on a directory, or on the sample

Each part is saved under build/bench/ as it ends. Temporary files go to TMPDIR, and `scale` needs 9 GB of it.
"""

import argparse
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import psutil
from pipeline_steps import SCALE_COMMANDS, STEP_AFTER_PAGES, STEPS
from pipeline_tables import EMBEDDING_COUNTS, IMAGE_COUNTS, RESULTS_DIRECTORY, write_tables

from sae.errors import LouvreError
from tests.support.mock_llm_server import MOCK_API_KEY, MOCK_MODEL, MockLlmServer

LOUVRE_PATH = str(Path(sys.executable).with_name("louvre"))
_failures: list[str] = []


def _call_by_name(name: str, *arguments: object) -> object:
    module, function = name.split(".")
    return getattr(import_module(f"pipeline_{module}"), function)(*arguments)


class SubprocessRunner(ProcessPoolExecutor):
    """Run "module.function" in a worker process.

    This keeps the parent small, since a child's peak memory starts at its parent's.
    """

    def __init__(self) -> None:
        super().__init__(1, get_context("spawn"))

    def __call__(self, name: str, *arguments: object):
        return self.submit(_call_by_name, name, *arguments).result()


def record_failure(step: str, error: object) -> dict[str, float]:
    """Record that `step` failed and return NaN measurements.

    The other steps continue; the table and the exit code report the failure.
    """
    _failures.append(step)
    print(f"{step} failed:\n{error}", file=sys.stderr, flush=True)
    return dict.fromkeys(("seconds", "cpu", "gb"), float("nan"))


def time_command(directory: Path, *arguments: str, show_output: bool = False) -> dict[str, float]:
    """Return a command's wall seconds, CPU seconds and peak memory, including its child processes."""
    start, peak_bytes = time.perf_counter(), 0
    with TemporaryFile("w+") as log, ThreadPoolExecutor(1) as executor:
        process = psutil.Popen(
            [LOUVRE_PATH, *arguments],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=None if show_output else log,
            stderr=log,
        )
        exit_future = executor.submit(os.wait4, process.pid, 0)
        while not wait([exit_future], 0.1).done:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(
                    peak_bytes, sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
                )
        seconds, (_, status, usage) = time.perf_counter() - start, exit_future.result()
        if status:
            log.seek(0)
            return record_failure(f"louvre {' '.join(arguments)}", log.read())
    return {
        "seconds": seconds,
        "cpu": usage.ru_utime + usage.ru_stime,
        "gb": max(peak_bytes, usage.ru_maxrss * 1024) / 1e9,
    }


def print_measurements(name: str, *measurements: dict[str, float] | None) -> None:
    cells = [
        "{seconds:6.2f} s, CPU {cpu:6.2f} s, {gb:.2f} GB".format(**measurement)
        for measurement in measurements
        if measurement
    ]
    print(f"{name:18}", "  | Python ".join(cells), flush=True)


def benchmark_commands(part: str, temporary_directory: Path, seed: int, run_in_worker: SubprocessRunner) -> dict:
    """Time every step. Each Python call runs on a copy of its command's directory, so both do the same work."""
    command_directory, python_directory, image_count = (
        temporary_directory / "command",
        temporary_directory / "python",
        IMAGE_COUNTS[part],
    )
    run_in_worker("inputs.write_images", temporary_directory / "pictures", image_count, seed)
    run_in_worker("inputs.write_images", temporary_directory / "more", image_count // 10, seed + 1)
    run_in_worker("inputs.write_generator", temporary_directory / "model")
    run_in_worker("calls.preload_modules")
    measurements: dict = {"steps": []}
    with MockLlmServer(record_payloads=False) as server:
        hosted_settings = {"provider": "openai", "model": MOCK_MODEL, "base_url": f"{server.url}/v1", "price": [0, 0]}
        (command_directory / "demo").mkdir(parents=True)  # `demo` has no flags for its models.
        lines = [f"{name} = {json.dumps(value)}" for name, value in hosted_settings.items()]
        (command_directory / "demo/louvre.toml").write_text("\n".join(["encoder.layers = [1]", "[label]", *lines]))
        for step in STEPS:
            if step.name == STEP_AFTER_PAGES:
                measurements["pages"] = run_in_worker("calls.measure_pages", command_directory)
            mode = "both" if part == "small" else step.large
            fields = run_in_worker("calls.get_template_fields", command_directory) if "{c" in step.command else {}
            command_result = call_result = None
            if mode == "both" and step.call:
                shutil.copytree(command_directory, python_directory)
                try:
                    call_result = run_in_worker(
                        "calls.time_call", python_directory, step.call.format(**fields), hosted_settings
                    )
                except LouvreError as error:
                    call_result = record_failure(step.call, error)
                shutil.rmtree(python_directory)
            if mode != "nothing":
                command_result = time_command(
                    command_directory, *step.command.format(**hosted_settings, **fields).split()
                )
                print_measurements(step.name, command_result, call_result)
            measurements["steps"].append({"step": step.command, "command": command_result, "call": call_result})
    return measurements


def benchmark_scale(temporary_directory: Path, seed: int, run_in_worker: SubprocessRunner) -> dict:
    measurements = {}
    for row_count in EMBEDDING_COUNTS:
        print(f"{row_count:,} embeddings")
        (directory := temporary_directory / str(row_count)).mkdir()
        run_in_worker("inputs.write_embeddings", directory, row_count, seed)
        steps = {}
        for command, options in SCALE_COMMANDS.items():
            steps[command] = time_command(directory, *command.split(), *options.split())
            print_measurements(command, steps[command])
        disk_bytes = sum(path.stat().st_size for path in (directory / "louvre-workspace").rglob("*"))
        measurements[row_count] = {"steps": steps, "disk": disk_bytes / 1e9}
        shutil.rmtree(directory)
    return {"sizes": measurements}


def run_benchmarks(parts: list[str], seed: int) -> None:
    RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with SubprocessRunner() as run_in_worker:
        if missing_commands := run_in_worker("calls.list_commands") - {step.name for step in STEPS} - {"serve"}:
            sys.exit(f"Add a step to benchmarks/pipeline_steps.py for: {', '.join(sorted(missing_commands))}.")
        for part in parts:
            print(f"{part}, with seed {seed}", flush=True)
            start = time.perf_counter()
            with TemporaryDirectory() as directory_name:
                temporary_directory = Path(directory_name)
                measurements = (
                    benchmark_scale(temporary_directory, seed, run_in_worker)
                    if part == "scale"
                    else benchmark_commands(part, temporary_directory, seed, run_in_worker)
                )
            (RESULTS_DIRECTORY / f"{part}.json").write_text(json.dumps(measurements | {"seed": seed}, indent=1))
            write_tables()
            print(f"{part} took {time.perf_counter() - start:.0f} s", flush=True)


def benchmark_first_run(directory: str) -> None:
    command = ("run", str(Path(directory).resolve())) if directory else ("demo",)
    with TemporaryDirectory() as temporary_directory:
        print_measurements("first run", time_command(Path(temporary_directory), *command, show_output=True))
        print_measurements("second run", time_command(Path(temporary_directory), *command))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="small, large or scale")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="a fresh one by default")
    parser.add_argument("--first-run", nargs="?", const="", metavar="DIR")
    options, parts = parser.parse_args(), [*IMAGE_COUNTS, "scale"]
    if unknown_parts := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown_parts)}")
    os.environ["OPENAI_API_KEY"] = MOCK_API_KEY  # Overrides any real key.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package is compiled.
    if options.first_run is None:
        run_benchmarks(options.parts or parts, options.seed)
    else:
        benchmark_first_run(options.first_run)
    sys.exit(f"Failed: {'; '.join(_failures)}" if _failures else 0)
