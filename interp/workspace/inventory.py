"""The list of files that a workspace should contain, and quarantine of corrupt files."""

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from interp.workspace.audits import AuditStore
from interp.workspace.checksums import MANIFEST_FILE, ChecksumLog
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.errors import CorruptFileError, translate_write_errors
from interp.workspace.feature_cache import FEATURE_CACHE_FILE
from interp.workspace.index_files import ConceptMajorCodes, list_sweep_tables
from interp.workspace.manifest import Manifest
from interp.workspace.parquet import TableFile
from interp.workspace.store import Store

_TABLE_KINDS = {
    **dict.fromkeys(("statistics", "fit", "exemplars", "layout", "stale"), "index table"),
    **dict.fromkeys(("profiles", "deviations"), "profile table"),
    **dict.fromkeys(("home-statistics", "home-profiles", "home-thumbnails"), "bundled table"),
    "prototypes": "prototype table",
    "audit": "audit table",
    "curve": "history",
}


class InventoryItem(NamedTuple):
    """A stored file, its `kind`, and the shard, dictionary, source or concept that it belongs to."""

    path: Path
    kind: str
    shard: str = ""
    dictionary: str = ""
    source: str = ""
    concept: int = -1


def list_inventory(store: Store, manifest: Manifest, checksum_log: ChecksumLog) -> Iterator[InventoryItem]:
    """Yield each file that exists or should exist. Outputs of stages that have not run are omitted."""
    yield InventoryItem(store.root / MANIFEST_FILE, "manifest")
    for name, source in manifest.sources.items():
        if source.records or store.get_records_table(name).exists():
            yield InventoryItem(store.get_records_table(name).path, "records", source=name)
    dictionary_ids = {
        dictionary_store.id
        for dictionary_store in store.list_all_dictionary_stores()
        if _is_stored_dictionary(dictionary_store, checksum_log)
    } | {manifest.dictionary}
    dictionary_stores = [store.get_dictionary_store(name) for name in sorted(filter(None, dictionary_ids))]
    indexed_ids = {
        dictionary_store.id
        for dictionary_store in dictionary_stores
        if _try_read_input_hash(dictionary_store.exemplars) == manifest.content_hash
    }
    for name in manifest.shards:
        for kind, path in store.get_shard(name).files.items():
            if kind != "index" or indexed_ids or path.exists():
                yield InventoryItem(path, kind, shard=name)
        for dictionary_store in dictionary_stores:
            if dictionary_store.id in indexed_ids or dictionary_store.get_codes_path(name).exists():
                yield InventoryItem(dictionary_store.get_codes_path(name), "codes", name, dictionary_store.id)
    for dictionary_store in dictionary_stores:
        yield from (
            inventory_item._replace(dictionary=dictionary_store.id)
            for inventory_item in _list_dictionary_files(dictionary_store, manifest, checksum_log)
        )
    yield from (InventoryItem(table.path, "history") for table in list_sweep_tables(store))
    monitor_paths = (store.root / name for name in sorted(checksum_log.stored_names) if name.startswith("monitors/"))
    yield from (InventoryItem(path, "other") for path in monitor_paths if path.exists())
    if (store.root / FEATURE_CACHE_FILE).exists():
        yield InventoryItem(store.root / FEATURE_CACHE_FILE, "cache")


def _is_stored_dictionary(dictionary_store: DictionaryStore, checksum_log: ChecksumLog) -> bool:
    return dictionary_store.exists() or _is_logged(dictionary_store, dictionary_store.record_path.name, checksum_log)


def _is_logged(dictionary_store: DictionaryStore, name: str, checksum_log: ChecksumLog) -> bool:
    return f"dictionaries/{dictionary_store.id}/{name}" in checksum_log.stored_names


def _try_read_input_hash(table: TableFile) -> str | None:
    with suppress(CorruptFileError):
        return table.read_input_hash()
    return None


def _list_dictionary_files(
    dictionary_store: DictionaryStore, manifest: Manifest, checksum_log: ChecksumLog
) -> Iterator[InventoryItem]:
    yield InventoryItem(dictionary_store.weights_path, "weights")
    yield InventoryItem(dictionary_store.record_path, "description")
    existing_names = {
        path.name for pattern in ("[!.]*.parquet", "[!.]*.sqlite") for path in dictionary_store.path.glob(pattern)
    }
    standard_names = [f"{stem}.parquet" for stem in _TABLE_KINDS]
    standard_names += [f"{stem}.sqlite" for stem in ("labels", "calls", "scores", "trees", "edits")]
    for name in sorted(
        existing_names | {name for name in standard_names if _is_logged(dictionary_store, name, checksum_log)}
    ):
        path = dictionary_store.path / name
        yield InventoryItem(path, "database" if path.suffix == ".sqlite" else _TABLE_KINDS.get(path.stem, "other"))
    if (concept_major_path := ConceptMajorCodes(dictionary_store, manifest.content_hash).path).exists():
        yield InventoryItem(concept_major_path, "index table")
    with suppress(CorruptFileError):  # The corrupt table is reported as its own item.
        for concept in sorted(dictionary_store.get_rendered_concepts()):
            yield InventoryItem(dictionary_store.get_prototype_path(concept), "prototype", concept=concept)
    with suppress(CorruptFileError):
        yield from (
            InventoryItem(path, "audit table")
            for path in AuditStore(dictionary_store).list_files(checksum_log.stored_names)
        )
    yield from (InventoryItem(path, "control") for path in sorted(dictionary_store.path.glob("controls/[!.]*")))
    yield from (InventoryItem(path, "cache") for path in sorted(dictionary_store.path.glob("reencoding/[!.]*")))


def list_concepts_with_prototype_files(dictionary_store: DictionaryStore) -> list[int]:
    """Return the concepts that have a prototype file, regardless of the `prototypes` table."""
    return sorted(int(path.stem) for path in dictionary_store.get_prototype_path(0).parent.glob("[0-9]*.webp"))


def quarantine_path(store: Store, path: Path, *, copy: bool = False) -> None:
    """Move the file `path` to `damaged/`, where louvre never reads or deletes it. With `copy`, copy a directory."""
    destination = store.root / "damaged" / time.strftime("%Y-%m-%d-%H%M%S") / path.relative_to(store.root)
    if path.exists():
        with translate_write_errors(destination):
            destination.parent.mkdir(parents=True, exist_ok=True)
            if copy:
                shutil.copytree(path, destination, dirs_exist_ok=True)
            else:
                path.rename(destination)
