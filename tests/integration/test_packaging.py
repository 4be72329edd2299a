"""`.ci/packages` installs and uses the packages. This is the part of it that is quick."""

import zipfile
from importlib.metadata import version
from pathlib import Path

from hatchling.build import build_wheel

ROOT = Path(__file__).parents[2]
PACKAGES = ("sae", "steering", "interp", "dashboards")


def test_wheel_contains_exactly_the_package_files(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = set(zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))).namelist())
    files = (path for package in PACKAGES for path in Path(package).rglob("*") if path.is_file())
    expected_names = {path.as_posix() for path in files if "__pycache__" not in path.parts}
    assert {name for name in names if ".dist-info/" not in name} == expected_names
    assert {f"{package}/py.typed" for package in PACKAGES} | {"dashboards/.streamlit/config.toml"} <= names


def test_version_flag_and_changelog_match_installed_version(louvre):
    assert louvre("--version")[:2] == (0, f"louvre {version('louvre-interp')}\n")
    assert f"\n## {version('louvre-interp')}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
