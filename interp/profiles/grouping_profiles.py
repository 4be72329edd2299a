"""A grouping's members and profiles, from one pass over the codes. Nothing is stored."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from interp.exemplars.image_lookup import LazyImageIds
from interp.profiles.computation import TABLE_POLICY, select_images
from interp.profiles.groupings import (
    CLUSTER,
    build_cluster_names,
    fit_clusters,
    get_default_cluster_count,
    get_group_names,
)
from interp.results.reader import Reader
from interp.runtime.context import Context
from interp.stats.profile_sums import ProfileSums, build_pooling_matrix

CLUSTER_SAMPLE_SIZE = 20_000


@dataclass(frozen=True)
class Grouping:
    """The groups that the column or method `by` defines, with their images and profiles."""

    by: str
    members: dict[str, LazyImageIds]
    """The ids of each group's images, in a fixed shuffle."""
    profiles: pd.DataFrame
    """Like the `profiles` table, with `by` as every row's kind, in the order of `members`."""
    means: sparse.csr_array
    """The aesthetic profiles as (groups, concepts), in the same order."""

    def profile(self, name: str) -> pd.DataFrame:
        """Return the rows of `profiles` for the group `name`."""
        index = list(self.members).index(name)
        return self.profiles.iloc[slice(*self.means.indptr[index : index + 2])]


def build_grouping(context: Context, reader: Reader, by: str, cluster_count: int | None = None) -> Grouping:
    """Group the images by `by`: a column, a directory level, or `cluster_count` k-means clusters of their codes."""
    record_index, dictionary_store, settings = (
        reader.record_index,
        context.get_dictionary_store(),
        context.settings.profile,
    )
    image_lookup = record_index.image_lookup

    def iterate_shard_codes(rows: np.ndarray) -> Iterator[tuple[np.ndarray, sparse.csr_array]]:
        for shard, indices, shard_rows in image_lookup.group_by_shard(rows):
            yield rows[indices], dictionary_store.read_codes(shard.name)[0][shard_rows]

    if by == CLUSTER and by not in record_index.records:
        rows = image_lookup.rows_by_id[record_index.live_mask[image_lookup.rows_by_id]]
        cluster_count = max(2, get_default_cluster_count(len(rows))) if cluster_count is None else cluster_count
        # Sorted by id, so that the clusters do not depend on the order in which sources were added.
        assign_clusters = fit_clusters(
            reader.read_codes(LazyImageIds(image_lookup, rows[:CLUSTER_SAMPLE_SIZE])), cluster_count
        )
        cluster_indices = np.empty(len(image_lookup), np.int64)
        for image_rows, codes in iterate_shard_codes(rows):
            cluster_indices[image_rows] = assign_clusters(codes)
        used_clusters, group_indices = np.unique(cluster_indices[rows], return_inverse=True)
        names = [build_cluster_names(cluster_count)[cluster_index] for cluster_index in used_clusters]
    else:
        groups = get_group_names(
            select_images(record_index.records, TABLE_POLICY, context, image_lookup).records, by
        ).dropna()
        group_indices, unique_names = pd.factorize(groups, sort=True)
        rows, names = groups.index.to_numpy(), list(map(str, unique_names))

    # An image that two records put in one group counts once.
    membership = build_pooling_matrix(rows, group_indices, np.ones(len(rows)), (len(image_lookup), len(names))).sign()
    profile_sums = ProfileSums(len(names), dictionary_store.record.concepts)
    for image_rows, codes in iterate_shard_codes(np.unique(rows)):
        profile_sums.add_batch(membership[image_rows].T.tocsr(), codes)
    table = profile_sums.to_table(
        pd.DataFrame({"kind": by, "group": names, "cohort": None}), settings.min_presence, settings.strength
    )
    table = table.astype({"kind": "category", "group": pd.CategoricalDtype(names), "cohort": "category"})
    starts = np.searchsorted(table.group.cat.codes, np.arange(len(names) + 1))
    means = sparse.csr_array((table["mean"], table.concept, starts), (len(names), dictionary_store.record.concepts))
    membership_by_id = membership[image_lookup.rows_by_id].tocsc()
    members = (
        LazyImageIds(image_lookup, image_lookup.rows_by_id[indices])
        for indices in np.split(membership_by_id.indices, membership_by_id.indptr[1:-1])
    )
    return Grouping(by, dict(zip(names, members, strict=True)), table, means)
