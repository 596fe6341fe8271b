"""The next-item example's padded twin, whose blocks use the same parameters on `[rows, longest, dim]` arrays.

Its tables, its loss and its optimizers are the example's own, and see no padding.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jaxembed as je
from examples.next_item import Batch, Model


def relative_biases(by_position: jax.Array, by_time: jax.Array, now: jax.Array, then: jax.Array) -> jax.Array:
    """Returns HSTU's `[rows, 1, queries, keys]` biases, from the `[rows, length]` times of each side."""
    places = jnp.arange(now.shape[1])
    buckets = jnp.log(jnp.maximum(abs(now[:, :, None] - then[:, None, :]), 1)) / 0.301
    # With a copy for each key, a GPU's atomics seldom meet in the gradient.
    copies = jnp.broadcast_to(by_time[:, None], (len(now), len(by_time), len(places)))
    by_pair = jnp.take_along_axis(copies, buckets.astype(jnp.int32), 1, mode="clip")
    return (by_position[len(by_position) // 2 + places[None] - places[:, None]][None] + by_pair)[:, None]


def _heads(x: jax.Array, heads: int) -> jax.Array:
    return x.reshape(*x.shape[:2], heads, -1)


def _hstu(block: Any, x: jax.Array, now: jax.Array, then: jax.Array) -> jax.Array:
    gate, *parts = jnp.split(jax.nn.silu(block.project(block.before(x))), 4, axis=2)
    v, q, k = (_heads(part, block.heads) for part in parts)
    biases = relative_biases(block.position_bias[...], block.time_bias[...], now, then)
    weights = jnp.tril(jax.nn.silu(jnp.einsum("bihd,bjhd->bhij", q, k) + biases.astype(q.dtype)))
    seen = jnp.einsum("bhij,bjhd->bihd", weights, v).reshape(gate.shape) / block.max_length
    return x + block.output(block.dropout(gate * block.after(seen)))


def _sasrec(block: Any, x: jax.Array) -> jax.Array:
    q, k, v = (_heads(part, block.heads) for part in jnp.split(block.project(block.before(x)), 3, axis=2))
    scores = jnp.einsum("bihd,bjhd->bhij", q, k) / q.shape[3] ** 0.5
    weights = block.dropout(jax.nn.softmax(scores, where=jnp.tri(x.shape[1], dtype=bool)[None, None]))
    x += block.dropout(block.output(jnp.einsum("bhij,bjhd->bihd", weights, v).reshape(x.shape)))
    return x + block.dropout(block.narrow(block.dropout(nnx.relu(block.widen(block.between(x))))))


class Padded(Model):
    def encode(self, x: je.Jagged, batch: Batch) -> je.Jagged:
        longest = self.embed.tables.layout.whole["position"].rows
        values, now, then = (
            je.ops.jagged_to_padded_dense(y, longest) for y in (x, batch.next_seconds, batch.seconds)
        )
        for block in self.blocks:  # both are causal, so the padding after a history cannot reach it
            is_hstu = isinstance(block, je.nnx.HstuBlock)
            values = _hstu(block, values, now, then) if is_hstu else _sasrec(block, values)
        return je.ops.dense_to_jagged(values, x.offsets, x.capacity)
