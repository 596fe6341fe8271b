"""The pooled lookup. A program takes some bags of one feature, and keeps several rows of each in flight."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxembed.backends.descriptors import LookupPlan, VariableBatch
from jaxembed.backends.formats import Stack
from jaxembed.pallas import tuning
from jaxembed.pallas.launch import launch
from jaxembed.pallas.rows import float_stack


def pool_bags(
    program: jax.Array,
    *,
    stack: Any,
    ids: Any,
    offsets: Any,
    weights: Any,
    divisors: Any,
    features: Any,
    variable_batch: Any,
    output: Any,
    batch: int,
    row_units: int,
    divides: bool,
    walk: tuning.Walk,
) -> None:
    (tile, unroll), capacity, dim = walk, ids.shape[0], stack.shape[1]
    # Programs go feature by feature, so that a table's hot rows stay in the cache while it is read.
    blocks, across = pl.cdiv(batch, tile.num_rows), pl.cdiv(dim, tile.width)
    entry, block = lax.div(program, blocks * across), lax.rem(lax.div(program, across), blocks)
    first_column = lax.rem(program, across) * tile.width
    feature, first_row, num_rows, column = (features[entry, i] for i in range(4))

    def pool_block(first_bag: jax.Array, size: Any, block: jax.Array) -> None:
        sample = block * tile.num_rows + tile.rows()
        bag, exists = first_bag + sample, sample < size
        start = jnp.clip(tile.take(offsets, bag, exists), 0, capacity)
        length = jnp.clip(tile.take(offsets, bag + 1, exists), start, capacity) - start
        divisor = None if divisors is None else tile.take(divisors, bag, exists, 1)

        def ids_from(done: Any) -> list[jax.Array]:
            return [tile.take(ids, start + (done + u), done + u < length, -1) for u in range(unroll)]

        def add_rows(turn: jax.Array, state: Any) -> Any:
            # All loads are issued before any is used, the next turn's ids among them.
            (total, these), done = state, turn * unroll
            valid = [(row >= 0) & (row < num_rows) for row in these]
            rows = [
                tile.load(stack, first_row + these[u], valid[u], dim, first_column) for u in range(unroll)
            ]
            if weights is not None:
                id_weights = [tile.take(weights, start + (done + u), valid[u]) for u in range(unroll)]
            upcoming = ids_from(done + unroll)
            for u in range(unroll):
                row = rows[u].astype(jnp.float32)
                total += row if weights is None else row * tile.broadcast(id_weights[u])
            return total, upcoming

        turns = pl.cdiv(tile.warp_max(length), unroll)
        total, _ = lax.fori_loop(0, turns, add_rows, (tile.zeros(), ids_from(0)))
        if divisor is not None:  # without `divides` it is 1 or NaN, so the faster multiply will do
            total = total / tile.broadcast(divisor) if divides else total * tile.broadcast(divisor)
        output_offset = (
            sample * row_units + column
            if variable_batch is None
            else tile.take(variable_batch.output_offsets, bag, exists)
        )
        tile.store(output, output_offset, exists & (output_offset >= 0), total, dim, first_column)

    if variable_batch is None:
        pool_block(feature * batch, batch, block)
    else:  # `batch` is only the average, so the programs of a larger feature take several blocks each
        first_bag = variable_batch.edges[feature]
        size = variable_batch.edges[feature + 1] - first_bag
        each = pl.cdiv(size, blocks * tile.num_rows)
        pl.loop(0, each)(lambda i: pool_block(first_bag, size, block * each + i))


def pool(
    stacks: Sequence[Stack],
    ids: jax.Array,
    offsets: jax.Array,
    weights: jax.Array | None,
    divisors: jax.Array | None,
    variable_batch: VariableBatch | None,
    *,
    plan: LookupPlan,
    dtype: Any,
) -> jax.Array:
    bags = len(offsets) - 1
    batch = pl.cdiv(bags, len(plan.features))
    output: Any = jax.ShapeDtypeStruct((batch * plan.width // plan.unit, plan.unit), dtype)
    if variable_batch is not None:
        output = jnp.zeros((plan.flat_rows, plan.unit), dtype)
    for index in plan.stacks_read:  # each launch fills its own columns
        stack, features = float_stack(stacks[index]), plan.feature_table([index])
        walk = tuning.for_pooling(stack.shape[1], len(ids) / bags)
        (output,) = launch(
            pool_bags,
            len(features) * pl.cdiv(batch, walk.tile.num_rows) * pl.cdiv(stack.shape[1], walk.tile.width),
            reads={
                "stack": stack,
                "ids": ids,
                "offsets": offsets,
                "weights": weights,
                "divisors": divisors,
                "features": jnp.asarray(features),
                "variable_batch": variable_batch,
            },
            writes={"output": output},
            batch=batch,
            row_units=plan.width // plan.unit,
            divides=plan.divides,
            walk=walk,
        )
    return output.reshape(-1, plan.width)
