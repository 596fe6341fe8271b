"""Quantizes tables block by block, without holding a whole table in memory."""

from collections.abc import Callable, Iterable

import jax
import numpy as np

from jaxembed.ops.quantize import stacks as stacking
from jaxembed.tables import ranges

_sizes = jax.jit(ranges.sizes, static_argnums=1)
_encode = jax.jit(stacking.encode, static_argnums=(1, 2))


def check_table(name: str, format: str, blocks: Iterable[slice], read: Callable[[slice], np.ndarray]) -> None:
    """Raises what `Tables.quantize` would, if `format` cannot hold the table's values."""
    sizes = np.concatenate([np.asarray(_sizes(read(block), format)) for block in blocks])
    ranges.check(name, sizes, format, lambda at: (f"Row {at} of table {name!r}", read(slice(at, at + 1))[0]))


def encode(rows: np.ndarray, format: str) -> list[np.ndarray]:
    """Quantizes float `rows`, and returns the columns to store."""
    return jax.device_get(jax.tree.leaves(_encode(rows, format, None)))
