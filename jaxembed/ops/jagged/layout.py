"""Helpers that find the rows of a jagged buffer, and that compute the offsets and capacity of a result."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.dispatch import op
from jaxembed.data import faults, packing, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.packing import MAX_VALUES, Capacity
from jaxembed.ops import varying
from jaxembed.ops.segments import offsets_passed


def packed(values: jax.Array, offsets: Any, fault: Fault = False) -> Jagged:
    """Builds a `Jagged` without checks. Pass any `fault` that its offsets do not show already."""
    return Jagged.tree_unflatten(
        None, (values, faults.spoil_offsets(jnp.asarray(offsets), values.shape[0], fault))
    )


def selected(
    values: jax.Array, offsets: Any, fault: Fault, *sources: Jagged, same_rows: bool = False
) -> Jagged:
    """Like `packed`, for values taken from `sources`. If all sources have one key, the result keeps it.

    With `same_rows`, the result has one bag for each sample, so a lookup must not mistake it for the bags of
    all features. If the sources have different keys, it gets a joined key such as "a + b". No feature reads
    that key, so a lookup raises an error that asks which feature is meant.
    """
    keys, x = dict.fromkeys(source.key for source in sources), packed(values, offsets, fault)
    key = " + ".join(filter(None, keys)) if same_rows or len(keys) == 1 else ""
    return Jagged.tree_unflatten(key or None, (x.values, x.offsets))


def keyed(keys: tuple[str, ...], x: Jagged) -> KeyedJagged:
    """Builds a `KeyedJagged` without checks."""
    return KeyedJagged.tree_unflatten(keys, (x.values, x.offsets))


def operands[T](*arrays: T) -> tuple[T, ...]:
    """Converts arrays to JAX arrays that vary over the same mesh axes, as a `custom_vjp` needs."""
    return varying.vary_alike(varying.as_device_values(jax.tree.map(jnp.asarray, arrays)))


def is_empty(offsets: Any, *sizes: int) -> bool:
    return len(offsets) == 1 or 0 in sizes


def as_matrix(values: jax.Array) -> jax.Array:
    return values.reshape(values.shape[0], math.prod(values.shape[1:]))


def along_rows(x: jax.Array, like: jax.Array) -> jax.Array:
    """Adds axes at the end of `x`, so that it broadcasts against `like`."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def namespace(*arrays: Any) -> Any:
    """Returns NumPy if the arrays are concrete, which keeps sizes known under `jit`, and else jax.numpy."""
    return jnp if validation.is_traced(*arrays) else np


def as_counts(*counts: Any) -> tuple[Any, ...]:
    """Returns counts in one dtype. Concrete ones are int64 in NumPy, but become int32 beside traced ones."""
    if not validation.is_traced(*counts):
        return counts
    return tuple(
        x.astype(jnp.int32) if validation.is_traced(x) else np.clip(x, -(2**31), 2**31 - 1).astype(np.int32)
        for x in counts
    )


def lengths_of(x: Jagged) -> Any:
    """Returns the lengths of the rows, in NumPy if the offsets are concrete."""
    if validation.is_traced(x.offsets):
        return jnp.maximum(jnp.diff(jnp.clip(x.offsets, 0, x.capacity)), 0)
    return np.diff(np.asarray(x.offsets, np.int64))


def areas(row_counts: Any, widths: Any) -> Any:
    """Multiplies lengths. A traced product that would overflow int32 becomes too large for any capacity."""
    row_counts, widths = as_counts(row_counts, widths)
    if not validation.is_traced(row_counts, widths):
        return row_counts * widths
    return jnp.where(
        jnp.float32(row_counts) * jnp.float32(widths) > MAX_VALUES, MAX_VALUES + 1, row_counts * widths
    )


def required(capacity: Capacity) -> int:
    """Checks that the caller gave an int as the capacity, as a result whose size is traced requires."""
    if capacity is None or capacity == "bucket":
        raise ValueError(
            f"`capacity` is {capacity!r}, but under jit the size of the result cannot be read from the "
            "inputs. Pass an int that is large enough for every batch."
        )
    return packing.choose_capacity(0, capacity)


