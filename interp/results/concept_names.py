"""The display names, marks and order of concepts and categories."""

import pandas as pd

from interp.autointerp.label_resolution import REVIEW_SOURCE
from interp.workspace.labels import UNCLEAR, strip_source_path

LABEL_MARK_DESCRIPTIONS = {
    "excluded": "Left out of every comparison",
    "verified": "A person has confirmed this label",
    "weak": "This label does not pick out the concept’s images reliably",
    "stale": "The concept’s top images have changed since it was labelled",
}
PROTOTYPE_FLAG_MESSAGES = {"blank": "It came out blank.", "unchanged": "The ball hardly changed."}
"""Keyed by the `flag` of a failed prototype."""


def format_label_source(row: pd.Series) -> str:
    """Return the source of the label in `row`: a manual review, or a model without its local path."""
    return "A person, in review" if row["label_source"] == REVIEW_SOURCE else strip_source_path(row["label_source"])


def build_concept_display_table(concepts: pd.DataFrame) -> pd.DataFrame:
    """Return `concepts` (see `Reader.concepts`) indexed by id and in display order, with a display `name`.

    Labelled concepts come first, then those that are unclear or only rendered, then the rest. `bare_name` is the label
    without the suffix that distinguishes it from equal labels.
    """
    table = concepts.set_index("concept")
    fallback_names = "Concept " + table.index.to_series().astype("str")
    table = table.assign(
        bare_name=table["name"],
        name=table.label.mask(table.label == UNCLEAR, fallback_names + f" ({UNCLEAR})").fillna(fallback_names),
        included=~table.excluded,
        named=table.label.notna() & (table.label != UNCLEAR),
        described=table.label.notna() | table.prototype.notna(),
    )
    sort_columns = ["included", "named", "described", "mean_activation"]
    return table.sort_values(sort_columns, ascending=False, kind="stable").drop(columns="included")


def build_category_table(concepts: pd.DataFrame) -> pd.DataFrame:
    """Return each category's `name`, `size` and `first` concept, from the display table `concepts`.

    The result is indexed by category id. Aesthetic categories come first, then larger ones.
    """
    table = concepts[~concepts.excluded].reset_index().fillna({"aesthetic": False})
    categories = table.groupby("category").agg(
        name=("category_name", "first"),
        size=("concept", "size"),
        first=("concept", "first"),
        aesthetic=("aesthetic", "mean"),
    )
    return categories.assign(aesthetic=categories.aesthetic > 0.5).sort_values(["aesthetic", "size"], ascending=False)
