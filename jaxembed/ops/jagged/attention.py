"""Attention within each jagged row: softmax attention, HSTU's pointwise form, and FBGEMM's three variants."""

import functools
import math
import operator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends import registry
from jaxembed.backends.descriptors import Attention, AttentionInputs
from jaxembed.data import faults, packing, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged
from jaxembed.data.validation import as_flag
from jaxembed.ops.jagged import attention_inputs, checks, layout
from jaxembed.ops.jagged.flash import attend

_HEADS, _ONE_HEAD = "[capacity, heads, dim]", "[capacity, dim]"
_PLAIN = AttentionInputs()


def jagged_attention(
    q: Jagged,
    k: Jagged,
    v: Jagged,
    max_length: int | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    activation: Literal["softmax", "silu"] = "softmax",
    num_targets: Any = None,
    window: int | None = None,
    context: int = 0,
    position_bias: Any = None,
    time_bias: Any = None,
    timestamps: Jagged | None = None,
    query_timestamps: Jagged | None = None,
    dropout: float = 0.0,
    key: jax.Array | None = None,
    truncate: bool = False,
    precision: Any = None,
    implementation: str | None = None,
) -> Jagged:
    """`softmax(scale * (q @ k.T + biases)) @ v` within each row and head. The scores are never stored.

    A query that sees no key gives zeros. The result can be differentiated once.

    Args:
      q: floats `[capacity, heads, dim]`, or `[capacity, dim]` for one head.
      k: likewise. It may have other lengths than `q`, and fewer heads, each shared by adjacent heads of `q`.
      v: packed like `k`, with any dim.
      max_length: only so many queries and keys of a row count, and later queries give zeros. None is no
        limit. With "silu" it is a bound, which no row may pass unless `truncate` is set.
      causal: whether a query sees only the keys up to its own position. Where lengths differ, the last
        query is aligned with the last key.
      scale: by default `dim ** -0.5`.
      activation: "silu" is HSTU's pointwise form, with weights `silu(scale * q @ k.T) / max_length`.
      num_targets: how many of a row's last values are candidates, as an int or `[rows]`. They all take the
        place of the first, and none sees another.
      window: how many places away a query sees at most. None is no limit.
      context: how many of a row's first values see all but the targets, even if `causal`. For `window`,
        they count as one place.
      position_bias: `[2 * max_length - 1]`, or that for each head. Query `i` adds the entry
        `max_length - 1 + j - i` to its score for key `j`.
      time_bias: `[buckets]`, or that for each head. A score adds the entry `floor(log(seconds) / 0.301)` for
        the time between its query and key, or the last one if there are fewer.
      timestamps: for `time_bias`, the keys' times in seconds, as int32 or uint32 packed like `k`.
      query_timestamps: packed like `q`. By default a query has the time of the *next* event, which it
        predicts. The last one before the targets or the end has its own time, and so has each target.
      dropout: the share of the weights to drop, after the activation. The rest are scaled up.
      key: a random key, for `dropout`.
      truncate: with "silu", allows rows that are longer than `max_length`.
      precision: as for `jax.numpy.dot`. On a GPU, float32 is multiplied as TF32 unless it is "highest".
      implementation: "xla" or "triton"; None picks the fastest that can run.

    Returns:
      The offsets of `q`, with values that have the dim of `v`.

    >>> q, v = Jagged.from_lists([[[0.0], [0.0]], [[0.0]]]), Jagged.from_lists([[[2.0], [4.0]], [[7.0]]])
    >>> jagged_attention(q, q, v, max_length=8, causal=True).to_lists()
    [[[2.0], [3.0]], [[7.0]]]
    """
    validation.one_of("activation", activation, ("softmax", "silu"))
    causal = as_flag("causal", causal)
    silu, limit = activation == "silu", checks.as_limit(max_length)
    fault = _check(q, k, v, _HEADS, _ONE_HEAD)
    scale = q.values.shape[-1] ** -0.5 if scale is None else _as_scale(scale)
    gain, precision = _inverse_of(max_length) if silu else 1.0, checks.as_precision(precision)
    if position_bias is not None and max_length is None:
        raise ValueError(
            "`max_length` is None, but `position_bias` has 2 * max_length - 1 entries; pass an int."
        )
    heads = math.prod(q.values.shape[1:-1])
    biases = (
        attention_inputs.as_bias("position_bias", position_bias, heads, 2 * limit - 1),
        attention_inputs.as_bias("time_bias", time_bias, heads, "buckets"),
    )
    arrays, found = zip(
        attention_inputs.as_times("query_timestamps", query_timestamps, "q", q),
        attention_inputs.as_times("timestamps", timestamps, "k", k),
        attention_inputs.as_targets(num_targets, k),
        strict=True,
    )
    attention_inputs.check_timed(time_bias, arrays[1], arrays[0])
    fault = functools.reduce(operator.or_, found, fault)
    window = 0 if window is None else min(validation.whole_number("window", window, 1), k.capacity)
    context = min(validation.whole_number("context", context, 0), k.capacity + 1)
    if window or context or jax.tree.leaves((biases, arrays)):
        fault |= attention_inputs.check_queries_are_last(q, k)
    rate, seed = attention_inputs.as_dropout(dropout, key)
    mask: Any = "causal" if causal else "none"
    how = Attention(limit, limit, scale, gain / (1 - rate), mask, silu, precision, window, context, rate)
    inputs = AttentionInputs(biases, *arrays)._replace(seed=seed)
    if timestamps is not None and query_timestamps is None:
        times = attention_inputs.next_times(timestamps.values, inputs.num_targets, q, k)
        inputs = inputs._replace(query_times=times)
    return _run(q, k, v, how, fault, truncate if silu else True, implementation, inputs)


