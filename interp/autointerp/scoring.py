"""The `score` job: test each label on images that no labeller has received."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pandas as pd

from interp.autointerp.evidence import EvidenceLoader
from interp.autointerp.image_sampling import ContrastSampler
from interp.autointerp.judges import HostedJudge, LabelTrial, LocalJudge
from interp.autointerp.label_table import build_label_table
from interp.exemplars.importance import TopConcepts, rank_by_importance
from interp.llm.cost_estimate import make_local_dry_run_outcome
from interp.llm.request_runner import RequestRunner
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.text import format_count
from interp.workspace.atomic_files import hash_values
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.labels import UNCLEAR
from interp.workspace.scores import WEAK_SCORE_THRESHOLD, Score, ScoreStore
from sae.errors import JobStoppedError, UserError

MIN_TEST_IMAGES = 8
"""The minimum number of activating images, and of inactive ones. With fewer, a score is mostly noise."""
_CHANCE_AUROC = 0.5
# A hosted control costs an extra request, so only a sample of the concepts get one.
_HOSTED_TOP_CONTROL_COUNT, _HOSTED_CONTROL_STRIDE = 32, 10


def read_current_scores(dictionary_store: DictionaryStore, top: TopConcepts = "all") -> pd.DataFrame:
    """Return a row for each label of the `top` concepts, in that order, with the newest score of its current name."""
    labels = build_label_table(dictionary_store)
    labels = labels.loc[labels.name.notna() & ~labels.excluded, ["concept", "name", "label_source", "weak"]]
    stored_scores = ScoreStore(dictionary_store).read_table().drop_duplicates(["concept", "name"], keep="last")
    return (
        rank_by_importance(dictionary_store, top)[["concept"]]
        .merge(labels)
        .merge(stored_scores, how="left", on=["concept", "name"])
    )


def score_labels(context: Context, top: TopConcepts, *, redo: bool = False, retry: bool = False) -> Outcome:
    """Score the unscored labels of the `top` concepts.

    `redo` scores labels again, and `retry` repeats hosted requests whose reply was truncated or malformed.
    """
    dictionary_store, settings = context.get_dictionary_store(), context.settings.score
    with dictionary_store.lock_artefact("score stage"):
        labels = read_current_scores(dictionary_store, top)
        if labels.empty:
            scope = "" if top == "all" else f" among the top {top}"
            raise UserError(f"There are no labels to score{scope}. Run `louvre label`.")
        scoring_run = _ScoringRun(context, _select_labels_to_score(context, labels, redo=redo))
        if settings.is_hosted:
            runner = RequestRunner(context, "score", settings, redo=redo, retry=retry)
            return _score_with_hosted_judge(context, scoring_run, runner, top)
        if context.budget.dry_run:
            return make_local_dry_run_outcome("score", f"score {format_count(len(scoring_run.names), 'label')}")
        judge = None
        with context.progress.task("Scoring", len(scoring_run.names)) as report_progress:
            for trial in scoring_run.iterate_trials(LocalJudge.IMAGES_PER_QUANTILE):
                judge = judge or LocalJudge(context, scoring_run.sampler.image_lookup)
                scoring_run.save_score(judge.score_trial(trial))
                report_progress(scoring_run.scored_count + scoring_run.too_rare_count)
        scoring_run.save_unclear_scores()
        return Outcome("score", *_summarize_scores(dictionary_store, top, scoring_run))


def _select_labels_to_score(context: Context, labels: pd.DataFrame, *, redo: bool) -> pd.DataFrame:
    """Return the rows of `labels` that need a score.

    Unless the user selected a judge, a score from any judge counts, and `redo` replaces only local scores.
    """
    source = context.settings.score.source
    if not context.has_override("score", "provider", "model"):
        return labels[labels.judge.isna() | (redo & labels.judge.str.startswith("local:"))]
    stored_scores = (
        ScoreStore(context.get_dictionary_store()).read_table().query("judge == @source", local_dict={"source": source})
    )
    scored_keys = set() if redo else set(zip(stored_scores.concept, stored_scores.name, strict=True))
    return labels[[key not in scored_keys for key in zip(labels.concept, labels.name, strict=True)]]


class _ScoringRun:
    """The labels to score, and counts of the results."""

    def __init__(self, context: Context, labels: pd.DataFrame) -> None:
        self._context, self._dictionary_store = context, context.get_dictionary_store()
        self._unclear_concepts = labels.concept[labels.name == UNCLEAR].tolist()
        self.names: dict[int, str] = labels[labels.name != UNCLEAR].set_index("concept").name.to_dict()
        self.scored_count = self.too_rare_count = 0

    @cached_property
    def sampler(self) -> ContrastSampler:
        return ContrastSampler(self._context, self._dictionary_store, list(self.names))

    @cached_property
    def _control_names(self) -> dict[int, str]:
        """A control name for each concept, from a permutation of the labels without fixed points."""
        names = read_current_scores(self._dictionary_store).query("name != @UNCLEAR").set_index("concept").name
        shuffled_concepts = sorted(names.index.tolist(), key=hash_values)
        controls = {
            concept: names[shuffled_concepts[index - 1]]
            for index, concept in enumerate(shuffled_concepts)
            if len(shuffled_concepts) > 1
        }
        if not self._context.settings.score.is_hosted:
            return controls
        sampled_concepts = {*names.index[:_HOSTED_TOP_CONTROL_COUNT], *names.index[::_HOSTED_CONTROL_STRIDE]}
        return {concept: name for concept, name in controls.items() if concept in sampled_concepts}

    def iterate_trials(self, images_per_quantile: int) -> Iterator[LabelTrial]:
        self.too_rare_count = 0
        if not self.names:
            return
        seen_images, evidence_loader = (
            self._dictionary_store.label_store.get_seen_images(),
            EvidenceLoader(self._context),
        )
        for concept, name in self.names.items():
            # Exclude the top exemplars too: a user who renames a concept has seen them.
            sample = self.sampler.sample_for_testing(
                concept,
                [*seen_images.get(concept, ()), *evidence_loader.get_exemplar_ids(concept)],
                images_per_quantile,
            )
            if len(sample.activating) < MIN_TEST_IMAGES:
                self.too_rare_count += 1
            else:
                yield LabelTrial(concept, name, self._control_names.get(concept), sample)

    def save_score(self, label_score: Score) -> None:
        ScoreStore(self._dictionary_store).add_scores([label_score])
        self.scored_count += 1

    def save_unclear_scores(self) -> None:
        source = self._context.settings.score.source
        if self._unclear_concepts:
            ScoreStore(self._dictionary_store).add_scores(
                Score(concept, UNCLEAR, source, _CHANCE_AUROC, _CHANCE_AUROC) for concept in self._unclear_concepts
            )
        self.scored_count += len(self._unclear_concepts)


def _score_with_hosted_judge(
    context: Context, scoring_run: _ScoringRun, runner: RequestRunner, top: TopConcepts
) -> Outcome:
    judge = HostedJudge(runner, scoring_run.sampler.image_lookup)
    requests = (
        request
        for trial in scoring_run.iterate_trials(judge.IMAGES_PER_QUANTILE)
        for request in judge.build_requests(trial)
    )
    if dry_run_outcome := runner.confirm_cost(requests):
        return dry_run_outcome
    stop_error = None
    try:
        with (
            runner.open(),
            context.progress.task("Scoring", len(scoring_run.names) - scoring_run.too_rare_count) as report_progress,
        ):
            for completed_count, label_score in enumerate(
                judge.score_trials(scoring_run.iterate_trials(judge.IMAGES_PER_QUANTILE)), 1
            ):
                if label_score:
                    scoring_run.save_score(label_score)
                report_progress(completed_count)
        scoring_run.save_unclear_scores()
    except JobStoppedError as error:
        stop_error = error
    return runner.build_outcome(*_summarize_scores(context.get_dictionary_store(), top, scoring_run), stop_error)


def _summarize_scores(
    dictionary_store: DictionaryStore, top: TopConcepts, scoring_run: _ScoringRun
) -> tuple[str, dict[str, Any]]:
    labels = read_current_scores(dictionary_store, top)
    scored_labels = labels.dropna(subset="score")
    clear_labels, control_scores = scored_labels[scored_labels.name != UNCLEAR], scored_labels.control.dropna()
    details: dict[str, Any] = {
        "labels": len(labels),
        "scored": len(scored_labels),
        "new": scoring_run.scored_count,
        "too_rare": scoring_run.too_rare_count,
        "unclear": len(scored_labels) - len(clear_labels),
        "distinct": clear_labels.name.str.casefold().nunique(),
        "weak": int(scored_labels.weak.sum()),
        "mean": float(scored_labels.score.mean()) if len(scored_labels) else None,
        "top_mean": float(scored_labels.top_score.mean()) if len(scored_labels) else None,
        "control": float(control_scores.mean()) if len(control_scores) else None,
        "controls": len(control_scores),
        "judges": {judge: int(label_count) for judge, label_count in scored_labels.judge.value_counts().items()},
    }
    lines = [
        f"{len(scored_labels):,} of {format_count(len(labels), 'label')} scored, {scoring_run.scored_count:,} of them "
        "just now."
    ]
    if len(scored_labels):
        control_text = (
            f"Shuffled labels: {details['control']:.2f}." if len(control_scores) else "No shuffled label was tested."
        )
        lines += [
            f"Mean AUROC {details['mean']:.2f}, with {details['unclear']:,} unclear counted as {_CHANCE_AUROC}; "
            f"{details['top_mean']:.2f} on the strongest quarter of the images. {control_text}",
            f"{format_count(details['distinct'], 'distinct name')}.",
        ]
    if details["weak"]:
        lines[-1] += (
            f" {details['weak']:,} are weak (under {WEAK_SCORE_THRESHOLD}); `louvre label --weak` tries them again."
        )
    if scoring_run.too_rare_count:
        lines.append(
            f"{scoring_run.too_rare_count:,} could not be tested: that needs {MIN_TEST_IMAGES} unseen images per class."
        )
    if len(details["judges"]) > 1:
        lines.append("These figures mix judges, whose scores are not comparable.")
    if (clear_labels.judge == clear_labels.label_source).any():
        lines.append("A model that judges its own labels overestimates their scores.")
    return "\n  ".join(lines), details
