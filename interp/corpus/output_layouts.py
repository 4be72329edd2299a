"""Recognising what tools write beside the images: contact sheets, thumbnails and one directory per prompt."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import pandas as pd

from interp.corpus.columns import is_in
from interp.corpus.directory_groups import get_relative_directories
from interp.corpus.directory_scan import strip_image_suffix
from interp.corpus.metadata.prompts import extract_prompt, parse_sidecar, read_sidecar_text
from interp.corpus.sources.uris import is_url
from interp.workspace.manifest import Source
from interp.workspace.paths import slugify_name

CONTACT_SHEET_STATUS = "a contact sheet of other images"
THUMBNAIL_STATUS = "a thumbnail of another image"
_CONTACT_SHEET_PATTERN = r"(?i)(^|/)(grid|contact[ _-]?sheet|montage)([ _-]?\d+)*\.\w+$"
_GRID_DIRECTORY_PATTERN = r"(^|/)(txt|img)2img-grids/"
_THUMBNAIL_DIRECTORY_PATTERN = r"(?i)(^|/)_?(thumbs?|thumbnails?|previews?)/"
_THUMBNAIL_SUFFIX_PATTERN = r"(?i)[._-](thumb|thumbnail)$"
_PROMPT_FILE_NAMES = ("metadata.jsonl", "metadata.json", "prompt.txt")


def skip_derived_images(records: pd.DataFrame, is_candidate: pd.Series) -> pd.DataFrame:
    """Skip the contact sheets and thumbnails among the `records` in the mask `is_candidate`.

    A file is skipped only if the source also has the images that it was made from.
    """
    paths = records.path
    is_sheet, in_grid_directory = (
        paths.str.count(_CONTACT_SHEET_PATTERN).gt(0),
        paths.str.count(_GRID_DIRECTORY_PATTERN).gt(0),
    )
    if is_sheet.any():
        is_sheet &= _has_samples(paths, is_sheet)
    if in_grid_directory.any() and paths.str.contains("2img-images/", regex=False).any():
        is_sheet |= in_grid_directory
    stems = strip_image_suffix(paths)
    is_thumbnail = stems.str.count(
        f"{_THUMBNAIL_DIRECTORY_PATTERN}|{_THUMBNAIL_SUFFIX_PATTERN.removeprefix('(?i)')}"
    ).gt(0)
    if is_thumbnail.any():
        is_thumbnail &= _has_original(stems, is_thumbnail)
    is_skipped = is_candidate & (is_sheet | is_thumbnail) & ~records.offline
    if not is_skipped.any():
        return records
    statuses = records.status.mask(is_skipped, THUMBNAIL_STATUS).mask(is_skipped & is_sheet, CONTACT_SHEET_STATUS)
    return records.assign(status=statuses, image_id=records.image_id.mask(is_skipped))


def _has_original(stems: pd.Series, is_thumbnail: pd.Series) -> pd.Series:
    """Return a mask of the `stems` with an original of the same name under their thumbnail directory's parent."""
    names = stems.str.replace(r"^.*/", "", regex=True)
    original_names = strip_image_suffix(names.str.replace(_THUMBNAIL_SUFFIX_PATTERN, "", regex=True))
    parents = stems.str.replace(f"{_THUMBNAIL_DIRECTORY_PATTERN}.*$|(^|/)[^/]*$", "", n=1, regex=True)
    originals = {
        (ancestor, stem.name)
        for stem in map(PurePosixPath, stems[~is_thumbnail & is_in(names, original_names[is_thumbnail])])
        for ancestor in stem.parents
    }
    keys = zip(map(PurePosixPath, parents), original_names, strict=True)
    return pd.Series([key in originals for key in keys], stems.index)


def _has_samples(paths: pd.Series, is_sheet: pd.Series) -> pd.Series:
    """Return a mask of the `paths` whose directory has a `samples` directory, or otherwise only numbered images."""
    directories = paths.str.replace(r"[^/]*$", "", n=1, regex=True)
    is_numbered = paths.str.count(r"(?i)(^|/)((sample|image|seed)[_-]?)?\d+\.\w+$").gt(0)
    is_first_sheet = paths.str.count(r"(^|/)[^/\d]*$").gt(0)  # `grid_1.png` among other images may be a subject.
    has_only_numbered = is_in(directories, directories[is_numbered]) & ~is_in(
        directories, directories[~is_numbered & ~is_sheet]
    )
    return is_in(directories + "samples/", directories) | (has_only_numbered & is_first_sheet)


def fill_from_prompt_directories(
    records: pd.DataFrame, source: Source, root: str, metadata_files: Mapping[str, bytes | Path]
) -> pd.DataFrame:
    """Fill the prompt and kind of `records` in per-prompt directories, and group them by the parent directory.

    Such a directory has one of `_PROMPT_FILE_NAMES` with a single prompt, and is numbered or named after that prompt.
    `metadata_files` are the `SourceScan.catalogs` under `root`.
    """
    if source.kind not in (None, "generated"):
        return records
    paths = records.path[records.kind.fillna("generated").eq("generated") & ~records.offline]
    directories = paths.str.replace(r"(^|/)((samples|images)/)?[^/]*$", "", n=1, regex=True)
    prompt_by_directory = {
        directory: prompt
        for directory in directories.unique()
        if directory and (prompt := _read_directory_prompt(root, directory, metadata_files))
    }
    if not prompt_by_directory:
        return records
    prompts = directories.map(prompt_by_directory).dropna().astype("str")
    records = records.assign(prompt=records.prompt.fillna(prompts))
    if not source.kind:
        records.loc[prompts.index, "kind"] = "generated"
    if source.match_names:  # The file names are sample numbers.
        records["prompt_id"] = records.prompt_id.fillna(directories[prompts.index].str.replace(r"^.*/", "", regex=True))
    if source.group_level is None:
        parent_directories = get_relative_directories(source, records)[prompts.index].str.replace(
            r"(^|/)[^/]*(/(samples|images))?$", "", n=1, regex=True
        )
        records.loc[prompts.index, "at_folder"] = parent_directories
    return records


def _read_directory_prompt(root: str, directory: str, metadata_files: Mapping[str, bytes | Path]) -> str | None:
    for file_name in _PROMPT_FILE_NAMES:
        file = metadata_files.get(f"{directory}/{file_name}", b"" if is_url(root) else Path(root, directory, file_name))
        if prompt := parse_sidecar(file) if isinstance(file, bytes) else extract_prompt(read_sidecar_text(file)):
            name = re.sub(r"(?i)^(prompt[ _-]?)?\d+", "", directory.rpartition("/")[2])
            return prompt if slugify_name(prompt).startswith(slugify_name(name)) else None
    return None
