"""Shard functions on a real local Ray. The module shares one Ray instance, which the driver test kills."""

import ipaddress
import json
import os
import pickle
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

pytest.importorskip("ray", reason="Ray has no build for this Python version")

import ray

from interp import Workspace
from interp.corpus.sample import build_sample
from interp.runtime.executor import map_shards
from interp.runtime.protocols import WorkerResources
from interp.runtime.ray_executor import WorkerPoolSize, compute_pool_size
from interp.runtime.ray_worker import ArrayServer, RayWorker, WorkerModels
from interp.workspace.errors import CorruptFileError
from sae.errors import LouvreError, ModelUnavailableError, UserError

TIMEOUT_SECONDS = 300
NO_RESOURCES = WorkerResources(0)


@pytest.fixture(scope="module")
def ray_head(tmp_path_factory, tiny_encoder):
    directory = tmp_path_factory.mktemp("ray")
    source = build_sample(directory / "source", per_style=21)  # Two shards.
    (source / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    for name in ("plain", "ray"):
        (directory / name).mkdir()
        settings = f"[encoder]\nmodel = '{tiny_encoder}'\nlayers = [2]\n[train]\nsteps = 150\nconcepts = 32\nk = 6\n"
        (directory / name / "louvre.toml").write_text(settings)
    # Ray's sockets need a shorter path than pytest's temporary directories have.
    with tempfile.TemporaryDirectory() as ray_directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", ray_directory)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2, "GPU": 0}')
        # Under parallel tests, Ray's low worker priority and memory monitor would starve or kill its workers.
        patch.setenv("RAY_worker_niceness", "0")
        patch.setenv("RAY_memory_monitor_refresh_ms", "0")
        patch.setenv("RAY_enable_worker_prestart", "0")  # Each idle worker takes seconds to start.
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr("torch.get_num_threads", lambda: 1)
        with (
            (directory / "stderr").open("w") as stderr,
            subprocess.Popen(
                [sys.executable, "-m", "tests.support.ray_driver", directory, source],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            ) as process,
        ):
            try:
                output = ""
                while not (line := process.stdout.readline()).startswith("address"):
                    assert line, (directory / "stderr").read_text()
                    output += line
                yield SimpleNamespace(directory=directory, process=process, stdout=output, address=line.split()[1])
            finally:
                ray.shutdown()
                process.kill()


def map_on_head_node(ray_head, function, items, resources=NO_RESOURCES):
    context = Workspace(ray_head.directory / "ray", ray=ray_head.address)._create_context()
    with map_shards(context, "Testing", function, items, [1] * len(items), resources) as results:
        return list(results)


def read_matching_files(directory, *patterns):
    return {path.relative_to(directory): path.read_bytes() for pattern in patterns for path in directory.rglob(pattern)}


def test_ray_run_with_worker_crash_equals_local_run(ray_head):
    local_workspace, ray_workspace = (Workspace(ray_head.directory / name) for name in ("plain", "ray"))
    assert (ray_head.directory / "killed").exists()
    shards = [
        list(json.loads((workspace.path / "louvre.json").read_text())["shards"])
        for workspace in (local_workspace, ray_workspace)
    ]
    assert shards[0] == shards[1] and len(shards[0]) == 2
    # The weights' hash is in these paths. Their own file lists its metadata in no fixed order.
    files = [
        read_matching_files(workspace.path, "*.npy", "codes/*.safetensors", "*.webp", "*.faiss")
        for workspace in (local_workspace, ray_workspace)
    ]
    assert files[0].keys() == files[1].keys() and sum(path.suffix == ".webp" for path in files[0]) == 19
    assert [path for path in files[0] if files[0][path] != files[1][path]] == []
    for table in ("images", "concepts", "exemplars", "profiles"):
        pd.testing.assert_frame_equal(getattr(ray_workspace.read(), table), getattr(local_workspace.read(), table))


def test_ray_run_uses_one_session_and_prints_no_ray_logs(ray_head):
    assert {stage["state"] for stage in json.loads(ray_head.stdout)["stages"]} == {"done"}
    stderr = (ray_head.directory / "stderr").read_text()
    assert stderr.count("Ray: 1 worker, with 1 thread each.") == 3
    assert "Traceback" not in stderr and "raylet" not in stderr
    assert len(list(Path(os.environ["RAY_TMPDIR"]).glob("ray/session_2*"))) == 1


def test_local_ray_binds_loopback_only_and_starts_no_dashboard(ray_head):
    process_tree = [
        psutil.Process(ray_head.process.pid),
        *psutil.Process(ray_head.process.pid).children(recursive=True),
    ]
    ip_addresses, scripts = [], set()
    for process in process_tree:
        with suppress(psutil.Error):  # Workers of the last stage are ending.
            ip_addresses += [
                endpoint.ip
                for connection in process.net_connections()
                for endpoint in (connection.laddr, connection.raddr)
                if endpoint
            ]
            scripts |= {Path(argument).name for argument in process.cmdline()}
    assert ip_addresses and all(
        ipaddress.ip_address(endpoint.removeprefix("::ffff:")).is_loopback for endpoint in ip_addresses
    ), set(ip_addresses)
    assert "raylet" in scripts and "dashboard.py" not in scripts


def test_index_with_ray_address_equals_local_codes(ray_head, louvre, tmp_path):
    directory = shutil.copytree(ray_head.directory / "plain", tmp_path / "copy")
    next(directory.rglob("codes/*")).unlink()
    exit_code, stdout, stderr = louvre("index", "-w", directory, "--ray-address", ray_head.address, "--json")
    assert exit_code == 0 and "Ray: 1 worker" in stderr and json.loads(stdout)["details"]["encoded"] in (18, 255)
    assert read_matching_files(directory, "*.safetensors") == read_matching_files(
        ray_head.directory / "plain", "*.safetensors"
    )


def test_map_shards_preserves_order_and_loads_model_once_per_worker(ray_head, tmp_path):
    def delay_first_item(models, items):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while items == [0] and not (tmp_path / "2").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        (tmp_path / str(items[0])).touch()
        yield items[0], models.get_or_load_model("model", lambda: secrets.token_hex())

    item_order, model_tokens = zip(*map_on_head_node(ray_head, delay_first_item, [0, 1, 2]), strict=True)
    assert item_order == (0, 1, 2) and model_tokens[0] != model_tokens[1] == model_tokens[2]


def test_map_shards_with_worker_error_raises_one_line_without_retry(ray_head, tmp_path):
    def require_missing_file(models, items):
        (tmp_path / secrets.token_hex()).touch()
        models.require_files([str(tmp_path / "unmounted.zip")])

    with pytest.raises(UserError, match=r"^On the Ray worker at .*unmounted.zip cannot be read. Every node .*paths.$"):
        map_on_head_node(ray_head, require_missing_file, [0])
    assert len(list(tmp_path.iterdir())) == 1


def test_map_shards_with_repeated_crash_raises_after_max_retries(ray_head, tmp_path, monkeypatch):
    def kill_worker(models, items):
        (tmp_path / secrets.token_hex()).touch()
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr("interp.runtime.ray_executor.MAX_TASK_RETRIES", 1)
    with pytest.raises(LouvreError, match=r"^Ray's workers crashed repeatedly .* Run the same command to resume\.$"):
        map_on_head_node(ray_head, kill_worker, [0])
    assert len(list(tmp_path.iterdir())) <= 2


def test_connect_with_existing_connection_reuses_it(ray_head, monkeypatch):
    from interp.runtime import ray_connection

    ray_connection.connect_to_ray(ray_head.address)
    monkeypatch.setattr(ray_connection, "_address_by_session", {})  # As if `ray.init` had been called elsewhere.
    job_id = ray.get_runtime_context().get_job_id()
    monkeypatch.setattr(ray, "init", lambda *arguments, **options: pytest.fail("It connected again."))
    ray_connection.connect_to_ray("local")
    assert ray.get_runtime_context().get_job_id() == job_id


def test_killed_driver_leaves_no_ray_process(ray_head):
    ray.shutdown()
    process_tree = psutil.Process(ray_head.process.pid).children(recursive=True)
    agents = []
    for process in process_tree:
        with suppress(psutil.Error):
            if "agent" in " ".join(process.cmdline()[:3]).lower():
                agents.append(process)
    assert len(agents) == 2
    ray_head.process.kill()

    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    # Without cleanup, the agents run for 60 seconds. The other processes need CPU time to exit.
    for processes, timeout in ((agents, 45), (process_tree, TIMEOUT_SECONDS)):
        deadline = time.monotonic() + timeout
        while (surviving_processes := list(filter(is_running, processes))) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert not surviving_processes


def test_worker_encoder_uses_stored_precision_and_rejects_other_weights(finished_workspace, tmp_path):
    context = finished_workspace._create_context()
    stored_space = context.store.read_manifest().space

    def load_encoder(**changes):
        return WorkerModels(
            context.settings, torch.get_num_threads(), replace(stored_space, **changes), None, None
        ).encoder

    for precision in ("float32", "bfloat16"):
        assert load_encoder(precision=precision).space.precision == precision
    with pytest.raises(UserError, match="has other weights than this workspace was created with"):
        load_encoder(weights="0" * 64)
    with pytest.raises(ModelUnavailableError, match="has no weights"):
        load_encoder(model=str(tmp_path))


def test_array_server_with_corrupt_shard_returns_error(tmp_path):
    (tmp_path / "cut.npy").write_bytes(b"\x93NUMPY")
    error = ArrayServer().read(tmp_path / "cut.npy")
    assert isinstance(error, CorruptFileError) and "cut.npy is damaged" in str(error)


def test_worker_with_version_mismatch_returns_error():
    error = pickle.loads(RayWorker(b"", None, "0.0.0")({"items": b""})["outcome"])
    assert isinstance(error, UserError) and "not 0.0.0. Install the same version." in str(error)


@pytest.mark.parametrize(
    ("nodes", "device", "task_count", "expected"),
    [
        ([{"CPU": 16}, {"CPU": 6}, {}], "auto", 99, WorkerPoolSize(5, 4, 0)),
        ([{"CPU": 2}], "auto", 99, WorkerPoolSize(1, 2, 0)),
        ([{"CPU": 64}], "auto", 3, WorkerPoolSize(3, 4, 0)),
        ([{"CPU": 8}, {"CPU": 32, "GPU": 4}, {"CPU": 6, "GPU": 1}], "auto", 99, WorkerPoolSize(5, 6, 1)),
        ([{"CPU": 8, "GPU": 2}], "cuda:1", 99, WorkerPoolSize(2, 4, 1)),
        ([{"CPU": 8, "GPU": 2}], "cpu", 99, WorkerPoolSize(2, 4, 0)),
    ],
)
def test_pool_size_assigns_one_gpu_or_local_thread_count(nodes, device, task_count, expected):
    assert compute_pool_size(nodes, device, 4, task_count) == expected


@pytest.mark.parametrize(
    ("nodes", "device", "expected_message"), [([{"CPU": 8}], "cuda", "no GPU"), ([{}], "auto", "no CPUs")]
)
def test_pool_size_without_required_hardware_raises(nodes, device, expected_message):
    with pytest.raises(UserError, match=expected_message):
        compute_pool_size(nodes, device, 4, 9)


def test_concepts_per_task_is_multiple_of_decoder_batch_sizes():
    from interp.prototypes import _CONCEPTS_PER_TASK
    from steering.inversion.decoder import InversionDecoder
    from steering.kandinsky_sampler import CUDA_BATCH_SIZE

    assert _CONCEPTS_PER_TASK % np.lcm(InversionDecoder.batch_size, CUDA_BATCH_SIZE) == 0


@pytest.fixture
def unindexed_workspace_path(workspace_copy):
    ray.shutdown()
    shutil.rmtree(next(workspace_copy.path.rglob("codes")))
    return workspace_copy.path


@pytest.mark.parametrize("address", ["ray://127.0.0.1:10001", "127.0.0.1", ":6379", "127.0.0.1:99999"])
def test_malformed_ray_address_exits_with_usage_error(unindexed_workspace_path, louvre, address):
    exit_code, _, stderr = louvre("index", "-w", unindexed_workspace_path, "--ray-address", address)
    assert exit_code == 2 and stderr.startswith(f"louvre: --ray-address takes HOST:PORT or auto, not '{address}'.")


def test_unreachable_ray_address_prints_one_line_error(unindexed_workspace_path, louvre):
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved_socket.getsockname()[1]}"
        exit_code, _, stderr = louvre("index", "-w", unindexed_workspace_path, "--ray-address", address)
    assert (
        exit_code == 1
        and stderr.startswith(f"louvre: Could not join a Ray cluster at {address}")
        and stderr.count("\n") == 1
    )
