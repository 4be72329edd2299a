"""Triton kernels for the sparse parts of a step. None adds floats atomically, so results are deterministic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

RUN = 64
"""A concept's codes are pre-summed in runs of this length, so that a concept active in every row is no bottleneck."""


def compute_paired_products_on_gpu(left: Tensor, right: Tensor, left_rows: Tensor, right_rows: Tensor) -> Tensor:
    """Return the float32 dot product of `left[left_rows[i]]` and `right[right_rows[i]]` for each i."""
    output = left.new_empty(len(left_rows), dtype=torch.float32)
    with torch.cuda.device_of(output):
        _compute_paired_products[(triton.cdiv(len(output), 16),)](
            left, right, left_rows, right_rows, output, len(output), left.shape[1], 16
        )
    return output


def compute_reconstruction_error(
    inputs: Tensor, decoder: Tensor, bias: Tensor, offsets: Tensor, concepts: Tensor, activations: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the reconstruction error of `inputs` and each row's squared norm of it, for codes sorted by row."""
    error, squared_errors, dim = torch.empty_like(inputs), bias.new_empty(len(inputs)), inputs.shape[1]
    _compute_row_errors[(len(inputs),)](
        inputs, decoder, bias, offsets, concepts, activations, error, squared_errors, dim, **_get_launch_options(dim)
    )
    return error, squared_errors


def update_rows(
    weights: tuple[Tensor, Tensor, Tensor],
    rounded_weights: Tensor,
    adam_scalars: Tensor,
    codes: tuple[Tensor, Tensor, Tensor],
    factors: Tensor,
    source: Tensor,
    dead_gradient: Tensor | None,
    adam_constants: tuple[float, float, float],
) -> Tensor:
    """Apply one Adam update to `weights` (a matrix and its two moments) and to `rounded_weights`, in one pass.

    A concept's gradient is the sum over its `codes` (offsets, concepts, rows; sorted by concept) of `factors` times
    rows of `source`. For the encoder, a concept with no codes has the gradient `dead_gradient`. For the decoder
    `dead_gradient` is None, and rows keep length 1. `adam_scalars` contains the step size and the second moment's bias
    correction, and `adam_constants` is beta1, beta2 and epsilon. Return each concept's sum of factors.
    """
    (offsets, concepts, rows), (concept_count, dim) = codes, weights[0].shape
    run_sums, factor_sums = factors.new_empty(len(rows) // RUN + 1, dim), factors.new_empty(concept_count)
    _sum_runs[(len(rows) // RUN,)](source, concepts, rows, factors, run_sums, dim, RUN, **_get_launch_options(dim))
    _apply_adam_update[(concept_count,)](
        *weights, rounded_weights, adam_scalars, source, offsets, rows, factors, run_sums, dead_gradient, factor_sums,
        *adam_constants, dim, RUN, **_get_launch_options(dim),
    )  # fmt: skip
    return factor_sums


def _get_launch_options(dim: int) -> dict[str, int]:
    width = triton.next_power_of_2(dim)
    return {"WIDTH": width, "num_warps": min(16, max(1, width // 512))}


@triton.jit(do_not_specialize=["pair_count"])
def _compute_paired_products(
    left: tl.tensor, right: tl.tensor, left_rows: tl.tensor, right_rows: tl.tensor, output: tl.tensor, pair_count: int,
    DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pairs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    left += tl.load(left_rows + pairs, pairs < pair_count, 0).to(tl.int64)[:, None] * DIM
    right += tl.load(right_rows + pairs, pairs < pair_count, 0).to(tl.int64)[:, None] * DIM
    accumulator = tl.zeros((BLOCK, 128), tl.float32)
    for column_start in tl.static_range(0, DIM, 128):
        columns = column_start + tl.arange(0, 128)[None, :]
        left_values, right_values = (
            tl.load(left + columns, columns < DIM, 0),
            tl.load(right + columns, columns < DIM, 0),
        )
        accumulator = tl.fma(left_values.to(tl.float32), right_values.to(tl.float32), accumulator)
    tl.store(output + pairs, tl.sum(accumulator, 1), pairs < pair_count)


@triton.jit
def _compute_weighted_sum(
    source: tl.tensor, rows: tl.tensor, factors: tl.tensor, start: tl.tensor, stop: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    columns, accumulator = tl.arange(0, WIDTH), tl.zeros((WIDTH,), tl.float32)
    while start < stop:
        for offset in tl.static_range(4):  # Several loads in flight hide their latency.
            in_range = start + offset < stop
            row = tl.load(rows + start + offset, in_range, 0).to(tl.int64)
            vector = tl.load(source + row * DIM + columns, in_range & (columns < DIM), 0)
            accumulator += tl.load(factors + start + offset, in_range, 0) * vector.to(tl.float32)
        start += 4
    return accumulator


@triton.jit
def _compute_row_errors(
    inputs: tl.tensor, decoder: tl.tensor, bias: tl.tensor, offsets: tl.tensor, concepts: tl.tensor,
    activations: tl.tensor, output: tl.tensor, squared_errors: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    error = _compute_weighted_sum(
        decoder, concepts, activations, tl.load(offsets + row), tl.load(offsets + row + 1), DIM, WIDTH
    )
    error += tl.load(bias + columns, columns < DIM, 0) - tl.load(inputs + row * DIM + columns, columns < DIM, 0)
    tl.store(output + row * DIM + columns, error, columns < DIM)
    tl.store(squared_errors + row, tl.sum(error * error))


@triton.jit
def _sum_runs(
    source: tl.tensor, concepts: tl.tensor, rows: tl.tensor, factors: tl.tensor, output: tl.tensor,
    DIM: tl.constexpr, RUN: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    run, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    if tl.load(concepts + run * RUN) == tl.load(concepts + run * RUN + RUN - 1):
        accumulator = _compute_weighted_sum(source, rows, factors, run * RUN, run * RUN + RUN, DIM, WIDTH)
        tl.store(output + run * DIM + columns, accumulator, columns < DIM)


@triton.jit
def _apply_adam_update(
    weights: tl.tensor, first_moments: tl.tensor, second_moments: tl.tensor, rounded_weights: tl.tensor,
    adam_scalars: tl.tensor, source: tl.tensor, offsets: tl.tensor, rows: tl.tensor, factors: tl.tensor,
    run_sums: tl.tensor, dead_gradient: tl.tensor, factor_sums: tl.tensor,
    BETA1: tl.constexpr, BETA2: tl.constexpr, EPSILON: tl.constexpr,
    DIM: tl.constexpr, RUN: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    concept, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    column_mask, weight_offsets = columns < DIM, concept * DIM + columns
    start, stop = tl.load(offsets + concept), tl.load(offsets + concept + 1)

    # The codes before the concept's first whole run, the whole runs, and the codes after them.
    cursor = tl.minimum(tl.cdiv(start, RUN) * RUN, stop)
    gradient = _compute_weighted_sum(source, rows, factors, start, cursor, DIM, WIDTH)
    while cursor + RUN <= stop:
        gradient += tl.load(run_sums + cursor // RUN * DIM + columns, column_mask, 0)
        cursor += RUN
    gradient += _compute_weighted_sum(source, rows, factors, cursor, stop, DIM, WIDTH)

    # Each weight is accessed once, so it is evicted first, which keeps `source` in the cache.
    weight = tl.load(weights + weight_offsets, column_mask, 0, eviction_policy="evict_first")
    first_moment = tl.load(first_moments + weight_offsets, column_mask, 0, eviction_policy="evict_first")
    second_moment = tl.load(second_moments + weight_offsets, column_mask, 0, eviction_policy="evict_first")
    if dead_gradient is None:
        gradient -= tl.sum(gradient * weight) * weight
    else:
        gradient += tl.load(dead_gradient + columns, column_mask & (start == stop), 0)
        accumulator = tl.zeros((512,), tl.float32)
        while start < stop:
            entries = start + tl.arange(0, 512)
            accumulator += tl.load(factors + entries, entries < stop, 0)
            start += 512
        tl.store(factor_sums + concept, tl.sum(accumulator))
    first_moment = BETA1 * first_moment + (1 - BETA1) * gradient
    second_moment = BETA2 * second_moment + (1 - BETA2) * gradient * gradient
    weight -= tl.load(adam_scalars) * first_moment / (tl.sqrt(second_moment) * tl.load(adam_scalars + 1) + EPSILON)
    if dead_gradient is None:
        weight /= tl.sqrt(tl.sum(weight * weight))
    tl.store(weights + weight_offsets, weight, column_mask, eviction_policy="evict_first")
    tl.store(first_moments + weight_offsets, first_moment, column_mask, eviction_policy="evict_first")
    tl.store(second_moments + weight_offsets, second_moment, column_mask, eviction_policy="evict_first")
    tl.store(rounded_weights + weight_offsets, weight, column_mask)
