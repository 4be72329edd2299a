"""The list of public names in docs/reference/python.md is importable, and covers the examples."""

import ast
import pkgutil
import re

import nbformat
import pytest

from tests.docs.manual import PAGES, ROOT, get_reference_page

PACKAGES = ("interp", "sae", "steering")


def parse_public_names():
    """Return each entry of the "Public API" table as "module:name"."""
    table = get_reference_page("python.md").sections["public-api"]
    rows = re.findall(r"^\| `([\w.]+)` \|([^|]+)\|", table, re.MULTILINE)
    return [f"{module}:{name}" for module, names in rows for name in re.findall("`([^`]+)`", names)]


def collect_example_sources():
    """Yield the source of each Python block in the manual and each code cell in the notebooks."""
    for page in PAGES.values():
        yield from (block.text for block in page.blocks if block.language == "python")
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        yield from (cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")


@pytest.mark.parametrize("qualified_name", parse_public_names())
def test_public_name_is_importable(qualified_name):
    assert pkgutil.resolve_name(qualified_name) is not None


def test_examples_import_only_public_names():
    imported_names = {
        f"{node.module}:{alias.name}"
        for source in collect_example_sources()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in PACKAGES
        for alias in node.names
    }
    assert "interp:Workspace" in imported_names
    assert not imported_names - set(parse_public_names())
