import re
from html import escape

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from interp import Workspace
from interp.display.jupyter import NotebookProgress, create_default_progress
from interp.display.notebook import build_display
from interp.progress import Outcome, Progress
from interp.workspace.parquet import TableFile
from sae.errors import UserError

SCRIPT_INJECTION = '"><script>alert(1)</script>'
ARTISTS = ("synthetic-oil-strokes", "synthetic-pop-halftone")


def get_display_body(display):
    return display._repr_html_().split("</style>")[-1]


def test_displays_escape_user_and_model_text(workspace_copy, ranked_concepts):
    for concept in ranked_concepts:
        workspace_copy.edit(
            concept,
            name=f"{SCRIPT_INJECTION} {concept}",
            description=SCRIPT_INJECTION,
            category=SCRIPT_INJECTION,
            subcategory=SCRIPT_INJECTION,
        )
    style, comparison = (
        workspace_copy.style_profile(ARTISTS[0], min_presence=0.1, name=SCRIPT_INJECTION),
        workspace_copy.compare(*ARTISTS),
    )
    image_id = workspace_copy.read().top_ids(ranked_concepts[0])[0]
    standalone_results = [
        Outcome(SCRIPT_INJECTION, SCRIPT_INJECTION),
        style,
        comparison,
        workspace_copy.group_profile(ARTISTS[0]),
    ]
    tables = [
        pd.DataFrame({"concept": [0], SCRIPT_INJECTION: SCRIPT_INJECTION}),
        pd.DataFrame({"image_id": [image_id], "x": SCRIPT_INJECTION}),
    ]
    values = [
        *standalone_results,
        *tables,
        ranked_concepts[0],
        ranked_concepts,
        workspace_copy.dictionary(),
        {SCRIPT_INJECTION: Image.new("RGB", (4, 4))},
    ]
    displays = [
        *map(workspace_copy.show, values),
        workspace_copy.show_taxonomy(),
        *(build_display(value, None) for value in standalone_results),
    ]
    for display in [*displays, workspace_copy.show_audit(), workspace_copy.show_audit("deviations")]:
        assert "<script" not in display.html and "&lt;scr" in get_display_body(display), display
        assert "mathjax_ignore" in get_display_body(display)


def test_concept_display_lists_exemplars_in_order(finished_workspace, ranked_concepts):
    reader = finished_workspace.read()
    html = get_display_body(finished_workspace.show(np.int64(ranked_concepts[0]), n=3))
    paths = [escape(reader.get_record(image_id).path) for image_id in reader.top_ids(ranked_concepts[0], 3)]
    assert re.findall('<figure title="(.*?)"', html) == paths
    assert reader.concepts.label[ranked_concepts[0]] in html and 'alt="prototype"' in html
    unlabelled_html = get_display_body(finished_workspace.show(ranked_concepts[-1]))
    assert "Not labelled" in unlabelled_html and 'alt="prototype"' not in unlabelled_html


@pytest.mark.parametrize(("flag", "expects_prototype"), [("ok", True), ("blank", False), ("unchanged", False)])
def test_card_includes_prototype_unless_failed(workspace_copy, ranked_concepts, flag, expects_prototype):
    [path] = workspace_copy.path.glob("dictionaries/*/prototypes.parquet")
    table = TableFile(path)
    table.write(table.read().assign(flag=flag))
    assert ('alt="prototype"' in get_display_body(workspace_copy.show(ranked_concepts[:1]))) == expects_prototype


def test_long_list_is_truncated_with_note(finished_workspace):
    concepts = finished_workspace.read().concepts
    for value in (concepts, concepts.concept):
        html = get_display_body(finished_workspace.show(value, n=2))
        assert re.findall(r"#(\d+) ", html) == ["0", "1"] and "The first 2 of 32 concepts." in html


def test_excluded_concept_is_marked_and_omitted_from_taxonomy(workspace_copy, ranked_concepts):
    workspace_copy.edit(ranked_concepts[0], excluded=True)
    assert ">excluded<" in get_display_body(
        workspace_copy.show([ranked_concepts[0]])
    ) and ">excluded<" not in get_display_body(workspace_copy.show([ranked_concepts[1]]))
    assert f"#{ranked_concepts[0]} " not in get_display_body(
        workspace_copy.show_taxonomy()
    ) and f"#{ranked_concepts[1]} " in get_display_body(workspace_copy.show_taxonomy())


def test_style_of_other_dictionary_uses_its_concepts(workspace_copy):
    style, other_dictionary_id = (
        workspace_copy.style_profile(ARTISTS[0], min_presence=0.1),
        workspace_copy.train(seed=1, steps=20).details["id"],
    )
    assert (
        workspace_copy.show(style).html
        == Workspace(workspace_copy.path, dictionary=other_dictionary_id).show(style).html
    )


def test_stale_audit_display_shows_warning(workspace_copy, ranked_concepts):
    assert "have changed" not in get_display_body(workspace_copy.show_audit())
    workspace_copy.edit(ranked_concepts[0], excluded=True)
    assert "have changed since this audit" in get_display_body(workspace_copy.show(workspace_copy.read_audit()))
    assert "have changed" not in get_display_body(workspace_copy.show_audit())


def test_precomputed_embeddings_display_without_images(tmp_path):
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(300, 8)))
    workspace = Workspace(tmp_path / "w", train={"steps": 20, "concepts": 8, "k": 2})
    outcomes = workspace.run(tmp_path / "rows.npy", space="mine")
    assert "skipped" in get_display_body(workspace.show(outcomes))
    for display in (workspace.show(0), workspace.show(workspace.dictionary())):
        assert "Concept 0" in get_display_body(display) and "<img" not in get_display_body(display)
    assert "0 concepts" in get_display_body(workspace.show_taxonomy())


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (32, "There is no concept 32"),
        ([0, -1], "There is no concept -1"),
        (pd.DataFrame({"concept": [99]}), "There is no concept 99"),
        ("oil", "Cannot show this str"),
        (pd.DataFrame({"x": [1]}), "a table with an image_id or a concept column"),
    ],
)
def test_show_with_unsupported_value_raises(finished_workspace, value, message):
    with pytest.raises(UserError, match=message):
        finished_workspace.show(value)


def test_show_audit_with_unknown_section_raises_before_auditing(workspace_copy):
    with pytest.raises(UserError, match=r"no section 'trend'\. Choose among scope, deviations"):
        workspace_copy.show_audit("trend")
    assert workspace_copy.read().findings is None


def test_progress_is_silent_outside_kernel_and_confirms_nothing_inside():
    assert type(create_default_progress()) is Progress
    assert not NotebookProgress().confirm("Spend it?")
