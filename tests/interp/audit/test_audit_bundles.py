"""Auditing with a bundle from another workspace."""

import shlex
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest

from interp import Workspace
from interp.audit.formatting import format_evidence
from interp.workspace.bundles import Bundle
from sae.errors import UserError
from sae.space import FIRST_RESIZE


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory, sample_directory):
    """The sample's generated images, with a catalog under a non-default name."""
    root = tmp_path_factory.mktemp("outputs") / "new outputs"
    rows = pd.read_csv(sample_directory / "catalog.csv", dtype=str).query("kind == 'generated'")
    for path in rows["path"]:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(sample_directory / path, root / path)
    rows[["path", "group", "prompt_id"]].to_csv(root / "prompts.csv", index=False)
    return root


@pytest.fixture(scope="module")
def bundle_path(tmp_path_factory, finished_workspace):
    root = tmp_path_factory.mktemp("colleague")
    Workspace(shutil.copytree(finished_workspace.path, root / "w")).export_dictionary(root / "bundle")
    return root / "bundle"


@pytest.fixture(scope="module")
def audited_workspace(tmp_path_factory, bundle_path, output_directory, tiny_settings):
    """A workspace audited with the bundle's dictionary. Treat it as read-only."""
    workspace = Workspace(tmp_path_factory.mktemp("audited"), encoder=tiny_settings["encoder"])
    workspace.import_dictionary(bundle_path)
    workspace.add(output_directory, kind="generated", catalog=output_directory / "prompts.csv")
    workspace.audit()
    return workspace


def test_import_bundle_with_other_resize_rule_suggests_working_commands(
    bundle_path, output_directory, tiny_settings, tmp_path
):
    from interp.cli.main import app

    original_workspace = Workspace(tmp_path / "w", encoder=tiny_settings["encoder"] | {"resize": FIRST_RESIZE})
    original_workspace.add(output_directory, kind="generated", catalog=output_directory / "prompts.csv")
    (tmp_path / "w-2").mkdir()
    with pytest.raises(UserError, match=r"earlier resize rule.* imports the bundle first") as exception_info:
        Workspace(original_workspace.path).import_dictionary(bundle_path)
    assert not original_workspace.dictionaries()
    for command in str(exception_info.value).split("`")[1].split(" && "):
        assert not app(shlex.split(command)[1:], standalone_mode=False)
    new_workspace = Workspace(tmp_path / "w-3")
    assert new_workspace.audit().details["cohorts"][0]["paired"]
    pd.testing.assert_frame_equal(
        *(workspace_copy.read().images.drop(columns="source") for workspace_copy in (original_workspace, new_workspace))
    )


def test_import_bundle_reports_labels_and_references(bundle_path, finished_workspace, tmp_path):
    source_reader = finished_workspace.read()
    group_counts = source_reader.images.groupby("kind")["group"].nunique()
    message = Workspace(tmp_path / "w").import_dictionary(bundle_path).message
    assert f"labels for {source_reader.concepts.name.count()} of 32 concepts" in message
    assert f"{group_counts['artwork']} artwork groups and {group_counts['photo']} photo group" in message


def test_import_bundle_with_changed_references_makes_audit_stale(audited_workspace, bundle_path, tmp_path):
    workspace = Workspace(shutil.copytree(audited_workspace.path, tmp_path / "w"))
    workspace.import_dictionary(bundle_path)
    assert not workspace.read_audit().stale
    # More photographs in the same group: different means, with the same row count.
    table = Bundle(shutil.copytree(bundle_path, tmp_path / "later")).bundle_profiles
    rows = table.read()
    table.write(rows.assign(mean=rows["mean"].mask(rows["kind"].eq("photo"), rows["mean"] ** 2)))
    workspace.import_dictionary(tmp_path / "later")
    assert workspace.read_audit().stale
    workspace.refresh_audit()
    previous_similarities, new_similarities = (
        workspace_copy.read_audit()["references"]["photo"] for workspace_copy in (audited_workspace, workspace)
    )
    assert (previous_similarities != new_similarities).all()


def test_audit_methods_report_bundle_origin_and_only_executed_analyses(audited_workspace, finished_workspace):
    audit, source_reader = audited_workspace.read_audit(), finished_workspace.read()
    sizes = source_reader.images.query("kind != 'generated'").groupby("group").size()
    assert {row["group"]: row["n_images"] for row in audit.methods["reference_groups"]} == sizes.to_dict()
    paragraph = audit.methods["paragraph"]
    photo_count = source_reader.images["kind"].eq("photo").sum()
    for phrase in ("trained elsewhere", f"mean over {photo_count} images", "came with the dictionary as profiles"):
        assert phrase in paragraph
    for phrase in ("unpaired", "drift", "successive releases"):
        assert phrase not in paragraph
    findings_text = " ".join(audit["findings"]["text"])
    assert (
        "cannot tell whether it was trained on these images" in findings_text
        and "their files are not checked" in findings_text
    )


def test_export_adds_labels_and_recommends_audit_deviations(audited_workspace, tmp_path):
    workspace, path = Workspace(shutil.copytree(audited_workspace.path, tmp_path / "w")), tmp_path / "table.csv"
    assert workspace.export("audit-deviations", path).message.endswith("table.csv.")
    labels = workspace.read_audit()["vocabulary"].set_index("concept")["label"]
    table = pd.read_csv(path)
    assert table["label"].tolist() == labels[table["concept"]].tolist()
    assert "export audit-deviations" in workspace.export("deviations", path).message
    assert "`louvre audit` says why" in workspace.export("audit-drift", path).message


@pytest.mark.parametrize(
    ("ci_low", "format_spec", "expected"),
    [(-0.00031, ".3f", "-0.0003"), (0.00002, "+.3f", "+0.00002"), (0.0, ".3f", "0.000")],
)
def test_format_evidence_with_bound_near_zero_keeps_its_sign(ci_low, format_spec, expected):
    assert format_evidence(SimpleNamespace(ci_low=ci_low, ci_high=1.0, q=None), format_spec).startswith(
        f"95% interval {expected} to"
    )
