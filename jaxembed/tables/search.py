"""Finds tables in any pytree, whether a `Tables` holds them or NNX variables do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxembed.tables.layout import Layout, Span
from jaxembed.tables.managed.key_map import KeyMap
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.storage import Tables
from jaxembed.tables.support import refuse


class TableLeaf(NamedTuple):
    """A leaf of a pytree that has an entry for each row of a span."""

    leaf: int  # its index in `jax.tree.leaves` of the tree
    span: Span


class KeyMapLeaves(NamedTuple):
    leaves: KeyMap  # the index of each of its arrays in `jax.tree.leaves` of the tree
    owner: str
    layout: Layout

    def of(self, leaves: Sequence[Any]) -> KeyMap:
        return jax.tree.map(leaves.__getitem__, self.leaves)


class QuantizedLeaf(NamedTuple):
    leaf: int
    span: Span
    part: str | None  # "scales" or "remapping"; None for codes or plain rows
    tables: QuantizedTables


def is_tables(node: Any) -> bool:
    return isinstance(node, Tables)


def check_trainable(argument: str, tree: Any, hint: str) -> None:
    if found := find_quantized(tree):
        where = f" at {owner!r}" if (owner := found[0].span.owner) else ""
        refuse("training quantized", f"`{argument}` has one{where}; {hint}.")
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_tables):
        if is_tables(node) and jax.tree.leaves(node):
            _check_whole(f"{argument}{jax.tree_util.keystr(path)}", node)


def _check_whole(name: str, tables: Tables) -> None:
    """Raises if a filter, such as Equinox's, has put None in the place of some of the tables' arrays."""
    if any(x is None for x in tables.stacks):
        raise TypeError(
            f"`{name}` has lost some of its arrays to a filter. Select all of a Tables or none of it, and "
            "freeze single tables with jaxembed.optim.per_table."
        )
    if any(x is None for x in tables.key_map or ()):
        raise TypeError(
            f"`{name}` has lost its key map, whose integer arrays training must update. With managed tables, "
            "filter by equinox.is_array rather than equinox.is_inexact_array."
        )


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def find_stacks(tree: Any) -> list[TableLeaf]:
    """Returns the stacks in `tree`, in order, including dense optimizer state that mirrors tables."""
    stacks, leaf = [], 0
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: _layout(x) is not None):
        arrays, layout = jax.tree.leaves(node), _layout(node)
        if layout is not None:
            whole = isinstance(node, Tables)
            owner = path_name(path if whole else path[:-1])
            for at, array in enumerate(arrays):
                if (index := at if whole else node.get_metadata("stack")) < len(layout.members):
                    span = layout.span(index, owner)
                    if getattr(array, "shape", ())[:1] == (span.rows,):
                        stacks.append(TableLeaf(leaf + at, span))
        leaf += len(arrays)
    return stacks


def find_key_maps(tree: Any) -> list[KeyMapLeaves]:
    """Returns the key map of every set of tables in `tree` that has one, quantized or not."""
    found, end = [], 0
    layout: Layout | None
    for path, node in jax.tree.leaves_with_path(
        tree, is_leaf=lambda x: isinstance(x, QuantizedTables) or _layout(x) is not None
    ):
        end += (count := len(jax.tree.leaves(node)))
        if isinstance(node, Tables | QuantizedTables):
            layout, key_map = node.layout, node.key_map
        elif count and (layout := _layout(node)) and node.get_metadata("stack") == _last_variable(layout):
            path, key_map = path[:-1], KeyMap(*range(len(KeyMap._fields)))
        else:
            continue
        if leaves := jax.tree.leaves(key_map):
            indices = jax.tree.unflatten(jax.tree.structure(key_map), range(end - len(leaves), end))
            found.append(KeyMapLeaves(indices, path_name(path), layout))
    return found


def find_quantized(tree: Any) -> list[QuantizedLeaf]:
    """Returns the arrays of every `QuantizedTables` in `tree`, in order."""
    arrays, leaf = [], 0
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, QuantizedTables)):
        if isinstance(node, QuantizedTables):
            owner, parts = path_name(path), []
            for at, stack in enumerate(node.stacks):
                names = (None, "scales")[: len(jax.tree.leaves(stack))]
                parts += [(node.layout.span(at, owner), name) for name in names]
            if pruned := node.layout.id_map.pruned:
                parts.append((Layout(pruned, node.features, (0,) * len(pruned)).span(0, owner), "remapping"))
            arrays += [QuantizedLeaf(leaf + at, *part, node) for at, part in enumerate(parts)]
        leaf += len(jax.tree.leaves(node))
    return arrays


def find_all(tree: Any) -> list[TableLeaf]:
    """Returns the results of `find_stacks`, followed by those of `find_quantized`."""
    return find_stacks(tree) + [TableLeaf(x.leaf, x.span) for x in find_quantized(tree)]


def _layout(node: Any) -> Layout | None:
    if isinstance(node, Tables):
        return node.layout
    layout = node.get_metadata().get("layout") if hasattr(type(node), "get_metadata") else None
    return layout if isinstance(layout, Layout) else None


def _last_variable(layout: Layout) -> int:
    """Returns the number of the NNX variable that holds the last array of the tables' key map."""
    return len(layout.members) + len(KeyMap._fields) - 1
