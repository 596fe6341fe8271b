"""Reads a fingerprint of every row and the key of every managed row, a block at a time.

A fingerprint is two 32-bit sums of hashes of a row's values. A sum does not depend on the order of its terms,
so it is the same on every mesh and platform. Versions are digests of fingerprints, which makes this hash part
of the stored formats.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.arithmetic.rounding import scramble
from jaxembed.backends.buckets import SALT, SEEN
from jaxembed.sharding.mesh import to_host
from jaxembed.tables.layout import Span
from jaxembed.tables.managed.key_map import Header, map_span, oldest_steps
from jaxembed.tables.placement import Placement
from jaxembed.tables.storage import Tables

BLOCK = 2**22  # numbers that each device reads at a time


def fingerprints(tables: Tables) -> dict[str, np.ndarray]:
    """Returns uint32 `[rows, 2]` for each table, on the host."""
    found = {x.name: np.empty((x.rows, 2), np.uint32) for x in tables.specs}
    for at, stack in enumerate(tables.stacks):
        for name, rows, values in _scan(stack, tables.layout.span(at), _fingerprint):
            found[name][rows] = values
    return found


def live_keys(tables: Tables) -> dict[str, np.ndarray]:
    """Returns each managed table's keys as int32 `[rows, 2]`, with -1 where a row is empty or has expired."""
    if not (managed := tables.layout.managed):
        return {}
    span, steps = map_span(tables.layout), to_host(tables.key_map.header)[:, Header.STEP]
    oldest = dict(zip((x.name for x in managed), oldest_steps(tables.layout, steps), strict=True))
    found = {x.name: np.empty((x.rows, 2), np.int32) for x in span.tables}
    for name, rows, entries in _scan(tables.key_map.entries, span, _key_and_last_step):
        found[name][rows] = np.where(entries[:, SEEN, None] >= oldest[name], entries[:, :SEEN], -1)
    return {x.name: found[x.name][: x.rows] for x in managed}


def _scan(array: Any, span: Span, summarize: Callable[..., Any]) -> Iterator[tuple[str, slice, np.ndarray]]:
    """Yields a table's name, a slice of its rows, and their summaries, until all of `span` is covered.

    Each device summarizes its own shard. The summaries of the parts of a column-wise row are added up.
    """
    placement, count = span.placement, span.local_rows
    size = min(max(BLOCK * placement.column_shards // array.shape[1], 1), count)
    for first in (*range(0, count - size, size), count - size):
        each = to_host(_summarize_block(array, np.int32(first), placement, size, summarize))
        each = each.reshape(-1, placement.column_shards, *each.shape[-2:])[: placement.row_shards]
        for shard, parts in enumerate(each):
            values, start = functools.reduce(np.add, parts), shard * count + first
            for table, rows, there in span.blocks_within(start, start + size):
                yield table.name, rows, values[there]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _summarize_block(
    array: jax.Array, first: jax.Array, placement: Placement, size: int, summarize: Callable[..., Any]
) -> jax.Array:
    static = {"placement": placement, "size": size, "summarize": summarize}
    return placement.map(_summarize_shard, [array], placement.per_device(first), **static)


def _summarize_shard(
    stored: Sequence[jax.Array], first: Any, placement: Placement, size: int, summarize: Callable[..., Any]
) -> jax.Array:
    first_column = placement.device_index() % placement.column_shards * stored[0].shape[1]
    return summarize(stored[0], first, size, first_column)


def _fingerprint(shard: jax.Array, first: Any, size: int, first_column: Any) -> jax.Array:
    rows = lax.dynamic_slice_in_dim(shard, first, size)
    bits = lax.bitcast_convert_type(rows, jnp.dtype(f"uint{8 * rows.dtype.itemsize}")).astype(jnp.uint32)
    columns = (first_column + lax.iota(jnp.int32, shard.shape[1])).astype(jnp.uint32)
    salts = scramble(columns + np.uint32(SALT))[None]
    low = scramble(bits ^ salts)
    high = scramble(low + scramble(salts))
    return jnp.stack([low.sum(1, jnp.uint32), high.sum(1, jnp.uint32)], 1)


def _key_and_last_step(entries: jax.Array, first: Any, size: int, _: Any) -> jax.Array:
    return lax.dynamic_slice_in_dim(entries, first, size)[:, : SEEN + 1]
