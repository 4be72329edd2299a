"""The commands that inspect, repair and export a workspace, and check the machine."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from interp.cli import options
from interp.pipeline.status import Status
from interp.serving import DEFAULT_WORKSPACE_PATH, format_workspace_flag
from interp.text import format_table
from interp.workspace.errors import CorruptFileError

app = typer.Typer()


@app.command("status", summary="Show what is done, and what to run next.")
def show_status(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    dictionary: options.DictionaryId = None,
    verify: Annotated[bool, Option("--verify", description="Read every stored file. Exit with 1 on damage.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what is done, what is stale and what to run next."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary)
    if not verify:
        status = workspace.status()
        terminal.print_result(asdict(status), _format_status(status, workspace_path))
        return
    verification = workspace.verify()
    try:
        status = workspace.status()
        json_payload, text = asdict(status), _format_status(status, workspace_path)
    except CorruptFileError:
        if verification.sound:
            raise
        json_payload, text = {}, ""
    if not verification.sound:
        is_repairable = any(damage.repairable for damage in verification.damage)
        text = f"Next: louvre run{format_workspace_flag(workspace_path)}" if is_repairable else ""
    terminal.print_result(json_payload | {"verification": asdict(verification)}, f"{verification}\n{text}".rstrip())
    if not verification.sound:
        raise SystemExit(1)


def _format_status(status: Status, workspace_path: Path) -> str:
    lines = [f"Workspace: {status.workspace}{' (the synthetic sample)' if status.synthetic else ''}"]
    lines.append(f"Preset: {status.preset}. Space: {status.space or 'none yet'}")
    for name, source in status.sources.items():
        skipped_summary = "".join(
            f"; {skipped_count:,} skipped ({reason})" for reason, skipped_count in source["skipped"].items()
        )
        lines.append(f"Source: {name}, {source['records']:,} records{skipped_summary}")
    lines += ["", format_table([asdict(stage) for stage in status.stages], ["name", "state", "detail"]), ""]
    if status.spending:
        lines.append(str(status.spending))
    lines += [*status.warnings, f"Next: {status.next}{format_workspace_flag(workspace_path)}"]
    if status.next == status.serve:
        lines.append("On request: `louvre score` tests the labels, and `louvre audit` compares generators.")
    return "\n".join(lines)


@app.command("repair", summary="Repair damaged files.")
def repair_workspace(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    drop_lost: Annotated[
        bool, Option("--drop-lost", description="Drop the images of a damaged shard that are in no source.")
    ] = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Repair damaged files, as `run` does first, and run no other stage."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, device=device)
    terminal.report_outcomes(workspace.repair(drop_lost=drop_lost))


@app.command("export")
def export_table(
    table: Annotated[
        str,
        Argument(
            description="images, embeddings, codes, concepts, exemplars, taxonomy, profiles, deviations, references, "
            "curve, calls, scores, monitor, monitor-concepts, or one of the audit's, such as audit-drift."
        ),
    ],
    output: options.Output,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    dictionary: options.DictionaryId = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write a table as .csv or .parquet."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary)
    terminal.report_outcomes(workspace.export(table, output, force=force))


@app.command("doctor", summary="Check the device, models, keys and disk.")
def check_machine(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    preset: options.Preset = None,
    deep: Annotated[
        bool, Option("--deep", description="Also embed, render and label once with the real models.")
    ] = False,
    encoder: options.Encoder = None,
    library: options.Library = None,
    layers: options.Layers = None,
    decoder: options.Decoder = None,
    provider: options.Provider = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    price: options.Price = None,
    max_cost: options.MaxCost = None,
    yes: options.Yes = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Check the device, models, keys and disk for a preset."""
    encoder_overrides = options.parse_encoder_settings(encoder, library, layers)
    workspace, terminal = options.open_workspace(
        workspace_path, as_json, preset=preset, encoder=encoder_overrides, decoder=decoder, device=device
    )
    label_overrides = {"provider": provider, "model": model, "base_url": base_url, "price": options.parse_price(price)}
    terminal.report_outcomes(workspace.doctor(deep=deep, max_cost=max_cost, yes=yes, **label_overrides))
