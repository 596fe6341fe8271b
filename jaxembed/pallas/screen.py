"""Finds the bags with ids outside their table. Only warps that hold such an id search for its bag."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxembed.ops.lookup import is_disordered
from jaxembed.pallas import tuning
from jaxembed.pallas.launch import launch
from jaxembed.pallas.search import last_where
from jaxembed.pallas.tile import Tile
from jaxembed.plan import PADDING_ID, Placement, Plan, Screening


def screen_ids(
    program: jax.Array, *, ids: Any, offsets: Any, starts: Any, heights: Any, has_bad_id: Any, tile: Tile
) -> None:
    position = program * tile.height + tile.rows()
    exists = position < ids.shape[0]
    row = tile.take(ids, position, exists, PADDING_ID)

    def owner(edges: Any) -> jax.Array:
        count = edges.shape[0] - 1
        return last_where(lambda probe: tile.take(edges, probe, exists) <= position, count, tile.per_row(0))

    height = tile.take(heights, owner(starts), exists)
    is_bad = (height > 0) & ((row < PADDING_ID) | (row >= height))

    @pl.when(tile.warp_any(is_bad))
    def _() -> None:
        bag = owner(offsets)
        start, end = tile.take(offsets, bag, exists), tile.take(offsets, bag + 1, exists)
        tile.put(has_bad_id, bag, is_bad & (start <= position) & (position < end), tile.per_row(1))


def screen(ids: jax.Array, offsets: jax.Array, placement: Placement | None, *, plan: Plan) -> Screening:
    bags, tile = len(offsets) - 1, tuning.FOR_LOCATING
    (has_bad_id,) = launch(
        screen_ids,
        pl.cdiv(len(ids), tile.height),
        reads={
            "ids": ids,
            "offsets": offsets,
            "starts": offsets[:: bags // len(plan.slots)] if placement is None else offsets[placement.edges],
            "heights": jnp.array([slot.rows for slot in plan.slots], jnp.int32),
        },
        writes={"has_bad_id": jnp.zeros(bags, jnp.int32)},
        tile=tile,
    )
    padding = None
    if plan.divides:
        before = jnp.cumulative_sum((ids == PADDING_ID).astype(jnp.int32), include_initial=True)
        padding = jnp.diff(before[jnp.clip(offsets, 0, len(ids))])
    return Screening(has_bad_id != 0, padding, is_disordered(offsets))
