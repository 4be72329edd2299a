"""Adding and removing sources, and running every stage."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from interp.api.core import PathLike, WorkspaceBase
from interp.pipeline.stages import DEFAULT_TOP
from interp.progress import Outcome, Outcomes
from interp.runtime.budget import Budget
from interp.text import format_count
from sae.errors import UserError

if TYPE_CHECKING:
    from interp.exemplars.importance import TopConcepts


class CorpusMixin(WorkspaceBase):
    def run(
        self,
        *sources: PathLike,
        kind: str | None = None,
        group: str | None = None,
        group_level: int | None = None,
        group_column: str | None = None,
        image_column: str | None = None,
        catalog: PathLike | None = None,
        space: str | None = None,
        match_names: bool | None = None,
        top: TopConcepts = DEFAULT_TOP,
        redo: bool = False,
        max_cost: float | None = None,
        dry_run: bool = False,
        yes: bool = False,
    ) -> list[Outcome]:
        """Add `sources`, then run every stage that has work. A costly stage that fails or stops gives an outcome.

        `top` selects the concepts to render and label. `max_cost` limits all hosted stages together, in US dollars.
        With `dry_run`, their cost is estimated and no stage runs.
        """
        from interp.pipeline.run import SourceOptions, run_pipeline

        context = self._create_context(Budget(max_cost, dry_run=dry_run, yes=yes))
        options = SourceOptions(kind, group, group_level, group_column, image_column, catalog, space, match_names)
        if dry_run:
            from interp.pipeline.dry_run import estimate_run_cost

            return Outcomes(estimate_run_cost(context, sources, options, top, redo=redo))
        try:
            return Outcomes(run_pipeline(context, self._settings, sources, options, top, redo))
        finally:
            self._dictionary = context.dictionary_id  # The path of an imported bundle has become its id.

    def demo(self, top: TopConcepts = DEFAULT_TOP) -> list[Outcome]:
        """Build the synthetic sample inside this workspace, and run every stage on it."""
        from interp.pipeline.run import run_demo

        return Outcomes(run_demo(self._create_context(), top))

    def add(
        self,
        *sources: PathLike,
        kind: str | None = None,
        group: str | None = None,
        group_level: int | None = None,
        group_column: str | None = None,
        image_column: str | None = None,
        catalog: PathLike | None = None,
        space: str | None = None,
        match_names: bool | None = None,
    ) -> list[Outcome]:
        """Register directories, archives, Parquet files or URLs, and embed their new images.

        `space` names the model of precomputed embeddings. Each option is stored with its source until it is passed
        again.
        """
        from interp.pipeline.run import SourceOptions, add_sources

        options = SourceOptions(kind, group, group_level, group_column, image_column, catalog, space, match_names)
        return Outcomes(add_sources(self._create_context(), sources, options))

    @staticmethod
    def catalog(
        folder: PathLike, path: PathLike | None = None, kind: str | None = None, *, force: bool = False
    ) -> Outcome:
        """Write a catalog template for the images in `folder` to `path`, by default that directory's catalog.csv."""
        from interp.corpus.catalog_template import write_catalog_template

        return write_catalog_template(
            Path(folder).expanduser(), Path(path).expanduser() if path else None, kind, force=force
        )

    def remove(self, source: PathLike, *, yes: bool = True) -> Outcome:
        """Remove `source`, with the embeddings that no other source uses. Its files are not modified.

        With `yes=False`, the progress reporter must first confirm the deletion, if there is any embedding to delete.
        """
        from interp.corpus.ingestion import remove_source
        from interp.corpus.removal import count_exclusive_embeddings

        context = self._create_context()
        embedding_count = count_exclusive_embeddings(self._store, str(source))
        if embedding_count:
            notice = f"Removing {source} deletes {format_count(embedding_count, 'embedding')}."
            if yes:
                self._progress.say(notice)
            elif not self._progress.confirm(f"{notice} Continue?"):
                raise UserError("Nothing was removed.")
        outcome = remove_source(context, str(source))
        return replace(outcome, details=outcome.details | {"embeddings": embedding_count})
