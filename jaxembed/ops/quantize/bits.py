"""Arithmetic that gives the same bits on every platform, and packing codes into bytes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.arithmetic.floats import MAGNITUDE, ONE, bits_of, float_of
from jaxembed.ops.varying import vary_like


def divide(a: Any, b: Any) -> jax.Array:
    """Returns `a / b` in float32 for a positive `b`, correctly rounded where all three are normal numbers.

    XLA's own division is not: it multiplies by the inverse of a constant, and is approximate on a GPU.
    """
    top, bottom = (jnp.asarray(bits_of(x), jnp.int32) for x in (a, b))
    numerator, denominator = top % ONE + ONE, bottom % ONE + ONE
    is_less = (numerator < denominator).astype(jnp.int32)
    numerator <<= is_less
    quotient = (numerator.astype(jnp.float32) / denominator.astype(jnp.float32) * ONE).astype(jnp.int32)
    remainder = numerator * ONE - quotient * denominator  # small, so the overflows cancel
    quotient += (2 * remainder + denominator) // (2 * denominator)
    exponents = (top & MAGNITUDE) >> 23, bottom >> 23
    exponent = exponents[0] - exponents[1] + 127 - is_less
    normal = jnp.stack(jnp.broadcast_arrays(*exponents, exponent))
    exact = float_of((exponent - 1) * ONE + quotient | top & ~MAGNITUDE)
    return jnp.where(((normal > 0) & (normal < 255)).all(0), exact, float_of(top) / float_of(bottom))


def encode_float(x: jax.Array, exponent_bits: int, fraction_bits: int, bias: int, most: float) -> jax.Array:
    """Returns the int32 code of the nearest small float, ties to even. NaN and overflows become `most`."""
    bits, dropped = bits_of(x), 23 - fraction_bits
    magnitude = jnp.minimum(bits & MAGNITUDE, bits_of(most))
    rebased = magnitude - (127 - bias) * ONE
    normal = (rebased + (1 << dropped - 1) - 1 + (rebased >> dropped & 1)) >> dropped
    coarse = 2.0 ** (1 - bias + dropped)  # its last bit is worth one subnormal
    subnormal = bits_of(float_of(magnitude) + coarse) - bits_of(coarse)
    return jnp.where(rebased < ONE, subnormal, normal) | (bits >> 31 & 1) << exponent_bits + fraction_bits


def decode_float(codes: jax.Array, exponent_bits: int, fraction_bits: int, bias: int) -> jax.Array:
    """Decodes a small float format that has no codes for infinity or NaN to float32."""
    sign = 1 << exponent_bits + fraction_bits
    magnitude = codes.astype(jnp.int32) & sign - 1
    normal = float_of((magnitude << 23 - fraction_bits) + (127 - bias) * ONE)
    subnormal = magnitude.astype(jnp.float32) * 2.0 ** (1 - bias - fraction_bits)
    values = jnp.where(magnitude < 1 << fraction_bits, subnormal, normal)
    return jnp.where(codes & sign != 0, -values, values)


def pack(codes: jax.Array, bits: int) -> jax.Array:
    """Packs the codes along the last axis into bytes, lowest bits first. They must fill whole bytes."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    by_byte = codes.astype(jnp.uint8).reshape(*codes.shape[:-1], -1, len(shifts))
    return (by_byte << np.expand_dims(shifts, tuple(range(codes.ndim)))).sum(-1, dtype=jnp.uint8)


def unpack(packed: jax.Array, bits: int) -> jax.Array:
    """The inverse of `pack`, for unsigned integers of any width."""
    shifts = np.arange(0, 8 * packed.dtype.itemsize, bits, dtype=packed.dtype)
    codes = packed[..., None] >> np.expand_dims(shifts, tuple(range(packed.ndim))) & (1 << bits) - 1
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * len(shifts))


def pad_to(x: jax.Array, width: int) -> jax.Array:
    """Pads the last axis of `x` with zeros to `width`."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])


def straight_through(x: jax.Array, rounded: jax.Array) -> jax.Array:
    """Returns `rounded`, but passes gradients to `x`: the straight-through estimator."""
    return _straight_through(vary_like(x, rounded), rounded)


@jax.custom_jvp
def _straight_through(x: jax.Array, rounded: jax.Array) -> jax.Array:
    return rounded


_straight_through.defjvp(lambda primals, tangents: (_straight_through(*primals), tangents[0]))
