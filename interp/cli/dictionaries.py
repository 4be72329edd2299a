"""The commands that train, index, select, import and export dictionaries."""

from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from interp.cli import options
from interp.serving import DEFAULT_WORKSPACE_PATH
from interp.text import format_table

app = typer.Typer()
sae_app = typer.Typer(description="List, select, compare, import and export dictionaries.", rich_markup_mode=None)
app.add_typer(sae_app, name="sae")

RecipeOverrides = Annotated[list[str] | None, Option("--set", description="Any [train] setting, as NAME=VALUE.")]
MixtureWeights = Annotated[
    list[str] | None, Option("--weight", description="A kind's or source's weight, as artwork=3.")
]


@app.command("train", summary="Learn a new dictionary from the images.")
def train_dictionary(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    concepts: Annotated[int | None, Option(ge=1, description="The dictionary's size.")] = None,
    k: Annotated[int | None, Option(ge=1, description="Mean number of active concepts an image.")] = None,
    batch_size: Annotated[int | None, Option(ge=1)] = None,
    steps: Annotated[int | None, Option(ge=1)] = None,
    learning_rate: float | None = None,
    seed: int | None = None,
    settings: RecipeOverrides = None,
    weights: MixtureWeights = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Train a dictionary. Sizes that are not given are chosen to suit the images."""
    workspace, terminal = options.open_workspace(
        workspace_path,
        as_json,
        device=device,
        train=options.parse_pairs(settings, "--set"),
        mixture=options.parse_pairs(weights, "--weight"),
    )
    terminal.report_outcomes(
        workspace.train(
            concepts=concepts, k=k, batch_size=batch_size, steps=steps, learning_rate=learning_rate, seed=seed
        )
    )


@app.command("sweep", summary="Train a grid of dictionaries, and choose one.")
def run_sweep(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    axes: Annotated[
        list[str] | None, Option("--axis", description="A setting and its values, as k=16,32 or weight.artwork=1,3.")
    ] = None,
    grid: Annotated[str | None, Option(description="paper: its 18 dictionaries.")] = None,
    settings: RecipeOverrides = None,
    weights: MixtureWeights = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Train a grid of dictionaries, and choose one from the frontier of R² against stable rank."""
    recipe, mixture = options.parse_pairs(settings, "--set"), options.parse_pairs(weights, "--weight")
    workspace, terminal = options.open_workspace(workspace_path, as_json, device=device, train=recipe, mixture=mixture)
    axis_values = {name: text.replace(",", " ").split() for name, text in options.parse_pairs(axes, "--axis").items()}
    outcome = workspace.sweep(axis_values, grid)
    rows = outcome.details["table"]
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    terminal.print_result(asdict(outcome), f"{format_table(rows, columns)}\n\n{outcome.message}")


@app.command("index", summary="Find each image's concepts, and each concept's images.")
def build_index(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    dictionary: options.DictionaryId = None,
    device: options.Device = None,
    ray: options.Ray = False,
    ray_address: options.RayAddress = None,
    as_json: options.Json = False,
) -> None:
    """Compute codes, exemplars and the image index."""
    workspace, terminal = options.open_workspace(
        workspace_path, as_json, dictionary=dictionary, device=device, ray=options.resolve_ray_setting(ray, ray_address)
    )
    terminal.report_outcomes(workspace.index())


@sae_app.command("list")
def list_dictionaries(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH, as_json: options.Json = False
) -> None:
    """List the workspace's dictionaries with their metrics."""
    workspace, terminal = options.open_workspace(workspace_path, as_json)
    rows = workspace.dictionaries()
    terminal.print_result(
        rows,
        format_table(
            rows, ["current", "id", "concepts", "k", "steps", "r2", "l0", "dead_share", "stable_rank", "origin"]
        ),
    )


@sae_app.command("use")
def use_dictionary(
    dictionary: str, workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH, as_json: options.Json = False
) -> None:
    """Make a dictionary the current one."""
    workspace, terminal = options.open_workspace(workspace_path, as_json)
    terminal.report_outcomes(workspace.use(dictionary))


@sae_app.command("compare")
def compare_dictionaries(
    first: str,
    second: str,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    as_json: options.Json = False,
) -> None:
    """Measure how closely the concepts of two dictionaries match."""
    workspace, terminal = options.open_workspace(workspace_path, as_json)
    metrics = workspace.agreement(first, second)
    terminal.print_result(metrics, format_table([metrics], list(metrics)))


@sae_app.command("import")
def import_dictionary(
    source: Annotated[
        str, Argument(description="A bundle, or another library's directory, weights file or Hugging Face id.")
    ],
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    space: Annotated[str | None, Option(description="The model whose embeddings it was trained on.")] = None,
    subfolder: Annotated[str, Option(description="Where it lies inside a repository.")] = "",
    k: Annotated[
        int | None, Option(ge=1, description="The L0 to calibrate to, where the files lack a threshold.")
    ] = None,
    threshold: Annotated[float | None, Option(description="The threshold that the files lack, if you know it.")] = None,
    per_row: Annotated[
        bool, Option("--per-row", description="Keep exactly --k concepts an image, as TopK does.")
    ] = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Import a bundle, or SAELens, overcomplete, dictionary_learning, sparsify or FeatureLab weights."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, device=device)
    terminal.report_outcomes(
        workspace.import_dictionary(source, space=space, subfolder=subfolder, k=k, threshold=threshold, per_row=per_row)
    )


@sae_app.command("export")
def export_dictionary(
    output: options.Output,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    format: Annotated[str, Option(description="bundle or saelens.")] = "bundle",
    thumbnails: Annotated[bool, Option("--thumbnails", description="Put exemplar thumbnails in the bundle.")] = False,
    dictionary: options.DictionaryId = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write a dictionary to a folder, as a bundle to share or in SAELens's format."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary)
    terminal.report_outcomes(workspace.export_dictionary(output, format, thumbnails=thumbnails, force=force))
