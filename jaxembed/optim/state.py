"""The state of `fused`, which records which tables each of its arrays belongs to."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxembed.tables.layout import Span
from jaxembed.tables.rows import by_table
from jaxembed.tables.search import TableLeaf, find_stacks, path_name


class Group(NamedTuple):
    """Adjacent tables that share an optimizer and its state."""

    span: Span
    leaf: int  # the index of the tables' stack among the parameter leaves that `fused` is given
    rule: int
    names: tuple[str, ...]  # the name of each leaf of the rule's state
    by_row: tuple[int, ...]  # the indices of the state leaves that have an entry for each row of the span


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FusedState:
    step: jax.Array  # the number of updates applied
    rounding_seed: jax.Array  # combined with `step` to seed stochastic rounding
    inner: tuple[Any, ...]  # the rule's state for each group
    groups: tuple[Group, ...] = dataclasses.field(metadata={"static": True})
    # The number of stacks in the parameters, including frozen ones.
    stacks: int = dataclasses.field(metadata={"static": True})


def leaf_names(state: Any) -> tuple[str, ...]:
    """Names each leaf of an Optax state after its field, and numbers any name that repeats.

    Checkpoints store these names. They omit positions in a chain, so adding a stateless transform changes
    none.
    """
    names, seen = [], collections.Counter[str]()
    for path, _ in jax.tree.leaves_with_path(state):
        named = [key for key in path if not isinstance(key, jax.tree_util.SequenceKey)]
        name = path_name(named[-1:]) or "state"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return tuple(names)


def fused_states(tree: Any) -> Iterator[tuple[str, int, FusedState]]:
    """Yields `(path, index of its first leaf, state)` for each `FusedState` in `tree`."""
    leaf = 0
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, FusedState)):
        if isinstance(node, FusedState):
            yield path_name(path), leaf, node
        leaf += len(jax.tree.leaves(node))


def groups_in(tree: Any) -> Iterator[tuple[str, Group, range]]:
    """Yields `(path of its FusedState, group, indices of its state's leaves)` for each group in `tree`."""
    for path, leaf, state in fused_states(tree):
        leaf += len(jax.tree.leaves((state.step, state.rounding_seed)))
        for group in state.groups:
            yield path, group, range(leaf, leaf + len(group.names))
            leaf += len(group.names)


def per_row_state(state: Any) -> list[TableLeaf]:
    """Finds the arrays in an optimizer's state, fused or dense, that have an entry for each table row."""
    fused = [
        TableLeaf(leaves[at], group.span) for _, group, leaves in groups_in(state) for at in group.by_row
    ]
    return fused + find_stacks(state)


def state_by_table(state: Any) -> dict[str, dict[str, jax.Array]]:
    """Returns a copy of each trained table's optimizer state, as `{table: {field: array}}`.

    Args:
      state: any pytree that holds the state of `fused`.
    """
    leaves, tables = jax.tree.leaves(state), {}
    for _, group, indices in groups_in(state):
        cut = {at: by_table(leaves[indices[at]], group.span) for at in group.by_row}
        for table in group.span.tables:
            if table.name in tables:
                raise ValueError(f"`state` covers two tables named {table.name!r}; give each its own name.")
            tables[table.name] = {
                name: cut[at][table.name] if at in cut else leaves[index].copy()
                for at, (name, index) in enumerate(zip(group.names, indices, strict=True))
            }
    return tables
