"""Finishes the runs that cross the edge of a chunk. `head_keys` and `tail_keys` are -1 for none."""

import triton
import triton.language as tl

from jaxembed.backends.partitions import CHUNKS_PER_GROUP
from jaxembed.triton.update.rewriting import load_rows, open_range, rewrite_rows
from jaxembed.triton.update.work import FIELDS, FIRST_KEY, range_of

GROUP = tl.constexpr(CHUNKS_PER_GROUP)


@triton.jit
def fold_heads(
    head_keys: tl.tensor, chunks: int, heads: tl.tensor, STRIDE: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Replaces the first head of each run within a group by the sum of the run's heads in that group."""
    lane = tl.arange(0, GROUP)
    chunk = tl.program_id(0) * GROUP + lane
    key = tl.load(head_keys + chunk, chunk < chunks, -1)
    following = tl.load(head_keys + chunk + 1, (chunk + 1 < chunks) & (lane < GROUP - 1), -1)
    bits = tl.sum(((key >= 0) & (key == following)).to(tl.uint32) << lane.to(tl.uint32))  # one for each chunk
    if bits != 0:
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        goes_on = tl.where(column < STRIDE, bits, 0)
        is_read, is_first = goes_on | (goes_on << 1), goes_on ^ (goes_on & (goes_on << 1))
        first = heads + tl.program_id(0).to(tl.int64) * (GROUP * STRIDE) + column
        loaded = ()
        for i in tl.static_range(GROUP):
            loaded = loaded + (tl.load(first + i * STRIDE, (is_read & (1 << i)) != 0, 0.0),)
        total = tl.zeros((COLUMNS,), tl.float32)
        for i in tl.static_range(GROUP - 1, -1, -1):
            total = loaded[i] + tl.where((goes_on & (1 << i)) != 0, total, 0.0)
            tl.store(first + i * STRIDE, total, (is_first & (1 << i)) != 0)


@triton.jit
def _sum_groups(
    heads: tl.tensor,
    head_keys: tl.tensor,
    key: tl.tensor,
    first: tl.tensor,
    chunks: int,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Adds the first heads of the groups from `first` on, as long as they have `key`."""
    column = tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((TILE, COLUMNS), tl.float32)
    start = first
    while start >= 0:
        probe = (start + tl.arange(0, 32)) * GROUP
        stop = start + tl.sum((tl.load(head_keys + probe, probe < chunks, -1) == key).to(tl.int32))
        for done in range(start, stop, TILE):
            group = done + tl.arange(0, TILE)[:, None]
            source = heads + group.to(tl.int64) * (GROUP * STRIDE) + column
            total += tl.load(source, (group < stop) & (column < STRIDE), 0.0)
        start = tl.where(stop == start + 32, stop, -1)
    return tl.sum(total, 0, keep_dims=True)


@triton.jit
def finish_runs(
    head_keys: tl.tensor,
    tail_keys: tl.tensor,
    heads: tl.tensor,
    tails: tl.tensor,
    words: tl.tensor,
    work: tl.tensor,
    chunks: int,
    arrays: tl.tuple,
    RULE: tl.constexpr,
    RANGES: tl.constexpr,
    WORDS: tl.constexpr,
    DIM: tl.constexpr,
    DIVISOR: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
    ROUNDED: tl.constexpr,
    WARPS: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    chunk = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    key = tl.load(tail_keys + chunk)
    has_tail = key >= 0
    if tl.max(key) < 0:
        return
    number = range_of(work, tl.program_id(0) * LANES, RANGES)
    dim, own, scalars = open_range(arrays, words, work, number, WORDS, DIM, DIVISOR)
    row, column = key - tl.load(work + number * FIELDS + FIRST_KEY), tl.arange(0, COLUMNS)[None, :]
    next_group = (chunk + 1) // GROUP + 1
    is_long = has_tail & (key == tl.load(head_keys + next_group * GROUP, next_group * GROUP < chunks, -1))
    old = load_rows(own, row, has_tail, column, dim, WIDE)
    saved = chunk.to(tl.int64) * STRIDE + column
    total = tl.load(tails + saved, has_tail & (column < dim), 0.0)
    total += tl.load(heads + saved + STRIDE, has_tail & (column < dim), 0.0)

    # These chunks are in one group, so at most one of their tails goes on past the group of its first head.
    first = tl.max(tl.where(is_long, next_group, -1))
    if first >= 0:
        long_key = tl.max(tl.where(is_long, key, -1))
        rest = _sum_groups(heads, head_keys, long_key, first, chunks, STRIDE, COLUMNS, TILE)
        total += tl.where(is_long & (column < dim), rest, 0.0)
    rewrite_rows(own, old, total, row, has_tail, column, dim, scalars, RULE, WIDE, ROUNDED, WARPS)
