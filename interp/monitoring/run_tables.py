"""The tables and the summary of a monitor run, from which its charts and text are built."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from interp.tabular.tables import to_json_rows

BASELINE_LABEL = "saved baseline"
_CHANGE_COLUMNS = [
    f"{name}_change{suffix}" for name in ("margin", "target", "clip") for suffix in ("", "_low", "_high")
]
CHECKPOINT_DTYPES = {"checkpoint": "str", "step": "Int64"}
CHECKPOINT_DTYPES |= dict.fromkeys(
    ["n_images", "n_failed", "n_prompts", "n_paired", "n_paired_prompts", "n_moved"], "Int64"
)
CHECKPOINT_DTYPES |= dict.fromkeys(["photo", "artwork", "margin", "margin_low", "margin_high", "target"], "float64")
CHECKPOINT_DTYPES |= dict.fromkeys(["clip_score", "drift", "drift_floor", *_CHANGE_COLUMNS], "float64") | {
    "failures": "str"
}
CONCEPT_DTYPES = {"checkpoint": "str", "concept": "int64", "label": "str", "weak": "bool"}
CONCEPT_DTYPES |= dict.fromkeys(["before", "after", "effect", "ci_low", "ci_high", "p", "q"], "float64") | {
    "moved": "bool"
}


@dataclass(frozen=True)
class RunTables:
    """The measurements of a run's checkpoints."""

    name: str
    checkpoints: pd.DataFrame
    """One row per checkpoint, in order. Changes are relative to `summary["against"]`."""
    concepts: pd.DataFrame
    """One row per checkpoint and concept. `moved` marks the discoveries."""
    summary: dict[str, Any]
    """against, vocabulary, target, clip (a model's name, or None), no_clip (the reason), gate, notes, samples."""

    def moved(self, checkpoint: str | None = None) -> pd.DataFrame:
        """Return the concepts that moved significantly at `checkpoint`, by default the last, largest change first."""
        label = self.checkpoints["checkpoint"].iloc[-1] if checkpoint is None else checkpoint
        rows = self.concepts[self.concepts["checkpoint"].eq(label) & self.concepts["moved"]]
        return rows.sort_values("effect", key=abs, ascending=False, kind="stable")

    def to_rows(self) -> list[dict[str, Any]]:
        """Return `checkpoints` as dictionaries of Python values, with None for missing values."""
        return to_json_rows(self.checkpoints)
