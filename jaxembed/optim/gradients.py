"""Tools for gradient trees that hold `SparseGrad`s among dense arrays."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxembed.autodiff import gradient
from jaxembed.autodiff.gradient import is_sparse_grad
from jaxembed.backends.dtypes import widened
from jaxembed.data.validation import abridge, names_of
from jaxembed.optim.fusion import unless_skipped


def global_norm(grads: Any, *, implementation: str | None = None) -> jax.Array:
    """Returns the L2 norm that the whole gradient would have if it were dense."""
    # The update also passes the gradients through `all_or_none`, so XLA can merge its sorts with these.
    sparse, enabled = gradient.all_or_none([x for x in _leaves(grads) if is_sparse_grad(x)])
    squares = gradient.squared_norms(sparse, implementation)
    squares += [
        jnp.square(jnp.abs(x).astype(jnp.float32)).sum() for x in _leaves(grads) if not is_sparse_grad(x)
    ]
    return jnp.sqrt(sum(squares, jnp.where(enabled, jnp.float32(0), jnp.nan)))


def clip_by_global_norm(
    max_norm: float, *, implementation: str | None = None
) -> optax.GradientTransformation:
    """Scales the gradient down to a `global_norm` of at most `max_norm`. Chain it before the optimizer."""
    if isinstance(max_norm, int | float) and not max_norm > 0:
        raise ValueError(f"`max_norm` must be positive, but got {max_norm}.")

    def update(grads: Any, state: optax.EmptyState, params: Any = None) -> tuple[Any, optax.EmptyState]:
        factor = jnp.minimum(max_norm / global_norm(grads, implementation=implementation), 1)
        sparse = iter(gradient.scaled([x for x in _leaves(grads) if is_sparse_grad(x)], factor))
        return _map(lambda g: next(sparse) if is_sparse_grad(g) else _scaled(g, factor), grads), state

    return optax.GradientTransformation(optax.init_empty_state, update)


def apply_if_finite(
    inner: optax.GradientTransformation, max_consecutive_errors: int, *, implementation: str | None = None
) -> optax.GradientTransformationExtraArgs:
    """`optax.apply_if_finite` for sparse gradients, with the same state.

    A step whose gradient holds a NaN or an infinity changes no parameter and no inner state. After
    `max_consecutive_errors` such steps in a row, the next is applied anyway, so that the problem becomes
    visible. A step with a NaN loss is still skipped, since that is visible already.
    """
    tx = optax.with_extra_args_support(inner)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        finite = gradient.all_finite(grads, implementation)
        errors = jnp.where(finite, 0, optax.safe_increment(state.notfinite_count))
        apply = finite | (errors > max_consecutive_errors)
        grads = _map(lambda g: gradient.enable_if(g, apply) if is_sparse_grad(g) else g, grads)
        updates, inner_state = tx.update(grads, state.inner_state, params, **extra)
        updates, inner_state = unless_skipped(apply, updates, inner_state, state.inner_state)
        total = jnp.where(finite, state.total_notfinite, optax.safe_increment(state.total_notfinite))
        return updates, optax.ApplyIfFiniteState(errors, finite, total, inner_state)

    return optax.GradientTransformationExtraArgs(
        optax.apply_if_finite(inner, max_consecutive_errors).init, update
    )


def first_occurrence(
    features: Iterable[str] | None = None, *, implementation: str | None = None
) -> optax.GradientTransformation:
    """Gives each row the gradient of its first occurrence alone. Chain it before the optimizer.

    This is FBGEMM's writeback: with `sgd(1.0)` and a gradient of `old - new`, a row becomes `new`.
    Occurrences are ordered by lookup, then by position in the ids, whichever feature they are in.

    Args:
      features: the features that may write; the others become read-only. By default, all.
      implementation: "xla", "triton", "pallas" or "numba"; None picks the fastest that can run.
    """
    names = None if features is None else names_of("features", features)

    def update(grads: Any, state: optax.EmptyState, params: Any = None) -> tuple[Any, optax.EmptyState]:
        known = [f.name for g in _leaves(grads) if is_sparse_grad(g) for f in gradient.layout_of(g).features]
        if not known:
            raise TypeError(
                "first_occurrence got no SparseGrad. "
                "Use jaxembed.value_and_grad, and chain it before jaxembed.optimizer, not inside."
            )
        if unknown := [name for name in names or () if name not in known]:
            raise ValueError(
                f"`features` names {unknown}, but the features are {abridge(dict.fromkeys(known))}."
            )
        keep = functools.partial(
            gradient.keep_first_occurrences, features=names, implementation=implementation
        )
        return _map(lambda g: keep(g) if is_sparse_grad(g) else g, grads), state

    return optax.GradientTransformation(optax.init_empty_state, update)


def _scaled(grad: jax.Array, factor: jax.Array) -> jax.Array:
    wide = widened(grad)
    return (wide * factor.astype(wide.dtype)).astype(grad.dtype)


def _leaves(grads: Any) -> list[Any]:
    return jax.tree.leaves(grads, is_leaf=is_sparse_grad)


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=is_sparse_grad)
