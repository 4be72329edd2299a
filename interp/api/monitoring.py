"""Monitoring a generator's default style over its checkpoints, and selecting training images."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.api.core import PathLike, WorkspaceBase
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.workspace.monitor_runs import has_runs
from interp.workspace.outputs import check_outputs, protect_outputs
from sae.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

    from interp.monitoring.callback import MonitorCallback
    from interp.monitoring.results import MonitoredRun
    from interp.tuning.selection import ImageSelection

DEFAULT_SELECTION_SIZE = 1000
_NO_RUNS_MESSAGE = (
    "No checkpoint has been monitored yet. `louvre monitor DIR` takes a diffusers pipeline, a LoRA adapter "
    "(with --base MODEL), a directory of samples, or a directory of checkpoint-N directories."
)


def _expand_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


class MonitoringMixin(WorkspaceBase):
    def monitor(
        self,
        checkpoints: PathLike | Sequence[PathLike] = (),
        *,
        base: PathLike | None = None,
        name: str | None = None,
        baseline: PathLike | None = None,
        save_baseline: PathLike | None = None,
        max_drift: float | None = None,
        max_margin_change: float | None = None,
        max_failed: float | None = None,
        plot: PathLike | None = None,
        force: bool = False,
        **watch: Any,
    ) -> Outcome:
        """Profile `checkpoints` on fixed prompts and seeds. Without any, measure a stored run again.

        `watch` takes the fields of the configuration in `interp.monitoring.config`. The state is "failed" if the last
        checkpoint exceeds a limit on its change from `baseline`, or cannot be measured.
        """
        checkpoint_paths = [checkpoints] if isinstance(checkpoints, str | Path) else list(checkpoints)
        optional_arguments = (base, name, baseline, save_baseline, max_drift, max_margin_change, max_failed, plot)
        self._store.read_manifest()
        if (
            not checkpoint_paths
            and all(argument is None for argument in optional_arguments)
            and not has_runs(self._store)
        ):
            return Outcome("monitor", _NO_RUNS_MESSAGE, {"checkpoints": []}, "skipped")

        from interp.monitoring.baselines import DriftGate
        from interp.monitoring.config import MonitorConfig
        from interp.monitoring.monitor import MonitorRequest, run_monitor

        gate = DriftGate(max_drift, max_margin_change, max_failed)
        request = MonitorRequest(
            checkpoint_paths,
            base,
            name,
            MonitorConfig(**watch),
            _expand_path(baseline),
            _expand_path(save_baseline),
            gate,
            _expand_path(plot),
            force,
        )
        return run_monitor(self._prepare_monitoring_context(), request)

    def monitor_callback(self, name: str = "training", **watch: Any) -> MonitorCallback:
        """Return a callback for a training loop: `monitor(step, model)`. `watch` is as for `monitor`."""
        from interp.monitoring.callback import MonitorCallback
        from interp.monitoring.config import MonitorConfig
        from steering.training_state import preserve_training_state

        with preserve_training_state():
            return MonitorCallback(self._prepare_monitoring_context(), name, MonitorConfig(**watch))

    def _prepare_monitoring_context(self) -> Context:
        if not (context := self._create_context()).has_images:
            raise UserError(
                "This workspace has precomputed embeddings, so it has no encoder for samples. Give -w another."
            )
        if self._store.read_manifest().n_images:  # A bundle suffices: it includes the reference profiles.
            self._refresh_stage("index")
        return context

    def monitored_runs(self) -> list[str]:
        """Return the names of the runs measured with this dictionary, the latest first."""
        from interp.monitoring.results import list_measured_runs

        return list_measured_runs(self._create_context())

    def read_monitor(self, name: str | None = None) -> MonitoredRun:
        """Return the stored tables of the run `name`, by default the latest."""
        from interp.monitoring.results import read_run

        return read_run(self._create_context(), name)

    def monitor_samples(self, run: MonitoredRun, checkpoint: str) -> pd.DataFrame:
        """Return the `prompt_id`, `prompt`, `seed`, `failure` and WebP `thumbnail` of each sample of `checkpoint`."""
        from interp.monitoring.results import read_sample_table

        return read_sample_table(self._store, run, checkpoint)

    def remove_monitor(self, name: str) -> Outcome:
        """Delete the run `name` and its samples."""
        from interp.monitoring.monitor import remove_run

        return remove_run(self._create_context(), name)

    def select(
        self,
        like: str | Sequence[str],
        top: int = DEFAULT_SELECTION_SIZE,
        output: PathLike | None = None,
        *,
        among: str | Sequence[str] = (),
        aesthetic_only: bool = False,
        force: bool = False,
    ) -> Outcome:
        """Write the `top` images outside the target that best match its profile, as a catalog.

        `like` and `among` name groups, movements, families or kinds, or COLUMN=VALUE. By default the pool is all the
        other images. `selection` gives the same rows as a table.
        """
        from interp.tabular.tables import validate_table_suffix
        from interp.tuning.selection import write_selection

        path = Path(output or "selection.csv").expanduser()
        validate_table_suffix(path)
        if path.is_dir():
            raise UserError(f"{path} is a directory. Give -o a file name.")
        if self._store.is_managed_path(path):
            raise UserError(f"{path} is among the workspace's own files. Give -o another path.")
        check_outputs([path], force=force)
        with protect_outputs([path], force=force):
            return write_selection(self._compute_selection(like, top, among, aesthetic_only), path)

    def selection(
        self,
        like: str | Sequence[str],
        top: int = DEFAULT_SELECTION_SIZE,
        *,
        among: str | Sequence[str] = (),
        aesthetic_only: bool = False,
    ) -> pd.DataFrame:
        """Return the catalog that `select` would write."""
        return self._compute_selection(like, top, among, aesthetic_only).catalog

    def _compute_selection(
        self, like: str | Sequence[str], top: int, among: str | Sequence[str], aesthetic_only: bool
    ) -> ImageSelection:
        from interp.tuning.selection import select_images

        if top < 1:
            raise UserError(f"--top must be 1 or more, not {top}.")
        self._refresh_stage("index")
        return select_images(self._create_context(), like, top, among, aesthetic_only)
