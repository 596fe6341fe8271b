"""Moves chosen rows of a table between the host and the devices, in padded blocks."""

import functools
from typing import Any

import jax
import numpy as np

from jaxembed.changes.padding import blocks, padded
from jaxembed.sharding.mesh import to_host
from jaxembed.tables.layout import Span
from jaxembed.tables.placement import Placement, take_block


def read(array: Any, span: Span, table: str, rows: np.ndarray) -> np.ndarray:
    """Copies some of a table's rows to the host, from an array that covers `span`."""
    values = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for block, size in blocks(len(rows), span.dim):
        address = span.address(table, padded(rows[block], size, -1))
        values[block] = to_host(take_block(span.placement, array, *address))[: block.stop - block.start]
    return values


def write[T](arrays: T, span: Span, table: str, rows: np.ndarray, values: T) -> T:
    """Sets one padded block of a table's distinct rows, skipping -1. It donates `arrays`, a pytree."""
    return _put(span.placement, arrays, *span.address(table, rows), values)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _put(placement: Placement, arrays: Any, devices: jax.Array, rows: jax.Array, values: Any) -> Any:
    return jax.tree.map(lambda old, new: placement.put(old, devices, rows, new), arrays, values)
