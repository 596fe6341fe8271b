"""Additions to any rule: lazy weight decay, a limit on the norm of rows, and 16-bit state."""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxembed import program
from jaxembed.optim import admission, rowwise
from jaxembed.optim.assignment import check_is_rule
from jaxembed.optim.state import fused_states, leaf_names
from jaxembed.packing import whole_number
from jaxembed.tables.decay import Backlog, PendingDecay


class LazyDecayState(NamedTuple):
    inner: Any
    decay_step: jax.Array
    last_decayed: optax.Updates
    # For the next step, so that a lookup needs the state alone.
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
      start_step: before this step, counted from 1, missed steps are not made up for.
      lower_bound: the least that catching up leaves of a row.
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
        changes = jax.tree.map(lambda u, now, w: (now - w) - decay * now + u, changes, decayed, params)
        mark = jnp.where(backlog.step >= start_step, backlog.step, 0)
        last_step = jax.tree.map(lambda last: jnp.full_like(last, mark), state.last_decayed)
        return changes, LazyDecayState(inner_state, backlog.step, last_step, *backlog_after(backlog.step)[1:])

    return optax.GradientTransformationExtraArgs(init, update)


def pending_decay(state: Any) -> PendingDecay:
    """The decay that `with_lazy_decay` still owes, for a lookup's `decay`. Call it inside the step.

    Args:
      state: any pytree that holds the optimizer's state, such as a `TrainState` or an `nnx.Optimizer`.
    """

    def is_lazy(x: Any) -> bool:
        return isinstance(x, LazyDecayState)

    found = [
        (group.span, jax.tree.leaves(lazy._replace(inner=None)))
        for _, _, fused in fused_states(state)
        for group, inner in zip(fused.groups, fused.inner, strict=True)
        for lazy in filter(is_lazy, jax.tree.leaves(inner, is_leaf=is_lazy))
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


def with_max_norm(tx: optax.GradientTransformation, max_norm: float) -> optax.GradientTransformationExtraArgs:
    """After `tx` updates a row, scales the row down to a norm of at most `max_norm`."""
    check_is_rule("tx", tx)
    rowwise.check_range(max_norm=max_norm)
    if rowwise.is_zero(max_norm):
        raise ValueError("`max_norm` must be positive, but got 0; for no limit, use `tx` as it is.")

    def limit(change: jax.Array, w: jax.Array) -> jax.Array:
        size = rowwise.norm(w + change)
        limited = rowwise.scale(w + change, max_norm / jnp.maximum(size, max_norm)) - w
        return jnp.where((size > max_norm)[..., None], limited, change).reshape(jnp.shape(w))

    def limit_all(changes: optax.Updates, params: Any) -> optax.Updates:
        return jax.tree.map(limit, changes, rowwise.required(params, "with_max_norm"))

    return optax.chain(tx, optax.stateless(limit_all))


def with_state_dtype(
    tx: optax.GradientTransformation, dtype: Any = jnp.bfloat16, fields: Iterable[str] | None = None
) -> optax.GradientTransformationExtraArgs:
    """Stores the per-element state of `tx` in 16 bits, and still computes in float32.

    `fused` rounds it stochastically, as it does 16-bit tables, so that slow averages keep moving.

    Args:
      tx: any rule.
      dtype: bfloat16 or float16. The squares of small gradients vanish in float16, so it is refused for
        state that the update divides by, such as Adam's `nu`.
      fields: the names of the state to narrow, such as `["mu"]`. By default, all that is per element.
    """
    check_is_rule("tx", tx)
    if dtype is None or not program.is_narrow(jnp.dtype(dtype)):
        raise TypeError(f"`dtype` must be bfloat16 or float16, but got {dtype!r}.")
    inner = optax.with_extra_args_support(tx)
    rows = program.probe(2)
    probed = jax.eval_shape(inner.init, rows)
    pairs = list(zip(leaf_names(probed), jax.tree.leaves(probed), strict=True))
    offered = [name for name, x in pairs if (x.shape, x.dtype) == (rows.shape, rows.dtype)]
    chosen = offered if fields is None else [fields] if isinstance(fields, str) else list(fields)
    if not chosen or set(chosen) - set(offered):
        raise ValueError(
            f"`fields` is {fields!r}, but the float32 state that `tx` has per element is {offered}. "
            "Name some of that, or if there is none, use `tx` as it is."
        )
    narrowed = jax.tree.unflatten(jax.tree.structure(probed), [name in chosen for name, _ in pairs])

    def init(params: optax.Params) -> Any:
        def cast(narrow: bool, part: Any) -> Any:
            return jax.tree.map(lambda x: x.astype(dtype), part) if narrow else part

        return jax.tree.map(cast, narrowed, inner.init(params))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        wide = jax.tree.map(lambda x: x.astype(program.widened(x.dtype)), state)
        changes, new = inner.update(grads, wide, params, **extra)
        # `fused` passes float32, and rounds what comes back itself.
        leaves = [x.astype(old.dtype) for x, old in zip(*map(jax.tree.leaves, (new, state)), strict=True)]
        return changes, jax.tree.unflatten(jax.tree.structure(new), leaves)

    rule = optax.GradientTransformationExtraArgs(init, update)
    with contextlib.suppress(TypeError):  # it needs extra arguments, and `fused` checks it once it has them
        admission.check_float16_state(rule, 2, {})
    return rule
