"""The state before the first step: a standardiser and weights, both fitted to a sample of the rows."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from sae.errors import UserError
from sae.ops.devices import get_fast_dtype
from sae.training.batches import TrainingRows
from sae.training.device_batches import validate_finite_rows
from sae.training.recipe import Recipe
from sae.training.state import Standardiser, TrainerState, Weights

SAMPLE_ROWS = 32_768
GAIN_ROWS = 512
MAX_NEIGHBOURS = 12
VARIANCE_FLOOR = 1e-3
"""Added to every principal component's variance, as a fraction of their mean, so whitening amplifies no noise."""


def initialize_state(rows: TrainingRows, recipe: Recipe, device: torch.device) -> TrainerState:
    """Return the state at step 0 on `device`, fitted to a sample of `rows`."""
    return TrainerState.from_weights(*_fit_initial_weights(rows, recipe, device), recipe.steps)


def _fit_initial_weights(rows: TrainingRows, recipe: Recipe, device: torch.device) -> tuple[Standardiser, Weights]:
    # A separate shuffle: concepts initialised from the first batch would fit that batch perfectly.
    sample_size = max(SAMPLE_ROWS, recipe.concepts) if recipe.init == "data" else SAMPLE_ROWS
    row_indices = rows.sample_epoch(recipe.seed + 1, 0)[:sample_size]
    embeddings = rows.read(row_indices)
    sample = validate_finite_rows(rows, row_indices, torch.from_numpy(embeddings).to(device))
    distinct_indices = list({hash(row.tobytes()): index for index, row in enumerate(embeddings)}.values())
    if len(distinct_indices) == 1:
        raise UserError("All the training embeddings are equal, so there is nothing to learn. Add different images.")
    standardiser = _fit_standardiser(sample, recipe)
    sample = standardiser(sample)
    centre = sample.mean(0)
    sample -= centre

    generator = torch.Generator().manual_seed(recipe.seed)
    decoder = normalize(torch.randn(recipe.concepts, rows.dim, generator=generator)).to(device)
    if recipe.init == "data":
        initial_directions = _sum_neighbourhoods(sample[distinct_indices], recipe.concepts)[
            torch.arange(recipe.concepts) % len(distinct_indices)
        ]
        norms = initial_directions.norm(dim=1, keepdim=True)
        # Equal concepts would always get equal updates, so a repeated or zero row keeps its random component.
        decoder[: len(distinct_indices)] *= norms[: len(distinct_indices)] == 0
        decoder = normalize(decoder.addcdiv_(initial_directions, norms.clamp(min=1e-30)))
    encoder = decoder * _fit_encoder_gain(sample[-GAIN_ROWS:], decoder, recipe.k)
    return standardiser, Weights(encoder, -encoder @ centre, decoder, centre)


def _sum_neighbourhoods(rows: Tensor, max_count: int) -> Tensor:
    """Return the sum of each of the first `max_count` unit `rows` and its nearest neighbours.

    The sum suppresses the features of a single image, which would make a poor concept.
    """
    unit_rows = normalize(rows)
    rounded_rows, neighbour_count = (
        unit_rows.to(get_fast_dtype(unit_rows.device)),
        min(MAX_NEIGHBOURS, max(1, len(unit_rows) // MAX_NEIGHBOURS)),
    )
    neighbour_indices = torch.cat(
        [(tile @ rounded_rows.T).topk(neighbour_count).indices for tile in rounded_rows[:max_count].split(512)]
    )
    # A row counts twice, so that two rows with the same neighbours still differ.
    return embedding_bag(neighbour_indices, unit_rows, mode="sum") + unit_rows[:max_count]


def _fit_standardiser(sample: Tensor, recipe: Recipe) -> Standardiser:
    centred_sample = sample.to(torch.float32, copy=True)
    mean = centred_sample.mean(0)
    centred_sample -= mean
    scale = torch.linalg.vector_norm(centred_sample.norm(dim=1).double()) / np.sqrt(centred_sample.numel())
    if not 1e-15 < scale < 1e15:
        raise UserError(f"The embeddings vary by {scale:.3g}, which float32 cannot train on. Scale them to about 1.")
    matrix = torch.ones_like(scale)
    if recipe.whitening:
        centred_sample /= scale
        variances, eigenvectors = torch.linalg.eigh((centred_sample.T @ centred_sample).double() / len(centred_sample))
        # With fewer rows than dimensions, the unseen directions have no variance here but will have in new images.
        variance_floor = VARIANCE_FLOOR + max(0, 1 - len(centred_sample) / len(variances))
        gains = (variances.clamp(min=0) + variance_floor * variances.mean()) ** -recipe.whitening
        gains /= (variances * gains**2).mean().sqrt()  # The total variance stays as it was.
        matrix = (eigenvectors * gains) @ eigenvectors.T
    if recipe.standardise:
        return Standardiser(mean, (matrix / scale).float())
    return Standardiser(torch.zeros_like(mean), matrix.float())


def _fit_encoder_gain(inputs: Tensor, decoder: Tensor, k: int) -> Tensor:
    """Return the multiple of `decoder` that, used as the encoder, reconstructs `inputs` best."""
    codes = inputs @ decoder.T
    threshold = codes.flatten().topk(len(inputs) * k, sorted=False).values.min().clamp(min=0)
    reconstruction = (codes * (codes >= threshold)) @ decoder
    return ((reconstruction * inputs).sum() / reconstruction.square().sum()).nan_to_num(1)
