"""Reductions over each jagged row."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxembed.backends import dtypes, registry
from jaxembed.backends.dispatch import op
from jaxembed.data import faults
from jaxembed.data.jagged import Jagged
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.jagged.dense import check_width, unpad
from jaxembed.ops.jagged.tiles import Rows


def jagged_sum(x: Jagged, *, implementation: str | None = None) -> jax.Array:
    """The sum of each row, `[rows, ...]`. Floats are added in float32, with the same bits on every run.

    Integers and booleans are summed as `jax.numpy.sum` does, always by XLA.

    >>> jagged_sum(Jagged.from_lists([[1.0, 2.0], [], [4.0]]))
    Array([3., 0., 4.], dtype=float32)
    """
    offsets = _checked_offsets(x)
    total = _reduce(x.values, offsets, False, implementation)
    return total.astype(x.values.dtype) if _is_float(x.values) else total


def jagged_mean(x: Jagged, *, implementation: str | None = None) -> jax.Array:
    """The mean of each row, `[rows, ...]`. An empty row gives 0.

    >>> jagged_mean(Jagged.from_lists([[1, 2], [], [4]]))
    Array([1.5, 0. , 4. ], dtype=float32)
    """
    offsets = _checked_offsets(x)
    values = x.values if jnp.issubdtype(x.values.dtype, jnp.inexact) else x.values.astype(float)
    total = _reduce(values, offsets, False, implementation)
    counts = jnp.maximum(layout.lengths_of(x), 1).astype(total.dtype)
    return (total / layout.along_rows(counts, total)).astype(values.dtype)


def jagged_max(x: Jagged, *, implementation: str | None = None) -> jax.Array:
    """The maximum of each row, `[rows, ...]`. An empty row gives 0, and ties share the gradient equally.

    >>> jagged_max(Jagged.from_lists([[-3.0, -2.0], [], [4.0]]))
    Array([-2.,  0.,  4.], dtype=float32)
    """
    offsets = _checked_offsets(x)
    highest = _reduce(x.values, offsets, True, implementation)
    highest = layout.where(jnp.asarray(layout.lengths_of(x) > 0), highest).astype(x.values.dtype)
    return faults.spoil(highest, faults.is_void(offsets))


def batched_dense_vec_jagged_2d_mul(
    vectors: Any, x: Jagged, *, truncate: bool = False, implementation: str | None = None
) -> jax.Array:
    """Weighted sums of each row, one for each head.

    Args:
      vectors: `[rows * heads, width]`, the weights of the values of each row, and then any padding.
      x: values `[capacity, heads * dim]`.
      truncate: allows rows that are longer than `width`, whose later values then add nothing.
      implementation: "xla" or "triton"; None picks the fastest that can run.

    Returns:
      `[rows * heads, dim]`.

    >>> batched_dense_vec_jagged_2d_mul([[1.0, 10.0]], Jagged.from_lists([[[1.0], [2.0]]]))
    Array([[21.]], dtype=float32)
    """
    fault = checks.check_jagged("x", x, "[capacity, heads * dim]")
    vectors, values = checks.as_floats(vectors=checks.as_dense("vectors", vectors), x=x.values)
    checks.check_shape("vectors", vectors, "rows * heads", "width")
    rows, (count, width), columns = checks.row_count(x), vectors.shape, values.shape[1]
    heads = count // rows if rows else 1
    if heads == 0 or heads * rows != count or columns % heads:
        raise ValueError(
            f"`vectors` has {count} rows, for an `x` of {rows} rows and {columns} columns; "
            "pass one for each row and head, with heads that share the columns equally."
        )
    fault |= check_width("x", x.offsets, "vectors", width, truncate)
    offsets, values = faults.void(x.offsets, fault), faults.guard(values, fault)
    weights = unpad(vectors.reshape(rows, heads, width).swapaxes(1, 2), offsets, x.capacity, implementation)
    _, along, inside = layout.locate(x.offsets, x.capacity)
    kept = layout.where(inside & (along < width), values).reshape(x.capacity, heads, columns // heads)
    wide = dtypes.wide(kept.dtype)
    products = kept.astype(wide) * weights[..., None].astype(wide)
    total = _reduce(products, offsets, False, implementation)
    return total.reshape(count, columns // heads).astype(values.dtype)


def _is_float(values: jax.Array) -> bool:
    return jnp.issubdtype(values.dtype, jnp.floating)


def _checked_offsets(x: Jagged) -> Any:
    fault = checks.check_jagged("x", x)
    return faults.void(x.offsets, fault)


def _reduce(values: jax.Array, offsets: Any, maximum: bool, implementation: str | None) -> jax.Array:
    """Reduces each row, in at least float32 for floats. An empty row's maximum is the lowest value."""
    registry.check_name(implementation)
    values, shape = layout.as_matrix(values), (len(offsets) - 1, *values.shape[1:])
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        raise TypeError(f"`x` has dtype {values.dtype}; reduce its real and imaginary parts separately.")
    if not _is_float(values):
        values, implementation = values.astype(jax.eval_shape(jnp.sum, values).dtype), "xla"
    if layout.is_empty(offsets, values.size):
        return faults.blank(shape, dtypes.wide(values.dtype) if _is_float(values) else values.dtype, offsets)
    return _totals(maximum, implementation, *layout.operands(values, offsets)).reshape(shape)


