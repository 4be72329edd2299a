"""Crawls every kind of link in workspaces that real jobs have left in unusual states."""

from html import unescape
from re import findall
from urllib.parse import parse_qs

import pytest
import streamlit as st
from PIL import Image

from dashboards import navigation
from dashboards.navigation import PAGES
from interp import Workspace
from interp.workspace.labels import Label, LabelEntry
from interp.workspace.store import Store
from tests.support.app_test import get_dictionary_store, get_notice_text, get_page_html


@pytest.fixture(autouse=True)
def _disabled_workers(monkeypatch):
    monkeypatch.setattr("dashboards.workers.polling._poll_task", lambda *arguments: None)


@pytest.fixture
def downloads(monkeypatch):
    """The text of every table that the pages have offered for download."""
    texts, original_button = [], st.download_button

    def record_download(label, data, *arguments, **options):
        texts.append(data().decode() if callable(data) else "")
        return original_button(label, data, *arguments, **options)

    monkeypatch.setattr(st, "download_button", record_download)
    return texts


def crawl_pages(open_page, workspace, **options):
    """Yield the app for every page, then for one link to each combination of page and up to two parameters."""
    pending_views = [(page.name, {}) for page in PAGES]
    visited_kinds = {(page, ()) for page, _ in pending_views}
    while pending_views:
        page, parameters = pending_views.pop()
        app = open_page(workspace, page, **options, **parameters)
        assert not app.error, (page, parameters, app.text[0].value)
        yield app
        for target, query in findall(r'href="(\w+)\?([^"]*)"', get_page_html(app)):
            link_parameters = parse_qs(unescape(query))
            if (
                len(link_parameters) < 3
                and (link_kind := (target, tuple(sorted(link_parameters)))) not in visited_kinds
            ):
                visited_kinds.add(link_kind)
                pending_views.append((target, link_parameters))


def create_flat_directory(image_directory, directory, image_count):
    directory.mkdir()
    for index, path in enumerate(sorted(image_directory.rglob("*/*.*[gp]"))[:image_count]):
        Image.open(path).rotate(90).save(directory / f"{index}.png")
    return directory


def replace_all_images(workspace, image_directory, tmp_path):
    """Replace all images with one new image, leaving the index and the profiles stale."""
    workspace.add(create_flat_directory(image_directory, tmp_path / "more", 1))
    workspace.remove(image_directory)
    return workspace


def keep_one_image(workspace, image_directory, tmp_path):
    replace_all_images(workspace, image_directory, tmp_path).profile()
    return workspace


def import_bundle(workspace, image_directory, tmp_path):
    workspace.export_dictionary(tmp_path / "bundle", thumbnails=True)
    # A bundle omits the path of a local encoder.
    encoder = {"model": Store(workspace.path).read_manifest().space.model, "layers": (2,)}
    (other_workspace := Workspace(tmp_path / "other", encoder=encoder)).import_dictionary(tmp_path / "bundle")
    return other_workspace


def add_flat_directory_to_bundle(workspace, image_directory, tmp_path):
    other_workspace = import_bundle(workspace, image_directory, tmp_path)
    other_workspace.add(create_flat_directory(image_directory, tmp_path / "flat", 30))
    other_workspace.profile()
    return other_workspace


def exclude_all_concepts(workspace, image_directory, tmp_path):
    workspace.audit(reencode=False)
    for concept in range(32):
        workspace.edit(concept, excluded=True)
    return workspace


@pytest.mark.parametrize(
    "prepare_workspace",
    [replace_all_images, keep_one_image, import_bundle, add_flat_directory_to_bundle, exclude_all_concepts],
)
def test_links_and_downloads_in_unusual_workspace_raise_no_error(
    open_page, workspace_copy, sample_directory, tmp_path, downloads, prepare_workspace
):
    assert len(list(crawl_pages(open_page, prepare_workspace(workspace_copy, sample_directory, tmp_path)))) >= len(
        PAGES
    )


