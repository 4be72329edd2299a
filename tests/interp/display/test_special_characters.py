"""Names with control characters and right-to-left text, in the report and in charts."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest

from interp.figures.audit_marks import Chart, MarkStyle, as_svg, build_dot_plot, make_axis_keys, truncate_middle
from interp.figures.theme import escape_plotly_text
from interp.text import sanitize_text
from tests.support import audit_workspace

HEBREW_NAME = "\u05d0\u05d1"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\x00\x1b\x85\udc80\uffffb", "a" + "\ufffd" * 5 + "b"),
        ("a\u202eb has 0.25", "ab has 0.25"),
        ("\u2067a \u2069\u2068b\u202ec\u2069 \u2068d", "a bc d"),
        (f"\u2068{HEBREW_NAME}\u2069\t\u200d\u200f\n", f"\u2068{HEBREW_NAME}\u2069\t\u200d\u200f\n"),
    ],
)
def test_sanitize_text_replaces_controls_and_removes_overrides(text, expected):
    assert sanitize_text(text) == escape_plotly_text(text) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a\x01b\nc", "a\ufffdb c"),
        ("a\u202eb", "ab"),
        (f"\u2069{HEBREW_NAME}\u202e", f"\u2068{HEBREW_NAME}\u2069"),
        ("constructor", "constructor\u2060"),
    ],
)
def test_chart_with_special_name_draws_mark_legend_and_titles(name, expected):
    label = truncate_middle(name)
    rows = pd.DataFrame({"name": make_axis_keys(["row"]), "value": [1], "series": [label]})
    spec = build_dot_plot(rows, [label, "more"], {label: MarkStyle("red")}) | {"title": label}
    svg = as_svg(Chart("chart", "", "", rows, spec))
    assert list(ElementTree.fromstring(svg).itertext()).count(expected) == 3
    assert svg.count('stroke="red"') == 2


def test_report_with_control_characters_in_names_is_well_formed(tmp_path, monkeypatch):
    monkeypatch.setattr(audit_workspace, "MARKUP", "a\x01\u202eb")
    workspace = audit_workspace.build_embedding_workspace(tmp_path, generator_count=2, prompt_count=8)
    page_path = Path(workspace.report().details["path"])
    page = page_path.read_text(encoding="utf-8")
    assert "<td>a\ufffdb0" in page and not re.search("[\x01\u202e]", page)
    svg_root = ElementTree.parse(next(page_path.parent.glob("figures/*-stability.svg"))).getroot()
    assert "a\ufffdb0" in svg_root.itertext()
    assert "a\x01\u202eb0" in set(pd.read_csv(page_path.parent / "tables" / "generators.csv")["group"])
