"""The `generate` job: sample a prompt bank with a diffusers pipeline, into a directory that `add` accepts."""

import json
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from interp.generation.output_directory import RECORD_FILE_NAME, GenerationDirectory, GenerationRecord, plan_images
from interp.generation.prompt_bank import PromptBank
from interp.generation.sampling_loop import make_sampling_error, sample_to_directory, select_pending_rows
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.text import format_count
from interp.workspace.atomic_files import lock_artefact
from sae.errors import UserError
from steering.lora import load_adapter
from steering.pipelines import LoadedPipeline, load_pipeline
from steering.sampling import Sampler, derive_noise_seed

_HASHED_SETTING_DESCRIPTIONS = {"weights": "other weights", "adapter": "another --lora"}
_RECORDED_LIBRARIES = ("louvre-interp", "diffusers", "transformers", "torch")


@dataclass(frozen=True)
class GenerationConfig:
    """The model, prompts, seeds and sampling options of one `generate` run."""

    model: str
    group: str
    bank: PromptBank
    seeds: range
    arguments: dict[str, Any] = field(default_factory=dict)
    precision: str | None = None
    revision: str | None = None
    variant: str | None = None
    batch_size: int = 1
    lora: Path | None = None


def generate_images(context: Context, config: GenerationConfig, path: Path) -> Outcome:
    """Generate the images of `config` that are missing from the directory `path`, and update its catalog."""
    progress = context.progress
    if config.batch_size < 1:
        raise UserError(f"--batch-size must be 1 or more, not {config.batch_size}.")
    output_directory, rows = GenerationDirectory(path), plan_images(config.bank, config.group, config.seeds)
    rows["seed"] = list(map(derive_noise_seed, rows["prompt_id"], rows.pop("draw"), strict=True))
    stored_record, source = (
        output_directory.read_record(),
        context.store.read_manifest().sources.get(context.store.get_source_name(path)),
    )
    if source and not output_directory.list_image_names():
        # The workspace keeps the records of deleted files, so new images would be mixed with them.
        raise UserError(f"The workspace still contains the earlier images of {path}. Remove them with `louvre remove`.")
    # Resume at the stored revision: the model's latest commit may change between runs.
    revision = config.revision or (
        stored_record.revision if stored_record and stored_record.model == config.model else None
    )
    loaded_pipeline = load_pipeline(config.model, context.settings.device, config.precision, revision, config.variant)
    sampler = Sampler(loaded_pipeline.pipeline, config.arguments)
    record = _build_record(config, loaded_pipeline, sampler)
    if config.lora:
        record.settings["adapter"] = load_adapter(loaded_pipeline.pipeline, config.lora)
    _require_unique_group(context, sampler, record, path)
    with lock_artefact(path, "images"):
        stored_record, existing_names = output_directory.read_record(), output_directory.list_image_names()
        if stored_record and existing_names:
            stored_record.settings = sampler.normalize_settings(stored_record.settings)
            _require_same_settings(output_directory, stored_record, record, rows)
            failures = {name: reason for name, reason in stored_record.failures.items() if name not in existing_names}
            record = stored_record.model_copy(update={"failures": failures})
        pending_rows = select_pending_rows(rows, path, record.failures)
        if len(pending_rows):
            progress.say(f"To do: {format_count(len(pending_rows), 'image')} of {len(rows):,}, into {path}.")
            start_time = datetime.now(UTC).isoformat(timespec="seconds")
            library_versions = {name: version(name) for name in _RECORDED_LIBRARIES}
            record.runs = [
                *record.runs,
                {"started": start_time, "device": str(loaded_pipeline.pipeline.device), **library_versions},
            ]
        output_directory.write_record(record)
        output_directory.update_catalog(rows, record.failures, discard_existing=not existing_names)
        try:
            sample_function = partial(sampler.sample, batch_size=config.batch_size)
            save_record = partial(output_directory.write_record, record)
            with progress.task("Generating", len(pending_rows)) as report_progress:
                sample_to_directory(
                    sample_function, pending_rows, path, record.failures, report_progress, on_failure=save_record
                )
            save_record()
        finally:
            output_directory.update_catalog(rows, record.failures)
    return _build_outcome(output_directory, record, rows, existing_names)


