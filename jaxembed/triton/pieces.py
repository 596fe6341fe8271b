"""Adds up the pieces of long bags. See `backends/pieces.py`."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends.descriptors import LookupPlan, VariableBatch
from jaxembed.backends.pieces import Slots, output_table
from jaxembed.triton.launch import launch
from jaxembed.triton.quantize.codes import dim_at
from jaxembed.triton.tuning import power_of_two

_SLOTS = 8  # for each program
_COLUMNS = 128
_NUMBERS = 4096
_WARPS = 4


@triton.jit
def extent(offsets: tl.tensor, exists: tl.tensor, capacity: int) -> tl.tuple:
    """Returns the start and length of the bags that `offsets` points to, cut to fit the buffer."""
    start = tl.minimum(tl.maximum(tl.load(offsets, exists, 0), 0), capacity)
    return start, tl.minimum(tl.maximum(tl.load(offsets + 1, exists, 0), start), capacity) - start


@triton.jit
def join_pieces(
    sums: tl.tensor,
    owners: tl.tensor,
    offsets: tl.tensor,
    divisors: tl.tensor,
    features: tl.tensor,
    bag_features: tl.tensor,
    output_offsets: tl.tensor,
    capacity: int,
    batch: int,
    slots: int,
    slot_length: int,
    output: tl.tensor,
    SUMS_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for slot in range(tl.program_id(0) * SLOTS, tl.minimum((tl.program_id(0) + 1) * SLOTS, slots)):
        bag = tl.load(owners + slot)
        if bag >= 0:
            start, length = extent(offsets + bag, bag >= 0, capacity)
            if slot * slot_length - start < slot_length:  # the bag's first piece
                if bag_features is None:
                    about = features + bag // batch * 2
                    output_offset = bag % batch * (WIDTH // UNIT) + tl.load(about)
                else:
                    about = features + tl.load(bag_features + bag) * 2
                    output_offset = tl.load(output_offsets + bag)
                in_row = column < dim_at(about + 1, UNIT, True)
                end = slot + length // slot_length
                totals = tl.zeros((ROWS, COLUMNS), tl.float32)
                for first in range(slot, end, ROWS):
                    piece = first + tl.arange(0, ROWS)[:, None]
                    loaded = tl.load(sums + piece * SUMS_WIDTH + column, (piece < end) & in_row, 0.0)
                    # If the offsets are out of order, a slot may have found another bag, or none.
                    totals += tl.where(tl.load(owners + piece, piece < end, -1) == bag, loaded, 0.0)
                total = tl.sum(totals, 0, keep_dims=True)
                if divisors is not None:
                    total /= tl.load(divisors + bag)
                if output_offset >= 0:
                    target = output + output_offset.to(tl.int64) * UNIT + column
                    tl.store(target, total.to(output.dtype.element_ty), in_row)


def join(
    output: jax.Array,
    scratch: dict[str, jax.Array],
    offsets: jax.Array,
    divisors: jax.Array | None,
    variable_batch: VariableBatch | None,
    capacity: int,
    plan: LookupPlan,
) -> jax.Array:
    """Writes the results of the long bags into `output`."""
    slots = Slots.of(capacity, plan)
    columns = min(power_of_two(slots.width), _COLUMNS)
    return launch(
        join_pieces,
        (triton.cdiv(slots.number, _SLOTS), triton.cdiv(slots.width, columns)),
        reads={
            **scratch,
            "offsets": offsets,
            "divisors": divisors,
            "features": jnp.asarray(output_table(plan)),
            "bag_features": variable_batch and variable_batch.features,
            "output_offsets": variable_batch and variable_batch.output_offsets,
            "capacity": capacity,
            "batch": (len(offsets) - 1) // len(plan.features),
            "slots": slots.number,
            "slot_length": slots.length,
        },
        writes={"output": output},
        warps=_WARPS,
        SUMS_WIDTH=slots.width,
        WIDTH=plan.width,
        UNIT=plan.unit,
        SLOTS=_SLOTS,
        ROWS=_NUMBERS // columns,
        COLUMNS=columns,
    )[0]
