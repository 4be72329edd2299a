"""Saving and loading the state of a training run, as one safetensors file."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sae.errors import UserError
from sae.training.recipe import Recipe
from sae.training.state import Standardiser, TrainerState, Weights

_TENSOR_GROUPS: dict[str, type[Standardiser | Weights]] = {
    "standardiser": Standardiser,
    "weights": Weights,
    "first": Weights,
    "second": Weights,
}


def describe_run(recipe: Recipe, row_count: int, dim: int) -> str:
    """Return the JSON description of a run, which must match for its checkpoint to be resumed."""
    return json.dumps(asdict(recipe) | {"rows": row_count, "dim": dim}, sort_keys=True)


def save_checkpoint(path: Path, state: TrainerState, run_description: str) -> None:
    """Write `state` to `path` atomically: the file is replaced only after the new one is flushed to disk."""
    tensors = {
        f"{group}.{name}": tensor
        for group in _TENSOR_GROUPS
        for name, tensor in getattr(state, group)._asdict().items()
    }
    temporary_path = path.with_name(path.name + ".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        temporary_path.unlink(missing_ok=True)
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        # `save_file` makes no copy in memory, but creates a file that only its owner can read.
        save_file(
            tensors | {"history": state.history, "used": state.used},
            temporary_path,
            {"run": run_description, "done": str(state.completed_steps)},
        )
        with suppress(OSError):  # Some file systems have no modes.
            temporary_path.chmod(default_mode)
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except SafetensorError as error:
        raise OSError(f"Cannot write the checkpoint {path}: {error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def load_checkpoint(path: Path, run_description: str, device: torch.device) -> TrainerState:
    """Load the state at `path` onto `device`. Raise `UserError` if it is corrupt or `run_description` differs."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("run") != run_description:
                raise UserError(f"The checkpoint {path} belongs to another recipe or other data. Delete it.")
            tensors = {name: file.get_tensor(name).to(device, copy=True) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(f"The checkpoint {path} is corrupt ({error}). Delete it to train from the start.") from error
    groups: dict[str, Any] = {
        group: group_type(*(tensors[f"{group}.{name}"] for name in group_type._fields))
        for group, group_type in _TENSOR_GROUPS.items()
    }
    return TrainerState(
        **groups, history=tensors["history"], used=tensors["used"], completed_steps=int(metadata["done"])
    )
