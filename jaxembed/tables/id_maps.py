"""Id maps turn a table's ids into its stored rows. Two more are in `cache_slots` and `managed.finding`."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxembed.data.specs import TableSpec

if TYPE_CHECKING:
    from jaxembed.tables.layout import Layout
    from jaxembed.tables.request import Request


@dataclasses.dataclass(frozen=True)
class IdMap:
    """The direct map, in which an id is the number of its row. Other maps override it for some tables."""

    tables: tuple[TableSpec, ...] = ()  # the tables whose ids are mapped, at their full number of rows

    @property
    def pruned(self) -> tuple[TableSpec, ...]:
        return ()

    @property
    def offloaded(self) -> frozenset[str]:
        """The names of the offloaded tables, whose stacks hold only a cache."""
        return frozenset()

    def id_limit(self, table: TableSpec) -> int:
        """Returns the least id that is out of range for `table`."""
        return table.rows

    def spare_rows(self, table: TableSpec) -> int:
        """Returns how many rows the map reserves for its own use after the rows of `table`."""
        return 0

    def stamp(self, layout: "Layout", stacks: Sequence[Any]) -> jax.Array | None:
        """Returns the version of the map that `stacks` match, or None if the map never changes.

        Entries of `stacks` that are None are ignored.
        """
        return None

    def faults(self, layout: "Layout", stacks: Sequence[Any], ids: Any) -> jax.Array | None:
        """Returns the `Fault` flags that keep `ids` from being mapped to rows of `stacks`, or None."""
        return None

    def apply(self, request: "Request", tables: Any, ids: Any, implementation: str | None) -> "Request":
        """Returns `request`, which was made from `ids`, with each id's stored row within its table.

        An id with no stored row gets any number outside the table.
        """
        return request

    def remark(self, stored: TableSpec) -> str:
        """Returns the text that `repr` shows beside a mapped table."""
        raise NotImplementedError

    def summary(self) -> str | None:
        return None


@dataclasses.dataclass(frozen=True)
class Pruning(IdMap):
    """Looks each id up in `QuantizedTables.remapping`. A pruned id reads no row, but counts in a mean."""

    @property
    def pruned(self) -> tuple[TableSpec, ...]:
        return self.tables

    def apply(self, request: "Request", tables: Any, ids: Any, implementation: str | None) -> "Request":
        if (shape := jnp.shape(tables.remapping)) != (wanted := (sum(table.rows for table in self.tables),)):
            raise ValueError(
                f"`tables` has a remapping of shape {shape}, but its pruned tables call for {wanted}. "
                "Do not slice or replace its leaves."
            )
        if request.is_empty:
            return request
        known = first_rows(self.tables)
        starts = tuple(-1 if x is None else known.get(x.table, -1) for x in request.inputs)
        return dataclasses.replace(request, ids=request.bare().run(_remap, [tables.remapping], starts=starts))

    def remark(self, stored: TableSpec) -> str:
        return f"pruned to {stored.rows:,} rows"


def _remap(stored: Sequence[Any], request: "Request", starts: tuple[int, ...]) -> jax.Array:
    if max(starts) < 0:
        return request.ids
    ids, row_counts = request.ids, [feature.rows for feature in request.plan.features]
    start, num_rows = jnp.array([starts, row_counts], jnp.int32)[:, request.feature_of_each_id()]
    rows = jnp.asarray(stored[0]).at[start + ids].get(mode="clip")
    return jnp.where(start < 0, ids, jnp.where((ids >= 0) & (ids < num_rows), rows, -1))


@functools.lru_cache(maxsize=64)
def first_rows(tables: tuple[TableSpec, ...]) -> dict[str, int]:
    """Returns each table's first row, by name, if the tables' rows were concatenated in order."""
    starts = itertools.accumulate((table.rows for table in tables), initial=0)
    return {table.name: start for table, start in zip(tables, starts, strict=False)}
