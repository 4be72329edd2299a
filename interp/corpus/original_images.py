"""Locating and reading the original files of a workspace's images, in any kind of source."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd
from PIL import Image

from interp.corpus.columns import (
    LOCATION_COLUMNS,
    build_location_table,
    find_indices,
    is_in,
    join_uris,
    sort_by_storage_order,
)
from interp.corpus.directory_scan import compute_image_id
from interp.corpus.sources.container_readers import TAR_COMPRESSIONS
from interp.corpus.sources.locations import (
    Location,
    close_cached_container,
    read_locations,
    to_locations,
    unescape_path,
)
from interp.corpus.sources.uris import (
    SourceUnavailableError,
    get_file_base_uri,
    get_path_base_uri,
    get_source_uri,
    is_source_available,
    is_url,
)
from interp.workspace.manifest import Manifest
from interp.workspace.store import Store
from sae.errors import UserError
from sae.images import read_image

MIN_DECODED_SIDE = 1024
"""A large JPEG is decoded at a reduced scale that keeps at least this many pixels per side."""
_MAX_INTERACTIVE_OFFSET_BYTES = 200 * 10**6


def get_image_uris(store: Store, records: pd.DataFrame) -> pd.Series:
    """Return an absolute path or URL for each of `records`, which have `source` and `path`.

    For a container member, the member's path follows that of the container.
    """
    sources, uris = store.read_manifest().sources, records.path.astype("str").reset_index(drop=True)
    for name, indices in records.groupby("source", observed=True).indices.items():
        uris.iloc[indices] = join_uris(
            get_path_base_uri(get_source_uri(store, str(name)), sources[str(name)]), uris.iloc[indices]
        )
    return uris.set_axis(records.index)


def get_embedding_uris(store: Store, records: pd.DataFrame) -> pd.Series:
    """Return the file and row of each precomputed embedding in `records`, as in `/data/vectors.npy/17`.

    `records` need `source` and `image_id`. The result is null for image files.
    """
    sources, uris = store.read_manifest().sources, pd.Series(index=range(len(records)), dtype="str")
    for name, indices in records.groupby("source", observed=True).indices.items():
        source, table = sources[str(name)], store.get_records_table(str(name))
        if source.space and "at_offset" in table.read_column_names():
            stored_records = table.read(["image_id", "at_file", "at_offset"])
            stored_records = stored_records.iloc[find_indices(records.image_id.iloc[indices], stored_records.image_id)]
            files = join_uris(
                get_file_base_uri(get_source_uri(store, str(name)), source), stored_records.at_file.map(unescape_path)
            )
            uris.iloc[indices] = files + "/" + stored_records.at_offset.astype("str")
    return uris.set_axis(records.index)


def locate_records(store: Store, records: pd.DataFrame) -> pd.DataFrame:
    """Return the location table of `records`, which have `source`, `path` and `image_id`, indexed by position.

    Precomputed embeddings have no location, and are omitted.
    """
    sources, tables = store.read_manifest().sources, [build_location_table("", _create_empty_records())]
    for name, indices in records.groupby("source", observed=True).indices.items():
        if (source := sources.get(str(name))) is None or source.space:
            continue
        rows, table = records.iloc[indices][["path", "image_id"]].astype("str"), store.get_records_table(str(name))
        if columns := [column for column in table.read_column_names() if column in LOCATION_COLUMNS]:
            path_filter = {"path": rows.path.iloc[0]} if len(rows) == 1 else {}
            stored_records = table.read(["path", "bytes", *columns], **path_filter)
            rows = rows.merge(stored_records[is_in(stored_records.path, rows.path)].drop_duplicates("path"), how="left")
        tables.append(
            build_location_table(get_file_base_uri(get_source_uri(store, str(name)), source), rows).set_axis(indices)
        )
    return pd.concat(tables).sort_index()


def read_originals(store: Store, records: pd.DataFrame) -> Iterator[tuple[int, bytes | None]]:
    """Yield the position and bytes of each of `records`, in storage order; None for a missing or changed file."""
    location_table = locate_records(store, records)
    yield from ((index, None) for index in sorted(set(range(len(records))) - set(location_table.index)))
    yield from _read_verified_images(location_table)


def read_first_originals(store: Store, records: pd.DataFrame, limit: int) -> Iterator[tuple[int, bytes]]:
    """Like `read_originals`, for the first `limit` distinct available images. A server error skips all remote files."""
    location_table = locate_records(store, records)
    seen_ids: set[str] = set()
    start = 0
    while len(seen_ids) < limit and start < len(location_table):
        end = start + limit - len(seen_ids)
        batch = location_table.iloc[start:end]
        start = end
        try:
            for index, image_bytes in _read_verified_images(batch):
                if image_bytes is not None and (image_id := batch.image_id[index]) not in seen_ids:
                    seen_ids.add(image_id)
                    yield index, image_bytes
        except SourceUnavailableError:
            remaining_rows = location_table.iloc[start:]
            location_table, start = remaining_rows[~remaining_rows.file.str.contains("://")], 0


def _read_verified_images(location_table: pd.DataFrame) -> Iterator[tuple[int, bytes | None]]:
    image_ids, record_indices = location_table.image_id.tolist(), location_table.index.tolist()
    try:
        for index, image_bytes in read_locations(to_locations(location_table)):
            yield (
                record_indices[index],
                image_bytes
                if isinstance(image_bytes, bytes) and compute_image_id(image_bytes) == image_ids[index]
                else None,
            )
    finally:
        close_cached_container()


def locate_images(store: Store, manifest: Manifest, image_ids: Iterable[str]) -> dict[str, Location]:
    """Return one existing location for each of `image_ids` that has any, in the order in which `add` embeds them."""
    requested_ids, tables = list(image_ids), [_create_empty_records().assign(offline=False)]
    for name, source in manifest.sources.items():
        if not source.space and is_source_available(store, name) and store.get_records_table(name).exists():
            records = store.get_records_table(name).read(["path", "image_id", "offline"])
            tables.append(records[is_in(records.image_id, requested_ids)].assign(source=name))
    records = pd.concat(tables, ignore_index=True)
    location_table = sort_by_storage_order(locate_records(store, records))
    # Offline files come last but are still tried, since they may have been restored.
    location_table = location_table.iloc[records.offline[location_table.index].eq(True).argsort(kind="stable")]
    location_by_id: dict[str, Location] = {}
    for image_id, location in zip(location_table.image_id.tolist(), to_locations(location_table), strict=True):
        if image_id not in location_by_id and (is_url(location.file) or Path(location.file).is_file()):
            location_by_id[image_id] = location
    return location_by_id


def get_fast_locations(store: Store, records: pd.DataFrame) -> list[Location]:
    """Return the locations of `records` that suit interactive use: local, and not deep in a compressed tar file."""
    return [
        location
        for location in to_locations(locate_records(store, records))
        if not is_url(location.file)
        and not (location.packing in TAR_COMPRESSIONS and location.offset > _MAX_INTERACTIVE_OFFSET_BYTES)
    ]


def open_original(image_id: str, image_locations: Sequence[Location], thumbnail: bytes | None) -> Image.Image:
    """Open `image_id` from the first of `image_locations` that is readable and unchanged, or else from `thumbnail`."""
    try:
        for _, image_bytes in read_locations(image_locations):
            if isinstance(image_bytes, bytes) and compute_image_id(image_bytes) == image_id:
                return read_image(image_bytes, MIN_DECODED_SIDE)
    finally:
        close_cached_container()
    if not thumbnail:
        raise UserError(f"Image {image_id!r} has no original file or thumbnail in this workspace.")
    return read_image(thumbnail)


def _create_empty_records() -> pd.DataFrame:
    return pd.DataFrame(columns=["source", "path", "image_id"], dtype="str")