def _build_record(config: GenerationConfig, loaded_pipeline: LoadedPipeline, sampler: Sampler) -> GenerationRecord:
    settings = {
        "pipeline": type(loaded_pipeline.pipeline).__name__,
        "weights": loaded_pipeline.weights,
        "variant": config.variant,
        "scheduler": type(getattr(loaded_pipeline.pipeline, "scheduler", None)).__name__,
        "precision": loaded_pipeline.precision,
        "prompt_set": config.bank.name,
        **sampler.get_settings(),
    }
    # Round-trip through JSON, so that tuples compare equal to the stored lists.
    serialized_settings = json.loads(json.dumps(settings))
    return GenerationRecord(
        model=config.model, revision=loaded_pipeline.revision, group=config.group, settings=serialized_settings
    )


def _format_setting(settings: dict[str, Any], key: str) -> str:
    return str(settings.get(key, "unset")).strip() or "empty"


def _list_setting_changes(
    stored_record: GenerationRecord, new_record: GenerationRecord, *, ignored_key: str = ""
) -> list[str]:
    """Describe each setting, except `ignored_key`, that differs between `stored_record` and `new_record`."""
    stored_settings, new_settings = (
        record.settings | {"group": record.group} for record in (stored_record, new_record)
    )
    if stored_record.revision and (stored_record.model, stored_record.revision) == (
        new_record.model,
        new_record.revision,
    ):
        del (
            stored_settings["weights"],
            new_settings["weights"],
        )  # The revision pins them; the hash covers later variants too.
    return [
        _HASHED_SETTING_DESCRIPTIONS.get(key)
        or f"{key} {_format_setting(stored_settings, key)}, not {_format_setting(new_settings, key)}"
        for key in stored_settings | new_settings
        if key != ignored_key and stored_settings.get(key) != new_settings.get(key)
    ]


def _require_unique_group(context: Context, sampler: Sampler, record: GenerationRecord, path: Path) -> None:
    """Raise if another source has `record.group` with other settings: results would merge the two generators."""
    for other_path in map(context.store.get_source_path, context.store.read_manifest().sources):
        stored_record = (
            GenerationDirectory(other_path).read_record()
            if other_path != path and (other_path / RECORD_FILE_NAME).is_file()
            else None
        )
        if not stored_record or stored_record.group != record.group:
            continue
        stored_record.settings = sampler.normalize_settings(stored_record.settings)
        if changes := _list_setting_changes(stored_record, record, ignored_key="prompt_set"):
            raise UserError(
                f"{record.group} is already the name of the images in {other_path}, generated with "
                f"{'; '.join(changes)}. Give --group another name."
            )


def _require_same_settings(
    output_directory: GenerationDirectory,
    stored_record: GenerationRecord,
    new_record: GenerationRecord,
    rows: pd.DataFrame,
) -> None:
    """Raise if the existing images were generated with other settings, or other prompts than those in `rows`."""
    changes = _list_setting_changes(stored_record, new_record)
    matched_rows = rows[["path", "prompt"]].merge(output_directory.load_catalog(), on="path", suffixes=("", "_held"))
    if not changes and (prompt_changed := matched_rows["prompt"].ne(matched_rows["prompt_held"])).any():
        changes = [f"another prompt for {matched_rows['path'][prompt_changed].iloc[0]}"]
    if changes:
        raise UserError(
            f"The images in {output_directory.path} were generated with {'; '.join(changes)}. "
            "Repeat those settings, or give another --group (and -o) for the new ones."
        )


def _build_outcome(
    output_directory: GenerationDirectory, record: GenerationRecord, rows: pd.DataFrame, earlier_names: set[str]
) -> Outcome:
    existing_names = output_directory.list_image_names() & set(rows["path"])
    failures = [record.failures[name] for name in rows["path"] if name in record.failures]
    if not existing_names:
        raise make_sampling_error("Every image failed", failures[-1])
    failure_counts = Counter(failure.partition(":")[0] for failure in failures)
    message = (
        f"{record.group} has {len(existing_names):,} of {format_count(len(rows), 'image')}, "
        f"{len(existing_names - earlier_names):,} of them new."
    )
    if failure_counts:
        message += (
            " Failed: "
            f"{', '.join(f'{reason} ({failure_count:,})' for reason, failure_count in failure_counts.items())}."
        )
    details = {
        "folder": str(output_directory.path),
        "group": record.group,
        "planned": len(rows),
        "images": len(existing_names),
    }
    return Outcome(
        "generate", message, details | {"new": len(existing_names - earlier_names), "failed": dict(failure_counts)}
    )
