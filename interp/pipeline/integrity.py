"""Checking a workspace's files against their checksums and against each other. Imports no torch."""

import os
import sqlite3
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path

from interp.pipeline import file_validation as formats
from interp.workspace.checksums import Checksum, ChecksumLog, compute_checksum, find_checksum_entry
from interp.workspace.errors import (
    CorruptFileError,
    ignore_corruption_markers,
    translate_read_errors,
    translate_sqlite_errors,
)
from interp.workspace.inventory import InventoryItem, list_inventory
from interp.workspace.sqlite import Database
from interp.workspace.store import Store

FileProblems = dict[InventoryItem, str]
"""Maps each corrupt file to a description of its problem."""
_READER_THREAD_COUNT = 4


class IntegrityCheck:
    """Checks the files that the workspace has when this object is created."""

    def __init__(self, store: Store) -> None:
        self.store, self.manifest, self._log = store, store.read_manifest(), ChecksumLog(store.root)
        self.items = list(list_inventory(store, self.manifest, self._log))
        self.new_checksums: dict[InventoryItem, Checksum] = {}
        """The current checksums of the files that were read in full and have no logged checksum."""

    def check_sizes(self) -> FileProblems:
        """Return the files that are missing or have the wrong size, mostly from directory entries alone."""
        return {
            inventory_item: problem
            for inventory_item in self.items
            if (problem := self._find_size_problem(inventory_item))
        }

    def check_contents(
        self, inventory_items: Sequence[InventoryItem], report_progress: Callable[[int], None] = lambda done: None
    ) -> FileProblems:
        """Read the files of `inventory_items` in full, and return the problem of each corrupt one."""
        problems: FileProblems = {}
        with ThreadPoolExecutor(_READER_THREAD_COUNT) as pool:
            for completed_count, (inventory_item, problem) in enumerate(
                zip(inventory_items, pool.map(self._find_problem, inventory_items), strict=True), 1
            ):
                if problem:
                    problems[inventory_item] = problem
                report_progress(completed_count)
        valid_items = {
            inventory_item.path: inventory_item for inventory_item in inventory_items if inventory_item not in problems
        }
        for name in dict.fromkeys(inventory_item.shard for inventory_item in inventory_items if inventory_item.shard):
            problems |= self._find_shard_mismatches(name, valid_items)
        return problems

    def get_related_items(self, paths: Collection[Path]) -> list[InventoryItem]:
        """Return the items at `paths` and the other files of their shards, from which they would be rebuilt."""
        shards = {
            inventory_item.shard
            for inventory_item in self.items
            if inventory_item.shard and inventory_item.path in paths
        }
        return [
            inventory_item
            for inventory_item in self.items
            if inventory_item.path in paths or inventory_item.shard in shards
        ]

    def _get_relative_path(self, inventory_item: InventoryItem) -> str:
        return inventory_item.path.as_posix()[len(self.store.root.as_posix()) + 1 :]

    def _find_size_problem(self, inventory_item: InventoryItem) -> str | None:
        try:
            size = inventory_item.path.stat().st_size
        except FileNotFoundError:
            return "missing"
        if inventory_item.path.suffix == ".sqlite":
            return None if size and size % 512 == 0 else "cut short"
        if inventory_item.kind == "manifest":  # It has been parsed, and a job may be replacing it.
            return None
        name = self._get_relative_path(inventory_item)
        logged_sizes = {logged_checksum.size for logged_checksum in self._log.get_checksums(name)}
        if size in logged_sizes:
            return None
        if name in self._log.stored_names:
            return "cut short" if size < min(logged_sizes) else "of the wrong size"
        is_complete = _passes_check(
            inventory_item.path, partial(formats.check_size, self.store, self.manifest, inventory_item)
        )
        return None if is_complete else "cut short or unreadable"

    def _find_problem(self, inventory_item: InventoryItem) -> str | None:
        with ignore_corruption_markers():  # It applies only to the current thread.
            return self._find_size_problem(inventory_item) or self._find_content_problem(inventory_item)

    def _find_content_problem(self, inventory_item: InventoryItem) -> str | None:
        try:
            if inventory_item.path.suffix == ".sqlite":
                return self._find_database_problem(inventory_item)
            if (
                inventory_item.kind == "weights"
                and not self.store.get_dictionary_store(inventory_item.dictionary).has_weights()
            ):
                return "not the weights that its id hashes"
            with translate_read_errors(inventory_item.path):
                actual_checksum = compute_checksum(inventory_item.path)
        except CorruptFileError:
            return "unreadable"
        if problem := self._find_checksum_problem(
            inventory_item, self._get_relative_path(inventory_item), actual_checksum
        ):
            return problem
        check = partial(formats.check_contents, self.store, self.manifest, inventory_item)
        return (
            None
            if inventory_item not in self.new_checksums or _passes_check(inventory_item.path, check)
            else "not consistent"
        )

    def _find_checksum_problem(self, inventory_item: InventoryItem, name: str, actual_checksum: Checksum) -> str | None:
        if self._log.is_mismatch(name, actual_checksum):
            return "changed since it was written"
        if actual_checksum not in self._log.get_checksums(name) and inventory_item.kind not in ("weights", "cache"):
            self.new_checksums[inventory_item] = actual_checksum
        return None

    def _find_database_problem(self, inventory_item: InventoryItem) -> str | None:
        database = Database(inventory_item.path)
        lock = (
            database.lock() if os.access(inventory_item.path.parent, os.W_OK) else nullcontext()
        )  # A backup may be read-only.
        with (
            lock,
            translate_sqlite_errors(inventory_item.path),
            closing(sqlite3.connect(inventory_item.path)) as connection,
        ):
            # This also rolls back a killed writer's transaction.
            if connection.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
                return "not consistent"
            entry = database.get_checksum_entry()
            return self._find_checksum_problem(
                inventory_item, entry.name if entry else "", compute_checksum(inventory_item.path)
            )

    def _find_shard_mismatches(self, shard_name: str, valid_items: dict[Path, InventoryItem]) -> FileProblems:
        shard, problems = self.store.get_shard(shard_name), {}
        rows, embeddings, thumbnails, index = map(valid_items.get, shard.files.values())
        if rows and thumbnails:
            validate_webps = thumbnails in self.new_checksums or rows in self.new_checksums
            if not _passes_check(
                thumbnails.path, partial(formats.check_thumbnails, shard, validate_webps=validate_webps)
            ):
                problems[thumbnails] = "not where the shard's rows say"
        if embeddings and index and (embeddings in self.new_checksums or index in self.new_checksums):
            with suppress(CorruptFileError):  # A job has just deleted it.
                for path in formats.find_mismatched_copies(self.store, self.manifest, shard):
                    if valid_items[path] in self.new_checksums:
                        problems[valid_items[path]] = "different from the other copy of these embeddings"
        return problems

    def record_new_checksums(self, problems: FileProblems) -> None:
        """Log the checksums of files that had none and are not in `problems`, so that later changes are detected."""
        for inventory_item, new_checksum in self.new_checksums.items():
            if inventory_item not in problems and inventory_item.path.exists():
                entry = (
                    Database(inventory_item.path).get_checksum_entry()
                    if inventory_item.path.suffix == ".sqlite"
                    else find_checksum_entry(inventory_item.path)
                )
                if entry and (
                    inventory_item.path.suffix != ".sqlite" or compute_checksum(inventory_item.path) == new_checksum
                ):
                    entry.record_stored_event(new_checksum)


def _passes_check(path: Path, check: Callable[[], None]) -> bool:
    try:
        with translate_read_errors(path):
            check()
    except CorruptFileError:
        return False
    return True
