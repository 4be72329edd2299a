"""The `label` job: pass the evidence of each selected concept to a labeller, and store every label."""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from PIL import Image

from interp.autointerp.evidence import EvidenceKey, EvidenceLoader, LazyThumbnails, record_stale_labels
from interp.autointerp.image_sampling import ContrastSampler
from interp.autointerp.label_selection import (
    RelabelOptions,
    get_label_source,
    get_prompt_path,
    select_concepts_to_label,
)
from interp.autointerp.labeller import Evidence, Labeller
from interp.corpus.records import iter_live_shards
from interp.exemplars.image_lookup import ImageLookup
from interp.exemplars.importance import TopConcepts
from interp.llm.cost_estimate import make_local_dry_run_outcome
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.text import format_count
from interp.workspace.feature_cache import FeatureCache
from interp.workspace.labels import UNCLEAR, Label, LabelEntry
from sae.errors import JobStoppedError, UserError
from sae.images import read_image

_BACKGROUND_IMAGE_COUNT = 192
_LOCAL_BATCH_SIZE = 8
_SAVE_INTERVAL_SECONDS = 2


def label_concepts(
    context: Context, top: TopConcepts, relabel_options: RelabelOptions, *, wait: bool = True
) -> Outcome:
    """Label the `top` concepts that are unlabelled or selected by `relabel_options`.

    `wait` is whether to block until submitted batches end.
    """
    source, dictionary_store = get_label_source(context), context.get_dictionary_store()
    if not (wait or context.settings.label.batch):
        raise UserError("--no-wait is for batches. Add --batch.")
    with dictionary_store.lock_artefact("label stage"):
        rejected_names_by_concept = select_concepts_to_label(context, source, top, relabel_options)
        _warn_about_other_batches(context, source)
        if context.settings.label.is_hosted:
            return _label_with_hosted_model(context, source, rejected_names_by_concept, relabel_options, wait=wait)
        if context.budget.dry_run:
            return _add_concept_count(
                make_local_dry_run_outcome("label", f"label {format_count(len(rejected_names_by_concept), 'concept')}"),
                len(rejected_names_by_concept),
            )
        if rejected_names_by_concept and context.budget.max_cost is not None:
            context.progress.say("Labelling on this machine, at no cost. A hosted model needs --provider.")
        with dictionary_store.mark_stage_unfinished("label"):
            if rejected_names_by_concept:
                _label_with_local_model(context, source, rejected_names_by_concept)
        return Outcome("label", *_summarize_labels(context, source, len(rejected_names_by_concept)))


def end_redo(context: Context) -> None:
    """Close the open `--redo`, so that the next one sends and pays for every request again."""
    request_log = context.get_dictionary_store().request_log
    with request_log.open():
        request_log.end_redo("label", get_label_source(context))


def _warn_about_other_batches(context: Context, source: str) -> None:
    """Report running batches of labellers other than `source`, whose concepts this job would pay for again."""
    for batch_source, request_count in context.get_dictionary_store().request_log.count_batched_calls("label").items():
        if batch_source != source:
            context.progress.say(
                f"Batches hold {format_count(request_count, 'request')} to {batch_source}, which this command does "
                "not collect. `louvre label` with that provider, model and prompt does."
            )


def _add_concept_count(dry_run_outcome: Outcome, concept_count: int) -> Outcome:
    return replace(dry_run_outcome, details=dry_run_outcome.details | {"concepts": concept_count})


