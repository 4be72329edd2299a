"""The rate limiter and the only retry layer for requests to hosted models."""

import threading
import time
from collections.abc import Callable

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential_jitter

from interp.llm.types import TransientError

INITIAL_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 60
_MAX_ATTEMPTS = 6
_MAX_ATTEMPTS_WITH_RETRY_AFTER = 20  # A server that sends a retry delay is overloaded, not failing.


class RequestCancelledError(Exception):
    """The request was not sent because the job is stopping."""


class RateLimiter:
    """Limits all threads to `requests_per_minute` in total. Setting `stop_event` cancels every wait."""

    def __init__(self, requests_per_minute: float | None) -> None:
        self.stop_event = threading.Event()
        self._interval_seconds = 60 / requests_per_minute if requests_per_minute else 0.0
        self._next_request_time = 0.0
        self._lock = threading.Lock()

    def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`. Raise `RequestCancelledError` as soon as `stop_event` is set."""
        if self.stop_event.wait(seconds):
            raise RequestCancelledError

    def acquire(self) -> None:
        """Block until the rate limit allows another request."""
        while True:
            with self._lock:
                wait_seconds = self._next_request_time - time.monotonic()
                if wait_seconds <= 0:
                    self._next_request_time = time.monotonic() + self._interval_seconds
            self.sleep(max(wait_seconds, 0))
            if wait_seconds <= 0:
                return

    def call_with_retries[R](self, function: Callable[[], R], max_attempts: int = _MAX_ATTEMPTS) -> R:
        """Call `function`, retrying on `TransientError` with exponential backoff for up to `max_attempts` attempts.

        A retry delay from the server replaces the backoff and raises the limit on attempts.
        """

        def should_stop(state: RetryCallState) -> bool:
            return state.attempt_number >= (
                max_attempts if _get_server_delay(state) is None else _MAX_ATTEMPTS_WITH_RETRY_AFTER
            )

        retry_condition = retry_if_exception_type(TransientError)
        return Retrying(
            retry=retry_condition, stop=should_stop, wait=self._schedule_retry, sleep=self.sleep, reraise=True
        )(function)

    def _schedule_retry(self, state: RetryCallState) -> float:
        """Return the seconds to wait before the next attempt.

        A delay from the server also postpones all other requests.
        """
        if (delay := _get_server_delay(state)) is None:
            return wait_exponential_jitter(
                initial=INITIAL_BACKOFF_SECONDS, max=_MAX_BACKOFF_SECONDS, jitter=INITIAL_BACKOFF_SECONDS
            )(state)
        delay = max(delay, INITIAL_BACKOFF_SECONDS)  # Servers round a delay of under one second down to 0.
        with self._lock:  # The rate limit applies to the API key, so every worker must wait.
            self._next_request_time = max(self._next_request_time, time.monotonic() + delay)
        return delay


def _get_server_delay(state: RetryCallState) -> float | None:
    error = state.outcome and state.outcome.exception()
    return error.delay if isinstance(error, TransientError) else None
