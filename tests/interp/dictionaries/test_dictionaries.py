import json
import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ortho_group

from interp import Workspace
from interp.dictionaries.splits import Splits, assign_splits
from interp.dictionaries.sweep import select_from_frontier
from interp.workspace.bundles import Bundle
from interp.workspace.scores import Score, ScoreStore
from sae.errors import UserError

FAST_RECIPE = {"concepts": 16, "k": 3, "steps": 40}


@pytest.fixture
def embedding_workspace(tmp_path):
    """A workspace of precomputed embeddings from two sources, which use disjoint halves of the dimensions."""
    rng, workspace = np.random.default_rng(0), Workspace(tmp_path / "vectors")
    for kind, dimension_mask in (("artwork", np.arange(16) < 8), ("photo", np.arange(16) >= 8)):
        np.save(tmp_path / f"{kind}.npy", (rng.normal(size=(400, 16)) * dimension_mask).astype(np.float32))
        workspace.add(tmp_path / f"{kind}.npy", space="made-up", kind=kind)
    return workspace


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(3, 600), st.integers(1, 200))
def test_assign_splits_leaves_no_split_empty(image_count, prompt_count):
    ids = pd.Series(range(image_count)).astype("str")
    assert set(assign_splits([pd.Series(np.arange(image_count) % prompt_count).astype("str"), ids])) == {
        "train",
        "calibration",
        "test",
    }


