"""Whether the profiles of model families converge over their releases."""

from itertools import combinations

import numpy as np
import pandas as pd

from interp.stats.cells import Cohort, InsufficientDataError
from interp.stats.distances import estimate_distance
from interp.stats.permutation import MIN_PROMPTS
from interp.stats.resampling import MIN_FAMILIES, estimate_jackknife_variance

MAX_CONTEMPORARY_GAP_YEARS = 1.0
Releases = list[tuple[float, str]]


def get_release_histories(generators: pd.DataFrame) -> dict[str, Releases]:
    """Return the (year, name) of each release, in order, for each family of `generators` with two or more dates."""
    releases_by_family: dict[str, Releases] = {}
    for row in generators.dropna(subset=["family", "year"]).sort_values(["family", "year", "group"]).itertuples():
        releases_by_family.setdefault(row.family, []).append((row.year, row.group))
    return {family: releases for family, releases in releases_by_family.items() if releases[0][0] < releases[-1][0]}


def _find_earliest_contemporaries(releases_a: Releases, releases_b: Releases) -> list[str] | None:
    """Return the younger family's first release and the other's nearest in time, excluding its latest.

    Returns None if they are more than `MAX_CONTEMPORARY_GAP_YEARS` apart.
    """
    start_year = max(releases_a[0][0], releases_b[0][0])
    nearest_releases = [
        min((abs(year - start_year), name) for year, name in releases if year < releases[-1][0])
        for releases in (releases_a, releases_b)
    ]
    return [name for _, name in nearest_releases] if max(nearest_releases)[0] <= MAX_CONTEMPORARY_GAP_YEARS else None


def compare_family_pairs(cohort: Cohort, generators: pd.DataFrame) -> pd.DataFrame:
    """Return the distance between the early releases, and between the latest ones, of each pair of families."""
    families, rows = get_release_histories(generators), []
    for (family_a, releases_a), (family_b, releases_b) in combinations(families.items(), 2):
        names = _find_earliest_contemporaries(releases_a, releases_b)
        if (
            names
            and (prompt_count := cohort.count_shared_prompts(names := [*names, releases_a[-1][1], releases_b[-1][1]]))
            >= MIN_PROMPTS
        ):
            release_cohort = cohort.select_generators(names).balanced_subset
            release_cohort = release_cohort.select_images(
                release_cohort.image_prompt < prompt_count
            )  # equalises the image counts if unpaired
            early_distance, late_distance = (
                estimate_distance(release_cohort, 0, 1),
                estimate_distance(release_cohort, 2, 3),
            )
            rows.append(
                dict(zip(["early_a", "early_b", "late_a", "late_b"], names, strict=True))
                | {
                    "family_a": family_a,
                    "family_b": family_b,
                    "early": early_distance.distance,
                    "late": late_distance.distance,
                }
                | {
                    "early_floor": early_distance.floor,
                    "late_floor": late_distance.floor,
                    "change": late_distance.excess - early_distance.excess,
                }
                | {"n_prompts": prompt_count}
            )
    rows = [row for row in rows if pd.notna(row["change"])]
    if not rows:
        raise InsufficientDataError(
            "Convergence is not measured: it needs two families that each have two release dates, with early releases "
            f"within a year of each other and {MIN_PROMPTS} {cohort.unit}s in common. Families with two dates here: "
            f"{len(families)}."
        )
    return pd.DataFrame(rows).assign(cohort=cohort.name)


def summarize_convergence(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the mean change over `pairs`.

    Pairs share families, so the jackknife omits all pairs of a family at once.
    """
    members, change = pairs[["family_a", "family_b"]].to_numpy(), pairs["change"].to_numpy()
    leave_one_out_masks = [(members != family).all(axis=1) for family in np.unique(members)]
    row = dict(pairs[["early", "late", "early_floor", "late_floor", "change"]].mean())
    row |= {"cohort": pairs["cohort"].iloc[0], "n_pairs": len(pairs), "n_closer": (change < 0).sum()}
    if len(leave_one_out_masks) >= MIN_FAMILIES and all(mask.any() for mask in leave_one_out_masks):
        variance_estimate = estimate_jackknife_variance(
            row["change"], np.array([change[mask].mean() for mask in leave_one_out_masks])
        )
        row |= dict(
            zip(["ci_low", "ci_high"], variance_estimate.compute_interval(row["change"]), strict=True),
            p=variance_estimate.compute_p_value(row["change"]),
        )
    return pd.DataFrame([row | {"n_families": len(leave_one_out_masks)}])
