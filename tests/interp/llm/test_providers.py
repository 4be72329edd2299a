"""The documented and reported behaviour of Gemini, OpenAI, OpenRouter and self-hosted servers."""

import threading

import pytest

from interp import Workspace
from interp.settings import get_preset
from sae.errors import UserError
from tests.support.mock_llm_server import (
    BILLING_RESPONSES,
    COST_PER_CALL,
    LLAMA_CPP_NO_VISION_RESPONSE,
    OPENROUTER_MODERATION_RESPONSE,
    OPENROUTER_RATE_LIMIT_RESPONSE,
    RawResponse,
    make_error_response,
    make_gemini_finish_response,
    make_label_reply,
)


@pytest.fixture
def label_concepts(workspace_copy, server):
    return lambda provider, top=3, **options: workspace_copy.label(
        top, **server.get_api_options(provider) | {"yes": True, "concurrency": 1} | options
    )


@pytest.mark.parametrize(("provider", "response"), BILLING_RESPONSES)
def test_billing_error_stops_job_without_retries(server, label_concepts, provider, response):
    server.fault = lambda call: response if server.calls else None
    outcome = label_concepts(provider)
    assert outcome.state == "stopped" and "quota" in outcome.message and len(server.calls) == 2


@pytest.mark.parametrize(
    "response", [OPENROUTER_MODERATION_RESPONSE, RawResponse(make_error_response(403, "Input was flagged.").body)]
)
def test_moderated_image_blocks_only_its_concept(server, label_concepts, ranked_concepts, response):
    server.fault = lambda call: response if call.concept == ranked_concepts[0] else None
    assert label_concepts("openai").details["statuses"] == {"blocked": 1, "ok": 2}


@pytest.mark.parametrize("response", [make_error_response(403, "No model access."), LLAMA_CPP_NO_VISION_RESPONSE])
def test_unusable_model_fails_after_one_call(server, label_concepts, response):
    server.fault = lambda call: response
    with pytest.raises(UserError, match=response.body["error"]["message"][:15]):
        label_concepts("openai")
    assert len(server.calls) == 1


def test_error_under_http_200_is_retried_and_not_billed(workspace_copy, server, label_concepts):
    server.fault = lambda call: OPENROUTER_RATE_LIMIT_RESPONSE if len(server.calls) % 2 else None
    assert label_concepts("openai").details["cost"] == pytest.approx(3 * COST_PER_CALL)
    assert set(workspace_copy.calls().reason) == {"stop", "HTTP 429: Rate limited upstream"}


def test_disabled_gemini_account_ends_job_and_blocks_no_concept(server, label_concepts):
    server.fault = lambda call: make_gemini_finish_response("PUP_LIMITED_DISABLED")
    with pytest.raises(UserError, match="account is limited"):
        label_concepts("gemini")
    server.fault = lambda call: None
    assert label_concepts("gemini").details["statuses"] == {"ok": 3} and len(server.calls) == 4


def test_unexplained_gemini_finish_reason_is_resent_with_retry(server, label_concepts):
    server.fault = lambda call: None if server.calls else make_gemini_finish_response("OTHER")
    assert label_concepts("gemini").details["statuses"] == {"malformed": 1, "ok": 2}
    assert label_concepts("gemini", retry=True).details["statuses"] == {"ok": 1}


def test_gemini_receives_thinking_level_and_valid_deadline(server, label_concepts):
    assert label_concepts("gemini", 1, reasoning_effort="low", timeout=9).state == "done"
    assert list(server.calls[0].body["generationConfig"]["thinkingConfig"].values()) == ["LOW"]


@pytest.mark.parametrize(
    ("provider", "model", "expected_tokens"),
    [("gemini", "gemini-flash-latest", 1080), ("openai", "openai/gpt-5-mini", 1080), ("openai", "gpt-4o", 80)],
)
def test_estimate_for_unlisted_model_includes_thinking(label_concepts, provider, model, expected_tokens):
    outcome = label_concepts(provider, 1, model=model, price=(1, 1), dry_run=True)
    assert outcome.details["output_tokens"] == expected_tokens


def test_batch_estimate_reports_rounds_under_queue_limit(sample_directory, tmp_path):
    workspace = Workspace(tmp_path / "w", preset="paper", label={"batch": True})
    assert "at least 4 rounds" in str(workspace.run(sample_directory, top="all", dry_run=True))


@pytest.mark.parametrize("field_name", ["reasoning_content", "reasoning"])
def test_reply_in_reasoning_field_is_parsed(server, label_concepts, field_name):
    server.content_field = field_name
    assert label_concepts("openai", 1).details["statuses"] == {"ok": 1}


def test_rejected_parameters_are_replaced_or_omitted(server, label_concepts):
    server.unsupported_parameters = {
        "max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        "temperature": "Unsupported value: 'temperature' does not support 0 with this model.",
        "reasoning_effort": "Invalid 'reasoning_effort' value: 'none'.",
    }
    assert label_concepts("openai", price=(0, 0)).details["statuses"] == {"ok": 3}
    assert server.calls[-1].body.keys() == {"model", "messages", "response_format", "max_completion_tokens"}
    json_schema = server.calls[-1].body["response_format"]["json_schema"]
    assert json_schema["strict"] is True and json_schema["schema"]["additionalProperties"] is False


@pytest.mark.parametrize(("price", "expected_timeout", "expected_effort"), [((0, 0), 360, "none"), ((1, 1), 120, None)])
def test_only_self_hosted_server_gets_queue_timeout_and_no_thinking(
    server, label_concepts, ranked_concepts, price, expected_timeout, expected_effort
):
    barrier = threading.Barrier(3, timeout=60)  # After the probe, replies block until three calls are waiting.
    server.answer = lambda call: (call.concept == ranked_concepts[0] or barrier.wait(), make_label_reply(call))[1]
    label_concepts("openai", 4, price=price, concurrency=3)
    assert max(float(call.headers["x-stainless-read-timeout"]) for call in server.calls) == expected_timeout
    assert {call.body.get("reasoning_effort") for call in server.calls} == {expected_effort}


def test_retry_does_not_repeat_greedy_decoding(server, label_concepts):
    server.fault = lambda call: "cut" if call.body["temperature"] == 0 else None
    assert label_concepts("openai", 1).details["statuses"] == {"truncated": 1}
    assert label_concepts("openai", 1, retry=True).details["statuses"] == {"ok": 1}


def test_unset_hosted_settings_are_not_stored():
    assert get_preset("local").hosted.model_dump().keys().isdisjoint({"reasoning_effort", "context_tokens"})
