"""Handles values that are outside the range of a quantized format, or of the dtype they are decoded to."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxembed.backends.arithmetic.mx4 import value_of
from jaxembed.backends.formats import Mx4

NAN_WORD = 0xFFFFFFFF  # four e4m3 NaNs; it fills a row of an fp8 table whose values did not fit
ROUNDED_UP = 2.0**16 + 2**9  # the most that a float16 can decode to, after a format has rounded it up


def narrow(x: jax.Array, dtype: Any) -> jax.Array:
    """Casts decoded float32 values to `dtype`.

    A value that overflows only because quantizing rounded it up is clamped to the largest finite value.
    A finite value that is larger still becomes NaN.
    """
    if dtype == jnp.float32:
        return x
    most, size = float(jnp.finfo(dtype).max), jnp.abs(x)
    values = jnp.where(size < jnp.inf, jnp.minimum(jnp.maximum(x, -most), most), x)
    if dtype == jnp.float16:
        values = jnp.where((size > ROUNDED_UP) & (size < jnp.inf), jnp.nan, values)
    return values.astype(dtype)


def mx4_value(code: jax.Array, scale: jax.Array, mx4: Mx4, dtype: Any) -> jax.Array:
    """Decodes MX4 codes to `dtype`. Only float16 needs `narrow`, because it has less range than MX4."""
    if dtype == jnp.float16:
        return narrow(value_of(code, scale, mx4, jnp.float32), dtype)
    return value_of(code, scale, mx4, dtype)
