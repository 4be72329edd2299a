"""The `louvre` entry point: command registration and exit codes."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from interp.cli import (
    audits,
    browsing,
    corpus,
    dictionaries,
    evaluation,
    generation,
    labels,
    maintenance,
    monitoring,
    steering,
    taxonomy,
    tuning,
)
from interp.cli.help import INTRODUCTION, SectionedCommandGroup, format_usage_error
from interp.cli.terminal import print_text
from sae.errors import JobStoppedError, LouvreError, UserError

_FULL_COLLECTION_THRESHOLD = 300

app = typer.Typer(
    cls=SectionedCommandGroup,
    description=INTRODUCTION,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_text(f"louvre {version('louvre-interp')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, description="Print the version.")
    ] = False,
) -> None:
    pass


for command_module in (
    corpus,
    dictionaries,
    maintenance,
    labels,
    taxonomy,
    audits,
    generation,
    steering,
    evaluation,
    monitoring,
    tuning,
    browsing,
):
    app.add_typer(command_module.app)


def _skip_final_collection() -> None:
    # Triton's bindings print a report of leaks unless its objects are collected.
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run the command in `sys.argv`. Exit with 2 on a usage error, 3 if a job stopped early, and 1 on other errors."""
    # Imports create a million long-lived objects. Full collections over them, meanwhile and at exit, take seconds.
    gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_THRESHOLD)
    atexit.register(_skip_final_collection)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except (typer.TyperException, LouvreError, OSError) as error:
        print_text(
            f"louvre: {format_usage_error(error) if isinstance(error, typer.TyperException) else error}", error=True
        )
        if isinstance(error, typer.TyperException | UserError):
            sys.exit(2)
        sys.exit(3 if isinstance(error, JobStoppedError) else 1)
