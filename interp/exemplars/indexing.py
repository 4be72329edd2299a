"""The `index` job: codes for every shard, statistics for every concept, then the FAISS worker."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from interp.corpus.records import iter_live_shards
from interp.exemplars.concept_map import compute_concept_map
from interp.exemplars.distribution_shift import get_poor_fit_warning
from interp.exemplars.faiss_client import call_faiss_worker
from interp.exemplars.staleness import get_index_staleness
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.runtime.executor import ModelProvider, WorkerResources, map_shards
from interp.text import format_count
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.index_files import ACTIVATION_DTYPE, ConceptMajorCodes, get_layout_table
from interp.workspace.manifest import Manifest
from interp.workspace.store import Store
from sae.errors import UserError
from sae.metrics import compute_squared_errors

HISTOGRAM_BINS = 24
CODES_PER_BLOCK = 2**25
_LiveRows = dict[str, np.ndarray]
"""The live row indices of each shard. Computing them takes a second per million images, so they are cached."""


def build_index(context: Context, *, before_unlock: Callable[[Context], None]) -> Outcome:
    """Write the missing or stale index files, then call `before_unlock` while the index lock is still held."""
    store, dictionary_store = context.store, context.get_dictionary_store()
    encoded_count = 0
    with dictionary_store.lock_artefact("index"):
        manifest = store.read_manifest()
        if not manifest.n_images:
            raise UserError("This workspace has no images. Run `louvre add DIR`.")
        staleness = get_index_staleness(store, manifest, dictionary_store)
        unencoded_shards, unindexed_shards = staleness.unencoded_shards, staleness.unindexed_shards
        # A repair restores embeddings from their copy in the FAISS index, so corrupt ones must not be indexed.
        store.verify_embedding_checksums(dict.fromkeys(unencoded_shards + unindexed_shards))
        if unencoded_shards:
            paths = [store.get_shard(name).embeddings_path for name in unencoded_shards]
            shard_sizes = [manifest.shards[name] for name in unencoded_shards]
            with map_shards(
                context,
                "Encoding",
                _encode_shards,
                paths,
                shard_sizes,
                WorkerResources.DICTIONARY | WorkerResources.ARRAYS,
            ) as shard_results:
                for name, (codes, errors) in zip(unencoded_shards, shard_results, strict=True):
                    dictionary_store.write_codes(name, codes, errors)
            encoded_count = sum(shard_sizes)
        get_live_rows = cache(lambda: {shard.name: rows for shard, _, rows in iter_live_shards(store, manifest)})
        by_concept_file = ConceptMajorCodes(dictionary_store, manifest.content_hash)
        if staleness.statistics_stale:
            _write_statistics(manifest, dictionary_store, get_live_rows())
        if unindexed_shards or staleness.exemplars_stale:
            call_faiss_worker(store, "index", dictionary=dictionary_store.id, manifest=manifest.model_dump(mode="json"))
        if not by_concept_file.path.exists():
            image_counts = dictionary_store.statistics.read(["n_images"]).n_images.to_numpy()
            by_concept_file.write(
                _iter_concept_blocks(manifest, dictionary_store, get_live_rows(), image_counts), int(image_counts.sum())
            )
        if not (table := get_layout_table(dictionary_store)).exists():
            table.write(compute_concept_map(dictionary_store.dictionary.decoder))
        before_unlock(context)
    warning = get_poor_fit_warning(dictionary_store)
    message = f"{format_count(manifest.n_images, 'image')} indexed, {encoded_count:,} of them newly encoded."
    details = {"images": manifest.n_images, "encoded": encoded_count, "poor_fit": bool(warning)}
    return Outcome("index", f"{message}\n  {warning}" if warning else message, details)


def _encode_shards(models: ModelProvider, paths: Sequence[Path]) -> Iterator[tuple[sparse.csr_array, np.ndarray]]:
    """Yield the codes and squared reconstruction errors of each embeddings file in `paths`."""
    for embeddings in map(models.read_array, paths):
        codes = models.dictionary.encode(embeddings, models.settings.device)
        yield codes, compute_squared_errors(models.dictionary, embeddings, codes)


def iter_live_codes(
    store: Store, manifest: Manifest, dictionary_store: DictionaryStore
) -> Iterator[tuple[np.ndarray, sparse.csr_array]]:
    """Yield the image ids and codes of the live rows of each shard in `manifest`."""
    for shard, image_ids, rows in iter_live_shards(store, manifest):
        yield image_ids.to_numpy(), dictionary_store.read_codes(shard.name)[0][rows]


def _iter_concept_blocks(
    manifest: Manifest, dictionary_store: DictionaryStore, live_rows: _LiveRows, image_counts: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the live codes sorted by concept, in blocks of about `CODES_PER_BLOCK` entries.

    `image_counts` has the number of entries of each concept. Each block takes one pass over the shards, which bounds
    memory.
    """
    shard_offsets = np.cumsum([0, *manifest.shards.values()])
    start_offsets = image_counts.cumsum() - image_counts
    for concepts in np.split(
        np.arange(len(image_counts)), np.flatnonzero(np.diff(start_offsets // CODES_PER_BLOCK)) + 1
    ):
        block = np.empty(image_counts[concepts].sum(), ACTIVATION_DTYPE)
        write_offsets = start_offsets[concepts] - start_offsets[concepts[0]]
        for (name, rows), offset in zip(live_rows.items(), shard_offsets, strict=False):
            columns = dictionary_store.read_codes(name)[0][rows][:, concepts[0] : concepts[-1] + 1].tocsc()
            added_counts = np.diff(columns.indptr)
            entry_indices = np.arange(columns.nnz) + np.repeat(write_offsets - columns.indptr[:-1], added_counts)
            block["row"][entry_indices], block["activation"][entry_indices] = (
                offset + rows[columns.indices],
                columns.data,
            )
            write_offsets += added_counts
        yield block


def _write_statistics(manifest: Manifest, dictionary_store: DictionaryStore, live_rows: _LiveRows) -> None:
    """Write each concept's activation statistics, and each shard's median reconstruction error."""
    concept_count = dictionary_store.record.concepts
    activation_sums, max_activations = np.zeros(concept_count), np.zeros(concept_count, np.float32)
    shard_fits = []
    for name, rows in live_rows.items():
        codes, errors = dictionary_store.read_codes(name)
        codes, errors = codes[rows], errors[rows]
        activation_sums += np.bincount(codes.indices, codes.data, concept_count)
        np.maximum.at(max_activations, codes.indices, codes.data)
        if len(rows):
            shard_fits.append((name, len(rows), float(np.median(errors))))
    fit_table = pd.DataFrame(shard_fits, columns=["shard", "n_images", "median_error"])
    # A second pass, since each histogram runs from 0 to its concept's maximum.
    histograms = np.zeros((concept_count, HISTOGRAM_BINS), np.int64)
    for name, rows in live_rows.items():
        codes = dictionary_store.read_codes(name)[0][rows]
        bins = np.minimum(codes.data / max_activations[codes.indices] * HISTOGRAM_BINS, HISTOGRAM_BINS - 1).astype(int)
        np.add.at(histograms, (codes.indices, bins), 1)
    statistics = {
        "concept": np.arange(concept_count),
        "n_images": histograms.sum(axis=1),
        "mean_activation": activation_sums / fit_table.n_images.sum(),
        "max_activation": max_activations,
        "histogram": list(histograms),
    }
    dictionary_store.fit.write(fit_table, manifest.content_hash)
    dictionary_store.statistics.write(pd.DataFrame(statistics), manifest.content_hash)
