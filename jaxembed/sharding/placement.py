"""A stack that is sharded over a mesh: creating, reading and updating it, shard by shard."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.data.validation import is_traced
from jaxembed.ops.update import RowGradient, RowUpdate, Stacks
from jaxembed.sharding import update
from jaxembed.sharding.mesh import Shared, add_axis, constrain, drop_axis, on_devices, to_host
from jaxembed.tables.initializers import RowInitializer, fill
from jaxembed.tables.layout import Span
from jaxembed.tables.placement import ONE_DEVICE, Placement

type ShardingType = Literal["table", "row", "column", "replicated"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshPlacement(Placement):
    """One sharding type, over all axes of a mesh. A request for a split batch has the kind "batch".

    A table-wise or row-wise stack is *scattered*: the devices' local stacks are concatenated along the rows.
    A column-wise or replicated stack has the shape that it would have on one device.
    """

    mesh: jax.sharding.Mesh

    @property
    def axes(self) -> tuple[Any, ...]:
        return tuple(self.mesh.axis_names)

    @property
    def is_scattered(self) -> bool:
        return self.kind in ("table", "row")

    @property
    def row_shards(self) -> int:
        return int(self.mesh.size) if self.is_scattered else 1

    @property
    def column_shards(self) -> int:
        return int(self.mesh.size) if self.kind == "column" else 1

    def spec(self, shape: Sequence[int]) -> jax.P:
        """Returns the partition spec for a row-aligned array of this shape."""
        if self.is_scattered:
            return jax.P(self.axes)
        is_wide = len(shape) == 2 and shape[1] % self.mesh.size == 0
        return jax.P(None, self.axes) if self.kind == "column" and is_wide else jax.P()

    def specs(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return jax.tree.map(lambda x: self.spec(x.shape), tuple(arrays))

    def sharding(self, shape: Sequence[int]) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, self.spec(shape))

    def constrain(self, array: jax.Array, is_row_aligned: bool = True) -> jax.Array:
        return constrain(array, self.mesh, self.spec(array.shape) if is_row_aligned else jax.P())

    def per_device[T](self, tree: T) -> T:
        return jax.tree.map(lambda x: lax.broadcast(x, (self.mesh.size,)), tree)

    def map(self, function: Callable[..., Any], stored: Sequence[Any], *own: Any, **static: Any) -> Any:
        each, arguments = jax.P(self.axes), (tuple(stored), own)
        options: dict[str, Any] = {"function": function, "static": tuple(static.items())}
        return on_devices(self.mesh, _map_one, arguments, (self.specs(stored), each), each, **options)

    def map_rows(self, function: Callable[..., jax.Array], *arrays: jax.Array, **static: Any) -> jax.Array:
        specs = self.specs(arrays)
        return on_devices(self.mesh, function, arrays, specs, specs[0], **static)

    def map_replicated(self, function: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
        return on_devices(self.mesh, function, arrays, jax.P(), jax.P(), **static)

    def map_together(
        self, function: Callable[..., Any], stored: Sequence[Any], *whole: Any, **static: Any
    ) -> tuple[Any, Any]:
        each = jax.P(self.axes)
        specs = (each, *(jax.P() for _ in whole)), (each, jax.P())
        return on_devices(self.mesh, function, (tuple(stored), *whole), *specs, **static)

    def device_index(self) -> Any:
        return lax.axis_index(self.axes)

    def largest(self, array: jax.Array) -> jax.Array:
        return lax.pmax(array, self.axes)

    def total(self, array: jax.Array) -> jax.Array:
        return lax.psum(array, self.axes)

    def take(self, array: jax.Array, devices: Any, rows: jax.Array) -> jax.Array:
        spec = self.spec(array.shape)
        specs = (spec, jax.P(), jax.P()), jax.P() if self.is_scattered else spec
        return on_devices(self.mesh, _take_own, (array, devices, rows), *specs, placement=self)

    def put(self, array: jax.Array, devices: Any, rows: jax.Array, values: jax.Array) -> jax.Array:
        spec = self.spec(array.shape)
        specs = spec, jax.P(), jax.P(), jax.P() if self.is_scattered else spec
        return on_devices(self.mesh, _put_own, (array, devices, rows, values), specs, spec, placement=self)

    def create(self, span: Span, fresh: RowInitializer, dtype: Any) -> jax.Array:
        spec = self.spec((span.rows, span.dim))
        return on_devices(self.mesh, _create, (fresh,), jax.P(), spec, placement=self, span=span, dtype=dtype)

    def from_arrays(self, span: Span, arrays: Mapping[str, Any]) -> jax.Array:
        """Builds the sharded stack on the host, one shard at a time."""
        if is_traced(*arrays.values()):
            raise TypeError("`arrays` are traced, but tables are sharded on the host; do that outside jit.")
        shape, dtype = (span.rows, span.dim), arrays[span.tables[0].name].dtype
        sharding, shards, last, shard = self.sharding(shape), [], None, np.empty(0)
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            assert index is not None
            if index != last:
                last, shard = index, np.zeros(sharding.shard_shape(shape), dtype)
                for table, rows, there in span.blocks_within(*index[0].indices(span.rows)[:2]):
                    shard[there] = arrays[table.name][rows, index[1]]
            shards.append(jax.device_put(shard, device, may_alias=False).block_until_ready())
        return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=dtype)

    def to_arrays(self, span: Span, array: Any) -> dict[str, np.ndarray]:
        """Gathers a row-aligned array on the host, and returns each table's rows."""
        if isinstance(array, jax.core.Tracer):
            raise TypeError("Sharded tables are gathered on the host, so do that outside jit.")
        whole = to_host(array)
        tables = {table.name: np.empty((table.rows, *whole.shape[1:]), whole.dtype) for table in span.tables}
        for table, rows, there in span.blocks_within(0, len(whole)):
            tables[table.name][rows] = whole[there]
        return tables

    def sort_gradients(self, sort: Callable[..., Any], lookups: Any, **static: Any) -> list[RowGradient]:
        each = jax.P(self.axes)
        shared_over = self.axes if self.kind == "replicated" and self.mesh.size > 1 else ()
        options: dict[str, Any] = {"sort": sort, "shared_over": shared_over, **static}
        return on_devices(self.mesh, update.sort_shard, (lookups,), each, each, **options).tree

    def apply_updates(
        self, stacks: Stacks, updates: Sequence[RowUpdate], implementation: str | None
    ) -> tuple[Stacks, list[list[jax.Array]]]:
        return update.apply_updates(self.mesh, self.kind, self.spec, stacks, updates, implementation)

    def densify(self, gradient: RowGradient, implementation: str | None, is_faulty: jax.Array) -> jax.Array:
        specs = (jax.P(self.axes), jax.P()), self.spec((0, self.mesh.size))
        return on_devices(self.mesh, _densify, (gradient, is_faulty), *specs, name=implementation)

    def squared_norm(self, gradients: Sequence[RowGradient], implementation: str | None) -> jax.Array:
        axes, specs = () if self.kind == "replicated" else self.axes, (jax.P(self.axes), jax.P())
        arguments = (Shared.of(gradients),)
        return on_devices(self.mesh, _squared_norm, arguments, *specs, axes=axes, name=implementation)


