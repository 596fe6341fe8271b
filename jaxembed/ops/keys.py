"""The ops on the key map of managed tables. `backends/buckets.py` describes its arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.buckets import (
    BUCKET,
    HIGH,
    LOW,
    MOST_USES,
    SEEN,
    USES,
    Eviction,
    Facts,
    Keys,
    home_of,
    key_hash,
)
from jaxembed.backends.dispatch import op
from jaxembed.ops.bitmaps import bitmap_of
from jaxembed.ops.segments import run_starts

_BLOCK = 1024  # keys whose buckets are in memory at a time
_NEVER = 2**31 - 1  # the score of a row that may not be handed out


@op("keys")
def find_keys(entries: jax.Array, digests: jax.Array, facts: Facts, keys: Keys, rows: jax.Array) -> jax.Array:
    """Returns the row of each key, or -1 if this device has no entry for it, or the key has expired.

    A position with no table keeps its value in `rows`.
    """

    def search(is_wanted: jax.Array, words: jax.Array, tables: jax.Array) -> jax.Array:
        own, low, high = facts_of(facts, tables), words[:, :1], words[:, 1:]
        home, buckets = home_of(key_hash(low, high)[:, 0], own.rows) // BUCKET, (own.rows - 1) // BUCKET + 1

        def probe(distance: jax.Array, found: jax.Array) -> jax.Array:
            first = (home + distance) % buckets * BUCKET
            is_held, at = position_of(own, first)
            bucket = read_buckets(entries, at)
            matches = (bucket[..., LOW] == low) & (bucket[..., HIGH] == high)
            if entries.shape[1] > SEEN:
                matches &= bucket[..., SEEN] >= own.oldest[:, None]
            row = jnp.where(matches, first[:, None] + lax.iota(jnp.int32, BUCKET), -1).max(1)
            return jnp.maximum(found, jnp.where(is_wanted & is_held & (distance <= own.reach), row, -1))

        return lax.fori_loop(0, facts.reach.max() + 1, probe, jnp.full(len(tables), -1, jnp.int32))

    is_wanted = keys.tables > 0
    return jnp.where(is_wanted, in_blocks(search, is_wanted, keys.words.reshape(-1, 2), keys.tables), rows)


@op("keys")
def touch_keys(
    entries: jax.Array, facts: Facts, keys: Keys, rows: jax.Array, *, has_lfu: bool
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Marks the keys of trained tables as used in this step, if they still have the `rows` of their lookup.

    Returns the new entries, the number of hits in each table, and two bitmaps: of the positions whose table
    is trained, and of the hits among them.
    """
    own, words = facts_of(facts, keys.tables), keys.words.reshape(-1, 2)
    is_trained, (is_held, at) = (keys.tables > 0) & (own.step > 0), position_of(own, rows)
    found = entries.at[at].get(mode="clip")
    is_hit = is_trained & is_held & (found[:, :SEEN] == words).all(1) & (found[:, SEEN] >= own.oldest)
    entries = entries.at[jnp.where(is_hit, at, len(entries)), SEEN].set(own.step, mode="drop")
    if has_lfu:
        counted = jnp.where(is_hit & (own.eviction == Eviction.LFU), at, len(entries))
        entries = entries.at[counted, USES].add(1, mode="drop").at[counted, USES].min(MOST_USES, mode="drop")
    hits = jnp.zeros(len(facts.rows) + 1, jnp.int32).at[keys.tables].add(is_hit.astype(jnp.int32))
    return entries, hits[1:], bitmap_of(is_trained), bitmap_of(is_hit)


@op("new_keys")
def first_positions(keys: Keys) -> jax.Array:
    """Returns the first position that has each position's table and key. One with no table gets its own."""
    index = lax.iota(jnp.int32, len(keys.tables))
    *columns, order = lax.sort((keys.tables, *keys.words.reshape(-1, 2).T, index), num_keys=3)
    is_first = jnp.stack([columns[0] == 0, *map(run_starts, columns)]).any(0)
    return index.at[order].set(order[lax.cummax(jnp.where(is_first, index, 0))], unique_indices=True)


