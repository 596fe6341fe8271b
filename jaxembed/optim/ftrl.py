"""FTRL-Proximal (McMahan et al., 2013, "Ad Click Prediction: a View from the Trenches").

The paper stores a linear term `z` and solves for the weight, which discards whatever the table held. This
stores `residual = z + w / rate` instead, the part of `z` that the weight does not already express. The steps
are the same, but they start from the stored weight, and they do not need the row's previous rate.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxembed.optim import rowwise

_SMALLEST = 1e-18  # a floor for divisors, whose square is still a normal float32


class FtrlState(NamedTuple):
    step: jax.Array | None  # None without a schedule
    sum_of_squares: optax.Updates
    residual: optax.Updates | None  # in [-l1, l1], so None without `l1`


def ftrl(
    lr: optax.ScalarOrSchedule,
    *,
    l1: float = 0.0,
    l2: float = 0.0,
    l2_shrinkage: float = 0.0,
    beta: float = 0.0,
    lr_power: float = -0.5,
    initial_accumulator_value: float = 0.1,
) -> optax.GradientTransformation:
    """FTRL-Proximal, whose `l1` penalty sets weights to exactly zero.

    For each element, `n += g**2` and `q = (beta + n**-lr_power) / lr + 2 * l2`. Then
    `z += g - (q - previous q) * w`, and `w = (clip(z, -l1, l1) - z) / q`.

    For tables that start at zero and a constant `lr`, this is Keras's `Ftrl`. Unlike there, `z` starts at
    `-q * w`, so a row's first update continues from its initial value instead of discarding it, and a change
    of `lr` affects later steps without rescaling the weights.

    Args:
      lr: the learning rate.
      l1: a weight is zero while `|z| <= l1`. It is compared with a sum of gradients, and not with their mean.
      l2: damps the steps, which holds a weight near its initial value. The paper's lambda 2 is `2 * l2`.
      l2_shrinkage: adds `2 * l2_shrinkage * w` to the `g` that `z` gets, which pulls touched rows to zero.
      beta: damps a row's first steps.
      lr_power: how the steps shrink as `n` grows. It is at most 0, which gives a fixed rate.
      initial_accumulator_value: where `n` starts.

    >>> rule, w = ftrl(0.1, l1=1.0), jnp.zeros(2)
    >>> rule.update(jnp.array([0.5, -3.0]), rule.init(w), w)[0] != 0
    Array([False,  True], dtype=bool)
    """
    rowwise.check_rate(lr)
    rowwise.check_range(
        l1=l1,
        l2=l2,
        l2_shrinkage=l2_shrinkage,
        beta=beta,
        initial_accumulator_value=initial_accumulator_value,
    )
    if not isinstance(lr_power, jax.Array) and not (
        hasattr(lr_power, "__float__") and -math.inf < lr_power <= 0
    ):
        raise ValueError(f"`lr_power` must be a number of at most 0, such as -0.5, but got {lr_power!r}.")

    def init(params: optax.Params) -> FtrlState:
        return FtrlState(
            jnp.zeros((), jnp.int32) if callable(lr) else None,
            optax.tree.full_like(params, initial_accumulator_value, jnp.float32),
            None if rowwise.is_zero(l1) else rowwise.zero_per_element(params),
        )

    def update(grads: optax.Updates, state: FtrlState, params: Any = None) -> tuple[Any, FtrlState]:
        now = rowwise.rate_at(lr, jnp.zeros((), jnp.int32) if state.step is None else state.step)
        step = None if state.step is None else optax.safe_increment(state.step)
        grads, weights = optax.tree.cast((grads, rowwise.required(params, "ftrl")), jnp.float32)
        sums = jax.tree.map(lambda n, g: n + jnp.square(g), state.sum_of_squares, grads)
        # Each rate is `1 / q`, which stays finite where a schedule gives 0.
        rates = jax.tree.map(
            lambda n: now / jnp.maximum(beta + _power(n, -lr_power) + 2 * l2 * now, _SMALLEST), sums
        )
        if not rowwise.is_zero(l2_shrinkage):
            grads = jax.tree.map(lambda g, w: g + 2 * l2_shrinkage * w, grads, weights)
        if state.residual is None:
            return jax.tree.map(lambda g, rate: -rate * g, grads, rates), FtrlState(step, sums, None)
        changes, residual = rowwise.map_to_several(
            lambda g, old, w, rate: _threshold(w, old + g, rate, l1), 2, grads, state.residual, weights, rates
        )
        return changes, FtrlState(step, sums, residual)

    return optax.GradientTransformation(init, update)


def _power(n: jax.Array, exponent: Any) -> jax.Array:
    """Returns `n**exponent` through primitives that the optimizer IR has."""
    if rowwise.is_zero(exponent - 0.5):
        return jnp.sqrt(n)
    return jnp.exp(exponent * jnp.log(jnp.maximum(n, _SMALLEST**2)))


def _threshold(w: jax.Array, pull: jax.Array, rate: jax.Array, l1: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the change of `w` and its new residual, given `pull`, the old residual plus the gradient."""
    z = pull - w / jnp.maximum(rate, _SMALLEST)
    residual = jnp.clip(z, -l1, l1)
    return jnp.where((abs(z) <= l1) & (rate > 0), -w, rate * (residual - pull)), residual
