"""Exporting review sheets, and importing them after a spreadsheet has saved them."""

import csv

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from interp.autointerp.label_table import build_label_table
from interp.autointerp.review_sheets import _format_cell, _unescape_text
from interp.workspace.labels import Label, LabelEntry
from sae.errors import UserError

NAMES = ["=SUM(A1)", "-ish; blue", 'a "café", at night', "1/2", "true", "'=quoted", "mist", "mist"]


@pytest.fixture
def dictionary_store(workspace_copy):
    dictionary_store = workspace_copy._create_context().get_dictionary_store()
    dictionary_store.label_store.path.unlink()
    add_labels(dictionary_store, dict(enumerate(NAMES)))
    return dictionary_store


@pytest.fixture
def sheet_path(workspace_copy, dictionary_store, tmp_path):
    workspace_copy.export_review(tmp_path / "sheet.csv")
    return tmp_path / "sheet.csv"


def add_labels(dictionary_store, names, category="light"):
    dictionary_store.label_store.add_entries(
        LabelEntry(
            Label(concept, name, category, "quality", True, ("sepia",), 0.7, f"Two\nlines: {name}"), "local:x", []
        )
        for concept, name in names.items()
    )


def rewrite_sheet(path, edits=None, cell=lambda text: text, **dialect):
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, **dialect)
        writer.writerow(rows[0])
        for row in rows[::-1]:
            writer.writerow(map(cell, (row | (edits or {}).get(int(row["concept"]), {})).values()))


@pytest.mark.parametrize(
    "save_options",
    [
        {},
        {"delimiter": ";", "cell": lambda text: {"yes": "WAHR", "no": "FALSCH"}.get(text, text)},
        {"delimiter": "\t", "cell": lambda text: {"yes": "x"}.get(text, text), "quoting": csv.QUOTE_ALL},
        {"cell": lambda text: {"yes": "TRUE", "no": "FALSE"}.get(text, text.removeprefix("'"))},
    ],
)
def test_import_of_unchanged_sheet_makes_no_edits(workspace_copy, sheet_path, save_options):
    rewrite_sheet(sheet_path, **save_options)
    assert workspace_copy.import_review(sheet_path).message == "Nothing changed."
    assert workspace_copy.edits().empty


def test_export_escapes_formulas_and_convertible_text(sheet_path):
    names = set(pd.read_csv(sheet_path).name)
    assert {"'=SUM(A1)", "'-ish; blue", "'1/2", "'true", "mist"} <= names


@given(st.text("'=+-@ 1./atrue\t"))
def test_escaped_text_round_trips(text):
    assert _unescape_text(_format_cell(_unescape_text(text))) == _unescape_text(text)


@pytest.mark.parametrize("table", ["concepts", "taxonomy"])
def test_import_of_exported_table_makes_no_edits(workspace_copy, dictionary_store, tmp_path, table):
    workspace_copy.edit(6, excluded=True)
    workspace_copy.export(table, tmp_path / "table.csv")
    assert workspace_copy.import_review(tmp_path / "table.csv").details["change"] is None


def test_import_stores_changed_cells_as_one_undoable_change(workspace_copy, dictionary_store, sheet_path):
    original_table = build_label_table(dictionary_store)
    rewrite_sheet(
        sheet_path, {0: {"name": "sums"}, 1: {"category": "subject"}, 2: {"excluded": "x", "description": ""}}
    )
    assert sorted(workspace_copy.import_review(sheet_path).details["concepts"]) == [0, 1, 2]
    table = build_label_table(dictionary_store)
    assert (table.name[0], table.category[1], table.aesthetic[1], table.excluded[2]) == ("sums", "subject", False, True)
    assert pd.isna(table.subcategory[1]) and pd.isna(table.description[2]) and len(workspace_copy.edits()) == 5
    assert workspace_copy.import_review(sheet_path).details["change"] is None
    workspace_copy.undo()
    pd.testing.assert_frame_equal(build_label_table(dictionary_store), original_table)


def test_import_of_empty_flag_is_false_unless_exported_empty(workspace_copy, dictionary_store, sheet_path):
    workspace_copy.edit(31, excluded=True)
    workspace_copy.export_review(sheet_path, force=True)
    rewrite_sheet(sheet_path, {6: {"aesthetic": ""}})
    assert (
        workspace_copy.import_review(sheet_path).details["concepts"] == [6]
        and not build_label_table(dictionary_store).aesthetic[6]
    )


