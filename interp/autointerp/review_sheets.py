"""Review sheets: exporting labels to CSV, and importing only the cells that a user changed.

Each row has a stamp with hashes of its exported values, so that a label which has changed since the export is not
mistaken for an edit.
"""

import re
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from interp.autointerp.label_resolution import LabelResolver, ResolvedLabel
from interp.autointerp.label_table import build_label_table
from interp.autointerp.names import normalize_text, slugify_category
from interp.autointerp.review import MAX_TEXT_LENGTHS, PendingChange
from interp.exemplars.importance import read_activation_scales
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.tabular.tables import FORMULA_PATTERN, open_table, reject_invalid_rows, write_table
from interp.text import format_count
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.edits import EDITABLE_FIELDS, Edit, EditStore
from interp.workspace.outputs import protect_outputs
from sae.errors import UserError

_READ_ONLY_COLUMNS = ("score", "weak", "stale", "n_images", "label_source")
_STAMP_COLUMN, _IMPORT_ORIGIN_PREFIX = "stamp", "import of "
_COLUMN_ALIASES = {"label": "name", "verify": "verified", "exclude": "excluded"}
_STAMP_PATTERN = re.compile(rf"d([0-9a-z]+)/(\d+)/(\d+)/([0-9a-f]{{{6 * len(EDITABLE_FIELDS)}}})")
# Text that a spreadsheet would evaluate as a formula, or convert to a number, date or boolean.
_UNSAFE_CELL_PATTERN = re.compile(rf"{FORMULA_PATTERN}|(\d[\d\s.,:/%e-]*|\.\d+|true|false)$", re.IGNORECASE)
_TRUE_WORDS = "yes y x 1 1.0 true t wahr ja vrai oui verdadero sí si vero verdadeiro sim waar ✓ ✔ ☑"
_FALSE_WORDS = "no n 0 0.0 false f falsch nein faux non falso não onwaar nee ☐"
_BOOLEAN_BY_WORD = dict.fromkeys(_TRUE_WORDS.split(), True) | dict.fromkeys(_FALSE_WORDS.split(), False)

CellValues = dict[str, Any]
"""Cell values by field name: text ("" for an empty cell) or a boolean."""


def export_review_sheet(context: Context, path: Path, *, force: bool) -> Outcome:
    """Write the labels to the CSV file `path`, in order of importance. `force` replaces a user's file."""
    dictionary_store = context.get_dictionary_store()
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise UserError(f"Cannot write a review sheet to {path}. Give -o a file name ending in .csv.")
    if context.store.is_managed_path(path):
        raise UserError(f"{path} is among the workspace's own files. Give -o another path.")
    latest_change = max((edit.change for edit in EditStore(dictionary_store).read_history()), default=0)
    resolved_labels = LabelResolver(dictionary_store).resolve_labels()
    if not resolved_labels:
        raise UserError("No concept has a label to review. Run `louvre label`.")
    read_only_table = (
        build_label_table(dictionary_store)
        .merge(read_activation_scales(dictionary_store))
        .set_index("concept")
        .loc[list(resolved_labels)]
    )
    read_only_table = read_only_table.sort_values("mean_activation", ascending=False, kind="stable")[
        list(_READ_ONLY_COLUMNS)
    ].round(2)
    rows = []
    for concept, read_only_values in zip(
        read_only_table.index.tolist(), read_only_table.to_dict("records"), strict=True
    ):
        cells = _to_cells(resolved_labels[concept])
        cell_hashes = "".join(_hash_cell(cells[field]) for field in EDITABLE_FIELDS)
        stamp = f"d{dictionary_store.id}/{concept}/{latest_change}/{cell_hashes}"
        rows.append(
            [
                concept,
                *map(_format_cell, [*(cells[field] for field in EDITABLE_FIELDS), *read_only_values.values()]),
                stamp,
            ]
        )
    with protect_outputs([path], force=force):
        write_table(pd.DataFrame(rows, columns=["concept", *EDITABLE_FIELDS, *_READ_ONLY_COLUMNS, _STAMP_COLUMN]), path)
    message = f"{format_count(len(rows), 'concept')} written to {path}. Edit it, then run `louvre review import` on it."
    return Outcome("review", message, {"rows": len(rows), "path": str(path)})