def _map_one(stored: Any, own: Any, *, function: Callable[..., Any], static: Any) -> Any:
    return add_axis(function(stored, *drop_axis(own), **dict(static)))


def _own_rows(devices: jax.Array, rows: jax.Array, placement: MeshPlacement) -> jax.Array:
    """Returns `rows`, with -1 in place of each row that another device owns."""
    return jnp.where(devices == lax.axis_index(placement.axes), rows, -1) if placement.is_scattered else rows


def _take_own(array: jax.Array, devices: jax.Array, rows: jax.Array, placement: MeshPlacement) -> jax.Array:
    values = ONE_DEVICE.take(array, None, _own_rows(devices, rows, placement))
    return lax.psum(values, placement.axes).astype(values.dtype) if placement.is_scattered else values


def _put_own(array: jax.Array, devices: Any, rows: Any, values: Any, placement: MeshPlacement) -> jax.Array:
    return ONE_DEVICE.put(array, None, _own_rows(devices, rows, placement), values)


def _densify(gradient: RowGradient, is_faulty: jax.Array, name: str | None) -> jax.Array:
    return ONE_DEVICE.densify(gradient, name, is_faulty)


def _squared_norm(gradients: Shared, axes: tuple[Any, ...], name: str | None) -> jax.Array:
    return lax.psum(ONE_DEVICE.squared_norm(gradients.tree, name), axes)


def _create(fresh: RowInitializer, placement: MeshPlacement, span: Span, dtype: Any) -> jax.Array:
    """Creates this device's shard, with the values that its tables would have if they were not sharded."""
    (num_rows, width), device = span.layout.local_shapes[span.stack], lax.axis_index(placement.axes)
    number = {table.name: at for at, table in enumerate(span.tables)}
    # `known` has the table, first row, row count and start of each block on each device. Starts are relative
    # to the device's shard, so they fit in int32.
    known = np.zeros((placement.row_shards, 4, len(span.tables) + 1), np.int32)
    known[:, 3], used = num_rows, [0] * placement.row_shards
    for table, first, count, at in sorted(span.blocks, key=lambda block: block.at):
        known[at // num_rows, :, used[at // num_rows]] = number[table.name], first, count, at % num_rows
        used[at // num_rows] += 1
    tables, firsts, counts, starts = jnp.asarray(known)[device if placement.is_scattered else 0]

    def make(rows: jax.Array) -> jax.Array:
        block = jnp.maximum(jnp.searchsorted(starts, rows, side="right") - 1, 0)
        along = rows - starts[block]
        values = fresh.make(tables[block], firsts[block] + along)
        values = lax.dynamic_slice_in_dim(values, device * width % span.dim, width, 1)
        return jnp.where(((along >= 0) & (along < counts[block]))[:, None], values, 0)

    return fill((num_rows, width), dtype, span.dim, make)
