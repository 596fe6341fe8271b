"""Argument checks that the quantization ops share."""

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.arithmetic.limits import ROUNDED_UP
from jaxembed.data import faults, packing, validation
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.ops.varying import check_not_split


def as_values(name: str, data: Any) -> jax.Array:
    """Converts `data` to a float array with at least one axis. All but 16-bit floats become float32."""
    array = _as_array(name, data)
    if array.dtype.kind == "c":
        raise TypeError(f"`{name}` has dtype {array.dtype}; only real numbers can be quantized.")
    return jnp.asarray(array, array.dtype if array.dtype in validation.FLOATS else jnp.float32)


def as_bytes(name: str, data: Any) -> jax.Array:
    array = _as_array(name, data)
    if array.dtype != jnp.uint8:
        raise TypeError(
            f"`{name}` has dtype {array.dtype}, but must be the uint8 array that quantizing gave. "
            "For bytes held in another type, pass its .view(numpy.uint8)."
        )
    return jnp.asarray(array)


def _as_array(name: str, data: Any) -> Any:
    if isinstance(data, Jagged | KeyedJagged):
        raise TypeError(f"`{name}` must be an array, but got a {type(data).__name__}; pass its `values`.")
    array = packing.as_array(name, data)
    if array.ndim == 0:
        raise ValueError(f"`{name}` is a scalar, but quantizing runs along a last axis; reshape it to [1].")
    check_not_split(name, array)
    return array


def refuse(name: str, x: jax.Array, wrong: jax.Array, problem: str) -> None:
    """Raises if any concrete value of `x` is `wrong`. The message is "`x[i]` is ..., but {problem}"."""
    if not validation.is_traced(x, wrong) and wrong.any():
        at = np.unravel_index(int(wrong.argmax()), wrong.shape)
        raise ValueError(f"`{name}[{', '.join(map(str, at))}]` is {float(x[at]):g}, but {problem}.")
    faults.found(wrong, f"`{name}` has a value that cannot be quantized: {problem}.")


def check_decodable(decode: Callable[[Any], jax.Array], packed: jax.Array, dtype: Any) -> None:
    """Checks that `dtype` has room for the values of `decode(jnp.float32)`."""
    if dtype == jnp.float16 and faults.can_raise(packed):
        size = abs(decode(jnp.float32))
        problem = (
            "`packed` holds a value past 65,504, where float16 ends; pass dtype=jnp.float32 or bfloat16."
        )
        faults.found((size > ROUNDED_UP) & jnp.isfinite(size), problem)


def format_name(name: str, value: Any, choices: Collection[str]) -> str:
    """Returns the name of a format that was given either by its name or as a dtype."""
    return validation.one_of(
        name, jnp.dtype(value).name if isinstance(value, type | np.dtype) else value, choices
    )


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"`{name}` must be a positive Python number, but got {value!r}.")
    return float(value)


def decoded_dim(dim: Any, width: int, most: int, size_of: Callable[[int], int]) -> int:
    """Checks that `dim` values encode to `width` bytes. If `dim` is None, returns `most`, all that fit."""
    if dim is None:
        return most
    dim = validation.whole_number("dim", dim, 0)
    if size_of(dim) != width:
        raise ValueError(
            f"`dim` is {dim}, which takes {size_of(dim)} bytes, but the last axis of `packed` has {width}. "
            "Pass the last dim of the original, and the options that it was quantized with."
        )
    return dim


def by_rows(function: Callable[[jax.Array], jax.Array], x: jax.Array, width: int, dtype: Any) -> jax.Array:
    """Applies a map from `[rows, dim]` to `[rows, width]` along the last axis, with no gradient."""
    if 0 in (x.size, width):
        return jnp.zeros((*x.shape[:-1], width), dtype)
    return function(lax.stop_gradient(x).reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], width)