def test_assign_splits_groups_by_prompt_and_is_stable_under_additions():
    prompts, ids = pd.Series(np.arange(4000) // 8).astype("str"), pd.Series(range(4000)).astype("str")
    splits = assign_splits([prompts, ids])
    assert (pd.Series(splits).groupby(prompts).nunique() == 1).all()
    assert (assign_splits([prompts[:2000], ids[:2000]]) == splits[:2000]).all()


def test_train_reports_r2_of_test_split(embedding_workspace):
    reported_r2 = embedding_workspace.train(**FAST_RECIPE).details["r2"]
    test_embeddings = Splits(embedding_workspace._store, embedding_workspace._store.read_manifest(), {}).read_split(
        "test"
    )
    dictionary = embedding_workspace.dictionary()
    error = np.square(dictionary.decode(dictionary.encode(test_embeddings)) - test_embeddings).sum()
    assert reported_r2 == pytest.approx(
        1 - error / np.square(test_embeddings - test_embeddings.mean(axis=0)).sum(), abs=1e-5
    )


def test_train_keeps_first_dictionary_current_until_use(embedding_workspace):
    first_result, second_result = (
        embedding_workspace.train(**FAST_RECIPE),
        embedding_workspace.train(**FAST_RECIPE, seed=1),
    )
    assert f"sae use {second_result.details['id']}" in second_result.message
    assert embedding_workspace.status().dictionary == first_result.details["id"]
    assert "already gave" in embedding_workspace.train(**FAST_RECIPE).message
    other_workspace = Workspace(embedding_workspace.path, dictionary=second_result.details["id"])
    assert other_workspace.status().next == f"louvre run --dictionary {second_result.details['id']}"
    embedding_workspace.use(second_result.details["id"][:6])
    assert [row["current"] for row in embedding_workspace.dictionaries()] == [False, True]
    assert embedding_workspace.agreement(first_result.details["id"], second_result.details["id"])["mean_cosine"] < 0.99


def test_train_with_zero_weight_excludes_kind(embedding_workspace):
    embedding_workspace.train({"photo": 0}, **FAST_RECIPE)
    assert np.abs(embedding_workspace.dictionary().decoder[:, 8:]).max() < 0.05


def test_run_with_precomputed_embeddings_skips_image_stages(embedding_workspace):
    states = {outcome.stage: outcome.state for outcome in Workspace(embedding_workspace.path, train=FAST_RECIPE).run()}
    assert [states[stage] for stage in ("profile", "render", "label")] == ["done", "skipped", "skipped"]
    assert embedding_workspace.status().next == "louvre serve"


def test_paper_recipe_with_few_images_suggests_valid_settings(louvre, tmp_path):
    np.save(tmp_path / "e.npy", np.random.default_rng(0).normal(size=(200, 8)))
    louvre("add", tmp_path / "e.npy", "--space", "x", "--preset", "paper", "-w", tmp_path / "w")
    exit_code, _, stderr = louvre("train", "-w", tmp_path / "w")
    assert exit_code == 2 and "need 204,800 training images" in stderr
    assert louvre("sweep", "--grid", "paper", "-w", tmp_path / "w")[0] == 2
    exit_code, stdout, _ = louvre(*re.search("`louvre (.*)`", stderr)[1].split(), "-w", tmp_path / "w", "--json")
    details = json.loads(stdout)["details"]
    assert exit_code == 0 and details["r2"] > 0.8 and (details["standardise"], details["warmup"]) == (False, 100)


def test_sweep_with_mixture_axis_resumes_without_training(louvre, embedding_workspace, monkeypatch):
    command = ["sweep", "--axis", "k=2,6", "--axis", "weight.photo=0,1", "--set", "concepts=16", "--set", "steps=40"]
    table = json.loads(louvre(*command, "-w", embedding_workspace.path, "--json")[1])["details"]["table"]
    assert [(row["k"], row["weight.photo"]) for row in table] == [(2, 0), (2, 1), (6, 0), (6, 1)]
    assert table[3]["r2"] > table[1]["r2"] and len({row["id"] for row in table}) == 4
    monkeypatch.setattr("sae.training.trainer.train", None)
    exit_code, stdout, _ = louvre(*command, "-w", embedding_workspace.path)
    assert exit_code == 0 and all(row["id"] in stdout for row in table)


def test_sweep_over_k_and_mixture_keeps_concept_count(embedding_workspace):
    Workspace(embedding_workspace.path, train={"steps": 2}).sweep({"k": [2, 50], "weight.photo": [0, 1]})
    assert [row["concepts"] for row in embedding_workspace.dictionaries()] == [150] * 4
    assert len({row["n_train"] for row in embedding_workspace.dictionaries()}) == 2


def test_sweep_with_paper_grid_keeps_user_settings(embedding_workspace):
    table = (
        Workspace(embedding_workspace.path, train={"steps": 3, "k": 2})
        .sweep({"concepts": [8]}, "paper")
        .details["table"]
    )
    assert [row["learning_rate"] for row in table] == [1e-5, 5e-5, 1e-4]
    assert {(row["k"], row["init"], row["steps"]) for row in embedding_workspace.dictionaries()} == {(2, "random", 3)}


def test_sweep_with_invalid_last_value_raises_before_training(embedding_workspace):
    with pytest.raises(UserError, match="cannot exceed"):
        Workspace(embedding_workspace.path, train=FAST_RECIPE).sweep({"k": [2, 99]})
    assert not embedding_workspace.dictionaries()


def test_select_from_frontier_returns_balanced_point():
    on_frontier, is_chosen = select_from_frontier(
        np.array([0.9, 0.8, 0.5, 0.7, np.nan]), np.array([10, 70, 90, 60, np.nan])
    )
    assert (
        on_frontier.tolist() == [True, True, True, False, False] and is_chosen.tolist() == [False, True] + [False] * 3
    )


def test_run_with_bundle_audits_without_training(
    finished_workspace, sample_directory, tiny_encoder, tmp_path, labellers, monkeypatch
):
    finished_workspace.export_dictionary(tmp_path / "bundle")
    assert not any(os.fsencode(tmp_path.parent) in path.read_bytes() for path in tmp_path.glob("bundle/*.*"))
    assert not list((tmp_path / "bundle").glob("*thumbnails*"))
    source_reader = finished_workspace.read()
    generator = source_reader.images.group[source_reader.images.kind == "generated"].iloc[0]
    monkeypatch.setattr("sae.training.trainer.train", None)
    audit_workspace = Workspace(tmp_path / "w", dictionary=tmp_path / "bundle", encoder={"model": str(tiny_encoder)})
    audit_workspace.run(sample_directory / generator, kind="generated", top=8)
    target_reader = Workspace(tmp_path / "w").read()
    assert not labellers and target_reader.concepts.label.count() == target_reader.concepts.prototype.count() == 8
    assert set(target_reader.profiles.kind[target_reader.profiles.bundled]) == {"artwork", "photo"}
    source_row, target_row = (
        reader.references[reader.references.cohort.isna()].set_index("group").loc[generator]
        for reader in (source_reader, target_reader)
    )
    assert target_row.margin == pytest.approx(source_row.margin, abs=0.01)


def test_import_newer_bundle_adds_missing_labels(workspace_copy, tmp_path, labellers):
    target_workspace = Workspace(tmp_path / "w")
    for top in (8, 11, 11):
        workspace_copy.label(top)
        shutil.rmtree(tmp_path / "bundle", ignore_errors=True)
        workspace_copy.export_dictionary(tmp_path / "bundle")
        target_workspace.import_dictionary(tmp_path / "bundle")
        assert len(target_workspace._create_context().get_dictionary_store().label_store.get_latest_entries()) == top


def test_import_bundle_keeps_paid_labels(workspace_copy, tmp_path, labellers, server, ranked_concepts):
    target_workspace = Workspace(shutil.copytree(workspace_copy.path, tmp_path / "away"))
    target_workspace.label(2, **server.get_api_options("gemini"), yes=True)
    workspace_copy.label(3, model="other")
    workspace_copy.export_dictionary(tmp_path / "bundle")
    target_workspace.import_dictionary(tmp_path / "bundle")
    assert target_workspace.read().concepts.label_source[ranked_concepts[:3]].str[:6].tolist() == [
        "gemini",
        "gemini",
        "local:",
    ]


def test_bundle_contains_scores_without_judge_path(workspace_copy, tmp_path, ranked_concepts):
    name = workspace_copy.read().concepts.name[ranked_concepts[0]]
    ScoreStore(workspace_copy._create_context().get_dictionary_store()).add_scores(
        [Score(ranked_concepts[0], name, f"local:{tmp_path}/judge", 0.4, 0.5)]
    )
    workspace_copy.export_dictionary(tmp_path / "bundle")
    target_workspace = Workspace(tmp_path / "away")
    for _ in range(2):
        target_workspace.import_dictionary(tmp_path / "bundle")
    scores = ScoreStore(target_workspace._create_context().get_dictionary_store()).read_table()
    assert scores[["name", "judge", "score"]].values.tolist() == [[name, "local:judge", 0.4]]


def test_train_with_equivalent_recipes_reuses_first_record(embedding_workspace, monkeypatch):
    first_result = embedding_workspace.train(**FAST_RECIPE).details
    assert embedding_workspace.train(**FAST_RECIPE, epochs=7).details == first_result
    monkeypatch.setattr("sae.training.trainer.train", None)
    assert [embedding_workspace.train(**FAST_RECIPE, epochs=epochs).details for epochs in (0, 7)] == [
        first_result,
        first_result,
    ]


def test_bundle_with_thumbnails_option_contains_thumbnails(finished_workspace, tmp_path):
    finished_workspace.export_dictionary(tmp_path / "bundle", thumbnails=True)
    workspace, source_reader = Workspace(tmp_path / "w"), finished_workspace.read()
    workspace.import_dictionary(tmp_path / "bundle")
    concept = int(source_reader.concepts.mean_activation.idxmax())
    assert workspace.read().read_bundled_thumbnails(concept)[0] == source_reader.read_thumbnail(
        source_reader.top_images(concept).image_id.iloc[0]
    )


def test_import_corrupt_or_mismatched_bundle_raises(finished_workspace, embedding_workspace, tmp_path):
    finished_workspace.export_dictionary(tmp_path / "bundle")
    with pytest.raises(UserError, match="contains embeddings of made-up"):
        embedding_workspace.import_dictionary(tmp_path / "bundle")
    shutil.rmtree(tmp_path / "bundle/prototypes")
    with pytest.raises(UserError, match="is corrupt"):
        Workspace(tmp_path / "w").import_dictionary(tmp_path / "bundle")
    assert not embedding_workspace.dictionaries() and not (tmp_path / "w").exists()


def test_import_bundle_with_inapplicable_option_fails(finished_workspace, tmp_path, louvre):
    finished_workspace.export_dictionary(tmp_path / "bundle")
    exit_code, _, error = louvre("sae", "import", tmp_path / "bundle", "-w", tmp_path / "w", "--threshold", 0)
    assert exit_code and "Leave out --threshold" in error and not (tmp_path / "w").exists()
    assert louvre("sae", "import", tmp_path / "bundle", "-w", tmp_path / "w")[0] == 0


def test_bundle_mixture_omits_source_paths(workspace_copy, tmp_path):
    dictionary_store = workspace_copy._create_context().get_dictionary_store()
    mixture = {"artwork": 2, str(tmp_path / "mine"): 3, "s3://private/art/works.tar": 4}
    dictionary_store.write_dictionary(
        dictionary_store.dictionary, dictionary_store.record.model_copy(update={"mixture": mixture})
    )
    workspace_copy.export_dictionary(tmp_path / "bundle")
    assert Bundle(tmp_path / "bundle").record.mixture == {"artwork": 2, "mine": 3, "works.tar": 4}


def test_saelens_round_trip_with_declared_space_preserves_fit(embedding_workspace, tmp_path):
    trained_details = embedding_workspace.train(**FAST_RECIPE).details
    embedding_workspace.export_dictionary(tmp_path / "out", "saelens")
    for space in (None, "another"):
        with pytest.raises(UserError, match="--space made-up"):
            embedding_workspace.import_dictionary(tmp_path / "out", space=space)
    imported_details = embedding_workspace.import_dictionary(tmp_path / "out", space="made-up").details
    assert (imported_details["r2"], imported_details["l0"]) == pytest.approx(
        (trained_details["r2"], trained_details["l0"]), abs=1e-4
    )


def test_import_without_threshold_calibrates_and_reports(embedding_workspace, tmp_path):
    rows = torch.randn(40, 16, generator=torch.Generator().manual_seed(0))
    weights = {"encoder.final_block.0.weight": rows, "encoder.final_block.0.bias": torch.zeros(40)}
    torch.save(weights | {"dictionary._weights": rows, "dictionary.multiplier": torch.tensor(0.0)}, tmp_path / "s.pt")
    outcome = embedding_workspace.import_dictionary(tmp_path / "s.pt", space="made-up", k=5)
    assert "calibrated to k = 5" in outcome.message and outcome.details["l0"] == pytest.approx(5, abs=1.5)


def test_whitening_with_fewer_images_than_dimensions_preserves_r2(tmp_path):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "e.npy", rng.normal(size=(120, 1000)) / np.arange(1, 1001) ** 0.7 @ ortho_group.rvs(1000, 1, 0))
    workspace = Workspace(tmp_path / "w")
    workspace.add(tmp_path / "e.npy", space="wide")
    whitened_outcome, unwhitened_outcome = workspace.train(), workspace.train(whitening=0)
    assert whitened_outcome.details["r2"] > unwhitened_outcome.details["r2"] - 0.1
    assert "describes unseen images poorly" in workspace.train(steps=1, init="random").message
