"""Querying the image index with an embedding or a direction."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from interp.exemplars.faiss_client import call_faiss_worker
from interp.runtime.context import Context
from sae.errors import UserError


def find_similar_images(context: Context, embedding: np.ndarray, limit: int) -> pd.DataFrame:
    """Return the `image_id` and `distance` of the `limit` images nearest to `embedding`."""
    return pd.DataFrame(_search_index(context, embedding, limit, by_distance=True), columns=["image_id", "distance"])


def find_images_along(context: Context, direction: int | Mapping[int, float] | np.ndarray, limit: int) -> pd.DataFrame:
    """Return the `limit` images with the highest score along `direction`: a concept, a profile or a vector.

    A concept's score is its pre-activation, and a profile's is the weighted sum over its concepts.
    """
    if isinstance(direction, np.ndarray):
        vector, offset = direction, 0.0
    else:
        profile = {direction: 1.0} if isinstance(direction, int | np.integer) else dict(direction)
        dictionary_store = context.get_dictionary_store()
        concepts, weights = (
            [dictionary_store.validate_concept_id(concept) for concept in profile],
            np.array(list(profile.values())),
        )
        # Encoder rows, not decoder rows: they determine the codes.
        vector, offset = (
            weights @ dictionary_store.dictionary.encoder[concepts],
            weights @ dictionary_store.dictionary.encoder_bias[concepts],
        )
    hits = pd.DataFrame(_search_index(context, vector, limit, by_distance=False), columns=["image_id", "score"])
    return hits.assign(score=hits.score + offset)


def _search_index(context: Context, vector: np.ndarray, limit: int, *, by_distance: bool) -> list[tuple[str, float]]:
    store, manifest = context.store, context.store.read_manifest()
    if manifest.space is None or not all(store.get_shard(name).index_path.exists() for name in manifest.shards):
        raise UserError("The image index is not up to date. Run `louvre index`.")
    if vector.shape != (manifest.space.dim,) or not np.isfinite(vector).all() or limit < 1:
        raise UserError(f"A search takes {manifest.space.dim} finite numbers and a count of 1 or more.")
    return call_faiss_worker(store, "search", vector=vector.tolist(), k=int(limit), by_distance=by_distance)
