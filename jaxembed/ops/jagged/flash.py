"""The attention op and its derivative. It holds the scores of only one group of tiles at a time."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxembed.backends import dtypes
from jaxembed.backends.descriptors import Attention, AttentionInputs
from jaxembed.backends.dispatch import op
from jaxembed.data import faults
from jaxembed.ops.jagged import layout
from jaxembed.ops.jagged.matmul import multiply
from jaxembed.ops.jagged.relations import Relations
from jaxembed.ops.jagged.tiles import Fold, Rows, Tiles, sweep


@dataclasses.dataclass(frozen=True)
class _Scores:
    """Makes `[tiles, heads, queries, keys]` scores for pairs of tiles."""

    q: jax.Array
    k: jax.Array
    bias: jax.Array | None
    relations: Relations

    @classmethod
    def of(
        cls,
        q: jax.Array,
        k: jax.Array,
        bias: Any,
        inputs: Any,
        q_offsets: Any,
        k_offsets: Any,
        how: Attention,
    ) -> "_Scores":
        queries, keys = Rows(q_offsets, len(q), how.query_limit), Rows(k_offsets, len(k), how.key_limit)
        return cls(q, k, bias, Relations(queries, keys, inputs, how))

    def __call__(self, query: Tiles, key: Tiles) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the scores, the mask to apply before the activation, and the mask to apply after it."""
        how = self.relations.how
        scores = multiply("tihd,tjhd->thij", query.read(self.q), key.read(self.k), how.precision)
        if self.bias is not None:
            scores += (
                self.bias.at[self.bias_index(query, key)].get(mode="fill", fill_value=0).astype(scores.dtype)
            )
        used = visible = self.relations.visible(query, key)
        if how.mask == "upper":
            used &= key.along[:, None, None, :] >= query.along[:, None, :, None]
        if how.dropout:
            used &= self.relations.kept(query, key, self.q.shape[1])
        return how.scale * self.relations.add_biases(query, key, scores), visible, used

    def sweep(self, body: Any, state: Any, *, of_queries: bool) -> Any:
        """Sweeps the tiles of one side, and skips the partners that the mask hides."""
        sides = (self.relations.queries, self.relations.keys)[:: 1 if of_queries else -1]
        reach = functools.partial(self.relations.reach, of_queries=of_queries)
        return sweep(sides[0], sides[1], self.q.shape[1], body, state, reach)

    @staticmethod
    def bias_index(query: Tiles, key: Tiles) -> tuple[jax.Array, ...]:
        """Returns the indices into the bias for these pairs of tiles."""
        return query.row[:, None, None, None], key.along[:, None, None, :], query.along[:, None, :, None]


@op("jagged.attention")
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array | None,
    inputs: AttentionInputs,
    q_offsets: jax.Array,
    k_offsets: jax.Array,
    *,
    how: Attention,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """Returns the output, and for softmax each query's log-sum-exp and, with a bias, its highest score.

    Each implementation chooses the base of the logarithm. With a bias, the log-sum-exp is relative to the
    highest score, because adding a huge negative masking bias to it would round it away.
    """
    score = _Scores.of(q, k, bias, inputs, q_offsets, k_offsets, how)
    wide, heads, is_biased = dtypes.wide(q.dtype), q.shape[1], bool(jax.tree.leaves((bias, inputs.biases)))

    def body(query: Tiles, fold: Fold, results: Any) -> Any:
        def step(key: Tiles, carry: Any) -> Any:
            (peak, total, sums), (scores, visible, used) = carry, score(query, key)
            if how.silu:
                weights = jax.nn.silu(scores)
            else:
                higher = jnp.maximum(peak, jnp.where(visible, scores, -jnp.inf).max(3, keepdims=True))
                base = jnp.where(higher == -jnp.inf, 0, higher)
                weights, shrink = jnp.where(visible, jnp.exp(scores - base), 0), jnp.exp(peak - base)
                peak, total, sums = higher, total * shrink + weights.sum(3, keepdims=True), sums * shrink
            sums += multiply("thij,tjhd->thid", jnp.where(used, weights, 0), key.read(v), how.precision)
            return peak, total, sums

        zeros = jnp.zeros((len(query.row), heads, query.live.shape[1], 1), wide)
        peak, total, sums = fold(step, (zeros - jnp.inf, zeros, zeros.repeat(v.shape[2], 3)))
        peak, total = jnp.where(total == 0, 0, peak)[..., 0], jnp.where(total == 0, 1, total)
        log_total = jnp.log(total[..., 0])
        logs = (log_total, peak) if is_biased else (log_total + peak, None)
        parts = (sums * how.gain / total, *((None, None) if how.silu else logs))
        return jax.tree.map(lambda whole, part: query.write(whole, part.swapaxes(1, 2)), results, parts)

    each = None if how.silu else jnp.zeros((len(q), heads), wide)
    results = (
        faults.blank((len(q), heads, v.shape[2]), q.dtype, q_offsets),
        each,
        each if is_biased else None,
    )
    return score.sweep(body, results, of_queries=True)


