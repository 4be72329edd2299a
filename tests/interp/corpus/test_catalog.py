import csv
import io
import json
import re
import zipfile
from datetime import date

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from interp.corpus.catalog import CATALOG_COLUMNS, find_catalog, read_catalog
from interp.corpus.catalog_matching import strip_foreign_roots
from interp.tabular.tables import TABLE_SUFFIXES, write_table
from sae.errors import UserError


@pytest.fixture
def read_csv_catalog(tmp_path):
    def write_and_read(content):
        file = tmp_path / "catalog.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_catalog(file)

    return write_and_read


def to_cell_list(column):
    return [None if pd.isna(cell) else cell for cell in column]


def test_read_catalog_returns_strings_and_nulls_for_blanks(read_csv_catalog):
    table = read_csv_catalog("note,path,prompt_id,group\n1.50,a.png,007,NA\n ,a.png,,None\n")
    assert list(table.columns) == [*CATALOG_COLUMNS, "note"]
    assert (table.dtypes == "str").all()
    assert to_cell_list(table["path"]) == ["a.png", "a.png"]
    assert to_cell_list(table["prompt_id"]) == ["007", None]
    assert to_cell_list(table["group"]) == ["NA", "None"]
    assert to_cell_list(table["note"]) == ["1.50", None]
    assert to_cell_list(table["kind"]) == [None, None]


def test_read_catalog_with_only_header_returns_no_rows(read_csv_catalog):
    assert read_csv_catalog("path,kind\n").shape == (0, len(CATALOG_COLUMNS))


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffpath;kind;group;release_date\r\nx/é.png;artwork;Monet, C;1899\r\n",
        "sep=|\npath|kind|group|release_date\nx/é.png|artwork|Monet, C|1899",
        'My "list,,,\n\n Path ,KIND,Artist,Release Date\n,,,\n.\\x\\e\u0301.png, Artwork , "Monet, C",1899.0\n\n',
        "\tpath\tkind\tgenerator\treleaseDate\t\r\t./x/é.png\tartwork\tMonet, C\t1899\t\r",
    ],
)
def test_read_catalog_with_spreadsheet_dialects_matches_plain_csv(read_csv_catalog, content):
    expected_table = read_csv_catalog('path,kind,group,release_date\nx/é.png,artwork,"Monet, C",1899\n')
    pd.testing.assert_frame_equal(read_csv_catalog(content), expected_table)


def test_read_catalog_with_artist_and_generator_selects_group_by_kind(read_csv_catalog):
    table = read_csv_catalog("path,kind,artist,generator\na,artwork,Monet,\nb,generated,Monet,sdxl\nc,,,flux\n")
    assert to_cell_list(table["group"]) == ["Monet", "sdxl", "flux"]


def test_read_catalog_with_group_keeps_artist_as_extra_column(read_csv_catalog):
    assert read_csv_catalog("path,group,artist\na,Orsay,Monet\n").loc[0, ["group", "artist"]].tolist() == [
        "Orsay",
        "Monet",
    ]


