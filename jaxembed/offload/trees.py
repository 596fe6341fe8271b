"""Finds the ids in a user's batch, and replaces arrays in a user's parameters."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxembed.data.jagged import KeyedJagged
from jaxembed.data.specs import TableSpec
from jaxembed.data.validation import abridge, is_traced
from jaxembed.tables.cache_slots import SlotIds, SlotTables
from jaxembed.tables.layout import Layout


class BatchIds(NamedTuple):
    nodes: list[Any]
    structure: Any
    # For each node that holds ids, the slot buffers to create, each as the table that each key reads.
    chosen: dict[int, list[SlotTables]]

    @property
    def sources(self) -> list[KeyedJagged]:
        return [self.nodes[at] for at in self.chosen]

    @property
    def ids(self) -> list[KeyedJagged]:
        """The ids for each slot buffer, with each key replaced by its table's name, or by None."""
        found = []
        for x, buffers in zip(self.sources, self.chosen.values(), strict=True):
            for held in buffers:
                names: Any = tuple(table and table.name for table in held)
                found.append(KeyedJagged.tree_unflatten(names, (x.values, x.offsets, x.batch_sizes)))
        return found

    def has_sources(self, sources: Sequence[KeyedJagged]) -> bool:
        """Returns whether the batch holds these same objects, which are immutable."""
        return list(map(id, sources)) == list(map(id, self.sources))

    def with_slots(self, loaded: Sequence[tuple[jax.Array, jax.Array]]) -> Any:
        """Returns the batch with slots attached. `loaded` has the slots and the stamp for each of `ids`."""
        nodes, made = list(self.nodes), iter(loaded)
        for at, buffers in self.chosen.items():
            x = nodes[at]
            # Keep any slots that another cache has attached.
            held, slots = (x.slot_tables, x.slots) if isinstance(x, SlotIds) else ((), ())
            slots = (*slots, *itertools.islice(made, len(buffers)))
            nodes[at] = SlotIds.tree_unflatten(
                (x.keys, (*held, *buffers)), (x.values, x.offsets, x.batch_sizes, slots)
            )
        return jax.tree.unflatten(self.structure, nodes)


def tables_by_key(layout: Layout) -> dict[str, list[TableSpec]]:
    """Returns the offloaded tables that read each key. Keys that none reads are left out."""
    readers: dict[str, dict[TableSpec, None]] = {}
    for feature in (x for x in layout.features if x.table in layout.id_map.offloaded):
        readers.setdefault(feature.input_key, {})[layout.whole[feature.table]] = None
    return {key: list(tables) for key, tables in readers.items()}


def find_ids(batch: Any, tables: Mapping[str, Sequence[TableSpec]]) -> BatchIds:
    """Finds each integer `KeyedJagged` that has a key in `tables`, the result of `tables_by_key`."""
    nodes, structure = jax.tree.flatten(batch, is_leaf=lambda x: isinstance(x, KeyedJagged))
    chosen = {}
    for at, x in enumerate(nodes):
        if not isinstance(x, KeyedJagged) or not jnp.issubdtype(x.values.dtype, jnp.integer):
            continue
        loaded = (pair for held in getattr(x, "slot_tables", ()) for pair in zip(x.keys, held, strict=True))
        if twice := [key for key, table in loaded if table in tables.get(key, ())]:
            raise ValueError(
                f"`batch` has been loaded before, so its keys {abridge(twice)} have slots. Keep the batch "
                "as it was, and load that each time."
            )
        if any(key in tables for key in x.keys):
            _check_ids(x)
            chosen[at] = list(itertools.zip_longest(*(tables.get(key, ()) for key in x.keys)))
    if not chosen:
        raise ValueError(
            f"`batch` holds no KeyedJagged of integers with any of the keys {abridge(tables)}, but is "
            f"{batch!r:.80}. Pack ids with a Packer, KeyedJagged.from_dict, or KeyedJagged(names, values, "
            "offsets)."
        )
    return BatchIds(nodes, structure, chosen)


def _check_ids(ids: KeyedJagged) -> None:
    if is_traced(ids.values, ids.offsets):
        raise TypeError("`batch` is traced, but the cache works between steps; call `load` outside jit.")
    if ids.values.shape[:-1] != ids.offsets.shape[:-1]:
        raise ValueError(
            f"`batch` has ids with values of shape {ids.values.shape} and offsets of shape "
            f"{ids.offsets.shape}; pass one id for each position."
        )


def replace_leaves(tree: Any, new: Mapping[int, jax.Array]) -> Any:
    """Returns `tree` with the leaves at these indices replaced. NNX variables are changed in place."""
    nodes, structure = jax.tree.flatten(tree, is_leaf=_is_variable)
    leaf = 0
    for at, node in enumerate(nodes):
        old, shape = jax.tree.flatten(node.get_raw_value() if _is_variable(node) else node)
        if not new.keys().isdisjoint(range(leaf, leaf + len(old))):
            value = jax.tree.unflatten(shape, (new.get(number, x) for number, x in enumerate(old, leaf)))
            if _is_variable(node):
                node.set_value(value)
            else:
                nodes[at] = value
        leaf += len(old)
    return jax.tree.unflatten(structure, nodes)


def _is_variable(node: Any) -> bool:
    return hasattr(type(node), "set_value")