def _label_with_local_model(context: Context, source: str, rejected_names_by_concept: dict[int, list[str]]) -> None:
    dictionary_store, evidence_loader, concepts = (
        context.get_dictionary_store(),
        EvidenceLoader(context),
        list(rejected_names_by_concept),
    )
    labeller = _load_labeller(context, evidence_loader.image_lookup)
    sampler = (
        ContrastSampler(context, dictionary_store, concepts) if context.settings.label.provider == "local" else None
    )
    decode_cached = lru_cache(512)(read_image)  # All concepts share a few hundred contrast images.

    def decode_thumbnails(image_ids: list[str]) -> list[Image.Image]:
        return [
            decode_cached(thumbnail)
            for thumbnail in map(evidence_loader.image_lookup.read_thumbnail, image_ids)
            if thumbnail
        ]

    with context.progress.task("Labelling", len(rejected_names_by_concept)) as report_progress:
        for start in range(0, len(concepts), _LOCAL_BATCH_SIZE):
            evidence, seen_images = [], {}
            for concept in concepts[start : start + _LOCAL_BATCH_SIZE]:
                evidence_key = evidence_loader.build_key(concept, rejected_names_by_concept[concept])
                weaker_ids, inactive_ids = (
                    sampler.sample_for_labelling(concept, evidence_key.exemplars) if sampler else ([], [])
                )
                concept_evidence = evidence_loader.load_evidence(evidence_key)
                evidence.append(
                    replace(
                        concept_evidence,
                        exemplars=list(concept_evidence.exemplars),
                        weaker=decode_thumbnails(weaker_ids),
                        inactive=decode_thumbnails(inactive_ids),
                    )
                )
                seen_images[concept] = evidence_key.exemplars, [*weaker_ids, *inactive_ids]
            dictionary_store.label_store.add_entries(
                LabelEntry(new_label, source, *seen_images[new_label.concept]) for new_label in labeller.label(evidence)
            )
            report_progress(start + len(evidence))


def _load_labeller(context: Context, image_lookup: ImageLookup) -> Labeller:
    settings = context.settings
    if settings.label.provider == "clip":
        from interp.autointerp.text_tower import load_text_labeller

        return load_text_labeller(context)
    from interp.autointerp.local_vlm import LocalLabeller

    # Ids are hashes, so the smallest are a random sample, and one that changes little as images are added.
    shards = iter_live_shards(context.store, context.store.read_manifest())
    background_ids = heapq.nsmallest(
        _BACKGROUND_IMAGE_COUNT, (image_id for _, image_ids, _ in shards for image_id in image_ids.tolist())
    )
    return LocalLabeller(
        settings.label.model,
        list(LazyThumbnails(image_lookup, background_ids)),
        settings.device,
        FeatureCache(context.store),
    )


