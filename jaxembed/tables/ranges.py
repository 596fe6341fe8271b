"""Checks that a table's values lie in the range of the format that it is quantized to.

A row that is too large or not finite is always refused. A row that is too small loses its precision, which
does no harm next to rows of ordinary size. So small rows are refused only if they are the majority of a
table's nonzero rows.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.formats import Stack
from jaxembed.data import faults, validation
from jaxembed.data.specs import TableSpec
from jaxembed.ops.quantize import stacks as stacking

ZERO, FITTING, SMALL, LARGE = np.arange(4, dtype=np.int8)
_SAMPLE = 1024  # the most rows that `assign` samples, to estimate how many of the table's rows are small


def sizes(values: jax.Array, format: str) -> jax.Array:
    """Classifies each row for `format` as `ZERO`, `FITTING`, `SMALL` or `LARGE` (includes not finite)."""
    size = abs(values.astype(jnp.float32))
    smallest = 0.0 if str(values.dtype) == format else stacking.SMALLEST[format]
    kinds = jnp.where(size.max(1) < smallest, SMALL, FITTING)
    return jnp.where((size <= stacking.LARGEST[format]).all(1), jnp.where(size.any(1), kinds, ZERO), LARGE)


def encode_checked(
    table: TableSpec, format: str, read: Callable[[Any], Stack], ids: Any, values: Any
) -> Stack:
    """Checks the range of the rows of an `assign`, and encodes them. `read(rows)` returns stored rows."""
    step = -(-table.rows // _SAMPLE)
    sample = sizes(stacking.decode(read(np.arange(0, table.rows, step, dtype=np.int32))), format)
    replaced = jnp.where((ids >= 0) & (ids % step == 0), ids // step, len(sample))
    others = _excess(sample.at[replaced].set(ZERO, mode="drop")) * step
    kinds = jnp.where(ids >= 0, sizes(values, format), ZERO)
    lost = check(table.name, kinds, format, lambda at: (f"`rows[{at}]`", values[at]), others)
    # The result depends on the sample, so XLA reads the sample before the write and need not copy the table.
    return stacking.encode(faults.spoil(values, lost), format, None)


def _excess(kinds: jax.Array) -> jax.Array:
    return (kinds == SMALL).sum() - (kinds == FITTING).sum()


def check(
    table: str, kinds: Any, format: str, describe: Callable[[int], tuple[str, Any]], others: Any = 0
) -> jax.Array:
    """Raises if any new row is out of range. Under `jit`, returns a mask of those rows instead.

    Args:
      table: the table's name.
      kinds: the result of `sizes` for the new rows.
      format: the format that they are quantized to.
      describe: given a new row's index, returns its name for the error message, and its values.
      others: an estimate of `SMALL` rows minus `FITTING` rows, among the rows that are not replaced.
    """
    large, small = kinds == LARGE, (kinds == SMALL) & (_excess(kinds) + others > 0)
    limit = f"{format} holds finite values up to {stacking.LARGEST[format]:g}"
    better = '"int8" or "bfloat16"' if format == "fp8" else '"bfloat16"'
    too_small = (
        f"Most rows of table {table!r} have no value as large as {stacking.SMALLEST[format]:.2g}, below "
        f"which {format} loses its precision, or gives zeros. Choose {better} for it, or prune those rows."
    )
    if not validation.is_traced(large) and large.any():
        where, worst = _worst(*describe(int(large.argmax())))
        hint = 'choose "bfloat16" for this table' if np.isfinite(worst) else "check the training that made it"
        raise ValueError(f"{where} holds {worst:g}, but {limit}. Fix or prune the row, or {hint}.")
    if not validation.is_traced(small) and small.any():
        where, worst = _worst(*describe(int(small.argmax())))
        raise ValueError(f"{where} reaches only {worst:g}. {too_small}")
    faults.found(large, f"A row of table {table!r} cannot be quantized: {limit}.")
    faults.found(small, too_small)
    return large | small


def _worst(where: str, row: Any) -> tuple[str, float]:
    values = np.asarray(jax.lax.stop_gradient(row), np.float32)
    return where, values[np.abs(values).argmax()]
