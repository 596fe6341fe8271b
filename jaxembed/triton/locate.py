"""Finds the bag of every position by searching the offsets, so that long bags cost no more than short."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.plan import Entries, Placement, Plan
from jaxembed.triton.launch import launch
from jaxembed.triton.search import PROBES, rows_of_block, top_stride

_BLOCK = 256


@triton.jit
def _describe(slots: tl.tensor, slot: tl.tensor, batch: int, BLOCK: tl.constexpr) -> tl.tuple:
    """The first bag, first key, height and column of `slot`, for each position."""
    about = slots + slot * 3
    each = tl.zeros((BLOCK,), tl.int32)
    return each + slot * batch, each + tl.load(about), each + tl.load(about + 1), each + tl.load(about + 2)


@triton.jit
def locate_entries(
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    divisors: tl.tensor,
    slots: tl.tensor,
    bag_slots: tl.tensor,
    bag_places: tl.tensor,
    faults: tl.tensor,
    capacity: int,
    bags: int,
    batch: int,
    no_key: int,
    first_stride: int,
    keys: tl.tensor,
    places: tl.tensor,
    factors: tl.tensor,
    ROW_UNITS: tl.constexpr,
    POOLED: tl.constexpr,
    BLOCK: tl.constexpr,
    PROBES: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK
    position = first + tl.arange(0, BLOCK)
    exists = position < capacity
    row = tl.load(ids + position, exists, -1)
    bag, low, high = rows_of_block(offsets, first, position, bags, first_stride, BLOCK, PROBES)
    start = tl.load(offsets + bag)
    end = tl.load(offsets + bag + 1)
    if bag_slots is not None:
        slot = tl.load(bag_slots + bag)
        first_bag, first_key, height, column = _describe(slots, slot, batch, BLOCK)
        place = tl.load(bag_places + bag)
    else:
        slot = bag // batch
        # Nearly always one feature has the whole block, which saves a division and three loads per position.
        if low // batch == high // batch:
            first_bag, first_key, height, column = _describe(slots, low // batch, batch, BLOCK)
        else:
            first_bag, first_key, height, column = _describe(slots, slot, batch, BLOCK)
        if POOLED:
            place = (bag - first_bag) * ROW_UNITS + column
        else:
            place = position * ROW_UNITS
    if faults is not None:
        height = tl.where(tl.load(faults) == 0, height, 0)
    valid = (start <= position) & (position < end) & (row >= 0) & (row < height) & (place >= 0)
    tl.store(keys + position, tl.where(valid, first_key + row, no_key), exists)
    tl.store(places + position, tl.where(valid, place, 0), exists)
    if factors is not None:
        factor = valid.to(tl.float32)
        if weights is not None:
            factor = tl.load(weights + position, valid, 0.0)
        if divisors is not None:
            factor /= tl.load(divisors + bag, valid, 1.0)
        tl.store(factors + position, factor, exists)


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
    capacity, bags = len(ids), len(offsets) - 1
    reads = {
        "ids": ids,
        "offsets": offsets,
        "weights": weights,
        "divisors": divisors,
        "slots": jnp.asarray(plan.slot_table()),
        "bag_slots": placement and placement.slots,
        "bag_places": placement and placement.places,
        "faults": faults,
        "capacity": capacity,
        "bags": bags,
        "batch": bags // len(plan.slots),
        "no_key": plan.no_key,
        "first_stride": top_stride(bags),
    }
    writes = dict.fromkeys(("keys", "places"), jax.ShapeDtypeStruct((capacity,), jnp.int32))
    if weights is not None or divisors is not None:
        writes["factors"] = jax.ShapeDtypeStruct((capacity,), jnp.float32)
    else:
        reads["factors"] = None
    keys, places, *factors = launch(
        locate_entries,
        triton.cdiv(capacity, _BLOCK),
        reads=reads,
        writes=writes,
        warps=1,
        ROW_UNITS=plan.width // plan.unit,
        POOLED=plan.pooled,
        BLOCK=_BLOCK,
        PROBES=PROBES,
    )
    return Entries(keys, places, factors[0] if factors else None)
