"""Describes any leaf of a pytree, and reads a few numbers from an array without copying the rest."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SMALL = 2**20  # up to this many bytes, copying a shard is quicker than compiling a gather


def absence(*leaves: Any) -> str | None:
    """Says why the values of `leaves` cannot be read on this host, or returns None if they can."""
    for x in leaves:
        if isinstance(x, jax.core.Tracer):
            return "traced"
        if not isinstance(x, jax.Array | np.ndarray):
            return "abstract"
        if isinstance(x, jax.Array) and x.is_deleted():
            return "donated or deleted"
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            return "on several hosts"
    return None


def has_numbers(x: Any) -> bool:
    return not absence(x) and (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.number))


def is_shaped(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def type_of(leaf: Any) -> str:
    """Describes a leaf, as in "int32[8] (traced)". After `jax.tree.map`, a leaf need not be an array."""
    if not is_shaped(leaf):
        return f"{leaf!r:.60}"
    why = absence(leaf)
    return f"{leaf.dtype}[{', '.join(map(str, leaf.shape))}]" + (f" ({why})" if why else "")


def read(array: Any, *index: np.ndarray) -> np.ndarray:
    """Returns `array[index]` on the host. `index` has an array of valid indices for each axis."""
    if isinstance(array, np.ndarray):
        return array[index]
    # A new thread is outside the caller's trace, mesh and transfer guard.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_read_shards, array, np.broadcast_arrays(*index)).result()


def _read_shards(array: jax.Array, index: Any) -> np.ndarray:
    found = np.zeros(index[0].shape, array.dtype)
    for shard in array.addressable_shards:
        local = [at - (part.start or 0) for at, part in zip(index, shard.index, strict=True)]
        here = np.all([(at >= 0) & (at < size) for at, size in zip(local, shard.data.shape, strict=True)], 0)
        if shard.replica_id or not here.any():
            continue
        local = [np.where(here, at, 0) for at in local]
        if shard.data.nbytes <= _SMALL or "host" in str(array.sharding.memory_kind):
            found[here] = np.asarray(shard.data)[*local][here]
        else:
            with jax.enable_x64(True):  # or 64-bit values would be narrowed
                found[here] = np.asarray(_gather(shard.data, local))[here]
    return found


@jax.jit
def _gather(array: jax.Array, index: list[jax.Array]) -> jax.Array:
    return array[*index]
