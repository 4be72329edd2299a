"""The content images of an evaluation, and their captions."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from interp.corpus.catalog import find_catalog
from interp.corpus.directory_scan import find_images
from interp.tabular.tables import escape_formulas, open_table, reject_invalid_rows, unescape_formulas
from interp.text import format_count
from interp.workspace.atomic_files import hash_values
from interp.workspace.evaluations import EvaluationInputs
from sae.errors import UserError

DEFAULT_CONTENT_COUNT = 4
"""The default number of content images taken from a workspace's photographs."""
CAPTIONS_FILE_NAME = "captions.csv"


class ContentImage(NamedTuple):
    file: Path
    caption: str | None
    image_id: str | None = None
    """Set for a workspace's image, whose `file` may be inside an archive."""


def shuffle_names(names: Iterable[str], seed: int) -> list[str]:
    """Return `names` in a pseudorandom order set by `seed`. Adding a name does not reorder the others."""
    return sorted(names, key=lambda name: hash_values(seed, name))


def select_content_images(
    records: pd.DataFrame, directory: str | None, limit: int | None, seed: int
) -> list[ContentImage]:
    """Return `limit` content images from `directory`, by default all of them.

    Without `directory`, use the photographs in `records`, captioned ones first, by default `DEFAULT_CONTENT_COUNT`.
    """
    if directory:
        candidates = _list_content_images(Path(directory))
        ordered_keys = shuffle_names(candidates, seed)
    else:
        photos = records[records.kind == "photo"].drop_duplicates("image_id")
        if photos.empty:
            raise UserError("This workspace has no photographs to stylise. Give --content a directory of them.")
        captions = photos.get("caption", pd.Series(None, photos.index, "str"))
        candidates = {
            image_id: ContentImage(Path(file), None if pd.isna(caption) else caption, image_id)
            for image_id, file, caption in zip(photos.image_id, photos.file, captions, strict=True)
        }
        ordered_keys = sorted(
            shuffle_names(candidates, seed), key=lambda image_id: candidates[image_id].caption is None
        )
    if limit and limit > len(candidates):
        raise UserError(f"Found only {format_count(len(candidates), 'content image')}. Lower --n-content.")
    return sorted(
        (candidates[key] for key in ordered_keys[: limit or (None if directory else DEFAULT_CONTENT_COUNT)]),
        key=lambda content_image: content_image.file,
    )


def _list_content_images(directory: Path) -> dict[str, ContentImage]:
    files = find_images(directory).dropna(subset="file") if directory.is_dir() else None
    if files is None or files.empty:
        raise UserError(f"There are no images in {directory}. Give --content a directory of photographs.")
    captions: dict[str, str] = {}
    if (directory / CAPTIONS_FILE_NAME).exists():
        captions = read_captions(directory / CAPTIONS_FILE_NAME, files.path.tolist())
    elif catalog_path := find_catalog(directory):
        captions = read_captions(catalog_path, files.path.tolist(), is_catalog=True)
    return {path: ContentImage(file, captions.get(path)) for path, file in zip(files.path, files.file, strict=True)}


def read_captions(file: Path, paths: Sequence[str], *, is_catalog: bool = False) -> dict[str, str]:
    """Return the caption in `file` for each of `paths` that has one. If `is_catalog`, the column is optional."""
    canonical_paths = {path.casefold(): path for path in paths} | {path: path for path in paths}
    with open_table("Captions", file, ("path", "caption"), ["file_name"]) as table:
        if "caption" not in table:
            if is_catalog:
                return {}
            raise UserError('has no column named "caption". Add one beside "path".')
        table = table.dropna(subset="caption")
        listed_paths = table.path.fillna("").str.replace("\\", "/").str.replace(r"^(\./)+", "", regex=True)
        table = table.assign(
            path=[canonical_paths.get(path) or canonical_paths.get(path.casefold()) for path in listed_paths]
        )
        reject_invalid_rows(table.path.isna(), "names no image in that directory. Correct its path, or delete the row.")
        table = table.drop_duplicates(["path", "caption"])
        reject_invalid_rows(table.path.duplicated(), "gives a second caption to one image. Keep one.")
        captions = (" ".join(caption.split()) for caption in unescape_formulas(table.caption))
        return dict(zip(table.path, captions, strict=True))


def write_captions(inputs: EvaluationInputs, captions: Mapping[str, str | None]) -> None:
    paths = [inputs.get_content_path(name).name for name in captions]
    table = pd.DataFrame({"path": paths, "caption": list(captions.values())}, dtype="str")
    escape_formulas(table).to_csv(inputs.captions_path, index=False)


def read_stored_captions(inputs: EvaluationInputs, contents: Sequence[str]) -> dict[str, str]:
    """Return the captions by content image name. They are read on every run, so that users can add them later."""
    names = {inputs.get_content_path(name).name: name for name in contents}
    return {names[path]: caption for path, caption in read_captions(inputs.captions_path, list(names)).items()}
