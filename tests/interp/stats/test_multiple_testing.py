import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from interp.stats.multiple_testing import compute_q_values


@given(st.lists(st.floats(0, 1) | st.sampled_from([np.nan, 0.05])), st.floats(0.01, 1))
def test_compute_q_values_equals_scipy_exactly(p_values, alpha_fraction):
    expected = np.array(p_values, np.float64)
    is_tested = ~np.isnan(expected)
    expected[is_tested] = np.minimum(stats.false_discovery_control(expected[is_tested]) / alpha_fraction, 1)
    np.testing.assert_array_equal(compute_q_values(np.array(p_values), alpha_fraction), expected)
