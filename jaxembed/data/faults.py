"""Reports invalid traced inputs through the results, since an error cannot be raised under `jit`.

A *fault* is a traced boolean that is true if an op's inputs are invalid. It is the Python value False if the
inputs were concrete and have been checked. A faulty result is filled with its dtype's *marker*, such as NaN,
and has invalid offsets or lengths, so that every later op detects the fault too.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.data.validation import is_traced

type Fault = Any


def found(wrong: Any, problem: str) -> Fault:
    """Returns `wrong.any()` as a fault. If it is concrete and true, raises `ValueError(problem)`."""

    def refuse(wrong: Any) -> None:
        if np.asarray(wrong).any():
            raise ValueError(problem)

    if not is_traced(wrong):
        refuse(wrong)
        return False
    fault = wrong.any()
    # Without `jit`, `vmap` and `shard_map` still trace, but they run eagerly, so a callback can raise.
    if jax.config.jax_disable_jit:
        jax.debug.callback(refuse, fault)
    return fault


def can_raise(*arrays: Any) -> bool:
    """Returns whether `found` can raise for these arrays. If not, skip checks that only improve a message."""
    return jax.config.jax_disable_jit or not is_traced(*arrays)


def in_offsets(name: str, offsets: Any, capacity: int | None = None) -> Fault:
    """Returns whether traced offsets are negative, decrease or exceed `capacity`.

    Concrete offsets give False, so the caller must check them.
    """
    if not is_traced(offsets):
        return False
    wrong = offsets < jnp.pad(offsets[:-1], (1, 0))
    if capacity is None:
        return found(wrong, f"`{name}` is negative or decreases; pass where each row starts, from 0 up.")
    return found(
        wrong | (offsets > capacity),
        f"The offsets of `{name}` are negative, decrease or pass its capacity of {capacity}. Correct them, "
        "or make it with a larger `capacity`.",
    )


def in_result(offsets: Any, capacity: int, dtype: Any) -> Fault:
    """Returns whether a float result overflows `capacity`.

    An integer result is not marked: it keeps the values that fit, and its offsets show the overflow.
    """
    if not is_traced(offsets) or not jnp.issubdtype(dtype, jnp.inexact):
        return False
    return found(offsets[-1] > capacity, f"The result has more values than its `capacity` of {capacity}.")


def marker(dtype: Any) -> np.ndarray:
    """Returns `jnp.take`'s fill value: NaN, the most negative integer, the largest unsigned one, or True."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(jnp.iinfo(dtype).min or jnp.iinfo(dtype).max, dtype)
    return np.asarray(np.nan, dtype)


def spoil(x: Any, fault: Fault) -> jax.Array:
    """Returns `x`, or its dtype's marker where `fault` is true. Gradients pass through unchanged.

    `fault` is a scalar, or a mask over the leading axes.
    """
    return x if fault is False else _spoil(*_alike(x, fault))


def guard(x: Any, fault: Fault) -> jax.Array:
    """Returns `x` unchanged, but on a fault makes its whole gradient NaN, even for unread entries."""
    if fault is False or not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return _guard(*_alike(x, fault))


def through(fault: Fault, function: Callable[..., jax.Array], *arrays: Any) -> jax.Array:
    """Calls `function(*arrays)`, and on a fault marks the result and the gradients. XLA fuses both steps."""
    return spoil(function(*(guard(x, fault) for x in arrays)), fault)


def _alike(x: Any, fault: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Reshapes `fault` to broadcast against `x`. Under `shard_map`, makes `x` vary wherever `fault` does."""
    x = jnp.asarray(x)
    axes = jax.typeof(fault).manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    x = lax.pcast(x, tuple(sorted(axes)), to="varying") if axes else x
    return x, fault.reshape(fault.shape + (1,) * (x.ndim - fault.ndim))


@jax.custom_jvp
def _spoil(x: jax.Array, fault: jax.Array) -> jax.Array:
    return jnp.where(fault, marker(x.dtype), x)


@jax.custom_jvp
def _guard(x: jax.Array, fault: jax.Array) -> jax.Array:
    return x


@_guard.defjvp
def _guard_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, fault = primals
    return _guard(x, fault), tangents[0] * jnp.where(fault, marker(x.dtype), np.ones((), x.dtype))


_spoil.defjvp(lambda primals, tangents: (_spoil(*primals), tangents[0]))


def spoil_offsets(offsets: Any, capacity: int, fault: Fault) -> jax.Array:
    """On a fault, replaces the offsets with `0, -1, -2, ..., capacity + 1`, so every slice is invalid."""
    if fault is False:
        return offsets
    at = lax.iota(jnp.int32, offsets.shape[0])
    return jnp.where(fault, jnp.where(at == at.shape[0] - 1, jnp.int32(capacity + 1), -at), offsets)


def spoil_lengths(lengths: jax.Array, capacity: int, fault: Fault) -> jax.Array:
    """On a fault, replaces the lengths with those of `spoil_offsets`: -1s, then one that overflows."""
    if fault is False:
        return lengths
    is_last = lax.iota(jnp.int32, lengths.size).reshape(lengths.shape) == lengths.size - 1
    return jnp.where(
        fault, jnp.where(is_last, jnp.int32(min(capacity + lengths.size, 2**31 - 1)), -1), lengths
    )


def void(offsets: Any, fault: Fault) -> Any:
    """Sets every offset to -1 on a fault, which is how a kernel is told of the fault.

    All rows are then empty and the whole result is padding, which the kernel fills with markers instead of
    zeros. The derivative kernels get the same offsets, and do the same.
    """
    return offsets if fault is False else jnp.where(fault, -1, offsets)


def is_void(offsets: Any) -> Fault:
    return is_traced(offsets) and offsets[0] < 0


def blank(shape: tuple[int, ...], dtype: Any, offsets: Any) -> jax.Array:
    """Returns zeros, or markers if `void` has set `offsets` to -1."""
    return spoil(jnp.zeros(shape, dtype), is_void(offsets))
