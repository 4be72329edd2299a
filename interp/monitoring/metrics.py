"""One checkpoint's metrics and its changes from another, computed with the audit's statistics."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from interp.audit.reference_comparison import ReferenceSet, compute_reference_similarities
from interp.monitoring.config import PAIRING_COLUMNS
from interp.monitoring.sample_storage import EncodedSamples
from interp.stats.cells import MAX_BLOCKS, Cohort
from interp.stats.distances import estimate_distance
from interp.stats.permutation import MIN_PROMPTS
from interp.stats.reference_similarity import REFERENCE_KINDS
from interp.stats.resampling import VarianceEstimate, estimate_jackknife_variance, normalize_vectors
from interp.stats.shifts import compute_shifts

_DECIMALS = 10  # Equal profiles are then at a distance of exactly 0.


@dataclass(frozen=True)
class ReferenceProfiles:
    """The reference and target profiles, over the vocabulary's concepts."""

    references: Mapping[str, ReferenceSet]
    target: np.ndarray | None = None

    def compute_similarities(self, code_sums: np.ndarray) -> dict[str, np.ndarray]:
        """Return the "margin" and the "target" similarity, where available, of each profile in `code_sums`."""
        profiles, metrics = normalize_vectors(code_sums), {}
        if all(reference_kind in self.references for reference_kind in REFERENCE_KINDS):
            metrics["margin"] = profiles @ (self.references["photo"].direction - self.references["artwork"].direction)
        if self.target is not None:
            metrics["target"] = profiles @ normalize_vectors(self.target)
        return metrics


def _build_cohort(*groups: tuple[pd.DataFrame, sparse.csr_array]) -> Cohort:
    """Return a paired cohort of `groups`. Prompts get the audit's keys, so that they fall into the same blocks."""
    rows = pd.concat(
        [group_rows.assign(group=str(group_index)) for group_index, (group_rows, _) in enumerate(groups)],
        ignore_index=True,
    )
    rows = rows.assign(
        prompt="id " + rows["prompt_id"], image_id=rows["prompt_id"] + " " + rows["seed"], row=rows.index
    )
    codes = sparse.vstack([codes for _, codes in groups], format="csr")
    return Cohort.from_rows(None, rows, codes, paired=True, seed=0)


def measure_samples(samples: EncodedSamples, reference_profiles: ReferenceProfiles) -> dict[str, float]:
    """Return the sample counts, reference similarities and mean CLIP score of `samples`."""
    usable_rows = samples.usable_rows
    metrics: dict[str, float] = {
        "n_images": len(usable_rows),
        "n_failed": len(samples.rows) - len(usable_rows),
        "n_prompts": usable_rows["prompt_id"].nunique(),
    }
    if usable_rows.empty:
        return metrics
    cohort = _build_cohort((usable_rows, samples.codes[usable_rows.index]))
    references = {
        reference_kind: ReferenceSet(reference.names, reference.sums)
        for reference_kind, reference in reference_profiles.references.items()
    }
    metrics |= (
        compute_reference_similarities(cohort, references)
        .iloc[0][[*REFERENCE_KINDS, "margin", "margin_low", "margin_high"]]
        .to_dict()
    )
    # A mean over a subset of the samples would not be comparable between checkpoints.
    clip_score = (
        usable_rows.groupby("prompt_id")["clip_score"].mean().mean()
        if usable_rows["clip_score"].notna().all()
        else np.nan
    )
    return metrics | {
        "target": float(reference_profiles.compute_similarities(cohort.means[0]).get("target", np.nan)),
        "clip_score": clip_score,
    }


def compare_samples(
    reference_samples: EncodedSamples, candidate_samples: EncodedSamples, reference_profiles: ReferenceProfiles
) -> tuple[dict[str, float], pd.DataFrame | None]:
    """Return the change metrics and per-concept shifts, over the prompts and seeds usable in both sample sets.

    The table is None below `MIN_PROMPTS` paired prompts. Its `concept` is a column index of the codes.
    """
    pairs = reference_samples.usable_rows.reset_index().merge(
        candidate_samples.usable_rows.reset_index(), on=PAIRING_COLUMNS, suffixes=("_a", "_b")
    )
    metrics: dict[str, float] = {
        "n_paired": len(pairs),
        "n_paired_prompts": (prompt_count := pairs["prompt_id"].nunique()),
    }
    if prompt_count < MIN_PROMPTS:
        return metrics, None
    paired_cohort = _build_cohort(
        (pairs, reference_samples.codes[pairs["index_a"]]), (pairs, candidate_samples.codes[pairs["index_b"]])
    )
    distance_estimate = estimate_distance(paired_cohort)
    metrics |= {
        "drift": abs(round(distance_estimate.distance, _DECIMALS)),
        "drift_floor": round(distance_estimate.floor, _DECIMALS),
    }

    block_sums = np.array(
        [paired_cohort.compute_block_sums(generator_index, min(MAX_BLOCKS, prompt_count)) for generator_index in (0, 1)]
    )
    full_estimates, jackknife_estimates = (
        reference_profiles.compute_similarities(block_sums.sum(axis=1)),
        reference_profiles.compute_similarities(block_sums.sum(axis=1, keepdims=True) - block_sums),
    )
    for name, (value_before, value_after) in full_estimates.items():
        metrics |= _build_change_columns(
            name,
            value_after - value_before,
            estimate_jackknife_variance(
                value_after - value_before, jackknife_estimates[name][1] - jackknife_estimates[name][0]
            ),
        )
    if (clip_changes := pairs["clip_score_b"] - pairs["clip_score_a"]).notna().all():
        clip_changes = clip_changes.groupby(pairs["prompt_id"]).mean()
        metrics |= _build_change_columns(
            "clip", clip_changes.mean(), VarianceEstimate(clip_changes.var() / prompt_count, prompt_count - 1)
        )
    table = compute_shifts(paired_cohort).rename(columns={"mean_a": "before", "mean_b": "after"})
    return metrics, table[["concept", "before", "after", "effect", "ci_low", "ci_high", "p"]]


def _build_change_columns(name: str, change: float, variance_estimate: VarianceEstimate) -> dict[str, float]:
    change_with_interval = np.round([change, *variance_estimate.compute_interval(change)], _DECIMALS) + 0.0
    return dict(
        zip(
            (f"{name}_change{suffix}" for suffix in ("", "_low", "_high")),
            map(float, change_with_interval),
            strict=True,
        )
    )
