"""Counts the occurrences of keys that have no row yet, for `Managed(admit_after=)`.

Each bucket has room for `BUCKET` candidates. A candidate is one uint32: 24 bits of a second hash of its key,
then its count. A new candidate in a full bucket replaces a pseudorandom one.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.arithmetic.rounding import scramble
from jaxembed.backends.buckets import BUCKET, key_hash
from jaxembed.ops.keys import in_blocks, read_buckets
from jaxembed.ops.new_keys import rank_keys

_COUNT_BITS = 8


def count_candidates(
    candidates: jax.Array,
    is_new: jax.Array,
    words: jax.Array,
    buckets: jax.Array,
    occurrences: jax.Array,
    needed: jax.Array,
    steps: jax.Array,
    implementation: str | None,
) -> tuple[jax.Array, jax.Array]:
    """Adds a batch's occurrences of distinct new keys. Returns the candidates, and which keys are ready.

    Args:
      candidates: this device's.
      is_new: marks the positions that hold a key.
      words: each key.
      buckets: the position of each key's home bucket.
      occurrences: how often each key came in this batch.
      needed: each key's `admit_after`.
      steps: a number for each key that is the same within a bucket, and changes with every step.
      implementation: as in `fused`.
    """
    lanes, tags = lax.iota(jnp.int32, BUCKET), key_hash(words[:, 1], words[:, 0]) >> _COUNT_BITS

    def search(is_wanted: jax.Array, buckets: jax.Array, tags: jax.Array) -> jax.Array:
        bucket = read_buckets(candidates, buckets)
        return jnp.where((bucket >> _COUNT_BITS == tags[:, None]) & (bucket != 0), lanes, -1).max(1)

    waits = is_new & (needed > 1)
    lane = in_blocks(search, waits, buckets, tags)
    is_known = waits & (lane >= 0)
    earlier = jnp.where(is_known, candidates.at[buckets + lane].get(mode="clip") % 2**_COUNT_BITS, 0)
    totals = occurrences + earlier.astype(jnp.int32)
    is_ready = is_new & (totals >= needed)
    values = jnp.where(is_ready, 0, tags << _COUNT_BITS | totals.astype(jnp.uint32))
    known = jnp.where(is_known, buckets + lane, len(candidates))
    # Every read comes before the first write, or XLA would copy all candidates.
    known, values, is_ready = lax.optimization_barrier((known, values, is_ready))
    # Two keys may share a tag. Clearing and then taking the larger count makes their order irrelevant.
    candidates = candidates.at[known].set(0, mode="drop").at[known].max(values, mode="drop")

    def choose(is_wanted: jax.Array, buckets: jax.Array, ranks: jax.Array, turns: jax.Array) -> jax.Array:
        """Returns the lane of each rank: the empty lanes first, then the others, both from `turns` on."""
        rotated = (lanes[None] + turns[:, None]) % BUCKET
        is_empty = jnp.take_along_axis(read_buckets(candidates, buckets), rotated, 1) == 0
        empties = jnp.cumsum(is_empty, 1, jnp.int32)
        order = jnp.where(is_empty, empties - 1, empties[:, -1:] + lanes[None] - empties)
        return jnp.where(order == ranks[:, None], rotated, -1).max(1)

    joins = waits & ~is_known & ~is_ready
    turns = (scramble(steps.astype(jnp.uint32)) % BUCKET).astype(jnp.int32)
    ranks = rank_keys(words.ravel(), jnp.where(joins, buckets, -1), implementation=implementation)
    lane = in_blocks(choose, joins, buckets, ranks, turns)
    position = jnp.where(joins & (lane >= 0), buckets + lane, len(candidates))
    return candidates.at[position].set(values, mode="drop"), is_ready
