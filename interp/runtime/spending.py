"""A workspace's total spending on hosted models, across all commands and dictionaries."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from interp.runtime.budget import format_usd
from interp.runtime.context import Context
from interp.workspace.errors import CorruptFileError
from interp.workspace.request_log import RequestLog, get_doctor_request_log


@dataclass(frozen=True)
class Spending:
    """Spending totals in USD. The field names are keys of `status --json`."""

    spent: float
    by_job: dict[str, float]
    assumed: float
    """The part of `spent` for requests that returned no token counts, each counted at its maximum cost."""
    set_aside: float
    """The maximum cost of the pending requests and batches."""
    budget: float | None
    left: float | None
    """`budget` minus `spent` and `set_aside`, or None without a budget."""
    unread: list[str]
    """The ids of dictionaries whose request log is corrupt and therefore excluded."""

    def __bool__(self) -> bool:
        return bool(self.spent or self.set_aside or self.unread) or self.budget is not None

    def __str__(self) -> str:
        job_costs = ", ".join(f"{job} {format_usd(cost)}" for job, cost in self.by_job.items())
        breakdown = f" ({job_costs})" if len(self.by_job) > 1 else ""
        sentences = [f"Spent in all: {format_usd(self.spent)}{breakdown}."]
        if self.assumed:
            sentences.append(f"Of that, {format_usd(self.assumed)} is the worst case for calls whose cost is unknown.")
        if self.set_aside:
            sentences.append(f"Set aside for requests that have not ended: {format_usd(self.set_aside)}.")
        if self.budget is not None:
            sentences.append(f"Left of the {format_usd(self.budget)} budget: {format_usd(round(self.left or 0, 4))}.")
        if self.unread:
            sentences.append(
                f"That leaves out the damaged ledger of {', '.join(self.unread)}: `louvre status --verify`."
            )
        return " ".join(sentences)


def list_request_logs(context: Context) -> dict[str, RequestLog]:
    """Return the request log of each dictionary by id, and that of `doctor` under its name."""
    request_logs = {store.id: store.request_log for store in context.store.list_all_dictionary_stores()}
    return request_logs | {"doctor": get_doctor_request_log(context.store.root)}


@contextmanager
def enforce_workspace_budget(context: Context) -> Iterator[None]:
    """Limit `context.budget` to the remaining workspace budget, if one is set.

    The budget lock is held meanwhile, because two concurrent jobs could each spend the remainder.
    """
    if context.settings.hosted.budget is None:
        yield
        return
    with context.store.lock_artefact("budget"):
        context.budget.limit_spending(compute_spending(context, strict=True).left or 0)
        yield


def compute_spending(context: Context, *, strict: bool = False) -> Spending:
    """Sum all request logs of the workspace.

    A corrupt log raises only if `strict`. Otherwise it is listed in `unread`, so that other dictionaries stay usable.
    """
    cost_by_job: defaultdict[str, float] = defaultdict(float)
    assumed_cost = reserved_cost = 0.0
    unread_ids = []
    for log_id, request_log in list_request_logs(context).items():
        try:
            cost_rows = request_log.summarize_costs()
        except CorruptFileError:
            if strict:
                raise
            unread_ids.append(log_id)
            continue
        for row in cost_rows:
            cost_by_job[row["job"]] += row["spent"]
            assumed_cost += row["assumed"]
            reserved_cost += row["set_aside"]
    spent_cost, budget = sum(cost_by_job.values(), 0.0), context.settings.hosted.budget
    remaining_budget = None if budget is None else max(budget - spent_cost - reserved_cost, 0.0)
    return Spending(
        spent_cost,
        {job: cost for job, cost in cost_by_job.items() if cost},
        assumed_cost,
        reserved_cost,
        budget,
        remaining_budget,
        unread_ids,
    )
