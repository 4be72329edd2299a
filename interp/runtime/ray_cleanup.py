"""Terminating a local Ray's two agent processes when the driver exits.

After `kill -9`, Ray's other processes exit immediately, and the agents would spend a minute trying to reach them.
"""

import subprocess
import sys
from contextlib import suppress

import psutil

_cleanup_processes: list[subprocess.Popen[bytes]] = []
"""Referenced so that their stdin pipes stay open."""


def start_cleanup_process() -> None:
    """Start a subprocess that kills the raylet's child processes when this process exits."""
    raylets = [child for child in psutil.Process().children() if child.name() == "raylet"]
    pids = [str(agent.pid) for raylet in raylets for agent in raylet.children()]
    # A new session does not receive Ctrl+C. -P keeps this directory off `sys.path`.
    command = [sys.executable, "-P", __file__, *pids]
    null_device = subprocess.DEVNULL
    _cleanup_processes.append(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=null_device, stderr=null_device, start_new_session=True)
    )


def _kill_agents_on_exit(pids: list[int]) -> None:
    # Resolve `pids` first: psutil then refuses to signal a process that has reused one of them.
    agents = [process for process in psutil.process_iter() if process.pid in pids]
    sys.stdin.read()  # Returns when the driver exits.
    for agent in agents:
        with suppress(psutil.NoSuchProcess):
            agent.kill()


if __name__ == "__main__":
    _kill_agents_on_exit(list(map(int, sys.argv[1:])))
