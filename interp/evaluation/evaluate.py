"""The `evaluate` job: freeze the inputs, stylise them, score every method, and write the results."""

from pathlib import Path

import pandas as pd

from interp.evaluation.content_images import read_stored_captions
from interp.evaluation.methods import UNCHANGED_METHOD_NAME, build_unchanged_method, read_method
from interp.evaluation.protocol import EvaluationDesign, EvaluationProtocol, load_or_create_protocol
from interp.evaluation.request import EvaluationRequest
from interp.evaluation.table_formatting import format_unavailable_reasons
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.tabular.tables import to_json_rows
from interp.text import format_count
from interp.workspace.evaluations import DEFAULT_EVALUATION_NAME, CachedCompute, EvaluationStore
from sae.errors import UserError
from sae.space import strip_directory
from steering.paper_results import TABLE_4


def run_evaluation(
    context: Context, output: Path | None, design: EvaluationDesign, request: EvaluationRequest, *, inputs_only: bool
) -> Outcome:
    """Run the evaluation of `design` and `request` in the directory `output`. `inputs_only` writes just the inputs."""
    context.store.read_manifest()  # Reject a missing workspace before creating a directory inside it.
    evaluation_store = EvaluationStore(output or context.store.root / DEFAULT_EVALUATION_NAME)
    if context.store.is_managed_path(evaluation_store.root):
        raise UserError(f"{evaluation_store.root} is among the workspace's own files. Give -o another path.")
    if not inputs_only:
        _resolve_dictionary_ids(context, request)
    with evaluation_store.lock_for_writing():
        protocol = load_or_create_protocol(context, evaluation_store, design)
        if inputs_only:
            message = f"The inputs for {protocol} are in {evaluation_store.inputs.root}."
            return Outcome(
                "evaluate", message, {"path": str(evaluation_store.root), "inputs": str(evaluation_store.inputs.root)}
            )
        with evaluation_store.open_score_cache() as get_or_compute:
            return _evaluate_methods(context, evaluation_store, protocol, request, get_or_compute)


def _resolve_dictionary_ids(context: Context, request: EvaluationRequest) -> list[str]:
    ids = [context.get_dictionary_store().id, *(context.store.find_dictionary(name).id for name in request.against)]
    if len(set(ids)) < len(ids):
        raise UserError(f"--against names {max(ids, key=ids.count)} again. Give another dictionary's id.")
    if conflicting_names := [
        name
        for name in request.methods
        if name == UNCHANGED_METHOD_NAME or any(dictionary_id in name for dictionary_id in ids)
    ]:
        raise UserError(
            f"The name {conflicting_names[0]!r} conflicts with a built-in method name. Rename that --method."
        )
    return ids


def _evaluate_methods(
    context: Context,
    evaluation_store: EvaluationStore,
    protocol: EvaluationProtocol,
    request: EvaluationRequest,
    get_or_compute: CachedCompute,
) -> Outcome:
    # Validate user input before the slow imports, and load the networks before stylising.
    inputs = evaluation_store.inputs
    external_methods = [read_method(name, path, protocol) for name, path in request.methods.items()]
    captions = read_stored_captions(inputs, protocol.contents)

    from interp.evaluation import grids
    from interp.evaluation import result_tables as tables
    from interp.evaluation.output import write_results
    from interp.evaluation.scoring import MethodScorer, MetricNetworks
    from interp.evaluation.stylization import Stylizer

    networks = MetricNetworks(context, request, len(protocol.artists))
    for reason in format_unavailable_reasons(networks.unavailable):
        context.progress.say(reason)  # Warn before stylising, which can take hours.
    dictionary_stores = [context.store.get_dictionary_store(name) for name in _resolve_dictionary_ids(context, request)]
    min_presence = context.settings.profile.min_presence
    runs = [(dictionary_store, min_presence) for dictionary_store in dictionary_stores]
    runs += [(dictionary_stores[0], threshold) for threshold in TABLE_4 if request.ablate and threshold != min_presence]
    steering_methods = Stylizer(context, evaluation_store, protocol, get_or_compute, request.alpha).build_methods(runs)
    dictionary_methods, ablation_methods = (
        steering_methods[: len(dictionary_stores)],
        steering_methods[len(dictionary_stores) :],
    )

    compared_methods = [build_unchanged_method(protocol, inputs), *external_methods, *dictionary_methods]
    scorer, methods = (
        MethodScorer(networks, protocol, inputs, captions, get_or_compute),
        compared_methods + ablation_methods,
    )
    with context.progress.task("Scoring", len(protocol.artists) * len(protocol.contents)) as report_progress:
        scores = {
            method.name: method_scores
            for method, method_scores in zip(methods, scorer.score_methods(methods, report_progress), strict=True)
        }

    result_tables = {"table1": tables.build_main_table(compared_methods, scores)}
    if scorer.artists:
        result_tables["movement"] = tables.build_movement_table(compared_methods, scores)
    if request.ablate:
        result_tables["presence"] = tables.build_presence_table([dictionary_methods[0], *ablation_methods], scores)
    result_tables["timing"] = tables.build_timing_table(dictionary_methods)
    figures = {
        "figure6": grids.build_comparison_grid(
            protocol, inputs, [*external_methods, *dictionary_methods], include_reference=True
        ),
        "figure11": grids.build_example_grid(protocol, inputs, dictionary_methods[0]),
    }
    if len(dictionary_methods) > 1:
        figures["figure4"] = grids.build_comparison_grid(protocol, inputs, dictionary_methods, include_reference=False)
    metadata = {
        "protocol": str(protocol),
        "n_artists": len(protocol.artists),
        "checksums": networks.get_checksums(),
        "judge": strip_directory(request.judge),
        "recognised": scorer.artists.compute_recognition_accuracy() if scorer.artists else None,
    }
    pair_tables = {"scores": pd.concat([method_scores.rows for method_scores in scores.values()])}
    write_results(
        evaluation_store,
        result_tables | pair_tables,
        figures,
        scorer.unavailable,
        facts=dictionary_methods[0].metadata,
        **metadata,
    )
    details = metadata | {
        "path": str(evaluation_store.root),
        "unavailable": scorer.unavailable,
        "tables": {name: to_json_rows(table) for name, table in result_tables.items()},
    }
    message = (
        f"{format_count(len(external_methods) + len(dictionary_methods), 'method')}, for {protocol}. Tables and "
        f"grids: {evaluation_store.page_path}"
    )
    return Outcome("evaluate", message, details)
