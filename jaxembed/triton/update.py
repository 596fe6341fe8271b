"""The fused update: sum the gradient of each distinct row and apply the rule, in place, without atomics.

The entries are sorted by row, and the entries of one row form a *run*. They are divided into equal chunks,
so that many programs share the work of a hot row. Only the device knows how many entries belong to the rows
being updated, so a small kernel, `partition_work`, chooses the chunk length there.

1. `update_chunks` walks each chunk and updates the rows whose run lies wholly inside it. For a run that
   crosses the chunk's edge, it saves a partial sum. That is the chunk's *head* if the run began in an earlier
   chunk, and its *tail* if the run begins in this one.
2. `fold_heads` sums the heads of a run within each group of chunks, so that the last step has short loops.
3. `finish_runs` adds each tail to the heads that follow it, and updates that row.

Sums are taken in an order that depends on the entries alone, so results repeat bit for bit.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends import partitions
from jaxembed.backends.descriptors import Entries
from jaxembed.backends.optimizer_ir import OptimizerIR, is_narrow
from jaxembed.backends.partitions import CHUNKS_PER_GROUP
from jaxembed.backends.registry import UnsupportedCase
from jaxembed.triton import rules, tuning
from jaxembed.triton.lanes import exists, lanes_from
from jaxembed.triton.launch import launch
from jaxembed.triton.rounding import round_stochastically
from jaxembed.triton.search import read_work_partition, work_partition


@triton.jit
def _row_at(keys: tl.tensor, position: tl.tensor, count: int, first_key: int) -> tl.tensor:
    """Returns the row of the entry at `position`, or a negative number if there is no such entry."""
    return tl.load(keys + position, (position >= 0) & (position < count), -1) - first_key


@triton.jit
def _from_row(arrays: tl.tuple, first_row: int, DIM: tl.constexpr) -> tl.tuple:
    """Moves the stack's pointer to the row at which the other arrays start."""
    moved = (arrays[0] + tl.cast(first_row, tl.int64) * DIM,)
    for i in tl.static_range(1, len(arrays)):
        moved = moved + (arrays[i],)
    return moved


