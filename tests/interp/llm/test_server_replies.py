"""Validation of base URLs, and handling of non-standard replies from proxies and routers."""

import json
import time
from email.utils import formatdate

import pytest

from interp import Workspace
from interp.pipeline.run import create_taxonomy_context
from interp.settings import apply_overrides, get_preset
from sae.errors import LouvreError
from tests.support.mock_llm_server import RawResponse, make_label_reply


def make_completion(content, finish_reason="stop"):
    return RawResponse(
        {"choices": [{"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}]}
    )


@pytest.mark.parametrize(
    ("provider", "reply"),
    [
        ("openai", RawResponse({"error": {"code": 502, "message": "The provider failed."}})),
        ("openai", RawResponse({"choices": [None]})),
        ("openai", make_completion("{", "error")),
        ("gemini", RawResponse({"error": {"message": "Busy.", "details": None}}, 503)),
        ("gemini", RawResponse({"error": {"message": {"text": "Busy."}, "details": "Try later."}}, 503)),
        ("gemini", RawResponse({"error": {"message": "Cancelled."}}, 499)),
    ],
)
def test_nonstandard_transient_error_is_retried(workspace_copy, server, provider, reply):
    server.fault = lambda call: reply if len(server.calls) == 1 else None
    assert workspace_copy.label(2, **server.get_api_options(provider), yes=True).details["statuses"] == {"ok": 2}


def test_reply_with_multipart_content_is_parsed(workspace_copy, server):
    thinking_part = {"type": "thinking", "thinking": [{"type": "text", "text": "{Hm.}"}]}
    server.fault = lambda call: make_completion(
        [thinking_part, {"type": "text", "text": json.dumps(make_label_reply(call))}]
    )
    assert workspace_copy.label(1, **server.get_api_options("openai"), yes=True).details["statuses"] == {"ok": 1}


def test_label_with_non_chat_server_sends_only_one_concept(workspace_copy, server):
    server.fault = lambda call: RawResponse({"status": "up"})
    with pytest.raises(LouvreError, match="no chat completion"):
        workspace_copy.label(**server.get_api_options("openai"), yes=True)
    assert len({call.concept for call in server.calls}) == 1


def test_retry_after_header_with_date_is_parsed(workspace_copy, server):
    server.fault = lambda call: RawResponse({}, 429, {"retry_after": formatdate(time.time() + 7200, usegmt=True)})
    assert (
        workspace_copy.label(2, **server.get_api_options("openai"), yes=True).state == "stopped"
        and len(server.calls) == 1
    )


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://127.0.0.1/v1?key=hush", "OPENAI_API_KEY"),
        ("http://me:hush@127.0.0.1/v1", "OPENAI_API_KEY"),
        ("localhost:8000", "such as http://"),
        ("http://127.0.0.1:port", "Port"),
        ("http://[::1", "IPv6"),
    ],
)
def test_base_url_with_credentials_or_invalid_syntax_exits_2(workspace_copy, louvre, url, cause):
    flags = ["--provider", "openai", "--model", "m", "--base-url", url, "--price", "0,0", "--dry-run"]
    exit_code, stdout, stderr = louvre("label", "-w", workspace_copy.path, *flags)
    assert exit_code == 2 and "base_url" in stderr and cause in stderr and "hush" not in stdout + stderr


def test_override_of_base_url_resets_price():
    free_server_settings = {"provider": "openai", "model": "m", "base_url": "http://127.0.0.1:1", "price": (0, 0)}
    settings = apply_overrides(get_preset("local"), {"label": free_server_settings})
    assert apply_overrides(settings, {"label": {"base_url": "http://127.0.0.1:2"}}).label.price is None


def test_taxonomy_context_inherits_label_base_url(tmp_path):
    context = Workspace(tmp_path, preset="paper", label={"base_url": "http://127.0.0.1:1"})._create_context()
    assert create_taxonomy_context(context).settings.taxonomy.base_url == "http://127.0.0.1:1"


def test_dry_run_with_invalid_top_exits_2(workspace_copy, louvre):
    exit_code, _, stderr = louvre("run", "-w", workspace_copy.path, "--top", "some", "--dry-run")
    assert exit_code == 2 and "--top takes a count" in stderr
