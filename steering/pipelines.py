"""Loading a diffusers text-to-image pipeline: safetensors only, no code from the model, no random weights."""

import hashlib
import inspect
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline
from diffusers.pipelines.auto_pipeline import AUTO_TEXT2IMAGE_PIPELINES_MAPPING, SUPPORTED_TASKS_MAPPINGS
from huggingface_hub import model_info, try_to_load_from_cache

from sae.errors import ModelUnavailableError, UserError, summarize_error
from sae.hub import enforce_hub_timeout, hash_all_weights
from sae.ops.devices import find_device, get_fast_dtype
from steering.device_memory import move_to_device

PRECISIONS = ("float32", "bfloat16", "float16")
_INDEX_FILE_NAME = "model_index.json"
_ERROR_HINT = (
    f"Give the hub id or the directory of a diffusers pipeline, with {_INDEX_FILE_NAME} and safetensors weights."
)
_SAFE_OPTIONS = {"use_safetensors": True, "trust_remote_code": False}
_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
_MODEL_BASE_CLASSES = (diffusers.ModelMixin, transformers.PreTrainedModel)


class _MissingWeightsError(Exception):
    """A component's checkpoint lacks a tensor, which the library would initialise randomly."""


class LoadedPipeline(NamedTuple):
    pipeline: Any
    revision: str | None
    """The commit, for a model from the hub."""
    weights: str
    """A hash of the weight files and of the scheduler's configuration."""
    precision: str
    unconfirmed: bool
    """Whether the hub did not confirm the commit, so that this cached copy may be out of date."""


def load_pipeline(
    model: str,
    device: str = "auto",
    precision: str | None = None,
    revision: str | None = None,
    variant: str | None = None,
) -> LoadedPipeline:
    """Load `model`, a hub id or a directory. The default `precision` is bfloat16 on a GPU that has it, else float32."""
    torch_device = find_device(device)
    default_dtype = get_fast_dtype(torch_device) if torch_device.type == "cuda" else torch.float32
    precision = precision or str(default_dtype).removeprefix("torch.")
    if precision not in PRECISIONS:
        raise UserError(f"There is no precision {precision!r}. Choose from {', '.join(PRECISIONS)}.")
    directory = Path(model).expanduser()
    is_local = directory.is_dir()
    if (is_local and not (directory / _INDEX_FILE_NAME).is_file()) or (not is_local and _is_path(model)):
        raise UserError(f"{model} is not a directory with a {_INDEX_FILE_NAME}. {_ERROR_HINT}")
    if is_local and revision:
        raise UserError(f"{model} is a directory, which has no revisions. Drop --revision, or give a hub id.")
    try:
        with suppress_library_logs(), enforce_hub_timeout():
            hub_commit = None if is_local else _fetch_hub_commit(model, revision)
            # Diffusers falls back to its cache after a connection error, but not after a timeout.
            is_offline = not is_local and hub_commit is None and _is_cached(model, revision)
            hub_options: dict[str, Any] = {"revision": revision, "local_files_only": is_offline}
            model_index = DiffusionPipeline.load_config(directory if is_local else model, **hub_options)
            pipeline_class = _get_pipeline_class(model_index["_class_name"])
            if not is_local:
                directory = Path(pipeline_class.download(model, variant=variant, **hub_options, **_SAFE_OPTIONS))
            pipeline = _load_checked_pipeline(pipeline_class, directory, getattr(torch, precision), variant, is_offline)
    except _MissingWeightsError as error:
        raise ModelUnavailableError(
            f"The checkpoint of {model} lacks some weights ({error}). Download or save it again."
        ) from error
    except Exception as error:  # The hub, its transport and each component raise different exception types.
        raise ModelUnavailableError(f"Could not load {model} ({summarize_error(error)}). {_ERROR_HINT}") from error
    precision_hint = "--precision bfloat16 or float16, " if precision == "float32" else ""
    memory_hint = f"Use {precision_hint}a larger GPU, or --device cpu."
    move_to_device(pipeline, torch_device, model, memory_hint).set_progress_bar_config(disable=True)
    commit = None if is_local else directory.name
    return LoadedPipeline(
        pipeline, commit, _hash_pipeline(directory, pipeline), precision, unconfirmed=commit != hub_commit
    )


def _is_path(model: str) -> bool:
    return model.startswith((".", "~")) or Path(model).is_absolute() or model.count("/") > 1 or Path(model).exists()


def _fetch_hub_commit(model: str, revision: str | None) -> str | None:
    """Return the commit of `revision` on the hub, or None if the request fails."""
    try:
        return model_info(model, revision=revision).sha
    except Exception:  # The hub client does not wrap its transport's exceptions.
        return None


