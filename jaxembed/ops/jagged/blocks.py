"""Element-wise ops on flat blocks, which FBGEMM calls "jagged2": each row is a square matrix, flattened."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends import dtypes, registry
from jaxembed.backends.descriptors import Squares
from jaxembed.backends.dispatch import op
from jaxembed.data import faults, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged
from jaxembed.data.packing import Capacity
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.jagged.dense import as_fill
from jaxembed.ops.jagged.gather import take_repeatedly


def jagged2_to_padded_dense(
    blocks: Jagged, max_length: int, padding_value: Any = 0, *, implementation: str | None = None
) -> jax.Array:
    """Cuts or pads each square block, giving `[blocks, max_length, max_length]`.

    `implementation` is that of the gradient; the padding itself is always done by XLA.

    >>> jagged2_to_padded_dense(Jagged.from_lists([[1, 2, 3, 4], [5]]), 2).tolist()
    [[[1, 2], [3, 4]], [[5, 0], [0, 0]]]
    """
    registry.check_name(implementation)
    (squares, fault), fill = squares_of(blocks), as_fill(padding_value, blocks.values.dtype)
    length = validation.whole_number("max_length", max_length, 0)
    fill = faults.spoil(faults.guard(fill, fault), fault)
    if layout.is_empty(blocks.offsets, blocks.capacity, length):
        return jnp.full((checks.row_count(blocks), length, length), fill)
    return _pad(length, blocks.capacity, implementation, *layout.operands(blocks.values, fill, squares))


def jagged_dense_elementwise_mul_jagged_out(
    blocks: Jagged, matrix: Any, max_length: int | None = None, *, implementation: str | None = None
) -> Jagged:
    """Multiplies each square block by the top-left corner of one `matrix`, such as a mask.

    Elements outside the top-left `max_length` by `max_length` give zeros, and the matrix must cover all the
    others. It has a gradient too, which FBGEMM's lacks.

    >>> blocks = Jagged.from_lists([[1, 2, 3, 4], [5]])
    >>> jagged_dense_elementwise_mul_jagged_out(blocks, [[1, 0], [1, 1]]).to_lists()
    [[1, 0, 3, 4], [5]]
    """
    registry.check_name(implementation)
    limit, matrix = checks.as_limit(max_length), checks.as_dense("matrix", matrix)
    checks.check_shape("matrix", matrix, "num_rows", "width")
    squares, fault = squares_of(blocks, min(matrix.shape) if min(matrix.shape) < limit else None)
    dense, factors = dtypes.promoted(matrix[None, :limit, :limit], blocks.values)
    if layout.is_empty(blocks.offsets, factors.size, dense.size):
        return layout.packed(faults.spoil(jnp.zeros_like(factors), fault), blocks.offsets, fault)
    values = _corners(blocks.capacity, implementation, *layout.operands(dense, factors, squares))
    return layout.packed(values, blocks.offsets, fault)


def jagged_self_substraction_jagged_out(
    x: Jagged, max_length: int | None = None, capacity: Capacity = None, *, implementation: str | None = None
) -> Jagged:
    """Differences within each row, as between the times of events. The spelling is FBGEMM's.

    A row `a` of length L gives a flat block of side L - 1, holding `a[i] - a[j + 1]` at (i, j).

    Args:
      x: one-dimensional values.
      max_length: outside the top-left `max_length` by `max_length`, a block is zero.
      capacity: of the result. Required under `jit`, where `offsets[-1] > capacity` reports an overflow.
      implementation: "xla" or "triton"; None picks the fastest that can run.

    >>> jagged_self_substraction_jagged_out(Jagged.from_lists([[1, 10, 100], [5]])).to_lists()
    [[-9, -99, 0, -90], []]
    """
    registry.check_name(implementation)
    fault = checks.check_jagged("x", x, "[capacity]")
    limit, lengths = checks.as_limit(max_length), layout.lengths_of(x)
    sides = layout.namespace(lengths).maximum(lengths - 1, 0)
    offsets, size = layout.lay_out(layout.areas(sides, sides), capacity, None, implementation)
    # Blocks are filled whole, so after an overflow even integers are lost.
    lost = fault | faults.found(
        offsets[-1] > size, f"The result has more values than its `capacity` of {size}."
    )
    if layout.is_empty(offsets, x.capacity, size):
        return layout.packed(faults.spoil(jnp.zeros(size, x.values.dtype), lost), offsets, fault)
    arrays = layout.operands(x.values, x.offsets, _squares(offsets, jnp.asarray(sides, jnp.int32), lost))
    return layout.packed(_differences(size, limit, implementation, *arrays), offsets, fault)


def squares_of(blocks: Jagged, matrix_side: int | None = None) -> tuple[Squares, Fault]:
    """Checks that the blocks are square, and no larger than a matrix that has to cover them."""
    fault, sizes = checks.check_jagged("blocks", blocks, "[capacity]"), layout.lengths_of(blocks)
    xp, hint = layout.namespace(sizes), "pass flat L by L blocks"
    sides = xp.round(xp.sqrt(sizes.astype("float32"))).astype("int32")
    wrong = sides * sides != sizes
    if xp is np and wrong.any():
        at = wrong.argmax()
        raise ValueError(f"Row {at} of `blocks` has {sizes[at]} values, which is not a square; {hint}.")
    fault |= faults.found(wrong, f"A row of `blocks` is not a square; {hint}.")
    if matrix_side is not None:
        hint = f"Enlarge it, or pass max_length={matrix_side} to give zeros outside it"
        fault |= checks.check_fits("blocks", blocks.offsets, matrix_side**2, "the square in `matrix`", hint)
    return _squares(blocks.offsets, sides, fault), fault


def _squares(offsets: jax.Array, sides: Any, fault: Fault) -> Squares:
    lines = jnp.cumulative_sum(jnp.asarray(sides), dtype=jnp.int32, include_initial=True)
    return Squares(faults.void(lines, fault), faults.void(offsets, fault))


def locate_elements(squares: Squares, capacity: int) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Returns each position's block, its row and column in that block, and whether it is in any block."""
    block, along, inside = layout.locate(squares.offsets, capacity)
    side = jnp.maximum(layout.take(jnp.diff(squares.lines), block), 1)
    return block, lax.div(along, side), lax.rem(along, side), inside


