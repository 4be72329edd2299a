"""Estimates of a job's request count, token counts and cost, computed before it starts."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from interp.llm.pricing import TokenPrices
from interp.llm.types import ChatRequest
from interp.progress import Outcome
from interp.runtime.budget import format_usd, round_up_usd
from interp.runtime.context import Context
from interp.settings import ModelSettings
from interp.text import format_count
from sae.errors import UserError

# The input tokens that Gemini's lowest paid tier allows in the batch queue.
_LITE_BATCH_QUEUE_TOKENS, _BATCH_QUEUE_TOKENS = 10_000_000, 3_000_000


class CostEstimate:
    """The accumulated tokens and cost of the requests passed to `add`. `image_description` names the images sent."""

    def __init__(
        self, model: ModelSettings, prices: TokenPrices, *, batch: bool, image_description: str = "your images"
    ) -> None:
        self._model, self._prices, self._batch, self._image_description = model, prices, batch, image_description
        self.request_count = self.image_count = self.input_tokens = self.output_tokens = 0
        self.cost = self._total_reservation = self._largest_reservation = 0.0
        self._limit_notes: list[str] = []

    def add_request(self, request: ChatRequest[Any]) -> None:
        """Add the expected and the maximum cost of `request`."""
        batch = self._batch and self.request_count > 0  # The first request is the probe, which is sent online.
        input_tokens, output_tokens = self._prices.estimate_tokens(request)
        self.request_count += 1
        self.image_count += bool(request.image)
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens
        self.cost += self._prices.compute_cost(input_tokens, output_tokens, batch=batch)
        reservation = self._prices.compute_cost(*self._prices.get_max_tokens(request), batch=batch)
        self._total_reservation += reservation
        self._largest_reservation = max(self._largest_reservation, reservation)

    @property
    def max_cost(self) -> float:
        """The cost if every reply is as long as allowed and one request is retried. A confirmation makes it the cap."""
        return round_up_usd(self._total_reservation + self._largest_reservation)

    def add_note(self, note: str) -> None:
        self._limit_notes.append(note)

    def apply_budget(self, remaining_budget: float, limit_name: str) -> None:
        """Add notes on how many requests `remaining_budget` US dollars cover, naming the limit `limit_name`.

        Each request reserves its maximum cost until it ends.
        """
        if not self.max_cost:
            return
        mean_cost, mean_max_cost = self.cost / self.request_count, self._total_reservation / self.request_count
        remaining_count, round_count = self.request_count, 0
        while remaining_count and remaining_budget >= mean_max_cost:
            sent_count = int(min(remaining_count, remaining_budget // mean_max_cost))
            remaining_count -= sent_count
            remaining_budget -= sent_count * mean_cost
            round_count += 1
        if remaining_count:
            covered_text = f"about {self.request_count - remaining_count:,}" if round_count else "none"
            self._limit_notes.append(f"{limit_name} covers {covered_text} of these requests.")
        if self._batch and round_count > 1:
            self._limit_notes.append(
                f"Batches count at their highest price until they end, so it takes about {round_count:,} rounds of up "
                "to a day each. A higher cap, or a lower `max_tokens` under [hosted], takes fewer."
            )

    def __str__(self) -> str:
        prices = self._prices
        batch_note = ", and half that in a batch" if self._batch else ""
        lines = [
            f"{format_count(self.request_count, 'request')} to {self._model.source}, about {self.input_tokens:,} "
            f"tokens in and {self.output_tokens:,} out: about {format_usd(self.cost)}, and at most "
            f"{format_usd(self.max_cost)}.",
            f"A million tokens cost {format_usd(prices.input)} in and {format_usd(prices.output)} out"
            f"{batch_note} ({prices.origin}).",
        ]
        if self.image_count:
            lines.append(f"Each request sends a grid of {self._image_description} to that server.")
        queue_tokens = _LITE_BATCH_QUEUE_TOKENS if "lite" in self._model.model else _BATCH_QUEUE_TOKENS
        if self._batch and self.input_tokens > queue_tokens:
            lines.append(
                f"Gemini's Tier 1 queues {queue_tokens:,} tokens at a time, so there it takes at least "
                f"{math.ceil(self.input_tokens / queue_tokens):,} rounds of up to a day each."
            )
        return "\n  ".join(lines + self._limit_notes)

    def confirm_spending(self, context: Context) -> None:
        """Report the estimate. Without `--max-cost`, require confirmation or `--yes`, and cap the job at `max_cost`."""
        budget = context.budget
        context.progress.say(str(self))
        if self.max_cost and budget.max_cost is None:
            if not (budget.yes or context.progress.confirm("Spend it?")):
                raise UserError("Nothing was spent. Give --max-cost DOLLARS as a cap, or --yes to accept the estimate.")
            budget.set_agreed_cost(self.max_cost)

    def to_outcome(self, job: str, previews: Sequence[Path] = ()) -> Outcome:
        """Return the outcome of a dry run of `job`, listing the image files `previews`."""
        lines = [f"Dry run, nothing sent. {self}"]
        if previews:
            lines += ["The first grids, each beside its prompt:", *map(str, previews)]
        details = {
            "requests": self.request_count,
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "cost": self.cost,
            "most": self.max_cost,
            "grids": list(map(str, previews)),
        }
        return Outcome(job, "\n  ".join(lines), details | {"dry_run": True})


def make_local_dry_run_outcome(job: str, action: str) -> Outcome:
    """Return the outcome of a dry run of a `job` that would perform `action` locally, at no cost."""
    details = {"requests": 0, "input_tokens": 0, "output_tokens": 0, "cost": 0.0, "most": 0.0, "grids": []}
    return Outcome(job, f"Dry run: would {action} on this machine, at no cost.", details | {"dry_run": True})
