"""Converting the typed cells of JSON Lines, Parquet and xlsx files to their displayed text."""

import json
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from datetime import date, datetime, time
from itertools import batched
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sae.errors import UserError

ROW_BATCH_SIZE = 2_000  # rows in memory as Python strings at a time
MAX_SHEET_CELLS = 50_000_000
MAX_WORKBOOK_GB = 2
MAX_CELL_LENGTH, MAX_SHEET_COLUMNS = 32_767, 16_384  # Limits of the xlsx format.
_MAX_EXACT_INTEGER = 2**53  # A larger float has lost digits, so it is not formatted as an integer.
_ZERO_PADDED_FORMAT = "00+"
_MONTH_OR_YEAR_FORMAT = r"(?i)(\[[^\]]*\])?[^d\"]*yy[^d\"]*"


def format_cell(cell_value: Any) -> str:
    """Return the displayed text of the cell `cell_value`. None and NaN give an empty string."""
    if isinstance(cell_value, str):
        return unicodedata.normalize("NFC", cell_value)
    if isinstance(cell_value, float):
        return (
            str(int(cell_value))
            if cell_value.is_integer() and abs(cell_value) < _MAX_EXACT_INTEGER
            else str(cell_value).replace("nan", "")
        )
    if isinstance(cell_value, datetime) and cell_value.time() == time():
        return cell_value.date().isoformat()
    if isinstance(cell_value, bool | list | dict):
        return json.dumps(cell_value, ensure_ascii=False, default=str)
    return "" if cell_value is None else str(cell_value)


def to_string_frame(table: pa.Table) -> pd.DataFrame:
    """Return the non-binary columns of `table` as strings. Blank cells are null."""
    column_indices = [
        column_index for column_index, field in enumerate(table.schema) if not _is_binary_type(field.type)
    ]
    frame = pd.DataFrame(
        {column_index: _format_column(table[column_index]) for column_index in column_indices}, dtype="str"
    )
    return frame.mask(frame == "").set_axis(
        [table.column_names[column_index] for column_index in column_indices], axis=1
    )


def _is_binary_type(data_type: pa.DataType) -> bool:
    return "binary" in str(data_type)


def _format_column(column: pa.ChunkedArray) -> pd.Series:
    data_type = column.type
    if pa.types.is_floating(data_type) or pa.types.is_nested(data_type) or pa.types.is_timestamp(data_type):
        return pd.Series(map(format_cell, column.to_pylist()), dtype="str")
    text = column.cast(pa.large_string())
    if pc.all(pc.string_is_ascii(text)).as_py() is False:
        return pd.Series(map(format_cell, text.to_pylist()), dtype="str")
    return pd.Series(text, dtype="str")


def read_parquet(path: Path) -> pd.DataFrame:
    """Return the non-binary columns of the Parquet file at `path` as strings, indexed from 1."""
    try:
        with path.open("rb") as file:
            parquet_file = pq.ParquetFile(file)
            fields = [field for field in parquet_file.schema_arrow if not field.name.startswith("__index_level_")]
            table = to_string_frame(
                parquet_file.read([field.name for field in fields if not _is_binary_type(field.type)])
            )
    except pa.ArrowException:
        raise UserError("is corrupt, or is not a Parquet file. Write it again.") from None
    return table.set_axis(range(1, len(table) + 1))


def read_json_lines(lines: Iterable[str]) -> pd.DataFrame:
    """Parse `lines` into a table of strings with one column per key, indexed by line number."""
    rows = (
        (line_number, _parse_json_row(line_number, line)) for line_number, line in enumerate(lines, 1) if line.strip()
    )
    batches = []
    for batch in map(dict, batched(rows, 10 * ROW_BATCH_SIZE, strict=False)):
        try:
            batches.append(pd.DataFrame(list(batch.values()), index=list(batch), dtype="str"))
        except UnicodeEncodeError:
            raise UserError(f"has an unpaired surrogate after row {min(batch) - 1}. Write it again as UTF-8.") from None
    return pd.concat(batches) if batches else pd.DataFrame()


def _parse_json_row(line_number: int, line: str) -> dict[str, str]:
    try:
        return {key: format_cell(cell_value) for key, cell_value in json.loads(line).items()}
    except ValueError, AttributeError, RecursionError:
        raise UserError(
            f'row {line_number} is not a JSON object. Write one per line, as in {{"name": "value"}}.'
        ) from None


