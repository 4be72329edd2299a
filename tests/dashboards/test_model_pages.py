"""The pages that poll a worker, with real worker processes and a tiny random encoder."""

import io
import os
import subprocess
import sys
from re import findall

import pytest
from PIL import Image

from dashboards.workers import polling
from interp import Workspace
from steering.styles import StyleProfile
from tests.interp.autointerp.test_text_tower import tiny_clip as tiny_clip
from tests.support.app_test import (
    APP_PATH,
    get_group_keys,
    get_linked_concepts,
    get_notice_text,
    get_page_html,
    wait_until_settled,
)


def upload_file(app, name, data):
    app.file_uploader("uploader").set_value((name, data, "image/png")).run()
    return wait_until_settled(app)


def get_steered_image_url(app):
    [source] = findall(r'<img src="([^"]*)"[^>]*class="steered"', get_page_html(wait_until_settled(app)))
    return source


def test_upload_matches_stored_image_and_is_not_saved(open_page, finished_workspace, sample_directory):
    record, files = finished_workspace.read().images.iloc[0], sorted(finished_workspace.path.rglob("*"))
    stored_image_app = wait_until_settled(open_page(finished_workspace, "image", id=record.image_id))
    app = upload_file(open_page(finished_workspace, "image"), "bad.png", b"not a picture")
    assert "cannot be used (not an image)" in app.text[0].value
    app = upload_file(app, "<i>mine.png", (sample_directory / record.path).read_bytes())
    assert (
        "&lt;i&gt;mine.png" in get_page_html(app)
        and get_linked_concepts(app)[0] == get_linked_concepts(stored_image_app)[0]
    )
    # The closing quote excludes the pagination links, which repeat the page's own id.
    assert findall(r'image\?id=(\w+)"', get_page_html(app))[0] == record.image_id
    assert findall(r'image\?id=(\w+)"', get_page_html(stored_image_app))[0] != record.image_id
    assert "Nearest artists" in get_page_html(app) and "Nearest generators" in get_page_html(app)
    assert "The map is exact" in get_page_html(wait_until_settled(app.button("ask-heat").click().run()))
    assert sorted(finished_workspace.path.rglob("*")) == files
    assert "Upload it again" in get_page_html(open_page(finished_workspace, "image", id="upload"))


def test_upload_over_size_limit_is_rejected(open_page, finished_workspace, monkeypatch):
    monkeypatch.setattr("dashboards.components.uploads.MAX_UPLOAD_MEGABYTES", 1)
    Image.new("RGB", (700, 700)).save(buffer := io.BytesIO(), "BMP")
    assert "over 1 MB" in get_page_html(
        upload_file(open_page(finished_workspace, "image"), "large.bmp", buffer.getvalue())
    )


def test_heat_maps_and_sweep_run_only_on_request(open_page, finished_workspace):
    concept = str(finished_workspace.read().concepts.n_images.idxmax())
    app = open_page(finished_workspace, "concept", id=concept)
    assert not app.get("progress") and "Heat map" not in get_page_html(app)
    page = get_page_html(wait_until_settled(open_page(finished_workspace, "concept", id=concept, heat="1", sweep="1")))
    assert page.count('alt="Heat map"') == 6 and page.count('alt="Strength') >= 3
    assert all("heat=1" in link and "sweep" not in link for link in findall(r'href="([^"]*)">(?:← Prev|Next)', page))
    wait_until_settled(app.button("ask-heat").click().run()).query_params = {"id": concept}
    assert "Heat map" not in get_page_html(app.run()), "Only the URL determines what is shown."


