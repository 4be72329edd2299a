import sys

import pytest
from streamlit.testing.v1 import AppTest

from dashboards.workers import polling
from tests.support.app_test import APP_PATH


@pytest.fixture(scope="module", autouse=True)
def _worker_cleanup():
    yield
    for name in ("model_tasks", "search_tasks", "comparison_tasks"):
        polling._get_worker(name).close()
    polling._get_worker.cache_clear()


@pytest.fixture
def open_page(monkeypatch):
    """A function that runs a page with query parameters, on a server started with `flags`."""

    def run_page(workspace, page, /, flags=(), **parameters):
        monkeypatch.setenv("LOUVRE_WORKSPACE", str(workspace.path))
        monkeypatch.setattr(sys, "argv", ["app.py", *flags])
        app = AppTest.from_file(APP_PATH, default_timeout=60).switch_page(f"views/{page}.py")
        app.query_params.update(parameters)
        app.run()
        assert not app.exception, app.exception[0].stack_trace
        return app

    return run_page
