"""Directories of externally generated samples: matching each file to its prompt and seed."""

from pathlib import Path

import pandas as pd

from interp.corpus.catalog import CATALOG_COLUMNS, find_catalog, read_catalog
from interp.corpus.catalog_matching import LoadedCatalog, match_paths
from interp.corpus.directory_scan import find_images, strip_image_suffix
from interp.corpus.metadata.generation_parameters import fill_from_generation_parameters, read_generation_parameters
from interp.corpus.metadata.prompts import normalize_prompt, read_sidecars
from interp.generation.output_directory import plan_images
from interp.generation.prompt_bank import PromptBank, derive_prompt_ids
from interp.monitoring.config import MAX_SAMPLES, PAIRING_COLUMNS
from sae.errors import UserError
from steering.sampling import derive_noise_seed
from steering.training_state import NO_IMAGE

_FILE_NAME_PATTERN = r"^(?:.*/)?(?P<stem>[^/]+?)(?:_(?P<draw>\d{1,9}))?$"


def list_samples(directory: Path, bank: PromptBank) -> pd.DataFrame:
    """Return the prompt_id, prompt, seed, `file` and `failure` of each sample in `directory`.

    The sources, by precedence, are a catalog, a sidecar text file, the image's metadata, and a file name that
    `generate` would derive from `bank`. Otherwise the file name is the prompt_id, and the prompt is null.
    """
    files = find_images(directory)[["path", "file", "status"]]
    if catalog_path := find_catalog(directory):
        rows = read_catalog(catalog_path)
        rows["path"] = match_paths(LoadedCatalog(str(catalog_path), rows), files, str(directory), in_containers=False)
    else:
        rows = files[["path"]].reindex(columns=CATALOG_COLUMNS).astype("str")
    rows = rows[["path", "prompt_id", "prompt", "seed"]].merge(files, how="left", on="path")
    if len(rows) > MAX_SAMPLES:
        raise UserError(
            f"{directory} contains more than {MAX_SAMPLES:,} images. Give a directory of one checkpoint's samples."
        )
    rows["prompt"] = rows["prompt"].fillna(read_sidecars(rows["file"].dropna())[0])
    generation_parameters = (
        rows["file"][rows["prompt"].isna()].map(read_generation_parameters, na_action="ignore").astype("str")
    )
    rows = fill_from_generation_parameters(
        rows.assign(kind="generated", generation=generation_parameters), str(directory), kind="generated", group=False
    )
    prompt_texts = rows["prompt"].map(normalize_prompt, na_action="ignore").astype("str")

    path_stems, prompts = strip_image_suffix(rows["path"]).str.casefold(), bank.prompts.set_index("prompt_id")["prompt"]
    planned_rows = plan_images(bank, "monitor", range(1))
    id_by_stem = dict(zip(planned_rows["path"].str.removesuffix("_0.png"), planned_rows["prompt_id"], strict=True))
    name_parts = path_stems.str.extract(_FILE_NAME_PATTERN)
    ids_from_full_name = (
        path_stems.str.replace(r"^.*/", "", regex=True).map(id_by_stem).astype("str")
    )  # An id may itself end in _1.
    ids_from_name = ids_from_full_name.fillna(name_parts["stem"].map(id_by_stem).astype("str"))
    seed_numbers = name_parts["draw"].mask(ids_from_full_name.notna()).fillna("0")

    ids_from_text = (
        prompt_texts.map(dict(zip(prompts, prompts.index, strict=True)))
        .astype("str")
        .fillna(derive_prompt_ids(prompt_texts.dropna()))
    )
    prompt_ids = rows["prompt_id"].fillna(ids_from_text).fillna(ids_from_name).fillna(path_stems)
    is_from_name = ids_from_name.eq(prompt_ids)
    derived_seeds = [
        str(derive_noise_seed(*pair))
        for pair in zip(prompt_ids[is_from_name], seed_numbers[is_from_name].astype(int), strict=True)
    ]
    sample_seeds = rows["seed"].fillna(pd.Series(derived_seeds, prompt_ids.index[is_from_name], "str"))
    # Without a recorded seed, a prompt's files are paired in file name order.
    sample_seeds = sample_seeds.fillna("#" + rows.sort_values("path").groupby(prompt_ids).cumcount().astype("str"))
    sample_rows = pd.DataFrame(
        {
            "prompt_id": prompt_ids,
            "prompt": prompt_texts.fillna(prompt_ids.where(is_from_name).map(prompts).astype("str")),
            "seed": sample_seeds,
            "file": rows["file"].map(str, na_action="ignore"),
            "failure": rows["status"].mask(rows["file"].isna(), NO_IMAGE),
        }
    ).astype("str")
    if (is_duplicate := sample_rows.duplicated(PAIRING_COLUMNS)).any():
        raise UserError(
            f"{rows['path'][is_duplicate].iloc[0]} in {directory} has the prompt and seed of another image. Keep one "
            "checkpoint's samples in a directory, each prompt and seed once."
        )
    return sample_rows
