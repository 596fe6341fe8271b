"""The fused update: sum the gradient of each distinct row and apply the rule, in place, without atomics.

The sorted entries are cut into equal chunks, one for each row of a tile.

1. `find_cut` finds the entries that belong to these rows, and sizes the chunks.
2. `update_chunks` walks each chunk and updates the rows whose run of entries lies wholly inside it.
   Of a run that crosses an edge it saves the sum: the chunk's *head* if the run began earlier, its
   *tail* if the run begins here.
3. `fold_heads` gives each group of chunks a head likewise, so that no later loop is long.
4. `finish_runs` adds each tail to the heads that follow it, and updates that row.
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
from jaxembed.backends.optimizer_ir import OptimizerIR, is_narrow
from jaxembed.backends.registry import UnsupportedCase
from jaxembed.pallas import tuning
from jaxembed.pallas.launch import launch
from jaxembed.pallas.rules import run_rule
from jaxembed.pallas.tile import WARP, Tile

_GROUP = 32  # chunks
_WAYS = 16  # of each round of a search


class _Cut:
    """The entries that belong to the rows being updated, as `find_cut` cut them."""

    def __init__(self, cut: Any, keys: Any, first_key: int, tile: Tile) -> None:
        self.skipped, self.count, self.length, self.chunks = (cut[i] for i in range(4))
        self.keys, self.first_key, self.tile = keys, first_key, tile

    def take(self, ref: Any, position: jax.Array, fill: int = 0) -> jax.Array:
        return self.tile.take(ref, self.skipped + position, (position >= 0) & (position < self.count), fill)

    def row_at(self, position: jax.Array) -> jax.Array:
        """The row of the entry at `position`. It is negative where there is none."""
        return self.take(self.keys, position, -1) - self.first_key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Rewrite:
    """A rule with all that it needs but the rows."""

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
                    rows, columns = tile.spread(row), tile.columns() + i * self.dim
                    noise = random_bits(rows.astype(jnp.uint32), columns.astype(jnp.uint32), seed)
                    value = round_stochastically(value, array.dtype, noise)
                tile.store(array, at, mask, value, self.dim)

        return rewrite

    def _rows(self, arrays: Sequence[Any], row: jax.Array) -> list[jax.Array]:
        return [row + self.first_row, *(row for _ in arrays[1:])]


def find_cut(
    _: jax.Array, *, keys: Any, cut: Any, first_key: int, num_rows: int, shortest: int, most: int
) -> None:
    def narrow(stride: int, count: jax.Array, key: int) -> jax.Array:
        probes = [
            count + jnp.minimum(min(stride * at, keys.shape[0] + 1), keys.shape[0] + 1 - count)
            for at in range(1, _WAYS)
        ]
        below = [(at <= keys.shape[0]) & (keys[jnp.minimum(at, keys.shape[0]) - 1] < key) for at in probes]
        return count + sum(jnp.where(x, stride, 0) for x in below)

    # How many keys lie below each end. The loads of a round are in flight together.
    skipped = stop = jnp.int32(0)
    for power in reversed(range(math.ceil(keys.shape[0].bit_length() / math.log2(_WAYS)))):
        skipped, stop = (
            narrow(_WAYS**power, skipped, first_key),
            narrow(_WAYS**power, stop, first_key + num_rows),
        )
    count = stop - skipped
    length = jnp.maximum(pl.cdiv(count, most) + 7, shortest) & -8  # a multiple of every unrolling
    for i, number in enumerate((skipped, count, length, pl.cdiv(count, length))):
        cut[i] = number


def update_chunks(
    program: jax.Array,
    *,
    entries: Any,
    cotangent: Any,
    cut: Any,
    how: _Rewrite,
    arrays: list[Any],
    heads: Any,
    tails: Any,
    first_key: int,
    walk: tuning.Walk,
) -> None:
    tile, unroll = walk
    cut, rewrite = _Cut(cut, entries.keys, first_key, tile), how.prepare(tile, arrays)
    chunk = program * tile.num_rows + tile.rows()
    start = jnp.minimum(chunk, cut.chunks) * cut.length
    inherited, first = cut.row_at(start - 1), cut.row_at(start)

    def entries_from(position: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        """The places of the next entries, and the row of the entry *after* each."""
        following = [cut.row_at(position + u + 1) for u in range(unroll)]
        return [cut.take(entries.output_offsets, position + u) for u in range(unroll)], following

    def add_entries(turn: jax.Array, state: Any) -> Any:
        # All loads are issued before any is used, the next turn's entries among them.
        (total, row, (output_offsets, following)), position = state, start + turn * unroll
        rows = [row, *following]
        ends = [rows[u] != rows[u + 1] for u in range(unroll)]
        finishes = [ends[u] & (rows[u] != inherited) for u in range(unroll)]
        gradients = [tile.load(cotangent, output_offsets[u], rows[u] >= 0, how.dim) for u in range(unroll)]
        old = [how.load(tile, arrays, rows[u], finishes[u]) for u in range(unroll)]
        if entries.id_weights is not None:
            id_weights = [cut.take(entries.id_weights, position + u) for u in range(unroll)]
        upcoming = entries_from(position + unroll)
        for u in range(unroll):
            gradient = gradients[u].astype(jnp.float32)
            total += gradient if entries.id_weights is None else gradient * tile.spread(id_weights[u])

            @pl.when(tile.warp_any(ends[u]))
            def _(u: int = u, total: jax.Array = total) -> None:
                rewrite(rows[u], finishes[u], total, old[u])
                tile.store(heads, chunk, ends[u] & (rows[u] == inherited), total, how.dim)

            total = jnp.where(tile.spread(ends[u]), 0.0, total)
        return total, rows[-1], upcoming

    turns = jnp.where(program * tile.num_rows < cut.chunks, lax.div(cut.length, unroll), 0)
    total, row, _ = lax.fori_loop(0, turns, add_entries, (tile.zeros(), first, entries_from(start)))
    goes_on = (row >= 0) & (row == cut.row_at(start + cut.length - 1))
    tile.store(heads, chunk, goes_on & (row == inherited), total, how.dim)
    tile.store(tails, chunk, goes_on & (row != inherited), total, how.dim)


def _sum_run(
    cut: _Cut, sums: Any, stride: int, row: jax.Array, first: jax.Array, limit: Any, unroll: int
) -> jax.Array:
    """Adds `sums[i]` for `i` from `first` up to `limit`, as long as chunk `i * stride` starts with `row`."""
    tile, dim = cut.tile, sums.shape[1]

    def continues(index: jax.Array) -> jax.Array:
        position = jnp.where(index < limit, index * stride * cut.length, -1)
        return (row >= 0) & (cut.row_at(position) == row)

    def add_sums(state: Any) -> Any:
        total, index, _ = state
        masks = [continues(index + u) for u in range(unroll + 1)]
        loaded = [tile.load(sums, index + u, masks[u], dim) for u in range(unroll)]
        return sum(loaded, total), index + unroll, tile.warp_any(masks[unroll])

    state = tile.zeros(), first, tile.warp_any(continues(first))
    return lax.while_loop(lambda state: state[2], add_sums, state)[0]


def fold_heads(
    program: jax.Array, *, keys: Any, cut: Any, heads: Any, groups: Any, first_key: int, walk: tuning.Walk
) -> None:
    tile, unroll = walk
    cut, group = _Cut(cut, keys, first_key, tile), program * tile.num_rows + tile.rows()
    first = jnp.minimum(group * _GROUP, cut.chunks)
    row = cut.row_at(first * cut.length)
    row = jnp.where(row == cut.row_at(first * cut.length - 1), row, -1)
    total = _sum_run(cut, heads, 1, row, first, jnp.minimum(first + _GROUP, cut.chunks), unroll)
    tile.store(groups, group, row >= 0, total, groups.shape[1])


def finish_runs(
    program: jax.Array,
    *,
    keys: Any,
    cut: Any,
    heads: Any,
    tails: Any,
    groups: Any,
    how: _Rewrite,
    arrays: list[Any],
    first_key: int,
    walk: tuning.Walk,
) -> None:
    tile, unroll = walk
    cut, rewrite = _Cut(cut, keys, first_key, tile), how.prepare(tile, arrays)
    chunk = jnp.minimum(program * tile.num_rows + tile.rows(), cut.chunks)
    start, end = chunk * cut.length, (chunk + 1) * cut.length
    row = cut.row_at(end)
    has_tail = (row >= 0) & (row == cut.row_at(end - 1)) & (row != cut.row_at(start - 1))

    @pl.when(tile.warp_any(has_tail))
    def _() -> None:
        old, total = how.load(tile, arrays, row, has_tail), tile.load(tails, chunk, has_tail, how.dim)
        run, group = jnp.where(has_tail, row, -1), lax.div(chunk, _GROUP) + 1
        total += _sum_run(cut, heads, 1, run, chunk + 1, jnp.minimum(group * _GROUP, cut.chunks), unroll)
        total += _sum_run(cut, groups, _GROUP, run, group, pl.cdiv(cut.chunks, _GROUP), unroll)
        rewrite(row, has_tail, total, old)


def update_rows(
    arrays: Sequence[jax.Array],
    entries: Entries,
    cotangent: jax.Array,
    scalars: Sequence[jax.Array],
    seed: jax.Array | None,
    *,
    rule: OptimizerIR,
    shape: tuple[int, int],
    unit: int,
    first_key: int,
    first_row: int,
    sharers: int,
) -> list[jax.Array]:
    (num_rows, dim), count = shape, len(entries.keys)
    if dim > tuning.MAX_UPDATE_DIM:
        raise UnsupportedCase(f"the Pallas update takes dims up to {tuning.MAX_UPDATE_DIM}, but got {dim}.")
    if any(x.dtype == bool for x in arrays):
        raise UnsupportedCase("the Pallas update takes no optimizer state of dtype bool.")
    updating, summing = tuning.for_updating(dim), tuning.for_summing(dim)
    shortest = partitions.chunk_length(dim, count // sharers)
    chunks = partitions.most_chunks(count, sharers, shortest, WARP // updating.tile.team)
    group_count = pl.cdiv(chunks, _GROUP)

    def sums(rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, dim), jnp.float32)

    def over(kernel: Any, rows: int, walk: tuning.Walk) -> Any:
        return functools.partial(
            launch, kernel, pl.cdiv(rows, walk.tile.num_rows), first_key=first_key, walk=walk
        )

    (cut,) = launch(
        find_cut,
        1,
        reads={"keys": entries.keys},
        writes={"cut": jax.ShapeDtypeStruct((4,), jnp.int32)},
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
        reads={"entries": entries, "cotangent": cotangent.reshape(-1, unit), "cut": cut, "how": how},
        writes={"arrays": shaped, "heads": sums(chunks), "tails": sums(chunks)},
    )
    reads = {"keys": entries.keys, "cut": cut, "heads": heads}
    (groups,) = over(fold_heads, group_count, summing)(reads=reads, writes={"groups": sums(group_count)})
    (shaped,) = over(finish_runs, chunks, summing)(
        reads=reads | {"tails": tails, "groups": groups, "how": how}, writes={"arrays": shaped}
    )
    return [new.reshape(old.shape) for new, old in zip(shaped, arrays, strict=True)]
