"""The queue, cache and lifecycle of a worker process, with tasks that need no model."""

import os
import subprocess
import sys
import time

import pytest

from dashboards.workers import job_queue
from dashboards.workers.job_queue import WorkerClient

TASKS_MODULE_SOURCE = """
import os, time
from pathlib import Path
from dashboards.workers.protocol import serve_requests
from sae.errors import UserError

def tasks(progress):
    calls = []

    def echo(text):
        print("Libraries print.", flush=True)
        calls.append(text)
        return {"pid": os.getpid(), "calls": calls}

    def until(path):
        with progress.task("Holding", 4) as report:
            while not Path(path).exists():
                report(1)
                time.sleep(0.01)

    def refuse():
        raise UserError("Give another picture.")

    return {"echo": echo, "until": until, "refuse": refuse, "break": lambda: 1 / 0, "die": lambda: os._exit(9)}

serve_requests(tasks)
"""


@pytest.fixture
def worker(tmp_path, monkeypatch):
    (tmp_path / "plain_tasks.py").write_text(TASKS_MODULE_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(job_queue, "IDLE_TIMEOUT_SECONDS", 600)
    client = WorkerClient("plain_tasks")
    yield client
    client.close()


def wait_for_job(job):
    assert job.finished_event.wait(60)
    return job


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def submit_blocking_job(worker, path):
    job = worker.submit_task("until", path=str(path))
    wait_until(lambda: (job.step, job.progress_fraction) == ("Holding", 0.25))
    return job


def test_worker_survives_task_errors_and_caches_replies(worker):
    first_job = wait_for_job(worker.submit_task("echo", text="a"))
    assert wait_for_job(worker.submit_task("refuse")).error == "Give another picture."
    assert wait_for_job(worker.submit_task("break")).error == "ZeroDivisionError: division by zero"
    assert "unexpected keyword" in wait_for_job(worker.submit_task("echo", wrong=1)).error
    assert worker.submit_task("echo", text="a") is first_job
    assert wait_for_job(worker.submit_task("echo", text="b")).result == {
        "pid": first_job.result["pid"],
        "calls": ["a", "b"],
    }


def test_worker_exit_fails_job_and_restarts_process(worker):
    pid = wait_for_job(worker.submit_task("echo", text="a")).result["pid"]
    assert "stopped" in wait_for_job(worker.submit_task("die")).error
    assert wait_for_job(worker.submit_task("echo", text="b")).result["pid"] != pid


def test_queue_is_bounded_and_runs_newest_job_first(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(job_queue, "MAX_QUEUED_JOBS", 2)
    blocking_job = submit_blocking_job(worker, tmp_path / "go")
    dropped_job, older_job, _ = (worker.submit_task("echo", text=text) for text in "abc")
    assert not blocking_job.finished_event.is_set()
    (tmp_path / "go").touch()
    assert wait_for_job(older_job).result["calls"] == ["c", "b"] and not dropped_job.finished_event.is_set()


def test_unpolled_jobs_are_cancelled(worker, tmp_path):
    blocking_job = submit_blocking_job(worker, tmp_path / "never")
    worker.submit_task("echo", text="left").last_poll_time -= 1000
    polled_job = worker.submit_task("echo", text="wanted")
    blocking_job.last_poll_time -= 1000
    assert wait_for_job(polled_job).result["calls"] == ["wanted"]
    assert wait_for_job(worker.submit_task("echo", text="next")).result["calls"] == ["wanted", "next"]
    assert not blocking_job.finished_event.is_set()


@pytest.mark.parametrize(("limit", "value"), [("MAX_CACHED_REPLIES", 1), ("MAX_CACHED_REPLY_BYTES", 60)])
def test_reply_cache_is_bounded(worker, monkeypatch, limit, value):
    monkeypatch.setattr(job_queue, limit, value)
    replies = [wait_for_job(worker.submit_task("echo", text=text)) for text in "aba"]
    assert replies[-1].result["calls"] == ["a", "b", "a"]


def test_busy_worker_exits_when_server_is_killed(worker, tmp_path):
    script = (
        "import time; from dashboards.workers.job_queue import WorkerClient\n"
        f"job = WorkerClient('plain_tasks').submit_task('until', path={str(tmp_path / 'never')!r})\n"
        "while job.step != 'Holding': time.sleep(0.01)\n"
        "print('busy', flush=True); time.sleep(600)"
    )
    server = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert server.stdout.readline() == "busy\n"
    server.kill()
    # The worker inherits the server's stderr, so this returns only after the worker exits too.
    server.communicate(timeout=60)
