"""The static description of tables, of the features that read them, and of how they are stacked."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, get_args

from jaxembed.packing import float_dtype, whole_number
from jaxembed.spread import Spread

type Pooling = Literal["sum", "mean", "weighted_mean", "sqrtn"]
type Initializer = Callable[[Any, tuple[int, int], Any], Any]

EXPECTED_INIT = "`init` must be a function of (key, shape, dtype), such as jax.nn.initializers.normal(0.01)"
MAX_ROWS = 2**31 - 2  # rows are numbered in int32 across all tables, with one number spare for "no row"


@dataclasses.dataclass(frozen=True, repr=False)
class TableSpec:
    """A table of `rows` embeddings of size `dim`.

    `init` and `dtype` override, for this table, the arguments of `Tables.create` or `TableCache`. They only
    say how the table is made, so the `specs` of finished tables leave them out.
    """

    name: str
    rows: int
    dim: int
    init: Initializer | None = dataclasses.field(default=None, kw_only=True)
    dtype: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_name("name", self.name, 'TableSpec("item", rows=1000, dim=16)')
        for field in ("rows", "dim"):
            object.__setattr__(
                self, field, whole_number(f"{field} of {self.name!r}", getattr(self, field), 1)
            )
        if self.init is not None:
            check_initializer(self.init)
        if self.dtype is not None:
            object.__setattr__(self, "dtype", float_dtype(f"dtype of {self.name!r}", self.dtype))

    def __repr__(self) -> str:
        fields = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in fields if x is not None)})"


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """An input whose ids name rows of `table`. Several features may share a table.

    `pooling` says what the sum of a bag's weighted rows is divided by: 1 ("sum"), the number of ids
    ("mean"), the sum of the weights ("weighted_mean"), or the root of the sum of their squares
    ("sqrtn"). Without weights, each is 1. A divisor of zero gives zeros.

    `key` is the key of a `KeyedJagged`, and so the column, that the feature reads; by default, its name.
    Features with one key share their ids and weights, as a wide and a deep table do.
    """

    name: str
    table: str
    pooling: Pooling = "sum"
    key: str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for field, value in (("name", self.name), ("table", self.table), ("key", self.input_key)):
            _check_name(field, value, 'FeatureSpec("clicks", table="item")')
        if self.pooling not in (modes := get_args(Pooling.__value__)):
            raise ValueError(f"`pooling` of {self.name!r} must be one of {modes}, but got {self.pooling!r}.")

    @property
    def input_key(self) -> str:
        """The key that it reads: `key`, or else its name."""
        return self.name if self.key is None else self.key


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
        return tuple((self.height(tables), tables[0].dim) for tables in self.members)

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

    def height(self, tables: Sequence[TableSpec]) -> int:
        """Of an array that covers adjacent tables of one stack."""
        return sum(table.rows for table in tables)

    def local_height(self, tables: Sequence[TableSpec]) -> int:
        """Of one device's part of such an array."""
        return self.height(tables)

    def blocks(self, tables: Sequence[TableSpec]) -> list[Block]:
        """Where the tables lie in such an array."""
        starts = itertools.accumulate((table.rows for table in tables), initial=0)
        return [Block(table, 0, table.rows, at) for table, at in zip(tables, starts, strict=False)]

    def span(self, stack: int, owner: str = "") -> "Span":
        return Span(owner, self, self.members[stack])

    @functools.cached_property
    def positions(self) -> dict[str, tuple[TableSpec, int, int]]:
        """For each table's name: its spec, its stack, and its first row there."""
        heights = [0] * len(self.shapes)
        positions = {}
        for table, stack in zip(self.tables, self.stack_of, strict=True):
            positions[table.name] = (table, stack, heights[stack])
            heights[stack] += table.rows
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
        return self.layout.height(self.tables)

    @property
    def local_rows(self) -> int:
        return self.layout.local_height(self.tables)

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


def checked_specs(
    specs: Iterable[TableSpec], features: Iterable[FeatureSpec] | None
) -> tuple[tuple[TableSpec, ...], tuple[FeatureSpec, ...]]:
    """The arguments `specs` and `features`. By default each table has a feature of its own name.

    The specs lose their `init` and `dtype`, so that tables match however they were made.
    """
    tables = tuple(
        x if x.init is None and x.dtype is None else dataclasses.replace(x, init=None, dtype=None)
        for x in _distinct("specs", specs, TableSpec)
    )
    names = dict.fromkeys(table.name for table in tables)
    features = [FeatureSpec(name, name) for name in names] if features is None else features
    features = _distinct("features", features, FeatureSpec)
    for feature in features:
        if feature.table not in names:
            raise ValueError(
                f"Feature {feature.name!r} reads table {feature.table!r}, but the tables are "
                f"{abridge(names)}; name one of those, or add a TableSpec."
            )
    return tables, features


def with_dtypes(specs: Iterable[TableSpec], dtype: Any) -> tuple[TableSpec, ...]:
    """The argument `specs`, with the argument `dtype` in those that have none of their own."""
    dtype, tables = float_dtype("dtype", dtype), _distinct("specs", specs, TableSpec)
    return tuple(dataclasses.replace(x, dtype=dtype) if x.dtype is None else x for x in tables)


def check_initializer(init: Any) -> None:
    if not callable(init):
        raise TypeError(
            f"{EXPECTED_INIT}, but got {init!r:.80}. For existing weights, use Tables.from_arrays."
        )


def abridge(names: Iterable[str], most: int = 12) -> str:
    """A list of names short enough for an error message."""
    names = list(names)
    return str(names) if len(names) <= most else f"{names[:most]} and {len(names) - most} more"


def names_of(argument: str, names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"`{argument}` must be a list of names, but got {names!r}; pass [{names!r}].")
    return tuple(names)


def _check_name(argument: str, value: Any, example: str) -> None:
    if not isinstance(value, str):
        raise TypeError(f"`{argument}` must be a name, as a string, but got {value!r}; write {example}.")


def _distinct[T: (TableSpec, FeatureSpec)](argument: str, specs: Iterable[T], kind: type[T]) -> tuple[T, ...]:
    found = tuple(specs) if isinstance(specs, Iterable) else ()
    if not found or not all(isinstance(spec, kind) for spec in found):
        raise TypeError(
            f"`{argument}` must be a list of one or more {kind.__name__}, but got {specs!r:.120}."
        )
    name, count = collections.Counter(spec.name for spec in found).most_common(1)[0]
    if count > 1:
        raise ValueError(f"`{argument}` has the name {name!r} {count} times; give each its own name.")
    return found
