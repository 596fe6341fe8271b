"""SGD, and Adagrad per element and per row."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxembed.backends import dtypes
from jaxembed.data.validation import one_of
from jaxembed.optim import rowwise
from jaxembed.optim.assignment import with_standard_promotion


class AdagradState(NamedTuple):
    sum_of_squares: optax.Updates


class RowwiseAdagradState(NamedTuple):
    sum_of_mean_squares: optax.Updates  # one float32 per row


def sgd(lr: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """`w -= lr * g`."""
    rowwise.check_rate(lr)
    return with_standard_promotion(optax.scale_by_learning_rate(lr))


def adagrad(
    lr: optax.ScalarOrSchedule, eps: float = 1e-8, *, initial_accumulator_value: float = 0.0
) -> optax.GradientTransformation:
    """`v += g**2`, then `w -= lr * g / (sqrt(v) + eps)`.

    `v` starts at `initial_accumulator_value`. `optax.adagrad` differs: its default for that is 0.1, and it
    adds `eps` inside the root.
    """
    rowwise.check_range(eps=eps, initial_accumulator_value=initial_accumulator_value)

    def init(params: optax.Params) -> AdagradState:
        return AdagradState(optax.tree.full_like(params, initial_accumulator_value, jnp.float32))

    def update(grads: optax.Updates, state: AdagradState, params: Any = None) -> tuple[Any, AdagradState]:
        sums = jax.tree.map(lambda v, g: v + jnp.square(g.astype(v.dtype)), state.sum_of_squares, grads)
        steps = jax.tree.map(lambda g, v: dtypes.widened(g) / (jnp.sqrt(v) + eps), grads, sums)
        return steps, AdagradState(sums)

    return optax.chain(optax.GradientTransformation(init, update), sgd(lr))


def rowwise_adagrad(
    lr: optax.ScalarOrSchedule,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decay_mode: Literal["decoupled", "l2"] = "decoupled",
    *,
    initial_accumulator_value: float = 0.0,
) -> optax.GradientTransformation:
    """Adagrad with one accumulator per row: `v += mean(g**2)`, then `w -= lr * g / (sqrt(v) + eps)`.

    Args:
      lr: the learning rate.
      eps: keeps the divisor above zero.
      weight_decay: applies to a row when it is updated.
      decay_mode: "decoupled" also subtracts `lr * weight_decay * w`; "l2" first adds
        `weight_decay * w` to `g`. For FBGEMM's other modes, see `counter_adagrad`, `cowclip_adagrad`
        and `with_lazy_decay`.
      initial_accumulator_value: where `v` starts.
    """
    one_of("decay_mode", decay_mode, ("decoupled", "l2"))
    rowwise.check_range(
        eps=eps, weight_decay=weight_decay, initial_accumulator_value=initial_accumulator_value
    )

    def init(params: optax.Params) -> RowwiseAdagradState:
        return RowwiseAdagradState(
            optax.tree.full_like(rowwise.zero_per_row(params), initial_accumulator_value)
        )

    def update(grads: optax.Updates, state: RowwiseAdagradState, params: Any = None) -> tuple[Any, Any]:
        sums = jax.tree.map(lambda v, g: v + rowwise.mean_square(g), state.sum_of_mean_squares, grads)
        scaled = jax.tree.map(lambda g, v: rowwise.scale(g, 1 / (jnp.sqrt(v) + eps)), grads, sums)
        return scaled, RowwiseAdagradState(sums)

    return optax.chain(
        rowwise.add_decay(weight_decay if decay_mode == "l2" else 0.0),
        optax.GradientTransformation(init, update),
        rowwise.add_decay(weight_decay if decay_mode == "decoupled" else 0.0),
        sgd(lr),
    )
