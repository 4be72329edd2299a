"""Every analysis of an audit of 26 generators and 20,480 concepts (800 aesthetic), against scipy's permutation test.

python benchmarks/audit_speed.py
"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from audit_simulation import build_audit_data, build_records
from scipy import sparse, stats

from interp.audit.analysis import AuditAnalysis, AuditData
from interp.stats.multiple_testing import ALPHA_FRACTIONS, compute_single_discovery_threshold

GENERATOR_COUNT, CONCEPT_COUNT, AESTHETIC_COUNT, K = 26, 20_480, 800, 32
SLICE_SIZE, RESAMPLE_COUNT = 16, 199


def simulate_audit_data(prompt_count: int, seed_count: int, presence: float, vocabulary_size: int) -> AuditData:
    """Return audit data in which a third of each image's concepts depend on its prompt.

    The rest come from a background distribution that is skewed toward low concept ids.
    """
    rng = np.random.default_rng(0)
    records = build_records(seed_count * (rng.random((GENERATOR_COUNT, prompt_count)) < presence))
    prompt_concepts = rng.integers(CONCEPT_COUNT, size=(prompt_count, K))[records["number"]]
    concepts = np.where(
        rng.random(prompt_concepts.shape) < 1 / 3,
        prompt_concepts,
        (CONCEPT_COUNT * rng.random(prompt_concepts.shape) ** 2).astype(int),
    )
    entries = rng.lognormal(0, 0.8, prompt_concepts.size), (np.arange(len(prompt_concepts)).repeat(K), concepts.ravel())
    return build_audit_data(
        records, sparse.csr_array(entries, (len(prompt_concepts), CONCEPT_COUNT), np.float32), vocabulary_size
    )


def time_audit(*design: float) -> tuple[float, float, int]:
    """Return the CPU seconds, the peak memory in GB (on Linux) and the number of tests of one audit."""
    audit_data = simulate_audit_data(*design)
    start = time.process_time()
    analysis = AuditAnalysis(audit_data)
    test_count = analysis.run_tests()["deviations"]["p"].count()
    analysis.build_tables()
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, test_count


def time_scipy_resample(prompt_count: int) -> float:
    """Return scipy's CPU seconds per resample and concept.

    One call permutes within prompts, for all generators and `SLICE_SIZE` concepts.
    """
    cells = (
        simulate_audit_data(prompt_count, 1, 1, AESTHETIC_COUNT)
        .codes[:, :SLICE_SIZE]
        .toarray()
        .T.reshape(SLICE_SIZE, GENERATOR_COUNT, prompt_count)
    )
    start = time.process_time()
    stats.permutation_test(
        list(cells.transpose(1, 0, 2)),
        lambda *samples, axis: samples[0].sum(axis=axis),
        permutation_type="samples",
        vectorized=True,
        n_resamples=RESAMPLE_COUNT,
        batch=20,
        axis=-1,
        rng=0,
    )
    return (time.process_time() - start) / SLICE_SIZE / RESAMPLE_COUNT


if __name__ == "__main__":
    designs = [(count, 1, 1, AESTHETIC_COUNT) for count in (500, 1000, 2000, 4000)]
    designs += [(500, 4, 1, AESTHETIC_COUNT), (2000, 1, 0.95, AESTHETIC_COUNT), (500, 4, 1, CONCEPT_COUNT)]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
        for design in designs:
            seconds, peak_gb, test_count = executor.submit(time_audit, *design).result()
            prompt_count, seed_count, presence, vocabulary_size = design
            microseconds = 1e6 * seconds / (GENERATOR_COUNT * prompt_count * seed_count)
            print(
                f"{prompt_count} prompts x {seed_count} seeds, {presence:.0%} present, {vocabulary_size} concepts: "
                f"{test_count:,} tests, {seconds:.1f} s ({microseconds:.0f} µs an image), {peak_gb:.2f} GB"
            )
            if prompt_count * seed_count == 2000 and presence == 1 and vocabulary_size == AESTHETIC_COUNT:
                resample_seconds, required_resamples = (
                    time_scipy_resample(prompt_count) * AESTHETIC_COUNT,
                    2 / compute_single_discovery_threshold(ALPHA_FRACTIONS["deviations",], test_count),
                )
                for resamples in (9999, round(required_resamples)):
                    total_seconds = resample_seconds * resamples
                    print(
                        f"  scipy, {resamples:,} resamples: {total_seconds:,.0f} s, "
                        f"{total_seconds / seconds:,.0f} times as long"
                    )
