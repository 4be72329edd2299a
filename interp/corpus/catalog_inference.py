"""Filling null catalog cells from sidecar files, data set layouts, generation parameters and file names."""

from pathlib import Path

import pandas as pd

from interp.corpus.columns import build_location_table, is_in
from interp.corpus.directory_scan import strip_image_suffix, to_printable_name
from interp.corpus.metadata.generation_parameters import (
    GENERATION_PARAMETERS,
    fill_from_generation_parameters,
    parse_sidecar_parameters,
)
from interp.corpus.metadata.layouts import DUPLICATE_WORK_STATUS, fill_from_layout
from interp.corpus.metadata.prompts import (
    MAX_SIDECAR_BYTES,
    derive_prompt_ids,
    iter_sidecars,
    parse_sidecar,
    read_sidecars,
    strip_lora_tags,
)
from interp.corpus.scanning.dataset_metadata import normalize_column_name
from interp.corpus.scanning.scan import read_small_files
from interp.corpus.sources.locations import unescape_path
from interp.corpus.sources.uris import is_url
from interp.text import format_count
from interp.workspace.manifest import Source
from interp.workspace.parquet import TableFile
from sae.errors import UserError

DATASET_CAPTION_COLUMN = "at_text"
"""The caption stored with an image in its data set. A catalog's `caption` may be a later description instead."""


def is_generated(records: pd.DataFrame, source: Source) -> pd.Series:
    """Return a mask of the `records` whose kind, defaulting to that of `source`, is "generated"."""
    return records.kind.fillna(source.kind or "unknown").eq("generated")


def normalize_prompts(prompts: pd.Series) -> pd.Series:
    """Apply `strip_lora_tags` to `prompts`. Empty results become null."""
    return prompts.map({text: strip_lora_tags(text) or None for text in prompts.dropna().unique()}).astype("str")


def fill_prompts(
    records: pd.DataFrame, source: Source, base_uri: str, entries: pd.DataFrame, stored_records: TableFile
) -> list[str]:
    """Fill the null prompts of generated `records`, in place, from data set captions and sidecar files.

    Offline images keep their prompt from `stored_records`. Return a note that counts any invalid sidecars.
    """
    generated_mask = is_generated(records, source)
    dataset_captions = records.pop(DATASET_CAPTION_COLUMN)[generated_mask & records.prompt.isna()]
    invalid_sidecar_names = records.path[dataset_captions.index[dataset_captions.eq("")]].tolist()
    if "caption" in records:
        records["caption"] = records.caption.mask(records.caption.eq(""))
    if not generated_mask.any():
        return []
    records.loc[generated_mask, "prompt"] = normalize_prompts(records.prompt[generated_mask].fillna(dataset_captions))
    unprompted_records = records[generated_mask & records.prompt.isna()]
    standalone_records = unprompted_records[
        unprompted_records.at_packing.isna()
        & unprompted_records["bytes"].gt(0).fillna(False)
        & ~unprompted_records.offline
    ]
    files = build_location_table(base_uri, standalone_records).file
    local_files = files[~files.str.contains("://")].map(lambda file: Path(unescape_path(file)))
    prompts, invalid_sidecars = read_sidecars(local_files)
    sidecar_parameters = {
        index: parse_sidecar_parameters(text) for index, _, text in iter_sidecars(local_files[prompts.notna()])
    }
    records["at_sidecar"] = pd.Series(sidecar_parameters, dtype="str")
    invalid_sidecar_names += [to_printable_name(file.name) for file in invalid_sidecars]
    records["prompt"] = records.prompt.fillna(prompts)
    if is_url(base_uri):
        records["prompt"] = records.prompt.fillna(_fetch_sidecar_prompts(base_uri, standalone_records.path, entries))
    if unprompted_records.offline.any():  # The sidecars of offline images are offline too.
        stored_prompts = (
            stored_records.read(["path", "prompt"]).dropna().drop_duplicates("path").set_index("path").prompt
        )
        records["prompt"] = records.prompt.fillna(
            unprompted_records.path[unprompted_records.offline].map(stored_prompts).astype("str")
        )
    if not invalid_sidecar_names:
        return []
    return [
        f"Not read: {format_count(len(invalid_sidecar_names), 'prompt file')}, such as {invalid_sidecar_names[0]}. "
        f"Each must hold a prompt in UTF-8, in {MAX_SIDECAR_BYTES // 1024} KB at most."
    ]


def _fetch_sidecar_prompts(base_uri: str, paths: pd.Series, entries: pd.DataFrame) -> pd.Series:
    sidecar_paths = (paths + ".txt").where(is_in(paths + ".txt", entries.path), strip_image_suffix(paths) + ".txt")
    sidecar_bytes = read_small_files(
        base_uri, entries[is_in(entries.path, sidecar_paths) & entries["bytes"].le(MAX_SIDECAR_BYTES)]
    )
    return sidecar_paths.map({name: parse_sidecar(file_bytes) for name, file_bytes in sidecar_bytes.items()}).astype(
        "str"
    )


