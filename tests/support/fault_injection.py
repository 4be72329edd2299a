"""Real `louvre` commands that are killed, paused or given a full disk at a chosen step.

A step is any opening for writing, renaming or deleting of a file, or use of SQLite or the FAISS worker. One process
imports the libraries and forks for each command. With LOUVRE_SMALL_DISK naming a small file system of your own, which
must hold pytest's --basetemp, that disk is really filled; otherwise a file size limit simulates it.
"""

import contextlib
import gc
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from interp import Workspace
from interp.workspace.audits import AuditStore
from interp.workspace.scores import ScoreStore

SMALL_DISK = os.environ.get("LOUVRE_SMALL_DISK")


class CommandResult(NamedTuple):
    code: int | None
    """None while the process is paused."""
    steps: list[str]
    errors: str


class CommandRunner:
    """Run commands with a `fault`: "kill", "cut", "full" or "pause".

    "cut" kills the process inside a write after `byte_limit` bytes, and "full" leaves that many bytes of disk. The
    fault is injected at the step whose index is `trigger`, or at the first whose description contains it.
    """

    def __enter__(self):
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.fault_injection"], env=environment, **pipes
        )
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def _send_request(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return CommandResult(*json.loads(self._process.stdout.readline()))

    def run(self, *arguments, fault=None, trigger=0, byte_limit=0):
        api_keys = {name: value for name, value in os.environ.items() if name.endswith("_API_KEY")}
        return self._send_request(
            arguments=list(map(str, arguments)), fault=fault, trigger=trigger, byte_limit=byte_limit, api_keys=api_keys
        )

    def resume(self):
        """Let the paused command end."""
        return self._send_request()


def collect_tables(workspace):
    """Return every table and stored image that `workspace` exposes, by name."""
    reader, status = Workspace(workspace.path).read(), workspace.status()
    actual_tables = {"stages": pd.DataFrame(status.stages), "images": reader.images}
    if image_ids := reader.images.image_id[reader.images.status == "ok"].tolist():
        actual_tables["shards"] = pd.DataFrame(
            [(reader.read_embedding(image_id).tobytes(), reader.read_thumbnail(image_id)) for image_id in image_ids]
        )
    if status.get_stage_state("index") == "done":
        dictionary_store = workspace._create_context().get_dictionary_store()
        actual_tables |= {
            "concepts": reader.concepts,
            "exemplars": reader.exemplars,
            "codes": reader.read_activations(image_ids),
        }
        actual_tables["prototypes"] = pd.DataFrame(
            map(reader.read_prototype, sorted(dictionary_store.get_rendered_concepts()))
        )
        actual_tables["scores"], actual_tables["edits"] = ScoreStore(dictionary_store).read_table(), workspace.edits()
        if status.get_stage_state("profile") == "done":
            actual_tables |= {"profiles": reader.profiles, "deviations": reader.deviations}
        if AuditStore(dictionary_store).has_audit():
            actual_tables["findings"] = reader.findings
    return actual_tables


def assert_tables_equal(actual_tables, expected):
    assert actual_tables.keys() == expected.keys()
    for name, table in expected.items():
        pd.testing.assert_frame_equal(actual_tables[name], table, check_exact=True, obj=name)


def _inject_fault(fault, byte_limit):
    if fault in ("kill", "pause"):
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    elif fault == "full" and SMALL_DISK:
        disk = os.statvfs(SMALL_DISK)
        with Path(SMALL_DISK, "filler").open("wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, disk.f_bavail * disk.f_frsize - byte_limit)
    else:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "cut" else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (byte_limit, byte_limit))


def _run_command(report_fd, arguments, fault, trigger, byte_limit, api_keys):
    from interp.cli.main import main

    watched_directory, step_count = str(Path(arguments[-1]).parent), 0

    def record_step(event, details):
        nonlocal step_count, fault
        if event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if event in ("open", "os.rename", "os.remove", "sqlite3.connect"):
            if not str(details[0]).startswith(watched_directory) or ".locks" in str(details[0]):
                return
        elif event != "subprocess.Popen":
            return
        description = f"{event} {details[0]}"
        os.write(report_fd, f"step {description}\n".encode())
        step_count += 1
        if fault and (trigger in description if isinstance(trigger, str) else step_count > trigger):
            pending_fault, fault = fault, None
            _inject_fault(pending_fault, byte_limit)

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(report_fd, 2)
    os.environ.update(api_keys)
    sys.argv = ["louvre", *arguments]
    sys.addaudithook(record_step)
    try:
        main()
    except SystemExit as exit_error:
        os._exit(exit_error.code or 0)
    finally:
        traceback.print_exc()
        os._exit(99)


def _preload_modules():
    import importlib

    import numpy as np
    import pytest
    from PIL import Image

    from tests.conftest import use_counting_labeller

    class Judge:
        def __init__(self, *_):
            pass

        def extract_features(self, images):
            return np.array([np.asarray(image.convert("RGB")).mean((0, 1)) for image in images])

        def embed_texts(self, texts):
            return np.eye(3)[[len(text) % 3 for text in texts]]

    def decode_flat_colours(decoder, scene, residuals, readout):
        return [Image.new("RGB", (28, 28), tuple(map(int, row[:3] * 99 % 256))) for row in residuals]

    for name in (
        *("sae.backbones", "sae.encoders", "sae.training.trainer", "transformers.models.dinov2.modeling_dinov2"),
        *("interp.cli.main", "interp.pipeline.run", "interp.audit.run", "interp.display.report"),
        *("interp.llm.openai", "steering.inversion.decoder", "steering.prototypes"),
        *("sklearn.manifold", "sklearn.cluster", "pyarrow.dataset"),
        *("interp.pipeline.repair", "interp.pipeline.estimation", "interp.corpus.ingestion", "interp.prototypes"),
        *("interp.dictionaries.training", "interp.exemplars.indexing", "interp.profiles.stage"),
        *("interp.autointerp.labelling", "interp.autointerp.taxonomy.induction"),
    ):
        importlib.import_module(name)
    Image.init()
    patch = pytest.MonkeyPatch()
    use_counting_labeller(patch)
    patch.setattr("interp.autointerp.vlm_features.VlmFeatureExtractor", Judge)
    # These take seconds, and write nothing.
    patch.setattr("interp.display.report.as_svg", lambda chart: "<svg></svg>")
    patch.setattr("steering.inversion.decoder.InversionDecoder.decode", decode_flat_colours)


def _serve_requests():
    _preload_modules()
    gc.freeze()  # Or each child would copy every page in order to collect garbage.
    paused_command = None
    for request in map(json.loads, sys.stdin):
        if request:
            read_fd, report_fd = os.pipe()
            if (pid := os.fork()) == 0:
                _run_command(report_fd, **request)
            os.close(report_fd)
            lines = []
            reader = threading.Thread(target=lines.extend, args=(os.fdopen(read_fd),))
            reader.start()
        else:
            (pid, reader, lines), paused_command = paused_command, None
            os.kill(pid, signal.SIGCONT)
        status = os.waitpid(pid, os.WUNTRACED)[1]
        if os.WIFSTOPPED(status):
            code, paused_command = None, (pid, reader, lines)
        else:
            code = os.waitstatus_to_exitcode(status)
            reader.join()
        if SMALL_DISK:
            Path(SMALL_DISK, "filler").unlink(missing_ok=True)
        steps = [line[5:].strip() for line in lines if line.startswith("step ")]
        errors = "".join(line for line in lines if not line.startswith("step "))
        print(json.dumps([code, steps, errors]), flush=True)
    if paused_command:
        with contextlib.suppress(ProcessLookupError):
            os.kill(paused_command[0], signal.SIGKILL)


if __name__ == "__main__":
    _serve_requests()
