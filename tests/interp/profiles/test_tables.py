import subprocess
import sys
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from interp.profiles.tables import compute_profile_tables
from interp.stats.permutation import compute_permutation_p_values
from tests.support.audit_workspace import compute_references

COLUMNS = ["image_id", "kind", "group", "prompt_set", "prompt_id", "prompt"]


def compute_tables(records, codes, shard_size=1000):
    """Return the profiles and deviations of `records`. Row i of `codes` is image "i"."""
    image_ids, codes = np.arange(len(codes)).astype(str), sparse.csr_array(np.asarray(codes, np.float32))
    shards = (
        (image_ids[start : start + shard_size], codes[start : start + shard_size])
        for start in range(0, len(image_ids), shard_size)
    )
    return compute_profile_tables(records, shards, codes.shape[1], 0.6, 5.0)


def build_records(*rows):
    return pd.DataFrame([dict(zip(COLUMNS, row, strict=False)) for row in rows], columns=COLUMNS)


def build_design(seed_counts):
    """Return records with `seed_counts[g][p]` images of generator g on prompt p."""
    cells = [
        (generator_index, prompt_index)
        for (generator_index, prompt_index), seed_count in np.ndenumerate(seed_counts)
        for _ in range(seed_count)
    ]
    return build_records(
        *[
            (str(index), "generated", f"g{generator_index:02}", None, str(prompt_index))
            for index, (generator_index, prompt_index) in enumerate(cells)
        ]
    )


def draw_null_codes(records, concept_count, rng):
    """Sparse, skewed codes that depend on the prompt and not on the generator."""
    prompt = records["prompt_id"].astype(int).to_numpy()
    rate = rng.beta(0.4, 2.5, (prompt.max() + 1, concept_count))[prompt]
    return (rng.random(rate.shape) < rate) * rng.lognormal(0, 0.8, rate.shape)


def pivot_to_matrix(rows, column):
    return rows.pivot(index="group", columns="concept", values=column).to_numpy()


@pytest.mark.parametrize("shard_size", [1, 2, 100])
def test_profiles_count_each_image_once_per_group(shard_size):
    records = build_records(
        *[(index, "artwork", "a") for index in "0012"], ("2", "photo", "a"), ("9", "photo", "a"), ("1", "unknown")
    )
    profiles, deviations = compute_tables(
        records, [[2, 0], [4, 3], [0, 0], [7, 7]], shard_size
    )  # no record of 3, no codes of 9
    assert profiles["kind"].tolist() == ["artwork", "artwork", "unknown", "unknown"]
    expected = [[0, 2, 2 / 3, 15, 3], [1, 1, 1 / 3, 0, 3], [0, 4, 1, 20, 1], [1, 3, 1, 15, 1]]
    np.testing.assert_allclose(profiles[["concept", "mean", "presence", "style_weight", "n_images"]], expected)
    assert profiles["cohort"].isna().all()
    assert deviations.empty


def test_profile_tables_without_records_are_empty():
    profiles, deviations = compute_profile_tables(build_records(), [], 4, 0.6, 5.0)
    assert list(deviations) == ["cohort", "group", "concept", "z", "effect", "ci_low", "ci_high", "p", "q", "q_covers"]
    assert profiles.empty and deviations.empty


def test_cohort_profile_averages_seeds_per_prompt():
    profiles, _ = compute_tables(build_design([[3, 1], [1, 1]]), [[4], [4], [4], [0], [1], [1]])
    first_profiles = profiles[profiles["group"] == "g00"].fillna({"cohort": "all"}).set_index("cohort")
    np.testing.assert_allclose(first_profiles.loc[["all", "default"], ["mean", "presence"]], [[3, 0.75], [2, 0.5]])


def test_cohorts_match_prompts_by_id_then_text_within_set():
    records = build_records(
        ("0", "generated", "a", "one", "7", "boots"),
        ("1", "generated", "b", "one", "7", "boots, reworded"),
        ("2", "generated", "c", "one", None, "boots"),
        ("3", "generated", "d", "one"),
        ("4", "generated", "a", None, None, "hat"),
        ("5", "generated", "e", None, None, "hat"),
        ("6", "generated", "f", "alone", "7", "boots"),
        ("7", "photo", "g", "one", "7", "boots"),
    )
    deviations = compute_tables(records, np.ones((8, 1)))[1]
    assert deviations.groupby("cohort")["group"].agg(list).to_dict() == {"default": ["a", "e"], "one": ["a", "b", "c"]}


def test_deviations_with_incomplete_generator_are_unbiased():
    records = build_design([[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]])
    profiles, deviations = compute_tables(records, 1 + records[["prompt_id"]].astype(int).to_numpy())
    cohort_profiles = profiles.dropna(subset="cohort")
    assert cohort_profiles.set_index("group")["n_images"].to_dict() == {"g00": 4, "g01": 4, "g02": 2}
    np.testing.assert_allclose(deviations[["z", "effect"]], 0, atol=1e-12)


def test_z_with_complete_data_equals_standard_score():
    records = build_design(np.full((5, 12), 2))
    codes = draw_null_codes(records, 6, np.random.default_rng(0))
    expected = stats.zscore(codes.reshape(5, 24, 6).mean(axis=1))
    np.testing.assert_allclose(
        pivot_to_matrix(compute_tables(records, codes, shard_size=7)[1], "z"), expected, atol=1e-5
    )


