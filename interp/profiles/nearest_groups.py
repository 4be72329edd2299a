"""The groups nearest to a profile or an image, and a two-dimensional layout of groups."""

import numpy as np
import pandas as pd
from scipy import sparse

MAX_MAPPED_GROUPS = 500
_MAX_ITERATIONS = 200


class ProfileIndex:
    """Aesthetic profiles, compared by cosine similarity over the concepts in `concept_mask`."""

    def __init__(self, names: pd.DataFrame, means: sparse.csr_array, concept_mask: np.ndarray) -> None:
        """`names` has a row for each row of `means`, with at least `n_images`."""
        self.names, self._concept_mask = names.reset_index(drop=True), concept_mask
        masked_means = means.data.astype(np.float32) * concept_mask[means.indices]
        self._unit_profiles = sparse.csr_array((masked_means, means.indices, means.indptr), means.shape)
        norms = np.sqrt(self._unit_profiles.power(2).sum(axis=1))
        self._unit_profiles.data /= np.repeat(np.where(norms > 0, norms, 1), np.diff(means.indptr))

    def find_nearest_groups(self, concepts: pd.Series, activations: pd.Series) -> pd.DataFrame:
        """Return `names` by `similarity` to the `activations` of `concepts`; no rows if all of those are masked out."""
        vector = np.zeros(len(self._concept_mask), np.float32)
        vector[concepts.to_numpy(np.int64)] = activations
        vector *= self._concept_mask
        if not vector.any():
            return self.names.assign(similarity=0.0).head(0)
        similarity = np.minimum(self._unit_profiles @ (vector / np.linalg.norm(vector)), 1)
        return self.names.assign(similarity=similarity).sort_values("similarity", ascending=False, kind="stable")

    def compute_layout(self, mask: pd.Series) -> pd.DataFrame:
        """Return the rows of `names` in `mask` with `x` and `y`, at most the `MAX_MAPPED_GROUPS` with most images."""
        names = self.names[mask].nlargest(MAX_MAPPED_GROUPS, "n_images").sort_index()
        unit_profiles = self._unit_profiles[names.index.to_numpy()].toarray()
        x, y = _embed_in_plane(np.maximum(1 - unit_profiles @ unit_profiles.T, 0)).T
        return names.assign(x=x, y=y)


def _embed_in_plane(distances: np.ndarray) -> np.ndarray:
    """Apply metric multidimensional scaling to `distances`. Starting from the classical solution is deterministic."""
    from sklearn.manifold import smacof

    np.fill_diagonal(distances, 0)
    if not distances.any():
        return np.zeros((len(distances), 2))
    centring_matrix = np.eye(len(distances)) - 1 / len(distances)
    eigenvalues, eigenvectors = np.linalg.eigh(-centring_matrix @ distances**2 @ centring_matrix / 2)
    initial_layout = eigenvectors[:, :-3:-1] * np.sqrt(np.maximum(eigenvalues[:-3:-1], 1e-9))
    return smacof((distances + distances.T) / 2, init=initial_layout, n_init=1, max_iter=_MAX_ITERATIONS, eps=1e-6)[0]
