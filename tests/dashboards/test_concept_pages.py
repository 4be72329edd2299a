"""Concepts, Concept, Taxonomy, Review and Runs."""

import json
import shutil
import sys
from html import unescape
from re import findall
from urllib.parse import parse_qsl

import pandas as pd
import pytest

from interp import Workspace
from interp.workspace.index_files import get_layout_table
from interp.workspace.labels import Label, LabelEntry
from interp.workspace.scores import Score, ScoreStore
from tests.support.app_test import get_dictionary_store, get_linked_concepts, get_notice_text, get_page_html


@pytest.fixture
def label_scores(workspace_copy):
    """Scores from 0.3 to 1 by concept id, stored for the labelled concepts of the workspace copy."""
    labelled_rows = workspace_copy.read().concepts.dropna(subset="label")
    scores = {concept: (3 + index) / 10 for index, concept in enumerate(labelled_rows.concept)}
    ScoreStore(get_dictionary_store(workspace_copy)).add_scores(
        Score(row.concept, row.name, "test", scores[row.concept], 1.0) for row in labelled_rows.itertuples()
    )
    return scores


def click_button(app, label):
    next(button for button in app.button if button.label == label).click().run()
    assert not app.exception


def find_widget(app, label):
    return next(widget for widget in [*app.text_input, *app.selectbox] if widget.label == label)


def test_gallery_pagination_covers_every_concept(open_page, finished_workspace):
    first_page_ids, last_page_ids = (
        get_linked_concepts(open_page(finished_workspace, "concepts", page=page)) for page in ("nonsense", "99")
    )
    assert sorted(first_page_ids + last_page_ids) == list(range(32))


def test_filters_read_and_write_url_parameters(open_page, finished_workspace):
    concepts = finished_workspace.read().concepts
    category = concepts.category.dropna().iloc[0]
    app = open_page(finished_workspace, "concepts", category=category, show="nonsense")
    assert set(get_linked_concepts(app)) == set(concepts.concept[concepts.category == category])
    app.selectbox("category").set_value("").run().selectbox("show").set_value("aesthetic").run()
    assert set(get_linked_concepts(app)) == set(concepts.concept[concepts.aesthetic.fillna(False)])
    assert list(app.query_params) == ["show"]


def test_gallery_with_scores_filters_sorts_and_marks_weak_labels(open_page, workspace_copy, label_scores):
    assert (
        get_linked_concepts(open_page(workspace_copy, "concepts", score="0.8", order="score"))
        == list(label_scores)[:4:-1]
    )
    weak_app = open_page(workspace_copy, "concepts", score="weak")
    assert min(label_scores) in get_linked_concepts(weak_app) and get_page_html(weak_app).count(
        'class="badge weak"'
    ) == len(get_linked_concepts(weak_app))
    assert "0.30 " in get_page_html(open_page(workspace_copy, "concept", id=str(min(label_scores))))


def test_search_after_new_labels_ranks_name_matches_before_descriptions(open_page, workspace_copy):
    assert "No concept matches" in get_notice_text(open_page(workspace_copy, "concepts", q="(ZEBRA"))
    labels = [
        Label(4, "a", None, None, None, (), 1.0, "Like a (zebra)"),
        Label(5, "(zebra)", None, None, None, (), 1.0),
    ]
    get_dictionary_store(workspace_copy).label_store.add_entries(LabelEntry(label, "test", []) for label in labels)
    assert get_linked_concepts(open_page(workspace_copy, "concepts", q="(ZEBRA")) == [5, 4]
    assert get_linked_concepts(open_page(workspace_copy, "concepts", q="17"))[0] == 17


def test_semantic_search_with_filters_keeps_ranking(open_page, finished_workspace, ranked_concepts, monkeypatch):
    monkeypatch.setattr("dashboards.components.model_panels.has_text_search", lambda session: True)
    monkeypatch.setattr(
        "dashboards.components.model_panels.search_concepts_by_text",
        lambda session, query: [ranked_concepts[-1], ranked_concepts[0], ranked_concepts[-2]],
    )
    assert get_linked_concepts(
        open_page(finished_workspace, "concepts", q="mist", by="meaning", show="unlabelled")
    ) == [ranked_concepts[-1], ranked_concepts[-2]]


