"""Starting a loopback-only Ray instance, or joining a cluster. The connection lasts until the process exits.

This is the only module that patches `ray._private`, so pyproject.toml caps Ray's version.
"""

import logging
import os
import socket
from typing import Any
from unittest.mock import patch

import ray
import ray.data  # Importing it installs the log handlers that are silenced below.

from interp.runtime.ray_cleanup import start_cleanup_process
from sae.errors import LouvreError, UserError, summarize_error

LOCAL_ADDRESS = "local"
_OBJECT_STORE_BYTES = 2**31
"""Enough for a dictionary and a dozen of the largest shards. Ray's default is 30% of the machine's memory."""
_CONNECT_TIMEOUT_SECONDS = 10

_address_by_session: dict[str, str] = {}
"""The address of the current connection by session id. Empty unless this module opened the connection."""


def connect_to_ray(address: str) -> None:
    """Connect to `address`: "local", "auto" or HOST:PORT. A connection opened by the caller's `ray.init` is reused."""
    if ray.is_initialized():
        if _address_by_session.get(_get_session_id(), address) == address:
            return
        ray.shutdown()
    if address == LOCAL_ADDRESS:
        _start_local_ray()
    else:
        _join_cluster(address)
    _address_by_session.clear()
    _address_by_session[_get_session_id()] = address


def _get_session_id() -> str:
    runtime_context = ray.get_runtime_context()
    return f"{runtime_context.get_session_name()} {runtime_context.get_job_id()}"


def _start_local_ray() -> None:
    # Even with the dashboard and usage statistics off, Ray starts its API server for a module that queries
    # three cloud providers' metadata endpoints. No setting disables that, and louvre does not need the server.
    try:
        with patch("ray._private.node.Node.start_api_server"):
            # TPU detection would also query a metadata endpoint.
            _initialize_ray(
                LOCAL_ADDRESS, include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, resources={"TPU": 0}
            )
    except Exception as error:  # Ray raises plain `Exception`, among other types.
        raise LouvreError(
            f"Ray did not start ({summarize_error(error)}). Leave out --ray to work without it."
        ) from error
    start_cleanup_process()


def _join_cluster(address: str) -> None:
    try:
        if address != "auto":
            # Fail fast: `ray.init` would retry for minutes.
            socket.create_connection(_parse_address(address), _CONNECT_TIMEOUT_SECONDS).close()
        _initialize_ray(address)
    except UserError:
        raise
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise LouvreError(
            f"Could not join a Ray cluster at {address} ({summarize_error(error)}). "
            "Run this on one of its nodes, with the address that `ray start` printed."
        ) from error


def _parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UserError(
            f"--ray-address takes HOST:PORT or auto, not {address!r}. "
            "Ray Data needs the command to run on one of the cluster's nodes, so ray:// and http:// cannot work."
        )
    return host.strip("[]"), int(port)


def _initialize_ray(address: str, **options: Any) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # Ray Data reads it at every run.
    # This is the default on macOS: a new node listens on loopback only, and no route to a public address is looked
    # up to learn the machine's. This process has read the variable already, and those that it starts have not.
    with (
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        # Ray's C++ side writes to stderr about errors that it recovers from, such as a restarted worker.
        patch.dict(os.environ, RAY_BACKEND_LOG_LEVEL=os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # This thread prints those errors on stdout, which would corrupt --json. Failures are raised anyway.
        patch("ray._private.worker.listen_error_messages"),
        # Under `uv run`, Ray would upload the working directory, images included, and install packages for each worker.
        patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    ):
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **options)
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":  # Ray's log files still receive every record.
            handler.setLevel(logging.CRITICAL)
