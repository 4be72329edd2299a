"""The `monitor` job: sample new checkpoints, measure the run, and gate its last checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from interp.monitoring import baselines
from interp.monitoring.analysis import RunAnalyzer
from interp.monitoring.baselines import DriftGate
from interp.monitoring.checkpoints import GeneratorCheckpoint, check_checkpoint_order, find_checkpoints
from interp.monitoring.config import MonitorConfig
from interp.monitoring.results import MonitoredRun, check_plot_path, store_results
from interp.monitoring.run_tables import BASELINE_LABEL
from interp.monitoring.sampling import CheckpointSampler
from interp.monitoring.summary import format_run_summary
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.stats.permutation import MIN_PROMPTS
from interp.tabular.tables import to_json_rows
from interp.workspace.atomic_files import hash_values
from interp.workspace.monitor_runs import FINAL_LABEL, CheckpointEntry, MonitorRunStore, RunRecord, list_runs
from interp.workspace.outputs import check_outputs
from sae.errors import UserError


@dataclass(frozen=True)
class MonitorRequest:
    """The checkpoints, options and output paths of one `monitor` command."""

    checkpoints: Sequence[str | Path] = ()
    base: str | Path | None = None
    name: str | None = None
    config: MonitorConfig = field(default_factory=MonitorConfig)
    baseline: Path | None = None
    save_baseline: Path | None = None
    gate: DriftGate = field(default_factory=DriftGate)
    plot: Path | None = None
    force: bool = False
    """Whether `plot` and `save_baseline` may replace a user's file."""


def run_monitor(context: Context, request: MonitorRequest) -> Outcome:
    """Measure the checkpoints of `request`, or a stored run if it has none, and store the results."""
    dictionary_store, baseline = context.get_dictionary_store(), _validate_request(context, request)
    checkpoints = find_checkpoints(request.checkpoints, request.base, with_base=baseline is None)
    if any(checkpoint.label == BASELINE_LABEL for checkpoint in checkpoints):
        raise UserError(f"{BASELINE_LABEL!r} is the tables' name for a baseline. Rename that checkpoint.")
    if checkpoints and (request.gate.is_set or request.save_baseline):
        check_checkpoint_order(checkpoints)
    run_store = _resolve_run_store(context, request, checkpoints) if checkpoints else _find_stored_run(context, request)
    with run_store.lock():
        record = run_store.read_record()
        config = request.config if checkpoints else request.config.with_stored_defaults(record)
        needs_sampling = any(checkpoint.kind != "samples" for checkpoint in checkpoints)
        if needs_sampling:
            config.check_matches_run(record)
            record.sampling = config.sampling_settings
        if baseline and needs_sampling:
            baseline.check_sampling_plan(config)
        analyzer, sampler = RunAnalyzer(context, config, baseline), CheckpointSampler(context, config)
        if checkpoints and request.gate.is_set:
            sampler.require_latest_revision(checkpoints[-1])
        record.measuring = config.measurement_settings
        record.sources = record.sources if record.entries else _list_origins(checkpoints)
        last_entry = (
            _record_checkpoints(run_store, record, checkpoints, sampler, analyzer)
            if checkpoints
            else record.entries[-1]
        )
        measured_run = analyzer.analyze_run(record)
        rows = measured_run.checkpoints.set_index("checkpoint", drop=False)
        if baseline and record.sampling and baseline.sampling:
            _note_sampling_changes(measured_run, baseline.sampling, record.sampling)
        if baseline and request.gate.is_set:
            samples = baseline.to_table(), analyzer.get_samples(last_entry).rows
            measured_run.summary["gate"] = request.gate.evaluate_checkpoint(rows.loc[last_entry.label], *samples)
        run_store.write_record(record)
        store_results(result_store := run_store.get_result_files(dictionary_store.id), measured_run)

    return _write_outputs(
        request, measured_run, last_entry, analyzer, sampler.new_count, record, request.plot or result_store.plot_path
    )


