"""Finds the distinct ones among a step's new keys, ranks them within their buckets, and chooses their rows.

Hash tables take the place of sorts. Where a key lies in them depends on the order of threads, but no result
does.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends.buckets import Keys
from jaxembed.triton.keys import (
    BUCKET,
    EVICTION,
    FACTS,
    LFU,
    NO_EVICTION,
    OLDEST,
    ROWS,
    STEP,
    as_keys,
    count_by_table,
    hash_of,
    home_of,
    position_of,
    read_entries,
)
from jaxembed.triton.launch import launch
from jaxembed.triton.rounding import scramble

_BLOCK, _WARPS = 128, 4
_RANK_BLOCK, _CHOOSE_BLOCK = 32, 8
LISTS = tl.constexpr(16)  # for each bucket, so that a crowded bucket's keys are not read one by one
NEVER = tl.constexpr(2**63 - 1)


@triton.jit
def claim_slots(
    words: tl.tensor,
    tables: tl.tensor,
    count: int,
    slots: tl.tensor,
    claimed: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Gives each distinct key a slot by linear probing. The slot ends up with the key's first position."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = index < count
    table, key = tl.load(tables + index, exists, 0), tl.load(as_keys(words) + index, exists, 0)
    slot = (scramble(hash_of(key) + table.to(tl.uint32)) % SLOTS).to(tl.int32)
    # A popular key fills whole blocks. Their first threads claim its slot for them.
    first = tl.program_id(0) * BLOCK
    follows = (index > first) & (key == tl.load(as_keys(words) + first)) & (table == tl.load(tables + first))
    is_searching = (table > 0) & ~follows
    while tl.max(is_searching.to(tl.int32)) > 0:
        # A swap takes no mask, so the other lanes expect a value that no slot has.
        holder = tl.atomic_cas(
            slots + tl.where(is_searching, slot, index % SLOTS),
            tl.where(is_searching, -1, -2),
            index,
            "relaxed",
        )
        is_taken = is_searching & (holder >= 0)
        is_same = tl.load(as_keys(words) + holder, is_taken, 0) == key
        is_same &= tl.load(tables + holder, is_taken, 0) == table
        tl.atomic_min(slots + slot, index, is_taken & is_same & (index < holder), sem="relaxed")
        is_searching = is_taken & ~is_same
        slot = tl.where(is_searching, (slot + 1) % SLOTS, slot)
    tl.store(claimed + index, tl.where(follows, tl.sum(tl.where(index == first, slot, 0)), slot), exists)


@triton.jit
def _first_list(bucket: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    return (scramble(bucket.to(tl.uint32)) % (HEADS // LISTS)).to(tl.int32) * LISTS


@triton.jit
def link_keys(
    buckets: tl.tensor,
    count: int,
    heads: tl.tensor,
    links: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Puts each key at the head of one of its bucket's linked lists, which other buckets may share."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    bucket = tl.load(buckets + index, index < count, -1)
    head = heads + _first_list(bucket, HEADS) + index % LISTS
    tl.store(links + index, tl.atomic_xchg(head, index, bucket >= 0, sem="relaxed"), bucket >= 0)


@triton.jit
def count_lower_keys(
    words: tl.tensor,
    buckets: tl.tensor,
    heads: tl.tensor,
    links: tl.tensor,
    count: int,
    ranks: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each key walks all the lists of its bucket at once."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    exists = index < count
    bucket = tl.load(buckets + index, exists, -1)
    low, high = tl.load(words + 2 * index, exists, 0), tl.load(words + 2 * index + 1, exists, 0)
    other = tl.load(heads + _first_list(bucket, HEADS) + tl.arange(0, LISTS)[None, :], bucket >= 0, -1)
    rank = tl.zeros((BLOCK, 1), tl.int32)
    while tl.max(other) >= 0:
        is_key = other >= 0
        its_low, its_high = tl.load(words + 2 * other, is_key, 0), tl.load(words + 2 * other + 1, is_key, 0)
        is_lower = (its_low < low) | ((its_low == low) & (its_high < high))
        is_lower &= is_key & (tl.load(buckets + other, is_key, 0) == bucket)
        other = tl.load(links + other, is_key, -1)
        rank += tl.sum(is_lower.to(tl.int32), 1, keep_dims=True)
        other = tl.where(rank < BUCKET, other, -1)
    tl.store(ranks + index, tl.where(bucket >= 0, tl.minimum(rank, BUCKET), -1), exists)


@triton.jit
def rank_rows(
    entries: tl.tensor,
    facts: tl.tensor,
    words: tl.tensor,
    tables: tl.tensor,
    ranks: tl.tensor,
    count: int,
    chosen: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A warp serves a few keys in turn. For each, it passes over as many lowest scores as the key's rank."""
    block = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    waiting = tl.where(tl.load(ranks + block, block < count, -1) >= 0, block, -1)
    rows, lanes = tl.full((BLOCK,), -1, tl.int32), tl.arange(0, BUCKET)
    index = tl.max(waiting)
    while index >= 0:
        rank, hashed = tl.load(ranks + index), hash_of(tl.load(as_keys(words) + index))
        about = facts + tl.maximum(tl.load(tables + index).to(tl.int32) - 1, 0) * FACTS
        home = home_of(hashed, tl.load(about + ROWS))
        is_held, at = position_of(about, home)
        is_row = lanes < tl.where(is_held & (rank < BUCKET), tl.load(about + ROWS) - home, 0)
        key, seen, uses = read_entries(entries, at + lanes, is_row)
        eviction = tl.load(about + EVICTION)
        is_free = (key == -1) | (seen < tl.load(about + OLDEST))
        may_go = is_free | ((eviction != NO_EVICTION) & (seen != tl.load(about + STEP)))
        uses = tl.where(is_free, 0, tl.where(eviction == LFU, uses, 0) + 1)
        scores = tl.where(may_go & is_row, (uses.to(tl.int64) << 32) + seen, NEVER)
        row = -1
        while rank >= 0:
            lowest = tl.min(scores)
            lane = tl.min(tl.where(scores == lowest, lanes, BUCKET))
            scores = tl.where(lanes == lane, NEVER, scores)
            row = tl.where(lowest == NEVER, -1, home + lane)
            rank = tl.where(lowest == NEVER, -1, rank - 1)
        rows = tl.where(block == index, row, rows)
        waiting = tl.where(block == index, -1, waiting)
        index = tl.max(waiting)
    tl.store(chosen + block, rows, block < count)


