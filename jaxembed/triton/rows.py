"""Kernels that handle each id alone: the sequence lookup, and the gradient of per-id weights."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends.descriptors import Entries, LookupPlan
from jaxembed.backends.formats import Stack
from jaxembed.triton import tuning
from jaxembed.triton.launch import launch
from jaxembed.triton.quantize.codes import decode_packed, load_packed, stack_operands


@triton.jit
def _rows_of_block(
    keys: tl.tensor, capacity: int, first_key: int, num_rows: int, ROWS: tl.constexpr
) -> tl.tuple:
    """Returns this program's positions, their rows in the stack, and a mask of those that are in it."""
    position = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    row = tl.load(keys + position, position < capacity, -1) - first_key
    return position, row.to(tl.int64), (row >= 0) & (row < num_rows)


@triton.jit
def _read(
    stack: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    mine: tl.tensor,
    tile: tl.tensor,
    DIM: tl.constexpr,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Reads one tile of columns of some rows as float32, with zeros past the end of a row."""
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if BITS:
        loaded = load_packed(stack, scales, row, mine, tile, DIM, BITS, COLUMNS)
        value = tl.where(column < DIM, decode_packed(loaded, None, BITS), 0.0)
    else:
        value = tl.load(stack + row * DIM + column, mine & (column < DIM), 0.0).to(tl.float32)
    return value


@triton.jit
def gather_rows(
    stack: tl.tensor,
    scales: tl.tensor,
    keys: tl.tensor,
    id_weights: tl.tensor,
    capacity: int,
    first_key: int,
    num_rows: int,
    output: tl.tensor,
    DIM: tl.constexpr,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    CLEARS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    position, row, mine = _rows_of_block(keys, capacity, first_key, num_rows, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    value = _read(stack, scales, row, mine, tl.program_id(1), DIM, BITS, COLUMNS)
    if id_weights is not None:
        value *= tl.load(id_weights + position, position < capacity, 0.0)
    written = (mine | CLEARS) & (position < capacity) & (column < WIDTH)
    tl.store(output + position.to(tl.int64) * WIDTH + column, value.to(output.dtype.element_ty), written)


@triton.jit
def dot_rows(
    stack: tl.tensor,
    scales: tl.tensor,
    keys: tl.tensor,
    output_offsets: tl.tensor,
    id_weights: tl.tensor,
    cotangent: tl.tensor,
    capacity: int,
    first_key: int,
    num_rows: int,
    output: tl.tensor,
    DIM: tl.constexpr,
    BITS: tl.constexpr,
    UNIT: tl.constexpr,
    CLEARS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    position, row, mine = _rows_of_block(keys, capacity, first_key, num_rows, ROWS)
    output_offset = tl.load(output_offsets + position, mine, 0).to(tl.int64) * UNIT
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range((DIM + COLUMNS - 1) // COLUMNS):
        column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        value = _read(stack, scales, row, mine, tile, DIM, BITS, COLUMNS)
        products += value * tl.load(cotangent + output_offset + column, mine & (column < DIM), 0.0).to(
            tl.float32
        )
    total = tl.sum(products, 1, keep_dims=True)
    if id_weights is not None:
        total *= tl.load(id_weights + position, mine, 0.0)
    tl.store(output + position, total, (mine | CLEARS) & (position < capacity))


def _each_stack(
    kernel: Any,
    stacks: Sequence[Stack],
    plan: LookupPlan,
    output: Any,
    reads: dict[str, Any],
    **constants: Any,
) -> jax.Array:
    """Launches `kernel` once per stack. The first launch also clears the positions that are not its own."""
    capacity, *width = output.shape
    for index in plan.stacks_read:
        num_rows, dim = stacks[index].shape
        operands, bits = stack_operands(stacks[index])
        columns = min(tuning.power_of_two(width[0] if width else dim), 256)
        columns = max(columns, 32 // bits) if bits else columns
        rows = tuning.rows_per_program(columns)
        (output,) = launch(
            kernel,
            (triton.cdiv(capacity, rows), triton.cdiv(width[0], columns) if width else 1),
            reads={
                **operands,
                "capacity": capacity,
                "first_key": plan.first_keys[index],
                "num_rows": num_rows,
                **reads,
            },
            writes={"output": output},
            warps=4,
            DIM=dim,
            BITS=bits,
            CLEARS=index == plan.stacks_read[0],
            ROWS=rows,
            COLUMNS=columns,
            **constants,
        )
    return output


def gather(stacks: Sequence[Stack], entries: Entries, *, plan: LookupPlan, dtype: Any) -> jax.Array:
    output = jax.ShapeDtypeStruct((len(entries.keys), plan.width), dtype)
    reads = {"keys": entries.keys, "id_weights": entries.id_weights}
    return _each_stack(gather_rows, stacks, plan, output, reads, WIDTH=plan.width)


def dots(stacks: Sequence[Stack], entries: Entries, cotangent: jax.Array, *, plan: LookupPlan) -> jax.Array:
    output = jax.ShapeDtypeStruct((len(entries.keys),), jnp.float32)
    return _each_stack(
        dot_rows, stacks, plan, output, {**entries._asdict(), "cotangent": cotangent}, UNIT=plan.unit
    )
