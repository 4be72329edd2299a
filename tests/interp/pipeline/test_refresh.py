"""Queries after a catalog edit."""

import shutil

import pandas as pd
import pytest

from interp import Workspace
from interp.workspace.bundles import Bundle

ORIGINAL_GROUP, RENAMED_GROUP = "synthetic-oil-strokes", "renamed"


@pytest.fixture
def edited_workspace(workspace_copy, sample_directory, tmp_path):
    """A workspace whose catalog renames `ORIGINAL_GROUP` to `RENAMED_GROUP` after the last job."""
    catalog_path = shutil.copyfile(sample_directory / "catalog.csv", tmp_path / "catalog.csv")
    workspace_copy.add(sample_directory, catalog=catalog_path)
    workspace_copy.profile()
    catalog_path.write_text(catalog_path.read_text().replace(f",{ORIGINAL_GROUP},", f",{RENAMED_GROUP},"))
    return workspace_copy


@pytest.mark.parametrize(
    "query",
    [
        lambda workspace, group: workspace.compare(group, "photo").concepts.to_dict("list"),
        lambda workspace, group: workspace.style_profile(group, min_presence=0.1).weights,
        lambda workspace, group: workspace.selection(group, 10).path.tolist(),
    ],
    ids=["compare", "style", "select"],
)
def test_query_after_catalog_edit_resolves_renamed_group(edited_workspace, finished_workspace, query):
    expected = query(finished_workspace, ORIGINAL_GROUP)
    assert repr(query(edited_workspace, RENAMED_GROUP)) == repr(expected)


def test_bundle_after_catalog_edit_has_renamed_group(edited_workspace, tmp_path):
    edited_workspace.export_dictionary(tmp_path / "bundle")
    groups = set(Bundle(tmp_path / "bundle").bundle_profiles.read().group)
    assert RENAMED_GROUP in groups and ORIGINAL_GROUP not in groups


def test_catalog_edit_is_applied_in_synthetic_workspace(edited_workspace, tmp_path):
    with edited_workspace._store.update_manifest() as manifest:
        manifest.synthetic = True
    edited_workspace.export("images", tmp_path / "images.csv")
    assert RENAMED_GROUP in set(pd.read_csv(tmp_path / "images.csv").group)


def test_query_without_auto_refresh_ignores_catalog_edit(edited_workspace):
    Workspace(edited_workspace.path, auto_refresh=False).compare(ORIGINAL_GROUP, "photo")
    assert edited_workspace.status().get_stage_state("add") == "stale"
