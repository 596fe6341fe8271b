"""What becomes of values past the limits of a format, or of the dtype that they are decoded to."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxembed.backends.arithmetic.mx4 import value_of
from jaxembed.backends.formats import Mx4

NAN_WORD = 0xFFFFFFFF  # fills a row of an fp8 table that could not be stored: four of e4m3's NaN
ROUNDED_UP = 2.0**16 + 2**9  # the most that a float16 can decode to, after a format has rounded it up


def narrow(x: jax.Array, dtype: Any) -> jax.Array:
    """Casts float32 values. What rounding took past the largest becomes that, and any larger value NaN."""
    if dtype == jnp.float32:
        return x
    most, size = float(jnp.finfo(dtype).max), jnp.abs(x)
    values = jnp.where(size < jnp.inf, jnp.minimum(jnp.maximum(x, -most), most), x)
    if dtype == jnp.float16:
        values = jnp.where((size > ROUNDED_UP) & (size < jnp.inf), jnp.nan, values)
    return values.astype(dtype)


def mx4_value(code: jax.Array, scale: jax.Array, mx4: Mx4, dtype: Any) -> jax.Array:
    """`value_of`, narrowed. Only float16 has less range than MX4."""
    if dtype == jnp.float16:
        return narrow(value_of(code, scale, mx4, jnp.float32), dtype)
    return value_of(code, scale, mx4, dtype)
