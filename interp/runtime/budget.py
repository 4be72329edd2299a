"""The spending limit of one command on hosted models, across all its stages."""

import math
import threading

from sae.errors import UserError


class Budget:
    """A hard cost limit in USD: a request starts only after its maximum cost has been reserved."""

    def __init__(self, max_cost: float | None = None, *, dry_run: bool = False, yes: bool = False) -> None:
        if max_cost is not None and not 0 <= max_cost < math.inf:
            raise UserError(f"--max-cost takes dollars, 0 or more, not {max_cost}.")
        self.max_cost, self.dry_run, self.yes = max_cost, dry_run, yes
        self.spent = 0.0
        self._reserved_costs: list[float] = []
        self._workspace_limit = math.inf
        """The limit that the workspace's budget imposes on this command."""
        self.agreed_limit = math.inf
        """The limit on `spent` that follows from the estimate that the user confirmed for the current job."""
        self._condition = threading.Condition()

    def set_agreed_cost(self, amount: float) -> None:
        """Limit further spending to the confirmed `amount`, replacing the limit of the previous job."""
        self.agreed_limit = self.spent + amount

    def limit_spending(self, remaining_budget: float) -> None:
        """Limit further spending and reservations to `remaining_budget`, even if `max_cost` allows more."""
        with self._condition:
            self._workspace_limit = self.spent + sum(self._reserved_costs) + remaining_budget

    @property
    def cost_limit(self) -> float:
        """The lowest of `max_cost`, `agreed_limit` and the limit that the workspace's budget imposes."""
        return min(math.inf if self.max_cost is None else self.max_cost, self.agreed_limit, self._workspace_limit)

    def reserve_cost(self, amount: float, *, wait: bool = False) -> bool:
        """Reserve `amount` and return True, or return False if it exceeds the remaining budget.

        With `wait`, block until the requests in flight have settled before returning False, because most cost far less
        than their reservation.
        """
        with self._condition:
            while self.spent + sum(self._reserved_costs) + amount > self.cost_limit:
                if not (wait and self._reserved_costs):
                    return False
                self._condition.wait()
            self.force_reservation(amount)
            return True

    def get_remaining_budget(self) -> float:
        """Return the cost limit minus the spent and reserved amounts."""
        with self._condition:
            return self.cost_limit - self.spent - sum(self._reserved_costs)

    def force_reservation(self, amount: float, *, from_earlier_command: bool = False) -> None:
        """Reserve `amount` even if it exceeds the remaining budget.

        With `from_earlier_command`, the workspace's budget and an earlier confirmation already account for it.
        """
        with self._condition:
            if from_earlier_command:
                self._workspace_limit += amount
                self.agreed_limit += amount
            self._reserved_costs.append(amount)

    def settle_reservation(self, reserved_cost: float, cost: float, *, from_earlier_command: bool = False) -> None:
        """Release the reservation `reserved_cost` and add the actual `cost` to `spent`."""
        with self._condition:
            self._reserved_costs.remove(reserved_cost)
            self.spent += cost
            if from_earlier_command:
                self.agreed_limit -= reserved_cost - cost
            self._condition.notify_all()


def _count_decimals(amount: float) -> int:
    return 2 if amount >= 0.1 or not amount else 1 - math.floor(math.log10(amount))


def format_usd(amount: float) -> str:
    """Format `amount` in USD, with two significant digits below $0.10."""
    return f"${amount:,.{_count_decimals(amount)}f}"


def round_up_usd(amount: float) -> float:
    """Round `amount` up to the precision of `format_usd`, so that a displayed limit is the enforced one."""
    scale = 10 ** _count_decimals(amount)
    return math.ceil(amount * scale) / scale
