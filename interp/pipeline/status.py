"""The status of a workspace: each stage's state, warnings, and the next command. Reads only small files."""

from dataclasses import dataclass
from typing import Any

from interp.corpus.padding import format_padding_warning
from interp.exemplars.distribution_shift import get_poor_fit_warning
from interp.pipeline.stages import STAGES, StageState, StageStatus, WorkspaceSnapshot
from interp.runtime.context import Context
from interp.runtime.spending import Spending, compute_spending
from interp.text import format_count
from interp.workspace.cleanup import list_hidden_files, list_marked_files
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.manifest import Manifest
from interp.workspace.store import Store


@dataclass(frozen=True)
class Status:
    workspace: str
    preset: str
    space: str | None
    synthetic: bool
    images: int
    sources: dict[str, dict[str, Any]]
    dictionary: str | None
    metrics: dict[str, Any]
    stages: list[StageStatus]
    spending: Spending
    warnings: list[str]
    next: str
    """The command to run."""
    serve: str
    """The command that shows this dictionary."""

    def get_stage_state(self, stage: str) -> StageState:
        """Return the state of the stage named `stage`."""
        return next(stage_status.state for stage_status in self.stages if stage_status.name == stage)


def get_status(context: Context) -> Status:
    """Return the status of the workspace and of the dictionary that `context` selects."""
    snapshot = WorkspaceSnapshot(context)
    manifest, dictionary_store = snapshot.manifest, snapshot.dictionary_store
    stages = []
    for stage in STAGES:
        stage_status = stage.get_status(snapshot)
        if not stage.optional or stage_status.state != "missing":
            stages.append(stage_status)
    corruption_warning = _get_corruption_warning(context.store, manifest)
    if not corruption_warning and all(stage.state in ("done", "skipped") for stage in stages):
        command = "serve"
    elif manifest.synthetic and not dictionary_store:
        command = "demo"
    else:
        command = "run" if manifest.sources else "run DIR"
    dictionary_flag = (
        f" --dictionary {dictionary_store.id}"
        if dictionary_store and dictionary_store.id != manifest.dictionary
        else ""
    )
    dictionary_warnings = (
        [get_poor_fit_warning(dictionary_store), _get_labelling_warning(dictionary_store)] if dictionary_store else []
    )
    return Status(
        workspace=str(context.store.root),
        preset=manifest.settings.preset,
        space=str(manifest.space) if manifest.space else None,
        synthetic=manifest.synthetic,
        images=manifest.n_images,
        sources={
            name: {"records": source.n_records, "complete": source.complete, "skipped": source.skipped}
            for name, source in manifest.sources.items()
        },
        dictionary=dictionary_store.id if dictionary_store else None,
        metrics=dictionary_store.record.metrics if dictionary_store else {},
        stages=stages,
        spending=compute_spending(context),
        warnings=list(filter(None, [corruption_warning, *dictionary_warnings, *_get_padding_warnings(manifest)])),
        next=f"louvre {command}{dictionary_flag}",
        serve=f"louvre serve{dictionary_flag}",
    )


def _get_corruption_warning(store: Store, manifest: Manifest) -> str | None:
    """Return a warning if required files are missing or are marked as corrupt. Reads no file's contents."""
    required_paths = [
        path for name in manifest.shards for kind, path in store.get_shard(name).files.items() if kind != "index"
    ]
    required_paths += [
        store.get_records_table(name).path for name, source in manifest.sources.items() if source.records
    ]
    if corrupt_paths := {path for path in required_paths if not path.exists()} | list_marked_files(
        list_hidden_files(store)
    ):
        return (
            f"Damaged or missing: {format_count(len(corrupt_paths), 'file')}. `louvre status --verify` says what to do."
        )
    return None


def _get_labelling_warning(dictionary_store: DictionaryStore) -> str | None:
    """Return a warning if hosted labelling is unfinished.

    A plain `louvre run` would not resume it: it would select other concepts, and perhaps another labeller.
    """
    if batch_request_counts := dictionary_store.request_log.count_batched_calls("label"):
        batch_summary = ", ".join(
            f"{format_count(request_count, 'request')} to {source}"
            for source, request_count in batch_request_counts.items()
        )
        return f"Batches hold {batch_summary}. To collect them, repeat the command that submitted them."
    if "label" in dictionary_store.get_unfinished_stages() and dictionary_store.request_log.get_statuses("label"):
        return "Labelling is unfinished. To go on, repeat the command that began it, with its --top and --provider."
    return None


def _get_padding_warnings(manifest: Manifest) -> list[str | None]:
    return [
        format_padding_warning(name, source.n_padded, source.n_records - sum(source.skipped.values()))
        for name, source in manifest.sources.items()
    ]