def _write_outputs(
    request: MonitorRequest,
    measured_run: MonitoredRun,
    last_entry: CheckpointEntry,
    analyzer: RunAnalyzer,
    new_count: int,
    record: RunRecord,
    plot_path: Path,
) -> Outcome:
    """Write the plot and baseline that `request` specifies, and return the outcome."""
    rows = measured_run.checkpoints.set_index("checkpoint")
    gate_result, is_empty = measured_run.summary["gate"], not rows.loc[last_entry.label, "n_images"]
    has_failed = is_empty or bool(gate_result and not gate_result["passed"])
    closing_lines = [f"Plot: {plot_path}"]
    if request.plot:
        measured_run.save_plot(request.plot, force=request.force)
    if request.save_baseline and not has_failed and rows.loc[last_entry.label, "n_prompts"] >= MIN_PROMPTS:
        metadata = {
            "checkpoint": last_entry.label,
            "dictionary": measured_run.summary["dictionary"],
            "sampling": record.sampling,
        }
        baselines.write_baseline(
            request.save_baseline,
            analyzer.get_samples(last_entry),
            analyzer.concepts,
            **metadata,
            clip=analyzer.clip_id,
            force=request.force,
        )
        closing_lines.append(f"{last_entry.label} is saved as the baseline {request.save_baseline}.")
    elif request.save_baseline:
        has_failed = True
        closing_lines.append(f"No baseline was saved: it needs {MIN_PROMPTS} usable prompts, and to pass any gate.")
    if request.baseline and not gate_result:
        closing_lines.append("No limit is given, so this is no gate. --max-drift sets one.")
    if is_empty:
        closing_lines.append(f"{last_entry.label} has no usable sample, so nothing could be measured.")
    details = {
        "run": record.name,
        "new": new_count,
        "plot": str(plot_path),
        **{key: summary_value for key, summary_value in measured_run.summary.items() if key != "samples"},
        "checkpoints": measured_run.to_rows(),
        "moved": to_json_rows(measured_run.moved(last_entry.label)),
    }
    message = "\n".join(
        [
            format_run_summary(measured_run, last_entry.label, new_count),
            *closing_lines,
            *([gate_result["text"]] if gate_result else []),
        ]
    )
    return Outcome("monitor", message, details, "failed" if has_failed else "done")


def _record_checkpoints(
    run_store: MonitorRunStore,
    record: RunRecord,
    checkpoints: Sequence[GeneratorCheckpoint],
    sampler: CheckpointSampler,
    analyzer: RunAnalyzer,
) -> CheckpointEntry:
    """Sample each of `checkpoints` and add it to `record`. Return the last entry."""
    recorded_entries: list[CheckpointEntry] = []
    for checkpoint in checkpoints:
        entry = CheckpointEntry(
            label=checkpoint.label, step=checkpoint.step, samples=sampler.get_sample_set(checkpoint).key
        )
        if record.entries and (first_entry := record.entries[0]).label != entry.label:
            reference_rows, candidate_rows = (
                analyzer.get_samples(compared_entry).rows for compared_entry in (first_entry, entry)
            )
            baselines.check_samples_comparable(
                reference_rows, candidate_rows, f"{first_entry.label} of the run {run_store.name}", entry.label
            )
        if not (
            entry.label == FINAL_LABEL and recorded_entries and entry.samples == recorded_entries[-1].samples
        ):  # Often a duplicate.
            recorded_entries.append(entry)
            record.upsert_entry(entry)
            run_store.write_record(record)
    if record.sources == _list_origins(checkpoints):
        # Trainers delete their oldest checkpoints, so those stay. Missing trailing ones are from an abandoned attempt.
        while record.entries[-1] not in recorded_entries:
            record.entries.pop()
    return recorded_entries[-1]


