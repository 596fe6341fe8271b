"""The arrays that hold a cache's slots: what they are, where a pytree has them, and changing their rows."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxembed.backends import optimizer_ir
from jaxembed.data.validation import abridge
from jaxembed.optim import lifting
from jaxembed.optim.counters import LargestCount
from jaxembed.optim.state import groups_in
from jaxembed.tables.cached import CachedLayout
from jaxembed.tables.initializers import FreshRows
from jaxembed.tables.layout import Span
from jaxembed.tables.search import find_stacks

WEIGHTS = None  # in place of a field's name


class Column(NamedTuple):
    """Something that each row has: its weights, or one field of its rule's state."""

    field: str | None
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def bytes(self) -> int:
        return int(np.prod(self.shape, dtype=int)) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.field or 'weights'}: {self.dtype}{list(self.shape)}"


@dataclasses.dataclass(frozen=True)
class CacheGroup:
    """Adjacent offloaded tables of one dim and rule. Their slots lie in the same arrays."""

    span: Span
    first_table: int  # among the offloaded ones
    rule: optax.GradientTransformation | None  # None if the rows never change
    columns: tuple[Column, ...]

    @property
    def names(self) -> list[str]:
        return [table.name for table in self.span.tables]

    @property
    def tables(self) -> range:
        return range(self.first_table, self.first_table + len(self.span.tables))

    @property
    def row_bytes(self) -> int:
        return sum(column.bytes for column in self.columns)

    @property
    def starts(self) -> tuple[int, ...]:
        """Where the first slot lies in the array of each column."""
        return self.span.first_row, *(0 for _ in self.columns[1:])


def columns_of(rule: optax.GradientTransformation | None, dim: int, dtype: np.dtype) -> tuple[Column, ...]:
    weights = Column(WEIGHTS, (dim,), dtype)
    if rule is None:
        return (weights,)
    state = jax.eval_shape(rule.init, optimizer_ir.probe(dim))
    if any(
        isinstance(x, LargestCount) for x in jax.tree.leaves(state, lambda x: isinstance(x, LargestCount))
    ):
        raise ValueError(
            "`rule` is a counter_adagrad that reads the largest count of all rows, but a cache holds only "
            'some. Keep its tables `resident`, or use rate_mode="equal".'
        )
    (names, by_row), leaves = lifting.describe_state(rule, dim), jax.tree.leaves(state)
    return weights, *(Column(names[at], leaves[at].shape[1:], leaves[at].dtype) for at in by_row)


def make_groups(
    layout: CachedLayout,
    rules: Mapping[str, optax.GradientTransformation | None],
    columns: Mapping[str, tuple[Column, ...]],
) -> tuple[CacheGroup, ...]:
    cache_groups, first = [], 0
    for members in (tables for tables in layout.members if tables[0].name in layout.whole):
        for _, group in itertools.groupby(members, lambda table: id(rules[table.name])):
            span = Span("", layout, tuple(group))
            name = span.tables[0].name
            cache_groups.append(CacheGroup(span, first, rules[name], columns[name]))
            first += len(span.tables)
    return tuple(cache_groups)


def locate(cache_groups: Sequence[CacheGroup], tree: Any) -> list[list[int]]:
    """For each column of each pool, the index of its array among the leaves of `tree`."""
    layout, leaves = cache_groups[0].span.layout, jax.tree.leaves(tree)
    stacks = [x for x in find_stacks(tree) if x.span.layout == layout]
    groups = [(group, at) for _, group, at in groups_in(tree) if group.span.layout == layout]
    found = []
    for cache_group in cache_groups:
        weights = [leaf for leaf, span in stacks if span.stack == cache_group.span.stack]
        if not weights:
            raise ValueError(
                f"`tree` does not hold the tables of this cache, but is {tree!r:.80}. Pass what holds the "
                "result of create_tables and the optimizer's state, such as (params, state)."
            )
        if len(weights) > 1:
            raise ValueError(
                f"`tree` holds {len(weights)} arrays for the slots of {abridge(cache_group.names)}. Keep "
                "one copy of the tables, and train them with jaxembed.optimizer: a dense optimizer needs "
                "every row."
            )
        mine = [x for x in groups if set(x[0].span.tables) & set(cache_group.span.tables)]
        indices = weights + _state_of(cache_group, mine)
        fields = [WEIGHTS, *(group.names[at] for group, _ in mine for at in group.by_row)]
        held = tuple(
            Column(field, leaves[at].shape[1:], leaves[at].dtype)
            for field, at in zip(fields, indices, strict=True)
        )
        if held != cache_group.columns:
            ours, theirs = (", ".join(map(str, x)) for x in (cache_group.columns, held))
            raise ValueError(
                f"The cache stores ({ours}) for each row of {abridge(cache_group.names)}, but `tree` has "
                f"({theirs}). Give TableCache the `dtype` of the tables and the `rule` of the optimizer."
            )
        found.append(indices)
    return found


