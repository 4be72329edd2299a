"""Formatting numbers and labels for the audit's sentences."""

from typing import Any

import numpy as np
import pandas as pd


def format_range(numbers: pd.Series, format_spec: str) -> str:
    """Return "MIN to MAX" for `numbers` in `format_spec`, or one number if the two are equal."""
    low, high = (format(bound, format_spec) for bound in (numbers.min(), numbers.max()))
    return low if low == high else f"{low} to {high}"


def _format_interval_end(bound: float, format_spec: str) -> str:
    """Format `bound`. If it would round to zero, keep one significant digit to show whether the interval contains 0."""
    text = format(bound, format_spec)
    if bound and not float(text):
        return np.format_float_positional(bound, precision=1, fractional=False, trim="-", sign="+" in format_spec)
    return text


def format_evidence(row: Any, format_spec: str) -> str:
    """Return the interval, in `format_spec`, and the q-value of `row`, omitting either if it is null."""
    phrases = (
        [
            f"95% interval {_format_interval_end(row.ci_low, format_spec)} to "
            f"{_format_interval_end(row.ci_high, format_spec)}"
        ]
        if pd.notna(row.ci_low)
        else []
    )
    if pd.notna(row.q):
        # Two digits would turn 0.0496 into a misleading 0.05.
        decimals = 3 if row.q < 0.1 else 2
        phrases.append("q < 0.001" if row.q < 0.001 else f"q = {row.q:.{decimals}f}")
    return "; ".join(phrases)


def format_concept_label(concept: Any) -> str:
    """Return the quoted `label` of the row `concept`, with marks for its `weak` and optional `compression` flags."""
    marks = ["weak label"] if concept.weak else []
    if getattr(concept, "compression", False):
        marks.append("may be compression")
    return f"“{concept.label}”" + (f" ({', '.join(marks)})" if marks else "")
