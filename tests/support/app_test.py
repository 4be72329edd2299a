"""Helpers that read the output of a Streamlit `AppTest`."""

import time
from importlib.resources import files
from re import findall

from interp.workspace.store import Store

APP_PATH = str(files("dashboards") / "app.py")
MARKUP = "<i>x</i> **y** ![z](z.png)"


def _get_html_bodies(app):
    return [element.proto.body for element in app.get("html") if element.proto.body.startswith('<div class="louvre"')]


def get_page_html(app):
    """Return the page's HTML without the navigation bar."""
    return "".join(_get_html_bodies(app)[1:])


def wait_until_settled(app):
    """Rerun `app` until it shows no progress bar, as a browser would, and return it."""
    deadline = time.monotonic() + 300
    while app.get("progress"):
        assert time.monotonic() < deadline
        time.sleep(0.5)
        app.run()
    assert not app.exception and not app.error
    return app


def get_navigation_html(app):
    return _get_html_bodies(app)[0]


def get_notice_text(app):
    return " ".join(element.value for element in [*app.info, *app.warning, *app.code])


def get_linked_concepts(app):
    """Return the ids of the concepts that the page links to, in order."""
    return list(dict.fromkeys(map(int, findall(r'href="concept\?[^"]*id=(\d+)"', get_page_html(app)))))


def get_dictionary_store(workspace):
    return Store(workspace.path).list_dictionaries()[0]


def get_group_keys(workspace, kind):
    images = workspace.read().images
    return [f"{kind}:{group}" for group in sorted(images.group[images.kind == kind].unique())]


def update_manifest(workspace, **fields):
    with Store(workspace.path).update_manifest() as manifest:
        for name, value in fields.items():
            setattr(manifest, name, value)