def _is_cached(model: str, revision: str | None) -> bool:
    return isinstance(try_to_load_from_cache(model, _INDEX_FILE_NAME, revision=revision), str)


def _get_pipeline_class(class_name: object) -> Any:
    """Return the text-to-image class of the family of `class_name` (for Kandinsky, with the prior), else its own."""
    if not isinstance(class_name, str):
        raise ValueError("it requires custom code, which louvre never runs")
    for task_mapping in SUPPORTED_TASKS_MAPPINGS:
        for family, pipeline_class in task_mapping.items():
            if pipeline_class.__name__ == class_name:
                return AUTO_TEXT2IMAGE_PIPELINES_MAPPING.get(family, pipeline_class)
    return _find_subclass(diffusers, class_name, DiffusionPipeline) or DiffusionPipeline


def _find_subclass(module: object, class_name: str, base: type | tuple[type, ...]) -> Any:
    """Return the attribute `class_name` of `module` if it is a subclass of `base`, else None."""
    candidate = getattr(module, class_name, None)
    return candidate if isinstance(candidate, type) and issubclass(candidate, base) else None


def _load_checked_pipeline(
    pipeline_class: Any, directory: Path, dtype: torch.dtype, variant: str | None, is_offline: bool
) -> Any:
    """Load the pipeline in `directory`. Raise `_MissingWeightsError` if a component's checkpoint is incomplete.

    A pipeline's `from_pretrained` returns no loading info, so the models are loaded first and passed to it. A model
    that only diffusers can locate is loaded a second time, to check it. With `is_offline`, a connected prior is read
    from the cache.
    """
    models = {
        name: _load_component(model_class, directory / name, dtype, variant)
        for name, model_class in _find_model_classes(pipeline_class, directory).items()
    }
    pipeline = pipeline_class.from_pretrained(
        str(directory), dtype=dtype, variant=variant, local_files_only=is_offline, **_SAFE_OPTIONS, **models
    )
    for name, component in pipeline.components.items():
        if name not in models and isinstance(component, _MODEL_BASE_CLASSES):
            _load_component(type(component), Path(component.config._name_or_path), dtype, variant)
    return pipeline


def _find_model_classes(pipeline_class: Any, directory: Path) -> dict[str, Any]:
    """Return, by component name, the classes of the models that can be loaded first and passed to `pipeline_class`."""
    component_names = inspect.signature(pipeline_class).parameters
    if any(name.startswith("prior_") for name in component_names):
        # Diffusers would also pass the models to the connected prior pipeline, replacing its own of the same names.
        return {}
    model_classes = {}
    for name, entry in DiffusionPipeline.load_config(directory).items():
        match entry:
            case [str(library), str(class_name)] if name in component_names and (directory / name).is_dir():
                module = _LIBRARIES.get(library) or getattr(diffusers.pipelines, library, None)
                if model_class := _find_subclass(module, class_name, _MODEL_BASE_CLASSES):
                    model_classes[name] = model_class
    return model_classes


def _load_component(model_class: Any, directory: Path, dtype: torch.dtype, variant: str | None) -> Any:
    """Load the model in `directory`, from the files of `variant` if it has any. Tied weights are not missing keys."""
    if variant and not any(path.name.partition(".")[2].startswith(variant) for path in directory.iterdir()):
        variant = None
    model, loading_info = model_class.from_pretrained(
        directory, dtype=dtype, variant=variant, use_safetensors=True, output_loading_info=True
    )
    if loading_info["missing_keys"]:
        raise _MissingWeightsError(f"{min(loading_info['missing_keys'])} in {directory.name}")
    return model


def _hash_pipeline(directory: Path, pipeline: Any) -> str:
    hash_inputs = [hash_all_weights(directory / name) for name in sorted(pipeline.components)]
    for path in sorted(directory.glob("*/scheduler_config.json")):
        config = {
            key: config_value
            for key, config_value in json.loads(path.read_bytes()).items()
            if key != "_diffusers_version"
        }
        hash_inputs.append(json.dumps(config, sort_keys=True))
    return hashlib.sha256(" ".join(hash_inputs).encode()).hexdigest()


@contextmanager
def suppress_library_logs() -> Iterator[None]:
    """Disable the log output of diffusers and transformers inside the block, and restore their levels on exit."""
    loggers = [library.utils.logging.get_logger() for library in _LIBRARIES.values()]
    original_levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, original_levels, strict=True):
            logger.setLevel(level)
