"""A step's update of the key map: it marks the batch's keys as used, and gives rows to the new ones.

The positions whose key has no row are taken a chunk at a time, so that the cost follows their number. A
bucket's distinct new keys are ranked, and take its free or lowest-scored rows in that order. No result
depends on the order of threads. On a mesh, every device sees every key, and changes only its own buckets.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.buckets import Keys, home_of, key_hash
from jaxembed.ops.bitmaps import Marks, with_marks
from jaxembed.ops.keys import facts_of, find_and_touch_keys, find_keys, position_of, touch_keys
from jaxembed.ops.new_keys import first_positions, place_keys, rank_keys
from jaxembed.tables.layout import Layout
from jaxembed.tables.managed.candidates import count_candidates
from jaxembed.tables.managed.key_map import Header, KeyMap, add_counts, local_facts, map_span, policies

CHUNK = 2**16  # which keys get the last rows of a bucket depends on it, so it is the same on every platform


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
    placement, facts = map_span(layout).placement, local_facts(layout, header, is_trained)
    keys, rows = jax.tree.map(
        lambda *x: jnp.concatenate([y.ravel() for y in x]), *zip(each_keys, each_rows, strict=True)
    )
    has_lfu = any(x.evict == "lfu" for x in policies(layout))
    options: dict[str, Any] = {"has_lfu": has_lfu, "implementation": implementation}
    entries, trained_bits, hit_bits, touched = touch_keys(stored[0], facts, keys, rows, **options)
    misses = Marks.of(trained_bits - placement.total(hit_bits))  # at most one device has each hit

    def admit_chunk(positions: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (entries, digests, candidates, counts, rows, admitted), own = carry, keys_at(keys, positions)
        # An earlier chunk may have admitted some of these keys, or a step since their lookup.
        entries, found = find_and_touch_keys(entries, digests, facts, own, **options)
        found = placement.largest(found)
        new = own._replace(tables=jnp.where(found < 0, own.tables, 0))
        firsts = first_positions(new, implementation=implementation)
        occurrences = jnp.zeros_like(firsts).at[firsts].add(1)
        candidates, ranks = _rank_ready_keys(
            candidates, facts, new, firsts, occurrences, layout, implementation
        )
        operands = entries, digests, counts, facts, new, ranks, occurrences if has_lfu else None
        entries, digests, counts, given = place_keys(*operands, implementation=implementation)
        given = placement.largest(given)
        rows = rows.at[positions].set(jnp.maximum(found, given[firsts]), mode="drop")
        return entries, digests, candidates, counts, rows, with_marks(admitted, positions, given >= 0)

    def find_again(positions: jax.Array, rows: jax.Array) -> jax.Array:
        operands = *stored[:2], facts, keys_at(keys, positions), jnp.full_like(positions, -1)
        found = placement.largest(find_keys(*operands, implementation=implementation))
        return rows.at[positions].set(found, mode="drop")

    start = entries, *stored[1:], jnp.zeros((len(header), 3), jnp.int32), rows, jnp.zeros_like(hit_bits)
    *stored, counts, rows, admitted = misses.for_chunks(CHUNK, len(rows), admit_chunk, start, implementation)
    if len(rows) > CHUNK and any(x.admit_after > 1 for x in policies(layout)):
        # A key may have become ready only in a later chunk than its first.
        rows = misses.for_chunks(CHUNK, len(rows), find_again, rows, implementation)
    hits, counts = placement.total(touched[:, 1]), placement.total(counts)
    header = add_counts(header, jnp.column_stack([hits, touched[:, 0] - hits, counts]))
    parts = lax.split(rows, [x.size for x in each_rows])
    found = [part.reshape(x.shape) for part, x in zip(parts, each_rows, strict=True)]
    return tuple(stored), (header, found, Admitted(Marks.of(admitted), keys, rows))


def keys_at(keys: Keys, positions: jax.Array) -> Keys:
    """Returns the keys at `positions`. One past the end has no table."""
    words = keys.words.reshape(-1, 2).at[positions].get(mode="clip")
    return Keys(words.ravel(), keys.tables.at[positions].get(mode="fill", fill_value=0))


def _rank_ready_keys(
    candidates: jax.Array,
    facts: jax.Array,
    keys: Keys,
    firsts: jax.Array,
    occurrences: jax.Array,
    layout: Layout,
    implementation: str | None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the new candidates, and a rank at the first position of each key that is due a row here."""
    own, words = facts_of(facts, keys.tables), keys.words.reshape(-1, 2)
    is_held, buckets = position_of(own, home_of(key_hash(*words.T), own.rows))
    is_ready = is_held & (keys.tables > 0) & (firsts == lax.iota(jnp.int32, len(firsts)))
    if max(needed := [x.admit_after for x in policies(layout)]) > 1:
        operands = words, buckets, occurrences, jnp.array(needed, jnp.int32)[keys.tables - 1], own.step
        candidates, is_ready = count_candidates(candidates, is_ready, *operands, implementation)
    return candidates, rank_keys(keys.words, jnp.where(is_ready, buckets, -1), implementation=implementation)
