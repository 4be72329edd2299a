"""`louvre report`, and the figures that it shares with the dashboards."""

import json
import os
import re
import shutil
from dataclasses import replace
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from interp import Workspace
from interp.audit.report.view import CohortView, views
from interp.audit.tables import SECTIONS, TABLE_NAMES
from interp.display import report_images, report_sections
from interp.display.report_output import ReportDestination
from interp.display.report_page import Chapter, render_report
from interp.figures import audit as figures
from interp.figures import audit_trends as trends
from interp.figures.audit_marks import as_svg
from sae.errors import UserError
from tests.support.audit_workspace import GENERATOR_COUNT, MARKUP, build_embedding_workspace


def read_page_text(path):
    page = re.sub(r"<style>.*?</style>", "", Path(path).read_text(encoding="utf-8"), flags=re.S)
    return " ".join(unescape(re.sub(r"<[^>]*>", "", page)).split())


def get_mark_values(chart, mark):
    return [row for layer in chart.spec["layer"] if layer["mark"]["type"] == mark for row in layer["data"]["values"]]


@pytest.fixture(scope="module")
def embedding_report(tmp_path_factory):
    """A workspace of precomputed embeddings with release dates, and its report's path. Read-only."""
    workspace = build_embedding_workspace(tmp_path_factory.mktemp("dated"))
    return workspace, Path(workspace.report().details["path"])


@pytest.fixture(scope="module")
def view(embedding_report):
    return views(embedding_report[0].read_audit())[0]


@pytest.fixture(scope="module")
def image_report(tmp_path_factory, finished_workspace):
    """The sample workspace with markup in its labels, and its report's path. Read-only."""
    workspace = Workspace(shutil.copytree(finished_workspace.path, tmp_path_factory.mktemp("pictured") / "w"))
    for concept in range(32):
        workspace.edit(concept, name=f"{MARKUP} {concept}")
    return workspace, Path(workspace.report(workspace.path.parent / "out.html").details["path"])


def test_report_contains_every_sentence_with_findings_first(embedding_report):
    audit, text = embedding_report[0].read_audit(), read_page_text(embedding_report[1])
    for sentence in [*audit["findings"]["text"], audit.methods["paragraph"]]:
        assert " ".join(sentence.replace("`", "").split()) in text.replace("`", "")
    page = embedding_report[1].read_text(encoding="utf-8")
    assert page.index('id="findings"') < page.index("<svg")
    assert all(value in text for value in audit.methods["hashes"].values())


def test_report_tables_contain_audit_values_and_labels(embedding_report):
    audit, tables = embedding_report[0].read_audit(), embedding_report[1].parent / "tables"
    assert {path.stem for path in tables.glob("[!.]*")} == {*TABLE_NAMES, "columns"}
    exported_rows = pd.read_csv(tables / "deviations.csv")
    np.testing.assert_allclose(exported_rows[["effect", "q"]], audit["deviations"][["effect", "q"]])
    assert exported_rows["label"].eq("concept " + exported_rows["concept"].astype(str)).all()
    assert pd.read_csv(tables / "generators.csv")["group"].str.startswith("'=").all()


def test_report_figures_are_svg_with_escaped_names(embedding_report):
    directory = embedding_report[1].parent / "figures"
    svg_roots = {path.name: ElementTree.parse(path).getroot() for path in directory.glob("*.svg")}
    assert set(svg_roots) == set(pd.read_csv(directory / "captions.csv")["file"])
    for name in ("drift-photo", "drift-artwork", "convergence", "shifts-1", "confusion", "stability"):
        assert f"1-wide-{name}.svg" in svg_roots
    for name, root in svg_roots.items():
        tags = {element.tag.split("}")[1] for element in root.iter()}
        assert tags <= {"svg", "g", "path", "rect", "line", "text", "tspan"}, name
        assert "→" in "".join(root.itertext()) or name.endswith(("confusion.svg", "categories.svg")), name
    assert f"{MARKUP}0" in "".join(svg_roots["1-wide-stability.svg"].itertext())


