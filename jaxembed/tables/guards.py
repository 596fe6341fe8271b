"""Makes misuse fail with a hint, in the places where JAX raises before any code of ours can.

Wherever our code runs, it raises a plain error. But when Optax or a user maps over the leaves of a gradient,
or `jit` rejects a result, JAX calls nothing of ours. All that we can choose there is what its own message
prints: the name of a leaf's dtype, and the name of a class.
"""

from typing import Any, NoReturn

import jax
import jax.extend.random
import jax.numpy as jnp
from jax import lax


class Seal:
    """Wraps 32-bit arrays in a dtype that crosses `jit`, `scan` and `shard_map` but has no arithmetic."""

    def __init__(self, name: str, hint: str) -> None:
        def refuse(*_: Any) -> NoReturn:
            raise TypeError(hint)

        self._impl = jax.extend.random.define_prng_impl(
            key_shape=(1,),
            seed=refuse,
            split=refuse,
            random_bits=refuse,
            fold_in=refuse,
            name=name,
            tag=hint,
        )

    def close(self, x: jax.Array) -> jax.Array:
        return jax.random.wrap_key_data(lax.bitcast_convert_type(x, jnp.uint32)[..., None], impl=self._impl)

    @staticmethod
    def open(sealed: jax.Array, dtype: Any) -> jax.Array:
        return lax.bitcast_convert_type(jax.random.key_data(sealed)[..., 0], dtype)


class Advising(type):
    """The metaclass of classes whose name, in a foreign error message, is followed by their `hint`."""

    hint: str

    def __repr__(cls) -> str:
        return f"<class '{cls.__name__}' ({cls.hint})>"
