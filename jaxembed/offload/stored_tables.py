"""Reads and writes a cache's store by table name, in blocks of rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxembed.data.validation import abridge
from jaxembed.offload.cache_groups import CacheGroup, as_stack
from jaxembed.offload.slot_maps import Geometry
from jaxembed.offload.transfers import Mover
from jaxembed.ops.quantize import stacks as stacking
from jaxembed.tables.layout import Layout

_BLOCK_BYTES = 2**26  # how much of a whole table is read or written at a time


class StoredTables:
    """The offloaded tables as the store holds them. Reading is refused while the cache has newer rows."""

    def __init__(
        self, layout: Layout, groups: Sequence[CacheGroup], geometry: Geometry, mover: Mover, quantized: bool
    ) -> None:
        self._layout, self._mover, self._quantized = layout, mover, quantized
        self._groups = {name: group for group in groups for name in group.names}
        self._first_rows = {name: int(geometry.first_rows[at]) for at, name in enumerate(self._groups)}
        self.is_flushed = True

    def group_of(self, table: Any, argument: str = "table") -> CacheGroup:
        for name, group in self._groups.items():  # the user's `table` may not be hashable
            if name == table:
                return group
        raise ValueError(
            f"`{argument}` names {table!r}, but the offloaded tables are {abridge(self._groups)}."
        )

    def first_row(self, table: str) -> int:
        return self._first_rows[table]

    def blocks(self, table: str) -> list[slice]:
        whole = self._layout.whole[table]
        return blocks_of(whole.rows, max(self._groups[table].row_bytes, 4 * whole.dim * self._quantized))

    def read(self, table: str, block: slice) -> dict[str | None, np.ndarray]:
        """Returns a block of a table's rows, by field."""
        group = self._groups[table]
        values = self._mover.read(group, self._rows(table, block))
        if not self.is_flushed:
            raise RuntimeError(
                "Another thread loaded a batch while this TableCache was being saved, which would mix rows "
                "of different steps. Save between steps, from the thread that trains."
            )
        return dict(zip((x.field for x in group.columns), values, strict=True))

    def read_weights(self, table: str, block: slice) -> np.ndarray:
        stack = as_stack(self._groups[table].columns, list(self.read(table, block).values()))
        return np.asarray(stacking.decode(stack) if self._quantized else stack)

    def write(self, table: str, block: slice, columns: list[np.ndarray]) -> None:
        self._mover.write(self._rows(table, block), columns)

    def fill(self, table: str, sources: Mapping[str | None, Any]) -> None:
        """Overwrites each field of a table that `sources` has, and keeps the others."""
        columns = self._groups[table].columns
        for block in self.blocks(table):
            values = self.read(table, block) if len(sources) < len(columns) else {}
            values |= {field: source[block,] for field, source in sources.items()}
            self.write(table, block, [np.asarray(values[x.field], x.dtype) for x in columns])

    def _rows(self, table: str, block: slice) -> np.ndarray:
        return np.arange(block.start, block.stop) + self._first_rows[table]


def blocks_of(rows: int, row_bytes: int) -> list[slice]:
    step = max(_BLOCK_BYTES // row_bytes, 1)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
