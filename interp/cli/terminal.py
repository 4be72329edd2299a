"""Terminal output: progress on stderr, results on stdout. Text from files and models is never parsed as markup."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from interp.progress import Outcome, Progress

_LOG_INTERVAL_SECONDS = 15
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def print_text(text: str, *, error: bool = False) -> None:
    """Print `text` with control characters replaced, on stderr if `error` and otherwise on stdout."""
    print(_CONTROL_CHARACTERS.sub("?", text), file=sys.stderr if error else sys.stdout, flush=True)


class Terminal(Progress):
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._printed_outcomes: list[Outcome] = []

    @property
    def is_interactive(self) -> bool:
        """Whether a user can see a question and answer it."""
        return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()

    def say(self, text: str) -> None:
        print_text(text, error=True)

    def confirm(self, question: str) -> bool:
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        answer = sys.stdin.readline()
        if not sys.stdin.isatty():
            self.say("")
        return answer.strip().lower() in ("y", "yes")

    def finished(self, outcome: Outcome) -> None:
        has_failed = outcome.state == "failed"
        print_text(
            f"{outcome.stage} failed: {outcome.message}" if has_failed else str(outcome),
            error=self._as_json or has_failed,
        )
        self._printed_outcomes.append(outcome)

    @contextmanager
    def task(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        if total and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
            with progress.Progress(*columns, console=Console(stderr=True), transient=True) as progress_display:
                task_id = progress_display.add_task(name, total=total)
                yield lambda completed_count: progress_display.update(task_id, completed=completed_count)
            return
        last_log_time = time.monotonic()

        def log_progress(completed_count: int) -> None:
            nonlocal last_log_time
            if completed_count == total or time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                self.say(f"{name}: {completed_count:,} of {total:,}")

        yield log_progress

    def print_result(self, json_payload: Any, text: str) -> None:
        """Print `json_payload` as JSON if `--json` was passed, and otherwise `text`."""
        print_text(json.dumps(json_payload, indent=2) if self._as_json else text)

    def report_outcomes(self, job_result: Outcome | Sequence[Outcome]) -> None:
        """Print the outcomes in `job_result` not yet printed. Exit with 1 if one failed, or 3 if one stopped early."""
        outcomes = [job_result] if isinstance(job_result, Outcome) else job_result
        if self._as_json:
            self.print_result(
                asdict(job_result) if isinstance(job_result, Outcome) else {"stages": list(map(asdict, job_result))}, ""
            )
        else:
            for outcome in outcomes:
                if outcome not in self._printed_outcomes:
                    self.finished(outcome)
        for state, exit_code in (("failed", 1), ("stopped", 3)):
            if any(outcome.state == state for outcome in outcomes):
                raise SystemExit(exit_code)
