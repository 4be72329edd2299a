"""The estimate of a run's downloads and duration, which is printed before the run starts."""

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from interp.corpus.listing import SourceListing
from interp.corpus.sources.uris import get_source_uri, is_source_available, is_url
from interp.exemplars.importance import TopConcepts
from interp.pipeline.stages import STAGES
from interp.runtime.context import Context
from interp.settings import PRESETS
from interp.text import format_count
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.manifest import Manifest
from sae.hub import find_cached_model
from sae.training.recipe import MIN_TRAINING_ROWS
from steering.paper_results import KANDINSKY, KANDINSKY_REVISION

_ModelLocation = tuple[str, str, str | None, str]
"""Name, subfolder, revision and library."""


class _ModelCost(NamedTuple):
    megabytes: int
    seconds: float
    """For one image, or one concept, on two CPU cores."""


_MODEL_COSTS = {
    PRESETS["local"].encoder.model: _ModelCost(90, 0.017),
    PRESETS["clip"].encoder.model: _ModelCost(605, 0.035),
    PRESETS["paper"].encoder.model: _ModelCost(3690, 3.0),
    PRESETS["local"].label.model: _ModelCost(520, 1.5),
    KANDINSKY: _ModelCost(5280, 200.0),
}
_MAX_LISTED_SOURCES = 3
_UNKNOWN_MODEL_COST = _ModelCost(0, 0.1)
_EMBEDDINGS_PER_INVERSION = 32
_TRAINING_MULTIPLY_ADDS_PER_SECOND = 1e11


class _StageEstimate(NamedTuple):
    text: str
    seconds: float
    models: tuple[_ModelLocation, ...] = ()


def print_estimate(context: Context, listings: Sequence[SourceListing], top: TopConcepts | None) -> None:
    """Report the downloads, work and duration of a run on `listings`. `top` is None if only `add` will run."""
    if not (estimates := list(_RunEstimator(context, listings, top).estimate_stages())):
        return
    budget, label_settings = context.budget, context.settings.label
    if top and label_settings.is_hosted and not (budget.yes or budget.dry_run) and budget.max_cost is None:
        context.progress.say(f"Before labelling with {label_settings.source} it will ask, unless you give --max-cost.")
    models = dict.fromkeys(model for estimate in estimates for model in estimate.models)
    downloads = ", ".join(_format_model_size(model[0]) for model in models if not find_cached_model(*model))
    remote_sources = [listing.name for listing in listings if listing.new_image_count and is_url(listing.name)]
    if downloads or not remote_sources:
        context.progress.say(f"To download from huggingface.co: {downloads}." if downloads else "Nothing to download.")
    for name in remote_sources:
        context.progress.say(f"To fetch, and not keep: what is new in {name}. The time below leaves that out.")
    work_summary, duration = (
        ", ".join(estimate.text for estimate in estimates),
        _format_duration(sum(estimate.seconds for estimate in estimates)),
    )
    context.progress.say(f"To do: {work_summary}. That takes {duration} on two CPU cores, and less on a GPU.")


def print_source_reminder(context: Context) -> None:
    """Report that a run without sources does not scan for new files, and name unreachable sources."""
    store, names = context.store, list(context.store.read_manifest().sources)
    unreachable_names = [name for name in names if not is_source_available(store, name)]
    if reachable_uris := [get_source_uri(store, name) for name in names if name not in unreachable_names]:
        source_arguments = shlex.join(reachable_uris) if len(reachable_uris) <= _MAX_LISTED_SOURCES else "SOURCE"
        context.progress.say(
            f"New and changed files are found only in a source that is named: louvre run {source_arguments}"
        )
    for name in unreachable_names[:_MAX_LISTED_SOURCES]:
        context.progress.say(f"{name} is gone, and its images are kept. If it has moved: louvre run NEW_PLACE")


def count_target_concepts(context: Context, listings: Sequence[SourceListing], top: TopConcepts) -> int:
    """Return the maximum number of concepts that will have a prototype and a label after the run."""
    manifest, dictionary_store = _read_stored_state(context)
    image_count = manifest.n_images + sum(listing.new_image_count for listing in listings)
    has_images = manifest.space.library if manifest.space else any(listing.embeddings is None for listing in listings)
    if not has_images or not (dictionary_store or image_count >= MIN_TRAINING_ROWS):
        return 0
    concept_count = (
        dictionary_store.record.concepts
        if dictionary_store
        else context.settings.train.resolve_sizes(image_count).concepts
    )
    return concept_count if top == "all" else min(len(top) if isinstance(top, list) else top, concept_count)


