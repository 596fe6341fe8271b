"""Conversions between float32 values and their bit patterns as int32."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ONE = 1 << 23  # adding this to the bits of a float32 adds one to its exponent
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000


def bits_of(x: Any) -> Any:
    if isinstance(x, float):
        return int(np.float32(x).view(np.int32))
    return lax.bitcast_convert_type(jnp.asarray(x, jnp.float32), jnp.int32)


def float_of(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
