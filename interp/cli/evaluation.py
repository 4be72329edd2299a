"""The command that measures style transfer."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from interp.cli import options
from interp.cli.terminal import print_text
from interp.evaluation.request import DEFAULT_JUDGE
from interp.evaluation.table_formatting import TITLES, format_cells, format_unavailable_reasons
from interp.serving import DEFAULT_WORKSPACE_PATH
from interp.text import format_table
from sae.errors import UserError

app = typer.Typer()


@app.command("evaluate", summary="Measure style transfer.")
def evaluate_transfer(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    output: Annotated[
        Path | None,
        Option("--output", "-o", description="The evaluation's directory. Default: evaluation, in the workspace."),
    ] = None,
    artist: Annotated[list[str] | None, Option(description="Only this artist. Repeatable.")] = None,
    n_artists: Annotated[
        int | None, Option(description="Draw this many artists. Default: all with enough works.")
    ] = None,
    works: Annotated[
        int | None, Option(description="Works an artist, of which a fifth is held out. Default 50.")
    ] = None,
    content: Annotated[Path | None, Option(description="A directory of content images, with captions.csv.")] = None,
    n_content: Annotated[
        int | None,
        Option(description="Draw this many. Default: all of --content, or 4 of the workspace's photographs."),
    ] = None,
    size: Annotated[int | None, Option(description="The content images' longer side. Default 512.")] = None,
    seed: Annotated[int | None, Option(description="For drawing artists, works and content images. Default 0.")] = None,
    inputs_only: Annotated[
        bool, Option("--inputs-only", description="Write what other methods need, and stop.")
    ] = False,
    dictionary: options.DictionaryId = None,
    against: Annotated[list[str] | None, Option(description="A further dictionary, by id. Repeatable.")] = None,
    method: Annotated[list[str] | None, Option(description="Another method's images, as NAME=DIR. Repeatable.")] = None,
    ablate: Annotated[
        bool, Option("--ablate", description="Also try P from 0.4 to 0.8: five times the images.")
    ] = False,
    decoder: options.Decoder = None,
    min_presence: Annotated[
        float | None, Option(description="P: the share of references that must show a concept.")
    ] = None,
    strength: Annotated[float | None, Option(description="S: the multiple of each concept's mean activation.")] = None,
    alpha: Annotated[
        float | None, Option(description="The multiple of the residual. Default: the decoder's own.")
    ] = None,
    skip: Annotated[str, Option(description="Networks to leave out, of vgg,lpips,clip,judge.")] = "",
    judge: Annotated[
        str, Option(description="The timm model that judges movement: an id or a directory.")
    ] = DEFAULT_JUDGE,
    vgg19: Annotated[Path | None, Option(description="VGG19's checkpoint, instead of a download.")] = None,
    vgg16: Annotated[Path | None, Option(description="VGG16's checkpoint for LPIPS, instead of a download.")] = None,
    clip: Annotated[Path | None, Option(description="CLIP's directory, instead of a download.")] = None,
    device: options.Device = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Measure style transfer as the paper does, beside other dictionaries and methods."""
    methods = options.parse_pairs(method, "--method")
    if len(methods) < len(method or []) or not all(methods.values()):
        raise UserError("Give each --method a unique name and a directory, as NAME=DIR.")
    workspace, terminal = options.open_workspace(
        workspace_path, as_json, dictionary=dictionary, device=device, decoder=decoder
    )
    outcome = workspace.evaluate(
        output,
        artists=artist or (),
        n_artists=n_artists,
        works=works,
        content=content,
        n_content=n_content,
        size=size,
        seed=seed,
        inputs_only=inputs_only,
        against=against or (),
        methods=methods,
        ablate=ablate,
        min_presence=min_presence,
        strength=strength,
        alpha=alpha,
        skip=skip.lower().replace(",", " ").split(),
        judge=judge,
        vgg19=vgg19,
        vgg16=vgg16,
        clip=clip,
        force=force,
    )
    if not (as_json or inputs_only):
        unavailable_metrics = outcome.details["unavailable"]
        for name, rows in outcome.details["tables"].items():
            display_rows = [
                {
                    key: f"{value_text} ({interval})" if interval and key == "Advantage" else value_text
                    for key, (value_text, interval) in row.items()
                }
                for row in format_cells(rows, unavailable_metrics)
            ]
            print_text(f"{TITLES[name]}\n{format_table(display_rows, list(display_rows[0]))}\n")
        for reason in format_unavailable_reasons(unavailable_metrics):
            print_text(reason)
    terminal.report_outcomes(outcome)
