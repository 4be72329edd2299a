"""The part of benchmarks/pipeline.py that imports louvre. It runs in a worker process."""

import gc
import importlib
import pkgutil
import time
from contextlib import chdir
from pathlib import Path

import browser
import typer

from interp import Workspace
from interp.cli.main import app
from sae.errors import LouvreError

# Modules that louvre imports only when a model is loaded.
_LAZY_MODULES = """transformers.models.dinov2.modeling_dinov2 transformers.models.idefics3.modeling_idefics3
transformers.models.auto.processing_auto diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion
timm peft openai""".split()  # noqa: SIM905


def list_commands() -> set[str]:
    """Return the commands of `louvre --help`, with each subcommand listed separately."""
    names = set()
    for name, command in typer.main.get_command(app).commands.items():
        names |= {f"{name} {subcommand}" for subcommand in getattr(command, "commands", ())} or {name}
    return names


def preload_modules() -> None:
    """Import every module that a call may need, except FAISS, Ray and the CUDA kernels."""
    for package in map(importlib.import_module, ("sae", "steering", "interp")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not any(word in module.name for word in ("worker", "cluster", "cuda")):
                importlib.import_module(module.name)
    for name in _LAZY_MODULES:
        importlib.import_module(name)


def get_template_fields(directory: Path) -> dict[str, object]:
    """Return the values of the placeholders in the steps' commands and calls."""
    workspace = Workspace(directory / "louvre-workspace")
    dictionary_ids = [row["id"] for row in sorted(workspace.dictionaries(), key=lambda row: not row["current"])]
    concept = workspace.read().concepts.mean_activation.idxmax()
    return {"current": dictionary_ids[0], "other": dictionary_ids[1], "concept": concept}


def time_call(directory: Path, code: str, hosted_settings: dict[str, object]) -> dict[str, float]:
    """Evaluate `code` in `directory`; return its wall seconds, CPU seconds and increase in peak memory."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak memory.
    initial_gb, start, cpu = browser.read_memory_gb("self", "VmRSS"), time.perf_counter(), time.process_time()
    with chdir(directory):
        result = eval(code, {"Workspace": Workspace, "w": Workspace(), "hosted": hosted_settings})
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    for outcome in result if isinstance(result, list) else [result]:
        if getattr(outcome, "state", None) in ("failed", "stopped"):
            raise LouvreError(str(outcome))
    return {"seconds": seconds, "cpu": cpu, "gb": max(browser.read_memory_gb("self", "VmHWM") - initial_gb, 0)}


def measure_pages(directory: Path) -> dict[str, object]:
    extra_urls = {"audit": "audit", "monitor": "monitor", "studio": "studio"}
    timings = browser.time_pages(directory / "louvre-workspace", 3, extra_urls)
    warm_views = timings.table.groupby("view").seconds.median()
    views = {name: {"first": seconds, "later": warm_views[name]} for name, seconds in timings.cold_seconds.items()}
    return {"views": views, "opened": timings.startup_seconds, "gb": timings.peak_gb + timings.workers_gb}
