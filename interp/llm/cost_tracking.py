"""Cost accounting for one job and model: the amount to reserve for each call, and its rows in the request log."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import ValidationError

from interp.llm.pricing import TokenCounts, TokenPrices, resolve_prices
from interp.llm.types import ChatReply, ChatRequest, ChatResult
from interp.runtime.budget import Budget, format_usd
from interp.runtime.context import Context
from interp.runtime.spending import list_request_logs
from interp.settings import ModelSettings
from interp.workspace.atomic_files import hash_values
from interp.workspace.errors import CorruptFileError
from interp.workspace.request_log import RequestLog
from sae.errors import JobStoppedError

_USAGE_SAMPLE_SIZE = 200


def load_calibrated_prices(context: Context, job: str, model: ModelSettings) -> TokenPrices:
    """Return the prices of `model`, with the token counts that it recently billed in any of the request logs."""
    prices = resolve_prices(model, context.settings.hosted.max_tokens)
    job_usage: defaultdict[bool, list[TokenCounts]] = defaultdict(list)
    for request_log in list_request_logs(context).values():
        with suppress(CorruptFileError):  # `compute_spending` reports it.
            for call in request_log.get_recent_usage(model.source, _USAGE_SAMPLE_SIZE):
                token_counts, has_image = (call["input_tokens"], call["output_tokens"]), bool(call["has_image"])
                prices.record_usage(*token_counts, has_image=has_image)
                if call["job"] == job:
                    job_usage[has_image].append(token_counts)
    mean_usage = {
        has_image: (round(fmean(counts[0] for counts in usage)), round(fmean(counts[1] for counts in usage)))
        for has_image, usage in job_usage.items()
    }
    return replace(prices, mean_usage=mean_usage)


class PendingCall(NamedTuple):
    """A logged call that has not ended, with the US dollars reserved for it."""

    id: int
    request: ChatRequest[Any]
    reserved_cost: float


class CostTracker:
    """Computes the cost of the calls of `job` to `source`, and records them in `request_log`."""

    def __init__(self, request_log: RequestLog, budget: Budget, prices: TokenPrices, job: str, source: str) -> None:
        self.request_log, self.budget, self.prices, self.job, self.source = request_log, budget, prices, job, source

    def get_max_cost(self, request: ChatRequest[Any], *, batch: bool = False) -> float:
        """Return the US dollars to reserve for `request`."""
        return self.prices.compute_cost(*self.prices.get_max_tokens(request), batch=batch)

    def make_budget_error(self, amount: float) -> JobStoppedError:
        """Return the error for a call whose maximum cost `amount` would exceed the cost limit."""
        cause = f"Stopped at {format_usd(self.budget.spent)}: another call could cost {format_usd(amount)} and pass"
        if self.budget.cost_limit == self.budget.max_cost:
            return JobStoppedError(f"{cause} --max-cost. Run it again to spend more.")
        if self.budget.cost_limit == self.budget.agreed_limit:
            return JobStoppedError(f"{cause} the highest estimate. Run it again for a new one, or give --max-cost.")
        collect_hint = "collect the running batches, or " if self.request_log.count_batched_calls("label") else ""
        return JobStoppedError(
            f"{cause} the budget. To go on, {collect_hint}raise `budget` under [hosted] in louvre.toml."
        )

    def log_requests(
        self, requests: Sequence[ChatRequest[Any]], reserved_costs: Sequence[float], batch: str | None
    ) -> list[PendingCall]:
        """Insert `requests` into the request log with their `reserved_costs`, before they are sent."""
        rows = [
            {
                "key": request.compute_key(self.source),
                "job": self.job,
                "source": self.source,
                "subject": request.subject,
            }
            | {"picture": request.image and request.image.id, "prompt": hash_values(request.prompt)}
            | {"note": request.note, "batch": batch, "cost": amount}
            for request, amount in zip(requests, reserved_costs, strict=True)
        ]
        return list(map(PendingCall, self.request_log.insert_calls(rows), requests, reserved_costs, strict=True))

    def log_replies(
        self, replies: Mapping[int, ChatReply], pending_calls: Sequence[PendingCall], *, batch: bool
    ) -> tuple[list[ChatResult], float]:
        """Parse and store `replies`, which are keyed by call id. Return the results and their total cost."""
        chat_results, rows = [], {}
        for call in pending_calls:
            reply, cost = replies[call.id], call.reserved_cost  # Without token counts, assume the maximum cost.
            if reply.input_tokens is not None and reply.output_tokens is not None:
                cost = self.prices.compute_cost(reply.input_tokens, reply.output_tokens, batch=batch)
                self.prices.record_usage(reply.input_tokens, reply.output_tokens, has_image=bool(call.request.image))
            chat_result, reason = parse_reply(call.request, reply)
            chat_results.append(chat_result)
            rows[call.id] = {
                "status": chat_result.status,
                "reply": _replace_surrogates(reply.text),
                "reason": _replace_surrogates(reason),
                "model_version": reply.model_version,
                "input_tokens": reply.input_tokens,
                "output_tokens": reply.output_tokens,
                "cost": cost,
            }
        self.request_log.update_calls(rows)
        return chat_results, sum(row["cost"] for row in rows.values())  # type: ignore[misc]


def make_unbilled_reply(reason: str) -> ChatReply:
    return ChatReply("failed", reason=reason, input_tokens=0, output_tokens=0)


def parse_reply(request: ChatRequest[Any], reply: ChatReply) -> tuple[ChatResult, str]:
    """Validate `reply` against the schema of `request`. Return the result and the reason for its status."""
    if reply.status != "ok":
        return ChatResult(request, reply.status), reply.reason
    try:
        return ChatResult(request, "ok", request.parse_reply(reply.text)), reply.reason
    except ValidationError as error:
        first_error = error.errors()[0]
        return ChatResult(
            request, "malformed"
        ), f"{'.'.join(map(str, first_error['loc']))} {first_error['msg']}".strip()
    except ValueError as error:
        return ChatResult(request, "malformed"), str(error)


def _replace_surrogates(text: str) -> str:
    """Return `text` without unpaired surrogates, which JSON can contain and SQLite cannot store."""
    return text.encode(errors="replace").decode()
