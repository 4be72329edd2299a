"""The similarity of each aesthetic profile to the artworks and to the photographs."""

import numpy as np
import pandas as pd
from scipy import sparse

REFERENCE_KINDS = ("photo", "artwork")
MEASURES = (*REFERENCE_KINDS, "margin")


def compute_reference_table(names: pd.DataFrame, means: sparse.csr_array) -> pd.DataFrame:
    """Return each profile's cosine to the mean `artwork` and `photo`, and the `margin` of photo over artwork.

    `names` has the kind, group, cohort and n_images of each row of `means`. A group is excluded from its own reference.
    A cosine with an empty reference is null.
    """
    table = names[["kind", "group", "cohort"]]
    for kind in ("artwork", "photo"):
        in_reference = (names["kind"].isin([kind]) & names["cohort"].isna()).to_numpy()
        table[kind] = _compute_leave_one_out_cosines(means, names["n_images"].to_numpy(np.float64) * in_reference)
    return table.assign(margin=table["photo"] - table["artwork"])


def _compute_leave_one_out_cosines(means: sparse.csr_array, weights: np.ndarray) -> np.ndarray:
    """Return each row's cosine to the sum of the other rows of `means` under `weights`, without densifying a row."""
    weighted_sum = weights @ means
    squared_norms, dot_products = means.power(2).sum(axis=1), means @ weighted_sum
    is_contributor = (weights > 0) & (squared_norms > 0)
    is_defined = (squared_norms > 0) & (is_contributor.sum() - is_contributor > 0)
    remainder_squared_norms = weighted_sum @ weighted_sum - 2 * weights * dot_products + weights**2 * squared_norms
    return np.clip(
        (dot_products - weights * squared_norms)
        / np.sqrt(np.where(is_defined, squared_norms * remainder_squared_norms, np.nan)),
        0,
        1,
    )
