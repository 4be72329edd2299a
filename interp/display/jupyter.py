"""Automatic Jupyter integration: progress bars, and HTML formatters for result types."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

from interp.display import NO_MATHJAX_CLASSES
from interp.progress import Progress
from interp.text import sanitize_text

_UPDATE_INTERVAL_SECONDS = 0.5
# Registered by name to avoid importing them. Classes in sae and steering cannot import this package.
_RESULT_CLASS_NAMES = {
    "interp.progress": ("Outcome", "Outcomes"),
    "interp.pipeline.status": ("Status",),
    "interp.profiles.comparison": ("Comparison", "GroupProfile"),
    "interp.audit.tables": ("Audit",),
    "steering.styles": ("StyleProfile",),
    "sae.dictionary": ("Dictionary",),
}


class NotebookProgress(Progress):
    """Progress bars in a notebook.

    `confirm` returns False, so running all cells cannot spend money without `max_cost` or `yes`.
    """

    def say(self, text: str) -> None:
        from IPython.display import display

        display(_build_mime_bundle(text), raw=True)

    @contextmanager
    def task(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        from IPython.display import display

        def render_bar(completed_count: int) -> dict[str, str]:
            return _build_mime_bundle(
                f"{name}: {completed_count:,} of {total:,}",
                f'<progress value="{completed_count}" max="{total}"></progress> ',
            )

        if not total:
            yield lambda completed_count: None
            return
        handle, last_update_time, latest_count = display(render_bar(0), raw=True, display_id=True), time.monotonic(), 0

        def report_progress(completed_count: int) -> None:
            nonlocal last_update_time, latest_count
            latest_count = completed_count
            if time.monotonic() - last_update_time > _UPDATE_INTERVAL_SECONDS:
                last_update_time = time.monotonic()
                handle.update(render_bar(completed_count), raw=True)

        try:
            yield report_progress
        finally:
            handle.update(render_bar(latest_count), raw=True)


def _build_mime_bundle(text: str, prefix_html: str = "") -> dict[str, str]:
    content = prefix_html + escape(sanitize_text(text))
    html = f'<div class="{NO_MATHJAX_CLASSES}" style="white-space:pre-wrap">{content}</div>'
    return {"text/plain": text, "text/html": html}


def create_default_progress() -> Progress:
    """Return a silent `Progress`, or in a Jupyter kernel register the formatters and return progress bars."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or not hasattr(shell, "kernel"):
        return Progress()
    for module, names in _RESULT_CLASS_NAMES.items():
        for name in names:
            shell.display_formatter.formatters["text/html"].for_type_by_name(module, name, _render_result_tables)
    return NotebookProgress()


def _render_result_tables(displayed_object: Any) -> str:
    """Return the HTML of `displayed_object` without images, since it has no reference to its workspace."""
    from interp.display.notebook import build_display

    return build_display(displayed_object, None).html
