"""Polling a worker from a page, which shows progress, stays usable, and reruns when the reply arrives.

Each function returns None while the page shows the task's progress or its error.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import streamlit as st

from dashboards.groups import get_excluded_concepts
from dashboards.server_options import parse_server_options
from dashboards.session import Session
from dashboards.workers.job_queue import QUEUED_STEP, WorkerClient, WorkerJob
from interp.profiles.selectors import Selector

_SYNCHRONOUS_WAIT_SECONDS = 0.15
"""A reply that arrives within this time is shown without rerunning the page."""


@cache
def _get_worker(name: str) -> WorkerClient:
    return WorkerClient(f"dashboards.workers.{name}")


def poll_model_task(session: Session, task: str, progress_text: str, **arguments: Any) -> Any:
    """Return the result of `task`, a function in `dashboards.workers.model_tasks`, or None."""
    workspace_arguments = {"path": str(session.acting().path), "dictionary": session.status.dictionary}
    return _poll_task(
        _get_worker("model_tasks"),
        task,
        f"{progress_text}… The first time, a model has to load.",
        workspace_arguments | arguments,
    )


def poll_similar_images(session: Session, embedding: np.ndarray, limit: int) -> list[tuple[str, float]] | None:
    """Return the ids and distances of the `limit` images nearest to `embedding`, or None.

    This needs no model, so a read-only server allows it.
    """
    state = session.collection.reader.record_index.contents_hash
    arguments = {"path": str(session.workspace.path), "vector": embedding.tolist(), "limit": limit, "cache_key": state}
    return _poll_task(_get_worker("search_tasks"), "find_similar_images", "Searching the images…", arguments)


def poll_comparison(
    session: Session, selector_a: Selector, selector_b: Selector, cohort: str | None
) -> dict[str, Any] | None:
    """Return the result of `dashboards.workers.comparison_tasks` for `selector_a` and `selector_b`, or None."""
    state = [session.collection.reader.record_index.contents_hash, get_excluded_concepts(session)]
    workspace_arguments = {"path": str(session.workspace.path), "dictionary": session.status.dictionary, "state": state}
    return _poll_task(
        _get_worker("comparison_tasks"),
        "compare",
        "Testing…",
        workspace_arguments | {"a": selector_a, "b": selector_b, "cohort": cohort},
    )


def _poll_task(worker: WorkerClient, task: str, progress_text: str, arguments: dict[str, Any]) -> Any:
    submit_task = partial(worker.submit_task, task, **arguments)
    job = submit_task()
    if not job.finished_event.wait(_SYNCHRONOUS_WAIT_SECONDS):
        _show_progress(submit_task, progress_text)
        return None
    if job.error:
        with st.container(border=True):
            st.text(parse_server_options().redact_workspace_path(job.error))
            st.button("Try again", key=f"again-{job.key}", on_click=worker.evict_reply, args=[job])
    return job.result


@st.fragment(run_every=0.5)
def _show_progress(submit_task: Callable[[], WorkerJob], progress_text: str) -> None:
    job = submit_task()
    if job.finished_event.is_set():
        st.rerun()
    st.progress(
        job.progress_fraction, f"{job.step}…" if job.progress_fraction or job.step == QUEUED_STEP else progress_text
    )
