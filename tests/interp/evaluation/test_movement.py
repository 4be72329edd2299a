import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steering import movement as module
from steering.movement import ArtistCentroids, compute_mean_interval, measure_movement


def make_null_shifts(rng, artist_count=8):
    """Return shifts with artist, style and interaction effects but no target advantage, equal across contents."""
    return (
        rng.normal(size=(1, 1, artist_count))
        + rng.normal(size=(artist_count, 1, 1))
        + rng.normal(size=(artist_count, 1, artist_count))
        + np.zeros((1, 3, 1))
    )


def test_movement_with_planted_advantage_recovers_it():
    shifts = 0.01 * make_null_shifts(np.random.default_rng(0)) + 0.2 * np.eye(8)[:, None]
    result = measure_movement(shifts)
    assert 0 < result.low < 0.2 < result.high < 0.25
    assert (result.artists_ahead, result.target_first) == (8, 1)
    assert result.p < 0.001


def test_movement_with_uniform_shift_has_nominal_error_rate(monkeypatch):
    monkeypatch.setattr(module, "PERMUTATION_COUNT", 199)
    rng = np.random.default_rng(0)
    results = [measure_movement(1 + make_null_shifts(rng)) for _ in range(400)]
    assert 0.02 < np.mean([result.p <= 0.05 for result in results]) < 0.08
    assert np.mean([result.low < 0 < result.high for result in results]) > 0.93


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(2, 6), st.integers(0, 1000))
def test_movement_with_identical_styles_has_no_advantage(artist_count, seed):
    result = measure_movement(
        np.tile(np.random.default_rng(seed).normal(size=(1, 3, artist_count)), (artist_count, 1, 1))
    )
    assert result.advantage == pytest.approx(0, abs=1e-12)
    assert result.p == 1


def test_movement_with_zero_shifts_ranks_no_target_first():
    result = measure_movement(np.zeros((3, 2, 3)))
    assert (result.target_first, result.artists_ahead) == (0, 0)


def test_recognition_excludes_query_work_from_its_centroid():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(5, 10, 300))
    assert ArtistCentroids(noise).compute_recognition_accuracy() < 0.4
    assert ArtistCentroids(noise + rng.normal(size=(5, 1, 300))).compute_recognition_accuracy() == 1


def test_mean_interval_uses_t_distribution():
    assert compute_mean_interval(np.array([1.0, 2, 3])) == pytest.approx((2, -0.4841, 4.4841), abs=1e-4)
