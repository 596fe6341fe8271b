"""Helpers for kernels in which each *lane*, a row of the tile, works through its own list of entries."""

import triton
import triton.language as tl


@triton.jit
def lanes_from(first: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Returns `first, first + 1, ...` as a column. One lane gives a scalar, which compiles to faster code."""
    lanes = first
    if LANES > 1:
        lanes = first + tl.arange(0, LANES)[:, None]
    return lanes


@triton.jit
def within(row: tl.tensor, num_rows: tl.tensor) -> tl.tensor:
    """Tests `0 <= row < num_rows` in one comparison: as unsigned numbers, negative rows are huge."""
    # Without the leading True, the interpreter broadcasts a scalar comparison as integers.
    return tl.full((), True, tl.int1) & (row.to(tl.uint32) < tl.cast(num_rows, tl.uint32))


@triton.jit
def exists(row: tl.tensor) -> tl.tensor:
    """Tests that `row` is not negative."""
    return within(row, 2**31 - 1)
