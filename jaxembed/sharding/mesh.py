"""Running a function on each device of a mesh, and moving arrays to and from it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Shared:
    """Carries a pytree through a `shard_map`, so that an array that it holds several times stays one."""

    arrays: list[Any]
    numbers: tuple[int, ...] = jax.tree.static()  # the index in `arrays` of each leaf
    structure: Any = jax.tree.static()

    @classmethod
    def of(cls, tree: Any) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        distinct = {id(x): x for x in leaves}
        numbers = {key: at for at, key in enumerate(distinct)}
        return cls(list(distinct.values()), tuple(numbers[id(x)] for x in leaves), structure)

    @property
    def tree(self) -> Any:
        return self.structure.unflatten([self.arrays[at] for at in self.numbers])


def on_devices(
    mesh: jax.sharding.Mesh,
    local: Callable[..., Any],
    arguments: tuple[Any, ...],
    in_specs: Any,
    out_specs: Any,
    *,
    differentiable: bool = False,
    **static: Any,
) -> Any:
    """Runs `local` in a `shard_map`. Equal `local`, specs and `static` compile once, even outside `jit`."""
    leaves, tree = jax.tree.flatten(arguments)
    specs = tuple(jax.tree.leaves(jax.tree.broadcast(in_specs, arguments)))
    return _run(leaves, mesh, local, tree, specs, out_specs, differentiable, tuple(static.items()))


@functools.partial(jax.jit, static_argnums=range(1, 8))
def _run(
    leaves: list[Any],
    mesh: Any,
    local: Any,
    tree: Any,
    specs: Any,
    out_specs: Any,
    checked: bool,
    static: Any,
) -> Any:
    def body(*shards: jax.Array) -> Any:
        return local(*tree.unflatten(shards), **dict(static))

    mapped = jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=out_specs, check_vma=checked)
    return mapped(*(constrain(x, mesh, spec) for x, spec in zip(leaves, specs, strict=True)))


def constrain(x: Any, mesh: jax.sharding.Mesh, spec: jax.P) -> jax.Array:
    """Shards `x` as `spec` says, whether the mesh's axes are explicit or automatic."""
    sharding = jax.NamedSharding(mesh, spec)
    return jax.reshard(x, sharding) if mesh.explicit_axes else lax.with_sharding_constraint(x, sharding)


def add_axis[T](tree: T) -> T:
    """Adds a leading device axis of size 1 to each array, inside a `shard_map`."""
    return jax.tree.map(lambda x: x[None], tree)


def drop_axis[T](tree: T) -> T:
    return jax.tree.map(lambda x: x[0], tree)


def to_host(array: Any) -> np.ndarray:
    """Copies a whole array to the host. If it spans several processes, they must all call this."""
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
