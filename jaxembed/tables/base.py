"""What trainable and quantized tables have in common."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.formats import PackedRows
from jaxembed.data.display import arrays, markup, text
from jaxembed.data.display import tables as views
from jaxembed.data.keyed_array import KeyedArray
from jaxembed.data.packing import as_array
from jaxembed.data.specs import FeatureSpec, TableSpec
from jaxembed.data.validation import FLOATS, as_keys, check_not_donated, find_keys
from jaxembed.tables.layout import Layout
from jaxembed.tables.rows import checked_ids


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

    def _new_rows(self, table: str, ids: Any, rows: Any) -> tuple[jax.Array, jax.Array]:
        check_not_donated("tables", self)
        ids, values = checked_rows(self.layout.position("table", table)[0], ids, rows)
        return ids, jnp.asarray(values)

    def _entry(self, table: TableSpec) -> views.Entry:
        """What is shown of a table."""
        raise NotImplementedError

    def _whereabouts(self) -> str | None:
        """Where the tables lie, if not on one device."""
        return None

    def _entries(self) -> list[views.Entry]:
        """Empty if `jax.tree.map` has put other things in the place of the stacks."""
        if all(isinstance(stack, PackedRows) or arrays.is_shaped(stack) for stack in self.stacks):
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
            facts = [self._whereabouts(), arrays.absence(*jax.tree.leaves(self))]
            return views.as_html(type(self).__name__, entries, self.features, facts)
        return markup.card(type(self).__name__, [self._outline()])

    def __treescope_repr__(self, path: str | None, _: Any) -> Any:
        entries = self._entries()
        fields = views.fields(entries, self.features) if entries else {"stacks": self._outline()}
        return markup.tree_node(self, fields, path)


def as_table(argument: str, data: Any) -> Any:
    array = as_array(argument, data)
    if array.ndim != 2:
        raise ValueError(f"`{argument}` must be [rows, dim], but has shape {array.shape}; reshape it.")
    if array.dtype.kind == "c":
        raise TypeError(f"`{argument}` has dtype {array.dtype}; tables hold real numbers.")
    return array if array.dtype in FLOATS else array.astype(np.float32)


def checked_rows(table: TableSpec, ids: Any, rows: Any) -> tuple[jax.Array, Any]:
    """The arguments of an `assign`. Rows on the host stay there."""
    ids, values = checked_ids("ids", ids, table), as_table("rows", rows)
    if values.shape != (len(ids), table.dim):
        raise ValueError(
            f"`rows` has shape {values.shape}; "
            f"pass a row of table {table.name!r} for each id: {(len(ids), table.dim)}."
        )
    return ids, values
