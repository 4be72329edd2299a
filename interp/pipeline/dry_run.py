"""`run --dry-run`: the work that a run would do, and the cost of its hosted stages. No stage runs."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from interp.autointerp.hosted_labeller import build_placeholder_request, load_instructions
from interp.autointerp.label_selection import RelabelOptions, get_prompt_path
from interp.autointerp.labelling import label_concepts
from interp.autointerp.taxonomy.hosted import build_initial_requests, build_placeholder_items
from interp.autointerp.taxonomy.induction import build_placeholder_requests
from interp.exemplars.importance import TopConcepts, validate_top
from interp.llm.cost_estimate import CostEstimate, make_local_dry_run_outcome
from interp.llm.cost_tracking import load_calibrated_prices
from interp.llm.pricing import get_max_prompt_bytes
from interp.llm.types import ChatRequest
from interp.pipeline.estimation import count_target_concepts, print_estimate
from interp.pipeline.run import SourceOptions, create_taxonomy_context, find_requested_bundle, list_sources
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.settings import ModelSettings
from interp.text import format_count
from sae.errors import UserError


def estimate_run_cost(
    context: Context, sources: Sequence[str | Path], options: SourceOptions, top: TopConcepts, *, redo: bool
) -> list[Outcome]:
    """Return the cost estimates of the label and taxonomy stages for a run on `sources`. Sends no request."""
    listings = list_sources(context, sources, options)
    if find_requested_bundle(context):
        raise UserError("A dry run imports no bundle. Run `louvre sae import` on it first.")
    validate_top(top)
    print_estimate(context, listings, top)
    label_settings, dictionary_store = (
        context.settings.label,
        context.find_dictionary_store() if context.store.exists() else None,
    )
    if dictionary_store and dictionary_store.exemplars.exists():
        label_outcome = label_concepts(context, top, RelabelOptions(redo=redo))
        label_count = label_outcome.details["concepts"]
    else:
        # An upper bound from placeholder requests: there are no exemplars yet, and rare concepts will be skipped.
        label_count = count_target_concepts(context, listings, top)
        label_outcome = make_local_dry_run_outcome("label", f"label up to {format_count(label_count, 'concept')}")
        if label_settings.is_hosted:
            request = build_placeholder_request(load_instructions(get_prompt_path(context)))
            label_outcome = _estimate_request_cost(
                context, "label", label_settings, [request] * label_count, batch=label_settings.batch
            )
    stage_context = create_taxonomy_context(context)
    taxonomy_settings = stage_context.settings.taxonomy
    if not taxonomy_settings.is_hosted:
        return [label_outcome, make_local_dry_run_outcome("taxonomy", "sort the labels")]
    if dictionary_store and dictionary_store.statistics.exists():
        requests = build_placeholder_requests(stage_context, label_count, redo=redo)
    else:
        taxonomy_items = build_placeholder_items(label_count)
        label_texts = [taxonomy_item.label_text for taxonomy_item in taxonomy_items]
        requests = (
            list(
                build_initial_requests(
                    None,
                    taxonomy_items,
                    label_texts,
                    1,
                    seeded=taxonomy_settings.start == "paper",
                    max_prompt_bytes=get_max_prompt_bytes(taxonomy_settings, context.settings.hosted),
                )
            )
            if taxonomy_items
            else []
        )
    return [label_outcome, _estimate_request_cost(context, "taxonomy", taxonomy_settings, requests)]


def _estimate_request_cost(
    context: Context, job: str, model: ModelSettings, requests: Iterable[ChatRequest[Any]], *, batch: bool = False
) -> Outcome:
    estimate = CostEstimate(model, load_calibrated_prices(context, job, model), batch=batch)
    for request in requests:
        estimate.add_request(request)
    return estimate.to_outcome(job)
