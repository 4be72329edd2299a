"""Requests through Gemini's Batch API, which costs half the price and takes up to a day for each batch.

Each batch is recorded in the request log before it is created on the server.
"""

import math
import tempfile
import uuid
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.llm.cost_tracking import CostTracker, PendingCall, make_unbilled_reply
from interp.llm.online_api import to_fatal_error
from interp.llm.retry_and_rate_limit import RateLimiter
from interp.llm.types import (
    UNUSABLE_STATUSES,
    AccessDeniedError,
    CallError,
    ChatReply,
    ChatRequest,
    ChatResult,
    QuotaExceededError,
    TransientError,
)
from interp.progress import Progress
from interp.text import format_count
from sae.errors import JobStoppedError

if TYPE_CHECKING:
    from interp.llm.gemini import BatchResults, GeminiClient

MAX_BATCH_BYTES = 100 * 2**20
INITIAL_POLL_SECONDS = 1.0
_MAX_POLL_SECONDS = 60
_MAX_RUNNING_BATCHES = 90  # A project may have 100. Their files then stay well under its 20 GB limit.
PILOT_BATCH_SIZE = 25
_MAX_REQUESTS_WITHOUT_PILOT = 100


def needs_pilot_batch(cost_tracker: CostTracker, request_count: int) -> bool:
    """Return whether a small batch must precede `request_count` requests: the online probe cannot validate batches."""
    if request_count <= _MAX_REQUESTS_WITHOUT_PILOT:
        return False
    statuses = cost_tracker.request_log.get_recent_batch_statuses(
        cost_tracker.job, cost_tracker.source, PILOT_BATCH_SIZE
    )
    return 2 * statuses.count("ok") <= len(statuses)


