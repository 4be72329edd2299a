"""Prompt banks, and generating images from them."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.api.core import PathLike, WorkspaceBase
from interp.progress import Outcome
from interp.text import format_count
from interp.workspace.paths import as_file_name, get_generated_directory
from sae.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

    from interp.generation.prompt_bank import PromptBank


class GenerationMixin(WorkspaceBase):
    @staticmethod
    def prompts(bank: PathLike | None = None) -> pd.DataFrame:
        """Return the prompts of the file `bank`, by default the built-in one, with `prompt_id` and `prompt_set`."""
        from interp.generation.prompt_bank import read_bank

        prompt_bank = read_bank(bank)
        return prompt_bank.prompts.assign(prompt_set=prompt_bank.name)

    @staticmethod
    def check_prompts(bank: PathLike | None = None) -> Outcome:
        """Find medium, period, artist, lighting or camera words in `bank`. `details["flags"]` has a row for each."""
        from interp.generation.prompt_bank import read_bank
        from interp.generation.prompt_checks import check_bank

        return check_bank(read_bank(bank))

    @staticmethod
    def export_prompts(
        path: PathLike, bank: PathLike | None = None, limit: int | None = None, *, force: bool = False
    ) -> Outcome:
        """Write the first `limit` prompts of `bank` to `path`, as .txt or as .csv with their ids."""
        from interp.generation.prompt_bank import export_bank, read_bank

        return export_bank(read_bank(bank).limit_prompts(limit), Path(path).expanduser(), force=force)

    def generate(
        self,
        model: PathLike,
        folder: PathLike | None = None,
        *,
        group: str | None = None,
        bank: PathLike | None = None,
        limit: int | None = None,
        seeds: int = 1,
        seed: int = 0,
        batch_size: int = 1,
        precision: str | None = None,
        revision: str | None = None,
        variant: str | None = None,
        arguments: dict[str, Any] | None = None,
        lora: PathLike | None = None,
    ) -> list[Outcome]:
        """Run `bank` through the diffusers pipeline `model`, and add the images. Calling it again resumes.

        `arguments` are passed to the pipeline, such as `{"num_inference_steps": 4}`. `lora` is an adapter's file or
        directory.
        """
        model_path = Path(model).expanduser()
        adapter_path = Path(lora).expanduser().resolve() if lora else None
        model_name = model_path.resolve().name if model_path.is_dir() else model_path.name
        group = (
            group or (f"{model_name}+{adapter_path.name.removesuffix('.safetensors')}" if adapter_path else model_name)
        ).strip()
        output_directory = (
            Path(folder).expanduser().resolve() if folder else get_generated_directory(self._store, group)
        )
        prompts = self._load_bank(bank, limit)
        # Check that the images can be added before generating them, which can take hours.
        self._check_destination(output_directory)
        self._create_context().prepare_workspace()
        if not self._create_context().has_images:
            raise UserError(
                "This workspace has precomputed embeddings, so it takes no images. Give -w a new directory."
            )

        from interp.generation.generate import GenerationConfig, generate_images
        from interp.pipeline.run import add_sources

        config = GenerationConfig(
            str(model),
            group,
            prompts,
            range(seed, seed + seeds),
            arguments or {},
            precision,
            revision,
            variant,
            batch_size,
            adapter_path,
        )
        outcome = generate_images(self._create_context(), config, output_directory)
        self._progress.finished(outcome)
        return [outcome, *add_sources(self._create_context(), [output_directory])]

    def prepare_hosted(
        self,
        generator: str,
        folder: PathLike | None = None,
        *,
        bank: PathLike | None = None,
        limit: int | None = None,
        seeds: int = 1,
        force: bool = False,
    ) -> Outcome:
        """Write the prompts and a catalog to `folder`. Save a hosted `generator`'s images there, then `add` it."""
        from interp.generation.hosted import export_for_hosted

        output_directory = Path(folder or as_file_name(generator)).expanduser()
        self._check_destination(output_directory)
        return export_for_hosted(self._load_bank(bank, limit), generator, range(seeds), output_directory, force=force)

    def _load_bank(self, path: PathLike | None, limit: int | None) -> PromptBank:
        """Read the first `limit` prompts at `path`, and warn if a custom bank contains style words."""
        from interp.generation.prompt_bank import read_bank
        from interp.generation.prompt_checks import find_style_terms

        bank = read_bank(path).limit_prompts(limit)
        if path and (flagged_count := sum(bool(find_style_terms(prompt)) for prompt in bank.prompts["prompt"])):
            self._progress.say(
                f"Style words are in {flagged_count:,} of {format_count(len(bank.prompts), 'prompt')}, whose images "
                "will not show the generator's defaults. `louvre prompts check FILE` lists them."
            )
        return bank

    def _check_destination(self, path: Path) -> None:
        if path.resolve() == self.path or self._store.is_managed_path(path):
            raise UserError(f"{path} is among the workspace's own files. Give -o another directory.")
