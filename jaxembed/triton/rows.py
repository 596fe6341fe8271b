"""Kernels that handle each id alone: the sequence lookup, and the gradient of per-id weights."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from jaxembed.backends.descriptors import Entries, LookupPlan
from jaxembed.backends.formats import Stack
from jaxembed.triton import tuning
from jaxembed.triton.lanes import within
from jaxembed.triton.launch import launch
from jaxembed.triton.quantize.codes import decode_packed, dim_at, load_packed, stack_launches
from jaxembed.triton.widths import MOST_SHARERS, pick, width_class

_MOST_SHARERS = tl.constexpr(MOST_SHARERS)


@triton.jit
def _stacks_of_block(facts: tl.tensor, key: tl.tensor, no_key: int, STACKS: tl.constexpr) -> tl.tuple:
    """Returns the range of this launch's stacks that a block's keys span. It is seldom more than one stack.

    `facts` has a row for each stack, with its first key, its number of rows and its dim.
    """
    if STACKS == 1:
        return 0, 1
    else:
        each = tl.arange(0, _MOST_SHARERS)
        first = tl.load(facts + each * 3, each < STACKS, no_key)
        end = first + tl.load(facts + each * 3 + 1, each < STACKS, 1)
        lowest, highest = tl.min(key), tl.max(tl.where(key < no_key, key, -1))
        return tl.sum((end <= lowest).to(tl.int32)), tl.sum((first <= highest).to(tl.int32))


@triton.jit
def _read(
    stack: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    mine: tl.tensor,
    tile: tl.tensor,
    dim: tl.tensor,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Reads one tile of columns of some rows as float32, with zeros past the end of a row."""
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if BITS:
        loaded = load_packed(stack, scales, row, mine, tile, dim, BITS, COLUMNS)
        value = tl.where(column < dim, decode_packed(loaded, None, BITS), 0.0)
    else:
        value = tl.load(stack + row.to(tl.int64) * dim + column, mine & (column < dim), 0.0).to(tl.float32)
    return value


@triton.jit
def gather_rows(
    stacks: tl.tuple,
    scales: tl.tensor,
    facts: tl.tensor,
    keys: tl.tensor,
    id_weights: tl.tensor,
    capacity: int,
    no_key: int,
    output: tl.tensor,
    DIM: tl.constexpr,
    DIMS_DIFFER: tl.constexpr,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    CLEARS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    position = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    key = tl.load(keys + position, position < capacity, no_key)
    value, written = tl.zeros((ROWS, COLUMNS), tl.float32), (position < capacity) & CLEARS
    low, high = _stacks_of_block(facts, key, no_key, len(stacks))
    for at in range(low, high):
        row = key - tl.load(facts + at * 3)
        mine = within(row, tl.load(facts + at * 3 + 1))
        dim = dim_at(facts + at * 3 + 2, DIM, DIMS_DIFFER)
        read = _read(
            pick(stacks, at), scales, row, mine, tl.program_id(1), DIM if BITS else dim, BITS, COLUMNS
        )
        value, written = tl.where(mine, read, value), written | mine
    if id_weights is not None:
        value *= tl.load(id_weights + position, position < capacity, 0.0)
    target = output + position.to(tl.int64) * WIDTH + column
    tl.store(target, value.to(output.dtype.element_ty), written & (column < WIDTH))


@triton.jit
def dot_rows(
    stacks: tl.tuple,
    scales: tl.tensor,
    facts: tl.tensor,
    keys: tl.tensor,
    output_offsets: tl.tensor,
    id_weights: tl.tensor,
    cotangent: tl.tensor,
    capacity: int,
    no_key: int,
    output: tl.tensor,
    DIM: tl.constexpr,
    DIMS_DIFFER: tl.constexpr,
    BITS: tl.constexpr,
    UNIT: tl.constexpr,
    CLEARS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    position = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    key = tl.load(keys + position, position < capacity, no_key)
    given = cotangent + tl.load(output_offsets + position, position < capacity, 0).to(tl.int64) * UNIT
    products, found = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, 1), tl.int1)
    low, high = _stacks_of_block(facts, key, no_key, len(stacks))
    for at in range(low, high):
        row = key - tl.load(facts + at * 3)
        mine = within(row, tl.load(facts + at * 3 + 1))
        stack, dim = pick(stacks, at), dim_at(facts + at * 3 + 2, DIM, DIMS_DIFFER)
        for tile in range((dim + COLUMNS - 1) // COLUMNS):
            column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            value = _read(stack, scales, row, mine, tile, DIM if BITS else dim, BITS, COLUMNS)
            products += value * tl.load(given + column, mine & (column < dim), 0.0).to(tl.float32)
        found |= mine
    total = tl.sum(products, 1, keep_dims=True)
    if id_weights is not None:
        total *= tl.load(id_weights + position, found, 0.0)
    tl.store(output + position, total, (found | CLEARS) & (position < capacity))


def _read_stacks(
    kernel: Any,
    stacks: Sequence[Stack],
    plan: LookupPlan,
    output: Any,
    reads: dict[str, Any],
    **constants: Any,
) -> jax.Array:
    """Launches `kernel` on all stacks. The first launch also clears the positions that are not its own.

    Rows of any width can share a launch, since the kernels take them tile by tile.
    """
    capacity, *width = output.shape
    for chosen, operands, formats in stack_launches(stacks, plan, lambda dim: width_class(dim)[1]):
        facts = np.array([(plan.first_keys[at], *plan.shapes[at]) for at in chosen], np.int32)
        columns = min(tuning.power_of_two(width[0] if width else float(np.median(facts[:, 2]))), 256)
        columns = max(columns, 32 // formats["BITS"]) if formats["BITS"] else columns
        rows = tuning.rows_per_program(columns)
        (output,) = launch(
            kernel,
            (triton.cdiv(capacity, rows), triton.cdiv(width[0], columns) if width else 1),
            reads={
                **operands,
                "facts": jnp.asarray(facts),
                "capacity": capacity,
                "no_key": plan.no_key,
                **reads,
            },
            writes={"output": output},
            warps=4,
            CLEARS=plan.stacks_read[0] in chosen,
            ROWS=rows,
            COLUMNS=columns,
            **formats,
            **constants,
        )
    return output


def gather(stacks: Sequence[Stack], entries: Entries, *, plan: LookupPlan, dtype: Any) -> jax.Array:
    output = jax.ShapeDtypeStruct((len(entries.keys), plan.width), dtype)
    reads = {"keys": entries.keys, "id_weights": entries.id_weights}
    return _read_stacks(gather_rows, stacks, plan, output, reads, WIDTH=plan.width)


def dots(stacks: Sequence[Stack], entries: Entries, cotangent: jax.Array, *, plan: LookupPlan) -> jax.Array:
    output = jax.ShapeDtypeStruct((len(entries.keys),), jnp.float32)
    reads = {**entries._asdict(), "cotangent": cotangent}
    return _read_stacks(dot_rows, stacks, plan, output, reads, UNIT=plan.unit)