def test_import_preserves_labels_and_edits_created_after_export(workspace_copy, dictionary_store, sheet_path):
    add_labels(dictionary_store, {0: "newer", 1: "newer"}, "colour")
    workspace_copy.edit(2, name="a colleague's")
    rewrite_sheet(sheet_path, {1: {"excluded": "yes"}})
    assert workspace_copy.import_review(sheet_path).details["changed_since"] == 2
    table = build_label_table(dictionary_store)
    assert list(table.name[:3]) == ["newer", "newer", "a colleague's"] and table.excluded[1]


def test_repeated_import_keeps_later_edits(workspace_copy, dictionary_store, sheet_path):
    rewrite_sheet(sheet_path, {0: {"name": "sums", "category": "SUBJECT"}, 1: {"excluded": "x"}, 2: {"name": "draft"}})
    workspace_copy.import_review(sheet_path)
    workspace_copy.edit(0, name="better", category="colour")
    workspace_copy.edit(1, excluded=False)
    rewrite_sheet(sheet_path, {2: {"name": "final"}})
    assert workspace_copy.import_review(sheet_path).details["concepts"] == [2]
    workspace_copy.export_review(sheet_path, force=True)
    rewrite_sheet(sheet_path, {0: {"name": "sums"}, 1: {"excluded": "x"}})
    assert sorted(workspace_copy.import_review(sheet_path).details["concepts"]) == [0, 1]


def test_import_verifies_exported_label_instead_of_newer_label(workspace_copy, dictionary_store, sheet_path):
    add_labels(dictionary_store, {6: "newer"}, "colour")
    rewrite_sheet(sheet_path, {6: {"verified": "yes"}})
    workspace_copy.import_review(sheet_path)
    row = build_label_table(dictionary_store).loc[6]
    assert (row["name"], row.category, row.subcategory, row.verified) == ("mist", "light", "quality", True)


def test_import_without_stamps_ignores_empty_cells(workspace_copy, dictionary_store, tmp_path):
    (tmp_path / "mine.csv").write_text("My notes\n\nConcept;Label;Exclude;Why\n6;fog;;\n7;;ja;blurred\n")
    assert workspace_copy.import_review(tmp_path / "mine.csv").details["ignored"] == ["why"]
    assert workspace_copy.edits()[["concept", "value"]].to_numpy().tolist() == [[6, "fog"], [7, "yes"]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"verified": "maybe"}, "verified is 'maybe'"),
        ({"concept": "31"}, "has the stamp of 3"),
        ({"concept": "99", "stamp": ""}, "no concept 99"),
        ({"concept": "3.5"}, "not a whole number"),
        ({"concept": ""}, "has no concept"),
        ({"stamp": "d"}, "stamp is damaged"),
        ({"name": "x" * 200}, "200 characters"),
    ],
)
def test_import_with_invalid_row_reports_row_and_stores_nothing(workspace_copy, sheet_path, cells, message):
    row_number = list(pd.read_csv(sheet_path).concept[::-1]).index(3) + 2
    rewrite_sheet(sheet_path, {concept: {"name": "good"} for concept in range(8)} | {3: cells})
    with pytest.raises(UserError, match=rf"sheet.csv: row {row_number}\b.*{message}"):
        workspace_copy.import_review(sheet_path)
    assert workspace_copy.edits().empty


def test_import_with_duplicate_concept_raises(workspace_copy, tmp_path):
    (tmp_path / "mine.csv").write_text("concept,name\n1,a\n1,b\n")
    with pytest.raises(UserError, match="row 3 repeats the concept"):
        workspace_copy.import_review(tmp_path / "mine.csv")


def test_import_from_other_dictionary_raises(workspace_copy, dictionary_store, sheet_path):
    rewrite_sheet(sheet_path, cell=lambda text: text.replace(dictionary_store.id, "abc123"))
    with pytest.raises(UserError, match="from dictionary abc123"):
        workspace_copy.import_review(sheet_path)


def test_export_to_existing_file_requires_force(workspace_copy, sheet_path, louvre):
    sheet_path.write_text("an afternoon's work")
    exit_code, _, stderr = louvre("review", "export", "-o", sheet_path, "-w", workspace_copy.path)
    assert exit_code == 2 and "--force" in stderr and sheet_path.read_text() == "an afternoon's work"
    assert louvre("review", "export", "-o", sheet_path, "-w", workspace_copy.path, "--force")[0] == 0
    assert louvre("review", "import", sheet_path, "-w", workspace_copy.path)[:2] == (0, "review: Nothing changed.\n")
