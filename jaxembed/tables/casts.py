"""Undoes a cast of all parameters inside a loss, as far as it concerns tables.

Mixed precision maps `astype` over every leaf. A lookup of the result would need a 16-bit copy of each table,
and the cast would round a key map's integers. So tables that are rebuilt from cast leaves take their own
arrays back, and XLA drops the unused casts.
"""

import weakref
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero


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


def uncast_token(new: Any, old: Any) -> Any:
    """Is `uncast` for a `LoggedStack`'s token, which shows what else was done to the leaves."""
    return _rejoin(new, old) if _is_cast(new, old) else new


def _is_cast(new: Any, old: Any) -> bool:
    return (
        isinstance(new, jax.Array)
        and hasattr(old, "dtype")
        and new.shape == old.shape
        and new.dtype != old.dtype
        and jnp.issubdtype(new.dtype, jnp.floating)
    )


@jax.custom_jvp
def _rejoin(new: jax.Array, old: jax.Array) -> jax.Array:
    """Returns `old`, whose gradient bypasses the cast, since float16 would round a receipt to zero."""
    return old


def _rejoin_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    (new, old), (new_dot, old_dot) = primals, tangents
    if isinstance(new_dot, SymbolicZero) or isinstance(old_dot, SymbolicZero):  # as after `stop_gradient`
        return old, SymbolicZero(jax.typeof(old).to_tangent_aval())
    # If more than a cast was done, a NaN spoils the receipts, and `value_and_grad` reports the misuse.
    return old, old_dot * jnp.where(new == old.astype(new.dtype), jnp.float32(1), jnp.nan)


_rejoin.defjvp(_rejoin_jvp, symbolic_zeros=True)
