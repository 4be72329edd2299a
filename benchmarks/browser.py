"""Time page changes in Chromium, on a real workspace and on a synthetic one of a million images.

python benchmarks/browser.py SMALL LARGE [--views 200]

LARGE is built from SMALL if it does not exist. A change is timed from the click until the script has ended and every
image and chart is rendered. Each page is opened once first; after that its concept, group or image is a new one in
every view. The server's memory is read from /proc, so this needs Linux.
"""

import argparse
import math
import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np
import pandas as pd
from large_workspace import build_large_workspace

from interp import Workspace
from tests.support.browser import IS_SETTLED_SCRIPT, open_browser_page, start_server

SMALL_ROUNDS = 4
_NAVIGATION_SCRIPT = f"""async (address) => {{
  const link = Object.assign(document.createElement("a"), {{ href: address }});
  const app = document.querySelector("[data-test-script-state]");
  const begun = new Promise((resolve) => new MutationObserver((_, observer) => resolve(observer.disconnect()))
    .observe(app, {{ attributeFilter: ["data-test-script-state"] }}));
  document.querySelector(".louvre .top").append(link);
  const start = performance.now();
  link.click();
  link.remove();
  await begun;
  while (!({IS_SETTLED_SCRIPT})()) await new Promise(requestAnimationFrame);
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  if (document.querySelector("[data-testid=stException], [data-testid=stAlertContentError]")) throw Error(address);
  return (performance.now() - start) / 1000;
}}"""


def generate_view_urls(path: Path) -> Iterator[dict[str, str]]:
    """Yield an endless sequence of dicts, each with a random URL for every kind of view."""
    reader, rng = Workspace(path).read(), np.random.default_rng(0)
    members = reader.record_index.members
    concepts = reader.concepts.dropna(subset="category")

    def choose_group(kind: str) -> str:
        return rng.choice([f"{key[0]}:{key[1]}" for key in members if key[0] == kind] or [""])

    while True:
        concept = concepts.iloc[rng.integers(len(concepts))]
        views = {
            "overview": ("./", {}),
            "gallery": ("concepts", {"page": rng.integers(1, max(len(concepts) // 24, 1) + 1)}),
            "concept": ("concept", {"id": concept.concept}),
            "map": ("concepts", {"view": "map", "order": rng.choice(["", "common", "peak", "number"])}),
            "taxonomy": ("taxonomy", {"category": rng.choice(["", concept.category])}),
            "artist": ("artists", {"g": choose_group("artwork")}),
            "search": ("concepts", {"q": concept.category_name.split()[0]}),
            "generator": ("generators", {"g": choose_group("generated")}),
            "compare": ("compare", {"a": choose_group("artwork"), "b": choose_group("generated")}),
            "artists": ("artists", {}),
            "generators": ("generators", {}),
            "image": ("image", {"id": reader.top_ids(concept.concept)[0]}),
            "review": ("review", {"id": concept.concept}),
            "runs": ("runs", {}),
        }
        yield {name: f"{page}?{urlencode(parameters)}" for name, (page, parameters) in views.items()}


def read_memory_gb(pid: int | str, field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e9


def read_cpu_seconds(pid: int) -> float:
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


class PageTimings(NamedTuple):
    startup_seconds: float
    cold_seconds: dict[str, float]
    table: pd.DataFrame
    peak_gb: float
    workers_gb: float


def time_pages(path: Path, round_count: int, extra_urls: Mapping[str, str]) -> PageTimings:
    """Time each kind of view once cold and in `round_count` more rounds, with the named `extra_urls` too."""
    first_round, *later_rounds = (urls | dict(extra_urls) for urls in islice(generate_view_urls(path), 1 + round_count))
    views = [view for urls in later_rounds for view in urls.items()]
    with start_server(path) as (server, port), open_browser_page() as page:
        start = time.perf_counter()
        page.goto(f"http://127.0.0.1:{port}/runs")
        page.wait_for_function(IS_SETTLED_SCRIPT)
        startup_seconds = time.perf_counter() - start
        cold_seconds = {name: page.evaluate(_NAVIGATION_SCRIPT, url) for name, url in first_round.items()}
        rows = []
        for name, url in views:
            start_cpu, seconds = read_cpu_seconds(server.pid), page.evaluate(_NAVIGATION_SCRIPT, url)
            rows.append((name, seconds, read_cpu_seconds(server.pid) - start_cpu, read_memory_gb(server.pid, "VmRSS")))
        peak_gb = read_memory_gb(server.pid, "VmHWM")
        children = subprocess.run(["pgrep", "-P", str(server.pid)], capture_output=True, text=True).stdout.split()
        workers_gb = sum(read_memory_gb(int(child), "VmRSS") for child in children)
    return PageTimings(
        startup_seconds,
        cold_seconds,
        pd.DataFrame(rows, columns=["view", "seconds", "server_cpu", "memory"]),
        peak_gb,
        workers_gb,
    )


def report_page_timings(path: Path, round_count: int) -> pd.DataFrame:
    startup_seconds, cold_seconds, table, peak_gb, workers_gb = time_pages(path, round_count, {})
    quarters = ", ".join(f"{gb:.2f}" for gb in table.memory.groupby(table.index * 4 // len(table)).median())
    print(f"{path}: opened in {startup_seconds:.1f} s; the slowest first view took {max(cold_seconds.values()):.1f} s")
    print(f"  {len(table)} views: median {table.seconds.median():.2f} s, 90% under {table.seconds.quantile(0.9):.2f} s")
    print(f"  server memory: peak {peak_gb:.2f} GB; by quarter of the views {quarters} GB")
    print(f"  its search worker: {workers_gb:.2f} GB")
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("small", type=Path)
    parser.add_argument("large", type=Path)
    parser.add_argument("--views", type=int, default=200)
    arguments = parser.parse_args()
    if not arguments.large.exists():
        build_large_workspace(arguments.small, arguments.large)
    round_count = math.ceil(arguments.views / len(next(generate_view_urls(arguments.small))))
    tables = {
        "small": report_page_timings(arguments.small, min(round_count, SMALL_ROUNDS)),
        "large": report_page_timings(arguments.large, round_count),
    }
    medians = pd.concat(
        {name: table.groupby("view")[["seconds", "server_cpu"]].median() for name, table in tables.items()}, axis=1
    )
    medians["large", "ratio"] = medians.large.seconds / medians.small.seconds
    print(medians.round(2).to_string())
    print(f"Large against small: {tables['large'].seconds.median() / tables['small'].seconds.median():.2f}x")
