"""The last kernel of a pass, which sorts each tile in shared memory and writes it to its places."""

import triton
import triton.language as tl

from jaxembed.triton.lanes import within
from jaxembed.triton.sort import tiles as t
from jaxembed.triton.sort.tiles import PAD, THREADS, TILE, WARPS, bags_of_tile
from jaxembed.triton.threads import check_layout, load_shared, rank_among_equals, shared_memory, store_shared


@triton.jit
def _clear_counters(counters: tl.tensor, BINS: tl.constexpr, STRIDE: tl.constexpr) -> None:
    """Zeroes each warp's 16-bit counters: one for each digit, and one for the entries that are dropped."""
    for warp in tl.static_range(WARPS):
        store_shared(counters + warp * STRIDE + 4 * tl.arange(0, BINS // 2), 0)
    store_shared(counters + tl.arange(0, WARPS) * STRIDE + 2 * BINS, 0)


@triton.jit
def _counts_to_starts(
    counters: tl.tensor, starts: tl.tensor, kept: tl.tensor, BINS: tl.constexpr, STRIDE: tl.constexpr
) -> None:
    """Replaces each warp's counts by where its entries start in the sorted tile, two digits at a time."""
    pairs = 4 * tl.arange(0, BINS // 2)
    counts = ()
    for warp in tl.static_range(WARPS):
        counts += (load_shared(counters + warp * STRIDE + pairs),)
    if BINS // 2 < THREADS:  # several warps then hold each pair
        tl.debug_barrier()
    for warp in tl.static_range(WARPS):
        store_shared(counters + warp * STRIDE + pairs, starts)
        starts += counts[warp]
    store_shared(counters + tl.arange(0, WARPS) * STRIDE + 2 * BINS, kept)


@triton.jit
def _pad(
    keys: tl.tensor, output_offsets: tl.tensor, id_weights: tl.tensor, start: tl.tensor, end: int, no_key: int
) -> None:
    for first in range(start, end, THREADS):
        at = first + tl.arange(0, THREADS)
        tl.store(keys + at, no_key, at < end)
        tl.store(output_offsets + at, 0, at < end)
        if id_weights is not None:
            tl.store(id_weights + at, 0.0, at < end)


@triton.jit
def scatter_entries(
    ids: tl.tensor,
    output_offsets: tl.tensor,
    id_weights: tl.tensor,
    divisors: tl.tensor,
    bag_offsets: tl.tensor,
    bag_output_offsets: tl.tensor,
    parts: tl.tensor,
    tiles: tl.tensor,
    starts: tl.tensor,
    found_bags: tl.tensor,
    segment_starts: tl.tensor,
    digit_starts: tl.tensor,
    moves: tl.tensor,
    capacity: int,
    segments: int,
    no_key: int,
    row_units: int,
    new_ids: tl.tensor,
    new_output_offsets: tl.tensor,
    new_id_weights: tl.tensor,
    FIRST: tl.constexpr,
    LAST: tl.constexpr,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
    PACK: tl.constexpr,
) -> None:
    """Moves entries into the order of their `BITS` bits from `SHIFT` on. The first pass also makes them.

    If `PACK` is not 0, an entry between the two passes is one word, with its second digit from that bit on.
    """
    BINS: tl.constexpr = 1 << BITS
    STRIDE: tl.constexpr = 2 * BINS + 16  # bytes of one warp's counters
    digit_moves = shared_memory(4 * BINS + max(WARPS * STRIDE, 4 * TILE))
    scratch = digit_moves + 4 * BINS  # holds the bags' marks, then the counters, and then the sorted tile
    tile = tl.program_id(0)
    own = tiles + tile * t.TILE_COLUMNS
    start, size, number = tl.load(own + t.START), tl.load(own + t.SIZE), tl.load(own + t.PART)
    total = tl.load(segment_starts + segments)
    if size > 0:
        # Each warp takes adjacent entries, 32 in each turn.
        thread, turn = tl.arange(0, TILE) % THREADS, tl.arange(0, TILE) // THREADS
        warp = thread // 32
        source, step = warp * (TILE // WARPS) + thread % 32, turn * 32
        is_read = step < size - source
        row = tl.load(ids + start + source + step, is_read, -1, eviction_policy="evict_first")
        part = parts + number * t.PART_COLUMNS
        segment, digits = tl.load(part + t.SEGMENT), tl.arange(0, BINS)
        starts += tile * (BINS + PAD)
        pairs_of_starts = tl.load(starts.to(tl.pointer_type(tl.int32)) + tl.arange(0, BINS // 2))
        kept = tl.load(starts + BINS).to(tl.int32)
        move = tl.load(moves + tile * BINS + digits, eviction_policy="evict_first")
        move += tl.load(digit_starts + segment * BINS + digits) + tl.load(segment_starts + segment)
        if bag_offsets is not None:
            found = tl.load(found_bags + tile * (TILE // 32) + tl.arange(0, TILE // 32))
            origin, first_bag = tl.load(own + t.ORIGIN), tl.load(own + t.FIRST_BAG)
            low, high = tl.load(own + t.LOW), tl.load(own + t.HIGH)
            bag = bags_of_tile(scratch, bag_offsets + first_bag, found, low, high, origin, size, source, step)
            tl.debug_barrier()
        _clear_counters(scratch, BINS, STRIDE)
        store_shared(digit_moves + 4 * digits, move)
        tl.debug_barrier()

        if FIRST:
            is_valid = within(row, tl.load(part + t.ROWS))
            row += tl.load(part + t.KEY_OFFSET)
            if bag_offsets is None:
                value = (start + source + step) * row_units + tl.load(part + t.COLUMN)
            elif bag_output_offsets is None:
                value = bag * row_units + tl.load(part + t.COLUMN)
            else:
                value = tl.load(bag_output_offsets + first_bag + bag)
                is_valid &= value >= 0
            digit = tl.where(is_valid, row & (BINS - 1), BINS)
            if PACK:
                value |= row >> BITS << PACK
        else:
            # Positions past the tile's end get the highest digit, so they sort after every entry.
            digit = (row >> (PACK if PACK else SHIFT)) & (BINS - 1)
            if PACK:
                value = row & ((1 << PACK) - 1)
                row = digit << SHIFT | bag

        counters = scratch + warp * STRIDE
        rank, counter = rank_among_equals(counters + 2 * digit, digit, BITS + FIRST)
        tl.debug_barrier()
        _counts_to_starts(scratch, pairs_of_starts, kept, BINS, STRIDE)
        tl.debug_barrier()
        slot = scratch + 4 * (rank + load_shared(counter, 16))
        tl.debug_barrier()

        # Each column goes through shared memory, so that neighbouring threads write neighbouring entries.
        if new_ids is None:
            row = (counter - counters) >> 1  # only the digit is needed, and this frees the row's register
        store_shared(slot, row)
        if output_offsets is not None:
            value = tl.load(output_offsets + start + source + step, is_read, eviction_policy="evict_first")
        tl.debug_barrier()
        own_slot, is_kept = scratch + 4 * thread + 4 * THREADS * turn, turn * THREADS < kept - thread
        row = load_shared(own_slot)
        target = load_shared(digit_moves + 4 * ((row >> SHIFT) & (BINS - 1))) + thread + turn * THREADS
        if new_ids is not None:
            tl.store(new_ids + target, row + (tl.load(part + t.FIRST_KEY) if LAST else 0), is_kept)
        tl.debug_barrier()
        store_shared(slot, value)
        if new_id_weights is not None:
            weight = 1.0
            if id_weights is not None:
                weight = tl.load(id_weights + start + source + step, is_read, eviction_policy="evict_first")
            if divisors is not None:
                weight /= tl.load(divisors + first_bag + bag)
        tl.debug_barrier()
        tl.store(new_output_offsets + target, load_shared(own_slot), is_kept)
        if new_id_weights is not None:
            tl.debug_barrier()
            store_shared(slot, tl.cast(weight, tl.int32, bitcast=True))
            tl.debug_barrier()
            tl.store(new_id_weights + target, load_shared(own_slot).to(tl.float32, bitcast=True), is_kept)
        check_layout(rank, thread)
    if LAST:
        end = tl.minimum(tile * TILE + TILE, capacity)
        _pad(new_ids, new_output_offsets, new_id_weights, tl.maximum(tile * TILE, total), end, no_key)
