"""Sharing out a jagged buffer among programs, with no pass over the offsets beforehand.

Row `b` is cut into tiles of `TILE` values, numbered from `offsets[b] // TILE + b`. That leaves each row
enough numbers and at most one to spare, so a program finds its tile by searching the offsets themselves.
"""

from typing import Any

import jax
import triton
import triton.language as tl

from jaxembed.triton.lanes import within
from jaxembed.triton.search import top_stride

_PROBES = tl.constexpr(512)
_CLEARED = tl.constexpr(1024)  # elements at a time


def tile_count(offsets: jax.Array, capacity: int, tile: int) -> int:
    """How many programs cover every tile."""
    return capacity // tile + len(offsets) - 1


def searchable(offsets: jax.Array, capacity: int) -> dict[str, Any]:
    """The arguments of `find_tile`."""
    rows = len(offsets) - 1
    return {"offsets": offsets, "rows": rows, "capacity": capacity, "stride": top_stride(rows, _PROBES.value)}


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def bounds(offsets: tl.tensor, row: tl.tensor, capacity: int) -> tl.tuple:
    """Where a row starts, as an int64 that is safe to multiply by a width, and its length."""
    start = clamp(tl.load(offsets + row), 0, capacity)
    return start.to(tl.int64), clamp(tl.load(offsets + row + 1), start, capacity) - start


@triton.jit
def find_tile(
    tile: tl.tensor, offsets: tl.tensor, rows: int, capacity: int, stride: int, TILE: tl.constexpr
) -> tl.tuple:
    """A tile's row, that row's bounds, and how far along it the tile begins: past its end, if spare."""
    row = tile * 0
    step = row + stride
    while step > 0:
        probe = row + tl.arange(0, _PROBES) * step
        number = clamp(tl.load(offsets + probe, within(probe, rows), 0), 0, capacity) // TILE + probe
        row = tl.max(tl.where(within(probe, rows) & (number <= tile), probe, row))
        step = step // _PROBES
    start, length = bounds(offsets, row, capacity)
    index, count = tile - row - start.to(tl.int32) // TILE, tl.cdiv(length, TILE)
    return row, start, length, tl.where(within(index, count), index, count) * TILE


@triton.jit
def clear_padding(
    output: tl.tensor, offsets: tl.tensor, rows: int, capacity: int, WIDTH: tl.constexpr
) -> None:
    """Zeroes this program's share of the values that lie before the first row or after the last."""
    first = clamp(tl.load(offsets), 0, capacity)
    used = clamp(tl.load(offsets + rows), first, capacity) - first
    count = (capacity - used).to(tl.int64) * WIDTH
    program = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    at = program * _CLEARED
    while at < count:
        index = at + tl.arange(0, _CLEARED)
        skipped = tl.where(index < first.to(tl.int64) * WIDTH, 0, used).to(tl.int64) * WIDTH
        tl.store(output + index + skipped, tl.zeros((_CLEARED,), tl.float32), index < count)
        at += tl.num_programs(0).to(tl.int64) * tl.num_programs(1) * _CLEARED
