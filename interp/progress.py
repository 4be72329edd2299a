"""How jobs report: progress while they run, and an outcome when they end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from sae.errors import LouvreError


@dataclass(frozen=True)
class Outcome:
    """The result of one stage: a `message` for the user, and `details` for programs."""

    stage: str
    message: str
    details: dict[str, Any] = field(default_factory=dict)
    state: Literal["done", "skipped", "failed", "stopped"] = "done"

    def __str__(self) -> str:
        return f"{self.stage}: {self.message}"


class Outcomes(list[Outcome]):
    """The outcomes of several stages: a list that a notebook displays as one table."""


class Progress:
    """The progress reporter that prints nothing. The command line and notebooks subclass it."""

    def say(self, text: str) -> None:
        """Show the status message `text` to the user."""

    def confirm(self, question: str) -> bool:
        """Ask the user a yes-or-no `question`. Return False if the session is not interactive."""
        return False

    def finished(self, outcome: Outcome) -> None:
        """Report the `outcome` of a stage that has just ended."""

    @contextmanager
    def task(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        """Start a task of `total` items, and yield a callback that takes the number of items completed."""
        yield lambda completed_count: None


def run_isolated_stage(stage: str, job: Callable[[], Outcome]) -> Outcome:
    """Run `job`, and return a failed outcome for `stage` if it raises a `LouvreError`, such as for a missing model."""
    try:
        return job()
    except LouvreError as error:
        return Outcome(stage, str(error), state="failed")
