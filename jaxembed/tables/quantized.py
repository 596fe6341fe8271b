"""Tables for serving: quantized, and perhaps pruned."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.arithmetic.limits import NAN_WORD
from jaxembed.backends.formats import PackedRows, format_of
from jaxembed.data import faults, validation
from jaxembed.data.display.tables import Entry
from jaxembed.data.specs import FeatureSpec, TableSpec
from jaxembed.ops.quantize import stacks as stacking
from jaxembed.tables import converting, ranges
from jaxembed.tables.base import TableSet
from jaxembed.tables.layout import Layout
from jaxembed.tables.rows import put_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedTables(TableSet):
    """Tables for serving, from `Tables.quantize`. The lookups and the Flax modules take them like `Tables`.

    They are a pytree, and cannot be trained. Ids keep their meaning: `specs` has the original heights, and
    a pruned row reads as zeros but counts in its bag's divisor.
    """

    stacks: tuple[Any, ...]
    remapping: Any  # those of the pruned tables in turn, or None
    layout: Layout = dataclasses.field(metadata={"static": True})  # as ids see the tables
    stored: Layout = dataclasses.field(metadata={"static": True})  # as `stacks` holds them
    pruned: tuple[TableSpec, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_fbgemm(
        cls,
        specs: Iterable[TableSpec],
        rows: Mapping[str, Any],
        formats: Any,
        features: Iterable[FeatureSpec] | None = None,
        *,
        remappings: Mapping[str, Any] | None = None,
        row_alignment: int = 1,
    ) -> Self:
        """Tables from the bytes of FBGEMM's `IntNBitTableBatchedEmbeddingBagsCodegen`.

        Args:
          specs: the tables, with their heights before any pruning.
          rows: for each table, uint8 `[rows, bytes]`, as from `split_embedding_weights(False)`.
          formats: one for all tables, or a dict with one for each, as in `Tables.quantize`.
          features: as in `Tables.create`.
          remappings: for each pruned table, the row of each id, or -1.
          row_alignment: of the module. Its default is 1 on a CPU and 16 on a GPU.
        """
        layout = Layout.build(specs, features)
        return cls(*converting.from_fbgemm(layout, rows, formats, remappings, _alignment(row_alignment)))

    def to_fbgemm(self, row_alignment: int = 1) -> dict[str, np.ndarray]:
        """Each table's rows on the host, as `from_fbgemm` takes them. Pruned ones go with `remappings`."""
        validation.check_not_donated("tables", self)
        alignment = _alignment(row_alignment)
        rows: dict[str, np.ndarray] = {}
        for stack, tables in zip(self.stacks, self.stored.members, strict=True):
            width = stacking.row_bytes(format_of(stack), tables[0].dim, alignment)
            edges = list(itertools.accumulate(table.rows for table in tables))
            stack = jax.device_get(stack)
            if format_of(stack) == "fp8" and (lost := stack.codes[:, 0] == NAN_WORD).any():
                table = tables[np.searchsorted(edges, lost.argmax(), side="right")]
                raise ValueError(
                    f"Table {table.name!r} has rows of NaN, which FBGEMM's fp8 would read as numbers. They "
                    "were refused under jit; quantize or assign them outside it to see why."
                )
            parts = np.split(stacking.to_bytes(stack, width), edges[:-1])
            rows |= {table.name: part for table, part in zip(tables, parts, strict=True)}
        return self.layout.in_order(rows)

    def to_arrays(self) -> dict[str, jax.Array]:
        """Each table as lookups see it: in float32, at its original height."""
        validation.check_not_donated("tables", self)
        arrays, remappings = {}, self.remappings
        for name, (table, stack, first) in self.stored.positions.items():
            rows = remappings.get(name, jnp.arange(table.rows))
            stored = jax.tree.map(lambda x, at=first + rows: jnp.asarray(x)[at], self.stacks[stack])
            arrays[name] = jnp.where(rows[:, None] >= 0, stacking.decode(stored), 0)
        return self.layout.in_order(arrays)

    def assign(self, table: str, ids: Any, rows: Any) -> Self:
        """`Tables.assign`, which quantizes `rows`. Pruned ids stay pruned.

        As in `Tables.quantize`, a value that the format cannot hold is an error, and so are rows that would
        leave most of the table too small for it. Under `jit`, such rows decode as NaN.
        """
        ids, values = self._new_rows(table, ids, rows)
        spec, stack, first_row = self.stored.positions[table]
        format = self.formats[table]
        if (start := first_rows(self.pruned).get(table)) is not None:
            ids = jnp.where(ids >= 0, jnp.asarray(self.remapping)[start + ids], -1)
        stacks, sizes = list(self.stacks), jnp.where(ids >= 0, ranges.sizes(values, format), ranges.ZERO)
        others = ranges.estimate(stacks[stack], first_row, spec.rows, ids)
        lost = ranges.check(table, sizes, format, lambda at: (f"`rows[{at}]`", values[at]), others)
        # All that is written then depends on the estimate, so XLA reads that first and copies nothing.
        encoded = stacking.encode(faults.spoil(values, lost), format, None)
        stacks[stack] = jax.tree.map(
            lambda old, new: put_rows(old, first_row, ids, new), stacks[stack], encoded
        )
        return dataclasses.replace(self, stacks=tuple(stacks))

    @property
    def formats(self) -> dict[str, str]:
        """The format of each table."""
        return {name: format_of(self.stacks[stack]) for name, (_, stack, _) in self.stored.positions.items()}

    @property
    def remappings(self) -> dict[str, Any]:
        """For each pruned table, the stored row of each id, or -1."""
        starts = first_rows(self.pruned)
        return {
            table.name: self.remapping[starts[table.name] :][: table.rows].copy() for table in self.pruned
        }

    def _entry(self, table: TableSpec) -> Entry:
        stored, at, _ = self.stored.positions[table.name]
        stack, remark = self.stacks[at], ""
        size = stored.rows * (
            stack.row_bytes if isinstance(stack, PackedRows) else table.dim * stack.dtype.itemsize
        )
        if table in self.pruned:
            size, remark = size + 4 * table.rows, f"pruned to {stored.rows:,} rows"
        return Entry(table.name, table.rows, table.dim, format_of(stack), size, remark)


def first_rows(tables: Iterable[TableSpec]) -> dict[str, int]:
    """Where each table starts in an array that has an entry for each row of each."""
    starts, total = {}, 0
    for table in tables:
        starts[table.name], total = total, total + table.rows
    return starts


def _alignment(row_alignment: Any) -> int:
    if (alignment := validation.whole_number("row_alignment", row_alignment, 1)) > 4096:
        raise ValueError(
            f"`row_alignment` is {alignment}, past the limit of 4096 bytes; pass FBGEMM's, as 16."
        )
    return alignment
