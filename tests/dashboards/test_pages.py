"""Properties of every page."""

import os
import shutil
import subprocess
import sys
from html import escape, unescape
from re import findall

import numpy as np
import pandas as pd
import pytest

from dashboards import navigation
from dashboards.charts import encode_csv
from interp import Workspace
from interp.figures.groups import build_references_figure
from interp.workspace.labels import Label, LabelEntry
from interp.workspace.store import Store
from sae.errors import UserError
from tests.support.app_test import (
    APP_PATH,
    MARKUP,
    get_dictionary_store,
    get_group_keys,
    get_linked_concepts,
    get_navigation_html,
    get_notice_text,
    get_page_html,
    update_manifest,
)

PAGE_NAMES = [page.name for page in navigation.PAGES]


def get_listed_pages(app):
    return findall(r">([A-Z][a-z]+)</a>", get_navigation_html(app).partition("<details")[0])


@pytest.mark.parametrize("page", PAGE_NAMES)
def test_page_renders_finished_workspace_and_flags_synthetic_data(open_page, workspace_copy, page):
    app = open_page(workspace_copy, page)
    assert not app.error and not any("synthetic" in caption.value for caption in app.caption)
    assert "data:image/webp" in get_page_html(app) or page in ("runs", "audit", "monitor")
    assert len(app.get("download_button")) >= len(app.get("plotly_chart"))
    update_manifest(workspace_copy, synthetic=True)
    assert "synthetic" in open_page(workspace_copy, page).caption[0].value


@pytest.mark.parametrize(
    ("missing_part", "page", "command"),
    [
        ("images", "concepts", "louvre run DIR -w"),
        ("dictionary", "runs", "louvre run -w"),
        ("statistics.parquet", "review", "louvre index -w"),
        ("freshness", "concept", "louvre index -w"),
        ("profiles.parquet", "compare", "louvre profile -w"),
        ("prototypes.parquet", "concepts", "louvre render -w"),
        ("labels.sqlite", "taxonomy", "louvre label -w"),
    ],
)
def test_page_with_missing_stage_suggests_command_and_runs_no_job(
    open_page, workspace_copy, missing_part, page, command
):
    if missing_part == "images":
        update_manifest(workspace_copy, sources={}, shards={}, n_images=0, dictionary=None, space=None)
    elif missing_part == "dictionary":
        update_manifest(workspace_copy, dictionary=None)
    elif missing_part == "freshness":
        statistics = get_dictionary_store(workspace_copy).statistics
        statistics.write(statistics.read(), inputs="other images")
    else:
        (get_dictionary_store(workspace_copy).path / missing_part).unlink()
    version = workspace_copy.version()
    apps = {name: open_page(workspace_copy, name) for name in PAGE_NAMES}
    assert not [name for name, app in apps.items() if app.error]
    assert command in get_notice_text(apps[page])
    assert "Missing or out of date" in get_notice_text(apps["overview"])
    assert workspace_copy.version() == version


def test_page_without_workspace_shows_error(open_page, tmp_path):
    assert "There is no workspace in" in open_page(Workspace(tmp_path), "overview").text[0].value


def test_workspace_flag_overrides_environment_variable(open_page, finished_workspace, tmp_path):
    assert not open_page(Workspace(tmp_path), "overview", flags=[f"--workspace={finished_workspace.path}"]).error


def test_navigation_with_precomputed_embeddings_hides_inapplicable_pages(open_page, finished_workspace, tmp_path):
    np.save(tmp_path / "vectors.npy", np.random.default_rng(0).normal(size=(300, 16)).astype(np.float32))
    workspace = Workspace(tmp_path / "bare", train={"steps": 20, "concepts": 16, "k": 4})
    workspace.run(tmp_path / "vectors.npy", space="random")
    apps = {page: open_page(workspace, page) for page in PAGE_NAMES}
    assert not any(app.error or "<img" in get_page_html(app) for app in apps.values())
    assert "have no pictures" in get_notice_text(apps["concepts"])
    assert get_listed_pages(apps["overview"]) == [
        "Overview",
        "Concepts",
        "Groups",
        "Compare",
        "Image",
        "Review",
        "Runs",
    ]
    assert get_listed_pages(open_page(finished_workspace, "runs")) == [
        page.capitalize() for page in PAGE_NAMES if page not in ("concept", "monitor")
    ]


