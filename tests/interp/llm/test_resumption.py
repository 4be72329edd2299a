"""Resuming a hosted job: no request is paid for twice, and no failing request blocks the others."""

import signal
import threading

import pytest
from PIL import Image

from interp.progress import Progress
from interp.workspace.atomic_files import write_file_atomically
from sae.errors import UserError
from tests.support.mock_llm_server import MOCK_MODEL, make_label_reply


@pytest.fixture
def label_runner(workspace_copy, server):
    return lambda top, **overrides: workspace_copy.label(
        top, **server.get_api_options("gemini") | {"yes": True, "concurrency": 1} | overrides
    )


def get_requested_concepts(server):
    return [call.concept for call in server.calls]


def test_redo_with_failed_request_resumes_on_rerun(server, label_runner, ranked_concepts):
    label_runner(4)
    server.fault = lambda call: "400" if call.concept == ranked_concepts[2] else None
    assert "the same flags asks again" in label_runner(4, redo=True).message
    server.fault, server.calls = lambda call: None, []
    assert "Reused 3 results" in label_runner(4, redo=True).message and get_requested_concepts(server) == [
        ranked_concepts[2]
    ]
    assert label_runner(4, redo=True).details["cost"] > 0


def test_redo_resumes_after_prototypes_are_rerendered(workspace_copy, server, label_runner, ranked_concepts):
    server.fault = lambda call: "daily" if len(server.calls) == 2 else None
    label_runner(4, redo=True)
    prototype_path = workspace_copy._create_context().get_dictionary_store().get_prototype_path(ranked_concepts[0])
    with write_file_atomically(prototype_path) as temporary_path:
        Image.new("RGB", (8, 8)).save(temporary_path, "WEBP")
    label_runner(4, redo=True)
    assert get_requested_concepts(server)[3:] == ranked_concepts[2:4]


def test_retry_resends_truncated_request_for_labelled_concept(server, label_runner, ranked_concepts):
    label_runner(3)
    server.fault = lambda call: "cut" if call.concept == ranked_concepts[1] else None
    assert "--retry pays again for 1" in label_runner(3, redo=True).message
    server.fault, server.calls = lambda call: None, []
    assert "--retry" not in label_runner(3, retry=True).message and get_requested_concepts(server) == [
        ranked_concepts[1]
    ]


def test_rerun_continues_past_permanently_rejected_first_concept(server, label_runner, ranked_concepts):
    server.fault = lambda call: "400" if call.concept == ranked_concepts[0] else None
    with pytest.raises(UserError, match="refused the request"):
        label_runner(4)
    assert label_runner(4).details["statuses"] == {"failed": 1, "ok": 3}


def test_rerun_with_all_requests_rejected_stops_after_probes(server, label_runner):
    server.fault = lambda call: "400"
    for _ in range(2):
        with pytest.raises(UserError, match="refused the request"):
            label_runner(20)
    assert len(server.calls) == 3


def test_resumed_job_with_repeated_failures_completes(server, label_runner, ranked_concepts, monkeypatch):
    monkeypatch.setattr("interp.llm.request_runner._MAX_CONSECUTIVE_FAILURES", 3)
    server.fault = lambda call: "400" if call.concept in ranked_concepts[1:8:2] else None
    label_runner(8)
    outcome = label_runner(14)
    assert outcome.state == "done" and outcome.details["statuses"] == {"failed": 4, "ok": 6}


def test_sigint_during_probe_logs_its_result(workspace_copy, server, label_runner):
    def send_sigint(call):
        if not server.calls:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    server.fault, server.latency = send_sigint, 0.2
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell job ignores it.
    with pytest.raises(KeyboardInterrupt):
        label_runner(1)
    signal.signal(signal.SIGINT, previous_handler)
    assert workspace_copy.calls().status.tolist() == ["ok"]
    assert label_runner(1).details["labelled"] == 1 and len(server.calls) == 1


def test_label_with_equivalent_model_name_reuses_results(server, label_runner):
    label_runner(2)
    label_runner(2, model=f"models/{MOCK_MODEL}")
    assert len(server.calls) == 2


def test_repeated_sigint_logs_calls_in_flight(workspace_copy, server, label_runner, monkeypatch):
    second_interrupt_event = threading.Event()
    monkeypatch.setattr(Progress, "say", lambda self, text: "Still waiting" in text and second_interrupt_event.set())

    def interrupt_before_reply(call):
        for _ in range(10):
            if len(server.calls) != 2 or second_interrupt_event.wait(0.2):
                break
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return make_label_reply(call)

    server.answer = interrupt_before_reply
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        label_runner(4)
    signal.signal(signal.SIGINT, previous_handler)
    assert second_interrupt_event.is_set() and workspace_copy.calls().status.tolist() == ["ok", "ok"]
    assert label_runner(4).state == "done" and len(server.calls) == 4
