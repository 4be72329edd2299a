"""Erasing the thumbnails of images that have left the workspace, and restoring those of images that return."""

from collections.abc import Iterable

import pandas as pd

from interp.corpus.columns import build_location_table, is_in, sort_by_storage_order
from interp.corpus.decoding import DecodedImage, decode_image
from interp.corpus.sources.locations import read_locations, to_locations
from interp.workspace.shards import Shard
from interp.workspace.store import Store


def erase_unreferenced_thumbnails(store: Store, shard: Shard, live_ids: pd.Series) -> None:
    """Erase the thumbnails in `shard` of the images that are not in `live_ids`."""
    rows = shard.images.read(["image_id", "thumbnail_length"])
    erased_ids = rows.image_id[rows.thumbnail_length.gt(0) & ~is_in(rows.image_id, live_ids)]
    _replace_thumbnails(store, shard, dict.fromkeys(erased_ids, b""))


def restore_thumbnails(store: Store, shards: Iterable[Shard], base_uri: str, records: pd.DataFrame) -> None:
    """Recreate the thumbnails that `shards` lack for `records`, whose file names are relative to `base_uri`."""
    space = store.read_manifest().space
    for shard in shards:
        assert space
        erased_ids = shard.images.read(["image_id"], thumbnail_length=0).image_id
        if erased_ids.empty:
            continue
        pending_records = records[is_in(records.image_id, erased_ids)].drop_duplicates("image_id")
        location_table = sort_by_storage_order(build_location_table(base_uri, pending_records))
        thumbnails = {}
        for index, data in read_locations(to_locations(location_table)):
            image_id = location_table.image_id.iloc[index]
            if isinstance(data, bytes) and isinstance(image := decode_image(image_id, data, space), DecodedImage):
                thumbnails[image_id] = image.thumbnail
        _replace_thumbnails(store, shard, thumbnails)


def _replace_thumbnails(store: Store, shard: Shard, thumbnails: dict[str, bytes]) -> None:
    if thumbnails:
        store.verify_checksums([shard.thumbnails_path])  # Rewriting would record a valid checksum for corrupt bytes.
        shard.replace_thumbnails(thumbnails)
