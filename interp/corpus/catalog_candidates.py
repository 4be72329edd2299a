"""Finding a catalog among the tables that are beside a source's images under other names."""

from contextlib import suppress
from pathlib import Path

import pandas as pd

from interp.corpus.catalog_matching import LoadedCatalog, load_catalog, match_paths
from interp.corpus.columns import is_in
from interp.corpus.directory_scan import is_hidden, to_printable_name
from interp.corpus.metadata.layouts import ARTBENCH_TABLE_NAME
from interp.corpus.scanning.archives import MAX_CATALOG_MB
from interp.corpus.sources.uris import is_url
from interp.tabular.tables import TABLE_SUFFIXES
from interp.text import format_count
from sae.errors import UserError

_MAX_CANDIDATE_COUNT = 8
_EXPORTED_COLUMNS = {"catalog_image_id", "catalog_status"}
"""A table that louvre exported has these. It describes a workspace's earlier state, and is never a catalog."""


def select_catalog_candidate(
    root: str, files: pd.DataFrame, previous_names: set[str], *, in_containers: bool
) -> tuple[LoadedCatalog | None, list[str]]:
    """Return the only table in the local directory `root` that lists most of `files`, and a note on the tables.

    A table in `previous_names` was selected before, and stays the catalog. A table that repeats a path describes
    something other than images, such as bounding boxes.
    """
    if is_url(root) or not Path(root).is_dir():
        return None, []
    paths = sorted(filter(_is_candidate, Path(root).iterdir()))
    if previous_paths := [path for path in paths if path.name in previous_names]:
        return load_catalog(previous_paths[0].as_posix()), []
    catalogs = []
    for path in paths if len(paths) <= _MAX_CANDIDATE_COUNT else []:
        with suppress(UserError, OSError):  # The note below tells how to get the error.
            if path.stat().st_size > MAX_CATALOG_MB * 10**6:
                continue
            catalog = load_catalog(path.as_posix())
            catalog_paths = match_paths(catalog, files, root, in_containers=in_containers)
            lists_each_image_once = is_in(files.path, catalog_paths).mean() > 0.5 and catalog.rows.path.is_unique
            if lists_each_image_once and not set(catalog.rows) >= _EXPORTED_COLUMNS:
                catalogs.append(catalog)
    if len(catalogs) == 1:
        return catalogs[0], [f"{catalogs[0].uri.rpartition('/')[2]} lists these images, so it is read as the catalog."]
    if not paths:
        return None, []
    return None, [
        f"Not read: {format_count(len(paths), 'table')}, such as {paths[0].name}. "
        "If one describes the images, give it with --catalog."
    ]


def _is_candidate(path: Path) -> bool:
    name = path.name
    if path.suffix.lower() not in TABLE_SUFFIXES or is_hidden(name) or name == ARTBENCH_TABLE_NAME:
        return False
    # Any other Parquet file is a container or an img2dataset table, which the scan has handled.
    return to_printable_name(name) == name and (path.suffix.lower() != ".parquet" or path.stem.lower() == "metadata")
