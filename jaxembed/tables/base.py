"""The base class of `Tables` and `QuantizedTables`, and the argument checks that both use."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.formats import PackedRows, format_of
from jaxembed.data import meshes
from jaxembed.data.display import arrays, markup, text
from jaxembed.data.display import tables as views
from jaxembed.data.keyed_array import KeyedArray
from jaxembed.data.keys import device_words, host_keys
from jaxembed.data.packing import as_array, narrow_ids
from jaxembed.data.specs import FeatureSpec, TableSpec
from jaxembed.data.validation import FLOATS, as_keys, check_not_donated, find_keys, float_dtype, is_traced
from jaxembed.ops.lookup import is_outside
from jaxembed.ops.quantize.stacks import decode
from jaxembed.tables.layout import Layout, Span
from jaxembed.tables.managed import on_host
from jaxembed.tables.managed.finding import find_in_table
from jaxembed.tables.managed.key_map import check_map
from jaxembed.tables.managed.on_host import KeyCounts
from jaxembed.tables.rows import by_table, checked_ids, read_rows
from jaxembed.tables.support import check_not_offloaded


class TableSet:
    """Named tables in stacks, and the features that read them."""

    stacks: tuple[Any, ...]
    layout: Layout
    key_map: Any  # a `KeyMap`, or None if no table is managed

    @property
    def specs(self) -> tuple[TableSpec, ...]:
        """The tables, in order."""
        return self.layout.tables

    @property
    def features(self) -> tuple[FeatureSpec, ...]:
        """The inputs, in the order of the pooled output."""
        return self.layout.features

    @property
    def output_dim(self) -> int:
        """The width of the pooled output: the sum of the features' dims."""
        return sum(self.layout.positions[feature.table][0].dim for feature in self.features)

    def by_feature(self, pooled: Any, features: Iterable[str] | None = None) -> KeyedArray:
        """Names the columns of a `lookup`'s output, without a copy. Pass the `features` that it was given.

        >>> import jaxembed as je
        >>> tables = je.Tables.from_arrays({"user": jnp.ones((3, 2)), "item": jnp.ones((3, 1))})
        >>> pooled = je.lookup(tables, je.KeyedJagged.from_dict({"user": [0], "item": [[1, 2]]}))
        >>> tables.by_feature(pooled)["item"].tolist()
        [[2.0]]
        """
        known = [feature.name for feature in self.features]
        names = known if features is None else as_keys("features", features)
        dims = [self.layout.positions[self.features[at].table][0].dim for at in find_keys(names, known)]
        return KeyedArray(names, pooled, dims)

    def find(self, table: str, ids: Any) -> jax.Array:
        """Returns the stored row of each of a table's ids, or -1 if it has none.

        For a managed table, `ids` is a vector of raw keys, or under `jit`, the result of `split_keys`. The
        rows are those by which `optim.state_by_table` orders its arrays.
        """
        check_tables(self)
        if meshes.is_sharded(ids):
            return meshes.sharded_like(self.find(table, meshes.gathered(ids)), ids)
        self.layout.position("table", table)
        check_not_offloaded(self.layout, [table], "read their rows with a lookup of loaded ids")
        if (spec := self.layout.whole[table]).ids:
            return find_in_table(self.layout, self.key_map, table, device_words("ids", ids))
        return self._stored_rows(table, checked_ids("ids", ids, spec))

    def read(self, table: str, ids: Any) -> jax.Array:
        """Returns the rows of a table's ids, in float32. `ids` is as in `find`; one with no row gives zeros.

        >>> import jaxembed as je
        >>> tables = je.Tables.create([je.TableSpec("user", 100, 1, ids=je.Managed())], jax.random.key(0))
        >>> tables.assign("user", ["ann", 2**40], [[1], [2]]).read("user", [2**40, "bob"]).tolist()
        [[2.0], [0.0]]
        """
        if meshes.is_sharded(ids):
            return meshes.sharded_like(self.read(table, meshes.gathered(ids)), ids)
        rows, (_, stack, _) = self.find(table, ids), self.layout.positions[table]
        values = decode(read_rows(self.stacks[stack], self.layout.span(stack), table, rows))
        values = jnp.where(rows[:, None] >= 0, values, 0)
        if (spec := self.layout.whole[table]).ids or not is_traced(ids):
            return values
        return jnp.where(is_outside(narrow_ids(ids), spec.rows)[:, None], jnp.nan, values)

    def key_counts(self) -> dict[str, KeyCounts]:
        """Each managed table's `rows`, `occupancy`, `hits`, `misses`, `admissions`, `evictions`, `refusals`.

        Hits and misses count the ids of all training steps. A refusal is counted each time a key gets no row
        for lack of room. The call reads the whole key map, and waits for the device.
        """
        check_tables(self)
        return on_host.key_counts(self.layout, self.key_map) if self.layout.managed else {}

    def _stored_rows(self, table: str, ids: jax.Array) -> jax.Array:
        """Returns the stored rows of the checked ids of a table that is not managed."""
        return ids

    def _new_rows(self, table: str, ids: Any, rows: Any) -> tuple[Span, jax.Array, jax.Array, Any]:
        """Checks the arguments of `assign`.

        Returns the span of the table's stack, the stored rows to write, their values, and the new key map.
        """
        check_not_donated("tables", self)
        spec, stack, _ = self.layout.position("table", table)
        check_not_offloaded(self.layout, [table], "write their rows with TableCache.assign")
        key_map = self.key_map
        if spec.ids:
            check_map(self.layout, key_map)
            key_map, ids = on_host.insert(self.layout, key_map, table, host_keys("ids", ids))
        ids, values = checked_rows(self.layout.whole[table], ids, rows)
        return self.layout.span(stack), self._stored_rows(table, ids), jnp.asarray(values), key_map

    def _with_keys(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Returns each table's array, with a `KeyedRows` in the place of a managed table's."""
        keys = on_host.keys_by_row(self.layout, self.key_map) if self.layout.managed else {}
        return self.layout.in_order(arrays | {x: on_host.keyed_rows(keys[x], arrays[x]) for x in keys})

    def _by_table(self, stacks: Sequence[Any]) -> dict[str, Any]:
        check_not_donated("tables", self)
        each = (by_table(stack, self.layout.span(at)) for at, stack in enumerate(stacks))
        return self.layout.in_order({name: x for arrays in each for name, x in arrays.items()})

    def _entry(self, table: TableSpec) -> views.Entry:
        """Returns the facts that `repr` and the HTML view show for one table."""
        layout = self.layout
        (stored, at, _), whole = layout.positions[table.name], layout.whole[table.name]
        size = stored.rows * _row_bytes(self.stacks[at]) + 4 * whole.rows * (whole in layout.id_map.pruned)
        if whole.ids:
            size += whole.rows * sum(map(_row_bytes, jax.tree.leaves(self.key_map[:-1])))
        remarks = [layout.id_map.remark(stored)] if whole in layout.id_map.tables else []
        remarks += [f"placed as {kind!r}"] if (kind := layout.placements[at].kind) else []
        return views.Entry(
            whole.name, whole.rows, whole.dim, format_of(self.stacks[at]), size, ", ".join(remarks)
        )

    def _location(self) -> str | None:
        """Describes where sharded or offloaded tables are stored. Returns None for other tables."""
        if (sharding := self.layout.placements[0].sharding(self.layout.shapes[0])) is None:
            return self.layout.id_map.summary()
        shapes = zip(self.layout.local_shapes, self.layout.shapes, self.stacks, strict=True)
        each = sum(rows * _row_bytes(stack) * own // dim for (rows, own), (_, dim), stack in shapes)
        return f"{text.size(each)} on each device, in a mesh of {sharding.mesh.size}"

    def _entries(self) -> list[views.Entry]:
        """Returns each table's display entry, or none if `jax.tree.map` left stacks that are not matrices."""
        if all(isinstance(x, PackedRows) or (arrays.is_shaped(x) and len(x.shape) == 2) for x in self.stacks):
            return [self._entry(table) for table in self.specs]
        return []

    def _outline(self) -> str:
        return f"({text.listing([arrays.type_of(x) for x in self.stacks[:4]], len(self.stacks))})"

    def __repr__(self) -> str:
        if entries := self._entries():
            return views.as_text(type(self).__name__, entries, self.features)
        return f"{type(self).__name__}({self._outline()})"

    def _repr_html_(self) -> str:
        if entries := self._entries():
            facts = [self._location(), arrays.absence(*jax.tree.leaves(self))]
            return views.as_html(type(self).__name__, entries, self.features, facts)
        return markup.card(type(self).__name__, [self._outline()])

    def __treescope_repr__(self, path: str | None, _: Any) -> Any:
        entries = self._entries()
        fields = views.fields(entries, self.features) if entries else {"stacks": self._outline()}
        return markup.tree_node(self, fields, path)


def check_tables(tables: Any) -> None:
    if not isinstance(tables, TableSet):
        raise TypeError(
            f"`tables` must be a Tables, but got {type(tables).__name__}; "
            "make one with Tables.create or Tables.from_arrays, or for NNX, pass bags.tables."
        )
    check_not_donated("tables", (tables.stacks, tables.key_map))
    check_map(tables.layout, tables.key_map)
    shapes = tuple(stack.shape for stack in tables.stacks)
    expected = tables.layout.shapes
    if shapes != expected:
        raise ValueError(
            f"`tables` holds arrays of shapes {shapes}, but its specs call for {expected}. "
            "Do not slice or split its leaves; build other tables with Tables.from_arrays."
        )
    for stack in tables.stacks:
        if not isinstance(stack, PackedRows):
            float_dtype("tables", stack.dtype)
        elif not stack.is_whole:
            held = ", ".join(f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(stack))
            raise TypeError(
                f"`tables` holds {held}, which are not {stack.format} rows of {stack.dim}. Do not cast or "
                "slice its leaves, or replace them with those of another format."
            )


def _row_bytes(stack: Any) -> int:
    return (
        stack.row_bytes
        if isinstance(stack, PackedRows)
        else math.prod(stack.shape[1:]) * stack.dtype.itemsize
    )


def as_table(argument: str, data: Any) -> Any:
    if isinstance(data, on_host.KeyedRows):
        raise TypeError(
            f"`{argument}` holds the keys and rows of a managed table. Make the table with Tables.create, "
            "and fill it with tables.assign(name, keys, rows)."
        )
    array = as_array(argument, data)
    if array.ndim != 2:
        raise ValueError(f"`{argument}` must be [rows, dim], but has shape {array.shape}; reshape it.")
    if array.dtype.kind == "c":
        raise TypeError(f"`{argument}` has dtype {array.dtype}; tables hold real numbers.")
    return array if array.dtype in FLOATS else array.astype(np.float32)


def checked_rows(table: TableSpec, ids: Any, rows: Any) -> tuple[jax.Array, Any]:
    """Checks and returns the ids and rows given to an `assign`. Rows on the host stay there."""
    ids, values = checked_ids("ids", ids, table), as_table("rows", rows)
    if values.shape != (len(ids), table.dim):
        raise ValueError(
            f"`rows` has shape {values.shape}; "
            f"pass a row of table {table.name!r} for each id: {(len(ids), table.dim)}."
        )
    return ids, values
