"""FBGEMM's optimizers, each an ordinary Optax transform. `fused` runs them on the touched rows only.

In the formulas `w` is a row and `g` the sum of its gradients in the batch. State starts at zero, and
`eps` is added outside the square root. Every `lr` may be an Optax schedule.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax


class AdagradState(NamedTuple):
    sum_of_squares: optax.Updates


class RowwiseAdagradState(NamedTuple):
    sum_of_mean_squares: optax.Updates  # one float32 per row


def sgd(lr: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """`w -= lr * g`."""
    return optax.scale_by_learning_rate(lr)


def adagrad(lr: optax.ScalarOrSchedule, eps: float = 1e-8) -> optax.GradientTransformation:
    """`v += g**2`, then `w -= lr * g / (sqrt(v) + eps)`.

    `optax.adagrad` differs: it starts `v` at 0.1 and adds `eps` inside the root.
    """

    def init(params: optax.Params) -> AdagradState:
        return AdagradState(jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), params))

    def update(grads: optax.Updates, state: AdagradState, params: Any = None) -> tuple[Any, AdagradState]:
        sums = jax.tree.map(lambda v, g: v + jnp.square(g.astype(v.dtype)), state.sum_of_squares, grads)
        return jax.tree.map(lambda g, v: g / (jnp.sqrt(v) + eps), grads, sums), AdagradState(sums)

    return optax.chain(optax.GradientTransformation(init, update), sgd(lr))


def rowwise_adagrad(
    lr: optax.ScalarOrSchedule,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decay_mode: Literal["decoupled", "l2"] = "decoupled",
) -> optax.GradientTransformation:
    """Adagrad with one accumulator per row: `v += mean(g**2)`, then `w -= lr * g / (sqrt(v) + eps)`.

    Args:
      lr: the learning rate.
      eps: keeps the divisor above zero.
      weight_decay: applies to a row when it is updated.
      decay_mode: "decoupled" also subtracts `lr * weight_decay * w`; "l2" first adds
        `weight_decay * w` to `g`.
    """
    if decay_mode not in ("decoupled", "l2"):
        raise ValueError(f'`decay_mode` must be "decoupled" or "l2", but got {decay_mode!r}.')

    def init(params: optax.Params) -> RowwiseAdagradState:
        return RowwiseAdagradState(jax.tree.map(lambda w: jnp.zeros(w.shape[:-1], jnp.float32), params))

    def accumulate(v: jax.Array, g: jax.Array) -> jax.Array:
        return v + jnp.square(jnp.atleast_1d(g).astype(v.dtype)).mean(-1)

    def scale(g: jax.Array, v: jax.Array) -> jax.Array:
        return (g * (1 / (jnp.sqrt(v) + eps))[..., None]).reshape(g.shape)

    def update(grads: optax.Updates, state: RowwiseAdagradState, params: Any = None) -> tuple[Any, Any]:
        sums = jax.tree.map(accumulate, state.sum_of_mean_squares, grads)
        return jax.tree.map(scale, grads, sums), RowwiseAdagradState(sums)

    return optax.chain(
        _decay(weight_decay if decay_mode == "l2" else 0.0),
        optax.GradientTransformation(init, update),
        _decay(weight_decay if decay_mode == "decoupled" else 0.0),
        sgd(lr),
    )


def adam(
    lr: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> optax.GradientTransformation:
    """Adam with decoupled decay: `w -= lr * (m_hat / (sqrt(v_hat) + eps) + weight_decay * w)`.

    Under `fused`, the moments of a row change only when it is touched, while the bias correction
    follows the global step, as in FBGEMM.
    """
    return optax.chain(optax.scale_by_adam(b1, b2, eps), _decay(weight_decay), sgd(lr))


def _decay(rate: Any) -> optax.GradientTransformation:
    return (
        optax.identity() if isinstance(rate, int | float) and rate == 0 else optax.add_decayed_weights(rate)
    )
