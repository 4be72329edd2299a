"""The `add` and `remove` jobs."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from interp.corpus.catalog_inference import infer_from_generation_parameters
from interp.corpus.columns import INTERNAL_COLUMNS, is_in
from interp.corpus.image_ingestor import ImageIngestor
from interp.corpus.listing import SourceListing, list_source, read_stored_scans
from interp.corpus.padding import count_padded_images
from interp.corpus.precomputed.embedding_source import ingest_embeddings
from interp.corpus.records import iter_live_shards, read_referenced_ids, read_shard_ids
from interp.corpus.removal import resolve_stored_source_name
from interp.corpus.sources.locations import UNREADABLE_STATUS, close_cached_container
from interp.corpus.sources.uris import (
    SourceUnavailableError,
    get_file_base_uri,
    get_path_base_uri,
    get_source_uri,
)
from interp.corpus.summary import count_skip_reasons, summarize_source
from interp.corpus.thumbnails import erase_unreferenced_thumbnails, restore_thumbnails
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.workspace.manifest import Manifest
from interp.workspace.paths import get_scan_table
from interp.workspace.shards import Shard
from interp.workspace.store import Store
from sae.errors import UserError

_HASH_BATCH_SIZE = 262_144
_RETRYABLE_STATUS_PATTERN = rf"ok$|{UNREADABLE_STATUS}|changed|lost"


def add_sources(context: Context, listings: Sequence[SourceListing]) -> Iterator[Outcome]:
    """Ingest `listings` under the images lock, yielding one outcome per source."""
    if not listings:
        return
    store = context.store
    with store.lock_artefact("images"):
        # Reject a mismatched embedding space before anything is written.
        if len({listing.embeddings and listing.embeddings.space for listing in listings}) > 1:
            raise UserError("These sources are not in one embedding space. Give each a workspace of its own.")
        for listing in listings:
            if listing.embeddings:
                context.require_space(listing.embeddings.space)
            elif store.read_manifest().space and (context.overrides_encoder or not context.has_images):
                _ = context.encoder
        # Mark every source incomplete first, so that after a crash `run` also resumes those not yet started.
        with store.update_manifest() as manifest:
            for listing in listings:
                reset_fields = {"records": "", "n_records": 0, "skipped": {}} if listing.moved_from else {}
                manifest.sources[listing.name] = listing.source.model_copy(update=reset_fields | {"complete": False})
        for listing in listings:
            try:
                yield _add_source(context, listing)
            finally:
                close_cached_container()


def _add_source(context: Context, listing: SourceListing) -> Outcome:
    store, previous_manifest = context.store, context.store.read_manifest()
    previous_ids, previous_source = read_shard_ids(store, previous_manifest), listing.source
    stored_ids, is_new = set(previous_ids.tolist()), not store.get_records_table(listing.name).exists()
    if listing.scans is not None:
        get_scan_table(store, listing.name).write(listing.scans)
        listing.scans = None
    if listing.embeddings:
        ingest_embeddings(context, listing.embeddings, listing.records, stored_ids)
    else:
        listing = _add_images(context, listing, ImageIngestor(context, stored_ids))
    del stored_ids
    records, shard_sizes = listing.records, store.read_manifest().shards
    embedded_count = sum(shard_sizes.values()) - sum(previous_manifest.shards.values())
    reused_shards = _find_shards(store, previous_manifest, is_in(previous_ids, records.image_id))
    if not listing.embeddings:
        is_usable, base_uri = records.status.eq("ok"), get_source_uri(store, listing.name)
        base_uri = get_file_base_uri(base_uri, listing.source)
        restore_thumbnails(store, reused_shards, base_uri, records[is_usable & ~records.offline])
        new_shards = [store.get_shard(name) for name in shard_sizes.keys() - previous_manifest.shards.keys()]
        padded_count = count_padded_images(reused_shards + new_shards, records.image_id[is_usable])
        listing.source = listing.source.model_copy(update={"n_padded": padded_count})
    # Recounting the images reads the records of every source, which only a changed or overlapping source requires.
    is_disjoint = is_new and not previous_source.records and not listing.moved_from and not reused_shards
    added_image_count = records.image_id[records.status.eq("ok")].nunique() if is_disjoint else None
    _commit_records(store, listing, complete=True, added_image_count=added_image_count)
    return summarize_source(store, listing, embedded_count)


def _find_shards(store: Store, manifest: Manifest, row_mask: pd.Series) -> list[Shard]:
    """Return the shards of `manifest` that have a row in `row_mask`, a mask over their concatenated rows."""
    shard_ends, names = np.cumsum(list(manifest.shards.values())), list(manifest.shards)
    shard_indices = np.unique(shard_ends.searchsorted(np.flatnonzero(row_mask), side="right"))
    return [store.get_shard(names[index]) for index in shard_indices]


def _add_images(context: Context, listing: SourceListing, ingestor: ImageIngestor) -> SourceListing:
    store = context.store
    if listing.pending_archives:
        listing = _ingest_pending_archives(context, listing, ingestor)
    uri, source, records = get_source_uri(store, listing.name), listing.source, listing.records
    base_uri, is_new = get_file_base_uri(uri, source), records.status.isna()
    try:
        ingestor.identify_images(base_uri, records)
    except SourceUnavailableError, KeyboardInterrupt:
        _commit_records(store, listing, complete=False)  # Keep the ids computed so far.
        raise
    # An offline file whose id appears under a new path was moved, so its old record is dropped.
    if listing.uncatalogued_offline_paths:
        is_moved = is_in(records.path, listing.uncatalogued_offline_paths) & is_in(
            records.image_id, records.image_id[is_new]
        )
        records = records[~is_moved].reset_index(drop=True)
    listing.records = records = infer_from_generation_parameters(records, source, get_path_base_uri(uri, source))
    if is_new.any() or listing.moved_from:  # New image ids must be committed before their shards.
        _commit_records(store, listing, complete=False)
    # Retry files that failed before, since the cause may have been the disk. Undecodable members of an unchanged
    # archive are not retried, because reaching one can require decompressing or downloading the whole archive.
    has_permanent_failure = (
        records.at_packing.notna() & records.status.notna() & ~records.status.str.match(_RETRYABLE_STATUS_PATTERN)
    )
    is_attempted = records.image_id.notna() & ~has_permanent_failure
    ingestor.embed_new_images(base_uri, records[is_attempted & ~records.offline])
    failure_reasons = records.image_id[is_attempted].map(ingestor.failures).astype("str") if ingestor.failures else None
    records.loc[is_attempted, "status"] = "ok" if failure_reasons is None else failure_reasons.fillna("ok")
    return listing


def _ingest_pending_archives(context: Context, listing: SourceListing, ingestor: ImageIngestor) -> SourceListing:
    """Download and embed the pending archives of `listing`, and return a complete listing of the source."""
    store = context.store
    scans = (
        [stored_scan]
        if (stored_scan := read_stored_scans(store, listing.name)) is not None and len(stored_scan)
        else []
    )
    try:
        ingestor.scan_remote_archives(listing.pending_archives, scans)
    finally:
        if scans:
            get_scan_table(store, listing.name).write(pd.concat(scans, ignore_index=True))
    return list_source(store, get_source_uri(store, listing.name), context.progress, defer_downloads=False)


def remove_source(context: Context, path: str) -> Outcome:
    """Remove the source at `path` from the workspace, with the shards and thumbnails that only it references."""
    store = context.store
    name = resolve_stored_source_name(store, path)
    if name not in store.read_manifest().sources:
        raise UserError(f"{path} is not a source of this workspace. `louvre status` lists them.")
    with store.lock_shard_readers():
        with store.update_manifest() as manifest:
            del manifest.sources[name]
            unused_shards = []
            for shard, image_ids, _ in iter_live_shards(store, manifest):
                if image_ids.empty:
                    unused_shards.append(shard)
                elif len(image_ids) < manifest.shards[shard.name]:
                    erase_unreferenced_thumbnails(store, shard, image_ids)
            for shard in unused_shards:
                del manifest.shards[shard.name]
            manifest.n_images = _count_live_images(store, manifest)
        _delete_source_tables(store, name)
        for shard in unused_shards:
            shard.delete()
            for dictionary_store in store.list_dictionaries():
                dictionary_store.get_codes_path(shard.name).unlink(missing_ok=True)
    return Outcome("remove", f"Removed {name}; its files are untouched. `louvre run` refreshes the rest.")


def _delete_source_tables(store: Store, name: str) -> None:
    for table in (store.get_records_table(name), get_scan_table(store, name)):
        table.path.unlink(missing_ok=True)


def _hash_records(records: pd.DataFrame, listing: SourceListing) -> str:
    """Return a hash of `records` and of those options of `listing` that results depend on."""
    hashed_columns = records.drop(columns=[*INTERNAL_COLUMNS, "offline"], errors="ignore")
    hasher, source = hashlib.sha256(), listing.source
    for start in range(0, len(hashed_columns), _HASH_BATCH_SIZE):
        batch = hashed_columns.iloc[start : start + _HASH_BATCH_SIZE]
        hasher.update(pd.util.hash_pandas_object(batch, index=False, categorize=False).to_numpy())
    # An unset `group_level` is omitted, so that sources of formats 1 and 2 keep their stored hash.
    optional_level = () if source.group_level is None else (source.group_level,)
    hasher.update(repr((list(hashed_columns), source.kind, source.group, *optional_level)).encode())
    return hasher.hexdigest()[:16]


def _commit_records(
    store: Store, listing: SourceListing, *, complete: bool, added_image_count: int | None = None
) -> None:
    """Write the records of `listing` and commit its manifest entry, replacing the entry of a moved source.

    If `complete`, the workspace's image count increases by `added_image_count`, or is recomputed if that is None.
    """
    records = listing.records
    records = records.drop(
        columns=[column for column in records if column[:3] == "at_" and records[column].isna().all()]
    )
    updates = {
        "records": _hash_records(records, listing),
        "n_records": len(records),
        "skipped": count_skip_reasons(records),
    }
    listing.source = listing.source.model_copy(update=updates | {"complete": complete})
    store.get_records_table(listing.name).write(records)
    with store.update_manifest() as manifest:
        manifest.sources[listing.name] = listing.source
        manifest.sources.pop(listing.moved_from or "", None)
        if added_image_count is not None:
            manifest.n_images += added_image_count
        elif complete:
            manifest.n_images = _count_live_images(store, manifest)
    if listing.moved_from:
        _delete_source_tables(store, listing.moved_from)


def _count_live_images(store: Store, manifest: Manifest) -> int:
    return int(is_in(read_shard_ids(store, manifest), read_referenced_ids(store, manifest)).sum())
