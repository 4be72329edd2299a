"""The `select` job: two passes over the stored codes, one shard at a time, and a catalog of the top-scoring images."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from interp.autointerp.label_table import build_label_table
from interp.autointerp.vocabulary import MIN_VOCABULARY_SIZE
from interp.corpus.original_images import get_embedding_uris, get_image_uris
from interp.corpus.precomputed.embedding_selection import EMBEDDING_ROW_COLUMN
from interp.corpus.records import read_records
from interp.exemplars.image_lookup import ImageLookup
from interp.profiles.image_filters import find_placeholder_ids
from interp.profiles.targets import pool_target_profile, resolve_target_images
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.tabular.tables import escape_formulas, write_table
from interp.text import format_count
from interp.tuning.deduplication import DeduplicationResult, deduplicate_ranking
from interp.tuning.selection_scores import TargetScorer
from interp.workspace.manifest import Manifest
from interp.workspace.store import Store
from sae.errors import UserError

RANK_COLUMN, SCORE_COLUMN = "selection_rank", "selection_score"


class ImageSelection(NamedTuple):
    catalog: pd.DataFrame
    target: str
    target_count: int
    pool_count: int
    requested_count: int
    deduplication: DeduplicationResult


def select_images(
    context: Context,
    target_groups: str | Sequence[str],
    limit: int,
    pool_groups: str | Sequence[str],
    aesthetic_only: bool,
) -> ImageSelection:
    """Return the `limit` distinct images of `pool_groups`, by default all, that best match `target_groups`."""
    store, manifest = context.store, context.store.read_manifest()
    concept_mask, image_lookup, records = (
        _build_concept_mask(context, aesthetic_only),
        ImageLookup(store, manifest),
        read_records(store, manifest),
    )
    records = records[records["status"].eq("ok")]
    records["_row"] = image_lookup.find_rows(records["image_id"].to_numpy())
    target_name, target_records, bundled_profiles = resolve_target_images(context, records, target_groups)
    if pool_groups:
        records = resolve_target_images(context, records, pool_groups)[1]
    in_target, in_pool = np.zeros((2, len(image_lookup)), bool)
    in_target[target_records["_row"].to_numpy(np.int64)] = True
    in_pool[records["_row"].to_numpy(np.int64)] = True
    in_pool[image_lookup.find_rows(find_placeholder_ids(records))] = False
    in_pool &= ~in_target
    if not (pool_count := int(in_pool.sum())):
        raise UserError(
            f"There are no images outside {target_name} to choose from. Add a pool with `louvre add SOURCE`."
        )

    code_sums = np.zeros((2, len(concept_mask)))
    for row_slice, codes in _iterate_codes(context, manifest, "Profiling the pool"):
        code_sums += np.stack([in_target[row_slice], in_pool[row_slice]]).astype(np.float32) @ codes
    target = pool_target_profile(target_name, code_sums[0], int(in_target.sum()), bundled_profiles, pd.Index([]))
    if not (target.mean[concept_mask].any() and code_sums[1, concept_mask].any()):
        raise UserError(
            f"{target_name} or the pool shows none of the concepts that count. Name another target or pool."
        )
    scorer, scores = (
        TargetScorer.from_profiles(target.mean, code_sums[1] / pool_count, concept_mask),
        np.empty(len(image_lookup), np.float32),
    )
    for row_slice, codes in _iterate_codes(context, manifest, "Scoring the pool"):
        scores[row_slice] = scorer.compute_scores(codes)

    # Ties are broken by image id, so that the order in which sources were added does not matter.
    ranking = image_lookup.rows_by_id[in_pool[image_lookup.rows_by_id]]
    ranking = ranking[np.argsort(-scores[ranking], kind="stable")]
    deduplication = deduplicate_ranking(
        image_lookup, ranking, image_lookup.rows_by_id[in_target[image_lookup.rows_by_id]], limit
    )
    if not len(deduplication.rows):
        raise UserError(
            f"Every image of the pool is blank or a copy of one of {target_name}. Add a pool of other images."
        )
    return ImageSelection(
        _build_catalog(store, records, deduplication.rows, scores),
        target_name,
        target.n_images,
        pool_count,
        limit,
        deduplication,
    )


def _build_concept_mask(context: Context, aesthetic_only: bool) -> np.ndarray:
    concepts = build_label_table(context.get_dictionary_store())
    concept_mask = ~concepts["excluded"] & (concepts["aesthetic"].fillna(False) if aesthetic_only else True)
    if aesthetic_only and concept_mask.sum() < MIN_VOCABULARY_SIZE:
        raise UserError(
            f"Only {concept_mask.sum()} concepts are labelled as aesthetic, and {MIN_VOCABULARY_SIZE} are needed. "
            "Run `louvre label --top all`, or leave out --aesthetic-only."
        )
    return concept_mask.to_numpy(bool)


def _iterate_codes(context: Context, manifest: Manifest, task_name: str) -> Iterator[tuple[slice, sparse.csr_array]]:
    dictionary_store, start = context.get_dictionary_store(), 0
    with context.progress.task(task_name, sum(manifest.shards.values())) as report_progress:
        for shard, size in manifest.shards.items():
            yield slice(start, start + size), dictionary_store.read_codes(shard)[0]
            report_progress(start := start + size)


def _build_catalog(store: Store, records: pd.DataFrame, rows: np.ndarray, scores: np.ndarray) -> pd.DataFrame:
    """Return a catalog of `rows`. For an image with several records, use the first whose file is available."""
    selected_records = records[records["_row"].isin(rows)].sort_values("offline", kind="stable").drop_duplicates("_row")
    selected_records = selected_records.iloc[pd.Index(selected_records["_row"]).get_indexer(rows)].reset_index(
        drop=True
    )
    selected_records = selected_records.assign(
        path=get_image_uris(store, selected_records),
        **{RANK_COLUMN: selected_records.index + 1, SCORE_COLUMN: scores[rows]},
    )
    selected_records[EMBEDDING_ROW_COLUMN] = get_embedding_uris(store, selected_records)
    selected_records = selected_records.drop(
        columns=["_row", "status", "offline", "source", "date_source"], errors="ignore"
    )
    leading_columns = [RANK_COLUMN, SCORE_COLUMN, "path", "kind", "group"]
    return selected_records[
        [*leading_columns, *selected_records.dropna(axis=1, how="all").columns.drop(leading_columns)]
    ]


def write_selection(selection: ImageSelection, path: Path) -> Outcome:
    """Write the catalog of `selection` to `path`, and return a summary."""
    catalog, deduplication = selection.catalog, selection.deduplication
    write_table(escape_formulas(catalog) if path.suffix.lower() in (".csv", ".tsv") else catalog, path)
    lines = [
        f"{len(catalog):,} of {format_count(selection.pool_count, 'image')} chosen for their match to "
        f"{selection.target} ({format_count(selection.target_count, 'image')}), and written to {path}."
    ]
    if len(catalog) < selection.requested_count:
        lines.append(f"That is all there are, short of the {selection.requested_count:,} asked for.")
    skipped_counts = {
        "like_the_target": deduplication.target_duplicate_count,
        "like_each_other": deduplication.pool_duplicate_count,
        "blank": deduplication.blank_count,
    }
    reason_labels = ("near-duplicates of the target", "near-duplicates of a better image", "blank")
    if reasons := [
        f"{text} ({image_count:,})"
        for text, image_count in zip(reason_labels, skipped_counts.values(), strict=True)
        if image_count
    ]:
        lines.append(f"Passed over: {', '.join(reasons)}.")
    if nonpositive_count := int((catalog[SCORE_COLUMN] <= 0).sum()):
        lines.append(
            f"The last {nonpositive_count:,} score 0 or less: they are more like the pool than like the target."
        )
    kind_counts = {str(kind): int(image_count) for kind, image_count in catalog["kind"].value_counts().items()}
    lines.append(
        "By their catalogs' kinds: "
        f"{', '.join(f'{kind} ({image_count:,})' for kind, image_count in kind_counts.items())}."
    )
    details = {"path": str(path), "selected": len(catalog), "pool": selection.pool_count, "target": selection.target}
    details |= {"target_images": selection.target_count, "passed_over": skipped_counts, "kinds": kind_counts}
    return Outcome("select", "\n  ".join(lines), details)
