"""The stage table: the order of the stages, and the dependencies, status and job of each.

Jobs are imported when they run, so that `status` loads neither torch nor pandas.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from interp.audit.inputs import get_audit_state, load_audit_options
from interp.autointerp.label_resolution import read_tree_summary
from interp.corpus.catalog_changes import find_sources_with_edited_catalogs
from interp.exemplars.staleness import get_index_staleness
from interp.profiles.inputs import get_profile_state
from interp.progress import Outcome
from interp.runtime.context import NO_IMAGES_MESSAGE, Context
from interp.text import format_count
from interp.workspace.dictionaries import DictionaryStore

if TYPE_CHECKING:
    from interp.corpus.listing import SourceListing
    from interp.exemplars.importance import TopConcepts

type StageState = Literal["done", "stale", "missing", "skipped"]
type _StateAndDetail = tuple[StageState, str]

DEFAULT_TOP = 128
_INPUTS_CHANGED = "its inputs have changed"


@dataclass(frozen=True)
class StageStatus:
    name: str
    state: StageState
    detail: str = ""


@dataclass(frozen=True)
class RunRequest:
    """The arguments of a run that its stages read."""

    listings: Sequence[SourceListing] = ()
    top: TopConcepts = DEFAULT_TOP
    redo: bool = False


class WorkspaceSnapshot:
    """The manifest and the selected dictionary, read once for the statuses of all stages."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.manifest = context.store.read_manifest()
        self.dictionary_store = context.find_dictionary_store()

    @cached_property
    def label_count(self) -> int:
        return len(self.dictionary_store.label_store.get_best_labels()) if self.dictionary_store else 0


@dataclass(frozen=True)
class Stage:
    name: str
    dependencies: tuple[str, ...]
    """The names of the stages whose outputs this one reads."""
    get_state: Callable[[WorkspaceSnapshot], _StateAndDetail]
    run: Callable[[Context, RunRequest], Iterator[Outcome]]
    """Yields one outcome, except for `add`, which yields one for each source."""
    run_condition: Callable[[Context], bool] = lambda context: True
    """Whether `louvre run` starts the stage. Most are always started, and skip finished work themselves."""
    refreshable: bool = False
    """Cheap, so a query may run it. The results of the other stages are pinned."""
    isolated: bool = False
    """In `louvre run`, its failure is an outcome and does not stop the later stages."""
    needs_images: bool = False
    """Skipped in a workspace of precomputed embeddings."""
    optional: bool = False
    """Left out of the status until it has a result."""

    def get_status(self, snapshot: WorkspaceSnapshot) -> StageStatus:
        return StageStatus(self.name, *self.get_state(snapshot))


def _get_add_state(snapshot: WorkspaceSnapshot) -> _StateAndDetail:
    manifest = snapshot.manifest
    if not all(source.complete for source in manifest.sources.values()):
        return "stale", f"unfinished; {format_count(sum(manifest.shards.values()), 'image')} embedded so far"
    if edited_sources := find_sources_with_edited_catalogs(snapshot.context.store, manifest):
        return "stale", f"the catalog of {format_count(len(edited_sources), 'source')} has been edited"
    skipped_count = sum(sum(source.skipped.values()) for source in manifest.sources.values())
    detail = f"{format_count(manifest.n_images, 'image')}, {skipped_count:,} skipped"
    return "done" if manifest.n_images else "missing", detail


def _run_add(context: Context, request: RunRequest) -> Iterator[Outcome]:
    from interp.corpus.ingestion import add_sources

    yield from add_sources(context, request.listings)


def _get_train_state(snapshot: WorkspaceSnapshot) -> _StateAndDetail:
    if (dictionary_store := snapshot.dictionary_store) is None:
        return "missing", ""
    record = dictionary_store.record
    detail = f"dictionary {dictionary_store.id}, {format_count(record.concepts, 'concept')}"
    if "r2" in record.metrics:
        detail += f", held-out R² {record.metrics['r2']:.3f}"
    return "done", detail


def _run_train(context: Context, request: RunRequest) -> Iterator[Outcome]:
    from interp.dictionaries.training import run_training

    yield run_training(context)


def _get_index_state(snapshot: WorkspaceSnapshot) -> _StateAndDetail:
    if (dictionary_store := snapshot.dictionary_store) is None:
        return "missing", ""
    staleness = get_index_staleness(snapshot.context.store, snapshot.manifest, dictionary_store)
    if staleness.tables_missing:
        return "missing", ""
    if staleness.tables_stale:
        return "stale", _INPUTS_CHANGED
    if staleness.unencoded_shards or staleness.unindexed_shards:
        return "stale", "some shards lack their codes or their index"
    return "done", ""


def _run_index(context: Context, request: RunRequest) -> Iterator[Outcome]:
    from interp.autointerp.evidence import record_stale_labels
    from interp.exemplars.indexing import build_index

    # Finding stale labels reads the exemplars and the shards, which the index lock keeps from being replaced.
    yield build_index(context, before_unlock=record_stale_labels)


def _get_profile_state(snapshot: WorkspaceSnapshot) -> _StateAndDetail:
    if (dictionary_store := snapshot.dictionary_store) is None:
        return "missing", ""
    state = get_profile_state(snapshot.context, snapshot.manifest, dictionary_store)
    return state, _INPUTS_CHANGED if state == "stale" else ""


