"""The ops that read tables. See `LookupPlan` for the meaning of stacks and keys."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.descriptors import (
    PADDING_ID,
    Entries,
    LookupPlan,
    Screening,
    VariableBatch,
    is_disordered,
)
from jaxembed.backends.dispatch import op
from jaxembed.backends.formats import Stack
from jaxembed.data.validation import is_symbolic
from jaxembed.ops import pooling
from jaxembed.ops.segments import cached_length, chunk_length, for_chunks, row_of_each, sort_with_order, take

type _OfRows = Callable[[jax.Array, jax.Array], jax.Array]

_FEW_STACKS = 4  # on a GPU, so many passes over all entries take about as long as one sort and its chunks


@op("screen")
def screen(
    ids: jax.Array, offsets: jax.Array, variable_batch: VariableBatch | None, *, plan: LookupPlan
) -> Screening:
    """Finds the bags with ids outside their table, counts padding, and checks the offsets.

    The results are undefined for the bags of a feature that is `UNREAD`.
    """
    bags = offsets.shape[0] - 1
    bag = row_of_each(offsets, ids.shape[0])
    feature = (
        bag // (bags // len(plan.features))
        if variable_batch is None
        else variable_batch.features.at[bag].get(mode="clip")
    )
    rows = jnp.array([each.rows for each in plan.features], jnp.int32).at[feature].get(mode="clip")

    def count(chosen: jax.Array) -> jax.Array:
        return jnp.zeros(bags, jnp.int32).at[jnp.where(chosen, bag, bags)].add(1, mode="drop")

    padding = count(ids == PADDING_ID) if plan.divides else None
    return Screening(count(is_outside(ids, rows)) > 0, padding, is_disordered(offsets))


def is_outside(ids: jax.Array, rows: jax.Array | int) -> jax.Array:
    """Marks the ids that are neither padding nor valid for a table with `rows` rows."""
    return (ids < PADDING_ID) | (ids >= rows)


@op("locate")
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
    """Returns the key, the output offset and the per-id weight of each position of `ids`.

    `faults` is an int32 of shape `[1]`. If it is not 0, every position gets `plan.no_key`, and reads no row.
    """
    bags = offsets.shape[0] - 1
    batch = bags // len(plan.features)
    owner = row_of_each(offsets, ids.shape[0])
    bag = jnp.minimum(owner, bags - 1)
    feature = bag // batch if variable_batch is None else variable_batch.features[bag]
    first_key, rows, column = jnp.asarray(plan.key_table(), jnp.int32)[feature].T
    if variable_batch is None:
        output_row = bag % batch if plan.pooled else jnp.arange(ids.shape[0], dtype=jnp.int32)
        output_offsets = output_row * (plan.width // plan.unit) + column
    else:
        output_offsets = variable_batch.output_offsets[bag]
    valid = (owner < bags) & (ids >= 0) & (ids < rows) & (output_offsets >= 0)
    valid &= True if faults is None else faults == 0
    id_weights = weights
    if divisors is not None:
        id_weights = (1 if weights is None else weights) / divisors[bag]
    return Entries(
        jnp.where(valid, first_key + ids, plan.no_key),
        jnp.where(valid, output_offsets, 0),
        None if id_weights is None else jnp.where(valid, id_weights, 0),
    )


def _pooled_like(
    stacks: Any, ids: Any, offsets: jax.Array, *_: Any, plan: LookupPlan, dtype: Any
) -> jax.Array:
    rows = (offsets.shape[0] - 1) // len(plan.features) if plan.flat_rows is None else plan.flat_rows
    return jnp.zeros((rows, plan.width), dtype)


@op("pool", types=_pooled_like, ids=1)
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
    """Sums the rows of each bag in float32 and divides the sum, giving the output that `plan` describes."""
    entries = locate.xla(ids, offsets, weights, None, variable_batch, None, plan=plan)
    return pooling.pool(stacks, entries, offsets, divisors, variable_batch, plan).astype(dtype)


def _rows_like(stacks: Any, entries: Entries, *, plan: LookupPlan, dtype: Any) -> jax.Array:
    return jnp.zeros((entries.keys.shape[0], plan.width), dtype)


@op("rows", types=_rows_like, ids=1)
def gather(stacks: Sequence[Stack], entries: Entries, *, plan: LookupPlan, dtype: Any) -> jax.Array:
    """Returns each entry's row times its per-id weight, as `[capacity, plan.width]`.

    A narrower row is padded with zeros. An entry with no row gives zeros, or NaN if its weight is NaN.
    """
    output = _for_each_row(stacks, entries, plan, lambda rows, _: rows, plan.width)
    return (output if entries.id_weights is None else output * entries.id_weights[:, None]).astype(dtype)


@op("rows", types=lambda stacks, entries, *_, plan: jnp.zeros(len(entries.keys), jnp.float32), ids=1)
def dots(stacks: Sequence[Stack], entries: Entries, cotangent: jax.Array, *, plan: LookupPlan) -> jax.Array:
    """Returns the dot product of each entry's weighted row with the cotangent at its output offset.

    This is the gradient of the per-id weights.
    """

    def dot(rows: jax.Array, output_offsets: jax.Array) -> jax.Array:
        return (rows * read_outputs(cotangent, output_offsets, rows.shape[1], plan.unit)).sum(1)[:, None]

    output = _for_each_row(stacks, entries, plan, dot, 1)[:, 0]
    return output if entries.id_weights is None else output * entries.id_weights


def read_outputs(output: jax.Array, output_offsets: jax.Array, dim: int, unit: int) -> jax.Array:
    """Reads `dim` numbers at each output offset of an output or of its cotangent, as float32."""
    units = jnp.pad(output.reshape(-1, unit), ((0, max(dim - output.size, 0) // unit), (0, 0)))
    window = lax.GatherDimensionNumbers(offset_dims=(1, 2), collapsed_slice_dims=(), start_index_map=(0,))
    found = lax.gather(units, output_offsets[:, None], window, (dim // unit, unit), mode="clip")
    return found.reshape(len(output_offsets), dim).astype(jnp.float32)


def _for_each_row(
    stacks: Sequence[Stack], entries: Entries, plan: LookupPlan, function: _OfRows, width: int
) -> jax.Array:
    """Returns `function(rows, output_offsets)` for each entry, padded to `width`, or zeros without a row."""

    def in_passes() -> jax.Array:
        output = jnp.zeros((entries.keys.shape[0], width), jnp.float32)
        for stack in plan.stacks_read:
            rows, mine = pooling.read_rows(stacks, stack, entries.keys, plan)
            results = function(rows, entries.output_offsets)
            results = jnp.pad(results, ((0, 0), (0, width - results.shape[1])))
            output = jnp.where(mine[:, None], results, output)
        return output

    if len(plan.stacks_read) == 1 or is_symbolic(entries.keys.shape[0]):
        return in_passes()
    by_stack = functools.partial(_by_stack, stacks, entries, plan, function, width)
    default = in_passes if len(plan.stacks_read) <= _FEW_STACKS else lambda: by_stack(on_cpu=False)
    return lax.platform_dependent(cpu=lambda: by_stack(on_cpu=True), default=default)


def _by_stack(
    stacks: Sequence[Stack], entries: Entries, plan: LookupPlan, function: _OfRows, width: int, on_cpu: bool
) -> jax.Array:
    """Implements `_for_each_row` by sorting the entries by stack, so that each stack takes only its own."""
    (keys, output_offsets, _), count = entries, entries.keys.shape[0]
    ends = np.array(plan.first_keys[1:], np.int32)
    owners, order = sort_with_order(jnp.searchsorted(ends, keys, side="right", method="scan_unrolled"))
    edges = jnp.searchsorted(owners, np.arange(len(ends) + 1, dtype=np.int32))

    def write(stack: int, positions: jax.Array, output: jax.Array) -> jax.Array:
        places = take(order, positions, count)
        rows, mine = pooling.read_rows(stacks, stack, take(keys, places, plan.no_key), plan)
        results = function(rows, take(output_offsets, places, 0))
        return pooling.write_outputs(output, jnp.where(mine, places, -1), results[:, None])

    output = jnp.zeros((count, width), jnp.float32)
    for stack, features in pooling.features_by_stack(plan).items():
        length = chunk_length(count, len(features) / len(plan.features))
        length = min(length, cached_length(plan.shapes[stack][1])) if on_cpu else length
        output = for_chunks(edges[stack], edges[stack + 1], length, functools.partial(write, stack), output)
    return output
