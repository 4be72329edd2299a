"""The worker side of the protocol: one line of JSON for each request, progress report and reply."""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, TextIO

from interp.progress import Progress
from sae.errors import LouvreError


class _TaskCancelledError(BaseException):
    """Derives from `BaseException`, so that no task catches it as its own failure."""


class WorkerProgress(Progress):
    """Sends the current task's progress to the server, and checks for cancellation at each report."""

    def __init__(self, reply_stream: TextIO) -> None:
        self._reply_stream = reply_stream
        self.cancel_event = Event()

    def send_message(self, **message: Any) -> None:
        self._reply_stream.write(json.dumps(message) + "\n")
        self._reply_stream.flush()

    @contextmanager
    def task(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        def report_progress(completed_count: int) -> None:
            if self.cancel_event.is_set():
                raise _TaskCancelledError
            self.send_message(step=name, share=min(1, completed_count / max(total, 1)))

        report_progress(0)
        yield report_progress


def serve_requests(create_tasks: Callable[[Progress], Mapping[str, Callable[..., Any]]]) -> None:
    """Run the tasks from `create_tasks` for requests on stdin, which closes however the server exits."""
    # Redirect stdout to stderr, so that library output cannot corrupt the replies.
    reporter = WorkerProgress(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    requests: SimpleQueue[tuple[dict[str, Any], Event]] = SimpleQueue()
    Thread(target=_read_requests, args=[requests], daemon=True).start()
    tasks = create_tasks(reporter)
    while True:
        request, reporter.cancel_event = requests.get()
        try:
            reporter.send_message(result=tasks[request["task"]](**request["arguments"]))
        except _TaskCancelledError:
            reporter.send_message(cancelled=True)
        except LouvreError as error:
            reporter.send_message(error=str(error))
        except Exception as error:  # A failed request must not end the process and unload the model.
            traceback.print_exc()
            reporter.send_message(error=f"{type(error).__name__}: {error}".splitlines()[0])


def _read_requests(requests: SimpleQueue[tuple[dict[str, Any], Event]]) -> None:
    cancel_event = Event()
    try:
        for message in map(json.loads, sys.stdin):
            if "cancel" in message:
                cancel_event.set()
            else:
                requests.put((message, cancel_event := Event()))
    finally:
        os._exit(0)  # Exit immediately, even during a task: no task writes files.
