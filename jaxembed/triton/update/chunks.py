"""The main pass of the update, which walks the chunks of the sorted entries."""

import triton
import triton.language as tl

from jaxembed.triton.lanes import exists, lanes_from
from jaxembed.triton.update.rewriting import load_rows, open_range, rewrite_rows
from jaxembed.triton.update.work import ENTRIES, FIELDS, FIRST_CHUNK, FIRST_ENTRY, FIRST_KEY, LENGTH, range_of


@triton.jit
def _row_at(keys: tl.tensor, position: tl.tensor, count: tl.tensor, first_key: tl.tensor) -> tl.tensor:
    """Returns the row of the entry at `position`, or a negative number if there is no such entry."""
    return tl.load(keys + position, (position >= 0) & (position < count), -1) - first_key


@triton.jit
def _load_entries(
    keys: tl.tensor,
    output_offsets: tl.tensor,
    position: tl.tensor,
    count: tl.tensor,
    first_key: tl.tensor,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """For each of the next `UNROLL` entries, loads the *following* entry's row, and its own output offset."""
    following = ()
    at = ()
    for u in tl.static_range(UNROLL):
        following = following + (tl.load(keys + position + u + 1, position + u + 1 < count, -1) - first_key,)
        at = at + (tl.load(output_offsets + position + u, position + u < count, 0),)
    return following, at


@triton.jit
def _load_gradient(cotangent: tl.tensor, at: tl.tensor, mask: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    # Each id of a bag reads the same cotangent, so the cache should evict table rows first.
    return tl.load(cotangent + at.to(tl.int64) * UNIT, mask, 0.0, eviction_policy="evict_last")


@triton.jit
def _sum_chunk(
    output_offsets: tl.tensor,
    id_weights: tl.tensor,
    cotangent: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    in_row: tl.tensor,
    total: tl.tensor,
    UNIT: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Adds the gradients of whole chunks to `total`, without looking at their keys."""
    for done in range(0, length, UNROLL):
        gradients = ()
        for u in tl.static_range(UNROLL):
            at = tl.load(output_offsets + start + done + u)
            gradients = gradients + (_load_gradient(cotangent, at, in_row, UNIT),)
        for u in tl.static_range(UNROLL):
            if id_weights is not None:
                total += gradients[u].to(tl.float32) * tl.load(id_weights + start + done + u)
            else:
                total += gradients[u].to(tl.float32)
    return total


@triton.jit
def update_chunks(
    keys: tl.tensor,
    output_offsets: tl.tensor,
    id_weights: tl.tensor,
    cotangent: tl.tensor,
    words: tl.tensor,
    work: tl.tensor,
    arrays: tl.tuple,
    heads: tl.tensor,
    tails: tl.tensor,
    head_keys: tl.tensor,
    tail_keys: tl.tensor,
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
    UNIT: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
    INSIDE_UNROLL: tl.constexpr,
) -> None:
    first_chunk = tl.program_id(0) * LANES
    chunk, number = lanes_from(first_chunk, LANES), range_of(work, first_chunk, RANGES)
    about = work + number * FIELDS
    count, length, first_key = tl.load(about + ENTRIES), tl.load(about + LENGTH), tl.load(about + FIRST_KEY)
    skipped, earlier = tl.load(about + FIRST_ENTRY), tl.load(about + FIRST_CHUNK)
    dim, own, scalars = open_range(arrays, words, work, number, WORDS, DIM, DIVISOR)
    if (first_chunk - earlier).to(tl.int64) * length >= count:
        tl.store(head_keys + chunk, -1)
        tl.store(tail_keys + chunk, -1)
        return
    keys += skipped
    output_offsets += skipped
    if id_weights is not None:
        id_weights += skipped

    column = tl.arange(0, COLUMNS)[None, :]
    in_row, source, start = column < dim, cotangent + column, (chunk - earlier) * length
    inherited = _row_at(keys, start - 1, count, first_key)
    row = _row_at(keys, start, count, first_key)
    after = _row_at(keys, start + length, count, first_key)
    following, at = _load_entries(keys, output_offsets, start, count, first_key, UNROLL)
    has_head = exists(row) & (row == inherited)
    has_tail = (
        exists(after) & (after == _row_at(keys, start + length - 1, count, first_key)) & (after != inherited)
    )
    tl.store(head_keys + chunk, tl.where(has_head, row + first_key, -1))
    tl.store(tail_keys + chunk, tl.where(has_tail, after + first_key, -1))
    total = tl.zeros((LANES, COLUMNS), tl.float32)

    is_inside = (has_head & (after == inherited)).to(tl.int32)  # of a hot row's run
    if LANES > 1:
        is_inside = tl.min(is_inside)
    if is_inside != 0:
        total = _sum_chunk(
            output_offsets, id_weights, source, start, length, in_row, total, UNIT, INSIDE_UNROLL
        )
        tl.store(heads + chunk.to(tl.int64) * STRIDE + column, total, in_row)
        return

    for done in range(0, length, UNROLL):
        rows = (row,) + following
        gradients = ()
        scales = ()
        olds = ()
        finishes = ()
        # All loads are issued before any is used, the next round's entries among them.
        for u in tl.static_range(UNROLL):
            mine = exists(rows[u])
            gradients = gradients + (_load_gradient(source, at[u], mine & in_row, UNIT),)
            if id_weights is not None:
                scales = scales + (tl.load(id_weights + start + done + u, mine, 0.0),)
            finishes = finishes + (mine & (rows[u] != rows[u + 1]) & (rows[u] != inherited),)
            olds = olds + (load_rows(own, rows[u], finishes[u], column, dim, WIDE),)
        following, at = _load_entries(keys, output_offsets, start + done + UNROLL, count, first_key, UNROLL)
        row = rows[UNROLL]

        for u in tl.static_range(UNROLL):
            if id_weights is not None:
                total += gradients[u].to(tl.float32) * scales[u]
            else:
                total += gradients[u].to(tl.float32)
            ends = rows[u] != rows[u + 1]
            if LANES > 1 or ends:
                rewrite_rows(
                    own,
                    olds[u],
                    total,
                    rows[u],
                    finishes[u],
                    column,
                    dim,
                    scalars,
                    RULE,
                    WIDE,
                    ROUNDED,
                    WARPS,
                )
                is_head = has_head & ends & (rows[u] == inherited)
                tl.store(heads + chunk.to(tl.int64) * STRIDE + column, total, is_head & in_row)
                total = tl.where(ends, 0.0, total)

    saved = chunk.to(tl.int64) * STRIDE + column
    if LANES > 1:
        tl.store(heads + saved, total, has_head & (row == inherited) & in_row)
    tl.store(tails + saved, total, has_tail & in_row)
