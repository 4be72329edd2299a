"""Loading the inputs of an audit from a workspace, in one pass over its shards."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from interp.audit.analysis import AuditData
from interp.audit.inputs import AuditOptions
from interp.audit.reference_comparison import ReferenceSet
from interp.autointerp.vocabulary import MIN_VOCABULARY_SIZE, Vocabulary
from interp.corpus.metadata.generators import fill_generator_metadata
from interp.corpus.records import iter_live_shards, read_records
from interp.profiles.image_filters import (
    build_failure_table,
    find_failed_images,
    get_exclusion_reasons,
    read_image_metadata,
)
from interp.profiles.selectors import load_selectable_records, resolve_group
from interp.runtime.context import Context
from interp.stats.classifier import FeatureLoader
from interp.stats.profile_sums import build_pooling_matrix
from interp.stats.reference_similarity import REFERENCE_KINDS
from interp.workspace.manifest import Manifest
from sae.errors import UserError

MAX_GENERATORS = 200  # the cost is quadratic: every pair is compared
_GROUP_COLUMNS = ["kind", "group"]
_REFERENCE_SAMPLE_SIZE = 4000  # images of each reference that are kept for matching subjects


@dataclass(frozen=True)
class AuditInputs:
    """The `data` to analyse, and the facts about it that the caveats and methods report."""

    data: AuditData
    fit: pd.DataFrame
    failures: pd.DataFrame
    references: dict[str, pd.DataFrame]
    """Each reference's records. A bundle-only group has one record, with no image."""
    unknown_groups: list[str]
    """The groups of unknown kind that are not part of a reference."""
    assumes_generated: bool
    """Whether those are audited as generators, because no image has the kind `generated`."""
    training_image_count: int
    reference_groups: pd.DataFrame
    """side, group, n_images, and whether it is `bundled`."""
    origin: str
    """The dictionary's: "trained", "bundle" or another library's format."""


class _GroupMembership:
    """Which images belong to each group of `records`."""

    def __init__(self, records: pd.DataFrame) -> None:
        self._members = records.dropna(subset="image_id").drop_duplicates([*_GROUP_COLUMNS, "image_id"])
        member_groups = self._members.groupby(_GROUP_COLUMNS)
        self.groups = member_groups.size().reset_index(name="n_images")
        image_indices, self._ids = pd.factorize(self._members["image_id"])
        self._weights = build_pooling_matrix(
            image_indices,
            member_groups.ngroup().to_numpy(),
            np.ones(len(image_indices)),
            (len(self._ids), len(member_groups)),
        )

    def build_matrix(self, image_ids: pd.Series) -> sparse.csr_array:
        """Return the membership matrix, of shape (groups, `image_ids`)."""
        image_indices = self._ids.get_indexer(image_ids)
        member_indices = np.flatnonzero(image_indices >= 0)
        return (
            build_pooling_matrix(
                member_indices,
                image_indices[member_indices],
                np.ones(len(member_indices)),
                (len(image_ids), len(self._ids)),
            )
            @ self._weights
        ).T.tocsr()


