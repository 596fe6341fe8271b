"""Copying between jagged and padded arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends.registry import UnsupportedCase
from jaxembed.triton.jagged import tuning
from jaxembed.triton.jagged.tiles import blank, bounds
from jaxembed.triton.lanes import within
from jaxembed.triton.launch import launch


@triton.jit
def pad_rows(
    values: tl.tensor,
    offsets: tl.tensor,
    fill: tl.tensor,
    rows: int,
    capacity: int,
    length: int,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    # A row is contiguous on both sides, so a program copies one run of elements from each of its rows.
    size = tl.cast(length, tl.int64) * WIDTH
    runs = tl.cdiv(size, RUN).to(tl.int32)
    row = tl.program_id(0) // runs * ROWS + tl.arange(0, ROWS)
    at = (tl.program_id(0) % runs).to(tl.int64) * RUN + tl.arange(0, RUN)[None, :]
    start, count = bounds(offsets, tl.minimum(row, rows - 1), capacity)
    row, start, count = row[:, None], start[:, None], count[:, None]
    live = at < tl.minimum(count, length).to(tl.int64) * WIDTH
    other = tl.where(tl.load(offsets) < 0, blank(offsets, output), tl.load(fill))
    run = tl.where(live, tl.load(values + start * WIDTH + at, live), other)
    tl.store(output + row * size + at, run, (row < rows) & (at < size))


@triton.jit
def unpad_rows(
    dense: tl.tensor,
    offsets: tl.tensor,
    rows: int,
    capacity: int,
    length: int,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    ROUNDS: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    position = tl.program_id(0) * TILE + tl.arange(0, TILE)  # as a column, each load below would repeat
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = tl.zeros_like(position)
    for done in tl.static_range(ROUNDS):
        probe = tl.minimum(row + (1 << (ROUNDS - 1 - done)), rows - 1)
        row = tl.where(tl.load(offsets + probe) <= position, probe, row)
    along = position - tl.load(offsets + row)
    live = within(along, length) & (position < tl.load(offsets + row + 1))
    position, row, along, live = position[:, None], row[:, None], along[:, None], live[:, None]
    source = dense + (row.to(tl.int64) * length + along) * WIDTH + column
    tile = tl.where(live, tl.load(source, live & (column < WIDTH)), blank(offsets, output))
    tl.store(output + position.to(tl.int64) * WIDTH + column, tile, (position < capacity) & (column < WIDTH))


def check_number(dtype: Any) -> None:
    if dtype.kind not in "iuf" and dtype != jnp.bfloat16:
        raise UnsupportedCase(f"the Triton kernel takes integers and the usual floats, but got {dtype}.")


def to_padded(values: jax.Array, offsets: jax.Array, fill: jax.Array, *, length: int) -> jax.Array:
    check_number(values.dtype)
    (capacity, width), rows = values.shape, len(offsets) - 1
    tile = tuning.for_copying(length * width, values.dtype.itemsize)
    return launch(
        pad_rows,
        triton.cdiv(rows, tile.num_rows) * triton.cdiv(length * width, tile.width),
        reads={
            "values": values,
            "offsets": offsets,
            "fill": fill.reshape(1),
            "rows": rows,
            "capacity": capacity,
            "length": length,
        },
        writes={"output": jax.ShapeDtypeStruct((rows, length, width), values.dtype)},
        warps=tile.warps,
        WIDTH=width,
        ROWS=tile.num_rows,
        RUN=tile.width,
    )[0]


def from_padded(dense: jax.Array, offsets: jax.Array, *, capacity: int) -> jax.Array:
    check_number(dense.dtype)
    rows, length, width = dense.shape
    tile = tuning.for_copying(width, dense.dtype.itemsize)
    return launch(
        unpad_rows,
        (triton.cdiv(capacity, tile.num_rows), triton.cdiv(width, tile.width)),
        reads={"dense": dense, "offsets": offsets, "rows": rows, "capacity": capacity, "length": length},
        writes={"output": jax.ShapeDtypeStruct((capacity, width), dense.dtype)},
        warps=tile.warps,
        WIDTH=width,
        ROUNDS=(rows - 1).bit_length(),
        TILE=tile.num_rows,
        COLUMNS=tile.width,
    )[0]
