"""The fused update: sum the gradient of each distinct row and apply the rule, in place, without atomics.

The sorted entries are cut into equal chunks, so that a hot row is shared out like any other work.

1. `update_chunks` walks each chunk and updates the rows whose run of entries lies wholly inside it.
   Of a run that crosses an edge it saves the sum: the chunk's *head* if the run began earlier, its
   *tail* if the run begins here.
2. `fold_heads` adds up each group of chunks that lies inside one run, so that no later loop is long.
3. `finish_runs` adds each tail to the heads that follow it, and updates that row.

Sums are taken in an order that depends on the entries alone, so results repeat bit for bit.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.plan import Entries
from jaxembed.program import RowProgram
from jaxembed.triton import rules, tuning
from jaxembed.triton.lanes import lanes_from, within
from jaxembed.triton.launch import launch
from jaxembed.triton.rounding import round_stochastically

_GROUP = 32  # chunks


@triton.jit
def _row_at(keys: tl.tensor, position: tl.tensor, count: int, first_key: int) -> tl.tensor:
    """The row of the entry at `position`. It is outside the stack for other stacks, padding and no entry."""
    return tl.load(keys + position, (position >= 0) & (position < count), -1) - first_key


@triton.jit
def _load_rows(
    arrays: tl.tuple, row: tl.tensor, mask: tl.tensor, column: tl.tensor, DIM: tl.constexpr, WIDE: tl.constexpr
) -> tl.tuple:
    """Bit `i` of `WIDE` says that array `i` has `DIM` numbers per row, rather than one."""
    loaded = ()
    for i in tl.static_range(len(arrays)):
        if (WIDE >> i) & 1:
            loaded = loaded + (tl.load(arrays[i] + row.to(tl.int64) * DIM + column, mask & (column < DIM), 0),)
        else:
            loaded = loaded + (tl.load(arrays[i] + row, mask, 0),)
    return loaded


@triton.jit
def _update_rows(
    arrays: tl.tuple,
    old: tl.tuple,
    gradient: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    scalars: tl.tensor,
    seed: tl.tensor,
    RULE: tl.constexpr,
    DIM: tl.constexpr,
    WIDE: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    new = RULE((gradient,) + old, scalars, column < DIM)
    if WARPS > 1:
        tl.debug_barrier()  # every warp reads a per-row number before one of them overwrites it
    for i in tl.static_range(len(arrays)):
        value = new[i]
        if i == 0 and seed is not None:
            value = round_stochastically(value, arrays[0].dtype.element_ty, row, column, tl.load(seed))
        value = value.to(arrays[i].dtype.element_ty)
        if (WIDE >> i) & 1:
            tl.store(arrays[i] + row.to(tl.int64) * DIM + column, value, mask & (column < DIM))
        else:
            tl.store(arrays[i] + row + tl.zeros((1, 1), tl.int32), value, mask)


@triton.jit
def _load_entries(
    keys: tl.tensor, places: tl.tensor, position: tl.tensor, count: int, first_key: int, UNROLL: tl.constexpr
) -> tl.tuple:
    """The places of the next entries, and the row of the entry *after* each."""
    following = ()
    at = ()
    for u in tl.static_range(UNROLL):
        following = following + (tl.load(keys + position + u + 1, position + u + 1 < count, -1) - first_key,)
        at = at + (tl.load(places + position + u, position + u < count, 0),)
    return following, at


@triton.jit
def update_chunks(
    keys: tl.tensor,
    places: tl.tensor,
    factors: tl.tensor,
    cotangent: tl.tensor,
    scalars: tl.tensor,
    seed: tl.tensor,
    count: int,
    first_key: int,
    height: int,
    arrays: tl.tuple,
    heads: tl.tensor,
    tails: tl.tensor,
    RULE: tl.constexpr,
    DIM: tl.constexpr,
    WIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    WARPS: tl.constexpr,
    UNIT: tl.constexpr,
    LANES: tl.constexpr,
    PREFETCH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    first = tl.program_id(0) * (LANES * CHUNK)
    lowest = _row_at(keys, first, count, first_key)
    highest = _row_at(keys, tl.minimum(first + LANES * CHUNK, count) - 1, count, first_key)
    if (lowest >= height) | (highest < 0):
        return

    chunk = lanes_from(tl.program_id(0) * LANES, LANES)
    column = tl.arange(0, COLUMNS)[None, :]
    start = chunk * CHUNK
    inherited = _row_at(keys, start - 1, count, first_key)
    row = _row_at(keys, start, count, first_key)
    has_head = within(row, height) & (row == inherited)
    if PREFETCH:
        following, at = _load_entries(keys, places, start, count, first_key, UNROLL)
    total = tl.zeros((LANES, COLUMNS), tl.float32)
    head = tl.zeros((LANES, COLUMNS), tl.float32)

    for done in range(0, CHUNK, UNROLL):
        if not PREFETCH:
            row = tl.load(keys + start + done, start + done < count, -1) - first_key
            following, at = _load_entries(keys, places, start + done, count, first_key, UNROLL)
        rows = (row,) + following
        gradients = ()
        scales = ()
        olds = ()
        finishes = ()
        # All loads are issued before any is used, the next round's entries among them.
        for u in tl.static_range(UNROLL):
            mine = within(rows[u], height)
            source = cotangent + at[u].to(tl.int64) * UNIT + column
            gradients = gradients + (tl.load(source, mine & (column < DIM), 0.0),)
            if factors is not None:
                scales = scales + (tl.load(factors + start + done + u, mine, 0.0),)
            finishes = finishes + (mine & (rows[u] != rows[u + 1]) & (rows[u] != inherited),)
            olds = olds + (_load_rows(arrays, rows[u], finishes[u], column, DIM, WIDE),)
        if PREFETCH:
            following, at = _load_entries(keys, places, start + done + UNROLL, count, first_key, UNROLL)
            row = rows[UNROLL]

        for u in tl.static_range(UNROLL):
            if factors is not None:
                total += gradients[u].to(tl.float32) * scales[u]
            else:
                total += gradients[u].to(tl.float32)
            ends = rows[u] != rows[u + 1]
            if LANES > 1 or ends:
                _update_rows(arrays, olds[u], total, rows[u], finishes[u], column, scalars, seed, RULE, DIM, WIDE, WARPS)
                head = tl.where(ends & (rows[u] == inherited), total, head)
                total = tl.where(ends, 0.0, total)

    row = _row_at(keys, start + CHUNK, count, first_key)
    goes_on = within(row, height) & (row == _row_at(keys, start + CHUNK - 1, count, first_key))
    saved = chunk.to(tl.int64) * DIM + column
    tl.store(heads + saved, tl.where(row == inherited, total, head), has_head & (column < DIM))
    tl.store(tails + saved, total, goes_on & (row != inherited) & (column < DIM))


@triton.jit
def _sum_run(
    sums: tl.tensor,
    first: tl.tensor,
    limit: tl.tensor,
    keys: tl.tensor,
    key: tl.tensor,
    chunks: int,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Adds `sums[first:limit]`, each covering `SPAN` chunks, as far as the run of `key` covers them.

    Returns the total and the index at which it stopped.
    """
    column = tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((TILE, COLUMNS), tl.float32)
    stop = first
    goes_on = first < limit
    while goes_on:
        index = stop + tl.arange(0, TILE)[:, None]
        last_chunk = index * SPAN + SPAN - 1
        exists = (index < limit) & (last_chunk < chunks)
        covered = tl.load(keys + last_chunk * CHUNK, exists, -1) == key
        total += tl.load(sums + index.to(tl.int64) * DIM + column, covered & (column < DIM), 0.0)
        taken = tl.sum(covered.to(tl.int32))
        stop += taken
        goes_on = (taken == TILE) & (stop < limit)
    return tl.sum(total, 0, keep_dims=True), stop


