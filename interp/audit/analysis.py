"""Every analysis of an audit, from records and codes alone. No files are read here."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy import sparse

from interp.audit import reference_comparison
from interp.audit.tables import TABLES, conform_to_schema
from interp.progress import Progress
from interp.stats import drift
from interp.stats.cells import Cohort, InsufficientDataError
from interp.stats.classifier import FeatureLoader, create_code_loader, evaluate_classifiers
from interp.stats.cohorts import partition_into_cohorts, select_prompted_rows
from interp.stats.convergence import compare_family_pairs, summarize_convergence
from interp.stats.deviations import (
    MIN_ACTIVE_PROMPTS,
    compute_category_deviations,
    compute_deviations,
    compute_profile_table,
)
from interp.stats.distances import compute_distance_p_value, estimate_distance
from interp.stats.multiple_testing import (
    ALPHA_FRACTIONS,
    apply_fdr_control,
    combine_pair_p_values,
    compute_single_discovery_threshold,
)
from interp.stats.permutation import MIN_PROMPTS
from interp.stats.power import estimate_detectable_shift
from interp.stats.profile_differences import rank_deviations
from interp.stats.reporting import Sentence
from interp.stats.shifts import compute_shifts, iterate_successive_releases, rank_shifts, select_example_pairs
from interp.stats.stability import compute_stability
from interp.text import format_count, format_list


@dataclass(frozen=True)
class AuditData:
    """The records, codes and references that an audit analyses."""

    records: pd.DataFrame
    """The generators' images, indexed by their rows of `codes`."""
    codes: sparse.csr_array
    """Over all concepts."""
    vocabulary: pd.DataFrame
    subjects: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    references: Mapping[str, reference_comparison.ReferenceSet] = field(default_factory=dict)
    artists: reference_comparison.ReferenceSet | None = None
    baselines: Mapping[str, FeatureLoader] = field(default_factory=dict)


