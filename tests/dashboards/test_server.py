import socket
import sys

import pytest

from interp.cli.server import ServerConfig
from tests.support.browser import send_request, start_server

WEBSOCKET_HEADERS = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "MDEyMzQ1Njc4OWFiY2RlZg==",
}
STREAM_PATH = "/_stcore/stream"
UPLOAD_PATH = "/_stcore/upload_file/session/file"
# All of 127.0.0.0/8 is loopback on Linux, which gives a second address that no other machine can reach.
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")


def test_serve_with_port_in_use_prints_one_line_error(louvre, finished_workspace):
    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        port = bound_socket.getsockname()[1]
        exit_code, _, error = louvre("serve", "-w", finished_workspace.path, "--port", port)
    assert exit_code == 2
    assert f"Port {port} is in use" in error and len(error.splitlines()) == 1


@pytest.mark.parametrize(
    ("flags", "message"), [(["--host", ""], "--host is empty"), (["--allow-host", "http://a/"], "takes a bare name")]
)
def test_serve_with_malformed_host_prints_one_line_error(louvre, finished_workspace, flags, message):
    exit_code, _, error = louvre("serve", "-w", finished_workspace.path, *flags)
    assert exit_code == 2 and message in error and len(error.splitlines()) == 1


@pytest.mark.parametrize(
    ("server", "read_only"),
    [
        (ServerConfig(), False),
        (ServerConfig("localhost"), False),
        (ServerConfig(writable=False), True),
        (ServerConfig("0.0.0.0"), True),
        (ServerConfig(allowed_hosts=["proxy.invalid"]), True),
        (ServerConfig("0.0.0.0", writable=True), False),
    ],
)
def test_server_is_writable_by_default_only_on_loopback(server, read_only):
    assert server.read_only == read_only


def test_default_server_rejects_foreign_requests_and_exits_with_command(finished_workspace):
    with start_server(finished_workspace.path) as (_, port):
        address = ("127.0.0.1", port)
        assert "frame-ancestors 'self'" in send_request(*address).headers["Content-Security-Policy"]
        assert (
            send_request(*address, STREAM_PATH, WEBSOCKET_HEADERS | {"Origin": f"http://127.0.0.1:{port}"}).status
            == 101
        )
        for foreign_headers in ({"Host": "other.invalid"}, {"Host": "127.0.0.2"}, {"Origin": "http://localhost:1"}):
            assert (
                send_request(*address, "/", foreign_headers).status
                == send_request(*address, STREAM_PATH, WEBSOCKET_HEADERS | foreign_headers).status
                == 403
            )
        if sys.platform == "linux":
            socket.create_server(("127.0.0.2", port)).close()  # A server on every interface would have bound this too.
    with pytest.raises(ConnectionError):
        send_request(*address)


@requires_linux
def test_shared_server_checks_host_names_and_rejects_uploads(finished_workspace):
    with start_server(finished_workspace.path, "--host=127.0.0.2", "--allow-host=Lab.invalid", host="127.0.0.2") as (
        _,
        port,
    ):
        address = ("127.0.0.2", port)
        assert send_request(*address).status == 200
        assert (
            send_request(
                *address, STREAM_PATH, WEBSOCKET_HEADERS | {"Host": "lab.invalid", "Origin": "https://lab.invalid"}
            ).status
            == 101
        )
        assert send_request(*address, "/", {"Host": "other.invalid"}).status == 403
        upload_response = send_request(*address, UPLOAD_PATH, method="PUT")
        assert upload_response.status == 403 and "read-only" in upload_response.text
