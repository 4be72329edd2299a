"""The commands that render concepts, build style profiles and stylise images."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from interp.cli import options
from interp.serving import DEFAULT_WORKSPACE_PATH
from interp.text import format_count, format_table
from sae.errors import UserError

if TYPE_CHECKING:
    from steering.styles import StyleProfile

app = typer.Typer()

_ALPHA_FOR_CONCEPTS = 2.0
"""The middle of the paper's range for single concepts, which have no S to strengthen them."""
_STYLE_HELP = "A group, a movement, a profile's file, or reference images or their directory. NAME=0.3 sets its weight."
Concepts = Annotated[
    list[str] | None,
    Option("--concept", description="Add a concept at its largest activation, or a multiple: 12=-0.5."),
]
Only = Annotated[list[str] | None, Option(description="Keep these categories, such as colour,texture or aesthetic.")]
Without = Annotated[list[str] | None, Option(description="Drop these categories, such as subject.")]
MinPresence = Annotated[
    float | None, Option(description="P: the share of references that must show a concept. Default 0.6.")
]
Strength = Annotated[float | None, Option(description="S: the multiple of a concept's mean activation. Default 5.")]
OutputPath = Annotated[Path | None, Option("--output", "-o", description="Where to write.")]
Rerender = Annotated[bool, Option("--redo", description="Render again an output that is up to date.")]


@app.command("render")
def render_prototypes(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    top: options.Top = "128",
    like: options.Like = None,
    redo: options.Redo = False,
    decoder: options.Decoder = None,
    dictionary: options.DictionaryId = None,
    device: options.Device = None,
    ray: options.Ray = False,
    ray_address: options.RayAddress = None,
    as_json: options.Json = False,
) -> None:
    """Render each concept on a sphere."""
    workspace, terminal = options.open_workspace(
        workspace_path,
        as_json,
        dictionary=dictionary,
        device=device,
        ray=options.resolve_ray_setting(ray, ray_address),
        decoder=decoder,
    )
    terminal.report_outcomes(
        workspace.render(options.get_style_concepts(workspace, like) or options.parse_top(top), redo=redo)
    )


