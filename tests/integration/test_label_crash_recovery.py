"""The hosted `label` command with a 20% fault rate and repeated SIGKILL."""

import multiprocessing
import os
import random
import signal
import sys
from collections import Counter
from types import ModuleType

import pytest

from interp import Workspace
from tests.support.mock_llm_server import UNBILLED_FAULTS

CONCURRENCY = 4
STATUS_BY_FAULT = {"blocked": "blocked", "cut": "truncated", "prose": "malformed", "wrong id": "malformed", None: "ok"}


@pytest.mark.parametrize(("provider", "batch"), [("gemini", False), ("openai", False), ("gemini", True)])
def test_label_with_faults_and_kills_repeats_only_calls_in_flight(workspace_copy, server, monkeypatch, provider, batch):
    # A child process imports `__main__` again, which a dashboard test may have replaced with its page.
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    rng = random.Random(provider)
    faults = ["500", "missing"] if batch else ["minute", "500", "503", "hang up"]
    faults += ["blocked", "cut", "prose", "wrong id"]
    options = server.get_api_options(provider) | {"max_cost": 9, "concurrency": CONCURRENCY, "batch": batch}
    # Children of a process that has imported the clients start in milliseconds.
    process_context = multiprocessing.get_context("forkserver")
    process_context.set_forkserver_preload(["interp.autointerp.labelling", "interp.llm.gemini", "interp.llm.openai"])
    process, calls_until_kill, kill_times = None, 0, []

    def inject_fault(call):
        nonlocal calls_until_kill
        if (calls_until_kill := calls_until_kill - 1) == 0:
            os.kill(process.pid, signal.SIGKILL)
            kill_times.append(call.time)
        return rng.choice(faults) if rng.random() < 0.2 else None

    server.fault, server.latency = inject_fault, 0.02
    script = (
        "import os, interp, interp.llm.retry_and_rate_limit as rate_limit, interp.llm.batch_api as batch_api\n"
        "rate_limit.INITIAL_BACKOFF_SECONDS, batch_api.INITIAL_POLL_SECONDS = 0.005, 0.01\n"
        "batch_api.MAX_BATCH_BYTES = 1_000_000\n"
        f"os.environ.update({ {name: os.environ[name] for name in ('GEMINI_API_KEY', 'OPENAI_API_KEY')} })\n"
        f"interp.Workspace({str(workspace_copy.path)!r}).label('all', **{options})"
    )
    for _ in range(4):
        process, calls_until_kill = process_context.Process(target=exec, args=(script, {})), rng.randint(2, 7)
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        server.drain_connections()
    while "failed" in Workspace(workspace_copy.path).label("all", **options).details["statuses"]:
        pass

    answered_calls = [call for call in server.calls if call.fault not in (*UNBILLED_FAULTS, "hang up", "missing")]
    expected_statuses = {call.concept: STATUS_BY_FAULT[call.fault] for call in answered_calls}
    calls, concepts = workspace_copy.calls(), workspace_copy.read().concepts
    final_calls = calls[calls.status != "failed"]
    assert (
        final_calls.subject.is_unique
        and dict(zip(map(int, final_calls.subject), final_calls.status, strict=True)) == expected_statuses
    )
    assert (
        expected_statuses.keys() == set(concepts.concept[concepts.n_images >= 3])
        and len(set(expected_statuses.values())) > 1
    )
    labelled_concepts = concepts[concepts.label_source.str.startswith(provider)]
    assert set(labelled_concepts.concept) == {
        concept for concept, status in expected_statuses.items() if status == "ok"
    }
    # Each repeated call was logged as in flight at a kill. Batches persist on the server and are never repeated.
    repeats = Counter(call.concept for call in answered_calls) - Counter(expected_statuses.keys())
    in_flight = Counter(map(int, calls.subject[calls.reason.str.contains("killed")]))
    assert repeats <= in_flight and in_flight.total() <= (1 if batch else CONCURRENCY) * len(kill_times)
    assert calls.cost.sum() >= server.bill - 1e-9 or batch
