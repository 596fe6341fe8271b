"""Undoes a cast of all parameters inside a loss, as far as it concerns tables.

Mixed precision maps `astype` over every leaf. A lookup of the result would need a 16-bit copy of each table,
and the cast would round a key map's integers. So tables that are rebuilt from cast leaves take their own
arrays back, and XLA drops the unused casts.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxembed.data.meshes import is_sharded


class Origin(tuple[Any, ...]):
    """The static part of a pytree node, which also remembers the node. It compares as a plain tuple.

    The reference is weak, because JAX's caches keep static parts and must not keep tracers.
    """

    node: weakref.ref[Any]

    @classmethod
    def of(cls, node: Any, static: Iterable[Any] = ()) -> Self:
        origin = cls(static)
        origin.node = weakref.ref(node)
        return origin


def uncast(new: Any, old: Any) -> Any:
    """Returns `old` if `new` has its shape but another dtype, which is a float. Otherwise returns `new`."""
    return old if _is_cast(new, old) else new


def uncast_token(new: Any, old: Any, new_stacks: Sequence[Any], old_stacks: Sequence[Any]) -> Any:
    """Is `uncast` for the token of these stacks. It is NaN if more than a cast was done to the leaves.

    The token's values differ in sign and size, so that scaling, clipping, rounding or noise changes some. A
    function may treat small leaves differently, so the start of each stack is compared too.
    """
    stacks = [pair for pair in zip(new_stacks, old_stacks, strict=True) if _is_cast(*pair)]
    if not (stacks or _is_cast(new, old)) or not isinstance(new, jax.Array):
        return new
    pairs = [(new, old), *((x[:1], y[:1]) for x, y in stacks if not is_sharded(x))]
    alike = [jnp.array_equal(x, y.astype(x.dtype), equal_nan=True) for x, y in lax.stop_gradient(pairs)]
    return _rejoin(new, old, jnp.where(jnp.stack(alike).all(), jnp.float32(1), jnp.nan))


def _is_cast(new: Any, old: Any) -> bool:
    return (
        isinstance(new, jax.Array)
        and hasattr(old, "dtype")
        and new.shape == old.shape
        and new.dtype != old.dtype
        and jnp.issubdtype(new.dtype, jnp.floating)
    )


@jax.custom_jvp
def _rejoin(new: jax.Array, old: jax.Array, factor: jax.Array) -> jax.Array:
    """Returns `old * factor`, whose gradient bypasses the cast. float16 would round a receipt to 0."""
    return old * factor


def _rejoin_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    (_, old, factor), (new_dot, old_dot, _) = primals, tangents
    if isinstance(new_dot, SymbolicZero) or isinstance(old_dot, SymbolicZero):  # as after `stop_gradient`
        return old * factor, SymbolicZero(jax.typeof(old * factor).to_tangent_aval())
    return old * factor, old_dot * factor


_rejoin.defjvp(_rejoin_jvp, symbolic_zeros=True)
