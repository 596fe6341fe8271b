"""Finds the bags with ids that read no row. A block without such ids is read once, and writes nothing."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.plan import Placement, Plan
from jaxembed.triton.launch import launch
from jaxembed.triton.search import PROBES, bracket, rows_between, top_stride

_BLOCK = 512


@triton.jit
def _slot_of(bag: tl.tensor, bag_slots: tl.tensor, batch: int) -> tl.tensor:
    if bag_slots is None:
        slot = bag // batch
    else:
        slot = tl.load(bag_slots + bag)
    return slot


@triton.jit
def screen_ids(
    ids: tl.tensor,
    offsets: tl.tensor,
    heights: tl.tensor,
    bag_slots: tl.tensor,
    capacity: int,
    bags: int,
    batch: int,
    first_stride: int,
    has_bad_id: tl.tensor,
    padding: tl.tensor,
    BLOCK: tl.constexpr,
    PROBES: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK
    position = first + tl.arange(0, BLOCK)
    row = tl.load(ids + position, position < capacity, 0)
    low, high = bracket(offsets, first, first + BLOCK - 1, bags, first_stride, PROBES)
    slot = _slot_of(low, bag_slots, batch)
    least = -1 if padding is None else 0
    unusual = (tl.min(row) < least) | (tl.max(row) >= tl.load(heights + slot))
    if unusual | (slot != _slot_of(high, bag_slots, batch)):
        bag = rows_between(offsets, position, low, high)
        height = tl.load(heights + _slot_of(bag, bag_slots, batch))
        inside = (tl.load(offsets + bag) <= position) & (position < tl.load(offsets + bag + 1))
        is_read = inside & (position < capacity) & (height > 0)
        # Threads that meet on one bag store the same byte or add integers, so their order does not matter.
        tl.store(has_bad_id + bag, 1, is_read & ((row < -1) | (row >= height)))
        if padding is not None:
            tl.atomic_add(padding + bag, 1, is_read & (row == -1), sem="relaxed")


def screen(
    ids: jax.Array, offsets: jax.Array, placement: Placement | None, *, plan: Plan
) -> tuple[jax.Array, jax.Array | None]:
    bags = len(offsets) - 1
    has_bad_id, padding = launch(
        screen_ids,
        triton.cdiv(len(ids), _BLOCK),
        reads={
            "ids": ids,
            "offsets": offsets,
            "heights": jnp.array([slot.rows for slot in plan.slots], jnp.int32),
            "bag_slots": placement and placement.slots,
            "capacity": len(ids),
            "bags": bags,
            "batch": bags // len(plan.slots),
            "first_stride": top_stride(bags),
        },
        writes={
            "has_bad_id": jnp.zeros(bags, jnp.int8),
            "padding": jnp.zeros(bags, jnp.int32) if plan.divides else None,
        },
        warps=1,
        BLOCK=_BLOCK,
        PROBES=PROBES,
    )
    return has_bad_id, padding
