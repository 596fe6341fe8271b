"""Mistakes in traced inputs, which cannot be raised, and how they show in results.

A *fault* is a traced boolean that says whether an op's inputs are mistaken, or False where they could be
read and were checked. A faulty result holds the *marker* of its dtype, and has faulty offsets or lengths,
so that every later op finds the fault again.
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
    """Whether any of `wrong` is true. If that can be read, it is an error with the message `problem`."""

    def refuse(wrong: Any) -> None:
        if np.asarray(wrong).any():
            raise ValueError(problem)

    if not is_traced(wrong):
        refuse(wrong)
        return False
    fault = wrong.any()
    if jax.config.jax_disable_jit:  # `vmap` and `shard_map` still trace, but then run one step at a time
        jax.debug.callback(refuse, fault)
    return fault


def can_raise(*arrays: Any) -> bool:
    """Whether `found` would raise for a mistake in these arrays. A check that only explains needs that."""
    return jax.config.jax_disable_jit or not is_traced(*arrays)


def in_offsets(name: str, offsets: Any, capacity: int | None = None) -> Fault:
    """Whether traced offsets are negative, decrease or pass `capacity`. The caller checks any others."""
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
    """Whether a result of floats overflows. Integers keep the values that fit, and their offsets tell."""
    if not is_traced(offsets) or not jnp.issubdtype(dtype, jnp.inexact):
        return False
    return found(offsets[-1] > capacity, f"The result has more values than its `capacity` of {capacity}.")


def marker(dtype: Any) -> np.ndarray:
    """What `jnp.take` fills with: NaN, the most negative integer, the largest unsigned one, or True."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(jnp.iinfo(dtype).min or jnp.iinfo(dtype).max, dtype)
    return np.asarray(np.nan, dtype)


def spoil(x: Any, fault: Fault) -> jax.Array:
    """`x`, or on a fault its marker. `fault` may be a mask over the first axes. Gradients pass unchanged."""
    return x if fault is False else _spoil(*_alike(x, fault))


def guard(x: Any, fault: Fault) -> jax.Array:
    """`x` itself, with a gradient that on a fault is NaN, even where nothing was read."""
    if fault is False or not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return _guard(*_alike(x, fault))


def through(fault: Fault, function: Callable[..., jax.Array], *arrays: Any) -> jax.Array:
    """`function(*arrays)`, with the result and the gradients spoiled on a fault. XLA fuses both steps."""
    return spoil(function(*(guard(x, fault) for x in arrays)), fault)


def _alike(x: Any, fault: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Makes `fault` broadcast against `x`, and under `shard_map`, `x` vary wherever `fault` does."""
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
    """On a fault, 0, -1, -2 and so on, and last `capacity + 1`: every row is faulty, in any slice."""
    if fault is False:
        return offsets
    at = lax.iota(jnp.int32, len(offsets))
    return jnp.where(fault, jnp.where(at == len(at) - 1, jnp.int32(capacity + 1), -at), offsets)


def spoil_lengths(lengths: jax.Array, capacity: int, fault: Fault) -> jax.Array:
    """On a fault, the lengths of `spoil_offsets`: all -1 but the last, with a sum past `capacity`."""
    if fault is False:
        return lengths
    is_last = lax.iota(jnp.int32, lengths.size).reshape(lengths.shape) == lengths.size - 1
    return jnp.where(
        fault, jnp.where(is_last, jnp.int32(min(capacity + lengths.size, 2**31 - 1)), -1), lengths
    )


def void(offsets: Any, fault: Fault) -> Any:
    """How a kernel is told of a fault: every offset is -1.

    All rows are then empty and the whole result is padding, which the kernel fills with markers in the place
    of zeros. Its derivatives get the same offsets, and do likewise.
    """
    return offsets if fault is False else jnp.where(fault, -1, offsets)


def is_void(offsets: Any) -> Fault:
    return is_traced(offsets) and offsets[0] < 0


def blank(shape: tuple[int, ...], dtype: Any, offsets: Any) -> jax.Array:
    """Zeros, or markers if `offsets` are void."""
    return spoil(jnp.zeros(shape, dtype), is_void(offsets))