@op("jagged.reduce")
def row_totals(x: jax.Array, offsets: jax.Array, *, maximum: bool) -> jax.Array:
    rows = Rows(offsets, len(x), len(x))
    tiles = rows.all_tiles()
    values = tiles.read(x).astype(dtypes.wide(x.dtype) if _is_float(x) else x.dtype)
    if maximum:
        lowest = -jnp.inf if _is_float(x) else jnp.iinfo(x.dtype).min
        totals = jax.ops.segment_max(layout.where(tiles.live, values, lowest).max(1), tiles.row, rows.count)
    else:
        totals = rows.sum_tiles(tiles, values.sum(1))
    return faults.spoil(totals, faults.is_void(offsets))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _totals(maximum: bool, implementation: str | None, x: jax.Array, offsets: jax.Array) -> jax.Array:
    return row_totals(x, offsets, maximum=maximum, implementation=implementation)


def _totals_forward(maximum: bool, implementation: str | None, x: jax.Array, offsets: jax.Array) -> Any:
    totals = _totals(maximum, implementation, x, offsets)
    return totals, (x, offsets, totals)


def _totals_backward(maximum: bool, implementation: str | None, saved: Any, given: jax.Array) -> Any:
    x, offsets, totals = saved
    if not maximum:
        return broadcast_rows(given, offsets, len(x), implementation).astype(x.dtype), None
    is_highest = x.astype(totals.dtype) == broadcast_rows(totals, offsets, len(x), implementation)
    ties = _totals(False, implementation, is_highest.astype(x.dtype), offsets)
    per_tie = broadcast_rows(given / jnp.maximum(ties, 1), offsets, len(x), implementation)
    return faults.spoil(layout.where(is_highest, per_tie), faults.is_void(offsets)).astype(x.dtype), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def broadcast_rows(
    totals: jax.Array, offsets: jax.Array, capacity: int, implementation: str | None
) -> jax.Array:
    """Gives each position its row's total, and padding zero: the transpose of summing."""
    row, _, inside = layout.locate(offsets, capacity)
    return faults.spoil(layout.take(totals, row, inside), faults.is_void(offsets))


_totals.defvjp(_totals_forward, _totals_backward)
broadcast_rows.defvjp(
    lambda totals, offsets, *static: (broadcast_rows(totals, offsets, *static), offsets),
    lambda _, implementation, offsets, given: (_totals(False, implementation, given, offsets), None),
)