def test_read_only_server_offers_no_edit_upload_or_model(open_page, workspace_copy):
    for page in PAGE_NAMES:
        app = open_page(workspace_copy, page, flags=["--read-only"], heat="1", sweep="1", concept="1")
        assert {button.key for button in app.button} <= {"ask-test"}, page  # Compare's test only reads codes.
        assert not (app.error or app.get("file_uploader") or app.get("progress")), page
    assert not {"Review", "Studio"} & set(get_listed_pages(app))
    with pytest.raises(UserError, match="This server is read-only"):
        app.session_state["session"].acting()


def test_links_keep_selected_dictionary(open_page, workspace_copy):
    other_workspace = Workspace(
        workspace_copy.path, dictionary=workspace_copy.train(concepts=16, k=4, steps=20).details["id"]
    )
    other_workspace.profile()
    dictionary_id = other_workspace.status().dictionary
    assert f'href="concepts?dictionary={dictionary_id}"' in get_navigation_html(
        open_page(workspace_copy, "concept", id="20")
    )
    assert sorted(get_linked_concepts(open_page(workspace_copy, "concepts", dictionary=dictionary_id))) == list(
        range(16)
    )
    for page in PAGE_NAMES:
        app = open_page(workspace_copy, page, dictionary=dictionary_id)
        assert not app.error
        assert not [link for link in findall(r'href="([^"]*)"', get_page_html(app)) if "dictionary=" not in link], page
    assert f"--dictionary {dictionary_id}" in get_notice_text(
        open_page(workspace_copy, "concepts", dictionary=dictionary_id)
    )
    assert "not in this workspace" in open_page(workspace_copy, "concept", id="1", dictionary="gone").text[0].value


def test_pages_escape_markup_in_names(open_page, workspace_copy):
    store = Store(workspace_copy.path)
    records = store.get_records_table(next(iter(workspace_copy.status().sources)))
    table = records.read()
    records.write(table.assign(**{name: table[name] + MARKUP for name in ("group", "path", "prompt", "prompt_set")}))
    dictionary_store = get_dictionary_store(workspace_copy)
    dictionary_store.profiles.path.unlink()
    workspace_copy.profile()
    labels = (Label(concept, MARKUP, MARKUP, MARKUP, True, (MARKUP,), 1.0, MARKUP) for concept in range(32))
    dictionary_store.label_store.add_entries(LabelEntry(label, MARKUP, []) for label in labels)
    workspace_copy.edit(0, name=f"{MARKUP}!")
    for page, view in [*((page, "") for page in PAGE_NAMES), ("concepts", "map")]:
        app = open_page(workspace_copy, page, a=get_group_keys(workspace_copy, "generated")[0], view=view)
        assert "<i>" not in get_page_html(app) and (
            MARKUP in unescape(get_page_html(app)) or page in ("runs", "audit", "monitor")
        ), page
        markdown_elements = [*app.markdown, *app.title, *app.header, *app.caption, *app.info, *app.warning]
        assert not any("**y**" in element.value for element in markdown_elements)
        assert not any("**y**" in widget.label for widget in [*app.button, *app.selectbox, *app.checkbox])
    hover_texts = build_references_figure(workspace_copy.read().references).data[0].text
    assert all(text.endswith(escape(MARKUP)) for text in hover_texts)


@pytest.mark.parametrize("dtype", ["str", "object", "category"])
def test_encode_csv_escapes_formulas(dtype):
    table = pd.DataFrame({"=name": pd.Series(["=1+1", "é", None], dtype=dtype), "z": -1.5})
    assert encode_csv(lambda: table).decode().splitlines() == ["\ufeff'=name,z", "'=1+1,-1.5", "é,-1.5", ",-1.5"]


def test_browsing_imports_neither_torch_nor_faiss(finished_workspace, tmp_path):
    shutil.copytree(finished_workspace.path, tmp_path / "louvre-workspace")
    script = f"""
import sys
from streamlit.testing.v1 import AppTest
for page in {PAGE_NAMES}:
    app = AppTest.from_file({APP_PATH!r}, default_timeout=60).switch_page(f"views/{{page}}.py")
    app.query_params["a"] = {get_group_keys(finished_workspace, "generated")[0]!r}
    assert not app.run().exception and not app.error
assert not {{"torch", "faiss"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"LOUVRE_WORKSPACE": ""}, check=True)