def import_review_sheet(dictionary_store: DictionaryStore, path: Path) -> Outcome:
    """Import the edited cells of the sheet `path` as one change. If any row is invalid, import nothing."""
    change, outdated_count = PendingChange(dictionary_store), 0
    imported_edits = {
        (edit.concept, edit.field): edit
        for edit in EditStore(dictionary_store).read_history()
        if edit.origin.startswith(_IMPORT_ORIGIN_PREFIX) and not edit.undone
    }
    with open_table("Review sheet", path, ["concept", *EDITABLE_FIELDS, *_READ_ONLY_COLUMNS, _STAMP_COLUMN]) as table:
        table = table.rename(columns={alias: field for alias, field in _COLUMN_ALIASES.items() if field not in table})
        if not (fields := [field for field in EDITABLE_FIELDS if field in table]):
            raise UserError(f"has no column to edit. Name one of them {', '.join(EDITABLE_FIELDS)}.")
        concepts = _parse_concept_ids(table["concept"])
        displayed_names = build_label_table(dictionary_store).label.fillna("").tolist()
        for row_number, row in zip(table.index, table.fillna("").to_dict("records"), strict=True):
            try:
                concept = concepts[row_number]
                export_change, exported_hashes = (
                    _parse_stamp(row[_STAMP_COLUMN], dictionary_store.id, concept)
                    if row.get(_STAMP_COLUMN)
                    else (0, None)
                )
                # Without a stamp, a cleared cell is indistinguishable from one that was always empty.
                cells = {field: _parse_cell(field, row[field]) for field in fields if exported_hashes or row[field]}
                if exported_hashes and exported_hashes["aesthetic"] == _hash_cell(None) and not row.get("aesthetic"):
                    cells.pop("aesthetic", None)  # It was exported empty, which does not mean "no".
                current_cells = _get_current_cells(
                    change,
                    dictionary_store.validate_concept_id(concept),
                    cells,
                    _unescape_text(displayed_names[concept]),
                )
                if _unescape_text(row.get("label", "")) not in (
                    "",
                    _unescape_text(displayed_names[concept]),
                    cells.get("name"),
                ):
                    raise UserError('Its "label" is not the present one. Edit "name", and delete the column "label".')
                # Skip cells that were already imported from this sheet, so that they revert no later edit.
                earlier_imports = [
                    edit
                    for field in cells
                    if (edit := imported_edits.get((concept, field))) and edit.change > export_change
                ]
                imported_fields = {
                    edit.field for edit in earlier_imports if _cell_matches_edit(change, edit, cells[edit.field])
                }
                changed_cells = _select_changed_cells(cells, exported_hashes, current_cells, imported_fields)
                outdated_count += bool(
                    exported_hashes
                    and not changed_cells
                    and any(current_cells[field] != cells[field] for field in cells)
                )
                change.set_fields(concept, changed_cells)
            except UserError as error:
                raise UserError(f"row {row_number}: {error} Nothing was imported.") from None
    outcome = change.save(f"{_IMPORT_ORIGIN_PREFIX}{path.name}")
    ignored_columns = [
        column for column in table if column not in ("concept", *EDITABLE_FIELDS, *_READ_ONLY_COLUMNS, _STAMP_COLUMN)
    ]
    notes = []
    if outdated_count:
        notes.append(
            f"Skipped {format_count(outdated_count, 'unedited row')} whose labels have changed since the export."
        )
    if ignored_columns:
        notes.append(f"Ignored columns: {', '.join(ignored_columns)}.")
    if outcome.details["change"]:
        notes.append("`louvre review undo` reverts the import.")
    details = outcome.details | {"rows": len(table), "changed_since": outdated_count, "ignored": ignored_columns}
    return replace(outcome, message=" ".join([outcome.message, *notes]), details=details)


def _get_current_cells(change: PendingChange, concept: int, cells: CellValues, display_name: str) -> CellValues:
    """Return the current values of `concept`, using the spelling in `cells` where the two are equivalent.

    A display name is equivalent to the name, and a category's id to its name.
    """
    resolved_label = change.resolver.resolve_label(concept)
    current_cells = _to_cells(resolved_label)
    if cells.get("name") == display_name:
        current_cells["name"] = display_name
    if (
        resolved_label.category
        and (typed_category := change.find_category(cells.get("category", "")))
        and typed_category.id == resolved_label.category.id
    ):
        current_cells["category"] = cells["category"]
    if slugify_category(cells.get("subcategory", "")) == slugify_category(current_cells["subcategory"]) != "":
        current_cells["subcategory"] = cells["subcategory"]
    return current_cells


