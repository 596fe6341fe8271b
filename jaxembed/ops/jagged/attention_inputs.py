"""Checks the arguments by which `jagged_attention` serves sequence recommenders."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data import faults, packing, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged
from jaxembed.ops.jagged import checks, layout


def as_targets(num_targets: Any, k: Jagged) -> tuple[jax.Array | None, Fault]:
    if num_targets is None:
        return None, False
    counts = packing.as_array("num_targets", num_targets)
    counts = counts if counts.ndim else layout.namespace(counts).full(checks.row_count(k), counts)
    counts, fault = checks.as_lengths("num_targets", counts)
    checks.check_row_counts(k=checks.row_count(k), num_targets=len(counts))
    problem = (
        "`num_targets` exceeds the length of a row of `k`; the targets are the last values of their row."
    )
    counts, lengths = layout.as_counts(counts, layout.lengths_of(k))
    fault |= faults.found(counts > lengths, problem)
    return jnp.asarray(counts, jnp.int32), fault


def as_bias(name: str, bias: Any, heads: int, size: int | str) -> jax.Array | None:
    """Returns the bias with a first axis of `heads`, or of 1 if they share it."""
    if bias is None:
        return None
    (bias,) = checks.as_floats(**{name: checks.as_dense(name, bias)})
    checks.check_shape(name, bias, *[heads] * (bias.ndim > 1), size)
    if not bias.size:
        raise ValueError(f"`{name}` has shape {bias.shape}; give it one entry or more.")
    return jnp.atleast_2d(bias)


def as_times(name: str, times: Any, like_name: str, like: Jagged) -> tuple[jax.Array | None, Fault]:
    if times is None:
        return None, False
    checks.check_jagged(name, times, "[capacity]")
    if times.values.dtype not in (np.int32, np.uint32):
        raise TypeError(
            f"`{name}` has dtype {times.values.dtype}, but must hold seconds as int32 or uint32; cast it. "
            "Floats would round a Unix time by a minute."
        )
    return times.values, checks.check_packed_alike(like_name, like, name, times)


def check_timed(time_bias: Any, key_times: Any, query_times: Any) -> None:
    if (time_bias is None) != (key_times is None) or (query_times is not None and key_times is None):
        raise ValueError(
            "`time_bias` and `timestamps` go together, and `query_timestamps` needs both; pass both."
        )
    if query_times is not None and query_times.dtype != key_times.dtype:
        raise TypeError(
            f"`query_timestamps` has dtype {query_times.dtype}, but `timestamps` has {key_times.dtype}; cast "
            "one of them."
        )


def next_times(times: jax.Array, targets: jax.Array | None, q: Jagged, k: Jagged) -> jax.Array:
    """Returns for each query the time of the history's next event, or its own if there is none."""
    row = layout.locate(q.offsets, q.capacity).row
    end = layout.take(k.offsets[1:], row)
    own = jnp.arange(q.capacity, dtype=jnp.int32) + end - layout.take(q.offsets[1:], row)
    history_end = end if targets is None else end - layout.take(targets, row)
    return layout.take(times, jnp.where(own + 1 < history_end, own + 1, own))


def as_dropout(dropout: Any, key: Any) -> tuple[float, jax.Array | None]:
    """Returns the rate, and two uint32 to draw from if it is not 0."""
    if not isinstance(dropout, numbers.Real) or not 0 <= float(dropout) < 1:
        raise ValueError(f"`dropout` must be a Python number from 0 to below 1, but got {dropout!r:.80}.")
    if not dropout:
        return 0.0, None
    if key is None:
        raise ValueError(f"`dropout` is {dropout}, but `key` is None; pass a new random key in each step.")
    return float(dropout), jax.random.bits(validation.check_key(key), (2,), jnp.uint32)


def check_queries_are_last(q: Jagged, k: Jagged) -> Fault:
    """Masks and biases give each query the place of a key, so a row cannot have more queries."""
    if q.offsets is k.offsets:
        return False
    queries, keys = layout.as_counts(layout.lengths_of(q), layout.lengths_of(k))
    return faults.found(
        queries > keys,
        "A row of `q` is longer than that of `k`. With targets, a window, a context or a bias, the queries "
        "are those of the last keys, so append their keys and values to `k` and `v`.",
    )
