"""Computing a run's tables from its stored samples."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from interp.audit.data_loading import load_references
from interp.audit.inputs import AuditOptions, load_vocabulary
from interp.autointerp.label_table import build_label_table
from interp.monitoring.baselines import Baseline, check_samples_comparable
from interp.monitoring.clip_score import NO_CLIP_REASON, NO_PROMPTS_REASON, find_clip_scorer
from interp.monitoring.config import MonitorConfig
from interp.monitoring.metrics import ReferenceProfiles, compare_samples, measure_samples
from interp.monitoring.results import MonitoredRun
from interp.monitoring.run_tables import BASELINE_LABEL, CHECKPOINT_DTYPES, CONCEPT_DTYPES
from interp.monitoring.sample_storage import EncodedSamples, read_samples
from interp.profiles.targets import find_target
from interp.runtime.context import Context
from interp.stats.multiple_testing import apply_fdr_control
from interp.stats.permutation import MIN_PROMPTS
from interp.stats.reference_similarity import REFERENCE_KINDS
from interp.text import format_count
from interp.workspace.monitor_runs import CheckpointEntry, RunRecord, SampleSet

_REFERENCE_NOUNS = {"photo": "photographs", "artwork": "artworks"}


class RunAnalyzer:
    """Computes run tables, caching samples and measurements. References and vocabulary are fixed at construction."""

    def __init__(self, context: Context, config: MonitorConfig, baseline: Baseline | None = None) -> None:
        self._context, self._baseline = context, baseline
        vocabulary = load_vocabulary(context, config.all_concepts)
        self.concepts = vocabulary.table["concept"].to_numpy()
        self._vocabulary_description, self._notes = (
            vocabulary.description,
            [vocabulary.caveat] if vocabulary.caveat else [],
        )
        if baseline and baseline.concepts != self.concepts.tolist():
            self.concepts = np.array(baseline.concepts)
            self._vocabulary_description = f"the baseline's {format_count(len(self.concepts), 'concept')}"
            self._notes = [f"The baseline fixes the vocabulary. An audit would now use {vocabulary.description}."]
        labels = build_label_table(context.get_dictionary_store()).set_index("concept").loc[self.concepts].reset_index()
        labels["label"] = labels["label"].fillna("concept " + labels["concept"].astype("str"))
        self._labels = labels[["concept", "label", "weak"]]

        references = load_references(context, AuditOptions(photo=config.photo, artwork=config.artwork), self.concepts)
        if missing_kinds := [reference_kind for reference_kind in REFERENCE_KINDS if reference_kind not in references]:
            self._notes.append(
                "The margin is unavailable: the workspace has no "
                f"{' and no '.join(_REFERENCE_NOUNS[reference_kind] for reference_kind in missing_kinds)}. Add some "
                f"with `louvre add DIR --kind {missing_kinds[0]}`, or name a group with --{missing_kinds[0]}."
            )
        self._target = find_target(context, config.like) if config.like else None
        self._reference_profiles = ReferenceProfiles(
            references, self._target.mean[self.concepts] if self._target else None
        )
        self._clip_scorer = find_clip_scorer(context, config)
        self.clip_id = self._clip_scorer.id if self._clip_scorer else None
        self._sample_cache: dict[str, EncodedSamples] = (
            {BASELINE_LABEL: baseline.as_samples(self.clip_id)} if baseline else {}
        )
        self._measurement_cache: dict[tuple[str, str], tuple[dict[str, Any], pd.DataFrame | None]] = {}

    def get_samples(self, entry: CheckpointEntry) -> EncodedSamples:
        return self._sample_cache[self._load_samples(entry)]

    def _load_samples(self, entry: CheckpointEntry) -> str:
        """Load the samples of `entry` into the cache, and return their cache key."""
        sample_set = SampleSet(self._context.store, entry.samples)
        if (content_hash := sample_set.table.read_input_hash() or "") not in self._sample_cache:
            samples = read_samples(self._context, sample_set, self.concepts)
            if self._clip_scorer:
                samples = replace(
                    samples,
                    rows=samples.rows.assign(clip_score=self._clip_scorer.compute_scores(sample_set, samples.rows)),
                )
            self._sample_cache[content_hash] = samples
        return content_hash

    def analyze_run(self, record: RunRecord) -> MonitoredRun:
        """Return the tables of `record`.

        Changes are relative to the baseline, or else to the first checkpoint with at least `MIN_PROMPTS` usable
        prompts.
        """
        sample_keys = {BASELINE_LABEL: BASELINE_LABEL} if self._baseline else {}
        sample_keys |= {entry.label: self._load_samples(entry) for entry in record.entries}
        steps = {entry.label: entry.step for entry in record.entries}
        eligible_labels = (
            label
            for label, sample_key in sample_keys.items()
            if self._sample_cache[sample_key].usable_rows["prompt_id"].nunique() >= MIN_PROMPTS
        )
        reference_label = BASELINE_LABEL if self._baseline else next(eligible_labels, next(iter(sample_keys)))
        rows, tables = [], []
        for label, sample_key in sample_keys.items():
            check_samples_comparable(
                self._sample_cache[sample_keys[reference_label]].rows,
                self._sample_cache[sample_key].rows,
                reference_label,
                label,
            )
            metrics, table = self._measure_checkpoint(sample_keys[reference_label], sample_key)
            rows.append({"checkpoint": label, "step": steps.get(label), **metrics})
            if table is not None and label != reference_label:
                tables.append(table.assign(checkpoint=label))
        concepts = self._build_concept_table(tables)
        checkpoints = pd.DataFrame(rows).reindex(columns=list(CHECKPOINT_DTYPES))
        moved_counts = checkpoints["checkpoint"].map(concepts.groupby("checkpoint")["moved"].sum()).fillna(0)
        checkpoints = checkpoints.assign(n_moved=moved_counts.where(checkpoints["drift"].notna())).astype(
            CHECKPOINT_DTYPES
        )
        has_clip = checkpoints["clip_score"].notna().any()
        summary = {
            "against": reference_label,
            "dictionary": self._context.get_dictionary_store().id,
            "vocabulary": self._vocabulary_description,
            "target": self._target.name if self._target else None,
            "clip": self._clip_scorer.name if self._clip_scorer and has_clip else None,
            "no_clip": None if has_clip else NO_PROMPTS_REASON if self._clip_scorer else NO_CLIP_REASON,
            "gate": None,
            "notes": [*self._notes, *_build_failure_notes(checkpoints, reference_label)],
            "samples": {entry.label: entry.samples for entry in record.entries},
        }
        return MonitoredRun(record.name, checkpoints, concepts, summary)

    def _measure_checkpoint(self, reference_key: str, sample_key: str) -> tuple[dict[str, Any], pd.DataFrame | None]:
        if (reference_key, sample_key) not in self._measurement_cache:
            samples = self._sample_cache[sample_key]
            changes, table = compare_samples(self._sample_cache[reference_key], samples, self._reference_profiles)
            failure_counts = Counter(samples.rows["failure"].dropna().str.replace(r":.*", "", regex=True))
            failures = (
                ", ".join(f"{reason} ({failure_count:,})" for reason, failure_count in failure_counts.most_common())
                or None
            )
            self._measurement_cache[reference_key, sample_key] = (
                measure_samples(samples, self._reference_profiles) | changes | {"failures": failures},
                table,
            )
        return self._measurement_cache[reference_key, sample_key]

    def _build_concept_table(self, tables: list[pd.DataFrame]) -> pd.DataFrame:
        """Concatenate `tables` and mark the discoveries.

        The false discovery rate is divided among checkpoints, like an audit's cohorts, so that more checkpoints do not
        raise it.
        """
        if not tables:
            return pd.DataFrame(columns=list(CONCEPT_DTYPES)).astype(CONCEPT_DTYPES)
        table = pd.concat(tables, ignore_index=True)
        table = table.rename(columns={"concept": "column"}).join(self._labels, on="column")
        table["cohort"] = table["checkpoint"]
        apply_fdr_control({"deviations": table})
        return table.rename(columns={"discovery": "moved"})[list(CONCEPT_DTYPES)].astype(CONCEPT_DTYPES)


def _build_failure_notes(checkpoints: pd.DataFrame, reference_label: str) -> list[str]:
    failed_checkpoints = checkpoints.dropna(subset="failures")
    notes = [f"Left out of {row.checkpoint}: {row.failures}." for row in failed_checkpoints.tail(3).itertuples()]
    if len(failed_checkpoints) > 3:
        notes.append(
            f"{format_count(len(failed_checkpoints) - 3, 'earlier checkpoint')} lost samples too: see the column "
            "`failures`."
        )
    if len(uncompared_labels := checkpoints["checkpoint"][checkpoints["n_paired_prompts"] < MIN_PROMPTS]):
        notes.append(
            f"{uncompared_labels.iloc[-1]} shares fewer than {MIN_PROMPTS} usable prompts with {reference_label}, too "
            "few to compare."
        )
    return notes
