"""The sampling loop of `generate` and the monitor: skip finished images, save each new PNG, and record failures."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from pathlib import Path

import pandas as pd

from interp.generation.output_directory import list_png_names
from interp.workspace.atomic_files import write_file_atomically
from sae.errors import LouvreError
from steering.sampling import ERROR, REFUSED, Request, SampleResult

type SampleFunction = Callable[[Sequence[Request]], Iterable[SampleResult]]
"""Returns one sample for each request, in order."""

MAX_CONSECUTIVE_FAILURES = 8


def select_pending_rows(rows: pd.DataFrame, directory: Path, failures: Mapping[str, str]) -> pd.DataFrame:
    """Return the `rows` whose `path` is not in `directory`: first the untried ones, then those that raised an error.

    `failures` maps a `path` to its earlier failure. Only errors are retried, because they may depend on the machine.
    Any other failure, such as a refusal, would recur with the same seed.
    """
    earlier_failures = rows["path"].map(failures).astype("str")
    candidate_rows = pd.concat([rows[earlier_failures.isna()], rows[earlier_failures.str.startswith(ERROR)]])
    return candidate_rows[~candidate_rows["path"].isin(list_png_names(directory))]


def sample_to_directory(
    sample_function: SampleFunction,
    rows: pd.DataFrame,
    directory: Path,
    failures: MutableMapping[str, str],
    report_progress: Callable[[int], None],
    *,
    on_failure: Callable[[], None] | None = None,
    max_consecutive_failures: int | None = MAX_CONSECUTIVE_FAILURES,
    png_options: Mapping[str, int] | None = None,
) -> None:
    """Sample each row's `prompt` and `seed`, and save the image atomically as the row's `path` in `directory`.

    `failures` maps a `path` to its failure. It is updated in place, and `on_failure` is called after each failure.
    `LouvreError` is raised at `max_consecutive_failures`, unless that is None. Refusals and failed retries do not
    count toward the limit. `png_options` are keywords of Pillow's PNG encoder.
    """
    samples = sample_function(list(map(Request, rows["prompt"], rows["seed"], strict=True)))
    consecutive_failures = 0
    for completed_count, (file_name, sample) in enumerate(zip(rows["path"], samples, strict=True), 1):
        if sample.image:
            with write_file_atomically(directory / file_name) as temporary_path:
                sample.image.save(temporary_path, "PNG", **(png_options or {}))
            failures.pop(file_name, None)
            consecutive_failures = 0
        else:
            if sample.failure != REFUSED and file_name not in failures:
                consecutive_failures += 1
            failures[file_name] = str(sample.failure)
            if on_failure:
                on_failure()
            if consecutive_failures == max_consecutive_failures:
                raise make_sampling_error(f"{consecutive_failures} images in a row failed", failures[file_name])
        report_progress(completed_count)


def make_sampling_error(summary: str, failure: str) -> LouvreError:
    """Return an error with `summary`, the last `failure`, and a hint that suits that kind of failure."""
    if failure.startswith(ERROR):
        return LouvreError(f"{summary} ({failure}). Fix that error and run the command again.")
    return LouvreError(f"{summary} ({failure}). Try --precision float32, or other settings.")