@app.command("style", summary="List the concepts of a directory's or an artist's style.")
def show_style(
    styles: Annotated[list[str] | None, Argument(description=_STYLE_HELP)] = None,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    output: OutputPath = None,
    name: Annotated[str | None, Option(description="What to call the profile.")] = None,
    concept: Concepts = None,
    only: Only = None,
    without: Without = None,
    min_presence: MinPresence = None,
    strength: Strength = None,
    redo: Annotated[bool, Option("--redo", description="Like --force, but only for a style profile.")] = False,
    dictionary: options.DictionaryId = None,
    device: options.Device = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Show a style profile, or a mixture of several, and write it to a file to edit."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary, device=device)
    filters = _parse_filters(concept, only, without)
    profile = workspace.style_profile(
        *_parse_styles(styles), **filters, min_presence=min_presence, strength=strength, name=name
    )
    text, path = _format_style_profile(profile), None
    if output:
        path = str(workspace.save_style(profile, output, replace=redo, force=force))
        text += f"\nWritten to {path}."
    terminal.print_result(profile.model_dump() | {"path": path}, text)


@app.command("stylize")
def stylize_images(
    source: Annotated[Path, Argument(description="An image, or a directory of them.")],
    styles: Annotated[list[str] | None, Option("--style", "-s", description=f"{_STYLE_HELP} Repeat it to mix.")] = None,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    output: OutputPath = None,
    alpha: Annotated[
        float | None, Option(description="How strongly to steer. Default 0.4; 2 with Kandinsky or concepts alone.")
    ] = None,
    size: Annotated[int, Option(description="The result's longer side, in pixels.")] = 512,
    clamp: Annotated[
        bool, Option("--clamp", description="Set the style's concepts to their values; do not add.")
    ] = False,
    concept: Concepts = None,
    only: Only = None,
    without: Without = None,
    min_presence: MinPresence = None,
    strength: Strength = None,
    redo: Rerender = False,
    decoder: options.Decoder = None,
    dictionary: options.DictionaryId = None,
    device: options.Device = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Apply a style to an image or a directory of images."""
    workspace, terminal = options.open_workspace(
        workspace_path, as_json, dictionary=dictionary, device=device, decoder=decoder
    )
    filters = _parse_filters(concept, only, without)
    profile = workspace.style_profile(*_parse_styles(styles), **filters, min_presence=min_presence, strength=strength)
    if alpha is None and not styles:
        alpha = _ALPHA_FOR_CONCEPTS
    terminal.report_outcomes(
        workspace.stylize(source, profile, output, alpha, size=size, clamp=clamp, redo=redo, force=force)
    )


@app.command("strengths", summary="Render concepts at increasing strengths.")
def render_strengths(
    concepts: Annotated[list[int], Argument(description="The concepts' numbers.")],
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    output: OutputPath = None,
    image: Annotated[Path | None, Option(description="Steer this image instead of the sphere.")] = None,
    alphas: Annotated[
        str | None, Option(description="Multiples of each concept's largest activation, such as 0,1,2.")
    ] = None,
    size: Annotated[int, Option(description="The longer side of each image rendered from --image.")] = 256,
    redo: Rerender = False,
    decoder: options.Decoder = None,
    dictionary: options.DictionaryId = None,
    device: options.Device = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Render concepts at increasing strengths, as a contact sheet."""
    workspace, terminal = options.open_workspace(
        workspace_path, as_json, dictionary=dictionary, device=device, decoder=decoder
    )
    alpha_values = (
        None if alphas is None else [_parse_number(text, "--alphas") for text in alphas.replace(",", " ").split()]
    )
    terminal.report_outcomes(
        workspace.contact_sheet(concepts, output, alpha_values, image=image, size=size, redo=redo, force=force)
    )


def _parse_number(text: str, option_name: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{option_name} takes numbers such as 0.5, not {text!r}.")
    return number


def _parse_styles(texts: list[str] | None) -> list[Any]:
    """Parse style arguments. Image files without a weight form one set of references, as a shell glob gives them."""
    from interp.styles.resolution import is_existing_path
    from sae.images import SUFFIXES

    styles: list[Any] = []
    references: list[Path] = []
    for text in texts or []:
        name, _, weight_text = text.rpartition("=")
        if name and not is_existing_path(text) and not any(map(str.isalpha, weight_text)):
            styles.append((name, _parse_number(weight_text, "A style's share")))
        elif Path(text).suffix.lower() in SUFFIXES:
            references.append(Path(text))
        else:
            styles.append(text)
    return styles + ([references] if len(references) > 1 else references)


def _parse_filters(concepts: list[str] | None, only: list[str] | None, without: list[str] | None) -> dict[str, Any]:
    concept_weights = {}
    for text in concepts or []:
        concept_text, separator, weight_text = text.partition("=")
        if not concept_text.strip().isdecimal():
            raise UserError(f"--concept takes a concept's number, such as 12 or 12=0.5, not {text!r}.")
        concept_weights[int(concept_text)] = _parse_number(weight_text, "--concept") if separator else 1.0
    included_categories, excluded_categories = (
        [name for text in texts or [] for name in text.split(",")] for texts in (only, without)
    )
    return {"concepts": concept_weights, "only": included_categories, "without": excluded_categories}


def _format_style_profile(profile: StyleProfile) -> str:
    rows = [
        concept_weight.model_dump()
        | {
            "weight": round(concept_weight.weight, 2),
            "name": f"{concept_weight.name} (weak)" if concept_weight.weak else concept_weight.name,
        }
        | {
            key: f"{fraction:.0%}"
            for key in ("presence", "survival")
            if (fraction := getattr(concept_weight, key)) is not None
        }
        for concept_weight in profile.concepts
    ]
    columns = ["concept", "weight", "presence", "survival", "category", "name"]
    lines = [f"{profile.name}: {format_count(len(rows), 'concept')}. {profile.origin}"]
    lines.append(format_table(rows, [key for key in columns if any(row[key] is not None for row in rows)]))
    if unlabelled_count := sum(concept_weight.name is None for concept_weight in profile.concepts):
        lines.append(
            f"Not labelled, and so in no category: {unlabelled_count:,}. `louvre label --like STYLE` names them."
        )
    return "\n".join(lines)
