"""The `repair` job, with which every `run` starts.

It repairs files that are missing or have the wrong size, and those that `status --verify` has marked as corrupt.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from interp.pipeline.integrity import FileProblems, IntegrityCheck
from interp.pipeline.stages import RunRequest, run_stage
from interp.pipeline.verification import confirm_corruption, describe_damage
from interp.progress import Outcome, run_isolated_stage
from interp.runtime.context import Context
from interp.text import format_count
from interp.workspace.atomic_files import delete_stored_file
from interp.workspace.cleanup import delete_orphaned_files, delete_temporary_files, list_hidden_files, list_marked_files
from interp.workspace.dictionaries import DictionaryRecord, DictionaryStore
from interp.workspace.errors import CorruptFileError, ignore_corruption_markers
from interp.workspace.inventory import InventoryItem, list_concepts_with_prototype_files, quarantine_path
from interp.workspace.store import Store
from sae.errors import LouvreError

_DERIVED_KINDS = ("index", "codes", "index table", "profile table", "cache")
_MAX_LISTED_FILES = 10


def repair_workspace(context: Context, *, drop_lost: bool = False) -> list[Outcome]:
    """Repair the corrupt files of the workspace, and return no outcome if there are none.

    Raises if the remaining corruption would block every stage; other unrepaired files give a failed outcome. With
    `drop_lost`, images that cannot be read from any source are dropped from their shard.
    """
    store = context.store
    if not store.exists():
        return []
    store.require_valid_manifest()  # It determines which shards are deleted.
    hidden_paths = list_hidden_files(store)
    delete_temporary_files(hidden_paths)
    problems = confirm_corruption(
        store,
        {inventory_item.path for inventory_item in IntegrityCheck(store).check_sizes()}
        | list_marked_files(hidden_paths),
    )
    outcomes = []
    if problems:
        context.progress.say(f"Repairing {format_count(len(problems), 'damaged or missing file')}.")
        for outcome in _RepairJob(context, problems, drop_lost).repair_files():
            context.progress.finished(outcome)
            outcomes.append(outcome)
    if all(outcome.state == "done" for outcome in outcomes):
        delete_orphaned_files(store)
    return outcomes


class _RepairJob:
    """One repair. A file stays missing or marked until it is replaced, so the next repair resumes a killed one."""

    def __init__(self, context: Context, problems: FileProblems, drop_lost: bool) -> None:
        self._context, self._store, self._problems, self._drop_lost = context, context.store, problems, drop_lost
        self._unrepaired = {
            inventory_item: str(describe_damage(context.store, inventory_item, problem))
            for inventory_item, problem in problems.items()
        }
        self._details = {"embedded": 0, "dropped": 0}

    def _get_corrupt_items(self, *kinds: str, dictionary: str | None = None) -> list[InventoryItem]:
        return [
            inventory_item
            for inventory_item in self._problems
            if inventory_item.kind in kinds and dictionary in (None, inventory_item.dictionary)
        ]

    def _record_result(self, inventory_items: Sequence[InventoryItem], error_message: str | None = None) -> None:
        """Record `inventory_items` as repaired, or as unrepaired if there is an `error_message`."""
        for inventory_item in inventory_items:
            if error_message:
                self._unrepaired[inventory_item] = error_message
            else:
                self._unrepaired.pop(inventory_item, None)

    def repair_files(self) -> Iterator[Outcome]:
        """Yield an outcome for the repaired files and a failed one for the rest, each only if there are any."""
        store = self._store
        # Only indexed dictionaries: the others from a sweep have no codes, and need none.
        indexed_stores = [
            dictionary_store
            for dictionary_store in store.list_all_dictionary_stores()
            if dictionary_store.exemplars.exists() or dictionary_store.fit.exists()
        ]
        profiled_ids = {
            dictionary_store.id
            for dictionary_store in indexed_stores
            if dictionary_store.profiles.exists() or dictionary_store.deviations.exists()
        }
        self._repair_sources()
        with store.lock_shard_readers():
            self._remove_corrupt_files()
        for dictionary_store in indexed_stores:
            if self._get_corrupt_items("index", "embeddings", "rows", "thumbnails", "records") or any(
                inventory_item.dictionary == dictionary_store.id for inventory_item in self._problems
            ):
                self._repair_dictionary(dictionary_store, has_profiles=dictionary_store.id in profiled_ids)
        if repaired_items := [
            inventory_item for inventory_item in self._problems if inventory_item not in self._unrepaired
        ]:
            yield self._summarize_repairs(repaired_items)
        if self._unrepaired:
            paths = [self._get_relative_path(inventory_item) for inventory_item in self._unrepaired]
            yield Outcome(
                "repair", _format_lines(list(dict.fromkeys(self._unrepaired.values()))), {"files": paths}, "failed"
            )

    def _get_relative_path(self, inventory_item: InventoryItem) -> str:
        return inventory_item.path.relative_to(self._store.root).as_posix()

    def _summarize_repairs(self, repaired_items: list[InventoryItem]) -> Outcome:
        lines = [
            f"{self._get_relative_path(inventory_item)} was {self._problems[inventory_item]}."
            for inventory_item in repaired_items
        ]
        message = (
            f"{format_count(len(repaired_items), 'file')} repaired, "
            f"{format_count(self._details['embedded'], 'image')} embedded again"
        )
        if dropped_count := self._details["dropped"]:
            message += f", {dropped_count:,} dropped"
        details = self._details | {"files": list(map(self._get_relative_path, repaired_items))}
        return Outcome("repair", f"{message}.\n  {_format_lines(lines)}", details)

    def _remove_corrupt_files(self) -> None:
        """Delete or quarantine the corrupt files that later steps rebuild, or that cannot be rebuilt."""
        store = self._store
        for inventory_item in self._get_corrupt_items(*_DERIVED_KINDS):
            if inventory_item.path.stem == "fit":  # It is written with the statistics.
                delete_stored_file(store.get_dictionary_store(inventory_item.dictionary).statistics.path)
            delete_stored_file(inventory_item.path)
        missing_databases = [
            inventory_item for inventory_item in self._get_corrupt_items("database") if not inventory_item.path.exists()
        ]
        for inventory_item in (*self._get_corrupt_items("history", "control"), *missing_databases):
            quarantine_path(store, inventory_item.path)
            delete_stored_file(inventory_item.path)
        self._record_result([*self._get_corrupt_items(*_DERIVED_KINDS, "history", "control"), *missing_databases])
        for inventory_item in self._get_corrupt_items("description"):
            if (dictionary_store := store.get_dictionary_store(inventory_item.dictionary)).has_weights():
                quarantine_path(store, inventory_item.path)
                origin = "bundle" if dictionary_store.bundle_statistics.exists() else "recovered"
                dictionary_store.write_dictionary(
                    dictionary_store.dictionary,
                    DictionaryRecord(concepts=dictionary_store.dictionary.concept_count, origin=origin),
                )
                self._record_result([inventory_item])

    def _repair_sources(self) -> None:
        """Repair records and shards in dependency order.

        Listing a source needs the shards' rows, and rebuilding a shard's images needs the records.
        """
        corrupt_kinds: defaultdict[str, set[str]] = defaultdict(set)
        for inventory_item in self._get_corrupt_items("rows", "embeddings", "thumbnails"):
            corrupt_kinds[inventory_item.shard].add(inventory_item.kind)
        for inventory_item in self._get_corrupt_items("index"):
            if "embeddings" in corrupt_kinds.get(inventory_item.shard, ()):
                corrupt_kinds[inventory_item.shard].add(inventory_item.kind)
        record_items = self._get_corrupt_items("records")
        for inventory_item in record_items:
            _require_reachable_source(self._store, inventory_item.source)
        priority_shards = {name: kinds for name, kinds in corrupt_kinds.items() if record_items and "rows" in kinds}
        self._repair_shards(
            priority_shards, excluded_sources=[inventory_item.source for inventory_item in record_items]
        )
        if record_items:
            _relist_sources(self._context, record_items)
        self._record_result(record_items)
        self._repair_shards({name: kinds for name, kinds in corrupt_kinds.items() if name not in priority_shards})

    def _repair_shards(self, corrupt_kinds: dict[str, set[str]], excluded_sources: Sequence[str] = ()) -> None:
        """Rebuild the shards in `corrupt_kinds`, without reading the records of `excluded_sources`."""
        if not corrupt_kinds:
            return
        from interp.pipeline.shard_repair import SHARD_FILE_KINDS, ShardRebuilder, SourceUnavailableError

        fatal_error = None
        with (
            self._store.lock_shard_readers(),
            ignore_corruption_markers(),
            self._context.progress.task("Rebuilding shards", len(corrupt_kinds)) as report_progress,
        ):
            manifest = self._store.read_manifest()
            manifest.sources = {
                name: source for name, source in manifest.sources.items() if name not in excluded_sources
            }
            rebuilder = ShardRebuilder(self._context, manifest, corrupt_kinds, drop_lost=self._drop_lost)
            for completed_count, name in enumerate((name for name in manifest.shards if name in corrupt_kinds), 1):
                inventory_items = [
                    inventory_item
                    for inventory_item in self._get_corrupt_items(*SHARD_FILE_KINDS)
                    if inventory_item.shard == name
                ]
                try:
                    rebuilder.rebuild_shard(name)
                    self._record_result(inventory_items)
                except SourceUnavailableError as error:
                    self._record_result(inventory_items, str(error))
                    fatal_error = fatal_error or (error if corrupt_kinds[name] != {"thumbnails"} else None)
                report_progress(completed_count)
        if fatal_error:
            raise fatal_error
        self._details["embedded"] += rebuilder.embedded_count
        self._details["dropped"] += rebuilder.dropped_count

    def _repair_dictionary(self, dictionary_store: DictionaryStore, *, has_profiles: bool) -> None:
        context = self._context.with_flags()
        context.dictionary_id = dictionary_store.id
        get_dictionary_items = partial(self._get_corrupt_items, dictionary=dictionary_store.id)
        audit_items, prototype_items = (
            get_dictionary_items("audit table"),
            get_dictionary_items("prototype", "prototype table"),
        )
        derived_items = [
            *self._get_corrupt_items("index"),
            *get_dictionary_items("codes", "index table", "profile table"),
        ]
        steps = [(derived_items, partial(_rebuild_derived_tables, context, has_profiles=has_profiles))]
        if audit_items:
            steps.append((audit_items, partial(_rerun_audit, context)))
        if prototype_items:
            steps.append((prototype_items, partial(_rerender_prototypes, context, prototype_items)))
        for inventory_items, step in steps:
            outcome = run_isolated_stage("repair", step)
            self._record_result(inventory_items, outcome.message if outcome.state == "failed" else None)


def _format_lines(lines: list[str]) -> str:
    overflow_lines = [f"And {len(lines) - _MAX_LISTED_FILES:,} more."] if len(lines) > _MAX_LISTED_FILES else []
    return "\n  ".join(lines[:_MAX_LISTED_FILES] + overflow_lines)


def _require_reachable_source(store: Store, source: str) -> None:
    from interp.corpus.sources.uris import is_source_available

    if not is_source_available(store, source):
        raise LouvreError(
            f"The records of {source} are damaged, and it is offline. Nothing was deleted. "
            "Make it available and run this again, or remove it with `louvre remove`."
        )


def _relist_sources(context: Context, inventory_items: Sequence[InventoryItem]) -> None:
    """Rebuild the records files in `inventory_items`. Embeddings are keyed by file hash, so none is recomputed."""
    from interp.corpus.ingestion import add_sources
    from interp.corpus.listing import list_source
    from interp.corpus.sources.uris import get_source_uri

    store = context.store
    with store.lock_artefact("images"):
        for inventory_item in inventory_items:
            quarantine_path(store, inventory_item.path)
    listings = [
        list_source(store, get_source_uri(store, inventory_item.source), context.progress)
        for inventory_item in inventory_items
    ]
    # Completing a source reads the records of all sources, so the others must be marked as having none.
    with store.update_manifest() as manifest:
        for listing in listings[1:]:
            for source in (listing.source, manifest.sources[listing.name]):
                source.records, source.complete = "", False
    list(add_sources(context, listings))


def _rebuild_derived_tables(context: Context, *, has_profiles: bool) -> Outcome:
    outcome = run_stage(context, "index")
    return run_stage(context, "profile") if has_profiles else outcome


def _rerun_audit(context: Context) -> Outcome:
    from interp.audit.inputs import AuditOptions, load_audit_options
    from interp.audit.run import run_audit
    from interp.workspace.audits import AuditStore

    try:
        options = load_audit_options(context)
    except CorruptFileError:
        options = AuditOptions()
    AuditStore(context.get_dictionary_store()).delete_pointer()
    return run_audit(context, options)


def _rerender_prototypes(context: Context, inventory_items: Sequence[InventoryItem]) -> Outcome:
    """Render the prototypes in `inventory_items` again, each with its original decoder.

    If the prototype table is corrupt, the decoders are unknown, so the old images are quarantined and the configured
    decoder is used.
    """
    dictionary_store, concepts_by_decoder = context.get_dictionary_store(), defaultdict(list)
    if inventory_items[0].kind == "prototype table":
        concepts_by_decoder[context.settings.decoder] = list_concepts_with_prototype_files(dictionary_store)
        quarantine_path(context.store, dictionary_store.get_prototype_path(0).parent, copy=True)
        quarantine_path(context.store, dictionary_store.prototypes.path)
    else:
        corrupt_concepts = {inventory_item.concept for inventory_item in inventory_items}
        for row in dictionary_store.prototypes.read_rows():
            if row["concept"] in corrupt_concepts:
                concepts_by_decoder[row["decoder"]].append(row["concept"])
    outcome = Outcome("render", "")
    for decoder, concepts in concepts_by_decoder.items():
        render_context = context.with_flags()
        render_context.settings = context.settings.model_copy(update={"decoder": decoder})
        outcome = run_stage(render_context, "render", RunRequest(top=concepts, redo=True))
    if not dictionary_store.prototypes.exists():  # No prototype image remained, so nothing was rendered.
        delete_stored_file(dictionary_store.prototypes.path)
    return outcome
