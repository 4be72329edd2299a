"""The concept card that the dashboards, notebook displays and report share."""

import pytest

from interp.display.cards import (
    DOCUMENT_POLICY,
    INTERACTIVE_POLICY,
    CardImage,
    ConceptCard,
    ConceptLookup,
    LabelMark,
    get_card_macros,
)
from interp.workspace.parquet import TableFile


def test_render_concept_card_with_markup_in_every_field_escapes_it():
    text = '"><script>'
    card = ConceptCard(0, text, [LabelMark(text, text, text)], [CardImage(text, text, text, text)])
    html = get_card_macros().render_concept_card(card, text, href=text, prefix=text)
    assert "<script" not in html
    assert html.count("&#34;&gt;&lt;script&gt;") == 12


@pytest.mark.parametrize(
    ("policy", "expected_kinds"),
    [(INTERACTIVE_POLICY, ["prototype", "exemplar"]), (DOCUMENT_POLICY, ["exemplar", "exemplar"])],
)
def test_select_images_with_failed_prototype_follows_policy(workspace_copy, ranked_concepts, policy, expected_kinds):
    [path] = workspace_copy.path.glob("dictionaries/*/prototypes.parquet")
    table = TableFile(path)
    table.write(table.read().assign(flag="blank"))
    images = ConceptLookup(workspace_copy.read(), policy).select_images(ranked_concepts[0], 2)
    assert [image.kind for image in images] == expected_kinds


def test_select_images_with_image_ids_replaces_exemplars(finished_workspace, ranked_concepts):
    reader = finished_workspace.read()
    lookup = ConceptLookup(reader, INTERACTIVE_POLICY)
    prototype = lookup.load_prototype(ranked_concepts[0])
    image_id = reader.top_ids(ranked_concepts[0])[-1]
    assert lookup.select_images(ranked_concepts[0], 3, [image_id]) == [prototype, lookup.load_thumbnail(image_id)]
    assert lookup.select_images(ranked_concepts[0], 3, []) == [prototype]
