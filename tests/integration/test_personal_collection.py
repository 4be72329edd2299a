"""A personal collection with nested directories, accented names and no catalog, and mistyped paths into it."""

import shutil

import pytest

from interp import Workspace
from sae.errors import UserError
from tests.support.personal_collection import personal_workspace as personal_workspace


@pytest.mark.parametrize(
    ("query", "expected_count"),
    [("2023", 48), ("2023/", 48), ("mes photos/2024/", 36), ("2024/noel", 24), ("2025", 12), ("2025/", 36)],
)
def test_style_profile_with_directory_name_selects_all_nested_images(personal_workspace, query, expected_count):
    style = personal_workspace.style_profile(query, min_presence=0)
    path_pattern = {"mes photos/2024/": "2024/", "2024/noel": "2024/Noël/", "2025": r"2025/[^/]*$"}.get(
        query, query[:4]
    )
    images = personal_workspace.read().images
    image_ids = images.image_id[images.path.str.match(path_pattern)].tolist()
    assert len(image_ids) == expected_count
    assert style.weights == personal_workspace.style_profile(image_ids=image_ids, min_presence=0).weights


def test_compare_with_shell_completed_paths_matches_directory_names(personal_workspace):
    [source] = personal_workspace.status().sources
    comparison_by_name = personal_workspace.compare("Été à Nîmes", "2024/Noël")
    comparison_by_path = personal_workspace.compare(f"{source}/2023/E\u0301te\u0301 à Nîmes/", "./Mes Photos/2024/Noël")
    assert (comparison_by_path.a, comparison_by_path.b, comparison_by_path.summary) == (
        comparison_by_name.a,
        comparison_by_name.b,
        comparison_by_name.summary,
    )
    assert "2023 spans 2 groups" in " ".join(personal_workspace.compare("2023", "2024").notes)


def test_profile_with_ambiguous_directory_name_lists_matches(personal_workspace):
    for get_profile in (personal_workspace.style_profile, personal_workspace.group_profile):
        with pytest.raises(UserError, match="'noel' could be '2023/Noël', '2024/Noël'"):
            get_profile("noel")


def test_group_profile_with_ancestor_of_source_raises(personal_workspace):
    with pytest.raises(UserError, match="No group"):
        personal_workspace.group_profile(personal_workspace.path.parent.name)


@pytest.mark.parametrize(
    ("arguments", "expected_hint"),
    [
        (["Mes", "Photos"], "Did you mean 'Mes Photos'? A name with spaces needs quotes"),
        (["Mes Potos"], "Did you mean 'Mes Photos'?"),
        (["elsewhere"], "Give a directory of images"),
    ],
)
def test_run_with_mistyped_directory_prints_hint(louvre, tmp_path, monkeypatch, arguments, expected_hint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Mes Photos").mkdir()
    exit_code, _, stderr = louvre("run", *arguments)
    assert exit_code == 2 and expected_hint in stderr


def test_add_with_one_generated_image_reports_it(personal_workspace, tmp_path):
    workspace = Workspace(shutil.copytree(personal_workspace.path, tmp_path / "workspace"))
    [source] = personal_workspace.status().sources
    assert "metadata says so: 1 image, such as saved.png. With --kind photo" in workspace.add(source)[0].message
    assert "metadata" not in workspace.add(source, kind="photo")[0].message
    assert set(workspace.read().images.kind) == {"photo"}


def test_add_with_raw_files_and_videos_reports_them_as_unread(tmp_path, sample_directory, tiny_settings):
    (directory := tmp_path / "card").mkdir()
    for name in ("a.CR2", "b.cr2", "c.MOV", "notes.doc"):
        (directory / name).write_bytes(b"x")
    workspace, expected_note = (
        Workspace(tmp_path / "workspace", **tiny_settings),
        "no RAW files or videos: 2 .cr2, 1 .mov. ",
    )
    with pytest.raises(UserError, match=expected_note):
        workspace.add(directory)
    shutil.copy(next(sample_directory.glob("*/*.*")), directory)
    assert expected_note in workspace.add(directory)[0].message


def test_run_without_source_reports_that_no_source_was_scanned(workspace_copy, sample_directory, louvre, labellers):
    assert f"is named: louvre run {sample_directory}" in louvre("run", "--top", 8, "-w", workspace_copy.path)[2]
    assert "is named" not in louvre("run", sample_directory, "--top", 8, "-w", workspace_copy.path)[2]


def test_run_with_missing_source_directory_prints_hint(workspace_copy, sample_directory, louvre, labellers, tmp_path):
    (directory := tmp_path / "card").mkdir()
    shutil.copy(next(sample_directory.glob("*/*.*")), directory)
    workspace_copy.add(directory)
    directory.rename(tmp_path / "moved")
    assert (
        f"{directory} is gone, and its images are kept. If it"
        in louvre("run", "--top", 8, "-w", workspace_copy.path)[2]
    )
