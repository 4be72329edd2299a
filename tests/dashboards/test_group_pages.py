"""The Artists, Generators, Compare, Image and Studio pages, except the parts that need a model."""

import json
import shlex
from html import escape, unescape
from re import findall
from urllib.parse import parse_qs

import numpy as np
import pandas as pd
import pytest

from dashboards.components import deviations
from interp import Workspace
from interp.stats.profile_differences import find_distinct_concepts
from interp.workspace.labels import Label, LabelEntry
from interp.workspace.store import Store
from tests.support.app_test import (
    MARKUP,
    get_dictionary_store,
    get_group_keys,
    get_linked_concepts,
    get_notice_text,
    get_page_html,
    update_manifest,
    wait_until_settled,
)


def list_page_views(workspace):
    """Return (page, parameters) for every kind of view of `workspace`."""
    artists, generators = get_group_keys(workspace, "artwork"), get_group_keys(workspace, "generated")
    return [
        ("artists", {}),
        ("artists", {"g": artists[0]}),
        ("artists", {"by": "cluster"}),
        ("generators", {}),
        ("generators", {"g": generators[0]}),
        ("compare", {"a": generators[0], "b": generators[1]}),
        ("compare", {"a": artists[0], "b": artists[1], "c": [generators[0], "cluster:Cluster 1"]}),
        ("image", {}),
        ("image", {"id": workspace.read().images.image_id[0]}),
        ("studio", {}),
    ]


def get_link_parameters(app, page):
    return [parse_qs(unescape(query)) for query in findall(rf'href="{page}\?([^"]*)"', get_page_html(app))]


def update_records(workspace, transform):
    records = Store(workspace.path).get_records_table(next(iter(workspace.status().sources)))
    records.write(transform(records.read()))
    get_dictionary_store(workspace).profiles.path.unlink()
    workspace.profile()


def test_group_pages_with_finished_workspace_show_images(open_page, finished_workspace):
    for page, parameters in list_page_views(finished_workspace):
        app = open_page(finished_workspace, page, **parameters)
        assert "data:image/webp" in get_page_html(app) and not (app.error or app.markdown or get_notice_text(app)), (
            page,
            parameters,
        )


@pytest.mark.parametrize(
    ("missing_part", "command"),
    [
        ("images", "louvre run DIR -w"),
        ("dictionary", "louvre run -w"),
        ("statistics.parquet", "louvre index -w"),
        ("freshness", "louvre index -w"),
        ("profiles.parquet", "louvre profile -w"),
        ("labels.sqlite", ""),
    ],
)
def test_group_pages_with_missing_stage_suggest_command(open_page, workspace_copy, missing_part, command):
    page_views, dictionary_store = list_page_views(workspace_copy), get_dictionary_store(workspace_copy)
    if missing_part == "images":
        update_manifest(workspace_copy, sources={}, shards={}, n_images=0, dictionary=None, space=None)
    elif missing_part == "dictionary":
        update_manifest(workspace_copy, dictionary=None)
    elif missing_part == "freshness":
        dictionary_store.statistics.write(dictionary_store.statistics.read(), inputs="other images")
    else:
        (dictionary_store.path / missing_part).unlink()
    version = workspace_copy.version()
    for page, parameters in page_views:
        if parameters or page == "studio":
            app, needs_no_profile = (
                open_page(workspace_copy, page, **parameters),
                (missing_part, page) == ("profiles.parquet", "studio"),
            )
            assert not app.error and (needs_no_profile or command in get_notice_text(app)), (page, parameters)
    assert workspace_copy.version() == version


@pytest.mark.parametrize(("page", "name"), [("artists", "g"), ("generators", "g"), ("image", "id")])
def test_page_with_unknown_key_shows_notice(open_page, finished_workspace, page, name):
    assert "There is no such" in get_notice_text(
        open_page(finished_workspace, page, **{name: "cluster:nothing" + "x" * 500})
    )


def test_compare_with_one_embedding_source_defaults_to_clusters(open_page, tmp_path):
    np.save(tmp_path / "vectors.npy", np.random.default_rng(0).normal(size=(300, 16)).astype(np.float32))
    workspace = Workspace(tmp_path / "bare", train={"steps": 20, "concepts": 16, "k": 4})
    workspace.run(tmp_path / "vectors.npy", space="random")
    apps = {page: open_page(workspace, page) for page in ("artists", "generators", "compare", "image", "studio")}
    apps["group"] = open_page(workspace, "artists", g="cluster:Cluster 2")
    apps["one"] = open_page(workspace, "image", id=workspace.read().images.image_id[0])
    assert not any(app.error or "<img" in get_page_html(app) for app in apps.values())
    assert {"g": ["cluster:Cluster 9"]} in get_link_parameters(apps["artists"], "artists")
    assert (
        "Cluster 1" in get_page_html(apps["compare"])
        and "Cluster 2" in get_page_html(apps["compare"])
        and get_linked_concepts(apps["compare"])
    )
    assert not apps["compare"].button and not apps["image"].get("file_uploader")
    assert "have no pictures" in get_notice_text(apps["studio"]) and "no generated images" in get_notice_text(
        apps["generators"]
    )