def test_report_escapes_markup_and_redacts_local_paths(embedding_report, image_report, tmp_path_factory):
    for _, path in (embedding_report, image_report):
        page = path.read_text(encoding="utf-8")
        assert "<u>" not in page and MARKUP in read_page_text(path)
    temporary_root = str(tmp_path_factory.getbasetemp())
    assert temporary_root in str(image_report[0]._store.read_manifest().space)
    for path in [image_report[1], *image_report[1].with_name("out-files").rglob("*.*")]:
        assert temporary_root not in path.read_text(encoding="utf-8"), path


def test_figure_contains_only_one_cohort(embedding_report):
    wide_view, narrow_view = views(embedding_report[0].read_audit())
    assert (len(wide_view.names), len(narrow_view.names)) == (GENERATOR_COUNT, 2)
    for cohort_view in (wide_view, narrow_view):
        for chart in (chart for name in SECTIONS for chart in report_sections.build_section(cohort_view, name).charts):
            assert set(chart.table["cohort"]) == {cohort_view.cohort}
    assert len(get_mark_values(figures.build_classifier_chart(narrow_view), "point")) == len(narrow_view["classifier"])


def test_section_with_missing_value_states_reason(embedding_report):
    narrow_view = views(embedding_report[0].read_audit())[1]
    for name in ("drift", "convergence"):
        assert [sentence.level for sentence in report_sections.build_section(narrow_view, name).sentences] == [
            "missing"
        ]
        assert report_sections.summarize_findings(narrow_view)[name] == report_sections.get_cohort_sentences(
            narrow_view, name
        )
    assert not report_sections.build_section(narrow_view, "convergence").charts
    assert "only their embeddings were added" in read_page_text(embedding_report[1])
    assert not re.search(r"\b(nan|NaN|None|inf)\b|<NA>", read_page_text(embedding_report[1]))


def test_release_chart_plots_estimates_and_fills_only_discoveries(view):
    chart, table = trends.build_release_chart(view), view["releases"]
    points = get_mark_values(chart, "point")
    np.testing.assert_allclose([row["value"] for row in points], table["excess"], atol=1e-6)
    assert [row["series"] == "Discovery" for row in points] == table["discovery"].tolist()
    intervals = sorted(
        (row["name"], row["ci_low"], row["ci_high"]) for row in get_mark_values(chart, "rule") if "name" in row
    )
    np.testing.assert_allclose([interval[1:] for interval in intervals], table[["ci_low", "ci_high"]], atol=1e-6)


def test_drift_chart_line_and_band_match_audit_slopes(view):
    fit = view["drift"].query("measure == 'artwork' and scope == 'all'").iloc[0]
    confidence_band = pd.DataFrame(get_mark_values(trends.drift(view, "artwork"), "area"))
    slopes = (confidence_band.iloc[-1] - confidence_band.iloc[0]) / np.ptp(confidence_band["year"])
    np.testing.assert_allclose(slopes[["ci_low", "ci_high"]], fit[["ci_low", "ci_high"]].astype(float), atol=1e-5)
    assert confidence_band["ci_low"][1] == pytest.approx(view["drift_points"]["artwork"].mean(), abs=1e-5)


def test_summary_includes_within_family_trend_only_if_discovery(view):
    for is_discovery, sentence_count in ((False, 3), (True, 6)):
        audit = replace(
            view.audit, tables={**view.audit.tables, "drift": view.audit["drift"].assign(discovery=is_discovery)}
        )
        sentences = report_sections.summarize_findings(CohortView(audit, view.cohort))["drift"]
        assert [sentence.text.split()[0] for sentence in sentences] == (["Across"] * 3 + ["Within"] * 3)[
            :sentence_count
        ]


