"""Computes MX4's scales and codes.

Numbers that may be subnormal are handled as bit patterns, because XLA flushes subnormals to zero on a CPU.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxembed.backends.arithmetic.floats import INFINITY, MAGNITUDE, ONE, bits_of, float_of
from jaxembed.backends.formats import Mx4, Mx4Rounding

NOT_FINITE = 255  # the scale of a group that holds a NaN or an infinity


def scale_of(largest: jax.Array, noise: jax.Array | None, mx4: Mx4, how: Mx4Rounding) -> jax.Array:
    """Returns a group's scale, given the bits of its largest magnitude.

    If `noise` holds random bits, the scale is rounded stochastically.
    """
    increment = how.increment if noise is None else jnp.maximum(_fraction(noise, mx4), how.increment)
    scale = jnp.clip((largest + increment >> 23) - (3 - mx4.fraction_bits), 0, 252)
    return jnp.where(largest < INFINITY, scale, NOT_FINITE)


def code_of(bits: jax.Array, scale: jax.Array, noise: jax.Array | None, mx4: Mx4) -> jax.Array:
    """Returns the code nearest to the float32 with these bits, or with `noise`, rounds stochastically."""
    magnitude, dropped, half = bits & MAGNITUDE, 23 - mx4.fraction_bits, mx4.smallest_normal / 2
    scaled = jnp.where(
        magnitude < ONE,
        magnitude.astype(jnp.float32) * float_of(jnp.maximum(105 - scale, 0) * ONE),
        float_of(magnitude) * float_of((254 - scale) * ONE),
    )
    if noise is None:
        scaled = float_of(bits_of(scaled) & -(1 << 15))  # so that the sum below cannot round up to a tie
        scaled = scaled if mx4.fraction_bits else jnp.where(scaled < mx4.smallest_normal, 0.0, scaled)
    # MX4's subnormals are mapped to [half, 2 * half), so that adjacent codes are equally far apart in bits.
    position = jnp.maximum(bits_of(scaled), bits_of(scaled * 0.5 + half)) - bits_of(half)
    position += 1 << dropped - 1 if noise is None else _fraction(noise, mx4)
    return (jnp.minimum(position >> dropped, 7) | bits >> 28 & 8) & jnp.where(scale == NOT_FINITE, 0, 15)


def value_of(code: jax.Array, scale: jax.Array, mx4: Mx4, dtype: Any) -> jax.Array:
    """Decodes the lowest four bits of `code`. A value outside the range of `dtype` is clamped to it."""
    moved = float_of(((code & 7) << 23 - mx4.fraction_bits) + bits_of(mx4.smallest_normal / 2))
    unscaled = jnp.minimum(bits_of(moved), bits_of(moved * 2 - mx4.smallest_normal))
    shift, most = (scale - 127) * ONE, bits_of(float(jnp.finfo(dtype).max))
    magnitude = jnp.where(
        unscaled < jnp.maximum(ONE - shift, 1),
        (float_of(unscaled) * 2.0**22).astype(jnp.int32) << jnp.minimum(scale, 3),
        jnp.minimum(unscaled + jnp.minimum(shift, 0), most - jnp.maximum(shift, 0)) + jnp.maximum(shift, 0),
    )
    bits = jnp.where(scale == NOT_FINITE, bits_of(jnp.nan), magnitude | (code & 8) << 28)
    return float_of(bits).astype(dtype)


def _fraction(noise: jax.Array, mx4: Mx4) -> jax.Array:
    """Scales random bits down to less than the distance, in a float32's bits, between adjacent codes."""
    return (noise >> 9 + mx4.fraction_bits).astype(jnp.int32)