def test_artist_cards_match_profile_and_filter_by_category(open_page, finished_workspace):
    key = get_group_keys(finished_workspace, "artwork")[0]
    expected = finished_workspace.group_profile(key, all_concepts=True).concepts
    app = open_page(finished_workspace, "artists", g=key)
    top_row = expected.iloc[0]
    assert get_linked_concepts(app)[:8] == expected.concept[:8].tolist()
    assert f"mean {top_row['mean']:.2f} ({max(top_row.ci_low, 0):.2f} to {top_row.ci_high:.2f})" in get_page_html(app)
    categorised_rows = finished_workspace.read().concepts.dropna(subset="category").merge(expected.concept)
    category = categorised_rows.category.iloc[0]
    assert set(get_linked_concepts(open_page(finished_workspace, "artists", g=key, category=category))) == set(
        categorised_rows.concept[categorised_rows.category == category]
    )
    assert get_link_parameters(app, "generators") and {
        "g": [get_group_keys(finished_workspace, "artwork")[1]]
    } in get_link_parameters(app, "artists")


def test_profiles_and_comparisons_omit_excluded_concept(open_page, workspace_copy):
    first_key, second_key = get_group_keys(workspace_copy, "artwork")[:2]
    top_concept = get_linked_concepts(open_page(workspace_copy, "artists", g=first_key))[0]
    assert top_concept in get_linked_concepts(open_page(workspace_copy, "compare", a=first_key, b=second_key))
    workspace_copy.edit(top_concept, excluded=True)
    assert top_concept not in get_linked_concepts(
        open_page(workspace_copy, "artists", g=first_key)
    ) + get_linked_concepts(open_page(workspace_copy, "compare", a=first_key, b=second_key))


def test_generators_are_compared_only_within_cohort(open_page, workspace_copy):
    first_key, second_key, *other_keys = get_group_keys(workspace_copy, "generated")
    moved_names = [key.partition(":")[2] for key in other_keys]
    update_records(
        workspace_copy, lambda rows: rows.assign(prompt_set=rows.prompt_set.mask(rows.group.isin(moved_names), "other"))
    )
    same_cohort_html = get_page_html(open_page(workspace_copy, "compare", a=first_key, b=second_key))
    assert (
        "Compared on the prompt set" in same_cohort_html
        and "prompts in common" in same_cohort_html
        and "beyond chance" in same_cohort_html
    )
    different_cohort_app = open_page(workspace_copy, "compare", a=first_key, b=other_keys[0])
    assert "not given the same prompts" in get_notice_text(different_cohort_app) and not get_linked_concepts(
        different_cohort_app
    )
    page = open_page(workspace_copy, "generators", g=first_key, map="all")
    assert {link["g"][0] for link in get_link_parameters(page, "generators") if "g" in link} == {first_key, second_key}
    assert not any(name in page.get("plotly_chart")[0].proto.spec for name in moved_names)


def test_compare_generators_without_prompts_reports_unpaired(open_page, workspace_copy):
    update_records(
        workspace_copy,
        lambda rows: rows.assign(prompt=None, prompt_id=None).astype({"prompt": "str", "prompt_id": "str"}),
    )
    first_key, second_key = get_group_keys(workspace_copy, "generated")[:2]
    app = open_page(workspace_copy, "compare", a=first_key, b=second_key)
    assert (
        "not matched by prompt" in get_page_html(app)
        and "prompts in common" not in get_page_html(app)
        and get_linked_concepts(app)
    )
    assert get_linked_concepts(open_page(workspace_copy, "generators", g=first_key))


def test_shared_prompt_rows_contain_one_prompt_and_every_generator(open_page, finished_workspace):
    generator_keys = get_group_keys(finished_workspace, "generated")[:3]
    app = open_page(
        finished_workspace, "compare", a=generator_keys[0], b=generator_keys[1], c=[generator_keys[2], "kind:artwork"]
    )
    records = finished_workspace.read().images.set_index("image_id")
    rows = findall(r'class="grid alike">(.*?)<figcaption', get_page_html(app))
    assert rows and "All artworks" in get_page_html(app)
    for row in rows:
        displayed_records = records.loc[findall(r"image\?id=(\w+)", row)]
        assert (
            displayed_records.prompt_id.nunique() == 1
            and ("generated:" + displayed_records.group).tolist() == generator_keys
        )


