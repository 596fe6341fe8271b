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

_FIND_BLOCK, _FIND_WARPS = 32, 1
_TOUCH_BLOCK, _TOUCH_WARPS = 128, 4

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
def _zero_bytes(x: tl.tensor) -> tl.tensor:
    """Sets the top bit of each zero byte of a uint32, and perhaps of a later byte that is 1."""
    return (x - 0x01010101) & (x ^ 0xFFFFFFFF) & 0x80808080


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
    """Threads that write to one entry store the same step or add integers, so their order does not matter."""
    step = tl.load(about + STEP)
    tl.store(entry + SEEN, step, is_hit & (seen != step))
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
    BLOCK: tl.constexpr,
) -> None:
    """Compares a bucket's digests four at a time, and then visits the matching rows in turn.

    Without `rows`, it also marks the keys as used.
    """
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = position < capacity
    table = tl.load(tables + position, exists, 0).to(tl.int32)
    wanted = table > 0
    row = tl.full((BLOCK,), -1, tl.int32) if rows is None else tl.load(rows + position, exists & ~wanted, -1)
    key = tl.load(as_keys(words) + position, exists, 0)
    about = facts + tl.maximum(table - 1, 0) * FACTS
    num_rows = tl.load(about + ROWS)
    hashed = hash_of(key)
    pattern = tl.maximum(hashed & 255, 1) * 0x01010101
    first = home_of(hashed, num_rows)
    buckets_left = tl.where(wanted, tl.load(about + REACH) + 1, 0)
    quads, lanes = digests.to(tl.pointer_type(tl.uint32), bitcast=True), tl.arange(0, BUCKET // 4)
    while tl.max(buckets_left) > 0:
        is_held, at = position_of(about, first)
        is_held &= buckets_left > 0
        first_quad = (at >> 7) * (BUCKET // 4)
        bucket = tl.load(quads + first_quad[:, None] + lanes[None, :], is_held[:, None], 0)
        has_match = _zero_bytes(bucket ^ pattern[:, None]) != 0
        quads_left = tl.sum(has_match.to(tl.uint32) << lanes[None, :].to(tl.uint32), 1)
        bytes_left = tl.zeros((BLOCK,), tl.uint32)
        quad = tl.zeros((BLOCK,), tl.int32)
        while tl.max(quads_left | bytes_left) != 0:
            moves_on = (bytes_left == 0) & (quads_left != 0)
            quad = tl.where(moves_on, lowest_bit(quads_left), quad)
            quads_left = tl.where(moves_on, quads_left & (quads_left - 1), quads_left)
            four = tl.load(quads + first_quad + quad, moves_on, 0)
            bytes_left = tl.where(moves_on, _zero_bytes(four ^ pattern), bytes_left)
            lane = quad * 4 + (lowest_bit(bytes_left) >> 3)
            entry = entries + (at + lane) * WIDTH
            is_match = tl.load(as_keys(entry), bytes_left != 0, 0) == key
            is_match &= bytes_left != 0
            if WIDTH > SEEN:
                oldest = tl.load(about + OLDEST)
                is_match &= tl.load(entry + SEEN, is_match & (oldest > 0), 0) >= oldest
            row = tl.where(is_match, first + lane, row)
            quads_left = tl.where(is_match, 0, quads_left)
            bytes_left = tl.where(is_match, 0, bytes_left & (bytes_left - 1))
        buckets_left = tl.where(row < 0, buckets_left - 1, 0)
        first = tl.where(first < num_rows - BUCKET, first + BUCKET, 0)
    tl.store(found + position, row, exists)
    if rows is None:
        entry = entries + position_of(about, row)[1] * WIDTH
        _stamp(entry, about, tl.load(entry + SEEN, row >= 0, 0), row >= 0, HAS_LFU)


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
    BLOCK: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK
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


def _search(reads: dict[str, Any], writes: dict[str, Any], keys: Keys, has_lfu: bool) -> list[jax.Array]:
    return launch(
        search_buckets,
        triton.cdiv(len(keys.tables), _FIND_BLOCK),
        reads=reads | keys._asdict() | {"capacity": len(keys.tables)},
        writes=writes | {"found": jax.ShapeDtypeStruct(keys.tables.shape, jnp.int32)},
        warps=_FIND_WARPS,
        WIDTH=(reads | writes)["entries"].shape[1],
        HAS_LFU=has_lfu,
        BLOCK=_FIND_BLOCK,
    )


def find_keys(
    entries: jax.Array, digests: jax.Array, facts: jax.Array, keys: Keys, rows: jax.Array
) -> jax.Array:
    return _search({"entries": entries, "digests": digests, "facts": facts, "rows": rows}, {}, keys, False)[0]


def find_and_touch_keys(
    entries: jax.Array, digests: jax.Array, facts: jax.Array, keys: Keys, *, has_lfu: bool
) -> list[jax.Array]:
    return _search({"digests": digests, "facts": facts, "rows": None}, {"entries": entries}, keys, has_lfu)


def touch_keys(
    entries: jax.Array, facts: jax.Array, keys: Keys, rows: jax.Array, *, has_lfu: bool
) -> list[jax.Array]:
    counts = jnp.zeros((len(facts), 2), jnp.int32)
    bitmap = jax.ShapeDtypeStruct((triton.cdiv(len(rows), 32),), jnp.uint32)
    return launch(
        stamp_entries,
        triton.cdiv(len(rows), _TOUCH_BLOCK),
        reads={"facts": facts, **keys._asdict(), "rows": rows, "capacity": len(rows)},
        writes={"entries": entries, "trained_bits": bitmap, "hit_bits": bitmap, "counts": counts},
        warps=_TOUCH_WARPS,
        HAS_LFU=has_lfu,
        BLOCK=_TOUCH_BLOCK,
    )
