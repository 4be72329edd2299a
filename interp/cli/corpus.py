"""The commands that add and remove sources, and run every stage."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from interp.cli import options
from interp.serving import DEFAULT_WORKSPACE_PATH, format_workspace_flag

app = typer.Typer()
# Strings, because Path would collapse the double slash in hf://.
_SOURCES = Argument(
    description="Directories, zip, tar or Parquet files, URLs such as hf://datasets/OWNER/NAME, or embeddings."
)
Sources = Annotated[list[str], _SOURCES]


@app.command("run", summary="Find, render and name the concepts in an image directory.")
def run_all_stages(
    sources: Annotated[list[str] | None, _SOURCES] = None,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    preset: options.Preset = None,
    kind: options.Kind = None,
    group: options.Group = None,
    group_level: options.GroupLevel = None,
    group_column: options.GroupColumn = None,
    image_column: options.ImageColumn = None,
    catalog: options.Catalog = None,
    space: options.SpaceName = None,
    match_names: options.MatchNames = None,
    top: options.Top = "128",
    redo: options.Redo = False,
    dictionary: Annotated[str | None, Option(description="A dictionary's id, or a bundle's directory.")] = None,
    encoder: options.Encoder = None,
    library: options.Library = None,
    layers: options.Layers = None,
    decoder: options.Decoder = None,
    provider: options.Provider = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    prompt: options.Prompt = None,
    dry_run: options.DryRun = False,
    max_cost: options.MaxCost = None,
    yes: options.Yes = False,
    price: options.Price = None,
    concurrency: options.Concurrency = None,
    requests_per_minute: options.RequestsPerMinute = None,
    batch: options.Batch = False,
    device: options.Device = None,
    ray: options.Ray = False,
    ray_address: options.RayAddress = None,
    as_json: options.Json = False,
) -> None:
    """Add the sources, then run every stage that has work."""
    workspace, terminal = options.open_workspace(
        workspace_path,
        as_json,
        dictionary=dictionary,
        preset=preset,
        device=device,
        ray=options.resolve_ray_setting(ray, ray_address),
        decoder=decoder,
        encoder=options.parse_encoder_settings(encoder, library, layers),
        label={"provider": provider, "model": model, "base_url": base_url, "price": options.parse_price(price)}
        | {"prompt": prompt and str(prompt.resolve()), "batch": batch or None},
        hosted={"concurrency": concurrency, "requests_per_minute": requests_per_minute},
    )
    terminal.report_outcomes(
        workspace.run(
            *sources or [],
            kind=kind,
            group=group,
            group_level=group_level,
            group_column=group_column,
            image_column=image_column,
            catalog=catalog,
            space=space,
            match_names=match_names,
            top=options.parse_top(top),
            redo=redo,
            max_cost=max_cost,
            dry_run=dry_run,
            yes=yes,
        )
    )
    if not dry_run:
        terminal.say(f"To browse: {workspace.status().serve}{format_workspace_flag(workspace_path)}")


@app.command("demo", summary="Try louvre on a built-in sample.")
def run_demo(
    workspace_path: options.WorkspacePath = Path("louvre-demo"),
    top: options.Top = "128",
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Build the synthetic sample, and run on it in a workspace of its own."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, device=device)
    terminal.report_outcomes(workspace.demo(options.parse_top(top)))
    terminal.say(f"To browse: {workspace.status().serve}{format_workspace_flag(workspace_path)}")


@app.command("add", summary="Add images, without the other stages of run.")
def add_sources(
    sources: Sources,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    preset: options.Preset = None,
    kind: options.Kind = None,
    group: options.Group = None,
    group_level: options.GroupLevel = None,
    group_column: options.GroupColumn = None,
    image_column: options.ImageColumn = None,
    catalog: options.Catalog = None,
    space: options.SpaceName = None,
    match_names: options.MatchNames = None,
    encoder: options.Encoder = None,
    library: options.Library = None,
    layers: options.Layers = None,
    device: options.Device = None,
    ray: options.Ray = False,
    ray_address: options.RayAddress = None,
    as_json: options.Json = False,
) -> None:
    """Register sources and embed their new images."""
    settings = options.parse_encoder_settings(encoder, library, layers)
    workspace, terminal = options.open_workspace(
        workspace_path,
        as_json,
        preset=preset,
        device=device,
        ray=options.resolve_ray_setting(ray, ray_address),
        encoder=settings,
    )
    terminal.report_outcomes(
        workspace.add(
            *sources,
            kind=kind,
            group=group,
            group_level=group_level,
            group_column=group_column,
            image_column=image_column,
            catalog=catalog,
            space=space,
            match_names=match_names,
        )
    )


@app.command("catalog", summary="Write a catalog template for a directory's images.")
def write_catalog(
    folder: Path,
    output: Annotated[
        Path | None, Option("--output", "-o", description="Instead of the directory's catalog.csv.")
    ] = None,
    kind: options.Kind = None,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write a catalog to fill in, with a row for each image."""
    workspace, terminal = options.open_workspace(workspace_path, as_json)
    terminal.report_outcomes(workspace.catalog(folder, output, kind, force=force))


@app.command("remove")
def remove_source(
    source: str,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    yes: Annotated[bool, Option("--yes", "-y", description="Do not ask before deleting its embeddings.")] = False,
    as_json: options.Json = False,
) -> None:
    """Remove a source. Its files are not touched."""
    workspace, terminal = options.open_workspace(workspace_path, as_json)
    terminal.report_outcomes(workspace.remove(source, yes=yes or not terminal.is_interactive))
