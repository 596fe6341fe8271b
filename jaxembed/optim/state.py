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
    """Adjacent tables that one launch updates, by one rule."""

    span: Span
    leaf: int  # of their stack, among the leaves that `fused` is given
    rule: int
    names: tuple[str, ...]  # of the leaves of the rule's state
    by_row: tuple[int, ...]  # those leaves that have a row for each row of the span


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FusedState:
    step: jax.Array  # updates applied
    rounding_seed: jax.Array  # with the step, decides stochastic rounding
    inner: tuple[Any, ...]  # the rule's state for each group
    groups: tuple[Group, ...] = dataclasses.field(metadata={"static": True})
    stacks: int = dataclasses.field(metadata={"static": True})  # in the parameters, frozen ones included


def leaf_names(state: Any) -> tuple[str, ...]:
    """A name for each leaf of an Optax state: its field's, numbered if it recurs.

    Checkpoints use these. They leave out positions in a chain, so adding a stateless step changes none.
    """
    names, seen = [], collections.Counter[str]()
    for path, _ in jax.tree.leaves_with_path(state):
        named = [key for key in path if not isinstance(key, jax.tree_util.SequenceKey)]
        name = path_name(named[-1:]) or "state"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return tuple(names)


def fused_states(tree: Any) -> Iterator[tuple[str, int, FusedState]]:
    """Each `FusedState` in `tree`, after its path and the index of its first leaf."""
    leaf = 0
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, FusedState)):
        if isinstance(node, FusedState):
            yield path_name(path), leaf, node
        leaf += len(jax.tree.leaves(node))


def groups_in(tree: Any) -> Iterator[tuple[str, Group, range]]:
    """Each group in `tree`, between the path of its `FusedState` and the indices of its state's leaves."""
    for path, leaf, state in fused_states(tree):
        leaf += len(jax.tree.leaves((state.step, state.rounding_seed)))
        for group in state.groups:
            yield path, group, range(leaf, leaf + len(group.names))
            leaf += len(group.names)


def per_row_state(state: Any) -> list[TableLeaf]:
    """The arrays of any optimizer's state, fused or dense, that have a row for each row of some tables."""
    fused = [
        TableLeaf(leaves[at], group.span) for _, group, leaves in groups_in(state) for at in group.by_row
    ]
    return fused + find_stacks(state)


def state_by_table(state: Any) -> dict[str, dict[str, jax.Array]]:
    """A copy of each trained table's optimizer state, as `{table: {field: array}}`.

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
