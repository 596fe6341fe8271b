"""What trainable and quantized tables have in common."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.formats import PackedRows
from jaxembed.keyed_array import KeyedArray
from jaxembed.packing import FLOATS, as_array, as_keys, find_keys
from jaxembed.tables.rows import checked_ids
from jaxembed.tables.specs import FeatureSpec, Layout, TableSpec

_SHOWN = 20  # tables in a repr


class TableSet:
    """Named tables in stacks, and the features that read them."""

    stacks: tuple[Any, ...]
    layout: Layout

    @property
    def specs(self) -> tuple[TableSpec, ...]:
        return self.layout.tables

    @property
    def features(self) -> tuple[FeatureSpec, ...]:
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
        ids, values = checked_rows(self.layout.position("table", table)[0], ids, rows)
        return ids, jnp.asarray(values)

    def _describe(self, table: TableSpec) -> str:
        """A table's type, for the repr."""
        raise NotImplementedError

    def __repr__(self) -> str:
        if not all(isinstance(stack, PackedRows) or hasattr(stack, "dtype") for stack in self.stacks):
            return f"{type(self).__name__}({self.stacks!r})"
        lines = [f"{type(self).__name__}("]
        for table in self.specs[:_SHOWN]:
            readers = [f"{f.name!r} ({f.pooling})" for f in self.features if f.table == table.name]
            lines.append(
                f"  {table.name!r}: {self._describe(table)}, read by {', '.join(readers) or 'no feature'}"
            )
        if len(self.specs) > _SHOWN:
            lines.append(f"  ... {len(self.specs) - _SHOWN} more tables")
        return "\n".join([*lines, ")"])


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
