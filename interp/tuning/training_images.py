"""Training images and their captions, from a group or from any source that `add` accepts, without adding it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from interp.corpus.columns import sort_by_storage_order
from interp.corpus.directory_scan import compute_image_id
from interp.corpus.listing import NO_FILE_STATUS, list_source
from interp.corpus.metadata.prompts import read_sidecars
from interp.corpus.original_images import locate_records
from interp.corpus.records import read_records
from interp.corpus.scanning.dataset_metadata import get_captions
from interp.corpus.sources.locations import close_cached_container, read_locations, to_locations, unescape_path
from interp.corpus.sources.uris import is_url
from interp.profiles.selectors import resolve_group
from interp.runtime.context import Context
from interp.text import format_count
from sae.errors import LouvreError, UserError
from sae.images import SUFFIXES

_MAX_MISSING_FRACTION = 0.1
"""Above this fraction, an unmounted disk is more likely than deleted files."""
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")


@dataclass(frozen=True)
class TrainingImages:
    table: pd.DataFrame
    """`image_id`, `path`, `caption` and a location. One row per image, sorted by id, not by file name."""

    def read_files(self) -> Iterator[tuple[int, bytes]]:
        """Yield each row's index and file contents, in the most efficient read order."""
        for row, content in _read_files(self.table):
            if isinstance(content, str) or compute_image_id(content) != self.table["image_id"][row]:
                raise LouvreError(f"{self.table['path'][row]} changed while it was being read. Run this again.")
            yield row, content


def find_training_images(
    context: Context, sources: Sequence[str | Path], default_caption: str, use_image_captions: bool
) -> TrainingImages:
    """Return the distinct readable images of `sources`: paths, URLs or group names.

    `default_caption` applies to images without a caption, or to all unless `use_image_captions`.
    """
    if not sources or not all(map(str, sources)):
        raise UserError("There are no images to train on. Give a catalog, a directory or a group.")
    tables = [
        _list_source_images(context, source) if _is_path_or_url(source) else _list_group_images(context, str(source))
        for source in sources
    ]
    table = _filter_readable_images(context, pd.concat(tables, ignore_index=True))
    caption_texts = (
        _resolve_captions(context, table) if use_image_captions else pd.Series(index=table.index, dtype="str")
    )
    table = table.assign(caption=caption_texts).sort_values(["image_id", "caption"]).drop_duplicates("image_id")
    captioned_count = int(table["caption"].notna().sum())
    fallback_note = f" The others get {default_caption!r}." if captioned_count < len(table) else ""
    context.progress.say(
        f"{format_count(len(table), 'image')} to train on, {captioned_count:,} with captions of their "
        f"own.{fallback_note}"
    )
    return TrainingImages(table.fillna({"caption": default_caption}).reset_index(drop=True))


def _is_path_or_url(source: str | Path) -> bool:
    path = Path(source).expanduser()
    has_path_syntax = str(source).startswith(("/", ".", "~")) or path.suffix.lower() in (*_TABLE_SUFFIXES, *SUFFIXES)
    return isinstance(source, Path) or has_path_syntax or is_url(source) or "*" in source or path.exists()


def _list_source_images(context: Context, uri: str | Path) -> pd.DataFrame:
    listing = list_source(context.store, uri, context.progress, defer_downloads=False)
    if listing.embeddings is not None:
        raise UserError(f"{uri} contains embeddings, and training needs images. Give the images themselves.")
    records = listing.records
    # Every file of a selection is required. A directory's catalog may list files that the directory lacks.
    mask = records["status"].isna() | records["status"].eq("ok")
    mask = mask | records["status"].eq(NO_FILE_STATUS) if listing.source.form == "list" else mask & ~records["offline"]
    return _add_caption_columns(listing.get_locations(context.store).assign(image_id=None), records)[mask]


def _list_group_images(context: Context, group_name: str) -> pd.DataFrame:
    if not context.store.exists():
        raise UserError(
            f"{group_name!r} is not a file or directory, and there is no workspace for it to be a group of. Give -w."
        )
    records = read_records(context.store, context.store.read_manifest())
    try:
        records = resolve_group(records[records["status"].eq("ok")], group_name).records.reset_index(drop=True)
    except UserError as error:
        raise UserError(f"There is no file or directory {group_name!r}. {error}") from error
    location_table = locate_records(context.store, records)
    if len(location_table) < len(records):
        raise UserError(
            f"{group_name} has precomputed embeddings, and training needs images. Give the images themselves."
        )
    return _add_caption_columns(location_table, records)


def _add_caption_columns(location_table: pd.DataFrame, records: pd.DataFrame) -> pd.DataFrame:
    return location_table.assign(path=records["path"], caption=get_captions(records), prompt=records["prompt"])


def _read_files(table: pd.DataFrame) -> Iterator[tuple[int, bytes | str]]:
    """Yield each row's index, with its file contents or the reason that it cannot be read."""
    ordered_table = sort_by_storage_order(table)
    try:
        for index, content in read_locations(to_locations(ordered_table)):
            yield ordered_table.index[index], content
    finally:
        close_cached_container()


def _filter_readable_images(context: Context, table: pd.DataFrame) -> pd.DataFrame:
    """Return the readable rows of `table` with their `image_id`.

    A group's file must be unchanged since it was added.
    """
    image_ids, failures, recorded_ids = {}, {}, table["image_id"].dropna().to_dict()
    with context.progress.task("Reading", len(table)) as report_progress:
        for completed_count, (row, content) in enumerate(_read_files(table), 1):
            if isinstance(content, str):
                failures[row] = content
            elif recorded_ids.get(row, image_id := compute_image_id(content)) == image_id:
                image_ids[row] = image_id
            else:
                failures[row] = "changed since it was added"
            report_progress(completed_count)
    if failures:
        row, reason = min(failures.items())
        description = (
            f"{len(failures):,} of {format_count(len(table), 'image')}, such as {table['path'][row]} ({reason})"
        )
        if len(failures) > _MAX_MISSING_FRACTION * len(table):
            raise UserError(
                f"Too many are missing to train on the rest: {description}. Restore them, or name the others."
            )
        context.progress.say(f"Left out: {description}.")
    if not image_ids:
        raise UserError("None of these files is a readable image. Give others.")
    return table.loc[sorted(image_ids)].assign(image_id=pd.Series(image_ids, dtype="str"))


def _resolve_captions(context: Context, table: pd.DataFrame) -> pd.Series:
    """Return each row's caption: from the catalog, else a sidecar text file, else the generation prompt."""
    catalog_captions = table["caption"].astype("str").str.strip().replace("", None)
    uncaptioned_files = table[catalog_captions.isna() & table["packing"].eq("") & ~table["file"].str.contains("://")]
    sidecar_captions, invalid_sidecars = read_sidecars(
        uncaptioned_files["file"].map(lambda file: Path(unescape_path(file)))
    )
    if invalid_sidecars:
        context.progress.say(
            f"Empty, too long or not UTF-8: {format_count(len(invalid_sidecars), 'caption file')}, as "
            f"{invalid_sidecars[0]}."
        )
    return catalog_captions.fillna(sidecar_captions).fillna(table["prompt"].astype("str")).astype("str")
