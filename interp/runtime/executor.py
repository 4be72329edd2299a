"""Mapping a shard function over work items, in this process or on Ray."""

import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate

from interp.runtime.context import Context
from interp.runtime.local_executor import LocalModels
from interp.runtime.protocols import ModelProvider, ShardFunction, WorkerResources
from sae.errors import UserError


@contextmanager
def map_shards[Item, Result](
    context: Context,
    task_name: str,
    function: ShardFunction[Item, Result],
    shard_inputs: Sequence[Item],
    sizes: Sequence[int],
    resources: WorkerResources,
    batch_size: int = 1,
) -> Iterator[Iterator[Result]]:
    """Yield an iterator over the results of `function`, in the order of `shard_inputs`.

    `sizes` are the items' weights in the progress bar `task_name`. A Ray worker receives `resources`, and `batch_size`
    items per task.
    """
    with context.progress.task(task_name, sum(sizes)) as report_progress:
        reported_count = 0

        def advance_progress(completed_count: int) -> None:
            nonlocal reported_count
            if completed_count > reported_count:
                report_progress(reported_count := completed_count)

        def generate_results() -> Generator[Result]:
            if context.settings.ray:
                try:
                    from interp.runtime.ray_executor import map_on_ray
                except ModuleNotFoundError as error:
                    raise UserError(f"{explain_missing_ray()} Or leave out --ray.") from error
                yield from map_on_ray(context, function, shard_inputs, resources, batch_size)
            else:
                models: ModelProvider = LocalModels(context, advance_progress)
                yield from function(models, shard_inputs)

        def track_progress(shard_results: Iterator[Result]) -> Iterator[Result]:
            for shard_number, (completed_count, shard_result) in enumerate(
                zip(accumulate(sizes), shard_results, strict=True), 1
            ):
                yield shard_result
                if shard_number % batch_size == 0 or shard_number == len(shard_inputs):  # Reporting can cancel the job.
                    advance_progress(completed_count)

        with closing(generate_results()) as shard_results:  # Closing stops the workers if the caller raises.
            yield track_progress(shard_results) if shard_inputs else iter(())


def explain_missing_ray() -> str:
    """Return why Ray cannot be imported on this Python version, and how to install it."""
    if sys.version_info >= (3, 15):
        return "Ray has no build for Python 3.15 or later. Install louvre with its `ray` extra on Python 3.14."
    return "Ray is not installed. Run `pip install 'louvre-interp[ray]'`."
