"""The `add`, `run` and `demo` jobs: list the sources, print an estimate, and run the stages in order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from interp.corpus.catalog_changes import find_sources_with_edited_catalogs
from interp.corpus.listing import SourceListing, list_source
from interp.corpus.sources.uris import get_source_uri, is_source_available
from interp.exemplars.importance import TopConcepts, validate_top
from interp.pipeline.estimation import print_estimate, print_source_reminder
from interp.pipeline.repair import repair_workspace
from interp.pipeline.stages import STAGES, STAGES_BY_NAME, RunRequest, Stage, run_stage
from interp.progress import Outcome, Progress, run_isolated_stage
from interp.runtime.context import NO_IMAGES_MESSAGE, Context
from interp.settings import Overrides
from interp.workspace.bundles import Bundle
from interp.workspace.store import Store
from sae.errors import UserError


@dataclass(frozen=True)
class SourceOptions:
    """How to read and describe a source. None keeps the value with which the source was last added."""

    kind: str | None = None
    group: str | None = None
    group_level: int | None = None
    group_column: str | None = None
    image_column: str | None = None
    catalog: str | Path | None = None
    space: str | None = None
    match_names: bool | None = None


def list_sources(
    context: Context, sources: Sequence[str | Path], options: SourceOptions | None = None
) -> list[SourceListing]:
    """List the files of each of `sources`. Nothing is embedded."""
    if options and options.catalog and len(sources) != 1:
        raise UserError("--catalog describes one source. Add each with its own command.")
    overrides = asdict(options) if options else {}
    return [list_source(context.store, source, context.progress, **overrides) for source in sources]


def add_sources(context: Context, sources: Sequence[str | Path], options: SourceOptions | None = None) -> list[Outcome]:
    """Run only the add stage on `sources`, creating the workspace if needed. Return an outcome for each source."""
    listings = list_sources(context, sources, options)
    return run_add_stage(_prepare_workspace(context), listings)


def run_add_stage(context: Context, listings: Sequence[SourceListing]) -> list[Outcome]:
    """Print the estimate for `listings` and add them to an existing workspace. Return an outcome for each."""
    print_estimate(context, listings, None)
    return list(STAGES_BY_NAME["add"].run(context, RunRequest(listings)))


def run_pipeline(
    context: Context,
    overrides: Overrides,
    sources: Sequence[str | Path],
    options: SourceOptions,
    top: TopConcepts,
    redo: bool,
) -> list[Outcome]:
    """Repair the workspace, add `sources`, and run every stage that has work.

    If `context.dictionary_id` is the path of a bundle, the bundle is imported with the settings in `overrides`, and
    `context.dictionary_id` is set to its id.
    """
    outcomes = repair_workspace(context)
    listings = list_sources(context, sources, options)
    if bundle := find_requested_bundle(context):
        import_outcome = import_bundle_with_preset(context.store, overrides, context.progress, bundle)
        context.progress.finished(import_outcome)
        context.dictionary_id = import_outcome.details["id"]
        outcomes.append(import_outcome)
    elif context.dictionary_id:
        context.store.find_dictionary(context.dictionary_id)  # Raises on an unknown id before any image is embedded.
    synthetic = not sources and context.store.read_manifest().synthetic
    return outcomes + _run_all_stages(context, RunRequest(listings, top, redo), synthetic=synthetic)


def run_demo(context: Context, top: TopConcepts) -> list[Outcome]:
    """Build the synthetic sample inside the workspace, and run every stage on it."""
    from interp.corpus.sample import build_sample

    context = _prepare_workspace(context, synthetic=True)
    context.progress.say("Using the synthetic sample: eight photographs in procedural styles.")
    with context.store.lock_artefact("sample"):
        build_sample(context.store.sample_directory)
    outcomes = repair_workspace(context)
    listings = list_sources(context, [context.store.sample_directory])
    return outcomes + _run_all_stages(context, RunRequest(listings, top), synthetic=True)


def find_requested_bundle(context: Context) -> Bundle | None:
    """Return the bundle whose path is `context.dictionary_id`, or None if that is not a bundle's path."""
    if not context.dictionary_id:
        return None
    bundle = Bundle(Path(context.dictionary_id).expanduser())
    return bundle if bundle.exists() else None


