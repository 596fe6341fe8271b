"""Lazy weight decay: a row catches up on the decay that it missed when a batch next touches it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxembed.backends import dtypes
from jaxembed.data.validation import whole_number
from jaxembed.optim import rowwise
from jaxembed.optim.assignment import check_is_rule
from jaxembed.optim.state import fused_states
from jaxembed.tables.decay import Backlog, PendingDecay
from jaxembed.tables.search import find_stacks
from jaxembed.tables.support import check_not_offloaded


class LazyDecayState(NamedTuple):
    inner: Any
    decay_step: jax.Array
    last_decayed: optax.Updates
    # These two are computed for the next step, so that a lookup needs only the state and not the rule.
    log_kept: jax.Array
    lower_bound: jax.Array


def with_lazy_decay(
    tx: optax.GradientTransformation,
    lr: optax.ScalarOrSchedule,
    weight_decay: float,
    *,
    start_step: int = 0,
    lower_bound: float = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Decays rows as if on every step, by catching up when they are touched: FBGEMM's global weight decay.

    A row that missed `n` steps is first scaled by `max((1 - lr * weight_decay)**n, lower_bound)`, with the
    current `lr`. Then `tx` updates it, and this step's `lr * weight_decay * w` is subtracted. Decay starts
    at a row's first update. Give lookups `decay=pending_decay(state)` to read the rows as decayed.

    Args:
      tx: a rule with no decay of its own.
      lr: the learning rate of `tx`.
      weight_decay: the strength of the decay.
      start_step: before this step, counted from 1, rows do not catch up on missed steps.
      lower_bound: the smallest factor by which catching up may scale a row.
    """
    check_is_rule("tx", tx)
    rowwise.check_rate(lr)
    rowwise.check_range(weight_decay=weight_decay)
    rowwise.check_range(1, lower_bound=lower_bound)
    whole_number("start_step", start_step, 0)
    inner = optax.with_extra_args_support(tx)

    def backlog_after(count: jax.Array) -> Backlog:
        log_kept = rowwise.log_kept(rowwise.rate_at(lr, count) * weight_decay)
        return Backlog(optax.safe_increment(count), log_kept, jnp.array(lower_bound, jnp.float32))

    def init(params: optax.Params) -> LazyDecayState:
        count = jnp.zeros((), jnp.int32)
        last_step = rowwise.zero_per_row(params, jnp.int32)
        return LazyDecayState(inner.init(params), count, last_step, *backlog_after(count)[1:])

    def update(grads: Any, state: LazyDecayState, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        backlog, decay = backlog_after(state.decay_step), rowwise.rate_at(lr, state.decay_step) * weight_decay
        params = rowwise.required(params, "with_lazy_decay")
        decayed = jax.tree.map(
            lambda w, last: rowwise.scale(w, backlog.factor(last)), params, state.last_decayed
        )
        changes, inner_state = inner.update(grads, state.inner, decayed, **extra)
        changes = jax.tree.map(
            lambda u, now, w: (now - dtypes.widened(w)) - decay * now + u, changes, decayed, params
        )
        mark = jnp.where(backlog.step >= start_step, backlog.step, 0)
        last_step = jax.tree.map(lambda last: jnp.full_like(last, mark), state.last_decayed)
        return changes, LazyDecayState(inner_state, backlog.step, last_step, *backlog_after(backlog.step)[1:])

    return optax.GradientTransformationExtraArgs(init, update)


def pending_decay(state: Any) -> PendingDecay:
    """Returns the decay that `with_lazy_decay` has deferred, for a lookup's `decay`. Call it inside the step.

    Args:
      state: any pytree that holds the optimizer's state, such as a `TrainState` or an `nnx.Optimizer`.
    """

    found = [
        (group.span, jax.tree.leaves(lazy._replace(inner=None)))
        for _, _, fused in fused_states(state)
        for group, inner in zip(fused.groups, fused.inner, strict=True)
        for lazy in filter(_is_lazy, jax.tree.leaves(inner, is_leaf=_is_lazy))
    ]
    if not found:
        raise ValueError(
            "`state` holds no lazy decay. Pass the state of an optimizer like "
            "jaxembed.optimizer(sparse=jaxembed.optim.with_lazy_decay(...))."
        )
    return PendingDecay(
        tuple(Backlog(count + 1, log_kept, bound) for _, (count, _, log_kept, bound) in found),
        tuple(last_step for _, (_, last_step, _, _) in found),
        tuple(span for span, _ in found),
    )


def apply_pending_decay(params: Any, state: Any) -> tuple[Any, Any]:
    """Applies all the decay that `with_lazy_decay` has deferred. Call it before exporting or assigning rows.

    The stored rows become those that a lookup with `decay=pending_decay(state)` reads, and no decay is left
    pending. Under `jit` with donation, it works in place.

    Args:
      params: a pytree that holds the tables.
      state: any pytree that holds the optimizer's state.

    Returns:
      The new `params` and `state`.
    """
    decay, (leaves, tree), stacks = pending_decay(state), jax.tree.flatten(params), find_stacks(params)
    for backlog, last_step, span in zip(decay.backlogs, decay.last_steps, decay.spans, strict=True):
        names = [table.name for table in span.tables]
        check_not_offloaded(span.layout, names, "read their rows with lookup_sequence(..., decay=)")
        found = [
            leaf
            for leaf, whole in stacks
            if whole.layout.arrangement == span.layout.arrangement and whole.stack == span.stack
        ]
        if len(found) != 1:
            raise ValueError(
                f"`params` holds the tables {names} {len(found)} times; pass just the trained ones."
            )
        arrays = leaves[found[0]], backlog.factor(last_step)
        leaves[found[0]] = span.placement.map_rows(_scale_rows, *arrays, first=span.first_row)

    def settled(x: Any) -> Any:
        if not _is_lazy(x):
            return x
        (step,) = jax.tree.leaves(x.decay_step)
        return x._replace(
            last_decayed=jax.tree.map(lambda last: jnp.where(last == 0, 0, step), x.last_decayed)
        )

    return jax.tree.unflatten(tree, leaves), jax.tree.map(settled, state, is_leaf=_is_lazy)


def _scale_rows(stack: jax.Array, factors: jax.Array, first: int) -> jax.Array:
    rows = lax.slice_in_dim(stack, first, first + len(factors)) * factors[:, None]
    return lax.dynamic_update_slice_in_dim(stack, rows.astype(stack.dtype), first, 0)


def _is_lazy(x: Any) -> bool:
    return isinstance(x, LazyDecayState)