def test_significance_test_on_page_matches_workspace_compare(open_page, workspace_copy):
    update_records(workspace_copy, lambda rows: rows.assign(group="All", prompt_id=rows.path, prompt=rows.path))
    first_key, second_key = "artwork:All", "generated:All"
    app = open_page(workspace_copy, "compare", a=first_key, b=second_key)
    assert "beyond chance" not in get_page_html(app)
    wait_until_settled(app.button("ask-test").click().run())
    comparison = workspace_copy.compare(first_key, second_key, all_concepts=True)
    counts = [int(count_text) for count_text in findall(r"(\d+) concepts? beyond chance", get_page_html(app))]
    assert counts == [comparison.shed.discovery.sum(), comparison.gained.discovery.sum()] and sum(counts)
    assert ("as a whole, they differ" in get_page_html(app)) == comparison.summary["discovery"]
    assert "test" in app.query_params and " ".join(comparison.notes) in unescape(get_page_html(app))
    workspace_copy.edit(int(comparison.gained.concept.iloc[0]), excluded=True)
    assert comparison.gained.concept.iloc[0] not in get_linked_concepts(wait_until_settled(app.run()))


def test_significance_test_accepts_two_directories(open_page, workspace_copy):
    update_records(workspace_copy, lambda rows: rows.assign(path=rows.kind + "/" + rows.path))
    app = wait_until_settled(
        open_page(workspace_copy, "compare", a="top_folder:artwork", b="top_folder:generated", test="1")
    )
    assert "Measured on all 32 concepts" in get_page_html(app) and not app.text


def test_url_with_unknown_group_or_style_shows_notice(open_page, finished_workspace):
    assert "names a group that is not in" in get_notice_text(
        open_page(finished_workspace, "compare", a="artwork:Nobody")
    )
    assert "names a style that is not in" in get_notice_text(open_page(finished_workspace, "studio", style="@gone"))


def test_suggested_command_labels_the_group_style(open_page, workspace_copy, louvre, labellers):
    (workspace_copy.path / "louvre.toml").write_text("[profile]\nmin_presence = 0.1\n")
    update_records(workspace_copy, lambda rows: rows.assign(group=rows.group + "'s $(x)"))
    get_dictionary_store(workspace_copy).label_store.path.unlink()
    key = get_group_keys(workspace_copy, "artwork")[0]
    for page in ("artists", "compare"):
        render_command, label_command = findall(
            "<code>(.*?)</code>", get_page_html(open_page(workspace_copy, page, g=key, a=key))
        )
        assert render_command.replace("render", "label", 1) == label_command and "--like" in label_command
    assert louvre(*shlex.split(unescape(label_command))[1:])[0] == 0
    assert workspace_copy.read().concepts.label[list(workspace_copy.style_profile(key).weights)].notna().all()
    assert (
        "label -w" in (text := get_page_html(open_page(workspace_copy, "artists", g="cluster:Cluster 3", more="1")))
        and "--like" not in text
    )


def test_deviations_with_compression_flag_are_marked(open_page, workspace_copy, monkeypatch):
    first_key, second_key = get_group_keys(workspace_copy, "generated")[:2]
    assert "From the profiles" in get_page_html(open_page(workspace_copy, "generators", g=first_key))
    workspace_copy.audit(reencode=False)
    assert "may be compression" not in get_page_html(open_page(workspace_copy, "generators", g=first_key))
    table, source = deviations._load_deviations(open_page(workspace_copy, "runs").session_state["session"])
    assert "From the audit" in source
    monkeypatch.setattr(deviations, "_load_deviations", lambda session: (table.assign(compression=True), source))
    workspace_copy.edit(0, description="A new version")
    for page in ("generators", "compare"):
        assert "may be compression" in get_page_html(
            open_page(workspace_copy, page, g=first_key, a=first_key, b=second_key)
        )


