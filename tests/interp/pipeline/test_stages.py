"""The stage table, and queries that refresh its stages."""

import pytest

from interp import Workspace
from interp.pipeline.export import EXPORT_TABLE_STAGES
from interp.pipeline.stages import STAGES, STAGES_BY_NAME
from sae.errors import UserError


def test_stages_are_ordered_after_their_dependencies():
    names = [stage.name for stage in STAGES]
    for index, stage in enumerate(STAGES):
        assert set(stage.dependencies) <= set(names[:index])


def test_export_depends_only_on_refreshable_stages():
    assert all(STAGES_BY_NAME[name].refreshable for name in EXPORT_TABLE_STAGES.values() if name)


def test_status_without_audit_lists_required_stages_in_table_order(finished_workspace):
    expected = [stage.name for stage in STAGES if not stage.optional]
    assert [stage.name for stage in finished_workspace.status().stages] == expected


def test_query_without_auto_refresh_raises_instead_of_running_stage(workspace_copy, tmp_path):
    workspace = Workspace(workspace_copy.path, auto_refresh=False)
    workspace.export("profiles", tmp_path / "profiles.csv")
    (workspace_copy.path / "louvre.toml").write_text("[profile]\nstrength = 10\n")
    with pytest.raises(UserError, match="`louvre profile`"):
        workspace.export("profiles", tmp_path / "profiles.csv")
    with pytest.raises(UserError, match="`louvre audit`"):
        workspace.show_audit()
    assert workspace.status().get_stage_state("profile") == "stale"
    workspace.profile()
    assert workspace.status().get_stage_state("profile") == "done"
