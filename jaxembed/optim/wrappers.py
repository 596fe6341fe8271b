"""Wrappers for any rule: a limit on the norm of rows, and 16-bit state."""

import contextlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxembed.backends import dtypes, optimizer_ir
from jaxembed.optim import admission, rowwise
from jaxembed.optim.assignment import check_is_rule, with_standard_promotion
from jaxembed.optim.state import leaf_names


def with_max_norm(tx: optax.GradientTransformation, max_norm: float) -> optax.GradientTransformationExtraArgs:
    """After `tx` updates a row, scales the row down to a norm of at most `max_norm`."""
    check_is_rule("tx", tx)
    rowwise.check_range(max_norm=max_norm)
    if rowwise.is_zero(max_norm):
        raise ValueError("`max_norm` must be positive, but got 0; for no limit, use `tx` as it is.")

    def limit(change: jax.Array, w: jax.Array) -> jax.Array:
        change, w = dtypes.widened(change), dtypes.widened(w)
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

    `fused` rounds the state stochastically, as it does 16-bit tables, so that small changes to a moving
    average are not lost.

    Args:
      tx: any rule.
      dtype: bfloat16 or float16. The squares of small gradients vanish in float16, so it is refused for
        state that the update divides by, such as Adam's `nu`.
      fields: the state fields to store in 16 bits, such as `["mu"]`. By default, all per-element fields.
    """
    check_is_rule("tx", tx)
    if dtype is None or not optimizer_ir.is_narrow(jnp.dtype(dtype)):
        raise TypeError(f"`dtype` must be bfloat16 or float16, but got {dtype!r}.")
    inner = optax.with_extra_args_support(tx)
    rows = optimizer_ir.probe(2)
    probed = jax.eval_shape(inner.init, rows)
    pairs = list(zip(leaf_names(probed), jax.tree.leaves(probed), strict=True))
    offered = [name for name, x in pairs if (x.shape, x.dtype) == (rows.shape, rows.dtype)]
    chosen = offered if fields is None else [fields] if isinstance(fields, str) else list(fields)
    if not chosen or set(chosen) - set(offered):
        raise ValueError(
            f"`fields` is {fields!r}, but the float32 state that `tx` has per element is {offered}. "
            "Choose from those fields, or if there is none, use `tx` as it is."
        )
    narrowed = jax.tree.unflatten(jax.tree.structure(probed), [name in chosen for name, _ in pairs])

    def init(params: optax.Params) -> Any:
        def cast(narrow: bool, part: Any) -> Any:
            return jax.tree.map(lambda x: x.astype(dtype), part) if narrow else part

        return jax.tree.map(cast, narrowed, inner.init(params))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        wide = jax.tree.map(lambda x: x.astype(optimizer_ir.widened(x.dtype)), state)
        changes, new = inner.update(grads, wide, params, **extra)
        # Under `fused` this cast does nothing: it passes float32 state, and rounds the result itself.
        leaves = [x.astype(old.dtype) for x, old in zip(*map(jax.tree.leaves, (new, state)), strict=True)]
        return changes, jax.tree.unflatten(jax.tree.structure(new), leaves)

    rule = optax.GradientTransformationExtraArgs(init, update)
    # A rule that needs extra arguments raises TypeError here, and `fused` checks it later instead.
    with contextlib.suppress(TypeError):
        admission.check_float16_state(with_standard_promotion(rule), 2, {})
    return rule
