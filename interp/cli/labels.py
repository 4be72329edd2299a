"""The commands that label concepts and score the labels."""

from typing import Annotated

import typer
from typer import Option

from interp.cli import options
from interp.serving import DEFAULT_WORKSPACE_PATH

app = typer.Typer()


@app.command("label", summary="Name concepts.")
def label_concepts(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    top: Annotated[
        str | None, Option(description="How many of the most important concepts, or 'all'. Default 128.")
    ] = None,
    like: options.Like = None,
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
    no_wait: Annotated[
        bool, Option("--no-wait", description="Submit batches and leave; the same command collects.")
    ] = False,
    redo: options.Redo = False,
    stale: Annotated[bool, Option("--stale", description="Relabel the concepts whose exemplars have changed.")] = False,
    weak: Annotated[bool, Option("--weak", description="Relabel the concepts whose label scored badly.")] = False,
    retry: Annotated[bool, Option("--retry", description="Pay again for truncated and malformed replies.")] = False,
    dictionary: options.DictionaryId = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Name concepts with a vision-language model."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary, device=device)
    outcome = workspace.label(
        options.get_style_concepts(workspace, like) or (options.parse_top(top) if top else None),
        provider=provider,
        model=model,
        base_url=base_url,
        prompt=prompt,
        dry_run=dry_run,
        max_cost=max_cost,
        yes=yes,
        price=options.parse_price(price),
        concurrency=concurrency,
        requests_per_minute=requests_per_minute,
        batch=batch or None,
        wait=not no_wait,
        redo=redo,
        stale=stale,
        weak=weak,
        retry=retry,
    )
    terminal.report_outcomes(outcome)


@app.command("score", summary="Test the names on unseen images.")
def score_labels(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    top: options.Top = "all",
    provider: Annotated[str | None, Option(description="The judge: local, gemini or openai.")] = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    dry_run: options.DryRun = False,
    max_cost: options.MaxCost = None,
    yes: options.Yes = False,
    price: options.Price = None,
    concurrency: options.Concurrency = None,
    requests_per_minute: options.RequestsPerMinute = None,
    redo: Annotated[bool, Option("--redo", description="Test labels that have a score already.")] = False,
    retry: Annotated[bool, Option("--retry", description="Pay again for truncated and malformed replies.")] = False,
    dictionary: options.DictionaryId = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Test each label on images that the labeller never saw."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary, device=device)
    outcome = workspace.score(
        options.parse_top(top),
        provider=provider,
        model=model,
        base_url=base_url,
        dry_run=dry_run,
        max_cost=max_cost,
        yes=yes,
        price=options.parse_price(price),
        concurrency=concurrency,
        requests_per_minute=requests_per_minute,
        redo=redo,
        retry=retry,
    )
    terminal.report_outcomes(outcome)
