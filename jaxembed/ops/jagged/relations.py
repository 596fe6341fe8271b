"""What attention makes of the places of a query and a key in their row: masks, biases and dropout.

Places count along the row of keys, and the last query has the place of the last key. A row starts with its
*context*, and ends with its *targets*. What comes before the targets is its *history*.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.arithmetic.rounding import random_bits
from jaxembed.backends.descriptors import TIME_BUCKET_WIDTH, Attention, AttentionInputs
from jaxembed.ops.jagged.layout import take
from jaxembed.ops.jagged.tiles import Rows, Tiles
from jaxembed.ops.segments import sum_by_index


@dataclasses.dataclass(frozen=True)
class Relations:
    """Takes pairs of tiles, and gives arrays that broadcast to `[tiles, heads, queries, keys]`."""

    queries: Rows
    keys: Rows
    inputs: AttentionInputs
    how: Attention

    @property
    def _last_context(self) -> int:
        return max(self.how.context - 1, 0)

    def _sizes(self, row: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the place of each row's first query, and the lengths of its history and of the whole."""
        length, targets = self.keys.bounds(row)[1], self.inputs.num_targets
        history = length if targets is None else length - take(targets, row)
        return length - self.queries.bounds(row)[1], history, length

    def _places(self, query: Tiles, key: Tiles) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the places of the queries and of the keys, and the length of the history."""
        shift, history, _ = (x[:, None, None, None] for x in self._sizes(query.row))
        return query.along[:, None, :, None] + shift, key.along[:, None, None, :], history

    def visible(self, query: Tiles, key: Tiles) -> jax.Array:
        (i, j, history), how = self._places(query, key), self.how
        live, is_causal = query.live[:, None, :, None] & key.live[:, None, None, :], how.mask == "causal"
        if not (how.window or how.context or self.inputs.num_targets is not None):
            return live & (j <= i) if is_causal else live
        # The whole context has one rank, and so have all targets. A short history is all context.
        lowest = jnp.clip(history - 1, 0, self._last_context)
        of_query, of_key = (jnp.clip(x, lowest, history) for x in (i, j))
        distance = of_query - of_key if is_causal else abs(of_query - of_key)
        seen = (i == j) | ((distance > 0) & (distance <= how.window) if how.window else distance > 0)
        if how.context:
            seen |= (of_query == lowest) & (of_key < history)
        return live & seen

    def reach(self, row: jax.Array, first: jax.Array, last: jax.Array, of_queries: bool) -> tuple[Any, Any]:
        """Returns a range of the other side's row that has all partners of the values `first` to `last`."""
        (shift, history, length), how, context = self._sizes(row), self.how, self._last_context
        first, last = (first + shift, last + shift) if of_queries else (first, last)
        low, high = jnp.zeros_like(length), length
        if how.window:
            low, high = jnp.minimum(first, history) - how.window, jnp.maximum(last, context) + how.window + 1
            low, high = jnp.where(low <= context, 0, low), jnp.where(high > history, length, high)
        if how.mask == "causal":
            low, high = (low, last + 1) if of_queries else (first, high)
        if not of_queries:  # a row with more queries than keys has some before place 0
            return 0 if how.context else jnp.where(low > 0, low - shift, 0), high - shift
        return low, jnp.where(first <= context, length, high) if how.context else high

    def kept(self, query: Tiles, key: Tiles, heads: int) -> jax.Array:
        """Marks the weights that dropout leaves. They depend on the seed, the query, the head and the key."""
        seeds = random_bits(lax.iota(jnp.uint32, heads), *self.inputs.seed)[None, :, None, None]
        position, along = query.position[:, None, :, None], key.along[:, None, None, :]
        noise = random_bits(position.astype(jnp.uint32), along.astype(jnp.uint32), seeds)
        return noise >= np.uint32(self.how.dropout * 2**32)

    def _bias_indices(self, query: Tiles, key: Tiles) -> list[jax.Array | None]:
        """Returns `[tiles, queries, keys]` indices into each of `inputs.biases`, where there is one."""
        (i, j, history), (by_position, by_time) = self._places(query, key), self.inputs.biases
        indices: list[Any] = [None, None]
        if by_position is not None:  # every target takes the first one's place
            ahead, size = jnp.minimum(j, history) - jnp.minimum(i, history), by_position.shape[1]
            indices[0] = jnp.clip(size // 2 + ahead, 0, size - 1)[:, 0]
        if by_time is not None:
            now = query.read(self.inputs.query_times)[:, :, None]
            then = key.read(self.inputs.key_times)[:, None, :]
            elapsed = (jnp.maximum(now, then) - jnp.minimum(now, then)).astype(jnp.uint32)
            buckets = jnp.log(jnp.maximum(elapsed, 1).astype(jnp.float32)) / TIME_BUCKET_WIDTH
            indices[1] = jnp.minimum(buckets.astype(jnp.int32), by_time.shape[1] - 1)
        return indices

    def add_biases(self, query: Tiles, key: Tiles, scores: jax.Array) -> jax.Array:
        for bias, index in zip(self.inputs.biases, self._bias_indices(query, key), strict=True):
            if bias is not None:
                scores += bias.astype(scores.dtype).at[:, index].get(mode="promise_in_bounds").swapaxes(0, 1)
        return scores

    def bias_gradients(self, query: Tiles, key: Tiles, gradient: jax.Array) -> tuple[Any, ...]:
        """Returns the gradient of each of `inputs.biases`, given that of the scores."""

        def total(bias: Any, index: Any) -> jax.Array:
            terms = gradient.sum(1, keepdims=True) if len(bias) == 1 else gradient
            return sum_by_index(
                jnp.moveaxis(terms, 1, 3).reshape(-1, len(bias)), index.ravel(), bias.shape[1]
            ).T

        pairs = zip(self.inputs.biases, self._bias_indices(query, key), strict=True)
        return tuple(None if bias is None else total(bias, index) for bias, index in pairs)
