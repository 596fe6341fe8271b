"""Splitting and joining the buffers of jagged batches on the device, in memory linear in their size."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data import faults, packing, validation
from jaxembed.data.faults import Fault
from jaxembed.data.packing import Capacity

if TYPE_CHECKING:
    from jaxembed.data.jagged import Jagged


def take(values: Any, positions: jax.Array) -> jax.Array:
    """Returns `values[positions]`, with zeros for positions past the end."""
    if values.shape[0] == 0:
        return jnp.zeros((len(positions), *values.shape[1:]), values.dtype)
    return jnp.take(values, positions, axis=0, mode="fill", fill_value=0)


@jax.jit(static_argnums=(3, 4))
def copy_rows(
    values: jax.Array, offsets: jax.Array, first: int, rows: int, capacity: int
) -> tuple[jax.Array, jax.Array]:
    """Copies `rows` rows, from row `first` on, into a new buffer. Returns its values and offsets."""
    offsets = jax.lax.dynamic_slice_in_dim(offsets, first, rows + 1)
    sources = jnp.arange(capacity, dtype=jnp.int32) + offsets[0]
    positions = jnp.where(sources < offsets[-1], sources, values.shape[0])
    fault = faults.in_offsets("x", offsets, values.shape[0])
    return move(values, positions, offsets - offsets[0], fault)


def move(values: Any, positions: jax.Array, offsets: jax.Array, fault: Fault) -> tuple[jax.Array, jax.Array]:
    """Returns `take(values, positions)` and int32 `offsets`, marked if there is a fault or an overflow."""
    lost = fault | faults.in_result(offsets, positions.shape[0], values.dtype)
    moved = faults.through(lost, lambda values: take(values, positions), values)
    return moved, faults.spoil_offsets(offsets.astype(jnp.int32), positions.shape[0], fault)


def concatenate(parts: Sequence["Jagged"], capacity: Capacity) -> tuple[jax.Array, jax.Array]:
    """Joins the rows of `parts` on the device, closing the gaps that their padding would leave."""
    capacities = [part.capacity for part in parts]
    size = packing.choose_capacity(sum(capacities), capacity, may_overflow=True)
    lengths = jnp.concatenate([part.lengths for part in parts])
    offsets = jnp.cumulative_sum(lengths, dtype=jnp.int32, include_initial=True)
    firsts, lasts = (jnp.stack([part.offsets[at] for part in parts]) for at in (0, -1))
    starts = offsets[_starts([part.offsets.shape[0] - 1 for part in parts])]
    sources = _starts(capacities) + firsts
    # A value moves by the padding before its part, which is a running sum of the steps between parts.
    steps = jnp.diff(sources - starts, prepend=0).astype(jnp.int32)
    position = jnp.arange(size, dtype=jnp.int32)
    source = position + jnp.cumsum(jnp.zeros(size, jnp.int32).at[starts].add(steps, mode="drop"))
    source = jnp.where(position < offsets[-1], source, sum(capacities))
    for at, part in enumerate(parts):
        if not validation.is_traced(part.offsets):
            packing.check_result_offsets(f"input {at}", np.asarray(part.offsets), part.capacity)
    fault = faults.found(
        (lengths < 0).any() | ((firsts < 0) | (lasts < 0) | (lasts > _as_array(capacities))).any(),
        "The offsets of an input are negative, decrease or pass its capacity. Correct them, or make it with "
        "a larger `capacity`.",
    )
    if not validation.is_traced(offsets):
        packing.choose_capacity(int(offsets[-1]), size)
    return move(jnp.concatenate([part.values for part in parts]), source, offsets, fault)


def _starts(sizes: Sequence[int]) -> Any:
    return _as_array(list(itertools.accumulate(sizes[:-1], initial=0)))


def _as_array(sizes: Sequence[int]) -> Any:
    return (jnp if validation.is_symbolic(*sizes) else np).array(sizes, np.int32)
