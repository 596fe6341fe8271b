"""The rules with momentum: Adam, LAMB and LARS. A row's moments change only when it is touched."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxembed.optim import rowwise
from jaxembed.optim.adagrads import sgd


class AdamState(NamedTuple):
    step: jax.Array
    mu: optax.Updates
    nu: optax.Updates  # per element, or per row
    row_count: optax.Updates | None  # each row's number of updates, for row-wise bias correction


class LarsState(NamedTuple):
    step: jax.Array
    momentum: optax.Updates


def adam(
    lr: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    rowwise_bias_correction: bool = False,
) -> optax.GradientTransformation:
    """Adam with decoupled decay: `w -= lr * u`, where `u = m_hat / (sqrt(v_hat) + eps) + weight_decay * w`.

    The bias correction follows the global step, or with `rowwise_bias_correction`, the number of times
    that the row has been updated.
    """
    return optax.chain(_adam_step(b1, b2, eps, weight_decay, counts_rows=rowwise_bias_correction), sgd(lr))


def partial_rowwise_adam(
    lr: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> optax.GradientTransformation:
    """`adam` with about half the state: `v` is one number per row, and follows `mean(g**2)`."""
    return optax.chain(_adam_step(b1, b2, eps, weight_decay, partial=True), sgd(lr))


def lamb(
    lr: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> optax.GradientTransformation:
    """`w -= lr * (|w| / |u|) * u`, with `u` as in `adam` and the norms of each row.

    The ratio is 1 where either norm is 0. `optax.lamb` takes norms of the whole table instead.
    """
    return optax.chain(_adam_step(b1, b2, eps, weight_decay), _scale_to_row_norm(), sgd(lr))


def partial_rowwise_lamb(
    lr: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> optax.GradientTransformation:
    """`lamb`, with `u` as in `partial_rowwise_adam`."""
    return optax.chain(_adam_step(b1, b2, eps, weight_decay, partial=True), _scale_to_row_norm(), sgd(lr))


def lars(
    lr: optax.ScalarOrSchedule,
    momentum: float = 0.9,
    trust_coefficient: float = 0.001,
    weight_decay: float = 0.0,
) -> optax.GradientTransformation:
    """`m = momentum * m + lr * trust * (g + weight_decay * w)`, then `w -= m`.

    For each row, `trust = trust_coefficient * |w| / (|g| + weight_decay * |w|)`, or 1 where the dividend
    or the divisor is 0.
    """
    rowwise.check_rate(lr)
    rowwise.check_range(1, momentum=momentum)
    rowwise.check_range(trust_coefficient=trust_coefficient, weight_decay=weight_decay)

    def init(params: optax.Params) -> LarsState:
        return LarsState(jnp.zeros((), jnp.int32), rowwise.zero_per_element(params))

    def update(grads: optax.Updates, state: LarsState, params: Any = None) -> tuple[Any, LarsState]:
        def advance(g: jax.Array, m: jax.Array, w: jax.Array) -> jax.Array:
            size = rowwise.norm(w)
            trust = rowwise.ratio(trust_coefficient * size, rowwise.norm(g) + weight_decay * size)
            return momentum * m + rowwise.scale(g + weight_decay * w, rowwise.rate_at(lr, state.step) * trust)

        moments = jax.tree.map(advance, grads, state.momentum, rowwise.required(params, "lars"))
        return jax.tree.map(jnp.negative, moments), LarsState(optax.safe_increment(state.step), moments)

    return optax.GradientTransformation(init, update)


def _adam_step(
    b1: float, b2: float, eps: float, weight_decay: float, *, partial: bool = False, counts_rows: bool = False
) -> optax.GradientTransformation:
    """Returns the transform from the gradient `g` to Adam's direction `u`, as defined in `adam`."""
    rowwise.check_range(1, b1=b1, b2=b2)
    rowwise.check_range(eps=eps, weight_decay=weight_decay)

    def init(params: optax.Params) -> AdamState:
        return AdamState(
            jnp.zeros((), jnp.int32),
            rowwise.zero_per_element(params),
            (rowwise.zero_per_row if partial else rowwise.zero_per_element)(params),
            rowwise.zero_per_row(params, jnp.int32) if counts_rows else None,
        )

    def update(grads: optax.Updates, state: AdamState, params: Any = None) -> tuple[Any, AdamState]:
        count = optax.safe_increment(state.step)

        def advance(g: jax.Array, m: jax.Array, v: jax.Array, seen: Any = None) -> tuple[Any, ...]:
            g, steps = g.astype(jnp.float32), count if seen is None else seen + 1
            m = b1 * m + (1 - b1) * g
            v = b2 * v + (1 - b2) * (rowwise.mean_square(g) if partial else jnp.square(g))
            m_hat, unbias = rowwise.scale(m, 1 / _bias_correction(b1, steps)), 1 / _bias_correction(b2, steps)
            if partial:
                return rowwise.scale(m_hat, 1 / (jnp.sqrt(v * unbias) + eps)), m, v, steps
            return m_hat / (jnp.sqrt(rowwise.scale(v, unbias)) + eps), m, v, steps

        seen = [state.row_count] if counts_rows else []
        scaled, mu, nu, row_count = rowwise.map_to_several(advance, 4, grads, state.mu, state.nu, *seen)
        return scaled, AdamState(count, mu, nu, row_count if counts_rows else None)

    return optax.chain(optax.GradientTransformation(init, update), rowwise.add_decay(weight_decay))


def _bias_correction(decay: float, steps: jax.Array) -> jax.Array:
    """Returns `1 - decay**steps`. Near 0 it uses a Taylor series, since subtracting loses most digits."""
    x = steps.astype(jnp.float32) * jnp.log1p(jnp.float32(decay - 1))
    return jnp.where(x > -0.05, -x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24)))), 1 - jnp.exp(x))


def _scale_to_row_norm() -> optax.GradientTransformation:
    def rescale(u: jax.Array, w: jax.Array) -> jax.Array:
        return rowwise.scale(u, rowwise.ratio(rowwise.norm(w), rowwise.norm(u)))

    return optax.stateless(
        lambda steps, params: jax.tree.map(rescale, steps, rowwise.required(params, "lamb"))
    )
