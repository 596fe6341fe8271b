"""Fresh rows, whose values do not depend on where they are stored."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.tables.specs import TableSpec

type Initializer = Callable[[jax.Array, tuple[int, int], Any], jax.Array]

_BLOCK = 2**22  # numbers initialised at a time
_EXPECTED = "`init` must be a function of (key, shape, dtype), such as jax.nn.initializers.normal(0.01)"


def scaled_normal(key: jax.Array, shape: tuple[int, int], dtype: Any) -> jax.Array:
    """The default initializer: normal, with rows of length about 1."""
    return jax.random.normal(key, shape, dtype) / shape[1] ** 0.5


def check_initializer(init: Any) -> None:
    if not callable(init):
        raise TypeError(f"{_EXPECTED}, but got {init!r:.80}. For existing weights, use Tables.from_arrays.")


def table_keys(key: jax.Array, tables: Iterable[TableSpec]) -> jax.Array:
    """A key for each table, which depends on its name."""
    digests = b"".join(hashlib.blake2b(table.name.encode(), digest_size=4).digest() for table in tables)
    return jax.vmap(lambda name: jax.random.fold_in(key, name))(np.frombuffer(digests, "<u4"))


def initial_rows(keys: jax.Array, rows: jax.Array, dim: int, init: Initializer) -> jax.Array:
    """Fresh float32 rows, given each one's number and the key of its table."""

    def make_row(key: jax.Array, row: jax.Array) -> jax.Array:
        key = jax.random.fold_in(key, row)
        try:
            return init(key, (1, dim), jnp.float32).reshape(dim)
        except (TypeError, AttributeError) as error:
            raise TypeError(f"{_EXPECTED}, but {init!r:.80} gave no row of {dim}: {error}") from error

    return jax.vmap(make_row)(keys, rows)


def fill(shape: tuple[int, int], dtype: Any, dim: int, make: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """An array whose rows are `make(their numbers)`, asked for a few at a time as befits rows of `dim`."""
    height = shape[0]
    block = min(max(_BLOCK // dim, 1), height)

    def step(index: jax.Array, stack: jax.Array) -> jax.Array:
        first = jnp.minimum(index * block, height - block)  # the last block overlaps the one before
        return lax.dynamic_update_slice_in_dim(stack, make(first + jnp.arange(block)).astype(dtype), first, 0)

    return lax.fori_loop(0, -(-height // block), step, jnp.zeros(shape, dtype))