class AuditAnalysis:
    """The analyses of one audit.

    `run_tests` builds the tables that can hold a discovery; `build_tables` adds the rest.
    """

    def __init__(self, audit_data: AuditData, seed: int = 0, progress: Progress | None = None) -> None:
        self._data, self._seed, self._progress = audit_data, seed, progress or Progress()
        self._concepts = audit_data.vocabulary["concept"].to_numpy()
        records = audit_data.records
        self._cohorts, self._single_generators, self.notes = partition_into_cohorts(
            records, audit_data.codes[:, self._concepts], seed
        )
        self._generator_metadata = records.groupby("group")[["family", "release_date"]].first()
        self._generator_metadata["year"] = (
            self._generator_metadata["release_date"].map(drift.to_decimal_year, na_action="ignore").astype(float)
        )
        self._prompts = records[["image_id", "prompt"]].assign(
            prompt_key=select_prompted_rows(records)["prompt"].str.replace(r"^(id|text) ", "", regex=True)
        )
        self._table_chunks: dict[str, list[pd.DataFrame]] = defaultdict(list)
        self._pairs: dict[tuple[str | None, str, str], Cohort] = {}
        self._alpha_fraction = 1.0
        self._test_tables: dict[str, pd.DataFrame] = {}

    def run_tests(self) -> dict[str, pd.DataFrame]:
        """Test every cohort, control the false discovery rate over all of them, and return the test tables."""
        with self._progress.task("Testing cohorts", len(self._cohorts)) as report_progress:
            for completed_count, cohort in enumerate(self._cohorts, 1):
                self._test_cohort(cohort)
                report_progress(completed_count)
        for name in ["shifts", *(name for names in ALPHA_FRACTIONS for name in names)]:
            table_chunks = [table_chunk for table_chunk in self._table_chunks.pop(name, []) if len(table_chunk)]
            self._test_tables[name] = (
                pd.concat(table_chunks, ignore_index=True) if table_chunks else conform_to_schema(name, [])
            )
            self._test_tables[name]["p"] = self._test_tables[name].get("p", np.nan)
        self._alpha_fraction = apply_fdr_control(self._test_tables)["deviations"]
        return self._test_tables

    @contextmanager
    def _record_insufficient_data(self, section: str, cohort: Cohort) -> Iterator[None]:
        """Turn an `InsufficientDataError` into a note on `cohort` in the findings' `section`."""
        try:
            yield
        except InsufficientDataError as error:
            self.notes.append(Sentence(section, cohort.name, "missing", str(error)))

    def _test_cohort(self, cohort: Cohort) -> None:
        table_chunks, generators = (
            self._table_chunks,
            self._generator_metadata.loc[cohort.names].rename_axis("group").reset_index(),
        )
        families = pd.factorize(("family " + generators["family"].astype("str")).fillna(generators["group"]))[0]
        table_chunks["deviations"].append(compute_deviations(cohort, families))
        if (shared_count := cohort.balanced_subset.prompt_count) < MIN_PROMPTS:
            reason = (
                f"These generators have only {format_count(shared_count, cohort.unit)} in common. Tests, intervals, "
                f"stability and trends need {MIN_PROMPTS}, and 20 or more to find much."
            )
            self.notes.append(Sentence("deviations", cohort.name, "missing", reason))
            return
        if cohort.paired and (used_fraction := len(cohort.balanced_subset.image_row) / len(cohort.image_row)) < 0.75:
            text = (
                f"Numbers of seeds are uneven. Tests, stability and trends need equally many on a prompt, so they use "
                f"{used_fraction:.0%} of the images; profiles and effects use all."
            )
            self.notes.append(Sentence("scope", cohort.name, "note", text))
        categories = self._data.vocabulary["category"]
        if categories.notna().any():
            table_chunks["categories"].append(compute_category_deviations(cohort, categories, families))
        with self._record_insufficient_data("stability", cohort):
            accuracy, confusion = evaluate_classifiers(cohort, self._build_baselines())
            table_chunks["classifier"].append(accuracy)
            table_chunks["confusion"].append(confusion)
        if self._data.references:
            self._test_drift(cohort, generators)
        with self._record_insufficient_data("convergence", cohort):
            table_chunks["convergence_pairs"].append(pairs := compare_family_pairs(cohort, generators))
            table_chunks["convergence"].append(summarize_convergence(pairs))
        self._test_releases(cohort, generators)

    def _build_baselines(self) -> dict[str, FeatureLoader]:
        codes = self._data.codes
        active_concepts = np.flatnonzero(codes.count_nonzero(axis=0))
        if 2 * len(self._concepts) > len(active_concepts):  # a random sample would mostly overlap the vocabulary
            return dict(self._data.baselines)
        random_concepts = np.random.default_rng(self._seed).choice(active_concepts, len(self._concepts), replace=False)
        return {"random concepts": create_code_loader(codes[:, np.sort(random_concepts)]), **self._data.baselines}

    def _test_drift(self, cohort: Cohort, generators: pd.DataFrame) -> None:
        points = reference_comparison.compute_adjusted_similarities(cohort, self._data.references).merge(
            generators, on="group"
        )
        points = points.dropna(subset=["family", "year"])
        self._table_chunks["drift_points"].append(points)
        with self._record_insufficient_data("drift", cohort):
            self._table_chunks["drift"].append(drift.fit_trends(points, within_families=False))
            self._table_chunks["drift"].append(drift.fit_trends(points, within_families=True))

    def _test_releases(self, cohort: Cohort, generators: pd.DataFrame) -> None:
        rows, skipped_pairs = [], []
        for family, earlier_release, later_release in iterate_successive_releases(generators):
            if (prompt_count := cohort.count_shared_prompts([earlier_release, later_release])) < MIN_PROMPTS:
                skipped_pairs.append(f"{earlier_release} with {later_release}")
                continue
            pair = cohort.select_generators([earlier_release, later_release])
            self._pairs[cohort.name, earlier_release, later_release] = replace(pair)  # a copy, without the cached cells
            self._table_chunks["shifts"].append(shift_table := compute_shifts(pair))
            row = {
                "cohort": cohort.name,
                "family": family,
                "a": earlier_release,
                "b": later_release,
                "n_prompts": prompt_count,
            }
            rows.append(
                row
                | estimate_distance(pair)._asdict()
                | {"p": combine_pair_p_values(compute_distance_p_value(pair, self._seed), shift_table["p"])}
            )
        if rows:
            self._table_chunks["releases"].append(
                pd.DataFrame(rows).sort_values("excess", ascending=False, kind="stable")
            )
        if skipped_pairs:
            reason = (
                f"Not compared, with fewer than {MIN_PROMPTS} {cohort.unit}s in common: {format_list(skipped_pairs)}."
            )
            self.notes.append(Sentence("releases", cohort.name, "missing", reason))
        elif not rows:
            reason = "No releases are compared: no family has two release dates in this cohort."
            self.notes.append(Sentence("releases", cohort.name, "missing", reason))

    def build_tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables of `TABLES` that depend only on the codes. Call `run_tests` first."""
        for cohort in [*self._cohorts, *self._single_generators]:
            self._describe_generators(cohort)
        for cohort in self._cohorts:
            self._describe_cohort(cohort)
        self._describe_releases()
        for points in self._table_chunks["drift_points"]:
            self._table_chunks["drift_years"].append(drift.compute_yearly_means(points))
            self._table_chunks["drift_families"].append(drift.compute_family_slopes(points))
        vocabulary = self._data.vocabulary
        names = vocabulary.dropna(subset="category").groupby("category")["category_name"].first()
        self._test_tables["categories"]["category_name"] = self._test_tables["categories"]["category"].map(names)
        table_chunks = self._table_chunks | {
            name: [table] for name, table in self._test_tables.items() if name != "deviations"
        }
        table_chunks["deviations"] = [
            table.assign(compression=False, q_covers="the whole audit") for table in table_chunks["deviations"]
        ]
        table_chunks["shifts"] = [table.assign(compression=False) for table in table_chunks["shifts"]]
        tables = {name: conform_to_schema(name, table_chunks.get(name, [])) for name in TABLES}
        for table in tables.values():
            if "concept" in table:
                table["concept"] = self._concepts[table["concept"].to_numpy()]
        return tables | {"vocabulary": conform_to_schema("vocabulary", [vocabulary.assign(compression=False)])}

    def _get_deviations(self, cohort: Cohort) -> pd.DataFrame:
        table = self._test_tables["deviations"]
        return table[table["cohort"].eq(cohort.name)]

    def _describe_generators(self, cohort: Cohort) -> None:
        table_chunks, audit_data, prompt_counts = self._table_chunks, self._data, cohort.has_cell.sum(axis=1)
        discovery_counts = (
            self._get_deviations(cohort).groupby("group")["discovery"].sum() if cohort.name else pd.Series()
        )
        table_chunks["generators"].append(
            self._generator_metadata.loc[cohort.names].assign(
                cohort=cohort.name,
                group=cohort.names,
                coverage=prompt_counts / cohort.prompt_count if cohort.paired and cohort.name else np.nan,
                n_images=np.bincount(cohort.image_generator),
                n_prompts=prompt_counts if cohort.paired else 0,
                n_discoveries=discovery_counts.reindex(cohort.names, fill_value=0),
            )
        )
        images = self._prompts.loc[cohort.image_row].assign(
            cohort=cohort.name, group=cohort.names[cohort.image_generator]
        )
        images = images if cohort.paired else images.assign(prompt_key=None)
        table_chunks["images"].append(images.sort_values(["group", "prompt_key"], kind="stable"))
        table_chunks["profiles"].append(compute_profile_table(cohort))
        if audit_data.references:
            matched_margins = reference_comparison.compute_matched_margins(
                cohort, audit_data.codes[:, audit_data.subjects], audit_data.references
            )
            table_chunks["references"].append(
                reference_comparison.compute_reference_similarities(cohort, audit_data.references).assign(
                    margin_matched=matched_margins
                )
            )
        if audit_data.artists:
            table_chunks["nearest"].append(
                reference_comparison.find_nearest_artists(cohort, audit_data.artists, self._seed)
            )

    def _describe_cohort(self, cohort: Cohort) -> None:
        table = self._get_deviations(cohort)
        other_active_counts = table.groupby("concept")["n_active"].transform("sum") - table["n_active"]
        rank = rank_deviations(table, table["n_active"] >= 2, other_active_counts >= MIN_ACTIVE_PROMPTS)
        table = table.assign(rank=rank, image_id=self._find_strongest_images(cohort, table))
        self._table_chunks["deviations"].append(table.sort_values(["group", "rank"], kind="stable"))
        if cohort.balanced_subset.prompt_count >= MIN_PROMPTS:
            with self._record_insufficient_data("stability", cohort):
                self._table_chunks["stability"].append(compute_stability(cohort, self._seed))
        shift, fraction = estimate_detectable_shift(
            cohort, compute_single_discovery_threshold(self._alpha_fraction, table["p"].count()), self._seed
        )
        row = {"cohort": cohort.name, "paired": cohort.paired, "n_generators": len(cohort.names)}
        row |= {"n_prompts": cohort.prompt_count if cohort.paired else 0, "n_images": len(cohort.image_row)}
        row |= {"n_tests": table["p"].count(), "n_discoveries": table["discovery"].sum()}
        self._table_chunks["cohorts"].append(
            pd.DataFrame([row | {"detectable_shift": shift, "detectable_share": fraction}])
        )

    def _find_strongest_images(self, cohort: Cohort, table: pd.DataFrame) -> pd.Series:
        """Return, for each row of `table`, the id of the generator's image with the concept's largest activation."""
        strongest_rows = np.zeros(cohort.means.shape, np.int64)
        for generator, generator_rows in enumerate(strongest_rows):
            rows = cohort.image_row[cohort.image_generator == generator]
            entries = cohort.codes[rows].tocoo()
            max_activations = np.zeros(len(generator_rows), entries.dtype)
            np.maximum.at(max_activations, entries.col, entries.data)
            is_maximum = entries.data == max_activations[entries.col]
            generator_rows[entries.col[is_maximum]] = rows[entries.row[is_maximum]]
        rows = strongest_rows[pd.Index(cohort.names).get_indexer(table["group"]), table["concept"].to_numpy()]
        return self._prompts["image_id"].iloc[rows].set_axis(table.index).where(table["n_active"] > 0)

    def _describe_releases(self) -> None:
        keys, shift_counts_by_pair, ranked_tables = ["cohort", "a", "b"], {}, []
        for key, table in self._test_tables["shifts"].groupby(keys):
            ranked_tables.append(table := table.assign(rank=rank_shifts(table)).sort_values("rank", kind="stable"))
            effects = table["effect"][table["discovery"]]
            shift_counts_by_pair[key] = ((effects < 0).sum(), (effects > 0).sum())
            example_pairs = select_example_pairs(self._pairs.pop(key), table, self._prompts)
            self._table_chunks["examples"].append(example_pairs.assign(**dict(zip(keys, key, strict=True))))
        releases = self._test_tables["releases"]
        shift_counts = [
            shift_counts_by_pair.get(key, (0, 0)) for key in releases[keys].itertuples(index=False, name=None)
        ]
        releases[["n_shed", "n_gained"]] = np.reshape(shift_counts, (-1, 2))
        self._test_tables["shifts"] = pd.concat(ranked_tables or [self._test_tables["shifts"]])
