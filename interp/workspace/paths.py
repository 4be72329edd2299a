"""File name sanitising, and the paths of generated images, scans, re-encoding checks, styles and control images."""

import re
import unicodedata
from pathlib import Path

from interp.workspace.atomic_files import hash_values
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.parquet import TableFile
from interp.workspace.store import Store


def as_file_name(text: str) -> str:
    """Return `text` as a file name that is valid on every file system and is not hidden."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:80] or "unnamed"


def slugify_name(name: str) -> str:
    """Return the letters and digits of `name` without case or accents, for file names and for name matching."""
    unaccented_name = "".join(
        character
        for character in unicodedata.normalize("NFKD", name).casefold()
        if not unicodedata.combining(character)
    )
    return "-".join(re.findall(r"[^\W_]+", unaccented_name))


def to_file_stem(name: str) -> str:
    return slugify_name(name)[:48].rstrip("-") or "style"


def get_generated_directory(store: Store, generator: str) -> Path:
    return store.root / "generated" / as_file_name(generator)


def get_scan_table(store: Store, source: str) -> TableFile:
    return TableFile(store.root / "scans" / f"{hash_values(source)}.parquet")


def get_reencoding_table(dictionary_store: DictionaryStore, request_hash: str) -> TableFile:
    return TableFile(dictionary_store.path / "reencoding" / f"{request_hash}.parquet")


def get_style_path(dictionary_store: DictionaryStore, name: str) -> Path:
    return dictionary_store.path / "styles" / f"{to_file_stem(name)}.toml"


def list_saved_styles(dictionary_store: DictionaryStore) -> list[Path]:
    return sorted((dictionary_store.path / "styles").glob("[!.]*.toml"))


def get_control_path(dictionary_store: DictionaryStore, decoder: str) -> Path:
    """Return the path of the control image of `decoder`: the sphere rendered without steering."""
    return dictionary_store.path / "controls" / f"{to_file_stem(decoder)}.webp"
