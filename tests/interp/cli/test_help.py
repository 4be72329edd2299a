import subprocess
import sys

import pytest
import typer

from interp.cli.help import SECTIONS
from interp.cli.main import app


def test_sections_list_every_command_once():
    listed_names = [name for names in SECTIONS.values() for name in names]
    assert sorted(listed_names) == sorted(typer.main.get_command(app).commands)


@pytest.mark.parametrize("arguments", [[], ["-h"], ["--help"]])
def test_help_lists_first_steps_first_with_untruncated_summaries(louvre, monkeypatch, arguments):
    monkeypatch.setenv("COLUMNS", "80")
    exit_code, stdout, _ = louvre(*arguments)
    lines = [line.split(maxsplit=1) for line in stdout.partition("Start here:\n")[2].splitlines()]
    assert exit_code == 0
    assert [line[0] for line in lines[:3]] == ["run", "serve", "status"]
    commands = typer.main.get_command(app).commands
    assert all([name, command.short_help or command.help] in lines for name, command in commands.items())


def test_directory_as_command_suggests_run(louvre, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("My pictures", "status"):
        (tmp_path / name).mkdir()
    assert "louvre run 'My pictures'" in louvre("My pictures")[2]
    assert "There is no workspace" in louvre("status")[2]


@pytest.mark.parametrize(
    ("command_line", "expected_hint"),
    [
        ("help run", "See `louvre --help`."),
        ("review rename 3", "See `louvre review --help`."),
        (
            "review edit 3 --name oil paint",
            "(paint). A name with spaces needs quotes around it. See `louvre review edit",
        ),
    ],
)
def test_usage_error_names_help_command(louvre, command_line, expected_hint):
    exit_code, _, stderr = louvre(*command_line.split())
    assert exit_code == 2 and expected_hint in stderr


def test_exit_after_importing_triton_prints_no_leak_report():
    pytest.importorskip("triton")
    program = "import triton; from interp.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True, check=True)
    assert result.stderr == ""
