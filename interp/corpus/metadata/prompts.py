"""Determining a generated image's prompt without a catalog, from a sidecar file or from its file name."""

import os
import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from interp.corpus.directory_scan import strip_image_suffix
from interp.corpus.metadata.settings_text import LORA_TAG_PATTERN, parse_settings_text

MAX_SIDECAR_BYTES = 65_536
_SIDECAR_SUFFIXES = (".txt", ".swarm.json", ".json")
_JSON_START_PATTERN = re.compile(r'\s*(\[\s*)?\{\s*["}]')
# Stable Diffusion web UIs write their settings under the prompt, and these differ from image to image.
_SETTINGS_LINE_PATTERN = re.compile(r"^(Negative prompt:|Steps: \d+,)", re.MULTILINE)


def normalize_prompt(text: str) -> str:
    """Return `text` in the form in which prompts are compared: NFC, on one line, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def strip_lora_tags(prompt: str) -> str:
    """Return the normalized `prompt` without LoRA tags, which load weights and never reach the text encoder."""
    stripped_prompt, tag_count = LORA_TAG_PATTERN.subn("", prompt)
    return normalize_prompt(stripped_prompt).strip(" ,") if tag_count else normalize_prompt(prompt)


def iter_sidecars(files: pd.Series) -> Iterator[tuple[Any, Path, str]]:
    """Yield the index of each of `files` that has a sidecar, the sidecar's path, and its text, empty if invalid."""

    @cache
    def list_text_files(directory: Path) -> dict[str, str]:
        file_names = os.listdir(directory)  # noqa: PTH208
        return {
            name[: -len(suffix)]: name
            for suffix in reversed(_SIDECAR_SUFFIXES)
            for name in file_names
            if name.lower().endswith(suffix)
        }

    for index, file in files.items():
        text_files = list_text_files(file.parent)
        if name := text_files.get(file.name) or text_files.get(file.stem):
            yield index, file.with_name(name), read_sidecar_text(file.with_name(name))


def read_sidecars(files: pd.Series) -> tuple[pd.Series, list[Path]]:
    """Return the prompt in the sidecar of each of `files`, and the paths of the invalid `.txt` sidecars."""
    prompts, invalid_sidecars = {}, []
    for index, path, text in iter_sidecars(files):
        is_text_file = path.suffix.lower() == ".txt"
        prompts[index] = extract_prompt(text) if is_text_file or _JSON_START_PATTERN.match(text) else None
        if is_text_file and not prompts[index]:
            invalid_sidecars.append(path)
    return pd.Series(prompts, dtype="str").reindex(files.index), invalid_sidecars


def read_sidecar_text(path: Path) -> str:
    """Return the text of the file at `path`, or "" if it is unreadable, not UTF-8 or over `MAX_SIDECAR_BYTES`."""
    try:
        return _decode_sidecar(path.read_bytes()) if path.is_file() and path.stat().st_size <= MAX_SIDECAR_BYTES else ""
    except OSError:
        return ""


def _decode_sidecar(sidecar_bytes: bytes) -> str:
    try:
        return (
            "\n".join(sidecar_bytes.decode("utf-8-sig").splitlines()) if len(sidecar_bytes) <= MAX_SIDECAR_BYTES else ""
        )
    except UnicodeDecodeError:
        return ""


def parse_sidecar(sidecar_bytes: bytes) -> str | None:
    """Return the prompt in `sidecar_bytes`, or None if it is empty, not UTF-8, or longer than `MAX_SIDECAR_BYTES`."""
    return extract_prompt(_decode_sidecar(sidecar_bytes))


def extract_prompt(text: str) -> str | None:
    """Return the prompt in the sidecar `text`, without the generator's settings, or None."""
    if parameters := parse_settings_text(text):
        text = parameters["prompt"].encode(errors="replace").decode()  # JSON can escape a lone surrogate.
    elif _JSON_START_PATTERN.match(text):
        return None
    return strip_lora_tags(_SETTINGS_LINE_PATTERN.split(text)[0]) or None


def derive_prompt_ids(paths: pd.Series) -> pd.Series:
    """Return the case-folded file names of `paths`, without directory or extension, as prompt ids."""
    return strip_image_suffix(paths).str.replace(r"^.*/", "", regex=True).str.casefold()


def infer_prompt_sets(records: pd.DataFrame) -> pd.Series:
    """Return the prompt set of each of `records`. Prompts with neither set nor id join the set that contains most of
    them.

    Either all are assigned or none, so images with equal prompts remain matched.
    """
    set_names, has_generated_prompt = records["prompt_set"], records["kind"].eq("generated") & records["prompt"].notna()
    lacks_set = has_generated_prompt & set_names.isna()
    if not lacks_set.any() or records["prompt_id"][lacks_set].notna().any():
        return set_names
    unassigned_prompts = records["prompt"][lacks_set].drop_duplicates()
    assigned_prompts = (
        records.loc[has_generated_prompt & records["prompt"].isin(unassigned_prompts), ["prompt_set", "prompt"]]
        .dropna()
        .drop_duplicates()
    )
    overlap_counts = assigned_prompts["prompt_set"].value_counts()
    majority_sets = overlap_counts.index[2 * overlap_counts > len(unassigned_prompts)]
    return set_names.mask(lacks_set, majority_sets[0]) if len(majority_sets) == 1 else set_names
