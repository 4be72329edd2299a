"""Formatting counts, lists and tables as plain text, sanitising text for display, and correcting mistyped names."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

# Every control character except tab and line breaks, and the code points that XML or UTF-8 cannot represent.
_UNPRINTABLE_PATTERN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_BIDI_CONTROLS = r"\u202a-\u202e\u2066-\u2069"
# Group 1 matches an isolate as `isolate_direction` writes it, which cannot affect the text around it.
_BIDI_CONTROL_PATTERN = re.compile(rf"(\u2068[^{_BIDI_CONTROLS}]*\u2069)|[{_BIDI_CONTROLS}]")


def sanitize_text(text: str) -> str:
    """Return `text` for display, with unprintable characters replaced by U+FFFD and directional overrides removed.

    An override in a name would reverse the rest of the sentence that contains it, digits included.
    """
    return _BIDI_CONTROL_PATTERN.sub(r"\1", _UNPRINTABLE_PATTERN.sub("\N{REPLACEMENT CHARACTER}", text))


def isolate_direction(name: str) -> str:
    """Return `name` in a Unicode isolate if it has right-to-left characters, so that it reorders no adjacent text."""
    if not any(unicodedata.bidirectional(character) in ("R", "AL", "AN") for character in name):
        return name
    return f"\N{FIRST STRONG ISOLATE}{re.sub(f'[{_BIDI_CONTROLS}]', '', name)}\N{POP DIRECTIONAL ISOLATE}"


def format_count(quantity: int, noun: str) -> str:
    """Return `quantity` and `noun`, pluralised: "1 image" or "1,200 images"."""
    return f"{quantity:,} {noun}{'' if quantity == 1 else 's'}"


def format_list(entries: Iterable[str], max_items: int = 6) -> str:
    """Join `entries` as "a, b and c", or as "a, b and 3 more" if there are over `max_items`."""
    names = list(entries)
    if len(names) > max_items:
        names = [*names[: max_items - 1], f"{len(names) - max_items + 1:,} more"]
    return " and ".join([", ".join(names[:-1]), names[-1]]) if len(names) > 1 else "".join(names)


def format_table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> str:
    """Return the `columns` of `rows` as an aligned plain-text table. True is "*"; False and None are blank."""

    def format_cell(cell_value: Any) -> str:
        if cell_value is None or isinstance(cell_value, bool):
            return "*" if cell_value else ""
        return f"{cell_value:.4g}" if isinstance(cell_value, float) else str(cell_value)

    lines = [list(columns), *([format_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)


def split_words(name: str) -> list[str]:
    """Return the alphanumeric words of `name`, case-folded and without accents."""
    decomposed = unicodedata.normalize("NFKD", name).casefold()
    unaccented = "".join(character for character in decomposed if not unicodedata.combining(character))
    return re.findall(r"[^\W_]+", unaccented)


def suggest_name(name: str, candidates: Iterable[str], *, min_similarity: float = 0.7) -> str | None:
    """Return the candidate most similar to the mistyped `name`, for a "Did you mean ...?" hint, or None.

    `name` is compared with each candidate and with each of its words, ignoring case, accents and punctuation.
    `min_similarity` is the minimum `difflib` ratio, from 0 to 1.
    """
    by_word: dict[str, str] = {}
    by_full_name: dict[str, str] = {}
    for candidate in candidates:
        words = split_words(candidate)
        by_word |= dict.fromkeys(words, candidate)
        by_full_name["-".join(words)] = candidate
    by_spelling = by_word | by_full_name
    spelling = "-".join(split_words(name))
    matches = get_close_matches(spelling, by_spelling, 1, min_similarity) if spelling else []
    return by_spelling[matches[0]] if matches else None
