"""Helpers for the rules. A *row* is a parameter's last axis, so the rules also work on dense parameters."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxembed.backends import dtypes
from jaxembed.optim.assignment import with_standard_promotion


def zero_per_row(params: optax.Params, dtype: Any = jnp.float32) -> Any:
    return jax.tree.map(lambda w: jnp.zeros(jnp.shape(w)[:-1], dtype), params)


def zero_per_element(params: optax.Params) -> Any:
    return jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), params)


def mean_square(x: jax.Array) -> jax.Array:
    return jnp.square(jnp.atleast_1d(x).astype(jnp.float32)).mean(-1)


def norm(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(jnp.atleast_1d(x).astype(jnp.float32)).sum(-1))


def scale(x: jax.Array, factors: jax.Array) -> jax.Array:
    """Multiplies each row of `x` by its own factor."""
    return dtypes.widened(x) * (factors[..., None] if jnp.ndim(factors) else factors)


def ratio(above: jax.Array, below: jax.Array) -> jax.Array:
    """Returns `above / below`, or 1 where either is 0, so that a row of zeros still gets a finite update."""
    either = (above == 0) | (below == 0)
    return jnp.where(either, 1, above / jnp.where(either, 1, below))


def map_to_several(function: Callable[..., tuple[Any, ...]], count: int, tree: Any, *rest: Any) -> list[Any]:
    """Maps a function with `count` results over trees, and returns one tree for each result."""
    results = jax.tree.map(function, tree, *rest)
    return [jax.tree.map(lambda _, several, at=at: several[at], tree, results) for at in range(count)]


def rate_at(lr: optax.ScalarOrSchedule, count: jax.Array) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):  # Optax's schedules mix integers and floats
        return jnp.asarray(lr(count) if callable(lr) else lr, jnp.float32)


def log_kept(decay: jax.Array) -> jax.Array:
    """Returns `log(1 - decay)`, the log of the factor by which one step of decay scales a row."""
    return jnp.log1p(-jnp.minimum(decay, 1))


def required(params: Any, rule: str) -> Any:
    if params is None:
        raise ValueError(f"jaxembed.optim.{rule} needs the parameters: call tx.update(grads, state, params).")
    return params


def check_range(below: float = math.inf, **values: Any) -> None:
    """Checks that each value lies in `[0, below)`. Arrays, as from `optax.inject_hyperparams`, pass."""
    for name, value in values.items():
        if isinstance(value, jax.Array):
            continue
        if not hasattr(value, "__float__") or not 0 <= value < below:
            bound = "from 0 up" if below == math.inf else f"from 0 up to, but not including, {below}"
            raise ValueError(f"`{name}` must be a number {bound}, but got {value!r}.")


def check_rate(lr: Any) -> None:
    if not (callable(lr) or hasattr(lr, "__float__")):
        raise TypeError(f"`lr` must be a number, such as 0.01, or an Optax schedule, but got {lr!r:.80}.")


def is_zero(value: Any) -> bool:
    """Returns whether a hyperparameter is statically zero, so that its term can be left out."""
    return not isinstance(value, jax.Array) and value == 0


def add_decay(rate: Any) -> optax.GradientTransformation:
    return optax.identity() if is_zero(rate) else with_standard_promotion(optax.add_decayed_weights(rate))
