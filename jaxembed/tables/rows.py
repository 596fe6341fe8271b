"""Reading and writing chosen rows directly."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.data import packing, validation
from jaxembed.data.specs import TableSpec
from jaxembed.ops.segments import run_starts, sort_with_order
from jaxembed.sharding import shards
from jaxembed.sharding.layout import ShardedLayout
from jaxembed.sharding.placement import on_devices
from jaxembed.tables.cached import refuse_offloaded
from jaxembed.tables.layout import Span


def checked_ids(argument: str, ids: Any, table: TableSpec) -> jax.Array:
    """Row numbers as int32, with -1 for padding and, where they cannot be read, for bad ids."""
    ids = packing.as_indices(argument, ids)
    if not validation.is_traced(ids):
        known = np.asarray(ids)
        if (bad := (known < -1) | (known >= table.rows)).any():
            raise ValueError(
                f"`{argument}` holds {known[bad][0]}, but table {table.name!r} has {table.rows} rows. "
                "Pass its row numbers, padded with -1."
            )
    ids = packing.narrow_ids(ids)
    return jnp.where((ids >= 0) & (ids < table.rows), ids, -1)


def put_rows(array: jax.Array, first_row: int, ids: jax.Array, values: jax.Array) -> jax.Array:
    """Sets row `first_row + id` for each id but -1. Of equal ids the first wins, on every platform."""
    ids, order = sort_with_order(ids)
    rows = jnp.where(run_starts(ids) & (ids >= 0), ids + first_row, len(array))
    return jnp.asarray(array).at[rows].set(values[order].astype(array.dtype), mode="drop")


def by_table(array: Any, span: Span) -> dict[str, Any]:
    """A copy of each table's rows of an array that covers `span`. Sharded ones come to the host."""
    names = (table.name for table in span.tables)
    refuse_offloaded(span.layout, names, "use TableCache.to_arrays, or for their state, a checkpoint")
    if span.spread is not None:
        return shards.by_table(array, span)
    slices = {table.name: array[at : at + rows] for table, _, rows, at in span.blocks}
    # A slice of everything is the array itself, which the next step may donate.
    return {name: x.copy() if len(slices) == 1 else x for name, x in slices.items()}


def write_rows(array: jax.Array, span: Span, table: str, ids: jax.Array, values: jax.Array) -> jax.Array:
    """`put_rows` for a table's rows of an array that covers `span`."""
    if (spread := span.spread) is None:
        return _write(array, ids, values, span=span, table=table)
    spec = spread.spec(array.shape)
    specs = spec, jax.P(), jax.P() if spread.is_scattered else spec
    return on_devices(spread.mesh, _write, (array, ids, values), specs, spec, span=span, table=table)


def read_rows(array: jax.Array, span: Span, table: str, ids: jax.Array) -> jax.Array:
    """The rows that `write_rows` would replace."""
    if (spread := span.spread) is None:
        return _read(array, ids, span=span, table=table)
    spec = spread.spec(array.shape)
    specs = (spec, jax.P()), jax.P() if spread.is_scattered else spec
    return on_devices(spread.mesh, _read, (array, ids), *specs, span=span, table=table)


def _write(array: jax.Array, ids: jax.Array, values: jax.Array, *, span: Span, table: str) -> jax.Array:
    return put_rows(array, *_held_here(span, table, ids), values)


def _read(array: jax.Array, ids: jax.Array, *, span: Span, table: str) -> jax.Array:
    first_row, ids = _held_here(span, table, ids)
    rows = array.at[jnp.where(ids < 0, len(array), ids + first_row)].get(mode="fill", fill_value=0)
    if span.spread is None or not span.spread.is_scattered:
        return rows
    return lax.psum(rows, span.spread.axes).astype(rows.dtype)


def _held_here(span: Span, table: str, ids: jax.Array) -> tuple[int, jax.Array]:
    """Where this device's rows of a table start, and the ids counted from there; -1 for other devices'."""
    layout, spread = span.layout, span.spread
    if isinstance(layout, ShardedLayout) and spread is not None and spread.is_scattered:
        _, owner, block = layout.plan._homes[table]
        ids = jnp.where((ids >= 0) & (owner + ids // block == lax.axis_index(spread.axes)), ids % block, -1)
    return layout.positions[table][2] - span.first_row, ids
