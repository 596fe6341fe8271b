"""The weights of a set of tables."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxembed.data.specs import FeatureSpec, TableSpec, with_dtypes
from jaxembed.data.validation import check_key, check_not_donated
from jaxembed.tables import converting
from jaxembed.tables.base import TableSet, as_table
from jaxembed.tables.casts import Origin, uncast
from jaxembed.tables.gradient_log import LoggedStack
from jaxembed.tables.initializers import Initializer, RowInitializer, compiling_quickly, scaled_normal
from jaxembed.tables.layout import Layout
from jaxembed.tables.managed import on_host
from jaxembed.tables.managed.finding import ManagedIds
from jaxembed.tables.managed.key_map import KeyMap, empty_map
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.routing import HasRouter
from jaxembed.tables.rows import write_rows
from jaxembed.tables.support import check_not_offloaded


class HoldsStack:
    """Marks an NNX variable that holds one stack, so that it can be recognized without importing Flax."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tables(TableSet):
    """Embedding tables and the features that read them. A pytree, to be put anywhere in the parameters.

    Make one with `create` or `from_arrays`. Its leaves are one array for each distinct dim, dtype
    and placement, so that one kernel launch serves many tables. Managed tables add four integer arrays.

    >>> specs = [TableSpec("user", 1000, 16), TableSpec("item", 500, 16)]
    >>> features = [FeatureSpec("user", "user"), FeatureSpec("clicks", "item", "mean")]
    >>> Tables.create(specs, jax.random.key(0), features)
    Tables(
      'user': float32[1000, 16], read by 'user' (sum)
      'item': float32[500, 16], read by 'clicks' (mean)
    )
    """

    stacks: tuple[Any, ...]
    layout: Layout
    key_map: Any = None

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
        sharding: HasRouter | None = None,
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
        layout = Layout.build(given, features, [x.dtype for x in given]).with_sharding(sharding)
        by_name, stacks = {x.name: x for x in given}, dict[int, jax.Array]()
        if layout.managed:
            inits = tuple(by_name[x.name].init or init for x in layout.managed)
            layout = dataclasses.replace(layout, id_map=ManagedIds(layout.managed, inits=inits))
        for placement in dict.fromkeys(layout.placements):
            spans = tuple(layout.span(at) for at, x in enumerate(layout.placements) if x == placement)
            members = [[by_name[x.name] for x in span.tables] for span in spans]
            fresh = [RowInitializer.of(key, tables, init) for tables in members]
            with compiling_quickly():
                made = placement.create(spans, fresh, tuple(tables[0].dtype for tables in members))
            stacks |= zip((span.stack for span in spans), made, strict=True)
        key_map = empty_map(layout, key) if layout.managed else None
        return cls(tuple(stacks[at] for at in sorted(stacks)), layout, key_map)

    @classmethod
    def from_arrays(
        cls,
        arrays: Mapping[str, Any],
        features: Iterable[FeatureSpec] | None = None,
        *,
        sharding: HasRouter | None = None,
    ) -> Self:
        """Copies `[rows, dim]` arrays into tables. 16-bit floats are kept; the rest become float32."""
        if not isinstance(arrays, Mapping) or not arrays:
            raise TypeError(f"`arrays` must be a dict from table names to arrays, but got {arrays!r:.80}.")
        checked = {name: as_table(f"arrays[{name!r}]", array) for name, array in arrays.items()}
        specs = [TableSpec(name, *array.shape) for name, array in checked.items()]
        layout = Layout.build(specs, features, [x.dtype for x in checked.values()]).with_sharding(sharding)
        return cls(
            tuple(x.from_arrays(layout.span(at), checked) for at, x in enumerate(layout.placements)), layout
        )

    def to_arrays(self) -> dict[str, Any]:
        """A copy of each table, by name. For tables too large to copy, use `jax.device_get(tables)` first.

        It is an `OrderedDict`, whose order JAX keeps. Sharded tables are gathered on the host, in NumPy.
        A managed table is a named pair on the host: its int64 `keys` in ascending order, and their `rows`.
        """
        return self._with_keys(self._by_table(self.stacks))

    def assign(self, table: str, ids: Any, rows: Any) -> Self:
        """Tables in which rows `ids` of `table` hold `rows`. Under `jit` with donation, it works in place.

        Of equal ids the first wins. Entries of -1 are padding. An id outside the table is an error. Under
        `jit` it writes nothing, and a lookup of it gives NaN as before. Optimizer state, pending lazy decay
        included, stays: `optim.reset_rows` clears it.

        For a managed table, `ids` are raw keys, and the call must be outside `jit`. New keys get unused rows
        at once, and no key is evicted for them. Each key counts as just used.

        >>> tables = Tables.from_arrays({"item": jnp.zeros((3, 1))})
        >>> tables.assign("item", [2, 0, 2], [[5], [6], [7]]).to_arrays()["item"].ravel()
        Array([6., 0., 5.], dtype=float32)
        """
        (span, ids, values, key_map), stacks = self._new_rows(table, ids, rows), list(self.stacks)
        stacks[span.stack] = write_rows(stacks[span.stack], span, table, ids, values)
        return dataclasses.replace(self, stacks=tuple(stacks), key_map=key_map)

    def quantize(
        self, formats: Any, *, keep: Mapping[str, Any] | None = None, implementation: str | None = None
    ) -> QuantizedTables:
        """Smaller tables for serving, made a block at a time, with the bytes that FBGEMM would give them.

        A value that its format cannot hold, or that is not finite, is an error naming the row. Sharded tables
        keep their placement.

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
        check_not_offloaded(self.layout, self.layout.positions, "use TableCache.quantize")
        check_not_donated("tables", self)
        key_map = self.key_map and on_host.for_serving(self.layout, self.key_map)
        on_host.warn_of_refusals(self.layout, self.key_map)
        return QuantizedTables(*converting.from_tables(self, formats, keep, implementation), key_map)


_CHILDREN = tuple(map(jax.tree_util.GetAttrKey, ("tripwire", "seal", "token", "stacks", "key_map")))


def _flatten(tables: Tables) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    # Inside a loss, the leaves that a `LoggedStack` adds take places that are otherwise None. So
    # `equinox.combine` can still pair these tables with a part that was split off outside the loss.
    stacks = tables.stacks
    if not (type(stacks) is tuple and stacks and isinstance(first := stacks[0], LoggedStack)):
        return (None, None, None, stacks, tables.key_map), (tables.layout,)
    added, arrays = (first.tripwire, first.seal, first.token_matrix), tuple(x.array for x in stacks)
    return (*added, arrays, tables.key_map), Origin.of(tables, [tables.layout])


def _flatten_with_keys(tables: Tables) -> tuple[Any, tuple[Any, ...]]:
    children, static = _flatten(tables)
    return tuple(zip(_CHILDREN, children, strict=True)), static


def _unflatten(static: tuple[Any, ...], children: Iterable[Any]) -> Tables:
    tripwire, seal, token, stacks, key_map = children
    if tripwire is None and seal is None and token is None:
        return Tables(stacks, static[0], key_map)
    old = static.node() if isinstance(static, Origin) else None
    if old is not None and isinstance(key_map, KeyMap):
        key_map = KeyMap._make(map(uncast, key_map, old.key_map))
    return Tables(LoggedStack.rebuilt(old and old.stacks, tripwire, seal, token, stacks), static[0], key_map)


jax.tree_util.register_pytree_with_keys(Tables, _flatten_with_keys, _unflatten, _flatten)
