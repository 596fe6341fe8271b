"""Tables that are a cache of larger ones, and ids that have been given slots in it.

Each `TableCache.load` has a *stamp*, which it gives to the ids that it returns, and writes into the last rows
of each array of slots, where no id reaches. Ids, tables and gradients belong together if their stamps agree.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey

from jaxembed.data.jagged import KeyedJagged
from jaxembed.data.packing import narrow_ids
from jaxembed.data.specs import FeatureSpec, TableSpec
from jaxembed.data.validation import abridge
from jaxembed.tables.layout import Block, Layout

# For each key, the table whose slots it holds; or None if it holds ids.
type Homes = tuple[TableSpec | None, ...]

STAMP_SIZE = 8  # digits below 256, which bfloat16 holds exactly
STAMP_ROWS = STAMP_SIZE + 1  # a row for each digit, and one that counts the gradients that were turned away

STALE_GRADIENT = (
    "A gradient from an earlier `load` was not applied, because its slots may now hold other rows. To "
    "accumulate gradients, load the microbatches together, as in cache.load(tree, [first, second]), and "
    "apply them before the next `load`. The tables are unharmed."
)
COPY_THEM = "make whole ones with Tables.from_arrays(cache.to_arrays(tree), tables.features)"


@dataclasses.dataclass(frozen=True, repr=False)
class SlotsSpec(TableSpec):
    """The spec of an offloaded table's slots. A `Packer` that is given one packs ids for the whole table."""

    whole: TableSpec


@dataclasses.dataclass(frozen=True, repr=False)
class CachedLayout(Layout):
    """In `tables`, an offloaded table has a row for each of its slots. No resident one shares its stack."""

    offloaded: tuple[TableSpec, ...]  # at their whole heights
    policy: str
    on_disk: bool
    # The tables after which `STAMP_ROWS` are set aside: the last of each run that shares a stack and a rule.
    stamped: frozenset[str]

    @functools.cached_property
    def whole(self) -> dict[str, TableSpec]:
        return {table.name: table for table in self.offloaded}

    @functools.cached_property
    def positions(self) -> dict[str, tuple[TableSpec, int, int]]:
        firsts = {x.table.name: x.at for tables in self.members for x in self.blocks(tables)}
        return {
            x.name: (x, stack, firsts[x.name]) for x, stack in zip(self.tables, self.stack_of, strict=True)
        }

    def num_rows(self, tables: Sequence[TableSpec]) -> int:
        return sum(table.rows + STAMP_ROWS * (table.name in self.stamped) for table in tables)

    def blocks(self, tables: Sequence[TableSpec]) -> list[Block]:
        starts = itertools.accumulate((self.num_rows([table]) for table in tables), initial=0)
        return [Block(table, 0, table.rows, at) for table, at in zip(tables, starts, strict=False)]


def offloaded(layout: Layout, name: str) -> TableSpec | None:
    """The whole table, if `layout` has only a cache of it."""
    return layout.whole.get(name) if isinstance(layout, CachedLayout) else None


def refuse_offloaded(layout: Layout, names: Iterable[str], hint: str) -> None:
    """For work that would take slots for rows."""
    if found := [name for name in names if offloaded(layout, name)]:
        raise TypeError(
            f"The tables {abridge(found)} are offloaded, and only a cache of them is here; {hint}."
        )


@jax.tree_util.register_pytree_with_keys_class
class SlotIds(KeyedJagged):
    """What `TableCache.load` makes of ids. `values` still holds the ids, and only lookups read the slots."""

    # Buffers like `values`, each with its stamp. Where offloaded tables share a key, each needs its own.
    slots: tuple[tuple[jax.Array, jax.Array], ...]
    homes: tuple[Homes, ...]  # for each buffer

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        children = (*super().tree_flatten_with_keys()[0], (GetAttrKey("slots"), self.slots))
        return children, (self.keys, self.homes)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Sequence[Any]) -> Self:
        self = super().tree_unflatten(static[0], children)
        vars(self).update(slots=children[2], homes=static[1])
        return self