def lay_out(
    lengths: Any, capacity: Capacity, enough: int | None = None, implementation: str | None = "xla"
) -> tuple[jax.Array, int]:
    """Returns the offsets and the capacity of a result.

    Args:
      lengths: the lengths of its rows, either in NumPy or traced.
      capacity: the user's `capacity` argument.
      enough: a size that the result cannot exceed, if one is known. It is the default under `jit`.
      implementation: the user's `implementation` argument, if the public op has one.
    """
    if not validation.is_traced(lengths):
        offsets = packing.offsets_of(np.asarray(lengths))
        size = packing.choose_capacity(int(offsets[-1]), capacity)
        return jnp.asarray(offsets, jnp.int32), size
    size = (
        required(capacity) if enough is None else packing.choose_capacity(enough, capacity, may_overflow=True)
    )
    if not len(lengths):
        return jnp.zeros(1, jnp.int32), size
    most = (MAX_VALUES + 2**31) // 2  # with room for rounding on both sides
    return running_totals(lengths.astype(jnp.int32), most=most, implementation=implementation), size


@op("jagged.offsets")
def running_totals(lengths: jax.Array, *, most: int) -> jax.Array:
    """Turns lengths into offsets. If the total exceeds `most`, all but the first are the largest int32."""
    offsets = jnp.cumulative_sum(lengths, dtype=jnp.int32, include_initial=True)
    wraps = lengths.sum(dtype=jnp.float32) > most
    return jnp.where(wraps & (jnp.arange(len(offsets)) > 0), 2**31 - 1, offsets)


class Location(NamedTuple):
    """Where each position of a buffer lies. For padding, `row` is in range but otherwise meaningless."""

    row: jax.Array
    along: jax.Array  # the distance from the start of the row
    inside: jax.Array  # False for padding


@jax.jit(static_argnums=1, inline=True)  # outside jit, `platform_dependent` would follow the default device
def locate(offsets: jax.Array, capacity: int) -> Location:
    """Finds the row of each of `capacity` positions, and how far along that row the position is."""
    position, inner = jnp.arange(capacity, dtype=jnp.int32), offsets[1:-1]
    search = functools.partial(jnp.searchsorted, side="right", method="scan_unrolled")
    # A GPU fuses the rounds of a binary search, whereas a CPU would write each round to memory.
    row = lax.platform_dependent(
        # With no offsets to count, JAX would not see that the result varies as they do under `shard_map`.
        cpu=lambda: varying.vary_like(offsets_passed(inner, capacity), inner),
        default=lambda: varying.vary_like(search(inner, position), inner),
    )
    along = position - offsets.at[row].get(mode="clip")
    return Location(row, along, (position >= offsets[0]) & (position < offsets[-1]))


def take(values: jax.Array, positions: jax.Array, live: Any = True) -> jax.Array:
    """Returns `values[positions]`, with zeros where `live` is false or the position is out of range."""
    if values.size == 0:
        return jnp.zeros((*positions.shape, *values.shape[1:]), values.dtype)
    chosen = jnp.asarray(values).at[jnp.where(live, positions, values.shape[0])]
    return chosen.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def gathered(values: jax.Array, positions: jax.Array, live: Any, offsets: Any, fault: Fault) -> jax.Array:
    """Calls `take` for a result with these offsets, and treats an overflow of its capacity as a fault."""
    fault |= faults.in_result(offsets, len(positions), values.dtype)
    return faults.through(fault, lambda values: take(values, positions, live), values)


def where(mask: jax.Array, values: jax.Array, other: Any = 0) -> jax.Array:
    """Like `jnp.where`, but the mask covers the leading axes, and the result has the dtype of `values`."""
    return jnp.where(along_rows(mask, values), values, jnp.asarray(other, values.dtype))


def without_padding(x: Jagged) -> jax.Array:
    """Returns the values of `x`, with its padding set to zero."""
    position = jnp.arange(x.capacity, dtype=jnp.int32)
    return where((position >= x.offsets[0]) & (position < x.offsets[-1]), x.values)
