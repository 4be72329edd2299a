"""Queries on a workspace's results. They import no torch and take no lock, so they work while jobs run."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
from scipy import sparse

from interp.autointerp.label_table import build_label_table
from interp.autointerp.vocabulary import Vocabulary, select_vocabulary
from interp.corpus.records import read_records
from interp.exemplars.image_lookup import LazyImageIds
from interp.results.code_index import CodeIndex, require_table
from interp.results.profile_table import ProfileTable, compute_signatures
from interp.results.record_index import ImageRecord, RecordIndex
from interp.runtime.context import Context
from interp.stats.reference_similarity import compute_reference_table
from interp.workspace.audits import AuditStore
from interp.workspace.checksums import get_file_version
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.errors import translate_read_errors
from interp.workspace.index_files import get_layout_table, list_sweep_tables
from interp.workspace.labels import strip_source_path
from interp.workspace.monitor_runs import has_runs
from interp.workspace.paths import get_control_path
from interp.workspace.scores import WEAK_SCORE_THRESHOLD
from sae.errors import UserError

_SCORE_BIN_COUNT = 20
_shared_instances: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


def _get_shared_instance[T](key: Hashable, paths: Iterable[Path], factory: Callable[[], T]) -> T:
    """Return the live instance for `key` if `paths` are unchanged since it was created, or else `factory()`.

    Readers share large tables this way, so that a new label does not cause a million records to be read again.
    `factory` is always called, so it must be cheap.
    """
    return _shared_instances.setdefault((key, *((path, get_file_version(path)) for path in paths)), factory())


class ScoreDistribution(NamedTuple):
    histogram: pd.DataFrame
    """The number of labels (`n_labels`) with a score from `low` to `high`."""
    weak_threshold: float
    """A label with a lower score is weak."""


class _DictionaryResults(NamedTuple):
    dictionary_store: DictionaryStore
    code_index: CodeIndex
    profiles: ProfileTable


class Reader:
    """A cached view of the workspace. Create a new one to see later changes.

    Readers that exist at the same time share the large tables that are unchanged. The properties `images`, `exemplars`
    and `profiles` are whole tables; the methods take constant time in the number of images.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._store = context, context.store
        self._manifest = manifest = context.store.read_manifest()
        cache_key = (self._store.root, manifest.content_hash, repr(manifest.sources))
        record_paths = [self._store.get_records_table(name).path for name in manifest.sources]
        self.record_index = record_index = _get_shared_instance(
            cache_key, record_paths, lambda: RecordIndex(self._store, manifest)
        )
        self._optional_results: _DictionaryResults | None = None
        if dictionary_store := context.find_dictionary_store():
            index_paths = [
                table.path
                for table in (
                    dictionary_store.statistics,
                    dictionary_store.exemplars,
                    get_layout_table(dictionary_store),
                )
            ]
            profile_paths = [dictionary_store.profiles.path, dictionary_store.bundle_profiles.path]
            self._optional_results = _DictionaryResults(
                dictionary_store,
                _get_shared_instance(
                    record_index, index_paths, lambda: CodeIndex(dictionary_store, record_index, manifest.content_hash)
                ),
                _get_shared_instance("profiles", profile_paths, lambda: ProfileTable(dictionary_store)),
            )

    @property
    def _results(self) -> _DictionaryResults:
        if self._optional_results is None:
            raise UserError("This workspace has no dictionary yet. Run `louvre train`.")
        return self._optional_results

    @property
    def _dictionary_store(self) -> DictionaryStore:
        return self._results.dictionary_store

    @property
    def _code_index(self) -> CodeIndex:
        return self._results.code_index

    @property
    def profile_table(self) -> ProfileTable:
        """The profiles, for queries by group or by concept, or as a sparse matrix."""
        require_table(self._dictionary_store.profiles, "profile")
        return self._results.profiles

    @cached_property
    def images(self) -> pd.DataFrame:
        """One row for each record. `status` is "ok", or the reason that the file was skipped."""
        return read_records(self._store, self._manifest)

    @cached_property
    def groups(self) -> pd.DataFrame:
        """One row for each group, by `kind` and then by descending `n_images`, with a random `image_id`."""
        rows = [(*key, len(ids), ids[0]) for key, ids in self.record_index.members.items()]
        table = pd.DataFrame(rows, columns=["kind", "group", "n_images", "image_id"])
        return table.sort_values(["kind", "n_images", "group"], ascending=[True, False, True], ignore_index=True)

    @cached_property
    def _prototype_rows(self) -> dict[int, dict[str, Any]]:
        return {row["concept"]: row for row in self._dictionary_store.prototypes.read_rows()}

    @cached_property
    def concepts(self) -> pd.DataFrame:
        """One row for each concept, sorted by id. The label columns are null for an unlabelled concept."""
        dictionary_store = self._dictionary_store
        table = self._code_index.statistics[["concept", "n_images", "mean_activation", "max_activation"]]
        table = table.merge(build_label_table(dictionary_store), how="left")
        prototype_rows = self._prototype_rows
        ranks, flags = ({key: row.get(name) for key, row in prototype_rows.items()} for name in ("rise_rank", "flag"))
        relative_store = DictionaryStore(dictionary_store.path.relative_to(self._store.root))
        paths = {key: relative_store.get_prototype_path(key).as_posix() for key in prototype_rows}
        return table.assign(
            prototype=table.concept.map(paths).astype("str"),
            rise_rank=table.concept.map(ranks).astype("Int64"),
            prototype_flag=table.concept.map(flags).astype("str"),
        )

    def get_shareable_concepts(self, concept_ids: Sequence[int] | pd.Index) -> pd.DataFrame:
        """Return the rows of `concepts` for `concept_ids`, without local paths in `label_source`."""
        table = self.concepts.iloc[concept_ids]
        model_sources = [source for source in table.label_source.dropna().unique() if ":" in source]
        return table.replace({"label_source": {source: strip_source_path(source) for source in model_sources}})

    @cached_property
    def score_distribution(self) -> ScoreDistribution:
        """The distribution of the labels' scores from 0 to 1."""
        edges = np.arange(_SCORE_BIN_COUNT + 1) / _SCORE_BIN_COUNT
        label_counts, _ = np.histogram(self.concepts.score.dropna(), edges)
        histogram = pd.DataFrame({"low": edges[:-1], "high": edges[1:], "n_labels": label_counts})
        return ScoreDistribution(histogram, WEAK_SCORE_THRESHOLD)

    @cached_property
    def taxonomy(self) -> pd.DataFrame:
        """One row for each concept that has a category, sorted by category and subcategory."""
        categorised_concepts = self.concepts.dropna(subset="category")
        categorised_concepts = categorised_concepts.sort_values(
            ["category", "subcategory", "mean_activation"], ascending=[True, True, False]
        )
        columns = ["category", "category_name", "subcategory", "aesthetic", "concept", "label", "synonym_of"]
        return categorised_concepts[columns].reset_index(drop=True)

    @cached_property
    def exemplars(self) -> pd.DataFrame:
        """Each concept's exact top images. Rank 1 is the strongest."""
        return self._code_index.exemplars.copy(deep=False)

    @cached_property
    def profiles(self) -> pd.DataFrame:
        """The non-zero rows. `cohort` is null for a whole group. `bundled` marks groups from a bundle."""
        return self.profile_table.to_dataframe()

    @cached_property
    def deviations(self) -> pd.DataFrame:
        return require_table(self._dictionary_store.deviations, "profile").read()

    @cached_property
    def references(self) -> pd.DataFrame:
        """Each profile's cosine to the artwork and photo references, over the concepts that `basis` names."""
        profiles, vocabulary = self.profile_table, self._vocabulary
        table = profiles.names.sort_values(["kind", "group", "cohort"])
        means = profiles.get_matrix()[table.index][:, vocabulary.table.concept]
        return compute_reference_table(table.reset_index(drop=True), means).assign(basis=vocabulary.description)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return select_vocabulary(self.concepts)

    @cached_property
    def curve(self) -> pd.DataFrame:
        """The dictionary's training curve."""
        return require_table(self._dictionary_store.curve, "train").read()

    def curves(self, dictionaries: Sequence[str]) -> dict[str, pd.DataFrame]:
        """Return the training curve of each of `dictionaries` that was trained in this workspace."""
        tables = {name: self._store.find_dictionary(name).curve for name in dictionaries}
        return {name: table.read() for name, table in tables.items() if table.exists()}

    @cached_property
    def sweeps(self) -> dict[str, pd.DataFrame]:
        """Each sweep's table by its hash, the newest first."""
        return {table.path.stem: table.read() for table in list_sweep_tables(self._store)}

    @cached_property
    def spend(self) -> pd.DataFrame:
        """Calls to hosted models, and their cost in US dollars, by job, source and status."""
        return pd.DataFrame(self._dictionary_store.request_log.summarize_calls())

    @property
    def shareable_spend(self) -> pd.DataFrame:
        """`spend` without local paths in `source`."""
        return self.spend if self.spend.empty else self.spend.assign(source=self.spend.source.map(strip_source_path))

    def has_monitor_runs(self) -> bool:
        """Return whether `louvre monitor` has stored a run, for any dictionary."""
        return has_runs(self._store)

    @cached_property
    def findings(self) -> pd.DataFrame | None:
        """The stored audit's sentences, without its large tables. None if there is no audit."""
        audit = AuditStore(self._dictionary_store)
        return audit.read_audit(["findings"])[0]["findings"] if audit.has_audit() else None

    @cached_property
    def signatures(self) -> pd.DataFrame:
        """Each group's most distinctive concept, among those in the vocabulary whose label is not weak."""
        vocabulary = self._vocabulary.table
        return compute_signatures(self.profile_table, vocabulary.concept[~vocabulary.weak].to_numpy())

    @property
    def layout(self) -> pd.DataFrame | None:
        """For each concept, its map coordinates `x` and `y` and `related` concepts. None until `index` runs."""
        return self._code_index.layout

    def get_record(self, image_id: str) -> ImageRecord | None:
        """Return the path, kind and group in the first record of `image_id`, or None if it was removed."""
        return self.record_index.get_record(image_id)

    def get_members(self, kind: str, group: str) -> Sequence[str]:
        """Return the image ids of the group with this `kind` and name `group`, in a fixed random order."""
        return self.record_index.members.get((kind, group), [])

    def top_ids(self, concept: int, n: int = 12) -> list[str]:
        """Return the ids of the `n` strongest exemplars of `concept`, without near-duplicates."""
        return self.record_index.image_lookup.select_distinct_ids(
            self._code_index.get_exemplar_ids(self._dictionary_store.validate_concept_id(concept)), n
        )

    def top_images(self, concept: int, n: int = 12) -> pd.DataFrame:
        """Return the rows of `exemplars` for `top_ids(concept, n)`."""
        exemplars = self._code_index.get_exemplars(self._dictionary_store.validate_concept_id(concept))
        return exemplars[exemplars.image_id.isin(self.top_ids(concept, n))]

    def find_strongest_images(self, concept: int, image_ids: Sequence[str], limit: int = 12) -> pd.DataFrame:
        """Return the `limit` of `image_ids` with the largest `activation` of `concept`.

        Near-duplicates are omitted. `image_ids` may have any length.
        """
        image_lookup = self.record_index.image_lookup
        rows, activations = self._code_index.read_concept_column(self._dictionary_store.validate_concept_id(concept))
        selected_indices = np.flatnonzero(np.isin(rows, image_lookup.find_rows(image_ids)))
        distinct_rows = image_lookup.select_distinct_rows(
            rows[selected_indices[np.argsort(-activations[selected_indices], kind="stable")]], limit
        )
        return pd.DataFrame(
            {
                "image_id": LazyImageIds(image_lookup, distinct_rows)[:],
                "activation": activations[rows.searchsorted(distinct_rows)],
            }
        )

    def find_quantile_images(
        self, concept: int, quantiles: Sequence[float], images_per_quantile: int = 6
    ) -> pd.DataFrame:
        """Return the `images_per_quantile` images nearest in rank to each of `quantiles`.

        Images are ranked by their non-zero `activation` of `concept`. No image is returned twice.
        """
        rows, activations = self._code_index.read_concept_column(self._dictionary_store.validate_concept_id(concept))
        images_per_quantile = min(images_per_quantile, len(rows) // (len(quantiles) + 1))
        first_ranks = (
            (np.array(quantiles) * len(rows) - images_per_quantile / 2)
            .astype(int)
            .clip(0, len(rows) - images_per_quantile)
        )
        ranks = (first_ranks[:, None] + np.arange(images_per_quantile)[::-1]).ravel()
        indices = np.argpartition(activations, ranks)[ranks]
        table = {
            "quantile": np.repeat(quantiles, images_per_quantile),
            "image_id": self.record_index.image_lookup.get_ids(rows[indices]),
        }
        samples = pd.DataFrame(table | {"activation": activations[indices]}).drop_duplicates("image_id")
        # Near-duplicates have nearly the same activation, and so adjacent ranks.
        return samples[
            samples.image_id.isin(self.record_index.image_lookup.select_distinct_ids(samples.image_id, len(samples)))
        ]

    def read_codes(self, image_ids: Sequence[str]) -> sparse.csr_array:
        """Return the (images, concepts) codes of `image_ids`. An unknown or unindexed image has an empty row."""
        return self._code_index.read_codes(self.record_index.image_lookup.find_rows(image_ids)).tocsr()

    def read_activations(self, image_ids: Sequence[str], concepts: Sequence[int] | None = None) -> pd.DataFrame:
        """Return the non-zero codes of `image_ids` on `concepts` (by default all), the strongest first."""
        image_lookup = self.record_index.image_lookup
        rows = np.unique(image_lookup.find_rows(image_ids))
        concept_ids = (
            range(self._dictionary_store.record.concepts)
            if concepts is None
            else list(map(self._dictionary_store.validate_concept_id, concepts))
        )
        codes = self.read_codes(LazyImageIds(image_lookup, rows))
        entries = (codes if concepts is None else codes[:, concept_ids]).tocoo()
        dtypes = {"image_id": "str", "concept": "int64", "activation": "float32"}
        columns = (image_lookup.get_ids(rows[entries.row]), np.array(concept_ids, np.int64)[entries.col], entries.data)
        table = pd.DataFrame(dict(zip(dtypes, columns, strict=True))).astype(dtypes)
        return table.sort_values("activation", ascending=False, kind="stable", ignore_index=True)

    def find_cooccurring_concepts(self, concept: int, limit: int = 6) -> pd.DataFrame:
        """Return the `limit` concepts that most exceed their mean activation in the exemplars of `concept`.

        `share` is the fraction of the exemplars in which each is active. The excess is divided by each concept's
        maximum, so that strong concepts do not top every list.
        """
        codes = self.read_codes(self._code_index.get_exemplar_ids(self._dictionary_store.validate_concept_id(concept)))
        statistics, exemplar_count = self._code_index.statistics, max(codes.shape[0], 1)
        excess_activations = (
            codes.sum(axis=0) / exemplar_count - statistics.mean_activation
        ) / statistics.max_activation
        cooccurrence_counts = np.bincount(codes.indices, minlength=len(statistics))
        top_concepts = (
            excess_activations[(excess_activations > 0) & (cooccurrence_counts > 1) & (statistics.concept != concept)]
            .nlargest(limit)
            .index
        )
        return pd.DataFrame({"concept": top_concepts, "share": cooccurrence_counts[top_concepts] / exemplar_count})

    def read_bundled_thumbnails(self, concept: int) -> list[bytes]:
        """Return the WebP exemplars of `concept` from the dictionary's bundle, if it has any."""
        table = self._dictionary_store.bundle_thumbnails
        return (
            table.read(concept=self._dictionary_store.validate_concept_id(concept)).thumbnail.tolist()
            if table.exists()
            else []
        )

    def get_histogram(self, concept: int) -> pd.DataFrame:
        """Return the number of images whose non-zero activation of `concept` is from `low` to `high`."""
        row = self._code_index.statistics.iloc[self._dictionary_store.validate_concept_id(concept)]
        edges = np.linspace(0, row.max_activation, len(row.histogram) + 1)
        return pd.DataFrame({"low": edges[:-1], "high": edges[1:], "n_images": row.histogram})

    def read_thumbnail(self, image_id: str) -> bytes | None:
        """Return the WebP thumbnail of `image_id`, or None if it has none."""
        return self.record_index.image_lookup.read_thumbnail(image_id)

    def read_prototype(self, concept: int) -> bytes | None:
        """Return the WebP prototype of `concept`, or None if it has not been rendered."""
        path = self._dictionary_store.get_prototype_path(self._dictionary_store.validate_concept_id(concept))
        return self._dictionary_store.read_prototype(concept) if path.exists() else None

    def read_control_image(self, concept: int) -> bytes | None:
        """Return the unsteered WebP sphere from the decoder that rendered `concept`, or None if not stored."""
        if concept not in self._prototype_rows:
            return None
        path = get_control_path(self._dictionary_store, self._prototype_rows[concept]["decoder"])
        with translate_read_errors(path):
            return path.read_bytes() if path.exists() else None

    def read_embedding(self, image_id: str) -> np.ndarray:
        """Return the stored embedding of `image_id`."""
        return self.record_index.image_lookup.read_embedding(image_id)
