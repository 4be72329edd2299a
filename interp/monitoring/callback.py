"""The monitor as a callback for any training loop."""

from collections.abc import Iterable
from functools import partial
from numbers import Integral
from typing import Any

import torch

from interp.generation.sampling_loop import SampleFunction
from interp.monitoring.analysis import RunAnalyzer
from interp.monitoring.config import MonitorConfig
from interp.monitoring.results import store_results
from interp.monitoring.sample_storage import sample_checkpoint_images, store_samples
from interp.runtime.context import Context
from interp.workspace.atomic_files import hash_values
from interp.workspace.monitor_runs import CheckpointEntry, MonitorRunStore, RunRecord, SampleSet
from sae.errors import UserError
from steering.sampling import Request, Sampler
from steering.training_state import as_sample, copy_pipeline, generate_samples, list_modules, preserve_training_state


class MonitorCallback:
    """A callback that takes a step and a model. Changes are relative to the first step, so call it before training."""

    def __init__(self, context: Context, name: str, config: MonitorConfig) -> None:
        self._context, self._config, self._run_store = context, config, MonitorRunStore(context.store, name)
        self.name = name
        self.requests = list(map(Request, config.requests["prompt"], config.requests["seed"], strict=True))
        """The prompt and seed of each sample, in order."""
        if not name.strip():
            raise UserError("A run needs a name. Give one.")
        if (record := self._run_store.read_record()).sources:
            raise UserError(f"{name!r} is a run of `louvre monitor`. Give the callback another name.")
        config.check_matches_run(record)
        with preserve_training_state():  # Loading a model advances the random state.
            self._device = context.encoder.device
            self._analyzer = RunAnalyzer(context, config)

    def __call__(self, step: int, model: Any, *, modules: Iterable[torch.nn.Module] = ()) -> dict[str, Any]:
        """Sample and measure `model`, and return the row of `step`.

        `model` is a diffusers pipeline, a function of a prompt and a seed, or one image for each of `requests`.
        `modules` are the modules that such a function uses. They are in evaluation mode during the call.
        """
        if not isinstance(step, Integral) or step < 0:
            raise UserError(f"The step must be a non-negative integer, not {step!r}. Call monitor(step, model).")
        key = hash_values("callback", self.name, int(step))
        entry, sample_set = (
            CheckpointEntry(label=f"step {step}", step=int(step), samples=key),
            SampleSet(self._context.store, key),
        )
        with self._run_store.lock(), preserve_training_state([*list_modules(model), *modules]):
            sample_function, record = self._make_sample_function(model), self._run_store.read_record()
            self._config.check_matches_run(record)
            if any(stored_entry.label == entry.label for stored_entry in record.entries):
                record.entries = [stored_entry for stored_entry in record.entries if stored_entry.label != entry.label]
                self._run_store.write_record(record)
            sample_set.delete()
            sample_rows = sample_checkpoint_images(
                self._context, sample_set, self._config.requests, sample_function, entry.label
            )
            # The training loop's autocast applies to its model, but must not apply to the encoder.
            with torch.autocast(self._device.type, enabled=False):
                store_samples(self._context, sample_set, sample_rows)
                record.upsert_entry(entry)
                rows = self._store_run(record)
        return next(row for row in rows if row["checkpoint"] == entry.label)

    def _make_sample_function(self, model: Any) -> SampleFunction:
        if hasattr(model, "components"):
            return partial(
                Sampler(copy_pipeline(model), self._config.arguments).sample, batch_size=self._config.batch_size
            )
        if callable(model):
            return partial(generate_samples, model)
        if isinstance(model, str) or not isinstance(model, Iterable):
            raise UserError("Give a diffusers pipeline, a function of a prompt and a seed, or a list of images.")
        if len(samples := list(map(as_sample, model))) != len(self.requests):
            raise UserError(f"Give an image for each of the {len(self.requests):,} `requests`, not {len(samples):,}.")
        return lambda requests: samples

    def _store_run(self, record: RunRecord) -> list[dict[str, Any]]:
        record.sampling, record.measuring = self._config.sampling_settings, self._config.measurement_settings
        self._run_store.write_record(record)
        if not record.entries:
            return []
        run = self._analyzer.analyze_run(record)
        store_results(self._run_store.get_result_files(self._context.get_dictionary_store().id), run)
        return run.to_rows()

    def steps(self) -> list[int]:
        """Return the stored steps, including those of earlier processes."""
        return [entry.step for entry in self._run_store.read_record().entries if entry.step is not None]

    def forget(self, after: int = -1) -> None:
        """Delete the steps later than `after`, by default all. Use it when training resumes from an earlier state."""
        with self._run_store.lock(), preserve_training_state():
            record = self._run_store.read_record()
            if len(remaining_entries := [entry for entry in record.entries if (entry.step or 0) <= after]) < len(
                record.entries
            ):
                record.entries = remaining_entries
                self._store_run(record)
