"""Element-wise ops on flat blocks, which FBGEMM calls "jagged2": each row is a square matrix, flattened."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed import packing
from jaxembed.jagged import Jagged
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.jagged.dense import as_fill
from jaxembed.ops.jagged.select import take_repeatedly
from jaxembed.packing import Capacity


class Squares(NamedTuple):
    """Square blocks that all lie within their buffer."""

    lines: jax.Array  # [blocks + 1]: the running total of their sides
    offsets: jax.Array

    @classmethod
    def of(cls, blocks: Jagged) -> Self:
        """A block that an overflow cut short counts as padding."""
        checks.check_jagged("blocks", blocks, "[capacity]")
        if not packing.is_traced(blocks.offsets):
            sizes = layout.lengths_of(blocks)
            if (wrong := np.sqrt(sizes) % 1 != 0).any():
                raise ValueError(
                    f"Row {wrong.argmax()} of `blocks` has {sizes[wrong.argmax()]} values, which is not a "
                    "square; "
                    "pass flat L by L blocks."
                )
        return cls(*_squares(blocks.offsets, blocks.capacity))

    @property
    def sides(self) -> jax.Array:
        return jnp.diff(self.lines)

    def locate(self, capacity: int) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """For each position its block, its row and column there, and whether it is in a block at all."""
        block, along, inside = layout.locate(self.offsets, capacity)
        side = jnp.maximum(layout.take(self.sides, block), 1)
        return block, jax.lax.div(along, side), jax.lax.rem(along, side), inside


@jax.jit(static_argnums=1)
def _squares(offsets: jax.Array, capacity: int) -> tuple[jax.Array, jax.Array]:
    sizes = jnp.where(offsets[1:] <= capacity, jnp.maximum(jnp.diff(offsets), 0), 0)
    sides = jnp.round(jnp.sqrt(sizes.astype(jnp.float32))).astype(jnp.int32)
    lines, areas = jnp.cumulative_sum(jnp.stack([sides, sides * sides]), axis=1, include_initial=True)
    return lines, offsets[0] + areas


def jagged2_to_padded_dense(blocks: Jagged, max_length: int, padding_value: Any = 0) -> jax.Array:
    """Cuts or pads each square block, giving `[blocks, max_length, max_length]`.

    >>> jagged2_to_padded_dense(Jagged.from_lists([[1, 2, 3, 4], [5]]), 2).tolist()
    [[[1, 2], [3, 4]], [[5, 0], [0, 0]]]
    """
    squares, fill = Squares.of(blocks), as_fill(padding_value, blocks.values.dtype)
    across = jnp.arange(packing.whole_number("max_length", max_length, 0))
    down, side = across[:, None], squares.sides[:, None, None]
    live = (down < side) & (across < side)
    return layout.where(
        live, layout.take(blocks.values, squares.offsets[:-1, None, None] + down * side + across, live), fill
    )


def jagged_dense_elementwise_mul_jagged_out(
    blocks: Jagged, matrix: Any, max_length: int | None = None
) -> Jagged:
    """Multiplies each square block by the top-left corner of one `matrix`, such as a mask.

    Elements outside the matrix, or outside the top-left `max_length` by `max_length`, give zeros. The
    matrix has a gradient too, which FBGEMM's lacks.

    >>> blocks = Jagged.from_lists([[1, 2, 3, 4], [5]])
    >>> jagged_dense_elementwise_mul_jagged_out(blocks, [[1, 0], [1, 1]]).to_lists()
    [[1, 0, 3, 4], [5]]
    """
    squares, limit = Squares.of(blocks), checks.as_limit(max_length)
    matrix = checks.as_dense("matrix", matrix)
    checks.check_shape("matrix", matrix, "height", "width")
    matrix = matrix[:limit, :limit]
    _, down, across, inside = squares.locate(blocks.capacity)
    live = inside & (down < len(matrix)) & (across < matrix.shape[1])
    factors = take_repeatedly(matrix.ravel(), down * matrix.shape[1] + across, live, None)
    return layout.packed(layout.where(live, blocks.values) * factors, blocks.offsets)


def jagged_self_substraction_jagged_out(
    x: Jagged, max_length: int | None = None, capacity: Capacity = None
) -> Jagged:
    """Differences within each row, as between the times of events. The spelling is FBGEMM's.

    A row `a` of length L gives a flat block of side L - 1, holding `a[i] - a[j + 1]` at (i, j).

    Args:
      x: one-dimensional values.
      max_length: outside the top-left `max_length` by `max_length`, a block is zero.
      capacity: of the result. Required under `jit`, where `offsets[-1] > capacity` reports an overflow.

    >>> jagged_self_substraction_jagged_out(Jagged.from_lists([[1, 10, 100], [5]])).to_lists()
    [[-9, -99, 0, -90], []]
    """
    checks.check_jagged("x", x, "[capacity]")
    limit, lengths = checks.as_limit(max_length), layout.lengths_of(x)
    sides = lengths - (lengths > 0)
    offsets, size = layout.lay_out(layout.areas(sides, sides), capacity)
    squares = Squares(jnp.cumulative_sum(jnp.asarray(sides), include_initial=True), offsets)
    block, down, across, inside = squares.locate(size)
    start, live = jnp.asarray(x.offsets)[block], inside & (down < limit) & (across < limit)
    first, second = (take_repeatedly(x.values, start + at, live, None) for at in (down, across + 1))
    return layout.packed(first - second, offsets, x)
