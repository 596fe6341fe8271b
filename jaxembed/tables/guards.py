"""Adds hints to the errors that JAX raises before any jaxembed code can run.

When Optax or a user maps over the leaves of a gradient, or `jit` rejects a result, JAX raises without calling
jaxembed. Its message prints the name of a leaf's dtype or of a class, so the hint is put into those names.
Some of JAX's errors for operators and methods print neither, so a `Tripwire` leaf refuses those first.
"""

from typing import Any, ClassVar, NoReturn, Self

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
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

    def ignoring_casts(self, shape: tuple[int, ...]) -> jax.Array:
        """Returns a sealed constant whose `astype` does nothing. It is concrete even under `jit`."""
        zeros: Any = np.zeros((*shape, 1), np.uint32)
        with jax.core.eval_context():
            sealed: Any = jax.random.wrap_key_data(zeros, impl=self._impl)
        sealed.astype = lambda *_, **__: self.ignoring_casts(shape)
        return sealed

    @staticmethod
    def open(sealed: jax.Array, dtype: Any) -> jax.Array:
        return lax.bitcast_convert_type(jax.random.key_data(sealed)[..., 0], dtype)


class Tripwire(np.ndarray):
    """A leaf that JAX takes for a NumPy array, but whose operators and methods raise a subclass's `hint`."""

    hint: ClassVar[str]

    @classmethod
    def of_shape(cls, shape: tuple[int, ...]) -> Self:
        return np.zeros(shape, np.int32).view(cls)

    @classmethod
    def renewed(cls, leaf: Any) -> Any:
        """Returns a tripwire for the array that a transformation made of one. A placeholder is kept."""
        if not isinstance(leaf, jax.Array | np.ndarray):
            return leaf
        # The leaves were tested one by one, or were each given a random key.
        if leaf.dtype == bool or jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            raise TypeError(cls.hint)
        return cls.of_shape(leaf.shape)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError(self.hint)

    __array_ufunc__ = astype = conj = ravel = flatten = _refuse
    real = imag = property(_refuse)

    def __repr__(self) -> str:
        return f"<{self.hint}>"

    __str__ = __repr__


class HintInRepr(type):
    """A metaclass that adds a class's `hint` to its repr, so that the hint shows in JAX's error messages."""

    hint: str

    def __repr__(cls) -> str:
        return f"<class '{cls.__name__}' ({cls.hint})>"
