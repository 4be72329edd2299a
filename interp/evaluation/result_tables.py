"""The paper's Tables 1, 2 and 4, with measured and published rows, and the judge's movement table."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import pandas as pd

from interp.evaluation.methods import UNCHANGED_METHOD_NAME, TransferMethod
from interp.evaluation.scoring import MethodScores
from steering.movement import compute_mean_interval, measure_movement
from steering.paper_results import METRICS, TABLE_1, TABLE_2, TABLE_4

MEASURED, PUBLISHED = "measured", "published"
_SETTING_COLUMNS = ("decoder", "P", "S", "alpha")
_PROFILE_COLUMNS = ("concepts", "empty_profiles")
_TIMING_COLUMNS = ("extraction_seconds", "generation_seconds")


def build_main_table(methods: Sequence[TransferMethod], scores: Mapping[str, MethodScores]) -> pd.DataFrame:
    measured_rows = [
        {"method": method.name, "source": MEASURED}
        | _compute_metric_means(scores[method.name])
        | _select_metadata(method, *_SETTING_COLUMNS, *_PROFILE_COLUMNS)
        for method in methods
    ]
    published_rows = [
        {"method": name, "source": PUBLISHED, **dict(zip(METRICS, published_values, strict=True))}
        for name, published_values in TABLE_1.items()
    ]
    return pd.DataFrame(measured_rows + published_rows)


def build_presence_table(methods: Sequence[TransferMethod], scores: Mapping[str, MethodScores]) -> pd.DataFrame:
    rows = []
    for method in methods:
        method_scores = scores[method.name]
        row = (
            _select_metadata(method, "P", *_PROFILE_COLUMNS)
            | {"source": MEASURED}
            | _compute_metric_means(method_scores)
        )
        if method_scores.shifts is not None:
            movement_result = measure_movement(method_scores.shifts)
            row |= {
                "advantage": movement_result.advantage,
                "advantage_low": movement_result.low,
                "advantage_high": movement_result.high,
            }
        rows.append(row)
    rows += [
        {"P": min_presence, "source": PUBLISHED, **dict(zip(METRICS, published_values, strict=False))}
        for min_presence, published_values in TABLE_4.items()
    ]
    return pd.DataFrame(rows).sort_values(["P", "source"], ignore_index=True)


def build_timing_table(methods: Sequence[TransferMethod]) -> pd.DataFrame:
    measured_rows = [
        {"method": method.name, "source": MEASURED} | _select_metadata(method, *_TIMING_COLUMNS, "hardware")
        for method in methods
    ]
    published_rows = [
        {
            "method": name,
            "source": PUBLISHED,
            **dict(zip(_TIMING_COLUMNS, seconds, strict=True)),
            "hardware": "A100 SXM 40GB",
        }
        for name, seconds in TABLE_2.items()
    ]
    return pd.DataFrame(measured_rows + published_rows)


def build_movement_table(methods: Sequence[TransferMethod], scores: Mapping[str, MethodScores]) -> pd.DataFrame:
    """Return each method's movement toward the target artist. The table is empty without a judge."""
    shifts_by_method = {
        method.name: scores[method.name].shifts for method in methods if method.name != UNCHANGED_METHOD_NAME
    }
    table = pd.DataFrame(
        [
            {"method": name, **asdict(measure_movement(shifts))}
            for name, shifts in shifts_by_method.items()
            if shifts is not None
        ]
    )
    return table.rename(columns={"low": "advantage_low", "high": "advantage_high"})


def _compute_metric_means(scores: MethodScores) -> dict[str, object]:
    """Return each metric's mean, with its 95% confidence interval over artists."""
    artist_means = scores.rows.groupby("artist")[list(METRICS)].mean()
    return {
        metric + suffix: statistic
        for metric in METRICS
        for suffix, statistic in zip(
            ("", "_low", "_high"), compute_mean_interval(artist_means[metric].to_numpy()), strict=True
        )
    }


def _select_metadata(method: TransferMethod, *names: str) -> dict[str, object]:
    return {name: method.metadata.get(name) for name in names}
