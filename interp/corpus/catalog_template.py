"""The `catalog` command: write a template with one row per image, prefilled from file names and metadata."""

import re
from pathlib import Path

import pandas as pd

from interp.corpus.catalog import CATALOG_COLUMNS, CATALOG_FILE_NAME, find_catalog, validate_kind
from interp.corpus.catalog_matching import discover_catalog, match_paths, merge_by_path
from interp.corpus.directory_groups import compute_unique_suffixes, get_parent_directories
from interp.corpus.directory_scan import find_files, find_images
from interp.corpus.metadata.generation_parameters import fill_from_generation_parameters, read_generation_parameters
from interp.corpus.metadata.layouts import fill_from_layout
from interp.corpus.metadata.prompts import read_sidecars
from interp.corpus.scanning.archives import CATALOG_NAME_PATTERN
from interp.corpus.scanning.scan import find_nested_catalogs
from interp.progress import Outcome
from interp.tabular.tables import FORMULA_PATTERN, escape_formulas, validate_table_suffix, write_table
from interp.text import format_count
from interp.workspace.outputs import check_outputs, protect_outputs
from sae.errors import UserError

_MAX_CSV_SEED_DIGITS = 11  # A spreadsheet saves a longer number to CSV as 1.23457E+11.


def write_catalog_template(root: Path, path: Path | None, kind: str | None, *, force: bool = False) -> Outcome:
    """Write a catalog for the images in `root` to `path` (default: `catalog.csv` in `root`)."""
    if not root.is_dir():
        raise UserError(f"{root} is not a directory. Give a directory of images.")
    # A new catalog.csv would shadow an existing catalog in another format.
    path = path or find_catalog(root) or root / CATALOG_FILE_NAME
    is_delimited = validate_table_suffix(path) in (".csv", ".tsv")
    check_outputs([path], force=force)
    rows = _infer_catalog_rows(root, validate_kind(kind))
    if is_delimited:
        # `add` refills a blank seed from the image, but would accept one that a spreadsheet has rounded.
        rows["seed"] = rows["seed"].mask(rows["seed"].str.len() > _MAX_CSV_SEED_DIGITS)
        rows["path"] = rows["path"].mask(rows["path"].str.match(f"'?{FORMULA_PATTERN}"), "./" + rows["path"])
        rows = escape_formulas(rows.assign(group=rows["group"].mask(rows["group"].str.match(FORMULA_PATTERN))))
    with protect_outputs([path], force=force):
        write_table(rows, path)
    message = f"{format_count(len(rows), 'row')} written to {path}. Fill in what you know, then add the directory."
    return Outcome("catalog", message, {"rows": len(rows), "path": str(path)})


def _infer_catalog_rows(root: Path, kind: str | None) -> pd.DataFrame:
    """Return one row per image in `root`, filled from its layout, generation parameters, sidecars and directory."""
    root_uri, image_files = root.resolve().as_posix(), find_images(root).dropna(subset="file")
    rows = image_files[["path"]].reindex(columns=list(CATALOG_COLUMNS)).assign(kind=kind).astype("str")
    rows = fill_from_layout(rows.join(image_files[["bytes", "status"]]), root_uri, kind=kind, group=True)
    readable_paths = image_files["file"][image_files["status"].isna()].map(Path)
    rows["generation"] = readable_paths.map(read_generation_parameters).astype("str")
    rows = fill_from_generation_parameters(rows, root_uri, kind=kind, group=True)
    sidecar_prompts, _ = read_sidecars(readable_paths[rows["kind"].eq("generated")])
    directories = get_parent_directories(root_uri, rows["path"])
    rows["prompt"] = sidecar_prompts.reindex(rows.index).fillna(rows["prompt"])
    rows["group"] = rows["group"].fillna(
        directories.map(compute_unique_suffixes(list(directories.unique()))).astype("str")
    )
    return _merge_nested_catalogs(root.resolve(), rows.drop(columns=["bytes", "status", "generation"]))


def _merge_nested_catalogs(root: Path, rows: pd.DataFrame) -> pd.DataFrame:
    """Merge the catalogs in subdirectories of `root` into `rows`, because the new catalog will supersede them."""
    root_uri, catalog_files = (
        root.as_posix(),
        find_files(root, lambda name: bool(re.match(CATALOG_NAME_PATTERN, name.lower()))),
    )
    nested_catalogs = find_nested_catalogs(root_uri, catalog_files[catalog_files["status"].isna()], rows["path"])
    if not nested_catalogs or find_catalog(root) or not (catalog := discover_catalog(root_uri, nested_catalogs)):
        return rows
    return merge_by_path(
        catalog.rows.assign(path=match_paths(catalog, rows[["path"]], root_uri, in_containers=False)), rows, "outer"
    )
