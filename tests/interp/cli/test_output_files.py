"""No command replaces a user's file without `--force`, and `remove` confirms its deletions on a terminal."""

import hashlib
import io
import json
import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from interp import Workspace
from interp.display.report_output import ReportDestination
from interp.styles.image_io import is_up_to_date, write_image
from interp.tabular.tables import escape_formulas, open_table, write_table
from interp.workspace.outputs import OUTPUT_LOG_FILE
from sae.errors import UserError

USER_TEXT = "path,group\na.png,mine\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        ("export concepts -o out.csv", "out.csv"),
        ("export codes -o out.parquet", "out.parquet"),
        ("review export -o out.csv", "out.csv"),
        ("prompts export -o out.txt", "out.txt"),
        ("catalog images -o out.xlsx", "out.xlsx"),
        ("select --like artwork --top 3 -o out.csv", "out.csv"),
        ("style --concept 1 -o out.toml", "out.toml"),
        ("generate model --hosted --limit 2 -o out", "out/catalog.csv"),
        ("sae export --format saelens -o out", "out/cfg.json"),
        ("sae export -o out", "out/weights.safetensors"),
    ],
)
def test_command_replaces_only_unedited_output_without_force(louvre, finished_workspace, command, file_name):
    Path("images").mkdir()
    Image.new("RGB", (40, 40), "red").save("images/a.png")
    arguments, path = [*command.split(), "-w", finished_workspace.path], Path(file_name)
    assert [louvre(*arguments)[0] for _ in range(2)] == [0, 0] and path.is_file()
    path.write_text(USER_TEXT)
    exit_code, _, stderr = louvre(*arguments)
    assert exit_code == 2 and "has changed since louvre wrote it" in stderr and path.read_text() == USER_TEXT
    assert louvre(*arguments, "--force")[0] == 0 and path.read_bytes() != USER_TEXT.encode()
    assert louvre(*arguments)[0] == 0


def test_export_over_catalog_fails_and_leaves_directory_unchanged(louvre, finished_workspace, tmp_path):
    Path("catalog.csv").write_text(USER_TEXT)
    exit_code, _, stderr = louvre("export", "concepts", "-o", "catalog.csv", "-w", finished_workspace.path)
    assert exit_code == 2 and "--force" in stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"catalog.csv": USER_TEXT}


def test_evaluate_over_user_table_fails_before_any_work(finished_workspace):
    Path("inputs").mkdir()
    Path("inputs/protocol.json").touch()
    Path("table1.csv").write_text(USER_TEXT)
    with pytest.raises(UserError, match=r"table1\.csv exists.*--force"):
        finished_workspace.evaluate(".")


def test_output_is_recognised_after_copying_its_directory():
    Workspace.export_prompts("first/out.txt", limit=1)
    shutil.copytree("first", "second")
    Workspace.export_prompts("second/out.txt", limit=2)
    assert len(Path("second/out.txt").read_text().splitlines()) == 2


def test_renamed_output_and_symlink_require_force():
    Workspace.export_prompts("out.txt", limit=1)
    Path("out.txt").rename("kept.txt")
    Path("out.txt").symlink_to("kept.txt")
    for name in ("kept.txt", "out.txt"):
        with pytest.raises(UserError, match="--force"):
            Workspace.export_prompts(name, limit=2)


@pytest.mark.parametrize("is_empty", [True, False])
def test_empty_or_identical_file_needs_no_force(is_empty):
    Workspace.export_prompts("first.txt", limit=1)
    Path("out.txt").write_bytes(b"" if is_empty else Path("first.txt").read_bytes())
    for limit in (1, 2):
        Workspace.export_prompts("out.txt", limit=limit)
        assert len(Path("out.txt").read_text().splitlines()) == limit


@pytest.mark.parametrize("is_renamed", [True, False])
def test_output_is_recognised_after_interruption_at_rename(monkeypatch, is_renamed):
    def interrupt_rename(source, destination):
        if is_renamed:
            source.rename(destination)
        raise KeyboardInterrupt

    Workspace.export_prompts("out.txt", limit=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_rename)
        Workspace.export_prompts("out.txt", limit=2)
    Workspace.export_prompts("out.txt", limit=3)
    assert len(Path("out.txt").read_text().splitlines()) == 3


