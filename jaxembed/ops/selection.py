"""Keeps each query's highest scores while blocks of scores go by, without sorting the blocks.

After the first blocks, few scores beat those that are kept. So a block is cut into runs, and only the runs
with the highest maxima are merged in, a few at a time, until no other run has a score that would be kept.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

RUN = 32  # scores

type Best = tuple[jax.Array, jax.Array]  # float32 scores `[queries, k]`, the highest first, and their ids


def _plain(scores: jax.Array) -> jax.Array:
    """Gives NaN and zero a positive sign, since `lax.top_k` and `_rank` tell the two signs apart."""
    return jnp.where(jnp.isnan(scores), np.float32("nan"), jnp.where(scores == 0, 0, scores))


def _rank(scores: jax.Array) -> jax.Array:
    """Returns int32 that are ordered like the scores, with NaN above all others."""
    bits = lax.bitcast_convert_type(_plain(scores), jnp.int32)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def best_of(scores: jax.Array, ids: jax.Array, k: int) -> Best:
    """Returns the `k` highest scores of each query, and their ids. Of equal scores, the lower id wins."""
    order, ids = (x[:, :k] for x in lax.sort((~_rank(scores), ids), num_keys=2, is_stable=False))
    return lax.bitcast_convert_type(~order ^ ((~order >> 31) & 0x7FFFFFFF), jnp.float32), ids


def add_scores(best: Best, scores: jax.Array, first_id: jax.Array) -> Best:
    """Merges in scores `[queries, a multiple of RUN]` for the ids from `first_id`. -inf is never kept."""
    (queries, k), runs = best[0].shape, scores.shape[1] // RUN
    scores, at_once = scores.reshape(queries, runs, RUN), min(max(k // 16, 4), runs)
    each = jnp.arange(queries)[:, None]

    def has_better(state: tuple[Best, jax.Array]) -> jax.Array:
        (kept, ids), highest = state
        theirs, lowest = _rank(highest), _rank(kept[:, -1:])
        is_earlier = first_id + RUN * jnp.arange(runs, dtype=jnp.int32)[None] < ids[:, -1:]
        return ((theirs > lowest) | ((theirs == lowest) & is_earlier & (highest != -jnp.inf))).any()

    def merge(state: tuple[Best, jax.Array]) -> tuple[Best, jax.Array]:
        (kept, ids), highest = state
        maxima, chosen = lax.top_k(highest, at_once)
        new = jnp.where(maxima[..., None] == -jnp.inf, -jnp.inf, scores[each, chosen])  # or was merged before
        new_ids = first_id + RUN * chosen[..., None] + jnp.arange(RUN, dtype=jnp.int32)[None, None]
        kept, ids = (
            jnp.hstack([x, y.reshape(queries, at_once * RUN)]) for x, y in ((kept, new), (ids, new_ids))
        )
        return best_of(kept, ids, k), highest.at[each, chosen].set(-jnp.inf)

    return lax.while_loop(has_better, merge, (best, _plain(scores.max(2))))[0]
