"""Catalogs that select rows of `.npy` files, as `louvre select` writes them for precomputed embeddings."""

import pandas as pd

from interp.corpus.catalog_matching import LoadedCatalog, load_catalog
from interp.corpus.precomputed.embedding_files import EmbeddingFile, find_embedding_files
from interp.corpus.scanning.file_listing import find_catalog_entries
from interp.corpus.sources.locations import escape_path
from interp.corpus.sources.uris import get_parent_uri, validate_url
from interp.workspace.manifest import Source
from sae.errors import UserError

EMBEDDING_ROW_COLUMN = "embedding_row"
_ROW_ADDRESS_PATTERN = r"(?i)^(?P<file>.+\.npy)/(?P<row>[0-9]{1,15})$"


def parse_row_addresses(catalog: LoadedCatalog) -> pd.DataFrame:
    """Return the `file` and `row` of each address in `catalog`, such as `vectors.npy/17`. Other paths give nulls."""
    rows = catalog.rows
    addresses = rows[EMBEDDING_ROW_COLUMN].fillna(rows.path) if EMBEDDING_ROW_COLUMN in rows else rows.path
    return addresses.str.extract(_ROW_ADDRESS_PATTERN)


def find_selected_files(catalog_uri: str, source: Source) -> list[EmbeddingFile]:
    """Return the `.npy` files that the catalog at `catalog_uri` references. Raise `UserError` if one is missing."""
    files = parse_row_addresses(load_catalog(catalog_uri)).file
    if files.isna().any():
        raise UserError(f"--space is for precomputed embeddings, but {catalog_uri} lists other files. Omit it.")
    files = files.drop_duplicates()
    for url in files[files.str.contains("://")]:
        validate_url(url)
    embedding_files = find_embedding_files(
        get_parent_uri(catalog_uri), find_catalog_entries(catalog_uri, files), source
    )
    if missing_files := sorted(set(files) - {embedding_file.name for embedding_file in embedding_files}):
        raise UserError(f"{catalog_uri} names {missing_files[0]}, which does not exist. Correct its paths.")
    return embedding_files


def build_selected_records(catalog: LoadedCatalog, embedding_files: list[EmbeddingFile]) -> pd.DataFrame:
    """Return the rows of `catalog`, with the file, row offset and stamp of each embedding in `embedding_files`."""
    addresses = parse_row_addresses(catalog)
    offsets = addresses.row.astype("Int64")
    is_out_of_range = offsets.ge(
        addresses.file.map({embedding_file.name: embedding_file.shape[0] for embedding_file in embedding_files})
    )
    if is_out_of_range.any():
        file_name, row_index = addresses.file[is_out_of_range].iloc[0], offsets[is_out_of_range].iloc[0]
        raise UserError(f"{file_name} has no row {row_index}. Correct {catalog.uri}.")
    stamps = addresses.file.map(
        {embedding_file.name: embedding_file.stamp for embedding_file in embedding_files}
    ).astype("Int64")
    return catalog.rows.assign(
        at_file=addresses.file.map(escape_path).astype("str"), at_offset=offsets, modified=stamps
    )
