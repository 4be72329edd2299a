"""Prompt banks: the built-in bank, and user-supplied files."""

import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pandas as pd

from interp.corpus.metadata.prompts import normalize_prompt
from interp.progress import Outcome
from interp.tabular.tables import (
    TABLE_SUFFIXES,
    escape_formulas,
    open_table,
    reject_invalid_rows,
    unescape_formulas,
    write_table,
)
from interp.text import format_count
from interp.workspace.atomic_files import hash_values, write_bytes
from interp.workspace.outputs import protect_outputs
from sae.errors import UserError

BUILTIN_BANK_NAME = "louvre-1"
"""Its prompts and ids never change. A changed bank gets a new name, and therefore a separate cohort."""
MAX_BANK_MB = 50
_COLUMNS = ("prompt", "prompt_id", "prompt_set")
_HEADER_PATTERN = re.compile(r'(^|[\t,;])\s*"?prompt"?\s*($|[\t,;])', re.IGNORECASE)


@dataclass(frozen=True)
class PromptBank:
    name: str
    """The `prompt_set` of its images."""
    prompts: pd.DataFrame
    """`prompt_id`, `prompt` and any extra columns. The index is the line or row in the file."""

    def limit_prompts(self, limit: int | None) -> PromptBank:
        """Return a bank of the first `limit` prompts, or of all if `limit` is None."""
        if limit is not None and limit < 1:
            raise UserError(f"--limit must be 1 or more, not {limit}.")
        return replace(self, prompts=self.prompts.iloc[:limit])


@cache
def load_builtin_bank() -> PromptBank:
    """Return the built-in bank. Its topics are interleaved, so that any prefix is as varied as the whole."""
    return PromptBank(BUILTIN_BANK_NAME, _read_table(Path(__file__).with_name(f"bank-{BUILTIN_BANK_NAME}.tsv")))


def read_bank(path: str | Path | None = None) -> PromptBank:
    """Read `path`: a text file with one prompt per line, or a table with a `prompt` column.

    Return the built-in bank if `path` is None.
    """
    if path is None:
        return load_builtin_bank()
    path = Path(path).expanduser()
    if not path.is_file() or path.suffix.lower() not in (".txt", *TABLE_SUFFIXES):
        raise UserError(
            f"{path} is not a .txt, {', '.join(TABLE_SUFFIXES)} file. Give one prompt per line, or a column named "
            "prompt."
        )
    if path.stat().st_size > MAX_BANK_MB * 10**6:
        raise UserError(f"{path} is larger than {MAX_BANK_MB} MB. Give a bank with fewer prompts.")
    prompts = _read_table(path) if path.suffix.lower() in TABLE_SUFFIXES else _read_lines(path)
    if prompts.empty:
        raise UserError(f"{path} contains no prompts. Write one per line.")
    prompt_set_names = prompts.pop("prompt_set").dropna().unique() if "prompt_set" in prompts else []
    if len(prompt_set_names) > 1:
        raise UserError(f"{path} contains {len(prompt_set_names)} prompt sets. Give each a file of its own.")
    if "prompt_id" not in prompts:
        prompts = prompts.drop_duplicates("prompt")
        prompts.insert(0, "prompt_id", derive_prompt_ids(prompts["prompt"]))
    id_prompt_pairs = sorted(zip(prompts["prompt_id"], prompts["prompt"], strict=True))
    builtin_prompts = load_builtin_bank().prompts
    is_builtin = set(id_prompt_pairs) <= set(zip(builtin_prompts["prompt_id"], builtin_prompts["prompt"], strict=True))
    if BUILTIN_BANK_NAME in prompt_set_names and not is_builtin:
        raise UserError(f"{path} differs from the bank {BUILTIN_BANK_NAME}. Give it a prompt_set of its own.")
    # Named by its contents, so that copies form one cohort and different banks with the same ids never do.
    return PromptBank(
        prompt_set_names[0]
        if len(prompt_set_names)
        else BUILTIN_BANK_NAME
        if is_builtin
        else f"bank-{hash_values(id_prompt_pairs)[:8]}",
        prompts,
    )


def derive_prompt_ids(prompts: pd.Series) -> pd.Series:
    """Return an id for each of `prompts` that depends only on its text, not on its line number."""
    builtin_ids = prompts.map(load_builtin_bank().prompts.set_index("prompt")["prompt_id"]).astype("str")
    return builtin_ids.fillna(prompts.map(lambda prompt: f"t{hash_values(prompt)[:12]}"))


def _read_lines(path: Path) -> pd.DataFrame:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    prompts = pd.Series(map(normalize_prompt, lines), index=range(1, len(lines) + 1), dtype="str", name="prompt")
    prompts = prompts[prompts.ne("") & ~prompts.str.startswith("#")]
    if prompts.str.contains("\0", regex=False).any():
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if len(prompts) and _HEADER_PATTERN.search(lines[prompts.index[0] - 1]):
        return _read_table(path)  # A spreadsheet's "text" format.
    return prompts.to_frame()


def _read_table(path: Path) -> pd.DataFrame:
    with open_table("Prompts", path, _COLUMNS) as table:
        reject_invalid_rows(table["prompt"].isna(), "has no prompt. Fill it in or delete the row.")
        reject_invalid_rows(table["prompt"].str.lower().eq("prompt"), "repeats the header. Delete that row.")
        if "prompt_id" not in table and "id" in table:
            table = table.rename(columns={"id": "prompt_id"})
        if "prompt_id" in table:
            reject_invalid_rows(
                table["prompt_id"].isna(), "has no prompt_id. Give every prompt one, or delete the column."
            )
            reject_invalid_rows(table["prompt_id"].duplicated(), "repeats a prompt_id. Give each prompt its own.")
    return table.assign(prompt=unescape_formulas(table["prompt"]).map(normalize_prompt).astype("str"))


def export_bank(bank: PromptBank, path: Path, *, force: bool = False) -> Outcome:
    """Write `bank` to `path`, a .txt or .csv file. `force` replaces a user's file."""
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".csv") or path.is_dir():
        raise UserError(f"Cannot export to {path}. Give -o a file name ending in .txt or .csv.")
    with protect_outputs([path], force=force):
        if suffix == ".txt":
            write_bytes(path, "".join(f"{prompt}\n" for prompt in bank.prompts["prompt"]).encode())
        else:
            write_table(escape_formulas(bank.prompts), path)
    details = {"prompts": len(bank.prompts), "prompt_set": bank.name, "path": str(path)}
    return Outcome("prompts", f"{format_count(len(bank.prompts), 'prompt')} of {bank.name} written to {path}.", details)
