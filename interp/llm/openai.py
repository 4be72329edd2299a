"""The client for servers with OpenAI's chat completions API: OpenAI, vLLM, Ollama, llama.cpp, `transformers serve`."""

import base64
import os
import re
from collections.abc import Mapping
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import openai
from pydantic import BaseModel

from interp.llm.api_keys import read_api_key, redact_key
from interp.llm.http_errors import classify_http_error, classify_transport_error, parse_retry_after
from interp.llm.pricing import is_self_hosted
from interp.llm.types import CallError, ChatReply, ChatRequest, ReplyStatus, TransientError
from interp.settings import HostedSettings, ModelSettings
from sae.errors import UserError

_OPENAI_URL = "https://api.openai.com/v1"
_STATUS_BY_FINISH_REASON: dict[str, ReplyStatus] = {"length": "truncated", "content_filter": "blocked"}
_BILLING_CODE_PATTERN = re.compile(r"insufficient_quota|credit_balance_exhausted|billing_|spend_limit_exceeded")
_MODERATION_PATTERN = re.compile(r"flagged|moderation|guardrail", re.IGNORECASE)
_OPTIONAL_PARAMETER_PATTERNS = {
    "max_tokens": "max_completion_tokens|unsupported parameter.*max_tokens",
    "temperature": "temperature",
    "strict": r"\bstrict\b|additionalProperties",
    "reasoning_effort": "reasoning|think",
}
"""The parameters that a request can omit or replace, and the error messages with which servers reject them."""
_RETRY_TEMPERATURE = 0.7


def resolve_server_url(model: ModelSettings) -> str:
    """Return the base URL from `model`, OPENAI_BASE_URL or the default. "/v1" is appended to a URL without a path."""
    url = (model.base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL).rstrip("/")
    return url if urlsplit(url).path else f"{url}/v1"