def load_audit_inputs(
    context: Context, manifest: Manifest, options: AuditOptions, vocabulary: Vocabulary
) -> AuditInputs:
    """Load the generators' codes, the references that `options` names, and the dictionary's fit to each group."""
    dictionary_store, concepts = context.get_dictionary_store(), vocabulary.table["concept"].to_numpy()
    records = read_records(context.store, manifest)
    selectable_records, bundle_profiles = load_selectable_records(context, records)
    reference_records = {
        reference_kind: _select_reference_records(selectable_records, reference_kind, getattr(options, reference_kind))
        for reference_kind in REFERENCE_KINDS
    }
    unknown_reference_groups = pd.concat([rows[_GROUP_COLUMNS] for rows in reference_records.values()]).query(
        "kind == 'unknown'"
    )["group"]
    is_unknown = records["kind"].eq("unknown") & ~records["group"].isin(unknown_reference_groups)
    assumes_generated = not selectable_records["kind"].eq("generated").any()
    generated_records = records[records["kind"].eq("generated") | (is_unknown & assumes_generated)].assign(
        kind="generated"
    )
    if (generator_count := generated_records["group"].nunique()) > MAX_GENERATORS:
        raise UserError(
            f"{generator_count:,} groups would be audited as generators, and the limit is {MAX_GENERATORS}. Give each "
            "generator one `group` in the catalog, or audit them in several workspaces that share a bundle."
        )
    failure_reasons = find_failed_images(context, generated_records)
    is_usable = ~generated_records.index.isin(get_exclusion_reasons(generated_records, failure_reasons).index)
    if not is_usable.any():
        raise UserError(
            "This workspace has no usable generated images. Add some with `louvre add DIR --kind generated`; "
            "`louvre compare A B` compares artists and other groups."
        )
    audited_records = fill_generator_metadata(generated_records)[is_usable].reset_index(drop=True)

    records_by_reference = {
        reference_kind: rows[~rows["image_id"].isin(failure_reasons.index)]
        for reference_kind, rows in reference_records.items()
    }
    records_by_reference["artists"] = selectable_records[selectable_records["kind"].eq("artwork")]
    memberships = {reference_kind: _GroupMembership(rows) for reference_kind, rows in records_by_reference.items()}
    all_groups = _GroupMembership(selectable_records[~selectable_records["image_id"].isin(failure_reasons.index)])
    can_match_subjects = len(vocabulary.subjects) >= MIN_VOCABULARY_SIZE
    samples = {
        reference_kind: records_by_reference[reference_kind]["image_id"]
        .dropna()
        .drop_duplicates()
        .sort_values()[:_REFERENCE_SAMPLE_SIZE]
        for reference_kind in REFERENCE_KINDS
    }
    required_ids = pd.Index(pd.concat([audited_records["image_id"], *samples.values()]).unique())

    sums_by_reference = {
        reference_kind: sparse.csr_array((len(membership.groups), len(concepts)))
        for reference_kind, membership in memberships.items()
    }
    fit_totals, embedding_sums, code_batches, id_batches = np.zeros((len(all_groups.groups), 5)), 0.0, [], []
    for shard, image_ids, rows in iter_live_shards(context.store, manifest):
        codes, errors = (array[rows] for array in dictionary_store.read_codes(shard.name))
        vocabulary_codes, embeddings = codes[:, concepts], shard.read_embeddings()[rows].astype(np.float64)
        sums_by_reference = {
            reference_kind: code_sums + memberships[reference_kind].build_matrix(image_ids) @ vocabulary_codes
            for reference_kind, code_sums in sums_by_reference.items()
        }
        measures = [errors * embeddings.shape[1], np.einsum("ij,ij->i", embeddings, embeddings), np.diff(codes.indptr)]
        members = all_groups.build_matrix(image_ids)
        fit_totals += members @ np.column_stack([*measures, vocabulary_codes.sum(axis=1), codes.sum(axis=1)])
        embedding_sums = embedding_sums + members @ embeddings
        required_rows = np.flatnonzero(required_ids.get_indexer(image_ids) >= 0)
        code_batches.append(codes[required_rows])
        id_batches.append(image_ids.iloc[required_rows])
    codes, code_index = sparse.vstack(code_batches, format="csr"), pd.Index(pd.concat(id_batches))

    references = {}
    for reference_kind, rows in records_by_reference.items():
        if len(rows):
            references[reference_kind] = _build_reference(
                rows, memberships[reference_kind], sums_by_reference[reference_kind], bundle_profiles, concepts
            )
            if reference_kind in REFERENCE_KINDS and can_match_subjects and rows["image_id"].notna().all():
                sample = codes[code_index.get_indexer(samples[reference_kind])]
                references[reference_kind] = replace(
                    references[reference_kind], sample=(sample[:, concepts], sample[:, vocabulary.subjects])
                )
    artists = references.pop("artists", None)
    image_metadata = read_image_metadata(context, audited_records).reindex(audited_records["image_id"])
    audit_data = AuditData(
        audited_records,
        codes[code_index.get_indexer(audited_records["image_id"])],
        vocabulary.table,
        vocabulary.subjects,
        references,
        artists,
        _create_baseline_loaders(context, image_metadata),
    )
    return AuditInputs(
        audit_data,
        _compute_fit_table(all_groups.groups, fit_totals, np.asarray(embedding_sums)),
        build_failure_table(generated_records, failure_reasons),
        {reference_kind: rows for reference_kind, rows in records_by_reference.items() if reference_kind in references},
        sorted(set(records["group"][is_unknown & records["status"].eq("ok")])),
        assumes_generated,
        int(image_metadata["shard"].isin(dictionary_store.record.shards).sum()),
        pd.concat(
            [
                _count_group_images(
                    records_by_reference[reference_kind], memberships[reference_kind], bundle_profiles
                ).assign(side=reference_kind)
                for reference_kind in REFERENCE_KINDS
            ],
            ignore_index=True,
        ),
        dictionary_store.record.origin,
    )


def load_references(context: Context, options: AuditOptions, concepts: np.ndarray) -> dict[str, ReferenceSet]:
    """Return only the audit's references over `concepts`, for scoring external images. An empty one is omitted."""
    store, dictionary_store = context.store, context.get_dictionary_store()
    manifest = store.read_manifest()
    selectable_records, bundle_profiles = load_selectable_records(context, read_records(store, manifest))
    records_by_reference = {
        reference_kind: rows
        for reference_kind in REFERENCE_KINDS
        if len(rows := _select_reference_records(selectable_records, reference_kind, getattr(options, reference_kind)))
    }
    for reference_kind, rows in records_by_reference.items():
        if len(generated_records := rows[rows["kind"].eq("generated")].dropna(subset="image_id")):
            records_by_reference[reference_kind] = rows[
                ~rows["image_id"].isin(find_failed_images(context, generated_records).index)
            ]
    memberships = {reference_kind: _GroupMembership(rows) for reference_kind, rows in records_by_reference.items()}
    sums_by_reference = {
        reference_kind: sparse.csr_array((len(membership.groups), len(concepts)))
        for reference_kind, membership in memberships.items()
    }
    for shard, image_ids, live_rows in iter_live_shards(store, manifest):
        vocabulary_codes = dictionary_store.read_codes(shard.name)[0][live_rows][:, concepts]
        sums_by_reference = {
            reference_kind: code_sums + memberships[reference_kind].build_matrix(image_ids) @ vocabulary_codes
            for reference_kind, code_sums in sums_by_reference.items()
        }
    return {
        reference_kind: _build_reference(
            rows, memberships[reference_kind], sums_by_reference[reference_kind], bundle_profiles, concepts
        )
        for reference_kind, rows in records_by_reference.items()
    }


