"""Prompt lists and empty catalogs for hosted generators, which louvre cannot run."""

import shlex
from pathlib import Path

from interp.corpus.catalog import CATALOG_FILE_NAME
from interp.generation.output_directory import plan_images, write_catalog
from interp.generation.prompt_bank import PromptBank, export_bank
from interp.progress import Outcome
from interp.text import format_count
from interp.workspace.outputs import check_outputs, protect_outputs
from sae.errors import UserError

_USER_FILLED_COLUMNS = ("failure", "rewritten_prompt", "generated_on")


def export_for_hosted(
    bank: PromptBank, group: str, seeds: range, output_directory: Path, *, force: bool = False
) -> Outcome:
    """Write prompts.txt and a catalog of the planned images into `output_directory`.

    If it has other files, `force` is required, because a new catalog could assign the wrong prompts to saved images.
    """
    rows = plan_images(bank, group, seeds).drop(columns="draw")
    catalog_path, prompts_path = output_directory / CATALOG_FILE_NAME, output_directory / "prompts.txt"
    if output_directory.is_file():
        raise UserError(f"{output_directory} is a file. Give -o a directory.")
    if not force and set(output_directory.glob("[!.]*")) - {catalog_path, prompts_path}:
        raise UserError(f"{output_directory} is not an empty directory. Give -o a new one, or --force to write there.")
    check_outputs([catalog_path, prompts_path], force=force)
    with protect_outputs([catalog_path], force=force):
        write_catalog(catalog_path, rows.assign(**dict.fromkeys(_USER_FILLED_COLUMNS)))
    export_bank(bank, prompts_path, force=force)
    message = (
        f"{catalog_path} lists {format_count(len(rows), 'image')} to make, and prompts.txt "
        f"the prompts alone.\n  Save each image in that directory under its path ({rows['path'].iloc[0]}; any image "
        f"format will do), and note refusals under failure.\n  Then: louvre add {shlex.quote(str(output_directory))}"
    )
    return Outcome(
        "generate", message, {"folder": str(output_directory), "planned": len(rows), "prompt_set": bank.name}
    )
