"""Style profiles (Equation 2) of images in the workspace. Their codes are stored, so no model is loaded."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from interp.autointerp.label_table import build_label_table
from interp.profiles.computation import STYLE_POLICY, compute_profile, select_images
from interp.profiles.selectors import GroupSelection
from interp.results.reader import Reader
from interp.runtime.context import Context
from sae.errors import UserError
from steering.profiles import shared_style
from steering.styles import StyleProfile


def build_style_profile(
    context: Context, name: str, mean: np.ndarray, presence: np.ndarray, image_count: int, note: str = ""
) -> StyleProfile:
    """Apply Equation 2 with the current settings, without the excluded concepts. `note` is appended to `origin`."""
    dictionary_store, settings = context.get_dictionary_store(), context.settings.profile
    presence = np.where(build_label_table(dictionary_store).excluded, 0, presence)
    profile = shared_style(
        name, dictionary_store.id, mean, presence, image_count, settings.min_presence, settings.strength
    )
    return profile.model_copy(update={"origin": f"{profile.origin} {note}".strip()})


def format_duplicate_note(duplicate_count: int) -> str:
    return f"Near-duplicates left out: {duplicate_count:,}." if duplicate_count else ""


def build_style_from_images(context: Context, reader: Reader, name: str, image_ids: Sequence[str]) -> StyleProfile:
    """Return the style profile of `image_ids` under `STYLE_POLICY`."""
    image_lookup = reader.record_index.image_lookup
    rows = image_lookup.find_rows(image_ids)
    if not len(rows):
        raise UserError(f"{name} has no images. Give at least one.")
    if (rows < 0).any():
        raise UserError(f"There is no image {image_ids[int(rows.argmin())]!r} in this workspace.")
    # Sorted by id, so that neither the sample nor the duplicate that is kept depends on the order of `image_ids`.
    sorted_ids = image_lookup.get_ids(image_lookup.rows_by_id[np.isin(image_lookup.rows_by_id, rows)])
    records = select_images(pd.DataFrame({"image_id": sorted_ids}), STYLE_POLICY, image_lookup=image_lookup).records
    if len(rows) > (STYLE_POLICY.max_images or len(rows)):
        note = f"They are a sample of {len(rows):,}."
    else:
        note = format_duplicate_note(len(rows) - len(records))
    codes = reader.read_codes(records["image_id"].tolist())
    profile = compute_profile([codes], codes.shape[1], STYLE_POLICY)
    return build_style_profile(context, name, profile.mean, profile.presence, profile.unit_count, note)


def build_style_from_selection(
    context: Context, reader: Reader, selection: GroupSelection, bundle_profiles: pd.DataFrame
) -> StyleProfile:
    """Return the style profile of the images of `selection`, or of its groups in `bundle_profiles` if it has none."""
    image_ids = selection.records["image_id"].dropna().unique()
    # A concurrent job may have recorded images since `reader` read the manifest.
    image_ids = image_ids[reader.record_index.image_lookup.find_rows(image_ids) >= 0]
    rows = bundle_profiles.merge(selection.records[["kind", "group"]].drop_duplicates())
    if len(image_ids) or rows.empty:
        return build_style_from_images(context, reader, selection.name, image_ids.tolist())
    image_count = int(rows.groupby(["kind", "group"])["n_images"].first().sum())
    concepts, weights = rows["concept"].to_numpy(int), rows["n_images"] / image_count
    concept_count = context.get_dictionary_store().record.concepts
    mean, presence = (np.bincount(concepts, rows[column] * weights, concept_count) for column in ("mean", "presence"))
    note = "They are in the workspace that the dictionary came from."
    return build_style_profile(context, selection.name, mean, presence, image_count, note)
