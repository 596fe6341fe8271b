"""Finds the bag of every position by searching the offsets, so that long bags cost no more than short."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends.descriptors import Entries, LookupPlan, VariableBatch
from jaxembed.triton.launch import launch
from jaxembed.triton.search import PROBES, rows_of_block, top_stride

_BLOCK = 256


@triton.jit
def _describe(features: tl.tensor, feature: tl.tensor, batch: int, BLOCK: tl.constexpr) -> tl.tuple:
    """Returns the first bag, first key, number of rows and column of `feature`, for each position."""
    about = features + feature * 3
    each = tl.zeros((BLOCK,), tl.int32)
    return each + feature * batch, each + tl.load(about), each + tl.load(about + 1), each + tl.load(about + 2)


@triton.jit
def locate_entries(
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    divisors: tl.tensor,
    features: tl.tensor,
    bag_features: tl.tensor,
    bag_output_offsets: tl.tensor,
    faults: tl.tensor,
    capacity: int,
    bags: int,
    batch: int,
    no_key: int,
    first_stride: int,
    keys: tl.tensor,
    output_offsets: tl.tensor,
    id_weights: tl.tensor,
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
    if bag_features is not None:
        feature = tl.load(bag_features + bag)
        first_bag, first_key, num_rows, column = _describe(features, feature, batch, BLOCK)
        output_offset = tl.load(bag_output_offsets + bag)
    else:
        feature = bag // batch
        # Nearly always one feature has the whole block, which saves a division and three loads per position.
        if low // batch == high // batch:
            first_bag, first_key, num_rows, column = _describe(features, low // batch, batch, BLOCK)
        else:
            first_bag, first_key, num_rows, column = _describe(features, feature, batch, BLOCK)
        if POOLED:
            output_offset = (bag - first_bag) * ROW_UNITS + column
        else:
            output_offset = position * ROW_UNITS
    if faults is not None:
        num_rows = tl.where(tl.load(faults) == 0, num_rows, 0)
    valid = (start <= position) & (position < end) & (row >= 0) & (row < num_rows) & (output_offset >= 0)
    tl.store(keys + position, tl.where(valid, first_key + row, no_key), exists)
    tl.store(output_offsets + position, tl.where(valid, output_offset, 0), exists)
    if id_weights is not None:
        id_weight = valid.to(tl.float32)
        if weights is not None:
            id_weight = tl.load(weights + position, valid, 0.0)
        if divisors is not None:
            id_weight /= tl.load(divisors + bag, valid, 1.0)
        tl.store(id_weights + position, id_weight, exists)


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
    capacity, bags = len(ids), len(offsets) - 1
    reads = {
        "ids": ids,
        "offsets": offsets,
        "weights": weights,
        "divisors": divisors,
        "features": jnp.asarray(plan.key_table()),
        "bag_features": variable_batch and variable_batch.features,
        "bag_output_offsets": variable_batch and variable_batch.output_offsets,
        "faults": faults,
        "capacity": capacity,
        "bags": bags,
        "batch": bags // len(plan.features),
        "no_key": plan.no_key,
        "first_stride": top_stride(bags),
    }
    writes = dict.fromkeys(("keys", "output_offsets"), jax.ShapeDtypeStruct((capacity,), jnp.int32))
    if weights is not None or divisors is not None:
        writes["id_weights"] = jax.ShapeDtypeStruct((capacity,), jnp.float32)
    else:
        reads["id_weights"] = None
    keys, output_offsets, *id_weights = launch(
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
    return Entries(keys, output_offsets, id_weights[0] if id_weights else None)
