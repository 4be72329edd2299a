"""Differences between two generators: the concepts shed and gained, and successive releases."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from interp.stats.cells import Cohort
from interp.stats.convergence import get_release_histories
from interp.stats.deviations import compute_deviations
from interp.stats.profile_differences import rank_effects

TOP_SHIFT_COUNT = 4
"""How many shed, and how many gained, concepts get pairs of images."""
_EXAMPLES_PER_SHIFT = 3


def compute_shifts(pair: Cohort) -> pd.DataFrame:
    """Return a row per concept of `pair`, whose `effect` is the second mean minus the first.

    `n_active` is that of the generator with the higher mean.
    """
    table = compute_deviations(pair)
    rows_a, rows_b = (table[table["group"].eq(name)].reset_index(drop=True) for name in pair.names)
    # Either side's interval is that of the difference, so one side with enough active prompts suffices.
    rows_b = rows_b.fillna({"ci_low": -rows_a["ci_high"], "ci_high": -rows_a["ci_low"]})
    means = pair.means[:, rows_b["concept"].to_numpy()]
    return rows_b[["cohort", "concept", "effect", "ci_low", "ci_high", "p"]].assign(
        a=pair.names[0],
        b=pair.names[1],
        mean_a=means[0],
        mean_b=means[1],
        n_active=rows_b["n_active"].where(rows_b["effect"] > 0, rows_a["n_active"]),
    )


def rank_shifts(table: pd.DataFrame) -> pd.Series:
    """Rank the shifts in `table` within each pair. One that is no discovery needs two active prompts."""
    return rank_effects(table, table["n_active"] >= 2, ["a", "b"])


def iterate_successive_releases(generators: pd.DataFrame) -> Iterator[tuple[str, str, str]]:
    """Yield (family, earlier release, later release). Releases of the same date have the same predecessors."""
    for family, releases in get_release_histories(generators).items():
        for year, later_release in releases:
            previous_year = max((other_year for other_year, _ in releases if other_year < year), default=None)
            yield from (
                (family, earlier_release, later_release)
                for other_year, earlier_release in releases
                if other_year == previous_year
            )


def select_example_pairs(pair: Cohort, ranked_shifts: pd.DataFrame, images: pd.DataFrame) -> pd.DataFrame:
    """Return image pairs for the prompts where the top `ranked_shifts` are largest. `images` has a row per code row.

    Each side uses its median seed; the side with the higher mean uses the median of the seeds with the concept.
    """
    ranked_shifts = ranked_shifts.dropna(subset="rank").sort_values("rank")
    top_shifts = ranked_shifts.groupby(ranked_shifts["effect"] > 0).head(TOP_SHIFT_COUNT if pair.paired else 0)
    concepts, rows = top_shifts["concept"].to_numpy(), []
    activations, cells = pair.codes[pair.image_row][:, concepts].toarray(), pair.cells[:, concepts].toarray()
    for index, (concept, effect) in enumerate(zip(concepts, top_shifts["effect"], strict=True)):
        differences = np.sign(effect) * np.diff(cells[:, index].reshape(2, -1), axis=0)[0]
        for prompt in np.argsort(-differences, kind="stable")[: min(_EXAMPLES_PER_SHIFT, (differences > 0).sum())]:
            examples = []
            for cell, has_more in ((prompt, effect < 0), (prompt + pair.prompt_count, effect > 0)):
                seeds = np.flatnonzero(pair.image_cell == cell)
                seeds = seeds[np.argsort(activations[seeds, index], kind="stable")]
                seeds = seeds[activations[seeds, index] > 0] if has_more else seeds
                examples.append(pair.image_row[seeds[(len(seeds) - (not has_more)) // 2]])
            rows.append((concept, *examples))
    concept, row_a, row_b = np.array(rows, np.int64).reshape(-1, 3).T
    examples = images.iloc[row_a].rename(columns={"image_id": "image_a"}).reset_index(drop=True)
    examples = examples.assign(concept=concept, image_b=images["image_id"].to_numpy()[row_b])
    return examples[["concept", "prompt_key", "prompt", "image_a", "image_b"]]
