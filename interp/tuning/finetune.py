"""The `finetune` job: train a LoRA adapter on images and a target, and monitor each checkpoint."""

import json
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors import SafetensorError

from interp.monitoring.callback import MonitorCallback
from interp.monitoring.config import MonitorConfig
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.text import format_count
from interp.tuning.latents import load_encoded_examples
from interp.tuning.loss import build_profile_loss
from interp.tuning.training_images import TrainingImages
from interp.workspace.atomic_files import hash_values, lock_artefact, write_bytes
from interp.workspace.finetune_runs import BASE_MODEL_FILE, FinetuneRecord, FinetuneRunStore
from sae.errors import LouvreError, UserError
from steering.denoiser import Denoiser
from steering.finetuning import StepLosses, Tuner
from steering.lora import ADAPTER_FILE_NAME, serialize_adapter
from steering.pipelines import load_pipeline
from steering.sampling import Sampler
from steering.tuning_recipe import TuningRecipe

_RECORDED_LIBRARIES = ("louvre-interp", "diffusers", "peft", "transformers", "torch")
_HASHED_SETTING_DESCRIPTIONS = {
    "weights": "other weights of the model",
    "images": "other images",
    "captions": "other captions",
    "target": "another target, dictionary or vocabulary",
}


@dataclass(frozen=True)
class FinetuneRequest:
    """The model, images and options of one `finetune` run."""

    model: str
    images: TrainingImages
    recipe: TuningRecipe
    steps: int
    checkpoint_interval: int
    target_groups: list[str]
    all_concepts: bool
    monitor_config: MonitorConfig | None
    resolution: int | None
    precision: str | None
    revision: str | None
    variant: str | None
    save_memory: bool


def run_finetuning(context: Context, request: FinetuneRequest, path: Path) -> Outcome:
    """Train the adapter of `request` in the directory `path`, resuming from its last checkpoint."""
    run_store = FinetuneRunStore(path)
    stored_record = run_store.read_record()
    loss = build_profile_loss(context, request.target_groups, request.all_concepts) if request.recipe.weight else None
    # Resume at the stored revision: the model's latest commit may change between runs.
    revision = request.revision or (
        stored_record.revision if stored_record and stored_record.model == request.model else None
    )
    try:
        loaded_pipeline = load_pipeline(
            request.model, context.settings.device, request.precision, revision, request.variant
        )
        denoiser = Denoiser(loaded_pipeline.pipeline, request.resolution)
        settings = asdict(replace(request.recipe, alpha=request.recipe.alpha or request.recipe.rank)) | {
            "resolution": denoiser.resolution,
            "precision": loaded_pipeline.precision,
            "variant": request.variant,
            # Prefer the revision: the hash of the cached files changes when any command downloads a variant.
            "weights": loaded_pipeline.revision or loaded_pipeline.weights,
            "images": hash_values(request.images.table["image_id"].tolist()),
            "captions": hash_values(request.images.table["caption"].tolist()),
            "target": loss
            and hash_values(context.get_dictionary_store().id, loss.target.tolist(), loss.concept_indices.tolist()),
        }
        record = FinetuneRecord(model=request.model, revision=loaded_pipeline.revision, settings=settings)
        callback = None
        if request.monitor_config:
            Sampler(loaded_pipeline.pipeline, request.monitor_config.arguments)
            # The name includes a hash of the settings, so that no other run's results are overwritten.
            callback = MonitorCallback(
                context,
                f"{path.name}-{hash_values(settings, request.monitor_config.sampling_settings)[:6]}",
                request.monitor_config,
            )
        with lock_artefact(path, "adapter"):
            record = _reconcile_record(run_store, record)
            examples = load_encoded_examples(run_store, record, request.images, denoiser, context.progress)
            tuner = Tuner(denoiser, examples, request.recipe, loss, save_memory=request.save_memory)
            start_step = _train_adapter(context, request, run_store, record, tuner, denoiser, callback)
    except torch.OutOfMemoryError as error:
        raise LouvreError(
            "The GPU ran out of memory. Add --save-memory, or lower --profile-batch, or lower --batch-size and raise "
            "--accumulate. On a GPU without bfloat16, --precision float16 halves the need."
        ) from error
    image_count = len(examples.captions)
    message = (
        f"{path / ADAPTER_FILE_NAME} has had {format_count(request.steps, 'step')} on "
        f"{format_count(image_count, 'image')}, {request.steps - start_step:,} of the steps now."
    )
    details = {
        "folder": str(path),
        "adapter": str(path / ADAPTER_FILE_NAME),
        "steps": request.steps,
        "resumed_from": start_step,
    }
    details |= {"images": image_count, "monitor": callback and callback.name}
    return Outcome("finetune", message + (f" The monitor's run is {callback.name}." if callback else ""), details)


