"""Tables for serving: quantized, and perhaps pruned."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.arithmetic.limits import NAN_WORD
from jaxembed.backends.formats import format_of
from jaxembed.data import validation
from jaxembed.data.specs import FeatureSpec, TableSpec
from jaxembed.ops.quantize import stacks as stacking
from jaxembed.tables import converting, ranges
from jaxembed.tables.base import TableSet
from jaxembed.tables.id_maps import first_rows
from jaxembed.tables.layout import Layout
from jaxembed.tables.rows import read_rows, write_rows
from jaxembed.tables.support import check_not_managed

_NOT_IN_FBGEMM = "FBGEMM's bytes have no keys; move such tables with to_arrays and assign."


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedTables(TableSet):
    """Tables for serving, from `Tables.quantize`. The lookups and the Flax modules take them like `Tables`.

    They are a pytree, and cannot be trained. Ids keep their meaning: `specs` has the original numbers of
    rows, and a pruned row reads as zeros but counts in its bag's divisor.
    """

    stacks: tuple[Any, ...]
    # The `remappings` of all pruned tables, concatenated, or None if no table is pruned.
    remapping: Any
    layout: Layout = jax.tree.static()
    key_map: Any = None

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
          specs: the tables, with their numbers of rows before any pruning.
          rows: for each table, uint8 `[rows, bytes]`, as from `split_embedding_weights(False)`, or the
            `weight` of a quantized TorchRec table. For TorchRec's split layout, the tuple
            `(weight, weight_qscale, weight_qbias)`, in which a float table has None for the last two.
          formats: one for all tables, or a dict with one for each, as in `Tables.quantize`.
          features: as in `Tables.create`.
          remappings: for each pruned table, the row of each id, or -1.
          row_alignment: of the module. FBGEMM's default is 1 on a CPU and 16 on a GPU, and TorchRec's is 16
            on both. The split layout has no padding.
        """
        layout = Layout.build(specs, features)
        check_not_managed(layout, "managed rows alone", _NOT_IN_FBGEMM)
        return cls(
            *converting.from_fbgemm(layout, rows, formats, remappings, checked_alignment(row_alignment))
        )

    def to_fbgemm(self, row_alignment: int = 1) -> dict[str, np.ndarray]:
        """Each table's rows on the host, as `from_fbgemm` takes them. Pruned ones go with `remappings`."""
        validation.check_not_donated("tables", self)
        check_not_managed(self.layout, "managed rows alone", _NOT_IN_FBGEMM)
        alignment, rows = checked_alignment(row_alignment), self._by_table(jax.device_get(self.stacks))
        return self.layout.in_order({name: to_fbgemm_rows(name, x, alignment) for name, x in rows.items()})

    def to_arrays(self) -> dict[str, Any]:
        """Each table as lookups see it: in float32, with a row for each id, or if managed, for each key."""
        arrays = {name: stacking.decode(x) for name, x in self._by_table(self.stacks).items()}
        for name, rows in self.remappings.items():
            arrays[name] = jnp.where(rows[:, None] >= 0, arrays[name][rows], 0)
        return self._with_keys(arrays)

    def assign(self, table: str, ids: Any, rows: Any) -> Self:
        """`Tables.assign`, which quantizes `rows`. Pruned ids stay pruned.

        As in `Tables.quantize`, a value that the format cannot hold is an error, and so are rows that would
        leave most of the table too small for it. Under `jit`, such rows decode as NaN.
        """
        (span, ids, values, key_map), stacks = self._new_rows(table, ids, rows), list(self.stacks)
        read = functools.partial(read_rows, stacks[span.stack], span, table)
        encoded = ranges.encode_checked(
            self.layout.positions[table][0], self.formats[table], read, ids, values
        )
        stacks[span.stack] = write_rows(stacks[span.stack], span, table, ids, encoded)
        return dataclasses.replace(self, stacks=tuple(stacks), key_map=key_map)

    def _stored_rows(self, table: str, ids: jax.Array) -> jax.Array:
        if (start := first_rows(self.layout.id_map.pruned).get(table)) is None:
            return ids
        return jnp.where(ids >= 0, jnp.asarray(self.remapping)[start + ids], -1)

    @property
    def specs(self) -> tuple[TableSpec, ...]:
        """The tables, in order. Pruned ones have their original number of rows."""
        pruned = {table.name: table for table in self.layout.id_map.pruned}
        return tuple(pruned.get(table.name, table) for table in self.layout.tables)

    @property
    def formats(self) -> dict[str, str]:
        """The format of each table."""
        return {name: format_of(self.stacks[stack]) for name, (_, stack, _) in self.layout.positions.items()}

    @property
    def remappings(self) -> dict[str, Any]:
        """For each pruned table, the stored row of each id, or -1."""
        starts = first_rows(pruned := self.layout.id_map.pruned)
        return {table.name: self.remapping[starts[table.name] :][: table.rows].copy() for table in pruned}


def to_fbgemm_rows(name: str, rows: Any, alignment: int = 1) -> np.ndarray:
    """Converts rows of the table `name`, which are on the host, to FBGEMM's bytes."""
    if format_of(rows) == "fp8" and (rows.codes[:, 0] == NAN_WORD).any():
        raise ValueError(
            f"Table {name!r} has rows of NaN, which FBGEMM's fp8 would read as numbers. They were refused "
            "under jit; quantize or assign them outside it to see why."
        )
    return stacking.to_bytes(rows, stacking.row_bytes(format_of(rows), rows.shape[1], alignment))


def checked_alignment(row_alignment: Any) -> int:
    if (alignment := validation.whole_number("row_alignment", row_alignment, 1)) > 4096:
        raise ValueError(
            f"`row_alignment` is {alignment}, past the limit of 4096 bytes; pass FBGEMM's, as 16."
        )
    return alignment
