import numpy as np
import pytest

from sae.errors import UserError
from steering.profiles import compute_style_weights


def test_style_weights_above_min_presence_equal_scaled_active_mean():
    codes = np.array([[1, 9, 0, 2], [2, 9, 0, 2], [3, 0, 0, 2], [0, 0, 0, 2], [0, 0, 0, 2]])
    mean, presence = codes.mean(axis=0), (codes > 0).mean(axis=0)
    np.testing.assert_allclose(compute_style_weights(mean, presence), [10, 0, 0, 10])
    np.testing.assert_allclose(compute_style_weights(mean, presence, min_presence=0, strength=1), [2, 9, 0, 2])


def test_style_weights_at_min_presence_tolerate_rounding():
    assert compute_style_weights(np.array([0.8]), np.array([sum([0.1] * 8)]), min_presence=0.8) == pytest.approx(5)


def test_style_weights_with_percentage_raises():
    with pytest.raises(UserError, match="from 0 to 1, not 60"):
        compute_style_weights(np.ones(1), np.ones(1), min_presence=60)
