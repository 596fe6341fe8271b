"""`ShardingPlan`, the result of `plan_sharding`."""

import dataclasses
from typing import Any

import humanize
import jax

from jaxembed.data.display import text
from jaxembed.data.packing import Capacity
from jaxembed.data.specs import TableSpec
from jaxembed.sharding import batches
from jaxembed.sharding.router import MeshRouter

_SHOWN = 30  # the repr lists this many tables, largest first


@dataclasses.dataclass(frozen=True, repr=False)
class ShardingPlan:
    """Where tables go on a mesh. Make one with `plan_sharding`, and print it to see it.

    Attributes:
      mesh: the devices.
      bytes_per_device: the size of each device's tables and optimizer state, padding included.
    """

    mesh: jax.sharding.Mesh
    bytes_per_device: int = dataclasses.field(compare=False)
    router: MeshRouter

    @property
    def placements(self) -> dict[str, str]:
        """Each table's placement, by name: "table", "row", "column" or "replicated"."""
        decided = self.router.distribution
        return {table.name: kind for table, kind in zip(decided.tables, decided.kinds, strict=True)}

    def split(self, batch: Any, capacity: Capacity = "bucket") -> Any:
        """Splits a host batch across the devices, so that each gets only its own samples.

        With several processes, each passes the samples of its own devices.

        Args:
          batch: a pytree. Arrays are split along their first axis. Each `KeyedJagged` or `Jagged`
            becomes one whose `values` and `offsets` have a first axis of devices, which lookups accept. A
            `KeyedJagged` with `batch_sizes` must have a rank for each device.
          capacity: the size of each device's buffer of ids, as in `Jagged.from_lists`. With several
            processes, all must pass the same int. If it is not an int, the ids are also counted by owner, so
            that lookups can size their exchange and sort buffers to fit.
        """
        return batches.split(self.router.distribution, batch, capacity)

    def __repr__(self) -> str:
        def where(table: TableSpec) -> str:
            placement, owner, rows_each = self.router.shards(table)
            return {
                "table": f"table, on device {owner}",
                "row": f"row, up to {rows_each:,} on each",
                "column": f"column, {table.dim // self.mesh.size} on each",
                "replicated": "replicated",
            }[str(placement.kind)]

        largest = sorted(self.router.distribution.tables, key=lambda table: -table.rows * table.dim)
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
