"""End-to-end tests of the dashboards in Chromium."""

import os
from pathlib import Path
from urllib.parse import urlsplit

import pandas as pd
import pytest
from playwright.sync_api import expect

from dashboards.markup import render_grid, tag
from interp.serving import MAX_UPLOAD_MEGABYTES
from tests.support.app_test import APP_PATH, MARKUP
from tests.support.browser import IS_SETTLED_SCRIPT, find_chromium, open_browser_page, send_request, start_server

pytestmark = pytest.mark.skipif(not find_chromium() and not os.environ.get("CI"), reason="needs chromium on PATH")
expect.set_options(timeout=120_000)


def wait_for_heading(page, text):
    expect(page.get_by_role("heading", name=text, exact=True).first).to_be_visible()
    page.wait_for_function(IS_SETTLED_SCRIPT)
    expect(page.get_by_test_id("stException")).to_have_count(0)


def test_release_pair_grid_lays_out_left_and_right():
    stylesheets = "".join(
        path.read_text(encoding="utf-8") for path in sorted(Path(APP_PATH).parent.glob("styles/*.css"))
    )
    pair = render_grid("changes", [tag("div", render_grid("before-after", [tag("a", "a"), tag("a", "b")]))])
    with open_browser_page() as page:
        page.set_content(f"<style>{stylesheets}</style>{tag('div.louvre', pair)}")
        left_box, right_box = (link.bounding_box() for link in page.locator("a").all())
    assert left_box["y"] == right_box["y"] and left_box["x"] < right_box["x"]


def test_browser_session_from_gallery_to_studio_saves_style(workspace_copy, sample_directory, ranked_concepts):
    with start_server(workspace_copy.path) as (_, port), open_browser_page() as page:
        base_url, requested_urls = f"http://127.0.0.1:{port}/", []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(base_url)
        wait_for_heading(page, "Overview")
        page.evaluate("window.firstLoad = true")

        point = page.locator(".js-plotly-plot .point").first
        point.hover(force=True)
        expect(page.locator(".hovertext")).to_be_visible()
        point.click(force=True)
        page.wait_for_url("**/artists?g=*")

        page.locator(".pages").get_by_role("link", name="Concepts").click()
        wait_for_heading(page, "Concepts")
        page.locator(f'a.card[href="concept?id={ranked_concepts[0]}"]').click()
        wait_for_heading(page, "Who uses it most")
        concept_url = page.url
        with page.expect_download() as download:
            page.locator(".st-key-download-histogram button").click()
        assert (
            pd.read_csv(download.value.path()).n_images.sum()
            == workspace_copy.read().concepts.n_images[ranked_concepts[0]]
        )

        artist = page.locator('.lists a[href^="artists?g=artwork"]').first
        name = artist.inner_text()
        artist.click()
        wait_for_heading(page, name)
        page.locator(".actions").get_by_role("link", name="Compare").click()
        wait_for_heading(page, "Compare")
        expect(page).to_have_title("Compare")
        wait_for_heading(page, name)
        page.go_back()
        page.go_back()
        wait_for_heading(page, "Who uses it most")
        assert page.evaluate("window.firstLoad"), "A link reloaded the whole app."

        page.get_by_role("link", name="Edit the label").click()
        wait_for_heading(page, "Review")
        page.get_by_label("Name", exact=True).fill(MARKUP)
        page.get_by_role("button", name="Save").click()
        wait_for_heading(page, MARKUP)
        page.goto(concept_url)
        wait_for_heading(page, MARKUP)

        page.locator(".pages").get_by_role("link", name="Image").click()
        wait_for_heading(page, "Image")
        image_path = min(path for path in Path(sample_directory).rglob("*") if path.suffix in (".jpg", ".png", ".webp"))
        with page.expect_request("**/upload_file/**") as upload:
            page.locator("input[type=file]").set_input_files(image_path)
        wait_for_heading(page, "Its concepts")
        oversized_headers = upload.value.all_headers() | {"content-length": str((MAX_UPLOAD_MEGABYTES + 2) * 2**20)}
        assert send_request("127.0.0.1", port, urlsplit(upload.value.url).path, oversized_headers, "PUT").status == 413

        page.get_by_role("link", name="Steer it in the Studio").click()
        wait_for_heading(page, "Studio")
        page.get_by_label("Add a concept").fill(str(ranked_concepts[0]))
        page.get_by_label("Add a concept").press("Enter")
        page.locator(f'a[href*="concept={ranked_concepts[0]}"]').first.click()
        previous_source = page.locator("img.steered").get_attribute("src")
        page.wait_for_function(IS_SETTLED_SCRIPT)
        page.get_by_role("slider", name="Weight of concept").first.press("PageDown")
        page.wait_for_function("old => (document.querySelector('img.steered')?.src ?? old) != old", arg=previous_source)
        page.wait_for_function(IS_SETTLED_SCRIPT)
        page.locator(".st-key-style-name input").fill("my look")
        page.get_by_role("button", name="Save the profile").click()
        expect(page.get_by_text("Saved as")).to_be_visible()

    assert workspace_copy.read().concepts.label[ranked_concepts[0]] == MARKUP
    assert [workspace_copy.style_profile(path).name for path in workspace_copy.saved_styles()] == ["my look"]
    assert not [url for url in requested_urls if not url.startswith((base_url, "data:", "blob:")) or "z.png" in url]
