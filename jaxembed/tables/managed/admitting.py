"""A step's update of the key map: it marks the batch's keys as used, and gives rows to the new ones.

The positions whose key has no row are taken a chunk at a time, so that the cost follows their number. A
bucket's distinct new keys are ranked, and take its free or lowest-scored rows in that order. No result
depends on the order of threads. On a mesh, every device sees every key, and changes only its own buckets.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.buckets import HIGH, LOW, SEEN, Eviction, Facts, Keys, digest_of, home_of, key_hash
from jaxembed.ops.bitmaps import Marks, marked_positions, with_marks
from jaxembed.ops.keys import (
    choose_rows,
    facts_of,
    find_keys,
    first_positions,
    position_of,
    rank_keys,
    touch_keys,
)
from jaxembed.tables.layout import Layout
from jaxembed.tables.managed.candidates import count_candidates
from jaxembed.tables.managed.key_map import Header, KeyMap, add_counts, local_facts, map_span, policies

CHUNK = 2**16  # which keys get the last rows of a bucket depends on it, so it is the same on every platform
_COPIES = 32  # of each count, so that few threads add to the same one

# What becomes of an id that missed. Of a key's ids in one chunk, all but the first are `_MISSED`.
_MISSED, _REFUSED, _ADMITTED, _EVICTED_ANOTHER, _OUTCOMES = range(5)


class Admitted(NamedTuple):
    """The keys that a step admitted, whose rows and optimizer state must be initialized."""

    marks: Marks  # one position in `keys` and `rows` for each
    keys: Keys
    rows: jax.Array


def admit(
    layout: Layout,
    key_map: KeyMap,
    keys: Sequence[Keys],
    rows: Sequence[jax.Array],
    is_trained: jax.Array,
    implementation: str | None,
) -> tuple[KeyMap, list[jax.Array], Admitted | None]:
    """Updates the map for one step.

    Args:
      layout: the tables' layout.
      key_map: their map.
      keys: the keys of each lookup of the step. The arrays may have leading axes.
      rows: the rows that each lookup found.
      is_trained: for each managed table, whether this step trains it. The others do not change.
      implementation: as in `fused`.

    Returns:
      The new map, each lookup's rows with those of the admitted keys filled in, and the admitted keys.
    """
    header, placement, found, admitted = key_map.header, map_span(layout).placement, list[jax.Array](), None
    stored = key_map[:3]
    if keys:
        whole, static = (header, keys, rows, is_trained), {"layout": layout, "implementation": implementation}
        stored, (header, found, admitted) = placement.map_together(_admit, stored, *whole, **static)
    header = header.at[:, Header.STEP].add(is_trained.astype(jnp.int32))
    return KeyMap._make((*stored, header)), found, admitted


@functools.partial(jax.jit, static_argnames=("layout", "implementation"))
def _admit(
    stored: Sequence[jax.Array],
    header: jax.Array,
    each_keys: Sequence[Keys],
    each_rows: Sequence[jax.Array],
    is_trained: jax.Array,
    layout: Layout,
    implementation: str | None,
) -> tuple[Sequence[jax.Array], tuple[jax.Array, list[jax.Array], Admitted]]:
    placement, facts = map_span(layout).placement, local_facts(layout, header)
    keys, rows = jax.tree.map(
        lambda *x: jnp.concatenate([y.ravel() for y in x]), *zip(each_keys, each_rows, strict=True)
    )
    facts, size = facts._replace(step=jnp.where(is_trained, facts.step, 0)), min(CHUNK, len(rows))
    has_lfu = any(x.evict == "lfu" for x in policies(layout))
    touch = functools.partial(touch_keys, has_lfu=has_lfu, implementation=implementation)
    entries, hits, trained_bits, hit_bits = touch(stored[0], facts, keys, rows)
    misses = Marks.of(trained_bits - placement.total(hit_bits))  # at most one device has each hit

    def find_chunk(chunk: jax.Array, stored: Sequence[jax.Array]) -> tuple[jax.Array, Keys, jax.Array]:
        """Returns the positions of a chunk of the misses, their keys, and the rows that these have now."""
        positions = marked_positions(misses, chunk * size, size=size, implementation=implementation)
        own, none = keys_at(keys, positions), jnp.full(size, -1, jnp.int32)
        found = find_keys(*stored[:2], facts, own, none, implementation=implementation)
        return positions, own, placement.largest(found)

    def admit_chunk(chunk: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        *stored, rows, counts, admitted = carry
        # An earlier chunk may have admitted some of these keys, or a step since their lookup.
        positions, own, found = find_chunk(chunk, stored)
        stored[0] = touch(stored[0], facts, own, found)[0]
        new = own._replace(tables=jnp.where(found < 0, own.tables, 0))
        stored, given, outcomes = _admit_chunk(stored, facts, new, layout, implementation)
        rows = rows.at[positions].set(jnp.maximum(found, given), mode="drop")
        counted = own.tables - 1, outcomes, lax.iota(jnp.int32, size) % _COPIES
        counts = counts.at[counted].add(1, mode="drop", wrap_negative_indices=False)
        return *stored, rows, counts, with_marks(admitted, positions, outcomes >= _ADMITTED)

    def find_again(chunk: jax.Array, rows: jax.Array) -> jax.Array:
        positions, _, found = find_chunk(chunk, stored)
        return rows.at[positions].set(found, mode="drop")

    chunks, counts = -(-misses.total // size), jnp.zeros((len(header), _OUTCOMES, _COPIES), jnp.int32)
    start = entries, *stored[1:], rows, counts, jnp.zeros(len(hit_bits), jnp.uint32)
    *stored, rows, counts, admitted = lax.fori_loop(0, chunks, admit_chunk, start)
    if size < len(rows) and any(x.admit_after > 1 for x in policies(layout)):
        # A key may have become ready only in a later chunk than its first.
        rows = lax.fori_loop(0, chunks - 1, find_again, rows)
    counts = counts.sum(2, jnp.int32)
    totals = counts.sum(1), counts[:, _ADMITTED:].sum(1), counts[:, _EVICTED_ANOTHER], counts[:, _REFUSED]
    header = add_counts(header, jnp.column_stack([placement.total(hits), *totals]))
    parts = lax.split(rows, [x.size for x in each_rows])
    found = [part.reshape(x.shape) for part, x in zip(parts, each_rows, strict=True)]
    return tuple(stored), (header, found, Admitted(Marks.of(admitted), keys, rows))


def keys_at(keys: Keys, positions: jax.Array) -> Keys:
    """Returns the keys at `positions`. One past the end has no table."""
    words = keys.words.reshape(-1, 2).at[positions].get(mode="clip")
    return Keys(words.ravel(), keys.tables.at[positions].get(mode="fill", fill_value=0))


def _admit_chunk(
    stored: Sequence[jax.Array], facts: Facts, keys: Keys, layout: Layout, implementation: str | None
) -> tuple[list[jax.Array], jax.Array, jax.Array]:
    """Admits keys that have no row. Returns the new arrays, and each position's row and outcome."""
    (entries, digests, candidates), words = stored, keys.words.reshape(-1, 2)
    own, hashes = facts_of(facts, keys.tables), key_hash(*words.T)
    homes, firsts = home_of(hashes, own.rows), first_positions(keys, implementation=implementation)
    is_held, buckets = position_of(own, homes)
    is_ready = is_held & (keys.tables > 0) & (firsts == lax.iota(jnp.int32, len(firsts)))
    occurrences = uses = jnp.zeros_like(firsts)
    occurrences = occurrences.at[firsts].add(1)
    if any(x.evict == "lfu" for x in policies(layout)):
        uses = jnp.where(own.eviction == Eviction.LFU, occurrences, 0)
    if max(needed := [x.admit_after for x in policies(layout)]) > 1:
        operands = words, buckets, occurrences, jnp.array(needed, jnp.int32)[keys.tables - 1], own.step
        candidates, is_ready = count_candidates(candidates, is_ready, *operands, implementation)
    ranks = rank_keys(keys.words, jnp.where(is_ready, buckets, -1), implementation=implementation)
    rows = choose_rows(entries, facts, keys.tables, homes, ranks, implementation=implementation)

    at = jnp.where(rows >= 0, position_of(own, rows)[1], len(entries))
    old = entries.at[at].get(mode="clip")
    evicts = ((old[:, LOW] & old[:, HIGH]) != -1) & (old[:, SEEN] >= own.oldest)
    outcomes = jnp.select([~is_ready, rows < 0, ~evicts], [_MISSED, _REFUSED, _ADMITTED], _EVICTED_ANOTHER)
    # The barrier puts the read of the old entries before the write, or XLA would copy them all.
    outcomes, at = lax.optimization_barrier((outcomes.astype(jnp.int32), at))
    entries = entries.at[at].set(jnp.column_stack([words, own.step, uses]), mode="drop")
    digests = digests.at[at].set(digest_of(hashes), mode="drop")
    rows, outcomes = map_span(layout).placement.largest(jnp.stack([rows, outcomes]))
    return [entries, digests, candidates], rows[firsts], outcomes
