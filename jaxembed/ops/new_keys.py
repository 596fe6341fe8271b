"""The ops that give rows to keys which the key map does not have yet."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.buckets import (
    BUCKET,
    HIGH,
    LOW,
    SEEN,
    USES,
    Eviction,
    Keys,
    digest_of,
    home_of,
    key_hash,
)
from jaxembed.backends.dispatch import op
from jaxembed.ops.keys import count_by_table, facts_of, in_blocks, position_of, read_buckets
from jaxembed.ops.segments import run_starts

_NEVER = 2**31 - 1  # the score of a row that may not be handed out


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

    A bucket's keys must be distinct. Ranks stop at `BUCKET`, and a bucket of -1 gives -1.
    """
    index = lax.iota(jnp.int32, len(buckets))
    buckets, _, _, order = lax.sort((buckets, *words.reshape(-1, 2).T, index), num_keys=3)
    ranks = index - lax.cummax(jnp.where(run_starts(buckets), index, 0))
    return index.at[order].set(jnp.where(buckets < 0, -1, ranks.clip(0, BUCKET)), unique_indices=True)


@op("new_keys")
def place_keys(
    entries: jax.Array,
    digests: jax.Array,
    counts: jax.Array,
    facts: jax.Array,
    keys: Keys,
    ranks: jax.Array,
    uses: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Writes new keys into their home buckets. An LFU table's keys start with `uses`.

    The key of rank `r` among a bucket's new keys gets the row with the `r`th lowest score; a rank of -1 gets
    none. Empty and expired rows come first, then the least used, then the least recently used. A row that
    was used in this step is never chosen.

    Returns the new entries and digests; `counts`, plus each table's admissions, evictions and refusals; and
    each key's row, or -1.
    """
    own, words = facts_of(facts, keys.tables), keys.words.reshape(-1, 2)
    hashes = key_hash(*words.T)
    rows = _choose_rows(entries, facts, keys.tables, home_of(hashes, own.rows), ranks)
    at = jnp.where(rows >= 0, position_of(own, rows)[1], len(entries))
    old = entries.at[at].get(mode="clip")
    evicts = (rows >= 0) & ((old[:, LOW] & old[:, HIGH]) != -1) & (old[:, SEEN] >= own.oldest)
    # The barrier puts the read of the old entries before the write, or XLA would copy them all.
    evicts, at = lax.optimization_barrier((evicts, at))
    uses = jnp.where(own.eviction == Eviction.LFU, 0 if uses is None else uses, 0).astype(jnp.int32)
    entries = entries.at[at].set(jnp.column_stack([words, own.step, uses]), mode="drop")
    counts += count_by_table(facts, keys.tables, rows >= 0, evicts, (ranks >= 0) & (rows < 0))
    return entries, digests.at[at].set(digest_of(hashes), mode="drop"), counts, rows


def _choose_rows(
    entries: jax.Array, facts: jax.Array, tables: jax.Array, homes: jax.Array, ranks: jax.Array
) -> jax.Array:
    def choose(is_wanted: jax.Array, tables: jax.Array, homes: jax.Array, ranks: jax.Array) -> jax.Array:
        own = facts_of(facts, tables)
        is_held, at = position_of(own, homes)
        bucket, lanes = read_buckets(entries, at), lax.iota(jnp.int32, BUCKET)
        seen, own = bucket[..., SEEN], jax.tree.map(lambda x: x[:, None], own)
        is_free = ((bucket[..., LOW] & bucket[..., HIGH]) == -1) | (seen < own.oldest)
        may_go = (own.eviction != Eviction.NONE) & (seen != own.step)
        uses = jnp.where(own.eviction == Eviction.LFU, bucket[..., USES], 0)
        scores = jnp.where(is_free, 0, jnp.where(may_go, uses + 1, _NEVER))
        scores = jnp.where(lanes[None] < own.rows - homes[:, None], scores, _NEVER)

        def take_lowest(rank: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            scores, chosen = carry
            lowest = scores.min(1, keepdims=True)
            ages = jnp.where(scores == lowest, seen, _NEVER)
            lane = jnp.where(ages == ages.min(1, keepdims=True), lanes, BUCKET).min(1)
            chosen = jnp.where((ranks == rank) & is_held & (lowest[:, 0] != _NEVER), homes + lane, chosen)
            return jnp.where(lanes[None] == lane[:, None], _NEVER, scores), chosen

        rounds = jnp.where(is_wanted, ranks + 1, 0).max()
        return lax.fori_loop(0, rounds, take_lowest, (scores, jnp.full_like(homes, -1)))[1]

    return in_blocks(choose, (ranks >= 0) & (ranks < BUCKET), tables, homes, ranks)
