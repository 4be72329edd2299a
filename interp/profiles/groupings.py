"""Alternative groupings of the images: by a catalog column, by directory, or by clusters of the codes."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse

from sae.errors import UserError

DIRECTORY_GROUPING, TOP_DIRECTORY_GROUPING, CLUSTER = "folder", "top_folder", "cluster"
MAX_CLUSTERS = 12
_EXCLUDED_COLUMNS = ("image_id", "path", "group", "status", "offline")
_ROOT_DIRECTORY_NAME = "(no subfolder)"


def get_group_names(records: pd.DataFrame, by: str) -> pd.Series:
    """Return each record's group under `by`, or null. A catalog column takes precedence over a derived one."""
    if by in records and by not in _EXCLUDED_COLUMNS and records[by].notna().any():
        return records[by]
    if by in (DIRECTORY_GROUPING, TOP_DIRECTORY_GROUPING):
        suffix_pattern = r"(^|/)[^/]*$" if by == DIRECTORY_GROUPING else r"/.*|^[^/]*$"
        return records.path.str.replace(suffix_pattern, "", regex=True).replace("", _ROOT_DIRECTORY_NAME)
    grouping_keys = dict.fromkeys([*_list_grouping_keys(records), CLUSTER])
    raise UserError(f"There is nothing called {by!r} to group by. Use one of: {', '.join(grouping_keys)}.")


def _list_grouping_keys(records: pd.DataFrame) -> list[str]:
    columns = [column for column in records if column not in _EXCLUDED_COLUMNS and records[column].notna().any()]
    return list(dict.fromkeys([*columns, TOP_DIRECTORY_GROUPING, DIRECTORY_GROUPING]))


def list_useful_groupings(records: pd.DataFrame, image_count: int) -> dict[str, list[str]]:
    """Return the group names for each key that gives at least two groups, averaging at least two images.

    A grouping by directory is omitted if it equals the existing groups or the other grouping by directory.
    """
    names_by_key, seen_partitions = {}, [records.groupby(["kind", "group"], sort=False).ngroup().to_numpy()]
    for by in _list_grouping_keys(records):
        group_indices, names = pd.factorize(get_group_names(records, by))
        if by not in records:
            if any(np.array_equal(group_indices, partition) for partition in seen_partitions):
                continue
            seen_partitions.append(group_indices)
        if 2 <= len(names) <= (group_indices >= 0).sum() / 2:
            names_by_key[by] = sorted(names.tolist(), key=str.casefold)
    if CLUSTER not in records and get_default_cluster_count(image_count) >= 2:
        names_by_key[CLUSTER] = build_cluster_names(get_default_cluster_count(image_count))
    return names_by_key


def get_default_cluster_count(image_count: int) -> int:
    """Return the cluster count for `image_count`: 3 for 36, 7 for 200, and `MAX_CLUSTERS` from about 550."""
    return min(MAX_CLUSTERS, round(image_count**0.5 / 2))


def build_cluster_names(cluster_count: int) -> list[str]:
    return [f"Cluster {index + 1}" for index in range(cluster_count)]


def fit_clusters(codes: sparse.csr_array, cluster_count: int) -> Callable[[sparse.csr_array], np.ndarray]:
    """Fit k-means to the normalised `codes`, and return a function from codes to cluster indices; 0 is the largest."""
    from sklearn.cluster import KMeans
    from sklearn.preprocessing import normalize

    if not 2 <= cluster_count <= codes.shape[0]:
        raise UserError(f"Cannot make {cluster_count} clusters. Ask for 2 or more, and no more than there are images.")
    model = KMeans(cluster_count, n_init=3, random_state=0).fit(normalize(_to_int32_indices(codes)))
    size_ranks = np.argsort(np.argsort(-np.bincount(model.labels_, minlength=cluster_count), kind="stable"))
    return lambda new_codes: size_ranks[model.predict(normalize(_to_int32_indices(new_codes)))]


def _to_int32_indices(codes: sparse.csr_array) -> sparse.csr_array:
    """Return `codes` with 32-bit indices, which scikit-learn requires."""
    return sparse.csr_array((codes.data, codes.indices.astype(np.int32), codes.indptr.astype(np.int32)), codes.shape)
