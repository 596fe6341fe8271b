"""Matrix products that produce or consume flattened blocks.

A block's rows, called lines here, have no alignment, so they are loaded and stored element by element.
"""

from typing import Any

import jax
import triton
import triton.language as tl

from jaxembed.triton.jagged import tuning
from jaxembed.triton.jagged.products import arithmetic, dot, read, write
from jaxembed.triton.jagged.tiles import bounds, clamp, clear_padding, clear_tail, find_tile, tiling
from jaxembed.triton.launch import launch


@triton.jit
def _in_buffer(line: tl.tensor, side: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Returns how much of each line is within the block's `size`. After an overflow it is below `side`."""
    return clamp(size - line.to(tl.int64) * side, 0, side).to(tl.int32)


@triton.jit
def multiply_into_blocks(
    x: tl.tensor,
    y: tl.tensor,
    offsets: tl.tensor,
    y_offsets: tl.tensor,
    block_offsets: tl.tensor,
    rows: int,
    capacity: int,
    y_capacity: int,
    block_capacity: int,
    stride: int,
    per_row: int,
    limit: int,
    output: tl.tensor,
    K: tl.constexpr,
    ARITHMETIC: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, start, length, first = find_tile(tl.program_id(0), offsets, rows, capacity, stride, per_row, ROWS)
    clear_padding(output, block_offsets, rows, block_capacity, 1)
    if first < length:
        y_start, side = bounds(y_offsets, row, y_capacity)
        block, size = bounds(block_offsets, row, block_capacity)
        clear_tail(output, block, size, 1, first, per_row, ROWS, side)
        kept, y_kept = tl.minimum(length, limit) - first, tl.minimum(side, limit)
        down, across = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
        stored = tl.where(first + down < length, _in_buffer(first + down, side, size), 0)
        live = tl.where(down < kept, y_kept, 0)
        x += (start + first) * K
        output += block + first.to(tl.int64) * side
        if K <= DEPTH:
            left = read(x, kept, K, K, ROWS, DEPTH)
        for column in range(0, side, WIDTH):
            right = y + (y_start + column) * K
            if K <= DEPTH:
                total = dot(
                    left, tl.trans(read(right, y_kept - column, K, K, WIDTH, DEPTH)), None, ARITHMETIC
                )
            else:
                total = tl.zeros((ROWS, WIDTH), tl.float32)
                for k in range(0, K, DEPTH):
                    part = tl.trans(read(right + k, y_kept - column, K - k, K, WIDTH, DEPTH))
                    total = dot(read(x + k, kept, K - k, K, ROWS, DEPTH), part, total, ARITHMETIC)
            total = tl.where(across < live - column, total, 0.0).to(output.dtype.element_ty)
            tl.store(output + column + (down * side + across), total, across < stored - column)


@triton.jit
def multiply_by_blocks(
    blocks: tl.tensor,
    y: tl.tensor,
    offsets: tl.tensor,
    y_offsets: tl.tensor,
    block_offsets: tl.tensor,
    rows: int,
    capacity: int,
    y_capacity: int,
    block_capacity: int,
    stride: int,
    per_row: int,
    limit: int,
    output: tl.tensor,
    M: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ARITHMETIC: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (M + WIDTH - 1) // WIDTH
    row, start, length, first = find_tile(
        tl.program_id(0) // ACROSS, offsets, rows, capacity, stride, per_row, ROWS
    )
    clear_padding(output, offsets, rows, capacity, M)
    if first < length:
        clear_tail(output, start, length, M, first, per_row, ROWS)
        column = tl.program_id(0) % ACROSS * WIDTH
        y_start, y_length = bounds(y_offsets, row, y_capacity)
        block, size = bounds(block_offsets, row, block_capacity)
        kept, y_kept = tl.minimum(length, limit) - first, tl.minimum(y_length, limit)
        total = tl.zeros((ROWS, WIDTH), tl.float32)
        for k in range(0, tl.where(kept > 0, y_kept, 0), DEPTH):
            if TRANSPOSED:
                left = _read_block(blocks + block, size, length, k, first, y_kept - k, kept, DEPTH, ROWS)
                left = tl.trans(left)
            else:
                left = _read_block(blocks + block, size, y_length, first, k, kept, y_kept - k, ROWS, DEPTH)
            right = read(y + (y_start + k) * M + column, y_kept - k, M - column, M, DEPTH, WIDTH)
            total = dot(left, right, total, ARITHMETIC)
        write(output + (start + first) * M + column, total, kept, length - first, M - column, M)


@triton.jit
def _read_block(
    block: tl.tensor,
    size: tl.tensor,
    side: tl.tensor,
    line: tl.tensor,
    column: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Reads `count` by `width` elements from (`line`, `column`) on. Lines lost to an overflow give zeros."""
    count = tl.minimum(count, size // tl.maximum(side, 1) - line)
    return read(block + tl.cast(line, tl.int64) * side + column, count, width, side, ROWS, WIDTH)


def _operands(y: jax.Array, y_offsets: jax.Array, block_offsets: jax.Array, size: int) -> dict[str, Any]:
    return {
        "y": y,
        "y_offsets": y_offsets,
        "y_capacity": len(y),
        "block_offsets": block_offsets,
        "block_capacity": size,
    }


def to_blocks(
    x: jax.Array,
    y: jax.Array,
    offsets: jax.Array,
    y_offsets: jax.Array,
    block_offsets: jax.Array,
    *,
    capacity: int,
    limit: int,
    precision: Any,
) -> jax.Array:
    how = arithmetic(x.dtype, precision)
    tile = tuning.for_to_blocks(len(x) / (len(offsets) - 1), x.shape[1], how)
    tiles, rows = tiling(offsets, len(x), tile.num_rows, limit)
    return launch(
        multiply_into_blocks,
        tiles,
        reads={"x": x, "limit": limit, **rows, **_operands(y, y_offsets, block_offsets, capacity)},
        writes={"output": jax.ShapeDtypeStruct((capacity,), x.dtype)},
        K=x.shape[1],
        ARITHMETIC=how,
        **tile.settings,
    )[0]


def blocks_times(
    blocks: jax.Array,
    y: jax.Array,
    offsets: jax.Array,
    y_offsets: jax.Array,
    block_offsets: jax.Array,
    *,
    capacity: int,
    limit: int,
    transposed: bool,
    precision: Any,
) -> jax.Array:
    how, m = arithmetic(y.dtype, precision), y.shape[1]
    tile = tuning.for_blocks_times(capacity / (len(offsets) - 1), m, how)
    tiles, rows = tiling(offsets, capacity, tile.num_rows, limit)
    return launch(
        multiply_by_blocks,
        tiles * triton.cdiv(m, tile.width),
        reads={
            "blocks": blocks,
            "limit": limit,
            **rows,
            **_operands(y, y_offsets, block_offsets, len(blocks)),
        },
        writes={"output": jax.ShapeDtypeStruct((capacity, m), y.dtype)},
        M=m,
        TRANSPOSED=transposed,
        ARITHMETIC=how,
        **tile.settings,
    )[0]