class OpenAIClient:
    def __init__(self, model: ModelSettings, hosted_settings: HostedSettings) -> None:
        url, key = resolve_server_url(model), read_api_key("OPENAI_API_KEY")
        if url == _OPENAI_URL and not key:
            raise UserError("OpenAI needs a key. Set OPENAI_API_KEY, or name your own server with --base-url.")
        self._key, self._model, self._hosted_settings = key or "none", model.model, hosted_settings
        self._is_self_hosted = is_self_hosted(model)
        # OpenAI's reasoning models reject `max_tokens` and `temperature`, which most other servers need.
        self._optional_parameters = {"strict"} if url == _OPENAI_URL else {"strict", "max_tokens", "temperature"}
        if self._is_self_hosted and not hosted_settings.reasoning_effort:
            self._optional_parameters.add("reasoning_effort")
        self._active_calls: set[object] = set()
        self._client = openai.OpenAI(api_key=self._key, base_url=url, max_retries=0)

    def send_request(self, request: ChatRequest[Any], max_tokens: int) -> ChatReply:
        """Send `request`, with at most `max_tokens` output tokens. Raise `CallError` on failure.

        If the server rejects an optional parameter, which is not billed, this and all later requests omit it.
        """
        parameters = set(self._optional_parameters)
        try:
            completion = self._create_completion(request, max_tokens, parameters)
        except openai.APIStatusError as error:
            rejected_parameters = {
                name
                for name in parameters
                if re.search(_OPTIONAL_PARAMETER_PATTERNS[name], str(error.body), re.IGNORECASE)
            }
            if error.status_code in (400, 422) and rejected_parameters:
                self._optional_parameters -= rejected_parameters
                return self.send_request(request, max_tokens)
            return self._handle_error(error.status_code, error.body, error.response.headers)
        except (openai.APIError, ValueError) as error:  # ValueError: the response body is not valid JSON.
            raise classify_transport_error(error.__cause__ or error, self._key) from None
        return self._parse_completion(completion)

    def _create_completion(self, request: ChatRequest[Any], max_tokens: int, parameters: set[str]) -> Any:
        """Call the server with the optional `parameters`, and return its unvalidated response."""
        content: list[dict[str, Any]] = [{"type": "text", "text": request.prompt}]
        if request.image:
            image_base64 = base64.b64encode(request.image.render_jpeg()).decode()
            content.insert(0, {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{image_base64}"}})
        json_schema: dict[str, Any] = {"name": "reply", "schema": request.json_schema}
        if "strict" in parameters:
            schema: type[BaseModel] = request.schema
            json_schema |= {"schema": _get_strict_schema(schema), "strict": True}
        options: dict[str, Any] = {
            "messages": [{"role": "user", "content": content}],
            "response_format": {"type": "json_schema", "json_schema": json_schema},
            "max_tokens" if "max_tokens" in parameters else "max_completion_tokens": max_tokens,
        }
        if "temperature" in parameters:
            options["temperature"] = _RETRY_TEMPERATURE if request.is_retry else 0
        if effort := "none" if "reasoning_effort" in parameters else self._hosted_settings.reasoning_effort:
            options["reasoning_effort"] = effort
        self._active_calls.add(call_token := object())
        # A self-hosted server may process one request at a time, so the timeout also covers those queued ahead.
        timeout = self._hosted_settings.timeout * (len(self._active_calls) if self._is_self_hosted else 1)
        try:
            return self._client.chat.completions.create(model=self._model, timeout=timeout, **options)
        finally:
            self._active_calls.remove(call_token)

    def _handle_error(self, status_code: int, body: object, headers: Mapping[str, str]) -> ChatReply:
        """Return a "blocked" reply if the error `body` reports moderation of this input, and else raise `CallError`."""
        fields: dict[Any, Any] = body if isinstance(body, dict) else {}
        message, metadata = str(fields.get("message", body)), fields.get("metadata")
        if fields.get("code") in ("content_filter", "content_policy_violation"):
            return ChatReply("blocked", reason=fields["code"], input_tokens=0, output_tokens=0)
        if status_code == 403 and (
            (isinstance(metadata, dict) and metadata.get("reasons")) or _MODERATION_PATTERN.search(message)
        ):
            return ChatReply("blocked", reason=redact_key(message, self._key), input_tokens=0, output_tokens=0)
        is_quota_exhausted = bool(_BILLING_CODE_PATTERN.search(f"{fields.get('code')} {fields.get('type')}"))
        is_quota_exhausted |= status_code == 429 and "per day" in message.lower().replace("-", " ")
        raise classify_http_error(
            status_code, message, self._key, delay=parse_retry_after(headers), is_quota_exhausted=is_quota_exhausted
        ) from None

    def _parse_completion(self, completion: Any) -> ChatReply:
        # The SDK does not validate responses, so a wrong URL can return any text or object.
        choice: Any = next(iter(getattr(completion, "choices", None) or []), None)
        token_counts = _get_token_counts(completion)
        # Routers report errors under HTTP 200. Only one inside a choice follows generation, and so may be billed.
        response_error = getattr(completion, "error", None)
        try:
            if body := response_error or getattr(choice, "error", None):
                code = str(body.get("code")) if isinstance(body, dict) else ""
                return self._handle_error(int(code) if re.fullmatch(r"[45]\d\d", code) else 502, body, {})
            if not getattr(choice, "message", None) or choice.finish_reason in ("error", "abort"):
                raise TransientError(f"no chat completion: {redact_key(str(completion), self._key)[:200]}")
        except CallError as error:
            error.token_counts = token_counts or ((0, 0) if response_error else None)
            raise
        message, content = choice.message, choice.message.content
        if isinstance(content, list):  # Some servers return a list of parts, with the thinking in a separate part.
            content = "".join(
                content_part.get("text") or "" for content_part in content if isinstance(content_part, dict)
            )
        status = "blocked" if message.refusal else _STATUS_BY_FINISH_REASON.get(choice.finish_reason, "ok")
        if status == "ok" and not str(content or "").strip():  # LM Studio and vLLM can return the JSON as thinking.
            content = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
        text = redact_key(str(content or message.refusal or ""), self._key)
        return ChatReply(status, text, str(choice.finish_reason), completion.model, *(token_counts or ()))


def _get_token_counts(completion: Any) -> tuple[int, int] | None:
    usage = getattr(completion, "usage", None)
    if not (usage and usage.prompt_tokens):
        return None
    non_prompt_tokens = (
        usage.total_tokens or 0
    ) - usage.prompt_tokens  # Some servers count thinking only in the total.
    return usage.prompt_tokens, max(usage.completion_tokens or 0, non_prompt_tokens)


@cache
def _get_strict_schema(schema: type[BaseModel]) -> dict[str, object]:
    return openai.pydantic_function_tool(schema)["function"]["parameters"]
