"""The part of an update that admits new keys, and initializes their rows and optimizer state."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxembed.autodiff import gradient
from jaxembed.optim.state import FusedState, Group
from jaxembed.tables.initializers import rows_for_keys
from jaxembed.tables.layout import Layout, Span
from jaxembed.tables.managed.admitting import Admitted, admit, keys_at
from jaxembed.tables.managed.finding import ManagedIds
from jaxembed.tables.managed.key_map import Header, KeyMap

_CHUNK = 2**21  # numbers made at a time
_MOST_ROWS = 2**14


class _Trained(NamedTuple):
    """A group that has managed tables, with its rule and the leaves of its state."""

    group: Group
    rule: optax.GradientTransformation
    state: list[jax.Array]


def admit_keys(
    first: int,
    gradients: dict[int, gradient.SparseGrad],
    leaves: list[jax.Array],
    state: FusedState,
    rules: Sequence[optax.GradientTransformation],
    implementation: str | None,
) -> tuple[dict[int, gradient.SparseGrad], list[jax.Array], FusedState]:
    """Updates the key map of the `Tables` that begins at `leaves[first]`, so that new keys can be trained.

    `gradients` are by the index of their first leaf. They are returned with the rows of the new keys.
    """
    layout, inner = gradient.layout_of(gradients[first]), list(state.inner)
    end = first + len(layout.members)  # the key map follows the stacks
    key_map = KeyMap(*leaves[end : end + len(KeyMap._fields)])
    groups = {
        at: _Trained(x, rules[x.rule], jax.tree.leaves(inner[at]))
        for at, x in enumerate(state.groups)
        if first <= x.leaf < end and any(table.ids for table in x.span.tables)
    }
    if not groups:
        return gradients, leaves, state
    names = {table.name for x in groups.values() for table in x.group.span.tables}
    is_trained = jnp.array([x.name in names for x in layout.managed]) & gradient.is_enabled(gradients[first])
    found = gradient.found_keys(gradients[first])
    new_map, rows, admitted = admit(layout, key_map, *found, is_trained, implementation)
    changed = dict(enumerate(new_map, end))
    if admitted is not None:
        stacks = {x.group.span.stack: leaves[x.group.leaf] for x in groups.values()}
        stacks, states = _initialize(
            layout, new_map.header, admitted, stacks, list(groups.values()), implementation
        )
        changed |= {first + at: x for at, x in stacks.items()}
        for at, new in zip(groups, states, strict=True):
            inner[at] = jax.tree.unflatten(jax.tree.structure(inner[at]), new)
        gradients = {
            at: gradient.with_rows(x, rows, implementation) if first <= at < end else x
            for at, x in gradients.items()
        }
    leaves = [changed.get(at, x) for at, x in enumerate(leaves)]
    return gradients, leaves, dataclasses.replace(state, inner=tuple(inner))


def _initialize(
    layout: Layout,
    header: jax.Array,
    admitted: Admitted,
    stacks: dict[int, jax.Array],
    groups: Sequence[_Trained],
    implementation: str | None,
) -> tuple[dict[int, jax.Array], list[list[jax.Array]]]:
    """Returns `stacks`, which are by index in `layout`, and each group's state, with the new rows written.

    A new row depends only on its key, and on its table's name, `init` and seed.
    """
    size = min(max(_CHUNK // max(x.group.span.dim for x in groups), 1), _MOST_ROWS)

    def write_chunk(positions: jax.Array, carry: Any) -> Any:
        stacks, states = dict(carry[0]), [dict(x) for x in carry[1]]
        words, tables = keys_at(admitted.keys, positions)
        words, rows = words.reshape(-1, 2), admitted.rows.at[positions].get(mode="clip")
        for at, stack in stacks.items():
            span = layout.span(at)
            values = _fresh_rows(span, header, tables, words).astype(stack.dtype)
            stacks[at] = span.placement.put(stack, *_address(span, tables, rows), values)
            for (group, rule, _), state in zip(groups, states, strict=True):
                if group.span.stack == at:
                    fresh, address = (
                        jax.tree.leaves(rule.init(values.astype(jnp.float32))),
                        _address(group.span, tables, rows),
                    )
                    state |= {leaf: span.placement.put(x, *address, fresh[leaf]) for leaf, x in state.items()}
        return stacks, states

    by_row = [{leaf: x.state[leaf] for leaf in x.group.by_row} for x in groups]
    stacks, by_row = admitted.marks.for_chunks(
        size, len(admitted.rows), write_chunk, (stacks, by_row), implementation
    )
    return stacks, [
        [new.get(at, y) for at, y in enumerate(x.state)] for x, new in zip(groups, by_row, strict=True)
    ]


def _fresh_rows(span: Span, header: jax.Array, tables: jax.Array, words: jax.Array) -> jax.Array:
    """Returns a new row for each key. Those of keys that are for another stack are arbitrary."""
    id_map, names = span.layout.id_map, {x.name for x in span.tables}
    assert isinstance(id_map, ManagedIds)
    own = {
        at: dataclasses.replace(x, init=id_map.inits[at - 1])
        for at, x in enumerate(id_map.tables, 1)
        if x.name in names
    }
    index = jnp.array([list(own).index(at) if at in own else 0 for at in range(len(header) + 1)])[tables]
    seeds = header[tables - 1, Header.SEED : Header.SEED + 2].astype(jnp.uint32)
    return rows_for_keys(list(own.values()), index, seeds, words.astype(jnp.uint32))


def _address(span: Span, tables: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Does what `Span.address` does, for rows of numbered managed tables. Those outside `span` get -1."""
    layout, names, facts = span.layout, {x.name for x in span.tables}, [(0, 1, -1)]
    for table in layout.managed:
        first_row = layout.positions[table.name][2] - span.first_row if table.name in names else -1
        facts.append((*layout.router.shards(table)[1:], first_row))
    first_device, each, start = jnp.array(facts, jnp.int32)[tables].T
    return first_device + rows // each, jnp.where(start < 0, -1, start + rows % each)