def jagged_flash_attention_basic(
    q: Jagged,
    k: Jagged,
    v: Jagged,
    max_length: int,
    *,
    use_mask: bool = False,
    truncate: bool = False,
    precision: Any = None,
    implementation: str | None = None,
) -> Jagged:
    """FBGEMM's `(softmax(q @ k.T) / max_length) @ v`, on values `[capacity, dim]`.

    The scores are not scaled. `use_mask` is not a causal mask: it zeroes the weights of *earlier* keys, after
    the softmax. No row may be longer than `max_length`, unless `truncate` is set. The other arguments are
    those of `jagged_attention`, which new models should use.

    >>> q, v = Jagged.from_lists([[[0.0], [0.0]]]), Jagged.from_lists([[[4.0], [8.0]]])
    >>> jagged_flash_attention_basic(q, q, v, max_length=2, use_mask=True).to_lists()
    [[[3.0], [2.0]]]
    """
    fault = _check(q, k, v, _ONE_HEAD)
    how = _as_in_fbgemm(max_length, as_flag("use_mask", use_mask), precision)
    return _run(q, k, v, how, fault, truncate, implementation)


def multi_head_jagged_flash_attention(
    q: Jagged,
    k: Jagged,
    v: Jagged,
    max_length: int,
    *,
    truncate: bool = False,
    precision: Any = None,
    implementation: str | None = None,
) -> Jagged:
    """`jagged_flash_attention_basic` for each head of values `[capacity, heads, dim]`.

    FBGEMM's arrays have the heads first, so swap their first two axes.
    """
    fault = _check(q, k, v, _HEADS)
    return _run(q, k, v, _as_in_fbgemm(max_length, False, precision), fault, truncate, implementation)


