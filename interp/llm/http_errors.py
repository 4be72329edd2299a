"""Classification of HTTP and transport errors as transient, permanent or quota errors."""

import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

import httpx2

from interp.llm.api_keys import redact_key
from interp.llm.types import AccessDeniedError, CallError, QuotaExceededError, TransientError

_MAX_RETRY_DELAY_SECONDS = 900
_MAX_MESSAGE_LENGTH = 300
_GATEWAY_TIMEOUT_CODES = (499, 504, 524)  # The model may still complete and bill the request.
_BILLING_MESSAGE_PATTERN = re.compile(r"spend(ing)? (cap|limit)|credits? (are|is) depleted", re.IGNORECASE)


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds from the Retry-After header, which holds seconds or a date, or None."""
    header_value = headers.get("retry-after", "")
    if date := parsedate_tz(header_value):
        return mktime_tz(date) - time.time()
    return float(header_value) if header_value.replace(".", "", 1).isdecimal() else None


def classify_http_error(
    status_code: int, message: str, key: str, *, delay: float | None, is_quota_exhausted: bool
) -> CallError:
    """Return the `CallError` for `status_code`, with `key` redacted from `message`.

    `delay` is the server's retry delay.
    """
    text = f"HTTP {status_code}: {_sanitize_message(message, key)}"
    is_quota_exhausted = is_quota_exhausted or bool(_BILLING_MESSAGE_PATTERN.search(message))
    if status_code == 402 or (status_code < 500 and is_quota_exhausted) or (delay or 0) > _MAX_RETRY_DELAY_SECONDS:
        return QuotaExceededError(text)
    if "image input is not supported" in message:  # llama.cpp without --mmproj returns HTTP 500.
        return AccessDeniedError(text)
    if status_code in (408, 429) or status_code >= 499:
        return TransientError(text, delay, maybe_billed=status_code in _GATEWAY_TIMEOUT_CODES)
    return AccessDeniedError(text) if status_code in (401, 403, 404) else CallError(text)


def classify_transport_error(error: BaseException, key: str) -> TransientError:
    """Return a `TransientError` for `error`. It may have been billed unless no connection was established."""
    is_connection_failure = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout)
    return TransientError(
        f"{type(error).__name__}: {_sanitize_message(str(error), key)}", maybe_billed=not is_connection_failure
    )


def _sanitize_message(message: str, key: str) -> str:
    return " ".join(redact_key(message, key).split())[:_MAX_MESSAGE_LENGTH].rstrip(".")
