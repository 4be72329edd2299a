"""Resolving names to the aesthetic profile that `select` ranks images by and that `finetune` optimises toward."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from interp.corpus.records import read_records
from interp.profiles.computation import TARGET_POLICY, compute_profile, select_images
from interp.profiles.selectors import load_selectable_records, resolve_group
from interp.runtime.context import Context
from sae.errors import UserError

_GROUP_COLUMNS = ["kind", "group"]


@dataclass(frozen=True)
class TargetProfile:
    name: str
    mean: np.ndarray
    """Its images' mean codes, over all concepts."""
    n_images: int
    image_ids: pd.Index
    """The ids of its images in the workspace. A bundle-only group has none."""


def find_target(context: Context, like: str | Sequence[str]) -> TargetProfile:
    """Return the pooled profile of the selectors in `like`, under `TARGET_POLICY`."""
    store, dictionary_store = context.store, context.get_dictionary_store()
    manifest = store.read_manifest()
    name, rows, target_bundle_profiles = resolve_target_images(context, read_records(store, manifest), like)
    image_ids = pd.Index(rows["image_id"].unique())

    def read_codes() -> Iterator[sparse.csr_array]:
        for shard in manifest.shards:
            if len(row_indices := np.flatnonzero(image_ids.get_indexer(store.get_shard(shard).read_image_ids()) >= 0)):
                yield dictionary_store.read_codes(shard)[0][row_indices]

    profile = compute_profile(read_codes(), dictionary_store.record.concepts, TARGET_POLICY)
    return pool_target_profile(name, profile.activation_sum, len(image_ids), target_bundle_profiles, image_ids)


def resolve_target_images(
    context: Context, records: pd.DataFrame, like: str | Sequence[str]
) -> tuple[str, pd.DataFrame, pd.DataFrame]:
    """Return the name of the target `like`, its `records`, and the profiles of its bundle-only groups."""
    names = [like] if isinstance(like, str) else list(like)
    if not names:
        raise UserError("There is no target. Give --like a kind, such as artwork, or a group.")
    selectable_records, bundle_profiles = load_selectable_records(context, records)
    selections = [resolve_group(selectable_records, name) for name in names]
    rows = pd.concat([selection.records for selection in selections])
    target_bundle_profiles = bundle_profiles.merge(rows.loc[rows["image_id"].isna(), _GROUP_COLUMNS].drop_duplicates())
    rows = select_images(rows.dropna(subset="image_id"), TARGET_POLICY, context).records
    return " + ".join(dict.fromkeys(selection.name for selection in selections)), rows, target_bundle_profiles


def pool_target_profile(
    name: str, activation_sum: np.ndarray, image_count: int, target_bundle_profiles: pd.DataFrame, image_ids: pd.Index
) -> TargetProfile:
    """Return the target that pools `activation_sum`, over `image_count` local images, with `target_bundle_profiles`."""
    bundle_sums = (target_bundle_profiles["mean"] * target_bundle_profiles["n_images"]).to_numpy(float)
    activation_sum = activation_sum + np.bincount(
        target_bundle_profiles["concept"].to_numpy(int), bundle_sums, len(activation_sum)
    )
    image_count += int(target_bundle_profiles.groupby(_GROUP_COLUMNS)["n_images"].first().sum())
    if not activation_sum.any():
        raise UserError(f"No image of {name} shows any concept, so it has no profile. Name another target.")
    return TargetProfile(name, activation_sum / image_count, image_count, image_ids)
