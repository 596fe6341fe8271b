"""Finds keys in the key map of managed tables, and marks them as used."""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends import buckets
from jaxembed.backends.buckets import Eviction, Keys
from jaxembed.triton.bitmaps import lowest_bit
from jaxembed.triton.launch import launch
from jaxembed.triton.rounding import scramble

# A block has a thread for each key. In a large batch, a program serves several blocks in turn.
_FIND_BLOCK, _FIND_TURNS = 32, 4
_TOUCH_BLOCK, _TOUCH_TURNS = 512, 2  # smaller blocks wait for each other to add to the counts
_BUSY = 2**18  # positions that keep the whole device busy
_STRETCHES = 4

BUCKET, SALT, MOST_USES = map(tl.constexpr, (buckets.BUCKET, buckets.SALT, buckets.MOST_USES))
SEEN, USES = map(tl.constexpr, (buckets.SEEN, buckets.USES))
NO_EVICTION, LFU = map(tl.constexpr, (Eviction.NONE.value, Eviction.LFU.value))
# The columns of the matrix of facts, in the order of the fields of `Facts`.
ROWS, FIRST, HELD, START, REACH, OLDEST, STEP, EVICTION, FACTS = map(tl.constexpr, range(9))


@triton.jit
def as_keys(words: tl.tensor) -> tl.tensor:
    """Turns pointers to the low words of keys into pointers to the whole keys."""
    return words.to(tl.pointer_type(tl.int64), bitcast=True)


@triton.jit
def position_of(about: tl.tensor, row: tl.tensor) -> tl.tuple:
    """Returns whether this device holds the entry of `row`, and where."""
    along = row - tl.load(about + FIRST)
    return (along >= 0) & (along < tl.load(about + HELD)), (tl.load(about + START) + along).to(tl.int64)


@triton.jit
def hash_of(key: tl.tensor) -> tl.tensor:
    return scramble(key.to(tl.uint32) ^ scramble((key >> 32).to(tl.uint32) + SALT))


