"""Defaults and limits shared by the command line and the dashboard server."""

import shlex
from pathlib import Path

DEFAULT_WORKSPACE_PATH = Path("louvre-workspace")
LOOPBACK_ADDRESS = "127.0.0.1"
LOOPBACK_HOSTS = (LOOPBACK_ADDRESS, "localhost", "::1")
MAX_UPLOAD_MEGABYTES = 25


def format_workspace_flag(workspace_path: Path) -> str:
    """Return the ` -w PATH` suffix that a suggested command needs, or "" if `workspace_path` is the default."""
    return "" if workspace_path == DEFAULT_WORKSPACE_PATH else f" -w {shlex.quote(str(workspace_path))}"
