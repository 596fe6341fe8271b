"""Adds hints to the errors that JAX raises before any jaxembed code can run.

When Optax or a user maps over the leaves of a gradient, or `jit` rejects a result, JAX raises without calling
jaxembed. Its message prints the name of a leaf's dtype or of a class, so the hint is put into those names.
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


class HintInRepr(type):
    """A metaclass that adds a class's `hint` to its repr, so that the hint shows in JAX's error messages."""

    hint: str

    def __repr__(cls) -> str:
        return f"<class '{cls.__name__}' ({cls.hint})>"
