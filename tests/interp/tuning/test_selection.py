import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import sparse

from interp import Workspace
from interp.corpus.catalog import read_catalog
from interp.tuning.selection_scores import TargetScorer
from sae.errors import UserError


@settings(max_examples=30, deadline=None)
@given(st.integers(0, 2**32 - 1), st.floats(0.01, 100))
def test_score_is_mean_log_ratio_and_scale_invariant(seed, scale):
    rng = np.random.default_rng(seed)
    codes, target = rng.random((20, 8)) * (rng.random((20, 8)) < 0.4), rng.random(8) * (rng.random(8) < 0.7)
    codes[0], codes[1] = 0, 1

    def score_scaled_codes(factor):
        scorer = TargetScorer.from_profiles(factor * target, factor * codes.mean(axis=0), np.full(8, True))
        return scorer.weights, scorer.compute_scores(sparse.csr_array(factor * codes))

    weights, actual_scores = score_scaled_codes(1)
    assert actual_scores[0] == 0 and actual_scores[1] == pytest.approx(weights.mean(), abs=1e-5)
    np.testing.assert_allclose(score_scaled_codes(scale)[1], actual_scores, atol=1e-5)


@pytest.fixture(scope="module")
def clustered_workspace(tmp_path_factory):
    """Four clusters of precomputed embeddings. Half of the first is the target, and some rows are near-duplicates."""
    directory, rng = tmp_path_factory.mktemp("vectors"), np.random.default_rng(0)
    cluster = np.arange(800) % 4
    points = rng.normal(size=(4, 24))[cluster] + 0.3 * rng.normal(size=(800, 24))
    target, pool = points[:400][cluster[:400] == 0], points[400:]
    duplicates = np.concatenate([target[:30], pool[:120:4]])
    workspace = Workspace(directory / "workspace")
    for name, rows in {
        "target": target,
        "pool": pool,
        "copies": duplicates + 0.003 * rng.normal(size=duplicates.shape),
    }.items():
        np.save(directory / f"{name}.npy", rows.astype(np.float32))
        workspace.add(directory / f"{name}.npy", space="made up", group=name)
    workspace.train(steps=100, concepts=16, k=6)
    images = workspace.read().images
    ids = {name: group_rows.image_id.to_numpy() for name, group_rows in images.groupby("group")}
    original_by_duplicate = dict(zip(ids["copies"][30:], ids["pool"][:120:4], strict=True))
    return workspace, original_by_duplicate, set(ids["pool"][::4])


@pytest.mark.parametrize("block_size", [8192, 16])
def test_selection_returns_target_cluster_without_duplicates(clustered_workspace, monkeypatch, block_size):
    monkeypatch.setattr("interp.tuning.deduplication._MAX_BLOCK_SIZE", block_size)
    workspace, original_by_duplicate, expected_ids = clustered_workspace
    selection = workspace.selection("target", 100)
    assert {original_by_duplicate.get(image_id, image_id) for image_id in selection.image_id} == expected_ids
    assert selection.selection_score.is_monotonic_decreasing and selection.selection_rank.tolist() == list(
        range(1, 101)
    )
    assert workspace.selection("target", 7).image_id.tolist() == selection.image_id[:7].tolist()


def test_select_with_small_pool_returns_all_available_images(clustered_workspace, tmp_path):
    outcome = clustered_workspace[0].select("target", 500, tmp_path / "all.csv", among="copies")
    assert (outcome.details["selected"], outcome.details["passed_over"]["like_the_target"]) == (30, 30)
    assert "short of the 500 asked for" in outcome.message


def test_selection_with_bundled_target_ignores_pool_labels(workspace_copy, sample_directory, tiny_settings, tmp_path):
    workspace_copy.export_dictionary(tmp_path / "bundle")
    catalog = read_catalog(sample_directory / "catalog.csv")
    artist = catalog.group[catalog.kind == "artwork"].iloc[0]
    for path in catalog.path[catalog.group != artist]:
        (tmp_path / "pool" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(sample_directory / path, tmp_path / "pool" / path)
    other_workspace = Workspace(tmp_path / "elsewhere", encoder=tiny_settings["encoder"])
    other_workspace.import_dictionary(tmp_path / "bundle")
    other_workspace.add(tmp_path / "pool", group="pool")
    local_selection, imported_selection = workspace_copy.selection(artist, 20), other_workspace.selection(artist, 20)
    common_rows = local_selection.merge(imported_selection, on="image_id")
    assert set(imported_selection.kind) == {"unknown"} and len(common_rows) >= 15
    np.testing.assert_allclose(common_rows.selection_score_x, common_rows.selection_score_y, atol=0.02)


def test_select_skips_duplicates_and_blanks_and_catalog_round_trips(
    workspace_copy, sample_directory, tiny_settings, tmp_path, louvre
):
    catalog, extra_directory = read_catalog(sample_directory / "catalog.csv"), tmp_path / "more"
    extra_directory.mkdir()
    image = Image.open(sample_directory / catalog.path[catalog.kind == "photo"].iloc[0])
    image.resize((image.width * 2, image.height * 2)).save(extra_directory / "larger.jpg")
    shutil.copy(sample_directory / catalog.path[catalog.kind == "photo"].iloc[1], extra_directory)
    Image.new("RGB", (40, 40), "grey").save(extra_directory / "blank.png")
    for seed, name in enumerate(("=1+1.png", "packed.png")):
        Image.fromarray(np.random.default_rng(seed).integers(0, 255, (6, 6, 3), np.uint8)).resize((48, 48)).save(
            extra_directory / name
        )
    with zipfile.ZipFile(tmp_path / "more.zip", "w") as archive:
        archive.write(extra_directory / "packed.png", "inner/packed.png")
    (extra_directory / "packed.png").unlink()
    for source in (extra_directory, tmp_path / "more.zip"):
        workspace_copy.add(source, group="=more")
    output = tmp_path / "chosen.csv"
    exit_code, text, error = louvre(
        "select", "--like", "photo", "--among", "group==more", "-o", output, "-w", workspace_copy.path
    )
    assert exit_code == 0 and "2 of 4 images" in text, error
    written_catalog = pd.read_csv(output)
    assert set(written_catalog.group) == {"'=more"}
    new_workspace = Workspace(tmp_path / "again", encoder=tiny_settings["encoder"])
    new_workspace.add(output)
    images = new_workspace.read().images
    assert set(images.image_id) == set(written_catalog.image_id) and set(images.group) == {"=more"}


def test_select_overwrites_only_earlier_selection(clustered_workspace, tmp_path):
    workspace = clustered_workspace[0]
    for name in ("chosen.csv", "chosen.parquet"):
        assert [workspace.select("target", limit, tmp_path / name).details["selected"] for limit in (3, 2)] == [3, 2]
    (tmp_path / "catalog.csv").write_text("path,kind\na.png,photo\n")
    with pytest.raises(UserError, match="is not a recorded output"):
        workspace.select("target", 3, tmp_path / "catalog.csv")


@pytest.mark.parametrize(
    ("request_", "expected_message"),
    [
        ({"like": "tarjet"}, "Did you mean 'target'"),
        ({"like": "target", "top": 0}, "--top must be 1 or more"),
        ({"like": "unknown"}, "no images outside unknown"),
        ({"like": "target", "aesthetic_only": True}, "Only 0 concepts are labelled as aesthetic"),
    ],
)
def test_selection_with_invalid_request_raises(clustered_workspace, request_, expected_message):
    with pytest.raises(UserError, match=expected_message):
        clustered_workspace[0].selection(**request_)
