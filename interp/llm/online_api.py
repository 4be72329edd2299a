"""Concurrent online requests. Each worker thread logs its call as soon as the call ends."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

from interp.llm.cost_tracking import CostTracker
from interp.llm.retry_and_rate_limit import RateLimiter, RequestCancelledError
from interp.llm.types import (
    AccessDeniedError,
    CallError,
    ChatClient,
    ChatReply,
    ChatRequest,
    ChatResult,
    QuotaExceededError,
    TransientError,
)
from interp.progress import Progress
from sae.errors import JobStoppedError, LouvreError, UserError

_PROBE_ATTEMPTS = 4


class OnlineExecutor:
    """Sends up to `concurrency` requests at a time, with retries."""

    def __init__(
        self, client: ChatClient, cost_tracker: CostTracker, rate_limiter: RateLimiter, concurrency: int
    ) -> None:
        self._client, self._cost_tracker, self._rate_limiter, self._concurrency = (
            client,
            cost_tracker,
            rate_limiter,
            concurrency,
        )
        self._request_pool, self._rendering_pool = (
            ThreadPoolExecutor(concurrency),
            ThreadPoolExecutor(min(os.cpu_count() or 1, 8)),
        )

    def close(self, progress: Progress) -> None:
        """Cancel queued requests, and wait until the calls in flight are logged, because they are billed regardless.

        A `KeyboardInterrupt` during the wait is reported to `progress`, and raised when the wait ends.
        """
        self._rate_limiter.stop_event.set()
        try:
            self._request_pool.shutdown(cancel_futures=True)
        except KeyboardInterrupt:
            try:
                progress.say("Still waiting for the calls in flight, which are billed. Kill the process to lose them.")
            finally:
                self.close(progress)
            raise
        self._rendering_pool.shutdown(cancel_futures=True)

    def send_probe(self, request: ChatRequest[Any], max_attempts: int = _PROBE_ATTEMPTS) -> ChatResult:
        """Send `request` alone. It runs in a worker thread, so that Ctrl+C does not interrupt a billed call."""
        return self._request_pool.submit(
            self._rate_limiter.call_with_retries, lambda: self._send_attempt(request), max_attempts
        ).result()

    def run_requests(self, requests: Iterable[ChatRequest[Any] | ChatResult]) -> Iterator[ChatResult]:
        """Yield results in completion order. Items of `requests` that are already results are yielded unchanged.

        The first error is raised after the calls in flight have ended.
        """
        pending_futures: set[Future[ChatResult | None]] = set()
        errors: list[Exception] = []

        def wait_for_results() -> Iterator[ChatResult]:
            completed_futures = wait(pending_futures, return_when=FIRST_COMPLETED).done
            pending_futures.difference_update(completed_futures)
            return filter(None, (future.result() for future in completed_futures))

        for request in requests:
            if errors:
                break
            if isinstance(request, ChatResult):
                yield request
                continue
            if image := request.image:  # Render the image while the request is queued, and only once across retries.
                request = replace(
                    request, image=image._replace(render_jpeg=self._rendering_pool.submit(image.render_jpeg).result)
                )
            pending_futures.add(self._request_pool.submit(self._send_with_retries, request, errors))
            # One queued request for each worker keeps the pool busy while the caller saves results.
            if len(pending_futures) >= 2 * self._concurrency:
                yield from wait_for_results()
        while pending_futures:
            yield from wait_for_results()
        if errors:
            raise errors[0]

    def _send_with_retries(self, request: ChatRequest[Any], errors: list[Exception]) -> ChatResult | None:
        try:
            return self._rate_limiter.call_with_retries(lambda: self._send_attempt(request))
        except RequestCancelledError:
            return None
        except (QuotaExceededError, AccessDeniedError) as error:
            errors.append(to_fatal_error(error, self._cost_tracker.source))
        except CallError:
            return ChatResult(request, "failed")
        except Exception as error:
            errors.append(error)
        self._rate_limiter.stop_event.set()
        return None

    def _send_attempt(self, request: ChatRequest[Any]) -> ChatResult:
        cost_tracker = self._cost_tracker
        reserved_cost = cost_tracker.get_max_cost(request)
        if not cost_tracker.budget.reserve_cost(reserved_cost, wait=True):
            raise cost_tracker.make_budget_error(reserved_cost)
        cost, failure = 0.0, None
        try:
            self._rate_limiter.acquire()
            pending_calls = cost_tracker.log_requests([request], [reserved_cost], None)
            cost = reserved_cost
            try:
                reply = self._client.send_request(request, cost_tracker.prices.get_output_token_limit(request))
            except CallError as error:
                reply = ChatReply("failed", "", str(error), None, *(error.token_counts or ()))
                failure = error
            (chat_result,), cost = cost_tracker.log_replies({pending_calls[0].id: reply}, pending_calls, batch=False)
        finally:
            cost_tracker.budget.settle_reservation(reserved_cost, cost)
        if failure:
            raise failure
        return chat_result


def to_fatal_error(error: CallError, source: str) -> LouvreError:
    """Return the user-facing error for an `error` from `source` that ends the job."""
    if isinstance(error, QuotaExceededError):
        return JobStoppedError(
            f"The quota for {source} is exhausted ({error}). Run it again when it is renewed or paid for."
        )
    if isinstance(error, TransientError):
        return LouvreError(f"{source} does not answer ({error}). Check --base-url and the server, then run it again.")
    return UserError(f"{source} refused the request ({error}). Check the key, --model and --base-url.")
