"""Finds the bag of every position by searching the offsets, so that long bags cost no more than short."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxembed.backends.descriptors import Entries, LookupPlan, VariableBatch
from jaxembed.pallas import tuning
from jaxembed.pallas.launch import launch
from jaxembed.pallas.search import last_where
from jaxembed.pallas.tile import Tile


def locate_entries(
    program: jax.Array,
    *,
    ids: Any,
    offsets: Any,
    weights: Any,
    divisors: Any,
    features: Any,
    variable_batch: Any,
    faults: Any,
    keys: Any,
    output_offsets: Any,
    id_weights: Any = None,
    plan: LookupPlan,
    tile: Tile,
) -> None:
    capacity, bags = ids.shape[0], offsets.shape[0] - 1
    position = program * tile.num_rows + tile.rows()
    exists = position < capacity
    row = tile.take(ids, position, exists, -1)
    bag = last_where(lambda probe: tile.take(offsets, probe, exists) <= position, bags, tile.per_row(0))
    start, end = tile.take(offsets, bag, exists), tile.take(offsets, bag + 1, exists)

    batch = bags // len(plan.features)
    feature = (
        lax.div(bag, batch) if variable_batch is None else tile.take(variable_batch.features, bag, exists)
    )
    first_key, num_rows = tile.take(features, feature, exists), tile.take(features, feature, exists, column=1)
    if variable_batch is None:
        output_row = bag - feature * batch if plan.pooled else position
        output_offset = output_row * (plan.width // plan.unit) + tile.take(
            features, feature, exists, column=2
        )
    else:
        output_offset = tile.take(variable_batch.output_offsets, bag, exists)
    valid = (start <= position) & (position < end) & (row >= 0) & (row < num_rows) & (output_offset >= 0)
    if faults is not None:
        valid &= tile.per_row(faults[0]) == 0
    tile.put(keys, position, exists, jnp.where(valid, first_key + row, plan.no_key))
    tile.put(output_offsets, position, exists, jnp.where(valid, output_offset, 0))
    if id_weights is not None:
        id_weight = jnp.where(valid, 1.0, 0.0) if weights is None else tile.take(weights, position, valid)
        if divisors is not None:
            id_weight /= tile.take(divisors, bag, valid, 1)
        tile.put(id_weights, position, exists, id_weight)


def locate(
    ids: jax.Array,
    offsets: jax.Array,
    weights: jax.Array | None,
    divisors: jax.Array | None,
    variable_batch: VariableBatch | None,
    faults: jax.Array | None,
    *,
    plan: LookupPlan,
) -> Entries:
    features, tile = jnp.asarray(plan.key_table()), tuning.FOR_LOCATING
    writes = dict.fromkeys(("keys", "output_offsets"), jax.ShapeDtypeStruct(ids.shape, jnp.int32))
    if weights is not None or divisors is not None:
        writes["id_weights"] = jax.ShapeDtypeStruct(ids.shape, jnp.float32)
    keys, output_offsets, *id_weights = launch(
        locate_entries,
        pl.cdiv(len(ids), tile.num_rows),
        reads={
            "ids": ids,
            "offsets": offsets,
            "weights": weights,
            "divisors": divisors,
            "features": features,
            "variable_batch": variable_batch,
            "faults": faults,
        },
        writes=writes,
        plan=plan,
        tile=tile,
    )
    return Entries(keys, output_offsets, id_weights[0] if id_weights else None)
