"""Queries by concept or by image on the files that `index` stores for one dictionary."""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from interp.exemplars.concept_map import compute_concept_map
from interp.results.record_index import RecordIndex
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.index_files import ConceptMajorCodes, get_layout_table, read_code_rows
from interp.workspace.parquet import TableFile
from sae.errors import UserError

MAX_CONCEPTS_FOR_ON_DEMAND_LAYOUT = 2048
"""Up to this many concepts, computing a missing layout takes less than a second."""
MAX_CACHED_CODE_ENTRIES = 5_000_000


class CodeIndex:
    """The statistics, exemplars, layout and codes of one dictionary. Each is read on first use."""

    def __init__(self, dictionary_store: DictionaryStore, record_index: RecordIndex, contents_hash: str) -> None:
        self._dictionary_store, self._record_index, self._contents_hash = dictionary_store, record_index, contents_hash

    @cached_property
    def statistics(self) -> pd.DataFrame:
        return require_table(self._dictionary_store.statistics, "index").read()

    @cached_property
    def exemplars(self) -> pd.DataFrame:
        return require_table(self._dictionary_store.exemplars, "index").read()

    @cached_property
    def _exemplar_offsets(self) -> np.ndarray:
        return self.exemplars.concept.searchsorted(np.arange(self._dictionary_store.record.concepts + 1))

    def get_exemplars(self, concept: int) -> pd.DataFrame:
        """Return the rows of `exemplars` for `concept`, the strongest first."""
        return self.exemplars.iloc[slice(*self._exemplar_offsets[concept : concept + 2])]

    def get_exemplar_ids(self, concept: int) -> list[str]:
        """Return the image ids of the exemplars of `concept`, the strongest first."""
        return self._exemplar_ids[slice(*self._exemplar_offsets[concept : concept + 2])].tolist()

    @cached_property
    def _exemplar_ids(self) -> pd.api.extensions.ExtensionArray:
        return self.exemplars.image_id.array

    @cached_property
    def layout(self) -> pd.DataFrame | None:
        if (table := get_layout_table(self._dictionary_store)).exists():
            return table.read()
        return (
            compute_concept_map(self._dictionary_store.dictionary.decoder)
            if self._dictionary_store.record.concepts <= MAX_CONCEPTS_FOR_ON_DEMAND_LAYOUT
            else None
        )

    @cached_property
    def _column_offsets(self) -> np.ndarray | None:
        is_current = self._dictionary_store.statistics.read_input_hash() == self._contents_hash
        return np.cumsum([0, *self.statistics.n_images]) if is_current else None

    def read_concept_column(self, concept: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of all images in which `concept` is active, ascending, and their activations."""
        codes_by_concept = ConceptMajorCodes(self._dictionary_store, self._contents_hash)
        if codes_by_concept.path.exists() and self._column_offsets is not None:
            entries = codes_by_concept.read(*self._column_offsets[concept : concept + 2])
            return entries["row"].astype(np.int64), entries["activation"]
        live_rows = np.flatnonzero(self._record_index.live_mask)
        codes = (
            self.read_codes(live_rows, concept) if self._all_codes is None else self._all_codes[:, [concept]].tocoo()
        )
        return live_rows[codes.row], codes.data

    @cached_property
    def _all_codes(self) -> sparse.csc_array | None:
        """The codes of all live images, or None if there are more than `MAX_CACHED_CODE_ENTRIES`.

        A page queries dozens of concepts, and without this cache each query would read every shard.
        """
        fits_in_cache = self.statistics.n_images.sum() <= MAX_CACHED_CODE_ENTRIES
        return self.read_codes(np.flatnonzero(self._record_index.live_mask)).tocsc() if fits_in_cache else None

    def read_codes(self, rows: np.ndarray, only_concept: int | None = None) -> sparse.coo_array:
        """Return the (rows, concepts) codes of `rows`, restricted to `only_concept` if it is given.

        Unknown rows and rows that are not yet indexed are empty.
        """
        entry_blocks = [(np.empty(0, np.float32), np.empty(0, np.int64), np.empty(0, np.int64))]
        for shard, output_indices, shard_rows in self._record_index.image_lookup.group_by_shard(rows):
            if (path := self._dictionary_store.get_codes_path(shard.name)).exists():
                entry_counts, concepts, shard_activations = read_code_rows(path, shard_rows)
                entry_mask = slice(None) if only_concept is None else concepts == only_concept
                entry_blocks.append(
                    (
                        shard_activations[entry_mask],
                        output_indices.repeat(entry_counts)[entry_mask],
                        concepts[entry_mask],
                    )
                )
        activations, row_indices, column_indices = map(np.concatenate, zip(*entry_blocks, strict=True))
        return sparse.coo_array(
            (activations, (row_indices, column_indices)), (len(rows), self._dictionary_store.record.concepts)
        )


def require_table(table: TableFile, stage: str) -> TableFile:
    """Return `table`, or raise `UserError` naming the `stage` that creates it if it does not exist."""
    if not table.exists():
        raise UserError(f"There is no {table.path.stem} table yet. Run `louvre {stage}`.")
    return table
