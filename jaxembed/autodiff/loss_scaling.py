"""Dynamic loss scaling for sparse gradients, with Flax's `DynamicScale` as its settings and state."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.autodiff import gradient
from jaxembed.autodiff.gradient import is_sparse_grad
from jaxembed.backends.dtypes import wide
from jaxembed.ops.varying import varying_axes

if TYPE_CHECKING:
    from flax.training.dynamic_scale import DynamicScale, DynamicScaleResult


def check(dynamic_scale: Any) -> None:
    from flax.training.dynamic_scale import DynamicScale  # Flax takes a while to import

    if not isinstance(dynamic_scale, DynamicScale):
        raise TypeError(
            f"`dynamic_scale` must be a flax.training.dynamic_scale.DynamicScale, but got "
            f"{dynamic_scale!r:.80}; pass DynamicScale(), or the one that the last step returned."
        )


def finish(old: "DynamicScale", loss: jax.Array, value: Any, grads: Any) -> "DynamicScaleResult":
    """Unscales the gradients of the scaled loss, disables them if any overflowed, and adjusts the scale."""
    from flax.training.dynamic_scale import DynamicScaleResult

    scale = jnp.asarray(old.scale, jnp.float32)

    def unscale(grad: Any) -> Any:
        if is_sparse_grad(grad):
            return grad / scale
        return grad.astype(wide(grad.dtype)) / scale.astype(wide(grad.dtype))

    grads = jax.tree.map(unscale, grads, is_leaf=is_sparse_grad)
    # The loss is computed before scaling, so if it is not finite, no other scale would have helped.
    is_judged = on_all_shards(jnp.isfinite(loss))
    is_finite = on_all_shards(gradient.all_finite(grads, None)) & is_judged
    grads = jax.tree.map(
        lambda x: gradient.enable_if(x, is_finite) if is_sparse_grad(x) else x, grads, is_leaf=is_sparse_grad
    )
    steps = jnp.asarray(old.fin_steps, jnp.int32)
    is_due = steps >= old.growth_interval
    grown = jnp.minimum(scale * jnp.float32(old.growth_factor), jnp.finfo(jnp.float32).max)
    shrunk = jnp.maximum(scale * jnp.float32(old.backoff_factor), jnp.float32(old.minimum_scale or 0))
    new = old.replace(
        scale=jnp.where(is_finite, jnp.where(is_due, grown, scale), jnp.where(is_judged, shrunk, scale)),
        fin_steps=jnp.where(is_judged, jnp.where(is_finite & ~is_due, steps + 1, 0), steps),
    )
    return DynamicScaleResult(new, is_finite, value, grads)


def on_all_shards(condition: jax.Array) -> jax.Array:
    """Returns whether `condition` holds on every shard of an enclosing `shard_map`.

    All shards must take a step or all must skip it, or their replicas would drift apart.
    """
    axes = tuple(sorted(varying_axes(condition)))
    return lax.pmin(condition.astype(jnp.int32), axes) > 0 if axes else condition
