"""Segment sums and related helpers for jagged buffers. Their results are bitwise identical on every run."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.data.validation import is_symbolic

_BLOCK = 16
_CHUNK = 2**15  # numbers in the rows of one chunk, so that a few such arrays fit in the cache of a CPU core
_SHORTEST_CHUNK = 256


def offsets_passed(offsets: jax.Array, capacity: int) -> jax.Array:
    """Counts, for each of `capacity` positions, the offsets that are at or before it."""
    return jnp.cumsum(jnp.zeros(capacity, jnp.int32).at[jnp.clip(offsets, 0, capacity)].add(1, mode="drop"))


def row_of_each(offsets: jax.Array, capacity: int) -> jax.Array:
    """Returns the row that each position belongs to. Padding gets the number of rows."""
    passed = offsets_passed(offsets, capacity)
    return jnp.where(passed == 0, offsets.shape[0] - 1, passed - 1)


def take(values: jax.Array, positions: jax.Array, fill: int) -> jax.Array:
    """Returns `values[positions]`, with `fill` for the positions that are out of range."""
    return values.at[positions].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def run_ends(keys: jax.Array) -> jax.Array:
    """Marks the last position of each run of equal keys."""
    return jnp.ones(keys.shape[0], bool).at[:-1].set(keys[1:] != keys[:-1])


def run_starts(keys: jax.Array) -> jax.Array:
    """Marks the first position of each run of equal keys."""
    return jnp.roll(run_ends(keys), 1)


def sort_with_order(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sorts the keys stably, and returns them with the position that each came from."""
    return lax.sort_key_val(keys, lax.iota(jnp.int32, keys.shape[0]))


def lexical_order(*columns: jax.Array) -> jax.Array:
    """Returns the stable order of rows by their first column, then their second, and so on.

    It sorts by one column at a time, because XLA has its fast radix sort for pairs only.
    """
    order = lax.iota(jnp.int32, len(columns[0]))
    for column in reversed(columns):
        order = lax.sort_key_val(column.at[order].get(mode="promise_in_bounds"), order)[1]
    return order


def rank_in_run(keys: jax.Array, is_counted: jax.Array) -> jax.Array:
    """Returns, for each position, how many earlier positions of its run of equal keys are counted."""
    before = jnp.cumsum(is_counted, dtype=jnp.int32) - is_counted.astype(jnp.int32)
    return before - lax.cummax(jnp.where(run_starts(keys), before, 0))


def chunk_length(count: int, share: float) -> int:
    """Returns a length for chunks, so that one usually holds a part that has about `share` of `count`."""
    if is_symbolic(count):  # which has only integer arithmetic
        return count * math.ceil(1.25 * share * 1024) // 1024 + _SHORTEST_CHUNK
    return min(max(math.ceil(1.25 * share * count), _SHORTEST_CHUNK), count)


