"""Seeded generators with sparse, skewed codes and prompt effects, and the experiments that are run on them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from interp.audit.analysis import AuditAnalysis, AuditData
from interp.audit.reference_comparison import ReferenceSet, compute_adjusted_similarities
from interp.stats.cells import Cohort
from interp.stats.convergence import compare_family_pairs
from interp.stats.deviations import compute_deviations, compute_effects
from interp.stats.drift import fit_trends

SKEW, PROMPT_SKEW = 0.8, 0.3
MEAN_ACTIVATION = np.exp((SKEW**2 + PROMPT_SKEW**2) / 2)
"""The mean activation of an active concept."""
DENSE_RATE, SPARSE_RATE = 160 / 496, 32 / 20_480
"""The fraction of concepts that are active in an image with the default dictionary, and with the paper's."""


def build_records(
    seed_counts: np.ndarray, name: str = "set", releases: int = 3, *, paired: bool = True
) -> pd.DataFrame:
    """Return records with `seed_counts[g, p]` images of generator g on prompt p.

    Each family has a release every 16 months, from 2021.
    """
    generator_ids, prompt_ids = np.divmod(
        np.repeat(np.arange(seed_counts.size), seed_counts.ravel()), seed_counts.shape[1]
    )
    family_ids, release_indices = np.divmod(np.arange(len(seed_counts)), releases)
    months = 16 * release_indices + 5 * family_ids % 12
    generators = pd.DataFrame(
        {
            "group": [f"{name} {index:02}" for index in range(len(seed_counts))],
            "family": [f"{name} family {index}" for index in family_ids],
            "release_date": [f"{2021 + month // 12}-{month % 12 + 1:02}" for month in months],
            "years": months / 12,
        }
    )
    records = generators.iloc[generator_ids].reset_index(drop=True).assign(generator=generator_ids, number=prompt_ids)
    records = records.assign(kind="generated", prompt_set=name, prompt_id=prompt_ids if paired else None, prompt=None)
    records = records.astype(dict.fromkeys(["prompt_id", "prompt"], "str"))
    return records.assign(image_id=name + records.index.astype("str"))


