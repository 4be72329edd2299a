from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

from sae import metrics
from sae.dictionary import Dictionary
from sae.ops.vectors import normalize_rows
from sae.space import Space


@pytest.fixture(params=range(3))
def dictionary_and_embeddings(request):
    rng = np.random.default_rng(request.param)
    encoder, decoder, embeddings = (rng.normal(size=(row_count, 6)).astype(np.float32) for row_count in (10, 10, 30))
    embeddings += np.arange(6, dtype=np.float32)
    mean = embeddings.mean(axis=0)
    dictionary = Dictionary(Space("x", 6), encoder, -encoder @ mean, decoder, mean, np.ones(10, np.float32))
    return dictionary.with_unit_rows(), embeddings


def test_fit_metrics_with_mean_predictor_give_zero_r2(dictionary_and_embeddings):
    dictionary, embeddings = dictionary_and_embeddings
    inactive_dictionary = replace(dictionary, threshold=dictionary.threshold + 1e3)
    fit_metrics = metrics.compute_fit_metrics(inactive_dictionary, embeddings)
    assert (fit_metrics["r2"], fit_metrics["l0"]) == pytest.approx((0, 0), abs=1e-5)
    assert fit_metrics["r2_scalar_mean"] == pytest.approx(
        1 - embeddings.var(axis=0).mean() / embeddings.var(), abs=1e-5
    )
    assert metrics.compute_usage_metrics(inactive_dictionary, [embeddings])["dead_share"] == 1


def test_monosemanticity_in_any_batching_equals_sum_over_pairs(dictionary_and_embeddings):
    dictionary, embeddings = dictionary_and_embeddings
    codes, unit_embeddings = dictionary.encode(embeddings).toarray(), embeddings - embeddings.mean(axis=0)
    unit_embeddings /= np.linalg.norm(unit_embeddings, axis=1, keepdims=True)
    first_indices, second_indices = np.array(list(permutations(range(30), 2))).T
    weights = codes[first_indices] * codes[second_indices]
    weights = weights[:, weights.any(axis=0)]
    expected = (
        (unit_embeddings[first_indices] * unit_embeddings[second_indices]).sum(axis=1) @ weights / weights.sum(axis=0)
    ).mean()
    for blocks in ([embeddings], np.array_split(embeddings, 7)):
        usage_metrics = metrics.compute_usage_metrics(dictionary, blocks)
        assert (usage_metrics["monosemanticity"], usage_metrics["dead_window"]) == pytest.approx(
            (expected, 30), abs=1e-4
        )
        assert sum(usage_metrics["firing_rate_histogram"]) == codes.any(axis=0).sum()


def test_stable_rank_equals_norm_ratio(dictionary_and_embeddings):
    decoder = dictionary_and_embeddings[0].decoder
    expected = (np.linalg.norm(decoder) / np.linalg.norm(decoder, 2)) ** 2
    assert metrics.compute_stable_rank(decoder) == pytest.approx(expected, rel=1e-4)


def test_duplicate_fraction_with_small_tiles_finds_duplicates(monkeypatch):
    monkeypatch.setattr(metrics, "_TILE_ROWS", 3)
    assert metrics.compute_duplicate_fraction(np.eye(8, dtype=np.float32)[[0, 1, 2, 3, 4, 5, 6, 1]]) == 0.25


def test_agreement_with_reordered_concepts_is_complete(dictionary_and_embeddings):
    dictionary = dictionary_and_embeddings[0]
    assert (
        metrics.compute_agreement(dictionary, replace(dictionary, decoder=dictionary.decoder[::-1]))["share_above_0.9"]
        == 1
    )
    assert (
        metrics.compute_agreement(dictionary, replace(dictionary, decoder=-dictionary.decoder))["share_above_0.9"] < 0.5
    )


def test_dictionary_id_is_preserved_by_save_and_depends_on_threshold_and_space(dictionary_and_embeddings, tmp_path):
    dictionary = dictionary_and_embeddings[0]
    dictionary.save(tmp_path / "d.safetensors")
    assert Dictionary.load(tmp_path / "d.safetensors").id == dictionary.id
    assert replace(dictionary, threshold=2 * dictionary.threshold).id != dictionary.id
    assert replace(dictionary, space=Space("y", 6)).id != dictionary.id


def test_agreement_with_small_tiles_matches_dense_cosines(dictionary_and_embeddings, monkeypatch):
    dictionary = dictionary_and_embeddings[0]
    other_dictionary = replace(dictionary, decoder=np.roll(dictionary.decoder, 1, axis=1)[:-3])
    cosines = normalize_rows(dictionary.decoder) @ normalize_rows(other_dictionary.decoder).T
    monkeypatch.setattr(metrics, "_TILE_ROWS", 3)
    expected = (cosines.max(0).mean() + cosines.max(1).mean()) / 2
    assert metrics.compute_agreement(dictionary, other_dictionary)["mean_cosine"] == pytest.approx(expected, abs=1e-6)
    assert metrics.compute_duplicate_fraction(np.eye(8, dtype=np.float32)[[0, 1, 2, 3, 4, 5, 6, 1]]) == 0.25
