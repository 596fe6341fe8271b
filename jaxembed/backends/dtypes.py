"""The dtypes in which ops and optimizers compute, chosen so that JAX's strict promotion mode accepts them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def wide(dtype: Any) -> Any:
    """Returns the dtype in which floats of `dtype` are summed, so that a sum does not stall or overflow."""
    return jnp.float32 if jnp.dtype(dtype).itemsize < 4 else dtype


def widened(x: Any) -> Any:
    """Casts `x` to its `wide` dtype. If it has that dtype already, it is returned as it is."""
    dtype = jnp.result_type(x)
    return x if wide(dtype) == dtype else x.astype(wide(dtype))


def joint_dtype(*arrays: Any) -> Any:
    """Returns the dtype to which the ops promote mixed operands: JAX's usual one, in its strict mode too."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays)


def promoted(*arrays: Any) -> list[jax.Array]:
    """Casts arrays to their `joint_dtype`."""
    dtype = joint_dtype(*arrays)
    return [lax.convert_element_type(array, dtype) for array in arrays]
