"""The `render` job, which renders a sphere prototype for each top concept, and the decoder cache."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import pandas as pd

from interp.exemplars.importance import TopConcepts, rank_by_importance
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.runtime.executor import map_shards
from interp.runtime.local_executor import LocalModels
from interp.runtime.protocols import ModelProvider, WorkerResources
from interp.text import format_count
from interp.workspace.atomic_files import write_bytes
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.paths import get_control_path

if TYPE_CHECKING:
    from sae.dictionary import Dictionary
    from steering.decoders import Decoder
    from steering.prototypes import Prototype

_SAVE_INTERVAL_SECONDS = 5
"""Each save rewrites the whole table, so saving after every batch would stall a GPU."""
_CONCEPTS_PER_TASK = 16
"""A multiple of every decoder's batch size, so that Ray workers render the same batches as a local run."""


def get_cached_dictionary(context: Context) -> Dictionary:
    """Return the selected dictionary from the model cache of `context`."""
    return LocalModels(context).dictionary


def get_cached_decoder(context: Context) -> Decoder:
    """Return the decoder that `context.settings.decoder` names, from the model cache of `context`."""
    return _get_or_load_decoder(LocalModels(context))


def _get_or_load_decoder(models: ModelProvider) -> Decoder:
    from steering.decoders import load_decoder

    decoder_name, encoder = models.settings.decoder, models.encoder
    if decoder_name == "inversion":
        dictionary = models.dictionary
        return models.get_or_load_model(
            (dictionary, id(encoder)), lambda: load_decoder(decoder_name, encoder, dictionary.decoder_bias)
        )
    return models.get_or_load_model((decoder_name, id(encoder)), lambda: load_decoder(decoder_name, encoder))


def render_top_prototypes(context: Context, top: TopConcepts, *, redo: bool = False) -> Outcome:
    """Render the missing prototypes of the `top` concepts, or with `redo` all of them."""
    dictionary_store = context.get_dictionary_store()
    with dictionary_store.lock_stage("render"):
        requested_concepts = rank_by_importance(dictionary_store, top)
        pending_concepts = (
            requested_concepts
            if redo
            else requested_concepts[~requested_concepts.concept.isin(dictionary_store.get_rendered_concepts())]
        )
        if len(pending_concepts):
            _render_and_store_prototypes(context, dictionary_store, pending_concepts)
    rows = dictionary_store.prototypes.read_rows()
    decoder_name, concepts = context.settings.decoder, set(requested_concepts.concept)
    # Another decoder's prototypes can take hours, so they are kept unless `redo` is set, and reported separately.
    other_decoders = [row["decoder"] for row in rows if row["concept"] in concepts and row["decoder"] != decoder_name]
    details = {
        "prototypes": len(rows),
        "rendered": len(pending_concepts),
        "of_other_decoders": len(other_decoders),
        "top_five": sum(row["rise_rank"] <= 5 for row in rows),
        "first": sum(row["rise_rank"] == 1 for row in rows),
        **{flag: sum(row.get("flag") == flag for row in rows) for flag in ("blank", "unchanged")},
    }
    message = f"{format_count(len(rows), 'prototype')}, {len(pending_concepts):,} of them new."
    if rows:
        message += f" In {details['first']:,} the steered concept rises most."
    if details["blank"] or details["unchanged"]:
        message += f" Flagged: {details['blank']:,} blank, {details['unchanged']:,} unchanged."
    if other_decoders:
        message += f" Kept: {len(other_decoders):,} that {' and '.join(sorted(set(other_decoders)))} drew."
        message += f" `louvre render --redo --decoder {decoder_name}` replaces them."
    return Outcome("render", message, details)


def _render_and_store_prototypes(
    context: Context, dictionary_store: DictionaryStore, pending_concepts: pd.DataFrame
) -> None:
    decoder_name, last_save_time = context.settings.decoder, time.monotonic()
    rows = {row["concept"]: row for row in dictionary_store.prototypes.read_rows()}
    concepts = list(zip(pending_concepts.concept.tolist(), pending_concepts.max_activation.tolist(), strict=True))
    resources = WorkerResources.ENCODER | WorkerResources.DICTIONARY
    with map_shards(
        context, "Rendering", _render_shard, concepts, [1] * len(concepts), resources, _CONCEPTS_PER_TASK
    ) as shard_results:
        try:
            for index, (prototype, control_webp) in enumerate(shard_results):
                if not index:
                    write_bytes(get_control_path(dictionary_store, decoder_name), control_webp)
                write_bytes(dictionary_store.get_prototype_path(prototype.concept), prototype.webp)
                row = {
                    "concept": prototype.concept,
                    "decoder": decoder_name,
                    "rise_rank": prototype.rise_rank,
                    "flag": prototype.flag,
                }
                rows[prototype.concept] = row
                if time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS:
                    dictionary_store.prototypes.write(pd.DataFrame(rows.values()))
                    last_save_time = time.monotonic()
        finally:  # Otherwise an interrupted --redo would leave new images with stale ranks and flags.
            if rows:
                dictionary_store.prototypes.write(pd.DataFrame(rows.values()))


def _render_shard(models: ModelProvider, concepts: Sequence[tuple[int, float]]) -> Iterator[tuple[Prototype, bytes]]:
    """Yield the prototype and the control image (WebP) for each (concept id, maximum activation) in `concepts`."""
    from steering.decoders import check_spaces
    from steering.prototypes import render_control, render_prototypes

    decoder = _get_or_load_decoder(models)
    components = (decoder, models.encoder, models.dictionary)
    check_spaces(*components)
    control_webp = render_control(*components).webp  # type: ignore[arg-type]
    for start in range(0, len(concepts), decoder.batch_size):
        concept_ids, max_activations = zip(*concepts[start : start + decoder.batch_size], strict=True)
        for prototype in render_prototypes(*components, concept_ids, max_activations):
            yield prototype, control_webp
        models.report_progress(start + len(concept_ids))
