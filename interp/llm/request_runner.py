"""Running a job's requests to a hosted model: estimate the cost, then send those without a logged result.

runner = RequestRunner(context, "score", context.settings.score)
if dry_run_outcome := runner.confirm_cost(requests):  # Prompts the user if the job has no cost limit.
    return dry_run_outcome
with runner.open():
    for result in runner.run_requests(requests):
        ...
return runner.build_outcome(message, details)
"""

import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from interp.llm.batch_api import PILOT_BATCH_SIZE, BatchExecutor, needs_pilot_batch
from interp.llm.clients import create_client
from interp.llm.cost_estimate import CostEstimate
from interp.llm.cost_tracking import CostTracker, PendingCall, load_calibrated_prices, parse_reply
from interp.llm.online_api import OnlineExecutor, to_fatal_error
from interp.llm.pricing import get_max_prompt_bytes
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
from interp.progress import Outcome
from interp.runtime.budget import format_usd
from interp.runtime.context import Context
from interp.runtime.spending import compute_spending, enforce_workspace_budget
from interp.settings import ModelSettings
from interp.text import format_count
from interp.workspace.atomic_files import write_bytes
from sae.errors import JobStoppedError

MAX_PREVIEWS = 4
_MAX_CONSECUTIVE_FAILURES = 25


