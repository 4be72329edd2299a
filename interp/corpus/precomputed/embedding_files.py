"""Finding and reading `.npy` files of precomputed embeddings, and determining their embedding space."""

import io
import re
from dataclasses import dataclass
from functools import cached_property
from tokenize import TokenError

import numpy as np
import pandas as pd

from interp.corpus.directory_scan import IMAGE_SUFFIX_PATTERN
from interp.corpus.scanning.archives import CATALOG_NAME_PATTERN
from interp.corpus.scanning.containers import hash_to_integer
from interp.corpus.sources.locations import unescape_path
from interp.corpus.sources.uris import is_url, join_uri, open_uri
from interp.workspace.manifest import Source
from interp.workspace.store import Store
from sae.errors import UserError
from sae.space import Space

_CLIP_RETRIEVAL_PATTERN = r"(?:^|/)img_emb/img_emb_(\d+)\.npy$"
_SAMPLED_ROW_COUNT = 128
_UNIT_NORM_TOLERANCE = 2e-3
"""float16 preserves a norm of 1 to about 5e-4."""


@dataclass
class EmbeddingFile:
    """One `.npy` file."""

    file: str
    name: str
    """The path relative to the source's directory."""
    stamp: int

    @cached_property
    def _header(self) -> tuple[tuple[int, ...], bool, np.dtype, int]:
        npy_format = np.lib.format
        try:
            with open_uri(self.file, 4096) as file:
                read_header = (
                    npy_format.read_array_header_1_0
                    if npy_format.read_magic(file)[0] == 1
                    else npy_format.read_array_header_2_0
                )
                shape, is_fortran_order, dtype = read_header(file)
                data_offset = file.tell()
                file_size = file.seek(0, io.SEEK_END)
        except (ValueError, SyntaxError, TokenError) as error:
            raise UserError(f"{self.file} is not a NumPy array of numbers ({error}).") from error
        if len(shape) != 2 or dtype.kind != "f" or min(shape) < 1:
            raise UserError(f"{self.file} holds {dtype} of shape {shape}. Give floats, one row per image.")
        if file_size < data_offset + shape[0] * shape[1] * dtype.itemsize:
            raise UserError(f"{self.file} is truncated. Copy or write it again.")
        if is_fortran_order and is_url(self.file):
            raise UserError(f"{self.file} is stored in Fortran order. Download it, and add the copy.")
        return shape, is_fortran_order, dtype, data_offset

    @property
    def shape(self) -> tuple[int, ...]:
        return self._header[0]

    @property
    def storage_dtype(self) -> type[np.floating]:
        return np.float16 if self._header[2].itemsize == 2 else np.float32

    @property
    def metadata_uri(self) -> str | None:
        """The URI of clip-retrieval's metadata table for these rows, or None for another layout."""
        uri, match_count = re.subn(_CLIP_RETRIEVAL_PATTERN, r"/metadata/metadata_\1.parquet", self.file)
        return uri if match_count else None

    def read_rows(self, start_row: int, end_row: int) -> np.ndarray:
        """Read the rows from `start_row` to `end_row` (exclusive) as float32, the dtype from which ids are computed."""
        (row_count, dim), is_fortran_order, dtype, data_offset = self._header
        if is_fortran_order:
            return np.ascontiguousarray(np.load(self.file, mmap_mode="r")[start_row:end_row], dtype=np.float32)
        with open_uri(self.file, 4096) as file:
            file.seek(data_offset + start_row * dim * dtype.itemsize)
            row_bytes = file.read((min(end_row, row_count) - start_row) * dim * dtype.itemsize)
        with np.errstate(over="ignore"):
            return np.frombuffer(row_bytes, dtype).reshape(-1, dim).astype(np.float32, copy=False)


