"""Whether a table's values lie in the range of the format that it is quantized to.

A row that is too large or not finite is always refused. A row that is too small loses its precision, which
does no harm next to rows of ordinary size. So those are refused only where they are most of a table's rows,
not counting rows of zeros.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.formats import Stack, format_of
from jaxembed.data import faults, validation
from jaxembed.ops.quantize import stacks as stacking

ZERO, FITTING, SMALL, LARGE = np.arange(4, dtype=np.int8)
_SAMPLE = 1024  # rows, by which an assignment judges the rest of its table


def sizes(values: jax.Array, format: str) -> jax.Array:
    """What each row is for `format`: `ZERO`, `FITTING`, `SMALL`, or `LARGE`, which includes not finite."""
    size = abs(values.astype(jnp.float32))
    smallest = 0.0 if str(values.dtype) == format else stacking.SMALLEST[format]
    kinds = jnp.where(size.max(1) < smallest, SMALL, FITTING)
    return jnp.where((size <= stacking.LARGEST[format]).all(1), jnp.where(size.any(1), kinds, ZERO), LARGE)


def estimate(stack: Stack, first_row: int, rows: int, replaced: jax.Array) -> jax.Array:
    """About how many more of a stored table's rows are small than fit, apart from the `replaced` ones."""
    step = -(-rows // _SAMPLE)
    sample = np.arange(0, rows, step)
    values = stacking.decode(jax.tree.map(lambda x: jnp.asarray(x)[first_row + sample], stack))
    gone = jnp.where((replaced >= 0) & (replaced % step == 0), replaced // step, len(sample))
    return _excess(sizes(values, format_of(stack)).at[gone].set(ZERO, mode="drop")) * step


def _excess(kinds: jax.Array) -> jax.Array:
    return (kinds == SMALL).sum() - (kinds == FITTING).sum()


def check(
    table: str, kinds: jax.Array, format: str, describe: Callable[[int], tuple[str, Any]], others: Any = 0
) -> jax.Array:
    """Raises if rows are refused. Under `jit`, returns which are.

    Args:
      table: its name.
      kinds: the `sizes` of the new rows.
      format: that they are quantized to.
      describe: gives the name of a new row, and its values.
      others: the `estimate` of the rows that stay.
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
        raise ValueError(f"{where} holds {worst:g}, but {limit}. Mend or prune the row, or {hint}.")
    if not validation.is_traced(small) and small.any():
        where, worst = _worst(*describe(int(small.argmax())))
        raise ValueError(f"{where} reaches only {worst:g}. {too_small}")
    faults.found(large, f"A row of table {table!r} cannot be quantized: {limit}.")
    faults.found(small, too_small)
    return large | small


def _worst(where: str, row: Any) -> tuple[str, float]:
    values = np.asarray(jax.lax.stop_gradient(row), np.float32)
    return where, values[np.abs(values).argmax()]