@triton.jit
def fold_heads(
    keys: tl.tensor,
    heads: tl.tensor,
    count: int,
    first_key: int,
    height: int,
    groups: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first = tl.program_id(0) * GROUP
    row = _row_at(keys, first * CHUNK - 1, count, first_key)
    if within(row, height) & (row == _row_at(keys, (first + GROUP - 1) * CHUNK, count, first_key)):
        column = tl.arange(0, COLUMNS)[None, :]
        total = tl.zeros((TILE, COLUMNS), tl.float32)
        for done in range(0, GROUP, TILE):
            chunk = first + done + tl.arange(0, TILE)[:, None]
            total += tl.load(heads + chunk.to(tl.int64) * DIM + column, column < DIM, 0.0)
        target = groups + tl.program_id(0).to(tl.int64) * DIM + column
        tl.store(target, tl.sum(total, 0, keep_dims=True), column < DIM)


@triton.jit
def finish_runs(
    keys: tl.tensor,
    heads: tl.tensor,
    tails: tl.tensor,
    groups: tl.tensor,
    scalars: tl.tensor,
    seed: tl.tensor,
    count: int,
    first_key: int,
    height: int,
    arrays: tl.tuple,
    RULE: tl.constexpr,
    DIM: tl.constexpr,
    WIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    WARPS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    row = _row_at(keys, chunk * CHUNK + CHUNK - 1, count, first_key)
    goes_on = row == _row_at(keys, chunk * CHUNK + CHUNK, count, first_key)
    begins_here = row != _row_at(keys, chunk * CHUNK - 1, count, first_key)
    is_long = row == _row_at(keys, chunk * CHUNK + 2 * CHUNK, count, first_key)
    if within(row, height) & goes_on & begins_here:
        column = tl.arange(0, COLUMNS)[None, :]
        old = _load_rows(arrays, row, True, column, DIM, WIDE)
        saved = chunk.to(tl.int64) * DIM + column
        total = tl.load(tails + saved, column < DIM, 0.0) + tl.load(heads + saved + DIM, column < DIM, 0.0)
        if is_long:
            # Single chunks up to the edge of a group, then whole groups, then single chunks again.
            key = row + first_key
            chunks = (count + CHUNK - 1) // CHUNK
            group = (chunk + 1) // GROUP + 1
            part, stop = _sum_run(heads, chunk + 2, group * GROUP, keys, key, chunks, DIM, COLUMNS, CHUNK, 1, TILE)
            total += part
            if stop == group * GROUP:
                part, group = _sum_run(groups, group, chunks, keys, key, chunks, DIM, COLUMNS, CHUNK, GROUP, TILE)
                total += part
                part, stop = _sum_run(heads, group * GROUP, chunks, keys, key, chunks, DIM, COLUMNS, CHUNK, 1, TILE)
                total += part
        _update_rows(arrays, old, total, row, True, column, scalars, seed, RULE, DIM, WIDE, WARPS)


def update_rows(
    arrays: Sequence[jax.Array],
    entries: Entries,
    cotangent: jax.Array,
    scalars: Sequence[jax.Array],
    seed: jax.Array | None,
    *,
    rule: RowProgram,
    dim: int,
    unit: int,
    first_key: int,
) -> list[jax.Array]:
    if dim > tuning.MAX_UPDATE_DIM:
        raise NotImplementedError(f"the Triton update takes dims up to {tuning.MAX_UPDATE_DIM}, but got {dim}.")
    count, columns = len(entries.keys), tuning.power_of_two(dim)
    config = tuning.update_config(dim, arrays[0].dtype.itemsize, count)
    chunks = triton.cdiv(count, config.chunk)
    group_count = triton.cdiv(chunks, _GROUP)

    def sums(rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, dim), jnp.float32)

    reads = {"keys": entries.keys, "count": count, "first_key": first_key, "height": len(arrays[0])}
    shape = {"warps": config.warps, "DIM": dim, "COLUMNS": columns, "CHUNK": config.chunk}
    grouping = {"GROUP": _GROUP, "TILE": min(max(1024 * config.warps // columns, 1), _GROUP // 2)}
    rule_reads = {"scalars": rules.pack_scalars(scalars), "seed": None if seed is None else seed.reshape(1)}
    rule_constants = {
        "RULE": rules.as_function(rule),
        "WIDE": sum((x.shape[1:] == (dim,)) << i for i, x in enumerate(arrays)),
        "WARPS": config.warps,
    }
    updated, heads, tails = launch(
        update_chunks,
        triton.cdiv(chunks, config.lanes),
        reads={**reads, **rule_reads, "places": entries.places, "factors": entries.factors, "cotangent": cotangent},
        writes={"arrays": tuple(arrays), "heads": sums(chunks), "tails": sums(chunks)},
        **shape,
        **rule_constants,
        UNIT=unit,
        LANES=config.lanes,
        PREFETCH=config.prefetch,
        UNROLL=config.unroll,
    )
    (groups,) = launch(
        fold_heads, group_count, reads={**reads, "heads": heads}, writes={"groups": sums(group_count)}, **shape, **grouping
    )
    (updated,) = launch(
        finish_runs,
        chunks,
        reads={**reads, **rule_reads, "heads": heads, "tails": tails, "groups": groups},
        writes={"arrays": updated},
        **shape,
        **rule_constants,
        **grouping,
    )
    return list(updated)
