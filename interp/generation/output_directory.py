"""One generator's output directory: the planned images, the catalog, and the record of the settings."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel, ValidationError

from interp.corpus.catalog import CATALOG_COLUMNS, CATALOG_FILE_NAME, find_catalog, read_catalog
from interp.generation.prompt_bank import PromptBank
from interp.tabular.tables import FORMULA_PATTERN, escape_formulas, write_table
from interp.workspace.atomic_files import hash_values, write_bytes
from interp.workspace.paths import as_file_name
from sae.errors import UserError

RECORD_FILE_NAME = "generation.json"
MAX_IMAGES = 1_000_000


class GenerationRecord(BaseModel):
    """The contents of `generation.json`."""

    model: str
    revision: str | None
    group: str
    settings: dict[str, Any]
    """Every setting that affects an image, except its prompt and seed. They are constant within a directory."""
    runs: list[dict[str, Any]] = []
    """The start time, device and library versions of each run."""
    failures: dict[str, str] = {}
    """The failure reason by file name."""


def plan_images(bank: PromptBank, group: str, seeds: range) -> pd.DataFrame:
    """Return a catalog row for each prompt of `bank` and each of `seeds`, with the seed in the column `draw`.

    Rows are ordered by seed, then prompt, so that an interrupted run covers most prompts.
    """
    if not seeds or not 0 <= seeds.start < 2**32:
        raise UserError("--seeds must be 1 or more, and --seed from 0 to 4294967295.")
    if (seeds.stop - seeds.start) * len(bank.prompts) > MAX_IMAGES:
        raise UserError(f"The request has more than {MAX_IMAGES:,} images. Lower --seeds or --limit.")
    if not group.strip() or re.match(FORMULA_PATTERN, group):
        raise UserError(f"{group!r} cannot name a generator. Give --group a name that starts with a letter or digit.")
    prompts = bank.prompts[["prompt_id", "prompt"]].assign(stem=bank.prompts["prompt_id"].map(_make_file_stem))
    rows = pd.DataFrame({"draw": seeds}).merge(prompts, how="cross")
    paths = rows.pop("stem") + "_" + rows["draw"].astype("str") + ".png"
    return rows.assign(path=paths, kind="generated", group=group.strip(), prompt_set=bank.name)


def _make_file_stem(prompt_id: str) -> str:
    """Return a file stem that is unique to `prompt_id`, even on a case-insensitive file system."""
    safe_name = as_file_name(prompt_id).lower()
    return safe_name if safe_name == prompt_id else f"{safe_name}-{hash_values(prompt_id)[:8]}"


def write_catalog(path: Path, rows: pd.DataFrame) -> None:
    """Write `rows` to `path`, with the standard columns first and formulas escaped."""
    extra_columns = [column for column in rows if column not in CATALOG_COLUMNS]
    write_table(escape_formulas(rows.reindex(columns=[*CATALOG_COLUMNS, *extra_columns]).astype("str")), path)


def list_png_names(directory: Path) -> set[str]:
    """Return the names of the PNG files in `directory`. They are written atomically, so each one is complete."""
    return {path.name for path in directory.glob("[!.]*.png")}


class GenerationDirectory:
    """The directory at `path`, with one generator's images, catalog and `generation.json`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def is_empty(self) -> bool:
        return not self.path.exists() or (
            self.path.is_dir() and all(entry.name.startswith(".") for entry in self.path.iterdir())
        )

    def read_record(self) -> GenerationRecord | None:
        """Return the stored record, or None if the directory is empty. Raise if it contains unrelated files."""
        if self.is_empty():
            return None
        if not (self.path / RECORD_FILE_NAME).is_file():
            raise UserError(
                f"{self.path} contains files that `louvre generate` did not create. Give -o a new directory."
            )
        try:
            return GenerationRecord.model_validate_json((self.path / RECORD_FILE_NAME).read_bytes())
        except ValidationError:
            raise UserError(
                f"{self.path / RECORD_FILE_NAME} is corrupt. Restore it, or give -o a new directory."
            ) from None

    def write_record(self, record: GenerationRecord) -> None:
        write_bytes(self.path / RECORD_FILE_NAME, record.model_dump_json(indent=1).encode())

    def list_image_names(self) -> set[str]:
        """Return the file names of the completed images."""
        return list_png_names(self.path)

    def load_catalog(self) -> pd.DataFrame:
        """Return the catalog, or an empty table if there is none."""
        catalog_path = find_catalog(self.path) if self.path.exists() else None
        return read_catalog(catalog_path) if catalog_path else pd.DataFrame(columns=list(CATALOG_COLUMNS), dtype="str")

    def update_catalog(
        self, planned_rows: pd.DataFrame, failures: Mapping[str, str], *, discard_existing: bool = False
    ) -> None:
        """Append the new `planned_rows` to the catalog, and set the column `failure` from `failures`.

        User edits, such as a family, are preserved unless `discard_existing` is set.
        """
        existing_rows = self.load_catalog().iloc[: 0 if discard_existing else None]
        rows = pd.concat(
            [existing_rows, planned_rows[~planned_rows["path"].isin(existing_rows["path"])].astype("str")],
            ignore_index=True,
        )
        catalog_path = find_catalog(self.path)
        output_path = (
            catalog_path
            if catalog_path and catalog_path.name.lower() == CATALOG_FILE_NAME
            else self.path / CATALOG_FILE_NAME
        )  # Never overwrite XLSX.
        write_catalog(output_path, rows.assign(failure=rows["path"].map(failures)))
