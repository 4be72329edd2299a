"""Comparing generators with real images: the two references, and the nearest artists."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from interp.stats.cells import MAX_BLOCKS, Cohort
from interp.stats.permutation import MIN_PROMPTS
from interp.stats.profile_sums import build_pooling_matrix
from interp.stats.reference_similarity import MEASURES, REFERENCE_KINDS
from interp.stats.resampling import combine_variances, estimate_jackknife_variance, normalize_vectors

_NEAREST_ARTIST_COUNT = 5
_RESAMPLE_COUNT = 200
_MAX_MATCHED_CELLS, _MATCHES_PER_CELL = 200, 10


@dataclass(frozen=True)
class ReferenceSet:
    """The summed codes of groups of images, over the vocabulary."""

    names: np.ndarray
    sums: sparse.csr_array
    """Each group's summed codes."""
    generators: frozenset[str] = frozenset()
    """Audited generators that are part of it, and so are not measured against it."""
    sample: tuple[sparse.csr_array, sparse.csr_array] | None = None
    """Some of its images: their codes over the vocabulary, and over the subject concepts."""

    @cached_property
    def direction(self) -> np.ndarray:
        return normalize_vectors(self.sums.sum(axis=0))

    @cached_property
    def jackknife_directions(self) -> np.ndarray:
        """The direction without each group, or each block of groups."""
        group_indices = np.arange(len(self.names))
        block_count = min(MAX_BLOCKS, len(group_indices))
        blocks = (
            build_pooling_matrix(
                group_indices % block_count,
                group_indices,
                np.ones(len(group_indices)),
                (block_count, len(group_indices)),
            )
            @ self.sums
        ).toarray()
        return normalize_vectors(blocks.sum(axis=0) - blocks)


def _get_reference_directions(references: Mapping[str, ReferenceSet], name: str, concept_count: int) -> np.ndarray:
    """Return the references' unit profiles, (2, concepts); NaN for one that is missing or contains generator `name`."""
    usable_references = {
        reference_kind: reference
        for reference_kind, reference in references.items()
        if name not in reference.generators
    }
    return np.array(
        [
            usable_references[reference_kind].direction
            if reference_kind in usable_references
            else np.full(concept_count, np.nan)
            for reference_kind in REFERENCE_KINDS
        ]
    )


def _append_margin(similarities: np.ndarray) -> np.ndarray:
    return np.concatenate([similarities, similarities[..., :1] - similarities[..., 1:]], axis=-1)


def compute_reference_similarities(cohort: Cohort, references: Mapping[str, ReferenceSet]) -> pd.DataFrame:
    """Return each generator's similarity to `references`, and the margin, with 95% intervals.

    The jackknife is over the generator's prompts and, where a reference has several, over its groups.
    """
    rows = []
    for generator, name in enumerate(cohort.names):
        directions, profile = (
            _get_reference_directions(references, name, cohort.codes.shape[1]),
            normalize_vectors(cohort.means[generator]),
        )
        estimate = _append_margin(directions @ profile)
        ci_low, ci_high = np.full((2, len(MEASURES)), np.nan)
        if (prompt_count := cohort.has_cell[generator].sum()) >= MIN_PROMPTS:
            blocks = cohort.compute_block_sums(generator, min(MAX_BLOCKS, prompt_count))
            variance_estimates = [
                estimate_jackknife_variance(
                    estimate, _append_margin(normalize_vectors(blocks.sum(axis=0) - blocks) @ directions.T)
                )
            ]
            for index, reference_kind in enumerate(REFERENCE_KINDS):
                if reference_kind in references and len(references[reference_kind].names) > 1:
                    jackknife_similarities = np.tile(
                        estimate[:2], (len(references[reference_kind].jackknife_directions), 1)
                    )
                    jackknife_similarities[:, index] = references[reference_kind].jackknife_directions @ profile
                    variance_estimates.append(
                        estimate_jackknife_variance(estimate, _append_margin(jackknife_similarities))
                    )
            ci_low, ci_high = np.clip(combine_variances(*variance_estimates).compute_interval(estimate), [0, 0, -1], 1)
        rows.append([*estimate, *ci_low, *ci_high])
    columns = [f"{measure}{end}" for end in ("", "_low", "_high") for measure in MEASURES]
    return pd.DataFrame(rows, columns=columns).assign(cohort=cohort.name, group=cohort.names)


