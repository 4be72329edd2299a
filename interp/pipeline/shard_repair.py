"""Rebuilding a corrupt shard, from its valid files where they suffice, and otherwise from the sources."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice

import numpy as np
import pandas as pd

from interp.corpus.decoding import DecodedImage, decode_image
from interp.corpus.embedding import ShardContents, embed_shard
from interp.corpus.original_images import locate_images
from interp.corpus.sources.locations import read_locations
from interp.pipeline.file_validation import compute_vector_ids
from interp.runtime.context import Context
from interp.text import format_count
from interp.workspace.atomic_files import delete_stored_file, hash_values
from interp.workspace.errors import CorruptFileError, mark_file_corrupt
from interp.workspace.index_files import ConceptMajorCodes
from interp.workspace.inventory import quarantine_path
from interp.workspace.manifest import Manifest
from interp.workspace.shards import Shard
from sae.errors import LouvreError

SHARD_FILE_KINDS = ("rows", "embeddings", "thumbnails")
LOST_IMAGE_STATUS = "lost with a damaged shard"


class SourceUnavailableError(LouvreError):
    """The images needed to rebuild a shard cannot be read. No file was changed."""


class ShardRebuilder:
    """Use it while the store is locked exclusively. `corrupt_kinds` maps each shard to its kinds of corrupt file."""

    def __init__(
        self, context: Context, manifest: Manifest, corrupt_kinds: Mapping[str, Collection[str]], *, drop_lost: bool
    ) -> None:
        assert manifest.space
        self._context, self._store, self._manifest, self._space = context, context.store, manifest, manifest.space
        self._corrupt_kinds, self._drop_lost = corrupt_kinds, drop_lost
        self.embedded_count = self.dropped_count = 0

    def rebuild_shard(self, shard_name: str) -> None:
        """Rebuild `shard_name`. Raises `SourceUnavailableError` for unreadable images, unless `drop_lost`."""
        shard, kinds = self._store.get_shard(shard_name), self._corrupt_kinds[shard_name]
        vectors = self._recover_vectors(shard, kinds)
        image_ids = self._recovered_image_ids[shard_name] if "rows" in kinds else shard.read_image_ids().tolist()
        if hash_values(image_ids) != shard_name:
            vectors = None  # Their image ids are unknown.
        if vectors is not None and not {"rows", "thumbnails"} & set(kinds):
            shard.write_embeddings(vectors)
            return
        shard_data = self._fetch_images(image_ids, vectors)
        lost_records = self._referencing_records[
            self._referencing_records.image_id.isin(set(image_ids) - set(shard_data.rows.image_id))
        ]
        if len(lost_records) and not self._drop_lost:
            raise _create_unavailable_error(shard, kinds, lost_records)
        if len(lost_records) and vectors is not None and "rows" not in kinds:
            quarantine_path(self._store, shard.thumbnails_path)
            thumbnails = dict(zip(shard_data.rows.image_id, shard_data.thumbnails, strict=True))
            shard_data = ShardContents(
                shard.images.read(), vectors, [thumbnails.get(image_id, b"") for image_id in image_ids], {}
            )
        if shard_data.name == shard_name:
            self._rewrite_shard_files(
                shard, kinds, shard_data, new_vectors=vectors is None and bool(self._space.library)
            )
        else:
            self._replace_shard(shard, shard_data, lost_records)

    def _recover_vectors(self, shard: Shard, kinds: Collection[str]) -> np.ndarray | None:
        """Return the embeddings of `shard` from their file or the FAISS index, or else None."""
        if "embeddings" not in kinds:
            return np.array(shard.read_embeddings())
        if "index" not in kinds:
            with suppress(CorruptFileError):  # There may be no index yet.
                index_copy = np.array(shard.read_index_vectors(self._manifest.shards[shard.name], self._space.dim))
                # Precomputed embeddings may have had a higher precision than the index.
                return (
                    index_copy
                    if self._space.library or hash_values(compute_vector_ids(index_copy)) == shard.name
                    else None
                )
        return None

    @cached_property
    def _referencing_records(self) -> pd.DataFrame:
        """The records that reference a shard's image. Those of an unfinished `add` have no status yet."""
        frames = [pd.DataFrame(columns=["source", "path", "image_id", "status"], dtype="str")]
        for name in self._manifest.sources:
            if (records := self._store.get_records_table(name)).exists():
                frames.append(records.read(["path", "image_id", "status"]).assign(source=name))
        all_records = pd.concat(frames, ignore_index=True)
        return all_records[all_records.status.eq("ok") | all_records.status.isna()]

    @cached_property
    def _recovered_image_ids(self) -> dict[str, list[str]]:
        """The image ids of each shard whose rows are corrupt, assigned from the images in no valid shard.

        A shard's name is the hash of its image ids, so it verifies a candidate assignment.
        """
        sizes = {
            name: image_count
            for name, image_count in self._manifest.shards.items()
            if "rows" in self._corrupt_kinds.get(name, ())
        }
        unassigned_ids = self._referencing_records.image_id[self._referencing_records.status.eq("ok")].drop_duplicates()
        for name in self._manifest.shards.keys() - sizes.keys():
            unassigned_ids = unassigned_ids[~unassigned_ids.isin(self._store.get_shard(name).read_image_ids())]
        orders = [unassigned_ids.tolist()]
        if self._space.library:
            orders.append(list(locate_images(self._store, self._manifest, orders[0])))
        ids_by_shard: dict[str, list[str]] = {}
        assigned_ids: set[str] = set()
        for name, size in sizes.items():
            candidates = [
                list(islice((image_id for image_id in order if image_id not in assigned_ids), size)) for order in orders
            ]
            if not self._space.library and "embeddings" not in self._corrupt_kinds[name]:
                candidates.append(compute_vector_ids(self._store.get_shard(name).read_embeddings()))
            if matches := [candidate for candidate in candidates if hash_values(candidate) == name]:
                ids_by_shard[name] = matches[0]
                assigned_ids.update(matches[0])
        remaining_ids = (image_id for image_id in orders[0] if image_id not in assigned_ids)
        return ids_by_shard | {
            name: list(islice(remaining_ids, size)) for name, size in sizes.items() if name not in ids_by_shard
        }

    def _fetch_images(self, image_ids: list[str], vectors: np.ndarray | None) -> ShardContents:
        """Return shard data for the readable `image_ids`, in order. Embeds them only if `vectors` is None."""
        vectors_by_id = {} if vectors is None else dict(zip(image_ids, vectors, strict=True))
        if not self._space.library:
            from interp.corpus.precomputed.embedding_source import read_source_embeddings

            vectors_by_id = vectors_by_id or read_source_embeddings(self._store, self._manifest, image_ids)
            rows = pd.DataFrame(
                {"image_id": [image_id for image_id in image_ids if image_id in vectors_by_id], "perceptual_hash": 0}
            )
            return ShardContents(
                rows, np.array([vectors_by_id[image_id] for image_id in rows.image_id]), [b""] * len(rows), {}
            )
        locations = locate_images(self._store, self._manifest, image_ids)
        pending_locations = {image_id: locations[image_id] for image_id in image_ids if image_id in locations}
        if pending_locations and not vectors_by_id:
            shard_data = embed_shard(self._context.encoder, pending_locations)
            self.embedded_count += len(shard_data.rows)
            return shard_data
        readable_ids, decoded_by_id = list(pending_locations), {}
        for index, image_bytes in read_locations(list(pending_locations.values())):
            if isinstance(image_bytes, bytes) and isinstance(
                decoded_image := decode_image(readable_ids[index], image_bytes, self._space), DecodedImage
            ):
                decoded_by_id[readable_ids[index]] = decoded_image.row, decoded_image.thumbnail
        readable_ids = [image_id for image_id in readable_ids if image_id in decoded_by_id]
        rows = pd.DataFrame(
            [decoded_by_id[image_id][0] for image_id in readable_ids], columns=None if readable_ids else ["image_id"]
        )
        return ShardContents(
            rows,
            np.array([vectors_by_id[image_id] for image_id in readable_ids]),
            [decoded_by_id[image_id][1] for image_id in readable_ids],
            {},
        )

    def _rewrite_shard_files(
        self, shard: Shard, kinds: Collection[str], shard_data: ShardContents, *, new_vectors: bool
    ) -> None:
        if new_vectors:
            # Another machine or release can round differently, so all derived files are deleted.
            for dictionary_store in self._store.list_all_dictionary_stores():
                tables = (
                    dictionary_store.statistics,
                    dictionary_store.exemplars,
                    dictionary_store.profiles,
                    dictionary_store.deviations,
                )
                for path in (
                    ConceptMajorCodes(dictionary_store, self._manifest.content_hash).path,
                    *(table.path for table in tables),
                ):
                    delete_stored_file(path)
                dictionary_store.get_codes_path(shard.name).unlink(missing_ok=True)
            shard.index_path.unlink(missing_ok=True)
        if "embeddings" in kinds:
            shard.write_embeddings(shard_data.embeddings)
        if {"rows", "thumbnails"} & set(kinds):
            rows = shard_data.rows if "rows" in kinds else shard.images.read()
            mark_file_corrupt(shard.images.path)  # Or a crash between the two files would go unnoticed.
            shard.write_images(rows, shard_data.thumbnails)

    def _replace_shard(self, old_shard: Shard, shard_data: ShardContents, lost_records: pd.DataFrame) -> None:
        """Replace `old_shard` with `shard_data`, which has other image ids and therefore another name."""
        if len(shard_data.rows):
            self._store.get_shard(shard_data.name).write(shard_data.rows, shard_data.embeddings, shard_data.thumbnails)
        for name, rows in lost_records.groupby("source"):
            records = (table := self._store.get_records_table(str(name))).read()
            table.write(
                records.assign(status=records.status.mask(records.image_id.isin(rows.image_id), LOST_IMAGE_STATUS))
            )
        with self._store.update_manifest() as manifest:
            shards = [
                (shard_data.name, len(shard_data.rows)) if shard_entry[0] == old_shard.name else shard_entry
                for shard_entry in manifest.shards.items()
            ]
            manifest.shards = {name: size for name, size in shards if size}
            manifest.n_images -= lost_records.image_id.nunique()
            for name, record_count in lost_records.source.value_counts().items():
                source = manifest.sources[str(name)]
                source.skipped = source.skipped | {
                    LOST_IMAGE_STATUS: source.skipped.get(LOST_IMAGE_STATUS, 0) + record_count
                }
        self.dropped_count += lost_records.image_id.nunique()
        for path in old_shard.files.values():
            if len(lost_records):
                quarantine_path(self._store, path)
            delete_stored_file(path)


def _create_unavailable_error(
    shard: Shard, kinds: Collection[str], lost_records: pd.DataFrame
) -> SourceUnavailableError:
    kind_names, first_record = " and ".join(kind for kind in SHARD_FILE_KINDS if kind in kinds), lost_records.iloc[0]
    return SourceUnavailableError(
        f"The {kind_names} of shard {shard.name} are damaged, and "
        f"{format_count(lost_records.image_id.nunique(), 'image')} of it cannot be read, such as {first_record.path} "
        f"in {first_record.source}. Nothing was deleted. Restore them (or `louvre add` a moved source) and run this "
        "again, or continue without them: `louvre repair --drop-lost`."
    )
