"""The weights of a set of tables."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.packing import check_key, float_dtype
from jaxembed.tables import converting
from jaxembed.tables.base import TableSet, as_table
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.rows import put_rows
from jaxembed.tables.specs import FeatureSpec, Layout, TableSpec

type Initializer = Callable[[jax.Array, tuple[int, int], Any], jax.Array]

_BLOCK = 2**22  # numbers initialised at a time


def scaled_normal(key: jax.Array, shape: tuple[int, int], dtype: Any) -> jax.Array:
    """The default initializer: normal, with rows of length about 1."""
    return jax.random.normal(key, shape, dtype) / shape[1] ** 0.5


def table_keys(key: jax.Array, tables: Iterable[TableSpec]) -> jax.Array:
    """A key for each table, which depends on its name."""
    digests = b"".join(hashlib.blake2b(table.name.encode(), digest_size=4).digest() for table in tables)
    return jax.vmap(lambda name: jax.random.fold_in(key, name))(np.frombuffer(digests, "<u4"))


def initial_rows(keys: jax.Array, rows: jax.Array, dim: int, init: Initializer) -> jax.Array:
    """Fresh float32 rows, given each one's number and the key of its table."""

    def make_row(key: jax.Array, row: jax.Array) -> jax.Array:
        return init(jax.random.fold_in(key, row), (1, dim), jnp.float32).reshape(dim)

    return jax.vmap(make_row)(keys, rows)


