"""Reading tables from users, spreadsheets and scripts, and writing tables that read back unchanged."""

import codecs
import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow.parquet as pq

from interp.tabular.typed_formats import ROW_BATCH_SIZE, WorkbookReader, read_json_lines, read_parquet, write_workbook
from interp.workspace.atomic_files import write_file_atomically
from sae.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")
FORMULA_PATTERN = r"\s*[=+\-@]"
"""Matches the start of text that a spreadsheet would evaluate as a formula."""
_MAX_HEADER_LINE = 50
_CSV_CHUNK_CELLS = 100_000
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".json")

NumberedRows = Iterator[tuple[int, list[str]]]
"""Rows with their numbers, as a spreadsheet shows them."""


@contextmanager
def open_table(
    description: str, path: Path, columns: Sequence[str], aliases: Sequence[str] = ()
) -> Iterator[pd.DataFrame]:
    """Yield the table at `path` as trimmed strings, null where blank, indexed by spreadsheet row number.

    The header is the first row that contains `columns[0]`, or else one of its `aliases`. `columns` are recognised
    regardless of case and separators, and extra columns are kept. Any `UserError`, including one raised in the block,
    is prefixed with `description` and `path`.
    """
    try:
        yield _normalize_table(_read_cells(path, [columns[0], *aliases]), columns, aliases)
    except OSError as error:
        raise UserError(
            f"{description} {path}: cannot be read ({error.strerror}). Check its path and permissions."
        ) from None
    except UnicodeError:
        raise UserError(f'{description} {path}: is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except UserError as error:
        raise UserError(f"{description} {path}: {error}") from None


def has_column(path: Path, name: str) -> bool:
    """Return whether the CSV, JSON Lines or Parquet file at `path` has the column `name`, reading only its header."""
    try:
        if path.suffix.lower() == ".parquet":
            return any(_normalize_header_cell(cell, [name]) == name for cell in pq.read_schema(path).names)
        with _open_text(path) as file:
            first_lines = file.read(2**16).splitlines()[:_MAX_HEADER_LINE]
    except OSError, ValueError:
        return False
    return _find_header_row([re.split('[,;\t"]', line) for line in first_lines], [name]) is not None


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write `table` atomically in the format of the suffix of `path`.

    For CSV and TSV, the caller must escape formulas.
    """
    suffix = validate_table_suffix(path)
    with write_file_atomically(path) as temporary_path:
        if suffix == ".xlsx":
            write_workbook(table, temporary_path)
        elif suffix == ".parquet":
            table.to_parquet(temporary_path, index=False)
        elif suffix == ".jsonl":
            table.to_json(temporary_path, orient="records", lines=True, force_ascii=False, double_precision=15)
        else:
            # Excel needs the byte order mark to detect UTF-8.
            with temporary_path.open("w", encoding="utf-8-sig", newline="") as file:
                write_csv(table, file, delimiter="\t" if suffix == ".tsv" else ",")


def write_csv(table: pd.DataFrame, file: TextIO, *, delimiter: str = ",", header: bool = True) -> None:
    """Write `table` to `file` without its index, in time proportional to its cell count."""
    # pandas has a fixed cost per column and chunk. Its default, a fixed cell count per chunk, is therefore quadratic.
    chunk_row_count = max(ROW_BATCH_SIZE, _CSV_CHUNK_CELLS // max(len(table.columns), 1))
    table.to_csv(file, sep=delimiter, header=header, index=False, chunksize=chunk_row_count)


def to_json_rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows of `table` as dictionaries of plain Python values, with None for missing ones."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def validate_table_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`. Raise `UserError` unless it is in `TABLE_SUFFIXES`."""
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise UserError(f"Cannot write a table to {path}. Give a file name ending in {', '.join(TABLE_SUFFIXES)}.")
    return path.suffix.lower()


def reject_invalid_rows(is_invalid: pd.Series, problem: str) -> None:
    """Raise `UserError` with `problem` for the first row in which `is_invalid` is true, if there is one."""
    if is_invalid.any():
        raise UserError(f"row {is_invalid.idxmax()} {problem}")


def unescape_formulas(cells: pd.Series) -> pd.Series:
    """Remove from `cells` the apostrophe that `escape_formulas` adds."""
    return cells.str.replace(f"^'({FORMULA_PATTERN})", r"\1", regex=True) if cells.str.startswith("'").any() else cells


def _normalize_header_cell(cell: str, columns: Sequence[str]) -> str:
    name = re.sub(r"[\s_-]+", "_", cell.strip().lower())
    return next((column for column in columns if column.replace("_", "") == name.replace("_", "")), name)


def _open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if is_utf16 else "utf-8-sig")


