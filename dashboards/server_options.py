"""The command-line options that `louvre serve` passes to this process."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

from interp.serving import DEFAULT_WORKSPACE_PATH

READ_ONLY_MESSAGE = "This server is read-only: it takes no edits or uploads, and runs no model."


@dataclass(frozen=True)
class ServerOptions:
    workspace: str
    dictionary: str | None
    read_only: bool
    host: list[str]
    """The allowed host names, in addition to the loopback ones."""

    def redact_workspace_path(self, message: str) -> str:
        """Return `message`, with the workspace's path replaced if the server is read-only."""
        return message.replace(str(Path(self.workspace).resolve()), "WORKSPACE") if self.read_only else message


def parse_server_options() -> ServerOptions:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-w", "--workspace", default=os.environ.get("LOUVRE_WORKSPACE") or str(DEFAULT_WORKSPACE_PATH))
    parser.add_argument("--dictionary")
    parser.add_argument("--read-only", action="store_true")
    parser.add_argument("--host", action="append", default=[])
    return ServerOptions(**vars(parser.parse_known_args()[0]))
