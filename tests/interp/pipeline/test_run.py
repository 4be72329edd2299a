import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from interp import Workspace
from interp.progress import Progress
from interp.workspace.labels import Label, LabelEntry
from sae.errors import UserError


def export_table(workspace, table, tmp_path):
    workspace.export(table, tmp_path / f"{table}.parquet")
    return pd.read_parquet(tmp_path / f"{table}.parquet")


def get_modification_times(workspace):
    files = (path for path in workspace.path.glob("*/**/*.*") if path.is_file())
    return {path: path.stat().st_mtime_ns for path in files if path.parent.name != "records"}


@pytest.fixture
def dense_codes(finished_workspace, tmp_path):
    """Image ids, embeddings and codes, the last computed from the stored weights alone."""
    table, dictionary = export_table(finished_workspace, "embeddings", tmp_path), finished_workspace.dictionary()
    embeddings = np.stack(table.embedding)
    preactivations = embeddings.astype(np.float64) @ dictionary.encoder.T + dictionary.encoder_bias
    return table.image_id.to_numpy(), embeddings, preactivations * (preactivations > dictionary.threshold)


def test_exported_codes_match_stored_weights(finished_workspace, dense_codes, tmp_path):
    image_ids, _, codes = dense_codes
    table = export_table(finished_workspace, "codes", tmp_path).pivot(
        index="image_id", columns="concept", values="activation"
    )
    np.testing.assert_allclose(table.reindex(image_ids, columns=range(32)).fillna(0), codes, atol=1e-4)


