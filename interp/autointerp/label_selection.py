"""Selecting the concepts and the labeller for the `label` job."""

from dataclasses import dataclass
from pathlib import Path

from interp.autointerp.evidence import EvidenceKey
from interp.exemplars.importance import TopConcepts, rank_by_importance
from interp.llm.types import UNUSABLE_STATUSES
from interp.runtime.context import Context
from interp.text import format_count
from interp.workspace.atomic_files import hash_values
from interp.workspace.labels import UNCLEAR

MIN_ACTIVATING_IMAGES = 3


@dataclass(frozen=True)
class RelabelOptions:
    """Selects labelled concepts to label again. By default only unlabelled concepts are labelled."""

    redo: bool = False
    stale: bool = False
    weak: bool = False
    retry: bool = False
    """Include concepts whose reply was truncated or malformed."""
    retry_anywhere: bool = False
    """Also retry concepts outside the top concepts."""
    ends_redo: bool = True
    """False if the command has later stages, after which it calls `end_redo` itself."""


def get_prompt_path(context: Context) -> Path | None:
    """Return the path of the user's prompt file, or None. A relative path is resolved against the workspace."""
    prompt = context.settings.label.prompt
    return context.store.root / Path(prompt).expanduser() if prompt else None


def get_label_source(context: Context) -> str:
    """Return the identifier of the configured labeller. A model with a custom prompt counts as a different labeller."""
    settings = context.settings.label
    if settings.provider == "clip":
        return f"clip:{context.settings.encoder.model}"
    if path := get_prompt_path(context):
        from interp.autointerp.hosted_labeller import load_instructions

        return f"{settings.source} (prompt {hash_values(load_instructions(path))[:6]})"
    return settings.source


def select_concepts_to_label(
    context: Context, source: str, top: TopConcepts, relabel_options: RelabelOptions
) -> dict[int, list[str]]:
    """Return the concepts that `source` should label, in order of importance, each with its rejected names."""
    dictionary_store, is_explicit_labeller = (
        context.get_dictionary_store(),
        context.has_override("label", "provider", "model", "prompt"),
    )
    image_counts = dictionary_store.statistics.read(["n_images"]).n_images.to_numpy()

    def list_eligible_concepts(top: TopConcepts) -> list[int]:
        return [
            concept
            for concept in rank_by_importance(dictionary_store, top).concept.tolist()
            if image_counts[concept] >= MIN_ACTIVATING_IMAGES
        ]

    eligible_concepts = list_eligible_concepts(top)
    rejected_names: dict[int, list[str]] = {}
    if relabel_options.stale or relabel_options.weak:
        rejected_names = _find_weak_labels(context) if relabel_options.weak else {}
        selected_concepts = rejected_names.keys() | (
            dictionary_store.get_stale_concepts() if relabel_options.stale else set()
        )
    elif relabel_options.redo:
        selected_concepts = set(eligible_concepts)
    else:
        # Any label counts, unless the user selected a labeller: then only that labeller's labels count.
        finished_concepts = {
            entry.label.concept
            for entry in dictionary_store.label_store.get_latest_entries()
            if not is_explicit_labeller or entry.source == source
        }
        for subject, call in dictionary_store.request_log.get_latest_calls("label", source).items():
            if relabel_options.retry and call["status"] in UNUSABLE_STATUSES:  # Even if the concept has a label.
                rejected_names[int(subject)] = list(EvidenceKey.from_json(call["note"]).rejected)
            elif call["status"] in ("blocked", *UNUSABLE_STATUSES):
                finished_concepts.add(int(subject))
        selected_concepts = set(eligible_concepts) - finished_concepts | rejected_names.keys()
        if relabel_options.retry_anywhere:
            eligible_concepts = list_eligible_concepts("all")
    if not is_explicit_labeller:  # A paid label is replaced only by an explicitly selected labeller.
        best_labels, requested_concepts = (
            dictionary_store.label_store.get_best_labels(),
            selected_concepts.intersection(eligible_concepts),
        )
        if paid_concepts := {
            concept
            for concept in requested_concepts & best_labels.keys()
            if best_labels[concept].is_paid and best_labels[concept].source != source
        }:
            context.progress.say(
                f"Keeping {format_count(len(paid_concepts), 'label')} from a hosted model. To replace them, name a "
                f"labeller: --provider {best_labels[min(paid_concepts)].source.partition(':')[0]}, or --provider "
                "local."
            )
        selected_concepts -= paid_concepts
    return {concept: rejected_names.get(concept, []) for concept in eligible_concepts if concept in selected_concepts}


def _find_weak_labels(context: Context) -> dict[int, list[str]]:
    """Return the concepts with a weak model-generated label, each with the names that scored as weak."""
    from interp.autointerp.label_table import build_label_table
    from interp.workspace.scores import read_label_scores

    dictionary_store = context.get_dictionary_store()
    table, scores = build_label_table(dictionary_store), read_label_scores(dictionary_store)
    best_labels = dictionary_store.label_store.get_best_labels()
    weak_names = scores[scores.weak & (scores.name != UNCLEAR)].groupby("concept").name.agg(sorted).to_dict()
    # Skip renamed concepts: the user's name would override the new label.
    return {
        row.concept: weak_names.get(row.concept, [])
        for row in table[table.weak & ~table.excluded].itertuples()
        if row.concept in best_labels and row.name == best_labels[row.concept].label.name
    }