def test_studio_slider_updates_image_url_and_saved_profile(open_page, workspace_copy):
    first_key, second_key = get_group_keys(workspace_copy, "artwork")[:2]
    app = open_page(workspace_copy, "studio", style=[first_key, second_key], share=f"{first_key}:0.25", presence="0.1")
    mixed_weights = workspace_copy.style_profile((first_key, 0.25), (second_key, 0.5), min_presence=0.1).weights
    concept, url_before = get_linked_concepts(app)[0], get_steered_image_url(app)
    app.slider(f"w-{concept}").set_value(-1.0).run().slider("strength").set_value(2.0).run()
    url_after = get_steered_image_url(app)
    reloaded_app = open_page(workspace_copy, "studio", **app.query_params)
    assert (
        url_before != url_after == get_steered_image_url(reloaded_app)
        and reloaded_app.slider(f"w-{concept}").value == -1
    )

    def save_style():
        app.text_input("style-name").set_value("../My look")
        return get_page_html(app.button("save-style").click().run())

    assert "Saved as" in save_style()
    [path] = workspace_copy.saved_styles()
    expected = {concept_id: 2 * weight for concept_id, weight in (mixed_weights | {concept: -1}).items()}
    assert path.name == "my-look.toml" and StyleProfile.load(path).weights == pytest.approx(expected, rel=1e-3)
    assert set(get_linked_concepts(open_page(workspace_copy, "studio", style="@my-look"))) <= set(expected)
    text = path.read_text()
    app.slider("strength").set_value(1.0).run()
    assert "tick the box" in save_style() and path.read_text() == text
    app.checkbox("replace").check()
    assert "Saved as" in save_style() and path.read_text() != text


def test_text_encoder_enables_semantic_search_and_approximate_heat_maps(
    open_page, finished_workspace, sample_directory, tiny_settings, tiny_clip, tmp_path
):
    workspace = Workspace(
        tmp_path / "words", encoder={"model": str(tiny_clip[0]), "layers": ()}, train=tiny_settings["train"]
    )
    workspace.add(sample_directory)
    workspace.train()
    workspace.index()
    linked_concepts = get_linked_concepts(
        wait_until_settled(open_page(workspace, "concepts", q="red ink", by="meaning"))
    )
    assert linked_concepts[:10] == workspace.search_concepts("red ink", 10).concept.tolist()
    assert not get_linked_concepts(open_page(finished_workspace, "concepts", q="red ink", by="meaning"))
    app = open_page(workspace, "concept", id=str(workspace.read().concepts.n_images.idxmax()), heat="1")
    assert "The map is approximate" in get_page_html(wait_until_settled(app))


def test_studio_with_empty_style_suggests_lower_presence(open_page, finished_workspace):
    page = get_page_html(open_page(finished_workspace, "studio", style="kind:artwork", presence="0.8"))
    assert "is empty" in page and "Choose a smaller share" in page and "--" not in page.partition("is empty")[2][:300]


def test_studio_ignores_invalid_url_parameters(open_page, finished_workspace):
    invalid_values = ["nan", "1:inf", "x", "99999:1", "1e300"]
    app = open_page(
        finished_workspace,
        "studio",
        **dict.fromkeys(("style", "w", "share", "strength", "concept", "presence", "id"), invalid_values),
    )
    assert not app.error and not app.slider and "Choose a style" in get_page_html(app)


def test_read_only_server_offers_no_upload_and_starts_no_model_worker(open_page, finished_workspace, monkeypatch):
    requested_workers, get_worker = [], polling._get_worker
    monkeypatch.setattr(polling, "_get_worker", lambda name: requested_workers.append(name) or get_worker(name))
    parameters = {
        "flags": ["--read-only"],
        "heat": "1",
        "sweep": "1",
        "style": get_group_keys(finished_workspace, "artwork")[0],
    }
    page_ids = [
        ("image", finished_workspace.read().images.image_id[0]),
        ("image", "upload"),
        ("concept", "0"),
        ("studio", ""),
    ]
    for page, name in page_ids:
        app = open_page(finished_workspace, page, id=name, **parameters)
        assert not (app.error or app.get("file_uploader") or app.slider or app.button)
    assert "read-only" in get_notice_text(app) and set(requested_workers) == {"search_tasks"}


def test_torch_and_faiss_are_imported_only_in_their_workers(finished_workspace):
    script = f"""
import sys
from streamlit.testing.v1 import AppTest
places = [
    ("image", {{"id": {finished_workspace.read().images.image_id[0]!r}}}),
    ("studio", {{"style": "cluster:Cluster 1"}}),
    ("compare", {{"test": "1"}}),
    ("generators", {{"g": {get_group_keys(finished_workspace, "generated")[0]!r}}}),
]
for page, parameters in places:
    app = AppTest.from_file({APP_PATH!r}, default_timeout=60).switch_page(f"views/{{page}}.py")
    app.query_params.update(parameters)
    assert not app.run().exception and not app.error
import dashboards.workers.model_tasks
assert not {{"torch", "faiss"}} & set(sys.modules)
import dashboards.workers.search_tasks
assert "torch" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"LOUVRE_WORKSPACE": str(finished_workspace.path)}, check=True
    )
