"""Filling flat square blocks element by element."""

from typing import Any

import jax
import triton
import triton.language as tl

from jaxembed.backends.descriptors import Squares
from jaxembed.triton.jagged import tuning
from jaxembed.triton.jagged.dense import check_number
from jaxembed.triton.jagged.tiles import bounds, clear_padding, find_tile, tiling
from jaxembed.triton.lanes import within
from jaxembed.triton.launch import launch


@triton.jit
def _load(source: tl.tensor, mask: tl.tensor) -> tl.tensor:
    value = tl.load(source, mask, 0)
    if value.dtype == tl.bfloat16:  # the interpreter cannot compute with bfloat16
        value = value.to(tl.float32)
    return value


@triton.jit
def fill_blocks(
    dense: tl.tensor,
    factors: tl.tensor,
    x: tl.tensor,
    x_offsets: tl.tensor,
    offsets: tl.tensor,
    block_offsets: tl.tensor,
    rows: int,
    capacity: int,
    x_capacity: int,
    block_capacity: int,
    stride: int,
    per_row: int,
    num_rows: int,
    width: int,
    output: tl.tensor,
    SHARED: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Fills the top-left `num_rows` by `width` of each block, and zeroes the rest.

    The values are `dense * factors`, or if `x` is given, the differences within its row.
    """
    row, _, side, first = find_tile(tl.program_id(0), offsets, rows, capacity, stride, per_row, ROWS)
    clear_padding(output, block_offsets, rows, block_capacity, 1)
    block, size = bounds(block_offsets, row, block_capacity)
    if first < side:
        down = first + tl.arange(0, ROWS)[:, None]
        if x is not None:
            start, length = bounds(x_offsets, row, x_capacity)
            left = _load(x + start + down, down < length)
        elif not SHARED:
            dense += row.to(tl.int64) * num_rows * width
        for column in range(0, side, WIDTH):
            across = column + tl.arange(0, WIDTH)[None, :]
            at = down * side + across
            stored = (down < side) & (across < side) & within(at, size)
            live = stored & (down < num_rows) & (across < width)
            if x is not None:
                value = tl.where(live, left - _load(x + start + across + 1, across + 1 < length), 0)
            else:
                value = _load(dense + down.to(tl.int64) * width + across, live)
                if factors is not None:
                    value *= _load(factors + block + at, live)
            tl.store(output + block + at, value, stored)


def _fill(squares: Squares, capacity: int, dtype: Any, shared: bool, **reads: Any) -> jax.Array:
    check_number(dtype)
    lines = squares.most_lines(capacity)
    tile = tuning.for_filling(lines / (len(squares.lines) - 1))
    unused = {"dense": None, "factors": None, "x": None, "x_offsets": None, "x_capacity": 0}
    blocks = {"block_offsets": squares.offsets, "block_capacity": capacity}
    tiles, rows = tiling(squares.lines, lines, tile.num_rows, lines)
    return launch(
        fill_blocks,
        tiles,
        reads=unused | reads | blocks | rows,
        writes={"output": jax.ShapeDtypeStruct((capacity,), dtype)},
        warps=tile.warps,
        SHARED=shared,
        ROWS=tile.num_rows,
        WIDTH=tile.width,
    )[0]


def corners(dense: jax.Array, factors: jax.Array | None, squares: Squares, *, capacity: int) -> jax.Array:
    count, num_rows, width = dense.shape
    return _fill(
        squares,
        capacity,
        dense.dtype,
        count == 1,
        dense=dense,
        factors=factors,
        num_rows=num_rows,
        width=width,
    )


def differences(
    x: jax.Array, offsets: jax.Array, squares: Squares, *, capacity: int, limit: int
) -> jax.Array:
    return _fill(
        squares,
        capacity,
        x.dtype,
        False,
        x=x,
        x_offsets=offsets,
        x_capacity=len(x),
        num_rows=limit,
        width=limit,
    )