@pytest.mark.parametrize(
    ("expected_date", "date_texts"),
    [
        ("2024", ["2024", "2024.0"]),
        ("2024-09", ["2024-09", "2024/9", "09/2024", "Sept. 2024", "September 2024", "2024.09"]),
        ("2024-08-05", ["2024-8-5", "20240805", "5-Aug-2024", "Monday, August 5th, 2024", "2024-08-05T23:10:00Z"]),
        ("2024-08-25", ["25/08/2024", "8/25/2024 3:04 PM", "25.08.2024"]),
        ("2024-08-08", ["08/08/2024"]),
    ],
)
def test_read_catalog_normalizes_dates_at_input_precision(read_csv_catalog, expected_date, date_texts):
    assert set(
        read_csv_catalog("path;release_date\n" + "".join(f"a;{text}\n" for text in date_texts))["release_date"]
    ) == {expected_date}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", 'no column named "path"'),
        ("name,kind\na,photo\n", 'no column named "path"'),
        ("path\né.png".encode("cp1252"), "not UTF-8 text"),
        ("path,Kind,kind\n", 'column "kind" twice'),
        ("path,kind\na,photo\npath,kind\n", "row 3 repeats the header"),
        ("path,group,family\na,Monet, Claude,\n", "row 2 has 4 cells but the header has 3"),
        ("path,group\na\n", "row 2 has 1 cells but the header has 2"),
        ('path,prompt\na,x\nb,"open\nc,y\n', "row 3 has an unclosed quote"),
        ('path,prompt\na,"open\nb,"y"\n', "row 2 has an unclosed quote"),
        ("path,kind\n,photo\n", "row 2 has no path"),
        ('Title\npath,kind,prompt\n\na,photo,"x\ny"\nb,Painting,\n', "row 5 has the kind 'Painting'"),
        ("path,artist,generator\na,Monet,sdxl\n", "row 2 names both an artist and a generator"),
        ("path,release_date\na,2024\nb,01/02/2024\n", "row 3 .*'01/02/2024', which is ambiguous"),
        ("path,release_date\na,Aug-24\n", "row 2 .*no four-digit year"),
        ("path,release_date\na,2024.1\n", "row 2 .*January, or October"),
        ("path,release_date\na,2023-02-29\n", "row 2 .*not in the calendar"),
        ("path,release_date\na,45505\n", "row 2 .*not a date"),
    ],
)
def test_read_catalog_with_invalid_csv_reports_cause(read_csv_catalog, content, message):
    with pytest.raises(UserError, match=rf"catalog\.csv: .*{message}"):
        read_csv_catalog(content)


def test_read_catalog_with_missing_file_raises(tmp_path):
    with pytest.raises(UserError, match=r"none\.csv: cannot be read"):
        read_catalog(tmp_path / "none.csv")


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    rows=st.lists(st.tuples(*[st.text("aNé07 ,;\t\n\"'\\", max_size=8)] * 2), max_size=5),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    preamble=st.sampled_from(["", "\ufeff", "Paintings; 2024, all\r\n\r\n"]),
)
def test_read_catalog_round_trips_arbitrary_cells(tmp_path_factory, rows, delimiter, quoting, preamble):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, quoting=quoting)
    writer.writerows([("prompt", "path", "note"), *[(prompt, "a.png", note) for prompt, note in rows]])
    file = tmp_path_factory.getbasetemp() / "property.csv"
    file.write_bytes((preamble + buffer.getvalue()).encode())
    table = read_catalog(file)
    assert to_cell_list(table["prompt"]) == [prompt.strip() or None for prompt, _ in rows]
    assert to_cell_list(table["note"]) == [note.strip() or None for _, note in rows]


TYPED_COLUMNS = {
    "File Name": ["x/e\u0301.png", "b.png"],
    "artist": ["Monet", None],
    "prompt_id": ["007", "8"],
    "seed": [2**63 + 1, None],
    "release_date": [date(2024, 2, 1), None],
    "score": [0.5, float("nan")],
}


def test_read_catalog_from_parquet_and_json_lines_matches_csv(read_csv_catalog, tmp_path):
    expected_table = read_csv_catalog(
        f"path,group,prompt_id,seed,release_date,score\nx/é.png,Monet,007,{2**63 + 1},2024-02-01,0.5\nb.png,,8,,,"
    )
    table = pa.table(TYPED_COLUMNS | {"seed": pa.array(TYPED_COLUMNS["seed"], pa.uint64())})
    pq.write_table(table.append_column("image", pa.array([{"bytes": b"\xff"}] * 2)), tmp_path / "c.parquet")
    lines = [json.dumps(row, default=str) for row in table.to_pylist()]
    (tmp_path / "c.jsonl").write_text("\ufeff" + "\n\n".join(lines), encoding="utf-8")
    for name in ("c.parquet", "c.jsonl"):
        pd.testing.assert_frame_equal(read_catalog(tmp_path / name), expected_table)


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_read_catalog_with_nullable_integers_keeps_integer_text(tmp_path, suffix):
    write_table(pd.DataFrame({"path": ["a", "b"], "seed": [12345678901234, None]}), tmp_path / f"c{suffix}")
    assert to_cell_list(read_catalog(tmp_path / f"c{suffix}")["seed"]) == ["12345678901234", None]


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_write_table_round_trips_text(tmp_path, suffix):
    texts = ["007", "=1+1", "#N/A", 'é, "x"\ty\nz', "18446744073709551615", None]
    write_table(pd.DataFrame({"path": "a.png", "note": texts}), tmp_path / f"c{suffix}")
    assert to_cell_list(read_catalog(tmp_path / f"c{suffix}")["note"]) == texts