def infer_from_paths_and_columns(records: pd.DataFrame, source: Source, root: str | None) -> pd.DataFrame:
    """Fill `records` from a recognised layout under `root`, and apply `source.group_column`.

    `root` is None for precomputed embeddings. Raise `UserError` if the group column has no values.
    """
    column = normalize_column_name(source.group_column or "")
    has_image_files = root is not None
    if has_image_files:
        group_by_artist = column == "artist" or not source.has_grouping_option
        records = fill_from_layout(records, str(root), kind=source.kind, group=group_by_artist)
        records = records.assign(image_id=records.image_id.mask(records.status.eq(DUPLICATE_WORK_STATUS)))
    # A catalog's `artist` or `generator` has become `group` already, and generation parameters are read later.
    is_supplied_elsewhere = (
        records.group.notna().any()
        if column in ("artist", "generator")
        else has_image_files and column in GENERATION_PARAMETERS
    )
    if column and not is_supplied_elsewhere and not _has_values(records, column):
        filled_columns = [name for name in records.select_dtypes("str") if _has_values(records, name)]
        valid_columns = [name for name in filled_columns if name not in ("status", "image_id") and name[:3] != "at_"]
        raise UserError(
            f"There is no column {source.group_column!r} to group by. Choose from {', '.join(valid_columns)}."
        )
    return _apply_group_column(records, source)


def _has_values(records: pd.DataFrame, column: str) -> bool:
    return column in records and bool(records[column].notna().any())


def _apply_group_column(records: pd.DataFrame, source: Source) -> pd.DataFrame:
    if not source.image_columns:
        return records.assign(group=_get_groups(records, source.group_column))
    groups = records.group
    for column, options in source.image_columns.items():
        column_groups = _get_groups(records, options.group_column)
        if options.group or source.group_level is None:
            column_groups = column_groups.fillna(options.group or column)
        groups = groups.mask(records.at_column.eq(column), column_groups)
    return records.assign(group=groups)


def _get_groups(records: pd.DataFrame, group_column: str | None) -> pd.Series:
    column = normalize_column_name(group_column or "")
    return records[column].astype("str").fillna(records.group) if column in records else records.group


def format_layout_notes(original_records: pd.DataFrame, filled_records: pd.DataFrame, source: Source) -> list[str]:
    """Report what was inferred from a layout, because a directory can resemble WikiArt by coincidence."""
    inferred_rows = filled_records[["kind"]][original_records.movement.isna() & filled_records.movement.notna()]
    if inferred_rows.empty:
        return []
    note = f"Artists and movements of {format_count(len(inferred_rows), 'file')} are from their names, as in WikiArt."
    if source.kind or inferred_rows.kind.notna().all():
        return [note]
    return [f"{note} If they are artworks, add --kind artwork. If not, give their --kind, or --group-level -1."]


def infer_from_generation_parameters(records: pd.DataFrame, source: Source, root: str) -> pd.DataFrame:
    """Fill `records` from the generation parameters in `at_generation`, or else in `at_sidecar`."""
    parameters = records.at_generation.fillna(records.at_sidecar) if "at_sidecar" in records else records.at_generation
    if parameters.isna().all():
        return records
    input_records = records.assign(generation=parameters)  # A catalog may have a column of that name.
    filled_records = fill_from_generation_parameters(
        input_records, root, kind=source.kind, group=not source.has_grouping_option
    )
    filled_records = (
        filled_records.assign(generation=records.generation)
        if "generation" in records
        else filled_records.drop(columns="generation")
    )
    return assign_prompt_ids_from_names(
        _apply_group_column(filled_records, source), source, root, explicitly_requested=False
    )


def assign_prompt_ids_from_names(
    records: pd.DataFrame, source: Source, uri: str, *, explicitly_requested: bool
) -> pd.DataFrame:
    """If `source.match_names` is set, use file names as the default prompt ids of generated `records`.

    With `explicitly_requested`, raise `UserError` if no record is generated.
    """
    if not source.match_names:
        return records
    generated_mask = is_generated(records, source)
    if explicitly_requested and not generated_mask.any():
        raise UserError(f"--match-names is for generated images, and {uri} has none. Add --kind generated.")
    file_names = records.path
    if "at_packing" in records:
        file_names = file_names.mask(records.at_packing.eq("parquet"), records.get("file_name", None))
    if file_names[generated_mask].isna().any() or (source.space and not source.catalogued):
        raise UserError(
            f"The rows of {uri.rpartition('/')[2]} have no file names to match. Give --catalog with their paths."
        )
    return records.assign(prompt_id=records.prompt_id.fillna(derive_prompt_ids(file_names[generated_mask])))
