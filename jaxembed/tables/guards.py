"""Makes misuse fail with advice, in code that is not ours.

Optax and users reach into pytrees with `jax.tree.map`, where we get no say. What we can choose is what
JAX prints when it refuses: the name of a leaf's dtype, and the name of a class.
"""

from typing import Any, NoReturn

import jax
import jax.extend.random
import jax.numpy as jnp
from jax import lax


class Seal:
    """Wraps 32-bit arrays in a dtype that crosses `jit`, `scan` and `shard_map` but has no arithmetic."""

    def __init__(self, name: str, advice: str) -> None:
        def refuse(*_: Any) -> NoReturn:
            raise TypeError(advice)

        self._impl = jax.extend.random.define_prng_impl(
            key_shape=(1,),
            seed=refuse,
            split=refuse,
            random_bits=refuse,
            fold_in=refuse,
            name=name,
            tag=advice,
        )

    def close(self, x: jax.Array) -> jax.Array:
        return jax.random.wrap_key_data(lax.bitcast_convert_type(x, jnp.uint32)[..., None], impl=self._impl)

    @staticmethod
    def open(sealed: jax.Array, dtype: Any) -> jax.Array:
        return lax.bitcast_convert_type(jax.random.key_data(sealed)[..., 0], dtype)


class Advising(type):
    """The metaclass of classes whose name, in a foreign error message, is followed by their `_ADVICE`."""

    _ADVICE: str

    def __repr__(cls) -> str:
        return f"<class '{cls.__name__}' ({cls._ADVICE})>"
