"""Tables that are a cache of larger ones, and ids that have been rewritten to its slots."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey

from jaxembed.jagged import KeyedJagged
from jaxembed.packing import narrow_ids
from jaxembed.tables.specs import FeatureSpec, Layout, TableSpec, abridge

# For each key, the table whose slots it holds; or None if it holds ids.
type Homes = tuple[TableSpec | None, ...]

COPY_THEM = "make whole ones with Tables.from_arrays(cache.to_arrays(tree), tables.features)"


@dataclasses.dataclass(frozen=True)
class SlotsSpec(TableSpec):
    """The spec of an offloaded table's slots. A `Packer` that is given one packs ids for the whole table."""

    whole: TableSpec


@dataclasses.dataclass(frozen=True, repr=False)
class CachedLayout(Layout):
    """In `tables`, an offloaded table has a row for each of its slots. No resident one shares its stack."""

    offloaded: tuple[TableSpec, ...]  # at their whole heights
    policy: str
    on_disk: bool

    @functools.cached_property
    def whole(self) -> dict[str, TableSpec]:
        return {table.name: table for table in self.offloaded}


def offloaded(layout: Layout, name: str) -> TableSpec | None:
    """The whole table, if `layout` has only a cache of it."""
    return layout.whole.get(name) if isinstance(layout, CachedLayout) else None


def refuse_offloaded(layout: Layout, names: Iterable[str], cure: str) -> None:
    """For work that would take slots for rows."""
    if found := [name for name in names if offloaded(layout, name)]:
        raise TypeError(
            f"The tables {abridge(found)} are offloaded, and only a cache of them is here; {cure}."
        )


@jax.tree_util.register_pytree_with_keys_class
class SlotIds(KeyedJagged):
    """What `TableCache.load` makes of ids. The type keeps ids and slots from being taken for each other."""

    # Where tables share a key, each offloaded one needs a buffer for its own slots.
    more_values: tuple[jax.Array, ...]
    homes: tuple[Homes, ...]  # for each buffer

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        children = (*super().tree_flatten_with_keys()[0], (GetAttrKey("more_values"), self.more_values))
        return children, (self.keys, self.homes)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Sequence[Any]) -> Self:
        self = super().tree_unflatten(static[0], children)
        vars(self).update(more_values=children[2], homes=static[1])
        return self


def buffers_of(ids: Any, count: int) -> list[tuple[Homes, jax.Array]]:
    """The buffers of a batch of `count` keys, and what each holds."""
    if isinstance(ids, SlotIds):
        return list(zip(ids.homes, (ids.values, *ids.more_values), strict=True))
    return [((None,) * count, ids.values)]


def values_for(layout: Layout, ids: Any, inputs: Sequence[FeatureSpec | None]) -> jax.Array:
    """The int32 values that `inputs` read: slots for offloaded tables, and ids for the others."""
    buffers, values = buffers_of(ids, len(inputs)), narrow_ids(ids.values)
    for at, feature in enumerate(inputs):
        if feature is None or (wanted := offloaded(layout, feature.table)) == (home := buffers[0][0][at]):
            continue
        if others := [buffer for homes, buffer in buffers if homes[at] == wanted]:
            start, stop = (ids.offsets[key * ids.batch_size] for key in (at, at + 1))
            position = jnp.arange(len(values))
            values = jnp.where((position >= start) & (position < stop), others[0], values)
        elif home is None:
            raise TypeError(
                f"Feature {feature.name!r} reads the offloaded table {feature.table!r}, but `ids` has not "
                "come from TableCache.load. Load the batch, as a KeyedJagged, and look that up as it is "
                "returned; choose among its keys with `features=`."
            )
        else:
            raise TypeError(
                f"The key {feature.input_key!r} of `ids` holds slots in the cache of {home}, but is looked "
                "up in other tables. Give their feature a key of its own."
            )
    return values