class BatchExecutor:
    """Submits batches and polls them.

    With `abandon_unreachable`, a batch that cannot be fetched is marked as failed.
    """

    def __init__(
        self,
        client: GeminiClient,
        cost_tracker: CostTracker,
        rate_limiter: RateLimiter,
        progress: Progress,
        *,
        abandon_unreachable: bool,
    ) -> None:
        self._client, self._cost_tracker, self._rate_limiter, self._progress = (
            client,
            cost_tracker,
            rate_limiter,
            progress,
        )
        self._abandon_unreachable = abandon_unreachable
        self._running_batches: dict[str, list[PendingCall]] = {}
        self._resumed_titles: set[str] = set()
        self._stop_reason: str | None = None
        """Why no further batch is submitted."""

    def resume_batches(self, batches: dict[str, list[PendingCall]]) -> list[ChatRequest[Any]]:
        """Track the `batches` of an earlier command. Return the requests of those that never reached the server."""
        unsent_requests = []
        for title, pending_calls in batches.items():
            self._resumed_titles.add(title)
            self._track_batch(title, pending_calls)
            try:
                batch_name = self._rate_limiter.call_with_retries(partial(self._find_batch_name, title))
            except CallError as error:
                raise to_fatal_error(error, self._cost_tracker.source) from None
            if not batch_name:
                self._finish_batch(
                    title,
                    dict.fromkeys((call.id for call in pending_calls), make_unbilled_reply("the batch was never made")),
                )
                unsent_requests += [call.request for call in pending_calls]
        return unsent_requests

    def run_requests(self, requests: Iterable[ChatRequest[Any]], *, wait: bool) -> Iterator[ChatResult]:
        """Submit as many `requests` as the budget and the server's queue allow, and more as batches end.

        Yield the results. Unless `wait` is true, raise `Stopped` instead of waiting for a running batch.
        """
        queue = deque(requests)
        request_count = len(queue) + sum(map(len, self._running_batches.values()))
        try:
            while self._running_batches or (queue and not self._stop_reason):
                is_pilot = needs_pilot_batch(self._cost_tracker, request_count)
                max_batches, max_requests = (1, PILOT_BATCH_SIZE) if is_pilot else (_MAX_RUNNING_BATCHES, math.inf)
                while queue and not self._stop_reason and len(self._running_batches) < max_batches:
                    if not self._submit_batch(queue, max_requests):
                        break
                if not self._running_batches:
                    raise self._cost_tracker.make_budget_error(self._cost_tracker.get_max_cost(queue[0], batch=True))
                status_counts: Counter[str] = Counter()
                for result in self._collect_results(len(queue), wait=wait):
                    status_counts[result.status] += 1
                    yield result
                unusable_count = sum(status_counts[status] for status in UNUSABLE_STATUSES)
                is_pilot_rejected = is_pilot and needs_pilot_batch(self._cost_tracker, request_count)
                if unusable_count > status_counts["ok"] + PILOT_BATCH_SIZE or (queue and is_pilot_rejected):
                    self._stop_reason = self._stop_reason or (
                        f"Stopped: only {status_counts['ok']:,} of {status_counts.total():,} batched replies were "
                        "usable. `louvre export calls` has the reasons. Run it with --retry and without --batch."
                    )
        except CallError as error:
            raise to_fatal_error(error, self._cost_tracker.source) from None
        if self._stop_reason:
            raise JobStoppedError(self._stop_reason)

    def _track_batch(self, title: str, pending_calls: list[PendingCall]) -> None:
        self._running_batches[title] = pending_calls
        self._cost_tracker.budget.force_reservation(
            sum(call.reserved_cost for call in pending_calls), from_earlier_command=title in self._resumed_titles
        )

    def _finish_batch(self, title: str, replies: dict[int, ChatReply]) -> list[ChatResult]:
        pending_calls = self._running_batches.pop(title)
        chat_results, cost = self._cost_tracker.log_replies(replies, pending_calls, batch=True)
        self._cost_tracker.budget.settle_reservation(
            sum(call.reserved_cost for call in pending_calls), cost, from_earlier_command=title in self._resumed_titles
        )
        if file := self._cost_tracker.request_log.get_batch(title)["file"]:
            with suppress(CallError):  # The server deletes the file after two days anyway.
                self._client.delete_file(file)
        return chat_results

    def _find_batch_name(self, title: str) -> str | None:
        batch_record = self._cost_tracker.request_log.get_batch(title)
        if batch_record["file"] and not batch_record["name"] and (name := self._client.find_batch(title)):
            self._cost_tracker.request_log.save_batch(title, batch_record["file"], name)
            return name
        return batch_record["name"]

    def _submit_batch(self, queue: deque[ChatRequest[Any]], max_requests: float) -> bool:
        """Submit up to `max_requests` of `queue`. Return False if the budget or the server's queue is full."""
        cost_tracker, title = self._cost_tracker, f"louvre-{uuid.uuid4().hex}"
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "requests.jsonl"
            if not (requests := self._write_batch_file(queue, path, max_requests)):
                return False
            file = self._rate_limiter.call_with_retries(lambda: self._client.upload_file(path, title))
        cost_tracker.request_log.save_batch(title, file, None)
        pending_calls = cost_tracker.log_requests(
            requests, [cost_tracker.get_max_cost(request, batch=True) for request in requests], title
        )
        self._track_batch(title, pending_calls)
        was_attempted = False

        def create_batch() -> str:
            nonlocal was_attempted
            existing_name = self._find_batch_name(title) if was_attempted else None
            was_attempted = True
            return existing_name or self._client.create_batch(file, title)

        try:
            cost_tracker.request_log.save_batch(title, file, self._rate_limiter.call_with_retries(create_batch))
        except CallError as error:
            # If listing the batches also fails, the log is unchanged and the next command repeats the lookup.
            if not self._rate_limiter.call_with_retries(lambda: self._find_batch_name(title)):
                self._finish_batch(
                    title, dict.fromkeys((call.id for call in pending_calls), make_unbilled_reply(str(error)))
                )
                if not (self._running_batches and isinstance(error, TransientError | QuotaExceededError)):
                    raise
                queue.extendleft(reversed(requests))  # This job's batches have filled the server's queue.
                return False
        self._progress.say(f"Submitted a batch of {format_count(len(pending_calls), 'request')}.")
        return True

    def _write_batch_file(
        self, queue: deque[ChatRequest[Any]], path: Path, max_requests: float
    ) -> list[ChatRequest[Any]]:
        """Move up to `max_requests` from `queue` to `path`, within the budget and `MAX_BATCH_BYTES`. Return them."""
        cost_tracker, remaining_budget = self._cost_tracker, self._cost_tracker.budget.get_remaining_budget()
        requests: list[ChatRequest[Any]] = []
        with path.open("wb") as file:
            while (
                queue
                and len(requests) < max_requests
                and (remaining_budget := remaining_budget - cost_tracker.get_max_cost(queue[0], batch=True)) >= 0
            ):
                line = self._client.encode_batch_line(
                    queue[0].compute_key(cost_tracker.source),
                    queue[0],
                    cost_tracker.prices.get_output_token_limit(queue[0]),
                )
                if requests and file.tell() + len(line) > MAX_BATCH_BYTES:
                    break
                file.write(line)
                requests.append(queue.popleft())
        return requests

    def _collect_results(self, unsent_count: int, *, wait: bool) -> Iterator[ChatResult]:
        """Poll the running batches until at least one ends, and yield the results."""
        poll_seconds, running_count = INITIAL_POLL_SECONDS, len(self._running_batches)
        while True:
            for title, pending_calls in list(self._running_batches.items()):
                name = str(self._cost_tracker.request_log.get_batch(title)["name"])
                try:
                    batch_results = self._rate_limiter.call_with_retries(
                        partial(self._client.fetch_batch_results, name)
                    )
                except TransientError:
                    continue
                except AccessDeniedError as error:
                    if self._abandon_unreachable:
                        failure_reply = ChatReply("failed", reason=f"the batch could not be fetched: {error}")
                        yield from self._finish_batch(
                            title, dict.fromkeys((call.id for call in pending_calls), failure_reply)
                        )
                        continue
                    # A key of another project gets the same error, although the batch is still running.
                    raise JobStoppedError(
                        f"The batch {name} cannot be fetched ({error}). Run it again with the key that submitted it, "
                        "or with --retry to abandon it."
                    ) from None
                if batch_results:
                    if batch_results.state == "failed":
                        self._stop_reason = f"The batch {name} failed: {batch_results.error or 'no cause was given'}."
                    yield from self._finish_batch(title, self._match_replies(pending_calls, batch_results))
            if len(self._running_batches) < running_count:
                return
            request_count = sum(map(len, self._running_batches.values()))
            if not wait:
                unsent_note = f" and to submit more: {unsent_count:,} did not fit beside them" if unsent_count else ""
                raise JobStoppedError(
                    f"{format_count(request_count, 'request')} in running batches. Run it again to collect "
                    f"them{unsent_note}."
                )
            if poll_seconds == INITIAL_POLL_SECONDS:
                self._progress.say(
                    f"Waiting for {format_count(request_count, 'request')}, up to a day. Ctrl+C loses nothing."
                )
            self._rate_limiter.sleep(poll_seconds)
            poll_seconds = min(1.5 * poll_seconds, _MAX_POLL_SECONDS)

    def _match_replies(self, pending_calls: list[PendingCall], results: BatchResults) -> dict[int, ChatReply]:
        """Return the reply for each call id, matched by request key and never by position.

        A request that is missing from a successful batch may still have been billed.
        """
        missing_reply = ChatReply("failed", reason="missing from the batch's results")
        if results.state != "succeeded":
            reason = "the batch was cancelled" if results.state == "cancelled" else f"the batch {results.state}"
            missing_reply = make_unbilled_reply(f"{reason}: {results.error}" if results.error else reason)
        return {
            call.id: results.replies.get(call.request.compute_key(self._cost_tracker.source), missing_reply)
            for call in pending_calls
        }
