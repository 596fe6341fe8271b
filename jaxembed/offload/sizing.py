"""Decides how many slots each offloaded table gets."""

import bisect
import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from jaxembed.data.specs import TableSpec
from jaxembed.data.validation import abridge, whole_number
from jaxembed.offload.slot_maps import bookkeeping_bytes


@dataclasses.dataclass(frozen=True)
class Budget:
    """A cache's size. With one `fraction` or `memory`, tables get equally many slots, up to their rows."""

    tables: Sequence[TableSpec]
    row_bytes: Sequence[int]  # including optimizer state
    stamp_bytes: int  # the size of the rows that are reserved for stamps
    policy: str
    fraction: Any
    memory: Any

    def slots(self) -> dict[str, int]:
        if (self.fraction is None) == (self.memory is None):
            raise TypeError(
                "Size the cache with one of `fraction` and `memory`, such as fraction=0.2, but got "
                f"fraction={self.fraction!r:.60} and memory={self.memory!r}."
            )
        if isinstance(self.fraction, Mapping):
            names = [table.name for table in self.tables]
            if set(names) != set(self.fraction):
                raise ValueError(
                    f"`fraction` names {abridge(self.fraction)}, but the offloaded tables are "
                    f"{abridge(names)}. Give each a fraction, or make it `resident`."
                )
            return {
                x.name: _slots_for_fraction(f"fraction[{x.name!r}]", self.fraction[x.name], x.rows)
                for x in self.tables
            }
        levels = range(1, max(table.rows for table in self.tables) + 1)
        if self.memory is None:
            level = bisect.bisect(
                levels, _slots_for_fraction("fraction", self.fraction, self._rows), key=self._slots
            )
        elif not (level := bisect.bisect(levels, whole_number("memory", self.memory, 1), key=self._bytes)):
            raise ValueError(
                f"`memory` is {self.memory:,} bytes, but the bookkeeping and one slot for each table take "
                f"{self._bytes(1):,}. Allow more."
            )
        return {table.name: min(table.rows, max(level, 1)) for table in self.tables}

    def too_small(self, slots: Mapping[str, int], needed: Mapping[str, int]) -> ValueError:
        """Returns the error for a batch whose distinct rows per table, `needed`, do not fit in `slots`."""
        short = [table for table in self.tables if needed[table.name] > slots[table.name]]
        worst = max(short, key=lambda table: needed[table.name])
        level = needed[worst.name]
        if self.memory is not None:
            hint = f"memory={self._bytes(level):_}"
        elif isinstance(self.fraction, Mapping):
            hint = f"`fraction` { ({x.name: _rounded_up(needed[x.name] / x.rows) for x in short}) }"
        else:
            hint = f"fraction={_rounded_up(self._slots(level) / self._rows)}"
        return ValueError(
            f"`batch` has {level:,} distinct rows of table {worst.name!r}, whose cache holds "
            f"{slots[worst.name]:,}. Use smaller batches, or a cache with {hint} or more."
        )

    @property
    def _rows(self) -> int:
        return sum(table.rows for table in self.tables)

    def _slots(self, level: int) -> int:
        return sum(min(table.rows, level) for table in self.tables)

    def _bytes(self, level: int) -> int:
        held = sum(min(x.rows, level) * size for x, size in zip(self.tables, self.row_bytes, strict=True))
        return held + self.stamp_bytes + bookkeeping_bytes(self._rows, self._slots(level), self.policy)


def _slots_for_fraction(argument: str, fraction: Any, rows: int) -> int:
    if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real) or not 0 < float(fraction) <= 1:
        raise ValueError(
            f"`{argument}` must be a number above 0 and up to 1, such as 0.2, but got {fraction!r}."
        )
    return max(round(float(fraction) * rows), 1)


def _rounded_up(fraction: float) -> float:
    """Rounds up to three significant digits."""
    digits = 2 - math.floor(math.log10(fraction))
    return math.ceil(fraction * 10**digits) / 10**digits
