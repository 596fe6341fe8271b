"""Turns an Optax transform over whole arrays into an update of the touched rows of one group."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxembed.backends import optimizer_ir
from jaxembed.ops.update import RowGradient, RowUpdate
from jaxembed.optim.assignment import with_standard_promotion
from jaxembed.optim.state import Group, leaf_names
from jaxembed.tables.support import check_unfused_rule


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
        jaxpr = jax.make_jaxpr(with_standard_promotion(tx).update)(rows, state, rows)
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


def plan_update(
    tx: optax.GradientTransformationExtraArgs,
    group: Group,
    stack: jax.Array,
    state: Any,
    rows: RowGradient,
    seed: jax.Array | None,
    extra: dict[str, Any],
) -> tuple[RowUpdate, list[jax.Array]]:
    """Returns the update of a group's rows, and the leaves of its new state. Only shared leaves count."""
    leaves, tree = jax.tree.flatten(state)

    def step(g: jax.Array, w: jax.Array, *row_state: jax.Array) -> tuple[jax.Array, list[Any]]:
        replaced = dict(zip(group.by_row, row_state, strict=True))
        old = jax.tree.unflatten(tree, [replaced.get(at, x) for at, x in enumerate(leaves)])
        change, new = tx.update(g, old, w, **extra)
        return (w + change).astype(jnp.float32), jax.tree.leaves(new)

    def rule(*inputs: jax.Array) -> list[jax.Array]:
        w, new = step(*inputs)
        return [w, *(new[at] for at in group.by_row)]

    by_row = [leaves[at] for at in group.by_row]
    update = RowUpdate(rows, optimizer_ir.RuleInputs(by_row, [], seed), group.leaf, rule)
    try:
        update = update.translated(stack, group.span.dim)
    except optimizer_ir.Untranslatable as reason:
        check_unfused_rule(group.span, str(reason).replace(str(optimizer_ir.PROBE_ROWS), "rows"))
    # Shared state, such as a step count, cannot depend on the rows, so updating a row of zeros advances it.
    if len(by_row) == len(leaves):
        return update, leaves
    blanks = [jnp.zeros((1, *x.shape[1:]), optimizer_ir.widened(x.dtype)) for x in (stack, *by_row)]
    return update, step(blanks[0], *blanks)[1]