def _state_of(cache_group: CacheGroup, groups: list[Any]) -> list[int]:
    names = abridge(cache_group.names)
    if cache_group.rule is None and groups:
        raise ValueError(
            f"`tree` trains {names}, but their `rule` in the cache is None, so what they learn would be "
            "lost. Give TableCache the `rule` of the optimizer."
        )
    if not groups and (len(cache_group.columns) > 1 or _keeps_shared_state(cache_group)):
        raise ValueError(
            f"`tree` lacks the optimizer state of {names}, which is kept with the rows. Pass both, as in "
            "(params, state), also to evaluate. For NNX, pass (model, optimizer)."
        )
    if groups and [group.span.tables for group, _ in groups] != [cache_group.span.tables]:
        raise ValueError(
            f"In the cache {names} share a rule, but the optimizer state in `tree` groups them otherwise. "
            "Pass one optimizer's state, and give TableCache the same `rule`."
        )
    return [leaves[at] for group, leaves in groups for at in group.by_row]


def _keeps_shared_state(cache_group: CacheGroup) -> bool:
    """Whether a store on disk needs the rule's state even if no row has any, as for a schedule."""
    assert isinstance(cache_group.span.layout, CachedLayout)
    has_state = cache_group.rule is not None and bool(
        lifting.describe_state(cache_group.rule, cache_group.span.dim)[0]
    )
    return cache_group.span.layout.on_disk and has_state


@jax.jit(static_argnums=0, donate_argnums=1)
def swap(
    starts: tuple[int, ...], arrays: list[jax.Array], slots: jax.Array, rows: Sequence[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Puts `rows` in `slots`, of which -1 is padding, and also returns what was there."""
    # Every read comes before every write, or XLA may copy the arrays.
    old, rows, slots = jax.lax.optimization_barrier((take(starts, arrays, slots), rows, slots))
    return [
        x.at[jnp.where(slots < 0, len(x), start + slots)].set(new, mode="drop")
        for x, start, new in zip(arrays, starts, rows, strict=True)
    ], old


@jax.jit(static_argnums=0)
def take(starts: tuple[int, ...], arrays: list[jax.Array], slots: jax.Array) -> list[jax.Array]:
    return [
        x.at[start + jnp.maximum(slots, 0)].get(mode="clip") for x, start in zip(arrays, starts, strict=True)
    ]


def first_values(
    rule: Any, weights: Column, maker: FreshRows, tables: jax.Array, rows: jax.Array
) -> list[jax.Array]:
    """Every column of rows that have not been used, given each one's table in the pool, and its id."""
    values = maker.make(tables, rows).astype(weights.dtype)
    if rule is None:
        return [values]
    _, by_row = lifting.describe_state(rule, weights.shape[0])
    state = jax.tree.leaves(rule.init(values.astype(jnp.float32)))
    return [values, *(state[at] for at in by_row)]


def with_fresh(
    cache_group: CacheGroup, maker: FreshRows, fresh: Any, stored: Sequence[Any]
) -> list[jax.Array]:
    """`stored`, with first values for unused rows. `fresh` has their tables in the pool, or -1, and ids."""
    return _with_fresh(cache_group.rule, cache_group.columns[0], maker, fresh, stored)


@jax.jit(static_argnums=(0, 1))
def _with_fresh(
    rule: Any, weights: Column, maker: FreshRows, fresh: jax.Array, stored: Sequence[Any]
) -> list[jax.Array]:
    values = first_values(rule, weights, maker, *jnp.maximum(fresh, 0))
    return [
        jnp.where(jnp.expand_dims(fresh[0] >= 0, range(1, new.ndim)), new, old)
        for new, old in zip(values, stored, strict=True)
    ]
