"""The id map of offloaded tables, whose stacks hold a cache. `TableCache.load` gives each id its slot.

Each load has a *stamp*. The load attaches it to the ids that it returns, and writes it into the last rows of
each array of slots, which no id can read. Ids, tables and gradients belong together if their stamps agree.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey

from jaxembed.data.display import text
from jaxembed.data.jagged import KeyedJagged, key_edges
from jaxembed.data.keys import narrowed
from jaxembed.data.packing import narrow_ids
from jaxembed.data.specs import TableSpec
from jaxembed.tables.id_maps import IdMap
from jaxembed.tables.layout import Layout
from jaxembed.tables.matching import Inputs
from jaxembed.tables.request import Request
from jaxembed.tables.screening import Fault

# Describes one buffer: for each key of the batch, the table whose slots it holds, or None if it holds ids.
type SlotTables = tuple[TableSpec | None, ...]

# A stamp has this many digits. Each is below 256, so bfloat16 holds it exactly.
STAMP_SIZE = 8
STAMP_ROWS = STAMP_SIZE + 1  # one row for each digit, and one that counts rejected stale gradients

STALE_GRADIENT = (
    "A gradient from an earlier `load` was not applied, because its slots may now hold other rows. To "
    "accumulate gradients, load the microbatches together, as in cache.load(tree, [first, second]), and "
    "apply them before the next `load`. The tables are unharmed."
)


@jax.tree_util.register_pytree_with_keys_class
class SlotIds(KeyedJagged):
    """A batch returned by `TableCache.load`. `values` still holds the ids; only lookups read the slots."""

    # Pairs of a buffer shaped like `values` and its stamp. Offloaded tables that share a key need one each.
    slots: tuple[tuple[jax.Array, jax.Array], ...]
    slot_tables: tuple[SlotTables, ...]  # one entry for each buffer

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        children = (*super().tree_flatten_with_keys()[0], (GetAttrKey("slots"), self.slots))
        return children, (self.keys, self.slot_tables)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Sequence[Any]) -> Self:
        self = super().tree_unflatten(static[0], children[:-1])
        vars(self).update(slots=children[-1], slot_tables=static[1])
        return self


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheSlots(IdMap):
    """Maps ids to cache slots. Offloaded tables store a row per slot, in stacks without resident tables."""

    policy: str
    on_disk: bool
    # The tables that are followed by `STAMP_ROWS` reserved rows: the last table of each group.
    stamped: frozenset[str]

    @functools.cached_property
    def offloaded(self) -> frozenset[str]:
        return frozenset(table.name for table in self.tables)

    def spare_rows(self, table: TableSpec) -> int:
        return STAMP_ROWS * (table.name in self.stamped)

    def stamp(self, layout: Layout, stacks: Sequence[Any]) -> jax.Array | None:
        stamps = []
        for tables, stack in zip(layout.members, stacks, strict=True):
            if stack is not None and tables[0].name in self.offloaded:
                digits = jax.lax.stop_gradient(stamp_rows(jax.tree.leaves(stack)[0])[:-1])
                # Fractional digits, as from averaging two copies of the tables, must match no stamp.
                stamps.append(jnp.where(digits == jnp.round(digits), digits.astype(jnp.int32), -1))
        return functools.reduce(common_stamp, stamps) if stamps else None

    def faults(self, layout: Layout, stacks: Sequence[Any], ids: Any) -> jax.Array | None:
        loaded, current = stamp_of_ids(ids, layout), self.stamp(layout, stacks)
        return (
            None if loaded is None or current is None else Fault.STALE_SLOTS.where(is_stale(loaded, current))
        )

    def apply(self, request: Request, tables: Any, ids: Any, implementation: str | None) -> Request:
        slots = [self._slots_for(tables.layout, narrowed(ids), x) for x in request.readers]
        return dataclasses.replace(request, ids=jnp.concatenate(slots))

    def remark(self, stored: TableSpec) -> str:
        return f"with {stored.rows:,} slots"

    def summary(self) -> str:
        rows = text.counted(sum(table.rows for table in self.tables), "row")
        return f"a cache of {rows} {'on disk' if self.on_disk else 'in host memory'}"

    def _slots_for(self, layout: Layout, ids: Any, readers: Inputs) -> jax.Array:
        """Returns a buffer with slots for the keys that offloaded tables read, and ids for the others."""
        buffers: dict[SlotTables, jax.Array] = {(None,) * len(readers): narrow_ids(ids.values)}
        if isinstance(ids, SlotIds):
            buffers |= {x: slots for x, (slots, _) in zip(ids.slot_tables, ids.slots, strict=True)}
        wanted = [
            (at, x, layout.whole[x.table] if x.table in self.offloaded else None)
            for at, x in enumerate(readers)
            if x is not None
        ]
        best = max(buffers, key=lambda held: sum(held[at] == table for at, _, table in wanted))
        values = buffers[best]
        for at, feature, table in wanted:
            if best[at] == table:
                continue
            if not (others := [buffer for held, buffer in buffers.items() if held[at] == table]):
                raise TypeError(
                    f"Feature {feature.name!r} reads the offloaded table {feature.table!r}, but `ids` has "
                    "not come from TableCache.load. Load the batch, as a KeyedJagged, and look that up as it "
                    "is returned; choose among its keys with `features=`."
                )
            position, (start, stop) = jnp.arange(len(values), dtype=jnp.int32), key_edges(ids)[at : at + 2]
            values = jnp.where((position >= start) & (position < stop), others[0], values)
        return values


def stamp_of_ids(ids: Any, layout: Layout) -> jax.Array | None:
    """Returns the stamp, `int32[..., STAMP_SIZE]`, of the load that gave `ids` slots in `layout`'s tables.

    Returns None if `ids` has no such slots. The layout is needed because several caches may load one batch.
    """
    if not isinstance(ids, SlotIds):
        return None
    read = {
        (x.input_key, layout.whole[x.table]) for x in layout.features if x.table in layout.id_map.offloaded
    }
    pairs = zip(ids.slot_tables, ids.slots, strict=True)
    return next((stamp for held, (_, stamp) in pairs if read & set(zip(ids.keys, held, strict=True))), None)


def common_stamp(first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns the stamp that both arrays hold along all leading axes, or if they differ, an invalid stamp."""
    stamps = jnp.concatenate([first.reshape(-1, STAMP_SIZE), second.reshape(-1, STAMP_SIZE)])
    return jnp.where((stamps == stamps[:1]).all(), stamps[0], -1)


def is_stale(first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns whether two stamps come from different loads, or either is invalid."""
    return (common_stamp(first, second) < 0).any()


def note_stale_gradient(array: jax.Array, condition: jax.Array) -> jax.Array:
    """Adds `condition` to the stack's count of stale gradients, which its cache later reports as an error."""
    return array.at[-1, 0].add(jnp.asarray(condition).astype(array.dtype))


def stamp_rows(array: jax.Array) -> jax.Array:
    """Returns the first element of each reserved row at the end of a stack or of its optimizer state."""
    return array[(slice(-STAMP_ROWS, None), *(0 for _ in array.shape[1:]))]
