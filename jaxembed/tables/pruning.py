"""Turns a request in the ids of quantized tables into one in the rows that they store."""

import dataclasses

import jax.numpy as jnp

from jaxembed.tables.quantized import QuantizedTables, first_rows
from jaxembed.tables.request import Request


def as_stored(request: Request, tables: QuantizedTables) -> Request:
    """A pruned id becomes -1, and reads no row. The divisors, which are already known, still count it."""
    slots, starts = list(request.plan.features), [-1] * len(request.inputs)
    pruned = first_rows(tables.pruned)
    for at, feature in enumerate(request.inputs):
        if feature is not None:
            table, stack, first_row = tables.stored.positions[feature.table]
            slots[at] = slots[at]._replace(stack=stack, first_row=first_row, rows=table.rows)
            starts[at] = pruned.get(feature.table, -1)
    ids = request.ids
    if max(starts) >= 0 and not request.is_empty:
        positions = jnp.arange(len(ids), dtype=jnp.int32)
        edges = request.feature_offsets()[:-1]
        slot = jnp.maximum(jnp.searchsorted(edges, positions, side="right", method="scan_unrolled") - 1, 0)
        start, num_rows = jnp.array([starts, [each.rows for each in request.plan.features]], jnp.int32)[
            :, slot
        ]
        rows = jnp.asarray(tables.remapping).at[start + ids].get(mode="clip")
        ids = jnp.where(start < 0, ids, jnp.where((ids >= 0) & (ids < num_rows), rows, -1))
    plan = dataclasses.replace(request.plan, features=tuple(slots), shapes=tables.stored.shapes)
    return dataclasses.replace(request, ids=ids, plan=plan)
