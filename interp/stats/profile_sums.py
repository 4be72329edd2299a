"""Aesthetic and style profiles of groups, from sparse codes."""

import numpy as np
import pandas as pd
from scipy import sparse

from steering.profiles import compute_style_weights


def build_pooling_matrix(
    pools: np.ndarray, members: np.ndarray, weights: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    """Return the (pools, members) matrix whose product with the members' rows is each pool's weighted sum."""
    return sparse.csr_array((weights.astype(np.float64), (pools, members)), shape=shape)


class ProfileSums:
    """Weighted sums of activation and of presence for each group, accumulated a shard at a time."""

    def __init__(self, group_count: int, concept_count: int) -> None:
        self._total_weights = np.zeros(group_count)
        self._image_counts = np.zeros(group_count, np.int64)
        # Activation and presence are packed as the real and imaginary parts of one sparse matrix.
        self._partial_sums = [sparse.coo_array((group_count, concept_count), dtype=np.complex128)]

    def add_batch(self, weights: sparse.csr_array, codes: sparse.csr_array) -> None:
        """Accumulate `codes`, of shape (images, concepts), with `weights` of shape (groups, images)."""
        self._total_weights += weights.sum(axis=1)
        self._image_counts += np.diff(weights.indptr)
        packed_codes = sparse.csr_array(
            (codes.data + 1j * (codes.data > 0), codes.indices, codes.indptr), shape=codes.shape
        )
        self._partial_sums.append((weights @ packed_codes).tocoo())
        # Merging only when the new parts have more entries than the old keeps the time linear for any group count.
        if sum(partial_sum.nnz for partial_sum in self._partial_sums) > 2 * self._partial_sums[0].nnz:
            self._partial_sums = [self._merge_partial_sums()]

    def _merge_partial_sums(self) -> sparse.coo_array:
        entry_values, row, column = (
            np.concatenate([getattr(partial_sum, name) for partial_sum in self._partial_sums])
            for name in ("data", "row", "col")
        )
        return sparse.csr_array((entry_values, (row, column)), shape=self._partial_sums[0].shape).tocoo()

    def to_table(self, names: pd.DataFrame, min_presence: float, strength: float) -> pd.DataFrame:
        """Return the non-zero rows of the profiles. `names` has each group's kind, group and cohort."""
        merged_sums = self._merge_partial_sums()
        mean, presence = (
            merged_sums.data.real / self._total_weights[merged_sums.row],
            merged_sums.data.imag / self._total_weights[merged_sums.row],
        )
        table = names[["kind", "group", "cohort"]].astype("str").iloc[merged_sums.row]
        return table.reset_index(drop=True).assign(
            concept=merged_sums.col.astype(np.int64),
            mean=mean,
            presence=np.minimum(presence, 1),
            style_weight=compute_style_weights(mean, presence, min_presence, strength),
            n_images=self._image_counts[merged_sums.row],
        )