def test_shifts_chart_with_long_equal_labels_keeps_rows_and_marks(view):
    vocabulary = view.audit["vocabulary"].assign(label="long " * 30, weak=True)
    tables = {**view.audit.tables, "vocabulary": vocabulary, "shifts": view.audit["shifts"].assign(compression=True)}
    first_release = view["releases"].iloc[0]
    chart = figures.build_shift_chart(
        CohortView(replace(view.audit, tables=tables), view.cohort), first_release["a"], first_release["b"], 1
    )
    assert as_svg(chart).count("(weak) (compression?)</text>") == len(chart.table) > 1


def test_top_deviations_do_not_mix_discoveries_and_nondiscoveries(view):
    generators = report_images.select_top_deviations(view)
    assert generators[0].discovery_count
    for generator in generators:
        assert {row.discovery for row in generator.rows} == {generator.discovery_count > 0}
        assert all((row.example_generator == generator.group) == (row.effect > 0) for row in generator.rows)


def test_grid_rows_and_image_pairs_each_share_one_prompt(view):
    images_by_id = view["images"].set_index("image_id")
    grid = pd.concat(report_images.build_prompt_grid(view).blocks, axis=1)
    assert grid.shape == (report_images.GRID_PROMPT_COUNT, GENERATOR_COUNT)
    for _, row in grid.iterrows():
        assert images_by_id["prompt_key"][row].nunique() == 1 and images_by_id["group"][row].tolist() == view.names
    first_release = view["releases"].iloc[0]
    pairs = report_images.select_shift_pairs(view, first_release["a"], first_release["b"])
    assert pairs
    for row in pairs:
        pair_rows = images_by_id.loc[[row.image_a, row.image_b]]
        assert pair_rows["prompt_key"].nunique() == 1 and pair_rows["group"].tolist() == [
            first_release["a"],
            first_release["b"],
        ]


def test_report_cards_show_prototype_or_distinct_exemplar_with_marks(image_report):
    audit, reader = image_report[0].read_audit(), image_report[0].read()
    flag_overrides = {"vocabulary": {"weak": True}, "deviations": {"compression": True}}
    audit = replace(
        audit, tables={**audit.tables, **{name: audit[name].assign(**flag_overrides[name]) for name in flag_overrides}}
    )
    view = views(audit)[0]
    chapter = Chapter("1", view, [report_sections.build_section(view, "deviations")._replace(charts=[])], [])
    page = render_report(audit, reader, [chapter], {}, synthetic=True)
    rows = [row for generator in report_images.select_top_deviations(view) for row in generator.rows]
    card_images = re.findall(r'<img src="([^"]*)" alt="(prototype|exemplar)".*?<img src="([^"]*)"', page, re.S)
    usable_mask = reader.concepts["prototype_flag"].eq("ok")
    assert any(usable_mask[row.concept] for row in rows)
    assert [kind for _, kind, _ in card_images] == [
        "prototype" if usable_mask[row.concept] else "exemplar" for row in rows
    ]
    assert (
        all(concept_url != generator_url for concept_url, _, generator_url in card_images)
        and "synthetic sample" in page
    )
    assert page.count(">weak label<") == page.count(">may be compression<") == len(rows) > 0


def test_reencoding_figure_omits_unaudited_concepts(view):
    check = {"concept": [0, 1, 999], "shift": [0.1, -0.2, 9], "ci_low": -1.0, "ci_high": 1.0, "q": 0.5}
    tables = {**view.audit.tables, "reencoding": pd.DataFrame(check | {"moved": [False, True, True]})}
    points = get_mark_values(figures.build_reencoding_chart(replace(view.audit, tables=tables)), "point")
    assert [(row["value"], row["series"]) for row in points] == [(-0.2, "Moved"), (0.1, "Not shown to move")]