@op("new_keys")
def rank_keys(words: jax.Array, buckets: jax.Array) -> jax.Array:
    """Returns how many keys of the same bucket are lower than each key, by low word and then high word.

    A bucket's keys must be distinct. A key gets -1 if its bucket is -1, or if its rank is `BUCKET` or more.
    """
    index = lax.iota(jnp.int32, len(buckets))
    buckets, _, _, order = lax.sort((buckets, *words.reshape(-1, 2).T, index), num_keys=3)
    ranks = index - lax.cummax(jnp.where(run_starts(buckets), index, 0))
    return index.at[order].set(jnp.where((buckets >= 0) & (ranks < BUCKET), ranks, -1), unique_indices=True)


@op("new_keys")
def choose_rows(
    entries: jax.Array, facts: Facts, tables: jax.Array, homes: jax.Array, ranks: jax.Array
) -> jax.Array:
    """Returns a row for each new key, or -1 if its home bucket has no room or is on another device.

    The key of rank `r` among a bucket's new keys gets the row with the `r`th lowest score; a rank of -1 gets
    none. Empty and expired rows come first, then the least used, then the least recently used. A row that
    was used in this step is never chosen.
    """

    def choose(is_wanted: jax.Array, tables: jax.Array, homes: jax.Array, ranks: jax.Array) -> jax.Array:
        own = facts_of(facts, tables)
        is_held, at = position_of(own, homes)
        bucket, lanes = read_buckets(entries, at), lax.iota(jnp.int32, BUCKET)
        seen, own = bucket[..., SEEN], jax.tree.map(lambda x: x[:, None], own)
        is_free = ((bucket[..., LOW] & bucket[..., HIGH]) == -1) | (seen < own.oldest)
        may_go = (own.eviction != Eviction.NONE) & (seen != own.step)
        uses = jnp.where(own.eviction == Eviction.LFU, bucket[..., USES], 0)
        scores = jnp.where(is_free, 0, jnp.where(may_go, uses + 1, _NEVER))
        scores = jnp.where(lanes < own.rows - homes[:, None], scores, _NEVER)

        def take_lowest(rank: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            scores, chosen = carry
            lowest = scores.min(1, keepdims=True)
            ages = jnp.where(scores == lowest, seen, _NEVER)
            lane = jnp.where(ages == ages.min(1, keepdims=True), lanes, BUCKET).min(1)
            chosen = jnp.where((ranks == rank) & is_held & (lowest[:, 0] != _NEVER), homes + lane, chosen)
            return jnp.where(lanes == lane[:, None], _NEVER, scores), chosen

        rounds = jnp.where(is_wanted, ranks + 1, 0).max()
        return lax.fori_loop(0, rounds, take_lowest, (scores, jnp.full_like(homes, -1)))[1]

    return in_blocks(choose, ranks >= 0, tables, homes, ranks)


def facts_of(facts: Facts, tables: jax.Array) -> Facts:
    """Returns the facts of each key's table. A position with no table gets those of the first."""
    return Facts(*(x.at[jnp.maximum(tables - 1, 0)].get(mode="clip") for x in facts))


def position_of(facts: Facts, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns whether this device holds each row's entry, and where."""
    along = rows - facts.first
    is_held = (along >= 0) & (along < facts.held)
    return is_held, jnp.where(is_held, facts.start + along, 0)


def read_buckets(array: jax.Array, positions: jax.Array) -> jax.Array:
    """Returns the buckets of `array` that start at `positions`."""
    return array.reshape(-1, BUCKET, *array.shape[1:]).at[positions // BUCKET].get(mode="clip")


def in_blocks(function: Callable[..., jax.Array], is_wanted: jax.Array, *arrays: jax.Array) -> jax.Array:
    """Returns `function(is_wanted, *arrays)`, which is int32, with -1 for each block that wants nothing."""
    count = len(is_wanted)
    if count <= _BLOCK:
        return function(is_wanted, *arrays)

    def split(x: jax.Array) -> jax.Array:
        padding = [(0, -count % _BLOCK)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(-1, _BLOCK, *x.shape[1:])

    def run(block: Any) -> jax.Array:
        return lax.cond(block[0].any(), function, lambda *_: jnp.full(_BLOCK, -1, jnp.int32), *block)

    return lax.map(run, [split(x) for x in (is_wanted, *arrays)]).ravel()[:count]