def test_overview_shows_audit_findings_and_reports_staleness(open_page, workspace_copy):
    assert "louvre audit -w" in get_notice_text(open_page(workspace_copy, "overview"))
    workspace_copy.audit(reencode=False)
    finding_text = (
        workspace_copy.read_audit()["findings"].query("level == 'finding' and section == 'deviations'").text.iloc[0]
    )
    assert (
        finding_text in (page := unescape(get_page_html(open_page(workspace_copy, "overview"))))
        and "view=deviations" in page
    )
    workspace_copy.edit(0, excluded=True)
    assert "The audit is out of date" in get_notice_text(open_page(workspace_copy, "overview"))


def test_concept_map_contains_every_concept_and_zooms(open_page, finished_workspace):
    full_map = open_page(finished_workspace, "concepts", view="map", at="nan_0_2")
    assert sorted(get_linked_concepts(full_map)) == list(range(32))
    zoom_query = findall(r'href="concepts\?([^"]*)"[^>]*class="zone"', get_page_html(full_map))[0]
    assert set(
        get_linked_concepts(open_page(finished_workspace, "concepts", **dict(parse_qsl(unescape(zoom_query)))))
    ) < set(range(32))


def test_concept_pages_without_layout_files_match_or_suggest_index(open_page, workspace_copy, monkeypatch):
    original_html = get_page_html(open_page(workspace_copy, "concept", id="3"))
    get_layout_table(get_dictionary_store(workspace_copy)).path.unlink()
    shutil.rmtree(get_dictionary_store(workspace_copy).path / "by-concept")
    assert get_page_html(open_page(workspace_copy, "concept", id="3")) == original_html
    monkeypatch.setattr("interp.results.code_index.MAX_CACHED_CODE_ENTRIES", 0)
    monkeypatch.setattr("interp.results.code_index.MAX_CONCEPTS_FOR_ON_DEMAND_LAYOUT", 8)
    large_workspace = Workspace(shutil.copytree(workspace_copy.path, workspace_copy.path.with_name("large")))
    assert "louvre index -w" in get_notice_text(open_page(large_workspace, "concepts", view="map"))
    assert findall(r"image\?id=(\w+)", get_page_html(open_page(large_workspace, "concept", id="3"))) == findall(
        r"image\?id=(\w+)", original_html
    )
    large_workspace.index()
    assert len(get_linked_concepts(open_page(large_workspace, "concepts", view="map"))) == 32


def test_concept_page_links_images_related_concepts_and_groups(open_page, finished_workspace, ranked_concepts):
    reader, app = finished_workspace.read(), open_page(finished_workspace, "concept", id=str(ranked_concepts[0]))
    images = findall(r'href="image\?id=(\w+)"', get_page_html(app))
    assert images[:12] == reader.top_ids(ranked_concepts[0]) and len(set(images)) == len(images) > 12
    assert reader.layout.related[ranked_concepts[0]][0] in get_linked_concepts(app)
    assert 'href="artists?g=' in get_page_html(app) or 'href="generators?g=' in get_page_html(app)


def test_concept_page_with_bundle_shows_bundled_thumbnails(open_page, workspace_copy):
    get_dictionary_store(workspace_copy).bundle_thumbnails.write(pd.DataFrame({"concept": [0], "thumbnail": [b"webp"]}))
    assert "base64,d2VicA==" in get_page_html(open_page(workspace_copy, "concept", id="0"))


@pytest.mark.parametrize("page", ["concept", "review"])
@pytest.mark.parametrize("requested_id", ["32", "-1", "x", "9" * 5000])
def test_page_with_unknown_concept_shows_valid_range(open_page, finished_workspace, page, requested_id):
    assert "They run from 0 to 31" in get_notice_text(open_page(finished_workspace, page, id=requested_id))


