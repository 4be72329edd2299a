from interp.autointerp.names import display_names
from interp.workspace.labels import UNCLEAR, Label


def make_label(concept, name, *runners_up):
    return Label(concept, name, "style", "painting", True, runners_up, 0.7)


def test_display_names_with_duplicate_appends_first_unused_runner_up():
    labels = [make_label(concept, "ink drawing", "fine hatching", "sepia") for concept in (7, 3, 5)]
    assert display_names(labels) == {7: "ink drawing", 3: "ink drawing · fine hatching", 5: "ink drawing · sepia"}


def test_display_names_ranks_runner_up_with_repeated_word_last():
    labels = [make_label(0, "ink drawing"), make_label(1, "ink drawing", "line drawing", "sepia")]
    assert display_names(labels)[1] == "ink drawing · sepia"


def test_display_names_are_unique_until_runners_up_are_exhausted():
    names = list(display_names([make_label(concept, "mist", "a", "b", "c") for concept in range(8)]).values())
    assert len(set(names[:7])) == 7
    assert names[7] == "mist"


def test_display_names_with_appended_labels_are_stable():
    labels = [make_label(concept, "mist" if concept % 3 else "haze", "sea", "sky") for concept in range(12)]
    all_names = display_names(labels)
    for count in range(len(labels)):
        assert display_names(labels[:count]).items() <= all_names.items()


def test_display_names_with_unclear_appends_no_term():
    assert set(display_names([Label.create_unclear(concept, ("mist",)) for concept in range(3)]).values()) == {UNCLEAR}