def import_bundle_with_preset(store: Store, overrides: Overrides, progress: Progress, bundle: Bundle) -> Outcome:
    """Import `bundle`. A workspace without embeddings takes the bundle's preset, unless `overrides` names one."""
    from interp.dictionaries import bundles, import_export

    overrides = dict(overrides)
    header = bundles.validate_bundle(bundle)
    if not (store.exists() and store.read_manifest().space):
        overrides["preset"] = overrides.get("preset") or header.preset
    context = Context(store, overrides, None, progress)
    context.prepare_workspace()
    return import_export.import_bundle(context, bundle)


def _prepare_workspace(context: Context, *, synthetic: bool = False, resuming: bool = False) -> Context:
    """Create the workspace if needed, and return a context with the settings that its manifest then holds."""
    # A context resolves its settings once, and importing a bundle or preparing can change them.
    context.with_flags().prepare_workspace(synthetic=synthetic, resuming=resuming)
    return context.with_flags()


def _list_pending_sources(context: Context, listings: Sequence[SourceListing]) -> list[SourceListing]:
    """List the reachable sources outside `listings` that are incomplete or have an edited catalog."""
    store = context.store
    manifest = store.read_manifest()
    listed_names = {listing.name for listing in listings}
    listed_names |= {listing.moved_from for listing in listings if listing.moved_from}
    edited_names = find_sources_with_edited_catalogs(store, manifest)
    pending_uris = [
        get_source_uri(store, name)
        for name, source in manifest.sources.items()
        if (name in edited_names or not source.complete)
        and name not in listed_names
        and is_source_available(store, name)
    ]
    return list_sources(context, pending_uris)


def _run_all_stages(context: Context, request: RunRequest, *, synthetic: bool) -> list[Outcome]:
    validate_top(request.top)
    context = _prepare_workspace(context, synthetic=synthetic, resuming=not request.listings)
    request = replace(request, listings=[*_list_pending_sources(context, request.listings), *request.listings])
    if not request.listings and not synthetic:
        print_source_reminder(context)
    print_estimate(context, request.listings, request.top)
    outcomes: list[Outcome] = []
    for stage in STAGES:
        for outcome in _start_stage(context, stage, request, outcomes):
            outcomes.append(outcome)
            context.progress.finished(outcome)
    return outcomes


def _start_stage(
    context: Context, stage: Stage, request: RunRequest, earlier_outcomes: Sequence[Outcome]
) -> Iterable[Outcome]:
    """Return the outcomes of `stage` in a full run: none if its `run_condition` is false."""
    if not stage.run_condition(context):
        return []
    if stage.needs_images and not context.has_images:
        return [Outcome(stage.name, NO_IMAGES_MESSAGE, state="skipped")]
    if stage.name == "taxonomy":
        label_outcome = next(outcome for outcome in earlier_outcomes if outcome.stage == "label")
        return _run_taxonomy_after_labels(context, request, label_outcome)
    if stage.isolated:
        return [run_isolated_stage(stage.name, partial(run_stage, context, stage.name, request))]
    return stage.run(context, request)


def _run_taxonomy_after_labels(context: Context, request: RunRequest, label_outcome: Outcome) -> Iterator[Outcome]:
    from interp.autointerp.labelling import end_redo

    stage_context = create_taxonomy_context(context)
    if label_outcome.state in ("failed", "stopped") and stage_context.settings.taxonomy.provider != "lexicon":
        # An induced tree is pinned, so it must not be induced from an incomplete set of labels.
        yield Outcome("taxonomy", "It waits for the labels.", state="skipped")
        return
    outcome = run_isolated_stage("taxonomy", partial(run_stage, stage_context, "taxonomy", request))
    yield outcome
    # Until both stages have finished, resuming a `run --redo` must not pay for its labels again.
    both_finished = label_outcome.state == "done" and outcome.state in ("done", "skipped")
    hosted_redo = request.redo and context.settings.label.is_hosted
    if hosted_redo and both_finished and "failed" not in label_outcome.details["statuses"]:
        end_redo(context)


def create_taxonomy_context(context: Context) -> Context:
    """Return the context for the taxonomy stage of a run.

    A user who replaces the preset's hosted labeller, or routes it through a proxy, has not chosen that service for the
    taxonomy either. So unless the taxonomy's provider is set explicitly, it becomes the lexicon or uses the same proxy.
    """
    label_settings, taxonomy_settings = context.settings.label, context.settings.taxonomy
    if context.has_override("taxonomy", "provider") or not taxonomy_settings.is_hosted:
        return context
    if label_settings.provider != taxonomy_settings.provider:
        return context.with_flags(taxonomy={"provider": "lexicon"})
    return context.with_flags(taxonomy={"base_url": taxonomy_settings.base_url or label_settings.base_url})
