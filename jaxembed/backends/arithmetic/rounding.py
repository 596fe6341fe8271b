"""Stochastic rounding from float32 to 16 bits. Triton's kernels draw the same random bits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SMALLEST_NORMAL_HALF = 2.0**-14


def scramble(x: jax.Array) -> jax.Array:
    """Hashes uint32 values with a bijection in which every output bit depends on every input bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def random_bits(rows: jax.Array, columns: jax.Array, seed: jax.Array) -> jax.Array:
    """Returns a pseudorandom uint32 for each row and column. All arguments are uint32."""
    return scramble(scramble(rows ^ seed) + columns * np.uint32(0x9E3779B9))


def round_stochastically(x: jax.Array, dtype: Any, noise: jax.Array) -> jax.Array:
    """Rounds `x` up or down by the random bits `noise`, with odds that keep its expected value."""
    if dtype == jnp.bfloat16:
        rounded = _add_and_truncate(x, noise, 16)
    else:
        # Subnormals have the spacing of the smallest normals, so they are shifted up, rounded and moved back.
        shift = jnp.where(
            abs(x) < _SMALLEST_NORMAL_HALF, jnp.where(x < 0, -1.0, 1.0) * _SMALLEST_NORMAL_HALF, 0
        )
        rounded = _add_and_truncate(x + shift.astype(jnp.float32), noise, 13) - shift.astype(jnp.float32)
    return jnp.where(jnp.isnan(x), x, rounded).astype(dtype)


def _add_and_truncate(x: jax.Array, noise: jax.Array, dropped_bits: int) -> jax.Array:
    bits = lax.bitcast_convert_type(x, jnp.uint32) + (noise >> (32 - dropped_bits))
    return lax.bitcast_convert_type(bits >> dropped_bits << dropped_bits, jnp.float32)
