"""Sampling each checkpoint, with a cache keyed by its weights and the sampling settings."""

from functools import partial
from pathlib import Path
from typing import Any

from interp.monitoring.checkpoints import GeneratorCheckpoint, PipelineSource, hash_checkpoint
from interp.monitoring.config import MonitorConfig
from interp.monitoring.sample_directories import list_samples
from interp.monitoring.sample_storage import (
    add_image_ids,
    hash_sample_rows,
    is_finished,
    sample_checkpoint_images,
    store_samples,
)
from interp.runtime.context import Context
from interp.workspace.atomic_files import hash_values
from interp.workspace.monitor_runs import SampleSet
from sae.errors import LouvreError
from steering.sampling import ERROR, Sampler


class CheckpointSampler:
    """Keeps one pipeline in memory at a time. A series of adapters shares its base pipeline."""

    def __init__(self, context: Context, config: MonitorConfig) -> None:
        self._context, self._config = context, config
        self._cached_pipeline: tuple[PipelineSource, Any] | None = None
        self._weights_hashes: dict[PipelineSource, str] = {}
        self.new_count = 0

    def get_sample_set(self, checkpoint: GeneratorCheckpoint) -> SampleSet:
        """Return the stored samples of `checkpoint`, importing or generating them on a cache miss."""
        return self._import_directory(checkpoint) if checkpoint.kind == "samples" else self._sample_model(checkpoint)

    def require_latest_revision(self, checkpoint: GeneratorCheckpoint) -> None:
        """Raise if the hub did not confirm the cached revision of `checkpoint`, so that no stale release is gated."""
        if not checkpoint.path.is_absolute() and self._load_pipeline(PipelineSource(checkpoint.source)).unconfirmed:
            raise LouvreError(
                f"The hub did not respond for {checkpoint.source}, and the cached copy may be out of date. "
                "Check the connection and the token, or give a directory."
            )

    def _import_directory(self, checkpoint: GeneratorCheckpoint) -> SampleSet:
        rows = add_image_ids(list_samples(checkpoint.path, self._config.full_bank), checkpoint.path)
        sample_set = SampleSet(self._context.store, hash_sample_rows(rows))
        with sample_set.lock():
            if not sample_set.table.exists():
                store_samples(self._context, sample_set, rows)
                self.new_count += 1
            elif not (stored_rows := sample_set.table.read())["file"].equals(rows["file"]):  # The directory has moved.
                sample_set.table.write(stored_rows.assign(file=rows["file"]), hash_sample_rows(rows))
        return sample_set

    def _sample_model(self, checkpoint: GeneratorCheckpoint) -> SampleSet:
        model = checkpoint.base or PipelineSource(checkpoint.source)
        checkpoint_hash = None if checkpoint.kind == "pipeline" else hash_checkpoint(checkpoint)
        sample_set = SampleSet(
            self._context.store,
            hash_values(self._get_weights_hash(model), model.variant, checkpoint_hash, self._config.sampling_settings),
        )
        with sample_set.lock():
            if is_finished(sample_set):
                return sample_set
            sampler = Sampler(self._apply_checkpoint(model, checkpoint), self._config.arguments)
            sample_function = partial(sampler.sample, batch_size=self._config.batch_size)
            rows = sample_checkpoint_images(
                self._context, sample_set, self._config.requests, sample_function, checkpoint.label
            )
            store_samples(self._context, sample_set, rows)
            self.new_count += 1
        if (failures := sample_set.table.read(["failure"])["failure"]).str.startswith(ERROR).all():
            raise LouvreError(
                f"Every sample of {checkpoint.label} failed ({failures.iloc[-1]}). "
                "Fix that error and run the command again."
            )
        return sample_set

    def _get_weights_hash(self, model: PipelineSource) -> str:
        if model not in self._weights_hashes:
            is_local = Path(model.source).is_absolute()
            weights_hash = (
                hash_checkpoint(GeneratorCheckpoint("", None, "pipeline", model.source))
                if is_local
                else self._load_pipeline(model).weights
            )
            self._weights_hashes[model] = weights_hash
        return self._weights_hashes[model]

    def _load_pipeline(self, model: PipelineSource) -> Any:
        from steering.pipelines import load_pipeline

        if not self._cached_pipeline or self._cached_pipeline[0] != model:
            self._cached_pipeline = None  # Release it before loading the next.
            device, config = self._context.settings.device, self._config
            variant = config.variant or model.variant
            self._cached_pipeline = (
                model,
                load_pipeline(model.source, device, config.precision, model.revision, variant),
            )
        return self._cached_pipeline[1]

    def _apply_checkpoint(self, model: PipelineSource, checkpoint: GeneratorCheckpoint) -> Any:
        """Return the pipeline of `model`, with the adapter or components of `checkpoint` loaded into it."""
        from steering.checkpoints import replace_components
        from steering.lora import load_adapter

        pipeline = self._load_pipeline(model).pipeline
        if checkpoint.kind == "adapter":
            load_adapter(pipeline, checkpoint.path)
            return pipeline
        if getattr(pipeline, "get_list_adapters", dict)():
            pipeline.unload_lora_weights()
        if checkpoint.kind == "parts":
            self._cached_pipeline = None  # Replacing components invalidates the cached base.
            replace_components(pipeline, checkpoint.component_directories)
        return pipeline
