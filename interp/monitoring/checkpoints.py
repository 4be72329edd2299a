"""Detecting checkpoints at user-supplied paths: pipelines, adapters, components, samples, or a series of these."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from interp.workspace.atomic_files import hash_values
from interp.workspace.monitor_runs import FINAL_LABEL
from sae.errors import UserError
from sae.hub import hash_file
from sae.images import SUFFIXES

_MODEL_INDEX_FILE = "model_index.json"
_ADAPTER_FILES = ("pytorch_lora_weights.safetensors", "adapter_model.safetensors")
_BASE_MODEL_FILES = ("base_model.json", "adapter_config.json")
_COMPONENT_NAMES = ("unet", "transformer", "vae", "text_encoder", "text_encoder_2")
_HASHED_SUFFIXES = (".safetensors", ".json", ".txt", ".model")
_STEP_PATTERN = re.compile(r"(?:^|[-_ ]|checkpoint|ckpt|steps?|epoch|iter)(\d{1,15})$", re.IGNORECASE)
_FINAL_NAME_PATTERN = re.compile(r"(?:^|[-_ ])(?:final|last)(?:[-_ ](?:model|checkpoint|weights))?$", re.IGNORECASE)
_ACCEPTED_INPUTS = (
    "a diffusers pipeline, a LoRA adapter in safetensors, a directory of samples, "
    "or a directory of checkpoint-N directories"
)


class PipelineSource(NamedTuple):
    """The path or hub id of a complete pipeline, with its revision and variant."""

    source: str
    revision: str | None = None
    variant: str | None = None


@dataclass(frozen=True)
class GeneratorCheckpoint:
    label: str
    step: int | None
    kind: Literal["pipeline", "adapter", "parts", "samples"]
    source: str
    """A path, or a pipeline's hub id."""
    base: PipelineSource | None = None
    """The pipeline into which an adapter or components are loaded. For the base checkpoint, the pipeline itself."""
    origin: str = ""
    """The path or hub id that the user passed."""

    @property
    def path(self) -> Path:
        return Path(self.source)

    @property
    def component_directories(self) -> list[Path]:
        return _list_component_directories(self.path)


def find_checkpoints(
    sources: Sequence[str | Path], base: str | Path | None, *, with_base: bool
) -> list[GeneratorCheckpoint]:
    """Return the checkpoints at `sources`, in argument order and by step within a directory.

    `base` is the pipeline for adapters and components. `with_base` inserts the base model first, as step 0.
    """
    checkpoints = [
        replace(checkpoint, origin=_resolve_origin(str(source)))
        for source in sources
        for checkpoint in _find_checkpoints_at(str(source))
    ]
    if len({(checkpoint.kind, checkpoint.source) for checkpoint in checkpoints}) < len(checkpoints):
        raise UserError("A checkpoint is given twice. Name each once.")
    requested_base = _parse_base_model(str(base)) if base else None
    checkpoints = [
        replace(checkpoint, base=_resolve_base_model(checkpoint, requested_base))
        if checkpoint.kind in ("adapter", "parts")
        else checkpoint
        for checkpoint in checkpoints
    ]
    first_base = next((checkpoint.base for checkpoint in checkpoints if checkpoint.base), requested_base)
    includes_base = any(first_base and checkpoint.source == first_base.source for checkpoint in checkpoints)
    if first_base and not includes_base and (with_base or not checkpoints):
        origin = checkpoints[0].origin if checkpoints else first_base.source
        checkpoints.insert(0, GeneratorCheckpoint("base", 0, "pipeline", first_base.source, first_base, origin))
    return _disambiguate_labels(checkpoints)


def check_checkpoint_order(checkpoints: Sequence[GeneratorCheckpoint]) -> None:
    """Raise `UserError` if the last of `checkpoints` has a lower step than a sibling.

    A shell expands `checkpoint-*` with 500 after 2000, and the last checkpoint is the one that is gated or saved.
    """
    *earlier_entries, last_entry = [
        (checkpoint.path.parent if checkpoint.path.name in _ADAPTER_FILES else checkpoint.path, checkpoint.step)
        for checkpoint in checkpoints
    ]
    for path, step in earlier_entries:
        if (
            path.parent == last_entry[0].parent
            and step is not None
            and last_entry[1] is not None
            and step > last_entry[1]
        ):
            raise UserError(
                f"{last_entry[0].name} is given last, but {path.name} is later. "
                "Give their parent directory, or only one checkpoint."
            )


def _resolve_origin(source: str) -> str:
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


