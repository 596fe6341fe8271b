"""Softmax along jagged rows, and along the rows or columns of flattened square blocks."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxembed.backends import dtypes, registry
from jaxembed.backends.descriptors import Squares
from jaxembed.backends.dispatch import op
from jaxembed.data import faults
from jaxembed.data.jagged import Jagged
from jaxembed.data.validation import as_flag
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.jagged.blocks import locate_elements, squares_of
from jaxembed.ops.jagged.reduce import broadcast_rows, row_totals


def jagged_softmax(x: Jagged, max_length: int | None = None, *, implementation: str | None = None) -> Jagged:
    """Softmax over the values of each row, separately for each column. It can be differentiated once.

    Args:
      x: floats `[capacity, ...]`.
      max_length: only so many values of a row count, and the rest give zeros.
      implementation: "xla" or "triton"; None picks the fastest that can run.

    >>> jagged_softmax(Jagged.from_lists([[0.0, 0.0, 9.0], [5.0]]), max_length=2).to_lists()
    [[0.5, 0.5, 0.0], [1.0]]
    """
    fault = checks.check_jagged("x", x)
    (values,) = checks.as_floats(x=x.values)
    how = _Config(checks.as_limit(max_length), None, implementation)
    softmax = _apply(how, layout.as_matrix(values), faults.void(x.offsets, fault))
    return layout.packed(softmax.reshape(values.shape), x.offsets)


def jagged2_softmax(
    blocks: Jagged,
    max_length: int | None = None,
    *,
    transpose: bool = False,
    implementation: str | None = None,
) -> Jagged:
    """Softmax over each row of each square block, or with `transpose`, over each column.

    Only the top-left `max_length` by `max_length` of a block counts, and the rest gives zeros.

    >>> jagged2_softmax(Jagged.from_lists([[1.0, 1.0, 7.0, 7.0], [3.0]])).to_lists()
    [[0.5, 0.5, 0.5, 0.5], [1.0]]
    """
    squares, fault = squares_of(blocks)
    (values,) = checks.as_floats(blocks=blocks.values)
    how = _Config(checks.as_limit(max_length), as_flag("transpose", transpose), implementation)
    return layout.packed(_apply(how, values, squares), blocks.offsets, fault)


class _Config(NamedTuple):
    limit: int
    transposed: bool | None  # None for jagged rows
    implementation: str | None


def _apply(how: _Config, x: jax.Array, rows: Any) -> jax.Array:
    registry.check_name(how.implementation)
    offsets = rows if how.transposed is None else rows.offsets
    if layout.is_empty(offsets, x.size, how.limit):
        return faults.blank(x.shape, x.dtype, offsets)
    return _softmax(how, *layout.operands(x, rows))


def _normalise(x: jax.Array, cotangent: jax.Array | None, offsets: jax.Array, live: jax.Array) -> jax.Array:
    """Returns the softmax of the `live` values of each row.

    With a `cotangent`, `x` is the softmax itself, and the result is the gradient of its input.
    """

    def total(values: jax.Array, maximum: bool = False) -> jax.Array:
        return broadcast_rows(row_totals.xla(values, offsets, maximum=maximum), offsets, len(x), "xla")

    values = x.astype(dtypes.wide(x.dtype))
    if cotangent is None:
        values = layout.where(live, values, -jnp.inf)
        values = layout.where(live, jnp.exp(values - total(values, maximum=True)))
        values = values / total(values)
    else:
        cotangent = cotangent.astype(values.dtype)
        values = values * (cotangent - total(layout.where(live, values * cotangent)))
    return layout.where(live, values).astype(x.dtype)


@op("jagged.softmax")
def softmax_of_rows(
    x: jax.Array, cotangent: jax.Array | None, offsets: jax.Array, *, limit: int
) -> jax.Array:
    _, along, inside = layout.locate(offsets, len(x))
    return faults.spoil(_normalise(x, cotangent, offsets, inside & (along < limit)), faults.is_void(offsets))


class _Lines(NamedTuple):
    """The rows or the columns of square blocks, as the rows of a jagged buffer."""

    offsets: jax.Array
    live: jax.Array
    order: jax.Array | None  # transposes every block

    @classmethod
    def of(cls, squares: Squares, capacity: int, limit: int, transposed: bool) -> "_Lines":
        block, line, exists = layout.locate(squares.lines, squares.most_lines(capacity) + 1)
        sides = jnp.diff(squares.lines)
        starts = squares.offsets[block] + line * sides[block]
        block, down, across, inside = locate_elements(squares, capacity)
        order = squares.offsets[block] + across * sides[block] + down if transposed else None
        return cls(
            jnp.where(exists, starts, squares.offsets[-1]), inside & (down < limit) & (across < limit), order
        )

    def arrange(self, flat: jax.Array) -> jax.Array:
        """Transposes every block if the lines are columns. Calling it twice restores the order."""
        return flat if self.order is None else layout.take(flat, self.order, self.live)


@op("jagged.softmax")
def softmax_of_blocks(
    x: jax.Array,
    cotangent: jax.Array | None,
    squares: Squares,
    *,
    limit: int,
    transposed: bool,
) -> jax.Array:
    rows = _Lines.of(squares, len(x), limit, transposed)
    x, cotangent = jax.tree.map(rows.arrange, (x, cotangent))
    result = rows.arrange(_normalise(x, cotangent, rows.offsets, rows.live))
    return faults.spoil(result, faults.is_void(squares.offsets))


def _run(how: _Config, x: jax.Array, cotangent: jax.Array | None, rows: Any) -> jax.Array:
    options: Any = {"limit": how.limit, "implementation": how.implementation}
    if how.transposed is None:
        return softmax_of_rows(x, cotangent, rows, **options)
    return softmax_of_blocks(x, cotangent, rows, transposed=how.transposed, **options)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _softmax(how: _Config, x: jax.Array, rows: Any) -> jax.Array:
    return _run(how, x, None, rows)


def _softmax_forward(how: _Config, x: jax.Array, rows: Any) -> Any:
    softmax = _softmax(how, x, rows)
    return softmax, (softmax, rows)


_softmax.defvjp(_softmax_forward, lambda how, saved, given: (_run(how, saved[0], given, saved[1]), None))
