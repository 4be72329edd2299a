"""Fine-tuning a generator toward a profile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.api.core import PathLike, WorkspaceBase
from interp.progress import Outcome
from interp.workspace.finetune_runs import FinetuneRunStore, get_finetune_directory
from sae.errors import UserError
from steering.tuning_recipe import TuningRecipe

if TYPE_CHECKING:
    from steering.profile_loss import ProfileLoss

DEFAULT_STEP_COUNT, DEFAULT_CHECKPOINT_INTERVAL, DEFAULT_PROFILE_LOSS_WEIGHT = 2000, 250, 0.1
DEFAULT_CAPTION = "an image"
"""Not empty, because guidance steers away from what a model learns only for the empty caption."""


class TuningMixin(WorkspaceBase):
    def profile_loss(self, like: str | Sequence[str], *, all_concepts: bool = False) -> ProfileLoss:
        """Return a torch module from pixels in [0, 1] to their profile's distance from the kind or group `like`."""
        from interp.tuning.loss import build_profile_loss

        return build_profile_loss(self._prepare_image_context(), like, all_concepts)

    def finetune(
        self,
        model: PathLike,
        images: PathLike | Sequence[PathLike],
        folder: PathLike | None = None,
        *,
        like: str | Sequence[str] = (),
        weight: float | None = None,
        steps: int = DEFAULT_STEP_COUNT,
        every: int = DEFAULT_CHECKPOINT_INTERVAL,
        captions: bool = True,
        caption: str = DEFAULT_CAPTION,
        all_concepts: bool = False,
        monitor: bool | Mapping[str, Any] = True,
        resolution: int | None = None,
        precision: str | None = None,
        revision: str | None = None,
        variant: str | None = None,
        save_memory: bool = False,
        **recipe: Any,
    ) -> Outcome:
        """Train a LoRA adapter for `model` on `images`: catalogs, directories or groups.

        Calling it again resumes, or continues to more `steps`. `like` names the target of the profile loss, whose
        `weight` is then 0.1 by default. `monitor` is False, or options of `monitor_callback`. `recipe` takes the other
        fields of `steering.tuning_recipe.TuningRecipe`.
        """
        targets = [like] if isinstance(like, str) else list(like)
        if unknown_keys := recipe.keys() - {field.name for field in fields(TuningRecipe)}:
            raise UserError(f"Fine-tuning has no setting {min(unknown_keys)!r}. See `louvre finetune --help`.")
        tuning_recipe = TuningRecipe(
            weight=(DEFAULT_PROFILE_LOSS_WEIGHT if targets else 0.0) if weight is None else weight, **recipe
        )
        if tuning_recipe.weight and not targets:
            raise UserError("--weight needs a target. Give --like a kind, such as artwork, or a group.")
        if steps < 1 or every < 1:
            raise UserError(f"--steps and --every must be 1 or more, not {steps} and {every}.")
        if targets and not tuning_recipe.weight and monitor is False:
            raise UserError("With --weight 0 and --no-monitor, --like would do nothing. Leave out one of the three.")
        model_path = Path(model).expanduser()
        model_name = str(model_path.resolve()) if model_path.is_dir() else str(model)
        output_directory = (
            Path(folder).expanduser().resolve()
            if folder
            else get_finetune_directory(self._store, f"{Path(model_name).name}-lora")
        )
        if output_directory == self.path or self._store.is_managed_path(output_directory):
            raise UserError(f"{output_directory} is among the workspace's own files. Give -o another directory.")
        FinetuneRunStore(output_directory).read_record()
        if not folder:
            self._store.read_manifest()
        if self._store.exists():
            self._refresh_catalogs()
        context = self._prepare_image_context() if targets or monitor is not False else self._create_context()

        from interp.monitoring.config import MonitorConfig
        from interp.tuning.training_images import find_training_images
        from steering.lora import require_peft

        require_peft()
        monitor_config = None
        if monitor is not False:
            monitor_options: dict[str, Any] = {"like": targets, "all_concepts": all_concepts}
            monitor_options |= {} if monitor is True else monitor
            size_arguments = {"width": resolution, "height": resolution} if resolution else {}
            monitor_options["arguments"] = size_arguments | dict(monitor_options.get("arguments") or {})
            monitor_config = MonitorConfig(**monitor_options)
        image_sources = [images] if isinstance(images, str | Path) else list(images)
        training_images = find_training_images(context, image_sources, caption, captions)

        from interp.tuning.finetune import FinetuneRequest, run_finetuning

        request = FinetuneRequest(
            model=model_name,
            images=training_images,
            recipe=tuning_recipe,
            steps=steps,
            checkpoint_interval=every,
            target_groups=targets,
            all_concepts=all_concepts,
            monitor_config=monitor_config,
            resolution=resolution,
            precision=precision,
            revision=revision,
            variant=variant,
            save_memory=save_memory,
        )
        return run_finetuning(context, request, output_directory)
