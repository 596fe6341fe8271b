"""Divides a jagged buffer among programs, with no pass over the offsets beforehand.

Row `b` is cut into tiles of `TILE` values, numbered from `offsets[b] // TILE + b`. That leaves each row
enough numbers and at most one to spare, so a program finds its tile by searching the offsets themselves.
Where `max_length` is small enough, every row gets equally many tiles instead, which saves the search.
"""

from typing import Any

import jax
import triton
import triton.language as tl

from jaxembed.triton.lanes import within
from jaxembed.triton.search import top_stride

_PROBES = tl.constexpr(512)
_CLEARED = tl.constexpr(512)  # elements at a time


def tiling(offsets: jax.Array, capacity: int, tile: int, limit: int) -> tuple[int, dict[str, Any]]:
    """Returns how many programs cover the first `limit` values of every row, and `find_tile`'s arguments."""
    rows, per_row = len(offsets) - 1, max(triton.cdiv(limit, tile), 1)
    arguments, numbered = {"offsets": offsets, "rows": rows, "capacity": capacity}, capacity // tile + rows
    # If the tiles covered less than the buffer, a few programs would have to zero all the rest of it.
    if capacity / tile <= rows * per_row <= 1.25 * numbered:
        return rows * per_row, arguments | {"stride": None, "per_row": per_row}
    return numbered, arguments | {"stride": top_stride(rows, _PROBES.value), "per_row": None}


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def bounds(offsets: tl.tensor, row: tl.tensor, capacity: int) -> tl.tuple:
    """Returns where a row starts, as an int64 that is safe to multiply by a width, and its length."""
    start = clamp(tl.load(offsets + row), 0, capacity)
    return start.to(tl.int64), clamp(tl.load(offsets + row + 1), start, capacity) - start


@triton.jit
def blank(offsets: tl.tensor, output: tl.tensor) -> tl.tensor:
    """Returns the value for padding in `output`: zero, or the dtype's fault marker if the offsets are -1."""
    void = tl.load(offsets) < 0
    if output.dtype.element_ty.is_floating():
        value = tl.where(void, 0x7FC00000, 0).to(tl.float32, bitcast=True)
    elif output.dtype.element_ty.is_int_signed():
        value = -void.to(tl.int64) << (output.dtype.element_ty.primitive_bitwidth - 1)
    else:
        value = -void.to(tl.int64)
    return value.to(output.dtype.element_ty)


@triton.jit
def find_tile(
    tile: tl.tensor,
    offsets: tl.tensor,
    rows: int,
    capacity: int,
    stride: int,
    per_row: int,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Returns a tile's row, that row's start and length, and the tile's first position within the row.

    For a spare tile, that position is at or past the end of the row.
    """
    if per_row is not None:
        row, index = tile // per_row, tile % per_row
        start, length = bounds(offsets, row, capacity)
    else:
        row = tile * 0
        step = row + stride
        while step > 0:
            probe = row + tl.arange(0, _PROBES) * step
            number = clamp(tl.load(offsets + probe, within(probe, rows), 0), 0, capacity) // TILE + probe
            row = tl.max(tl.where(within(probe, rows) & (number <= tile), probe, row))
            step = step // _PROBES
        start, length = bounds(offsets, row, capacity)
        index, count = tile - row - start.to(tl.int32) // TILE, tl.cdiv(length, TILE)
        index = tl.where(within(index, count), index, count)
    return row, start, length, index * TILE


@triton.jit
def clear_tail(
    output: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    first: tl.tensor,
    per_row: int,
    TILE: tl.constexpr,
    side: int = 1,
) -> None:
    """If every row has `per_row` tiles, makes the last tile's program zero the rest of its row."""
    if per_row is not None:
        at, size = (first + TILE).to(tl.int64) * side * WIDTH, length.to(tl.int64) * WIDTH
        while (first == (per_row - 1) * TILE) & (tl.program_id(1) == 0) & (at < size):
            index = at + tl.arange(0, _CLEARED)
            tl.store(output + start * WIDTH + index, tl.zeros((_CLEARED,), tl.float32), index < size)
            at += _CLEARED


@triton.jit
def clear_padding(
    output: tl.tensor, offsets: tl.tensor, rows: int, capacity: int, WIDTH: tl.constexpr
) -> None:
    """Fills this program's chunks of the padding, before the first row and after the last, with `blank`."""
    first = clamp(tl.load(offsets), 0, capacity)
    used = clamp(tl.load(offsets + rows), first, capacity) - first
    count = (capacity - used).to(tl.int64) * WIDTH
    program = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    at = program * _CLEARED
    while at < count:
        index = at + tl.arange(0, _CLEARED)
        skipped = tl.where(index < first.to(tl.int64) * WIDTH, 0, used).to(tl.int64) * WIDTH
        tl.store(output + index + skipped, blank(offsets, output), index < count)
        at += tl.num_programs(0).to(tl.int64) * tl.num_programs(1) * _CLEARED