class WorkbookReader:
    """Reads an xlsx file with calamine. openpyxl is ten times slower, and is used only if cell formats may matter."""

    def __init__(self, path: Path) -> None:
        from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

        self._path = path
        try:
            self._needs_cell_formats = _has_format_dependent_cells(path)
            with CalamineWorkbook.from_path(path) as workbook:
                self._sheets = {
                    sheet.name: workbook.get_sheet_by_name(sheet.name, load_merged_cells=True)
                    for sheet in workbook.sheets_metadata
                    if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
                }
        except zipfile.BadZipFile, CalamineError:
            raise UserError("is corrupt, has a password, or is not an xlsx file. Save it again as xlsx.") from None

    def read_first_rows(self, row_count: int) -> dict[str, list[list[str]]]:
        """Return the first `row_count` rows of each visible sheet, by sheet name."""
        return {
            name: [list(map(format_cell, row)) for row in sheet.to_python(skip_empty_area=False, nrows=row_count)]
            for name, sheet in self._sheets.items()
        }

    def iter_rows(self, sheet_name: str, header_index: int) -> Iterator[list[str]]:
        """Yield the rows of `sheet_name` from `header_index` on.

        A merged cell below the header repeats in each of its rows.
        """
        sheet = self._sheets[sheet_name]
        rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, empty_as_none=True)
        if self._needs_cell_formats:
            self._apply_cell_formats(sheet_name, rows, header_index)
        for (top_row, left_column), (bottom_row, _) in sheet.merged_cell_ranges or []:
            for row in (
                rows[top_row + 1 : bottom_row + 1] if top_row > header_index and left_column < len(rows[0]) else []
            ):
                row[left_column] = rows[top_row][left_column]
        for row_index in range(header_index, len(rows)):
            row, rows[row_index] = rows[row_index], []  # Free each row once it is consumed.
            yield list(map(format_cell, row))

    def _apply_cell_formats(self, sheet_name: str, rows: list[list[Any]], header_index: int) -> None:
        from openpyxl import load_workbook

        with self._path.open("rb") as file:
            sheet = load_workbook(file, read_only=True)[sheet_name]
            sheet.reset_dimensions()
            for cell in (
                cell for row in sheet.iter_rows(min_row=header_index + 2) for cell in row if cell.value is not None
            ):
                row = rows[cell.row - 1] if cell.row <= len(rows) else []
                column_index = cell.column - 1
                cell_value = row[column_index] if column_index < len(row) else None
                if cell_value is None and cell.data_type == "f":
                    raise UserError(
                        f"row {cell.row} has a formula with no result, in {cell.coordinate}. "
                        "Open the file in a spreadsheet and save it, or write the value."
                    )
                if isinstance(cell_value, date) and re.fullmatch(_MONTH_OR_YEAR_FORMAT, cell.number_format):
                    row[column_index] = cell_value.isoformat()[: 7 if "m" in cell.number_format.lower() else 4]
                elif isinstance(cell_value, float):
                    text = format_cell(cell.value if isinstance(cell.value, int) else cell_value)
                    row[column_index] = text.zfill(
                        len(cell.number_format) if re.fullmatch(_ZERO_PADDED_FORMAT, cell.number_format) else 0
                    )


def _has_format_dependent_cells(path: Path) -> bool:
    """Return whether a value in `path` may differ from its displayed text: by number format, formula or 16+ digits."""
    from openpyxl.utils import range_boundaries

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_GB * 10**9:
            raise UserError(f"decompresses to more than {MAX_WORKBOOK_GB} GB. Save it as CSV or Parquet.")
        styles_xml = (
            archive.read("xl/styles.xml").decode(errors="replace") if "xl/styles.xml" in archive.namelist() else ""
        )
        depends_on_format = 'numFmtId="17"' in styles_xml or any(  # mmm-yy is built in.
            re.fullmatch(_ZERO_PADDED_FORMAT, format_code) or re.fullmatch(_MONTH_OR_YEAR_FORMAT, format_code)
            for format_code in re.findall('formatCode="([^"]{0,255})"', styles_xml)
        )
        for name in filter(re.compile(r"xl/worksheets/[^/]*\.xml").fullmatch, archive.namelist()):
            with archive.open(name) as member:
                block = member.read(2**22)
                if dimension_match := re.search(rb'<dimension ref="([A-Z]{1,3}\d+:[A-Z]{1,3}\d+)"', block):
                    *_, width, height = range_boundaries(dimension_match[1].decode())
                    if width * height > MAX_SHEET_CELLS:
                        raise UserError(
                            f"has a sheet of more than {MAX_SHEET_CELLS:,} cells ({dimension_match[1].decode()}). "
                            "Delete the rows and columns beyond the table, or save it as CSV."
                        )
                while len(block) > 32 and not depends_on_format:
                    depends_on_format = bool(re.search(rb"<f[ >]", block) or re.search(rb"<v>\d{16}", block))
                    block = block[-32:] + member.read(2**22)
    return depends_on_format


def _check_sheet_limits(table: pd.DataFrame) -> None:
    """Raise `UserError` if `table` has too many columns for xlsx, or text that openpyxl would silently truncate."""
    if len(table.columns) > MAX_SHEET_COLUMNS:
        raise UserError(f"An xlsx file holds {MAX_SHEET_COLUMNS:,} columns. Write a .csv or .parquet file.")
    for name, cells in table.items():
        for row_number, cell_value in enumerate([name, *cells.tolist()], 1):
            if isinstance(cell_value, str) and len(cell_value) > MAX_CELL_LENGTH:
                raise UserError(
                    f"Row {row_number} of the column {str(name)[:40]!r} has {len(cell_value):,} characters, but an "
                    f"xlsx cell holds {MAX_CELL_LENGTH:,}. Write a .parquet or .jsonl file."
                )


def write_workbook(table: pd.DataFrame, path: Path) -> None:
    """Write `table` to `path` as xlsx. String cells and columns get the text format, so "=1" and "007" stay text."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.utils import get_column_letter

    string_columns = table.select_dtypes("str")
    if len(table) >= 2**20 or any(
        string_columns[name].str.count(ILLEGAL_CHARACTERS_RE.pattern).any() for name in string_columns
    ):
        raise UserError("An xlsx file holds about a million rows and no control characters. Write a .csv file.")
    _check_sheet_limits(table)
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()
    sheet.freeze_panes = "A2"
    for column_number, name in enumerate(table, 1):
        column = sheet.column_dimensions[get_column_letter(column_number)]
        column.width, column.number_format = 20, "@" if name in string_columns else "General"

    def create_cell(cell_value: Any) -> Any:
        if not isinstance(cell_value, str):
            return None if pd.isna(cell_value) else cell_value
        text_cell = WriteOnlyCell(sheet, cell_value)
        text_cell.data_type, text_cell.number_format = "s", "@"
        return text_cell

    sheet.append(list(map(create_cell, table.columns)))
    for row in table.itertuples(index=False):
        sheet.append(list(map(create_cell, row)))
    workbook.save(path)
