"""Helpers for `shard_map`, where the type of a value says over which mesh axes it varies.

A `custom_vjp` needs each cotangent to vary over the same axes as its primal.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.data.meshes import is_sharded
from jaxembed.data.validation import is_traced


def varying_axes(x: Any) -> frozenset[Any]:
    """Returns the mesh axes over which `x` varies."""
    return jax.typeof(x).manual_axis_type.varying


def check_not_split(name: str, array: Any) -> None:
    """Raises if the type of `array` says that it is sharded over a mesh."""
    if is_sharded(array):
        raise ValueError(
            f"`{name}` is {jax.typeof(array)}, split over a mesh, but this op works on one device's values. "
            "Call it inside jax.shard_map, where each shard has its own array or Jagged."
        )


def vary_like(x: jax.Array, *others: Any) -> jax.Array:
    """Marks `x` as varying over every mesh axis that any of `others` varies over."""
    missing = frozenset().union(*map(varying_axes, others)) - varying_axes(x)
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def vary_alike[T](tree: T) -> T:
    """Marks all leaves of `tree` as varying over the same mesh axes."""
    leaves = jax.tree.leaves(tree)
    return jax.tree.map(lambda x: vary_like(x, *leaves), tree)


def as_device_values[T](tree: T) -> T:
    """Copies the traced leaves, because `custom_vjp` fails on a NumPy array that `vmap` has wrapped.

    The compiler removes the copies.
    """
    return jax.tree.map(lambda x: jnp.copy(x) if is_traced(x) else x, tree)