@triton.jit
def write_entries(
    facts: tl.tensor,
    words: tl.tensor,
    tables: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    uses: tl.tensor,
    count: int,
    entries: tl.tensor,
    digests: tl.tensor,
    counts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = index < count
    table, key = tl.load(tables + index, exists, 0).to(tl.int32), tl.load(as_keys(words) + index, exists, 0)
    row, rank = tl.load(rows + index, exists, -1), tl.load(ranks + index, exists, -1)
    about = facts + tl.maximum(table - 1, 0) * FACTS
    is_placed, at = row >= 0, position_of(about, row)[1]
    old, seen, _ = read_entries(entries, at, is_placed)
    evicts = is_placed & (old != -1) & (seen >= tl.load(about + OLDEST))
    scores = tl.load(about + STEP).to(tl.int64)
    if uses is not None:
        scores += tl.load(uses + index, is_placed & (tl.load(about + EVICTION) == LFU), 0).to(tl.int64) << 32
    tl.debug_barrier()  # the thread that writes an entry may not be the one that read it
    tl.store(as_keys(entries) + at * 2, key, is_placed)
    tl.store(as_keys(entries) + at * 2 + 1, scores, is_placed)
    tl.store(digests + at, tl.maximum(hash_of(key) & 255, 1).to(tl.uint8), is_placed)
    flags = tl.where(is_placed, 1 + (evicts.to(tl.int32) << 10), (rank >= 0).to(tl.int32) << 20)
    count_by_table(counts, table, flags, 3)


def first_positions(keys: Keys) -> jax.Array:
    count = len(keys.tables)
    slots = jnp.full(4 * triton.next_power_of_2(count), -1, jnp.int32)
    slots, claimed = launch(
        claim_slots,
        triton.cdiv(count, _BLOCK),
        reads={**keys._asdict(), "count": count},
        writes={"slots": slots, "claimed": jax.ShapeDtypeStruct((count,), jnp.int32)},
        warps=_WARPS,
        SLOTS=len(slots),
        BLOCK=_BLOCK,
    )
    return jnp.where(keys.tables > 0, slots.at[claimed].get(mode="clip"), jnp.arange(count, dtype=jnp.int32))


def rank_keys(words: jax.Array, buckets: jax.Array) -> jax.Array:
    count, each = len(buckets), jax.ShapeDtypeStruct(buckets.shape, jnp.int32)
    heads = jnp.full(max(4 * triton.next_power_of_2(count), LISTS.value), -1, jnp.int32)
    heads, links = launch(
        link_keys,
        triton.cdiv(count, _BLOCK),
        reads={"buckets": buckets, "count": count},
        writes={"heads": heads, "links": each},
        warps=_WARPS,
        HEADS=len(heads),
        BLOCK=_BLOCK,
    )
    return launch(
        count_lower_keys,
        triton.cdiv(count, _RANK_BLOCK),
        reads={"words": words, "buckets": buckets, "heads": heads, "links": links, "count": count},
        writes={"ranks": each},
        warps=_WARPS,
        HEADS=len(heads),
        BLOCK=_RANK_BLOCK,
    )[0]


def place_keys(
    entries: jax.Array,
    digests: jax.Array,
    counts: jax.Array,
    facts: jax.Array,
    keys: Keys,
    ranks: jax.Array,
    uses: jax.Array | None,
) -> list[jax.Array]:
    reads = {"facts": facts, **keys._asdict(), "ranks": ranks, "count": len(ranks)}
    (rows,) = launch(
        rank_rows,
        triton.cdiv(len(ranks), _CHOOSE_BLOCK),
        reads=reads | {"entries": entries},
        writes={"chosen": jax.ShapeDtypeStruct(ranks.shape, jnp.int32)},
        warps=1,
        BLOCK=_CHOOSE_BLOCK,
    )
    written = launch(
        write_entries,
        triton.cdiv(len(ranks), _BLOCK),
        reads=reads | {"rows": rows, "uses": uses},
        writes={"entries": entries, "digests": digests, "counts": counts},
        warps=_WARPS,
        BLOCK=_BLOCK,
    )
    return [*written, rows]
