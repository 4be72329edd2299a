"""The commands that sort and edit labels."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from interp.cli import options
from interp.serving import DEFAULT_WORKSPACE_PATH
from interp.text import format_table

app = typer.Typer()
review_app = typer.Typer(description="Rename, recategorise, verify or exclude concepts.", rich_markup_mode=None)
app.add_typer(review_app, name="review")


@app.command("taxonomy", summary="Sort the names into categories.")
def build_taxonomy(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    provider: Annotated[
        str | None, Option(description="What sorts the labels: lexicon, local, gemini or openai.")
    ] = None,
    model: options.Model = None,
    start: Annotated[str | None, Option(description="labels, or paper to start from its seven categories.")] = None,
    redo: Annotated[bool, Option("--redo", description="Induce the tree afresh.")] = False,
    base_url: options.BaseUrl = None,
    price: options.Price = None,
    max_cost: options.MaxCost = None,
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
    concurrency: options.Concurrency = None,
    requests_per_minute: options.RequestsPerMinute = None,
    dictionary: options.DictionaryId = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Sort the labels into categories: the lexicon's, or a tree that a model induces from them."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary, device=device)
    terminal.report_outcomes(
        workspace.taxonomy(
            provider=provider,
            model=model,
            start=start,
            redo=redo,
            base_url=base_url,
            price=options.parse_price(price),
            max_cost=max_cost,
            dry_run=dry_run,
            yes=yes,
            concurrency=concurrency,
            requests_per_minute=requests_per_minute,
        )
    )


@review_app.command("export")
def export_review(
    output: options.Output,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    force: options.Force = False,
    dictionary: options.DictionaryId = None,
    as_json: options.Json = False,
) -> None:
    """Write the labels as a .csv file to edit in a spreadsheet."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary)
    terminal.report_outcomes(workspace.export_review(output, force=force))


@review_app.command("import")
def import_review(
    sheet: Annotated[Path, Argument(description="An exported sheet, or a CSV file of your own with a concept column.")],
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    dictionary: options.DictionaryId = None,
    as_json: options.Json = False,
) -> None:
    """Store the cells that you changed in a sheet."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary)
    terminal.report_outcomes(workspace.import_review(sheet))


@review_app.command("edit")
def edit_concept(
    concept: int,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    name: Annotated[str | None, Option(description="A new name; '' for the machine's.")] = None,
    description: str | None = None,
    category: Annotated[str | None, Option(description="An id or a name. A new name makes a new category.")] = None,
    subcategory: str | None = None,
    aesthetic: Annotated[
        bool | None, Option("--aesthetic/--subject", description="About the visual style, or the subject.")
    ] = None,
    verified: Annotated[
        bool | None, Option("--verify/--unverify", description="Confirm the label, and keep it.")
    ] = None,
    excluded: Annotated[
        bool | None, Option("--exclude/--include", description="Keep it out of every vocabulary.")
    ] = None,
    dictionary: options.DictionaryId = None,
    as_json: options.Json = False,
) -> None:
    """Rename one concept with --name, or change its other fields."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary)
    terminal.report_outcomes(
        workspace.edit(
            concept,
            name=name,
            description=description,
            category=category,
            subcategory=subcategory,
            aesthetic=aesthetic,
            verified=verified,
            excluded=excluded,
        )
    )


@review_app.command("undo")
def undo_change(
    concept: Annotated[int | None, Argument(description="Only this concept's part of a change.")] = None,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    change: Annotated[int | None, Option(description="A change's number, instead of the latest.")] = None,
    dictionary: options.DictionaryId = None,
    as_json: options.Json = False,
) -> None:
    """Revert the latest edit, or the whole of the latest import."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary)
    terminal.report_outcomes(workspace.undo(concept, change=change))


@review_app.command("list")
def list_edits(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    dictionary: options.DictionaryId = None,
    as_json: options.Json = False,
) -> None:
    """List every edit."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary)
    edits = workspace.edits()
    rows = edits.to_dict("records")
    terminal.print_result(rows, format_table(rows, list(edits)) if rows else "There are no edits.")
