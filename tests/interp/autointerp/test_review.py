"""User edits of labels, through the Python API and the command line."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from interp.autointerp.label_table import build_label_table
from interp.workspace.labels import Label, LabelEntry
from interp.workspace.scores import Score, ScoreStore
from sae.errors import UserError


@pytest.fixture
def dictionary_store(workspace_copy):
    dictionary_store = workspace_copy._create_context().get_dictionary_store()
    dictionary_store.label_store.path.unlink()
    add_label(dictionary_store, 0, "cats", "subject", "animals", False)
    return dictionary_store


def add_label(dictionary_store, concept, name, category="light", subcategory="quality", aesthetic=True):
    label = Label(concept, name, category, subcategory, aesthetic, ("sepia",), 0.7, f"Pictures of {name}.")
    dictionary_store.label_store.add_entries([LabelEntry(label, "local:other", [])])


def read_label_columns(dictionary_store, *columns, concept=0):
    values = [
        None if pd.isna(value) else value for value in build_label_table(dictionary_store).loc[concept, list(columns)]
    ]
    return values[0] if len(values) == 1 else tuple(values)


def test_edit_after_relabelling_overrides_only_edited_fields(workspace_copy, dictionary_store):
    original_entries = dictionary_store.label_store.get_latest_entries()
    workspace_copy.edit(0, name="  tabby\ncats ")
    assert dictionary_store.label_store.get_latest_entries() == original_entries
    add_label(dictionary_store, 0, "glow")
    assert read_label_columns(dictionary_store, "label", "name", "label_source", "edited") == (
        "tabby cats",
        "tabby cats",
        "review",
        True,
    )
    assert read_label_columns(dictionary_store, "category", "description") == ("light", "Pictures of glow.")


def test_verified_label_survives_relabelling_until_unverified(workspace_copy, dictionary_store):
    workspace_copy.edit(0, verified=True)
    add_label(dictionary_store, 0, "glow")
    assert workspace_copy.edit(0, verified=True).details["change"] is None
    assert read_label_columns(dictionary_store, "name", "category", "aesthetic", "verified", "edited") == (
        "cats",
        "subject",
        False,
        True,
        False,
    )
    workspace_copy.edit(0, verified=False)
    assert read_label_columns(dictionary_store, "name", "verified") == ("glow", False)


@pytest.mark.parametrize("spelling", ["light", "LIGHT", "Lighting & Shading", "lighting and shading"])
def test_edit_category_resets_subcategory_and_aesthetic_flag(workspace_copy, dictionary_store, spelling):
    workspace_copy.edit(0, category=spelling)
    assert read_label_columns(dictionary_store, "category", "subcategory", "aesthetic") == ("light", None, True)


def test_edit_with_existing_subcategory_uses_its_spelling(workspace_copy, dictionary_store):
    workspace_copy.edit(0, category="style", subcategory="Drawing & Print")
    assert read_label_columns(dictionary_store, "subcategory") == "drawing and print"


def test_edit_category_with_explicit_flag_keeps_flag(workspace_copy, dictionary_store):
    workspace_copy.edit(0, category="light", aesthetic=False)
    assert read_label_columns(dictionary_store, "category", "aesthetic") == ("light", False)


def test_edit_with_new_category_reports_and_reuses_it(workspace_copy, dictionary_store):
    assert "New categories: Pets & Strays" in workspace_copy.edit(0, category="Pets & Strays").message
    assert workspace_copy.edit(20, name="dogs", category="pets and strays").details["new_categories"] == []
    assert read_label_columns(dictionary_store, "category", "category_name", concept=20) == (
        "pets-and-strays",
        "Pets & Strays",
    )
    assert workspace_copy.categories()[-1].name == "Pets & Strays" and not read_label_columns(
        dictionary_store, "aesthetic"
    )


def test_edit_subcategory_preserves_category_after_relabelling(workspace_copy, dictionary_store):
    workspace_copy.edit(0, subcategory="pets")
    add_label(dictionary_store, 0, "glow")
    assert read_label_columns(dictionary_store, "name", "category", "subcategory", "aesthetic") == (
        "glow",
        "subject",
        "pets",
        False,
    )


def test_excluded_concept_is_not_aesthetic_until_included(workspace_copy, dictionary_store):
    workspace_copy.edit(0, aesthetic=True, excluded=True)
    assert read_label_columns(dictionary_store, "aesthetic", "excluded") == (False, True)
    workspace_copy.edit(0, excluded=False)
    assert read_label_columns(dictionary_store, "aesthetic", "excluded") == (True, False)


def test_score_applies_to_tested_name_and_verified_label_is_not_weak(workspace_copy, dictionary_store):
    ScoreStore(dictionary_store).add_scores([Score(0, "cats", "judge", 0.4, 0.4)])
    assert read_label_columns(dictionary_store, "score", "weak") == (0.4, True)
    workspace_copy.edit(0, name="dogs")
    assert read_label_columns(dictionary_store, "score", "weak") == (None, False)
    workspace_copy.edit(0, name="", verified=True)
    assert read_label_columns(dictionary_store, "name", "score", "weak") == ("cats", 0.4, False)


def test_edit_name_keeps_other_display_names(workspace_copy, dictionary_store):
    add_label(dictionary_store, 20, "cats")
    workspace_copy.edit(0, name="dogs")
    assert read_label_columns(dictionary_store, "label", concept=20) == "cats · sepia"


def test_undo_reverts_one_change_and_keeps_history(workspace_copy, dictionary_store):
    original_table = build_label_table(dictionary_store)
    workspace_copy.edit(0, name="first", category="colour")
    workspace_copy.edit(0, name="second")
    workspace_copy.edit(20, name="other")
    workspace_copy.undo(0)
    assert (read_label_columns(dictionary_store, "name"), read_label_columns(dictionary_store, "name", concept=20)) == (
        "first",
        "other",
    )
    workspace_copy.undo()
    workspace_copy.undo()
    pd.testing.assert_frame_equal(build_label_table(dictionary_store), original_table)
    assert workspace_copy.edits().undone.all() and set(workspace_copy.edits().change) == {1, 2, 3}
    with pytest.raises(UserError, match="nothing to undo in concept 0"):
        workspace_copy.undo(0)


@pytest.mark.parametrize(
    ("concept", "fields", "message"),
    [
        (32, {"name": "x"}, "no concept 32"),
        (20, {"verified": True}, "no label to verify"),
        (20, {"subcategory": "x"}, "no category to hold"),
        (0, {"name": "x" * 121}, "121 characters"),
        (0, {"name": "x", "category": "?"}, "no letter or digit"),
        (0, {"excluded": "perhaps"}, "must be True or False"),
    ],
)
def test_edit_with_invalid_value_raises_and_stores_nothing(workspace_copy, dictionary_store, concept, fields, message):
    with pytest.raises(UserError, match=message):
        workspace_copy.edit(concept, **fields)
    assert workspace_copy.edits().empty


def test_concurrent_edits_during_job_are_all_stored(workspace_copy, dictionary_store):
    job_connection = sqlite3.connect(dictionary_store.label_store.path)
    job_connection.execute("BEGIN IMMEDIATE")
    version = workspace_copy.version()
    with (
        dictionary_store.lock_stage("label"),
        dictionary_store.lock_artefact("taxonomy"),
        ThreadPoolExecutor(4) as executor,
    ):
        list(executor.map(lambda concept: workspace_copy.edit(concept, name=f"name {concept}"), range(8)))
    job_connection.close()
    assert sorted(workspace_copy.edits().change) == list(range(1, 9)) and workspace_copy.version() != version


def test_review_commands_edit_list_and_undo(workspace_copy, dictionary_store, louvre):
    workspace_flags = ("-w", workspace_copy.path)
    assert louvre("review", "edit", 0, "--name", "dogs", "--exclude", *workspace_flags)[0] == 0
    edit_rows = json.loads(louvre("review", "list", "--json", *workspace_flags)[1])
    assert [(edit["field"], edit["value"]) for edit in edit_rows] == [("name", "dogs"), ("excluded", "yes")]
    assert louvre("review", "undo", *workspace_flags)[0] == 0 and read_label_columns(
        dictionary_store, "name", "excluded"
    ) == ("cats", False)
    assert louvre("review", "undo", *workspace_flags)[0] == 2
