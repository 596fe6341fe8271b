"""Finds tables in any pytree, whether a `Tables` holds them or NNX variables do."""

from typing import Any, NamedTuple

import jax

from jaxembed.tables.layout import Layout, Span
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.storage import Tables


class TableLeaf(NamedTuple):
    """An array with a row for each row of some tables."""

    leaf: int  # its index in `jax.tree.leaves` of the tree
    span: Span


class QuantizedArray(NamedTuple):
    leaf: int
    span: Span
    part: str | None  # "scales" or "remapping"; None for codes or plain rows
    tables: QuantizedTables


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def find_stacks(tree: Any) -> list[TableLeaf]:
    """The stacks in `tree`, in order. Dense optimizer state that mirrors tables counts too."""
    stacks, leaf = [], 0
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: _layout(x) is not None):
        arrays, layout = jax.tree.leaves(node), _layout(node)
        if layout is not None:
            whole = isinstance(node, Tables)
            owner = path_name(path if whole else path[:-1])
            for at, array in enumerate(arrays):
                span = layout.span(at if whole else node.get_metadata("stack"), owner)
                if getattr(array, "shape", ())[:1] == (span.rows,):
                    stacks.append(TableLeaf(leaf + at, span))
        leaf += len(arrays)
    return stacks


def find_quantized(tree: Any) -> list[QuantizedArray]:
    """The arrays of every `QuantizedTables` in `tree`, in order."""
    arrays, leaf = [], 0
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, QuantizedTables)):
        if isinstance(node, QuantizedTables):
            owner, parts = path_name(path), []
            for stack, tables in zip(node.stacks, node.stored.members, strict=True):
                names = (None, "scales")[: len(jax.tree.leaves(stack))]
                parts += [(Span(owner, node.stored, tables), name) for name in names]
            parts += [(Span(owner, node.layout, node.pruned), "remapping")] if node.pruned else []
            arrays += [QuantizedArray(leaf + at, *part, node) for at, part in enumerate(parts)]
        leaf += len(jax.tree.leaves(node))
    return arrays


def find_all(tree: Any) -> list[TableLeaf]:
    """The arrays of `find_stacks`, and then those of `find_quantized`."""
    return find_stacks(tree) + [TableLeaf(x.leaf, x.span) for x in find_quantized(tree)]


def _layout(node: Any) -> Layout | None:
    if isinstance(node, Tables):
        return node.layout
    layout = node.get_metadata().get("layout") if hasattr(type(node), "get_metadata") else None
    return layout if isinstance(layout, Layout) else None