class RequestRunner:
    """Runs the requests of `job` against `model`, reusing the results in the request log.

    `redo` sends every request again. `retry` sends again only those with a truncated or malformed reply.
    """

    def __init__(
        self,
        context: Context,
        job: str,
        model: ModelSettings,
        *,
        redo: bool = False,
        retry: bool = False,
        source: str = "",
    ) -> None:
        self._context, self._model, self._hosted_settings = context, model, context.settings.hosted
        self._redo, self._retry = redo, retry
        self.job, self.source, self.request_log = (
            job,
            source or model.source,
            context.get_dictionary_store().request_log,
        )
        self.redo_boundary = self.request_log.get_redo_boundary(job, self.source) if redo else 0
        """Only the results of calls with a higher id are reused."""
        self._rate_limiter = RateLimiter(self._hosted_settings.requests_per_minute)
        self._initial_spending, self._has_probed, self._cached_result_count = context.budget.spent, False, 0
        self._exit_stack = ExitStack()
        self.max_prompt_bytes = get_max_prompt_bytes(model, self._hosted_settings)
        self.is_cost_confirmed = False
        self._previous_failures: dict[str, bool] = {}
        """For each subject whose latest call failed, whether that call was online rather than batched."""
        self.status_counts: Counter[str] = Counter()
        """The number of results yielded so far by status, including cached results."""

    @cached_property
    def _cost_tracker(self) -> CostTracker:
        prices = load_calibrated_prices(self._context, self.job, self._model)
        return CostTracker(self.request_log, self._context.budget, prices, self.job, self.source)

    @cached_property
    def _client(self) -> Any:
        return create_client(self._model, self._hosted_settings)

    def _find_reusable_call(self, request: ChatRequest[Any]) -> sqlite3.Row | None:
        """Return the logged call that has the result of `request` or will have it when its batch ends, or None."""
        call = self.request_log.get_latest_call(request.compute_key(self.source))
        if call is None or call["status"] == "failed" or (self._retry and call["status"] in UNUSABLE_STATUSES):
            return None
        if call["status"] == "sent":
            return call if call["batch"] else None
        return call if call["id"] > self.redo_boundary else None

    def confirm_cost(self, requests: Iterable[ChatRequest[Any]], *, batch: bool = False) -> Outcome | None:
        """Estimate the cost of `requests`. Return the outcome of a dry run, or None once the spending is confirmed.

        If later requests depend on earlier results, pass placeholder requests of the same count and size.
        """
        context, budget = self._context, self._context.budget
        estimate = CostEstimate(self._model, self._cost_tracker.prices, batch=batch)
        previews: list[Path] = []
        for request in requests:
            call = self._find_reusable_call(request)
            # A batch without a name may never have reached the server.
            if not call or (call["status"] == "sent" and not self.request_log.get_batch(call["batch"])["name"]):
                estimate.add_request(request)
                if budget.dry_run and request.image and len(previews) < MAX_PREVIEWS:
                    previews.append(context.get_dictionary_store().get_preview_path(self.job, len(previews) + 1))
                    write_bytes(previews[-1], request.image.render_jpeg())
                    write_bytes(previews[-1].with_suffix(".txt"), request.prompt.encode())
        self._apply_cost_limits(estimate, batch=batch)
        if batch and needs_pilot_batch(self._cost_tracker, estimate.request_count - 1):
            estimate.add_note(
                f"A first batch of {PILOT_BATCH_SIZE} must return usable replies before the rest is sent."
            )
        if budget.dry_run:
            return estimate.to_outcome(self.job, previews)
        budget.set_agreed_cost(math.inf)
        if estimate.request_count:
            _ = self._client  # Report a missing API key before prompting the user.
            estimate.confirm_spending(context)
            self.is_cost_confirmed = True
        return None

    def _apply_cost_limits(self, estimate: CostEstimate, *, batch: bool) -> None:
        budget, limits = self._context.budget, {}
        if budget.max_cost is not None:
            limits["--max-cost"] = budget.max_cost - budget.spent
        if self._hosted_settings.budget is not None:
            total_spending = compute_spending(self._context)
            # Running batches release most of their reservation before later rounds need it.
            limits["What is left of the budget"] = (total_spending.left or 0) + (
                total_spending.set_aside if batch else 0
            )
        if limits:
            lowest_limit_name = min(limits, key=limits.__getitem__)
            estimate.apply_budget(limits[lowest_limit_name], lowest_limit_name)

    @contextmanager
    def open(self, *, ends_redo: bool = True) -> Iterator[None]:
        """Lock the job and open the request log.

        A redo stays open, and the next command resumes it, if it stops early, has failed requests or `ends_redo` is
        false.
        """
        with (
            self._context.get_dictionary_store().lock_artefact(f"{self.job} calls"),
            enforce_workspace_budget(self._context),
            self.request_log.open(),
        ):
            self.request_log.fail_interrupted_calls(self.job)
            if self._redo:
                self.request_log.start_redo(self.job, self.source, self.redo_boundary)
            self._previous_failures = {
                subject: not call["batch"]
                for subject, call in self.request_log.get_latest_calls(self.job, self.source).items()
                if call["status"] == "failed"
            }
            with self._exit_stack:
                try:
                    yield
                except KeyboardInterrupt:
                    self._context.progress.say("Stopping once the calls in flight are stored.")
                    raise
            if self._redo and ends_redo and not self.status_counts["failed"]:
                self.request_log.end_redo(self.job, self.source)

    def run_requests[T: BaseModel](
        self, requests: Iterable[ChatRequest[T]], *, batch: bool = False, wait: bool = True
    ) -> Iterator[ChatResult[T]]:
        """Yield one result for each of `requests`, in any order.

        Raise `Stopped` at a cost limit, at a quota or after too many unusable replies. All received replies are logged.
        """
        consecutive_failures = 0
        for chat_result, is_new in self._dispatch_requests(requests, batch=batch, wait=wait):
            self.status_counts[chat_result.status] += 1
            self._cached_result_count += chat_result.is_cached
            yield chat_result
            # Requests that always fail come first in a resumed job, and must not stop the remaining ones.
            is_repeated_failure = chat_result.status == "failed" and self._previous_failures.get(
                chat_result.request.subject
            )
            if is_new and chat_result.status != "blocked" and not is_repeated_failure:
                consecutive_failures = 0 if chat_result.status == "ok" else consecutive_failures + 1
            if consecutive_failures >= _MAX_CONSECUTIVE_FAILURES:
                call = self.request_log.get_latest_call(chat_result.request.compute_key(self.source))
                raise JobStoppedError(
                    f"Stopped after {consecutive_failures} unusable replies in a row, the last {chat_result.status} "
                    f"({call and call['reason']}). `louvre export calls` has them all."
                )

    def _dispatch_requests[T: BaseModel](
        self, requests: Iterable[ChatRequest[T]], *, batch: bool, wait: bool
    ) -> Iterator[tuple[ChatResult, bool]]:
        """Yield each result with a flag that is true for a new online call, after which stopping would save money."""
        running_batches: defaultdict[str, list[PendingCall]] = defaultdict(list)
        results_or_requests = self._resolve_from_log(requests, running_batches)
        if batch or self.source in self.request_log.count_batched_calls(self.job):
            all_results_or_requests = list(results_or_requests)
            yield from (
                (result_or_request, False)
                for result_or_request in all_results_or_requests
                if isinstance(result_or_request, ChatResult)
            )
            unsent_requests = [
                result_or_request
                for result_or_request in all_results_or_requests
                if isinstance(result_or_request, ChatRequest)
            ]
            if not (unsent_requests or running_batches):
                return
            batch_executor = BatchExecutor(
                self._client,
                self._cost_tracker,
                self._rate_limiter,
                self._context.progress,
                abandon_unreachable=self._retry,
            )
            unsent_requests = batch_executor.resume_batches(running_batches) + unsent_requests
            while (
                batch and unsent_requests and not running_batches
            ):  # Probe first: a submitted batch cannot be stopped.
                yield (probe_result := self._send_probe(unsent_requests.pop(0))), True
                if probe_result.status == "ok":
                    break
            # Running batches count against the cost limit, so they are collected before any online request.
            yield from (
                (chat_result, False)
                for chat_result in batch_executor.run_requests(unsent_requests if batch else [], wait=wait)
            )
            results_or_requests = iter([] if batch else unsent_requests)
        for result_or_request in results_or_requests:
            if isinstance(result_or_request, ChatResult):
                yield result_or_request, False
            elif not self._has_probed:
                yield self._send_probe(result_or_request), True
            else:
                yield from (
                    (chat_result, not chat_result.is_cached)
                    for chat_result in self._online_executor.run_requests(
                        chain([result_or_request], results_or_requests)
                    )
                )

    def _send_probe(self, request: ChatRequest[Any]) -> ChatResult:
        """Send the real `request` alone, so that a wrong key, model or URL costs at most one call."""
        try:
            chat_result = self._online_executor.send_probe(request)
        except CallError as error:
            # A request that failed before may itself be invalid, so the next request becomes the probe. A transient
            # error is slow to surface, so after one the rest are sent concurrently if any call has ever succeeded.
            self._has_probed = isinstance(error, TransientError)
            if (
                request.subject not in self._previous_failures
                or isinstance(error, QuotaExceededError | AccessDeniedError)
                or (self._has_probed and "ok" not in self.request_log.get_statuses(self.job, self.source).values())
            ):
                raise to_fatal_error(error, self.source) from None
            return ChatResult(request, "failed")
        self._has_probed = chat_result.status != "blocked"  # A blocked call does not show what the server bills.
        return chat_result

    @cached_property
    def _online_executor(self) -> OnlineExecutor:
        executor = OnlineExecutor(
            self._client, self._cost_tracker, self._rate_limiter, self._hosted_settings.concurrency
        )
        self._exit_stack.callback(executor.close, self._context.progress)
        return executor

    def _resolve_from_log[T: BaseModel](
        self, requests: Iterable[ChatRequest[T]], running_batches: dict[str, list[PendingCall]]
    ) -> Iterator[ChatRequest[T] | ChatResult]:
        """Yield the logged result of each request, or the request itself if it has none.

        Requests in a running batch are added to `running_batches` instead.
        """
        for request in requests:
            if (call := self._find_reusable_call(request)) is None:
                latest_call = self.request_log.get_latest_call(request.compute_key(self.source))
                yield (
                    replace(request, is_retry=True)
                    if latest_call and latest_call["status"] in UNUSABLE_STATUSES
                    else request
                )
            elif call["status"] == "sent":
                running_batches[call["batch"]].append(PendingCall(call["id"], request, call["cost"]))
            else:
                chat_result, _ = parse_reply(request, ChatReply(call["status"], call["reply"]))
                yield ChatResult(request, chat_result.status, chat_result.value, is_cached=True)

    def build_outcome(
        self,
        message: str,
        details: dict[str, Any],
        stop_error: JobStoppedError | None = None,
        *,
        retry_hint: str = "the same flags",
    ) -> Outcome:
        """Return the job's outcome: `message` and `details`, plus the cost and the counts of unsuccessful requests.

        `retry_hint` names the flags with which the failed requests are sent again.
        """
        cost, result_count = self._context.budget.spent - self._initial_spending, self.status_counts.total()
        lines = [f"{message} Spent {format_usd(cost)}."]
        if self._cached_result_count:
            lines[0] += f" Reused {format_count(self._cached_result_count, 'result')} from the request log at no cost."
        if failure_counts := {
            status: status_count for status, status_count in self.status_counts.items() if status != "ok"
        }:
            breakdown = ", ".join(
                f"{status_count:,} {status} ({status_count / result_count:.1%})"
                for status, status_count in sorted(failure_counts.items())
            )
            lines.append(
                f"Of {format_count(result_count, 'request')}: {breakdown}. `louvre export calls` has the reasons."
            )
        if "failed" in failure_counts:
            lines.append(f"`louvre {self.job}` with {retry_hint} asks again for those that failed.")
        total_spending = compute_spending(self._context)
        if (
            total_spending.budget is not None
            or total_spending.set_aside
            or total_spending.assumed
            or format_usd(total_spending.spent) != format_usd(cost)
        ):
            lines.append(str(total_spending))
        if stop_error:
            lines.append(str(stop_error))
        details |= {
            "cost": cost,
            "statuses": dict(self.status_counts),
            "blocked_share": failure_counts.get("blocked", 0) / (result_count or 1),
        }
        has_only_failures = bool(failure_counts.keys() - {"blocked"}) and not self.status_counts["ok"]
        return Outcome(
            self.job,
            "\n  ".join(lines),
            details,
            "stopped" if stop_error else "failed" if has_only_failures else "done",
        )
