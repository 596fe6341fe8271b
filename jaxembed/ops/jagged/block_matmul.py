"""Matrix products that produce flattened blocks, and that consume them. Each is the other's derivative."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxembed.backends import dtypes
from jaxembed.backends.dispatch import op
from jaxembed.data import faults, packing, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged
from jaxembed.data.packing import Capacity
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.jagged.matmul import Product, multiply
from jaxembed.ops.jagged.tiles import Fold, Rows, Tiles, sweep


def jagged_jagged_bmm_jagged_out(
    x: Jagged,
    y: Jagged,
    max_length: int | None = None,
    capacity: Capacity = None,
    *,
    precision: Any = None,
    implementation: str | None = None,
) -> Jagged:
    """`x[i] @ y[i].T` for each row `i`, flattened. The keywords are those of `jagged_dense_bmm`.

    Args:
      x: floats `[capacity, k]`.
      y: floats `[capacity, k]`. Its lengths may differ from those of `x`, for rectangular blocks.
      max_length: a block keeps its whole size, but is zero outside its top-left `max_length` by `max_length`.
      capacity: of the result, which needs `(x.lengths * y.lengths).sum()`. Required under `jit`, where
        `offsets[-1] > capacity` reports an overflow.

    >>> x = Jagged.from_lists([[[1.0], [2.0]], [[3.0]]])
    >>> jagged_jagged_bmm_jagged_out(x, x, max_length=2).to_lists()
    [[1.0, 2.0, 2.0, 4.0], [9.0]]
    """
    fault = checks.check_jagged("x", x, "[capacity, k]")
    fault |= checks.check_jagged("y", y, "[capacity, k]")
    checks.check_row_counts(x=checks.row_count(x), y=checks.row_count(y))
    left, right = checks.as_floats(x=x.values, y=y.values)
    checks.check_shape("y.values", right, "capacity", left.shape[1])
    how = Product.of(max_length, precision, implementation)
    areas = layout.areas(layout.lengths_of(x), layout.lengths_of(y))
    offsets, size = layout.lay_out(areas, capacity, None, implementation)
    lost = fault | faults.in_result(offsets, size, left.dtype)
    if layout.is_empty(offsets, left.size, right.size, size, how.limit):
        return layout.packed(faults.spoil(jnp.zeros(size, left.dtype), lost), offsets, fault)
    edges = [faults.void(each, lost) for each in (x.offsets, y.offsets, offsets)]
    return layout.packed(_to_blocks(how, size, *layout.operands(left, right, *edges)), offsets, fault)


def array_jagged_bmm_jagged_out(
    blocks: Jagged,
    y: Jagged,
    max_length: int | None = None,
    capacity: Capacity = None,
    *,
    offsets: Any = None,
    precision: Any = None,
    implementation: str | None = None,
) -> Jagged:
    """`blocks[i] @ y[i]` for each row `i`. The other keywords are those of `jagged_dense_bmm`.

    Args:
      blocks: flat row-major matrices, each with as many columns as its row of `y` has values.
      y: floats `[capacity, m]`.
      max_length: only the top-left `max_length` by `max_length` of a block counts. Later rows give zeros.
      capacity: of the result. The default is that of `y`, which suits square blocks. Outside `jit` it grows
        as needed; under `jit`, `offsets[-1] > capacity` reports an overflow.
      offsets: of the result. By default each row's length is its block's size over its length in `y`,
        or 0 where that is 0.

    >>> blocks, y = Jagged.from_lists([[1.0, 2.0, 3.0, 4.0]]), Jagged.from_lists([[[1.0], [10.0]]])
    >>> array_jagged_bmm_jagged_out(blocks, y, max_length=2).to_lists()
    [[[21.0], [43.0]]]
    """
    fault = checks.check_jagged("blocks", blocks, "[capacity]")
    fault |= checks.check_jagged("y", y, "[capacity, m]")
    checks.check_row_counts(blocks=checks.row_count(blocks), y=checks.row_count(y))
    left, right = checks.as_floats(blocks=blocks.values, y=y.values)
    how = Product.of(max_length, precision, implementation)
    offsets, fault = _result_offsets(blocks, y, offsets, fault)
    traced = validation.is_traced(offsets)
    needed = y.capacity if traced else int(offsets[-1])
    size = packing.choose_capacity(
        needed, max(y.capacity, needed) if capacity is None else capacity, may_overflow=traced
    )
    lost = fault | faults.in_result(offsets, size, right.dtype)
    if layout.is_empty(offsets, left.size, right.size, size, how.limit):
        values = faults.spoil(jnp.zeros((size, right.shape[1]), right.dtype), lost)
    else:
        edges = [faults.void(each, lost) for each in (offsets, y.offsets, blocks.offsets)]
        values = _blocks_times(how, False, size, *layout.operands(left, right, *edges))
    return layout.packed(values, offsets, fault)


def _result_offsets(blocks: Jagged, y: Jagged, offsets: Any, fault: Fault) -> tuple[Any, Fault]:
    """Returns the result's offsets, and `fault` extended by whether any block has the wrong size."""
    xp = layout.namespace(blocks.offsets, y.offsets)
    widths, sizes = layout.as_counts(layout.lengths_of(y), xp.diff(xp.asarray(blocks.offsets)))
    if offsets is None:
        row_counts = xp.where(widths > 0, sizes // xp.maximum(widths, 1), 0)
        offsets = xp.cumsum(xp.concatenate([xp.asarray(y.offsets)[:1], row_counts]), dtype="int32")
    else:
        offsets, wrong = checks.as_offsets("offsets", offsets)
        fault |= wrong
        checks.check_row_counts(y=len(widths), offsets=len(offsets) - 1)
        row_counts = offsets[1:] - offsets[:-1]
    areas, expected = layout.as_counts(layout.areas(row_counts, widths), sizes)
    wrong = areas != expected
    hint = "Give each block one column for each value in its row of `y`."
    if not validation.is_traced(wrong) and wrong.any():
        at = wrong.argmax()
        raise ValueError(
            f"Row {at} of `blocks` has {sizes[at]} values, but should be a {row_counts[at]} by {widths[at]} "
            f"matrix. {hint}"
        )
    return offsets, fault | faults.found(wrong, f"A row of `blocks` has the wrong size. {hint}")


def _elements(blocks: Rows, down: Tiles, across: Tiles, side: jax.Array) -> jax.Array:
    """Returns `[tiles, down, across]` positions in the flat buffer. Padding points past its end."""
    start, size = (x[:, None, None] for x in blocks.bounds(down.row))
    within = down.along[:, :, None] * side[:, None, None] + across.along[:, None, :]
    live = down.live[:, :, None] & across.live[:, None, :] & (within >= 0) & (within < size)
    return jnp.where(live, start + within, blocks.capacity)


@op("jagged.blocks")
def to_blocks(
    x: jax.Array,
    y: jax.Array,
    offsets: jax.Array,
    y_offsets: jax.Array,
    block_offsets: jax.Array,
    *,
    capacity: int,
    limit: int,
    precision: Any,
) -> jax.Array:
    theirs, blocks = Rows(y_offsets, len(y), limit), Rows(block_offsets, capacity, capacity)

    def body(tiles: Tiles, fold: Fold, output: jax.Array) -> jax.Array:
        left, side = tiles.read(x), theirs.bounds(tiles.row)[1]

        def step(other: Tiles, output: jax.Array) -> jax.Array:
            products = multiply("tik,tjk->tij", left, other.read(y), precision).astype(x.dtype)
            return output.at[_elements(blocks, tiles, other, side)].set(products, mode="drop")

        return fold(step, output)

    return sweep(Rows(offsets, len(x), limit), theirs, 1, body, faults.blank((capacity,), x.dtype, offsets))


@op("jagged.blocks")
def blocks_times(
    blocks: jax.Array,
    y: jax.Array,
    offsets: jax.Array,
    y_offsets: jax.Array,
    block_offsets: jax.Array,
    *,
    capacity: int,
    limit: int,
    transposed: bool,
    precision: Any,
) -> jax.Array:
    mine, theirs = Rows(offsets, capacity, limit), Rows(y_offsets, len(y), limit)
    flat = Rows(block_offsets, len(blocks), len(blocks))

    def body(tiles: Tiles, fold: Fold, output: jax.Array) -> jax.Array:
        side = (mine if transposed else theirs).bounds(tiles.row)[1]

        def step(other: Tiles, total: jax.Array) -> jax.Array:
            left = layout.take(
                blocks, _elements(flat, *((other, tiles) if transposed else (tiles, other)), side)
            )
            return total + multiply(
                "tji,tjm->tim" if transposed else "tij,tjm->tim", left, other.read(y), precision
            )

        return tiles.write(
            output, fold(step, jnp.zeros((*tiles.live.shape, y.shape[1]), dtypes.wide(y.dtype)))
        )

    return sweep(mine, theirs, 1, body, faults.blank((capacity, y.shape[1]), y.dtype, offsets))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _to_blocks(how: Product, capacity: int, *arrays: jax.Array) -> jax.Array:
    return to_blocks(*arrays, capacity=capacity, **how._asdict())


def _to_blocks_backward(how: Product, capacity: int, saved: Any, given: jax.Array) -> Any:
    x, y, offsets, y_offsets, block_offsets = saved
    for_x = _blocks_times(how, False, len(x), given, y, offsets, y_offsets, block_offsets)
    for_y = _blocks_times(how, True, len(y), given, x, y_offsets, offsets, block_offsets)
    return for_x, for_y, None, None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _blocks_times(how: Product, transposed: bool, capacity: int, *arrays: jax.Array) -> jax.Array:
    return blocks_times(*arrays, capacity=capacity, transposed=transposed, **how._asdict())


def _blocks_times_backward(
    how: Product, transposed: bool, capacity: int, saved: Any, given: jax.Array
) -> Any:
    blocks, y, offsets, y_offsets, block_offsets = saved
    factors = (y, given, y_offsets, offsets) if transposed else (given, y, offsets, y_offsets)
    for_y = _blocks_times(how, not transposed, len(y), blocks, given, y_offsets, offsets, block_offsets)
    return _to_blocks(how, len(blocks), *factors, block_offsets), for_y, None, None, None


_to_blocks.defvjp(lambda *arguments: (_to_blocks(*arguments), arguments[2:]), _to_blocks_backward)
_blocks_times.defvjp(lambda *arguments: (_blocks_times(*arguments), arguments[3:]), _blocks_times_backward)
