"""The command that starts Streamlit, with its unsafe defaults disabled."""

import re
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from interp.serving import LOOPBACK_ADDRESS, LOOPBACK_HOSTS, MAX_UPLOAD_MEGABYTES
from sae.errors import UserError

# Each view runs in a new thread, and by default both allocators keep what every thread has freed.
ALLOCATOR_ENVIRONMENT = {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "1"}
# Passed as flags, which override the user's Streamlit configuration.
_STREAMLIT_OPTIONS = {
    "server.headless": "true",
    "server.showEmailPrompt": "false",
    "server.fileWatcherType": "none",
    "server.enableAgentApi": "false",
    "server.enableXsrfProtection": "true",
    "server.maxUploadSize": str(MAX_UPLOAD_MEGABYTES),
    "server.allowedHosts": "*",  # dashboards.server checks every request, and not only the WebSocket.
    "browser.gatherUsageStats": "false",
    "client.toolbarMode": "viewer",
    "client.showErrorLinks": "false",
    "client.disableDataExport": "true",  # Its CSV files do not escape formulas in labels.
    "runner.postScriptGC": "false",  # Costs 0.1 s per view. dashboards.session collects when needed.
    "runner.magicEnabled": "false",
    "logger.hideWelcomeMessage": "true",
}


@dataclass(frozen=True)
class ServerConfig:
    host: str = LOOPBACK_ADDRESS
    port: int = 8501
    allowed_hosts: Sequence[str] = ()
    """Additional host names that clients may use."""
    writable: bool | None = None
    """None means writable only if the server is private."""

    @property
    def is_private(self) -> bool:
        """Whether only this machine can connect. `allowed_hosts` imply a proxy, which exposes even loopback."""
        return self.host.lower() in LOOPBACK_HOSTS and not self.allowed_hosts

    @property
    def read_only(self) -> bool:
        return not (self.is_private if self.writable is None else self.writable)

    @property
    def url(self) -> str:
        host = socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"

    def build_command(self, workspace: Path, dictionary: str | None) -> list[str]:
        """Validate the options, and return the argument list that serves `workspace` and `dictionary`."""
        self._validate_options()
        options = _STREAMLIT_OPTIONS | {"server.address": self.host, "server.port": str(self.port)}
        options["client.showErrorDetails"] = "full" if self.is_private else "none"
        host_names = () if self.host.lower() in LOOPBACK_HOSTS else (self.host, socket.gethostname())
        arguments = [
            f"--workspace={workspace}",
            *(f"--host={name.lower()}" for name in (*host_names, *self.allowed_hosts)),
        ]
        if dictionary:
            arguments.append(f"--dictionary={dictionary}")
        if self.read_only:
            arguments.append("--read-only")
        flags = [f"--{name}={option_value}" for name, option_value in options.items()]
        script = str(files("dashboards") / "server.py")
        return [sys.executable, "-P", "-m", "streamlit", "run", script, *flags, "--", *arguments]

    def _validate_options(self) -> None:
        """Raise a one-line `UserError` for an invalid host name, or a host or port that cannot be bound."""
        if invalid_names := [name for name in self.allowed_hosts if not re.fullmatch(r"[\w.-]+", name, re.ASCII)]:
            raise UserError(f"--allow-host takes a bare name such as lab.example.org, not {invalid_names[0]!r}.")
        if not self.host.strip():
            raise UserError("--host is empty. Give an address, or 0.0.0.0 for all of this machine's.")
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        for port, error_message in (
            (0, f"{self.host!r} is not an address of this machine. Give --host one, without a port."),
            (self.port, f"Port {self.port} is in use or not allowed. Choose another with --port."),
        ):
            try:
                socket.create_server((self.host, port), family=family).close()
            except (OSError, TypeError) as error:
                raise UserError(error_message) from error
