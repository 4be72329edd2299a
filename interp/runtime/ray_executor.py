"""The Ray driver: a Ray Data pipeline with one row per task, and a worker pool sized to the cluster."""

import pickle
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import ray
import ray.data

from interp.runtime.context import Context
from interp.runtime.local_executor import LocalModels
from interp.runtime.protocols import ShardFunction, WorkerResources
from interp.runtime.ray_connection import connect_to_ray
from interp.runtime.ray_worker import ArrayServer, RayWorker, WorkerModels, get_package_version
from interp.text import format_count
from sae.errors import LouvreError, UserError, summarize_error
from sae.space import Space

MAX_TASK_RETRIES = 3
"""Retries of a task whose worker died. Without a limit, a task that always crashes would be retried forever."""


class WorkerPoolSize(NamedTuple):
    worker_count: int
    cpus_per_worker: int
    gpus_per_worker: int


def compute_pool_size(
    nodes: Sequence[Mapping[str, float]], device: str, thread_count: int, task_count: int
) -> WorkerPoolSize:
    """Return one worker per GPU in `nodes`, or without GPUs as many workers of `thread_count` cores as fit.

    CPU workers use the thread count of a local run: floating-point rounding can depend on it, and prototype
    optimisation amplifies the difference. There are at most `task_count` workers.
    """
    gpu_nodes = [(int(node.get("GPU", 0)), int(node.get("CPU", 0))) for node in nodes if node.get("GPU", 0) >= 1]
    if gpu_nodes and device != "cpu":
        # The cores only decode images, so they are divided among the GPUs.
        return WorkerPoolSize(
            min(task_count, sum(gpu_count for gpu_count, _ in gpu_nodes)),
            min(cores // gpu_count for gpu_count, cores in gpu_nodes),
            1,
        )
    if device.startswith("cuda"):
        raise UserError("This Ray has no GPU. Add a node with one, or use --device auto.")
    cores = [int(node.get("CPU", 0)) for node in nodes]
    if not any(cores):
        raise UserError("This Ray has no CPUs available. Add a node with `ray start --address`.")
    thread_count = min(thread_count, max(cores))
    return WorkerPoolSize(min(task_count, sum(core_count // thread_count for core_count in cores)), thread_count, 0)


def map_on_ray[Item, Result](
    context: Context,
    function: ShardFunction[Item, Result],
    shard_inputs: Sequence[Item],
    resources: WorkerResources,
    batch_size: int,
) -> Iterator[Result]:
    """Yield the results of `function` in `shard_inputs` order, computed on Ray in tasks of `batch_size` items."""
    import torch

    assert context.settings.ray
    space = _resolve_space(context) if WorkerResources.ENCODER in resources else None
    connect_to_ray(context.settings.ray)
    tasks = [shard_inputs[start : start + batch_size] for start in range(0, len(shard_inputs), batch_size)]
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    pool_size = compute_pool_size(nodes, context.settings.device, torch.get_num_threads(), len(tasks))
    worker_hardware = "a GPU" if pool_size.gpus_per_worker else format_count(pool_size.cpus_per_worker, "thread")
    context.progress.say(f"Ray: {format_count(pool_size.worker_count, 'worker')}, with {worker_hardware} each.")
    models = WorkerModels(
        # A worker sees only its assigned GPU, so the device index is dropped.
        context.settings.model_copy(update={"device": context.settings.device.partition(":")[0]}),
        max(1, pool_size.cpus_per_worker),
        space,
        ray.put(LocalModels(context).dictionary) if WorkerResources.DICTIONARY in resources else None,
        _start_array_server() if WorkerResources.ARRAYS in resources else None,
    )
    task_rows = ray.data.from_items([{"items": pickle.dumps(task)} for task in tasks], override_num_blocks=len(tasks))
    task_rows.context.execution_options.preserve_order = True
    task_rows.context.enable_progress_bars = task_rows.context.print_on_execution_start = False
    task_rows.context.execution_no_progress_timeout_s = -1  # A large encoder on a CPU takes hours for one shard.
    # Ray 2.64 drops `max_task_retries` here, and nothing replaces it yet. Hence the cap on its version.
    with warnings.catch_warnings(action="ignore", category=ray.util.annotations.RayDeprecationWarning):
        result_rows = task_rows.map(
            RayWorker,
            fn_constructor_args=(ray.cloudpickle.dumps(function), models, get_package_version()),
            compute=ray.data.ActorPoolStrategy(size=pool_size.worker_count, max_tasks_in_flight_per_actor=1),
            num_cpus=pool_size.cpus_per_worker,
            num_gpus=pool_size.gpus_per_worker,
            max_task_retries=MAX_TASK_RETRIES,
        )
    try:
        for row in result_rows.iter_rows():
            if isinstance(outcome := pickle.loads(row["outcome"]), LouvreError):
                raise outcome
            yield from outcome
    except ray.exceptions.RayTaskError:
        raise  # A bug: keep its traceback.
    except ray.exceptions.RayError as error:
        raise LouvreError(
            f"Ray's workers crashed repeatedly ({summarize_error(error)}). "
            "Check that every node has louvre and enough memory. Run the same command to resume."
        ) from error
    finally:
        if models.array_server:
            ray.kill(models.array_server)


def _resolve_space(context: Context) -> Space:
    """Return the embedding space, loading the encoder on the driver only if the space is unknown or overridden."""
    stored_space = context.store.read_manifest().space
    return (
        stored_space
        if stored_space and stored_space.library and not context.overrides_encoder
        else context.encoder.space
    )


def _start_array_server() -> ray.actor.ActorHandle:
    """Start an `ArrayServer` actor on the driver's node."""
    driver_node_selector = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(
        num_cpus=0, label_selector=driver_node_selector, max_restarts=-1, max_task_retries=MAX_TASK_RETRIES
    )(ArrayServer).remote()
