"""The first two kernels of a pass, which work out where each tile's entries of each digit go."""

import triton
import triton.language as tl

from jaxembed.triton.lanes import within
from jaxembed.triton.search import narrow, rows_between
from jaxembed.triton.sort import tiles as t
from jaxembed.triton.sort.tiles import PAD, THREADS, TILE, bags_of_tile
from jaxembed.triton.threads import check_layout, increment_shared, load_shared, shared_memory, store_shared


@triton.jit
def _extent(offsets: tl.tensor, edges: tl.tensor, batch: int, capacity: int, index: tl.tensor) -> tl.tuple:
    """Returns the first bag, end bag, first position and end position of a part, all within bounds."""
    if edges is None:
        first_bag, end_bag = index * batch, (index + 1) * batch
    else:
        first_bag = tl.minimum(tl.maximum(tl.load(edges + index), 0), batch)
        end_bag = tl.minimum(tl.maximum(tl.load(edges + index + 1), 0), batch)
    start = tl.minimum(tl.maximum(tl.load(offsets + first_bag), 0), capacity)
    end = tl.minimum(tl.maximum(tl.load(offsets + end_bag), 0), capacity)
    return first_bag, end_bag, start, end


@triton.jit
def _search_bags(offsets: tl.tensor, bags: tl.tensor, origin: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Returns the bag of every 32nd position of a tile, and bounds on the bags of all its positions."""
    stride = tl.cdiv(bags, THREADS)
    low = narrow(offsets, origin, 0, stride, bags, THREADS)
    high = tl.minimum(narrow(offsets, origin + size - 1, 0, stride, bags, THREADS) + stride, bags) - 1
    position = origin + tl.minimum(tl.arange(0, TILE // 32) * 32, size - 1)
    return rows_between(offsets, position, low, high), low, high


@triton.jit
def count_digits(
    ids: tl.tensor,
    offsets: tl.tensor,
    bag_offsets: tl.tensor,
    edges: tl.tensor,
    bag_output_offsets: tl.tensor,
    faults: tl.tensor,
    parts: tl.tensor,
    capacity: int,
    batch: int,
    num_parts: int,
    segments: int,
    tiles: tl.tensor,
    first_tiles: tl.tensor,
    starts: tl.tensor,
    found_bags: tl.tensor,
    FIRST: tl.constexpr,
    PARTS: tl.constexpr,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
    LOW_BITS: tl.constexpr,
) -> None:
    """Cuts the parts into tiles, and stores how many of a tile's entries have a digit below each value."""
    BINS: tl.constexpr = 1 << BITS
    counts = shared_memory(4 * (BINS + 4) + (0 if bag_output_offsets is None else 4 * TILE))
    tile = tl.program_id(0)
    own = tiles + tile * t.TILE_COLUMNS

    each = tl.arange(0, PARTS)
    every = parts + tl.minimum(each, num_parts - 1) * t.PART_COLUMNS
    first_bags, end_bags, lows, highs = _extent(offsets, edges, batch, capacity, tl.load(every + t.INDEX))
    # Parts that overlap would have more entries than the output holds, so then there are no tiles.
    is_sound = tl.max(((highs < lows) | (end_bags < first_bags)).to(tl.int32)) == 0
    if faults is not None:
        is_sound &= tl.load(faults) == 0
    is_read = is_sound & (each < num_parts) & (tl.load(every + t.ROWS) > 0)
    needed = tl.where(is_read, tl.cdiv(highs - lows, TILE), 0)
    if tile <= segments:
        tl.store(first_tiles + tile, tl.sum(tl.where(tl.load(every + t.SEGMENT) < tile, needed, 0)))
    ends = tl.cumsum(needed, 0)
    number = tl.sum((ends <= tile).to(tl.int32))
    if number >= num_parts:
        tl.store(own + t.SIZE, 0)
        return

    part = parts + number * t.PART_COLUMNS
    first_bag, end_bag, start, end = _extent(offsets, edges, batch, capacity, tl.load(part + t.INDEX))
    skipped = (tile - tl.max(tl.where(ends <= tile, ends, 0))) * TILE
    start += skipped
    size = tl.minimum(end - start, TILE)
    thread, step = tl.arange(0, TILE) % THREADS, tl.arange(0, TILE) // THREADS * THREADS
    is_valid = step < size - thread
    row = tl.load(ids + start + thread + step, is_valid, -1)
    tl.store(own + t.START, start)
    tl.store(own + t.SIZE, size)
    tl.store(own + t.PART, number)
    digits = tl.arange(0, BINS)
    store_shared(counts + 4 * digits, 0)

    if bag_offsets is not None:
        if FIRST:
            origin, bags = start, end_bag - first_bag
        else:  # the entries are packed, and the "bags" are the digits of the first pass
            origin, bags, first_bag = skipped, 1 << LOW_BITS, number << LOW_BITS
        bag_offsets += first_bag
        found, low, high = _search_bags(bag_offsets, bags, origin, size)
        tl.store(found_bags + tile * (TILE // 32) + tl.arange(0, TILE // 32), found)
        tl.store(own + t.ORIGIN, origin)
        tl.store(own + t.FIRST_BAG, first_bag)
        tl.store(own + t.LOW, low)
        tl.store(own + t.HIGH, high)
    if bag_output_offsets is not None:
        bag = bags_of_tile(counts + 4 * (BINS + 4), bag_offsets, found, low, high, origin, size, thread, step)
        check_layout(bag, thread)
        row = tl.where(tl.load(bag_output_offsets + first_bag + bag) >= 0, row, -1)
    tl.debug_barrier()

    if FIRST:
        is_valid = within(row, tl.load(part + t.ROWS))
        row += tl.load(part + t.KEY_OFFSET)
    increment_shared(counts + 4 * tl.where(is_valid, (row >> SHIFT) & (BINS - 1), BINS))
    tl.debug_barrier()
    count = load_shared(counts + 4 * digits)
    starts += tile * (BINS + PAD)
    tl.store(starts + digits, tl.cumsum(count, 0) - count)
    tl.store(starts + BINS, tl.sum(count))


@triton.jit
def scan_counts(
    starts: tl.tensor,
    first_tiles: tl.tensor,
    segment_starts: tl.tensor,
    digit_starts: tl.tensor,
    moves: tl.tensor,
    BITS: tl.constexpr,
    TILES: tl.constexpr,
    DIGITS: tl.constexpr,
) -> None:
    """Sums the tiles' counts, for `DIGITS` digits of one segment and `TILES` tiles at a time.

    An entry goes to the start of its segment, plus the start of its digit within the segment, plus the move
    of its tile and digit, plus its position in the sorted tile. Each segment's first program finds its end.
    """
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
    below, same = tl.zeros((DIGITS,), tl.int32), tl.zeros((DIGITS,), tl.int32)
    for first in range(tl.load(first_tiles + segment), end, TILES):
        source, target = starts + first * (BINS + PAD) + digit, moves + first * BINS + digit
        left = tl.full((DIGITS,), end - first, tl.int32)
        lows = ()
        highs = ()
        for i in tl.static_range(TILES):  # all loads come before the stores, so that they overlap
            lows += (tl.load(source + i * (BINS + PAD), left > i, 0).to(tl.int32),)
            highs += (tl.load(source + (i * (BINS + PAD) + 1), left > i, 0).to(tl.int32),)
        for i in tl.static_range(TILES):
            tl.store(target + i * BINS, same - lows[i], left > i)
            below += lows[i]
            same += highs[i] - lows[i]
    tl.store(digit_starts + segment * BINS + digit, below)