def _label_with_hosted_model(
    context: Context,
    source: str,
    rejected_names_by_concept: dict[int, list[str]],
    relabel_options: RelabelOptions,
    *,
    wait: bool,
) -> Outcome:
    from interp.autointerp.hosted_labeller import HostedLabeller, load_instructions
    from interp.llm.request_runner import MAX_PREVIEWS, RequestRunner

    dictionary_store, settings, evidence_loader = (
        context.get_dictionary_store(),
        context.settings.label,
        EvidenceLoader(context),
    )
    runner = RequestRunner(
        context, "label", settings, redo=relabel_options.redo, retry=relabel_options.retry, source=source
    )
    prompt_text = load_instructions(get_prompt_path(context))
    labeller = HostedLabeller(runner, prompt_text, evidence_loader.load_from_json, batch=settings.batch, wait=wait)
    # A request that is already paid for reuses its logged evidence, even if the exemplars have changed since.
    pending_notes = {
        int(subject): note for subject, note in dictionary_store.request_log.get_pending_notes("label", source).items()
    }
    concepts = list(pending_notes | rejected_names_by_concept)
    latest_calls = dictionary_store.request_log.get_latest_calls("label", source)

    def get_evidence_key(concept: int) -> EvidenceKey:
        if concept in pending_notes:
            return EvidenceKey.from_json(pending_notes[concept])
        current_key = evidence_loader.build_key(concept, rejected_names_by_concept[concept])
        if relabel_options.redo and (call := latest_calls.get(str(concept))) and call["id"] > runner.redo_boundary:
            # Resuming `run --redo` renders the prototypes again, rarely to identical bytes.
            logged_key = EvidenceKey.from_json(call["note"])
            return (
                current_key._replace(prototype=logged_key.prototype)
                if logged_key.exemplars == current_key.exemplars
                else current_key
            )
        return current_key

    def save_labels(labels: list[Label]) -> None:
        dictionary_store.label_store.add_entries(
            LabelEntry(new_label, source, get_evidence_key(new_label.concept).exemplars) for new_label in labels
        )
        runner.request_log.mark_results_used("label", source, (str(new_label.concept) for new_label in labels))

    def iterate_evidence() -> Iterator[Evidence]:
        return (evidence_loader.load_evidence(get_evidence_key(concept)) for concept in concepts)

    # The estimate needs exact keys only for requests that may be in the request log or are previewed.
    approximate_concepts = set([concept for concept in concepts if str(concept) not in latest_calls][MAX_PREVIEWS:])
    evidence_keys = (
        evidence_loader.build_key(concept, rejected_names_by_concept[concept], approximate=True)
        if concept in approximate_concepts
        else get_evidence_key(concept)
        for concept in concepts
    )
    if dry_run_outcome := runner.confirm_cost(
        labeller.build_requests(map(evidence_loader.load_evidence, evidence_keys)), batch=settings.batch
    ):
        return _add_concept_count(dry_run_outcome, len(concepts))
    stop_error = None
    try:
        with (
            runner.open(ends_redo=relabel_options.ends_redo),
            dictionary_store.mark_stage_unfinished("label"),
            context.progress.task("Labelling", len(concepts)) as report_progress,
        ):
            for _ in _save_labels_periodically(labeller.label(iterate_evidence()), save_labels):
                report_progress(runner.status_counts.total())
    except JobStoppedError as error:
        stop_error = error
    if pending_notes:
        record_stale_labels(context, force=True)
    message, details = _summarize_labels(context, source, runner.status_counts["ok"])
    if remaining_count := len(concepts) - runner.status_counts.total():
        message += f" {format_count(remaining_count, 'concept')} to go."
    return runner.build_outcome(message, details | {"left": remaining_count}, stop_error)


def _save_labels_periodically(labels: Iterable[Label], save_labels: Callable[[list[Label]], None]) -> Iterator[Label]:
    """Yield `labels`, passing them to `save_labels` at intervals and on any exit.

    If the process is killed between saves, the labels are recovered from the request log.
    """
    unsaved_labels, last_save_time = [], time.monotonic()
    try:
        for new_label in labels:
            unsaved_labels.append(new_label)
            if time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS:
                batch, unsaved_labels, last_save_time = unsaved_labels, [], time.monotonic()
                save_labels(batch)
            yield new_label
    finally:
        if unsaved_labels:
            save_labels(unsaved_labels)


def _summarize_labels(context: Context, source: str, new_count: int) -> tuple[str, dict[str, Any]]:
    dictionary_store = context.get_dictionary_store()
    names = [entry.label.name for entry in dictionary_store.label_store.get_best_labels().values()]
    details: dict[str, Any] = {"labels": len(names), "labelled": new_count, "unclear": names.count(UNCLEAR)}
    message = f"{format_count(len(names), 'label')}, {new_count:,} of them new and {details['unclear']:,} unclear."
    if stale_count := len(dictionary_store.get_stale_concepts()):
        message += f" {stale_count:,} were derived from other exemplars; `louvre label --stale` renews them."
    if status_counts := Counter(dictionary_store.request_log.get_statuses("label", source).values()):
        details["states"] = dict(status_counts)
        if blocked_count := status_counts["blocked"]:
            ended_count = status_counts.total() - status_counts["sent"]
            message += (
                f" {source} has blocked {blocked_count:,} of {ended_count:,} ({blocked_count / ended_count:.1%})."
            )
        if unusable_count := status_counts["truncated"] + status_counts["malformed"]:
            message += f" --retry pays again for {unusable_count:,} that were truncated or malformed."
    return message, details