def _find_checkpoints_at(source: str) -> list[GeneratorCheckpoint]:
    path = Path(source).expanduser()
    if not source or not path.exists():
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not path.parent.exists():
            return [GeneratorCheckpoint(path.name, None, "pipeline", source)]
        raise UserError(f"{source!r} does not exist. Give {_ACCEPTED_INPUTS}.")
    path = path.resolve()
    numbered_entries = _list_numbered_entries(path) if path.is_dir() else []
    if not numbered_entries:
        return [
            _detect_checkpoint(path, _parse_step(path.parent if path.name in _ADAPTER_FILES else path))
            or _raise_no_checkpoint(path)
        ]
    if unrecognized_entries := [
        entry for _, entry in numbered_entries if entry.is_dir() and _detect_checkpoint(entry, None) is None
    ]:
        _raise_no_checkpoint(unrecognized_entries[-1])  # Skipping it could gate an earlier checkpoint instead.
    series = [checkpoint for step, entry in numbered_entries if (checkpoint := _detect_checkpoint(entry, step))]
    final_checkpoint = _detect_checkpoint(path, None, allow_samples=False) or _find_final_checkpoint(
        path, numbered_entries
    )
    if (
        final_checkpoint is None and (latest_entry := numbered_entries[-1][1]).is_file()
    ):  # `style` comes after `style-000010`.
        unnumbered_files = [
            file
            for file in _list_weight_files(path)
            if _parse_step(file) is None and latest_entry.stem.startswith(file.stem)
        ]
        final_checkpoint = _detect_checkpoint(unnumbered_files[0], None) if unnumbered_files else None
    return [*series, replace(final_checkpoint, label=FINAL_LABEL)] if final_checkpoint else series


def _find_final_checkpoint(directory: Path, numbered_entries: list[tuple[int, Path]]) -> GeneratorCheckpoint | None:
    """Return the checkpoint in `directory` with a name such as `final/` or `checkpoint-last/`, or None."""
    entries = {*directory.glob("[!.]*/"), *_list_weight_files(directory)} - {entry for _, entry in numbered_entries}
    final_entries = sorted(
        entry for entry in entries if _FINAL_NAME_PATTERN.search(entry.name.removesuffix(".safetensors"))
    )
    if len(final_entries) > 1:
        raise UserError(
            f"Both {final_entries[0].name} and {final_entries[1].name} could be the last of {directory}. Name the "
            "checkpoints."
        )
    return (
        (_detect_checkpoint(final_entries[0], None) or _raise_no_checkpoint(final_entries[0]))
        if final_entries
        else None
    )


def _list_numbered_entries(directory: Path) -> list[tuple[int, Path]]:
    """Return (step, path) for each checkpoint in `directory`, sorted by step.

    A pipeline's `text_encoder_2` is excluded, as are numbered directories that a catalog covers.
    """
    entries = [
        entry for entry in directory.iterdir() if not entry.name.startswith(".") and entry.name not in _COMPONENT_NAMES
    ]
    numbered_entries = [(step, entry) for entry in entries if (step := _parse_step(entry)) is not None]
    checkpoint_entries = [
        (step, entry) for step, entry in numbered_entries if entry.is_dir() and "checkpoint" in entry.name.lower()
    ]
    if checkpoint_entries or (directory / _MODEL_INDEX_FILE).is_file() or any(directory.glob("catalog.*")):
        return sorted(checkpoint_entries)
    weight_entries = [(step, entry) for step, entry in numbered_entries if entry in _list_weight_files(directory)]
    return sorted(weight_entries or [(step, entry) for step, entry in numbered_entries if entry.is_dir()])


def _list_weight_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("[!.]*.safetensors"))


def _parse_step(path: Path) -> int | None:
    match = _STEP_PATTERN.search(path.name if path.is_dir() else path.stem)
    return int(match[1]) if match else None


def _detect_checkpoint(path: Path, step: int | None, *, allow_samples: bool = True) -> GeneratorCheckpoint | None:
    """Return the single checkpoint at `path`, or None. A directory of images counts only if `allow_samples`."""
    if path.is_file():
        label = path.parent.name if path.name in _ADAPTER_FILES else path.stem
        return GeneratorCheckpoint(label, step, "adapter", str(path)) if path.suffix == ".safetensors" else None
    if (path / _MODEL_INDEX_FILE).is_file():
        return GeneratorCheckpoint(path.name, step, "pipeline", str(path))
    if adapter_path := next((path / name for name in _ADAPTER_FILES if (path / name).is_file()), None):
        return GeneratorCheckpoint(path.name, step, "adapter", str(adapter_path))
    if _list_component_directories(path):
        return GeneratorCheckpoint(path.name, step, "parts", str(path))
    if allow_samples and len(weight_files := _list_weight_files(path)) == 1 and "lora" in weight_files[0].name.lower():
        return GeneratorCheckpoint(path.name, step, "adapter", str(weight_files[0]))
    if allow_samples and any(file.suffix.lower() in SUFFIXES for file in path.rglob("[!.]*")):
        return GeneratorCheckpoint(path.name, step, "samples", str(path))
    return None


