"""Finds the bags with ids outside their table. Only warps that hold such an id search for its bag."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxembed.backends.descriptors import (
    PADDING_ID,
    FaultBits,
    LookupPlan,
    Screening,
    VariableBatch,
    stored_list,
)
from jaxembed.pallas import tuning
from jaxembed.pallas.launch import launch
from jaxembed.pallas.search import last_where
from jaxembed.pallas.tile import Tile


def screen_ids(
    program: jax.Array,
    *,
    ids: Any,
    offsets: Any,
    starts: Any,
    row_counts: Any,
    marks: Any,
    features: int,
    tile: Tile,
) -> None:
    """Sets `marks[bag]` for each bag with a bad id, and `marks[bags]` if the offsets are out of order.

    The features start at evenly spaced entries of `starts`.
    """
    position, bags = program * tile.num_rows + tile.rows(), offsets.shape[0] - 1
    exists = position < ids.shape[0]
    row = tile.take(ids, position, exists, PADDING_ID)

    def owner(edges: Any, count: int) -> jax.Array:
        spacing = (edges.shape[0] - 1) // count
        return last_where(
            lambda probe: tile.take(edges, probe * spacing, exists) <= position, count, tile.per_row(0)
        )

    num_rows = tile.take(row_counts, owner(starts, features), exists)
    is_bad = (num_rows > 0) & ((row < PADDING_ID) | (row >= num_rows))

    @pl.when(program * tile.num_rows < bags)
    def _() -> None:
        start, end = (tile.take(offsets, position + i, position < bags) for i in range(2))
        tile.put(marks, tile.per_row(bags), (start < 0) | (end < start), tile.per_row(1))

    @pl.when(tile.warp_any(is_bad))
    def _() -> None:
        bag = owner(offsets, bags)
        start, end = tile.take(offsets, bag, exists), tile.take(offsets, bag + 1, exists)
        tile.put(marks, bag, is_bad & (start <= position) & (position < end), tile.per_row(1))


def screen(
    ids: jax.Array, offsets: jax.Array, variable_batch: VariableBatch | None, *, plan: LookupPlan
) -> Screening:
    bags, tile = len(offsets) - 1, tuning.FOR_LOCATING
    (marks,) = launch(
        screen_ids,
        pl.cdiv(max(len(ids), bags), tile.num_rows),
        reads={
            "ids": ids,
            "offsets": offsets,
            "starts": offsets if variable_batch is None else offsets[variable_batch.edges],
            "row_counts": jnp.asarray(stored_list([feature.rows for feature in plan.features])),
        },
        writes={"marks": jnp.zeros(bags // 4 * 4 + 4, jnp.int32)},
        features=len(plan.features),
        tile=tile,
    )
    padding = None
    if plan.divides:
        before = jnp.cumulative_sum(ids == PADDING_ID, dtype=jnp.int32, include_initial=True)
        padding = jnp.diff(before[jnp.clip(offsets, 0, len(ids))])
    return Screening(marks[:bags] != 0, padding, marks[bags] != 0)


def mark_positions(
    program: jax.Array,
    *,
    ids: Any,
    edges: Any,
    row_counts: Any,
    of_inputs: Any,
    faults: Any,
    marks: Any,
    found: Any,
    bits: FaultBits,
    tile: Tile,
) -> None:
    (capacity,), features = ids.shape, edges.shape[0] - 1
    position = program * tile.num_rows + tile.rows()
    exists = position < capacity
    row = tile.take(ids, position, exists, PADDING_ID)
    feature = last_where(lambda probe: tile.take(edges, probe, exists) <= position, features, tile.per_row(0))
    num_rows = tile.take(row_counts, feature, exists)
    is_read = (position >= edges[0]) & (position < edges[features]) & (num_rows > 0)
    bad = jnp.where(is_read & ((row < PADDING_ID) | (row >= num_rows)), bits.bad_id, 0)
    flags = (
        bad | jnp.where(tile.take(edges, feature + 1, is_read) > capacity, 1, 0) | faults[0] & bits.spoils_all
    )
    if of_inputs is not None:
        flags |= tile.take(of_inputs, feature, is_read)
    tile.put(marks, position, exists, jnp.where(flags != 0, jnp.nan, 1.0))
    tile.put(found, position, exists, bad)


def mark_ids(
    ids: jax.Array,
    edges: jax.Array,
    of_inputs: jax.Array | None,
    faults: jax.Array,
    *,
    plan: LookupPlan,
    bits: FaultBits,
) -> tuple[jax.Array, jax.Array]:
    tile, row_counts = (
        tuning.FOR_LOCATING,
        jnp.asarray(stored_list([feature.rows for feature in plan.features])),
    )
    marks, found = launch(
        mark_positions,
        pl.cdiv(len(ids), tile.num_rows),
        reads={
            "ids": ids,
            "edges": edges,
            "row_counts": row_counts,
            "of_inputs": of_inputs,
            "faults": faults,
        },
        writes={
            "marks": jax.ShapeDtypeStruct(ids.shape, jnp.float32),
            "found": jax.ShapeDtypeStruct(ids.shape, jnp.int32),
        },
        bits=bits,
        tile=tile,
    )
    return marks, faults | found.max()
