"""The training loop: from embeddings and a recipe to a calibrated dictionary."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from sae.dictionary import Dictionary
from sae.errors import DivergenceError
from sae.ops.devices import get_fast_dtype
from sae.ops.sparse_products import find_sparse_device
from sae.space import Space
from sae.training.batches import Part, TrainingRows
from sae.training.calibration import calibrate, select_calibration_rows
from sae.training.checkpoint import describe_run, load_checkpoint, save_checkpoint
from sae.training.cpu_step import CpuStep
from sae.training.device_batches import iterate_batches
from sae.training.initialization import initialize_state
from sae.training.recipe import Recipe
from sae.training.reinitialization import is_reinitialization_due, reinitialize_unused_concepts
from sae.training.state import STEP_METRICS, TrainerState, fold_standardiser

if TYPE_CHECKING:
    from sae.training.cuda_step import CudaStep

CHECKPOINT_SECONDS = 60
MAX_CURVE_POINTS = 1000


@dataclass(frozen=True)
class Trained:
    """The result of `train`."""

    dictionary: Dictionary
    recipe: Recipe
    """With every size resolved."""
    curve: dict[str, np.ndarray]
    """The columns `step`, `mse`, `dead` and `threshold`. A point is the mean of the steps since the one before."""


def train(
    parts: Sequence[Part],
    calibration: np.ndarray,
    space: Space,
    recipe: Recipe,
    *,
    device: str = "auto",
    checkpoint: Path | None = None,
    on_step: Callable[[int], None] = lambda completed_steps: None,
) -> Trained:
    """Train on `parts`, then set the threshold so that k concepts are active on average in `calibration`.

    The state is saved to `checkpoint` every minute, and training resumes from that file if it exists. The caller must
    delete it. `on_step` is called with the number of completed steps.
    """
    torch_device = find_sparse_device(device)
    rows = TrainingRows(parts, space.dim)
    recipe = recipe.resolve_sizes(len(rows))
    calibration = select_calibration_rows(calibration, space.dim)
    run_description = describe_run(recipe, len(rows), space.dim)
    if checkpoint and checkpoint.exists():
        state = load_checkpoint(checkpoint, run_description, torch_device)
    else:
        state = initialize_state(rows, recipe, torch_device)

    step, last_save_time = make_step(state, recipe, get_fast_dtype(torch_device)), time.monotonic()
    # Reading the loss synchronises the host with a GPU.
    check_interval = 1 if torch_device.type == "cpu" else 200
    for batch in iterate_batches(
        rows, recipe.batch_size, recipe.seed, state.completed_steps, recipe.steps, torch_device
    ):
        state.history[state.completed_steps] = step(batch)
        state.completed_steps += 1
        if is_reinitialization_due(state.completed_steps, recipe):
            reinitialize_unused_concepts(state, batch)
            step.reload_weights()
        if checkpoint and time.monotonic() - last_save_time >= CHECKPOINT_SECONDS:
            _require_finite_state(state, recipe, state.history, *state.weights, *state.second)
            save_checkpoint(checkpoint, state, run_description)
            last_save_time = time.monotonic()
        elif state.completed_steps % check_interval == 0:
            _require_finite_state(
                state, recipe, state.history[state.completed_steps - check_interval : state.completed_steps]
            )
        on_step(state.completed_steps)
    _require_finite_state(state, recipe, state.history, *state.weights, *state.second)

    weights, standardiser, curve = state.weights, state.standardiser, _summarize_history(state.history)
    del state, step  # Free Adam's moments before allocating the folded weights.
    dictionary = calibrate(fold_standardiser(weights, standardiser, space), calibration, recipe.k, str(torch_device))
    return Trained(dictionary.with_unit_rows(), recipe, curve)


def make_step(state: TrainerState, recipe: Recipe, dtype: torch.dtype) -> CpuStep | CudaStep:
    """Return the step function for the device of `state`, with its matrix products in `dtype`."""
    if state.history.is_cuda:
        from sae.training.cuda_step import CudaStep

        return CudaStep(state, recipe, dtype)
    return CpuStep(state, recipe, dtype)


def _require_finite_state(state: TrainerState, recipe: Recipe, *tensors: Tensor) -> None:
    if all(torch.stack(tensor.aminmax()).isfinite().all() for tensor in tensors):
        return
    non_finite_steps = (~state.history.isfinite().all(1)).nonzero()
    cause = (
        f"the loss was not finite at step {int(non_finite_steps[0]) + 1}"
        if len(non_finite_steps)
        else "the weights are not finite"
    )
    raise DivergenceError(
        f"Training diverged: {cause}. Lower the learning rate ({recipe.learning_rate:g}), "
        "or remove embeddings that are far larger than the rest."
    )


def _summarize_history(history: Tensor) -> dict[str, np.ndarray]:
    spans = history.cpu().split(math.ceil(len(history) / MAX_CURVE_POINTS))
    means = torch.stack([span.mean(0) for span in spans], dim=1).numpy()
    return {"step": np.cumsum([len(span) for span in spans])} | dict(zip(STEP_METRICS, means, strict=True))