def test_page_with_concurrently_deleted_files_reruns(open_page, workspace_copy, sample_directory, monkeypatch):
    def remove_source_then_render(*arguments):
        monkeypatch.setattr(navigation, "render_navigation_bar", render_bar)
        workspace_copy.remove(sample_directory)
        return render_bar(*arguments)

    render_bar = navigation.render_navigation_bar
    monkeypatch.setattr(navigation, "render_navigation_bar", remove_source_then_render)
    assert "no images yet" in get_notice_text(open_page(workspace_copy, "concepts"))


def test_read_only_server_redacts_workspace_and_model_paths(
    open_page, workspace_copy, sample_directory, tmp_path, downloads
):
    local_path = str(tmp_path.parent)
    dictionary_store = get_dictionary_store(workspace_copy)
    dictionary_store.label_store.add_entries(
        LabelEntry(Label(concept, f"n{concept}", "colour", "hue", True, (), 1.0), f"local:{local_path}/vlm", [])
        for concept in range(31)
    )
    with dictionary_store.request_log.open():
        call = {"key": "", "job": "label", "subject": "1", "prompt": "", "note": "", "status": "ok", "cost": 0.1}
        dictionary_store.request_log.insert_calls([call | {"source": f"openai:{local_path}/served"}])
    Workspace(workspace_copy.path, train={"steps": 20, "concepts": 16}).sweep({f"weight.{sample_directory}": [1, 2]})
    workspace_copy.use(dictionary_store.id)
    workspace_copy.audit(reencode=False)
    assert local_path in get_page_html(open_page(workspace_copy, "overview"))
    apps = [
        *crawl_pages(open_page, workspace_copy, flags=["--read-only"]),
        open_page(workspace_copy, "audit", ["--read-only"], view="methods"),
    ]
    charts = [chart.proto.spec for app in apps for chart in app.get("plotly_chart")]
    for text in [*map(get_page_html, apps), *map(get_notice_text, apps), *downloads, *charts]:
        assert local_path not in text.replace("\\u002f", "/"), text[max(text.find(local_path) - 100, 0) :][:300]
    assert open_page(Workspace(tmp_path), "overview", ["--read-only"]).text[0].value.count(local_path) == 0


def test_read_only_server_redacts_source_paths(open_page, workspace_copy, sample_directory, tmp_path):
    directories = [create_flat_directory(sample_directory, tmp_path / name, 6) for name in ("first", "second")]
    for path in directories[1].iterdir():
        Image.open(path).rotate(90).save(path)
    catalog = tmp_path / "lists/chosen.csv"
    catalog.parent.mkdir()
    catalog.write_text(
        "path,group\n" + "".join(f"{path},chosen\n" for directory in directories for path in directory.iterdir())
    )
    workspace_copy.add(catalog)
    workspace_copy.profile()
    with Store(workspace_copy.path).update_manifest() as manifest:
        manifest.sources[str(catalog)].n_padded = 12
    image_id = workspace_copy.read().images.query("source == @catalog.as_posix()").image_id.iloc[0]
    views = [
        ("overview", {}),
        ("artists", {"by": "source"}),
        ("artists", {"by": "folder"}),
        ("image", {"id": image_id}),
    ]

    def render_views(*flags):
        return [
            get_page_html(app) + get_notice_text(app)
            for app in (open_page(workspace_copy, page, flags, **parameters) for page, parameters in views)
        ]

    assert [str(tmp_path) in text for text in render_views()] == [True] * 4
    read_only_texts = render_views("--read-only")
    assert [str(tmp_path) in text for text in read_only_texts] == [False] * 4
    assert "images in chosen.csv have white or black padding bars" in read_only_texts[0]


def test_warning_escapes_markup_in_source_name(open_page, workspace_copy, sample_directory, tmp_path):
    directory = create_flat_directory(sample_directory, tmp_path / "![z](z.png) <i>", 4)
    workspace_copy.add(directory)
    with Store(workspace_copy.path).update_manifest() as manifest:
        manifest.sources[str(directory)].n_padded = 4
    app = open_page(workspace_copy, "overview")
    assert "![z](z.png) &lt;i&gt; have white" in get_page_html(app) and "![z]" not in get_notice_text(app)