def test_report_renders_with_network_blocked(image_report, tmp_path):
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    page_copy, requested_urls = Path(shutil.copy(image_report[1], tmp_path)), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        # Bypass the page's Content-Security-Policy, which would hide an attempt to load something.
        page = browser.new_page(offline=True, bypass_csp=True, viewport={"width": 390, "height": 800})
        page.route(
            lambda url: url != page_copy.as_uri(),
            lambda route: (requested_urls.append(route.request.url), route.abort()),
        )
        page.goto(page_copy.as_uri())
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) > 10 and all(widths) and page.locator("svg").count() > 3 and not requested_urls
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.evaluate("[...document.links].every(link => document.getElementById(link.hash.slice(1)))")


def test_report_command_refreshes_missing_or_stale_audit(louvre, workspace_copy, tmp_path):
    exit_code, stdout, _ = louvre("report", "-w", workspace_copy.path, "--json")
    path = Path(json.loads(stdout)["details"]["path"])
    assert exit_code == 0 and path.is_relative_to(workspace_copy.path) and "a new name" not in read_page_text(path)
    workspace_copy.edit(
        int(workspace_copy.read_audit()["deviations"].query("rank == 1")["concept"].iloc[0]), name="a new name"
    )
    assert louvre("report", "-w", workspace_copy.path)[0] == 0 and "a new name" in read_page_text(path)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("mine.html", "mine.html exists, and is not a recorded output"),
        ("mine.html/more", "is a file, but the report needs a directory"),
        ("paper.pdf", "A report is HTML, not .pdf"),
        ("copied/dictionaries/x", "among the workspace's own files"),
    ],
)
def test_report_with_invalid_output_path_fails_before_any_job(louvre, workspace_copy, tmp_path, output, message):
    (tmp_path / "mine.html").write_text("mine")
    version = workspace_copy.version()
    exit_code, _, error = louvre("report", "-w", workspace_copy.path, "-o", tmp_path / output)
    assert exit_code == 2 and message in error
    assert (tmp_path / "mine.html").read_text() == "mine" and workspace_copy.version() == version


def test_second_report_replaces_only_unmodified_outputs(tmp_path):
    ReportDestination(tmp_path).write_files(
        b"1", {"figures/old.svg": b"1", "figures/edited.svg": b"1", "tables/a.csv": b"1"}
    )
    for name in ("figures/edited.svg", "figures/mine.svg"):
        (tmp_path / name).write_bytes(b"mine")
    ReportDestination(tmp_path).write_files(b"2", {"tables/a.csv": b"2"})
    remaining_files = {path.name: path.read_bytes() for path in tmp_path.rglob("[!.]*.*")}
    assert remaining_files == {"report.html": b"2", "a.csv": b"2", "edited.svg": b"mine", "mine.svg": b"mine"}


def test_report_with_modified_file_writes_nothing(tmp_path):
    ReportDestination(tmp_path).write_files(b"1", {"tables/a.csv": b"1", "tables/b.csv": b"1"})
    (tmp_path / "tables/b.csv").write_bytes(b"mine")
    with pytest.raises(UserError, match=r"b\.csv has changed since louvre wrote it"):
        ReportDestination(tmp_path).write_files(b"2", {"tables/a.csv": b"2", "tables/b.csv": b"2"})
    assert (tmp_path / "tables/a.csv").read_bytes() == (tmp_path / "report.html").read_bytes() == b"1"


def test_report_after_interrupted_write_succeeds(tmp_path, monkeypatch):
    from interp.display import report_output

    def write_or_interrupt(path, data, write=report_output.write_bytes):
        if path.name == "report.html":
            raise KeyboardInterrupt
        write(path, data)

    ReportDestination(tmp_path).write_files(b"1", {"tables/a.csv": b"1"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(report_output, "write_bytes", write_or_interrupt)
        ReportDestination(tmp_path).write_files(b"2", {"tables/a.csv": b"2"})
    ReportDestination(tmp_path).write_files(b"3", {"tables/a.csv": b"3"})
    assert (tmp_path / "tables/a.csv").read_bytes() == b"3"
