"""Binary search."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def last_where(holds: Callable[[jax.Array], jax.Array], count: int, zero: jax.Array) -> jax.Array:
    """Returns the last index below `count` at which `holds` is true, or 0 if there is none.

    `holds` must be true up to some index and false after it, and is never given an index out of range.
    `zero` is a scalar, or an array of zeros to run many searches at once.
    """

    def halve(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, span = state
        probe = low + (span >> 1)
        return jnp.where(holds(probe), probe, low), span - (span >> 1)

    return lax.fori_loop(0, (count - 1).bit_length(), halve, (zero, jnp.int32(count)))[0]
