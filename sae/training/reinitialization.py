"""With `init="data"`, unused concepts are reinitialised from the largest reconstruction errors.

Under one threshold for the whole batch a dead concept rarely recovers, so rare directions would not be learned.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.training.recipe import Recipe
from sae.training.state import STEP_METRICS, TrainerState

MAX_SEARCHED_ROWS = 1024
LAST_REINITIALIZATION_FRACTION = 0.6
"""The fraction of the steps after which no concept is reinitialised, so that training can converge."""


def is_reinitialization_due(completed_steps: int, recipe: Recipe) -> bool:
    # Long enough for the average concept to be used 100 times.
    period = max(50, math.ceil(100 * recipe.concepts / (recipe.k * recipe.batch_size)))
    return (
        recipe.init == "data"
        and completed_steps % period == 0
        and completed_steps <= LAST_REINITIALIZATION_FRACTION * recipe.steps
    )


def reinitialize_unused_concepts(state: TrainerState, batch: Tensor) -> None:
    """Reinitialise the concepts that were inactive since the last call from the largest errors in `batch`."""
    unused_concepts = (~state.used).nonzero().squeeze(1)
    state.used.zero_()
    if not len(unused_concepts):
        return
    weights, threshold = state.weights, state.history[state.completed_steps - 1, STEP_METRICS.index("threshold")]
    inputs = state.standardiser(batch[:MAX_SEARCHED_ROWS])
    preactivations = torch.addmm(weights.encoder_bias, inputs, weights.encoder.T)
    residuals = inputs - torch.addmm(
        weights.decoder_bias, preactivations.mul_(preactivations >= threshold), weights.decoder
    )
    residual_norms, rows = residuals.norm(dim=1).topk(min(len(unused_concepts), math.ceil(len(inputs) / 8)))
    rows = rows[residual_norms > 0]
    unused_concepts, directions = unused_concepts[: len(rows)], normalize(residuals[rows])
    gain = weights.encoder.norm(dim=1).median()
    weights.decoder[unused_concepts], weights.encoder[unused_concepts] = directions, gain * directions
    weights.encoder_bias[unused_concepts] = -gain * directions @ inputs.mean(0)
    for moments in (state.first, state.second):
        for moment in (moments.encoder, moments.encoder_bias, moments.decoder):
            moment[unused_concepts] = 0