def sample_rates(mean: float, concept_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return log-normal activation rates around `mean`: a few concepts are common and many are rare."""
    return np.minimum(mean * rng.lognormal(-0.5, 1, concept_count), 0.8)


def sample_strengths(rng: np.random.Generator) -> np.ndarray:
    return rng.lognormal(0, np.hypot(SKEW, PROMPT_SKEW), 2000)


def sample_codes(
    records: pd.DataFrame, rates: np.ndarray, rng: np.random.Generator, retention: np.ndarray | None = None
) -> np.ndarray:
    """Return dense codes in which each prompt raises the probability and the strength of some concepts.

    Generator g retains concept c with probability `retention[g, c]`.
    """
    prompt_ids, shape = records["number"].to_numpy(), (records["number"].max() + 1, len(rates))
    probability = rng.beta(0.4, 0.4 * (1 - rates) / rates, shape)[prompt_ids]
    probability = probability if retention is None else probability * retention[records["generator"]]
    strength = rng.lognormal(0, PROMPT_SKEW, shape)[prompt_ids] * rng.lognormal(0, SKEW, probability.shape)
    return (rng.random(probability.shape) < probability) * strength


def build_audit_data(
    records: pd.DataFrame, codes: np.ndarray | sparse.csr_array, vocabulary_size: int | None = None
) -> AuditData:
    """Return audit data whose photo reference weights the first half of the concepts, and artwork the second."""
    concepts = np.arange(vocabulary_size or codes.shape[1])
    vocabulary = pd.DataFrame({"concept": concepts, "label": concepts.astype(str), "weak": False})
    vocabulary["category"] = vocabulary["category_name"] = (concepts % 6).astype(str)
    in_first_half = concepts < len(concepts) / 2
    references = {
        kind: ReferenceSet(np.array([kind]), sparse.csr_array(1.0 + 2 * mask[None]))
        for kind, mask in (("photo", in_first_half), ("artwork", ~in_first_half))
    }
    return AuditData(records.reset_index(drop=True), sparse.csr_array(codes), vocabulary, references=references)


def count_discoveries(audit_data: AuditData, seed: int = 0) -> dict[str, int]:
    """Return the number of discoveries in each table of the audit that has tests."""
    return {name: int(table["discovery"].sum()) for name, table in AuditAnalysis(audit_data, seed).run_tests().items()}


def run_null_audit(cohorts: list[pd.DataFrame], rates: np.ndarray, rng: np.random.Generator) -> dict[str, int]:
    return count_discoveries(
        build_audit_data(pd.concat(cohorts), np.vstack([sample_codes(records, rates, rng) for records in cohorts]))
    )


def as_cohort(records: pd.DataFrame, codes: np.ndarray | sparse.csr_array) -> Cohort:
    rows = records.assign(row=range(len(records)), prompt=records["prompt_id"])
    return Cohort.from_rows("set", rows, sparse.csr_array(codes), paired=rows["prompt"].notna().all(), seed=0)


def check_coverage(seed_counts: np.ndarray, rates: np.ndarray, rng: np.random.Generator, *, differ: bool) -> np.ndarray:
    """Return whether each confidence interval contains the true effect.

    Every generator with at least 5 active prompts must have an interval.
    """
    records = build_records(seed_counts)
    retention = (
        rng.uniform(0.2, 1, (len(seed_counts), len(rates))) if differ else np.ones((len(seed_counts), len(rates)))
    )
    cohort = as_cohort(records, sample_codes(records, rates, rng, retention))
    table = compute_effects(cohort)
    assert table["ci_low"].notna().eq(table["n_active"] >= 5).all()
    true_effects = MEAN_ACTIVATION * rates * (retention - (retention.sum(axis=0) - retention) / (len(retention) - 1))
    table = table.dropna(subset="ci_low")
    true_effects = true_effects[pd.Index(cohort.names).get_indexer(table["group"]), table["concept"]]
    return ((table["ci_low"] <= true_effects) & (true_effects <= table["ci_high"])).to_numpy()


def compute_planted_p_values(
    cohort: Cohort, strengths: list[np.ndarray], rng: np.random.Generator, fraction: float = 0.5
) -> np.ndarray:
    """Return each concept's p-value after adding it to `fraction` of one random generator's prompts.

    The added activations are sampled from the concept's entry in `strengths`.
    """
    cells = cohort.cells.toarray()
    generator_indices = rng.integers(len(cohort.names), size=cells.shape[1])
    for concept, generator in enumerate(generator_indices):
        generator_rows = np.flatnonzero(cohort.cell_generator == generator)
        planted_rows = rng.choice(generator_rows, round(fraction * len(generator_rows)), replace=False)
        cells[planted_rows, concept] += rng.choice(strengths[concept], len(planted_rows))
    planted_cohort = cohort.replace_cells(sparse.csr_array(cells))
    return (
        compute_deviations(planted_cohort)["p"]
        .to_numpy()
        .reshape(len(cohort.names), -1)[generator_indices, np.arange(len(generator_indices))]
    )


@dataclass(frozen=True)
class History:
    """A simulation of generator families with distinct styles and small differences between releases."""

    n_prompts: int
    drift: float = 0.0
    """The fraction of the artworks' concepts that is lost per year."""
    contraction: float = 0.0
    """The fraction of a family's style that is lost per year."""
    n_generators: int = 26
    n_concepts: int = 64

    def simulate(self, rng: np.random.Generator) -> tuple[AuditData, pd.DataFrame, np.ndarray]:
        """Return the audit data, one row per generator, and the generators' true profiles up to scale."""
        records = build_records(np.ones((self.n_generators, self.n_prompts), int))
        generators = records.drop_duplicates("generator")
        years, family = generators["years"].to_numpy()[:, None], pd.factorize(generators["family"])[0]
        styles = rng.uniform(-0.45, 0.45, (family.max() + 1, self.n_concepts))[family]
        styles = styles * (1 - self.contraction * years) + rng.uniform(-0.05, 0.05, styles.shape)
        retention = (0.5 + styles) * (1 - self.drift * years * (np.arange(self.n_concepts) >= self.n_concepts / 2))
        audit_data = build_audit_data(records, sample_codes(records, np.full(self.n_concepts, 0.5), rng, retention))
        return audit_data, generators.assign(year=years), retention

    def slope_interval_contains_zero(self, rng: np.random.Generator) -> bool:
        audit_data, generators, _ = self.simulate(rng)
        points = compute_adjusted_similarities(
            as_cohort(audit_data.records, audit_data.codes), audit_data.references
        ).merge(generators)
        margin = fit_trends(points, within_families=False).iloc[-1]
        return margin["ci_low"] <= 0 <= margin["ci_high"]

    def run(self, rng: np.random.Generator) -> dict[str, float]:
        """Return the audit's results for margin drift and convergence, with the true slope and change."""
        audit_data, generators, retention = self.simulate(rng)
        tables = AuditAnalysis(audit_data).run_tests()
        drift = tables["drift"].query("measure == 'margin' and scope == 'all'").iloc[0]
        convergence = tables["convergence"].iloc[0]

        unit_profiles = retention / np.linalg.norm(retention, axis=1, keepdims=True)
        margins = unit_profiles @ (
            audit_data.references["photo"].direction - audit_data.references["artwork"].direction
        )
        indices, distances = (
            dict(zip(generators["group"], range(len(unit_profiles)), strict=True)),
            1 - unit_profiles @ unit_profiles.T,
        )
        changes = [
            distances[indices[pair.late_a], indices[pair.late_b]]
            - distances[indices[pair.early_a], indices[pair.early_b]]
            for pair in compare_family_pairs(as_cohort(audit_data.records, audit_data.codes), generators).itertuples()
        ]
        return {
            "any": tables["drift"]["discovery"].any() or convergence["discovery"],
            "drift": drift["discovery"] and drift["slope"] > 0,
            "slope": drift["slope"],
            "true_slope": np.polyfit(generators["year"], margins, 1)[0],
            "converge": convergence["discovery"] and convergence["change"] < 0,
            "change": convergence["change"],
            "true_change": np.mean(changes),
            "change_holds_0": convergence["ci_low"] <= 0 <= convergence["ci_high"],
        }
