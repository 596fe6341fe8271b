"""Copies rows of scalars. Each program fills an equal chunk of the result, whatever the rows' lengths."""

import jax
import triton
import triton.language as tl

from jaxembed.triton.jagged.tiles import blank
from jaxembed.triton.lanes import within
from jaxembed.triton.launch import launch
from jaxembed.triton.search import PROBES, rows_of_block, top_stride

_BLOCK = 512  # 16 loads in flight for each thread of one warp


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
