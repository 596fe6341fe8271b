"""Says which devices hold a stack, and runs functions on its shards.

`Placement` is the case of one device. `jaxembed.sharding` overrides its methods for a stack that is sharded
over a mesh, so the code that calls them is the same for both.
"""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data.validation import is_traced
from jaxembed.ops import update
from jaxembed.ops.update import RowGradient, RowUpdate, Stacks
from jaxembed.tables.initializers import RowInitializer, fill

if TYPE_CHECKING:
    from jaxembed.tables.layout import Span


@dataclasses.dataclass(frozen=True)
class Placement:
    """The placement of a stack on one device, and the base class of sharded placements.

    A *row-aligned* array is a stack, or optimizer state with an entry for each of a stack's rows.
    """

    kind: str | None = None  # the sharding type, as in `plan_sharding(placement=)`

    @property
    def row_shards(self) -> int:
        """The number of per-device shards that are concatenated along the rows to form a stack."""
        return 1

    @property
    def column_shards(self) -> int:
        return 1

    def sharding(self, shape: Sequence[int]) -> jax.NamedSharding | None:
        """Returns the sharding of a row-aligned array of this shape, or None on one device."""
        return None

    def constrain(self, array: jax.Array, is_row_aligned: bool = True) -> jax.Array:
        """Shards a row-aligned array like the stack, and replicates any other array."""
        return array

    def per_device[T](self, tree: T) -> T:
        """Broadcasts each array along the leading device axis that `map` expects on a mesh."""
        return tree

    def map(self, function: Callable[..., Any], stored: Sequence[Any], *own: Any, **static: Any) -> Any:
        """Runs `function(stored, *own)` on each device's shard of the row-aligned arrays `stored`.

        On a mesh, `own` and the result have a first axis of devices.
        """
        return function(stored, *own, **static)

    def map_rows(self, function: Callable[..., jax.Array], *arrays: jax.Array, **static: Any) -> jax.Array:
        """Runs `function(*arrays)` on each device's shard. The result is sharded like the first array."""
        return function(*arrays, **static)

    def map_replicated(self, function: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
        """Runs `function(*arrays)` on whole arrays on every device, since XLA cannot partition a kernel."""
        return function(*arrays, **static)

    def map_together(
        self, function: Callable[..., Any], stored: Sequence[Any], *whole: Any, **static: Any
    ) -> tuple[Any, Any]:
        """Runs `function(stored, *whole)` with each device's rows of `stored`, and all of the other arrays.

        The function returns a sequence of row-aligned arrays, and a result that is the same on every device.
        It may call `device_index`, `largest` and `total`.
        """
        return function(stored, *whole, **static)

    def device_index(self) -> Any:
        return 0

    def largest(self, array: jax.Array) -> jax.Array:
        """Returns the elementwise maximum over the devices."""
        return array

    def total(self, array: jax.Array) -> jax.Array:
        """Returns the elementwise sum over the devices."""
        return array

    def take(self, array: jax.Array, devices: Any, rows: jax.Array) -> jax.Array:
        """Returns the rows of a row-aligned array at these addresses (see `Span.address`); -1 gives zeros."""
        return jnp.asarray(array).at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def put(self, array: jax.Array, devices: Any, rows: jax.Array, values: jax.Array) -> jax.Array:
        """Replaces the rows at these addresses, which must be distinct. A row of -1 writes nothing."""
        values = values.astype(array.dtype)
        return jnp.asarray(array).at[rows].set(values, mode="drop", wrap_negative_indices=False)

    def create(
        self, spans: tuple["Span", ...], fresh: Sequence[RowInitializer], dtypes: tuple[Any, ...]
    ) -> list[jax.Array]:
        """Returns stacks of newly initialized rows. Their programs are compiled on threads."""
        row_counts = [tuple(table.rows for table in x.tables) for x in spans]
        stacks = list(zip(fresh, row_counts, dtypes, strict=True))
        # Under a transformation such as `jit`, even the copy of a known array is traced.
        is_eager = not (jax.config.jax_disable_jit or is_traced(*jax.tree.leaves(jax.device_put(fresh))))
        if len(stacks) == 1 or not is_eager:
            return [_create(*x) for x in stacks]
        with concurrent.futures.ThreadPoolExecutor() as threads:
            programs = [threads.submit(_create.lower(*x).compile) for x in stacks]
        return [program.result()(x) for program, x in zip(programs, fresh, strict=True)]

    def from_arrays(self, span: "Span", arrays: Mapping[str, Any]) -> jax.Array:
        """Returns a stack that holds a copy of each table's array."""
        parts = [arrays[table.name] for table in span.tables]
        if all(isinstance(array, np.ndarray) for array in parts):
            return jnp.asarray(np.concatenate(parts))  # joined on the host, so the device holds one copy
        return jnp.concatenate(parts) if len(parts) > 1 else parts[0].copy()

    def to_arrays(self, span: "Span", array: Any) -> dict[str, Any]:
        """Returns a copy of each table's rows of a row-aligned array."""
        slices = {table.name: array[at : at + rows] for table, _, rows, at in span.blocks}
        # A slice of everything is the array itself, which the next step may donate.
        return {name: x.copy() if len(slices) == 1 else x for name, x in slices.items()}

    def sort_gradients(self, sort: Callable[..., Any], lookups: Any, **static: Any) -> list[RowGradient]:
        """Runs `sort(lookups)` on each device. On a mesh, the devices' results are concatenated."""
        return sort(lookups, **static)

    def apply_updates(
        self, stacks: Stacks, updates: Sequence[RowUpdate], implementation: str | None
    ) -> tuple[Stacks, list[list[jax.Array]]]:
        return update.apply_updates(stacks, updates, implementation)

    def densify(self, gradient: RowGradient, implementation: str | None, is_faulty: jax.Array) -> jax.Array:
        return update.densify(gradient, implementation, is_faulty)

    def squared_norm(self, gradients: Sequence[RowGradient], implementation: str | None) -> jax.Array:
        return update.squared_norm(gradients, implementation)


ONE_DEVICE = Placement()


@functools.partial(jax.jit, static_argnums=0)
def take_block(placement: Placement, source: jax.Array, devices: jax.Array, rows: jax.Array) -> jax.Array:
    """Runs `placement.take` as one compiled program, and replicates the result."""
    return placement.constrain(placement.take(source, devices, rows), False)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _create(fresh: RowInitializer, row_counts: tuple[int, ...], dtype: Any) -> jax.Array:
    starts = np.cumsum([0, *row_counts], dtype=np.int32)
    keys = fresh.table_keys()
    method = "compare_all" if len(row_counts) <= 16 else "scan"  # the first is quicker to compile

    def make(rows: jax.Array) -> jax.Array:
        table = jnp.searchsorted(starts[1:], rows, side="right", method=method)
        return fresh.draw(keys[table], table, rows - jnp.asarray(starts)[table])

    return fill((int(starts[-1]), fresh.dim), dtype, fresh.dim, make)
