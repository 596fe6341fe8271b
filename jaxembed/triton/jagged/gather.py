"""Copies rows of scalars. Each program fills an equal chunk of the result, whatever the rows' lengths."""

import jax
import triton
import triton.language as tl

from jaxembed.triton.jagged.tiles import blank
from jaxembed.triton.lanes import within
from jaxembed.triton.launch import launch
from jaxembed.triton.search import PROBES, rows_of_block, top_stride

_BLOCK = 512  # 16 loads in flight for each thread of one warp
_SHORT_BLOCK = 256  # for `interleave_firsts`, which has three loads for each position


@triton.jit
def copy_runs(
    values: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    count: int,
    rows: int,
    capacity: int,
    first_stride: int,
    output: tl.tensor,
    BLOCK: tl.constexpr,
    PROBES: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK
    position = first + tl.arange(0, BLOCK)
    row, _, _ = rows_of_block(offsets, first, position, rows, first_stride, BLOCK, PROBES)
    source = position - tl.load(offsets + row) + tl.load(starts + row)
    live = within(source, count) & (position < tl.load(offsets + rows))
    copied = tl.where(live, tl.load(values + source, live), blank(offsets, output))
    tl.store(output + position, copied, position < capacity)


def copy_rows(values: jax.Array, starts: jax.Array, offsets: jax.Array, *, capacity: int) -> jax.Array:
    reads = {"values": values, "starts": starts, "offsets": offsets, "count": len(values)}
    reads |= {"rows": len(starts), "capacity": capacity, "first_stride": top_stride(len(starts))}
    writes = {"output": jax.ShapeDtypeStruct((capacity,), values.dtype)}
    grid = triton.cdiv(capacity, _BLOCK)
    return launch(copy_runs, grid, reads=reads, writes=writes, warps=1, BLOCK=_BLOCK, PROBES=PROBES)[0]


@triton.jit
def interleave_firsts(
    firsts: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    void: tl.tensor,
    count: int,
    rows: int,
    capacity: int,
    first_stride: int,
    output: tl.tensor,
    BLOCK: tl.constexpr,
    PROBES: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK
    position = first + tl.arange(0, BLOCK)
    start = tl.load(starts)
    live = position < tl.where(tl.load(void) < 0, 0, tl.load(offsets + rows))
    row, _, _ = rows_of_block(offsets, first, position, rows, first_stride, BLOCK, PROBES)
    source = start + position - row - 1
    rest = tl.load(values + source, live & within(source, count))
    copied = tl.where(position == tl.load(offsets + row), tl.load(firsts + row), rest)
    tl.store(output + position, tl.where(live, copied, blank(void, output)), position < capacity)


def put_in_front(
    firsts: jax.Array,
    values: jax.Array,
    starts: jax.Array,
    offsets: jax.Array,
    void: jax.Array,
    *,
    capacity: int,
) -> jax.Array:
    reads = {"firsts": firsts, "values": values, "starts": starts, "offsets": offsets, "count": len(values)}
    rows = len(firsts)
    reads |= {"void": void, "rows": rows, "capacity": capacity, "first_stride": top_stride(rows)}
    writes = {"output": jax.ShapeDtypeStruct((capacity,), values.dtype)}
    grid, sizes = triton.cdiv(capacity, _SHORT_BLOCK), {"BLOCK": _SHORT_BLOCK, "PROBES": PROBES}
    return launch(interleave_firsts, grid, reads=reads, writes=writes, warps=1, **sizes)[0]
