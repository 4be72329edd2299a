"""Request, reply and error types for chat models."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple, Protocol

from pydantic import BaseModel

from interp.workspace.atomic_files import hash_values

_JSON_TYPE_DESCRIPTIONS = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}
ReplyStatus = Literal["ok", "blocked", "truncated", "malformed", "failed"]
UNUSABLE_STATUSES = ("truncated", "malformed")
"""Statuses of billed replies that cannot be used. Only `--retry` sends their requests again."""


class RequestImage(NamedTuple):
    """A lazily rendered image."""

    id: str
    """A stable identifier of the content, so that the request key is computed without rendering."""
    render_jpeg: Callable[[], bytes]
    """Returns the JPEG bytes. It is called in a worker thread when the request is sent."""


@dataclass(frozen=True)
class ChatRequest[T: BaseModel]:
    """A request to a chat model. The same subject, text, schema and image are paid for once per model."""

    subject: str
    """What the request is about, such as a concept id."""
    text: str
    schema: type[T]
    image: RequestImage | None = None
    validator: Callable[[T], object] | None = None
    """Raises ValueError for a reply that matches the schema but is invalid."""
    expected_tokens: int = 150
    """The expected length of the reply, for the cost estimate."""
    note: str = ""
    """Stored with the call in the request log."""
    is_retry: bool = False
    """Whether the last reply to this request was unusable, so that greedy decoding would repeat it."""

    @property
    def json_schema(self) -> dict[str, Any]:
        return _get_json_schema(self.schema)

    @cached_property
    def prompt(self) -> str:
        # Some servers accept a schema and ignore it, so the prompt also describes it.
        return f"{self.text}\n\n{_describe_schema(self.schema)}"

    def compute_key(self, source: str) -> str:
        """Return the key that identifies this request to `source` in the request log."""
        return hash_values(self.subject, self.image and self.image.id, self.prompt, source)

    def parse_reply(self, text: str) -> T:
        """Return the reply `text` as an instance of `schema`. Raise ValueError if it is invalid."""
        text = re.sub(r"\A.*</think>", "", text, flags=re.DOTALL)
        parsed_reply = self.schema.model_validate_json(text[text.find("{") : text.rfind("}") + 1])
        if self.validator:
            self.validator(parsed_reply)
        return parsed_reply


@cache
def _get_json_schema(schema: type[BaseModel]) -> dict[str, Any]:
    return schema.model_json_schema()


@cache
def _describe_schema(model: type[BaseModel]) -> str:
    """Describe the schema of `model` as a list of keys. Given a JSON schema, a small model repeats the schema."""
    schema = _get_json_schema(model)

    def describe_type(subschema: dict[str, Any], indent: str) -> str:
        if "$ref" in subschema:
            return describe_type(schema["$defs"][subschema["$ref"].rpartition("/")[2]], indent)
        if "anyOf" in subschema:
            return " or ".join(describe_type(option, indent) for option in subschema["anyOf"])
        if "enum" in subschema:
            return f"one of {', '.join(map(json.dumps, subschema['enum']))}"
        if "items" in subschema:
            return f"a list, each item {describe_type(subschema['items'], indent)}"
        if "properties" not in subschema:
            return _JSON_TYPE_DESCRIPTIONS.get(subschema.get("type", ""), "null")
        lines = [
            f'{indent}- "{key}": {field.get("description", "")} Give {describe_type(field, indent + "  ")}'.replace(
                ":  ", ": "
            )
            for key, field in subschema["properties"].items()
        ]
        return "\n".join(["a JSON object with these keys:", *lines])

    return f"Answer with {describe_type(schema, '')}\n\nWrite only that JSON object."


@dataclass(frozen=True)
class ChatResult[T: BaseModel]:
    """The status and the parsed value of the reply to `request`."""

    request: ChatRequest[T]
    status: ReplyStatus
    value: T | None = None
    """None unless the status is "ok"."""
    is_cached: bool = False
    """Whether it was read from the request log, at no cost."""


@dataclass(frozen=True)
class ChatReply:
    """A server's unparsed reply. The status "ok" means only that the model finished generating."""

    status: ReplyStatus
    text: str = ""
    reason: str = ""
    model_version: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    """Includes thinking tokens. None if the server does not report usage."""


class CallError(Exception):
    """A request failed. Unless it is a `TransientError`, repeating the request would fail again."""

    token_counts: tuple[int, int] | None = (0, 0)
    """The billed input and output tokens, or None if they are unknown."""


class TransientError(CallError):
    """A failure that may be retried, after `delay` seconds if the server specified a delay."""

    def __init__(self, message: str, delay: float | None = None, *, maybe_billed: bool = False) -> None:
        super().__init__(message)
        self.delay, self.token_counts = delay, None if maybe_billed else (0, 0)


class QuotaExceededError(CallError):
    """The quota is exhausted, so no request will succeed until it is renewed."""


class AccessDeniedError(CallError):
    """The API key, the account or the model is unusable, so no request will succeed."""


class ChatClient(Protocol):
    def send_request(self, request: ChatRequest[Any], max_tokens: int) -> ChatReply:
        """Send `request` once, without retries. Raise a `CallError` whose message does not contain the API key."""
        ...
