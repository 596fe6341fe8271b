"""Finds the latest tables and optimizer state, so that closing a cache can flush their rows.

The user's step has usually donated the arrays that the cache saw last, and its results never pass through the
cache. But those results carry the latest stamp, which distinguishes them from all other live arrays.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxembed.data.validation import is_traced
from jaxembed.offload import stamps
from jaxembed.optim.state import FusedState, fused_states, groups_in
from jaxembed.tables.layout import Layout
from jaxembed.tables.search import find_stacks
from jaxembed.tables.storage import Tables


class Lineage:
    def __init__(self, layout: Layout, tree: Any, is_flushed: bool) -> None:
        """Remembers `tree`, which is the result of `load`, or if `is_flushed`, the argument of `flush`."""
        self._layout, leaves = layout, jax.tree.leaves(tree)
        self._stacks = {
            span.stack: leaves[leaf]
            for leaf, span in find_stacks(tree)
            if span.layout == layout and span.tables[0].name in layout.id_map.offloaded
        }
        # NNX changes its state in place, so this keeps new containers around the same arrays.
        states = [
            jax.tree.map(lambda x: x, x) for _, _, x in fused_states(tree) if self._row_state(x) is not None
        ]
        self._states = [(state, _step(state).copy()) for state in states]
        # A flush names the latest tree, so no other array that is alive by then can be a newer version.
        older = jax.live_arrays() if is_flushed else jax.tree.leaves((self._stacks, states))
        self._older = weakref.WeakValueDictionary({id(x): x for x in older})

    def latest(self, stamp: jax.Array) -> Any:
        """Returns a tree with the newest slots and optimizer state, or None if they are gone or ambiguous."""

        def is_current(stacks: Sequence[jax.Array], states: Sequence[jax.Array] = ()) -> bool:
            return bool(stamps.inspect(stamp, list(stacks), list(states)).is_current)

        alive = [x for x in jax.live_arrays() if id(x) not in self._older]
        stacks, has_successor = dict(self._stacks), False
        for index, old in self._stacks.items():
            found = [x for x in alive if _is_like(x, old) and is_current([x])]
            changed = [x for x in found if old.is_deleted() or not _equal(x, old)]
            if changed and all(_equal(x, changed[0]) for x in changed[1:]):
                stacks[index] = changed[0]
            elif changed or old.is_deleted() or not is_current([old]):
                return None
            has_successor |= bool(found)
        is_trained = any(stacks[index] is not old for index, old in self._stacks.items())

        states = []
        for old, step in self._states:
            newest = self._successor(old, int(step), is_current)
            if newest is not None and has_successor:
                states.append(newest)
            elif (
                is_trained or not _is_alive(old) or (newest and self._row_state(old) and _step(newest) > step)
            ):
                return None
            else:
                states.append(old)
        return Tables(
            tuple(stacks.get(at, 0) for at in range(len(self._layout.shapes))), self._layout
        ), states

    def _successor(self, old: FusedState, step: int, is_current: Callable[..., bool]) -> FusedState | None:
        """Returns the newest live version of `old`, if there is one.

        State with no per-row arrays has no stamp, so it is accepted only if it is at most one step ahead.
        """
        found = [
            x
            for x in gc.get_objects()
            if type(x) is FusedState
            and x.groups == old.groups
            and _is_alive(x)
            and all(map(_is_like, jax.tree.leaves(x), jax.tree.leaves(old)))
            and id(_step(x)) not in self._older
            and step <= _step(x)
            and (is_current([], rows) if (rows := self._row_state(x)) else _step(x) <= step + 1)
        ]
        return max(found, key=lambda x: int(_step(x)), default=None)

    def _row_state(self, state: FusedState) -> list[jax.Array] | None:
        """Returns the per-row state of the cache's tables, or None if `state` trains none of them."""
        leaves, layout = jax.tree.leaves(state), self._layout
        ours = [
            [leaves[places[at]] for at in group.by_row]
            for _, group, places in groups_in(state)
            if group.span.layout == layout and group.span.tables[0].name in layout.id_map.offloaded
        ]
        return [x for arrays in ours for x in arrays] if ours else None


def _step(state: FusedState) -> jax.Array:
    return jax.tree.leaves(state.step)[0]


def _is_alive(state: FusedState) -> bool:
    leaves = jax.tree.leaves(state)
    return bool(leaves) and all(
        isinstance(x, jax.Array) and not is_traced(x) and not x.is_deleted() for x in leaves
    )


def _is_like(new: jax.Array, old: jax.Array) -> bool:
    return (new.shape, new.dtype, new.sharding.device_set) == (old.shape, old.dtype, old.sharding.device_set)


@jax.jit
def _equal(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.array_equal(a, b, equal_nan=True)