def jagged_dense_flash_attention(
    q: Jagged,
    k: Any,
    v: Jagged,
    bias: Any = None,
    max_length: int | None = None,
    *,
    precision: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """FBGEMM's pooling of each row into `targets` vectors: `softmax(q @ k + bias, axis=0).T @ v`.

    The softmax is over the values of the row, and the scores are not scaled. The keywords are those of
    `jagged_attention`.

    Args:
      q: floats `[capacity, dim]`.
      k: `[rows, dim, targets]`.
      v: packed like `q`, with any dim.
      bias: `[rows, max_length, targets]`, or None.
      max_length: only so many values of a row count. By default all do, and the bias must cover them.

    Returns:
      `[rows, targets, dim of v]`, with zeros for an empty row.

    >>> q, v = Jagged.from_lists([[[0.0], [0.0]]]), Jagged.from_lists([[[4.0], [8.0]]])
    >>> jagged_dense_flash_attention(q, [[[1.0]]], v).tolist()
    [[[6.0]]]
    """
    registry.check_name(implementation)
    fault = checks.check_jagged("q", q, _ONE_HEAD)
    checks.check_jagged("v", v, _ONE_HEAD)
    fault |= checks.check_packed_alike("q", q, "v", v)
    keys, k, values = checks.as_floats(q=q.values, k=checks.as_dense("k", k), v=v.values)
    checks.check_shape("k", k, checks.row_count(q), keys.shape[1], "targets")
    _check_dim(keys)
    (rows, dim, targets), limit = k.shape, checks.as_limit(max_length)
    if bias is not None:
        (bias,) = checks.as_floats(bias=checks.as_dense("bias", bias))
        checks.check_shape("bias", bias, rows, "max_length", targets)
        bias = bias[:, :limit]
        checks.check_shape("bias", bias, rows, "max_length" if max_length is None else limit, targets)
        limit = bias.shape[1]
        if max_length is None:
            hint = f"Widen it, or pass max_length={limit} to leave out later values"
            fault |= checks.check_fits("q", q.offsets, limit, "the width of `bias`", hint)
    # In the usual terms, the columns of `k` are the queries and `q` holds the keys.
    how = Attention(targets, limit, 1.0, 1.0, "none", False, checks.as_precision(precision))
    queries = k.swapaxes(1, 2).reshape(packing.choose_capacity(rows * targets, None), 1, dim)
    offsets = [faults.void(x, fault) for x in (np.arange(rows + 1, dtype=np.int32) * targets, q.offsets)]
    output = attend(how, implementation, queries, keys[:, None], values[:, None], bias, _PLAIN, *offsets)
    return output.reshape(rows, targets, values.shape[1])


def _check(q: Jagged, k: Jagged, v: Jagged, *layouts: str) -> Fault:
    fault = checks.check_jagged("q", q, *layouts) | checks.check_jagged("k", k, *layouts)
    checks.check_jagged("v", v, *layouts)
    checks.check_row_counts(q=checks.row_count(q), k=checks.row_count(k))
    fault |= checks.check_packed_alike("k", k, "v", v)
    _check_dim(q.values)
    checks.check_shape("k.values", k.values, "capacity", *["heads"] * (q.values.ndim - 2), q.values.shape[-1])
    checks.check_shape("v.values", v.values, *k.values.shape[:-1], "dim")
    if q.values.ndim == 3 and (k.values.shape[1] == 0 or q.values.shape[1] % k.values.shape[1]):
        raise ValueError(
            f"`q` has {q.values.shape[1]} heads, which cannot share the {k.values.shape[1]} of `k` equally; "
            "give `k` and `v` a number of heads that divides it."
        )
    return fault


def _check_dim(q: jax.Array) -> None:
    if q.shape[-1] == 0:
        raise ValueError(f"`q.values` has shape {q.shape}; give it a dim of 1 or more.")


def _as_scale(scale: Any) -> float:
    if validation.is_traced(scale):
        raise TypeError(
            "`scale` must be known while tracing, but is traced. Multiply `q` by it, and pass scale=1."
        )
    if isinstance(scale, str) or np.ndim(scale) or not math.isfinite(scale):
        raise ValueError(f"`scale` must be one finite number or None, but got {scale!r}.")
    return float(scale)


def _inverse_of(max_length: int | None) -> float:
    if max_length is None:
        raise ValueError("`max_length` is None, but this form of attention divides by it; pass an int.")
    return 1 / validation.whole_number("max_length", max_length, 1)


def _as_in_fbgemm(max_length: int, use_mask: bool, precision: Any) -> Attention:
    gain, limit = _inverse_of(max_length), checks.as_limit(max_length)
    return Attention(
        limit, limit, 1.0, gain, "upper" if use_mask else "none", False, checks.as_precision(precision)
    )


def _run(
    q: Jagged,
    k: Jagged,
    v: Jagged,
    how: Attention,
    fault: Fault,
    truncate: bool,
    implementation: str | None,
    inputs: AttentionInputs = _PLAIN,
) -> Jagged:
    registry.check_name(implementation)
    if not as_flag("truncate", truncate):
        hint = "Raise it, or pass truncate=True to leave out later values"
        for name, x in {"q": q, "k": k}.items():
            fault |= checks.check_fits(name, x.offsets, how.key_limit, "`max_length`", hint)
    arrays = checks.as_floats(q=q.values, k=k.values, v=v.values)
    queries, keys, values = (x if x.ndim == 3 else x[:, None] for x in arrays)
    if (group_size := queries.shape[1] // keys.shape[1]) != 1:
        keys, values = jnp.repeat(keys, group_size, 1), jnp.repeat(values, group_size, 1)
    offsets = [faults.void(x.offsets, fault) for x in (q, k)]
    output = attend(how, implementation, queries, keys, values, None, inputs, *offsets)
    return layout.packed(output if q.values.ndim == 3 else output[:, 0], q.offsets, fault)
