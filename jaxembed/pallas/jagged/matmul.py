"""Products of jagged rows with one dense matrix each, and with one another, on Hopper's tensor cores.

The copy engine (TMA) moves the dense matrices. Jagged rows start anywhere and end before values that must
not be read, so the threads move those, masked, to and from shared memory.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxembed.backends import partitions
from jaxembed.backends.registry import UnsupportedCase, unfit_gpu
from jaxembed.pallas import tuning
from jaxembed.pallas.launch import launch
from jaxembed.pallas.search import last_where
from jaxembed.pallas.tile import THREADS, Tile

_ROUND = 64  # the fewest tiles of either kind in one of `_rounds`


def _shared(shape: tuple[int, int], dtype: Any) -> Any:
    """Describes a shared-memory buffer in the tiled and swizzled layout that the tensor cores read."""
    transforms = plgpu.TilingTransform((8, 128 // dtype.itemsize)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _tile(num_rows: int, width: int) -> Tile:
    return Tile(8, 8, width, repeats=num_rows * 8 // THREADS)


def _read(ref: Any, shape: tuple[int, int], start: jax.Array, count: jax.Array, column: Any) -> jax.Array:
    """Loads a block of `ref`, with zeros after its first `count` rows."""
    tile = _tile(*shape)
    return tile.load(ref, start + tile.rows(), tile.rows() < count, ref.shape[1], column)


def _blank(offsets: Any) -> jax.Array:
    """Returns the value for padding: zero, or NaN if the offsets are -1, which marks a fault."""
    return jnp.where(offsets[0] < 0, jnp.float32(jnp.nan), jnp.float32(0))


def _rounds(rows: int, capacity: int, num_rows: int) -> tuple[int, int, int]:
    """Returns the number of rounds of `multiply_by_dense`, and the first and the later tiles in each.

    Each row has a program for its first tile, which needs no search. Each block of `num_rows` positions has
    one for a later tile. The two kinds take turns, so that a row's tiles find its matrix in the L2 cache.
    """
    stretches, blocks = rows + 2, capacity // num_rows
    rounds = max(min(stretches, blocks) // _ROUND, 1)
    return rounds, pl.cdiv(stretches, rounds), pl.cdiv(blocks, rounds)


def multiply_by_dense(
    program: jax.Array,
    *,
    x: Any,
    dense: Any,
    offsets: Any,
    output: Any,
    limit: int,
    transposed: bool,
    product: tuning.Product,
) -> None:
    (num_rows, width, depth), (capacity, k), rows = product, x.shape, dense.shape[0]
    across = output.shape[1] // width
    number, column = lax.div(program, across), lax.rem(program, across) * width

    # A stretch is a row, or the padding before the first row or after the last, whose results are zeros.
    def start_of(stretch: jax.Array) -> jax.Array:
        offset = jnp.clip(offsets[jnp.clip(stretch - 1, 0, rows)], 0, capacity)
        return jnp.where(stretch == 0, 0, jnp.where(stretch > rows + 1, capacity, offset))

    def later_tile(block: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Finds the tile that starts in a block of positions and is not the first of its stretch, if any."""
        position = block * num_rows
        stretch = last_where(lambda probe: start_of(probe) < position, rows + 2, jnp.int32(0))
        return stretch, (lax.div(position - 1 - start_of(stretch), num_rows) + 1) * num_rows

    firsts, laters = _rounds(rows, capacity, num_rows)[1:]
    turn, place = lax.div(number, firsts + laters), lax.rem(number, firsts + laters)
    stretch, done = lax.cond(
        place < firsts,
        lambda: (turn * firsts + place, jnp.int32(0)),
        lambda: later_tile(turn * laters + place - firsts + 1),
    )
    start = start_of(stretch) + done
    count = start_of(stretch + 1) - start
    kept = jnp.where((stretch == 0) | (stretch > rows), 0, jnp.minimum(count, limit - done))

    def multiply(total: Any, left: Any, right: Any, arrived: Any) -> None:
        @pl.loop(0, jnp.where(kept > 0, k // depth, 0))
        def _(step: jax.Array) -> None:
            inner, outer = pl.ds(step * depth, depth), pl.ds(column, width)
            block = dense.at[stretch - 1, outer, inner] if transposed else dense.at[stretch - 1, inner, outer]
            plgpu.copy_gmem_to_smem(block, right, arrived)
            left[...] = _read(x, left.shape, start, kept, step * depth)
            plgpu.commit_smem()
            plgpu.barrier_wait(arrived)
            plgpu.wgmma(total, left, right.transpose((1, 0)) if transposed else right)
            plgpu.wgmma_wait(0)

    def accumulate(total: Any) -> jax.Array:
        right = _shared((width, depth) if transposed else (depth, width), x.dtype)
        pl.run_scoped(
            functools.partial(multiply, total), _shared((num_rows, depth), x.dtype), right, plgpu.Barrier()
        )
        return total[...]

    @pl.when(count > 0)
    def _() -> None:
        total, tile = pl.run_scoped(accumulate, plgpu.ACC((num_rows, width))), _tile(num_rows, width)

        def write(buffer: Any) -> None:
            buffer[...] = total.astype(x.dtype)
            values = jnp.where(
                tile.broadcast(tile.rows() < kept), tile.pin(buffer[...]), _blank(offsets).astype(x.dtype)
            )
            tile.store(output, start + tile.rows(), tile.rows() < count, values, output.shape[1], column)

        pl.run_scoped(write, _shared((num_rows, width), x.dtype))


def multiply_into_dense(
    program: jax.Array, *, x: Any, y: Any, offsets: Any, output: Any, limit: int, product: tuning.Product
) -> None:
    (num_rows, width, depth), (parts, _, k, m), capacity = product, output.shape, x.shape[0]
    down, across = k // num_rows, m // width
    line, column = lax.rem(lax.div(program, across), down) * num_rows, lax.rem(program, across) * width
    part, row = lax.rem(lax.div(program, down * across), parts), lax.div(program, down * across * parts)
    start = jnp.clip(offsets[row], 0, capacity)
    end = start + jnp.clip(jnp.clip(offsets[row + 1], 0, capacity) - start, 0, limit)

    def read(step: Any) -> tuple[jax.Array, jax.Array]:
        at = start + (step * parts + part) * depth
        return _read(x, (depth, num_rows), at, end - at, line), _read(y, (depth, width), at, end - at, column)

    def multiply(total: Any, left: Any, right: Any) -> None:
        def add_step(step: jax.Array, blocks: Any) -> Any:
            left[...], right[...] = blocks
            plgpu.commit_smem()
            upcoming = read(step + 1)
            plgpu.wgmma(total, left.transpose((1, 0)), right)
            plgpu.wgmma_wait(0)
            return upcoming

        lax.fori_loop(0, pl.cdiv(end - start - part * depth, parts * depth), add_step, read(0))

    def accumulate(total: Any) -> jax.Array:
        buffers = _shared((depth, num_rows), x.dtype), _shared((depth, width), x.dtype)
        pl.run_scoped(functools.partial(multiply, total), *buffers)
        return total[...]

    total = pl.run_scoped(accumulate, plgpu.ACC((num_rows, width)))

    def write(buffer: Any) -> None:
        buffer[...] = (total + _blank(offsets)).astype(output.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, output.at[part, row, pl.ds(line, num_rows), pl.ds(column, width)])
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(write, _shared((num_rows, width), output.dtype))


def _check(dtype: Any) -> None:
    if dtype not in (jnp.bfloat16, jnp.float16):
        raise UnsupportedCase(f"the Pallas products take bfloat16 and float16, but got {dtype}.")
    if reason := unfit_gpu("Hopper", 9, 10):
        raise UnsupportedCase(f"the Pallas products {reason}.")


def _padded(x: jax.Array) -> jax.Array:
    return jnp.pad(x, [(0, 0), *((0, -dim % tuning.SIDE) for dim in x.shape[1:])])


def times_dense(
    x: jax.Array, dense: jax.Array, offsets: jax.Array, *, limit: int, transposed: bool, precision: Any
) -> jax.Array:
    _check(x.dtype)
    axis = 1 if transposed else 2
    m, x, dense = dense.shape[axis], _padded(x), _padded(dense)
    product = tuning.for_times_dense(x.shape[1], dense.shape[axis])
    rounds, firsts, laters = _rounds(len(dense), len(x), product.num_rows)
    (output,) = launch(
        multiply_by_dense,
        rounds * (firsts + laters) * (dense.shape[axis] // product.width),
        reads={"x": x, "dense": dense, "offsets": offsets},
        writes={"output": jax.ShapeDtypeStruct((len(x), dense.shape[axis]), x.dtype)},
        barriers=True,
        limit=limit,
        transposed=transposed,
        product=product,
    )
    return output[:, :m]


def outer_sums(x: jax.Array, y: jax.Array, offsets: jax.Array, *, limit: int, precision: Any) -> jax.Array:
    _check(x.dtype)
    left, right, rows = _padded(x), _padded(y), len(offsets) - 1
    k, m = left.shape[1], right.shape[1]
    mean = min(len(x) / rows, limit)
    product = tuning.for_outer_sums(m, mean, limit)
    programs = rows * (k // product.num_rows) * (m // product.width)
    parts = partitions.parts_per_row(programs, mean)
    (sums,) = launch(
        multiply_into_dense,
        programs * parts,
        reads={"x": left, "y": right, "offsets": offsets},
        writes={"output": jax.ShapeDtypeStruct((parts, rows, k, m), x.dtype if parts == 1 else jnp.float32)},
        barriers=True,
        limit=limit,
        product=product,
    )
    return (sums[0] if parts == 1 else sums.sum(0).astype(x.dtype))[:, : x.shape[1], : y.shape[1]]
