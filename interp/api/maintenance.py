"""Exporting, verifying and repairing a workspace, and checking the machine."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.api.core import PathLike, WorkspaceBase
from interp.progress import Outcome
from interp.workspace.outputs import protect_outputs

if TYPE_CHECKING:
    from interp.pipeline.verification import Verification


class MaintenanceMixin(WorkspaceBase):
    def export(self, table: str, path: PathLike, *, force: bool = False) -> Outcome:
        """Write `table` to `path` as .csv or .parquet, after refreshing it if the images or settings have changed.

        A file that is not louvre's unedited output is replaced only with `force`.
        """
        with protect_outputs([Path(path).expanduser()], force=force):
            return super().export(table, path)

    def verify(self) -> Verification:
        """Read every stored file. The result's `damage` lists the corrupt or missing ones, each with its `fix`."""
        from interp.pipeline.verification import verify_workspace

        return verify_workspace(self._store, self._progress)

    def repair(self, *, drop_lost: bool = False) -> list[Outcome]:
        """Repair files that are missing, have the wrong size, or failed `verify`. `run` does this first.

        `drop_lost` drops the images of a corrupt shard that are no longer in any source.
        """
        from interp.pipeline.repair import repair_workspace

        self._store.read_manifest()  # Raises if there is no workspace.
        return repair_workspace(self._create_context(), drop_lost=drop_lost) or [
            Outcome("repair", "Nothing is known to be damaged.")
        ]

    def doctor(
        self, *, deep: bool = False, max_cost: float | None = None, yes: bool = False, **labeller: Any
    ) -> list[Outcome]:
        """Check the device, models, API keys and disk for the effective settings. The workspace need not exist.

        `deep` also embeds, renders and labels once, with the models that are cached and the keys that are set.
        `labeller` takes the keys of the `label` settings.
        """
        from interp.doctor.diagnosis import run_checks

        outcomes = []
        for outcome in run_checks(
            self._create_model_context("label", max_cost=max_cost, yes=yes, **labeller), deep=deep
        ):
            self._progress.finished(outcome)
            outcomes.append(outcome)
        return outcomes
