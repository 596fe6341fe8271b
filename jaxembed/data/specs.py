"""How a user describes tables, and the features that read them."""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

from jaxembed.data.validation import abridge, float_dtype, one_of, whole_number

type Pooling = Literal["sum", "mean", "weighted_mean", "sqrtn", "max"]
type Initializer = Callable[[Any, tuple[int, int], Any], Any]

EXPECTED_INIT = "`init` must be a function of (key, shape, dtype), such as jax.nn.initializers.normal(0.01)"


@dataclasses.dataclass(frozen=True)
class Managed:
    """Makes a table's ids raw 64-bit keys, each of which gets a row of its own when it is first trained.

    Args:
      evict: which key gives up its row when there is no free one: the least recently used ("lru"), the least
        often used ("lfu"), or with None, no key, so that new keys are refused.
      ttl: a key expires once this many steps in a row have not trained it. By default, keys never expire.
      admit_after: a key gets its row when it has come this many times, which may be up to 255.
    """

    evict: Literal["lru", "lfu"] | None = "lru"
    ttl: int | None = None
    admit_after: int = 1

    def __post_init__(self) -> None:
        one_of("evict", self.evict, ("lru", "lfu", None))
        limits = {"admit_after": 255} | ({} if self.ttl is None else {"ttl": 2**31 - 1})
        for field, limit in limits.items():
            if (value := whole_number(field, getattr(self, field), 1)) > limit:
                raise ValueError(f"`{field}` is {value:,}, past the limit of {limit:,}; pass a smaller one.")
            object.__setattr__(self, field, value)


@dataclasses.dataclass(frozen=True, repr=False)
class TableSpec:
    """A table of `rows` embeddings of size `dim`.

    An id is the number of a row, unless `ids` is a `Managed`. Then it is any 64-bit key, and the table holds
    up to `rows` keys.

    `init` and `dtype` override, for this table, the arguments of `Tables.create` or `TableCache`. They only
    say how the table is made, so the `specs` of finished tables leave them out.
    """

    name: str
    rows: int
    dim: int
    ids: Managed | None = dataclasses.field(default=None, kw_only=True)
    init: Initializer | None = dataclasses.field(default=None, kw_only=True)
    dtype: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_name("name", self.name, 'TableSpec("item", rows=1000, dim=16)')
        for field in ("rows", "dim"):
            object.__setattr__(
                self, field, whole_number(f"{field} of {self.name!r}", getattr(self, field), 1)
            )
        if not isinstance(self.ids, Managed | None):
            raise TypeError(
                f"`ids` of {self.name!r} must be None or a Managed, but got {self.ids!r:.80}; for raw 64-bit "
                "keys, pass ids=jaxembed.Managed()."
            )
        if self.init is not None:
            check_initializer(self.init)
        if self.dtype is not None:
            object.__setattr__(self, "dtype", float_dtype(f"dtype of {self.name!r}", self.dtype))

    def __repr__(self) -> str:
        fields = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in fields if x is not None)})"


@dataclasses.dataclass(frozen=True, repr=False)
class SlotsSpec(TableSpec):
    """The spec of an offloaded table's cache slots. Given one, a `Packer` packs ids for the whole table."""

    whole: TableSpec


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """An input whose ids name rows of `table`. Several features may share a table.

    `pooling` says what the sum of a bag's weighted rows is divided by: 1 ("sum"), the number of ids
    ("mean"), the sum of the weights ("weighted_mean"), or the root of the sum of their squares
    ("sqrtn"). Without weights, each is 1. A divisor of zero gives zeros. "max" takes the largest
    value in each column of the weighted rows instead, and gives zeros for an empty bag.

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
        one_of("pooling", self.pooling, get_args(Pooling.__value__))

    @property
    def input_key(self) -> str:
        """The key that the feature reads: `key`, or else its name."""
        return self.name if self.key is None else self.key


def checked_specs(
    specs: Iterable[TableSpec], features: Iterable[FeatureSpec] | None
) -> tuple[tuple[TableSpec, ...], tuple[FeatureSpec, ...]]:
    """Checks `specs` and `features`, and returns them as tuples. By default each table has one feature.

    A default feature has its table's name. The returned specs have no `init` or `dtype`, so that tables
    compare equal however they were created.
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
    """Checks `specs`, and returns them with `dtype` filled in wherever a spec has none."""
    dtype, tables = float_dtype("dtype", dtype), _distinct("specs", specs, TableSpec)
    return tuple(dataclasses.replace(x, dtype=dtype) if x.dtype is None else x for x in tables)


def check_initializer(init: Any) -> None:
    if not callable(init):
        raise TypeError(
            f"{EXPECTED_INIT}, but got {init!r:.80}. For existing weights, use Tables.from_arrays."
        )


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