def _reconcile_record(run_store: FinetuneRunStore, new_record: FinetuneRecord) -> FinetuneRecord:
    """Store and return `new_record`, merged with the stored one. Settings may change until the first checkpoint."""
    stored_record = run_store.read_record()
    if stored_record and stored_record.settings == new_record.settings:
        new_record = new_record.model_copy(update={"left_out": stored_record.left_out, "runs": stored_record.runs})
    elif stored_record and run_store.has_started():
        changes = [
            _HASHED_SETTING_DESCRIPTIONS.get(key)
            or f"--{key.replace('_', '-')} {stored_record.settings.get(key)}, not {new_value}"
            for key, new_value in new_record.settings.items()
            if stored_record.settings.get(key) != new_value
        ]
        raise UserError(
            f"The run in {run_store.path} began with {'; '.join(changes)}. "
            "Repeat its settings, or give -o a new directory."
        )
    else:
        run_store.latents_path.unlink(missing_ok=True)
    run_store.write_record(new_record)
    return new_record


def _train_adapter(
    context: Context,
    request: FinetuneRequest,
    run_store: FinetuneRunStore,
    record: FinetuneRecord,
    tuner: Tuner,
    denoiser: Denoiser,
    callback: MonitorCallback | None,
) -> int:
    """Train up to `request.steps`, and return the step from which training resumed."""
    base_config = {"base_model_name_or_path": request.model, "revision": record.revision, "variant": request.variant}

    def write_adapter(directory: Path) -> None:
        write_bytes(directory / ADAPTER_FILE_NAME, serialize_adapter(denoiser.pipeline.unet))
        write_bytes(directory / BASE_MODEL_FILE, json.dumps(base_config, indent=1).encode())

    def monitor_current_step() -> None:
        if callback and len(tuner.history) not in callback.steps():
            context.progress.say(_format_monitor_row(callback(len(tuner.history), denoiser.pipeline)))

    monitor_current_step()
    start_step = _restore_state(run_store, tuner, request.steps)
    monitor_current_step()
    if start_step < request.steps:
        context.progress.say(f"To do: steps {start_step + 1:,} to {request.steps:,}, into {run_store.path}.")
        run_metadata = {"started": datetime.now(UTC).isoformat(timespec="seconds"), "from_step": start_step}
        record.runs.append(
            run_metadata | {"device": str(denoiser.device)} | {name: version(name) for name in _RECORDED_LIBRARIES}
        )
        run_store.write_record(record)
    with context.progress.task("Training", request.steps) as report_progress:
        for step in range(start_step + 1, request.steps + 1):
            tuner.step()
            if step % request.checkpoint_interval == 0 or step == request.steps:
                write_adapter(run_store.get_checkpoint_path(step))
                # The final adapter of a shorter run is stale. A copy remains in that run's last checkpoint.
                (run_store.path / ADAPTER_FILE_NAME).unlink(missing_ok=True)
                losses = pd.DataFrame(tuner.history, pd.RangeIndex(1, step + 1, name="step"), list(StepLosses._fields))
                write_bytes(run_store.losses_path, losses.to_csv().encode())
                write_bytes(run_store.state_path, tuner.serialize_state())
                monitor_current_step()
            report_progress(step)
    write_adapter(run_store.path)
    return start_step


def _restore_state(run_store: FinetuneRunStore, tuner: Tuner, steps: int) -> int:
    """Load any saved state into `tuner`, and return the number of completed steps, at most `steps`."""
    if run_store.state_path.exists():
        try:
            tuner.resume(run_store.state_path.read_bytes())
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise UserError(f"{run_store.state_path} is corrupt. Restore it, or give -o a new directory.") from error
    elif (run_store.path / ADAPTER_FILE_NAME).exists():
        raise UserError(
            f"The run in {run_store.path} cannot resume without {run_store.state_path}. Give -o a new directory."
        )
    if (completed_steps := len(tuner.history)) > steps:
        raise UserError(
            f"The run in {run_store.path} has completed {completed_steps:,} steps. Raise --steps, or use a checkpoint "
            "of it."
        )
    return completed_steps


def _format_monitor_row(row: dict[str, Any]) -> str:
    metric_names = {
        "target": "similarity to the target",
        "margin": "photo-versus-art margin",
        "clip_score": "CLIP score",
    }
    metric_texts = [
        f"{metric_name} {row[key]:.3f}" for key, metric_name in metric_names.items() if row[key] is not None
    ]
    if row["step"] and row["drift"] is not None:
        metric_texts += [f"drift {row['drift']:.4f}", f"{format_count(row['n_moved'], 'concept')} moved"]
    failure_note = f" Left out: {row['failures']}." if row["failures"] else ""
    return f"Step {row['step']:,}: {', '.join([format_count(row['n_images'], 'sample'), *metric_texts])}.{failure_note}"
