"""Partial reads of stored codes, and the index files that let queries avoid scanning all codes or all concepts."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors import safe_open

from interp.workspace.atomic_files import write_file_atomically
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.errors import translate_read_errors
from interp.workspace.parquet import TableFile
from interp.workspace.store import Store

ACTIVATION_DTYPE = np.dtype([("row", "<u4"), ("activation", "<f4")])


def get_layout_table(dictionary_store: DictionaryStore) -> TableFile:
    return TableFile(dictionary_store.path / "layout.parquet")


def list_sweep_tables(store: Store) -> list[TableFile]:
    """Return the result tables of all sweeps, newest first."""
    pattern = store.get_sweep_table("[!.]*").path
    return [TableFile(path) for path in sorted(pattern.parent.glob(pattern.name), key=os.path.getmtime, reverse=True)]


def read_code_rows(path: Path, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Read the ascending `rows` from the codes file `path`, loading only the range that they span.

    Return the number of active concepts in each row, the concept ids and their activations.
    """
    with translate_read_errors(path), safe_open(path, "numpy") as file:
        row_offsets = file.get_tensor("indptr")
        entry_counts, span = (
            row_offsets[rows + 1] - row_offsets[rows],
            slice(int(row_offsets[rows[0]]), int(row_offsets[rows[-1] + 1])),
        )
        if not entry_counts.any():
            return entry_counts, np.empty(0, np.int32), np.empty(0, np.float32)
        offsets = np.arange(entry_counts.sum()) + np.repeat(
            row_offsets[rows] - span.start - (entry_counts.cumsum() - entry_counts), entry_counts
        )
        return entry_counts, file.get_slice("indices")[span][offsets], file.get_slice("data")[span][offsets]


class ConceptMajorCodes:
    """All codes of one version of the corpus, sorted by concept.

    The `statistics` table has each concept's entry count.
    """

    def __init__(self, dictionary_store: DictionaryStore, contents_hash: str) -> None:
        self.path: Path = dictionary_store.path / "by-concept" / f"{contents_hash}.npy"

    def read(self, start: int, end: int) -> np.ndarray:
        """Return the entries in [`start`, `end`)."""
        with translate_read_errors(self.path):
            return np.array(np.load(self.path, mmap_mode="r")[start:end])

    def write(self, blocks: Iterable[np.ndarray], entry_count: int) -> None:
        """Write `blocks`, with `entry_count` entries in total, and delete the files of other corpus versions."""
        for old_path in self.path.parent.glob("*.npy"):
            old_path.unlink()
        with write_file_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
            header = {"descr": ACTIVATION_DTYPE.descr, "fortran_order": False, "shape": (entry_count,)}
            np.lib.format.write_array_header_1_0(file, header)
            for block in blocks:
                file.write(block.data)
