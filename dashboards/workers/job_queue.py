"""The server side of a worker process: a queue of requests and a cache of replies."""

import hashlib
import json
import subprocess
import sys
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Condition, Event, Thread
from time import monotonic
from typing import Any

QUEUED_STEP = "Waiting for its turn"
MAX_QUEUED_JOBS = 16
MAX_CACHED_REPLIES = 512
MAX_CACHED_REPLY_BYTES = 64 * 2**20
IDLE_TIMEOUT_SECONDS = 3.0
"""Pages poll twice a second. A job that is not polled for this long is abandoned."""


@dataclass(eq=False)
class WorkerJob:
    key: str
    request: str
    step: str = QUEUED_STEP
    progress_fraction: float = 0.0
    result: Any = None
    error: str | None = None
    finished_event: Event = field(default_factory=Event)
    last_poll_time: float = field(default_factory=monotonic)
    reply_size: int = 0


class WorkerClient:
    """Starts `python -m module` on first use, and restarts it if it exits. `submit_task` is thread-safe."""

    def __init__(self, module: str) -> None:
        # -P: a directory called `dashboards` in the working directory must not shadow this package.
        self._command = [sys.executable, "-P", "-m", module]
        self._process: subprocess.Popen[str] | None = None
        self._condition = Condition()
        self._queued_jobs: dict[str, WorkerJob] = {}
        self._running_job: WorkerJob | None = None
        self._finished_jobs: OrderedDict[str, WorkerJob] = OrderedDict()
        self._is_closed = False
        Thread(target=self._process_jobs, daemon=True).start()

    def submit_task(self, task: str, /, **arguments: Any) -> WorkerJob:
        """Return the job for `task` and `arguments` without blocking. Equal requests share one job."""
        request = json.dumps({"task": task, "arguments": arguments}, sort_keys=True)
        key = hashlib.sha256(request.encode()).hexdigest()
        with self._condition:
            if key in self._finished_jobs:
                self._finished_jobs.move_to_end(key)
                return self._finished_jobs[key]
            if self._running_job and self._running_job.key == key:
                job = self._running_job
            else:
                job = self._queued_jobs.setdefault(key, WorkerJob(key, request))
                if len(self._queued_jobs) > MAX_QUEUED_JOBS:
                    del self._queued_jobs[next(iter(self._queued_jobs))]  # A page that still polls will resubmit it.
                self._condition.notify()
            job.last_poll_time = monotonic()
            return job

    def evict_reply(self, job: WorkerJob) -> None:
        """Remove the cached reply of `job`, so that the next submission reruns it."""
        with self._condition:
            self._finished_jobs.pop(job.key, None)

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()
            if self._process:
                self._process.kill()

    def _process_jobs(self) -> None:
        while job := self._take_next_job():
            reply = self._run_job(job)
            with self._condition:
                self._running_job = None
                if "cancelled" in reply:
                    continue
                job.request, job.result, job.error = "", reply.get("result"), reply.get("error")
                self._finished_jobs[job.key] = job
                while len(self._finished_jobs) > 1 and self._is_cache_over_limit():
                    self._finished_jobs.popitem(last=False)
                job.finished_event.set()
        self._stop_process()

    def _is_cache_over_limit(self) -> bool:
        return (
            len(self._finished_jobs) > MAX_CACHED_REPLIES
            or sum(job.reply_size for job in self._finished_jobs.values()) > MAX_CACHED_REPLY_BYTES
        )

    def _take_next_job(self) -> WorkerJob | None:
        """Wait for and return the newest job, which a user is most likely viewing. None after `close`."""
        with self._condition:
            while not self._is_closed:
                self._queued_jobs = {key: job for key, job in self._queued_jobs.items() if _is_recently_polled(job)}
                if self._queued_jobs:
                    self._running_job = self._queued_jobs.popitem()[1]
                    return self._running_job
                self._condition.wait()
        return None

    def _run_job(self, job: WorkerJob) -> dict[str, Any]:
        job.step = ""
        with suppress(OSError, json.JSONDecodeError):  # The process exited, possibly in the middle of a line.
            process = self._ensure_process()
            assert process.stdin and process.stdout
            print(job.request, file=process.stdin, flush=True)
            for line in process.stdout:
                message: dict[str, Any] = json.loads(line)
                if "step" not in message:
                    job.reply_size = len(line)
                    return message
                job.step, job.progress_fraction = message["step"], message["share"]
                if self._queued_jobs and not _is_recently_polled(job):
                    print(json.dumps({"cancel": True}), file=process.stdin, flush=True)
        self._stop_process()
        return {"error": "The worker process stopped, perhaps for lack of memory. The next request starts another."}

    def _ensure_process(self) -> subprocess.Popen[str]:
        if self._process is None or self._process.poll() is not None:
            self._stop_process()
            # With a new session, Ctrl+C reaches only the server, and the worker exits when its stdin closes.
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
            )
        return self._process

    def _stop_process(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()


def _is_recently_polled(job: WorkerJob) -> bool:
    return monotonic() - job.last_poll_time < IDLE_TIMEOUT_SECONDS
