"""Labelling through Gemini's Batch API, with the real client against a loopback server."""

import gc
from collections import Counter

import pytest
from PIL.WebPImagePlugin import WebPImageFile

from interp.llm.gemini import GeminiClient
from sae.errors import UserError
from tests.support.mock_llm_server import COST_PER_CALL


@pytest.fixture
def label_runner(workspace_copy, server, monkeypatch):
    monkeypatch.setattr("interp.llm.batch_api.MAX_BATCH_BYTES", 1_500_000)
    return lambda top=20, **options: workspace_copy.label(
        top, **{"batch": True, "yes": True} | server.get_api_options("gemini") | options
    )


def read_gemini_labels(workspace):
    concepts = workspace.read().concepts
    return concepts[concepts.label_source.str.startswith("gemini")].set_index("concept").label.to_dict()


def list_repeated_concepts(server):
    return sorted(
        concept for concept, call_count in Counter(call.concept for call in server.calls).items() if call_count > 1
    )


@pytest.mark.parametrize("inline", [False, True])
def test_batches_are_split_by_size_matched_by_key_and_half_price(
    workspace_copy, server, label_runner, ranked_concepts, inline
):
    server.inline = inline
    outcome = label_runner()
    assert read_gemini_labels(workspace_copy) == {concept: f"look {concept}" for concept in ranked_concepts[:20]}
    assert len(server.batches) > 2 and sum(batch["size"] for batch in server.batches) == 19
    assert (
        outcome.details["cost"] == pytest.approx(COST_PER_CALL + 19 * COST_PER_CALL / 2) == pytest.approx(server.bill)
    )
    assert not server.files


def test_batch_with_unusable_lines_stores_no_label_for_them(workspace_copy, server, label_runner, ranked_concepts):
    faults = dict(zip(ranked_concepts[3:8], ["missing", "500", "blocked", "cut", "wrong id"], strict=True))
    server.fault = lambda call: faults.get(call.concept)
    assert label_runner().details["statuses"] == {"ok": 15, "failed": 2, "blocked": 1, "truncated": 1, "malformed": 1}
    assert not read_gemini_labels(workspace_copy).keys() & faults.keys()
    server.fault = lambda call: None
    label_runner()
    assert list_repeated_concepts(server) == sorted(ranked_concepts[3:5])


def test_expired_batch_costs_nothing_and_is_resubmitted(workspace_copy, server, label_runner):
    server.batch_state = lambda batch: "EXPIRED" if batch["name"] == "batches/b0" else "SUCCEEDED"
    outcome = label_runner()
    batch_size = server.batches[0]["size"]
    assert outcome.details["statuses"]["failed"] == batch_size
    assert outcome.details["cost"] == pytest.approx(COST_PER_CALL + (19 - batch_size) * COST_PER_CALL / 2)
    label_runner()
    assert len(read_gemini_labels(workspace_copy)) == 20 and len(list_repeated_concepts(server)) == batch_size


def test_running_batch_is_collected_after_flags_and_prototypes_change(workspace_copy, server, label_runner):
    server.batch_state = lambda batch: "RUNNING"
    assert label_runner(wait=False).state == "stopped" and len(read_gemini_labels(workspace_copy)) == 1
    assert label_runner(wait=False, dry_run=True).details["requests"] == 0
    workspace_copy.render(9)
    poll_states = iter(["PENDING", "RUNNING"])
    server.batch_state = lambda batch: next(poll_states, "SUCCEEDED")
    assert label_runner(5, batch=False, yes=False).state == "done"
    assert len(read_gemini_labels(workspace_copy)) == 20 and not list_repeated_concepts(server)


@pytest.mark.parametrize("was_created", [True, False])
def test_crash_during_batch_creation_submits_batch_once(workspace_copy, server, label_runner, monkeypatch, was_created):
    original_create = GeminiClient.create_batch

    def create_then_interrupt(client, file, title):
        if len(server.batches) < 2:
            return original_create(client, file, title)
        if was_created:
            original_create(client, file, title)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GeminiClient, "create_batch", create_then_interrupt)
        label_runner()
    label_runner()
    assert len(read_gemini_labels(workspace_copy)) == 20 and not list_repeated_concepts(server)


