"""Inversion on a photograph: optimise the edits that move its embedding along a residual."""

import math
from collections.abc import Callable, Iterator

import torch
from PIL import Image
from torch import Tensor

from sae.encoders import Encoder
from steering.inversion.optimization import (
    EPSILON,
    SEED,
    AugmentedView,
    InversionObjective,
    embed_to_cpu,
    make_optimizer_step,
)
from steering.inversion.photo_edit import EditParameters, PhotoEditor

_WORKING_SIDE = 336
"""The optimisation uses a copy with at most this side, as a square. The encoder's views resolve no more."""
_STEPS = 56
_CROP_COUNT = 16
_MIN_CROP_FRACTION = 0.65
_NOISE_STD, _TILT = 0.005, 0.25
_READOUT_WEIGHT = 0.3
_REFERENCE_SHIFT_FRACTION = 0.3
"""As a fraction of the distance from the photograph's embedding to that of noise."""
_EDGE_LOSS_COST, _CLIPPING_COST = 3.0, 10.0


def optimize_photograph(
    encoder: Encoder, image: Image.Image, residual: Tensor, readout: Tensor, report: Callable[[float], None]
) -> Tensor:
    """Return `image` (1, 3, height, width), edited to move its embedding by `residual`.

    `report` is called with the completed fraction after each step.
    """
    scale = _WORKING_SIDE / math.sqrt(image.width * image.height)
    width, height = (max(1, round(side * min(1, scale))) for side in image.size)
    editor = PhotoEditor(image.resize((width, height), Image.Resampling.LANCZOS))
    # A small image is a preview: it takes fewer, larger steps.
    speedup = min(2, max(1, scale**2))
    generator = torch.Generator().manual_seed(SEED)
    views = list(_sample_views(encoder, editor.aspect, round(_STEPS / speedup), generator))
    # Later views repeat the first crops with a small shift, which barely moves the photograph's own embedding.
    base_embeddings = embed_to_cpu(encoder, torch.cat([view.apply(editor.photograph) for view in views[:_CROP_COUNT]]))
    noise_embedding = embed_to_cpu(encoder, torch.rand(views[0].noise.shape, generator=generator))
    reference_norm = _REFERENCE_SHIFT_FRACTION * (base_embeddings - noise_embedding).norm(dim=1).mean()
    # Residual norms vary fivefold between artists. Unscaled, some would be invisible and some hide the subject.
    objective = InversionObjective(
        residual[None] * (reference_norm / residual.norm().clamp(min=EPSILON)).sqrt(), readout
    )
    parameters = EditParameters(editor.aspect)
    take_step = make_optimizer_step(parameters.tensors, len(views), math.sqrt(speedup))
    for step, view in enumerate(views):
        pixels = editor.apply_edits(parameters)
        clipping_error = pixels - pixels.detach().clamp(0, 1)
        # Straight-through clipping: the encoder gets clipped pixels, but their gradient is not zeroed.
        shifts = (
            embed_to_cpu(encoder, view.apply(pixels - clipping_error.detach())) - base_embeddings[step % _CROP_COUNT]
        )
        loss = torch.lerp(
            objective.compute_embedding_loss(shifts), objective.compute_readout_loss(shifts), _READOUT_WEIGHT
        )
        penalties = _EDGE_LOSS_COST * editor.compute_edge_loss(pixels) + _CLIPPING_COST * clipping_error.square().mean()
        take_step(loss + penalties + editor.compute_edit_penalty(parameters))
        report((step + 1) / len(views))
    with torch.no_grad():
        return PhotoEditor(image).apply_edits(parameters)


def _sample_views(
    encoder: Encoder, aspect: float, step_count: int, generator: torch.Generator
) -> Iterator[AugmentedView]:
    """Yield `step_count` crops spread evenly over the image, at about the scale at which whole images are embedded."""
    view_fraction = 11 / 16 if encoder.any_size else 1
    side = round(view_fraction * encoder.space.size)
    crops = torch.quasirandom.SobolEngine(3, scramble=True, seed=SEED).draw(_CROP_COUNT)
    for step in range(step_count):
        position, zoom = crops[step % _CROP_COUNT].split([2, 1])
        extent = (
            view_fraction
            * (_MIN_CROP_FRACTION + (1 - _MIN_CROP_FRACTION) * zoom)
            * torch.tensor([aspect**-0.5, aspect**0.5])
        )
        max_offset = (1 - extent).clamp(min=0)
        # Some crops are pushed against the edges, which would otherwise be sampled least.
        centre = ((2 * position - 1) * (1 - 0.6 * extent)).clamp(-max_offset, max_offset)
        shift, rotation = (torch.rand(3, generator=generator) - 0.5).split([2, 1])
        view_noise = _NOISE_STD * torch.randn(1, 3, side, side, generator=generator)
        yield AugmentedView.from_crop(
            (centre + 0.1 * extent * shift).tolist(), extent.tolist(), _TILT * rotation.item(), view_noise
        )
