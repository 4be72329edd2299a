"""The order in which the expensive stages process concepts."""

from typing import Literal

import pandas as pd

from interp.workspace.dictionaries import DictionaryStore
from sae.errors import UserError

TopConcepts = int | Literal["all"] | list[int]
"""A count of the most important concepts, "all", or a list of concept ids."""


def validate_top(top: TopConcepts) -> None:
    if top != "all" and not isinstance(top, list) and (not isinstance(top, int) or top < 0):
        raise UserError(f"--top takes a count or 'all', not {top!r}.")


def read_activation_scales(dictionary_store: DictionaryStore) -> pd.DataFrame:
    """Return each concept's activation statistics.

    Bundled statistics take precedence, so that a dictionary has the same order and strengths in every workspace.
    """
    table = (
        dictionary_store.bundle_statistics
        if dictionary_store.bundle_statistics.exists()
        else dictionary_store.statistics
    )
    return table.read(["concept", "n_images", "mean_activation", "max_activation"])


def rank_by_importance(dictionary_store: DictionaryStore, top: TopConcepts = "all") -> pd.DataFrame:
    """Return the activation scales of the `top` live concepts, by descending mean activation."""
    validate_top(top)
    scales = read_activation_scales(dictionary_store)
    live_concepts = scales[scales.n_images > 0].sort_values("mean_activation", ascending=False, kind="stable")
    if isinstance(top, list):
        return live_concepts[live_concepts.concept.isin(list(map(dictionary_store.validate_concept_id, top)))]
    return live_concepts if top == "all" else live_concepts.head(top)