def cached_length(dim: int) -> int:
    """Returns how many rows of `dim` numbers a CPU should take at a time."""
    # With only one, XLA would fuse a weight's product into the sum, and round differently.
    return max(_CHUNK // dim, 2)


def for_chunks[T](start: Any, stop: Any, length: int, step: Callable[[jax.Array, T], T], carry: T) -> T:
    """Runs `carry = step(positions, carry)` on chunks of `length` positions, until they cover `start:stop`.

    `step` must ignore the positions from `stop` on. Under `vmap` it may get whole chunks of them, because all
    members take as many steps as the longest. That spares each step a pass over the whole carry.
    """

    def advance(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        first, carry = state
        return first + jnp.minimum(stop - first, length), step(first + lax.iota(jnp.int32, length), carry)

    return lax.while_loop(lambda state: _any_over_vmap(state[0] < stop), advance, (start, carry))[1]


@jax.custom_batching.custom_vmap
def _any_over_vmap(condition: jax.Array) -> jax.Array:
    return condition


_any_over_vmap.def_vmap(lambda _, __, conditions: (_any_over_vmap(conditions.any()), False))


def chunked_on_cpu[T](
    whole: Callable[[], T], in_chunks: Callable[[Any], T], lists: Any, fill: int, dim: int
) -> T:
    """Returns `whole()`, except that on a CPU, long `lists` go to `in_chunks` as `[chunks, length]` arrays.

    The lists are equally long, and are padded with `fill`. Taken whole, they would make a CPU write a row of
    `dim` numbers to memory for each entry, which takes longer than summing the rows.
    """
    count, length = jax.tree.leaves(lists)[0].shape[0], cached_length(dim)
    if is_symbolic(count) or count <= length:
        return whole()

    def split(x: jax.Array) -> jax.Array:
        return jnp.pad(x, (0, -count % length), constant_values=fill).reshape(-1, length)

    return lax.platform_dependent(cpu=lambda: in_chunks(jax.tree.map(split, lists)), default=whole)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
@jax.jit(static_argnums=2, inline=True)  # outside jit, `platform_dependent` would follow the default device
def segment_sum(values: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    """Sums `values` into `count` segments, and drops those whose segment is `count` or more.

    The values of a segment must be adjacent.
    """
    in_order = functools.partial(jax.ops.segment_sum, values, segments, count)
    by_scan = functools.partial(sum_without_atomics, values, segments, count)
    if values.shape[0] == 0 or count == 0:
        return in_order()
    return lax.platform_dependent(cuda=by_scan, rocm=by_scan, default=in_order)


def sum_by_index(values: jax.Array, indices: jax.Array, count: int) -> jax.Array:
    """Is `segment_sum` for indices in any order."""

    def by_sorting() -> jax.Array:
        segments, order = sort_with_order(indices)
        return sum_without_atomics(values[order], segments, count)

    in_order = functools.partial(jax.ops.segment_sum, values, indices, count)
    return lax.platform_dependent(cuda=by_sorting, rocm=by_sorting, default=in_order)


def sum_without_atomics(values: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    """Implements `segment_sum` for GPUs, whose scatters add in an order that changes from run to run.

    It takes running sums within blocks, then across them. Both are loops, so compiling takes the same
    short time at any size, which is not so for `lax.associative_scan`.
    """
    size, width = values.shape[0], math.prod(values.shape[1:])
    blocks = (size - 1) // _BLOCK + 1
    padding = blocks * _BLOCK - size
    segments = jnp.pad(segments, (0, padding), constant_values=count)
    ends = jnp.where(run_ends(segments), segments, count).reshape(blocks, _BLOCK).T
    owners = segments.reshape(blocks, _BLOCK, 1).swapaxes(0, 1)
    rows = jnp.pad(values.reshape(size, width), ((0, padding), (0, 0)))
    rows = rows.reshape(blocks, _BLOCK, width).swapaxes(0, 1)

    def within_block(total: jax.Array, item: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total = item[0] + jnp.where(item[1], total, 0)
        return total, total

    def earlier(totals: jax.Array, distance: jax.Array | int, owner: jax.Array) -> jax.Array:
        """Returns the last total of the block `distance` earlier, or zero if its segment is not `owner`."""
        same = (jnp.arange(blocks, dtype=jnp.int32)[:, None] >= distance) & (
            jnp.roll(owners[-1], distance, 0) == owner
        )
        return jnp.where(same, jnp.roll(totals, distance, 0), 0)

    last, sums = lax.scan(within_block, jnp.zeros_like(rows[0]), (rows, owners == jnp.roll(owners, 1, 0)))
    rounds = 32 - lax.clz(jnp.int32(blocks)) if is_symbolic(blocks) else blocks.bit_length()
    last = lax.fori_loop(0, rounds, lambda i, x: x + earlier(x, 1 << i, owners[-1]), last)
    carried = jax.vmap(functools.partial(earlier, last, 1))(owners)
    totals = jnp.zeros((count, width), values.dtype).at[ends].set(sums + carried, mode="drop")
    return totals.reshape(count, *values.shape[1:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def segment_broadcast(totals: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    """Gives each position its segment's total, or zero: the transpose of `segment_sum`."""
    if count == 0:
        return jnp.zeros((len(segments), *totals.shape[1:]), totals.dtype)
    return totals.at[segments].get(mode="fill", fill_value=0)


segment_sum.defvjp(
    lambda values, segments, count: (segment_sum(values, segments, count), segments),
    lambda count, segments, cotangent: (segment_broadcast(cotangent, segments, count), None),
)
segment_broadcast.defvjp(
    lambda totals, segments, count: (segment_broadcast(totals, segments, count), segments),
    lambda count, segments, cotangent: (segment_sum(cotangent, segments, count), None),
)
