"""How an array is spread over a mesh, and running a function on each device's part of it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax import lax

type ShardingType = Literal["table", "row", "column", "replicated"]


@dataclasses.dataclass(frozen=True)
class Spread:
    """One placement, over all axes of a mesh.

    By "table" and by "row", a stack is *scattered*: it is the devices' own stacks, one after another. By
    "column" or "replicated" it has the shape that it would have on one device.
    """

    mesh: jax.sharding.Mesh
    kind: ShardingType

    @property
    def axes(self) -> tuple[Any, ...]:
        return tuple(self.mesh.axis_names)

    @property
    def devices(self) -> int:
        return int(self.mesh.size)

    @property
    def is_scattered(self) -> bool:
        return self.kind in ("table", "row")

    def spec(self, shape: Sequence[int]) -> jax.P:
        """For a stack, or state with a row for each of its rows."""
        if self.is_scattered:
            return jax.P(self.axes)
        is_wide = len(shape) == 2 and shape[1] % self.devices == 0
        return jax.P(None, self.axes) if self.kind == "column" and is_wide else jax.P()

    def specs(self, arrays: Sequence[Any]) -> tuple[jax.P, ...]:
        return tuple(self.spec(x.shape) for x in arrays)

    def sharding(self, shape: Sequence[int]) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, self.spec(shape))

    def map(self, function: Callable[..., Any], stored: Sequence[Any], *own: Any, **static: Any) -> Any:
        """Runs `function(stored, *own)` on each device. `own` and the result have a first axis of devices."""
        each, arguments = jax.P(self.axes), (tuple(stored), own)
        options: dict[str, Any] = {"function": function, "static": tuple(static.items())}
        return on_devices(self.mesh, _map_one, arguments, (self.specs(stored), each), each, **options)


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
    """A `shard_map` that compiles once for equal `local`, `out_specs` and `static`, also outside `jit`."""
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


def _map_one(stored: Any, own: Any, *, function: Callable[..., Any], static: Any) -> Any:
    return add_axis(function(stored, *drop_axis(own), **dict(static)))


def constrain(x: Any, mesh: jax.sharding.Mesh, spec: jax.P) -> jax.Array:
    """Lays `x` out as `spec` says, whether the mesh's axes are explicit or automatic."""
    there = jax.NamedSharding(mesh, spec)
    return jax.reshard(x, there) if mesh.explicit_axes else lax.with_sharding_constraint(x, there)


def add_axis[T](tree: T) -> T:
    """Gives one device's arrays the axis of devices."""
    return jax.tree.map(lambda x: x[None], tree)


def drop_axis[T](tree: T) -> T:
    return jax.tree.map(lambda x: x[0], tree)