def test_taxonomy_links_categorised_concepts_except_excluded(open_page, workspace_copy):
    for concept in range(14):
        workspace_copy.edit(
            concept, name=f"n{concept}", category="Mine", subcategory="ab"[concept % 2], excluded=concept == 0
        )
    assert "taxonomy?category=mine&amp;subcategory=a" in get_page_html(open_page(workspace_copy, "taxonomy"))
    assert sorted(get_linked_concepts(open_page(workspace_copy, "taxonomy", category="mine", subcategory="a"))) == list(
        range(2, 14, 2)
    )
    assert get_linked_concepts(open_page(workspace_copy, "taxonomy", category="nonsense")) == get_linked_concepts(
        open_page(workspace_copy, "taxonomy")
    )


def test_review_queue_sorts_by_score_or_importance(open_page, workspace_copy, label_scores, ranked_concepts):
    assert get_linked_concepts(open_page(workspace_copy, "review"))[0] == min(label_scores)
    assert get_linked_concepts(open_page(workspace_copy, "review", order="important"))[0] == ranked_concepts[0]


def test_review_form_saves_changed_fields_advances_and_undoes(open_page, workspace_copy, label_scores):
    first_concept, second_concept, *_ = label_scores
    original_concepts = workspace_copy.read().concepts
    app = open_page(workspace_copy, "review")
    find_widget(app, "Name").set_value("wet stone")
    click_button(app, "Verify")
    assert dict(workspace_copy.edits()[["field", "value"]].to_numpy()) == {"name": "wet stone", "verified": "yes"}
    assert get_linked_concepts(app)[0] == second_concept
    click_button(app, "Exclude")
    assert workspace_copy.read().concepts.excluded[second_concept]
    for _ in range(2):
        click_button(app, "Undo")
    pd.testing.assert_frame_equal(workspace_copy.read().concepts, original_concepts)
    assert find_widget(app, "Name").value == original_concepts.name[first_concept]


def test_review_form_changes_category_and_explains_rejection(open_page, workspace_copy, ranked_concepts):
    app = open_page(workspace_copy, "review", id=str(ranked_concepts[-1]))
    click_button(app, "Verify")
    assert "has no label to verify" in get_page_html(app) and workspace_copy.edits().empty
    find_widget(app, "Category").set_value("Colour")
    click_button(app, "Save")
    assert workspace_copy.read().concepts.category_name[ranked_concepts[-1]] == "Colour"


def test_review_form_on_read_only_server_saves_nothing(open_page, workspace_copy, monkeypatch):
    app = open_page(workspace_copy, "review")
    object.__setattr__(app.session_state["session"], "read_only", True)
    monkeypatch.setattr(sys, "argv", ["app.py", "--read-only"])
    click_button(app, "Exclude")
    assert workspace_copy.edits().empty


def test_runs_page_shows_curves_frontier_and_costs(open_page, workspace_copy):
    sweep_details = Workspace(workspace_copy.path, train={"steps": 20, "concepts": 16}).sweep({"k": [2, 4]}).details
    request_log = get_dictionary_store(workspace_copy).request_log
    with request_log.open():
        call = {"key": "", "job": "label", "source": "x", "prompt": "", "note": "", "status": "ok", "cost": 0.75}
        request_log.insert_calls([call | {"subject": subject} for subject in "12"])
    app = open_page(workspace_copy, "runs", curves=[row["id"] for row in sweep_details["table"]])
    error_traces, _, frontier_traces = (json.loads(chart.proto.spec)["data"] for chart in app.get("plotly_chart"))
    assert [line["name"] for line in error_traces] == [row["id"] for row in sweep_details["table"]]
    assert frontier_traces[-1]["text"][0].startswith(sweep_details["chosen"])
    assert "$1.50 for this dictionary" in get_page_html(app)
