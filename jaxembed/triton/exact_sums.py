"""Sums of float32 to which all programs add, and whose bits do not depend on the order in which they do.

A sum is 32 integers of 64 bits, its *limbs*, each for eight exponents. A term goes whole into one of them,
by an integer atomic, so nothing is rounded until the end. A limb has room for 2**32 terms. One more integer
counts the terms that are not finite.
"""

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

_LIMBS = tl.constexpr(32)


def zeros(size: int) -> jax.Array:
    """Returns `size` empty sums. Each limb is two words, since JAX may have no int64."""
    return jnp.zeros((_LIMBS.value + 1, size, 2), jnp.int32)


@triton.jit
def add_exactly(sums: tl.tensor, index: tl.tensor, x: tl.tensor, SIZE: tl.constexpr) -> None:
    """Adds each of `x` to the sum at its `index`, of `SIZE` in all."""
    bits = x.to(tl.int32, bitcast=True)
    exponent = (bits >> 23) & 255
    term = ((bits & 0x7FFFFF) | 0x800000) << (exponent & 7)
    term = tl.where((bits < 0) & (exponent != 255), -term, term)
    limb = tl.where(exponent == 255, _LIMBS, exponent >> 3).to(tl.int64)
    cells = sums.to(tl.pointer_type(tl.int64)) + limb * SIZE + index
    tl.atomic_add(cells, term.to(tl.int64), exponent != 0, sem="relaxed")  # subnormals count as zero


def rounded(sums: jax.Array) -> jax.Array:
    """Returns the sums as float32, and NaN for any that had a term that was not finite."""
    low, high = sums[..., 0], sums[..., 1]
    carried = high + (low < 0).astype(high.dtype)
    limbs = carried.astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)
    limbs, faults = limbs[:-1], limbs[-1]
    units = 8 * np.arange(_LIMBS.value, dtype=np.int32)[:, None] - 150
    return jnp.where(faults == 0, jnp.ldexp(limbs, units).sum(0), jnp.nan)
