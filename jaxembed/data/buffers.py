"""Splitting and joining the buffers of jagged batches on the device, in memory linear in their size."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed import packing
from jaxembed.packing import Capacity

if TYPE_CHECKING:
    from jaxembed.jagged import Jagged


def take(values: Any, positions: jax.Array) -> jax.Array:
    """`values[positions]`, with zeros for positions past the end."""
    if len(values) == 0:
        return jnp.zeros((len(positions), *values.shape[1:]), values.dtype)
    return jnp.take(values, positions, axis=0, mode="fill", fill_value=0)


@jax.jit(static_argnums=(3, 4))
def copy_rows(
    values: jax.Array, offsets: jax.Array, first: int, rows: int, capacity: int
) -> tuple[jax.Array, jax.Array]:
    """The values and offsets of `rows` rows from `first` on, moved to the start of a buffer."""
    offsets = jax.lax.dynamic_slice_in_dim(offsets, first, rows + 1)
    sources = jnp.arange(capacity) + offsets[0]
    copied = take(values, jnp.where(sources < offsets[-1], sources, len(values)))
    return copied, _reporting_overflow(offsets - offsets[0], offsets[-1] > len(values), capacity)


def _reporting_overflow(offsets: jax.Array, lost: jax.Array, capacity: int) -> jax.Array:
    """Values that an earlier overflow lost stay reported, by a last offset past the capacity."""
    return offsets.at[-1].max(jnp.where(lost, capacity + 1, 0).astype(offsets.dtype)).astype(jnp.int32)


def concatenate(parts: Sequence["Jagged"], capacity: Capacity) -> tuple[jax.Array, jax.Array]:
    """Joins the rows of `parts` on the device, closing the gaps that their padding would leave."""
    capacities = [part.capacity for part in parts]
    size = packing.choose_capacity(sum(capacities), capacity, may_overflow=True)
    offsets = jnp.cumulative_sum(jnp.concatenate([part.lengths for part in parts]), include_initial=True)
    starts = offsets[np.cumsum([0] + [len(part.offsets) - 1 for part in parts[:-1]])]
    sources = packing.offsets_of(capacities)[:-1] + jnp.stack([part.offsets[0] for part in parts])
    # A value moves by the padding before its part, which is a running sum of the steps between parts.
    steps = jnp.diff(sources - starts, prepend=0).astype(jnp.int32)
    position = jnp.arange(size)
    source = position + jnp.cumsum(jnp.zeros(size, jnp.int32).at[starts].add(steps, mode="drop"))
    source = jnp.where(position < offsets[-1], source, sum(capacities))
    lost = jnp.stack([part.offsets[-1] > part.capacity for part in parts]).any()
    values = take(jnp.concatenate([part.values for part in parts]), source)
    return values, _reporting_overflow(offsets, lost, size)