@pytest.mark.skipif(sys.platform == "win32" or os.getuid() == 0, reason="needs POSIX permissions")
def test_output_is_recognised_beside_unwritable_log():
    Path(OUTPUT_LOG_FILE).touch(0o444)
    for limit in (1, 2):
        Workspace.export_prompts("out.txt", limit=limit)
    assert len(Path("out.txt").read_text().splitlines()) == 2


def test_edited_image_with_original_exif_requires_force_despite_redo():
    path = Path("out.png")
    write_image(path, Image.new("RGB", (8, 8), "red"), "first", force=False)
    assert not is_up_to_date(path, "second", redo=False, force=False)
    with Image.open(path) as image:
        exif = image.getexif()
    Image.new("RGB", (8, 8), "blue").save(path, exif=exif)
    with pytest.raises(UserError, match="has changed since louvre wrote it"):
        is_up_to_date(path, "first", redo=True, force=False)
    assert not is_up_to_date(path, "first", redo=True, force=True)


def test_report_recognises_legacy_hashes_and_force_replaces_edited_file(tmp_path):
    Path("report.html").write_bytes(b"1")
    Path("methods.txt").write_bytes(b"edited")
    digests = [hashlib.sha256(b"1").hexdigest()]
    Path(".louvre-report.json").write_text(json.dumps({"report.html": digests, "methods.txt": digests}))
    with pytest.raises(UserError, match=r"methods\.txt exists"):
        ReportDestination(tmp_path)
    ReportDestination(tmp_path, force=True).write_files(b"2", {"methods.txt": b"2"})
    assert Path("report.html").read_bytes() == Path("methods.txt").read_bytes() == b"2"


def test_imported_bundle_is_still_replaced_without_force(finished_workspace):
    finished_workspace.export_dictionary("out")
    Workspace("other").import_dictionary("out")
    finished_workspace.export_dictionary("out", "saelens")
    assert {path.name for path in Path("out").iterdir()} == {"cfg.json", "sae_weights.safetensors"}


def test_dictionary_export_with_force_keeps_unrelated_files(finished_workspace):
    finished_workspace.export_dictionary("out", "saelens")
    Path("out/notes.txt").write_text(USER_TEXT)
    with pytest.raises(UserError, match=r"contains notes\.txt"):
        finished_workspace.export_dictionary("out", "saelens", force=True)
    assert Path("out/notes.txt").read_text() == USER_TEXT


@pytest.mark.parametrize(
    ("is_terminal", "answer", "flags", "is_removed"),
    [(True, "n\n", [], False), (True, "y\n", [], True), (True, "", ["--yes"], True), (False, "", [], True)],
)
def test_remove_reports_embedding_count_and_confirms_on_terminal(
    louvre, workspace_copy, sample_directory, monkeypatch, is_terminal, answer, flags, is_removed
):
    image_count = workspace_copy.status().images
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: is_terminal)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    exit_code, _, stderr = louvre("remove", sample_directory, *flags, "-w", workspace_copy.path)
    assert f"deletes {image_count} embeddings" in stderr
    assert (exit_code, workspace_copy.status().images) == ((0, 0) if is_removed else (2, image_count))


def test_remove_does_not_count_embeddings_of_other_sources(workspace_copy, sample_directory):
    Path("more").mkdir()
    shutil.copy(sample_directory / workspace_copy.read().images.path.iloc[0], "more")
    Image.effect_noise((64, 64), 50).save("more/new.png")
    workspace_copy.add("more")
    assert workspace_copy.remove("more").details["embeddings"] == 1


def test_xlsx_keeps_longest_cell_and_rejects_longer_one():
    path = Path("out.xlsx")
    write_table(pd.DataFrame({"prompt": ["a" * 32_767]}), path)
    with pytest.raises(UserError, match="Row 3 of the column 'prompt' has 32,768 characters"):
        write_table(pd.DataFrame({"prompt": ["a", "a" * 32_768]}), path)
    with open_table("Table", path, ["prompt"]) as table:
        assert table.prompt.tolist() == ["a" * 32_767]


def test_escape_formulas_keeps_index_and_numeric_columns():
    table = pd.DataFrame({"=name": ["-1", None], "count": [-1, 2], "plain": ["a", "b"]}, index=[7, 7])
    expected = pd.DataFrame({"'=name": ["'-1", None], "count": [-1, 2], "plain": ["a", "b"]}, index=[7, 7])
    pd.testing.assert_frame_equal(escape_formulas(table), expected)