def test_read_catalog_unescapes_only_formulas(read_csv_catalog):
    assert to_cell_list(read_csv_catalog("path,group\na,'=x\nb,'s-Hertogenbosch\n")["group"]) == [
        "=x",
        "'s-Hertogenbosch",
    ]


def test_read_catalog_normalizes_seeds_and_no_break_spaces(read_csv_catalog):
    table = read_csv_catalog("path;seed;group\na;1,234,567;Claude\xa0Monet\nb;1234567.0;Claude Monet\n")
    assert (set(table["seed"]), set(table["group"])) == ({"1234567"}, {"Claude Monet"})


def test_read_catalog_decodes_utf16(read_csv_catalog):
    assert read_csv_catalog("path\tgroup\r\na.png\t北斎\r\n".encode("utf-16")).group[0] == "北斎"


def test_read_catalog_prefers_path_to_its_aliases(read_csv_catalog):
    assert read_csv_catalog("file_name,path\na.png,x/a.png\n").loc[0, ["path", "file_name"]].tolist() == [
        "x/a.png",
        "a.png",
    ]


@pytest.fixture
def workbook(tmp_path):
    """An openpyxl workbook with an added `read()` method that saves it and reads it as a catalog."""
    workbook = Workbook()

    def save_and_read():
        workbook.save(tmp_path / "c.xlsx")
        return read_catalog(tmp_path / "c.xlsx")

    workbook.read = save_and_read
    return workbook


def test_read_catalog_from_xlsx_returns_displayed_text(workbook):
    workbook.active.append(["Notes only"])
    sheet = workbook.create_sheet("Images")
    for row in (
        ["My list"],
        [],
        [None, " Path", "Release Date", "Prompt ID", "Seed", "Generator"],
        [None, '"x\\a.png"', date(2024, 2, 1), 7, 42, "sdxl"],
        [],
        [None, "b.png", 2023, "007", None, None],
        [None, "c.png", date(2024, 8, 1), 8, 2**53 + 2, 1.5],
    ):
        sheet.append(row)
    sheet["D4"].number_format, sheet["C7"].number_format = "000", "mmm-yy"
    table = workbook.read()
    assert list(table.columns) == list(CATALOG_COLUMNS)
    assert to_cell_list(table["path"]) == ["x/a.png", "b.png", "c.png"]
    assert to_cell_list(table["release_date"]) == ["2024-02-01", "2023", "2024-08"]
    assert to_cell_list(table["prompt_id"]) == ["007", "007", "8"]
    assert to_cell_list(table["seed"]) == ["42", None, str(2**53 + 2)]
    assert to_cell_list(table["group"]) == ["sdxl", None, "1.5"]


def test_read_catalog_repeats_merged_cell_in_each_row(workbook):
    for row in (["path", "artist"], ["a", "Monet"], ["b"], ["c"]):
        workbook.active.append(row)
    workbook.active.merge_cells("B2:B3")
    assert to_cell_list(workbook.read()["group"]) == ["Monet", "Monet", None]


def test_read_catalog_with_formulas_uses_cached_results(workbook, tmp_path):
    workbook.active.append(["path", "group"])
    workbook.active.append(['="a"&".png"', '=""'])
    with pytest.raises(UserError, match="row 2 has a formula with no result, in A2"):
        workbook.read()
    with (
        zipfile.ZipFile(tmp_path / "c.xlsx") as original_archive,
        zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as patched_archive,
    ):
        for name in original_archive.namelist():
            member_xml = re.sub(r'<c r="(\w2)"', r'<c r="\1" t="str"', original_archive.read(name).decode())
            patched_archive.writestr(
                name, re.sub("<v ?/>|<v></v>", "<v></v>", member_xml).replace("<v></v>", "<v>a.png</v>", 1)
            )
    assert to_cell_list(read_catalog(tmp_path / "saved.xlsx").loc[0, ["path", "group"]]) == ["a.png", None]


