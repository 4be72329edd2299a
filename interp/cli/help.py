"""The sections of `louvre --help`, in order of use, and the messages for usage errors."""

import shlex
from pathlib import Path
from typing import Any

from typer import TyperException
from typer.core import TyperGroup

from sae.errors import UserError

INTRODUCTION = """See what a look is made of.

\b
  louvre run DIR   find the visual concepts in your images
  louvre serve        browse them
  louvre COMMAND -h   explain a command
"""

SECTIONS = {
    "Start here": ("run", "serve", "status", "demo"),
    "Images": ("add", "catalog", "remove"),
    "Concepts": ("render", "label", "score", "taxonomy", "review"),
    "Styles": ("style", "compare", "stylize", "strengths", "evaluate"),
    "Text-to-image generators": ("prompts", "generate", "audit", "report", "select", "finetune", "monitor"),
    "Dictionaries of concepts (run makes the first)": ("train", "sweep", "sae", "index", "profile"),
    "The workspace and the machine": ("export", "repair", "doctor"),
}


class SectionedCommandGroup(TyperGroup):
    # Typer does not export the types of its context and formatter.
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        summaries = {name: command.short_help or command.help for name, command in self.commands.items()}
        for heading, names in SECTIONS.items():
            rows = [(name.ljust(width), summaries[name]) for name in names]
            with formatter.section(heading):
                formatter.write_dl(rows)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        command_name = args[0]
        if command_name not in self.commands and Path(command_name).is_dir():
            raise UserError(
                f"{command_name!r} is a directory, not a command. For its images: louvre run "
                f"{shlex.quote(command_name)}"
            )
        return super().resolve_command(ctx, args)


def format_usage_error(error: TyperException) -> str:
    """Return the parser's message for `error`, followed by the `--help` command that applies."""
    message = error.format_message()
    if (context := getattr(error, "ctx", None)) is None:
        return message
    quoting_hint = " A name with spaces needs quotes around it." if "extra argument" in message else ""
    command = " ".join(["louvre", *context.command_path.removeprefix(context.find_root().info_name).split()])
    if not message.endswith((".", "?")):
        message += "."
    return f"{message}{quoting_hint} See `{command} --help`."
