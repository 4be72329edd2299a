"""The base of every mixin: creating contexts, refreshing the cheap stages, and reading results."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.display.jupyter import create_default_progress
from interp.pipeline.refresh import apply_catalog_edits, refresh_dependencies, refresh_stage
from interp.pipeline.stages import get_stage_state, run_stage
from interp.pipeline.status import Status, get_status
from interp.progress import Outcome, Progress
from interp.runtime.budget import Budget
from interp.runtime.context import NO_IMAGES_MESSAGE, Context
from interp.settings import HostedSettings
from interp.workspace.store import Store
from sae.errors import UserError

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from interp.results.reader import Reader

PathLike = str | Path


class WorkspaceBase:
    def __init__(
        self,
        path: PathLike = "louvre-workspace",
        *,
        dictionary: PathLike | None = None,
        progress: Progress | None = None,
        auto_refresh: bool = True,
        **settings: Any,
    ) -> None:
        self._auto_refresh = auto_refresh
        self._store = Store(path)
        self._dictionary = str(dictionary) if dictionary else None
        self._settings = settings
        self._progress = progress or create_default_progress()
        self._model_cache: dict[Hashable, Any] = {}
        self.path = self._store.root

    def __repr__(self) -> str:
        return f"Workspace({str(self.path)!r})"

    def _create_context(self, budget: Budget | None = None) -> Context:
        context = Context(self._store, self._settings, self._dictionary, self._progress, budget, self._model_cache)
        self._store.require_valid_manifest()
        return context

    def _create_model_context(
        self, stage: str, *, max_cost: float | None = None, dry_run: bool = False, yes: bool = False, **options: Any
    ) -> Context:
        """Return a context with a budget. `options` are keys of the settings of `stage`, or of `hosted`."""
        hosted_options = {name: options.pop(name) for name in HostedSettings.model_fields if name in options}
        return self._create_context(Budget(max_cost, dry_run=dry_run, yes=yes)).with_flags(
            hosted=hosted_options, **{stage: options}
        )

    def index(self) -> Outcome:
        """Update the codes, statistics, exemplars and the image index."""
        self._refresh_catalogs()
        return run_stage(self._create_context(), "index")

    def profile(self) -> Outcome:
        """Compute every group's profiles, and the deviations of generators that share prompts."""
        context = self._create_context()
        refresh_dependencies(context, "profile")
        return run_stage(context, "profile")

    def _refresh_stage(self, stage: str) -> None:
        """Apply catalog edits, then run the cheap `stage` unless it is done.

        With `auto_refresh=False`, raise instead of running it.
        """
        context = self._create_context()
        if self._auto_refresh:
            refresh_stage(context, stage)
        elif get_stage_state(context, stage) != "done":
            raise UserError(f"This needs `louvre {stage}` to be run first.")

    def _refresh_catalogs(self) -> None:
        """Apply catalog edits, unless `auto_refresh` is False. `_refresh_stage` includes this step."""
        if self._auto_refresh:
            apply_catalog_edits(self._create_context())

    def _prepare_image_context(self, context: Context | None = None) -> Context:
        """Refresh the index and return the context. Raises if the embeddings are precomputed."""
        context = context or self._create_context()
        self._refresh_stage("index")
        if not context.has_images:
            raise UserError(f"{NO_IMAGES_MESSAGE} Add directories of images to a new workspace.")
        return context

    def status(self) -> Status:
        """Return the state of each stage, any warnings, and the next command to run."""
        return get_status(self._create_context())

    def version(self) -> str:
        """Return a cache key that changes whenever a job stores a result."""
        return self._store.compute_version()

    def read(self) -> Reader:
        """Return a reader of the stored tables and images. It refreshes nothing; `status` reports stale results."""
        from interp.results.reader import Reader

        return Reader(self._create_context())

    def export(self, table: str, path: PathLike) -> Outcome:
        """Write `table` to `path` as .csv or .parquet, after refreshing it if the images or settings have changed."""
        from interp.pipeline.export import EXPORT_TABLE_STAGES, export_table

        if stage := EXPORT_TABLE_STAGES.get(table):
            self._refresh_stage(stage)
        elif table in ("images", "embeddings"):
            self._refresh_catalogs()
        return export_table(self._create_context(), table, Path(path).expanduser())

    def similar_images(self, image_id: str, n: int = 12) -> pd.DataFrame:
        """Return the `n` images nearest to `image_id`, starting with itself, with their embedding `distance`."""
        from interp.exemplars.search import find_similar_images

        return find_similar_images(self._create_context(), self.read().read_embedding(image_id), n)

    def images_along(self, direction: int | Mapping[int, float] | np.ndarray, n: int = 12) -> pd.DataFrame:
        """Return the `n` images with the highest `score` along `direction`.

        `direction` is a concept id, a profile (weights by concept id), or a vector in the embedding space.
        """
        from interp.exemplars.search import find_images_along

        return find_images_along(self._create_context(), direction, n)