def test_read_catalog_with_two_visible_sheets_raises(workbook):
    for sheet in (workbook.active, workbook.create_sheet("Old")):
        sheet.append(["path"])
        sheet.append([sheet.title])
    with pytest.raises(UserError, match="sheets 'Sheet' and 'Old'"):
        workbook.read()
    workbook["Old"].sheet_state = "hidden"
    assert to_cell_list(workbook.read()["path"]) == ["Sheet"]


def test_read_catalog_with_invalid_xlsx_reports_cause(workbook):
    for row in (["Title"], ["path", "release_date"], [], ["a", "01/02/2024"]):
        workbook.active.append(row)
    with pytest.raises(UserError, match=r"row 4 .* is ambiguous"):
        workbook.read()
    workbook.active["XFD1048576"] = "stray"
    with pytest.raises(UserError, match="more than 50,000,000 cells"):
        workbook.read()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.xlsx", "path\na", "not an xlsx file"),
        ("c.parquet", "path\na", "not a Parquet file"),
        ("c.ods", "", "Save it as one of"),
        ("c.jsonl", '{"path": "a"}\n\n[1]', "row 3 is not a JSON object"),
        ("c.jsonl", '{"path": "a"}\n{"kind": "photo"}', "row 2 has no path"),
        ("c.jsonl", '{"name": "a"}', 'no column named "path"'),
        ("c.jsonl", "", 'no column named "path"'),
    ],
)
def test_read_catalog_with_invalid_typed_format_reports_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_catalog(tmp_path / name)


def test_find_catalog_detects_hub_metadata_and_rejects_ambiguity(tmp_path):
    (tmp_path / "metadata.csv").write_text("camera,lens\n")
    assert find_catalog(tmp_path) is None
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "a.png", "text": "a cat"}')
    assert find_catalog(tmp_path).name == "metadata.jsonl"
    (tmp_path / "Catalog.xlsx").touch()
    with pytest.raises(UserError, match=r"Catalog\.xlsx and metadata\.jsonl\. Keep one"):
        find_catalog(tmp_path)


def test_find_catalog_with_xlsx_that_differs_from_csv_raises(tmp_path):
    rows = pd.DataFrame({"path": ["a.png"], "group": ["Monet"]})
    for name in ("catalog.csv", "catalog.xlsx"):
        write_table(rows, tmp_path / name)
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "a.png"}')
    assert find_catalog(tmp_path).name == "catalog.csv"
    write_table(rows.assign(group="Manet"), tmp_path / "catalog.xlsx")
    with pytest.raises(UserError, match=r"catalog\.csv and catalog\.xlsx\. Keep one"):
        find_catalog(tmp_path)


@pytest.mark.parametrize("foreign_root", ["C:/out", "/no/such/folder"])
def test_strip_foreign_roots_leaves_sibling_directory_paths_unchanged(foreign_root):
    catalog_paths = pd.Series(
        [f"{foreign_root}/flux/1.png", f"{foreign_root}/flux/2.png", f"{foreign_root}/sdxl/1.png"]
    )
    assert strip_foreign_roots(catalog_paths, {"1.png", "2.png"}, "SDXL").tolist() == [*catalog_paths[:2], "1.png"]
    assert strip_foreign_roots(catalog_paths, {"1.png", "2.png"}, "renamed").tolist() == catalog_paths.tolist()


def test_strip_foreign_roots_leaves_existing_local_paths_unchanged(tmp_path):
    assert strip_foreign_roots(pd.Series([f"{tmp_path}/1.png"]), {"1.png"}, "art").tolist() == [f"{tmp_path}/1.png"]


def test_strip_foreign_roots_matches_windows_paths_by_suffix():
    catalog_paths = [
        "C:/Art/Oil/a.png",
        "c:/art/oil/b.png",
        "C:/Art/gone/a.png",
        "C:/Art/a.png",
        "//nas/ink/c.png",
        "d.png",
    ]
    resolved_paths = strip_foreign_roots(
        pd.Series(catalog_paths), {"oil/a.png", "oil/b.png", "a.png", "ink/c.png", "d.png"}, "mine"
    )
    assert resolved_paths.tolist() == ["Oil/a.png", "oil/b.png", "gone/a.png", "a.png", "ink/c.png", "d.png"]
