import numpy as np
import pandas as pd
import pytest

from interp.stats import profile_differences as compare


def build_profile(*rows):
    return pd.DataFrame(rows, columns=["concept", "mean", "presence"]).assign(n_images=10)


FIRST_PROFILE = build_profile((0, 2.0, 0.8), (1, 1.0, 0.5), (2, 9.0, 0.1), (3, 3.0, 0.9))
SECOND_PROFILE = build_profile((0, 1.8, 0.7), (1, 0.2, 0.2), (4, 1.0, 0.4))


def test_shared_concepts_require_similar_means():
    assert compare.find_shared_concepts(FIRST_PROFILE, SECOND_PROFILE).concept.tolist() == [0]


def test_distinct_concepts_sort_by_difference_and_require_two_images():
    assert compare.find_distinct_concepts(FIRST_PROFILE, SECOND_PROFILE).concept.tolist() == [3, 1]
    assert compare.find_distinct_concepts(SECOND_PROFILE, FIRST_PROFILE).concept.tolist() == [4]


def test_similarity_equals_cosine_over_union_of_concepts():
    assert compare.compute_similarity(FIRST_PROFILE, SECOND_PROFILE) == pytest.approx(3.8 / np.sqrt(95 * 4.28))


def test_top_deviations_rank_discoveries_first_and_omit_single_image_concepts():
    deviations = pd.DataFrame(
        {
            "concept": [0, 1, 2, 3, 4, 5],
            "effect": [0.5, 2.0, 9.0, 1.0, -0.7, -5.0],
            "ci_low": [0.1, np.nan, np.nan, -0.1, np.nan, np.nan],
            "q": [0.01, 0.4, np.nan, 0.3, 0.02, np.nan],
        }
    )
    assert compare.select_top_deviations(deviations, FIRST_PROFILE).concept.tolist() == [4, 0, 3, 1]


def test_group_ranking_with_single_image_activation_ranks_that_group_last():
    profiles = build_profile((0, 9.0, 0.1), (0, 1.0, 0.5), (0, 5.0, 0.5))
    profiles = profiles.assign(group=["once", "often", "often"], cohort=[None, None, "set"])
    assert compare.rank_groups_by_concept(profiles, 0).group.tolist() == ["often", "once"]