def _read_stored_state(context: Context) -> tuple[Manifest, DictionaryStore | None]:
    """Return the manifest and the selected dictionary. A dry run creates no workspace, so both may be absent."""
    if not context.store.exists():
        return Manifest(settings=context.settings), None
    return context.store.read_manifest(), context.find_dictionary_store()


class _RunEstimator:
    """Estimates the stages that take significant time. Each method returns None if its stage has no work."""

    def __init__(self, context: Context, listings: Sequence[SourceListing], top: TopConcepts | None) -> None:
        self._settings, self._listings = context.settings, listings
        self._manifest, self._dictionary_store = _read_stored_state(context)
        self._image_count = self._manifest.n_images + sum(listing.new_image_count for listing in listings)
        self._only_adds = top is None
        self._concept_count = 0 if top is None else count_target_concepts(context, listings, top)
        encoder = self._settings.encoder
        self._encoder = (encoder.model, encoder.subfolder, encoder.revision, encoder.library)
        self._seconds_per_embedding = _MODEL_COSTS.get(encoder.model, _UNKNOWN_MODEL_COST).seconds

    def estimate_stages(self) -> Iterator[_StageEstimate]:
        estimators = {
            "add": self._estimate_add,
            "train": self._estimate_train,
            "render": self._estimate_render,
            "label": self._estimate_label,
        }
        for stage in STAGES:
            if stage.name in estimators and (estimate := estimators[stage.name]()):
                yield estimate

    def _estimate_add(self) -> _StageEstimate | None:
        file_count = sum(listing.new_image_count for listing in self._listings if listing.embeddings is None)
        if not file_count:
            return None
        qualifier = "roughly" if any(listing.pending_archives for listing in self._listings) else "up to"
        text = f"embed {qualifier} {format_count(file_count, 'image')}"
        return _StageEstimate(text, file_count * self._seconds_per_embedding, (self._encoder,))

    def _estimate_train(self) -> _StageEstimate | None:
        if self._only_adds or self._dictionary_store or self._image_count < MIN_TRAINING_ROWS:
            return None
        recipe = self._settings.train.resolve_sizes(self._image_count)
        dimension = self._manifest.space.dim if self._manifest.space else 1536
        multiply_adds = recipe.steps * recipe.batch_size * recipe.concepts * dimension
        return _StageEstimate("train a dictionary", 10 + multiply_adds / _TRAINING_MULTIPLY_ADDS_PER_SECOND)

    def _estimate_render(self) -> _StageEstimate | None:
        pending_count = self._concept_count
        if pending_count and self._dictionary_store:
            pending_count -= len(self._dictionary_store.get_rendered_concepts())
        if pending_count <= 0:
            return None
        text = f"render up to {format_count(pending_count, 'prototype')}"
        if self._settings.decoder != "inversion":
            models = (self._encoder, (KANDINSKY, "unet", KANDINSKY_REVISION, ""))
            return _StageEstimate(text, pending_count * _MODEL_COSTS[KANDINSKY].seconds, models)
        return _StageEstimate(
            text, pending_count * self._seconds_per_embedding * _EMBEDDINGS_PER_INVERSION, (self._encoder,)
        )

    def _estimate_label(self) -> _StageEstimate | None:
        pending_count = self._concept_count
        if pending_count and self._dictionary_store:
            pending_count -= len(self._dictionary_store.label_store.get_best_labels())
        if pending_count <= 0 or self._settings.label.provider != "local":
            return None
        seconds = pending_count * _MODEL_COSTS[PRESETS["local"].label.model].seconds
        models = ((self._settings.label.model, "", None, ""),)
        return _StageEstimate(f"label up to {format_count(pending_count, 'concept')}", seconds, models)


def _format_model_size(model: str) -> str:
    return f"{model} ({_MODEL_COSTS[model].megabytes:,} MB)" if model in _MODEL_COSTS else f"{model} (size unknown)"


def _format_duration(seconds: float) -> str:
    if seconds < 45:
        return "under a minute"
    return "about " + (
        format_count(round(seconds / 60), "minute") if seconds < 7200 else format_count(round(seconds / 3600), "hour")
    )
