"""The concepts that groups share, and those that distinguish them. A `profile` is one group's profiles table rows."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from interp.stats.reporting import DISCOVERY_Q

DISTINCT_RATIO = 1.5
"""A concept distinguishes a group if its mean is at least this multiple of the other's. Otherwise it is shared."""


def _is_recurring(profile: pd.DataFrame) -> pd.Series:
    """Return a mask of the concepts that are active in at least two images, or in the only image of `profile`."""
    return (profile.presence * profile.n_images).round() >= profile.n_images.clip(upper=2)


def _align_profiles(profile: pd.DataFrame, other_profile: pd.DataFrame) -> pd.DataFrame:
    """Return mean, presence and recurs per concept of either profile; `other_profile`'s have the suffix "_other"."""
    columns = {"concept": np.union1d(profile.concept, other_profile.concept)}
    for table, suffix in ((profile, ""), (other_profile, "_other")):
        indices = columns["concept"].searchsorted(table.concept)
        for name, column_values in (
            ("mean", table["mean"]),
            ("presence", table.presence),
            ("recurs", _is_recurring(table)),
        ):
            columns[name + suffix] = np.zeros(len(columns["concept"]), bool if name == "recurs" else float)
            columns[name + suffix][indices] = column_values
    return pd.DataFrame(columns)


def compute_similarity(profile: pd.DataFrame, other_profile: pd.DataFrame) -> float:
    """Return the cosine similarity of the means of `profile` and `other_profile`."""
    means_a, means_b = _align_profiles(profile, other_profile)[["mean", "mean_other"]].to_numpy().T
    return float(means_a @ means_b / (np.linalg.norm(means_a) * np.linalg.norm(means_b)))


def find_shared_concepts(profile: pd.DataFrame, other_profile: pd.DataFrame) -> pd.DataFrame:
    """Return the concepts whose two means are within `DISTINCT_RATIO`, ranked by the smaller mean, `common`."""
    aligned_profiles = _align_profiles(profile, other_profile)
    means = aligned_profiles[["mean", "mean_other"]]
    aligned_profiles["common"] = means.min(axis=1)
    is_shared = (
        aligned_profiles.recurs
        & aligned_profiles.recurs_other
        & (means.max(axis=1) < DISTINCT_RATIO * aligned_profiles.common)
    )
    return aligned_profiles[is_shared].sort_values("common", ascending=False, kind="stable", ignore_index=True)


def find_distinct_concepts(profile: pd.DataFrame, other_profile: pd.DataFrame) -> pd.DataFrame:
    """Return the concepts with `DISTINCT_RATIO` times the mean of `other_profile` and no lower presence, by `gap`."""
    aligned_profiles = _align_profiles(profile, other_profile)
    aligned_profiles["gap"] = aligned_profiles["mean"] - aligned_profiles.mean_other
    is_stronger = (aligned_profiles["mean"] >= DISTINCT_RATIO * aligned_profiles.mean_other) & (
        aligned_profiles.presence >= aligned_profiles.presence_other
    )
    return aligned_profiles[aligned_profiles.recurs & is_stronger].sort_values(
        "gap", ascending=False, kind="stable", ignore_index=True
    )


def rank_effects(table: pd.DataFrame, is_supported: pd.Series, group_columns: list[str]) -> pd.Series:
    """Rank within `group_columns`: discoveries, then effects with an interval, then the rest, each by absolute effect.

    A row that is neither a discovery nor in `is_supported` has no rank. z cannot rank them: a concept in a single image
    gets the largest z that the cohort allows.
    """
    keys = table[group_columns].assign(first=table["discovery"], second=table["discovery"] | table["ci_low"].notna())
    keys = keys.assign(size=table["effect"].abs())[(is_supported | table["discovery"]) & table["effect"].ne(0)]
    sorted_keys = keys.sort_values(["first", "second", "size"], ascending=False, kind="stable")
    return (sorted_keys.groupby(group_columns).cumcount() + 1).reindex(table.index).astype("Int64")


def rank_deviations(table: pd.DataFrame, is_recurring: pd.Series, is_common_elsewhere: pd.Series) -> pd.Series:
    """Return the rank of each row of a deviations `table` within its `group`; null for a row without support.

    A positive effect requires `is_recurring`. A negative effect requires `is_common_elsewhere`, since it could
    otherwise come from a single image of another generator.
    """
    return rank_effects(table, is_recurring.where(table["effect"] > 0, is_common_elsewhere), ["group"])


def select_top_deviations(deviations: pd.DataFrame, profile: pd.DataFrame) -> pd.DataFrame:
    """Return one generator's supported `deviations` in a cohort, in the order of `rank_deviations`."""
    table = deviations.assign(discovery=deviations.q < DISCOVERY_Q)
    is_recurring = table.concept.isin(profile.concept[_is_recurring(profile)])
    order = rank_deviations(table.assign(group=0), is_recurring, table.ci_low.notna()).dropna().sort_values()
    return table.loc[order.index].reset_index(drop=True)


def rank_groups_by_concept(profiles: pd.DataFrame, concept: int) -> pd.DataFrame:
    """Return the rows of `profiles` for `concept`, by descending mean. Groups with it in only one image are last."""
    rows = profiles[(profiles.concept == concept) & profiles.cohort.isna()]
    return rows.assign(recurs=_is_recurring(rows)).sort_values(["recurs", "mean"], ascending=False, ignore_index=True)


def find_exclusive_concepts(profile: pd.DataFrame, other_profiles: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the concepts that distinguish `profile` from all `other_profiles`; "_other" columns are their maxima."""
    max_profile = pd.concat(other_profiles).groupby("concept")[["mean", "presence", "n_images"]].max().reset_index()
    return find_distinct_concepts(profile, max_profile)


def find_common_concepts(profiles: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the concepts that every pair of `profiles` shares, ranked by the minimum mean, `common`."""
    pairs = [find_shared_concepts(*pair)[["concept", "common"]] for pair in combinations(profiles, 2)]
    common_means = pd.concat(pairs).groupby("concept").common.agg(["min", "size"])
    ranked_means = common_means["min"][common_means["size"] == len(pairs)].sort_values(ascending=False, kind="stable")
    return ranked_means.reset_index(name="common")
