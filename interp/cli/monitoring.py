"""The commands that monitor a generator's checkpoints and select training images."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from interp.api.monitoring import DEFAULT_SELECTION_SIZE
from interp.cli import options
from interp.cli.audits import AllConcepts
from interp.cli.generation import build_pipeline_arguments
from interp.serving import DEFAULT_WORKSPACE_PATH
from sae.errors import UserError

app = typer.Typer()
_SELECTOR_HELP = "A kind, group, movement or family, or COLUMN=VALUE."
_CHECKPOINTS_HELP = (
    "Pipelines, LoRA adapters, sample directories, or directories of checkpoint-N directories. Default: the last run."
)


@app.command("monitor", summary="Track a generator's style over its checkpoints.")
def monitor_checkpoints(
    checkpoints: Annotated[list[str] | None, Argument(description=_CHECKPOINTS_HELP)] = None,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    base: Annotated[str | None, Option(description="The pipeline that was fine-tuned. It is step 0.")] = None,
    name: Annotated[
        str | None, Option(description="The run to add to, or to show. Default: the directory's name.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", description="A copy of the plot: .svg, .png or .pdf.")
    ] = None,
    baseline: Annotated[Path | None, Option(description="Measure changes from this saved baseline.")] = None,
    save_baseline: Annotated[
        Path | None, Option(description="Save the last checkpoint as a baseline, in JSON.")
    ] = None,
    max_drift: Annotated[float | None, Option(description="Exit with 1 if the last checkpoint drifts further.")] = None,
    max_margin_change: Annotated[
        float | None, Option(description="Exit with 1 if its margin moves more, either way.")
    ] = None,
    max_failed: Annotated[
        float | None, Option(description="The fraction of unusable samples that a gate allows. Default: 0.1.")
    ] = None,
    like: Annotated[
        list[str] | None, Option(description=f"Also follow the similarity to this target. {_SELECTOR_HELP}")
    ] = None,
    photo: Annotated[
        list[str] | None, Option(description=f"Part of the photographic reference. {_SELECTOR_HELP}")
    ] = None,
    artwork: Annotated[
        list[str] | None, Option(description=f"Part of the art-historical reference. {_SELECTOR_HELP}")
    ] = None,
    all_concepts: AllConcepts = False,
    clip: Annotated[str | None, Option(description="A CLIP model's hub id or directory, for prompt adherence.")] = None,
    clip_library: Annotated[str | None, Option(description="What loads --clip: transformers or open_clip.")] = None,
    prompts: Annotated[
        Path | None, Option(description="A prompt bank. Default: the first 64 of the shipped one.")
    ] = None,
    limit: Annotated[int | None, Option(description="Take the first N prompts.")] = None,
    seeds: Annotated[int, Option(description="Samples a prompt.")] = 1,
    seed: Annotated[int, Option(description="The first seed.")] = 0,
    steps: Annotated[int | None, Option(ge=1, description="Denoising steps. Default: the pipeline's.")] = None,
    guidance: Annotated[float | None, Option(description="Guidance scale. Default: the pipeline's.")] = None,
    width: Annotated[int | None, Option(ge=1, description="In pixels. Default: the pipeline's.")] = None,
    height: Annotated[int | None, Option(ge=1, description="In pixels. Default: the pipeline's.")] = None,
    option: Annotated[
        list[str] | None, Option(description="NAME=VALUE for any other argument of the pipeline.")
    ] = None,
    batch_size: Annotated[int, Option(description="Samples at once. It does not change them.")] = 1,
    precision: Annotated[str | None, Option(description="float32, bfloat16 or float16.")] = None,
    variant: Annotated[str | None, Option(description="Which weight files to load, such as fp16.")] = None,
    remove: Annotated[
        str | None, Option(description="Delete the run of this name and its samples, and do nothing else.")
    ] = None,
    dictionary: options.DictionaryId = None,
    device: options.Device = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Follow a generator's default over its checkpoints, and gate a release on drift from a baseline."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary, device=device)
    if remove is not None:
        if not remove or checkpoints or baseline or {max_drift, max_margin_change, max_failed} != {None}:
            raise UserError("--remove takes a run's name, and no checkpoints or limits.")
        terminal.report_outcomes(workspace.remove_monitor(remove))
        return
    outcome = workspace.monitor(
        checkpoints or (),
        base=base,
        name=name,
        baseline=baseline,
        save_baseline=save_baseline,
        max_drift=max_drift,
        max_margin_change=max_margin_change,
        max_failed=max_failed,
        plot=output,
        force=force,
        like=like,
        photo=photo,
        artwork=artwork,
        all_concepts=all_concepts,
        clip=clip,
        clip_library=clip_library,
        bank=prompts,
        limit=limit,
        seeds=seeds,
        seed=seed,
        arguments=build_pipeline_arguments(steps, guidance, width, height, option),
        batch_size=batch_size,
        precision=precision,
        variant=variant,
    )
    terminal.report_outcomes(outcome)


@app.command("select", summary="Select training images that match a target's style.")
def select_images(
    like: Annotated[list[str], Option(description=f"The target. {_SELECTOR_HELP} Repeat it to pool several.")],
    top: Annotated[int, Option(description="How many images to choose.")] = DEFAULT_SELECTION_SIZE,
    output: Annotated[Path, Option("--output", "-o", description="The catalog to write.")] = Path("selection.csv"),
    among: Annotated[
        list[str] | None, Option(description=f"The pool. {_SELECTOR_HELP} Default: all other images.")
    ] = None,
    aesthetic_only: Annotated[
        bool, Option("--aesthetic-only", description="Score only the aesthetic concepts.")
    ] = False,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    dictionary: options.DictionaryId = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Choose the images outside a target that best match its profile, as a catalog for `add` and `finetune`."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary)
    terminal.report_outcomes(
        workspace.select(like, top, output, among=among or (), aesthetic_only=aesthetic_only, force=force)
    )
