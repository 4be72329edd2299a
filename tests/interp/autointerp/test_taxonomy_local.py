"""Local taxonomy induction, with mock models and in one test with real weights."""

import zlib

import numpy as np
import pytest

from interp import Workspace
from interp.autointerp.label_table import build_label_table
from interp.workspace.labels import Label, LabelEntry
from interp.workspace.taxonomies import TaxonomyStore
from sae.errors import ModelUnavailableError

AESTHETIC_NAMES = [f"{kind} {letter}" for kind in ("glow", "grain") for letter in "abcd"]
SUBJECT_NAMES = [f"beast {letter}" for letter in "abcd"]


def add_labels(dictionary_store, names, first_concept=0, *, aesthetic):
    category = "light" if aesthetic else "subject"
    labels = [
        Label(concept, name, category, None, aesthetic, (), None) for concept, name in enumerate(names, first_concept)
    ]
    dictionary_store.label_store.add_entries(LabelEntry(item, "local:x", []) for item in labels)


def embed_bag_of_words(texts):
    """Return unit bag-of-words vectors for `texts`. Single letters have a lower weight than longer words."""
    vectors = np.zeros((len(texts), 997))
    for vector, text in zip(vectors, texts, strict=True):
        for word in text.split():
            vector[zlib.crc32(word.encode()) % 997] += 1.5 if len(word) > 1 else 1
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class MockInstructModel:
    def suggest_headings(self, labels):
        return ["a list, cut short,", f"kinds of {labels[0].split()[0]}"]

    def is_synonym(self, first, second):
        return "not" not in first + second


@pytest.fixture
def dictionary_store(workspace_copy):
    dictionary_store = workspace_copy._create_context().get_dictionary_store()
    dictionary_store.label_store.path.unlink()
    return dictionary_store


@pytest.fixture
def mock_taxonomy_models(dictionary_store, monkeypatch):
    monkeypatch.setattr("interp.autointerp.taxonomy.models.SentenceEncoder", lambda *_: embed_bag_of_words)
    monkeypatch.setattr("interp.autointerp.taxonomy.models.InstructModel", lambda *_: MockInstructModel())
    add_labels(dictionary_store, AESTHETIC_NAMES, aesthetic=True)
    add_labels(dictionary_store, SUBJECT_NAMES, 8, aesthetic=False)


def test_local_taxonomy_makes_categories_from_clusters_and_keeps_flags(
    workspace_copy, dictionary_store, mock_taxonomy_models
):
    add_labels(dictionary_store, ["glow e"], 12, aesthetic=False)
    flags = build_label_table(dictionary_store).aesthetic
    workspace_copy.taxonomy(provider="local")
    table = build_label_table(dictionary_store)
    assert table.category[:8].tolist() == ["kinds-of-glow"] * 4 + ["kinds-of-grain"] * 4
    assert table.aesthetic.equals(flags) and table.category[12] == table.category[8]


@pytest.mark.parametrize(
    ("heading", "expected_ids"),
    [("glow grain beast", ["glow-grain-beast", "other-subjects"]), ("unrelated", ["other-looks", "other-subjects"])],
)
def test_local_taxonomy_merges_equal_headings_only_with_same_flag(
    workspace_copy, dictionary_store, mock_taxonomy_models, monkeypatch, heading, expected_ids
):
    monkeypatch.setattr(MockInstructModel, "suggest_headings", lambda *_: [heading])
    workspace_copy.taxonomy(provider="local")
    assert [(item.id, item.aesthetic) for item in workspace_copy.categories()] == list(
        zip(expected_ids, [True, False], strict=True)
    )


def test_local_taxonomy_rerun_assigns_new_labels_to_same_tree(workspace_copy, dictionary_store, mock_taxonomy_models):
    workspace_copy.taxonomy(provider="local")
    tree = TaxonomyStore(dictionary_store).get_active_tree()
    add_labels(dictionary_store, ["grain z", "like nothing else"], 12, aesthetic=True)
    assert workspace_copy.taxonomy().details["unassigned"] == 1 and TaxonomyStore(dictionary_store).list_trees() == [
        tree
    ]
    assert build_label_table(dictionary_store).category[12] == "kinds-of-grain"
    workspace_copy.taxonomy(redo=True)
    assert (
        TaxonomyStore(dictionary_store).get_active_tree().id != tree.id
        and len(TaxonomyStore(dictionary_store).list_trees()) == 2
    )


def test_local_taxonomy_merges_similar_names_only_if_model_confirms(
    workspace_copy, dictionary_store, mock_taxonomy_models
):
    workspace_copy.taxonomy(provider="local")
    add_labels(dictionary_store, ["a glow", "not grain grain b b"], 12, aesthetic=True)
    workspace_copy.taxonomy()
    assert build_label_table(dictionary_store).synonym_of.dropna().to_dict() == {12: "glow a"}


def test_local_taxonomy_from_paper_keeps_label_categories(workspace_copy, dictionary_store, mock_taxonomy_models):
    workspace_copy.taxonomy(provider="local", start="paper")
    add_labels(dictionary_store, ["like nothing else"], 12, aesthetic=False)
    workspace_copy.taxonomy()
    table = build_label_table(dictionary_store)
    assert table.category[:13].tolist() == ["light"] * 8 + ["subject"] * 5 and len(workspace_copy.categories()) == 7
    assert table.subcategory[:8].tolist() == ["kinds of glow"] * 4 + ["kinds of grain"] * 4


def test_local_taxonomy_with_dry_run_or_missing_model_stores_nothing(workspace_copy, dictionary_store, tmp_path):
    add_labels(dictionary_store, AESTHETIC_NAMES, aesthetic=True)
    assert workspace_copy.taxonomy(provider="local", dry_run=True).details["cost"] == 0
    with pytest.raises(ModelUnavailableError, match="Set `embedder`"):
        Workspace(workspace_copy.path, taxonomy={"provider": "local", "embedder": str(tmp_path)}).taxonomy()
    assert not TaxonomyStore(dictionary_store).list_trees()


def test_sentence_encoder_without_vocabulary_raises(tmp_path):
    import transformers

    from interp.autointerp.taxonomy.models import SentenceEncoder

    sizes = {"vocab_size": 8, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path)
    with pytest.raises(ModelUnavailableError, match=r"has no vocabulary.*Set `embedder`"):
        SentenceEncoder(str(tmp_path), "cpu")


def test_local_taxonomy_with_real_models_depends_on_labels(workspace_copy, dictionary_store):
    label_sets = {
        "animal": ["cats", "dogs", "horses", "sheep", "trains", "buses", "lorries", "bicycles"],
        "fruit": ["apples", "pears", "bananas", "cherries", "hammers", "saws", "spanners", "screwdrivers"],
    }
    trees = []
    for word, names in label_sets.items():
        add_labels(dictionary_store, names, aesthetic=False)
        workspace_copy.taxonomy(provider="local", model="HuggingFaceTB/SmolLM2-135M-Instruct", redo=True)
        categories = build_label_table(dictionary_store).category[:8].tolist()
        assert categories == [categories[0]] * 4 + [categories[4]] * 4 and categories[0] != categories[4]
        assert word in categories[0]
        trees.append(set(categories))
    assert trees[0].isdisjoint(trees[1])