class HoldsStack:
    """Marks a container of one stack of a `Tables`: an NNX variable."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tables(TableSet):
    """Embedding tables and the features that read them. A pytree, to be put anywhere in the parameters.

    Make one with `create` or `from_arrays`. Its leaves are one array for each distinct dim and dtype,
    so that one kernel launch serves many tables.

    >>> specs = [TableSpec("user", 1000, 16), TableSpec("item", 500, 16)]
    >>> features = [FeatureSpec("user", "user"), FeatureSpec("clicks", "item", "mean")]
    >>> Tables.create(specs, jax.random.key(0), features)
    Tables(
      'user': float32[1000, 16], read by 'user' (sum)
      'item': float32[500, 16], read by 'clicks' (mean)
    )
    """

    stacks: tuple[Any, ...]
    layout: Layout = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls,
        specs: Iterable[TableSpec],
        key: jax.Array,
        features: Iterable[FeatureSpec] | None = None,
        dtype: Any = jnp.float32,
        *,
        init: Initializer = scaled_normal,
    ) -> Self:
        """Creates random tables, in place, needing little memory beyond their own.

        A row's values depend only on `key`, its table's name and dim, and its number.

        Args:
          specs: the tables.
          key: a JAX random key.
          features: the inputs, in the order of the pooled output. By default each table has one, with
            the table's name and sum pooling.
          dtype: float32, bfloat16 or float16.
          init: a Flax-style initializer, called for each row with shape `(1, dim)`. The default is
            normal with standard deviation `dim ** -0.5`.
        """
        layout = Layout.build(specs, features)
        key, dtype = check_key(key), float_dtype("dtype", dtype)
        return cls(tuple(_create_stack(key, tables, dtype, init) for tables in layout.members), layout)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], features: Iterable[FeatureSpec] | None = None) -> Self:
        """Copies `[rows, dim]` arrays into tables. 16-bit floats are kept; the rest become float32."""
        if not isinstance(arrays, Mapping) or not arrays:
            raise TypeError(f"`arrays` must be a dict from table names to arrays, but got {arrays!r:.80}.")
        checked = {name: as_table(f"arrays[{name!r}]", array) for name, array in arrays.items()}
        specs = [TableSpec(name, *array.shape) for name, array in checked.items()]
        layout = Layout.build(specs, features, [array.dtype for array in checked.values()])
        return cls(tuple(_stack([checked[t.name] for t in tables]) for tables in layout.members), layout)

    def to_arrays(self) -> dict[str, jax.Array]:
        """A copy of each table, by name. For tables too large to copy, use `jax.device_get(tables)` first."""
        arrays = {}
        for name, (table, stack, first) in self.layout.positions.items():
            rows = self.stacks[stack][first : first + table.rows]
            # A slice of everything is the stack itself, which the next step may donate.
            arrays[name] = rows.copy() if rows.shape == self.stacks[stack].shape else rows
        return arrays

    def assign(self, table: str, ids: Any, rows: Any) -> Self:
        """Tables in which rows `ids` of `table` hold `rows`. Under `jit` with donation, it works in place.

        Of equal ids the first wins. Entries of -1 are padding. Other bad ids are an error, or under
        `jit`, skipped. Optimizer state, pending lazy decay included, stays: `optim.reset_rows` clears it.

        >>> tables = Tables.from_arrays({"item": jnp.zeros((3, 1))})
        >>> tables.assign("item", [2, 0, 2], [[5], [6], [7]]).to_arrays()["item"].ravel()
        Array([6., 0., 5.], dtype=float32)
        """
        ids, values = self._new_rows(table, ids, rows)
        _, stack, first_row = self.layout.positions[table]
        stacks = list(self.stacks)
        stacks[stack] = put_rows(stacks[stack], first_row, ids, values)
        return dataclasses.replace(self, stacks=tuple(stacks))

    def quantize(
        self, formats: Any, *, keep: Mapping[str, Any] | None = None, implementation: str | None = None
    ) -> QuantizedTables:
        """Smaller tables for serving, made a block at a time, with the bytes that FBGEMM would give them.

        A value that its format cannot hold, or that is not finite, is an error naming the row.

        Args:
          formats: "int8", "int4" or "int2", with a scale and a bias for each row; "fp8", which is unscaled
            e4m3; or "float16", "bfloat16" or "float32". Or a dict by table name; the others keep their dtype.
          keep: to prune tables, a dict from their names to a boolean for each row.
          implementation: "xla" or "triton"; None picks the fastest that can run.

        >>> tables = Tables.from_arrays({"user": jnp.ones((4, 8)), "item": jnp.ones((3, 8))})
        >>> tables.quantize({"user": "int8", "item": "int4"}, keep={"item": [True, False, True]})
        QuantizedTables(
          'user': int8[4, 8], read by 'user' (sum)
          'item': int4[3, 8] pruned to 2 rows, read by 'item' (sum)
        )
        """
        return QuantizedTables(*converting.from_tables(self, formats, keep, implementation))

    def _describe(self, table: TableSpec) -> str:
        return f"{self.stacks[self.layout.positions[table.name][1]].dtype}[{table.rows}, {table.dim}]"


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _create_stack(key: jax.Array, tables: tuple[TableSpec, ...], dtype: Any, init: Initializer) -> jax.Array:
    dim = tables[0].dim
    starts = np.cumsum([0, *(table.rows for table in tables)], dtype=np.int32)
    height = int(starts[-1])
    block = min(max(_BLOCK // dim, 1), height)
    keys = table_keys(key, tables)

    def fill(index: jax.Array, stack: jax.Array) -> jax.Array:
        first = jnp.minimum(index * block, height - block)  # the last block overlaps the one before
        rows = first + jnp.arange(block)
        table = jnp.searchsorted(starts, rows, side="right") - 1
        values = initial_rows(keys[table], rows - jnp.asarray(starts)[table], dim, init)
        return lax.dynamic_update_slice_in_dim(stack, values.astype(dtype), first, 0)

    return lax.fori_loop(0, -(-height // block), fill, jnp.zeros((height, dim), dtype))


def _stack(arrays: list[Any]) -> jax.Array:
    if all(isinstance(array, np.ndarray) for array in arrays):
        return jnp.asarray(np.concatenate(arrays))  # joined on the host, so the device holds one copy
    return jnp.concatenate(arrays) if len(arrays) > 1 else arrays[0].copy()
