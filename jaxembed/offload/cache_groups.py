"""Describes the arrays that hold a cache's slots, finds them in a pytree, and swaps their rows."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxembed.backends import optimizer_ir
from jaxembed.backends.formats import CODE_BITS, PackedRows, Stack
from jaxembed.data.validation import abridge
from jaxembed.ops.quantize import stacks as stacking
from jaxembed.optim import lifting
from jaxembed.optim.counters import LargestCount
from jaxembed.optim.state import groups_in
from jaxembed.tables.initializers import RowInitializer
from jaxembed.tables.layout import Layout, Span
from jaxembed.tables.search import find_all, find_quantized
from jaxembed.tables.support import refuse

WEIGHTS = None  # the `field` of the column that holds the weights


class Column(NamedTuple):
    """One per-row array: the weights, their quantization scales, or one field of the optimizer state."""

    field: str | None
    shape: tuple[int, ...]
    dtype: np.dtype
    quantized: tuple[str, int] | None = None  # the format and the dim, for weights that are quantized

    @property
    def bytes(self) -> int:
        return int(np.prod(self.shape, dtype=int)) * self.dtype.itemsize

    def __str__(self) -> str:
        dtype, *shape = self.quantized or (self.dtype, *self.shape)
        return f"{self.field or 'weights'}: {dtype}{shape}"


@dataclasses.dataclass(frozen=True)
class CacheGroup:
    """Adjacent offloaded tables of one dim and rule. Their slots are in the same arrays."""

    span: Span
    first_table: int  # its index among the offloaded tables
    rule: optax.GradientTransformation | None  # None if the rows never change
    columns: tuple[Column, ...]
    is_on_disk: bool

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
        """The row of the group's first slot in each column's array."""
        return self.span.first_row, *(0 for _ in self.columns[1:])


def columns_of(
    rule: optax.GradientTransformation | None, dim: int, dtype: np.dtype, format: str | None
) -> tuple[Column, ...]:
    if format is not None:
        if rule is not None:
            refuse("training quantized", "With `formats`, pass rule=None.")
        codes, *scales = jax.tree.leaves(
            jax.eval_shape(lambda: stacking.encode(jnp.zeros((1, dim)), format, None))
        )
        weights = Column(WEIGHTS, codes.shape[1:], codes.dtype, (format, dim))
        return weights, *(Column("scales", (), x.dtype) for x in scales)
    weights = Column(WEIGHTS, (dim,), dtype)
    if rule is None:
        return (weights,)
    state = jax.eval_shape(rule.init, optimizer_ir.probe(dim))
    if any(
        isinstance(x, LargestCount) for x in jax.tree.leaves(state, lambda x: isinstance(x, LargestCount))
    ):
        refuse(
            "largest count in a cache", 'Keep the tables of this `rule` `resident`, or use rate_mode="equal".'
        )
    (names, by_row), leaves = lifting.describe_state(rule, dim), jax.tree.leaves(state)
    return weights, *(Column(names[at], leaves[at].shape[1:], leaves[at].dtype) for at in by_row)


def as_stack(columns: Sequence[Column], values: Sequence[Any]) -> Stack:
    """Returns the weights in `values`, which has an array for each column, as a stack for a lookup."""
    if (quantized := columns[0].quantized) is None or quantized[0] not in CODE_BITS:
        return values[0]
    return PackedRows(values[0], values[1] if values[1:] else None, *quantized)


def make_groups(
    layout: Layout,
    rules: Mapping[str, optax.GradientTransformation | None],
    columns: Mapping[str, tuple[Column, ...]],
    is_on_disk: bool,
) -> tuple[CacheGroup, ...]:
    cache_groups, first = [], 0
    for members in (tables for tables in layout.members if tables[0].name in layout.id_map.offloaded):
        for _, group in itertools.groupby(members, lambda table: id(rules[table.name])):
            span = Span("", layout, tuple(group))
            name = span.tables[0].name
            cache_groups.append(CacheGroup(span, first, rules[name], columns[name], is_on_disk))
            first += len(span.tables)
    return tuple(cache_groups)


def locate(cache_groups: Sequence[CacheGroup], tree: Any) -> list[list[int]]:
    """Returns, for each column of each group, the index of its array among the leaves of `tree`."""
    layout, leaves = cache_groups[0].span.layout, jax.tree.leaves(tree)
    served = {x.leaf: x for x in find_quantized(tree)}
    stacks = [x for x in find_all(tree) if x.span.layout == layout]
    groups = [(group, at) for _, group, at in groups_in(tree) if group.span.layout == layout]
    found = []
    for cache_group in cache_groups:
        arrays = [leaf for leaf, span in stacks if span.stack == cache_group.span.stack]
        weights = [leaf for leaf in arrays if leaf not in served or served[leaf].part is None]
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
        indices = arrays + _state_of(cache_group, mine)
        fields = [*(WEIGHTS, "scales")[: len(arrays)], *(x.names[at] for x, _ in mine for at in x.by_row)]
        formats = {
            x: (served[x].tables.formats[cache_group.names[0]], cache_group.span.dim)
            for x in weights
            if x in served
        }
        held = tuple(
            Column(field, leaves[at].shape[1:], leaves[at].dtype, formats.get(at))
            for field, at in zip(fields, indices, strict=True)
        )
        if held != cache_group.columns:
            ours, theirs = (", ".join(map(str, x)) for x in (cache_group.columns, held))
            raise ValueError(
                f"The cache stores ({ours}) for each row of {abridge(cache_group.names)}, but `tree` has "
                f"({theirs}). Give TableCache the tables' `dtype` or `formats`, and the optimizer's `rule`."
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
    if not groups and _needs_state(cache_group):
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


def _needs_state(cache_group: CacheGroup) -> bool:
    """Returns whether `tree` must hold the rule's state. A store on disk needs shared state too."""
    if cache_group.rule is None:
        return False
    names, by_row = lifting.describe_state(cache_group.rule, cache_group.span.dim)
    return bool(names if cache_group.is_on_disk else by_row)


