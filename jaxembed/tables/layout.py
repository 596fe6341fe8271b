"""Where each table's rows are stored.

Storage has three independent properties. A `Layout` holds two: its router says which device has a row, and
its id map says which row an id has. The third, the format of the rows, is the type of each stack.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from jaxembed.data.specs import FeatureSpec, TableSpec, checked_specs
from jaxembed.data.validation import abridge
from jaxembed.tables.id_maps import IdMap
from jaxembed.tables.placement import Placement
from jaxembed.tables.routing import Router

MAX_ROWS = 2**31 - 2  # rows are numbered in int32 across all tables, with one number spare for "no row"


class Block(NamedTuple):
    """Some rows of a table, from its row `first`, which an array holds from its row `at`."""

    table: TableSpec
    first: int
    rows: int
    at: int


@dataclasses.dataclass(frozen=True, repr=False)
class Layout:
    """Tables of one dim, format and placement share an array, called a stack, in the order given.

    All devices of a mesh run one program, so their shards are equally long. Shorter ones end in unused rows.
    """

    tables: tuple[
        TableSpec, ...
    ]  # with the rows that are stored, which an id map may make fewer than the ids
    features: tuple[FeatureSpec, ...]
    stack_of: tuple[int, ...]  # for each table
    router: Router = dataclasses.field(default_factory=Router)
    id_map: IdMap = dataclasses.field(default_factory=IdMap)

    @classmethod
    def build(
        cls,
        tables: Iterable[TableSpec],
        features: Iterable[FeatureSpec] | None,
        formats: Sequence[Any] | None = None,
    ) -> Self:
        """Checks the specs and stacks the tables on one device. Tables of other `formats` are kept apart."""
        tables, features = checked_specs(tables, features)
        if (rows := sum(table.rows for table in tables)) > MAX_ROWS:
            raise ValueError(
                f"The tables have {rows:,} rows in all, past the limit of {MAX_ROWS:,}. "
                "Split them among several Tables, or hash ids into fewer rows."
            )
        return cls(tables, features, _numbered(zip((x.dim for x in tables), formats or [None] * len(tables))))  # noqa: B905

    def with_router(self, router: Router) -> Self:
        kinds = zip(self.stack_of, (router.shards(table).placement for table in self.tables), strict=True)
        return dataclasses.replace(self, stack_of=_numbered(kinds), router=router)

    def with_sharding(self, plan: Any) -> Self:
        """This layout, sharded as a user's argument `sharding` says."""
        if plan is None:
            return self
        if not isinstance(getattr(plan, "router", None), Router):
            raise TypeError(
                f"`sharding` must be a ShardingPlan, but got {plan!r:.80}; "
                "make one with jaxembed.plan_sharding(specs, mesh, features)."
            )
        plan.router.check_planned_for(self)
        return self.with_router(plan.router)

    @functools.cached_property
    def whole(self) -> dict[str, TableSpec]:
        """Each table as its ids see it, by name."""
        return {table.name: table for table in (*self.tables, *self.id_map.tables)}

    @functools.cached_property
    def members(self) -> tuple[tuple[TableSpec, ...], ...]:
        """The tables of each stack."""
        members = collections.defaultdict(list)
        for table, stack in zip(self.tables, self.stack_of, strict=True):
            members[stack].append(table)
        return tuple(map(tuple, members.values()))

    @functools.cached_property
    def placements(self) -> tuple[Placement, ...]:
        """The placement of each stack."""
        return tuple(self.router.shards(tables[0]).placement for tables in self.members)

    @functools.cached_property
    def sharding_groups(self) -> dict[Placement, tuple[int, ...]]:
        """The stacks of each placement. One request to a device reads those of one group."""
        return {x: tuple(at for at, y in enumerate(self.placements) if x == y) for x in self.placements}

    @functools.cached_property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """The shape of each stack."""
        return tuple((x.rows, x.dim) for x in map(self.span, range(len(self.members))))

    @functools.cached_property
    def local_shapes(self) -> tuple[tuple[int, int], ...]:
        """The shape of one device's shard of each stack."""
        pairs = zip(self.shapes, self.placements, strict=True)
        return tuple((rows // x.row_shards, dim // x.column_shards) for (rows, dim), x in pairs)

    @functools.cached_property
    def positions(self) -> dict[str, tuple[TableSpec, int, int]]:
        """For each table's name: its spec, its stack, and its first row in a device's shard of that."""
        used, positions = collections.Counter[tuple[int, int]](), {}
        for table, stack in zip(self.tables, self.stack_of, strict=True):
            _, device, rows = self.router.shards(table)
            positions[table.name] = (table, stack, used[stack, device])
            used[stack, device] += rows + self.id_map.spare_rows(table)
        return positions

    @functools.cached_property
    def arrangement(self) -> Any:
        """Equal for layouts whose arrays can stand in for each other."""
        return self.positions, {table.name: self.router.shards(table) for table in self.tables}

    def span(self, stack: int, owner: str = "") -> "Span":
        return Span(owner, self, self.members[stack])

    def position(self, argument: str, name: Any) -> tuple[TableSpec, int, int]:
        """`positions[name]`, for a name that a user gave."""
        if not isinstance(name, str) or name not in self.positions:
            raise ValueError(f"`{argument}` names {name!r}, but the tables are {abridge(self.positions)}.")
        return self.positions[name]

    def in_order[T](self, by_name: Mapping[str, T]) -> dict[str, T]:
        """An entry for each table. JAX would sort a plain dict, and so reorder tables made from it."""
        return collections.OrderedDict((table.name, by_name[table.name]) for table in self.tables)

    def __repr__(self) -> str:
        return f"Layout(tables={abridge(table.name for table in self.tables)})"


@dataclasses.dataclass(frozen=True, repr=False)
class Span:
    """Adjacent tables of one stack. An array *covers* a span if it has an entry for each of these rows."""

    owner: str  # the path of their `Tables` in the parameters
    layout: Layout
    tables: tuple[TableSpec, ...]

    @property
    def stack(self) -> int:
        return self.layout.positions[self.tables[0].name][1]

    @property
    def first_row(self) -> int:
        return self.layout.positions[self.tables[0].name][2]

    @property
    def placement(self) -> Placement:
        return self.layout.placements[self.stack]

    @property
    def is_offloaded(self) -> bool:
        return self.tables[0].name in self.layout.id_map.offloaded

    @property
    def dim(self) -> int:
        return self.tables[0].dim

    @property
    def rows(self) -> int:
        """The length of an array that covers the span."""
        return self.local_rows * self.placement.row_shards

    @functools.cached_property
    def local_rows(self) -> int:
        """The length of one device's shard of that array."""
        layout = self.layout
        ends = (
            layout.positions[x.name][2] + layout.router.shards(x).rows_each + layout.id_map.spare_rows(x)
            for x in self.tables
        )
        return max(ends) - self.first_row

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """Where the tables lie in an array that covers the span. On one device, each is one block."""
        blocks = []
        for table in self.tables:
            _, first_device, each = self.layout.router.shards(table)
            at = self.layout.positions[table.name][2] - self.first_row
            blocks += [
                Block(table, first, min(each, table.rows - first), device * self.local_rows + at)
                for device, first in enumerate(range(0, table.rows, each), first_device)
            ]
        return blocks

    def blocks_within(self, start: int, stop: int) -> Iterator[tuple[TableSpec, slice, slice]]:
        """What lies in these rows of such an array: a table, its rows, and where they are, from `start`."""
        for table, first, count, at in self.blocks:
            if (low := max(at, start)) < (high := min(at + count, stop)):
                yield table, slice(first + low - at, first + high - at), slice(low - start, high - start)

    def address(self, name: str, rows: Any) -> tuple[Any, Any]:
        """The device of each of a table's `rows`, and its row in that device's shard. -1 stays -1."""
        table, _, first_row = self.layout.positions[name]
        _, first_device, each = self.layout.router.shards(table)
        where: Any = np.where if isinstance(rows, np.ndarray) else jnp.where
        return first_device + rows // each, where(rows < 0, -1, rows % each + first_row - self.first_row)

    def __repr__(self) -> str:
        return f"Span({abridge(table.name for table in self.tables)})"


def _numbered(kinds: Iterable[Any]) -> tuple[int, ...]:
    """A number for each, which is equal for equal kinds, and counts up in the order of first appearance."""
    numbers: dict[Any, int] = {}
    return tuple(numbers.setdefault(kind, len(numbers)) for kind in kinds)
