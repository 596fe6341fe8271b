"""Loads rows of a range's arrays, which are its stack and its state, and writes what the rule makes of them.

Array `i` has `dim` numbers in each row if bit `i` of `WIDE` is set, and otherwise one. It is rounded
stochastically if bit `i` of `ROUNDED` is set.
"""

import triton
import triton.language as tl

from jaxembed.triton.rounding import round_stochastically
from jaxembed.triton.update.work import DIM_UNITS, FIELDS, FIRST_ROW, STACK
from jaxembed.triton.widths import pick


@triton.jit
def open_range(
    arrays: tl.tuple,
    words: tl.tensor,
    work: tl.tensor,
    number: tl.tensor,
    WORDS: tl.constexpr,
    DIM: tl.constexpr,
    DIVISOR: tl.constexpr,
) -> tl.tuple:
    """Returns a range's dim, pointers to its first row in each array, and its rule's scalars and seed."""
    about = work + number * FIELDS
    if DIM:
        dim = tl.full((), DIM, tl.int32)
    else:
        dim = tl.load(about + DIM_UNITS) * DIVISOR  # the product tells the compiler that rows are aligned
    own = (pick(arrays[0], tl.load(about + STACK)) + tl.load(about + FIRST_ROW).to(tl.int64) * dim,)
    for i in tl.static_range(1, len(arrays)):
        own = own + (pick(arrays[i], number),)
    scalars = ()
    for i in tl.static_range(WORDS):
        scalars = scalars + (tl.load(words + number * WORDS + i),)
    return dim, own, scalars + (number,)  # an empty tuple could not be returned


@triton.jit
def load_rows(
    arrays: tl.tuple, row: tl.tensor, mask: tl.tensor, column: tl.tensor, dim: tl.tensor, WIDE: tl.constexpr
) -> tl.tuple:
    loaded = ()
    for i in tl.static_range(len(arrays)):
        if (WIDE >> i) & 1:
            value = tl.load(arrays[i] + row.to(tl.int64) * dim + column, mask & (column < dim), 0)
        else:
            value = tl.load(arrays[i] + row, mask, 0)
        loaded = loaded + (value,)
    return loaded


@triton.jit
def rewrite_rows(
    arrays: tl.tuple,
    old: tl.tuple,
    gradient: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    dim: tl.tensor,
    scalars: tl.tuple,
    RULE: tl.constexpr,
    WIDE: tl.constexpr,
    ROUNDED: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    new = RULE((gradient,) + old, scalars, column < dim)
    if WARPS > 1:
        tl.debug_barrier()  # every warp reads a per-row number before one of them overwrites it
    for i in tl.static_range(len(arrays)):
        value = new[i]
        if (ROUNDED >> i) & 1:
            seed = scalars[len(scalars) - 2].to(tl.uint32, bitcast=True)
            value = round_stochastically(value, arrays[i].dtype.element_ty, row, column + i * dim, seed)
        value = value.to(arrays[i].dtype.element_ty)
        if (WIDE >> i) & 1:
            tl.store(arrays[i] + row.to(tl.int64) * dim + column, value, mask & (column < dim))
        else:
            tl.store(arrays[i] + row + tl.zeros((1, 1), tl.int32), value, mask)
