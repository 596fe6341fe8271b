"""Moves arrays between devices and the host a window of rows at a time, so the host never holds one whole."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.data.specs import TableSpec
from jaxembed.sharding.mesh import to_host
from jaxembed.tables.layout import Block, Span

WINDOW = 2**25  # bytes

type Index = tuple[slice, ...]  # with a start and a stop on every axis


def windows(like: Any, start: int, stop: int) -> Iterator[slice]:
    """Splits rows `start` to `stop` of an array like `like` into windows of about `WINDOW` bytes."""
    step = max(WINDOW // max(math.prod(like.shape[1:]) * like.dtype.itemsize, 1), 1)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def explicit(index: Sequence[slice], shape: Sequence[int]) -> Index:
    whole = [slice(None)] * (len(shape) - len(index))
    return tuple(slice(*x.indices(size)[:2]) for x, size in zip([*index, *whole], shape, strict=True))


def shifted(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)


def as_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def fetch(array: Any, rows: slice) -> np.ndarray:
    """Copies some rows to the host, from a NumPy array or a fully addressable JAX array."""
    if not isinstance(array, jax.Array):
        return np.asarray(array[rows])
    if array.is_fully_replicated:
        return _fetch(array.addressable_data(0), rows)
    values = np.empty((rows.stop - rows.start, *array.shape[1:]), array.dtype)
    for shard in (x for x in array.addressable_shards if x.replica_id == 0):
        own, *others = explicit(shard.index, array.shape)
        if (both := slice(max(own.start, rows.start), min(own.stop, rows.stop))).start < both.stop:
            values[shifted(both, -rows.start), *others] = _fetch(shard.data, shifted(both, -own.start))
    return values


def by_table(stack: Any, span: Span) -> Iterator[tuple[TableSpec, Iterator[Any]]]:
    """Yields each table of a stack, with its rows in windows. Every process with a shard must call it."""
    stack = jax.tree.map(lambda x: x if getattr(x, "is_fully_addressable", True) else to_host(x), stack)
    blocks = collections.defaultdict(list)
    for block in span.blocks:
        blocks[block.table].append(block)

    def read(own: list[Block]) -> Iterator[Any]:
        for block in own:
            for rows in windows(jax.tree.leaves(stack)[0], block.at, block.at + block.rows):
                yield jax.tree.map(functools.partial(fetch, rows=rows), stack)

    return ((table, read(own)) for table, own in blocks.items())


def _fetch(array: jax.Array, rows: slice) -> np.ndarray:
    """Fetches rows of a single-device array. It copies a temporary, since JAX caches an array's host copy."""
    if array.sharding.memory_kind not in (None, "device"):
        return np.asarray(array)[rows]
    with jax.set_mesh(None):
        if array.nbytes <= WINDOW and rows.stop - rows.start == len(array):
            return np.asarray(jax.device_put(array, may_alias=False))
        if len(array) >= 2**31:
            return np.asarray(lax.slice_in_dim(array, rows.start, rows.stop))
        # Few sizes are compiled, however many tables of different sizes share the array.
        size = min(1 << (rows.stop - rows.start - 1).bit_length(), len(array))
        first = min(rows.start, len(array) - size)
        return np.asarray(_take(array, first, size))[shifted(rows, -first)]


def build(like: Any, sharding: Any, read: Callable[[Index], np.ndarray]) -> jax.Array:
    """Returns an array with the shape and dtype of `like`, filled from `read` one window of rows at a time.

    If `sharding` is None, the array is on the default device, uncommitted, and its rows are read in order.
    """
    if not like.shape or not math.prod(like.shape):
        if sharding is None or sharding.is_fully_addressable:
            return jax.device_put(read(explicit((), like.shape)), sharding, may_alias=False)
        return jax.make_array_from_callback(like.shape, sharding, read(explicit((), like.shape)).__getitem__)
    devices: dict[slice, dict[Index, list[Any]]] = collections.defaultdict(dict)  # by rows, then by columns
    indices = {None: ()} if sharding is None else sharding.addressable_devices_indices_map(like.shape)
    for device, index in indices.items():
        rows, *others = explicit(index, like.shape)
        devices[rows].setdefault(tuple(others), []).append(device)
    shards: dict[Any, jax.Array] = {}
    with jax.set_mesh(None):
        for rows, by_columns in devices.items():
            num_rows = rows.stop - rows.start
            # A shard of 2**31 rows or more is read whole, since a window's offset would overflow int32.
            for window in windows(like, rows.start, rows.stop) if num_rows < 2**31 else [rows]:
                for columns, holders in by_columns.items():
                    values = read((window, *columns))
                    for device in holders:
                        # With `may_alias`, a CPU array could share NumPy's buffer, and could not be donated.
                        part = jax.device_put(values, device, may_alias=False)
                        if window != rows:
                            if device not in shards:
                                shards[device] = _zeros(part, num_rows)
                            part = _put(shards[device], part, window.start - rows.start)
                        shards[device] = part.block_until_ready()  # or many windows would be alive at once
        if sharding is None:
            return shards[None]
        if sharding.memory_kind not in (None, "device"):
            for device, shard in shards.items():
                shards[device] = jax.device_put(shard, shard.sharding.with_memory_kind(sharding.memory_kind))
    return jax.make_array_from_single_device_arrays(
        like.shape, sharding, [shards[device] for device in indices], dtype=like.dtype
    )


@functools.partial(jax.jit, static_argnums=2)
def _take(array: jax.Array, first: Any, size: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, first, size)


@functools.partial(jax.jit, static_argnums=1, keep_unused=True)
def _zeros(part: jax.Array, num_rows: int) -> jax.Array:
    """Returns `num_rows` rows of zeros like those of `part`, on its device."""
    return jnp.zeros((num_rows, *part.shape[1:]), part.dtype)


@functools.partial(jax.jit, donate_argnums=0)
def _put(array: jax.Array, part: jax.Array, first: Any) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(array, part, first, 0)
