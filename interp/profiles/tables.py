"""From records and codes to the `profiles` and `deviations` tables, in one pass over the codes."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from interp.profiles.computation import TABLE_POLICY, select_images
from interp.stats.cohorts import select_cohort_rows, select_prompted_rows
from interp.stats.deviations import compute_exported_deviations
from interp.stats.profile_sums import ProfileSums, build_pooling_matrix

_RECORD_COLUMNS = ["image_id", "kind", "group", "prompt_set", "prompt_id", "prompt"]


def compute_profile_tables(
    records: pd.DataFrame,
    codes: Iterable[tuple[np.ndarray, sparse.csr_array]],
    concept_count: int,
    min_presence: float,
    strength: float,
    excluded_indices: Sequence[int] = (),
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the profiles of all groups in `records`, and the deviations of generators that share prompts.

    `codes` yields (image ids, their codes) a shard at a time. Only images with both a record and codes count. The
    records at `excluded_indices` count in the profiles, but not in the deviations.
    """
    records = records[_RECORD_COLUMNS].astype("str").reset_index(drop=True).dropna(subset="image_id")
    records = select_images(records, TABLE_POLICY).records
    images = pd.Index(records["image_id"].unique(), dtype=object)
    members = records.drop_duplicates(["kind", "group", "image_id"])
    group_indices, names = _factorize_columns(members, ["kind", "group"])
    membership = build_pooling_matrix(
        images.get_indexer(members["image_id"]), group_indices, np.ones(len(group_indices)), (len(images), len(names))
    )
    candidates = select_prompted_rows(records)
    candidate_images = images.get_indexer(candidates["image_id"])
    is_candidate = np.isin(np.arange(len(images)), candidate_images)

    # Groups need only sums. The codes of prompted images are kept, since cohorts depend on which of them have any.
    profile_sums = ProfileSums(len(names), concept_count)
    is_seen = np.zeros(len(images), bool)
    candidate_codes, candidate_indices = (
        [sparse.csr_array((0, concept_count), dtype=np.float32)],
        [np.empty(0, np.int64)],
    )
    for image_ids, shard_codes in codes:
        image_indices, first_rows = np.unique(images.get_indexer(pd.Index(image_ids, dtype=object)), return_index=True)
        image_indices, first_rows = image_indices[image_indices >= 0], first_rows[image_indices >= 0]
        image_indices, shard_codes = (
            image_indices[~is_seen[image_indices]],
            shard_codes[first_rows[~is_seen[image_indices]]],
        )
        is_seen[image_indices] = True
        profile_sums.add_batch(membership[image_indices].T.tocsr(), shard_codes)
        candidate_codes.append(shard_codes[is_candidate[image_indices]])
        candidate_indices.append(image_indices[is_candidate[image_indices]])
    prompted_codes = sparse.vstack(candidate_codes, format="csr")
    code_rows = pd.Index(np.concatenate(candidate_indices)).get_indexer(candidate_images)
    rows = candidates.assign(row=code_rows)[code_rows >= 0]

    profiles = [
        profile_sums.to_table(names.assign(cohort=None), min_presence, strength),
        _compute_cohort_profiles(select_cohort_rows(rows), prompted_codes, min_presence, strength),
    ]
    deviations = compute_exported_deviations(
        select_cohort_rows(rows[~rows.index.isin(excluded_indices)]), prompted_codes
    )
    return pd.concat(profiles, ignore_index=True), deviations


def _factorize_columns(rows: pd.DataFrame, columns: list[str]) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the index of each row's combination of `columns`, and the combinations in index order."""
    row_groups = rows.groupby(columns, dropna=False)
    return row_groups.ngroup().to_numpy(), row_groups.size().index.to_frame(index=False)


def _compute_cohort_profiles(
    rows: pd.DataFrame, codes: sparse.csr_array, min_presence: float, strength: float
) -> pd.DataFrame:
    """Return each generator's profile on its cohort's `rows`, with equal weight per prompt."""
    group_indices, names = _factorize_columns(rows, ["cohort", "group"])
    seed_counts = rows.groupby(["cohort", "group", "prompt"])["row"].transform("size").to_numpy()
    profile_sums = ProfileSums(len(names), codes.shape[1])
    profile_sums.add_batch(
        build_pooling_matrix(group_indices, rows["row"].to_numpy(), 1 / seed_counts, (len(names), codes.shape[0])),
        codes,
    )
    return profile_sums.to_table(names.assign(kind="generated"), min_presence, strength)