def test_interval_equals_paired_t_and_requires_five_active_prompts():
    codes = np.random.default_rng(0).lognormal(size=(3, 8))
    codes[0, 5:] = codes[1, 4:] = 0
    codes[0] *= 10
    deviations = compute_tables(build_design(np.ones((3, 8), int)), codes.reshape(-1, 1))[1]
    interval = stats.ttest_rel(codes[0], codes[1:].mean(axis=0)).confidence_interval()
    np.testing.assert_allclose(deviations.loc[0, ["ci_low", "ci_high"]].astype(float), interval, rtol=1e-5)
    assert deviations["ci_low"].isna().tolist() == [False, True, False]


@pytest.mark.parametrize("missing_cells", [[], [(0, 0), (1, 3), (0, 5)]])
def test_p_values_match_enumeration(missing_cells):
    rng = np.random.default_rng(1)
    values = rng.lognormal(size=(4, 7)) * (rng.random((4, 7)) < 0.7) + [[2], [0], [0], [0]]
    for cell in missing_cells:
        values[cell] = np.nan
    generator, prompt = np.nonzero(~np.isnan(values))
    p_values = compute_permutation_p_values(sparse.csr_array(values[generator, prompt][:, None]), generator, prompt)[
        :, 0
    ]

    generator_counts = (~np.isnan(values)).sum(axis=0)
    differences = values - (np.nansum(values, axis=0) - values) / (generator_counts - 1)
    for generator_differences, p_value in zip(differences, p_values, strict=True):
        sums = reduce(
            np.add.outer, [column[~np.isnan(column)] for column in differences.T[~np.isnan(generator_differences)]]
        )
        tails = (
            (sums <= np.nansum(generator_differences) + 1e-9).mean(),
            (sums >= np.nansum(generator_differences) - 1e-9).mean(),
        )
        assert p_value == pytest.approx(min(1, 2 * min(tails)), rel=0.05)


def test_q_values_adjust_over_supported_concepts_only():
    codes = np.zeros((3, 12, 4))
    codes[0, :, 0] = 1
    codes[0, :9, 1] = 1  # 9 cells
    codes[:, :4, 2] = 1  # 4 prompts
    codes[:2, :5, 3] = 1  # just enough of both
    q_values = pivot_to_matrix(compute_tables(build_design(np.ones((3, 12), int)), codes.reshape(-1, 4))[1], "q")
    assert np.isnan(q_values).tolist() == [[False, True, True, False]] * 3
    assert q_values[0, 0] == pytest.approx(6 * 2 / 3**12, rel=1e-6)


@pytest.mark.parametrize("layout", ["complete", "gaps", "uneven seeds"])
def test_null_audits_have_at_most_five_percent_false_discoveries(layout):
    rng = np.random.default_rng(0)
    seed_counts = (rng.random((8, 23)) < (0.8 if layout == "gaps" else 1)).astype(int)
    seed_counts[1:] *= 6 if layout == "uneven seeds" else 1
    # Each audit is a prompt set of its own, so one call runs them all, and gives each a hundredth of the error rate.
    records = pd.concat(
        [build_design(seed_counts).assign(prompt_set=str(audit)) for audit in range(100)], ignore_index=True
    )
    codes = np.vstack([draw_null_codes(records[: seed_counts.sum()], 25, rng) for _ in range(100)])
    deviations = compute_tables(records.assign(image_id=records.index.astype(str)), codes, shard_size=50_000)[1]
    assert deviations["q"].notna().mean() > 0.8
    per_audit_q_values = deviations.dropna(subset="p").groupby("cohort")["p"].transform(stats.false_discovery_control)
    assert (per_audit_q_values.groupby(deviations["cohort"]).min() < 0.05).sum() <= 5
    np.testing.assert_allclose(deviations["q"].dropna(), np.minimum(100 * per_audit_q_values, 1))


def test_seed_subsampling_is_independent_of_id_order():
    records = build_design([[1] * 60, [2] * 60])
    codes = np.r_[np.arange(60) % 2, np.tile([1, 0], 60)][:, None]  # equal means, but the first of two is always active
    assert compute_tables(records, codes)[1]["q"].min() > 0.05


def test_concept_injected_in_half_of_prompts_has_lowest_q():
    records = build_design(np.ones((20, 23), int))
    codes = draw_null_codes(records, 50, np.random.default_rng(0))
    codes[:12, 7] += 3
    top_row = compute_tables(records, codes)[1].nsmallest(1, "q").iloc[0]
    assert (top_row["group"], top_row["concept"]) == ("g00", 7)
    assert top_row["q"] < 0.01 and top_row["ci_low"] > 0


def test_references_are_image_means_excluding_compared_group():
    groups = [("artwork", "a")] + [("artwork", "b")] * 2 + [("artwork", "c")] * 5 + [("photo", "p"), ("generated", "g")]
    codes = np.random.default_rng(0).lognormal(size=(10, 5))
    profiles = compute_tables(build_records(*[(str(index), *group) for index, group in enumerate(groups)]), codes)[0]
    similarities = compute_references(profiles).set_index("group")

    def compute_cosine(vector, reference):
        mean = reference.mean(axis=0)
        return vector @ mean / np.linalg.norm(vector) / np.linalg.norm(mean)

    assert similarities.loc["a", "artwork"] == pytest.approx(compute_cosine(codes[0], codes[1:8]))
    assert similarities.loc["g", "margin"] == pytest.approx(
        compute_cosine(codes[9], codes[8:9]) - compute_cosine(codes[9], codes[:8])
    )
    assert similarities.loc["p", ["artwork", "photo", "margin"]].isna().tolist() == [False, True, True]


def test_profile_tables_do_not_import_torch():
    script = "import sys, interp.profiles.tables, interp.stats.reference_similarity; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
