"""Where each table's rows lie when stacks are spread over a mesh."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jaxembed.data.specs import TableSpec
from jaxembed.data.validation import abridge
from jaxembed.sharding.placement import Spread
from jaxembed.sharding.plan import ShardingPlan
from jaxembed.tables.layout import Block, Layout


@dataclasses.dataclass(frozen=True, repr=False)
class ShardedLayout(Layout):
    """Tables share a stack if they also share their placement. `positions` counts one device's rows.

    All devices run one program, so their stacks are equally high: shorter ones end in rows of no table.
    """

    plan: ShardingPlan

    @functools.cached_property
    def spreads(self) -> tuple[Spread, ...]:
        return tuple(Spread(self.plan.mesh, self.plan._homes[tables[0].name][0]) for tables in self.members)

    @functools.cached_property
    def local_shapes(self) -> tuple[tuple[int, int], ...]:
        return tuple(
            (self.local_rows(tables), tables[0].dim // (spread.devices if spread.kind == "column" else 1))
            for tables, spread in zip(self.members, self.spreads, strict=True)
        )

    @functools.cached_property
    def positions(self) -> dict[str, tuple[TableSpec, int, int]]:
        row_counts, positions = collections.Counter[tuple[int, int]](), {}
        for table, stack in zip(self.tables, self.stack_of, strict=True):
            _, owner, block = self.plan._homes[table.name]
            positions[table.name] = (table, stack, row_counts[stack, owner])
            row_counts[stack, owner] += block
        return positions

    @property
    def arrangement(self) -> Any:
        return self.positions, self.plan.mesh, self.plan._homes

    def local_rows(self, tables: Sequence[TableSpec]) -> int:
        row_counts = collections.Counter[int]()
        for table in tables:
            _, owner, block = self.plan._homes[table.name]
            row_counts[owner] += block
        return max(row_counts.values())

    def num_rows(self, tables: Sequence[TableSpec]) -> int:
        spread = self.spreads[self.positions[tables[0].name][1]]
        return self.local_rows(tables) * (spread.devices if spread.is_scattered else 1)

    def blocks(self, tables: Sequence[TableSpec]) -> list[Block]:
        num_rows, first_row, blocks = self.local_rows(tables), self.positions[tables[0].name][2], []
        for table in tables:
            _, owner, block = self.plan._homes[table.name]
            at = self.positions[table.name][2] - first_row
            blocks += [
                Block(table, first, min(block, table.rows - first), device * num_rows + at)
                for device, first in enumerate(range(0, table.rows, block), owner)
            ]
        return blocks

    def __repr__(self) -> str:
        return f"Layout(tables={abridge(table.name for table in self.tables)}, devices={self.plan.mesh.size})"


def with_sharding(layout: Layout, plan: Any) -> Layout:
    """`layout`, spread as a user's `sharding` says."""
    if plan is None:
        return layout
    if not isinstance(plan, ShardingPlan):
        raise TypeError(
            f"`sharding` must be a ShardingPlan, but got {plan!r:.80}; "
            "make one with jaxembed.plan_sharding(specs, mesh, features)."
        )
    for name, ours, planned in (
        ("tables", layout.tables, plan._tables),
        ("features", layout.features, plan._features),
    ):
        if odd := set(ours) ^ set(planned):
            raise ValueError(
                f"`sharding` was planned for other {name}: only one side has {min(odd, key=repr)}. "
                "Give plan_sharding the same specs and features."
            )
    stacks: dict[Any, int] = {}
    kinds = zip(layout.stack_of, (plan._homes[table.name][0] for table in layout.tables), strict=True)
    stack_of = tuple(stacks.setdefault(kind, len(stacks)) for kind in kinds)
    return ShardedLayout(layout.tables, layout.features, stack_of, plan)
