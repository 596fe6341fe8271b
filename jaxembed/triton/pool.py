"""The pooled lookup. A program takes a few bags of one feature, and keeps several rows of each in flight."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends.descriptors import LookupPlan, VariableBatch
from jaxembed.backends.formats import Stack
from jaxembed.triton import tuning
from jaxembed.triton.lanes import exists, lanes_from, within
from jaxembed.triton.launch import launch
from jaxembed.triton.quantize.codes import decode_packed, dim_at, load_packed, stack_launches
from jaxembed.triton.quantize.tuning import for_pooling
from jaxembed.triton.widths import pick, width_class


@triton.jit
def _load_ids(ids: tl.tensor, left: tl.tensor, UNROLL: tl.constexpr) -> tl.tuple:
    loaded = ()
    for u in tl.static_range(UNROLL):
        loaded = loaded + (tl.load(ids + u, u < left, -1),)
    return loaded


@triton.jit
def pool_bags(
    stacks: tl.tuple,
    scales: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    divisors: tl.tensor,
    features: tl.tensor,
    edges: tl.tensor,
    output_offsets: tl.tensor,
    capacity: int,
    batch: int,
    output: tl.tensor,
    DIM: tl.constexpr,
    DIMS_DIFFER: tl.constexpr,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    DIVIDES: tl.constexpr,
    LANES: tl.constexpr,
    TURNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    # Programs go feature by feature, so that a table's hot rows stay in the cache while it is read.
    blocks = (batch + LANES * TURNS - 1) // (LANES * TURNS)
    about = features + tl.program_id(0) // blocks * 6
    stack = pick(stacks, tl.load(about + 4))
    dim = dim_at(about + 5, DIM, DIMS_DIFFER)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_row = (column < dim) | (DIM % COLUMNS == 0 and not DIMS_DIFFER)
    if edges is None:
        first = tl.load(about) * batch
        size = batch
        turns = TURNS
    else:  # `batch` is only the average, so a feature with more bags takes more turns
        first = tl.load(edges + tl.load(about))
        size = tl.load(edges + tl.load(about) + 1) - first
        turns = tl.cdiv(size, blocks * LANES)
    bags = offsets + first
    if BITS:
        first_row = tl.load(about + 1)
    else:
        table = stack + tl.load(about + 1).to(tl.int64) * dim + column
    num_rows = tl.load(about + 2)
    target = output + tl.load(about + 3).to(tl.int64) * UNIT + column

    for turn in range(turns):
        sample = lanes_from((tl.program_id(0) % blocks * turns + turn) * LANES, LANES)
        start = tl.minimum(tl.maximum(tl.load(bags + sample, sample < size, 0), 0), capacity)
        length = tl.minimum(tl.maximum(tl.load(bags + sample + 1, sample < size, 0), start), capacity) - start
        if divisors is not None:
            divisor = tl.load(divisors + first + sample, sample < size, 1.0)
        longest = length
        if LANES > 1:
            longest = tl.max(length)

        total = tl.zeros((LANES, COLUMNS), tl.float32)
        upcoming = _load_ids(ids + start, length, UNROLL)
        for done in range(0, longest, UNROLL):
            # All loads are issued before any is used, the next round's ids among them.
            rows = ()
            id_weights = ()
            for u in tl.static_range(UNROLL):
                valid = within(upcoming[u], num_rows)
                if BITS:
                    row = first_row + upcoming[u]
                    rows = rows + (
                        load_packed(stack, scales, row, valid, tl.program_id(1), DIM, BITS, COLUMNS),
                    )
                else:
                    rows = rows + (tl.load(table + upcoming[u].to(tl.int64) * dim, valid & in_row, 0.0),)
                if weights is not None:
                    id_weights = id_weights + (tl.load(weights + start + done + u, valid, 0.0),)
            upcoming = _load_ids(ids + start + done + UNROLL, length - done - UNROLL, UNROLL)
            for u in tl.static_range(UNROLL):
                if BITS:
                    total += decode_packed(rows[u], None if weights is None else id_weights[u], BITS)
                elif weights is not None:
                    total += rows[u].to(tl.float32) * id_weights[u]
                else:
                    total += rows[u].to(tl.float32)

        if DIVIDES:
            total /= divisor
        elif divisors is not None:  # each divisor is 1 or NaN, so multiplying is the same, and faster
            total *= divisor
        result = total.to(output.dtype.element_ty)
        if edges is None:
            tl.store(target + sample.to(tl.int64) * WIDTH, result, within(sample, size) & in_row)
        else:
            output_offset = tl.load(output_offsets + first + sample, sample < size, -1)
            tl.store(target + output_offset.to(tl.int64) * UNIT, result, exists(output_offset) & in_row)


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
    batch = triton.cdiv(bags, len(plan.features))
    output: Any = jax.ShapeDtypeStruct((batch, plan.width), dtype)
    if variable_batch is not None:
        output = jnp.zeros((plan.flat_rows, plan.width), dtype)
    for chosen, operands, constants in stack_launches(
        stacks, plan, width_class
    ):  # each fills its own columns
        dim, bits = max(plan.shapes[at][1] for at in chosen), constants["BITS"]
        features = plan.feature_table(chosen)
        if bits:
            config = for_pooling(dim, bits, len(ids) / bags)
        else:
            config = tuning.pool_config(dim, len(features) * batch, len(ids) / bags)
        (output,) = launch(
            pool_bags,
            (
                len(features) * triton.cdiv(batch, config.lanes * config.turns),
                triton.cdiv(dim, config.columns),
            ),
            reads={
                **operands,
                "ids": ids,
                "offsets": offsets,
                "weights": weights,
                "divisors": divisors,
                "features": jnp.asarray(features),
                "edges": variable_batch and variable_batch.edges,
                "output_offsets": variable_batch and variable_batch.output_offsets,
                "capacity": len(ids),
                "batch": batch,
            },
            writes={"output": output},
            warps=1,
            **constants,
            WIDTH=plan.width,
            UNIT=plan.unit,
            DIVIDES=plan.divides,
            LANES=config.lanes,
            TURNS=config.turns,
            COLUMNS=config.columns,
            UNROLL=config.unroll,
        )
    return output
