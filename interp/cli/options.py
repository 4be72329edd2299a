"""The options that commands share, their parsers, and opening the workspace that they describe."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from interp.cli.terminal import Terminal
from sae.errors import UserError

if TYPE_CHECKING:
    from interp.api import Workspace

WorkspacePath = Annotated[Path, Option("--workspace", "-w", description="The workspace directory.")]
Json = Annotated[bool, Option("--json", description="Print only JSON on stdout.")]
Output = Annotated[Path, Option("--output", "-o", description="Where to write.")]
Force = Annotated[bool, Option("--force", description="Replace a file that is not louvre's own unedited output.")]
DictionaryId = Annotated[
    str | None, Option("--dictionary", description="Another dictionary than the current one, by id.")
]
Device = Annotated[str | None, Option(description="auto, cpu, cuda or mps.")]
Ray = Annotated[bool, Option("--ray", description="Process the shards on a Ray instance started on this machine.")]
RayAddress = Annotated[str | None, Option(description="Process the shards on the Ray cluster at this address.")]
Preset = Annotated[str | None, Option(description="local, clip or paper; for a new workspace.")]
Encoder = Annotated[
    str | None, Option(description="A vision model's Hugging Face id or directory; for a new workspace.")
]
Library = Annotated[str | None, Option(description="What loads --encoder: transformers, timm or open_clip.")]
Layers = Annotated[str | None, Option(description="Encoder blocks whose mean patch tokens are joined, such as 4,7.")]
Kind = Annotated[str | None, Option(description="artwork, photo or generated, where the catalog does not say.")]
Group = Annotated[
    str | None, Option(description="The artist, generator or collection, where the catalog does not say.")
]
GroupLevel = Annotated[
    int | None,
    Option(description="The directory that names the group: 1 is the first under the source, -1 the image's own."),
]
GroupColumn = Annotated[str | None, Option(description="The column of the catalog or data set that names the group.")]
ImageColumn = Annotated[
    str | None, Option(description="The column that holds the images, where a Parquet file has several.")
]
Catalog = Annotated[str | None, Option(description="A table about the images, instead of the source's own catalog.")]
MatchNames = Annotated[
    bool | None,
    Option("--match-names/--no-match-names", description="Generated images with equal file names share a prompt."),
]
SpaceName = Annotated[str | None, Option("--space", description="The model that produced precomputed embeddings.")]
Top = Annotated[str, Option(description="How many of the most important concepts to take, or 'all'.")]
Like = Annotated[
    list[str] | None, Option(description="Instead of the top concepts, those of this group's style profile.")
]
Redo = Annotated[bool, Option("--redo", description="Replace finished prototypes or labels.")]
Decoder = Annotated[str | None, Option(description="inversion, kandinsky or kandinsky-img2img.")]
Provider = Annotated[str | None, Option(description="The labeller: local, clip, gemini or openai.")]
Model = Annotated[
    str | None, Option(description="The provider's model: its name there, a Hugging Face id or a directory.")
]
BaseUrl = Annotated[str | None, Option(description="The address of an OpenAI-compatible server, or of a Gemini proxy.")]
Price = Annotated[str | None, Option(description="Dollars for a million tokens in and out, such as 0.30,2.50.")]
MaxCost = Annotated[float | None, Option(description="The spending limit of this command, in dollars.")]
DryRun = Annotated[bool, Option("--dry-run", description="Estimate requests, tokens and cost, and send nothing.")]
Yes = Annotated[bool, Option("--yes", "-y", description="Accept the cost estimate, and spend at most its maximum.")]
Concurrency = Annotated[int | None, Option(description="Maximum concurrent requests. Default 8.")]
RequestsPerMinute = Annotated[
    float | None, Option("--requests-per-minute", "--rpm", description="Maximum requests per minute.")
]
Prompt = Annotated[Path | None, Option(description="A text file that replaces a hosted labeller's instructions.")]
Batch = Annotated[bool, Option("--batch", description="Use Gemini's Batch API: half the price, but a day or more.")]


def open_workspace(path: Path, as_json: bool, **arguments: Any) -> tuple[Workspace, Terminal]:
    """Return the workspace at `path` and the terminal to which it reports. `arguments` go to `Workspace`."""
    from interp.api import Workspace

    terminal = Terminal(as_json)
    return Workspace(path, progress=terminal, **arguments), terminal


def parse_encoder_settings(model: str | None, library: str | None, layers: str | None) -> dict[str, Any]:
    return {"model": model, "library": library, "layers": None if layers is None else layers.replace(",", " ").split()}


def resolve_ray_setting(local: bool, address: str | None) -> str | None:
    return address or ("local" if local else None)


def parse_price(text: str | None) -> list[str] | None:
    if text is None:
        return None
    if len(price_texts := text.replace("$", "").replace(",", " ").replace("/", " ").split()) != 2:
        raise UserError(f"--price takes two numbers, for tokens in and out, such as 0.30,2.50; not {text!r}.")
    return price_texts


def parse_top(text: str) -> Any:
    return int(text) if text.isdecimal() else text.lower()


def get_style_concepts(workspace: Workspace, groups: list[str] | None) -> list[int] | None:
    """Return the ids of the concepts in the style profiles of `groups`, or None if there are no groups."""
    if not groups:
        return None
    return sorted({concept for group in groups for concept in workspace.style_profile(group).weights})


def parse_pairs(texts: list[str] | None, flag: str) -> dict[str, str]:
    """Parse the NAME=VALUE `texts` of the repeatable option `flag`."""
    if invalid_texts := [text for text in texts or [] if "=" not in text]:
        raise UserError(f"{flag} takes NAME=VALUE, not {invalid_texts[0]!r}.")
    return {name.strip(): value_text for name, _, value_text in (text.partition("=") for text in texts or [])}
