"""Reading the records of all sources as one table, and finding the embedded images that they reference."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from interp.corpus.catalog import CATALOG_COLUMNS
from interp.corpus.columns import INTERNAL_COLUMNS, is_in
from interp.corpus.directory_groups import compute_group_roots, compute_unique_suffixes, get_group_directories
from interp.corpus.metadata.prompts import infer_prompt_sets
from interp.workspace.manifest import Manifest, Source
from interp.workspace.shards import Shard
from interp.workspace.store import Store

NOT_EMBEDDED_STATUS = "not embedded yet"


def _get_recorded_sources(store: Store, manifest: Manifest) -> dict[str, Source]:
    """Return the sources of `manifest`, except those that `add` has not started.

    A source whose table is missing is included, so that reading it raises an error.
    """
    return {
        name: source
        for name, source in manifest.sources.items()
        if source.records or store.get_records_table(name).exists()
    }


def read_records(store: Store, manifest: Manifest) -> pd.DataFrame:
    """Return one row per record, with `kind` and `group` filled in, and `status` either "ok" or a skip reason."""
    frames = [pd.DataFrame(columns=["image_id", *CATALOG_COLUMNS, "status", "source", "_group_directory"], dtype="str")]
    roots = compute_group_roots(manifest.sources)
    for name, source in _get_recorded_sources(store, manifest).items():
        table = store.get_records_table(name)
        frame = table.read([column for column in table.read_column_names() if column not in INTERNAL_COLUMNS])
        if not source.complete:
            frame.loc[is_in(frame.image_id, read_embedded_ids(store, manifest)), "status"] = "ok"
        frames.append(
            frame.assign(
                source=name,
                _group_directory=get_group_directories(roots[name], source, frame),
                kind=frame.kind.fillna(source.kind or "unknown"),
                group=frame.group.fillna(source.group) if source.group else frame.group,
                status=frame.status.fillna(NOT_EMBEDDED_STATUS),
            ).drop(columns="at_folder", errors="ignore")
        )
    records = pd.concat(frames, ignore_index=True)
    directories = records.pop("_group_directory")
    for _, ungrouped_directories in directories[records.group.isna()].groupby(records.kind):
        usable_directories = ungrouped_directories[
            records.status[ungrouped_directories.index].isin(["ok", NOT_EMBEDDED_STATUS])
        ]
        group_names = compute_unique_suffixes(list(ungrouped_directories.unique())) | compute_unique_suffixes(
            list(usable_directories.unique())
        )
        records.loc[ungrouped_directories.index, "group"] = ungrouped_directories.map(group_names)
    return records.assign(prompt_set=infer_prompt_sets(records))


def read_usable_records(store: Store, manifest: Manifest) -> pd.DataFrame:
    """Return the rows of `read_records` whose `status` is "ok"."""
    records = read_records(store, manifest)
    return records[records.status == "ok"]


def read_embedded_ids(store: Store, manifest: Manifest) -> set[str]:
    """Return the ids of all images in the shards of `manifest`."""
    return set(read_shard_ids(store, manifest).tolist())


def read_shard_ids(store: Store, manifest: Manifest) -> pd.Series:
    """Return the image ids of the shards of `manifest`, concatenated in order."""
    chunks = [chunk for name in manifest.shards for chunk in store.get_shard(name).read_image_id_array().chunks]
    return pd.Series(pa.chunked_array(chunks, pa.large_string()), dtype="str")


def read_referenced_ids(store: Store, manifest: Manifest) -> pd.Series:
    """Return the `image_id` of every record, including nulls and duplicates."""
    id_columns = [
        store.get_records_table(name).read(["image_id"]).image_id for name in _get_recorded_sources(store, manifest)
    ]
    return pd.concat(id_columns) if id_columns else pd.Series(dtype="str")


def iter_live_shards(store: Store, manifest: Manifest) -> Iterator[tuple[Shard, pd.Series, np.ndarray]]:
    """Yield each shard with the ids and row indices of those of its images that a record still references.

    Shards are immutable, so they also contain old versions of edited files and the images of removed sources.
    """
    referenced_ids = pd.Index(read_referenced_ids(store, manifest).dropna().unique())
    for name in manifest.shards:
        shard = store.get_shard(name)
        image_ids = shard.read_image_ids()
        row_indices = np.flatnonzero(referenced_ids.get_indexer(image_ids) >= 0)
        yield shard, image_ids.iloc[row_indices].reset_index(drop=True), row_indices
