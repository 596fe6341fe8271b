"""Types under `shard_map`, where a `custom_vjp` needs each cotangent to vary as its primal does."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.data.validation import is_traced


def varying_axes(x: Any) -> frozenset[Any]:
    """The mesh axes over which `x` differs."""
    return jax.typeof(x).manual_axis_type.varying


def check_not_split(name: str, array: Any) -> None:
    if isinstance(array, jax.Array) and any(jax.typeof(array).sharding.spec):
        raise ValueError(
            f"`{name}` is {jax.typeof(array)}, split over a mesh, but this op works on one device's values. "
            "Call it inside jax.shard_map, where each shard has its own array or Jagged."
        )


def vary_like(x: jax.Array, *others: Any) -> jax.Array:
    missing = frozenset().union(*map(varying_axes, others)) - varying_axes(x)
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def vary_alike[T](tree: T) -> T:
    leaves = jax.tree.leaves(tree)
    return jax.tree.map(lambda x: vary_like(x, *leaves), tree)


def as_device_values[T](tree: T) -> T:
    """`custom_vjp` fails on a NumPy array that `vmap` has wrapped. A copy, which is free, converts it."""
    return jax.tree.map(lambda x: jnp.copy(x) if is_traced(x) else x, tree)
