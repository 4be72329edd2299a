"""Write the saved measurements of benchmarks/pipeline.py between the markers of docs/methods/benchmarks.md."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path

from pipeline_steps import SCALE_COMMANDS, STEPS

ROOT = Path(__file__).parents[1]
PAGE_PATH, RESULTS_DIRECTORY = ROOT / "docs/methods/benchmarks.md", ROOT / "build/bench"
IMAGE_COUNTS, EMBEDDING_COUNTS, PAPER_IMAGE_COUNT = {"small": 200, "large": 2000}, (100_000, 1_000_000), 5_000_000


def _format_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 20 else 0}f} s"


def _format_cell(measurement: dict[str, float] | None, sign: str = "") -> str:
    if measurement and math.isnan(measurement["seconds"]):
        return "**failed**"
    return f"{_format_seconds(measurement['seconds'])}, {sign}{measurement['gb']:.2f} GB" if measurement else ""


def format_commands_table(small_results: dict, large_results: dict) -> str:
    rows = [
        [f"`{step.name}`", step.note, _format_cell(small_step["command"]), _format_cell(large_step["command"])]
        + [_format_cell(result["call"], "+") for result in (small_step, large_step)]
        for step, small_step, large_step in zip(STEPS, small_results["steps"], large_results["steps"], strict=True)
    ]
    sizes = [f"{count:,}" for count in IMAGE_COUNTS.values()]
    return _format_table(
        ["Command", "", *(f"{count} images" for count in sizes), *(f"Python, {count}" for count in sizes)], rows
    )


def format_pages_table(*parts: dict) -> str:
    page_timings = [part["pages"] for part in parts]
    rows = [
        [
            name,
            *(
                _format_seconds(timings["views"][name][phase])
                for phase in ("first", "later")
                for timings in page_timings
            ),
        ]
        for name in page_timings[0]["views"]
    ]
    header = ["View", *(f"{phase}, {count:,}" for phase in ("First", "Later") for count in IMAGE_COUNTS.values())]
    startup_times = " and ".join(_format_seconds(timings["opened"]) for timings in page_timings)
    memory = " and ".join(f"{timings['gb']:.2f}" for timings in page_timings)
    summary = (
        f"The first page after the start takes {startup_times}. The server's peak, with its workers, is {memory} GB."
    )
    return f"{_format_table(header, rows)}\n\n{summary}"


def format_scale_table(part: dict) -> str:
    small_run, large_run = (part["sizes"][str(count)] for count in EMBEDDING_COUNTS)

    def extrapolate(small: float, large: float) -> float:
        """Extrapolate linearly to `PAPER_IMAGE_COUNT`, with the slope clamped to at least 0."""
        return large + max(large - small, 0) * (PAPER_IMAGE_COUNT - EMBEDDING_COUNTS[1]) / (
            EMBEDDING_COUNTS[1] - EMBEDDING_COUNTS[0]
        )

    rows = []
    for command in SCALE_COMMANDS:
        small, large = small_run["steps"][command], large_run["steps"][command]
        estimate = (
            f"{extrapolate(small['seconds'], large['seconds']):.0f} s, {extrapolate(small['gb'], large['gb']):.1f} GB"
        )
        rows.append(
            [
                f"`{command}`",
                _format_cell(small),
                _format_cell(large),
                f"{large['seconds'] / small['seconds']:.1f}",
                estimate,
            ]
        )
    small, large = small_run["disk"], large_run["disk"]
    rows.append(
        [
            "Workspace on disk",
            f"{small:.2f} GB",
            f"{large:.1f} GB",
            f"{large / small:.1f}",
            f"{extrapolate(small, large):.0f} GB",
        ]
    )
    return _format_table(
        ["", *(f"{count:,}" for count in EMBEDDING_COUNTS), "Ratio", f"{PAPER_IMAGE_COUNT:,}, extrapolated"], rows
    )


def write_tables() -> None:
    """Update each table whose parts have all been run with the current `STEPS`."""
    results = {path.stem: json.loads(path.read_text()) for path in RESULTS_DIRECTORY.glob("*.json")}
    steps = [step.command for step in STEPS]
    results = {
        name: part
        for name, part in results.items()
        if name == "scale" or [entry["step"] for entry in part["steps"]] == steps
    }
    text = PAGE_PATH.read_text()
    tables = {
        "commands": (format_commands_table, IMAGE_COUNTS),
        "pages": (format_pages_table, IMAGE_COUNTS),
        "scale": (format_scale_table, ["scale"]),
    }
    for marker, (format_table, parts) in tables.items():
        if results.keys() >= set(parts):
            start, end = f"<!-- bench: {marker} -->", "<!-- end -->"
            prefix, suffix = re.split(f"{start}.*?{end}", text, flags=re.DOTALL)
            text = f"{prefix}{start}\n\n{format_table(*map(results.get, parts))}\n\n{end}{suffix}"
    PAGE_PATH.write_text(text)
