"""A stable radix sort of a lookup's entries."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from jaxembed.backends.descriptors import Entries, LookupPlan, VariableBatch
from jaxembed.triton.lanes import within
from jaxembed.triton.launch import launch
from jaxembed.triton.search import rows_between
from jaxembed.triton.threads import (
    fill_forward,
    increment_shared,
    load_shared,
    maximize_shared,
    rank_among_equals,
    shared_memory,
    store_shared,
)
from jaxembed.triton.tuning import power_of_two

PART = tl.constexpr(6)
ABOUT = tl.constexpr(4)
PAD = tl.constexpr(16)


@triton.jit
def _span(offsets, edges, batch, capacity, feature):
    if edges is None:
        first_bag, end_bag = feature * batch, (feature + 1) * batch
    else:
        first_bag = tl.minimum(tl.maximum(tl.load(edges + feature), 0), batch)
        end_bag = tl.minimum(tl.maximum(tl.load(edges + feature + 1), 0), batch)
    start = tl.minimum(tl.maximum(tl.load(offsets + first_bag), 0), capacity)
    end = tl.minimum(tl.maximum(tl.load(offsets + end_bag), 0), capacity)
    return first_bag, end_bag, start, end


@triton.jit
def _mark_bags(marks, offsets, found, first, end_bag, start, size, TILE: tl.constexpr, THREADS: tl.constexpr):
    CHUNK: tl.constexpr = 4 * THREADS
    bag = first + tl.arange(0, CHUNK)
    at = tl.load(offsets + bag, bag < end_bag, -1) - start
    following = tl.load(offsets + tl.minimum(first + CHUNK, end_bag))
    each = tl.arange(0, TILE)
    store_shared(marks + 4 * (each % THREADS) + 4 * (each // THREADS * THREADS), -1)
    tl.debug_barrier()
    every_32nd = tl.arange(0, TILE // 32) * 32
    maximize_shared(marks + 4 * every_32nd, found, every_32nd >= 0)
    maximize_shared(marks + 4 * at, bag, within(at, size))
    while (following < start + size) & (first + CHUNK < end_bag):
        first += CHUNK
        bag = first + tl.arange(0, CHUNK)
        at = tl.load(offsets + bag, bag < end_bag, -1) - start
        following = tl.load(offsets + tl.minimum(first + CHUNK, end_bag))
        maximize_shared(marks + 4 * at, bag, within(at, size))
    tl.debug_barrier()


@triton.jit(do_not_specialize=["capacity", "batch", "num_parts", "segments", "shift", "row_units"])
def count_digits(
    ids,
    offsets,
    weights,
    divisors,
    edges,
    bag_output_offsets,
    faults,
    parts,
    capacity,
    batch,
    num_parts,
    segments,
    shift,
    row_units,
    tiles,
    first_tiles,
    starts,
    output_offsets,
    id_weights,
    kept_ids,
    found_bags,
    POOLED: tl.constexpr,
    PARTS: tl.constexpr,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
):
    BINS: tl.constexpr = 1 << BITS
    counts = shared_memory(4 * (BINS + 4) + (0 if output_offsets is None else 4 * TILE))
    tile = tl.program_id(0)
    each = tl.arange(0, PARTS)
    about = parts + tl.minimum(each, num_parts - 1) * PART
    first_bags, end_bags, lows, highs = _span(offsets, edges, batch, capacity, tl.load(about))
    is_sound = tl.max(((highs < lows) | (end_bags < first_bags)).to(tl.int32)) == 0
    if faults is not None:
        is_sound &= tl.load(faults) == 0
    needed = tl.where(
        is_sound & (each < num_parts) & (tl.load(about + 3) > 0), tl.cdiv(highs - lows, TILE), 0
    )
    if tile <= segments:
        tl.store(first_tiles + tile, tl.sum(tl.where(tl.load(about + 1) < tile, needed, 0)))
    ends = tl.cumsum(needed, 0)
    part = tl.sum((ends <= tile).to(tl.int32))
    if part >= num_parts:
        tl.store(tiles + tile * ABOUT + 1, 0)
        return
    mine = parts + part * PART
    first_bag, end_bag, start, end = _span(offsets, edges, batch, capacity, tl.load(mine))
    start += (tile - tl.max(tl.where(ends <= tile, ends, 0))) * TILE
    size = tl.minimum(end - start, TILE)
    tl.store(tiles + tile * ABOUT, start)
    tl.store(tiles + tile * ABOUT + 1, size)
    tl.store(tiles + tile * ABOUT + 2, part)

    thread, step = tl.arange(0, TILE) % THREADS, tl.arange(0, TILE) // THREADS * THREADS
    exists = step < size - thread
    row = tl.load(ids + start + thread + step, exists, -1)
    store_shared(counts + 4 * tl.arange(0, BINS), 0)
    if output_offsets is not None or found_bags is not None:
        every_32nd = tl.arange(0, TILE // 32)
        found = rows_between(offsets, start + tl.minimum(every_32nd * 32, size - 1), first_bag, end_bag - 1)
    if found_bags is not None:
        tl.store(found_bags + tile * (TILE // 32) + every_32nd, found)
    if output_offsets is not None:
        marks = counts + 4 * (BINS + 4)
        _mark_bags(marks, offsets, found, tl.min(found) + 1, end_bag, start, size, TILE, THREADS)
        bag = fill_forward(load_shared(marks + 4 * thread + 4 * step))
        if bag_output_offsets is not None:
            output_offset = tl.load(bag_output_offsets + bag)
            row = tl.where(output_offset >= 0, row, -1)
            tl.store(kept_ids + start + thread + step, row, exists)
        elif POOLED:
            output_offset = bag * row_units + (tl.load(mine + 5) - first_bag * row_units)
        else:
            output_offset = (start + thread + step) * row_units + tl.load(mine + 5)
        tl.store(output_offsets + start + thread + step, output_offset, exists)
        if divisors is not None:
            weight = 1.0 if weights is None else tl.load(weights + start + thread + step, exists)
            tl.store(id_weights + start + thread + step, weight / tl.load(divisors + bag), exists)
    else:
        tl.debug_barrier()
    digit = tl.where(within(row, tl.load(mine + 3)), ((row + tl.load(mine + 2)) >> shift) & (BINS - 1), BINS)
    increment_shared(counts + 4 * digit)
    tl.debug_barrier()
    digits = tl.arange(0, BINS)
    count = load_shared(counts + 4 * digits)
    own = starts + tile * (BINS + PAD)
    tl.store(own + digits, tl.cumsum(count, 0) - count)
    tl.store(own + BINS, tl.sum(count))


@triton.jit
def scan_counts(
    starts,
    first_tiles,
    segment_starts,
    digit_starts,
    moves,
    BITS: tl.constexpr,
    TILES: tl.constexpr,
    DIGITS: tl.constexpr,
    SERIAL: tl.constexpr,
):
    BINS: tl.constexpr = 1 << BITS
    segment = tl.program_id(0)
    end = tl.load(first_tiles + segment + 1)
    if tl.program_id(1) == 0:
        sizes = tl.zeros((1024,), tl.int32)
        for first in range(0, end, 1024):
            earlier = first + tl.arange(0, 1024)
            sizes += tl.load(starts + earlier * (BINS + PAD) + BINS, earlier < end, 0)
        tl.store(segment_starts + segment + 1, tl.sum(sizes))
        if segment == 0:
            tl.store(segment_starts, 0)
        return
    digit = (tl.program_id(1) - 1) * DIGITS + tl.arange(0, DIGITS)
    if SERIAL:
        below, same = tl.zeros((DIGITS,), tl.int32), tl.zeros((DIGITS,), tl.int32)
        for first in range(tl.load(first_tiles + segment), end, TILES):
            source, target = starts + first * (BINS + PAD) + digit, moves + first * BINS + digit
            lows, highs = (), ()
            for i in tl.static_range(TILES):
                lows += (
                    tl.load(source + i * (BINS + PAD), tl.full((), True, tl.int1) & (i < end - first), 0).to(
                        tl.int32
                    ),
                )
                highs += (
                    tl.load(
                        source + (i * (BINS + PAD) + 1), tl.full((), True, tl.int1) & (i < end - first), 0
                    ).to(tl.int32),
                )
            for i in tl.static_range(TILES):
                tl.store(target + i * BINS, same - lows[i], tl.full((), True, tl.int1) & (i < end - first))
                below += lows[i]
                same += highs[i] - lows[i]
        tl.store(digit_starts + segment * BINS + digit, below)
        return
    smaller, equal = tl.zeros((TILES, DIGITS), tl.int32), tl.zeros((DIGITS,), tl.int32)
    for first in range(tl.load(first_tiles + segment), end, TILES):
        tile = first + tl.arange(0, TILES)[:, None]
        low = tl.load(starts + tile * (BINS + PAD) + digit, tile < end, 0).to(tl.int32)
        high = tl.load(starts + tile * (BINS + PAD) + digit + 1, tile < end, 0).to(tl.int32)
        tl.store(moves + tile * BINS + digit, equal + tl.cumsum(high - low, 0) - high, tile < end)
        smaller += low
        equal += tl.sum(high - low, 0)
    tl.store(digit_starts + segment * BINS + digit, tl.sum(smaller, 0))


@triton.jit(
    do_not_specialize=["capacity", "segments", "shift", "is_last", "no_key", "minus", "batch", "row_units"]
)
def scatter_entries(
    ids,
    output_offsets,
    id_weights,
    parts,
    tiles,
    starts,
    segment_starts,
    digit_starts,
    moves,
    offsets,
    found_bags,
    capacity,
    segments,
    shift,
    is_last,
    no_key,
    minus,
    batch,
    row_units,
    new_ids,
    new_output_offsets,
    new_id_weights,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
    WARPS: tl.constexpr,
    MATCH: tl.constexpr,
    ABLATE: tl.constexpr,
):
    BINS: tl.constexpr = 1 << BITS
    THREADS: tl.constexpr = 32 * WARPS
    STRIDE: tl.constexpr = 2 * BINS + 16
    digit_moves = shared_memory(4 * BINS + max(WARPS * STRIDE, 4 * TILE))
    exchange = digit_moves + 4 * BINS
    tile = tl.program_id(0)
    EVICT: tl.constexpr = "evict_first" if ABLATE == 5 or ABLATE == 6 else ""
    if ABLATE == 4 or ABLATE == 6:
        tile = tl.num_programs(0) - 1 - tile
    start, size = tl.load(tiles + tile * ABOUT), tl.load(tiles + tile * ABOUT + 1)
    part = tl.load(tiles + tile * ABOUT + 2)
    total = tl.load(segment_starts + segments)
    if size > 0:
        thread, turn = tl.arange(0, TILE) % THREADS, tl.arange(0, TILE) // THREADS
        warp = thread // 32
        source = warp * (TILE // WARPS) + thread % 32
        is_read = turn * 32 < size - source
        row = tl.load(ids + start + source + turn * 32, is_read, -1, eviction_policy=EVICT)
        mine = parts + part * PART
        segment = tl.load(mine + 1)
        pairs = tl.arange(0, BINS // 2)
        own = starts + tile * (BINS + PAD)
        running = tl.load(own.to(tl.pointer_type(tl.int32)) + pairs)
        kept = tl.load(own + BINS).to(tl.int32)
        for w in tl.static_range(WARPS):
            store_shared(exchange + w * STRIDE + 4 * pairs, 0)
        store_shared(exchange + tl.arange(0, WARPS) * STRIDE + 2 * BINS, 0)
        digits = tl.arange(0, BINS)
        move = tl.load(moves + tile * BINS + digits) + tl.load(digit_starts + segment * BINS + digits)
        store_shared(digit_moves + 4 * digits, move + tl.load(segment_starts + segment))
        tl.debug_barrier()

        is_valid = within(row, tl.load(mine + 3))
        row += tl.load(mine + 2)
        digit = tl.where(is_valid, (row >> shift) & (BINS - 1), BINS)
        counter = exchange + warp * STRIDE + 2 * digit
        rank = rank_among_equals(counter, digit, 1 if ABLATE == 3 else BITS + 1, MATCH, minus)
        tl.debug_barrier()
        counts = ()
        for w in tl.static_range(WARPS):
            counts += (load_shared(exchange + w * STRIDE + 4 * pairs),)
        if BINS // 2 < THREADS:  # several warps then hold each pair
            tl.debug_barrier()
        for w in tl.static_range(WARPS):
            store_shared(exchange + w * STRIDE + 4 * pairs, running)
            running += counts[w]
        store_shared(exchange + tl.arange(0, WARPS) * STRIDE + 2 * BINS, kept)
        tl.debug_barrier()
        slot = rank + load_shared(counter, 16)
        if ABLATE == 3:
            slot &= TILE - 1
        slot = exchange + 4 * slot
        tl.debug_barrier()
        store_shared(slot, row)
        if ABLATE == 7:
            output_offset = row
        elif found_bags is None:
            output_offset = tl.load(
                output_offsets + start + source + turn * 32, is_read, eviction_policy=EVICT
            )
        else:
            first = tl.load(found_bags + tile * (TILE // 32)) + 1
            found = tl.load(found_bags + tile * (TILE // 32) + tl.arange(0, TILE // 32))
        tl.debug_barrier()
        own_slot = exchange + 4 * thread + 4 * THREADS * turn
        is_kept = turn * THREADS < kept - thread
        row = load_shared(own_slot)
        destination = load_shared(digit_moves + 4 * ((row >> shift) & (BINS - 1))) + thread + turn * THREADS
        if ABLATE == 1 or ABLATE == 3:
            destination = (destination & (minus + 1)) + start + thread + turn * THREADS
        tl.store(new_ids + destination, row + tl.load(mine + 4) * is_last, is_kept)
        tl.debug_barrier()
        if ABLATE == 7:
            return
        if found_bags is not None:
            first_bag = tl.load(mine) * batch
            _mark_bags(exchange, offsets, found, first, first_bag + batch, start, size, TILE, THREADS)
            bag = fill_forward(load_shared(exchange + 4 * source + 128 * turn))
            output_offset = bag * row_units + (tl.load(mine + 5) - first_bag * row_units)
            tl.debug_barrier()
        store_shared(slot, output_offset)
        if id_weights is not None:
            weight = tl.load(id_weights + start + source + turn * 32, is_read)
        tl.debug_barrier()
        tl.store(new_output_offsets + destination, load_shared(own_slot), is_kept)
        if id_weights is not None:
            tl.debug_barrier()
            store_shared(slot, weight.to(tl.int32, bitcast=True))
            tl.debug_barrier()
            tl.store(
                new_id_weights + destination, load_shared(own_slot).to(tl.float32, bitcast=True), is_kept
            )
    if is_last != 0:
        end = tl.minimum(tile.to(tl.int64) * TILE + TILE, capacity).to(tl.int32)
        for first in range(tl.maximum(tile * TILE, total), end, 32 * WARPS):
            unused = first + tl.arange(0, 32 * WARPS)
            tl.store(new_ids + unused, no_key, unused < end)
            tl.store(new_output_offsets + unused, 0, unused < end)
            if id_weights is not None:
                tl.store(new_id_weights + unused, 0.0, unused < end)


class Config(NamedTuple):
    bits: int = 11
    tile: int = 8192
    warps: int = 8
    count_warps: int = 8
    match: int = 0
    scan: tuple[int, int, int, int] = (32, 128, 4, 1)
    fused: bool = False
    ablate: int = 0


def _parts(plan: LookupPlan) -> tuple[np.ndarray, np.ndarray]:
    table = plan.key_table().tolist()
    features, segments = [], []
    for feature in sorted(range(len(table)), key=lambda at: (not table[at][1], table[at][0])):
        first_key, rows, column = table[feature]
        if not segments or (rows and first_key >= segments[-1][4] + segments[-1][3]):
            segments.append([len(segments), len(segments), 0, 0, first_key, 0])
        segment = segments[-1]
        features.append([feature, segment[0], first_key - segment[4], rows, segment[4], column])
        if rows:
            segment[3] = max(segment[3], first_key + rows - segment[4])
    return np.array(features, np.int32), np.array(segments, np.int32)


def radix_sort(ids, offsets, weights, divisors, variable_batch, faults, *, plan, config=Config()):
    capacity, bags = len(ids), len(offsets) - 1
    features, segments = _parts(plan)
    width = max(int(segments[:, 3].max() - 1).bit_length(), 1)
    passes = triton.cdiv(width, config.bits)
    bits = max(triton.cdiv(width, passes), 6)
    bins = 1 << bits

    def new(*shape, dtype=jnp.int32):
        return jax.ShapeDtypeStruct(shape, dtype)

    output_offsets = None
    for number in range(passes):
        first = number == 0
        parts = features if first else segments
        count = triton.cdiv(capacity, config.tile) + len(parts)
        variable = variable_batch if first else None
        tiles, first_tiles, starts, located, divided, kept_ids, found = launch(
            count_digits,
            count,
            reads={
                "ids": ids,
                "offsets": offsets,
                "weights": weights if first else None,
                "divisors": divisors if first else None,
                "edges": variable and variable.edges,
                "bag_output_offsets": variable and variable.output_offsets,
                "faults": faults if first else None,
                "parts": jnp.asarray(parts),
                "capacity": capacity,
                "batch": bags if variable else (len(offsets) - 1) // len(parts),
                "num_parts": len(parts),
                "segments": len(segments),
                "shift": number * bits,
                "row_units": plan.width // plan.unit,
            },
            writes={
                "tiles": new(count, ABOUT.value),
                "first_tiles": new(len(segments) + 1),
                "starts": new(count, bins + PAD.value, dtype=jnp.int16),
                "output_offsets": new(capacity) if first and not config.fused else None,
                "id_weights": new(capacity, dtype=jnp.float32) if first and divisors is not None else None,
                "kept_ids": variable and new(capacity),
                "found_bags": new(count, config.tile // 32) if first and config.fused else None,
            },
            warps=config.count_warps,
            POOLED=plan.pooled,
            PARTS=max(power_of_two(len(parts)), 32),
            BITS=bits,
            TILE=config.tile,
            THREADS=32 * config.count_warps,
        )
        if first:
            output_offsets = located
            weights = weights if divided is None else divided
            ids = ids if kept_ids is None else kept_ids
        digits = min(config.scan[1], bins)
        given = offsets
        offsets, digit_starts, moves = launch(
            scan_counts,
            (len(segments), bins // digits + 1),
            reads={"starts": starts, "first_tiles": first_tiles},
            writes={
                "segment_starts": new(len(segments) + 1),
                "digit_starts": new(len(segments), bins),
                "moves": new(count, bins),
            },
            warps=config.scan[2],
            BITS=bits,
            TILES=config.scan[0],
            DIGITS=digits,
            SERIAL=config.scan[3],
        )
        ids, output_offsets, weights = launch(
            scatter_entries,
            count,
            reads={
                "ids": ids,
                "output_offsets": output_offsets,
                "id_weights": weights,
                "parts": jnp.asarray(parts),
                "tiles": tiles,
                "starts": starts,
                "segment_starts": offsets,
                "digit_starts": digit_starts,
                "moves": moves,
                "capacity": capacity,
                "segments": len(segments),
                "shift": number * bits,
                "is_last": int(number == passes - 1),
                "no_key": plan.no_key,
                "minus": -1,
                "offsets": None if found is None else given,
                "found_bags": found,
                "batch": bags // len(features),
                "row_units": plan.width // plan.unit,
            },
            writes={
                "new_ids": new(capacity),
                "new_output_offsets": new(capacity),
                "new_id_weights": None if weights is None else new(capacity, dtype=jnp.float32),
            },
            warps=config.warps,
            BITS=bits,
            TILE=config.tile,
            WARPS=config.warps,
            MATCH=config.match,
            ABLATE=config.ablate,
        )
    return Entries(ids, output_offsets, weights)


def _pays(*_):
    return False


def sorted_entries(*operands, plan):
    from jaxembed.ops.update import sort_entries
    from jaxembed.triton.locate import locate

    if _pays():
        return radix_sort(*operands, plan=plan)
    return sort_entries(locate(*operands, plan=plan))
