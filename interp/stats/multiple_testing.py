"""One false discovery rate for a whole audit, over all its cohorts, categories and pairs."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from interp.stats.reporting import DISCOVERY_Q

ALPHA_FRACTIONS: dict[tuple[str, ...], float] = {
    ("deviations",): 0.5,
    ("drift", "convergence"): 0.25,
    ("categories",): 0.05,
    ("releases",): 0.15,
    ("classifier",): 0.05,
}
"""Each claim type's fraction of the error rate. It is divided equally among the cohorts.

In one pool, hundreds of true differences in one cohort would relax the threshold for a cohort where nothing differs,
and for a claim about drift.
"""


def compute_q_values(p_values: np.ndarray | pd.Series, alpha_fraction: float = 1.0) -> np.ndarray:
    """Return Benjamini-Hochberg q-values for `p_values`, given `alpha_fraction` of the error rate. NaN stays NaN."""
    q_values = np.array(p_values, np.float64)
    # SciPy has this in scipy.stats, whose import would be a third of `profile` and `compare`.
    test_count = np.count_nonzero(~np.isnan(q_values))
    descending_order = q_values.argsort()[:test_count][::-1]
    q_values[descending_order] = np.minimum(
        np.minimum.accumulate(q_values[descending_order] * (test_count / np.arange(test_count, 0, -1)))
        / alpha_fraction,
        1,
    )
    return q_values


def apply_fdr_control(tables: Mapping[str, pd.DataFrame]) -> dict[str, float]:
    """Add `q` and `discovery` to `tables` in place, and return each table's fraction of the error rate per cohort.

    The fraction of a claim type without tests goes to the others. This depends on the design, not on the results.
    """
    tested_rows = {name: table[["cohort", "p"]].dropna(subset="p") for name, table in tables.items()}
    tables_by_claim = {
        names: {name: tested_rows[name] for name in names if len(tested_rows.get(name, ()))}
        for names in ALPHA_FRACTIONS
    }
    total_fraction = sum(ALPHA_FRACTIONS[names] for names, claim_tables in tables_by_claim.items() if claim_tables)
    alpha_fractions = dict.fromkeys(tables, 1.0)
    for table in tables.values():
        table["q"] = np.nan
    for names, claim_tables in tables_by_claim.items():
        if claim_tables:
            pools = pd.concat(claim_tables).groupby("cohort")["p"]
            alpha_fractions |= dict.fromkeys(
                claim_tables, alpha_fraction := ALPHA_FRACTIONS[names] / total_fraction / pools.ngroups
            )
            q_values = pools.transform(compute_q_values, alpha_fraction)
            for name in claim_tables:
                tables[name]["q"] = q_values.loc[name]
    if len(tested_rows.get("shifts", ())):
        tables["shifts"]["q"] = compute_hierarchical_q_values(tables["shifts"], tables["releases"].dropna(subset="q"))
    for table in tables.values():
        table["discovery"] = table["q"] < DISCOVERY_Q
    return alpha_fractions


def combine_pair_p_values(distance_p_value: float, concept_p_values: pd.Series) -> float:
    """Return the p-value that two generators differ in distance or in any concept (Simes' test), at half the level
    each.
    """
    p_values = pd.Series([distance_p_value, pd.Series(compute_q_values(concept_p_values)).min()])
    return min(p_values.min() * p_values.count(), 1.0)


def compute_hierarchical_q_values(shifts: pd.DataFrame, pairs: pd.DataFrame) -> np.ndarray:
    """Return q-values for `shifts` by Benjamini and Bogomolov's rule.

    A concept is a discovery only if its row of `pairs` is one, and at a level scaled by the fraction of `pairs` that
    are. This adds no audit with a false discovery, so shifts need no fraction of the error rate.
    """
    keys = ["cohort", "a", "b"]
    alpha_fraction = max((pairs["q"] < DISCOVERY_Q).sum(), 1) / len(pairs)
    pair_q_values = shifts[keys].merge(pairs, how="left", on=keys)["q"].to_numpy()
    return np.maximum(shifts.groupby(keys)["p"].transform(compute_q_values, alpha_fraction).to_numpy(), pair_q_values)


def compute_single_discovery_threshold(alpha_fraction: float, test_count: int) -> float:
    """Return the p-value below which a single test among `test_count` is a discovery, given `alpha_fraction`."""
    return DISCOVERY_Q * alpha_fraction / max(test_count, 1)
