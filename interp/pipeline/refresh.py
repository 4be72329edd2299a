"""Updating the cheap stages before a query or a job reads their results."""

from interp.corpus.catalog_changes import find_sources_with_edited_catalogs
from interp.corpus.sources.uris import get_source_uri
from interp.pipeline.stages import STAGES_BY_NAME, get_stage_state, run_stage
from interp.runtime.context import Context


def apply_catalog_edits(context: Context) -> None:
    """Add each source whose catalog has been edited. The dashboards never call this: browsing must not add images."""
    if edited_sources := find_sources_with_edited_catalogs(context.store, context.store.read_manifest()):
        from interp.pipeline.run import list_sources, run_add_stage

        listings = list_sources(context, [get_source_uri(context.store, name) for name in edited_sources])
        for outcome in run_add_stage(context, listings):
            context.progress.say(f"A catalog has been edited. {outcome.message}")


def refresh_dependencies(context: Context, stage_name: str) -> None:
    """Apply catalog edits and update the inputs of `stage_name`, except those of stages that are not refreshable."""
    apply_catalog_edits(context)
    _run_stale_dependencies(context, stage_name)


def refresh_stage(context: Context, stage_name: str) -> None:
    """Apply catalog edits and update `stage_name`. If everything is up to date, nothing is locked or written."""
    apply_catalog_edits(context)
    _run_if_stale(context, stage_name)


def _run_stale_dependencies(context: Context, stage_name: str) -> None:
    for dependency in STAGES_BY_NAME[stage_name].dependencies:
        if STAGES_BY_NAME[dependency].refreshable:
            _run_if_stale(context, dependency)


def _run_if_stale(context: Context, stage_name: str) -> None:
    if get_stage_state(context, stage_name) != "done":
        _run_stale_dependencies(context, stage_name)
        run_stage(context, stage_name)
