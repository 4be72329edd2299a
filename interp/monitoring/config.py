"""The configuration of a monitor run: the prompts and seeds to sample, and the references to measure against."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from interp.generation.output_directory import plan_images
from interp.generation.prompt_bank import PromptBank, read_bank
from interp.workspace.atomic_files import hash_values
from interp.workspace.monitor_runs import RunRecord
from sae.errors import UserError

DEFAULT_PROMPT_COUNT = 64
MAX_SAMPLES = 20_000
PAIRING_COLUMNS = ["prompt_id", "seed"]
"""The columns that pair the samples of two checkpoints."""
_GROUP_FIELDS = ("like", "photo", "artwork")
_MEASUREMENT_FIELDS = (*_GROUP_FIELDS, "all_concepts", "clip", "clip_library")


@dataclass(frozen=True)
class MonitorConfig:
    """The sampling and measurement options. The field names are keywords of `Workspace.monitor`."""

    bank: str | Path | None = None
    limit: int | None = None
    """The number of prompts. By default all of a custom bank, or the first 64 of the built-in one."""
    seeds: int = 1
    seed: int = 0
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments of each pipeline call, such as `num_inference_steps`."""
    batch_size: int = 1
    precision: str | None = None
    variant: str | None = None
    like: Sequence[str] = ()
    """Target groups. The similarity to their profile is measured too."""
    photo: Sequence[str] = ()
    artwork: Sequence[str] = ()
    all_concepts: bool = False
    clip: str | Path | None = None
    """A CLIP model for prompt adherence. By default the workspace's encoder, if it is a CLIP model."""
    clip_library: str | None = None

    def __post_init__(self) -> None:
        for name in _GROUP_FIELDS:
            group_names = getattr(self, name) or ()
            object.__setattr__(self, name, (group_names,) if isinstance(group_names, str) else tuple(group_names))
        if self.clip:
            clip_path = Path(self.clip).expanduser()
            object.__setattr__(self, "clip", str(clip_path.resolve() if clip_path.is_dir() else self.clip))
        object.__setattr__(self, "arguments", dict(self.arguments or {}))
        if self.batch_size < 1:
            raise UserError(f"--batch-size must be 1 or more, not {self.batch_size}.")
        if self.clip_library not in (None, "transformers", "open_clip"):
            raise UserError(f"--clip-library is transformers or open_clip, not {self.clip_library!r}.")

    @cached_property
    def full_bank(self) -> PromptBank:
        return read_bank(self.bank)

    @cached_property
    def requests(self) -> pd.DataFrame:
        """The prompt_id, prompt, seed and `path` of each sample, identical to those of `generate`."""
        from steering.sampling import derive_noise_seed

        bank = self.full_bank.limit_prompts(
            DEFAULT_PROMPT_COUNT if self.limit is None and self.bank is None else self.limit
        )
        if len(bank.prompts) * self.seeds > MAX_SAMPLES:
            raise UserError(
                f"The request has more than {MAX_SAMPLES:,} samples per checkpoint. Lower --seeds or --limit."
            )
        rows = plan_images(bank, "monitor", range(self.seed, self.seed + self.seeds))
        seeds = list(map(derive_noise_seed, rows["prompt_id"], rows["draw"], strict=True))
        return rows[["prompt_id", "prompt", "path"]].assign(seed=seeds)

    @cached_property
    def sampling_settings(self) -> dict[str, Any]:
        """The settings that determine the samples, round-tripped through JSON so that they compare with stored ones."""
        prompts = self.requests[["prompt_id", "prompt"]].drop_duplicates()
        settings = {
            "prompts": f"{len(prompts)} of {self.full_bank.name} ({hash_values(prompts.to_numpy().tolist())[:6]})",
            "seeds": f"{self.seed} to {self.seed + self.seeds - 1}",
            "precision": self.precision,
            "variant": self.variant,
            **self.arguments,
        }
        try:
            return json.loads(
                json.dumps({key: setting_value for key, setting_value in settings.items() if setting_value is not None})
            )
        except TypeError as error:
            raise UserError(f"A pipeline's arguments must be numbers, texts or lists here ({error}).") from None

    @property
    def measurement_settings(self) -> dict[str, Any]:
        """The measurement options that are set."""
        return {name: setting_value for name in _MEASUREMENT_FIELDS if (setting_value := getattr(self, name))}

    def with_stored_defaults(self, record: RunRecord) -> MonitorConfig:
        """Return a copy whose unset measurement options take the values stored in `record`."""
        return replace(self, **record.measuring | self.measurement_settings)

    def describe_changes(self, stored_settings: Mapping[str, Any]) -> dict[str, str]:
        """Return a description, by key, of each sampling setting that differs from `stored_settings`."""
        current_settings = self.sampling_settings
        return {
            key: f"{key} {stored_settings.get(key, 'unset')}, not {current_settings.get(key, 'unset')}"
            for key in {**stored_settings, **current_settings}
            if stored_settings.get(key) != current_settings.get(key)
        }

    def check_matches_run(self, record: RunRecord) -> None:
        """Raise `UserError` if the samples of `record` were generated with other settings."""
        if record.entries and record.sampling and (changes := self.describe_changes(record.sampling)):
            raise UserError(
                f"The run {record.name!r} was sampled with {'; '.join(changes.values())}. "
                "Repeat those settings, or give the run another name."
            )
