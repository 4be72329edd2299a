"""Batch top-k on a GPU: exact, deterministic, and with shapes that do not depend on the data."""

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP = 32
"""The number of adjacent values that are first filtered together, by their maximum."""
_BLOCK = 4096


def select_top_indices(scores: Tensor, top_count: int) -> Tensor:
    """Return the ascending flat indices of the `top_count` largest `scores`. Values up to 0 compare as equal.

    The number of values must be a multiple of `GROUP`.
    """
    groups = _view_as_groups(scores)
    if len(groups) <= top_count:
        return _select_largest_keys(groups.flatten(), top_count)
    # The largest values lie in the groups with the largest maxima, so the rest are read only once.
    top_groups = _select_largest_keys(_compute_group_maxima(groups), top_count)
    indices = _select_largest_keys(_gather_groups(groups, top_groups), top_count)
    return top_groups[indices // GROUP] * GROUP + indices % GROUP


def find_positive_indices(scores: Tensor) -> Tensor:
    """Return the ascending flat indices of the positive `scores`. Fast if they are sparse."""
    if scores.numel() % GROUP:
        return (scores > 0).flatten().nonzero().squeeze(1)
    with torch.cuda.device_of(scores):
        groups = _view_as_groups(scores)
        positive_groups = (_compute_group_maxima(groups) > 0).nonzero().squeeze(1)
        indices = (_gather_groups(groups, positive_groups) > 0).nonzero().squeeze(1)
    return positive_groups[indices // GROUP] * GROUP + indices % GROUP


def _view_as_groups(scores: Tensor) -> Tensor:
    """View `scores` as rows of `GROUP` integers, which preserves the order of positive floats."""
    return scores.view(torch.int16 if scores.itemsize == 2 else torch.int32).view(-1, GROUP)


def _compute_group_maxima(groups: Tensor) -> Tensor:
    maxima = groups.new_empty(len(groups))
    _compute_row_maxima[(triton.cdiv(len(groups), 256),)](groups, maxima, len(groups), GROUP, 256)
    return maxima


def _gather_groups(groups: Tensor, group_indices: Tensor) -> Tensor:
    members = groups.new_empty(len(group_indices) * GROUP)
    _gather_rows[(triton.cdiv(len(group_indices), 64),)](groups, group_indices, members, len(group_indices), GROUP, 64)
    return members


def _select_largest_keys(keys: Tensor, top_count: int) -> Tensor:
    """Return the indices of the `top_count` largest `keys`, by radix selection.

    The threshold key is found one byte at a time. Then all greater keys and enough ties are written out.
    """
    key_count, key_bytes, block_count = len(keys), keys.itemsize, triton.cdiv(len(keys), _BLOCK)
    histograms = keys.new_zeros((key_bytes, 256), dtype=torch.int32)
    for byte in range(key_bytes):
        _count_bytes[(block_count,)](keys, key_count, top_count, histograms, byte, key_bytes, _BLOCK)
    block_counts, indices = (keys.new_empty(length, dtype=torch.int64) for length in (block_count, top_count))
    _count_selected_keys[(block_count,)](keys, key_count, top_count, histograms, block_counts, key_bytes, _BLOCK)
    _write_selected_indices[(block_count,)](
        keys, key_count, top_count, histograms, block_counts.cumsum(0) - block_counts, indices, key_bytes, _BLOCK
    )
    return indices


@triton.jit
def _compute_row_maxima(
    keys: tl.tensor, output: tl.tensor, row_count: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tile = tl.load(keys + rows[:, None] * WIDTH + tl.arange(0, WIDTH), rows[:, None] < row_count)
    tl.store(output + rows, tl.max(tile, 1), rows < row_count)


@triton.jit(do_not_specialize=["row_count"])
def _gather_rows(
    keys: tl.tensor, rows: tl.tensor, output: tl.tensor, row_count: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Equivalent to `index_select`, which is ten times slower on rows this short."""
    indices, columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)
    tile = tl.load(keys + tl.load(rows + indices, indices < row_count, 0) * WIDTH + columns)
    tl.store(output + indices * WIDTH + columns, tile, indices < row_count)


@triton.jit
def _load_block(keys: tl.tensor, key_count: int, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's indices and keys. Negative keys become 0, and those past the end -1."""
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return indices, tl.where(
        indices < key_count, tl.maximum(tl.load(keys + indices, indices < key_count).to(tl.int32), 0), -1
    )


@triton.jit
def _find_threshold_key(histograms: tl.tensor, top_count: int, BYTE_COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the high `BYTE_COUNT` bytes of the threshold key, and how many keys with that prefix are selected."""
    digits = tl.arange(0, 256)
    prefix, remaining_count = tl.zeros((), tl.int32), tl.zeros((), tl.int32) + top_count
    for byte in tl.static_range(BYTE_COUNT):
        digit_counts = tl.load(histograms + byte * 256 + digits)
        digit = tl.max(tl.where(tl.cumsum(digit_counts, 0, reverse=True) >= remaining_count, digits, 0))
        prefix = prefix * 256 + digit
        remaining_count -= tl.sum(tl.where(digits > digit, digit_counts, 0))
    return prefix, remaining_count


@triton.jit
def _count_bytes(
    keys: tl.tensor, key_count: int, top_count: int, histograms: tl.tensor,
    BYTE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    prefix, _remaining_count = _find_threshold_key(histograms, top_count, BYTE)
    _indices, block = _load_block(keys, key_count, BLOCK)
    high_bits = block >> 8 * (SIZE - 1 - BYTE)
    digit_counts = tl.histogram(high_bits & 255, 256, mask=high_bits >> 8 == prefix)
    tl.atomic_add(histograms + BYTE * 256 + tl.arange(0, 256), digit_counts, digit_counts > 0, sem="relaxed")


@triton.jit
def _count_selected_keys(
    keys: tl.tensor,
    key_count: int,
    top_count: int,
    histograms: tl.tensor,
    output: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Count a block's keys above the threshold key (the low half of `output`) and equal to it (the high half)."""
    threshold, _remaining_count = _find_threshold_key(histograms, top_count, SIZE)
    _indices, block = _load_block(keys, key_count, BLOCK)
    greater_count, tie_count = tl.sum((block > threshold).to(tl.int32)), tl.sum((block == threshold).to(tl.int32))
    tl.store(output + tl.program_id(0), greater_count + (tie_count.to(tl.int64) << 32))


@triton.jit
def _write_selected_indices(
    keys: tl.tensor, key_count: int, top_count: int, histograms: tl.tensor, block_offsets: tl.tensor, output: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    threshold, remaining_count = _find_threshold_key(histograms, top_count, SIZE)
    indices, block = _load_block(keys, key_count, BLOCK)
    block_offset = tl.load(block_offsets + tl.program_id(0))
    cumulative_counts = tl.cumsum((block > threshold).to(tl.int32) + ((block == threshold).to(tl.int32) << 16), 0)
    greater_count, tie_count = (
        block_offset.to(tl.int32) + (cumulative_counts & 0xFFFF),
        (block_offset >> 32).to(tl.int32) + (cumulative_counts >> 16),
    )
    tl.store(
        output + greater_count + tl.minimum(tie_count, remaining_count) - 1,
        indices,
        (block > threshold) | ((block == threshold) & (tie_count <= remaining_count)),
    )
