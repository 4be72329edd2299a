"""Reading a catalog: the table of per-image metadata. See docs/reference/catalog.md."""

import os
from pathlib import Path

import pandas as pd

from interp.corpus.dates import parse_iso_date
from interp.tabular.tables import TABLE_SUFFIXES, has_column, open_table, reject_invalid_rows, unescape_formulas
from sae.errors import UserError

IMAGE_KINDS = ("artwork", "photo", "generated", "unknown")
CATALOG_COLUMNS = (
    "path",
    "kind",
    "group",
    "movement",
    "family",
    "release_date",
    "prompt_set",
    "prompt_id",
    "prompt",
    "seed",
)

CATALOG_FILE_NAME = "catalog.csv"

_PATH_ALIASES = ("file_name", "file_path", "image_path")
_FALLBACK_PATH_ALIASES = (
    *("img_path", "relative_path", "rel_path", "full_path", "image_file", "image_file_name", "image_name", "img_name"),
    *("photo_file_name", "new_filename", "source_file", "output_path", "file", "image", "img"),
)
"""Other names of the path column in data sets and tools. The first that a table has is used."""
_GROUP_ALIASES = ("artist", "generator")
_HUB_METADATA_FILE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_DEFAULT_CATALOG_FILE_NAMES = {*(f"catalog{suffix}" for suffix in TABLE_SUFFIXES), *_HUB_METADATA_FILE_NAMES}


def validate_kind(kind: str | None) -> str | None:
    """Return the option value `kind` in lower case, or None if it is empty. Raise unless it is in `IMAGE_KINDS`."""
    if kind and kind.lower() not in IMAGE_KINDS:
        raise UserError(f"There is no kind {kind!r}. Choose from {', '.join(IMAGE_KINDS)}.")
    return kind.lower() if kind else None


def read_catalog(path: Path) -> pd.DataFrame:
    """Return the catalog at `path` as strings: `CATALOG_COLUMNS`, then any extra columns. Blank cells are null."""
    aliases = (*_PATH_ALIASES, *_FALLBACK_PATH_ALIASES)
    with open_table("Catalog", path, CATALOG_COLUMNS, aliases) as table:
        for column in table:
            table[column] = unescape_formulas(table[column])
        return normalize_catalog(table).reset_index(drop=True)


def normalize_catalog(table: pd.DataFrame) -> pd.DataFrame:
    """Validate and normalize `table`, a table of strings with a `path` column. Errors identify a row by its index."""
    table = _resolve_group_column(table)
    extra_columns = [column for column in table.columns if column not in CATALOG_COLUMNS]
    table = table.reindex(columns=[*CATALOG_COLUMNS, *extra_columns]).astype("str")
    table["path"] = _normalize_paths(table["path"])
    table["kind"] = _normalize_kinds(table["kind"])
    table["release_date"] = _normalize_dates(table["release_date"])
    table["seed"] = _normalize_seeds(table["seed"])
    for column in ("group", "movement", "family"):
        table[column] = table[column].str.replace("\xa0", " ")  # A no-break space would silently split a group.
    return table


def find_catalog(root: Path) -> Path | None:
    """Return the catalog file in the directory `root`, or None. Raise `UserError` if several candidates conflict."""
    names = sorted(name for name in os.listdir(root) if name.lower() in _DEFAULT_CATALOG_FILE_NAMES)  # noqa: PTH208
    if csv_name := next((name for name in names if name.lower() == CATALOG_FILE_NAME), None):
        # A file with the same rows as the CSV file, such as the workbook it was exported from, is no conflict.
        other_names = [name for name in names if name != csv_name and name.lower() not in _HUB_METADATA_FILE_NAMES]
        names = [
            csv_name,
            *(name for name in other_names if not read_catalog(root / name).equals(read_catalog(root / csv_name))),
        ]
    # A metadata.* file is a catalog only if it has the Hugging Face `file_name` column.
    names = [
        name for name in names if name.lower() not in _HUB_METADATA_FILE_NAMES or has_column(root / name, "file_name")
    ]
    if len(names) > 1:
        raise UserError(f"{root} has the catalogs {' and '.join(names)}. Keep one, or choose with --catalog.")
    return root / names[0] if names else None


def fill_missing_values(records: pd.DataFrame, inferred_values: pd.DataFrame) -> pd.DataFrame:
    """Return `records` with null cells filled from `inferred_values`, which is aligned by index and may add columns."""
    inferred_values = inferred_values.dropna(axis=1, how="all").reindex(records.index).astype("str")
    return records.assign(
        **{
            column: records[column].astype("str").fillna(inferred_values[column])
            if column in records
            else inferred_values[column]
            for column in inferred_values
        }
    )


def _resolve_group_column(table: pd.DataFrame) -> pd.DataFrame:
    """If `table` has no `group` column, derive it from `artist` or `generator`."""
    aliases = [alias for alias in _GROUP_ALIASES if alias in table]
    if "group" in table or not aliases:
        return table
    if len(aliases) == 1:
        return table.rename(columns={aliases[0]: "group"})
    kind = table["kind"].str.lower() if "kind" in table else pd.Series("", index=table.index)
    reject_invalid_rows(
        table[aliases].notna().all(axis=1) & ~kind.isin(["artwork", "generated"]),
        'names both an artist and a generator. Set its kind to artwork or generated, or add a "group" column.',
    )
    group = table["artist"].fillna(table["generator"])
    return table.assign(group=group.mask((kind == "generated") & table["generator"].notna(), table["generator"]))


def _normalize_paths(cells: pd.Series) -> pd.Series:
    reject_invalid_rows(cells.str.lower().isin(["path", *_PATH_ALIASES]), "repeats the header. Delete that row.")
    cells = cells.str.replace(r'^"(.*)"$', r"\1", regex=True)  # Windows' "Copy as path"
    paths = cells.str.replace("\\", "/", regex=False).str.replace(r"^(\./+)+", "", regex=True)
    reject_invalid_rows(paths.isna() | (paths == ""), "has no path. Fill it in or delete the row.")
    return paths


def _normalize_kinds(cells: pd.Series) -> pd.Series:
    kinds = cells.str.lower()
    invalid_kinds = cells[kinds.notna() & ~kinds.isin(IMAGE_KINDS)]
    if len(invalid_kinds):
        choices = ", ".join(IMAGE_KINDS)
        raise UserError(
            f"row {invalid_kinds.index[0]} has the kind {invalid_kinds.iloc[0]!r}. Use {choices} or a blank."
        )
    return kinds


def _normalize_seeds(cells: pd.Series) -> pd.Series:
    """Strip thousands separators from `cells`, and the ".0" that pandas appends to integers in a column with nulls."""
    has_separators = cells.str.fullmatch("[0-9]{1,3}([,.' \xa0\u202f][0-9]{3})+")
    seeds = cells.mask(has_separators, cells[has_separators].str.replace("[^0-9]", "", regex=True))
    return seeds.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)


def _normalize_dates(cells: pd.Series) -> pd.Series:
    dates = {}
    for row_number, date_text in cells.dropna().drop_duplicates().items():
        try:
            dates[date_text] = parse_iso_date(date_text)
        except ValueError as error:
            error_hint = "Write YYYY-MM-DD, YYYY-MM or YYYY."
            raise UserError(
                f"row {row_number} has the release_date {date_text!r}, which {error}. {error_hint}"
            ) from None
    return cells.map(dates).astype("str")