def find_embedding_files(base_uri: str, entry_table: pd.DataFrame, source: Source) -> list[EmbeddingFile]:
    """Return the `.npy` files of `entry_table` in natural sort order, or an empty list for a source of images."""
    array_entries = entry_table[entry_table.path.str.lower().str.endswith(".npy")]
    if array_entries.empty:
        return []
    names = [
        path if pd.isna(name) else unescape_path(name)
        for path, name in zip(array_entries.path, array_entries.at_file, strict=True)
    ]
    stamps = map(hash_to_integer, array_entries["bytes"].tolist(), array_entries.modified.tolist(), strict=True)
    embedding_files = [
        EmbeddingFile(join_uri(base_uri, name), name, stamp) for name, stamp in zip(names, stamps, strict=True)
    ]
    # clip-retrieval also writes text embeddings, which must be excluded.
    clip_retrieval_files = [embedding_file for embedding_file in embedding_files if embedding_file.metadata_uri]
    has_images = entry_table.path.str.count(IMAGE_SUFFIX_PATTERN).any()
    has_only_arrays = len(array_entries) == entry_table.path.str.count(f"(?i)(^|/){CATALOG_NAME_PATTERN}").eq(0).sum()
    if (has_images and not (clip_retrieval_files and source.space)) or not (
        clip_retrieval_files or source.space or has_only_arrays
    ):
        return []
    return sorted(
        clip_retrieval_files or embedding_files,
        key=lambda embedding_file: re.sub(r"\d+", lambda match: match[0].zfill(20), embedding_file.name),
    )


def resolve_embedding_space(store: Store, uri: str, model: str | None, embedding_files: list[EmbeddingFile]) -> Space:
    """Return the space of `embedding_files`. `model` is taken on trust; normalisation is measured from sampled rows.

    Raise `UserError` if the files differ in dimension or normalisation, or from the workspace in normalisation.
    """
    if not model:
        raise UserError(f"Name the model that produced the embeddings in {uri.rpartition('/')[2]}: add --space NAME.")
    properties_by_name = {
        embedding_file.name: (embedding_file.shape[1], _has_unit_length(embedding_file))
        for embedding_file in embedding_files
    }
    (first_name, (dim, is_normalised)), *other_files = properties_by_name.items()
    if mismatched_names := [name for name, space in other_files if space != (dim, is_normalised)]:
        raise UserError(
            f"{first_name} and {mismatched_names[0]} differ in width, or one has unit length. Add files of one space."
        )
    space = Space(model=model, dim=dim, normalised=is_normalised)
    manifest = store.read_manifest() if store.exists() else None
    stored_space = manifest and manifest.space
    if (
        not manifest
        or not stored_space
        or (stored_space.model, stored_space.dim) != (model, dim)
        or stored_space.id == space.id
    ):
        return space
    # Formats 1 and 2 did not record whether precomputed embeddings have unit length.
    if is_normalised and not stored_space.library and manifest.shards:
        stored_embeddings = store.get_shard(next(iter(manifest.shards))).read_embeddings()[:_SAMPLED_ROW_COUNT]
        if _is_unit_norm(np.asarray(stored_embeddings)).all():
            return stored_space
    if is_normalised != stored_space.normalised:
        new_description, stored_description = (
            ("unit length", "their raw length") if is_normalised else ("their raw length", "unit length")
        )
        raise UserError(
            f"The embeddings in {uri} have {new_description}, and this workspace's have {stored_description}. "
            "No dictionary serves both. Give -w a new directory."
        )
    return space


def _is_unit_norm(rows: np.ndarray) -> np.ndarray:
    """Return, for each finite and non-zero row of `rows`, whether its norm is 1."""
    norms = np.linalg.norm(rows.astype(np.float64), axis=1)
    return np.abs(norms[np.isfinite(norms) & (norms > 0)] - 1) < _UNIT_NORM_TOLERANCE


def _has_unit_length(embedding_file: EmbeddingFile) -> bool:
    last_start = max(0, embedding_file.shape[0] - _SAMPLED_ROW_COUNT)
    is_unit = _is_unit_norm(
        np.concatenate(
            [embedding_file.read_rows(start_row, start_row + _SAMPLED_ROW_COUNT) for start_row in {0, last_start}]
        )
    )
    if not is_unit.all() and is_unit.sum() >= max(8, len(is_unit) / 4):
        raise UserError(f"Some embeddings in {embedding_file.file} have unit length and others do not. Split the file.")
    return bool(len(is_unit) and is_unit.all())
