"""A Hugging Face hub on loopback with one repository, `owner/name`."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants
from huggingface_hub.hf_api import api

COMMIT = "c" * 40


def describe_file(name, content):
    entry = {"type": "file", "path": name, "size": len(content), "oid": COMMIT}
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 1}
    return entry | {"lfs": lfs} if name.endswith(".safetensors") else entry


class HubRequestHandler(BaseHTTPRequestHandler):
    timeout = 20  # A client without a timeout then fails its test instead of hanging.

    def do_GET(self):
        path = self.path.partition("?")[0]
        if self.server.silent:
            self.rfile.read(1)  # Until the client disconnects.
            return
        files, status, body = self.server.files, 200, b""
        if "/owner/name" not in path:
            status = 404
        elif "/tree/" in path:
            body = json.dumps([describe_file(name, content) for name, content in files.items()]).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "owner/name", "sha": COMMIT}).encode()
        elif "/resolve/" in path and (name := path.split("/", 5)[5]) in files:
            body = files[name]
            if self.command == "GET":
                self.server.downloads.append(name)
        else:
            status = 404
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def serve_hub(files, tmp_path, monkeypatch):
    """Yield a server for `files` (contents by path), with the client pointed at it and its cache in `tmp_path`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler)
    server.files, server.downloads, server.silent = files, [], False
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(api, "endpoint", endpoint)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
