"""A workspace that an earlier release stored opens whole. The archive also holds the tables that it exported then."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from interp import Workspace
from interp.workspace.manifest import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def version(request):
    return request.param


@pytest.fixture
def stored_workspace(tmp_path, version):
    shutil.unpack_archive(Path(__file__).parents[1] / "data" / f"format-{version}.zip", tmp_path)
    return Workspace(tmp_path / "workspace")


def assert_exports_unchanged(workspace, ignored_columns=()):
    export_paths = sorted((workspace.path.parent / "exported").glob("*.parquet"))
    assert export_paths
    for path in export_paths:
        workspace.export(path.stem, output_path := workspace.path.parent / "now.parquet")
        expected_table = pd.read_parquet(path).drop(columns=list(ignored_columns), errors="ignore")
        pd.testing.assert_frame_equal(pd.read_parquet(output_path)[expected_table.columns], expected_table)


def test_stored_workspace_exports_equal_tables(stored_workspace):
    assert {stage.state for stage in stored_workspace.status().stages} == {"done"}
    assert_exports_unchanged(stored_workspace)
    reader = stored_workspace.read()
    assert reader.read_thumbnail(reader.images.image_id[0]) and reader.read_prototype(
        reader.concepts.prototype.first_valid_index()
    )


def test_stored_workspace_accepts_new_labels_and_keeps_old_ones(stored_workspace, version, server):
    old_concepts = stored_workspace.read().concepts.dropna(subset="label")
    assert {outcome.state for outcome in stored_workspace.run(top=4)} == {"done"}
    # The changelog says that a run takes the newer test.
    assert_exports_unchanged(stored_workspace, ignored_columns=["ci_low", "ci_high", "q"] if version == 1 else [])
    assert json.loads((stored_workspace.path / "louvre.json").read_text())["format_version"] == FORMAT_VERSION
    server.fault = lambda call: "blocked" if call.concept in set(old_concepts.concept) else None
    stored_workspace.label(6, **server.get_api_options("gemini"), yes=True)
    new_concepts = stored_workspace.read().concepts
    assert new_concepts.label[old_concepts.index].equals(old_concepts.label)
    assert new_concepts.description.count() == (2 if version < 3 else old_concepts.description.count())
    assert not new_concepts.stale.any()


@pytest.mark.parametrize("version", [3])
@pytest.mark.parametrize("deleted_databases", [(), ("labels",), ("trees", "scores")], ids=str)
def test_paid_requests_are_not_repeated(stored_workspace, server, deleted_databases):
    """Without their results, the jobs rebuild each request, so a changed request key would reach the server."""
    columns = ["concept", "name", "category", "score", "verified", "excluded"]
    expected_concepts, expected_calls = stored_workspace.read().concepts[columns], stored_workspace.calls()
    assert set(expected_calls.job) == {"label", "taxonomy", "score"}
    for name in deleted_databases:
        next(stored_workspace.path.glob(f"dictionaries/*/{name}.sqlite")).unlink()
    outcomes = [
        stored_workspace.label(8, **server.get_api_options("openai"), yes=True),
        stored_workspace.label(16, **server.get_api_options("gemini"), yes=True),
        stored_workspace.taxonomy(**server.get_api_options("gemini"), yes=True),
        stored_workspace.score(**server.get_api_options("gemini"), yes=True),
    ]
    assert not server.calls and {outcome.state for outcome in outcomes} == {"done"}
    pd.testing.assert_frame_equal(stored_workspace.calls(), expected_calls)
    pd.testing.assert_frame_equal(stored_workspace.read().concepts[columns], expected_concepts)
