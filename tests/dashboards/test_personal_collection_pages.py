"""The pages on a personal collection that contains one generated image."""

from re import findall

import pytest

from sae.errors import UserError
from tests.support.app_test import get_notice_text, get_page_html
from tests.support.personal_collection import personal_workspace as personal_workspace


def test_pages_with_one_generated_image_do_not_default_to_it(open_page, personal_workspace):
    images = personal_workspace.read().images
    [generated_id] = images.image_id[images.kind == "generated"]
    assert generated_id not in get_page_html(open_page(personal_workspace, "studio"))
    assert open_page(personal_workspace, "compare").selectbox[0].value.startswith("unknown:")
    overview = open_page(personal_workspace, "overview")
    assert "audited" not in get_notice_text(overview) + get_page_html(overview)


@pytest.mark.parametrize(
    ("query", "expected_count"), [("ete nimes", 24), ("NOEL", 48), ("noël 2023/", 24), (r"[^\]-", 0)]
)
def test_image_search_ignores_accents(open_page, personal_workspace, query, expected_count):
    assert f">{expected_count} images<" in get_page_html(open_page(personal_workspace, "image", q=query))


def test_group_search_and_sort_ignore_accents(open_page, personal_workspace):
    assert "No name matches" not in get_page_html(open_page(personal_workspace, "artists", q="ete"))
    assert findall(">(Été|Lisboa|Zoo)[ <]", get_page_html(open_page(personal_workspace, "artists")))[0] == "Été"


def test_studio_with_mixed_directory_lowers_presence_unless_set(open_page, personal_workspace):
    with pytest.raises(UserError, match="is empty"):
        personal_workspace.style_profile("Lisboa")
    app = open_page(personal_workspace, "studio", style="unknown:Lisboa")
    assert "have little in common" in get_page_html(app) and app.slider
    assert "is empty" in get_page_html(open_page(personal_workspace, "studio", style="unknown:Lisboa", presence="0.6"))
