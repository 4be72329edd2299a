"""Selecting the concepts that an analysis uses: the aesthetic ones, or all."""

from typing import TYPE_CHECKING, NamedTuple

from interp.text import format_count
from sae.errors import UserError

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd


MIN_VOCABULARY_SIZE = 16


class Vocabulary(NamedTuple):
    """The concepts that an analysis uses. `description` is a phrase such as "20 aesthetic concepts"."""

    table: pd.DataFrame
    """The columns `concept`, `label`, `category`, `category_name` and `weak`, in concept order."""
    subjects: np.ndarray
    """The concepts that are known not to be aesthetic."""
    description: str
    caveat: str | None


def select_vocabulary(concepts: pd.DataFrame, all_concepts: bool = False) -> Vocabulary:
    """Return the aesthetic concepts of `concepts`, the table `Reader.concepts`. Excluded concepts are omitted.

    Return all concepts if `all_concepts` is true or fewer than `MIN_VOCABULARY_SIZE` are aesthetic.
    """
    included_concepts = concepts[~concepts["excluded"]]
    aesthetic_concepts, uncategorized_count = (
        included_concepts[included_concepts["aesthetic"].fillna(False)],
        int(included_concepts["aesthetic"].isna().sum()),
    )
    if included_concepts.empty:
        raise UserError("Every concept is excluded, so there is nothing to compare. Undo some of those edits.")
    label_hint = " `louvre label --top all` labels the rest." if uncategorized_count else ""
    selected_concepts, description, caveat = (
        included_concepts,
        f"all {format_count(len(included_concepts), 'concept')}",
        None,
    )
    if not all_concepts and len(aesthetic_concepts) >= MIN_VOCABULARY_SIZE:
        selected_concepts, description = aesthetic_concepts, format_count(len(aesthetic_concepts), "aesthetic concept")
        if uncategorized_count:
            caveat = (
                f"Of {len(included_concepts):,} concepts, {uncategorized_count:,} have no category yet and are left "
                f"out.{label_hint}"
            )
    elif not all_concepts:
        caveat = (
            f"Too few concepts are labelled as aesthetic ({len(aesthetic_concepts)}, and {MIN_VOCABULARY_SIZE} are "
            f"needed), so {description} are used, and subjects count as well as style.{label_hint}"
        )
    table = selected_concepts[["concept", "label", "category", "category_name", "weak"]].reset_index(drop=True)
    table["label"] = table["label"].fillna("concept " + table["concept"].astype("str"))
    return Vocabulary(
        table,
        included_concepts["concept"][~included_concepts["aesthetic"].fillna(True)].to_numpy(),
        description,
        caveat,
    )
