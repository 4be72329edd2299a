"""Checks of what a run needs: a device, models, disk space and API keys. Nothing is downloaded or sent."""

import os
import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from interp.llm.clients import create_client
from interp.llm.pricing import resolve_prices
from interp.progress import Outcome
from interp.runtime.budget import format_usd
from interp.runtime.context import Context
from interp.runtime.executor import explain_missing_ray
from interp.settings import MODEL_SECTIONS, ModelSettings, Settings
from interp.text import format_count
from sae.errors import LouvreError
from sae.hub import find_cached_model, get_download_size
from steering.paper_results import KANDINSKY, KANDINSKY_ENCODER, KANDINSKY_REVISION

MIN_FREE_BYTES = 10**9
_BYTES_PER_IMAGE = 25_000  # A thumbnail, an embedding, its copy in the image index, and codes.
_EXTRAS = {"ray": ("ray", "--ray"), "finetune": ("peft", "`louvre finetune`")}


class RequiredModel(NamedTuple):
    """The repository or directory of a model, in the argument order of the cache lookup in `sae.hub`."""

    name: str
    subfolder: str = ""
    revision: str | None = None
    library: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.subfolder})" if self.subfolder else self.name

    @property
    def is_cached(self) -> bool:
        return find_cached_model(*self) is not None


def get_required_models(context: Context) -> dict[str, list[RequiredModel]]:
    """Return the models that each role, such as "encoder" or "label", loads on this machine."""
    settings = context.settings
    if not context.has_images:
        return {}
    encoder = settings.encoder
    models_by_role = {"encoder": [RequiredModel(encoder.model, encoder.subfolder, encoder.revision, encoder.library)]}
    if settings.decoder != "inversion":
        models_by_role["decoder"] = [
            RequiredModel(KANDINSKY, component, KANDINSKY_REVISION) for component in ("unet", "movq")
        ]
    models_by_role |= {
        job: [RequiredModel(model.model)] for job, model in _iter_model_settings(settings) if model.provider == "local"
    }
    if "taxonomy" in models_by_role:
        models_by_role["taxonomy"].append(RequiredModel(settings.taxonomy.embedder))
    return models_by_role


def _iter_model_settings(settings: Settings) -> Iterator[tuple[str, ModelSettings]]:
    return ((job, getattr(settings, job)) for job in MODEL_SECTIONS)


def check_device(context: Context) -> Outcome:
    """Report the device and its fastest precision. Fails for Kandinsky's encoder on a CPU."""
    import torch

    from sae.ops.devices import find_device, get_fast_dtype

    device = find_device(context.settings.device)
    precision = str(get_fast_dtype(device)).removeprefix("torch.")
    if device.type == "cuda":
        gpu_properties = torch.cuda.get_device_properties(device)
        message = f"{gpu_properties.name} with {_format_size(gpu_properties.total_memory)}, fastest in {precision}."
    else:
        message = f"{device.type} with {format_count(torch.get_num_threads(), 'thread')}, fastest in {precision}."
    if context.settings.encoder.precision == "bfloat16" != precision:
        message += " This workspace embeds in bfloat16, which is slow here."
    details = {"device": str(device), "precision": precision}
    if device.type == "cpu" and context.settings.encoder.model == KANDINSKY_ENCODER:
        message += " Kandinsky's models need a GPU to finish in good time. Use one, or --preset local."
        return Outcome("device", message, details, "failed")
    return Outcome("device", message, details)


def check_weights(role: str, required_models: list[RequiredModel], counted_models: set[RequiredModel]) -> Outcome:
    """Report whether the `required_models` of `role` are cached, and how many bytes must be downloaded.

    `counted_models` holds the models whose download another role has counted, and is updated.
    """
    sentences, byte_count = [], 0
    for model in required_models:
        if model.is_cached:
            sentences.append(f"{model} is on this machine.")
            continue
        download_bytes = get_download_size(
            *model, error_hint="Check the name and the connection, or give a local directory."
        )
        sentences.append(f"{model} will be downloaded ({_format_size(download_bytes)}).")
        byte_count += 0 if model in counted_models else download_bytes
        counted_models.add(model)
    return Outcome(
        role, " ".join(sentences), {"models": [model.name for model in required_models], "download": byte_count}
    )


def check_disk_space(context: Context, download_bytes: int) -> Outcome:
    """Check that the workspace and the model cache are writable and have space, given `download_bytes`."""
    from huggingface_hub import constants

    workspace_directory, cache_directory = (
        _find_existing_ancestor(context.store.root),
        _find_existing_ancestor(Path(constants.HF_HUB_CACHE)),
    )
    if not (workspace_directory.is_dir() and os.access(workspace_directory, os.W_OK)):
        raise LouvreError(f"{workspace_directory} cannot be written to. Give -w another directory.")
    if download_bytes and (
        not os.access(cache_directory, os.W_OK) or shutil.disk_usage(cache_directory).free < download_bytes
    ):
        raise LouvreError(
            f"{cache_directory} cannot take {_format_size(download_bytes)} of models. Free some space, or set HF_HOME "
            "elsewhere."
        )
    free_bytes = shutil.disk_usage(workspace_directory).free - (
        download_bytes if workspace_directory.stat().st_dev == cache_directory.stat().st_dev else 0
    )
    if free_bytes < MIN_FREE_BYTES:
        raise LouvreError(
            f"Only {_format_size(free_bytes)} would be free in {workspace_directory}. Free some space, or give -w "
            "another directory."
        )
    image_capacity = float(f"{free_bytes / _BYTES_PER_IMAGE:.1g}")
    return Outcome(
        "disk",
        f"{_format_size(free_bytes)} free in {workspace_directory}: enough for about {image_capacity:,.0f} images.",
        {"free": free_bytes},
    )


def get_hosted_jobs(context: Context) -> dict[str, ModelSettings]:
    return {job: model for job, model in _iter_model_settings(context.settings) if model.is_hosted}


def check_api_key(context: Context, job: str, model: ModelSettings) -> Outcome:
    """Check that `model` has an API key and a price. Sends no request."""
    create_client(model, context.settings.hosted)
    prices = resolve_prices(model, context.settings.hosted.max_tokens)
    price = f"{format_usd(prices.input)} in and {format_usd(prices.output)} out for a million tokens"
    return Outcome(job, f"{model.source} is set up, at {price}. Nothing was sent.", {"source": model.source})


def check_extras() -> Iterator[Outcome]:
    """Yield whether each optional dependency is installed."""
    for extra, (module, feature) in _EXTRAS.items():
        if find_spec(module):
            yield Outcome(extra, f"{module} is installed.")
        elif module == "ray":
            yield Outcome(extra, f"Only {feature} needs ray. {explain_missing_ray()}", state="skipped")
        else:
            yield Outcome(
                extra, f'Only {feature} needs {module}: pip install "louvre-interp[{extra}]".', state="skipped"
            )


def _find_existing_ancestor(path: Path) -> Path:
    return next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 10**9 else f"{max(byte_count, 0) / 1e6:.0f} MB"