def test_unconfirmed_batch_requires_confirmation_before_resending(server, label_runner, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(GeminiClient, "create_batch", lambda *_: 1 / 0)
        label_runner(3)
    with pytest.raises(UserError, match="Nothing was spent"):
        label_runner(3, batch=False, yes=False)
    assert len(server.calls) == 1


def test_batch_created_despite_error_is_not_resubmitted(workspace_copy, server, label_runner):
    server.batch_fault = lambda: "lost"
    assert (
        label_runner().state == "done"
        and len(read_gemini_labels(workspace_copy)) == 20
        and not list_repeated_concepts(server)
    )


def test_batch_with_full_server_queue_waits_for_running_batches(workspace_copy, server, label_runner):
    polled_names = set()
    server.delay = 0
    server.batch_state = lambda batch: (
        "SUCCEEDED" if batch["name"] in polled_names else polled_names.add(batch["name"]) or "RUNNING"
    )
    server.batch_fault = lambda: "minute" if len(server.files) > 1 else None
    assert (
        label_runner().state == "done"
        and len(read_gemini_labels(workspace_copy)) == 20
        and not list_repeated_concepts(server)
    )


def test_max_cost_counts_running_batches_of_earlier_commands(server, label_runner):
    server.batch_state = lambda batch: "RUNNING"
    label_runner("all", max_cost=0.02, wait=False)
    sent_count = len(server.calls)
    assert 4 <= sent_count <= 7
    label_runner("all", max_cost=0.02, wait=False)
    assert len(server.calls) == sent_count
    server.batch_state = lambda batch: "SUCCEEDED"
    outcome = label_runner("all", max_cost=0.008)
    assert outcome.state == "stopped" and len(server.calls) > sent_count and server.bill - COST_PER_CALL <= 0.008


def test_unreachable_batch_is_abandoned_only_with_retry(workspace_copy, server, label_runner):
    server.batch_state = lambda batch: "RUNNING"
    label_runner(4, wait=False)
    server.batches.clear()
    assert "the key that submitted it" in label_runner(4).message and len(server.calls) == 4
    assert label_runner(4, retry=True).details["statuses"] == {"failed": 3}


def test_batch_is_not_submitted_before_usable_probe(server, label_runner, monkeypatch):
    monkeypatch.setattr("interp.llm.request_runner._MAX_CONSECUTIVE_FAILURES", 3)
    server.fault = lambda call: "cut"
    assert label_runner().state == "stopped" and len(server.calls) == 3 and not server.batches


def test_running_batch_is_collected_after_prototype_is_flagged(workspace_copy, server, label_runner):
    server.batch_state = lambda batch: "RUNNING"
    label_runner(4, wait=False)
    table = workspace_copy._create_context().get_dictionary_store().prototypes
    table.write(table.read().assign(flag="blank"))
    server.batch_state = lambda batch: "SUCCEEDED"
    assert (
        label_runner(4).state == "done"
        and len(read_gemini_labels(workspace_copy)) == 4
        and not list_repeated_concepts(server)
    )


def test_label_with_other_prompt_warns_about_running_batches(workspace_copy, server, label_runner, louvre, tmp_path):
    server.batch_state = lambda batch: "RUNNING"
    label_runner(4, wait=False)
    (tmp_path / "p.txt").write_text("Name it.")
    stderr = louvre(
        "label", "-w", workspace_copy.path, *server.get_cli_flags("gemini"), "--prompt", tmp_path / "p.txt", "--dry-run"
    )[2]
    assert "Batches hold 3 requests" in stderr


def test_no_wait_without_batch_raises(server, label_runner):
    with pytest.raises(UserError, match="Add --batch"):
        label_runner(batch=False, wait=False)
    assert not server.calls


def test_queued_requests_hold_no_decoded_images(server, label_runner):
    image_counts = []

    def record_image_count(batch):
        gc.collect()
        image_counts.append(sum(type(item) is WebPImageFile for item in gc.get_objects()))
        return "SUCCEEDED"

    record_image_count(None)
    server.batch_state = record_image_count
    label_runner(8)
    assert image_counts[-1] == image_counts[0]


def test_batch_request_uses_openapi_schema(server, label_runner):
    label_runner(2)
    schema = server.calls[1].body["generationConfig"]["responseSchema"]
    assert schema["type"] == "OBJECT" and schema["propertyOrdering"] == schema["required"]
    assert schema["properties"]["kind"]["enum"] == ["aesthetic", "subject", "unclear"]


def test_failed_batch_stops_job_with_its_cause(workspace_copy, server, label_runner):
    server.batch_state = lambda batch: "FAILED"
    outcome = label_runner(3)
    assert outcome.state == "stopped" and "failed: The input file is invalid." in outcome.message
    assert workspace_copy.calls().reason.tolist()[1:] == ["the batch failed: The input file is invalid"] * 2


def test_unusable_pilot_batch_stops_job_until_one_is_usable(server, label_runner, monkeypatch):
    monkeypatch.setattr("interp.llm.batch_api.MAX_BATCH_BYTES", 10**8)
    monkeypatch.setattr("interp.llm.batch_api.PILOT_BATCH_SIZE", 3)
    monkeypatch.setattr("interp.llm.batch_api._MAX_REQUESTS_WITHOUT_PILOT", 5)
    server.fault = lambda call: "prose" if call.batch else None
    outcome = label_runner(12)
    assert outcome.state == "stopped" and "only 0 of 3" in outcome.message and len(server.calls) == 4
    server.fault = lambda call: None
    assert label_runner(12, retry=True).state == "done" and label_runner(20).state == "done"
    assert [batch["size"] for batch in server.batches] == [3, 3, 7, 7]