def _run_profile(context: Context, request: RunRequest) -> Iterator[Outcome]:
    from interp.profiles.stage import run_profile_stage

    yield run_profile_stage(context)


def _get_per_concept_state(
    context: Context, dictionary_store: DictionaryStore, stage_name: str, done_count: int, detail_suffix: str = ""
) -> _StateAndDetail:
    """Return the state of a stage that has results for `done_count` of the concepts."""
    detail = f"{done_count:,} of {format_count(dictionary_store.record.concepts, 'concept')}{detail_suffix}"
    if not done_count:
        return ("missing", detail) if context.has_images else ("skipped", NO_IMAGES_MESSAGE)
    if stage_name in dictionary_store.get_unfinished_stages():
        return "stale", f"unfinished; {detail}"
    return "done", detail


def _get_render_state(snapshot: WorkspaceSnapshot) -> _StateAndDetail:
    if (dictionary_store := snapshot.dictionary_store) is None:
        return "missing", ""
    return _get_per_concept_state(
        snapshot.context, dictionary_store, "render", dictionary_store.prototypes.count_rows()
    )


def _run_render(context: Context, request: RunRequest) -> Iterator[Outcome]:
    from interp.prototypes import render_top_prototypes

    yield render_top_prototypes(context, request.top, redo=request.redo)


def _get_label_state(snapshot: WorkspaceSnapshot) -> _StateAndDetail:
    if (dictionary_store := snapshot.dictionary_store) is None:
        return "missing", ""
    request_counts = Counter(dictionary_store.request_log.get_statuses("label").values())
    counts_by_state = {
        "in flight" if state == "sent" else state: request_count for state, request_count in request_counts.items()
    }
    counts_by_state.pop("ok", None)
    counts_by_state["given for other exemplars"] = len(dictionary_store.get_stale_concepts())
    suffix = "".join(
        f"; {request_count:,} {description}" for description, request_count in counts_by_state.items() if request_count
    )
    return _get_per_concept_state(snapshot.context, dictionary_store, "label", snapshot.label_count, suffix)


def _run_label(context: Context, request: RunRequest) -> Iterator[Outcome]:
    from interp.autointerp.label_selection import RelabelOptions
    from interp.autointerp.labelling import label_concepts

    yield label_concepts(context, request.top, RelabelOptions(redo=request.redo, ends_redo=False))


def _get_taxonomy_state(snapshot: WorkspaceSnapshot) -> _StateAndDetail:
    if (dictionary_store := snapshot.dictionary_store) is None:
        return "missing", ""
    tree = read_tree_summary(dictionary_store)
    suffix = f" {tree.origin}" if tree.induced else ""
    if tree.induced and tree.pending_count:
        suffix += f"; {tree.pending_count:,} to place"
    state, detail = _get_per_concept_state(snapshot.context, dictionary_store, "taxonomy", tree.assigned_count, suffix)
    if state == "missing" and snapshot.label_count:  # There are labels, but none that belongs to a category.
        return "done", detail
    return state, detail


def _run_taxonomy(context: Context, request: RunRequest) -> Iterator[Outcome]:
    from interp.autointerp.taxonomy.induction import build_taxonomy

    yield build_taxonomy(context, redo=request.redo)


def _get_audit_state(snapshot: WorkspaceSnapshot) -> _StateAndDetail:
    state = get_audit_state(snapshot.context)
    return state, _INPUTS_CHANGED if state == "stale" else ""


def _run_audit(context: Context, request: RunRequest) -> Iterator[Outcome]:
    from interp.audit.run import run_audit

    yield run_audit(context, load_audit_options(context))


# The cheap stages come first, so that there are results to browse while the slow ones run.
STAGES = (
    Stage("add", (), _get_add_state, _run_add),
    Stage(
        "train",
        ("add",),
        _get_train_state,
        _run_train,
        run_condition=lambda context: context.find_dictionary_store() is None,
    ),
    Stage("index", ("train",), _get_index_state, _run_index, refreshable=True),
    Stage("profile", ("index",), _get_profile_state, _run_profile, refreshable=True),
    Stage("render", ("index",), _get_render_state, _run_render, isolated=True, needs_images=True),
    Stage("label", ("index", "render"), _get_label_state, _run_label, isolated=True, needs_images=True),
    Stage("taxonomy", ("index", "label"), _get_taxonomy_state, _run_taxonomy, isolated=True),
    Stage(
        "audit",
        ("index", "taxonomy"),
        _get_audit_state,
        _run_audit,
        run_condition=lambda context: get_audit_state(context) == "stale",
        refreshable=True,
        isolated=True,
        optional=True,
    ),
)
STAGES_BY_NAME = {stage.name: stage for stage in STAGES}


def get_stage_state(context: Context, stage_name: str) -> StageState:
    """Return the state of `stage_name` without reading the files of the other stages."""
    return STAGES_BY_NAME[stage_name].get_status(WorkspaceSnapshot(context)).state


def run_stage(context: Context, stage_name: str, request: RunRequest | None = None) -> Outcome:
    """Run `stage_name`, which must not be "add", without refreshing its dependencies."""
    [outcome] = STAGES_BY_NAME[stage_name].run(context, request or RunRequest())
    return outcome
