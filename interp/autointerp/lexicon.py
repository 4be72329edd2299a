"""The terms from which the local labeller selects, and the taxonomy that their hierarchy defines."""

import math
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import TYPE_CHECKING

from interp.workspace.labels import Label

if TYPE_CHECKING:
    import numpy as np

_RUNNER_UP_COUNT = 6


@dataclass(frozen=True)
class Term:
    """A candidate label. `cues` are the words that a model would use to describe it."""

    name: str
    category: str
    subcategory: str
    aesthetic: bool
    cues: tuple[str, ...]


_CATEGORIES = tomllib.loads(files(__package__).joinpath("lexicon.toml").read_text(encoding="utf-8"))


def _iterate_terms() -> Iterator[Term]:
    for category, table in _CATEGORIES.items():
        for subcategory, terms in table["terms"].items():
            for name, cues in terms.items():
                yield Term(name, category, subcategory, table["aesthetic"], tuple(cues.split()))


TERMS: tuple[Term, ...] = tuple(_iterate_terms())
CATEGORY_NAMES: dict[str, str] = {category: table["name"] for category, table in _CATEGORIES.items()}


def select_best_label(concept: int, margins: np.ndarray, rejected_names: Collection[str] = ()) -> Label:
    """Return the label of the term with the largest margin, or "unclear" if that margin is negative.

    `margins` has one value for each of `TERMS`. Terms in `rejected_names` are skipped.
    """
    ranked_indices = [index for index in (-margins).argsort(kind="stable") if TERMS[index].name not in rejected_names]
    best_term, names = (
        TERMS[ranked_indices[0]],
        tuple(TERMS[index].name for index in ranked_indices[: 1 + _RUNNER_UP_COUNT]),
    )
    confidence = (1 + math.tanh(margins[ranked_indices[0]] / 2)) / 2
    if confidence < 0.5:
        return Label.create_unclear(concept, names[:-1], confidence)
    return Label(
        concept, best_term.name, best_term.category, best_term.subcategory, best_term.aesthetic, names[1:], confidence
    )