def _list_component_directories(directory: Path) -> list[Path]:
    """Return the component directories in `directory`, if any of them has safetensors weights.

    Components with pickled or unwritten weights are included, so that the base model's are never substituted.
    """
    component_directories = [directory / name for name in _COMPONENT_NAMES if (directory / name).is_dir()]
    return component_directories if any(map(_list_weight_files, component_directories)) else []


def _raise_no_checkpoint(path: Path) -> GeneratorCheckpoint:
    raise UserError(f"{path} contains no checkpoint, or is still being written. Give {_ACCEPTED_INPUTS}.")


def _parse_base_model(source: str) -> PipelineSource:
    [checkpoint, *other_checkpoints] = _find_checkpoints_at(source)
    if other_checkpoints or checkpoint.kind != "pipeline":
        raise UserError(
            f"The base {source} is not a diffusers pipeline. Give --base a directory with a {_MODEL_INDEX_FILE}, or a "
            "hub id."
        )
    return PipelineSource(checkpoint.source)


def _resolve_base_model(checkpoint: GeneratorCheckpoint, requested_base: PipelineSource | None) -> PipelineSource:
    """Return the base model of `checkpoint`. If `requested_base` is the recorded one, keep its revision and variant."""
    recorded_base = _read_recorded_base(checkpoint)
    if (
        base := recorded_base
        if recorded_base and (not requested_base or requested_base.source == recorded_base.source)
        else requested_base
    ):
        return base
    raise UserError(f"{checkpoint.source} is only part of a model. Give --base the pipeline that it was trained on.")


def _read_recorded_base(checkpoint: GeneratorCheckpoint) -> PipelineSource | None:
    directory = checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent
    for file in (
        search_directory / name for search_directory in (directory, directory.parent) for name in _BASE_MODEL_FILES
    ):
        try:
            base_config = json.loads(file.read_bytes())
            return PipelineSource(
                _parse_base_model(base_config["base_model_name_or_path"]).source,
                base_config.get("revision"),
                base_config.get("variant"),
            )
        except OSError, ValueError, KeyError, TypeError:
            continue
    return None


def _disambiguate_labels(checkpoints: list[GeneratorCheckpoint]) -> list[GeneratorCheckpoint]:
    """Prefix duplicate labels, such as two runs' `checkpoint-500`, with their parent directories."""
    labels = [checkpoint.label for checkpoint in checkpoints]
    if len(set(labels)) == len(labels):
        return checkpoints
    for depth in range(2, max(len(checkpoint.path.parts) for checkpoint in checkpoints) + 1):
        qualified_labels = [
            "/".join(
                (checkpoint.path.parent if checkpoint.path.name in _ADAPTER_FILES else checkpoint.path).parts[-depth:]
            )
            for checkpoint in checkpoints
        ]
        new_labels = [
            qualified_label if labels.count(label) > 1 else label
            for label, qualified_label in zip(labels, qualified_labels, strict=True)
        ]
        if len(set(new_labels)) == len(checkpoints):
            break
    return [replace(checkpoint, label=label) for checkpoint, label in zip(checkpoints, new_labels, strict=True)]


def hash_checkpoint(checkpoint: GeneratorCheckpoint) -> str:
    """Return a hash of the weights and configuration of `checkpoint`, independent of its path and modification time."""
    return hash_values([(name, hash_file(file)) for name, file in _list_hashed_files(checkpoint)])


def _list_hashed_files(checkpoint: GeneratorCheckpoint) -> Iterator[tuple[str, Path]]:
    path = checkpoint.path
    if checkpoint.kind == "adapter":
        yield "", path
        return
    directories = checkpoint.component_directories
    if checkpoint.kind == "pipeline":
        yield _MODEL_INDEX_FILE, path / _MODEL_INDEX_FILE
        directories = [
            entry for entry in sorted(path.iterdir()) if entry.is_dir() and entry.name in _read_component_names(path)
        ]
    for file in (file for directory in directories for file in sorted(directory.iterdir())):
        if file.suffix in _HASHED_SUFFIXES:
            yield file.relative_to(path).as_posix(), file


def _read_component_names(pipeline_directory: Path) -> set[str]:
    try:
        return set(json.loads((pipeline_directory / _MODEL_INDEX_FILE).read_bytes()))
    except ValueError, TypeError:
        raise UserError(f"{pipeline_directory / _MODEL_INDEX_FILE} is corrupt. Save the pipeline again.") from None
