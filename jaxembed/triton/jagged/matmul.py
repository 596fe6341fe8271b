"""Products of jagged rows with one dense matrix each, and with one another into dense matrices."""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends import partitions
from jaxembed.triton.jagged import tuning
from jaxembed.triton.jagged.products import arithmetic, dot, read, write
from jaxembed.triton.jagged.tiles import blank, bounds, clear_padding, clear_tail, find_tile, tiling
from jaxembed.triton.launch import launch


@triton.jit
def multiply_by_dense(
    x: tl.tensor,
    dense: tl.tensor,
    offsets: tl.tensor,
    rows: int,
    capacity: int,
    stride: int,
    per_row: int,
    limit: int,
    output: tl.tensor,
    K: tl.constexpr,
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
        kept = tl.minimum(length, limit) - first
        x += (start + first) * K
        dense += row.to(tl.int64) * K * M
        total = tl.zeros((ROWS, WIDTH), tl.float32)
        for k in range(0, K, DEPTH):
            if TRANSPOSED:
                matrix = tl.trans(read(dense + column * K + k, M - column, K - k, K, WIDTH, DEPTH))
            else:
                matrix = read(dense + k * M + column, K - k, M - column, M, DEPTH, WIDTH)
            total = dot(read(x + k, kept, K - k, K, ROWS, DEPTH), matrix, total, ARITHMETIC)
        write(output + (start + first) * M + column, total, kept, length - first, M - column, M)


@triton.jit
def multiply_into_dense(
    x: tl.tensor,
    y: tl.tensor,
    offsets: tl.tensor,
    rows: int,
    capacity: int,
    limit: int,
    output: tl.tensor,
    K: tl.constexpr,
    M: tl.constexpr,
    ARITHMETIC: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (M + WIDTH - 1) // WIDTH
    TILES: tl.constexpr = (K + ROWS - 1) // ROWS * ACROSS
    row, tile, part = tl.program_id(0) // TILES, tl.program_id(0) % TILES, tl.program_id(1)
    k, column = tile // ACROSS * ROWS, tile % ACROSS * WIDTH
    start, length = bounds(offsets, row, capacity)
    kept = tl.minimum(length, limit)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(part * DEPTH, kept, tl.num_programs(1) * DEPTH):
        left = read(x + (start + first) * K + k, kept - first, K - k, K, DEPTH, ROWS)
        right = read(y + (start + first) * M + column, kept - first, M - column, M, DEPTH, WIDTH)
        total = dot(tl.trans(left), right, total, ARITHMETIC)
    output += ((part * rows + row).to(tl.int64) * K + k) * M + column
    write(output, total + blank(offsets, output).to(tl.float32), ROWS, K - k, M - column, M)


def times_dense(
    x: jax.Array, dense: jax.Array, offsets: jax.Array, *, limit: int, transposed: bool, precision: Any
) -> jax.Array:
    (capacity, k), m = x.shape, dense.shape[1 if transposed else 2]
    how = arithmetic(x.dtype, precision)
    tile = tuning.for_times_dense(capacity / len(dense), k, m, how)
    tiles, rows = tiling(offsets, capacity, tile.num_rows, limit)
    return launch(
        multiply_by_dense,
        tiles * triton.cdiv(m, tile.width),
        reads={"x": x, "dense": dense, "limit": limit, **rows},
        writes={"output": jax.ShapeDtypeStruct((capacity, m), x.dtype)},
        K=k,
        M=m,
        TRANSPOSED=transposed,
        ARITHMETIC=how,
        **tile.settings,
    )[0]


def outer_sums(x: jax.Array, y: jax.Array, offsets: jax.Array, *, limit: int, precision: Any) -> jax.Array:
    (capacity, k), m, rows = x.shape, y.shape[1], len(offsets) - 1
    how = arithmetic(x.dtype, precision)
    tile = tuning.for_outer_sums(capacity / rows, k, m, how)
    programs = rows * triton.cdiv(k, tile.num_rows) * triton.cdiv(m, tile.width)
    parts = partitions.parts_per_row(programs, min(capacity / rows, limit))
    (sums,) = launch(
        multiply_into_dense,
        (programs, parts),
        reads={"x": x, "y": y, "offsets": offsets, "rows": rows, "capacity": capacity, "limit": limit},
        writes={"output": jax.ShapeDtypeStruct((parts, rows, k, m), x.dtype if parts == 1 else jnp.float32)},
        K=k,
        M=m,
        ARITHMETIC=how,
        **tile.settings,
    )
    return sums[0] if parts == 1 else sums.sum(0).astype(x.dtype)