def _in_padded(squares: Squares, length: int) -> tuple[jax.Array, jax.Array]:
    """Returns the flat position of each element of the padded blocks, and a mask that excludes padding."""
    across, side = jnp.arange(length, dtype=jnp.int32)[None, None], jnp.diff(squares.lines)[:, None, None]
    down = across.swapaxes(1, 2)
    return squares.offsets[:-1, None, None] + down * side + across, (down < side) & (across < side)


@op("jagged.squares")
def corners(
    dense: jax.Array, factors: jax.Array | None, squares: Squares, *, capacity: int, adding: str | None = None
) -> jax.Array:
    """Fills each block with the top-left corner of a matrix, multiplied by `factors` if there are any.

    `dense` has one matrix for each block, or one for all. The backward pass differentiates the XLA version
    directly, and passes as `adding` the implementation that sums the gradients of repeated elements.
    """
    (count, num_rows, width), fault = dense.shape, faults.is_void(squares.offsets)
    dense = faults.guard(dense, fault)
    block, down, across, inside = locate_elements(squares, capacity)
    live = inside & (down < num_rows) & (across < width)
    if count == 1:
        values = take_repeatedly(dense.ravel(), down * width + across, live, adding)
    else:
        values = layout.where(live, dense.at[block, down, across].get(mode="fill", fill_value=0))
    values = values if factors is None else values * layout.where(live, factors)
    return faults.spoil(values, fault)


@op("jagged.squares")
def differences(
    x: jax.Array,
    offsets: jax.Array,
    squares: Squares,
    *,
    capacity: int,
    limit: int,
    adding: str | None = None,
) -> jax.Array:
    block, down, across, inside = locate_elements(squares, capacity)
    live, fault = inside & (down < limit) & (across < limit), faults.is_void(squares.offsets)
    x = faults.guard(x, fault)
    first, second = (take_repeatedly(x, offsets[block] + at, live, adding) for at in (down, across + 1))
    return faults.spoil(first - second, fault)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _pad(length: int, capacity: int, implementation: str | None, *arrays: Any) -> jax.Array:
    values, fill, squares = arrays
    positions, live = _in_padded(squares, length)
    return layout.where(live, layout.take(values, positions, live), fill)


def _pad_backward(
    length: int, capacity: int, implementation: str | None, squares: Squares, given: jax.Array
) -> Any:
    for_fill = layout.where(~_in_padded(squares, length)[1], given).sum()
    return _corners(capacity, implementation, given, None, squares), for_fill, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _corners(capacity: int, implementation: str | None, *arrays: Any) -> jax.Array:
    return corners(*arrays, capacity=capacity, implementation=implementation)


def _corners_backward(capacity: int, implementation: str | None, saved: Any, given: jax.Array) -> Any:
    dense, factors, squares = saved
    (for_dense,) = jax.vjp(
        lambda x: corners.xla(x, factors, squares, capacity=capacity, adding=implementation), dense
    )[1](given)
    return (
        for_dense,
        None if factors is None else _corners(capacity, implementation, dense, given, squares),
        None,
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _differences(capacity: int, limit: int, implementation: str | None, *arrays: Any) -> jax.Array:
    return differences(*arrays, capacity=capacity, limit=limit, implementation=implementation)


def _differences_backward(
    capacity: int, limit: int, implementation: str | None, saved: Any, given: jax.Array
) -> Any:
    x, *rest = saved
    return (
        *jax.vjp(
            lambda x: differences.xla(x, *rest, capacity=capacity, limit=limit, adding=implementation), x
        )[1](given),
        None,
        None,
    )


_pad.defvjp(lambda *arguments: (_pad(*arguments), arguments[-1]), _pad_backward)
_corners.defvjp(lambda *arguments: (_corners(*arguments), arguments[2:]), _corners_backward)
_differences.defvjp(lambda *arguments: (_differences(*arguments), arguments[3:]), _differences_backward)
