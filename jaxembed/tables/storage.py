"""The weights of a set of tables."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data.display import text
from jaxembed.data.display.tables import Entry
from jaxembed.data.specs import FeatureSpec, TableSpec, with_dtypes
from jaxembed.data.validation import check_key, check_not_donated, is_traced
from jaxembed.sharding import shards
from jaxembed.sharding.layout import ShardedLayout, with_sharding
from jaxembed.sharding.plan import ShardingPlan
from jaxembed.tables import converting
from jaxembed.tables.base import TableSet, as_table
from jaxembed.tables.cached import COPY_THEM, CachedLayout, offloaded, refuse_offloaded
from jaxembed.tables.initializers import FreshRows, Initializer, fill, scaled_normal
from jaxembed.tables.layout import Layout
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.rows import by_table, write_rows


class HoldsStack:
    """Marks a container of one stack of a `Tables`: an NNX variable."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tables(TableSet):
    """Embedding tables and the features that read them. A pytree, to be put anywhere in the parameters.

    Make one with `create` or `from_arrays`. Its leaves are one array for each distinct dim, dtype
    and placement, so that one kernel launch serves many tables.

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

    def __post_init__(self) -> None:
        if not isinstance(self.layout, Layout):
            raise TypeError(
                f"Tables(...) got {self.layout!r:.80} as its internal `layout`; call "
                "Tables.create(specs, key) or Tables.from_arrays(arrays)."
            )

    @classmethod
    def create(
        cls,
        specs: Iterable[TableSpec],
        key: jax.Array,
        features: Iterable[FeatureSpec] | None = None,
        dtype: Any = jnp.float32,
        *,
        init: Initializer = scaled_normal,
        sharding: ShardingPlan | None = None,
    ) -> Self:
        """Creates random tables, in place, needing little memory beyond their own.

        A row's values depend only on `key`, its table's spec, `init`, and its number.

        Args:
          specs: the tables. Each may have its own `dtype` and `init`, in place of those below.
          key: a JAX random key.
          features: the inputs, in the order of the pooled output. By default each table has one, with
            the table's name and sum pooling.
          dtype: float32, bfloat16 or float16.
          init: a Flax-style initializer. Rows get the distribution that it gives a whole `[rows, dim]`
            table. One that mixes rows, such as `orthogonal`, is refused: pass its result to `from_arrays`.
            The default is normal with standard deviation `dim ** -0.5`.
          sharding: from `plan_sharding`, to spread the tables over a mesh. Each device makes its own part.
        """
        key, given = check_key(key), with_dtypes(specs, dtype)
        layout = with_sharding(Layout.build(given, features, [x.dtype for x in given]), sharding)
        by_name, stacks = {x.name: x for x in given}, []
        for at, members in enumerate(layout.members):
            tables = [by_name[x.name] for x in members]
            fresh = FreshRows.of(key, tables, init)
            if sharding is None:
                stacks.append(_create_stack(fresh, tuple(x.rows for x in tables), tables[0].dtype))
            else:
                stacks.append(shards.create(fresh, layout.span(at), tables[0].dtype))
        return cls(tuple(stacks), layout)

    @classmethod
    def from_arrays(
        cls,
        arrays: Mapping[str, Any],
        features: Iterable[FeatureSpec] | None = None,
        *,
        sharding: ShardingPlan | None = None,
    ) -> Self:
        """Copies `[rows, dim]` arrays into tables. 16-bit floats are kept; the rest become float32."""
        if not isinstance(arrays, Mapping) or not arrays:
            raise TypeError(f"`arrays` must be a dict from table names to arrays, but got {arrays!r:.80}.")
        checked = {name: as_table(f"arrays[{name!r}]", array) for name, array in arrays.items()}
        specs = [TableSpec(name, *array.shape) for name, array in checked.items()]
        layout = Layout.build(specs, features, [array.dtype for array in checked.values()])
        if sharding is not None:
            layout = with_sharding(layout, sharding)
            return cls(_deal_out(checked, layout), layout)
        return cls(tuple(_stack([checked[t.name] for t in tables]) for tables in layout.members), layout)

    def to_arrays(self) -> dict[str, jax.Array]:
        """A copy of each table, by name. For tables too large to copy, use `jax.device_get(tables)` first.

        It is an `OrderedDict`, whose order JAX keeps. Sharded tables are gathered on the host, in NumPy.
        """
        check_not_donated("tables", self)
        arrays: dict[str, jax.Array] = {}
        for at, stack in enumerate(self.stacks):
            arrays |= by_table(stack, self.layout.span(at))
        return self.layout.in_order(arrays)

    def assign(self, table: str, ids: Any, rows: Any) -> Self:
        """Tables in which rows `ids` of `table` hold `rows`. Under `jit` with donation, it works in place.

        Of equal ids the first wins. Entries of -1 are padding. An id outside the table is an error. Under
        `jit` it writes nothing, and a lookup of it gives NaN as before. Optimizer state, pending lazy decay
        included, stays: `optim.reset_rows` clears it.

        >>> tables = Tables.from_arrays({"item": jnp.zeros((3, 1))})
        >>> tables.assign("item", [2, 0, 2], [[5], [6], [7]]).to_arrays()["item"].ravel()
        Array([6., 0., 5.], dtype=float32)
        """
        refuse_offloaded(self.layout, [str(table)], "write their rows with TableCache.assign")
        ids, values = self._new_rows(table, ids, rows)
        stack, stacks = self.layout.positions[table][1], list(self.stacks)
        stacks[stack] = write_rows(stacks[stack], self.layout.span(stack), table, ids, values)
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
        if isinstance(self.layout, ShardedLayout):
            raise TypeError(
                "The tables are sharded, but quantized ones live on one device. Gather them first, with "
                "Tables.from_arrays(tables.to_arrays(), tables.features)."
            )
        refuse_offloaded(self.layout, self.layout.positions, COPY_THEM)
        check_not_donated("tables", self)
        return QuantizedTables(*converting.from_tables(self, formats, keep, implementation))

    def _entry(self, table: TableSpec) -> Entry:
        stack = self.layout.positions[table.name][1]
        dtype, rows, remark = self.stacks[stack].dtype, table.rows, ""
        if whole := offloaded(self.layout, table.name):
            rows, remark = whole.rows, f"with {table.rows:,} slots"
        elif spread := self.layout.spreads[stack]:
            remark = f"placed as {spread.kind!r}"
        return Entry(table.name, rows, table.dim, str(dtype), table.rows * table.dim * dtype.itemsize, remark)

    def _whereabouts(self) -> str | None:
        layout = self.layout
        if isinstance(layout, ShardedLayout):
            pairs = zip(layout.local_shapes, self.stacks, strict=True)
            each = sum(rows * dim * stack.dtype.itemsize for (rows, dim), stack in pairs)
            return f"{text.size(each)} on each device, in a mesh of {layout.plan.mesh.size}"
        if isinstance(layout, CachedLayout):
            rows = sum(table.rows for table in layout.offloaded)
            return (
                f"a cache of {text.counted(rows, 'row')} {'on disk' if layout.on_disk else 'in host memory'}"
            )
        return None


@functools.partial(jax.jit, static_argnums=(1, 2))
def _create_stack(fresh: FreshRows, row_counts: tuple[int, ...], dtype: Any) -> jax.Array:
    starts = np.cumsum([0, *row_counts], dtype=np.int32)

    def make(rows: jax.Array) -> jax.Array:
        table = jnp.searchsorted(starts, rows, side="right") - 1
        return fresh.make(table, rows - jnp.asarray(starts)[table])

    return fill((int(starts[-1]), fresh.dim), dtype, fresh.dim, make)


def _deal_out(arrays: Mapping[str, Any], layout: Layout) -> tuple[jax.Array, ...]:
    if is_traced(*arrays.values()):
        raise TypeError("`arrays` is traced, but shards are cut on the host; call from_arrays outside jit.")
    return tuple(
        shards.assemble(
            layout.span(at),
            jax.ShapeDtypeStruct(shape, arrays[layout.members[at][0].name].dtype),
            lambda table, index: np.asarray(arrays[table.name][index]),
        )
        for at, shape in enumerate(layout.shapes)
    )


def _stack(arrays: list[Any]) -> jax.Array:
    if all(isinstance(array, np.ndarray) for array in arrays):
        return jnp.asarray(np.concatenate(arrays))  # joined on the host, so the device holds one copy
    return jnp.concatenate(arrays) if len(arrays) > 1 else arrays[0].copy()
