"""A real server and a real Chromium, for the end-to-end test and for benchmarks/browser.py."""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

from playwright.sync_api import sync_playwright

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# JavaScript that returns whether the page's script has finished and all its output is rendered.
IS_SETTLED_SCRIPT = """() => document.querySelector('[data-test-script-state=notRunning] .louvre .top')
  && !document.querySelector('[data-stale=true], [data-testid=stSkeleton]')
  && [...document.images].every((image) => image.complete)
  && [...document.querySelectorAll('[data-testid=stPlotlyChart]')].every((plot) => plot.querySelector('.main-svg'))"""


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def send_request(host, port, path="/", headers=None, method="GET"):
    connection = HTTPConnection(host, port, timeout=30)
    try:
        connection.request(method, path, headers=headers or {})
        response = connection.getresponse()
        return SimpleNamespace(status=response.status, headers=response.headers, text=response.read().decode())
    finally:
        connection.close()


@contextmanager
def start_server(workspace, *flags, host="127.0.0.1"):
    """Start `louvre serve` with `flags`, and yield its process and port once it responds."""
    with socket.create_server((host, 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    command = ["serve", "-w", workspace, "--port", str(port), *flags]
    server = subprocess.Popen([sys.executable, "-c", "from interp.cli.main import main; main()", *command])
    try:
        for _ in range(1200):
            assert server.poll() is None
            try:
                send_request(host, port)
                break
            except ConnectionError:
                time.sleep(0.1)
        yield server, port
    finally:
        server.kill()
        server.wait()


@contextmanager
def open_browser_page(**options):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=[*OFFLINE_FLAGS, "--disable-gpu"])
        page = browser.new_page(**{"viewport": {"width": 1366, "height": 800}} | options)
        page.set_default_timeout(120_000)
        yield page
        browser.close()
