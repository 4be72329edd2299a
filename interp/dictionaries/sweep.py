"""A grid of dictionaries, compared as in the paper's Table 3."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from interp.dictionaries.splits import Splits
from interp.dictionaries.training import format_switch_hint, require_paper_scale, size_recipe, train_dictionary
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.workspace.atomic_files import hash_values
from sae.errors import DivergenceError, LouvreError, UserError
from sae.training.recipe import PAPER

SweepAxes = Mapping[str, Sequence[Any]]
PAPER_GRID: SweepAxes = {"concepts": (10_240, 20_480, 81_920), "k": (16, 32), "learning_rate": (1e-5, 5e-5, 1e-4)}
METRIC_COLUMNS = ["stable_rank", "r2", "r2_scalar_mean", "mse", "l0", "dead_share"]
MAX_SWEEP_POINTS = 1000
_WEIGHT_PREFIX = "weight."


def run_sweep(context: Context, axes: SweepAxes, grid: str | None) -> Outcome:
    """Train a dictionary for every combination of `axes`, or of the named `grid`. A rerun reuses finished ones."""
    store = context.store
    row_count = Splits(store, store.read_manifest(), {}).count_images("train")
    if grid:
        context, axes = _apply_paper_grid(context, axes, grid, row_count)
    if not axes or not 0 < prod(map(len, axes.values())) <= MAX_SWEEP_POINTS:
        raise UserError(f"A sweep takes 1 to {MAX_SWEEP_POINTS:,} combinations. Give --axis k=16,32 or --grid paper.")
    points = [
        _apply_grid_point(context, dict(zip(axes, point_values, strict=True)))
        for point_values in product(*axes.values())
    ]
    # Resolve all sizes first, so that an invalid last combination fails before any training, and so
    # that neither k nor the mixture changes the dictionary's size implicitly.
    max_concept_count = max(size_recipe(point, row_count).concepts for point in points)
    if "concepts" not in axes:
        points = [point.with_flags(train={"concepts": max_concept_count}) for point in points]
    points = [point.with_flags(train=vars(size_recipe(point, row_count))) for point in points]
    displayed_settings = list(dict.fromkeys([*axes, "concepts", "k", "steps"]))

    rows = []
    for point_number, point in enumerate(points, 1):
        settings = vars(point.settings.train) | {
            _WEIGHT_PREFIX + name: weight for name, weight in point.settings.mixture.items()
        }
        row = {name: settings[name] for name in displayed_settings}
        context.progress.say(
            f"{point_number} of {len(points)}: {', '.join(f'{name} {weight}' for name, weight in row.items())}"
        )
        try:
            dictionary_store, _ = train_dictionary(point)
        except DivergenceError as error:  # A diverging run is recorded, and the sweep continues.
            rows.append(row | {"error": str(error)})
        else:
            rows.append(
                row
                | {"id": dictionary_store.id}
                | {name: dictionary_store.record.metrics[name] for name in METRIC_COLUMNS}
            )
    table = pd.DataFrame(rows, columns=[*displayed_settings, *METRIC_COLUMNS, "id", "error"])
    if table.id.isna().all():
        raise LouvreError(f"Every run of the sweep failed. The first: {table.error[0]}")
    table["frontier"], table["chosen"] = select_from_frontier(table.r2.to_numpy(), table.stable_rank.to_numpy())
    sweep_table = store.get_sweep_table(hash_values(table.to_json()))
    sweep_table.write(table)
    chosen_store = store.get_dictionary_store(table.id[table.chosen].item())
    message = (
        f"Chosen: {chosen_store.id}, the frontier's best balance of R² and stable rank. The table is in "
        f"{sweep_table.path}."
    )
    return Outcome(
        "sweep",
        message + format_switch_hint(context, chosen_store),
        {"chosen": chosen_store.id, "table": sweep_table.read_rows()},
    )


def select_from_frontier(r2: np.ndarray, stable_rank: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks: the Pareto frontier of `r2` and `stable_rank`, and its run with the best worst-case score."""
    scores = np.stack([r2, stable_rank], axis=1)
    differences = scores[None] - scores[:, None]
    is_dominated = np.any((differences.min(axis=2) >= 0) & (differences.max(axis=2) > 0), axis=1)
    on_frontier = ~is_dominated & np.isfinite(r2)
    low, high = np.nanmin(scores, axis=0), np.nanmax(scores, axis=0)
    worst_scores = np.where(on_frontier, ((scores - low) / np.where(high > low, high - low, 1)).min(axis=1), -1)
    return on_frontier, np.arange(len(r2)) == np.lexsort((np.nan_to_num(r2), worst_scores))[-1]


def _apply_paper_grid(context: Context, axes: SweepAxes, grid: str, row_count: int) -> tuple[Context, SweepAxes]:
    """Return `context` and `axes` with the paper's recipe and grid for every setting that the user has not set."""
    if grid != "paper":
        raise UserError(f"There is no grid {grid!r}. The only one is paper; --axis makes your own.")
    default_settings = {
        name: setting_value for name, setting_value in vars(PAPER).items() if not context.has_override("train", name)
    }
    if "concepts" in default_settings and "concepts" not in axes:
        require_paper_scale(row_count)
    axes = {**{name: axis_values for name, axis_values in PAPER_GRID.items() if name in default_settings}, **axes}
    return context.with_flags(train=default_settings), axes


def _apply_grid_point(context: Context, point: Mapping[str, Any]) -> Context:
    weights = {
        name.removeprefix(_WEIGHT_PREFIX): setting_value
        for name, setting_value in point.items()
        if name.startswith(_WEIGHT_PREFIX)
    }
    recipe = {name: setting_value for name, setting_value in point.items() if not name.startswith(_WEIGHT_PREFIX)}
    return context.with_flags(train=recipe, mixture=weights)
