"""Data parallelism on a mesh with explicit axes, where an array's type says how it is sharded.

The ids of a batch lie in one buffer, ordered by key, so they cannot be sharded by sample. They are gathered
on every device, and results with one row for each sample are sharded again.
"""

from typing import Any

import jax


def gathered[T](tree: T) -> T:
    """Replicates each array whose type says that it is sharded. Everything else is returned as it is."""
    if not any(map(is_sharded, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: jax.reshard(x, _sharding(x)) if is_sharded(x) else x, tree)


def is_sharded(x: Any) -> bool:
    return isinstance(x, jax.Array) and any(jax.typeof(x).sharding.spec)


def sharding_of_samples(x: jax.Array) -> jax.NamedSharding:
    """Returns a sharding that splits a first axis as that of `x` is split, and no other axis."""
    return _sharding(x, jax.typeof(x).sharding.spec[0])


def sharded_like(result: jax.Array, given: Any) -> jax.Array:
    """Shards the first axis of `result` as that of `given` is, if `given` is sharded."""
    return jax.reshard(result, sharding_of_samples(given)) if is_sharded(given) else result


def sharded_by_sample(result: jax.Array) -> jax.Array:
    """Shards the first axis of a replicated `result` over a mesh of one axis, if that divides it."""
    mesh = jax.typeof(result).sharding.mesh
    if (
        is_sharded(result)
        or len(mesh.axis_names) != 1
        or not mesh.explicit_axes
        or result.shape[0] % mesh.size
    ):
        return result
    return jax.reshard(result, _sharding(result, *mesh.axis_names))


def on_one_mesh(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """If the type of only one array names a mesh, replicates the other on it, as some ops require."""
    if jax.typeof(first).sharding.mesh.explicit_axes and jax.typeof(second).sharding.mesh.empty:
        return first, jax.reshard(second, _sharding(first))
    if jax.typeof(second).sharding.mesh.explicit_axes and jax.typeof(first).sharding.mesh.empty:
        return jax.reshard(first, _sharding(second)), second
    return first, second


def _sharding(x: jax.Array, *spec: Any) -> jax.NamedSharding:
    sharding: Any = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else x.sharding
    return jax.NamedSharding(sharding.mesh, jax.P(*spec))