def test_exemplars_and_statistics_match_brute_force(finished_workspace, dense_codes):
    image_ids, _, codes = dense_codes
    reader = finished_workspace.read()
    for concept, column in enumerate(codes.T):
        top_indices = np.argsort(-column)[: min(48, (column > 0).sum())]
        matches = reader.exemplars[reader.exemplars.concept == concept]
        assert matches.image_id.tolist() == image_ids[top_indices].tolist()
        assert matches["rank"].tolist() == list(range(1, len(top_indices) + 1))
        assert reader.get_histogram(concept).n_images.sum() == (column > 0).sum()
    np.testing.assert_allclose(reader.concepts.mean_activation, codes.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(reader.concepts.max_activation, codes.max(axis=0), atol=1e-4)


def test_image_search_by_image_concept_and_profile_matches_brute_force(finished_workspace, dense_codes):
    image_ids, embeddings, _ = dense_codes
    nearest_indices = np.argsort(np.linalg.norm(embeddings - embeddings[5], axis=1))[:6]
    assert finished_workspace.similar_images(image_ids[5], 6).image_id.tolist() == image_ids[nearest_indices].tolist()
    preactivations = finished_workspace.dictionary().compute_preactivations(embeddings)
    for direction, scores in [
        (3, preactivations[:, 3]),
        ({3: 2.0, 7: -1.0}, 2 * preactivations[:, 3] - preactivations[:, 7]),
    ]:
        matches = finished_workspace.images_along(direction, 6)
        assert matches.image_id.tolist() == image_ids[np.argsort(-scores)[:6]].tolist()
        np.testing.assert_allclose(matches.score, np.sort(scores)[::-1][:6], atol=1e-3)


def test_profiles_equal_mean_codes_of_group(finished_workspace, dense_codes):
    image_ids, _, codes = dense_codes
    reader = finished_workspace.read()
    group = reader.images.group[reader.images.kind == "artwork"].iloc[0]
    group_codes = codes[np.isin(image_ids, reader.images.image_id[reader.images.group == group])]
    profile = reader.profiles[reader.profiles.group == group].set_index("concept").reindex(range(32))
    np.testing.assert_allclose(profile["mean"].fillna(0), group_codes.mean(axis=0), atol=1e-4)
    weights = (
        5
        * group_codes.sum(axis=0)
        / np.maximum((group_codes > 0).sum(axis=0), 1)
        * ((group_codes > 0).mean(axis=0) >= 0.6)
    )
    np.testing.assert_allclose(profile.style_weight.fillna(0), weights, atol=1e-3)


def test_run_renders_and_labels_top_concepts(finished_workspace):
    concepts = finished_workspace.read().concepts.sort_values("mean_activation", ascending=False)
    assert concepts.label.notna().tolist() == concepts.prototype.notna().tolist() == [True] * 8 + [False] * 24
    assert concepts.aesthetic.isna().sum() == 24
    assert Image.open(finished_workspace.path / concepts.prototype.iloc[0]).format == "WEBP"


def test_second_run_writes_nothing_and_loads_no_model(workspace_copy, sample_directory, labellers, monkeypatch):
    monkeypatch.setattr("sae.encoders.PretrainedEncoder", None)
    original_times = get_modification_times(workspace_copy)
    workspace_copy.run(sample_directory, top=8)
    assert get_modification_times(workspace_copy) == original_times and not labellers
    assert workspace_copy.status().next == "louvre serve"


def test_label_with_larger_top_continues_and_redo_replaces(workspace_copy, labellers):
    assert workspace_copy.render(10).details["rendered"] == 2
    assert workspace_copy.label(10).details["labelled"] == 2
    assert all(item.prototype and 1 <= len(item.exemplars) <= 12 for item in labellers[0].received_evidence)
    assert workspace_copy.label(3, redo=True).details == {"labels": 10, "labelled": 3, "unclear": 0}


def test_run_keeps_labels_of_other_labeller(workspace_copy, labellers):
    workspace_copy.label(10, model="other")
    workspace_copy.run(top=10)
    assert set(workspace_copy.read().concepts.label_source.dropna()) == {"local:other"}


def test_run_with_new_images_keeps_dictionary_and_labels_and_warns_of_poor_fit(workspace_copy, tmp_path, labellers):
    (tmp_path / "neon").mkdir()
    for seed in range(8):
        tile = 255 * np.random.default_rng(seed).integers(0, 2, (7, 7, 3), dtype=np.uint8)
        Image.fromarray(np.tile(tile, (4, 4, 1))).save(tmp_path / f"neon/{seed}.png")
    dictionary, labels = workspace_copy.status().dictionary, workspace_copy.read().concepts.label
    assert not workspace_copy.status().warnings
    workspace_copy.add(tmp_path / "neon")
    assert [workspace_copy.status().get_stage_state(stage) for stage in ("index", "profile")] == ["stale", "stale"]
    outcomes = {outcome.stage: outcome for outcome in workspace_copy.run(top=0)}
    assert outcomes["index"].details["encoded"] == 8 and "`louvre train`" in outcomes["index"].message
    assert workspace_copy.status().dictionary == dictionary and workspace_copy.read().concepts.label.equals(labels)
    assert "neon" in set(workspace_copy.read().profiles.group)
    workspace_copy.remove(tmp_path / "neon")
    assert (
        "neon" not in set(export_table(workspace_copy, "profiles", tmp_path).group)
        and not workspace_copy.status().warnings
    )


def test_duplicate_labels_keep_display_names_when_importance_changes(workspace_copy):
    dictionary_store = workspace_copy._create_context().get_dictionary_store()
    labels = [Label(concept, "gloss", "reflection", "finish", True, (f"term {concept}",), 1) for concept in range(32)]
    dictionary_store.label_store.add_entries(LabelEntry(label, "local:x", []) for label in labels)
    names = workspace_copy.read().concepts.label
    statistics = dictionary_store.statistics.read()
    dictionary_store.statistics.write(statistics.assign(mean_activation=1 / statistics.mean_activation))
    assert names.is_unique and workspace_copy.read().concepts.label.equals(names)


def test_run_with_missing_model_fails_only_its_stage(workspace_copy, tmp_path):
    (tmp_path / "no-model").mkdir()
    outcomes = Workspace(workspace_copy.path, label={"model": str(tmp_path / "no-model")}).run(top=9)
    assert [outcome.stage for outcome in outcomes if outcome.state == "failed"] == ["label"]
    assert workspace_copy.read().concepts.prototype.count() == 9
    assert workspace_copy.status().get_stage_state("label") == "stale"


def test_run_with_too_few_images_raises_and_keeps_embeddings(sample_directory, tiny_settings, tmp_path):
    workspace = Workspace(tmp_path / "w", **tiny_settings)
    with pytest.raises(UserError, match=r"a dictionary needs .* Add more images"):
        workspace.run(next(sample_directory.glob("synthetic-*")))
    assert workspace.status().images == 12


def test_run_prints_estimate_before_first_task(sample_directory, tmp_path, monkeypatch):
    class StopRunError(Exception):
        pass

    class RecordingProgress(Progress):
        def say(self, text):
            messages.append(text)

        def task(self, name, total):
            raise StopRunError

    messages = []
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty-cache"))
    with pytest.raises(StopRunError):
        Workspace(tmp_path / "w", progress=RecordingProgress()).run(sample_directory)
    assert "facebook/dinov2-small (90 MB)" in messages[0] and "SmolVLM" in messages[0]
    assert (
        f"embed up to {len(list(sample_directory.glob('*/*.webp')))} images" in messages[1] and "minute" in messages[1]
    )


def test_run_in_moved_workspace_needs_no_source_files(tmp_path, sample_directory, tiny_settings):
    source = shutil.copytree(sample_directory, tmp_path / "source")
    Workspace(tmp_path / "old", **tiny_settings).run(source, top=0)
    shutil.rmtree(source)
    moved_workspace = Workspace((tmp_path / "old").rename(tmp_path / "new"))
    moved_workspace.run(top=0)
    reader = moved_workspace.read()
    assert reader.read_thumbnail(reader.exemplars.image_id[0]).startswith(b"RIFF")
