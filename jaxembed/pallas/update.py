"""The fused update: sum the gradient of each distinct row and apply the rule, in place, without atomics.

The four kernels have the names and jobs of those in `triton/update`, which explains chunks, runs, heads and
tails. Here, each row of a tile handles one chunk, and each range of rows has launches of its own.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxembed.backends import partitions
from jaxembed.backends.arithmetic.rounding import random_bits, round_stochastically
from jaxembed.backends.descriptors import Entries
from jaxembed.backends.optimizer_ir import OptimizerIR, RowRange, RuleInputs, is_narrow
from jaxembed.backends.partitions import CHUNKS_PER_GROUP, WARP
from jaxembed.backends.registry import UnsupportedCase
from jaxembed.pallas import tuning
from jaxembed.pallas.launch import launch
from jaxembed.pallas.rules import run_rule
from jaxembed.pallas.tile import Tile

_WAYS = 16  # each round of the search in `partition_work` narrows the range by this factor


class _WorkPartition:
    """Reads the entries that belong to the rows being updated, in the chunks that `partition_work` chose."""

    def __init__(self, work: Any, keys: Any, first_key: int, tile: Tile) -> None:
        self.skipped, self.count, self.length, self.chunks = (work[i] for i in range(4))
        self.keys, self.first_key, self.tile = keys, first_key, tile

    def take(self, ref: Any, position: jax.Array, fill: int = 0) -> jax.Array:
        return self.tile.take(ref, self.skipped + position, (position >= 0) & (position < self.count), fill)

    def row_at(self, position: jax.Array) -> jax.Array:
        """Returns the row of the entry at `position`, or a negative number if there is no such entry."""
        return self.take(self.keys, position, -1) - self.first_key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Rewrite:
    """The optimizer IR together with its scalars and its seed. It loads rows, and writes their updates."""

    scalars: list[Any]
    seed: Any
    rule: OptimizerIR = dataclasses.field(metadata={"static": True})
    dim: int = dataclasses.field(metadata={"static": True})
    first_row: int = dataclasses.field(metadata={"static": True})  # of the stack, which is the first array

    def load(self, tile: Tile, arrays: Sequence[Any], row: jax.Array, mask: jax.Array) -> list[jax.Array]:
        return [
            tile.load(array, at, mask, self.dim) if len(array.shape) == 2 else tile.take(array, at, mask)
            for array, at in zip(arrays, self._rows(arrays, row), strict=True)
        ]

    def prepare(self, tile: Tile, arrays: Sequence[Any]) -> Any:
        """Reads the scalars, and returns `rewrite(row, mask, gradient, old)`."""
        scalars, seed = jax.tree.map(lambda ref: ref[0], (self.scalars, self.seed))

        def rewrite(row: jax.Array, mask: jax.Array, gradient: jax.Array, old: list[jax.Array]) -> None:
            new = run_rule(self.rule, tile, self.dim, scalars, [gradient, *old])
            for i, (array, at, value) in enumerate(zip(arrays, self._rows(arrays, row), new, strict=True)):
                if value.ndim == 1:
                    tile.put(array, at, mask, value)
                    continue
                if seed is not None and is_narrow(array.dtype):
                    rows, columns = tile.broadcast(row), tile.columns() + i * self.dim
                    noise = random_bits(rows.astype(jnp.uint32), columns.astype(jnp.uint32), seed)
                    value = round_stochastically(value, array.dtype, noise)
                tile.store(array, at, mask, value, self.dim)

        return rewrite

    def _rows(self, arrays: Sequence[Any], row: jax.Array) -> list[jax.Array]:
        return [row + self.first_row, *(row for _ in arrays[1:])]


def partition_work(
    _: jax.Array, *, keys: Any, work: Any, first_key: int, num_rows: int, shortest: int, most: int
) -> None:
    def narrow(stride: int, count: jax.Array, key: int) -> jax.Array:
        probes = [
            count + jnp.minimum(min(stride * at, keys.shape[0] + 1), keys.shape[0] + 1 - count)
            for at in range(1, _WAYS)
        ]
        below = [(at <= keys.shape[0]) & (keys[jnp.minimum(at, keys.shape[0]) - 1] < key) for at in probes]
        return count + sum(jnp.where(x, stride, 0) for x in below)

    # Counts the keys below each end of the range. The loads of a round are in flight together.
    skipped = stop = jnp.int32(0)
    for power in reversed(range(math.ceil(keys.shape[0].bit_length() / math.log2(_WAYS)))):
        skipped, stop = (
            narrow(_WAYS**power, skipped, first_key),
            narrow(_WAYS**power, stop, first_key + num_rows),
        )
    count = stop - skipped
    length = jnp.maximum(pl.cdiv(count, most) + 7, shortest) & -8  # a multiple of every unroll factor
    for i, number in enumerate((skipped, count, length, pl.cdiv(count, length))):
        work[i] = number


def update_chunks(
    program: jax.Array,
    *,
    entries: Any,
    cotangent: Any,
    work: Any,
    how: _Rewrite,
    arrays: list[Any],
    heads: Any,
    tails: Any,
    first_key: int,
    walk: tuning.Walk,
) -> None:
    tile, unroll = walk
    work, rewrite = _WorkPartition(work, entries.keys, first_key, tile), how.prepare(tile, arrays)
    chunk = program * tile.num_rows + tile.rows()
    start = jnp.minimum(chunk, work.chunks) * work.length
    inherited, first = work.row_at(start - 1), work.row_at(start)

    def entries_from(position: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        """Returns the output offsets of the next entries, and the row of the entry *after* each."""
        following = [work.row_at(position + u + 1) for u in range(unroll)]
        return [work.take(entries.output_offsets, position + u) for u in range(unroll)], following

    def add_entries(turn: jax.Array, state: Any) -> Any:
        # All loads are issued before any is used, the next turn's entries among them.
        (total, row, (output_offsets, following)), position = state, start + turn * unroll
        rows = [row, *following]
        ends = [rows[u] != rows[u + 1] for u in range(unroll)]
        finishes = [ends[u] & (rows[u] != inherited) for u in range(unroll)]
        gradients = [tile.load(cotangent, output_offsets[u], rows[u] >= 0, how.dim) for u in range(unroll)]
        old = [how.load(tile, arrays, rows[u], finishes[u]) for u in range(unroll)]
        if entries.id_weights is not None:
            id_weights = [work.take(entries.id_weights, position + u) for u in range(unroll)]
        upcoming = entries_from(position + unroll)
        for u in range(unroll):
            gradient = gradients[u].astype(jnp.float32)
            total += gradient if entries.id_weights is None else gradient * tile.broadcast(id_weights[u])

            @pl.when(tile.warp_any(ends[u]))
            def _(u: int = u, total: jax.Array = total) -> None:
                rewrite(rows[u], finishes[u], total, old[u])
                tile.store(heads, chunk, ends[u] & (rows[u] == inherited), total, how.dim)

            total = jnp.where(tile.broadcast(ends[u]), 0.0, total)
        return total, rows[-1], upcoming

    turns = jnp.where(program * tile.num_rows < work.chunks, lax.div(work.length, unroll), 0)
    total, row, _ = lax.fori_loop(0, turns, add_entries, (tile.zeros(), first, entries_from(start)))
    goes_on = (row >= 0) & (row == work.row_at(start + work.length - 1))
    tile.store(heads, chunk, goes_on & (row == inherited), total, how.dim)
    tile.store(tails, chunk, goes_on & (row != inherited), total, how.dim)


def _sum_run(
    work: _WorkPartition, sums: Any, stride: int, row: jax.Array, first: jax.Array, limit: Any, unroll: int
) -> jax.Array:
    """Adds `sums[i]` for `i` from `first` up to `limit`, as long as chunk `i * stride` starts with `row`."""
    tile, dim = work.tile, sums.shape[1]

    def continues(index: jax.Array) -> jax.Array:
        position = jnp.where(index < limit, index * stride * work.length, -1)
        return (row >= 0) & (work.row_at(position) == row)

    def add_sums(state: Any) -> Any:
        total, index, _ = state
        masks = [continues(index + u) for u in range(unroll + 1)]
        loaded = [tile.load(sums, index + u, masks[u], dim) for u in range(unroll)]
        return sum(loaded, total), index + unroll, tile.warp_any(masks[unroll])

    state = tile.zeros(), first, tile.warp_any(continues(first))
    return lax.while_loop(lambda state: state[2], add_sums, state)[0]


def fold_heads(
    program: jax.Array, *, keys: Any, work: Any, heads: Any, groups: Any, first_key: int, walk: tuning.Walk
) -> None:
    tile, unroll = walk
    work, group = _WorkPartition(work, keys, first_key, tile), program * tile.num_rows + tile.rows()
    first = jnp.minimum(group * CHUNKS_PER_GROUP, work.chunks)
    row = work.row_at(first * work.length)
    row = jnp.where(row == work.row_at(first * work.length - 1), row, -1)
    total = _sum_run(work, heads, 1, row, first, jnp.minimum(first + CHUNKS_PER_GROUP, work.chunks), unroll)
    tile.store(groups, group, row >= 0, total, groups.shape[1])


def finish_runs(
    program: jax.Array,
    *,
    keys: Any,
    work: Any,
    heads: Any,
    tails: Any,
    groups: Any,
    how: _Rewrite,
    arrays: list[Any],
    first_key: int,
    walk: tuning.Walk,
) -> None:
    tile, unroll = walk
    work, rewrite = _WorkPartition(work, keys, first_key, tile), how.prepare(tile, arrays)
    chunk = jnp.minimum(program * tile.num_rows + tile.rows(), work.chunks)
    start, end = chunk * work.length, (chunk + 1) * work.length
    row = work.row_at(end)
    has_tail = (row >= 0) & (row == work.row_at(end - 1)) & (row != work.row_at(start - 1))

    @pl.when(tile.warp_any(has_tail))
    def _() -> None:
        old, total = how.load(tile, arrays, row, has_tail), tile.load(tails, chunk, has_tail, how.dim)
        run, group = jnp.where(has_tail, row, -1), lax.div(chunk, CHUNKS_PER_GROUP) + 1
        total += _sum_run(
            work, heads, 1, run, chunk + 1, jnp.minimum(group * CHUNKS_PER_GROUP, work.chunks), unroll
        )
        total += _sum_run(
            work, groups, CHUNKS_PER_GROUP, run, group, pl.cdiv(work.chunks, CHUNKS_PER_GROUP), unroll
        )
        rewrite(row, has_tail, total, old)


def update_rows(
    stacks: Sequence[jax.Array],
    inputs: Sequence[RuleInputs],
    entries: Entries,
    cotangent: jax.Array,
    *,
    ranges: tuple[RowRange, ...],
    unit: int,
    sharers: int,
) -> tuple[list[jax.Array], list[list[jax.Array]]]:
    stacks, states = list(stacks), []
    for own, given in zip(ranges, inputs, strict=True):
        stacks[own.stack], *state = _update_range(
            stacks[own.stack], given, entries, cotangent, own, unit, sharers
        )
        states.append(state)
    return stacks, states


def _update_range(
    stack: jax.Array,
    given: RuleInputs,
    entries: Entries,
    cotangent: jax.Array,
    own: RowRange,
    unit: int,
    sharers: int,
) -> list[jax.Array]:
    (_, first_row, first_key, num_rows, dim, rule), (state, scalars, seed) = own, given
    arrays, count = [stack, *state], len(entries.keys)
    if dim > tuning.MAX_UPDATE_DIM:
        raise UnsupportedCase(f"the Pallas update takes dims up to {tuning.MAX_UPDATE_DIM}, but got {dim}.")
    if any(x.dtype == bool for x in arrays):
        raise UnsupportedCase("the Pallas update takes no optimizer state of dtype bool.")
    updating, summing = tuning.for_updating(dim), tuning.for_summing(dim)
    shortest = partitions.chunk_length(dim, count // sharers)
    chunks = partitions.most_chunks(count, count // sharers, shortest, WARP // updating.tile.team)
    group_count = pl.cdiv(chunks, CHUNKS_PER_GROUP)

    def sums(rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, dim), jnp.float32)

    def over(kernel: Any, rows: int, walk: tuning.Walk) -> Any:
        return functools.partial(
            launch, kernel, pl.cdiv(rows, walk.tile.num_rows), first_key=first_key, walk=walk
        )

    (work,) = launch(
        partition_work,
        1,
        reads={"keys": entries.keys},
        writes={"work": jax.ShapeDtypeStruct((4,), jnp.int32)},
        first_key=first_key,
        num_rows=num_rows,
        shortest=shortest,
        most=chunks,
    )
    words = [x.reshape(1).astype(jnp.int32 if x.dtype == bool else x.dtype) for x in scalars]
    how = _Rewrite(words, None if seed is None else seed.reshape(1), rule, dim, first_row)
    # A whole row has two axes and a number per row has one. With a dim of 1, every row counts as whole.
    shaped = [x.reshape(-1, dim) if x.size == len(x) * dim else x.reshape(-1) for x in arrays]
    shaped, heads, tails = over(update_chunks, chunks, updating)(
        reads={"entries": entries, "cotangent": cotangent.reshape(-1, unit), "work": work, "how": how},
        writes={"arrays": shaped, "heads": sums(chunks), "tails": sums(chunks)},
    )
    reads = {"keys": entries.keys, "work": work, "heads": heads}
    (groups,) = over(fold_heads, group_count, summing)(reads=reads, writes={"groups": sums(group_count)})
    (shaped,) = over(finish_runs, chunks, summing)(
        reads=reads | {"tails": tails, "groups": groups, "how": how}, writes={"arrays": shaped}
    )
    return [new.reshape(old.shape) for new, old in zip(shaped, arrays, strict=True)]
