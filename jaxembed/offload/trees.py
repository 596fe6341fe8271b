"""Finds the ids in a user's batch, and replaces arrays in a user's parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxembed.jagged import KeyedJagged
from jaxembed.packing import is_traced
from jaxembed.tables.cached import SlotIds, homes_of
from jaxembed.tables.specs import TableSpec, abridge


class Batch(NamedTuple):
    nodes: list[Any]
    structure: Any
    chosen: dict[int, tuple[TableSpec | None, ...]]  # the nodes to rewrite, and the `homes` that they get

    @property
    def ids(self) -> list[KeyedJagged]:
        return [self.nodes[at] for at in self.chosen]

    def has_ids(self, ids: Sequence[KeyedJagged]) -> bool:
        """Whether it has these very objects, which cannot have changed."""
        return list(map(id, ids)) == list(map(id, self.ids))

    def with_slots(self, values: Sequence[jax.Array]) -> Any:
        nodes = list(self.nodes)
        for (at, homes), slots in zip(self.chosen.items(), values, strict=True):
            nodes[at] = SlotIds.tree_unflatten((nodes[at].keys, homes), (slots, nodes[at].offsets))
        return jax.tree.unflatten(self.structure, nodes)


def find_ids(batch: Any, tables: Mapping[str, TableSpec]) -> Batch:
    """Chooses each `KeyedJagged` of integers that has a key in `tables`, which is by feature."""
    nodes, structure = jax.tree.flatten(batch, is_leaf=lambda x: isinstance(x, KeyedJagged))
    chosen = {}
    for at, x in enumerate(nodes):
        if not isinstance(x, KeyedJagged) or not jnp.issubdtype(x.values.dtype, jnp.integer):
            continue
        homes = homes_of(x, len(x.keys))
        if twice := [key for key, home in zip(x.keys, homes, strict=True) if home and key in tables]:
            raise ValueError(
                f"`batch` has been loaded before, so its keys {abridge(twice)} hold slots. Keep the batch "
                "with the ids, and load that each time."
            )
        if any(key in tables for key in x.keys):
            _check_ids(x)
            chosen[at] = tuple(tables.get(key, home) for key, home in zip(x.keys, homes, strict=True))
    if not chosen:
        raise ValueError(
            f"`batch` holds no KeyedJagged of integers with any of the keys {abridge(tables)}, but is "
            f"{batch!r:.80}. Pack ids with KeyedJagged.from_dict, or KeyedJagged(names, values, offsets)."
        )
    return Batch(nodes, structure, chosen)


def _check_ids(ids: KeyedJagged) -> None:
    if is_traced(ids.values, ids.offsets):
        raise TypeError("`batch` is traced, but the cache works between steps; call `load` outside jit.")
    if ids.values.shape[:-1] != ids.offsets.shape[:-1]:
        raise ValueError(
            f"`batch` has ids with values of shape {ids.values.shape} and offsets of shape "
            f"{ids.offsets.shape}; pass one id for each position."
        )


def replace_leaves(tree: Any, new: Mapping[int, jax.Array]) -> Any:
    """`tree` with these leaves. An NNX variable is changed in place, since its module lives on."""
    nodes, structure = jax.tree.flatten(tree, is_leaf=_is_variable)
    leaf = 0
    for at, node in enumerate(nodes):
        if _is_variable(node) and leaf in new:
            node.set_value(new[leaf])
        elif leaf in new and not _is_variable(node):
            nodes[at] = new[leaf]
        leaf += len(jax.tree.leaves(node)) if _is_variable(node) else 1
    return jax.tree.unflatten(structure, nodes)


def _is_variable(node: Any) -> bool:
    return hasattr(type(node), "set_value")
