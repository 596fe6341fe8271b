"""Checks and scatters for writing chosen rows directly."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed import packing
from jaxembed.ops.segments import run_starts, sort_with_order
from jaxembed.tables.specs import TableSpec


def checked_ids(argument: str, ids: Any, table: TableSpec) -> jax.Array:
    """Row numbers as int32, with -1 for padding and, where they cannot be read, for bad ids."""
    ids = packing.as_indices(argument, ids)
    if not packing.is_traced(ids):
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
