"""The commands that check prompt banks and generate images from them."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from interp.cli import options
from interp.serving import DEFAULT_WORKSPACE_PATH
from interp.text import format_table
from sae.errors import UserError

app = typer.Typer()
prompts_app = typer.Typer(description="Check and export prompt banks.")
app.add_typer(prompts_app, name="prompts")

_BANK_HELP = "A .txt with a prompt a line, or a table with a prompt column. Default: the shipped bank."
_MAX_DISPLAYED_FLAGS = 200
BankFile = Annotated[Path | None, Argument(description=_BANK_HELP)]
Limit = Annotated[int | None, Option(description="Take only the first N prompts.")]


@app.command("generate", summary="Run a prompt bank through a generator, and add the images.")
def generate_images(
    model: Annotated[
        str, Argument(description="A diffusers pipeline's hub id or directory; with --hosted, a generator's name.")
    ],
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    output: Annotated[Path | None, Option("--output", "-o", description="The directory for the images.")] = None,
    hosted: Annotated[
        bool, Option("--hosted", description="Only write the prompts, and a catalog to fill in.")
    ] = False,
    group: Annotated[str | None, Option(description="The generator's name in results. Default: the model's.")] = None,
    prompts: Annotated[Path | None, Option(description=_BANK_HELP)] = None,
    limit: Limit = None,
    seeds: Annotated[int, Option(description="Images a prompt.")] = 1,
    seed: Annotated[int, Option(description="The first seed.")] = 0,
    steps: Annotated[int | None, Option(ge=1, description="Denoising steps. Default: the pipeline's.")] = None,
    guidance: Annotated[float | None, Option(description="Guidance scale. Default: the pipeline's.")] = None,
    width: Annotated[int | None, Option(ge=1, description="In pixels. Default: the pipeline's.")] = None,
    height: Annotated[int | None, Option(ge=1, description="In pixels. Default: the pipeline's.")] = None,
    option: Annotated[
        list[str] | None, Option(description="NAME=VALUE for any other argument of the pipeline.")
    ] = None,
    batch_size: Annotated[int, Option(description="Images at once. It does not change them.")] = 1,
    precision: Annotated[str | None, Option(description="float32, bfloat16 or float16.")] = None,
    revision: Annotated[str | None, Option(description="A commit or branch on the hub.")] = None,
    variant: Annotated[str | None, Option(description="Which weight files to load, such as fp16.")] = None,
    lora: Annotated[Path | None, Option(description="A LoRA adapter's file or directory, as from `finetune`.")] = None,
    preset: options.Preset = None,
    device: options.Device = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Run a prompt bank through a text-to-image model, and add the images."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, preset=preset, device=device)
    arguments = build_pipeline_arguments(steps, guidance, width, height, option)
    if force and not hosted:
        raise UserError("--force applies only to --hosted. Without it, `generate` never replaces an image.")
    if not hosted:
        outcomes = workspace.generate(
            model,
            output,
            group=group,
            bank=prompts,
            limit=limit,
            seeds=seeds,
            seed=seed,
            batch_size=batch_size,
            precision=precision,
            revision=revision,
            variant=variant,
            arguments=arguments,
            lora=lora,
        )
        terminal.report_outcomes(outcomes)
    elif arguments or seed or precision or revision or variant or lora:
        raise UserError(
            "--hosted runs no model, so it takes only --group, --prompts, --limit, --seeds, -o and --force."
        )
    else:
        terminal.report_outcomes(
            workspace.prepare_hosted(group or model, output, bank=prompts, limit=limit, seeds=seeds, force=force)
        )


def build_pipeline_arguments(
    steps: int | None, guidance: float | None, width: int | None, height: int | None, option_texts: list[str] | None
) -> dict[str, Any]:
    """Return a diffusers pipeline's keyword arguments. The other parameters override `option_texts`."""
    flag_arguments = {"num_inference_steps": steps, "guidance_scale": guidance, "width": width, "height": height}
    arguments = {name: _parse_value(text) for name, text in options.parse_pairs(option_texts, "--option").items()}
    return arguments | {
        name: argument_value for name, argument_value in flag_arguments.items() if argument_value is not None
    }


def _parse_value(text: str) -> Any:
    """Parse `text` as a JSON number, boolean or list, or return it unchanged."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


@prompts_app.command("check")
def check_prompts(
    file: BankFile = None, workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH, as_json: options.Json = False
) -> None:
    """Flag words of medium, period, artist, lighting or camera. Exits with 1 if there are any."""
    workspace, terminal = options.open_workspace(workspace_path, as_json)
    outcome = workspace.check_prompts(file)
    flags = outcome.details["flags"]
    lines = [format_table(flags[:_MAX_DISPLAYED_FLAGS], ["line", "category", "words", "prompt"]), ""] if flags else []
    if len(flags) > _MAX_DISPLAYED_FLAGS:
        lines.append(f"These are the first {_MAX_DISPLAYED_FLAGS}. --json gives all {len(flags):,}.")
    terminal.print_result(outcome.details, "\n".join([*lines, outcome.message]))
    raise SystemExit(1 if flags else 0)


@prompts_app.command("export")
def export_prompts(
    output: options.Output,
    file: BankFile = None,
    limit: Limit = None,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write a bank as .txt, or as .csv with its ids."""
    workspace, terminal = options.open_workspace(workspace_path, as_json)
    terminal.report_outcomes(workspace.export_prompts(output, file, limit, force=force))
