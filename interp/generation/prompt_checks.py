"""Detecting style terms in prompts. They override a generator's default style, which an audit measures."""

import re
import tomllib
import unicodedata
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

from interp.generation.prompt_bank import PromptBank
from interp.progress import Outcome
from interp.text import format_count

_WORD_PATTERN = re.compile(r"[^\W_]+")
# Matches unlisted artists at the end of a clause, as in "by Dave McKean". "A bench by Lake Como" is a toponym.
_BYLINE_PATTERN = re.compile(r"\bby ((?:[A-Z][\w.'-]* ){1,3}[A-Z][\w'-]+)\s*(?=$|[,.;]|and\b)")
_TOPONYM_PATTERN = re.compile(
    r"\b(Lake|Loch|Mount|River|Bay|Beach|Bridge|Park|Street|Road|Square|Station|Tower|Falls|Ben|St)\b"
)


class StyleTerm(NamedTuple):
    category: str
    words: str


class _PhraseIndex(NamedTuple):
    categories: dict[tuple[str, ...], str | None]
    """The category by phrase. None marks an allowed phrase."""
    max_word_count: int


def _tokenize_text(text: str) -> list[str]:
    unaccented_text = "".join(
        character for character in unicodedata.normalize("NFKD", text) if not unicodedata.combining(character)
    )
    return _WORD_PATTERN.findall(unaccented_text.casefold())


@cache
def _load_phrase_index() -> _PhraseIndex:
    word_lists = tomllib.loads(Path(__file__).with_name("bank_words.toml").read_text(encoding="utf-8"))
    categories = {
        tuple(entry.split()): category
        for category, entries in [*word_lists["flagged"].items(), (None, word_lists["innocent"])]
        for entry in entries.split(",")
    }
    return _PhraseIndex(categories, max(map(len, categories)))


def _list_phrase_variants(words: list[str]) -> list[tuple[str, ...]]:
    """Return `words` unchanged, without a plural ending, and with digits masked by # (a decade keeps its "0s")."""
    *leading_words, last_word = words
    masked_words = (re.sub(r"^(\d|\d{3})(?=0s$)|\d+(?![\d]*s$)", "#", word) for word in words)
    return [
        tuple(words),
        (*leading_words, last_word.removesuffix("s")),
        (*leading_words, last_word.replace("ches", "ch")),
        tuple(masked_words),
    ]


def find_style_terms(prompt: str) -> list[StyleTerm]:
    """Return the style terms in `prompt` from left to right. Among overlapping phrases, the longest matches."""
    phrase_index, words, terms, start = _load_phrase_index(), _tokenize_text(prompt), [], 0
    while start < len(words):
        for end in range(min(start + phrase_index.max_word_count, len(words)), start, -1):
            if matches := [
                variant for variant in _list_phrase_variants(words[start:end]) if variant in phrase_index.categories
            ]:
                if category := phrase_index.categories[matches[0]]:
                    terms.append(StyleTerm(category, " ".join(words[start:end])))
                break
        start = end
    artist_words = " ".join(term.words for term in terms if term.category == "artist").split()
    for byline in _BYLINE_PATTERN.finditer(prompt):
        if not _TOPONYM_PATTERN.search(byline[1]) and _tokenize_text(byline[1])[-1] not in artist_words:
            terms.append(StyleTerm("artist", f"by {byline[1]}"))
    return list(dict.fromkeys(terms))


def check_bank(bank: PromptBank) -> Outcome:
    """Report the style terms in each prompt of `bank`."""
    term_rows = [
        {"line": int(row.Index), "prompt_id": row.prompt_id, **term._asdict(), "prompt": row.prompt}
        for row in bank.prompts[["prompt_id", "prompt"]].itertuples()
        for term in find_style_terms(row.prompt)
    ]
    flagged_count, total_text = len({term["line"] for term in term_rows}), format_count(len(bank.prompts), "prompt")
    category_counts = ", ".join(
        f"{name} {term_count:,}" for name, term_count in Counter(term["category"] for term in term_rows).most_common()
    )
    summary = (
        f"{flagged_count:,} of {total_text} have style words ({category_counts})"
        if term_rows
        else f"no style words in {total_text}"
    )
    details = {"prompt_set": bank.name, "prompts": len(bank.prompts), "flagged": flagged_count, "flags": term_rows}
    return Outcome("prompts", f"{bank.name}: {summary}.", details)