@jax.jit(static_argnums=0, donate_argnums=1)
def swap(
    starts: tuple[int, ...], arrays: list[jax.Array], slots: jax.Array, rows: Sequence[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Writes `rows` into `slots` (-1 is padding), and returns the new arrays and the rows they replaced."""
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


def initial_values(
    rule: Any, weights: Column, maker: RowInitializer, tables: jax.Array, rows: jax.Array
) -> list[jax.Array]:
    """Returns every column's initial values, given each row's table index in the group and its id."""
    return untrained(rule, weights, maker.make(tables, rows))


def untrained(rule: Any, weights: Column, values: jax.Array) -> list[jax.Array]:
    """Returns every column of untrained rows whose weights are these float32 `values`."""
    if weights.quantized:
        return jax.tree.leaves(stacking.encode(values, weights.quantized[0], None))
    values = values.astype(weights.dtype)
    if rule is None:
        return [values]
    _, by_row = lifting.describe_state(rule, weights.shape[0])
    state = jax.tree.leaves(rule.init(values.astype(jnp.float32)))
    return [values, *(state[at] for at in by_row)]


def with_fresh(
    cache_group: CacheGroup, maker: RowInitializer, fresh: Any, stored: Sequence[Any]
) -> list[jax.Array]:
    """Returns `stored`, with initial values for the rows that were never written.

    `fresh[0]` is each row's table index in the group, or -1 if the row is stored. `fresh[1]` is its id.
    """
    return _with_fresh(cache_group.rule, cache_group.columns[0], maker, fresh, stored)


@jax.jit(static_argnums=(0, 1))
def _with_fresh(
    rule: Any, weights: Column, maker: RowInitializer, fresh: jax.Array, stored: Sequence[Any]
) -> list[jax.Array]:
    values = initial_values(rule, weights, maker, *jnp.maximum(fresh, 0))
    return [
        jnp.where(jnp.expand_dims(fresh[0] >= 0, range(1, new.ndim)), new, old)
        for new, old in zip(values, stored, strict=True)
    ]
