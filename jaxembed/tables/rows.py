"""Reading and writing chosen rows directly."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.formats import PackedRows
from jaxembed.data import packing, validation
from jaxembed.data.specs import TableSpec
from jaxembed.ops.segments import run_starts, sort_with_order
from jaxembed.tables.layout import Span
from jaxembed.tables.support import check_not_offloaded


def checked_ids(argument: str, ids: Any, table: TableSpec) -> jax.Array:
    """Checks row numbers, and returns them as int32 with -1 for padding. Under `jit`, bad ids become -1."""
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


def by_table(array: Any, span: Span) -> dict[str, Any]:
    """Returns a copy of each table's rows of an array or `PackedRows` that covers `span`."""
    names = [table.name for table in span.tables]
    check_not_offloaded(span.layout, names, "use TableCache.to_arrays, or for their state, a checkpoint")
    leaves, tree = jax.tree.flatten(array, is_leaf=lambda x: not isinstance(x, PackedRows | None))
    parts = [span.placement.to_arrays(span, leaf) for leaf in leaves]
    return {name: jax.tree.unflatten(tree, [part[name] for part in parts]) for name in names}


def write_rows(array: Any, span: Span, table: str, ids: jax.Array, values: Any) -> Any:
    """Sets a table's rows `ids` to `values`, skipping -1. Of equal ids the first wins, on every platform."""
    ordered, order = sort_with_order(ids)
    address = span.address(table, ids.at[order].set(jnp.where(run_starts(ordered), ordered, -1)))
    return jax.tree.map(lambda old, new: span.placement.put(old, *address, new), array, values)


def read_rows(array: Any, span: Span, table: str, ids: Any) -> Any:
    """Returns a table's rows `ids` from an array or `PackedRows` that covers `span`; -1 gives zeros."""
    return jax.tree.map(lambda x: span.placement.take(x, *span.address(table, ids)), array)