def _build_reference(
    rows: pd.DataFrame,
    membership: _GroupMembership,
    code_sums: sparse.csr_array,
    bundle_profiles: pd.DataFrame,
    concepts: np.ndarray,
) -> ReferenceSet:
    names, bundle_sums = _compute_bundle_sums(rows, bundle_profiles, concepts)
    return ReferenceSet(
        np.concatenate([membership.groups["group"].to_numpy(), names]),
        sparse.vstack([code_sums, bundle_sums], format="csr"),
        frozenset(rows["group"][rows["kind"].eq("generated")]),
    )


def _count_group_images(
    rows: pd.DataFrame, membership: _GroupMembership, bundle_profiles: pd.DataFrame
) -> pd.DataFrame:
    bundle_groups = bundle_profiles.drop_duplicates(_GROUP_COLUMNS).merge(
        rows[rows["image_id"].isna()][_GROUP_COLUMNS].drop_duplicates()
    )
    all_groups = pd.concat([membership.groups.assign(bundled=False), bundle_groups.assign(bundled=True)])
    return all_groups[["group", "n_images", "bundled"]].astype({"n_images": "int64"})


def _select_reference_records(records: pd.DataFrame, reference_kind: str, names: tuple[str, ...]) -> pd.DataFrame:
    """Return the `records` that the selectors `names` match, or by default all of `reference_kind`."""
    return (
        pd.concat([resolve_group(records, name).records for name in names])
        if names
        else records[records["kind"].eq(reference_kind)]
    )


def _compute_bundle_sums(
    rows: pd.DataFrame, bundle_profiles: pd.DataFrame, concepts: np.ndarray
) -> tuple[np.ndarray, sparse.csr_array]:
    """Return the names of the bundle-only groups in `rows`, and their summed activations on `concepts`."""
    groups = rows[rows["image_id"].isna()][_GROUP_COLUMNS].drop_duplicates()
    entries = bundle_profiles.merge(groups.assign(number=range(len(groups))), on=_GROUP_COLUMNS)
    entries = entries[entries["concept"].isin(concepts)]
    column, activation_sums = (
        np.searchsorted(concepts, entries["concept"].to_numpy(int)),
        entries["mean"] * entries["n_images"],
    )
    shape = (len(groups), len(concepts))
    return groups["group"].to_numpy(), build_pooling_matrix(
        entries["number"].to_numpy(int), column, activation_sums.to_numpy(float), shape
    )


def _compute_fit_table(groups: pd.DataFrame, fit_totals: np.ndarray, embedding_sums: np.ndarray) -> pd.DataFrame:
    error, squared_norms, active_counts, vocabulary_activation, activation = fit_totals.T
    image_counts = groups["n_images"].to_numpy()
    variance = squared_norms - (embedding_sums**2).sum(axis=1) / image_counts
    return groups.assign(
        r2=1 - error / np.where(variance > 1e-9 * squared_norms, variance, np.nan),
        l0=active_counts / image_counts,
        vocabulary_share=vocabulary_activation / np.where(activation > 0, activation, np.nan),
    )


def _create_baseline_loaders(context: Context, image_metadata: pd.DataFrame) -> dict[str, FeatureLoader]:
    """Return the feature loaders of the baseline classifiers. `image_metadata` has a row per row of the codes."""

    def load_embeddings(rows: np.ndarray) -> np.ndarray:
        rows_by_shard = image_metadata.iloc[rows].reset_index(drop=True).groupby("shard")["row"]
        blocks = [
            context.store.get_shard(name).read_embeddings()[shard_rows.to_numpy()] for name, shard_rows in rows_by_shard
        ]
        return np.concatenate(blocks)[np.concatenate([shard_rows.index for _, shard_rows in rows_by_shard]).argsort()]

    def load_file_features(rows: np.ndarray) -> np.ndarray:
        files = image_metadata.iloc[rows]
        sizes = files["width"].astype("str") + "x" + files["height"].astype("str")
        categorical_features = pd.DataFrame(
            {"format": files["format"], "size": sizes.where(sizes.isin(sizes.value_counts().index[:100]))}
        )
        log_dimensions = np.log(files[["width", "height"]].to_numpy(float).clip(1))
        return np.column_stack([pd.get_dummies(categorical_features).to_numpy(float), log_dimensions])

    return {"embedding": load_embeddings} | ({"file metadata": load_file_features} if context.has_images else {})
