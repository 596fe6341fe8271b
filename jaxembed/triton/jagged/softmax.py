"""Softmax and its gradient, along jagged rows or the lines of flat blocks.

A program reads its lines twice: once for their totals, and once, mostly from cache, to write the results.
"""

import jax
import triton
import triton.language as tl

from jaxembed.backends.descriptors import Squares
from jaxembed.triton.jagged import tuning
from jaxembed.triton.jagged.products import check_float
from jaxembed.triton.jagged.tiles import bounds, clear_padding, find_tile, tiling
from jaxembed.triton.launch import launch

_LOWEST = tl.constexpr(-3.4028234663852886e38)  # finite, so that subtracting it from -inf is not NaN


@triton.jit
def _normalise(
    x: tl.tensor,
    cotangent: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    kept: tl.tensor,
    pitch: tl.tensor,
    lines: tl.tensor,
    stored: tl.tensor,
    live: tl.tensor,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Normalises the first `kept` of the `length` elements of each line, which are `pitch` apart.

    `lines` holds the offset of each line from `start`. With a `cotangent`, `x` is the softmax itself, and the
    result is the gradient of its input.
    """
    down = tl.arange(0, ROWS)[:, None]
    tile = down * pitch + lines
    peak = tl.full(tile.shape, _LOWEST, tl.float32)
    total = tl.zeros(tile.shape, tl.float32)
    for first in tl.range(0, kept, ROWS, num_stages=STAGES):
        at, mask = start + tl.cast(first, tl.int64) * pitch, (down < kept - first) & live
        value = tl.load(x + at + tile, mask, 0.0).to(tl.float32)
        if cotangent is None:  # each element of the tile keeps its own peak, so the loop needs no reduction
            value = tl.where(mask, value, -float("inf"))
            ratio = tl.exp(-tl.abs(value - peak))
            total = tl.where(value > peak, total * ratio + 1.0, total + ratio)
            peak = tl.maximum(peak, value)
        else:
            total += value * tl.load(cotangent + at + tile, mask, 0.0).to(tl.float32)
    if cotangent is None:
        highest = tl.max(peak, 0, keep_dims=True)
        factor = 1.0 / tl.sum(total * tl.exp(peak - highest), 0, keep_dims=True)
    else:
        mean = tl.sum(total, 0, keep_dims=True)
    for first in tl.range(0, length, ROWS, num_stages=STAGES):
        at, mask = start + tl.cast(first, tl.int64) * pitch, (down < kept - first) & live
        value = tl.load(x + at + tile, mask, 0.0).to(tl.float32)
        if cotangent is None:
            value = tl.exp(value - highest) * factor
        else:
            value *= tl.load(cotangent + at + tile, mask, 0.0).to(tl.float32) - mean
        tl.store(output + at + tile, tl.where(mask, value, 0.0), (down < length - first) & stored)


@triton.jit
def normalise_rows(
    x: tl.tensor,
    cotangent: tl.tensor,
    offsets: tl.tensor,
    rows: int,
    capacity: int,
    limit: int,
    output: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    start, length = bounds(offsets, tl.program_id(0) // ACROSS, capacity)
    clear_padding(output, offsets, rows, capacity, DIM)
    column = tl.program_id(0) % ACROSS * WIDTH + tl.arange(0, WIDTH)[None, :]
    kept, inside = tl.minimum(length, limit), column < DIM
    _normalise(x, cotangent, output, start * DIM, length, kept, DIM, column, inside, inside, ROWS, STAGES)


@triton.jit
def normalise_blocks(
    x: tl.tensor,
    cotangent: tl.tensor,
    offsets: tl.tensor,
    block_offsets: tl.tensor,
    rows: int,
    capacity: int,
    block_capacity: int,
    stride: int,
    per_row: int,
    limit: int,
    output: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, _, side, first = find_tile(tl.program_id(0), offsets, rows, capacity, stride, per_row, WIDTH)
    clear_padding(output, block_offsets, rows, block_capacity, 1)
    block, size = bounds(block_offsets, row, block_capacity)
    if (first < side) & (side.to(tl.int64) * side <= size):
        line, kept = first + tl.arange(0, WIDTH)[None, :], tl.minimum(side, limit)
        if TRANSPOSED:
            pitch, lines = side, line
        else:
            pitch, lines = 1, line * side
        _normalise(x, cotangent, output, block, side, kept, pitch, lines, line < side, line < kept, ROWS, 1)


def softmax_of_rows(
    x: jax.Array, cotangent: jax.Array | None, offsets: jax.Array, *, limit: int
) -> jax.Array:
    check_float(x.dtype)
    (capacity, dim), rows = x.shape, len(offsets) - 1
    tile = tuning.for_softmax(capacity / rows, dim, cotangent is not None and x.dtype.itemsize == 2)
    return launch(
        normalise_rows,
        rows * triton.cdiv(dim, tile.width),
        reads={
            "x": x,
            "cotangent": cotangent,
            "offsets": offsets,
            "rows": rows,
            "capacity": capacity,
            "limit": limit,
        },
        writes={"output": jax.ShapeDtypeStruct(x.shape, x.dtype)},
        warps=tile.warps,
        DIM=dim,
        ROWS=tile.num_rows,
        WIDTH=tile.width,
        STAGES=tile.stages,
    )[0]


def softmax_of_blocks(
    x: jax.Array,
    cotangent: jax.Array | None,
    squares: Squares,
    *,
    limit: int,
    transposed: bool,
) -> jax.Array:
    check_float(x.dtype)
    tile, lines = tuning.for_block_softmax(transposed), squares.most_lines(len(x))
    tiles, rows = tiling(squares.lines, lines, tile.width, lines)
    return launch(
        normalise_blocks,
        tiles,
        reads={
            "x": x,
            "cotangent": cotangent,
            "block_offsets": squares.offsets,
            "block_capacity": len(x),
            "limit": limit,
            **rows,
        },
        writes={"output": jax.ShapeDtypeStruct(x.shape, x.dtype)},
        warps=tile.warps,
        TRANSPOSED=transposed,
        ROWS=tile.num_rows,
        WIDTH=tile.width,
    )[0]