def _read_cells(path: Path, key_columns: Sequence[str]) -> pd.DataFrame:
    """Return the cells of `path` as strings, with the header unchanged."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"is a {suffix} file. Save it as one of {', '.join(TABLE_SUFFIXES)}.")
    if suffix == ".xlsx":
        return _read_workbook(path, key_columns)
    if suffix == ".parquet":
        return read_parquet(path)
    with _open_text(path) as file:
        if suffix in (".jsonl", ".ndjson"):
            return read_json_lines(file)
        return _read_delimited((unicodedata.normalize("NFC", line) for line in file), key_columns)


def _find_header_row(rows: Sequence[Iterable[str]], key_columns: Sequence[str]) -> int | None:
    """Return the index of the first of `rows` that contains a key column, trying `key_columns` in order, or None."""
    for key_column in key_columns:
        for row_index, row in enumerate(rows):
            if any(_normalize_header_cell(cell.strip().strip('"'), [key_column]) == key_column for cell in row):
                return row_index
    return None


def _create_missing_header_error(key_column: str) -> UserError:
    return UserError(
        f'has no column named "{key_column}" in its first {_MAX_HEADER_LINE} lines. Add a header row with one.'
    )


def _read_workbook(path: Path, key_columns: Sequence[str]) -> pd.DataFrame:
    workbook = WorkbookReader(path)
    header_indices = {
        sheet_name: header_index
        for sheet_name, first_rows in workbook.read_first_rows(_MAX_HEADER_LINE).items()
        if (header_index := _find_header_row(first_rows, key_columns)) is not None
    }
    if not header_indices:
        raise _create_missing_header_error(key_columns[0])
    if len(header_indices) > 1:
        raise UserError(
            f'has a column "{key_columns[0]}" in the sheets {" and ".join(map(repr, header_indices))}. '
            "Put the rows in one sheet, and hide or delete the others."
        )
    [(sheet_name, row_index)] = header_indices.items()
    return _collect_rows(enumerate(workbook.iter_rows(sheet_name, row_index), row_index + 1), ",")


def _read_delimited(lines: Iterator[str], key_columns: Sequence[str]) -> pd.DataFrame:
    first_lines = list(islice(lines, _MAX_HEADER_LINE))
    separator_match = re.match(r'"?sep=(.)', first_lines[0], re.IGNORECASE) if first_lines else None
    delimiters = separator_match[1] if separator_match else ",;\t"
    match_index = _find_header_row(
        [line.split(delimiter) for line in first_lines for delimiter in delimiters], key_columns
    )
    if match_index is None:
        if any("\0" in line for line in first_lines):
            raise UnicodeError
        raise _create_missing_header_error(key_columns[0])
    row_index, delimiter_index = divmod(match_index, len(delimiters))
    return _collect_rows(
        _parse_csv_rows(chain(first_lines[row_index:], lines), delimiters[delimiter_index], row_index + 1),
        delimiters[delimiter_index],
    )


def _parse_csv_rows(lines: Iterator[str], delimiter: str, first_row_number: int) -> NumberedRows:
    row_number = first_row_number - 1
    try:
        for row_number, row in enumerate(
            csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), first_row_number
        ):
            yield row_number, row
    except csv.Error:
        raise UserError(
            f"row {row_number + 1} has an unclosed quote, or text after a closing quote. "
            'Quote the whole cell and write a quote inside it as "".'
        ) from None


def _collect_rows(rows: NumberedRows, delimiter: str) -> pd.DataFrame:
    _, header = next(rows)
    rows = ((row_number, row) for row_number, row in rows if row and (row[0].strip() or "".join(row).strip()))
    batches = []
    for batch in map(dict, batched(rows, ROW_BATCH_SIZE, strict=False)):
        for row_number, row in batch.items():
            # Reject even an empty extra cell, since an unquoted delimiter earlier in the row can cause it.
            if len(row) != len(header):
                raise UserError(
                    f"row {row_number} has {len(row)} cells but the header has {len(header)}. "
                    f"Give each row a cell for every column, and quote any cell that contains {delimiter!r}."
                )
        batches.append(pd.DataFrame(list(batch.values()), index=list(batch), dtype="str"))
    return pd.concat(batches).set_axis(header, axis=1) if batches else pd.DataFrame(columns=header, dtype="str")


def _normalize_table(table: pd.DataFrame, columns: Sequence[str], aliases: Sequence[str]) -> pd.DataFrame:
    header = list(table.columns)
    names = [
        _normalize_header_cell(cell, columns) or f"column_{column_index}" for column_index, cell in enumerate(header, 1)
    ]
    if duplicate_names := [name for name, occurrence_count in Counter(names).items() if occurrence_count > 1]:
        raise UserError(f'the header has the column "{duplicate_names[0]}" twice. Rename or delete one.')
    if (column_index := _find_header_row([[name] for name in names], [columns[0], *aliases])) is None:
        raise UserError(f'has no column named "{columns[0]}". Add one.')
    names[column_index] = columns[0]
    table = table.set_axis(names, axis=1)
    for name, cell in zip(names, header, strict=True):
        cells = table[name].str.strip()
        table[name] = cells.mask(cells == "")
        if not cell.strip() and table[name].isna().all():
            del table[name]  # An empty column without a header.
    return table.dropna(how="all") if table[columns[0]].isna().any() else table


def escape_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """Prefix an apostrophe to each cell and column name of `frame` that a spreadsheet would evaluate as a formula."""

    def escape_cells(cells: pd.Series) -> pd.Series:
        is_formula = cells.str.match(FORMULA_PATTERN)
        return cells.mask(is_formula, "'" + cells) if is_formula.any() else cells

    # One concatenation, because assigning a column takes time proportional to the column count.
    columns = [escape_cells(cells) if isinstance(cells.dtype, pd.StringDtype) else cells for _, cells in frame.items()]
    return pd.concat(columns or [frame], axis=1).set_axis(escape_cells(frame.columns.to_series()), axis=1)
