"""Where each table's rows are stored."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from jaxembed.data.specs import FeatureSpec, TableSpec, checked_specs
from jaxembed.data.validation import abridge
from jaxembed.sharding.placement import Spread

MAX_ROWS = 2**31 - 2  # rows are numbered in int32 across all tables, with one number spare for "no row"


class Block(NamedTuple):
    """Some rows of a table, from its row `first`, which an array holds from its row `at`."""

    table: TableSpec
    first: int
    rows: int
    at: int


@dataclasses.dataclass(frozen=True, repr=False)
class Layout:
    """Where each table lies. Tables of one dim and dtype are stacked in one array, in the order given."""

    tables: tuple[TableSpec, ...]
    features: tuple[FeatureSpec, ...]
    stack_of: tuple[int, ...]  # for each table

    @classmethod
    def build(
        cls,
        tables: Iterable[TableSpec],
        features: Iterable[FeatureSpec] | None,
        dtypes: Sequence[Any] | None = None,
    ) -> Self:
        """Checks the specs and stacks the tables. `dtypes` is needed only where they differ."""
        tables, features = checked_specs(tables, features)
        if (rows := sum(table.rows for table in tables)) > MAX_ROWS:
            raise ValueError(
                f"The tables have {rows:,} rows in all, past the limit of {MAX_ROWS:,}. "
                "Split them among several Tables, or hash ids into fewer rows."
            )
        stacks: dict[Any, int] = {}
        kinds = zip((table.dim for table in tables), dtypes or [None] * len(tables), strict=True)
        return cls(tables, features, tuple(stacks.setdefault(kind, len(stacks)) for kind in kinds))

    @functools.cached_property
    def members(self) -> tuple[tuple[TableSpec, ...], ...]:
        """The tables of each stack."""
        pairs = list(zip(self.tables, self.stack_of, strict=True))
        return tuple(tuple(t for t, s in pairs if s == stack) for stack in range(max(self.stack_of) + 1))

    @functools.cached_property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """The shape of each stack."""
        return tuple((self.num_rows(tables), tables[0].dim) for tables in self.members)

    @functools.cached_property
    def local_shapes(self) -> tuple[tuple[int, int], ...]:
        """What one device holds of each stack."""
        return self.shapes

    @functools.cached_property
    def spreads(self) -> tuple[Spread | None, ...]:
        """How each stack is spread over a mesh."""
        return (None,) * len(self.members)

    @functools.cached_property
    def banks(self) -> dict[Spread | None, tuple[int, ...]]:
        """The stacks that are spread alike. One request reads those of one bank."""
        return {x: tuple(at for at, y in enumerate(self.spreads) if x == y) for x in self.spreads}

    @property
    def arrangement(self) -> Any:
        """Equal for layouts whose arrays can stand in for each other."""
        return self.positions

    def num_rows(self, tables: Sequence[TableSpec]) -> int:
        """Of an array that covers adjacent tables of one stack."""
        return sum(table.rows for table in tables)

    def local_rows(self, tables: Sequence[TableSpec]) -> int:
        """Of one device's part of such an array."""
        return self.num_rows(tables)

    def blocks(self, tables: Sequence[TableSpec]) -> list[Block]:
        """Where the tables lie in such an array."""
        starts = itertools.accumulate((table.rows for table in tables), initial=0)
        return [Block(table, 0, table.rows, at) for table, at in zip(tables, starts, strict=False)]

    def span(self, stack: int, owner: str = "") -> "Span":
        return Span(owner, self, self.members[stack])

    @functools.cached_property
    def positions(self) -> dict[str, tuple[TableSpec, int, int]]:
        """For each table's name: its spec, its stack, and its first row there."""
        row_counts = [0] * len(self.shapes)
        positions = {}
        for table, stack in zip(self.tables, self.stack_of, strict=True):
            positions[table.name] = (table, stack, row_counts[stack])
            row_counts[stack] += table.rows
        return positions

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
    """Adjacent tables of one stack."""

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
    def rows(self) -> int:
        return self.layout.num_rows(self.tables)

    @property
    def local_rows(self) -> int:
        return self.layout.local_rows(self.tables)

    @property
    def spread(self) -> Spread | None:
        return self.layout.spreads[self.stack]

    @property
    def dim(self) -> int:
        return self.tables[0].dim

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """Where the tables lie in an array that covers the span. On one device, each is one block."""
        return self.layout.blocks(self.tables)

    def __repr__(self) -> str:
        return f"Span({abridge(table.name for table in self.tables)})"
