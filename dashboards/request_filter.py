"""Middleware that rejects unknown hosts, cross-origin requests, and uploads to a read-only server.

Streamlit's host check covers only its WebSocket, and on a foreign origin it queries an external service for this
machine's public IP address.
"""

from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from dashboards.server_options import READ_ONLY_MESSAGE, ServerOptions
from interp.serving import LOOPBACK_HOSTS

# Prevents clickjacking, and keeps any unescaped text from loading remote images.
CONTENT_SECURITY_POLICY = "frame-ancestors 'self'; img-src 'self' data: blob:"


class RequestFilter:
    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._options = app, options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).append("Content-Security-Policy", CONTENT_SECURITY_POLICY)
            await send(message)

        if scope["type"] == "lifespan" or not (rejection_reason := self._get_rejection_reason(scope)):
            await self._app(scope, receive, send_with_policy)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await PlainTextResponse(rejection_reason, 403)(scope, receive, send)

    def _get_rejection_reason(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not self._is_allowed_host(host):
            return "louvre does not answer under this name. `louvre serve --allow-host NAME` adds one."
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return "louvre does not answer other sites' pages."
        return (
            READ_ONLY_MESSAGE if self._options.read_only and scope.get("method", "GET") not in ("GET", "HEAD") else None
        )

    def _is_allowed_host(self, host: str) -> bool:
        """Return whether `host` is allowed. A shared server accepts any IP address: DNS rebinding needs a name."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in (*LOOPBACK_HOSTS, *self._options.host) or bool(self._options.host and ip_address(name))
        except ValueError:
            return False
