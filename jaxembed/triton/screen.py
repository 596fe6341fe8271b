"""Finds the bags with bad ids or padding. A block of ids that has neither is read once and writes nothing."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends.descriptors import FaultBits, LookupPlan, Screening, VariableBatch, stored_list
from jaxembed.triton.launch import launch
from jaxembed.triton.search import PROBES, bracket, rows_between, rows_of_block, top_stride
from jaxembed.triton.tuning import power_of_two

_BLOCK = 1024
_BAGS = 512  # the most whose offsets one program checks
_CHUNK = 256  # a block that has such ids is read again in chunks of this size


@triton.jit
def _any_outside(ids: tl.tensor, least: int, is_in_last: tl.tensor, limits: tl.tuple) -> tl.tensor:
    return tl.max(((ids < least) | (ids >= tl.where(is_in_last, limits[1], limits[0]))).to(tl.int32)) > 0


@triton.jit
def screen_ids(
    ids: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    row_counts: tl.tensor,
    bag_features: tl.tensor,
    capacity: int,
    bags: int,
    features: int,
    spacing: int,
    feature_stride: int,
    bag_stride: int,
    marks: tl.tensor,
    padding: tl.tensor,
    BLOCK: tl.constexpr,
    BAGS: tl.constexpr,
    CHUNK: tl.constexpr,
    PROBES: tl.constexpr,
) -> None:
    """Sets `marks[bag]` for each bag with a bad id, and `marks[bags]` if the offsets are out of order.

    Feature `i` starts at `starts[i * spacing]`. Threads that write to the same bag store the same byte or add
    integers, so their order does not matter.
    """
    first = tl.program_id(0) * BLOCK
    each = first + tl.arange(0, BLOCK)
    whole = capacity // 4 * 4  # so that a thread loads four ids at once, and the last few apart
    block = tl.load(ids + each, each < whole, 0)
    rest = whole + tl.arange(0, 4)
    tail = tl.load(ids + rest, (rest < capacity) & (rest - first < BLOCK), 0)
    own = tl.program_id(0) * BAGS + tl.arange(0, BAGS)
    start, end = tl.load(offsets + own, own < bags, 0), tl.load(offsets + own + 1, own < bags, 0)
    feature, last_feature = bracket(
        starts, first, first + BLOCK - 1, features, feature_stride, PROBES, spacing
    )
    least = -1 if padding is None else 0
    edge = tl.load(starts + last_feature * spacing)
    limits = tl.load(row_counts + feature), tl.load(row_counts + last_feature)
    is_suspect = _any_outside(block, least, each >= edge, limits)
    is_suspect |= _any_outside(tail, least, rest >= edge, limits)
    if tl.max(((start < 0) | (end < start)).to(tl.int32)) > 0:
        tl.store(marks + bags, 1)
    if is_suspect | (last_feature > feature + 1):
        low, high = bracket(offsets, first, first + BLOCK - 1, bags, bag_stride, PROBES)
        for chunk in range(0, BLOCK, CHUNK):
            position = first + chunk + tl.arange(0, CHUNK)
            row = tl.load(ids + position, position < capacity, 0)
            bag = rows_between(offsets, position, low, high)
            if bag_features is None:
                num_rows = tl.load(row_counts + bag // spacing)
            else:
                num_rows = tl.load(row_counts + tl.load(bag_features + bag))
            inside = (tl.load(offsets + bag) <= position) & (position < tl.load(offsets + bag + 1))
            tl.store(marks + bag, 1, inside & ((row < -1) | (row >= num_rows)))
            if padding is not None:
                is_padding = inside & (row == -1)
                if low == high:  # additions to one long bag would wait for each other
                    tl.atomic_add(padding + low, tl.sum(is_padding.to(tl.int32)), sem="relaxed")
                else:
                    tl.atomic_add(padding + bag, 1, is_padding, sem="relaxed")


def screen(
    ids: jax.Array, offsets: jax.Array, variable_batch: VariableBatch | None, *, plan: LookupPlan
) -> Screening:
    bags, features = len(offsets) - 1, len(plan.features)
    # No id is too large for a feature that is not read, which keeps its blocks on the fast path.
    row_counts = [feature.rows or 2**31 - 1 for feature in plan.features]
    programs = max(triton.cdiv(len(ids), _BLOCK), triton.cdiv(bags, _BAGS))
    marks, padding = launch(
        screen_ids,
        programs,
        reads={
            "ids": ids,
            "offsets": offsets,
            "starts": offsets if variable_batch is None else offsets[variable_batch.edges],
            "row_counts": jnp.asarray(stored_list(row_counts)),
            "bag_features": variable_batch and variable_batch.features,
            "capacity": len(ids),
            "bags": bags,
            "features": features,
            "spacing": bags // features if variable_batch is None else 1,
            "feature_stride": top_stride(features),
            "bag_stride": top_stride(bags),
        },
        writes={
            "marks": jnp.zeros(bags // 16 * 16 + 16, jnp.int8),  # XLA clears other lengths byte by byte
            "padding": jnp.zeros(bags, jnp.int32) if plan.divides else None,
        },
        warps=1,
        BLOCK=_BLOCK,
        BAGS=max(power_of_two(bags / programs), 32),
        CHUNK=_CHUNK,
        PROBES=PROBES,
    )
    return Screening(marks[:bags] != 0, padding, marks[bags] != 0)


@triton.jit
def mark_positions(
    ids: tl.tensor,
    edges: tl.tensor,
    row_counts: tl.tensor,
    of_inputs: tl.tensor,
    capacity: int,
    features: int,
    first_stride: int,
    faults: tl.tensor,
    marks: tl.tensor,
    BAD_ID: tl.constexpr,
    SPOILS_ALL: tl.constexpr,
    BLOCK: tl.constexpr,
    PROBES: tl.constexpr,
) -> None:
    """Programs that find a bad id all store the same `faults`, and none depends on the bit that they set."""
    first = tl.program_id(0) * BLOCK
    position = first + tl.arange(0, BLOCK)
    row, known = tl.load(ids + position, position < capacity, -1), tl.load(faults)
    start, end = tl.load(edges), tl.load(edges + features)
    feature = rows_of_block(edges, first, position, features, first_stride, BLOCK, PROBES)[0]
    num_rows = tl.load(row_counts + feature)
    is_read = (position >= start) & (position < end) & (num_rows > 0)
    is_faulty = tl.load(edges + feature + 1) > capacity
    if of_inputs is not None:
        is_faulty |= tl.load(of_inputs + feature) != 0
    if BAD_ID:
        is_bad = is_read & ((row < -1) | (row >= num_rows))
        tl.store(faults, known | BAD_ID, tl.max(is_bad.to(tl.int32)) > 0)
        is_faulty |= is_bad
    mark = tl.where(known & SPOILS_ALL != 0, float("nan"), 1.0)
    tl.store(marks + position, tl.where(is_read & is_faulty, float("nan"), mark), position < capacity)


def mark_ids(
    ids: jax.Array,
    edges: jax.Array,
    of_inputs: jax.Array | None,
    faults: jax.Array,
    *,
    plan: LookupPlan,
    bits: FaultBits,
) -> tuple[jax.Array, jax.Array]:
    faults, marks = launch(
        mark_positions,
        triton.cdiv(len(ids), _CHUNK),
        reads={
            "ids": ids,
            "edges": edges,
            "row_counts": jnp.asarray(stored_list([feature.rows for feature in plan.features])),
            "of_inputs": of_inputs,
            "capacity": len(ids),
            "features": len(plan.features),
            "first_stride": top_stride(len(plan.features)),
        },
        writes={"faults": faults, "marks": jax.ShapeDtypeStruct(ids.shape, jnp.float32)},
        warps=1,
        BAD_ID=bits.bad_id,
        SPOILS_ALL=bits.spoils_all,
        BLOCK=_CHUNK,
        PROBES=PROBES,
    )
    return marks, faults
