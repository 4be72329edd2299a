"""The Gemini client, through google-genai, for single requests and the Batch API."""

import base64
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
from google import genai
from google.genai import errors, types

from interp.llm.api_keys import read_api_key, redact_key
from interp.llm.http_errors import classify_http_error, classify_transport_error, parse_retry_after
from interp.llm.types import AccessDeniedError, ChatReply, ChatRequest, ReplyStatus
from interp.settings import HostedSettings, ModelSettings
from sae.errors import UserError

_MEDIA_RESOLUTION = "MEDIA_RESOLUTION_HIGH"  # This setting, not the image size, determines an image's token count.
_MIN_SERVER_TIMEOUT_SECONDS = 10  # Gemini rejects a shorter deadline.
_ACCOUNT_DISABLED_REASON = "PUP_LIMITED_DISABLED"
_STATUS_BY_FINISH_REASON: dict[str, ReplyStatus] = {"STOP": "ok", _ACCOUNT_DISABLED_REASON: "failed"}
_STATUS_BY_FINISH_REASON |= dict.fromkeys(("MAX_TOKENS", "CONTINUATION"), "truncated")
_STATUS_BY_FINISH_REASON |= dict.fromkeys(
    ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "ESCALATION", "MODEL_ARMOR"), "blocked"
)
_STATUS_BY_FINISH_REASON |= dict.fromkeys(("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION"), "blocked")


class BatchResults(NamedTuple):
    """The final `state` of a batch, its `replies` by request key, and the server's `error` message, if any."""

    state: str
    replies: dict[str, ChatReply]
    error: str


