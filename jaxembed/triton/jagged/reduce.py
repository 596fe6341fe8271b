"""The sum or the maximum of each row."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.triton.jagged import tuning
from jaxembed.triton.jagged.products import check_float
from jaxembed.triton.jagged.tiles import blank, bounds
from jaxembed.triton.launch import launch


@triton.jit
def reduce_rows(
    x: tl.tensor,
    offsets: tl.tensor,
    capacity: int,
    output: tl.tensor,
    DIM: tl.constexpr,
    MAXIMUM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    NEUTRAL: tl.constexpr = -float("inf") if MAXIMUM else 0.0
    row = tl.program_id(0) // ACROSS
    start, length = bounds(offsets, row, capacity)
    down, column = (
        tl.arange(0, ROWS)[:, None],
        tl.program_id(0) % ACROSS * WIDTH + tl.arange(0, WIDTH)[None, :],
    )
    total = tl.full((ROWS, WIDTH), NEUTRAL, tl.float32)
    for first in tl.range(0, length, ROWS, num_stages=STAGES):
        mask = (down < length - first) & (column < DIM)
        value = tl.load(x + (start + first) * DIM + (down * DIM + column), mask, 0.0).to(tl.float32)
        if MAXIMUM:
            total = tl.maximum(total, tl.where(mask, value, NEUTRAL), tl.PropagateNan.ALL)
        else:
            total += value
    if MAXIMUM:  # `tl.max` ignores NaN, so a sum of the NaNs is added to it
        result = tl.max(total, 0, keep_dims=True) + tl.sum(
            tl.where(total == total, 0.0, total), 0, keep_dims=True
        )
    else:
        result = tl.sum(total, 0, keep_dims=True)
    tl.store(output + row.to(tl.int64) * DIM + column, result + blank(offsets, output), column < DIM)


def row_totals(x: jax.Array, offsets: jax.Array, *, maximum: bool) -> jax.Array:
    check_float(x.dtype)
    (capacity, dim), rows = x.shape, len(offsets) - 1
    tile = tuning.for_softmax(capacity / rows, dim)
    return launch(
        reduce_rows,
        rows * triton.cdiv(dim, tile.width),
        reads={"x": x, "offsets": offsets, "capacity": capacity},
        writes={"output": jax.ShapeDtypeStruct((rows, dim), jnp.float32)},
        warps=tile.warps,
        DIM=dim,
        MAXIMUM=maximum,
        ROWS=tile.num_rows,
        WIDTH=tile.width,
        STAGES=tile.stages,
    )[0]
