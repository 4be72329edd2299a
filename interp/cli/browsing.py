"""The command that serves the dashboards."""

import os
import sys
from typing import Annotated

import typer
from typer import Option

from interp.cli import options
from interp.cli.server import ALLOCATOR_ENVIRONMENT, ServerConfig
from interp.serving import DEFAULT_WORKSPACE_PATH, LOOPBACK_ADDRESS

app = typer.Typer()

Host = Annotated[str, Option(description="The address to listen on. Any but the default makes the pages read-only.")]
AllowedHosts = Annotated[
    list[str] | None,
    Option("--allow-host", description="A further name that visitors use, as behind a proxy. Repeatable."),
]
Writable = Annotated[
    bool | None,
    Option(
        "--writable/--read-only", description="Whether visitors may edit, upload and run models.", show_default=False
    ),
]


@app.command("serve", summary="Browse the results in a web browser.")
def serve_dashboards(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    port: Annotated[int, Option(ge=1, le=65535)] = 8501,
    host: Host = LOOPBACK_ADDRESS,
    allowed_hosts: AllowedHosts = None,
    writable: Writable = None,
    dictionary: options.DictionaryId = None,
    as_json: options.Json = False,
) -> None:
    """Serve the dashboards, by default to this machine only."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary)
    status = workspace.status()  # Reports an invalid workspace or dictionary before the server starts.
    server = ServerConfig(host, port, allowed_hosts or (), writable)
    command = server.build_command(workspace.path, dictionary and status.dictionary)
    mode_suffix = ", read-only" if server.read_only else ""
    lines = [f"Serving {workspace.path} at {server.url}{mode_suffix} (Ctrl+C stops it)."]
    if not server.is_private:
        write_permissions = "" if server.read_only else ", edit labels, upload images and run models"
        lines.append(f"There is no login: whoever can reach this address can see every image{write_permissions}.")
    terminal.print_result({"url": server.url, "read_only": server.read_only}, "\n".join(lines))
    sys.stdout.flush()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.execve(command[0], command, ALLOCATOR_ENVIRONMENT | dict(os.environ))
