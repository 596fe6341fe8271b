"""Finds the bag of every position by searching the offsets, so that long bags cost no more than short."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxembed.pallas import tuning
from jaxembed.pallas.launch import launch
from jaxembed.pallas.search import last_where
from jaxembed.pallas.tile import Tile
from jaxembed.plan import Entries, Placement, Plan


def locate_entries(
    program: jax.Array,
    *,
    ids: Any,
    offsets: Any,
    weights: Any,
    divisors: Any,
    slots: Any,
    placement: Any,
    faults: Any,
    keys: Any,
    places: Any,
    factors: Any = None,
    plan: Plan,
    tile: Tile,
) -> None:
    capacity, bags = ids.shape[0], offsets.shape[0] - 1
    position = program * tile.height + tile.rows()
    exists = position < capacity
    row = tile.take(ids, position, exists, -1)
    bag = last_where(lambda probe: tile.take(offsets, probe, exists) <= position, bags, tile.per_row(0))
    start, end = tile.take(offsets, bag, exists), tile.take(offsets, bag + 1, exists)

    batch = bags // len(plan.slots)
    slot = lax.div(bag, batch) if placement is None else tile.take(placement.slots, bag, exists)
    first_key, height = tile.take(slots, slot, exists), tile.take(slots, slot, exists, column=1)
    if placement is None:
        output_row = bag - slot * batch if plan.pooled else position
        place = output_row * (plan.width // plan.unit) + tile.take(slots, slot, exists, column=2)
    else:
        place = tile.take(placement.places, bag, exists)
    valid = (start <= position) & (position < end) & (row >= 0) & (row < height) & (place >= 0)
    if faults is not None:
        valid &= tile.per_row(faults[0]) == 0
    tile.put(keys, position, exists, jnp.where(valid, first_key + row, plan.no_key))
    tile.put(places, position, exists, jnp.where(valid, place, 0))
    if factors is not None:
        factor = jnp.where(valid, 1.0, 0.0) if weights is None else tile.take(weights, position, valid)
        if divisors is not None:
            factor /= tile.take(divisors, bag, valid, 1)
        tile.put(factors, position, exists, factor)


def locate(
    ids: jax.Array,
    offsets: jax.Array,
    weights: jax.Array | None,
    divisors: jax.Array | None,
    placement: Placement | None,
    faults: jax.Array | None,
    *,
    plan: Plan,
) -> Entries:
    slots, tile = jnp.asarray(plan.slot_table()), tuning.FOR_LOCATING
    writes = dict.fromkeys(("keys", "places"), jax.ShapeDtypeStruct(ids.shape, jnp.int32))
    if weights is not None or divisors is not None:
        writes["factors"] = jax.ShapeDtypeStruct(ids.shape, jnp.float32)
    keys, places, *factors = launch(
        locate_entries,
        pl.cdiv(len(ids), tile.height),
        reads={
            "ids": ids,
            "offsets": offsets,
            "weights": weights,
            "divisors": divisors,
            "slots": slots,
            "placement": placement,
            "faults": faults,
        },
        writes=writes,
        plan=plan,
        tile=tile,
    )
    return Entries(keys, places, factors[0] if factors else None)