def test_bundled_group_is_displayed_and_compared_without_images(open_page, workspace_copy):
    dictionary_store = get_dictionary_store(workspace_copy)
    profiles = dictionary_store.profiles.read()
    artist = profiles[profiles.kind + ":" + profiles.group == get_group_keys(workspace_copy, "artwork")[0]]
    generator = profiles[profiles.kind + ":" + profiles.group == get_group_keys(workspace_copy, "generated")[0]]
    dictionary_store.bundle_profiles.write(
        pd.concat([artist.assign(group="Far away"), generator.assign(group="Theirs")])
    )
    app = open_page(workspace_copy, "compare", a="artwork:Far away", b=get_group_keys(workspace_copy, "generated")[0])
    assert "came with the dictionary" in get_page_html(app) and "These show the concept" in get_page_html(app)
    assert get_linked_concepts(open_page(workspace_copy, "artists", g="artwork:Far away")) and get_linked_concepts(
        open_page(workspace_copy, "generators", g="generated:Theirs")
    )
    assert "not given the same" in get_notice_text(
        open_page(workspace_copy, "compare", a="generated:Theirs", b=get_group_keys(workspace_copy, "generated")[0])
    )


def test_compare_defaults_to_groups_with_images(open_page, workspace_copy):
    dictionary_store = get_dictionary_store(workspace_copy)
    profiles = dictionary_store.profiles.read()
    artist = profiles[profiles.kind + ":" + profiles.group == get_group_keys(workspace_copy, "artwork")[0]]
    dictionary_store.bundle_profiles.write(artist.assign(group="A far-off artist"))
    assert [box.value for box in open_page(workspace_copy, "compare").selectbox[:2]] == get_group_keys(
        workspace_copy, "artwork"
    )[:2]


def test_compare_with_unlabelled_top_concepts_adds_top_labelled_concept(open_page, workspace_copy, monkeypatch):
    monkeypatch.setattr("dashboards.components.comparison.MAX_TOP_CONCEPTS", 1)
    first_key, second_key = get_group_keys(workspace_copy, "artwork")[:2]
    profiles = workspace_copy.read().profiles
    ranked_concept_ids = find_distinct_concepts(
        *(profiles[profiles.kind + ":" + profiles.group == key] for key in (first_key, second_key))
    ).concept
    label_store = get_dictionary_store(workspace_copy).label_store
    label_store.path.unlink()
    label_store.add_entries(
        [LabelEntry(Label(ranked_concept_ids.iloc[-1], "gloss", "reflection", "finish", True, (), 1), "local:x", [])]
    )
    page = (
        get_page_html(open_page(workspace_copy, "compare", a=first_key, b=second_key))
        .partition("More in")[2]
        .partition("More in")[0]
    )
    assert len(ranked_concept_ids) > 1 and findall(r'class="title"[^>]*>([^<]*)', page) == [
        f"Concept {ranked_concept_ids[0]}",
        "gloss",
    ]


def test_image_picker_searches_by_words(open_page, finished_workspace):
    images = finished_workspace.read().images
    name = images.group[0]
    linked_ids = {
        link["id"][0] for link in get_link_parameters(open_page(finished_workspace, "image", q=name.upper()), "image")
    }
    assert linked_ids == set(images.image_id[images.group == name])
    assert "0 images" in get_page_html(open_page(finished_workspace, "image", q="(["))


def test_image_page_links_movement(open_page, workspace_copy):
    update_records(workspace_copy, lambda rows: rows.assign(movement=rows.kind + "ism"))
    record = workspace_copy.read().images.iloc[0]
    assert {"g": [f"movement:{record.kind}ism"]} in get_link_parameters(
        open_page(workspace_copy, "image", id=record.image_id), "artists"
    )


def test_group_pages_escape_markup_in_names(open_page, workspace_copy):
    columns = ("group", "path", "prompt", "prompt_set")
    update_records(
        workspace_copy,
        lambda rows: rows.assign(**{name: rows[name] + MARKUP for name in columns}, **{MARKUP: rows.group}),
    )
    labels = (Label(concept, MARKUP, MARKUP, MARKUP, True, (MARKUP,), 1.0) for concept in range(32))
    get_dictionary_store(workspace_copy).label_store.add_entries(LabelEntry(label, MARKUP, []) for label in labels)
    by_column = ("artists", {"g": f"{MARKUP}:{workspace_copy.groupings()[MARKUP][0]}"})
    for page, parameters in [*list_page_views(workspace_copy), by_column, ("studio", {"q": "x"})]:
        app = open_page(workspace_copy, page, **parameters)
        assert "<i>" not in get_page_html(app) and (escape(MARKUP) in get_page_html(app) or "by" in parameters)
        markdown_elements = [*app.markdown, *app.title, *app.header, *app.caption, *app.info, *app.warning]
        assert not any("**y**" in element.value for element in markdown_elements)
        assert not any("**y**" in widget.label for widget in [*app.selectbox, *app.slider, *app.button])
        assert not any("<i>" in str(json.loads(chart.proto.spec)) for chart in app.get("plotly_chart"))