def _cell_matches_edit(change: PendingChange, edit: Edit, cell: Any) -> bool:
    """Return whether `cell` is equivalent to the value that `edit` stored."""
    if edit.field == "category":
        typed_category = change.find_category(cell)
        return (typed_category.id if typed_category else slugify_category(cell)) == (
            edit.value.id if edit.value else ""
        )
    if edit.field == "subcategory":
        return slugify_category(cell) == slugify_category(edit.value or "")
    return cell == (_unescape_text(edit.value or "") if edit.field in MAX_TEXT_LENGTHS else bool(edit.value))


def _select_changed_cells(
    cells: CellValues, exported_hashes: dict[str, str] | None, current_cells: CellValues, imported_fields: set[str]
) -> CellValues:
    """Return the `cells` that the user changed and that differ from `current_cells`."""
    if exported_hashes is None:
        # Exported tables show an excluded concept as not aesthetic, which is not an edit.
        edited_fields = [
            field for field in cells if not (field == "aesthetic" and current_cells["excluded"] and not cells[field])
        ]
    else:
        edited_fields = [
            field
            for field, cell in cells.items()
            if _hash_cell(cell) != exported_hashes[field] and field not in imported_fields
        ]
        was_relabelled = (
            _hash_cell(current_cells["name"]) != exported_hashes["name"] and cells.get("name") != current_cells["name"]
        )
        if "verified" in edited_fields and cells["verified"] and was_relabelled:
            if "name" not in cells:
                raise UserError("It verifies a label that has changed since the export. Export the sheet again.")
            edited_fields = list(cells)  # The user verified the values in the sheet.
    changed_cells = {field: cells[field] for field in edited_fields if cells[field] != current_cells[field]}
    if exported_hashes and "category" in changed_cells:
        # Changing the category resets the subcategory and the aesthetic flag, unless they were also edited.
        changed_cells |= {field: cells[field] for field in ("subcategory", "aesthetic") if field in edited_fields}
    return changed_cells


def _to_cells(resolved_label: ResolvedLabel) -> CellValues:
    texts = (
        resolved_label.name,
        resolved_label.description,
        resolved_label.category and resolved_label.category.name,
        resolved_label.subcategory,
    )
    flags = (resolved_label.aesthetic, resolved_label.verified, resolved_label.excluded)
    return dict(zip(EDITABLE_FIELDS, (*(_unescape_text(text or "") for text in texts), *flags), strict=True))


def _hash_cell(cell: Any) -> str:
    return f"{zlib.crc32(str(cell).encode()) & 0xFFFFFF:06x}"


def _parse_stamp(stamp: str, dictionary_id: str, concept: int) -> tuple[int, dict[str, str]]:
    """Return the number of the latest change before the export, and the hash of each exported cell."""
    if not (match := _STAMP_PATTERN.fullmatch(stamp.lower())):
        raise UserError("Its stamp is damaged. Copy it from a new export, or empty the cell.")
    if match[1] != dictionary_id:
        raise UserError(f"It is from dictionary {match[1]}, not {dictionary_id}. Add --dictionary {match[1]}.")
    if int(match[2]) != concept:
        raise UserError(f"It is concept {concept} but has the stamp of {match[2]}. Sort all columns together.")
    return int(match[3]), dict(zip(EDITABLE_FIELDS, re.findall("......", match[4]), strict=True))


def _format_cell(cell: Any) -> Any:
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    return f"'{cell}" if isinstance(cell, str) and _UNSAFE_CELL_PATTERN.match(cell) else cell


def _unescape_text(cell: str) -> str:
    """Return `cell` normalised and without its escaping apostrophe, which only some spreadsheets remove."""
    text = normalize_text(cell)
    return unescaped_text.strip() if _UNSAFE_CELL_PATTERN.match(unescaped_text := text.lstrip("'")) else text


def _parse_cell(field: str, cell: str) -> Any:
    if field in MAX_TEXT_LENGTHS:
        return _unescape_text(cell)
    if not cell:
        return False
    if cell.casefold() not in _BOOLEAN_BY_WORD:
        raise UserError(f"{field} is {cell!r}. Write yes or no.")
    return _BOOLEAN_BY_WORD[cell.casefold()]


def _parse_concept_ids(cells: pd.Series) -> dict[int, int]:
    """Return the concept id in `cells` for each row number."""
    reject_invalid_rows(cells.isna(), "has no concept. Fill in its number or delete the row.")
    digits = cells.str.extract(r"^#?([0-9]{1,9})(?:\.0)?$", expand=False)
    reject_invalid_rows(digits.isna(), "has a concept that is not a whole number. Write it in digits alone.")
    concept_ids = digits.astype("int64")
    reject_invalid_rows(concept_ids.duplicated(), "repeats the concept of an earlier row. Keep one row a concept.")
    return concept_ids.to_dict()