class GeminiClient:
    def __init__(self, model: ModelSettings, hosted_settings: HostedSettings) -> None:
        if not (key := read_api_key("GOOGLE_API_KEY", "GEMINI_API_KEY")):
            raise UserError("Gemini needs a key. Set GEMINI_API_KEY, or stay on this machine with --provider local.")
        self._key, self._model = key, model.model
        self._reasoning_effort, self._batch_error = hosted_settings.reasoning_effort, ""
        options = types.HttpOptions(
            base_url=model.base_url,
            api_version="v1beta",
            timeout=round(hosted_settings.timeout * 1000),
            headers={"X-Server-Timeout": str(max(math.ceil(hosted_settings.timeout), _MIN_SERVER_TIMEOUT_SECONDS))},
            client_args={
                "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=None),
                "event_hooks": {"response": [self._capture_batch_error]},
            },
        )
        self._client = genai.Client(api_key=key, vertexai=False, http_options=options)

    def send_request(self, request: ChatRequest[Any], max_tokens: int) -> ChatReply:
        """Send `request` once, with at most `max_tokens` output tokens. Raise `CallError` on failure."""
        content_parts = [types.Part(text=request.prompt)]
        if request.image:
            content_parts.insert(0, types.Part.from_bytes(data=request.image.render_jpeg(), mime_type="image/jpeg"))
        config = types.GenerateContentConfig(
            **self._build_generation_config(request, max_tokens),
            response_json_schema=request.json_schema,
            automatic_continuation=False,  # Each continuation would be billed, beyond what was reserved.
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
        )
        with self._translate_errors():
            response = self._client.models.generate_content(model=self._model, contents=content_parts, config=config)
            reply = self._parse_response(response)
        if reply.reason == _ACCOUNT_DISABLED_REASON:
            raise AccessDeniedError(f"{reply.reason}: the account is limited or disabled")
        return reply

    def encode_batch_line(self, key: str, request: ChatRequest[Any], max_tokens: int) -> bytes:
        """Return the batch file line for `request`. The SDK uploads the file unchanged, so it uses the REST format."""
        content_parts: list[dict[str, Any]] = [{"text": request.prompt}]
        if request.image:
            image_base64 = base64.b64encode(request.image.render_jpeg()).decode()
            content_parts.insert(0, {"inlineData": {"mimeType": "image/jpeg", "data": image_base64}})
        # The Batch API is reported to ignore `responseJsonSchema`, and to follow `responseSchema`.
        schema = types.Schema.model_validate(
            request.json_schema | {"propertyOrdering": list(request.json_schema["properties"])}
        ).model_dump(mode="json", by_alias=True, exclude_none=True)
        request_body = {
            "contents": [{"role": "user", "parts": content_parts}],
            "generationConfig": self._build_generation_config(request, max_tokens) | {"responseSchema": schema},
        }
        return json.dumps({"key": key, "request": request_body}).encode() + b"\n"

    def upload_file(self, path: Path, title: str) -> str:
        with self._translate_errors():
            return self._client.files.upload(file=path, config={"mime_type": "jsonl", "display_name": title}).name

    def create_batch(self, file: str, title: str) -> str:
        """Create a batch from the uploaded `file` and return its name.

        Not idempotent: after an error, call `find_batch` to check whether the batch was created.
        """
        with self._translate_errors():
            return self._client.batches.create(model=self._model, src=file, config={"display_name": title}).name

    def find_batch(self, title: str) -> str | None:
        """Return the name of the batch with the display name `title`, or None."""
        with self._translate_errors():
            pager = self._client.batches.list(config={"page_size": 100})
            while True:  # The pager's own iterator raises IndexError on an empty page.
                name = next((job.name for job in pager.page if job.display_name == title), None)
                if name or not pager.config.get("page_token"):
                    return name
                pager.next_page()

    def fetch_batch_results(self, name: str) -> BatchResults | None:
        """Return the results of the batch `name`, or None while it runs."""
        with self._translate_errors():
            job = self._client.batches.get(name=name)
            if not job.done:
                return None
            replies = {}
            if job.dest and job.dest.file_name:
                for line in self._client.files.download(file=job.dest.file_name).splitlines():
                    with suppress(ValueError, KeyError, AttributeError):  # A malformed line is treated as missing.
                        row = json.loads(line)
                        replies[row["key"]] = self._parse_batch_reply(row.get("response"), row.get("error"))
            for row in (job.dest and job.dest.inlined_responses) or []:
                replies[(row.metadata or {}).get("key")] = self._parse_batch_reply(row.response, row.error)
            return BatchResults(job.state.name.removeprefix("JOB_STATE_").lower(), replies, self._batch_error)

    def _capture_batch_error(self, response: httpx2.Response) -> None:
        """Store the `error` of a fetched batch operation, which the SDK discards."""
        if response.request.method == "GET" and "/batches/" in response.request.url.path and response.is_success:
            error = json.loads(response.read()).get("error") or {}
            self._batch_error = redact_key(str(error.get("message", "")), self._key).rstrip(".")

    def delete_file(self, file: str) -> None:
        with self._translate_errors():
            self._client.files.delete(name=file)

    def _parse_batch_reply(self, response: Any, error: Any) -> ChatReply:
        if response is None:
            return ChatReply("failed", reason=redact_key(str(error), self._key), input_tokens=0, output_tokens=0)
        return self._parse_response(types.GenerateContentResponse.model_validate(response, extra="ignore"))

    def _parse_response(self, response: types.GenerateContentResponse) -> ChatReply:
        candidate = response.candidates[0] if response.candidates else types.Candidate()
        content_parts = (candidate.content and candidate.content.parts) or []
        text = redact_key(
            "".join(content_part.text or "" for content_part in content_parts if not content_part.thought), self._key
        )
        block_reason = response.prompt_feedback and response.prompt_feedback.block_reason
        finish_reason = block_reason or candidate.finish_reason
        reason = finish_reason.name if finish_reason else "no finish reason"
        status = "blocked" if block_reason else _STATUS_BY_FINISH_REASON.get(reason, "malformed")
        token_counts: tuple[int, ...] = ()
        if (usage := response.usage_metadata) and usage.prompt_token_count:
            token_counts = (
                usage.prompt_token_count,
                (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0),
            )
        return ChatReply(status, text, reason, response.model_version, *token_counts)

    def _build_generation_config(self, request: ChatRequest[Any], max_tokens: int) -> dict[str, Any]:
        """Return the generation config without a schema. Current models ignore or reject a temperature."""
        config: dict[str, Any] = {"maxOutputTokens": max_tokens, "responseMimeType": "application/json"}
        if request.image:
            config["mediaResolution"] = _MEDIA_RESOLUTION
        if effort := self._reasoning_effort:
            config["thinkingConfig"] = {"thinkingLevel": "MINIMAL" if effort == "none" else effort.upper()}
        return config

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.APIError as error:
            body = error.details.get("error") if isinstance(error.details, dict) else None
            raw_details = body.get("details") if isinstance(body, dict) else None  # A proxy may return any JSON type.
            details = (
                [detail for detail in raw_details if isinstance(detail, dict)] if isinstance(raw_details, list) else []
            )
            violations = [violation for detail in details for violation in detail.get("violations", [])]
            is_daily_quota = any(
                "PerDay" in violation.get("quotaId", "") or str(violation.get("quotaValue")) == "0"
                for violation in violations
            )
            delays = (float(detail["retryDelay"].removesuffix("s")) for detail in details if "retryDelay" in detail)
            delay = next(delays, parse_retry_after(error.response.headers))
            call_error = classify_http_error(
                error.code,
                str(error.message or error.details),
                self._key,
                delay=delay,
                is_quota_exhausted=is_daily_quota,
            )
            # Gemini returns HTTP 400 for an invalid key, as it does for a malformed request.
            raise (
                AccessDeniedError(str(call_error)) if error.code == 400 and "API key" in str(call_error) else call_error
            ) from None
        except (httpx2.HTTPError, ValueError) as error:  # ValueError: the response body is not valid JSON.
            raise classify_transport_error(error, self._key) from None
