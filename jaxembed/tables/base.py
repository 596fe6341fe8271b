"""The base class of `Tables` and `QuantizedTables`, and the argument checks that both use."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.formats import PackedRows, format_of
from jaxembed.data.display import arrays, markup, text
from jaxembed.data.display import tables as views
from jaxembed.data.keyed_array import KeyedArray
from jaxembed.data.packing import as_array
from jaxembed.data.specs import FeatureSpec, TableSpec
from jaxembed.data.validation import FLOATS, as_keys, check_not_donated, find_keys, float_dtype
from jaxembed.tables.layout import Layout, Span
from jaxembed.tables.rows import by_table, checked_ids
from jaxembed.tables.support import check_not_offloaded


class TableSet:
    """Named tables in stacks, and the features that read them."""

    stacks: tuple[Any, ...]
    layout: Layout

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

    def _new_rows(self, table: str, ids: Any, rows: Any) -> tuple[Span, jax.Array, jax.Array]:
        """Checks the arguments of `assign`, and returns the span of the table's stack, ids and rows."""
        check_not_donated("tables", self)
        _, stack, _ = self.layout.position("table", table)
        check_not_offloaded(self.layout, [table], "write their rows with TableCache.assign")
        ids, values = checked_rows(self.layout.whole[table], ids, rows)
        return self.layout.span(stack), ids, jnp.asarray(values)

    def _by_table(self, stacks: Sequence[Any]) -> dict[str, Any]:
        check_not_donated("tables", self)
        each = (by_table(stack, self.layout.span(at)) for at, stack in enumerate(stacks))
        return self.layout.in_order({name: x for arrays in each for name, x in arrays.items()})

    def _entry(self, table: TableSpec) -> views.Entry:
        """Returns the facts that `repr` and the HTML view show for one table."""
        layout = self.layout
        (stored, at, _), whole = layout.positions[table.name], layout.whole[table.name]
        size = stored.rows * _row_bytes(self.stacks[at]) + 4 * whole.rows * (whole in layout.id_map.pruned)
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
    check_not_donated("tables", tables.stacks)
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
    return stack.row_bytes if isinstance(stack, PackedRows) else stack.shape[1] * stack.dtype.itemsize


def as_table(argument: str, data: Any) -> Any:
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
