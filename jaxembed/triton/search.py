"""Searches a sorted array with one warp, which probes many positions in each round."""

import triton
import triton.language as tl

PROBES = 32


def top_stride(count: int, probes: int = PROBES) -> int:
    """Returns the distance between the probes of the first round, for an array of `count` values."""
    stride = 1
    while stride * probes < count:
        stride *= probes
    return stride


@triton.jit
def narrow(
    values: tl.tensor,
    target: tl.tensor,
    low: tl.tensor,
    stride: tl.tensor,
    count: int,
    PROBES: tl.constexpr,
    spacing: int = 1,
) -> tl.tensor:
    """Returns the last of the positions `low, low + stride, ...` whose value is at most `target`, or `low`.

    The value of position `i` is `values[i * spacing]`.
    """
    step = tl.arange(0, PROBES) * stride
    inside = step < count - low
    passed = inside & (tl.load(values + (low + step) * spacing, inside, 0) <= target)
    return low + tl.max(tl.where(passed, step, 0))


@triton.jit
def bracket(
    offsets: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    rows: int,
    first_stride: int,
    PROBES: tl.constexpr,
    spacing: int = 1,
) -> tl.tuple:
    """Finds the rows that hold the positions `first` and `last`, with `PROBES` probes in each round."""
    low = first * 0
    high = first * 0
    stride = first * 0 + first_stride
    while stride > 0:
        low = narrow(offsets, first, low, stride, rows, PROBES, spacing)
        high = narrow(offsets, last, high, stride, rows, PROBES, spacing)
        stride = stride // PROBES
    return low, high


@triton.jit
def rows_between(offsets: tl.tensor, position: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Finds the row of each `position` by a binary search of the rows from `low` to `high`."""
    row = low + position * 0
    span = high - low + 1
    while span > 1:
        half = span // 2
        row = tl.where(tl.load(offsets + row + half) <= position, row + half, row)
        span -= half
    return row


@triton.jit
def rows_of_block(
    offsets: tl.tensor,
    first: tl.tensor,
    position: tl.tensor,
    rows: int,
    first_stride: int,
    BLOCK: tl.constexpr,
    PROBES: tl.constexpr,
) -> tl.tuple:
    """Returns the row of each of the `BLOCK` positions from `first` on, and the lowest and highest row."""
    low, high = bracket(offsets, first, first + BLOCK - 1, rows, first_stride, PROBES)
    return rows_between(offsets, position, low, high), low, high
