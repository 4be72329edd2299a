"""The summary that `add` reports for a source."""

from collections import Counter

import pandas as pd

from interp.corpus.catalog_inference import is_generated
from interp.corpus.columns import is_in
from interp.corpus.directory_groups import find_duplicate_directory_name
from interp.corpus.listing import NO_FILE_STATUS, SourceListing
from interp.corpus.moved_sources import find_missing_sources
from interp.corpus.padding import format_padding_warning
from interp.corpus.sources.uris import get_source_uri
from interp.progress import Outcome
from interp.text import format_count
from interp.workspace.store import Store

_MAX_LISTED_SKIPPED_FILES = 10


def _select_skipped_records(records: pd.DataFrame) -> pd.DataFrame:
    return records[records.status.notna() & records.status.ne("ok")]


def count_skip_reasons(records: pd.DataFrame) -> dict[str, int]:
    """Return the number of skipped `records` by reason, the most frequent first."""
    reason_counts = (
        _select_skipped_records(records[["status"]]).status.str.replace(r":.*", "", regex=True).value_counts()
    )
    return {str(reason): int(record_count) for reason, record_count in reason_counts.items()}


def summarize_source(store: Store, listing: SourceListing, embedded_count: int) -> Outcome:
    """Return the outcome of adding `listing`, of whose images `embedded_count` were newly embedded."""
    records, source = listing.records, listing.source
    is_usable = records.status.eq("ok")
    image_count, offline_count = records.image_id[is_usable].nunique(), int(records.offline.sum())
    lines = [f"{listing.name} has {format_count(image_count, 'image')}, {embedded_count:,} of them new."]
    if listing.moved_from:
        lines.append(f"It has moved here from {listing.moved_from}.")
    for other_name in store.read_manifest().sources:
        outer_uri, inner_uri = sorted([get_source_uri(store, other_name), get_source_uri(store, listing.name)])
        if inner_uri.startswith(f"{outer_uri}/") and _have_same_file_type(store, outer_uri, inner_uri):
            lines.append(
                f"It overlaps the source {other_name}, so some files have two records. `louvre remove` drops one."
            )
    for other_name, _ in find_missing_sources(store):
        other_ids = store.get_records_table(other_name).read(["image_id"]).image_id.dropna()
        if other_name != listing.name and 2 * (shared_count := is_in(other_ids, records.image_id).sum()) > min(
            len(other_ids), image_count
        ):
            overlap_note = f"It shares {format_count(int(shared_count), 'image')} with {other_name}, which is gone."
            lines.append(f"{overlap_note} If that moved here, `louvre remove` it.")
    if listing.embeddings and listing.embeddings.space.normalised:
        lines.append("These embeddings have unit length, so no dictionary of raw ones applies to them.")
    if uncatalogued_count := len(listing.uncatalogued_paths):
        lines.append(
            f"Not in the catalog: {format_count(uncatalogued_count, 'file')}, such as {listing.uncatalogued_paths[0]}."
        )
    lines += _format_duplicate_name_notes(listing, records[is_usable & records.group.isna()])
    if source.group_column and (ungrouped_count := int((is_usable & records.group.isna()).sum())):
        image_phrase = format_count(ungrouped_count, "image")
        lines.append(f"No {source.group_column} is known for {image_phrase}, so they are grouped by directory.")
    generated_records = records[["prompt", "prompt_id"]][is_generated(records, source) & is_usable]
    if not source.catalogued and 0 < 2 * len(generated_records) < is_usable.sum():
        lines.append(
            f"Taken as generated, since their metadata says so: {format_count(len(generated_records), 'image')}, such "
            f"as {records.path[generated_records.index[0]]}. With --kind photo or artwork they are grouped by "
            "directory."
        )
    if unprompted_count := int((generated_records.prompt.isna() & generated_records.prompt_id.isna()).sum()):
        lines.append(
            f"No prompt is known for {format_count(unprompted_count, 'generated image')}. "
            "To compare generators prompt by prompt, put each prompt in NAME.txt beside its image, "
            "or use --match-names if equal file names mean equal prompts."
        )
    lines += listing.notes
    if warning := format_padding_warning(listing.name, source.n_padded, image_count):
        lines.append(warning)
    if deleted_count := listing.deleted_ids[~is_in(listing.deleted_ids, records.image_id)].nunique():
        lines.append(f"No longer in the source, and dropped from results: {format_count(deleted_count, 'image')}.")
    if offline_count:
        lines.append(
            f"Not reachable, and kept: {format_count(offline_count, 'file')}. "
            "To forget such files, `louvre remove` the source and add it again."
        )
    details = {"source": listing.name, "images": image_count, "embedded": embedded_count, "offline": offline_count}
    details |= {"skipped": sum(source.skipped.values()), "reasons": source.skipped, "padded": source.n_padded}
    details |= {"uncatalogued": uncatalogued_count, "without_file": source.skipped.get(NO_FILE_STATUS, 0)}
    return Outcome("add", "\n  ".join(lines + _format_skipped_lines(records, source.skipped)), details)


def _have_same_file_type(store: Store, outer_uri: str, inner_uri: str) -> bool:
    """Return whether both sources read the same type of file: standalone images, containers or embeddings."""
    sources = {get_source_uri(store, name): source for name, source in store.read_manifest().sources.items()}
    file_types = [(sources[uri].packed, bool(sources[uri].space)) for uri in (outer_uri, inner_uri)]
    return file_types[0] == file_types[1]


def _format_duplicate_name_notes(listing: SourceListing, ungrouped_records: pd.DataFrame) -> list[str]:
    source = listing.source
    if source.group or ungrouped_records.empty:
        return []
    if duplicate := find_duplicate_directory_name(source, ungrouped_records):
        name, directories = duplicate
        example = f"{len(directories):,} directories named {name}, such as {directories[0]} and {directories[1]}"
        if source.group_level is not None:
            return [f"Directories of one name are one group, as --group-level asks: {example}."]
        return [f"Directories of one name are separate groups: {example}. --group-level -1 joins them."]
    return []


def _format_skipped_lines(records: pd.DataFrame, reason_counts: dict[str, int]) -> list[str]:
    if not reason_counts:
        return []
    skipped_records = _select_skipped_records(records[["path", "status"]])
    # Select round-robin over the reasons, so that rare ones are listed too.
    rank_within_reason = skipped_records.groupby(skipped_records.status.str.replace(r":.*", "", regex=True)).cumcount()
    listed_records = skipped_records.loc[rank_within_reason.nsmallest(_MAX_LISTED_SKIPPED_FILES).index].sort_index()
    lines = [f"Skipped {row.path}: {row.status}" for row in listed_records.itertuples()]
    if len(skipped_records) == 1:
        return lines
    reason_summary = "; ".join(
        f"{reason}: {record_count:,}" for reason, record_count in Counter(reason_counts).most_common()
    )
    return [
        *lines,
        f"{len(skipped_records):,} skipped in all ({reason_summary}). `louvre export images -o images.csv` lists them.",
    ]
