"""Normalising names, deriving ids from them, and disambiguating concepts that have the same name."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import combinations

from interp.workspace.labels import UNCLEAR, Label

NAME_SEPARATOR = " · "
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def display_names(labels: Sequence[Label]) -> dict[int, str]:
    """Return a display name for each concept, given `labels` in order of importance.

    The first concept with a name keeps it unchanged, and later ones append runners-up until the name is unique, so
    appending labels never renames a concept. "unclear" gets no second term, which would suggest a finding.
    """
    names: dict[int, str] = {}
    used_names: set[str] = set()
    for label in labels:
        name = next((name for name in _iterate_candidate_names(label) if name not in used_names), label.name)
        names[label.concept] = name
        used_names.add(name)
    return names


def _iterate_candidate_names(label: Label) -> Iterator[str]:
    """Yield the name of `label` alone, then with one runner-up, then with two."""
    yield label.name
    if label.name == UNCLEAR:
        return
    words = set(label.name.split())
    # A term that repeats a word of the name is less informative, so it is sorted last.
    extra_terms = sorted(
        (term for term in label.runners_up if term != label.name), key=lambda term: not words.isdisjoint(term.split())
    )
    for term_count in (1, 2):
        for terms in combinations(extra_terms, term_count):
            yield NAME_SEPARATOR.join((label.name, *terms))


def normalize_text(text: str) -> str:
    """Return `text` as one NFC-normalised line without control characters."""
    return " ".join(_CONTROL_CHARACTERS.sub(" ", unicodedata.normalize("NFC", text)).split())


def slugify_category(name: str) -> str:
    """Return the id for the category `name`: lower case, with hyphens replacing spaces and punctuation."""
    return "-".join(re.findall(r"[^\W_]+", name.casefold().replace("&", " and ")))
