"""Check the audit's statistical guarantees on seeded simulations.

python benchmarks/audit_statistics.py errors|intervals|power|trends [SEED]
"""

import sys

import numpy as np
import pandas as pd
from audit_simulation import (
    DENSE_RATE,
    SPARSE_RATE,
    History,
    as_cohort,
    build_records,
    check_coverage,
    compute_planted_p_values,
    run_null_audit,
    sample_codes,
    sample_rates,
    sample_strengths,
)

from interp.stats.multiple_testing import ALPHA_FRACTIONS, compute_single_discovery_threshold
from interp.stats.power import estimate_detectable_shift

SINGLE_EFFECT_THRESHOLD = compute_single_discovery_threshold(ALPHA_FRACTIONS["deviations",], 26 * 800)
"""The p-value threshold for a single true effect among 26 generators and 800 concepts."""


def measure_error_rate(rng: np.random.Generator) -> None:
    """Count the audits with a discovery in any table when no generator differs."""
    uneven_seed_counts = rng.integers(1, 5, (6, 33)) * (rng.random((6, 33)) < 0.85)
    three_cohorts = [
        build_records(np.ones((26, 23), int)),
        build_records(uneven_seed_counts, "uneven"),
        build_records(np.full((3, 8), 8), "few"),
    ]
    image_mask = np.arange(200) < np.array([[20], [40], [60], [100], [150], [200]])
    designs = {
        "23 prompts, three cohorts, gaps and uneven seeds": (three_cohorts, 0.25, 150),
        "500 prompts, sparse": ([build_records(np.ones((26, 500), int))], 0.02, 60),
        "unpaired, 20 to 200 images": ([build_records(image_mask.astype(int), paired=False)], 0.2, 100),
    }
    for name, (cohorts, rate, audit_count) in designs.items():
        has_discovery = (
            pd.DataFrame([run_null_audit(cohorts, sample_rates(rate, 24, rng), rng) for _ in range(audit_count)]) > 0
        )
        print(
            f"{name}: {has_discovery.any(axis=1).sum()} false audits of {audit_count}; "
            f"by table {has_discovery.sum().to_dict()}"
        )


def measure_coverage(rng: np.random.Generator) -> None:
    for generator_count, prompt_count in ((26, 23), (26, 500), (5, 23), (2, 23), (2, 500)):
        for rate in (DENSE_RATE, 0.1, 0.03, SPARSE_RATE):
            seed_counts, summaries = np.ones((generator_count, prompt_count), int), []
            for differ in (False, True):
                rates = (
                    sample_rates(rate, 2_000_000 // seed_counts.size, rng)
                    for _ in range(20 if rate == SPARSE_RATE else 2)
                )
                is_covered = np.concatenate(
                    [check_coverage(seed_counts, concept_rates, rng, differ=differ) for concept_rates in rates]
                )
                summaries.append(f"{is_covered.mean():.1%} of {len(is_covered):,}" if len(is_covered) else "none given")
            print(
                f"{generator_count} x {prompt_count}, rate {rate:.4f}: alike {summaries[0]}; different {summaries[1]}"
            )
    is_covered = [History(23).slope_interval_contains_zero(rng) for _ in range(400)]
    print(
        f"Slope of the margin, 9 families that differ and do not drift: {np.mean(is_covered):.1%} of {len(is_covered)}"
    )


def measure_power(rng: np.random.Generator) -> None:
    records = build_records(np.ones((26, 23), int))
    for rate in (SPARSE_RATE, 0.01, 0.03, 0.05, 0.1, DENSE_RATE):
        cohort = as_cohort(records, sample_codes(records, np.full(400, rate), rng))
        powers = [
            (
                compute_planted_p_values(cohort, [scale * sample_strengths(rng)] * 400, rng) < SINGLE_EFFECT_THRESHOLD
            ).mean()
            for scale in (1, 3)
        ]
        detectable_fraction = estimate_detectable_shift(cohort, SINGLE_EFFECT_THRESHOLD, 0)[1]
        power_at_limit = (
            compute_planted_p_values(
                cohort, [max(detectable_fraction, 1) * sample_strengths(rng)] * 400, rng, min(detectable_fraction, 1)
            )
            < SINGLE_EFFECT_THRESHOLD
        ).mean()
        print(
            f"rate {rate:.4f}: found {powers[0]:.0%} at usual strength, {powers[1]:.0%} at three times; "
            f"stated limit {detectable_fraction:.2f}, where {power_at_limit:.0%} are found"
        )


def measure_trends(rng: np.random.Generator) -> None:
    for history, run_count in (
        (History(23), 80),
        (History(23, drift=0.1), 20),
        (History(23, contraction=0.25), 20),
        (History(500, drift=0.1), 10),
        (History(500, contraction=0.25), 10),
    ):
        print(history, pd.DataFrame([history.run(rng) for _ in range(run_count)]).mean().round(3).to_dict())


if __name__ == "__main__":
    run_experiment = {
        "errors": measure_error_rate,
        "intervals": measure_coverage,
        "power": measure_power,
        "trends": measure_trends,
    }[sys.argv[1]]
    run_experiment(np.random.default_rng(int(sys.argv[2]) if sys.argv[2:] else 0))
