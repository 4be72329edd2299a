"""Storing, reading and exporting a run's results. This module does not import torch."""

import json
from pathlib import Path

import pandas as pd

from interp.figures.audit_marks import Chart
from interp.monitoring.charts import build_overview_chart, render_chart
from interp.monitoring.run_tables import RunTables
from interp.runtime.context import Context
from interp.workspace.atomic_files import write_bytes
from interp.workspace.monitor_runs import MonitorResultFiles, MonitorRunStore, SampleSet, list_runs
from interp.workspace.outputs import protect_outputs
from interp.workspace.store import Store
from sae.errors import UserError


class MonitoredRun(RunTables):
    """The tables of a run, with methods that plot them."""

    def build_figure(self) -> Chart:
        """Return all charts as one. `save_plot` renders it."""
        return build_overview_chart(self)

    def save_plot(self, path: str | Path, *, force: bool = False) -> None:
        """Write all charts to `path`, a .svg, .png or .pdf file. `force` replaces a user's file."""
        path = Path(path).expanduser()
        with protect_outputs([path], force=force):
            write_bytes(path, render_chart(self.build_figure(), check_plot_path(path)))

    def _repr_svg_(self) -> str:
        return render_chart(self.build_figure(), ".svg").decode()


def check_plot_path(path: Path) -> str:
    """Return the lower-case suffix of `path`, raising `UserError` unless it is .svg, .png or .pdf."""
    if path.suffix.lower() not in (".svg", ".png", ".pdf") or path.is_dir():
        raise UserError(f"Cannot plot to {path}. Give -o a file name ending in .svg, .png or .pdf.")
    return path.suffix.lower()


def store_results(result_store: MonitorResultFiles, run: MonitoredRun) -> None:
    result_store.checkpoints.write(run.checkpoints)
    result_store.concepts.write(run.concepts)
    run.save_plot(result_store.plot_path, force=True)
    write_bytes(result_store.summary_path, json.dumps(run.summary, indent=1).encode())


def list_measured_runs(context: Context) -> list[str]:
    """Return the names of the runs measured with the selected dictionary, latest first."""
    store, dictionary_store = context.store, context.find_dictionary_store()
    return [
        run.name
        for run in list_runs(store)
        if dictionary_store and MonitorRunStore(store, run.name).get_result_files(dictionary_store.id).exists()
    ]


def read_run(context: Context, name: str | None) -> MonitoredRun:
    """Return the stored results of the run `name`, or of the latest run if `name` is None."""
    run_names = list_measured_runs(context)
    if not run_names:
        raise UserError("This dictionary has measured no checkpoints yet. Run `louvre monitor CHECKPOINTS`.")
    if name is not None and name not in run_names:
        raise UserError(f"This dictionary has measured no run called {name!r}. Choose from {', '.join(run_names)}.")
    name = name or run_names[0]
    result_store = MonitorRunStore(context.store, name).get_result_files(context.get_dictionary_store().id)
    return MonitoredRun(
        name,
        result_store.checkpoints.read(),
        result_store.concepts.read(),
        result_store.read_summary(),
    )


def read_sample_table(store: Store, run: MonitoredRun, checkpoint: str) -> pd.DataFrame:
    """Return the prompt_id, prompt, seed, failure and WebP `thumbnail` of each sample of `checkpoint`.

    The table is empty for a baseline, which contains no images.
    """
    columns, sample_key = (
        ["prompt_id", "prompt", "seed", "failure", "thumbnail"],
        run.summary["samples"].get(checkpoint),
    )
    table = SampleSet(store, sample_key or "").table
    return table.read(columns) if sample_key and table.exists() else pd.DataFrame(columns=columns)


def build_export_table(context: Context, table_name: str) -> pd.DataFrame:
    """Return the table `table_name`, "monitor" or "monitor-concepts", concatenated over all runs."""
    runs = [read_run(context, name) for name in list_measured_runs(context)] or [read_run(context, None)]
    frames = {
        (run.name, run.summary["against"]): run.checkpoints if table_name == "monitor" else run.concepts for run in runs
    }
    return pd.concat(frames, names=["run", "against"]).reset_index(["run", "against"]).reset_index(drop=True)
