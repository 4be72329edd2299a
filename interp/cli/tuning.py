"""The command that fine-tunes a generator toward a profile."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from interp.api.tuning import (
    DEFAULT_CAPTION,
    DEFAULT_CHECKPOINT_INTERVAL,
    DEFAULT_PROFILE_LOSS_WEIGHT,
    DEFAULT_STEP_COUNT,
)
from interp.cli import options
from interp.cli.generation import build_pipeline_arguments
from interp.serving import DEFAULT_WORKSPACE_PATH
from sae.errors import UserError
from steering.tuning_recipe import TuningRecipe as Recipe

app = typer.Typer()


@app.command("finetune", summary="Train a LoRA adapter towards a style.")
def finetune_generator(
    model: Annotated[str, Argument(description="A Stable Diffusion 1, 2 or XL pipeline's hub id or directory.")],
    images: Annotated[
        list[str], Argument(description="What to train on: a catalog from `select`, a directory, or a group.")
    ],
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    output: Annotated[Path | None, Option("--output", "-o", description="The directory for the adapters.")] = None,
    like: Annotated[list[str] | None, Option(description="The kind or group whose profile is the target.")] = None,
    weight: Annotated[
        float | None,
        Option(description=f"Of the profile loss. Default: {DEFAULT_PROFILE_LOSS_WEIGHT} with --like, else 0."),
    ] = None,
    steps: Annotated[
        int, Option(description="Steps in all. Raise it to train a finished run further.")
    ] = DEFAULT_STEP_COUNT,
    every: Annotated[int, Option(description="Steps between checkpoints.")] = DEFAULT_CHECKPOINT_INTERVAL,
    batch_size: Annotated[int, Option(description="Images a batch.")] = Recipe.batch_size,
    accumulate: Annotated[int, Option(description="Batches a step.")] = Recipe.accumulate,
    learning_rate: Annotated[float, Option(description="AdamW's, constant.")] = Recipe.learning_rate,
    rank: Annotated[int, Option(description="The adapter's rank.")] = Recipe.rank,
    alpha: Annotated[float | None, Option(description="It is scaled by alpha / rank. Default: the rank.")] = None,
    seed: Annotated[int, Option(description="Decides the order of the images, and all noise.")] = Recipe.seed,
    resolution: Annotated[
        int | None, Option(description="The side of the training squares. Default: the model's.")
    ] = None,
    captions: Annotated[bool, Option(description="Use the images' own captions, where they have any.")] = True,
    caption: Annotated[str, Option(description="The caption of every other image.")] = DEFAULT_CAPTION,
    profile_batch: Annotated[
        int, Option(description="The most images of a batch that the loss sees.")
    ] = Recipe.profile_batch,
    profile_noise: Annotated[
        float, Option(description="The loss covers this first fraction of the noise schedule.")
    ] = Recipe.profile_noise,
    all_concepts: Annotated[
        bool, Option("--all-concepts", description="Count concepts that are not aesthetic too.")
    ] = False,
    monitor: Annotated[bool, Option(description="Profile samples at the start and at each checkpoint.")] = True,
    prompts: Annotated[Path | None, Option(description="The monitor's prompts. Default: the shipped bank.")] = None,
    limit: Annotated[int | None, Option(description="The monitor takes only the first N prompts.")] = None,
    sample_steps: Annotated[int | None, Option(ge=1, description="The monitor's denoising steps.")] = None,
    guidance: Annotated[float | None, Option(description="The monitor's guidance scale.")] = None,
    clip: Annotated[str | None, Option(description="The monitor's CLIP model, for prompt adherence.")] = None,
    save_memory: Annotated[
        bool, Option("--save-memory", description="Gradient checkpointing: slower, same result.")
    ] = False,
    precision: Annotated[str | None, Option(description="Of the frozen model: float32, bfloat16 or float16.")] = None,
    revision: Annotated[str | None, Option(description="A commit or branch on the hub.")] = None,
    variant: Annotated[str | None, Option(description="Which weight files to load, such as fp16.")] = None,
    dictionary: options.DictionaryId = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Train a LoRA adapter on chosen images, and toward a profile. Run it again to resume."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary, device=device)
    arguments = build_pipeline_arguments(sample_steps, guidance, None, None, None)
    if not monitor and (arguments or prompts or clip or limit is not None):
        raise UserError("--no-monitor draws no samples. Leave it out, or leave out the monitor's options.")
    outcome = workspace.finetune(
        model,
        images,
        output,
        like=like or (),
        weight=weight,
        steps=steps,
        every=every,
        captions=captions,
        caption=caption,
        all_concepts=all_concepts,
        monitor=monitor and {"bank": prompts, "limit": limit, "clip": clip, "arguments": arguments},
        resolution=resolution,
        precision=precision,
        revision=revision,
        variant=variant,
        save_memory=save_memory,
        batch_size=batch_size,
        accumulate=accumulate,
        learning_rate=learning_rate,
        rank=rank,
        alpha=alpha,
        profile_batch=profile_batch,
        profile_noise=profile_noise,
        seed=seed,
    )
    terminal.report_outcomes(outcome)