@op("jagged.attention")
def attention_gradient(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array | None,
    inputs: AttentionInputs,
    q_offsets: jax.Array,
    k_offsets: jax.Array,
    output: jax.Array,
    log_totals: Any,
    peaks: jax.Array | None,
    cotangent: jax.Array,
    *,
    how: Attention,
) -> tuple[Any, ...]:
    """Returns the gradients of q, k, v, `bias` and `inputs.biases`."""
    score, wide = _Scores.of(q, k, bias, inputs, q_offsets, k_offsets, how), dtypes.wide(q.dtype)
    means = (output.astype(wide) * cotangent.astype(wide)).sum(2) / how.gain

    def weights_and_gradient(query: Tiles, key: Tiles) -> tuple[jax.Array, jax.Array]:
        """Returns the attention weights and the gradient of the scores, both without the gain."""
        scores, visible, used = score(query, key)
        given = jnp.where(
            used, multiply("tihd,tjhd->thij", query.read(cotangent), key.read(v), how.precision), 0
        )
        if how.silu:
            weights, gradient = jax.jvp(jax.nn.silu, (scores,), (given,))
        else:
            log_total, mean = (query.read(x).swapaxes(1, 2)[..., None] for x in (log_totals, means))
            if peaks is not None:
                scores -= query.read(peaks).swapaxes(1, 2)[..., None]
            weights = jnp.exp(scores - log_total)
            gradient = weights * (given - mean)
        return jnp.where(used, weights, 0), jnp.where(visible, gradient, 0)

    def zeros(tiles: Tiles, like: jax.Array) -> jax.Array:
        return jnp.zeros((*tiles.live.shape, *like.shape[1:]), wide)

    def for_queries(query: Tiles, fold: Fold, results: Any) -> Any:
        def step(key: Tiles, carry: Any) -> Any:
            (sums, for_bias, shared), gradient = carry, weights_and_gradient(query, key)[1]
            if for_bias is not None:
                for_bias = for_bias.at[score.bias_index(query, key)].set(
                    (gradient * (how.scale * how.gain)).astype(for_bias.dtype), mode="drop"
                )
            shared = jax.tree.map(jnp.add, shared, score.relations.bias_gradients(query, key, gradient))
            return sums + multiply("thij,tjhd->tihd", gradient, key.read(k), how.precision), for_bias, shared

        sums, *others = fold(step, (zeros(query, q), *results[1:]))
        return query.write(results[0], sums * (how.scale * how.gain)), *others

    def for_keys(key: Tiles, fold: Fold, results: Any) -> Any:
        def step(query: Tiles, sums: Any) -> Any:
            weights, gradient = weights_and_gradient(query, key)
            return (
                sums[0] + multiply("thij,tihd->tjhd", gradient, query.read(q), how.precision),
                sums[1] + multiply("thij,tihd->tjhd", weights, query.read(cotangent), how.precision),
            )

        for_k, for_v = fold(step, (zeros(key, k), zeros(key, v)))
        return key.write(results[0], for_k * (how.scale * how.gain)), key.write(results[1], for_v * how.gain)

    for_q, for_k, for_v, for_bias = jax.tree.map(
        lambda x: faults.blank(x.shape, x.dtype, q_offsets), (q, k, v, bias)
    )
    shared = jax.tree.map(lambda x: faults.blank(x.shape, wide, q_offsets), inputs.biases)
    for_q, for_bias, shared = score.sweep(for_queries, (for_q, for_bias, shared), of_queries=True)
    for_k, for_v = score.sweep(for_keys, (for_k, for_v), of_queries=False)
    shared = jax.tree.map(lambda x, y: (x * (how.scale * how.gain)).astype(y.dtype), shared, inputs.biases)
    return for_q, for_k, for_v, for_bias, shared


def attend(
    how: Attention, implementation: str | None, q: jax.Array, k: jax.Array, v: jax.Array, *rest: Any
) -> jax.Array:
    """Calls `attention` differentiably, with the same operands. q, k and v are `[capacity, heads, dim]`."""
    if layout.is_empty(rest[-1], q.size, v.size, how.query_limit, how.key_limit):
        return faults.blank((*q.shape[:2], v.shape[2]), q.dtype, rest[-1])
    return _attend(how, implementation, *layout.operands(q, k, v, *rest))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(how: Attention, implementation: str | None, *arrays: Any) -> jax.Array:
    return _attend_forward(how, implementation, *arrays)[0]


def _attend_forward(how: Attention, implementation: str | None, *arrays: Any) -> Any:
    results = attention(*arrays, how=how, implementation=implementation)
    return results[0], (*arrays, *results)


def _attend_backward(how: Attention, implementation: str | None, saved: Any, given: jax.Array) -> Any:
    *gradients, shared = attention_gradient(*saved, given, how=how, implementation=implementation)
    return *gradients, AttentionInputs(shared), None, None


_attend.defvjp(_attend_forward, _attend_backward)