@triton.jit
def home_of(hashed: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.umulhi(hashed, rows.to(tl.uint32)).to(tl.int32) & -BUCKET


@triton.jit
def read_entries(entries: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Returns the key, the last step and the uses of each entry, from one load of 16 bytes."""
    halves = as_keys(entries) + at[:, None] * 2 + tl.arange(0, 2)[None, :]
    key, scores = tl.split(tl.load(halves, mask[:, None], 0))
    return key, scores.to(tl.int32), (scores >> 32).to(tl.int32)


@triton.jit
def _stamp(
    entry: tl.tensor, about: tl.tensor, seen: tl.tensor, is_hit: tl.tensor, HAS_LFU: tl.constexpr
) -> None:
    """Threads that change one entry write the same step or add integers, in any order."""
    step = tl.load(about + STEP)
    # Many threads stamp a popular key at once, which takes longer with stores.
    tl.atomic_max(entry + SEEN, step, is_hit & (seen < step), sem="relaxed")
    if HAS_LFU:
        is_counted = is_hit & (tl.load(about + EVICTION) == LFU)
        before = tl.atomic_add(entry + USES, 1, is_counted, sem="relaxed")
        tl.atomic_min(entry + USES, MOST_USES, is_counted & (before >= MOST_USES), sem="relaxed")


@triton.jit
def count_by_table(counts: tl.tensor, table: tl.tensor, flags: tl.tensor, COLUMNS: tl.constexpr) -> None:
    """Adds up to 1,023 lanes' flags to their tables' counts. The flag of column `c` is bit `10 * c`."""
    table = tl.where(flags != 0, table, 0)
    last = tl.max(table)
    while last > 0:  # nearly always, a block has one table
        totals = tl.sum(tl.where(table == last, flags, 0))
        for column in tl.static_range(COLUMNS):
            total = (totals >> 10 * column) & 1023
            tl.atomic_add(counts + (last - 1) * COLUMNS + column, total, total > 0, sem="relaxed")
        table = tl.where(table == last, 0, table)
        last = tl.max(table)


@triton.jit
def _match_digests(quads: tl.tensor, digest: tl.tensor) -> tl.tuple:
    """Marks the rows of each key's bucket that have its digest, and rarely another row, in two uint64.

    Four threads share a bucket, and compare its digests in quads of four. Row `64 * h + 16 * t + 4 * q + b`
    falls to thread `t`, and gets bit `32 * t + 8 * b + 4 * h + q`.
    """
    lanes, masks = tl.arange(0, 16)[None, :], tl.zeros((digest.shape[0], 16), tl.uint32)
    for half in tl.static_range(2):
        quad = half * 4 + lanes % 4
        x = tl.load(quads[:, None] + (half * 16 + lanes)) ^ (digest * 0x01010101)[:, None]
        zeros = (x - 0x01010101) & (x ^ 0xFFFFFFFF) & 0x80808080
        # This is `zeros >> (7 - quad)`, in a form that takes one instruction together with the sum.
        masks += tl.where(quad == 7, zeros, tl.umulhi(zeros, (x * 0 + 2**25) << quad.to(tl.uint32)))
    even, odd = tl.split(tl.sum(tl.reshape(masks, (digest.shape[0], 2, 2, 4)), 3))
    return tl.split(even.to(tl.uint64) | odd.to(tl.uint64) << 32)


@triton.jit
def _visit_match(
    bucket: tl.tensor,
    key: tl.tensor,
    oldest: tl.tensor,
    found: tl.tensor,
    early: tl.tensor,
    late: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Takes a row from the masks of `_match_digests`, and makes it `found` if it holds the key."""
    mask = tl.where(early != 0, early, late)
    bit, rest = lowest_bit(mask) + tl.where(early != 0, 0, 64), mask & (mask - 1)
    lane = (bit & 4) << 4 | (bit & 96) >> 1 | (bit & 3) << 2 | (bit >> 3) & 3
    entry = bucket + lane.to(tl.int64) * WIDTH
    is_match = (mask != 0) & (tl.load(as_keys(entry), mask != 0, 0) == key)
    if WIDTH > SEEN:
        is_match &= tl.load(entry + SEEN, (mask != 0) & (oldest > 0), 0) >= oldest
    return tl.where(is_match, lane, found), tl.where(early != 0, rest, 0), tl.where(early != 0, late, rest)


@triton.jit
def _search(
    entries: tl.tensor,
    digests: tl.tensor,
    about: tl.tensor,
    key: tl.tensor,
    is_wanted: tl.tensor,
    row: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns `row`, with the row of each wanted key that this device has."""
    hashed, num_rows, oldest = hash_of(key), tl.load(about + ROWS), tl.load(about + OLDEST)
    first, buckets_left = home_of(hashed, num_rows), tl.where(is_wanted, tl.load(about + REACH) + 1, 0)
    goes_on = True
    while goes_on:
        is_held, at = position_of(about, first)
        is_held &= buckets_left > 0
        at = tl.where(is_held, at, 0)
        quads = digests.to(tl.pointer_type(tl.uint32), bitcast=True) + (at >> 7) * (BUCKET // 4)
        early, late = _match_digests(quads, tl.maximum(hashed & 255, 1))
        lane, early, late = first * 0 - 1, tl.where(is_held, early, 0), tl.where(is_held, late, 0)
        for _ in tl.static_range(2):  # nearly every warp needs two, and this way their loads overlap
            lane, early, late = _visit_match(entries + at * WIDTH, key, oldest, lane, early, late, WIDTH)
        while tl.max(((lane < 0) & ((early | late) != 0)).to(tl.int32)) > 0:
            lane, early, late = _visit_match(entries + at * WIDTH, key, oldest, lane, early, late, WIDTH)
        row = tl.where(lane >= 0, first + lane, row)
        buckets_left = tl.where(lane < 0, buckets_left - 1, 0)
        first = tl.where(first < num_rows - BUCKET, first + BUCKET, 0)
        goes_on = tl.max(buckets_left) > 0
    return row


@triton.jit
def search_buckets(
    entries: tl.tensor,
    digests: tl.tensor,
    facts: tl.tensor,
    words: tl.tensor,
    tables: tl.tensor,
    rows: tl.tensor,
    capacity: int,
    found: tl.tensor,
    WIDTH: tl.constexpr,
    HAS_LFU: tl.constexpr,
    TURNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Loads each block's keys while it searches for those before. Without `rows`, it marks them as used."""
    position = tl.program_id(0) * TURNS * BLOCK + tl.arange(0, BLOCK)
    next_table = tl.load(tables + position, position < capacity, 0)
    next_key = tl.load(as_keys(words) + position, position < capacity, 0)
    for turn in range(TURNS):
        table, key, exists = next_table.to(tl.int32), next_key, position < capacity
        has_next = position + BLOCK < tl.where(turn < TURNS - 1, capacity, 0)
        next_table = tl.load(tables + position + BLOCK, has_next, 0)
        next_key = tl.load(as_keys(words) + position + BLOCK, has_next, 0)
        row = table * 0 - 1 if rows is None else tl.load(rows + position, exists & (table <= 0), -1)
        about = facts + tl.maximum(table - 1, 0) * FACTS
        row = _search(entries, digests, about, key, table > 0, row, WIDTH)
        tl.store(found + position, row, exists)
        if rows is None:
            entry = entries + position_of(about, row)[1] * WIDTH
            _stamp(entry, about, tl.load(entry + SEEN, row >= 0, 0), row >= 0, HAS_LFU)
        position += BLOCK


@triton.jit
def _store_bits(
    bitmap: tl.tensor, first: tl.tensor, mask: tl.tensor, capacity: int, BLOCK: tl.constexpr
) -> None:
    bits = tl.reshape(mask.to(tl.uint32), (BLOCK // 32, 32)) << tl.arange(0, 32)[None, :].to(tl.uint32)
    word = first // 32 + tl.arange(0, BLOCK // 32)
    tl.store(bitmap + word, tl.sum(bits, 1), word * 32 < capacity)


@triton.jit
def stamp_entries(
    facts: tl.tensor,
    words: tl.tensor,
    tables: tl.tensor,
    rows: tl.tensor,
    capacity: int,
    entries: tl.tensor,
    counts: tl.tensor,
    trained_bits: tl.tensor,
    hit_bits: tl.tensor,
    HAS_LFU: tl.constexpr,
    STRETCHES: tl.constexpr,
    TURNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Programs that run together serve distant stretches of the batch, which have different popular keys."""
    program = tl.program_id(0)
    start = (program % STRETCHES * (tl.num_programs(0) // STRETCHES) + program // STRETCHES) * TURNS * BLOCK
    for turn in range(TURNS):
        first = start + turn * BLOCK
        position = first + tl.arange(0, BLOCK)
        exists = position < capacity
        table = tl.load(tables + position, exists, 0).to(tl.int32)
        row, key = tl.load(rows + position, exists, 0), tl.load(as_keys(words) + position, exists, 0)
        about = facts + tl.maximum(table - 1, 0) * FACTS
        is_trained = (table > 0) & (tl.load(about + STEP) > 0)
        is_hit, at = position_of(about, row)
        is_hit &= is_trained
        held, seen, _ = read_entries(entries, at, is_hit)
        is_hit &= (held == key) & (seen >= tl.load(about + OLDEST))
        _stamp(entries + at * 4, about, seen, is_hit, HAS_LFU)
        _store_bits(trained_bits, first, is_trained, capacity, BLOCK)
        _store_bits(hit_bits, first, is_hit, capacity, BLOCK)
        count_by_table(counts, table, is_trained.to(tl.int32) + (is_hit.to(tl.int32) << 10), 2)


def _find(reads: dict[str, Any], writes: dict[str, Any], keys: Keys, has_lfu: bool) -> list[jax.Array]:
    turns = min(triton.cdiv(len(keys.tables), _BUSY), _FIND_TURNS)
    return launch(
        search_buckets,
        triton.cdiv(len(keys.tables), turns * _FIND_BLOCK),
        reads=reads | keys._asdict() | {"capacity": len(keys.tables)},
        writes=writes | {"found": jax.ShapeDtypeStruct(keys.tables.shape, jnp.int32)},
        warps=_FIND_BLOCK // 32,
        WIDTH=(reads | writes)["entries"].shape[1],
        HAS_LFU=has_lfu,
        TURNS=turns,
        BLOCK=_FIND_BLOCK,
    )


def find_keys(
    entries: jax.Array, digests: jax.Array, facts: jax.Array, keys: Keys, rows: jax.Array
) -> jax.Array:
    return _find({"entries": entries, "digests": digests, "facts": facts, "rows": rows}, {}, keys, False)[0]


def find_and_touch_keys(
    entries: jax.Array, digests: jax.Array, facts: jax.Array, keys: Keys, *, has_lfu: bool
) -> list[jax.Array]:
    return _find({"digests": digests, "facts": facts, "rows": None}, {"entries": entries}, keys, has_lfu)


def touch_keys(
    entries: jax.Array, facts: jax.Array, keys: Keys, rows: jax.Array, *, has_lfu: bool
) -> list[jax.Array]:
    counts = jnp.zeros((len(facts), 2), jnp.int32)
    turns = min(triton.cdiv(len(rows), _BUSY), _TOUCH_TURNS)
    stretches = min(triton.cdiv(len(rows), _TOUCH_BLOCK), _STRETCHES)
    bitmap = jax.ShapeDtypeStruct((triton.cdiv(len(rows), 32),), jnp.uint32)
    return launch(
        stamp_entries,
        triton.cdiv(len(rows), stretches * turns * _TOUCH_BLOCK) * stretches,
        reads={"facts": facts, **keys._asdict(), "rows": rows, "capacity": len(rows)},
        writes={"entries": entries, "trained_bits": bitmap, "hit_bits": bitmap, "counts": counts},
        warps=_TOUCH_BLOCK // 32,
        HAS_LFU=has_lfu,
        STRETCHES=stretches,
        TURNS=turns,
        BLOCK=_TOUCH_BLOCK,
    )
