from html import escape

from PIL import Image

from tests.support.app_test import MARKUP, get_linked_concepts, get_navigation_html, get_notice_text, get_page_html
from tests.support.monitor_samples import build_checkpoint_series, edit_catalog, list_sample_files


def test_monitor_page_with_run_shows_gate_concepts_and_samples(workspace_copy, sample_directory, tmp_path, open_page):
    assert "louvre monitor CHECKPOINTS" in get_notice_text(open_page(workspace_copy, "monitor"))
    checkpoints_directory = build_checkpoint_series(sample_directory, tmp_path / "steps")
    for directory in checkpoints_directory.iterdir():
        edit_catalog(directory, prompt=MARKUP)
    Image.new("RGB", (40, 40)).save(list_sample_files(checkpoints_directory / "checkpoint-20")[0])
    workspace_copy.monitor(checkpoints_directory / "checkpoint-0", save_baseline=tmp_path / "baseline.json")
    workspace_copy.monitor(checkpoints_directory, baseline=tmp_path / "baseline.json", max_drift=0.001)
    app = open_page(workspace_copy, "monitor", flags=["--read-only"])
    page_html = get_page_html(app)
    assert "Monitor" in get_navigation_html(open_page(workspace_copy, "runs"))
    assert "checkpoint-100 fails the gate" in page_html and "CLIP score is unavailable" in page_html
    assert get_linked_concepts(app) == workspace_copy.read_monitor().moved().concept.tolist() != []
    assert page_html.count("<img") == 17 and ">blank<" in page_html
    assert escape(MARKUP) in page_html and MARKUP not in page_html and str(tmp_path) not in page_html


def test_monitor_table_with_long_run_keeps_latest_checkpoints(
    workspace_copy, sample_directory, tmp_path, open_page, monkeypatch
):
    workspace_copy.monitor(build_checkpoint_series(sample_directory, tmp_path / "steps"))
    rows = [{"checkpoint": f"step {step:02}"} for step in range(30)]
    monkeypatch.setattr("interp.monitoring.summary.format_overview_rows", lambda run: rows)
    page_html = get_page_html(open_page(workspace_copy, "monitor"))
    assert [step for step in range(30) if f"step {step:02}" in page_html] == [0, *range(11, 30)]
    assert "its download has all" in page_html
