"""Making, reading and writing the rows of arrays that are spread over a mesh, shard by shard."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils

from jaxembed.data.specs import TableSpec
from jaxembed.data.validation import is_traced
from jaxembed.sharding.placement import Spread, on_devices
from jaxembed.tables.initializers import FreshRows, fill
from jaxembed.tables.layout import Span


class Piece(NamedTuple):
    """Some of a table's rows, and where they are in a part of an array."""

    table: TableSpec
    rows: slice
    there: slice


def pieces(span: Span, start: int, stop: int) -> Iterator[Piece]:
    """What lies in rows `start` to `stop` of an array that covers `span`."""
    for table, first, count, at in span.blocks:
        low, high = max(at, start), min(at + count, stop)
        if low < high:
            yield Piece(table, slice(first + low - at, first + high - at), slice(low - start, high - start))


def create(fresh: FreshRows, span: Span, dtype: Any) -> jax.Array:
    """A stack with the values that its tables would have on one device."""
    spread = spread_of(span)
    spec = spread.spec((span.rows, span.dim))
    return on_devices(spread.mesh, _create, (fresh,), jax.P(), spec, span=span, dtype=dtype)


def _create(fresh: FreshRows, *, span: Span, dtype: Any) -> jax.Array:
    spread, (num_rows, width) = spread_of(span), span.layout.local_shapes[span.stack]
    device = lax.axis_index(spread.axes)
    number = {table.name: at for at, table in enumerate(span.tables)}
    # For each device, its blocks. Counted from its own first row, they fit in int32.
    known = np.zeros((spread.devices, 4, len(span.tables) + 1), np.int32)
    known[:, 3], used = num_rows, [0] * spread.devices
    for table, first, count, at in sorted(span.blocks, key=lambda block: block.at):
        known[at // num_rows, :, used[at // num_rows]] = number[table.name], first, count, at % num_rows
        used[at // num_rows] += 1
    tables, firsts, counts, starts = jnp.asarray(known)[device if spread.is_scattered else 0]

    def make(rows: jax.Array) -> jax.Array:
        block = jnp.maximum(jnp.searchsorted(starts, rows, side="right") - 1, 0)
        along = rows - starts[block]
        values = fresh.make(tables[block], firsts[block] + along)
        values = lax.dynamic_slice_in_dim(values, device * width % span.dim, width, 1)
        return jnp.where(((along >= 0) & (along < counts[block]))[:, None], values, 0)

    return fill((num_rows, width), dtype, span.dim, make)


def assemble(
    span: Span,
    like: Any,
    read: Callable[[TableSpec, tuple[slice, ...]], np.ndarray | None],
    old: jax.Array | None = None,
) -> jax.Array:
    """An array that covers `span`, built on the host one shard at a time.

    Args:
      span: of sharded tables.
      like: has the array's shape and dtype.
      read: gives a part of a table, or None to keep that of `old`.
      old: the array's former values.
    """
    sharding, shards = spread_of(span).sharding(like.shape), []
    kept = {} if old is None else {x.device: x.data for x in jax.device_put(old, sharding).addressable_shards}
    last, shard = None, np.empty(0)
    for device, index in sharding.addressable_devices_indices_map(like.shape).items():
        assert index is not None
        if index != last:
            blank = old is None
            shard = (
                np.zeros(sharding.shard_shape(like.shape), like.dtype) if blank else np.array(kept[device])
            )
            for table, rows, there in pieces(span, *index[0].indices(like.shape[0])[:2]):
                if (values := read(table, (rows, *index[1:]))) is not None:
                    shard[there] = values
        last = index
        shards.append(jax.device_put(shard, device, may_alias=False).block_until_ready())
    return jax.make_array_from_single_device_arrays(like.shape, sharding, shards, dtype=like.dtype)


def to_host(array: Any) -> np.ndarray:
    """The whole of an array. If it lies with several processes, all must call this."""
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def by_table(array: Any, span: Span) -> dict[str, np.ndarray]:
    """A copy on the host of each table's rows of an array that covers `span`."""
    if is_traced(array):
        raise TypeError("Sharded tables are gathered on the host, so do that outside jit.")
    whole = to_host(array)
    tables = {table.name: np.empty((table.rows, *whole.shape[1:]), whole.dtype) for table in span.tables}
    for table, rows, there in pieces(span, 0, len(whole)):
        tables[table.name][rows] = whole[there]
    return tables


def local_slice(array: jax.Array, spread: Spread, start: int, count: int) -> jax.Array:
    """`count` rows from `start` of each device's part."""
    spec = spread.spec(array.shape)
    options: dict[str, Any] = {"start_index": start, "limit_index": start + count}
    return on_devices(spread.mesh, lax.slice_in_dim, (array,), spec, spec, **options)


def spread_of(span: Span) -> Spread:
    assert span.spread is not None
    return span.spread
