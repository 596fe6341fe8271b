"""Where each table's rows are stored.

Storage has three independent properties. A `Layout` holds two: its router gives the device of each row, and
its id map gives the row of each id. The third, the format of the rows, is the type of each stack.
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
    """A run of `rows` rows that starts at row `first` of a table, and is stored from row `at` of an array."""

    table: TableSpec
    first: int
    rows: int
    at: int


@dataclasses.dataclass(frozen=True, repr=False)
class Layout:
    """Tables of one dim, format and placement share an array, called a stack, in the order given.

    All devices of a mesh run one program, so their shards are equally long. Shorter ones end in unused rows.
    """

    # These specs count stored rows. With an id map, a table may have fewer stored rows than ids.
    tables: tuple[TableSpec, ...]
    features: tuple[FeatureSpec, ...]
    stack_of: tuple[int, ...]  # the index of each table's stack
    router: Router = dataclasses.field(default_factory=Router)
    id_map: IdMap = dataclasses.field(default_factory=IdMap)

    @classmethod
    def build(
        cls,
        tables: Iterable[TableSpec],
        features: Iterable[FeatureSpec] | None,
        formats: Sequence[Any] | None = None,
    ) -> Self:
        """Checks the specs and stacks the tables on one device, by dim and by their entry in `formats`."""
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
        """Returns this layout sharded by `plan`, which is the user's `sharding` argument and may be None."""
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
        """Each table's spec with a row for every id, that is, before pruning or caching, by name."""
        return {table.name: table for table in (*self.tables, *self.id_map.tables)}

    @functools.cached_property
    def managed(self) -> tuple[TableSpec, ...]:
        """The tables whose ids are raw keys."""
        return tuple(table for table in self.tables if table.ids)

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
        """The indices of each placement's stacks. A request to an owner reads only one sharding group."""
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
        """For each table's name: its spec, its stack, and its first row in a device's shard of the stack."""
        used, positions = collections.Counter[tuple[int, int]](), {}
        for table, stack in zip(self.tables, self.stack_of, strict=True):
            _, device, rows = self.router.shards(table)
            positions[table.name] = (table, stack, used[stack, device])
            used[stack, device] += rows + self.id_map.spare_rows(table)
        return positions

    @functools.cached_property
    def arrangement(self) -> Any:
        """A value that is equal for two layouts if their stacks are interchangeable."""
        return self.positions, {table.name: self.router.shards(table) for table in self.tables}

    def span(self, stack: int, owner: str = "") -> "Span":
        return Span(owner, self, self.members[stack])

    def position(self, argument: str, name: Any) -> tuple[TableSpec, int, int]:
        """Returns `positions[name]`, or raises an error that names the user's `argument`."""
        if not isinstance(name, str) or name not in self.positions:
            raise ValueError(f"`{argument}` names {name!r}, but the tables are {abridge(self.positions)}.")
        return self.positions[name]

    def in_order[T](self, by_name: Mapping[str, T]) -> dict[str, T]:
        """Returns `by_name` as an `OrderedDict` in table order, because JAX would sort a plain dict."""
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
        """The length of one device's shard of an array that covers the span."""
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
        """Yields the parts of tables that are stored in rows `start:stop` of an array that covers the span.

        Each part is a table, a slice of its rows, and the matching slice of the array, counted from `start`.
        """
        for table, first, count, at in self.blocks:
            if (low := max(at, start)) < (high := min(at + count, stop)):
                yield table, slice(first + low - at, first + high - at), slice(low - start, high - start)

    def address(self, name: str, rows: Any) -> tuple[Any, Any]:
        """Returns the device of each of a table's `rows`, and its row in that device's shard. -1 stays -1."""
        table, _, first_row = self.layout.positions[name]
        _, first_device, each = self.layout.router.shards(table)
        where: Any = np.where if isinstance(rows, np.ndarray) else jnp.where
        return first_device + rows // each, where(rows < 0, -1, rows % each + first_row - self.first_row)

    def __repr__(self) -> str:
        return f"Span({abridge(table.name for table in self.tables)})"


def _numbered(kinds: Iterable[Any]) -> tuple[int, ...]:
    """Numbers the distinct values in order of first appearance, and returns the number of each item."""
    numbers: dict[Any, int] = {}
    return tuple(numbers.setdefault(kind, len(numbers)) for kind in kinds)
