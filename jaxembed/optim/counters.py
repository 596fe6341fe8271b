"""Row-wise Adagrad that adapts to how often each row occurs: FBGEMM's COUNTER and COWCLIP modes.

Each row has a count `c` of the batches it occurred in. With `gap` the steps since its last update,
`c = 1 + 2**(-gap / halflife) * c`; a `halflife` of 0 keeps `c` at 1, and a negative one never forgets.
Below, `a = lr / (sqrt(v) + eps)` is row-wise Adagrad's step size, and the update is `w = k * w - a * g`.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxembed.backends import dtypes
from jaxembed.data.validation import is_traced, one_of, whole_number
from jaxembed.optim import rowwise

_RATE_MODES = ("equal", "tail_increase", "tail_decrease", "counter_sgd")


class LargestCount(NamedTuple):
    largest_count: jax.Array  # the largest row count plus 1, as of the last refresh
    refresh_due: jax.Array


class CounterState(NamedTuple):
    step: jax.Array
    sum_of_mean_squares: optax.Updates
    row_count: optax.Updates
    last_step: optax.Updates
    # None if the rule does not need the largest count. `refresh_largest_count` returns a plain tuple here,
    # which tells the rule not to refresh it again.
    largest: LargestCount | tuple[jax.Array, jax.Array] | None


class _Row(NamedTuple):
    """The values from which a mode computes the step size `a` and the decay `1 - k`."""

    w: jax.Array
    h: jax.Array  # the gradient, with L2 decay added
    seen: jax.Array  # the count, `c`
    gap: jax.Array
    divisor: jax.Array  # sqrt(v) + eps
    lr: jax.Array
    step: jax.Array
    largest: Any


def counter_adagrad(
    lr: optax.ScalarOrSchedule,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decay_mode: Literal["decoupled", "l2", "adagradw"] = "decoupled",
    *,
    halflife: int = -1,
    adjustment_iter: int = -1,
    adjustment_ub: float = 1.0,
    rate_mode: Literal["equal", "tail_increase", "tail_decrease", "counter_sgd"] = "equal",
    tail_threshold: float = 0.0,
    threshold_is_ratio: bool = False,
    refresh_every: int = 1000,
) -> optax.GradientTransformation:
    """Row-wise Adagrad whose decay and step size depend on a row's count `c`.

    Args:
      lr: the learning rate.
      eps: keeps the divisor above zero.
      weight_decay: the strength of the decay, `d`.
      decay_mode: "decoupled" has `k = 1 - halflife / c * d * lr`. "l2" has `a` in the place of `lr`, and
        accumulates `g + d * w`. Both need a positive `halflife`. "adagradw" has `k = 1 - lr * d`, and
        scales `k` and `a` by the decay of the steps that the row missed; a `halflife` of -1 also
        multiplies `a` by `sqrt(c)`, and -2 puts `min(lr * c, adjustment_ub)` in the place of its `lr`.
      halflife: the half-life of the counts, in steps.
      adjustment_iter: up to this step, `k` is 1 and `a` is not adjusted.
      adjustment_ub: `u`, below.
      rate_mode: for rows with `c > tail_threshold`, and `C` the largest count plus 1. "tail_increase"
        multiplies `a` by `(C / (c + 1))**u`, kept within 1 to 10; "tail_decrease" divides by the same;
        "counter_sgd" sets `a = lr / (sqrt(u * c) + eps)`.
      tail_threshold: see `rate_mode`.
      threshold_is_ratio: whether the threshold is `floor(tail_threshold * C)`.
      refresh_every: steps between updates of `C`, which read every row's count.
    """
    one_of("decay_mode", decay_mode, ("decoupled", "l2", "adagradw"))
    one_of("rate_mode", rate_mode, _RATE_MODES)
    rowwise.check_range(weight_decay=weight_decay, adjustment_ub=adjustment_ub, tail_threshold=tail_threshold)
    whole_number("halflife", halflife, -2)
    whole_number("adjustment_iter", adjustment_iter, -1)
    whole_number("refresh_every", refresh_every, 1)
    if (
        decay_mode != "adagradw"
        and halflife <= 0
        and not is_traced(weight_decay)
        and float(weight_decay) != 0
    ):
        raise ValueError(
            f"With `halflife` {halflife}, {decay_mode!r} decay would grow the weights or do nothing. "
            'Pass a positive `halflife`, or decay_mode="adagradw".'
        )

    def tail_step_size(row: _Row, plain: jax.Array) -> jax.Array:
        if rate_mode == "counter_sgd":
            return row.lr / (jnp.sqrt(adjustment_ub * row.seen) + eps)
        rarity = jnp.clip(jnp.exp(adjustment_ub * jnp.log(row.largest / (row.seen + 1))), 1, 10)
        return plain * rarity if rate_mode == "tail_increase" else plain / rarity

    def choose(row: _Row) -> tuple[jax.Array, jax.Array]:
        size = plain = row.lr / row.divisor
        if rate_mode != "equal":
            threshold = jnp.floor(tail_threshold * row.largest) if threshold_is_ratio else tail_threshold
            size = jnp.where(row.seen > threshold, tail_step_size(row, plain), plain)
        if decay_mode == "adagradw":
            if halflife == -1:
                size = plain * jnp.sqrt(row.seen)
            elif halflife == -2:
                size = jnp.minimum(row.lr * row.seen, adjustment_ub) / row.divisor
            missed = jnp.minimum(row.gap, (row.step - adjustment_iter).astype(jnp.float32)) - 1
            log_kept = rowwise.log_kept(row.lr * weight_decay)
            kept = jnp.where(missed > 0, jnp.exp(missed * log_kept), 1)
            size, decay = size * kept, 1 - kept + kept * row.lr * weight_decay
        else:
            decay = halflife / row.seen * weight_decay * (plain if decay_mode == "l2" else row.lr)
        adjusts = row.step > adjustment_iter
        return jnp.where(adjusts, size, plain), jnp.where(adjusts, decay, 0)

    needs_largest = rate_mode.startswith("tail") or (threshold_is_ratio and rate_mode != "equal")
    refresh = refresh_every if needs_largest else None
    return _with_counts(choose, lr, eps, weight_decay, decay_mode == "l2", halflife, refresh)


def cowclip_adagrad(
    lr: optax.ScalarOrSchedule,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decay_mode: Literal["decoupled", "l2"] = "decoupled",
    *,
    norm_coefficient: float = 0.0,
    lower_bound: float = 0.0,
    halflife: int = -1,
) -> optax.GradientTransformation:
    """Row-wise Adagrad with CowClip, which clips each row's gradient by its count `c` and its weights.

    The step size is scaled down where `|g|` exceeds `c * max(norm_coefficient * |w|, lower_bound)`, so one
    of those two must be positive. `decay_mode` is as in `rowwise_adagrad`, and `halflife` is that of the
    counts, in steps; by default they never fade.
    """
    one_of("decay_mode", decay_mode, ("decoupled", "l2"))
    rowwise.check_range(norm_coefficient=norm_coefficient, lower_bound=lower_bound)
    whole_number("halflife", halflife, -1)
    if rowwise.is_zero(norm_coefficient) and rowwise.is_zero(lower_bound):
        raise ValueError(
            "`norm_coefficient` and `lower_bound` are both 0, which clips every step to nothing; "
            "make one of them positive."
        )

    def choose(row: _Row) -> tuple[jax.Array, jax.Array]:
        most = row.seen * jnp.maximum(norm_coefficient * rowwise.norm(row.w), lower_bound)
        length = rowwise.norm(row.h)
        size = row.lr / row.divisor * jnp.where(length > most, most / length, 1)
        return size, weight_decay * (size if decay_mode == "l2" else row.lr)

    return _with_counts(choose, lr, eps, weight_decay, decay_mode == "l2", halflife, None)


def refresh_largest_count(states: Any) -> Any:
    """Recomputes, when due, the largest row count over all the `counter_adagrad` states in `states`.

    This is the only part of that rule that reads every row, so `fused` runs it outside the sparse update.
    """

    def needs_it(x: Any) -> bool:
        return isinstance(x, CounterState) and isinstance(x.largest, LargestCount)

    found = [x for x in jax.tree.leaves(states, is_leaf=needs_it) if needs_it(x)]
    if not found:
        return states
    counts, (old, due) = jax.tree.leaves([x.row_count for x in found]), found[0].largest
    largest = lax.cond(
        due, lambda: jnp.array([0.0, *(x.max() for x in counts)], old.dtype).max() + 1, lambda: old
    )
    return jax.tree.map(
        lambda x: x._replace(largest=(largest, due)) if needs_it(x) else x, states, is_leaf=needs_it
    )


def _with_counts(
    choose: Callable[[_Row], tuple[jax.Array, jax.Array]],
    lr: optax.ScalarOrSchedule,
    eps: float,
    weight_decay: float,
    is_l2: bool,
    halflife: int,
    refresh_every: int | None,
) -> optax.GradientTransformation:
    rowwise.check_rate(lr)
    rowwise.check_range(eps=eps, weight_decay=weight_decay)

    def init(params: optax.Params) -> CounterState:
        largest = LargestCount(jnp.ones((), jnp.float32), jnp.array(refresh_every == 1))
        v, c, last = (rowwise.zero_per_row(params, dtype) for dtype in (jnp.float32, jnp.float32, jnp.int32))
        return CounterState(jnp.zeros((), jnp.int32), v, c, last, largest if refresh_every else None)

    def update(grads: optax.Updates, state: CounterState, params: Any = None) -> tuple[Any, CounterState]:
        state = refresh_largest_count(state)
        step, largest = optax.safe_increment(state.step), state.largest and state.largest[0]
        rate = rowwise.rate_at(lr, state.step)

        def advance(
            g: jax.Array, w: jax.Array, v: jax.Array, c: jax.Array, last: jax.Array
        ) -> tuple[Any, ...]:
            g, w = dtypes.widened(g), dtypes.widened(w)
            gap = jnp.where(last == 0, 1, step - last).astype(jnp.float32)
            c = 1 + c * (jnp.exp(gap * (-math.log(2) / halflife)) if halflife > 0 else float(halflife < 0))
            h = g + weight_decay * w if is_l2 else g
            v = v + rowwise.mean_square(h)
            size, decay = choose(_Row(w, h, c, gap, jnp.sqrt(v) + eps, rate, step, largest))
            return -rowwise.scale(w, decay) - rowwise.scale(g, size), v, c, jnp.full_like(last, step)

        per_row = (state.sum_of_mean_squares, state.row_count, state.last_step)
        params = rowwise.required(params, "counter_adagrad or cowclip_adagrad")
        changes, v, c, last = rowwise.map_to_several(advance, 4, grads, params, *per_row)
        schedule = LargestCount(largest, (step + 1) % refresh_every == 0) if refresh_every else None
        return changes, CounterState(step, v, c, last, schedule)

    return optax.GradientTransformation(init, update)
