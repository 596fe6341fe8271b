"""Which device holds what, and how much may travel between them."""

import collections
import dataclasses
import functools
import math
from typing import Any

import humanize
import jax

from jaxembed.data.display import text
from jaxembed.data.packing import Capacity
from jaxembed.data.specs import FeatureSpec, TableSpec
from jaxembed.ops.quantize.codec import Codec
from jaxembed.sharding import batches
from jaxembed.sharding.placement import ShardingType

_SHOWN = 30  # tables, largest first


@dataclasses.dataclass(frozen=True, repr=False)
class ShardingPlan:
    """Where tables go on a mesh. Make one with `plan_sharding`, and print it to see it.

    Attributes:
      mesh: the devices.
      bytes_per_device: what each holds of the tables and their optimizer state, padding included.
    """

    mesh: jax.sharding.Mesh
    bytes_per_device: int = dataclasses.field(compare=False)
    _tables: tuple[TableSpec, ...]
    _features: tuple[FeatureSpec, ...]
    _kinds: tuple[ShardingType, ...]
    _owners: tuple[int, ...]  # the device of a table that is placed whole; else 0
    _allowances: tuple[float, ...] | None  # for each feature, the ids per sample to make room for
    _codecs: tuple[Codec, Codec] | None

    @property
    def placements(self) -> dict[str, str]:
        """For each table's name: "table", "row", "column" or "replicated"."""
        return {table.name: kind for table, kind in zip(self._tables, self._kinds, strict=True)}

    def split(self, batch: Any, capacity: Capacity = "bucket") -> Any:
        """Deals a batch on the host out to the devices, so that each gets only its own samples.

        With several processes, each passes the samples of its own devices.

        Args:
          batch: a pytree. Arrays are split along their first axis. Each `KeyedJagged` or `Jagged`
            becomes one whose `values` and `offsets` have a first axis of devices, which lookups accept.
          capacity: of each device's ids, as in `Jagged.from_lists`. Several processes must agree on an int.
        """
        return batches.split(self.mesh, batch, capacity, functools.partial(batches.check_room, self))

    @functools.cached_property
    def _homes(self) -> dict[str, tuple[ShardingType, int, int]]:
        """For each table: its kind, and `first` and `block` such that `first + row // block` is a device."""
        return {
            table.name: (kind, owner, -(-table.rows // self.mesh.size) if kind == "row" else table.rows)
            for table, kind, owner in zip(self._tables, self._kinds, self._owners, strict=True)
        }

    def _room(self, kind: ShardingType, samples: int) -> float:
        """How many ids of so many samples one device takes, for the tables of one placement."""
        if self._allowances is None:
            return math.inf
        loads: dict[int, float] = collections.defaultdict(float)
        for feature, allowance in zip(self._features, self._allowances, strict=True):
            its_kind, owner, block = self._homes[feature.table]
            if its_kind == kind:
                loads[owner] += allowance * block / self._row_counts[feature.table]
        return max(math.ceil(samples * max(loads.values(), default=0)), 1)

    @functools.cached_property
    def _row_counts(self) -> dict[str, int]:
        return {table.name: table.rows for table in self._tables}

    def __repr__(self) -> str:
        def where(table: TableSpec) -> str:
            kind, owner, block = self._homes[table.name]
            return {
                "table": f"table, on device {owner}",
                "row": f"row, up to {block:,} on each",
                "column": f"column, {table.dim // self.mesh.size} on each",
                "replicated": "replicated",
            }[kind]

        largest = sorted(self._tables, key=lambda table: -table.rows * table.dim)
        rows = [
            (repr(table.name), f"{table.rows:,} x {table.dim}", where(table)) for table in largest[:_SHOWN]
        ]
        cells = [dict(zip(("name", "shape", "placement"), row, strict=True)) for row in rows]
        lines = [f"  {line}" for line in text.table(cells, headings=False).splitlines()]
        if len(largest) > _SHOWN:
            lines.append(f"  ... {len(largest) - _SHOWN} more tables")
        size = humanize.naturalsize(self.bytes_per_device, binary=True)
        devices = "one device" if self.mesh.size == 1 else f"each of {self.mesh.size} devices"
        return "\n".join([f"ShardingPlan({size} on {devices}:", *lines, ")"])
