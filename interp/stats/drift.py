"""Trends by release date. Releases of one family are correlated, so families are the unit of resampling."""

from datetime import date

import numpy as np
import pandas as pd

from interp.stats.cells import InsufficientDataError
from interp.stats.reference_similarity import MEASURES
from interp.stats.resampling import MIN_FAMILIES, estimate_jackknife_variance


def to_decimal_year(iso_date: str) -> float:
    """Convert `iso_date` to a decimal year. A year or a month without a day maps to its midpoint."""
    year, *month_and_day = map(int, iso_date.split("-"))
    if len(month_and_day) < 2:
        return year + ((month_and_day[0] - 0.5) / 12 if month_and_day else 0.5)
    return year + (date(year, *month_and_day).timetuple().tm_yday - 0.5) / 366


def _split_by_measure(points: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    rows_by_measure = [(measure, points.dropna(subset=["family", "year", measure])) for measure in MEASURES]
    return [(measure, rows) for measure, rows in rows_by_measure if len(rows)]


def _select_multi_release_families(points: pd.DataFrame) -> pd.DataFrame:
    return points[points.groupby("family")["year"].transform("nunique") > 1]


def _fit_line(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Return the least-squares slope of `y` on `x`, and Pearson's r."""
    x, y = x - x.mean(), y - y.mean()
    if x @ x < 1e-12:
        return np.nan, np.nan
    return x @ y / (x @ x), x @ y / np.sqrt((x @ x) * (y @ y)) if y @ y > 1e-24 else np.nan


def fit_trends(points: pd.DataFrame, *, within_families: bool) -> pd.DataFrame:
    """Fit a line to each measure of one cohort's drift `points`, within each family if `within_families`."""
    rows, max_family_count = [], 0
    for measure, dated_points in _split_by_measure(points):
        dated_points = _select_multi_release_families(dated_points) if within_families else dated_points
        family, families = pd.factorize(dated_points["family"])
        max_family_count = max(max_family_count, len(families))
        if len(families) < MIN_FAMILIES:
            continue
        fit_points = dated_points[["year", measure]]
        x, y = (
            (fit_points - fit_points.groupby(family).transform("mean") if within_families else fit_points).to_numpy().T
        )
        slope, correlation = _fit_line(x, y)
        slopes, correlations = np.array(
            [
                _fit_line(x[family != omitted_family], y[family != omitted_family])
                for omitted_family in range(len(families))
            ]
        ).T
        if np.isnan(slopes).any():
            raise InsufficientDataError(
                "No trend is given: the release dates do not differ, or differ only through one family."
            )
        # If a few families have most of the leverage, only they count toward the degrees of freedom.
        leverage = np.bincount(family, (x - x.mean()) ** 2)
        degrees = max(leverage.sum() ** 2 / (leverage**2).sum() - 1, 1)
        variance_estimate = estimate_jackknife_variance(slope, slopes)._replace(degrees=degrees)
        fisher_z = np.arctanh(np.clip([correlation, *correlations], -1 + 1e-9, 1 - 1e-9))
        r_interval = (
            estimate_jackknife_variance(fisher_z[0], fisher_z[1:])
            ._replace(degrees=degrees)
            .compute_interval(fisher_z[0])
        )
        rows.append(
            {"measure": measure, "slope": slope, "r": correlation, "p": variance_estimate.compute_p_value(slope)}
            | dict(zip(["ci_low", "ci_high"], variance_estimate.compute_interval(slope), strict=True))
            | dict(zip(["r_low", "r_high"], np.tanh(r_interval), strict=True))
            | {"intercept": np.nan if within_families else y.mean() - slope * x.mean()}
            | {
                "slope_min": slopes.min(),
                "slope_max": slopes.max(),
                "n_generators": len(x),
                "n_families": len(families),
            }
        )
    if not rows:
        trend_name = "trend within families" if within_families else "trend"
        requirement = "two release dates each" if within_families else "release dates"
        raise InsufficientDataError(
            f"No {trend_name} is given: it needs {MIN_FAMILIES} families with {requirement}, and this cohort has "
            f"{max_family_count}."
        )
    return pd.DataFrame(rows).assign(
        cohort=points["cohort"].iloc[0], scope="within families" if within_families else "all"
    )


def compute_yearly_means(points: pd.DataFrame) -> pd.DataFrame:
    """Return the mean of each measure of `points` per release year, with a jackknife interval over families."""
    rows = []
    for measure, dated_points in _split_by_measure(points):
        for year, members in dated_points.groupby(dated_points["year"].astype(int)):
            (family, families), measure_values = pd.factorize(members["family"]), members[measure].to_numpy()
            interval = (np.nan, np.nan)
            if len(families) >= MIN_FAMILIES:
                jackknife_means = np.array(
                    [measure_values[family != omitted_family].mean() for omitted_family in range(len(families))]
                )
                interval = estimate_jackknife_variance(measure_values.mean(), jackknife_means).compute_interval(
                    measure_values.mean()
                )  # type: ignore[assignment]
            rows.append(
                (
                    members["cohort"].iloc[0],
                    measure,
                    year,
                    measure_values.mean(),
                    *interval,
                    len(measure_values),
                    len(families),
                )
            )
    columns = ["cohort", "measure", "year", "mean", "ci_low", "ci_high", "n_generators", "n_families"]
    return pd.DataFrame(rows, columns=columns)


def compute_family_slopes(points: pd.DataFrame) -> pd.DataFrame:
    """Return the slope of each measure of `points` for each family with two or more release dates."""
    rows = [
        (
            members["cohort"].iloc[0],
            measure,
            family,
            _fit_line(*members[["year", measure]].to_numpy().T)[0],
            len(members),
        )
        for measure, dated_points in _split_by_measure(points)
        for family, members in _select_multi_release_families(dated_points).groupby("family")
    ]
    return pd.DataFrame(rows, columns=["cohort", "measure", "family", "slope", "n_generators"])
