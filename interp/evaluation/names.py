"""Converting artist and image names to safe file names and to prompt text."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import count

from interp.workspace.paths import slugify_name

_MAX_NAME_LENGTH = 48  # characters, of up to four bytes each


def remove_accents(text: str) -> str:
    letters = (letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return unicodedata.normalize("NFC", "".join(letters))


def to_file_name(name: str) -> str:
    """Return `name` as lower-case, unaccented words joined by hyphens. Non-Latin scripts keep their letters."""
    return slugify_name(name) or "unnamed"


def make_unique_names(names: Iterable[str]) -> list[str]:
    """Return a truncated file name for each of `names`, with a numeric suffix on duplicates."""
    used_names: dict[str, None] = {}
    for name in names:
        truncated_name = to_file_name(name)[:_MAX_NAME_LENGTH].rstrip("-")
        candidates = (truncated_name if suffix == 1 else f"{truncated_name}-{suffix}" for suffix in count(1))
        used_names[next(candidate for candidate in candidates if candidate not in used_names)] = None
    return list(used_names)


def format_artist_name(name: str) -> str:
    """Convert ArtBench's "claude-monet" to "Claude Monet". A `name` with spaces or capitals is unchanged."""
    return re.sub(r"[-_]+", " ", name).title() if name.islower() and " " not in name else name