def stamp_of_ids(ids: Any, layout: Layout) -> jax.Array | None:
    """The stamp, `int32[..., STAMP_SIZE]`, of the load that gave `ids` their slots in tables of `layout`.

    It is None if they have no such slots. The layout is needed because several caches may load one batch.
    """
    if not isinstance(ids, SlotIds):
        return None
    read = {(x.input_key, home) for x in layout.features if (home := offloaded(layout, x.table))}
    pairs = zip(ids.homes, ids.slots, strict=True)
    return next((stamp for homes, (_, stamp) in pairs if read & set(zip(ids.keys, homes, strict=True))), None)


def stamp_of_stack(layout: Layout, index: int, array: jax.Array) -> jax.Array | None:
    """The stamp, `int32[STAMP_SIZE]`, of the load that filled stack `index`; None if that is resident."""
    if not isinstance(layout, CachedLayout) or layout.members[index][0].name not in layout.whole:
        return None
    digits = jax.lax.stop_gradient(stamp_rows(array)[:-1])
    return jnp.where(digits == jnp.round(digits), digits, -1).astype(jnp.int32)  # an average matches none


def stamp_of_stacks(layout: Layout, stacks: Sequence[jax.Array]) -> jax.Array | None:
    """The stamp that all the offloaded stacks share; None if there are none."""
    stamps = [x for at, stack in enumerate(stacks) if (x := stamp_of_stack(layout, at, stack)) is not None]
    return functools.reduce(common_stamp, stamps) if stamps else None


def common_stamp(first: jax.Array, second: jax.Array) -> jax.Array:
    """The stamp that both are or are stacks of. If they differ, it is one that matches none."""
    stamps = jnp.concatenate([first.reshape(-1, STAMP_SIZE), second.reshape(-1, STAMP_SIZE)])
    return jnp.where((stamps == stamps[0]).all(), stamps[0], -1)


def is_stale(first: jax.Array, second: jax.Array) -> jax.Array:
    """Whether two stamps fail to name one load."""
    return (common_stamp(first, second) < 0).any()


def note_stale_gradient(array: jax.Array, condition: jax.Array) -> jax.Array:
    """An offloaded stack, marked in place if `condition` holds, so that its cache's next call says so."""
    return array.at[-1, 0].add(jnp.asarray(condition).astype(array.dtype))


def stamp_rows(array: jax.Array) -> jax.Array:
    """The first number in each of the rows that are set aside at the end of a stack or of optimizer state."""
    return array[(slice(-STAMP_ROWS, None), *(0 for _ in array.shape[1:]))]


def values_for(layout: Layout, ids: Any, inputs: Sequence[FeatureSpec | None]) -> jax.Array:
    """The int32 values that `inputs` read: slots for offloaded tables, and ids for the others."""
    buffers: dict[Homes, jax.Array] = {(None,) * len(inputs): narrow_ids(ids.values)}
    if isinstance(ids, SlotIds):
        buffers |= {homes: slots for homes, (slots, _) in zip(ids.homes, ids.slots, strict=True)}
    wanted = [(at, x, offloaded(layout, x.table)) for at, x in enumerate(inputs) if x is not None]
    best = max(buffers, key=lambda homes: sum(homes[at] == home for at, _, home in wanted))
    values = buffers[best]
    for at, feature, home in wanted:
        if best[at] == home:
            continue
        if not (others := [buffer for homes, buffer in buffers.items() if homes[at] == home]):
            raise TypeError(
                f"Feature {feature.name!r} reads the offloaded table {feature.table!r}, but `ids` has not "
                "come from TableCache.load. Load the batch, as a KeyedJagged, and look that up as it is "
                "returned; choose among its keys with `features=`."
            )
        start, stop = (ids.offsets[key * ids.batch_size] for key in (at, at + 1))
        position = jnp.arange(len(values))
        values = jnp.where((position >= start) & (position < stop), others[0], values)
    return values