def _validate_request(context: Context, request: MonitorRequest) -> baselines.Baseline | None:
    """Run every check of `request` that needs no model, and return its baseline, if any."""
    if request.gate.is_set and not request.baseline:
        raise UserError("A limit needs --baseline FILE. Make one with `louvre monitor MODEL --save-baseline FILE`.")
    if request.gate.is_set and request.base and not request.checkpoints:
        # An empty shell variable must not gate the base model instead of the candidate.
        raise UserError("No checkpoint is given, only --base. Pass the checkpoint to gate.")
    if request.plot:
        check_plot_path(request.plot)
    if request.save_baseline and request.save_baseline.is_dir():
        raise UserError(f"{request.save_baseline} is a directory. Give --save-baseline a file name.")
    if managed_paths := [
        path for path in (request.plot, request.save_baseline) if path and context.store.is_managed_path(path)
    ]:
        raise UserError(f"{managed_paths[0]} is among the workspace's own files. Give another path.")
    check_outputs(filter(None, (request.plot, request.save_baseline)), force=request.force)
    if not request.baseline:
        return None
    baseline, dictionary_store = baselines.read_baseline(request.baseline), context.get_dictionary_store()
    baseline.check_dictionary(dictionary_store.id, dictionary_store.record.concepts)
    return baseline


def _list_origins(checkpoints: Sequence[GeneratorCheckpoint]) -> list[str]:
    return list(dict.fromkeys(checkpoint.origin for checkpoint in checkpoints))


def _resolve_run_store(
    context: Context, request: MonitorRequest, checkpoints: Sequence[GeneratorCheckpoint]
) -> MonitorRunStore:
    """Return the run named `request.name`, or else the run with the same paths and sampling settings.

    Two different directories named `output` are two runs.
    """
    if request.name:
        return MonitorRunStore(context.store, request.name)
    sources = _list_origins(checkpoints)
    names = [Path(source).name.removesuffix(".safetensors") for source in sources]
    name = " to ".join(dict.fromkeys([names[0], names[-1]]))
    sampling_settings = (
        request.config.sampling_settings if any(checkpoint.kind != "samples" for checkpoint in checkpoints) else {}
    )
    run_store = MonitorRunStore(context.store, name)
    if run_store.exists() and ((record := run_store.read_record()).sources, record.sampling) != (
        sources,
        sampling_settings,
    ):
        return MonitorRunStore(context.store, f"{name}-{hash_values(sources, sampling_settings)[:6]}")
    return run_store


def _find_stored_run(context: Context, request: MonitorRequest) -> MonitorRunStore:
    records = {record.name: record for record in list_runs(context.store)}
    names = list(records)
    if not names:
        raise UserError("No checkpoint is given, and none is stored. Name one: `louvre monitor CHECKPOINT`.")
    if request.name and request.name not in names:
        raise UserError(f"There is no run called {request.name!r}. Choose from {', '.join(names)}.")
    if not request.name and (request.gate.is_set or request.save_baseline):
        # An empty shell variable must not gate the model of an earlier run.
        raise UserError(f"No checkpoint is given. Name one, or give --name a stored run: {', '.join(names)}.")
    if request.name and request.gate.is_set and records[request.name].sources:
        # Its weight files may have changed since. Only a callback's run has no files to pass instead.
        raise UserError(
            f"No checkpoint is given, and the run {request.name!r} may be out of date. Pass the checkpoint to gate."
        )
    if not request.name and len(names) > 1:
        context.progress.say(f"This is the latest run. --name shows another: {', '.join(names[1:])}.")
    return MonitorRunStore(context.store, request.name or names[0])


def _note_sampling_changes(
    run: MonitoredRun, baseline_settings: dict[str, object], current_settings: dict[str, object]
) -> None:
    """Add a note to `run` if the settings differ. It is no error: a release may change the steps or the guidance."""
    if changed_keys := [
        key for key in baseline_settings | current_settings if baseline_settings.get(key) != current_settings.get(key)
    ]:
        run.summary["notes"].append(
            f"The baseline was sampled with another {', '.join(changed_keys)}, which counts as drift."
        )


def remove_run(context: Context, name: str) -> Outcome:
    """Delete the run `name`, and the samples that no other run uses."""
    run_store = _find_stored_run(context, MonitorRequest(name=name))
    with run_store.lock():
        run_store.write_record(run_store.read_record().model_copy(update={"entries": []}))
    return Outcome(
        "monitor",
        f"The run {run_store.name} is removed, with the samples that no other run uses.",
        {"run": run_store.name},
    )
