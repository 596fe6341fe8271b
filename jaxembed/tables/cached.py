"""Tables that are a cache of larger ones, and ids that have been rewritten to its slots."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax

from jaxembed.jagged import KeyedJagged
from jaxembed.tables.specs import FeatureSpec, Layout, TableSpec, abridge

COPY_THEM = "make whole ones with Tables.from_arrays(cache.to_arrays(tree), tables.features)"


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

    homes: tuple[TableSpec | None, ...]  # for each key, the table whose slots it holds; None if it holds ids

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return super().tree_flatten_with_keys()[0], (self.keys, self.homes)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Sequence[Any]) -> Self:
        self = super().tree_unflatten(static[0], children)
        vars(self).update(homes=static[1])
        return self


def homes_of(ids: Any, count: int) -> tuple[TableSpec | None, ...]:
    return ids.homes if isinstance(ids, SlotIds) else (None,) * count


def check_slots(layout: Layout, ids: Any, inputs: Sequence[FeatureSpec | None]) -> None:
    """Checks that a lookup has slots for the tables that are offloaded, and ids for the others."""
    for feature, home in zip(inputs, homes_of(ids, len(inputs)), strict=True):
        if feature is None or home == offloaded(layout, feature.table):
            continue
        if home is None:
            raise TypeError(
                f"Feature {feature.name!r} reads the offloaded table {feature.table!r}, but `ids` has not "
                "come from TableCache.load. Load the batch, as a KeyedJagged, and look that up as it is "
                "returned; choose among its keys with `features=`."
            )
        raise TypeError(
            f"The key {feature.name!r} of `ids` holds slots in the cache of {home}, but is looked up in "
            "other tables. Give their feature a name and a key of its own."
        )
