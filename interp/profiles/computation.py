"""Computing a group's profile: which of its images count, and how they are weighted.

The commands differ in both respects, and each has a `ProfilePolicy` here. Changing one changes published numbers.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from interp.exemplars.image_lookup import ImageLookup, select_distinct_hashes
from interp.profiles.image_filters import find_failed_images
from interp.runtime.context import Context
from interp.stats.cells import Cohort, compute_shuffle_order
from interp.stats.deviations import compute_profile_table


@dataclass(frozen=True)
class ProfilePolicy:
    """The rules that select and weight the images of a profile."""

    duplicates: Literal["keep", "drop_equal_hash", "drop_near_hash"]
    """`drop_equal_hash` compares perceptual hashes within a group, and keeps every generated image with a prompt."""
    drop_failed: bool
    """Whether to drop the generated images that `find_failed_images` reports."""
    weights: Literal["image", "unit"]
    """What has equal weight: each image, or each independent unit (a prompt, a group or an image)."""
    max_images: int | None = None
    sampling: Literal["first", "shuffled"] = "first"
    """How `max_images` applies. `first` takes the leading rows, before any are dropped. `shuffled` takes a
    seeded sample after the rows are assigned to units; a paired comparison is not sampled."""


TABLE_POLICY = ProfilePolicy("keep", drop_failed=False, weights="image")
"""The `profiles` table and groupings. The table's rows for a cohort average the seeds of each prompt first."""
STYLE_POLICY = ProfilePolicy("drop_near_hash", drop_failed=False, weights="image", max_images=2000)
"""`style` and `stylize`. A sample of 2,000 gives a presence to about 0.01."""
COMPARISON_POLICY = ProfilePolicy(
    "drop_equal_hash", drop_failed=True, weights="unit", max_images=5000, sampling="shuffled"
)
"""`compare` and `group_profile`."""
TARGET_POLICY = ProfilePolicy("keep", drop_failed=True, weights="image")
"""The targets of `select`, `finetune` and `monitor`."""
DASHBOARD_POLICY = ProfilePolicy("keep", drop_failed=False, weights="unit", max_images=1000)
"""The intervals on a group's dashboard page."""


class SelectedImages(NamedTuple):
    """The records that a policy keeps, and how many it dropped for each reason."""

    records: pd.DataFrame
    failed_count: int
    duplicate_count: int


class Profile(NamedTuple):
    """The statistics of one group. Each array has a value for each column of the codes."""

    activation_sum: np.ndarray
    """Summed over the units."""
    mean: np.ndarray
    presence: np.ndarray
    active_unit_counts: np.ndarray
    """The number of units in which the concept is active."""
    unit_count: int
    ci_low: np.ndarray
    """With `ci_high`, the 95% interval of `mean`. NaN under image weights, or with too few active units."""
    ci_high: np.ndarray


def select_images(
    records: pd.DataFrame,
    policy: ProfilePolicy,
    context: Context | None = None,
    image_lookup: ImageLookup | None = None,
) -> SelectedImages:
    """Return the `records` that count under `policy`, in their order. Every record must have an `image_id`.

    `context` is required to drop failed images, and `image_lookup` to drop duplicates.
    """
    if policy.max_images is not None and policy.sampling == "first":
        records = records.head(policy.max_images)
    is_failed, is_duplicate = np.zeros((2, len(records)), bool)
    if policy.drop_failed:
        assert context is not None, "policy.drop_failed requires a context"
        if len(generated_records := records[records["kind"].eq("generated")]):
            is_failed = records["image_id"].isin(find_failed_images(context, generated_records).index).to_numpy()
    if policy.duplicates != "keep":
        assert image_lookup is not None, f"policy.duplicates={policy.duplicates!r} requires an image_lookup"
        perceptual_hashes = image_lookup.get_perceptual_hashes(image_lookup.find_rows(records["image_id"]))
        is_duplicate = _find_duplicates(records, perceptual_hashes, policy) & ~is_failed
    is_dropped = is_failed | is_duplicate
    records = records[~is_dropped] if is_dropped.any() else records
    return SelectedImages(records, int(is_failed.sum()), int(is_duplicate.sum()))


def _find_duplicates(records: pd.DataFrame, perceptual_hashes: np.ndarray, policy: ProfilePolicy) -> np.ndarray:
    """Return a mask of the `records` that repeat an earlier one. A hash of 0 means that there is no hash."""
    if policy.duplicates == "drop_near_hash":
        return ~np.isin(np.arange(len(records)), select_distinct_hashes(perceptual_hashes, len(records)))
    has_prompt = records[["prompt", "prompt_id"]].notna().any(axis=1) & records["kind"].eq("generated")
    is_repeated = records[["group"]].assign(perceptual_hash=perceptual_hashes).duplicated()
    return (is_repeated & ~has_prompt).to_numpy() & (perceptual_hashes != 0)


def sample_images(rows: pd.DataFrame, policy: ProfilePolicy) -> pd.DataFrame:
    """Return `rows`, or a seeded sample of `policy.max_images` of them if `policy.sampling` is `shuffled`."""
    if policy.sampling != "shuffled" or policy.max_images is None or len(rows) <= policy.max_images:
        return rows
    return rows.iloc[compute_shuffle_order(rows[["image_id"]], 0)[: policy.max_images]]


def compute_profile(
    code_batches: Iterable[sparse.csr_array],
    concept_count: int,
    policy: ProfilePolicy,
    units: pd.DataFrame | None = None,
) -> Profile:
    """Return the profile of the images whose codes are the rows of `code_batches`, weighted by `policy`.

    Image weights hold one batch in memory at a time. Unit weights require `units`, which has each row's `image_id` and,
    in `prompt`, its unit. `ProfileSums` computes the image-weighted profiles of many groups in one pass.
    """
    if policy.weights == "unit":
        assert units is not None, "policy.weights='unit' requires units"
        cohort = build_cohort([units], sparse.vstack(list(code_batches), format="csr"), paired=True)
        table = compute_profile_table(cohort).set_index("concept").reindex(range(concept_count))
        return Profile(
            activation_sum=cohort.cells.sum(axis=0),
            mean=table["mean"].fillna(0).to_numpy(),
            presence=table["presence"].fillna(0).to_numpy(),
            active_unit_counts=cohort.cells.count_nonzero(axis=0),
            unit_count=cohort.prompt_count,
            ci_low=table["ci_low"].to_numpy(),
            ci_high=table["ci_high"].to_numpy(),
        )
    activation_sum = np.zeros(concept_count)
    active_counts = np.zeros(concept_count, np.int64)
    image_count = 0
    for codes in code_batches:
        activation_sum += np.bincount(codes.indices, codes.data, concept_count)
        active_counts += np.bincount(codes.indices[codes.data > 0], minlength=concept_count)
        image_count += codes.shape[0]
    mean, presence = activation_sum / max(image_count, 1), active_counts / max(image_count, 1)
    ci_low, ci_high = np.full((2, concept_count), np.nan)
    return Profile(activation_sum, mean, presence, active_counts, image_count, ci_low, ci_high)


def build_cohort(tables: Sequence[pd.DataFrame], codes: sparse.csr_array, *, paired: bool, seed: int = 0) -> Cohort:
    """Return a cohort with a generator for each of `tables`, whose rows, concatenated, are those of `codes`."""
    rows = pd.concat([table[["image_id", "prompt"]].assign(group=str(index)) for index, table in enumerate(tables)])
    return Cohort.from_rows(None, rows.assign(row=range(len(rows))), codes, paired=paired, seed=seed)