def compute_matched_margins(
    cohort: Cohort, subjects: sparse.csr_array, references: Mapping[str, ReferenceSet]
) -> np.ndarray:
    """Return each generator's margin against the reference images nearest to its own in the `subjects` codes."""
    cells, margins = cohort.average_by_cell(subjects[cohort.image_row]), np.zeros(len(cohort.names))
    for reference_kind, sign in zip(REFERENCE_KINDS, (1, -1), strict=True):
        sample = references[reference_kind].sample if reference_kind in references else None
        if sample is None:
            return np.full(len(margins), np.nan)
        vocabulary_codes, subject_directions = sample[0], _normalize_sparse_rows(sample[1])
        for generator, name in enumerate(cohort.names):
            subject_similarities = (
                cells[np.flatnonzero(cohort.cell_generator == generator)[:_MAX_MATCHED_CELLS]] @ subject_directions.T
            ).toarray()
            match_count = min(_MATCHES_PER_CELL, subject_similarities.shape[1])
            nearest_indices = np.argpartition(-subject_similarities, match_count - 1, axis=1)[:, :match_count]
            weights = np.bincount(
                nearest_indices.ravel(),
                np.take_along_axis(subject_similarities, nearest_indices, 1).ravel() > 0,
                vocabulary_codes.shape[0],
            )
            cosine = normalize_vectors(weights @ vocabulary_codes) @ normalize_vectors(cohort.means[generator])
            margins[generator] += np.nan if name in references[reference_kind].generators else sign * cosine
    return margins


def compute_adjusted_similarities(cohort: Cohort, references: Mapping[str, ReferenceSet]) -> pd.DataFrame:
    """Return similarities to `references` that are comparable although the generators have different prompts.

    Both the subjects and the number of prompts affect a cosine. Each pair of generators is therefore compared on its
    shared prompts, and the values are a least-squares fit to those differences. With complete data they are the plain
    cosines.
    """
    cohort = cohort.balanced_subset
    generator_count, has_cell = len(cohort.names), cohort.has_cell
    patterns, pattern_indices = np.unique(has_cell, axis=0, return_inverse=True)
    shared_similarities = np.array(
        [
            (
                normalize_vectors(cohort.compute_weighted_sums(generator, patterns))
                @ _get_reference_directions(references, name, cohort.codes.shape[1]).T
            )[pattern_indices]
            for generator, name in enumerate(cohort.names)
        ]
    )
    shared_counts, adjusted_similarities = (
        has_cell.astype(np.float64) @ has_cell.T,
        np.full((generator_count, 2), np.nan),
    )
    for reference_index in range(2):
        differences, raw_similarities = (
            shared_similarities[..., reference_index] - shared_similarities[..., reference_index].T,
            shared_similarities[..., reference_index].diagonal(),
        )
        weights = np.where((shared_counts >= MIN_PROMPTS) & ~np.isnan(differences), shared_counts, 0)
        is_connected = weights.sum(axis=1) > weights.diagonal()
        if is_connected.any():
            laplacian = np.diag(weights.sum(axis=1)) - weights
            fitted_values = np.linalg.lstsq(laplacian, np.nansum(weights * differences, axis=1), rcond=1e-10)[0]
            has_max_prompt_count = is_connected & (
                shared_counts.diagonal() == shared_counts.diagonal()[is_connected].max()
            )
            adjusted_similarities[is_connected, reference_index] = (
                fitted_values + (raw_similarities - fitted_values)[has_max_prompt_count].mean()
            )[is_connected]
    return pd.DataFrame(_append_margin(adjusted_similarities), columns=list(MEASURES)).assign(
        cohort=cohort.name, group=cohort.names
    )


def find_nearest_artists(cohort: Cohort, artists: ReferenceSet, seed: int) -> pd.DataFrame:
    """Return each generator's nearest `artists`, with the fraction of prompt resamples in which each is `first`."""
    directions, rng, frames = _normalize_sparse_rows(artists.sums), np.random.default_rng(seed), []
    for generator, name in enumerate(cohort.names):
        block_count = min(MAX_BLOCKS, cohort.has_cell[generator].sum())
        dot_products = directions @ cohort.compute_block_sums(generator, block_count).T
        cosines = directions @ normalize_vectors(cohort.means[generator])
        top_indices = np.argsort(-cosines, kind="stable")[: min(_NEAREST_ARTIST_COUNT, (cosines > 0).sum())]
        nearest_per_resample = (
            dot_products @ rng.multinomial(block_count, np.full(block_count, 1 / block_count), _RESAMPLE_COUNT).T
        ).argmax(axis=0)
        first_fractions = (
            (nearest_per_resample == top_indices[:, None]).mean(axis=1) if block_count >= MIN_PROMPTS else np.nan
        )
        frame = pd.DataFrame(
            {
                "rank": np.arange(len(top_indices)) + 1,
                "artist": artists.names[top_indices],
                "similarity": cosines[top_indices],
            }
        )
        frames.append(frame.assign(cohort=cohort.name, group=name, first=first_fractions))
    return pd.concat(frames)


def _normalize_sparse_rows(rows: sparse.csr_array) -> sparse.csr_array:
    return sparse.diags_array(1 / np.maximum(np.sqrt(rows.power(2).sum(axis=1)), 1e-12)) @ rows
