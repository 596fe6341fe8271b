"""The ops on the key map of managed tables. `backends/buckets.py` describes its arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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
from jaxembed.data.validation import is_symbolic
from jaxembed.ops.bitmaps import bitmap_of

_BLOCK = 1024  # keys whose buckets are in memory at a time


@op("keys", ids=3)
def find_keys(
    entries: jax.Array, digests: jax.Array, facts: jax.Array, keys: Keys, rows: jax.Array
) -> jax.Array:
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
            row = jnp.where(matches, first[:, None] + lax.iota(jnp.int32, BUCKET)[None], -1).max(1)
            return jnp.maximum(found, jnp.where(is_wanted & is_held & (distance <= own.reach), row, -1))

        return lax.fori_loop(0, Facts(*facts.T).reach.max() + 1, probe, jnp.full(len(tables), -1, jnp.int32))

    is_wanted = keys.tables > 0
    return jnp.where(is_wanted, in_blocks(search, is_wanted, keys.words.reshape(-1, 2), keys.tables), rows)


@op("keys", ids=2)
def touch_keys(
    entries: jax.Array, facts: jax.Array, keys: Keys, rows: jax.Array, *, has_lfu: bool
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Marks the keys of trained tables as used in this step, if they still have the `rows` of their lookup.

    Returns the new entries; two bitmaps, of the positions whose table is trained and of the hits among them;
    and the number of each in each table, as `[tables, 2]`.
    """
    own, words = facts_of(facts, keys.tables), keys.words.reshape(-1, 2)
    is_trained, (is_held, at) = (keys.tables > 0) & (own.step > 0), position_of(own, rows)
    found = entries.at[at].get(mode="clip")
    is_hit = is_trained & is_held & (found[:, :SEEN] == words).all(1) & (found[:, SEEN] >= own.oldest)
    entries = entries.at[jnp.where(is_hit, at, len(entries)), SEEN].max(own.step, mode="drop")
    if has_lfu:
        counted = jnp.where(is_hit & (own.eviction == Eviction.LFU), at, len(entries))
        entries = entries.at[counted, USES].add(1, mode="drop").at[counted, USES].min(MOST_USES, mode="drop")
    counts = count_by_table(facts, keys.tables, is_trained, is_hit)
    return entries, bitmap_of(is_trained), bitmap_of(is_hit), counts


@op("keys", ids=3)
def find_and_touch_keys(
    entries: jax.Array, digests: jax.Array, facts: jax.Array, keys: Keys, *, has_lfu: bool
) -> tuple[jax.Array, jax.Array]:
    """Finds keys of trained tables, and marks them as used. Returns the new entries, and each row or -1."""
    rows = find_keys.xla(entries, digests, facts, keys, jnp.full(len(keys.tables), -1, jnp.int32))
    return touch_keys.xla(entries, facts, keys, rows, has_lfu=has_lfu)[0], rows


def facts_of(facts: jax.Array, tables: jax.Array) -> Facts:
    """Returns the facts of each key's table. A position with no table gets those of the first."""
    return Facts(*(x.at[jnp.maximum(tables - 1, 0)].get(mode="clip") for x in facts.T))


def count_by_table(facts: jax.Array, tables: jax.Array, *masks: jax.Array) -> jax.Array:
    """Returns `[tables, masks]`: how many of each table's positions each mask marks."""
    counts = jnp.zeros((len(facts) + 1, len(masks)), jnp.int32)
    return counts.at[tables].add(jnp.stack(masks, 1).astype(jnp.int32))[1:]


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
    count = is_wanted.shape[0]
    if not is_symbolic(count) and count <= _BLOCK:
        return function(is_wanted, *arrays)
    blocks = (count - 1) // _BLOCK + 1

    def split(x: jax.Array) -> jax.Array:
        padding = [(0, blocks * _BLOCK - count)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(blocks, _BLOCK, *x.shape[1:])

    def run(block: Any) -> jax.Array:
        return lax.cond(block[0].any(), function, lambda *_: jnp.full(_BLOCK, -1, jnp.int32), *block)

    found = lax.map(run, [split(x) for x in (is_wanted, *arrays)]).ravel()
    # JAX cannot prove that a slice of a symbolic size is in range, so negative padding cuts the result.
    return lax.pad(found, np.int32(0), [(0, count - blocks * _BLOCK, 0)])
