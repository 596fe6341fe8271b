"""Computes the output layout of a lookup with variable batch sizes.

Input bags are ordered by feature, rank and sample. The output is ordered by rank, feature and sample.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.descriptors import VariableBatch
from jaxembed.data import packing, validation
from jaxembed.data.packing import checked_batch_sizes


def check(batch_sizes: Any, dims: tuple[int, ...], bags: int, capacity: Any) -> tuple[jax.Array, int]:
    """Checks `batch_sizes`, and returns them as `[features, ranks]`, with the capacity of the output."""
    sizes = checked_batch_sizes(batch_sizes, len(dims), bags)
    if not validation.is_traced(sizes):
        needed = int(sizes.sum(1, np.int64) @ np.array(dims))
    elif capacity is None or isinstance(capacity, str):
        raise ValueError(
            f"`batch_sizes` is traced, so `capacity` must be an int, but got {capacity!r}. "
            "Pass the most numbers that the output can need: the sum of batch size times dim."
        )
    else:
        needed = 0
    return jnp.asarray(sizes, jnp.int32), packing.choose_capacity(needed, capacity)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def lay_out(
    sizes: jax.Array, dims: tuple[int, ...], order: tuple[int, ...], unit: int, bags: int, capacity: int
) -> tuple[VariableBatch, jax.Array, jax.Array]:
    """Returns each bag's output offset, the offsets of the (rank, feature) blocks, and whether the sizes fit.

    `order` lists the features that are read, in output order; the others have the dim 0. No bag is placed
    outside the output, whatever the sizes. If they do not fit, the last block offset is past `capacity`.
    """
    # The barrier keeps XLA from constant-folding this function, which is slow, when the sizes are constants.
    given = lax.optimization_barrier(sizes)
    sizes = jnp.clip(given, 0, bags)
    ranks, position = sizes.shape[1], np.zeros(len(dims), np.int32)
    position[list(order)] = range(len(order))
    widths = jnp.array(dims, jnp.int32) // unit
    first_bags = _offsets(sizes.ravel(), bags)
    block_starts = _offsets((sizes.T * widths[None])[:, np.array(order)].ravel(), (2**31 - 1) // unit)

    bag = jnp.arange(bags, dtype=jnp.int32)
    block = jnp.searchsorted(first_bags[1:-1], bag, side="right", method="scan_unrolled").astype(jnp.int32)
    feature, rank = block // ranks, block % ranks
    output_offsets = (
        block_starts[rank * len(order) + jnp.asarray(position)[feature]]
        + (bag - first_bags[block]) * widths[feature]
    )
    fits = (
        (bag < first_bags[-1])
        & (output_offsets >= 0)
        & (output_offsets <= capacity // unit - widths[feature])
    )
    fits &= widths[feature] > 0
    are_valid = (given == sizes).all() & (jnp.diff(first_bags) == sizes.ravel()).all()
    blocks = (block_starts * unit).at[-1].max(jnp.where(are_valid, 0, capacity + 1))
    return (
        VariableBatch(first_bags[::ranks], feature, jnp.where(fits, output_offsets, -1)),
        blocks,
        blocks[-1] <= capacity,
    )


def _offsets(lengths: jax.Array, most: int) -> jax.Array:
    """Returns running sums that start at 0, and saturate at `most` once they pass it or overflow int32."""
    sums = jnp.cumulative_sum(lengths, dtype=jnp.int32, include_initial=True)
    return lax.cummax(jnp.where(sums < 0, most, jnp.minimum(sums, most)))
