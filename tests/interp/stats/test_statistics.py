"""The audit's statistics on simulated codes. benchmarks/audit_statistics.py has the full versions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

from benchmarks import audit_simulation as sim
from interp.audit import reference_comparison
from interp.audit.analysis import AuditAnalysis
from interp.audit.findings import describe_findings
from interp.stats import drift
from interp.stats.cells import InsufficientDataError
from interp.stats.classifier import evaluate_classifiers
from interp.stats.convergence import compare_family_pairs, summarize_convergence
from interp.stats.deviations import compute_deviations, compute_effects, compute_profile_table
from interp.stats.distances import compute_distance_p_value, estimate_distance
from interp.stats.multiple_testing import apply_fdr_control
from interp.stats.permutation import compute_cell_scores, compute_permutation_p_values
from interp.stats.power import estimate_detectable_shift
from interp.stats.shifts import iterate_successive_releases
from interp.stats.stability import compute_stability

SINGLE_DISCOVERY_THRESHOLD = 0.025 / (26 * 800)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def build_grid_records(generator_count, prompt_count, seeds=1, **options):
    return sim.build_records(np.full((generator_count, prompt_count), seeds), **options)


def run_analysis(records, codes):
    analysis = AuditAnalysis(sim.build_audit_data(records, codes))
    analysis.run_tests()
    return analysis.build_tables(), [note.text for note in analysis.notes]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(2, 6), st.integers(65, 1500), st.floats(0.03, 0.9), st.integers(0, 99))
def test_p_values_with_many_prompts_match_binomial(generator_count, prompt_count, bias, seed):
    rng = np.random.default_rng(seed)
    winner = np.where(rng.random(prompt_count) < bias / 8, 0, rng.integers(generator_count, size=prompt_count))
    generator, prompt = np.divmod(np.arange(generator_count * prompt_count), prompt_count)
    p_values = compute_permutation_p_values(
        sparse.csr_array(1.0 * (winner[prompt] == generator)[:, None]), generator, prompt
    )[:, 0]
    null_distribution, win_counts = (
        stats.binom(prompt_count, 1 / generator_count),
        np.bincount(winner, minlength=generator_count),
    )
    np.testing.assert_allclose(
        p_values,
        np.clip(2 * np.minimum(null_distribution.cdf(win_counts), null_distribution.sf(win_counts - 1)), 1e-12, 1),
        atol=1e-11,
    )


def test_p_values_with_missing_cells_match_monte_carlo(rng):
    values = np.where(rng.random((5, 300)) < 0.9, rng.lognormal(size=(5, 300)) * (rng.random((5, 300)) < 0.3), np.nan)
    generator, prompt = np.nonzero(~np.isnan(values))
    p_values = compute_permutation_p_values(sparse.csr_array(values[generator, prompt][:, None]), generator, prompt)[
        :, 0
    ]
    generator_counts = (~np.isnan(values)).sum(axis=0)
    differences = values - (np.nansum(values, axis=0) - values) / (generator_counts - 1)
    draws = np.sort(differences, axis=0)[rng.integers(generator_counts, size=(10_000, 300)), np.arange(300)]
    lower_tails = np.array(
        [
            (draws[:, ~np.isnan(generator_differences)].sum(axis=1) <= np.nansum(generator_differences)).mean()
            for generator_differences in differences
        ]
    )
    np.testing.assert_allclose(p_values, 2 * np.minimum(lower_tails, 1 - lower_tails), atol=0.04)


def test_audit_of_identical_generators_rarely_has_discoveries(rng):
    uneven_seed_counts = rng.integers(1, 4, (3, 23)) * (rng.random((3, 23)) < 0.85)
    cohorts = [build_grid_records(4, 23, releases=2), sim.build_records(uneven_seed_counts, "uneven", releases=1)]
    has_false_discovery = [
        any(sim.run_null_audit(cohorts, sim.sample_rates(0.3, 12, rng), rng).values()) for _ in range(30)
    ]
    assert sum(has_false_discovery) <= 3


def test_fdr_control_adjusts_each_cohort_separately():
    table = pd.DataFrame({"cohort": ["real"] * 100 + ["empty"] * 100, "p": [1e-9] * 100 + [0.002] + [0.5] * 99})
    apply_fdr_control({"deviations": table})
    assert table.groupby("cohort")["discovery"].sum().to_dict() == {"empty": 0, "real": 100}


def test_fdr_control_fractions_sum_to_one():
    tables = {name: pd.DataFrame({"cohort": ["a", "b"], "p": 0.001}) for name in ("deviations", "drift", "categories")}
    apply_fdr_control(tables)
    assert sum((table["p"] / table["q"]).sum() for table in tables.values()) == pytest.approx(1)


def test_shift_q_value_is_at_least_that_of_its_pair():
    releases = pd.DataFrame({"cohort": "c", "a": ["1", "2"], "b": ["2", "3"], "p": [1e-4, 0.3]})
    shifts = releases.assign(p=0.01)
    apply_fdr_control({"releases": releases, "shifts": shifts})
    np.testing.assert_allclose(shifts["q"], [0.02, 0.3])


@pytest.mark.parametrize("generators_differ", [False, True])
@pytest.mark.parametrize(("prompt_count", "rates"), [(23, np.full(400, sim.DENSE_RATE)), (500, np.full(60, 0.03))])
def test_intervals_cover_92_to_99_percent(rng, prompt_count, rates, generators_differ):
    assert (
        0.92
        <= sim.check_coverage(np.ones((26, prompt_count), int), rates, rng, differ=generators_differ).mean()
        <= 0.99
    )


def test_profile_intervals_cover_true_mean(rng):
    records = build_grid_records(10, 50)
    table = compute_profile_table(sim.as_cohort(records, sim.sample_codes(records, np.full(200, 0.3), rng))).dropna(
        subset="ci_low"
    )
    assert (
        0.92
        <= (table["ci_low"].le(0.3 * sim.MEAN_ACTIVATION) & table["ci_high"].ge(0.3 * sim.MEAN_ACTIVATION)).mean()
        <= 0.99
    )


def test_cell_scores_are_equivariant_to_within_prompt_permutation(rng):
    prompt = rng.integers(9, size=60)
    cells = rng.lognormal(size=(60, 5)) * (rng.random((60, 5)) < [0, 0.1, 0.3, 0.6, 1])
    permutation = np.argsort(prompt + rng.random(60))[np.argsort(prompt, kind="stable").argsort()]
    original_scores, permuted_scores = (
        compute_cell_scores(sparse.csr_array(values), prompt).toarray() for values in (cells, cells[permutation])
    )
    np.testing.assert_allclose(permuted_scores, original_scores[permutation])


@pytest.mark.parametrize("rate", [sim.SPARSE_RATE, 0.03, 0.1])
def test_concept_injected_in_half_of_23_prompts_is_detected(rng, rate):
    records = build_grid_records(26, 23)
    cohort = sim.as_cohort(records, sim.sample_codes(records, np.full(150, rate), rng))
    assert (
        sim.compute_planted_p_values(cohort, [sim.sample_strengths(rng)] * 150, rng) < SINGLE_DISCOVERY_THRESHOLD
    ).mean() >= 0.85


def test_detectable_shift_is_detected_and_half_of_it_is_not(rng):
    records = build_grid_records(26, 23)
    cohort = sim.as_cohort(records, sim.sample_codes(records, np.full(150, 0.2), rng))
    fraction, strengths = (
        estimate_detectable_shift(cohort, SINGLE_DISCOVERY_THRESHOLD, 0)[1],
        [sim.sample_strengths(rng)] * 150,
    )
    assert (sim.compute_planted_p_values(cohort, strengths, rng, fraction) < SINGLE_DISCOVERY_THRESHOLD).mean() >= 0.7
    assert (
        sim.compute_planted_p_values(cohort, strengths, rng, fraction / 2) < SINGLE_DISCOVERY_THRESHOLD
    ).mean() < 0.3


def test_detectable_shift_with_unreachable_threshold_is_nan(rng):
    cohort = sim.as_cohort(build_grid_records(3, 8), rng.lognormal(size=(24, 5)))
    assert np.isnan(estimate_detectable_shift(cohort, 1e-4, 0)).all()  # 2 / 3⁸ is more


def test_deviation_with_opposite_score_and_effect_has_p_of_one():
    codes = np.zeros((4, 40))
    codes[0], codes[1, 0] = 1, 500  # always active in the first generator, but with a lower mean than the rest
    first_row = compute_deviations(sim.as_cohort(build_grid_records(4, 40), codes.reshape(-1, 1))).iloc[0]
    assert first_row["effect"] < 0 and first_row["p"] == 1


def test_concept_in_single_image_has_max_z_and_no_rank(rng):
    records = build_grid_records(6, 23, releases=1)
    codes = sim.sample_codes(records, np.full(8, 0.3), rng)
    codes[:, 0] = np.arange(len(codes)) == 0
    table = run_analysis(records, 100 * codes)[0]["deviations"].set_index("concept")
    assert table["z"].max() == table.loc[0, "z"].max() == pytest.approx(5**0.5)
    assert table.loc[0, "rank"].isna().all() and table.loc[0, "z_family"].max() < 1


def test_unpaired_intervals_equal_welch_intervals(rng, monkeypatch):
    monkeypatch.setattr("interp.stats.deviations._VARIANCE_POOLING_FRACTION", 0)
    records = sim.build_records((np.arange(60) < np.array([[20], [60]])).astype(int), paired=False)
    codes = rng.lognormal(size=(80, 1))
    effect_row = compute_effects(sim.as_cohort(records, codes)).iloc[0]
    expected = stats.ttest_ind(codes[:20, 0], codes[20:, 0], equal_var=False).confidence_interval()
    np.testing.assert_allclose(effect_row[["ci_low", "ci_high"]].astype(float), expected)


def test_unpaired_intervals_with_unequal_groups_keep_coverage(rng):
    records = sim.build_records((np.arange(600) < np.array([[30], [600]])).astype(int), paired=False)
    codes = rng.lognormal(0, 0.8, (630, 600)) * (rng.random((630, 600)) < sim.DENSE_RATE)
    small_group_rows = compute_effects(sim.as_cohort(records, codes)).query("group == 'set 00'").dropna(subset="ci_low")
    assert 0.92 <= (small_group_rows["ci_low"] * small_group_rows["ci_high"] <= 0).mean() <= 0.99


def test_noise_floor_equals_distance_of_identical_generators(rng):
    records = build_grid_records(2, 23)
    pairs = [sim.as_cohort(records, sim.sample_codes(records, np.full(60, 0.3), rng)) for _ in range(60)]
    mean_distance = pd.DataFrame(map(estimate_distance, pairs)).mean()
    assert mean_distance["floor"] == pytest.approx(mean_distance["distance"], rel=0.15)
    assert 0.35 < np.mean([compute_distance_p_value(pair, 0) for pair in pairs]) < 0.65


@pytest.mark.parametrize("generators_differ", [False, True])
def test_stability_and_classifier_exceed_baselines_only_if_generators_differ(rng, generators_differ):
    records = build_grid_records(5, 60, seeds=2)
    keep_probabilities = rng.uniform(0, 1, (5, 60)) if generators_differ else None
    cohort = sim.as_cohort(records, sim.sample_codes(records, np.full(60, 0.5), rng, keep_probabilities))
    stability_table, (accuracy, confusion) = compute_stability(cohort, 0), evaluate_classifiers(cohort, {})
    assert stability_table["split_half"].mean() > 0.85  # high either way, which is why it needs the baseline
    assert ((stability_table["split_half"] - stability_table["baseline"]).mean() > 0.03) == generators_differ
    assert (stability_table["centred"].mean() > 0.3) == generators_differ
    assert (accuracy.loc[0, "ci_low"] > 1) == generators_differ
    assert confusion.query("group == predicted")["share"].mean() == pytest.approx(accuracy.loc[0, "accuracy"])


def test_classifier_folds_do_not_leak_seeds_of_a_prompt(rng):
    cohort = sim.as_cohort(build_grid_records(4, 20, seeds=4), rng.lognormal(size=(80, 200)).repeat(4, axis=0))
    assert evaluate_classifiers(cohort, {})[0].loc[0, "multiple"] < 1.5


def test_perfect_classifier_on_few_prompts_has_binomial_lower_bound():
    accuracy_row = evaluate_classifiers(sim.as_cohort(build_grid_records(2, 8), np.eye(2).repeat(8, axis=0)), {})[
        0
    ].iloc[0]
    assert accuracy_row["ci_low"] == pytest.approx(2 * stats.binomtest(8, 8).proportion_ci().low)


def test_adjusted_similarities_are_unaffected_by_missing_prompts():
    seeds = np.ones((3, 20), int)
    seeds[2, 10:] = 0
    records = sim.build_records(seeds)
    codes = np.eye(2)[1 * (records["number"] >= 10)]  # identical generators; later prompts match the artworks
    cohort, references = sim.as_cohort(records, codes), sim.build_audit_data(records, codes).references
    assert np.ptp(reference_comparison.compute_reference_similarities(cohort, references)["margin"]) > 0.5
    np.testing.assert_allclose(
        reference_comparison.compute_adjusted_similarities(cohort, references)["margin"], 0, atol=1e-9
    )


def test_simulated_drift_and_convergence_are_recovered(rng):
    drift_result, convergence_result = sim.History(200, drift=0.1).run(rng), sim.History(200, contraction=0.25).run(rng)
    assert drift_result["drift"] and drift_result["slope"] == pytest.approx(drift_result["true_slope"], rel=0.15)
    assert convergence_result["converge"] and convergence_result["change"] == pytest.approx(
        convergence_result["true_change"], rel=0.15
    )


def build_drift_points(families, years, values):
    return pd.DataFrame(
        {"cohort": "c", "family": families, "year": years} | dict.fromkeys(reference_comparison.MEASURES, values)
    )


def test_fit_trends_with_repeated_releases_is_unchanged(rng):
    drift_points = build_drift_points(list("abcdef"), np.arange(6.0), rng.normal(size=6))
    trend, repeated_trend = (
        drift.fit_trends(rows, within_families=False) for rows in (drift_points, pd.concat([drift_points] * 5))
    )
    np.testing.assert_allclose(trend[["slope", "ci_low", "p"]], repeated_trend[["slope", "ci_low", "p"]])
    assert trend.loc[0, "r"] == pytest.approx(stats.pearsonr(drift_points["year"], drift_points["margin"]).statistic)


def test_fit_trends_within_families_can_reverse_sign():
    family, release_index = np.divmod(np.arange(12), 2)
    rows = build_drift_points(family.astype(str), 2020 + family + release_index / 2, family - release_index / 4)
    assert drift.fit_trends(rows, within_families=False).loc[0, "slope"] > 0
    assert drift.fit_trends(rows, within_families=True).loc[0, "slope"] == pytest.approx(-0.5)
    np.testing.assert_allclose(drift.compute_family_slopes(rows)["slope"], -0.5)


def test_trends_with_too_few_families_are_not_tested():
    with pytest.raises(InsufficientDataError, match="needs 5 families with release dates, and this cohort has 4"):
        drift.fit_trends(build_drift_points(list("abcdd"), np.arange(5.0), np.arange(5.0)), within_families=False)
    pairs = pd.DataFrame({"cohort": "c", "family_a": list("aab"), "family_b": list("bcc"), "change": [-1, -1.1, -0.9]})
    assert "p" not in summarize_convergence(pairs.assign(early=1, late=0, early_floor=0, late_floor=0))


def test_family_pairs_start_at_contemporaries_and_releases_follow_dates(rng):
    records = build_grid_records(7, 10)
    cohort = sim.as_cohort(records, rng.lognormal(size=(70, 4)))
    years = [2020, 2022.1, 2024, 2022, 2023, 2015, 2016]
    generators = pd.DataFrame({"group": cohort.names, "family": list("aaabbcc"), "year": years})
    release_pairs = compare_family_pairs(cohort, generators)[["early_a", "early_b", "late_a", "late_b"]]
    assert release_pairs.to_numpy().tolist() == [["set 01", "set 03", "set 02", "set 04"]]
    assert [(a[-1], b[-1]) for _, a, b in iterate_successive_releases(generators)] == [
        ("0", "1"),
        ("1", "2"),
        ("3", "4"),
        ("5", "6"),
    ]


def test_releases_are_ranked_by_distance_with_shift_counts(rng):
    records = build_grid_records(3, 40)
    codes = sim.sample_codes(records, np.full(10, 0.4), rng)
    codes[:80, 3] += 4
    codes[80:, 5] += 4
    tables, _ = run_analysis(records, codes)
    assert tables["releases"][["b", "discovery", "n_shed", "n_gained"]].to_numpy().tolist() == [
        ["set 02", True, 1, 1],
        ["set 01", False, 0, 0],
    ]
    examples = tables["examples"].query("b == 'set 02' and concept == 5")
    records_a, records_b = (records.set_index("image_id").loc[examples[column]] for column in ("image_a", "image_b"))
    assert records_a["prompt_id"].tolist() == records_b["prompt_id"].tolist() == examples["prompt_key"].tolist() != []
    assert set(records_a["group"]) == {"set 01"} and set(records_b["group"]) == {"set 02"}


def test_cohort_with_one_longer_prompt_bank_keeps_all_generators(rng):
    records = sim.build_records((np.arange(100) < np.array([[100], [20], [20]])).astype(int), releases=1)
    cohorts = run_analysis(records, sim.sample_codes(records, np.full(6, 0.4), rng))[0]["cohorts"]
    assert cohorts[["n_generators", "n_prompts"]].to_numpy().tolist() == [[3, 20]]


def test_analysis_with_too_few_prompts_reports_reason_without_tests(rng):
    tables, notes = run_analysis(build_grid_records(6, 4, seeds=3), rng.lognormal(size=(72, 6)))
    assert any("only 4 prompts in common" in note for note in notes)
    assert tables["deviations"][["q", "ci_low"]].isna().all(axis=None)
    assert all(tables[name].empty for name in ("stability", "classifier", "drift", "releases"))


def test_findings_with_one_prompt_name_no_nearer_reference(rng):
    tables, notes = run_analysis(build_grid_records(2, 1, seeds=9), rng.lognormal(size=(18, 6)))
    texts = [
        sentence.text
        for sentence in describe_findings(tables, {"photo": "p", "artwork": "a"})
        if sentence.section == "references"
    ]
    assert texts[0].startswith("There are too few prompts") and any("only 1 prompt in" in note for note in notes)


def test_analysis_with_all_zero_codes_has_no_discoveries():
    tables, _ = run_analysis(build_grid_records(6, 8), np.zeros((48, 4)))
    assert tables["deviations"].empty and not tables["releases"]["discovery"].any()
    assert "nan" not in " ".join(
        sentence.text for sentence in describe_findings(tables, {"photo": "p", "artwork": "a"})
    )


def test_analysis_is_independent_of_record_order(rng):
    records = build_grid_records(3, 12, seeds=2).sample(frac=0.9, random_state=0)
    codes, order = sim.sample_codes(records, np.full(8, 0.5), rng), rng.permutation(len(records))
    expected_tables, shuffled_tables = (
        run_analysis(records, codes)[0],
        run_analysis(records.iloc[order], codes[order])[0],
    )
    for name in ("deviations", "stability", "classifier", "releases", "references", "cohorts"):
        pd.testing.assert_frame_equal(expected_tables[name], shuffled_tables[name])


def test_findings_state_trend_only_for_discovery(rng):
    records = build_grid_records(15, 8)
    tables = run_analysis(records, sim.sample_codes(records, np.full(8, 0.5), rng))[0]

    def describe_drift(**row):
        changed_tables = tables | {"drift": tables["drift"][:1].assign(slope=-1.0, ci_low=-2.0, ci_high=-0.1, **row)}
        return next(
            sentence.text
            for sentence in describe_findings(changed_tables, {"photo": "p", "artwork": "a"})
            if sentence.section == "drift"
        )

    assert "the similarity to p falls" in describe_drift(q=0.01, discovery=True)
    assert "no drift is shown" in describe_drift(q=0.2, discovery=False)


def test_findings_report_prompts_with_style_words(rng):
    records = build_grid_records(2, 6)
    records["prompt"] = np.where(records["number"] < 2, "a watercolour of boots", "boots")
    findings = describe_findings(run_analysis(records, rng.lognormal(size=(12, 4)))[0], {"photo": "p", "artwork": "a"})
    assert any(
        "6 prompts, 2 ask for a style, with words such as “watercolour”" in sentence.text for sentence in findings
    )


def test_matched_margins_remove_subject_confound():
    style_codes = sparse.csr_array(np.eye(2).repeat(20, axis=0))  # subject determines style in both references
    references = {
        reference_kind: replace(
            reference_comparison.ReferenceSet(np.array([reference_kind]), sparse.csr_array([concept_weights])),
            sample=(style_codes, style_codes),
        )
        for reference_kind, concept_weights in (("photo", [9.0, 1]), ("artwork", [1.0, 9]))
    }
    cohort = sim.as_cohort(build_grid_records(2, 6), np.tile([1.0, 0], (12, 1)))
    assert reference_comparison.compute_reference_similarities(cohort, references)["margin"].min() > 0.8
    np.testing.assert_allclose(
        reference_comparison.compute_matched_margins(cohort, cohort.codes, references), 0, atol=1e-9
    )
