"""Kernels that handle each id alone: the sequence lookup, and the gradient of per-id weights."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxembed.backends.descriptors import Entries, LookupPlan
from jaxembed.backends.formats import PackedRows, Stack
from jaxembed.backends.registry import UnsupportedCase
from jaxembed.pallas import tuning
from jaxembed.pallas.launch import launch
from jaxembed.pallas.tile import Tile


def float_stack(stack: Stack) -> jax.Array:
    if isinstance(stack, PackedRows):
        raise UnsupportedCase(f"the Pallas lookups take float tables, but got {stack.format}.")
    return stack


def _rows_of_block(
    program: jax.Array, stack: Any, keys: Any, first_key: int, clears: bool, tile: Tile
) -> tuple[jax.Array, ...]:
    """Returns this program's positions, their rows in the stack, and masks of those in it and to write."""
    position = program * tile.num_rows + tile.rows()
    exists = position < keys.shape[0]
    row = tile.take(keys, position, exists, -1) - first_key
    mine = (row >= 0) & (row < stack.shape[0])
    return position, row, mine, exists if clears else mine


def gather_rows(
    program: jax.Array, *, stack: Any, entries: Any, output: Any, first_key: int, clears: bool, tile: Tile
) -> None:
    position, row, mine, written = _rows_of_block(program, stack, entries.keys, first_key, clears, tile)
    dim, width = stack.shape[1], output.shape[1]
    id_weight = None if entries.id_weights is None else tile.take(entries.id_weights, position, written)

    @pl.loop(0, pl.cdiv(width, tile.width))
    def _(across: jax.Array) -> None:
        first = across * tile.width
        value = tile.load(stack, row, mine & (first < dim), dim, first).astype(jnp.float32)
        value = value if id_weight is None else value * tile.broadcast(id_weight)
        tile.store(output, position, written, value, width, first)


def dot_rows(
    program: jax.Array,
    *,
    stack: Any,
    entries: Any,
    cotangent: Any,
    output: Any,
    first_key: int,
    clears: bool,
    tile: Tile,
) -> None:
    position, row, mine, written = _rows_of_block(program, stack, entries.keys, first_key, clears, tile)
    dim, output_offset = stack.shape[1], tile.take(entries.output_offsets, position, mine)

    def add_products(across: jax.Array, products: jax.Array) -> jax.Array:
        value = tile.load(stack, row, mine, dim, across * tile.width)
        given = tile.load(cotangent, output_offset, mine, dim, across * tile.width)
        return products + value.astype(jnp.float32) * given.astype(jnp.float32)

    total = lax.fori_loop(0, pl.cdiv(dim, tile.width), add_products, tile.zeros()).sum(1)
    if entries.id_weights is not None:
        total *= tile.take(entries.id_weights, position, mine)
    tile.put(output, position, written, total)


def _each_stack(
    kernel: Any, stacks: Sequence[Stack], plan: LookupPlan, output: Any, **reads: Any
) -> jax.Array:
    """Launches `kernel` once per stack. The first launch also clears the positions that are not its own."""
    for index in plan.stacks_read:
        stack = float_stack(stacks[index])
        tile = tuning.for_rows(stack.shape[1])
        (output,) = launch(
            kernel,
            pl.cdiv(output.shape[0], tile.num_rows),
            reads={"stack": stack, **reads},
            writes={"output": output},
            first_key=plan.first_keys[index],
            clears=index == plan.stacks_read[0],
            tile=tile,
        )
    return output


def gather(stacks: Sequence[Stack], entries: Entries, *, plan: LookupPlan, dtype: Any) -> jax.Array:
    output = jax.ShapeDtypeStruct((len(entries.keys), plan.width), dtype)
    return _each_stack(gather_rows, stacks, plan, output, entries=entries)


def dots(stacks: Sequence[Stack], entries: Entries, cotangent: jax.Array, *, plan: LookupPlan) -> jax.Array:
    output = jax.ShapeDtypeStruct(entries.keys.shape, jnp.float32)
    return _each_stack(
        dot_rows, stacks, plan, output, entries=entries, cotangent=cotangent.reshape(-1, plan.unit)
    )
