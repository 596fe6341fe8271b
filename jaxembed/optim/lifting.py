"""Turns an Optax transform over whole arrays into an update of the touched rows of one group."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxembed.backends import optimizer_ir
from jaxembed.ops.update import RowGradient
from jaxembed.optim.state import Group, leaf_names


def describe_state(tx: optax.GradientTransformation, dim: int) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Returns the names of a rule's state leaves, and the indices of the per-row ones."""
    state = jax.eval_shape(tx.init, optimizer_ir.probe(dim))
    by_row = [at for at, x in enumerate(jax.tree.leaves(state)) if x.shape[:1] == (optimizer_ir.PROBE_ROWS,)]
    return leaf_names(state), tuple(by_row)


def is_elementwise(tx: optax.GradientTransformation, dim: int) -> bool:
    """Returns whether a rule is known to be fusable and to update each element of a row independently."""
    rows = optimizer_ir.probe(dim)
    state = jax.eval_shape(tx.init, rows)
    try:
        jaxpr = jax.make_jaxpr(tx.update)(rows, state, rows)
    except TypeError:  # the rule needs extra arguments
        return False
    return optimizer_ir.is_elementwise(jaxpr)


def init_group(tx: optax.GradientTransformation, group: Group, stack: jax.Array) -> Any:
    """Returns the rule's initial state for a group. Per-row state is sharded like the group's rows."""
    span, placement = group.span, group.span.placement
    bounds = {"start_index": span.first_row, "limit_index": span.first_row + span.local_rows}
    rows = placement.map_rows(jax.lax.slice_in_dim, stack, **bounds)
    leaves, tree = jax.tree.flatten(tx.init(rows.astype(jnp.float32)))
    return jax.tree.unflatten(
        tree, [placement.constrain(x, at in group.by_row) for at, x in enumerate(leaves)]
    )


def update_group(
    tx: optax.GradientTransformationExtraArgs,
    group: Group,
    stack: jax.Array,
    state: Any,
    rows: RowGradient,
    seed: jax.Array | None,
    implementation: str | None,
    extra: dict[str, Any],
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns the updated stack and the leaves of the new state. Per-row state is updated sparsely."""
    leaves, tree = jax.tree.flatten(state)

    def step(g: jax.Array, w: jax.Array, *row_state: jax.Array) -> tuple[jax.Array, list[Any]]:
        replaced = dict(zip(group.by_row, row_state, strict=True))
        old = jax.tree.unflatten(tree, [replaced.get(at, x) for at, x in enumerate(leaves)])
        change, new = tx.update(g, old, w, **extra)
        return (w + change).astype(jnp.float32), jax.tree.leaves(new)

    def rule(*inputs: jax.Array) -> list[jax.Array]:
        w, new = step(*inputs)
        return [w, *(new[at] for at in group.by_row)]

    arrays = [stack, *(leaves[at] for at in group.by_row)]
    new_stack, *new_by_row = group.span.placement.apply_rule(rows, rule, arrays, seed, implementation)
    # Shared state, such as a step count, cannot depend on the rows, so updating a row of zeros advances it.
    blanks = [jnp.zeros((1, *x.shape[1:]), optimizer_ir.widened(x.dtype)) for x in arrays]
    _, shared = step(blanks[0], *blanks)
    updated = dict(zip(group.by_row, new_by_row, strict=True))
    return new_stack, [updated.get(at, x) for at, x in enumerate(shared)]
