"""A step's update of the key map: it marks the batch's keys as used, and gives rows to the new ones.

The positions whose key has no row are taken a chunk at a time, so that the cost follows their number. Each
chunk is sorted by bucket, and a bucket's new keys take its free or lowest-scored rows by rank. No result
depends on the order of threads. On a mesh, every device sees every key, and changes only its own buckets.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.buckets import HIGH, LOW, SEEN, Eviction, Facts, Keys, digest_of, home_of, key_hash
from jaxembed.ops.keys import choose_rows, facts_of, find_keys, position_of, touch_keys
from jaxembed.ops.segments import lexical_order, rank_in_run, run_starts
from jaxembed.tables.layout import Layout
from jaxembed.tables.managed.candidates import count_candidates
from jaxembed.tables.managed.key_map import Header, KeyMap, add_counts, local_facts, map_span, policies

CHUNK = 2**16  # which keys get the last rows of a bucket depends on it, so it is the same on every platform


class Admitted(NamedTuple):
    """The keys that a step admitted, whose rows and optimizer state must be initialized."""

    total: jax.Array
    positions: jax.Array  # the first `total` are positions in `keys` and `rows`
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
    keys = keys._replace(tables=jnp.where(jnp.pad(is_trained, (1, 0))[keys.tables], keys.tables, 0))
    entries, rows, hits = touch_keys(stored[0], facts, keys, rows, implementation=implementation)
    rows, size = placement.largest(rows), min(CHUNK, len(rows))
    misses = _Marked.of((keys.tables > 0) & (rows < 0))

    def keys_of(chunk: jax.Array) -> tuple[jax.Array, Keys]:
        positions = misses.positions(chunk * size + lax.iota(jnp.int32, size))
        words = keys.words.reshape(-1, 2).at[positions].get(mode="clip")
        return positions, Keys(words.ravel(), keys.tables.at[positions].get(mode="fill", fill_value=0))

    def with_found(
        stored: Sequence[jax.Array], rows: jax.Array, positions: jax.Array, own: Keys
    ) -> jax.Array:
        found = find_keys(
            *stored[:2], facts, own, jnp.full(size, -1, jnp.int32), implementation=implementation
        )
        return rows.at[positions].set(placement.largest(found), mode="drop")

    def admit_chunk(chunk: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (*stored, rows, counts, total, admitted), (positions, own) = carry, keys_of(chunk)
        stored, order, is_admitted, more = _admit_chunk(stored, facts, own, layout, implementation)
        ends = total + jnp.cumsum(is_admitted, dtype=jnp.int32)
        admitted = admitted.at[jnp.where(is_admitted, ends - 1, len(rows))].set(positions[order], mode="drop")
        return *stored, with_found(stored, rows, positions, own), counts + more, ends[-1], admitted

    chunks, counts = -(-misses.total // size), jnp.zeros((len(header), 4), jnp.int32)
    start = entries, *stored[1:], rows, counts, jnp.int32(0), jnp.zeros_like(rows)
    *stored, rows, counts, total, admitted = lax.fori_loop(0, chunks, admit_chunk, start)
    if size < len(rows) and any(x.admit_after > 1 for x in policies(layout)):
        # A key may have become ready only in a later chunk than its first.
        rows = lax.fori_loop(0, chunks - 1, lambda at, rows: with_found(stored, rows, *keys_of(at)), rows)
    header = add_counts(header, jnp.column_stack([placement.total(hits), counts]))
    parts = lax.split(rows, [x.size for x in each_rows])
    found = [part.reshape(x.shape) for part, x in zip(parts, each_rows, strict=True)]
    return tuple(stored), (header, found, Admitted(total, admitted, keys, rows))


def _admit_chunk(
    stored: Sequence[jax.Array], facts: Facts, keys: Keys, layout: Layout, implementation: str | None
) -> tuple[list[jax.Array], jax.Array, jax.Array, jax.Array]:
    """Admits a chunk of keys.

    Returns the new arrays; the order into which it sorted the keys; which of the sorted keys were admitted;
    and each table's misses, admissions, evictions and refusals.
    """
    (entries, digests, candidates), placement = stored, map_span(layout).placement
    # An earlier chunk may have admitted some of these keys.
    rows = jnp.full(len(keys.tables), -1, jnp.int32)
    rows = find_keys(entries, digests, facts, keys, rows, implementation=implementation)
    entries, rows, _ = touch_keys(entries, facts, keys, rows, implementation=implementation)
    is_missing, words = (keys.tables > 0) & (placement.largest(rows) < 0), keys.words.reshape(-1, 2)

    sizes = jnp.array([x.rows for x in map_span(layout).tables], jnp.uint32)
    homes = home_of(key_hash(*words.T), facts_of(facts, keys.tables).rows)
    buckets = (jnp.cumsum(sizes) - sizes)[keys.tables - 1] + homes.astype(jnp.uint32)
    buckets = jnp.where(is_missing, buckets, jnp.uint32(2**32 - 1))
    order = lexical_order(buckets, *words.T)
    is_missing, words, tables, homes, buckets = (
        x[order] for x in (is_missing, words, keys.tables, homes, buckets)
    )
    is_first = run_starts(buckets) | run_starts(words[:, LOW]) | run_starts(words[:, HIGH])
    runs = jnp.cumsum(is_first, dtype=jnp.int32) - 1
    occurrences = jnp.zeros_like(runs).at[runs].add(1, indices_are_sorted=True)[runs]

    own, is_ready = facts_of(facts, tables), is_first & is_missing
    if max(needed := [x.admit_after for x in policies(layout)]) > 1:
        is_held, at = position_of(own, homes)
        operands = words, jnp.where(is_held, at, -1), occurrences, jnp.array(needed, jnp.int32)[tables - 1]
        candidates, is_ready = count_candidates(candidates, is_ready & is_held, *operands, own.step)
    ranks = jnp.where(is_ready, rank_in_run(buckets, is_ready), -1)
    rows = choose_rows(entries, facts, tables, homes, ranks, implementation=implementation)

    at = jnp.where(rows >= 0, position_of(own, rows)[1], len(entries))
    old = entries.at[at].get(mode="clip")
    evicts = (rows >= 0) & ((old[:, LOW] & old[:, HIGH]) != -1) & (old[:, SEEN] >= own.oldest)
    new = jnp.column_stack([words, own.step, jnp.where(own.eviction == Eviction.LFU, occurrences, 0)])
    # The barrier puts the read of the old entries before the write, or XLA would copy them all.
    evicts, at = lax.optimization_barrier((evicts, at))
    entries = entries.at[at].set(new, mode="drop")
    digests = digests.at[at].set(digest_of(key_hash(*words.T)), mode="drop")
    is_admitted, evicts, is_ready = placement.largest(
        jnp.stack([rows >= 0, evicts, is_ready]).astype(jnp.int32)
    )
    flags = jnp.column_stack([tables > 0, is_admitted, evicts, is_ready - is_admitted])
    counts = jnp.zeros((len(sizes) + 1, 4), jnp.int32).at[tables].add(flags)[1:]
    return [entries, digests, candidates], order, is_admitted > 0, counts


class _Marked(NamedTuple):
    """A mask as a bitmap, in which the position of the nth marked entry is quick to find."""

    bits: jax.Array
    ends: jax.Array  # the number of marks up to the end of each word

    @classmethod
    def of(cls, mask: jax.Array) -> "_Marked":
        lanes = jnp.pad(mask, (0, -len(mask) % 32)).reshape(-1, 32).astype(jnp.uint32)
        bits = (lanes << lax.iota(jnp.uint32, 32)).sum(1, jnp.uint32)
        return cls(bits, jnp.cumsum(lax.population_count(bits), dtype=jnp.int32))

    @property
    def total(self) -> jax.Array:
        return self.ends[-1]

    def positions(self, numbers: jax.Array) -> jax.Array:
        """Returns the position of each numbered mark. A number past the last gets a position past the end."""
        word = jnp.searchsorted(self.ends, numbers, side="right", method="scan_unrolled")
        bits, from_end = self.bits.at[word].get(mode="clip"), self.ends.at[word].get(mode="clip") - numbers
        lane = jnp.zeros_like(bits)
        for width in (16, 8, 4, 2, 1):
            has_enough = lax.population_count(bits >> (lane + width)).astype(jnp.int32) >= from_end
            lane += jnp.where(has_enough, jnp.uint32(width), 0)
        return word * 32 + lane.astype(jnp.int32)