@triton.jit
def _load_rows(
    arrays: tl.tuple,
    row: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    DIM: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    """Loads `row` of each array. Array `i` has `DIM` numbers per row if bit `i` of `WIDE` is set, else 1."""
    loaded = ()
    for i in tl.static_range(len(arrays)):
        if (WIDE >> i) & 1:
            loaded = loaded + (
                tl.load(arrays[i] + row.to(tl.int64) * DIM + column, mask & (column < DIM), 0),
            )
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
    ROUNDED: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    new = RULE((gradient,) + old, scalars, column < DIM)
    if WARPS > 1:
        tl.debug_barrier()  # every warp reads a per-row number before one of them overwrites it
    for i in tl.static_range(len(arrays)):
        value = new[i]
        if (ROUNDED >> i) & 1:
            value = round_stochastically(
                value, arrays[i].dtype.element_ty, row, column + i * DIM, tl.load(seed)
            )
        value = value.to(arrays[i].dtype.element_ty)
        if (WIDE >> i) & 1:
            tl.store(arrays[i] + row.to(tl.int64) * DIM + column, value, mask & (column < DIM))
        else:
            tl.store(arrays[i] + row + tl.zeros((1, 1), tl.int32), value, mask)


@triton.jit
def _load_entries(
    keys: tl.tensor,
    output_offsets: tl.tensor,
    position: tl.tensor,
    count: int,
    first_key: int,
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
def update_chunks(
    keys: tl.tensor,
    output_offsets: tl.tensor,
    id_weights: tl.tensor,
    cotangent: tl.tensor,
    scalars: tl.tensor,
    seed: tl.tensor,
    work: tl.tensor,
    first_key: int,
    first_row: int,
    arrays: tl.tuple,
    heads: tl.tensor,
    tails: tl.tensor,
    RULE: tl.constexpr,
    DIM: tl.constexpr,
    WIDE: tl.constexpr,
    ROUNDED: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
    UNIT: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    skipped, count, length, chunks = read_work_partition(work)
    keys += skipped
    output_offsets += skipped
    if id_weights is not None:
        id_weights += skipped
    arrays = _from_row(arrays, first_row, DIM)

    if tl.program_id(0) * LANES >= chunks:
        return
    chunk = lanes_from(tl.program_id(0) * LANES, LANES)
    column = tl.arange(0, COLUMNS)[None, :]
    start = chunk * length
    inherited = _row_at(keys, start - 1, count, first_key)
    row = _row_at(keys, start, count, first_key)
    has_head = exists(row) & (row == inherited)
    following, at = _load_entries(keys, output_offsets, start, count, first_key, UNROLL)
    total = tl.zeros((LANES, COLUMNS), tl.float32)
    head = tl.zeros((LANES, COLUMNS), tl.float32)

    for done in range(0, length, UNROLL):
        rows = (row,) + following
        gradients = ()
        scales = ()
        olds = ()
        finishes = ()
        # All loads are issued before any is used, the next round's entries among them.
        for u in tl.static_range(UNROLL):
            mine = exists(rows[u])
            source = cotangent + at[u].to(tl.int64) * UNIT + column
            # Each id of a bag reads the same cotangent, so the cache should evict table rows first.
            gradient = tl.load(source, mine & (column < DIM), 0.0, eviction_policy="evict_last")
            gradients = gradients + (gradient,)
            if id_weights is not None:
                scales = scales + (tl.load(id_weights + start + done + u, mine, 0.0),)
            finishes = finishes + (mine & (rows[u] != rows[u + 1]) & (rows[u] != inherited),)
            olds = olds + (_load_rows(arrays, rows[u], finishes[u], column, DIM, WIDE),)
        following, at = _load_entries(keys, output_offsets, start + done + UNROLL, count, first_key, UNROLL)
        row = rows[UNROLL]

        for u in tl.static_range(UNROLL):
            if id_weights is not None:
                total += gradients[u].to(tl.float32) * scales[u]
            else:
                total += gradients[u].to(tl.float32)
            ends = rows[u] != rows[u + 1]
            if LANES > 1 or ends:
                _update_rows(
                    arrays,
                    olds[u],
                    total,
                    rows[u],
                    finishes[u],
                    column,
                    scalars,
                    seed,
                    RULE,
                    DIM,
                    WIDE,
                    ROUNDED,
                    WARPS,
                )
                head = tl.where(ends & (rows[u] == inherited), total, head)
                total = tl.where(ends, 0.0, total)

    goes_on = exists(row) & (row == _row_at(keys, start + length - 1, count, first_key))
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
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    stride: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Adds `sums[i]` for `i` from `first` up to `limit`, as long as entry `i * stride` has `key`."""
    column = tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((TILE, COLUMNS), tl.float32)
    start = first
    while start < limit:
        probe = start + tl.arange(0, 32)
        stop = start + tl.sum((tl.load(keys + probe * stride, probe < limit, -1) == key).to(tl.int32))
        for done in range(start, stop, TILE):
            index = done + tl.arange(0, TILE)[:, None]
            total += tl.load(sums + index.to(tl.int64) * DIM + column, (index < stop) & (column < DIM), 0.0)
        start = tl.where(stop == start + 32, stop, limit)
    return tl.sum(total, 0, keep_dims=True)


@triton.jit
def fold_heads(
    keys: tl.tensor,
    heads: tl.tensor,
    work: tl.tensor,
    first_key: int,
    groups: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    skipped, count, length, chunks = read_work_partition(work)
    keys += skipped
    if tl.program_id(0) * GROUP >= chunks:
        return
    first = tl.program_id(0) * GROUP
    row = _row_at(keys, first * length, count, first_key)
    if exists(row) & (row == _row_at(keys, first * length - 1, count, first_key)):
        limit = tl.minimum(first + GROUP, chunks)
        total = _sum_run(heads, first, limit, keys, row + first_key, DIM, COLUMNS, length, TILE)
        column = tl.arange(0, COLUMNS)[None, :]
        tl.store(groups + tl.program_id(0).to(tl.int64) * DIM + column, total, column < DIM)


@triton.jit
def finish_runs(
    keys: tl.tensor,
    heads: tl.tensor,
    tails: tl.tensor,
    groups: tl.tensor,
    scalars: tl.tensor,
    seed: tl.tensor,
    work: tl.tensor,
    first_key: int,
    first_row: int,
    arrays: tl.tuple,
    RULE: tl.constexpr,
    DIM: tl.constexpr,
    WIDE: tl.constexpr,
    ROUNDED: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    skipped, count, length, chunks = read_work_partition(work)
    keys += skipped
    arrays = _from_row(arrays, first_row, DIM)

    if tl.program_id(0) * LANES >= chunks:
        return
    chunk = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    row = _row_at(keys, chunk * length + length - 1, count, first_key)
    has_tail = (
        exists(row)
        & (row == _row_at(keys, chunk * length + length, count, first_key))
        & (row != _row_at(keys, chunk * length - 1, count, first_key))
    )
    is_long = has_tail & (row == _row_at(keys, chunk * length + 2 * length, count, first_key))
    old = _load_rows(arrays, row, has_tail, column, DIM, WIDE)
    saved = chunk.to(tl.int64) * DIM + column
    total = tl.load(tails + saved, has_tail & (column < DIM), 0.0)
    total += tl.load(heads + saved + DIM, has_tail & ~is_long & (column < DIM), 0.0)

    # Long runs are finished one at a time: add the heads up to the next group, and then the groups' sums.
    owner = tl.max(tl.where(is_long, chunk, -1))
    while owner >= 0:
        key = tl.load(keys + owner * length + length)
        group = owner // GROUP + 1
        rest = _sum_run(
            heads, owner + 1, tl.minimum(group * GROUP, chunks), keys, key, DIM, COLUMNS, length, TILE
        )
        rest += _sum_run(
            groups, group, (chunks + GROUP - 1) // GROUP, keys, key, DIM, COLUMNS, GROUP * length, TILE
        )
        total += tl.where(chunk == owner, rest, 0.0)
        owner = tl.max(tl.where(is_long & (chunk < owner), chunk, -1))
    _update_rows(arrays, old, total, row, has_tail, column, scalars, seed, RULE, DIM, WIDE, ROUNDED, WARPS)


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
    num_rows, dim = shape
    if dim > tuning.MAX_UPDATE_DIM:
        raise UnsupportedCase(f"the Triton update takes dims up to {tuning.MAX_UPDATE_DIM}, but got {dim}.")
    count, columns = len(entries.keys), tuning.power_of_two(dim)
    config, shortest = tuning.update_config(dim), partitions.chunk_length(dim, count // sharers)
    chunks = partitions.most_chunks(count, sharers, shortest, config.lanes)
    work = work_partition(entries.keys, first_key, num_rows, shortest, chunks)
    group_count = triton.cdiv(chunks, CHUNKS_PER_GROUP)

    def sums(rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, dim), jnp.float32)

    reads = {
        "keys": entries.keys,
        "work": work,
        "first_key": first_key,
    }
    sizes = {"warps": config.warps, "DIM": dim, "COLUMNS": columns}
    folding = min(
        max(columns * CHUNKS_PER_GROUP // 1024, 1), 16
    )  # warps, so that a group's heads are read at once
    rule_reads = {
        "scalars": rules.pack_scalars(scalars),
        "seed": None if seed is None else seed.reshape(1),
        "first_row": first_row,
    }
    wide = sum((x.shape[1:] == (dim,)) << i for i, x in enumerate(arrays))
    rule_constants = {
        "RULE": rules.as_function(rule),
        "WIDE": wide,
        "ROUNDED": 0 if seed is None else wide & sum(is_narrow(x.dtype) << i for i, x in enumerate(arrays)),
        "WARPS": config.warps,
    }
    updated, heads, tails = launch(
        update_chunks,
        triton.cdiv(chunks, config.lanes),
        reads={
            **reads,
            **rule_reads,
            "output_offsets": entries.output_offsets,
            "id_weights": entries.id_weights,
            "cotangent": cotangent,
        },
        writes={"arrays": tuple(arrays), "heads": sums(chunks), "tails": sums(chunks)},
        **sizes,
        **rule_constants,
        UNIT=unit,
        LANES=config.lanes,
        UNROLL=config.unroll,
    )
    (groups,) = launch(
        fold_heads,
        group_count,
        reads={**reads, "heads": heads},
        writes={"groups": sums(group_count)},
        **sizes | {"warps": folding},
        GROUP=CHUNKS_PER_GROUP,
        TILE=min(max(1024 * folding // columns, 1), CHUNKS_PER_GROUP),
    )
    (updated,) = launch(
        finish_runs,
        triton.cdiv(chunks, config.finish),
        reads={**reads, **rule_reads, "heads": heads, "tails": tails, "groups": groups},
        writes={"arrays": updated},
        **sizes,
        **rule_constants,
        GROUP=CHUNKS_PER_GROUP,
        TILE=min(max(1024 * config.warps // columns, 1), CHUNKS_PER_GROUP // 2),
        LANES=config.finish,
    )
    return list(updated)
