"""Listing a source of precomputed embeddings, and storing its rows as shards."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from interp.corpus.catalog_inference import is_generated, normalize_prompts
from interp.corpus.catalog_matching import LoadedCatalog, create_empty_catalog, match_paths, merge_by_path
from interp.corpus.columns import RESERVED_COLUMNS, add_missing_columns, is_in
from interp.corpus.directory_scan import compute_image_id, to_printable_name
from interp.corpus.embedding import ShardContents, commit_shard, is_in_float16_range
from interp.corpus.moved_sources import MOVE_CHECK_SAMPLE_SIZE, find_missing_sources, relocate_catalog
from interp.corpus.precomputed.embedding_files import EmbeddingFile, find_embedding_files
from interp.corpus.precomputed.embedding_selection import build_selected_records, find_selected_files
from interp.corpus.scanning.dataset_metadata import get_captions, normalize_metadata, read_scalar_columns
from interp.corpus.scanning.file_listing import find_entries
from interp.corpus.sources.container_readers import CORRUPTION_ERRORS
from interp.corpus.sources.locations import escape_path
from interp.corpus.sources.uris import (
    SourceUnavailableError,
    get_file_base_uri,
    get_parent_uri,
    get_source_uri,
    is_source_available,
    open_uri,
)
from interp.runtime.context import Context
from interp.workspace.manifest import Manifest, Source
from interp.workspace.store import Store
from sae.errors import UserError
from sae.space import Space

VECTORS_PER_SHARD = 16_384
OUT_OF_RANGE_STATUS = "not finite, or beyond ±65504"
_ROW_LOCATION_COLUMNS = {"at_file": "str", "at_offset": "Int64", "modified": "Int64"}


class EmbeddingSource(NamedTuple):
    """The `.npy` `files` of a source, and their embedding `space`."""

    space: Space
    files: list[EmbeddingFile]


def list_embedding_files(uri: str, source: Source, entry_table: pd.DataFrame | None) -> list[EmbeddingFile]:
    """Return the embedding files of `source`, or an empty list for images.

    `entry_table` is None for a catalog source.
    """
    if entry_table is None:
        return find_selected_files(uri, source) if source.space else []
    return find_embedding_files(get_file_base_uri(uri, source), entry_table, source)


def find_moved_embedding_source(
    store: Store, base_uri: str, embedding_files: list[EmbeddingFile]
) -> tuple[str, Source] | None:
    """Return the name and rebased options of a missing source that has moved to `base_uri`, or None.

    It must have a similar number of rows, and contain the first rows of `embedding_files`.
    """
    for name, source in find_missing_sources(store):
        if source.space and source.n_records >= sum(embedding_file.shape[0] for embedding_file in embedding_files):
            stored_ids = store.get_records_table(name).read(["image_id"]).image_id.dropna()
            image_ids = _compute_row_ids(embedding_files[0].read_rows(0, MOVE_CHECK_SAMPLE_SIZE))
            if (
                2 * sum(embedding_file.shape[0] for embedding_file in embedding_files) > len(stored_ids)
                and is_in(pd.Series(image_ids, dtype="str"), stored_ids).all()
            ):
                catalog = source.catalog
                if catalog and not is_source_available(store, catalog):
                    catalog = relocate_catalog(
                        store, source, get_file_base_uri(get_source_uri(store, name), source), base_uri
                    )
                return name, source.model_copy(update={"catalog": catalog})
    return None


def build_embedding_records(
    embedding_source: EmbeddingSource,
    source: Source,
    catalog: LoadedCatalog | None,
    stored_records: pd.DataFrame | None,
) -> pd.DataFrame:
    """Return one record per row.

    Unchanged files keep their ids from `stored_records`; missing ones are marked offline.
    """
    if catalog and source.form == "list":
        rows = build_selected_records(catalog, embedding_source.files)
    else:
        rows = pd.concat(
            [
                _build_file_rows(embedding_file, is_source_root=source.form == "file")
                for embedding_file in embedding_source.files
            ],
            ignore_index=True,
        )
    has_image_paths = "at_folder" in rows
    source.catalogued = has_image_paths or bool(catalog)
    if catalog and has_image_paths:
        catalog_rows = catalog.rows.assign(
            path=match_paths(catalog, rows, get_parent_uri(embedding_source.files[0].file), in_containers=True)
        )
        rows = merge_by_path(catalog_rows.drop_duplicates(), rows, "right")
    elif catalog and source.form != "list":
        rows = _join_by_position(catalog, rows, embedding_source.files, stored_records)
    records = add_missing_columns(
        pd.concat([create_empty_catalog(), rows]), {"image_id": "str", "status": "str"}
    ).assign(offline=False)
    if has_image_paths and (generated_mask := is_generated(records, source)).any():
        records["prompt"] = records.prompt.fillna(normalize_prompts(get_captions(records[generated_mask])))
    if stored_records is None or "at_offset" not in stored_records:  # Records of formats 1 and 2 have no row offsets.
        return records
    key_columns = ["at_offset", "modified"]
    if source.form != "file":
        key_columns.append("at_file")
    stored_matches = records[key_columns].merge(
        stored_records[[*key_columns, "image_id", "status"]].drop_duplicates(key_columns), how="left"
    )
    records = records.assign(image_id=stored_matches.image_id, status=stored_matches.status)
    offline_records = stored_records[
        ~is_in(stored_records.at_file, records.at_file.unique()) & stored_records.status.eq("ok")
    ]
    offline_records = offline_records if source.form in ("folder", "pattern") else offline_records.iloc[:0]
    return (
        pd.concat([records, offline_records.assign(offline=True)], ignore_index=True)
        if len(offline_records)
        else records
    )


def _join_by_position(
    catalog: LoadedCatalog,
    rows: pd.DataFrame,
    embedding_files: list[EmbeddingFile],
    stored_records: pd.DataFrame | None,
) -> pd.DataFrame:
    """Join `catalog` to `rows` by position. Raise if it was reordered, which would silently mismatch the rows."""
    file_description = embedding_files[0].name if len(embedding_files) == 1 else "the .npy files together"
    if len(catalog.rows) != len(rows):
        raise UserError(
            f"The catalog has {len(catalog.rows)} rows and {file_description} has {len(rows)}. They must pair up."
        )
    rows = catalog.rows.reset_index(drop=True).join(rows[list(_ROW_LOCATION_COLUMNS)])
    if stored_records is not None and "at_offset" in stored_records and stored_records.modified.equals(rows.modified):
        reordered_paths = rows.path[rows.path.ne(stored_records.path) & is_in(rows.path, stored_records.path)]
        if len(reordered_paths):
            raise UserError(
                f"{reordered_paths.iloc[0]} has changed its row in {catalog.uri}, "
                f"whose rows pair up with those of {file_description} by position. "
                "Restore their order. If the new order is right, `louvre remove` the source first."
            )
    return rows


def _build_file_rows(embedding_file: EmbeddingFile, *, is_source_root: bool) -> pd.DataFrame:
    row_indices = pd.Series(np.arange(embedding_file.shape[0]), dtype="Int64")
    paths = (
        row_indices.astype("str")
        if is_source_root
        else f"{to_printable_name(embedding_file.name)}/" + row_indices.astype("str")
    )
    rows = pd.DataFrame(
        {
            "path": paths,
            "at_file": escape_path(embedding_file.name),
            "at_offset": row_indices,
            "modified": embedding_file.stamp,
        }
    )
    metadata = _read_clip_retrieval_metadata(embedding_file)
    if metadata is None:
        return rows.astype(_ROW_LOCATION_COLUMNS)
    if "image_path" in metadata:
        rows["path"] = metadata.pop("image_path").fillna(paths)
        # img2dataset's numbered directories are shards, not groups.
        rows["at_folder"] = rows.path.str.replace(r"((^|/)\d{5})?(^|/)[^/]*$", "", regex=True)
    return rows.astype(_ROW_LOCATION_COLUMNS).join(metadata.drop(columns=list(RESERVED_COLUMNS), errors="ignore"))


def _read_clip_retrieval_metadata(embedding_file: EmbeddingFile) -> pd.DataFrame | None:
    if not embedding_file.metadata_uri:
        return None
    try:
        with open_uri(embedding_file.metadata_uri) as file:
            table = normalize_metadata(read_scalar_columns(pq.ParquetFile(file)))
    except FileNotFoundError:
        return None
    except CORRUPTION_ERRORS as error:
        raise UserError(
            f"{embedding_file.metadata_uri} is corrupt, or is not a Parquet file. Copy it again."
        ) from error
    row_count = embedding_file.shape[0]
    if len(table) != row_count:
        raise UserError(
            f"{embedding_file.metadata_uri} has {len(table)} rows and {embedding_file.name} has {row_count}. "
            "The row counts must be equal, because rows are paired by position."
        )
    return table


def _compute_row_ids(rows: np.ndarray) -> list[str]:
    return [compute_image_id(row.data) for row in rows]


def ingest_embeddings(
    context: Context, embedding_source: EmbeddingSource, records: pd.DataFrame, stored_ids: set[str]
) -> None:
    """Store the rows whose ids are not in `stored_ids`, and set `image_id` and `status` of `records` in place."""
    is_pending = records.status.isna() | (records.status.ne(OUT_OF_RANGE_STATUS) & ~is_in(records.image_id, stored_ids))
    pending_files = set(records.at_file[is_pending & ~records.offline].unique())
    embedding_files = [
        embedding_file for embedding_file in embedding_source.files if escape_path(embedding_file.name) in pending_files
    ]
    if not embedding_files:
        return
    shard_writer = _EmbeddingShardWriter(context.store, embedding_source.space)
    result_tables = []
    completed_count = 0
    indices_by_file = records.groupby("at_file").indices
    offsets = records.at_offset.to_numpy(np.int64, na_value=0)
    with context.progress.task(
        "Storing embeddings", sum(embedding_file.shape[0] for embedding_file in embedding_files)
    ) as report_progress:
        for embedding_file in embedding_files:
            is_requested = np.zeros(embedding_file.shape[0], bool)
            is_requested[offsets[indices_by_file[escape_path(embedding_file.name)]]] = True
            for start_row in range(0, embedding_file.shape[0], VECTORS_PER_SHARD):
                completed_count += min(VECTORS_PER_SHARD, embedding_file.shape[0] - start_row)
                report_progress(completed_count)
                if not len(selected_indices := np.flatnonzero(is_requested[start_row : start_row + VECTORS_PER_SHARD])):
                    continue
                block = embedding_file.read_rows(start_row, start_row + VECTORS_PER_SHARD)
                block = block if len(selected_indices) == len(block) else block[selected_indices]
                image_ids, is_usable = _compute_row_ids(block), is_in_float16_range(block)
                new_rows = {}
                for row_index, image_id in enumerate(image_ids):
                    if is_usable[row_index] and image_id not in stored_ids:
                        stored_ids.add(image_id)
                        new_rows[image_id] = row_index
                shard_writer.add_rows(
                    list(new_rows), block[list(new_rows.values())].astype(embedding_file.storage_dtype, copy=False)
                )
                location_columns = {
                    "at_file": escape_path(embedding_file.name),
                    "at_offset": start_row + selected_indices,
                }
                result_tables.append(
                    pd.DataFrame(
                        location_columns | {"image_id": pd.Series(image_ids, dtype="str"), "usable": is_usable}
                    )
                )
        shard_writer.flush()
    row_results = records[["at_file", "at_offset"]].merge(pd.concat(result_tables), how="left").set_axis(records.index)
    records["image_id"] = row_results.image_id.fillna(records.image_id)
    records["status"] = (
        row_results.usable.map({True: "ok", False: OUT_OF_RANGE_STATUS}).astype("str").fillna(records.status)
    )


class _EmbeddingShardWriter:
    """Buffers rows into full shards, because clip-retrieval may write thousands of small files."""

    def __init__(self, store: Store, space: Space) -> None:
        self._store, self._space = store, space
        self._image_ids: list[str] = []
        self._blocks: list[np.ndarray] = []

    def add_rows(self, image_ids: list[str], block: np.ndarray) -> None:
        if len(self._image_ids) + len(image_ids) > VECTORS_PER_SHARD:
            self.flush()
        self._image_ids += image_ids
        self._blocks.append(block)
        if len(self._image_ids) == VECTORS_PER_SHARD:
            self.flush()

    def flush(self) -> None:
        if self._image_ids:
            rows = pd.DataFrame({"image_id": self._image_ids, "perceptual_hash": 0})
            commit_shard(
                self._store, self._space, ShardContents(rows, np.concatenate(self._blocks), [b""] * len(rows), {})
            )
        self._image_ids, self._blocks = [], []


def read_source_embeddings(store: Store, manifest: Manifest, image_ids: Iterable[str]) -> dict[str, np.ndarray]:
    """Return, in their storage dtype, the embeddings of those `image_ids` that the sources still contain."""
    requested_ids = set(image_ids)
    embeddings_by_id: dict[str, np.ndarray] = {}
    for name, source in manifest.sources.items():
        if source.space and is_source_available(store, name):
            with suppress(UserError, SourceUnavailableError, OSError):
                for embedding_file, block in _read_candidate_blocks(store, name, source, requested_ids):
                    id_row_pairs = zip(_compute_row_ids(block), block, strict=True)
                    embeddings_by_id |= {
                        image_id: row.astype(embedding_file.storage_dtype)
                        for image_id, row in id_row_pairs
                        if image_id in requested_ids
                    }
    return embeddings_by_id


def _read_candidate_blocks(
    store: Store, name: str, source: Source, requested_ids: set[str]
) -> Iterator[tuple[EmbeddingFile, np.ndarray]]:
    uri = get_source_uri(store, name)
    records = store.get_records_table(name).read() if store.get_records_table(name).exists() else None
    for embedding_file in list_embedding_files(
        uri, source, find_entries(uri, source.form) if source.form != "list" else None
    ):
        starts: Iterable[int] = range(0, embedding_file.shape[0], VECTORS_PER_SHARD)
        if records is not None and "at_offset" in records and records.modified.eq(embedding_file.stamp).any():
            row_offsets = records.at_offset[
                records.modified.eq(embedding_file.stamp) & is_in(records.image_id, requested_ids)
            ]
            starts = [start for start in starts if row_offsets.between(start, start + VECTORS_PER_SHARD - 1).any()]
        yield from ((embedding_file, embedding_file.read_rows(start, start + VECTORS_PER_SHARD)) for start in starts)
