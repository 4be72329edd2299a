"""The Audit page."""

import json
from html import unescape
from re import findall, sub
from urllib.parse import unquote_plus

import pytest

from interp.audit.report.view import views
from interp.audit.tables import SECTIONS
from interp.display import report_sections
from tests.support.app_test import get_linked_concepts, get_notice_text, get_page_html, update_manifest
from tests.support.audit_workspace import MARKUP, build_embedding_workspace

TABS = ["findings", *(name for name in SECTIONS if name != "categories"), "methods"]


def get_chart_specs(app):
    return [json.loads(chart.proto.spec) for chart in app.get("vega_lite_chart")]


@pytest.fixture(scope="module")
def audited_workspace(tmp_path_factory):
    workspace = build_embedding_workspace(tmp_path_factory.mktemp("audited"))
    workspace.audit()
    return workspace


def test_audit_page_with_empty_workspace_suggests_run(open_page, workspace_copy):
    update_manifest(workspace_copy, sources={}, shards={}, n_images=0, dictionary=None, space=None)
    assert "louvre run DIR" in get_notice_text(open_page(workspace_copy, "audit"))


def test_audit_page_with_missing_or_stale_audit_reports_it_and_runs_no_job(open_page, workspace_copy):
    version = workspace_copy.version()
    assert (
        "not been audited yet" in get_notice_text(open_page(workspace_copy, "audit"))
        and workspace_copy.version() == version
    )
    workspace_copy.audit()
    app = open_page(workspace_copy, "audit", view="scope")
    assert not get_notice_text(app) and 'href="generators?g=' in get_page_html(app)
    workspace_copy.edit(0, excluded=True)
    app = open_page(workspace_copy, "audit")
    assert (
        "have changed since" in get_notice_text(app)
        and "louvre audit -w" in get_notice_text(app)
        and "Limits" in get_page_html(app)
    )


@pytest.mark.parametrize("tab", TABS)
def test_audit_tab_offers_downloads_and_escapes_markup(open_page, audited_workspace, tab):
    app = open_page(audited_workspace, "audit", view=tab)
    assert not app.error and "<u>" not in get_page_html(app) and not app.markdown
    assert len(app.get("download_button")) >= len(get_chart_specs(app))
    assert get_chart_specs(app) or tab in ("findings", "scope", "confounds", "methods")


def test_finding_with_generators_and_concepts_links_them(open_page, audited_workspace):
    audit, page_html = (
        audited_workspace.read_audit(),
        get_page_html(open_page(audited_workspace, "audit", view="deviations")),
    )
    findings_html = "".join(findall('<p class="said-finding">(.*?)</p>', page_html))
    links = [
        (unquote_plus(key), unescape(text))
        for key, text in findall(r'<a href="\w+\?\w+=(.*?)">(.*?)</a>', findings_html)
    ]
    expected = {f"generated:{name}": name for name in audit["generators"].group}
    expected |= {str(row.concept): f"“{row.label}”" for row in audit["vocabulary"].itertuples()}
    assert set(links) <= set(expected.items()) and {key.isdecimal() for key, _ in links} == {True, False}
    assert all(
        unescape(sub("<.*?>", "", text)) in set(audit["findings"].text)
        for text in findall('finding">(.*?)</p>', page_html)
    )


def test_finding_with_artists_links_them(open_page, audited_workspace):
    findings_html = findall(
        '<p class="said-finding">(.*?)</p>', get_page_html(open_page(audited_workspace, "audit", view="references"))
    )
    assert '<a href="artists?g=artwork%3AAnn">Ann</a>' in "".join(findings_html)


def test_audit_charts_equal_report_charts_with_links(open_page, audited_workspace):
    charts = report_sections.build_section(views(audited_workspace.read_audit())[0], "drift").charts
    displayed_specs = get_chart_specs(open_page(audited_workspace, "audit", view="drift"))
    assert [spec["layer"][0] for spec in displayed_specs] == [chart.spec["layer"][0] for chart in charts]
    assert displayed_specs[0]["layer"][-1]["data"]["values"][0]["link"].startswith("generators?g=generated")


def test_audit_page_with_url_parameters_selects_cohort_and_releases(open_page, audited_workspace):
    app = open_page(audited_workspace, "audit", view="convergence", cohort="narrow")
    assert "Convergence is not measured" in get_page_html(app) and not get_chart_specs(app)
    last_release = views(audited_workspace.read_audit())[0]["releases"].iloc[-1]
    app = open_page(audited_workspace, "audit", view="releases", pair=f"{last_release['a']} → {last_release['b']}")
    assert (
        f"from {last_release['a']} to {last_release['b']}" in unescape(get_page_html(app))
        and MARKUP in last_release["a"]
        and get_linked_concepts(app)
    )
    assert not open_page(audited_workspace, "audit", view="no", cohort="no", pair="no").error


@pytest.mark.parametrize(
    ("design", "reason"),
    [({"generator_count": 1}, "No generators are compared"), ({"prompt_count": 3}, "only 3 prompts")],
)
def test_audit_with_insufficient_data_gives_reason_in_page_and_report(open_page, tmp_path, design, reason):
    workspace = build_embedding_workspace(tmp_path, **{"generator_count": 3} | design)
    workspace.report(tmp_path / "out")
    assert reason in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    apps = {tab: open_page(workspace, "audit", view=tab) for tab in TABS}
    assert not any(app.error for app in apps.values())
    assert reason in get_page_html(apps["findings"]) and reason in get_page_html(apps["stability"])
