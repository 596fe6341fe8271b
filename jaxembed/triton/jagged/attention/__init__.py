"""Flash attention: scores are made a tile at a time, and made again for the gradients.

The backward pass is two kernels, one that owns queries and one that owns keys, so that each gradient has one
writer. Those of the biases by position and by time belong to all programs, and are `exact_sums`.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.descriptors import Attention, AttentionInputs
from jaxembed.backends.registry import UnsupportedCase
from jaxembed.data import faults
from jaxembed.triton import exact_sums
from jaxembed.triton.jagged.attention.backward import attend_to_keys, attend_to_queries
from jaxembed.triton.jagged.attention.forward import attend_forward
from jaxembed.triton.jagged.attention.settings import BUCKETS, MARGIN, Constants, Settings
from jaxembed.triton.jagged.attention.tuning import MAX_HEAD_DIM, MAX_HEADS, tile_for
from jaxembed.triton.jagged.products import arithmetic
from jaxembed.triton.jagged.tiles import tiling
from jaxembed.triton.jagged.tuning import side
from jaxembed.triton.launch import launch

_KERNELS = attend_forward, attend_to_queries, attend_to_keys


def _tables(by_position: jax.Array | None, by_time: jax.Array | None) -> tuple[Any, Any]:
    """Returns the biases in float32, with their outer entries repeated as far as a kernel may read."""
    if by_position is not None:
        by_position = jnp.pad(by_position.astype(jnp.float32), ((0, 0), (MARGIN.value,) * 2), "edge")
    if by_time is not None:
        by_time = by_time[:, : BUCKETS.value].astype(jnp.float32)
        by_time = jnp.pad(by_time, ((0, 0), (0, BUCKETS.value - by_time.shape[1])), "edge")
    return by_position, by_time


def _signed(times: jax.Array | None) -> jax.Array | None:
    """Returns int32 with the same differences, and then room for a tile."""
    if times is None:
        return None
    if times.dtype == jnp.uint32:
        times = lax.bitcast_convert_type(times ^ np.uint32(2**31), jnp.int32)
    return jnp.pad(times, (0, MARGIN.value))


def _spans(times: jax.Array, width: int) -> jax.Array:
    """Returns the least of the `width` times from each one on, beside the complement of the greatest."""
    return lax.reduce_window(
        jnp.stack([times, ~times], 1), np.int32(2**31 - 1), lax.min, (width, 1), (1, 1), "VALID"
    )


def _prepare(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: Any, inputs: AttentionInputs, how: Attention
) -> tuple[Settings, dict[str, Any]]:
    """Returns the settings and the operands that all three kernels share."""
    (_, heads, dim), v_dim, (by_position, by_time) = q.shape, v.shape[2], _tables(*inputs.biases)
    if max(dim, v_dim) > MAX_HEAD_DIM or heads > MAX_HEADS:
        raise UnsupportedCase(
            f"the Triton attention takes up to {MAX_HEADS} heads of dim up to {MAX_HEAD_DIM}, "
            f"but got {heads} of dim {max(dim, v_dim)}."
        )
    settings = Settings(
        **{name: x for name, x in how._asdict().items() if name != "precision"},
        arithmetic=arithmetic(q.dtype, how.precision),
        heads=heads,
        dim=dim,
        v_dim=v_dim,
        is_biased=bool(jax.tree.leaves((bias, inputs.biases))),
        has_targets=inputs.num_targets is not None,
        position_heads=0 if by_position is None else len(by_position),
        position_size=0 if by_position is None else by_position.shape[1],
        time_heads=0 if by_time is None else len(by_time),
        owns_keys=False,
        depth=side(dim),
        v_depth=side(v_dim),
    )
    scaled = jax.tree.map(lambda x: x * settings.to_score, (by_position, by_time))
    times = map(_signed, (inputs.query_times, inputs.key_times))
    # jax-triton takes no None within a tuple.
    arrays = tuple(() if x is None else x for x in (*scaled, *times, inputs.seed, inputs.num_targets))
    return settings, {"q": q, "k": k, "v": v, "bias": bias, "inputs": arrays}


def _run(
    kernel: Any,
    settings: Settings,
    mine: tuple[jax.Array, int],
    theirs: tuple[jax.Array, int],
    reads: dict[str, Any],
    writes: dict[str, Any],
) -> list[Any]:
    """Runs programs over the tiles of `mine`, each of which loops over the same row of `theirs`.

    One of the two is the queries and the other the keys. Each is given as its offsets and its capacity.
    """
    means = [capacity / (len(offsets) - 1) for offsets, capacity in (mine, theirs)]
    tile, owns_keys = tile_for(_KERNELS.index(kernel), means[0], means[1], settings), kernel is attend_to_keys
    is_shared = max(settings.position_heads, settings.time_heads) == 1
    together = math.gcd(settings.heads, tile.together) if is_shared else 1
    settings = dataclasses.replace(
        settings,
        owns_keys=owns_keys,
        rows=tile.num_rows,
        width=tile.width,
        together=together,
        loop_stages=tile.stages if settings.time_heads else None,
    )
    if kernel is attend_to_queries:
        reads = reads | {"key_spans": _spans(reads["inputs"][3], tile.width) if settings.time_heads else None}
    tiles, rows = tiling(*mine, tile.num_rows, settings.key_limit if owns_keys else settings.query_limit)
    return launch(
        kernel,
        (tiles, settings.heads // together),
        reads={**reads, **rows, "other_offsets": theirs[0], "other_capacity": theirs[1]},
        writes=writes,
        warps=tile.warps,
        stages=tile.stages,
        registers=tile.registers,
        HOW=Constants(settings),
    )


def _like(x: jax.Array | None) -> jax.ShapeDtypeStruct | None:
    return None if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype)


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
) -> tuple[Any, ...]:
    settings, reads = _prepare(q, k, v, bias, inputs, how)
    each = None if how.silu else jax.ShapeDtypeStruct(q.shape[:2], jnp.float32)
    output = jax.ShapeDtypeStruct((*q.shape[:2], v.shape[2]), q.dtype)
    writes = {"output": output, "log_totals": each, "peaks": each if settings.is_biased else None}
    return tuple(_run(attend_forward, settings, (q_offsets, len(q)), (k_offsets, len(k)), reads, writes))


def attention_gradient(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array | None,
    inputs: AttentionInputs,
    q_offsets: jax.Array,
    k_offsets: jax.Array,
    output: jax.Array,
    log_totals: jax.Array | None,
    peaks: jax.Array | None,
    cotangent: jax.Array,
    *,
    how: Attention,
) -> tuple[Any, ...]:
    settings, reads = _prepare(q, k, v, bias, inputs, how)
    reads |= {"log_totals": log_totals, "peaks": peaks, "cotangent": cotangent}
    queries, keys = (q_offsets, len(q)), (k_offsets, len(k))
    tables, to_biases = jax.vjp(_tables, *inputs.biases)
    sums = jax.tree.map(lambda x: exact_sums.zeros(x.size), tables)
    writes = {"for_position": sums[0], "for_time": sums[1], "for_q": _like(q), "means": _like(log_totals)}
    own = {"output": None if how.silu else output}
    *sums, for_q, means = _run(attend_to_queries, settings, queries, keys, reads | own, writes)
    for_bias = None if bias is None else faults.blank(bias.shape, bias.dtype, q_offsets)
    writes = {"for_bias": for_bias, "for_k": _like(k), "for_v": _like(v)}
    for_bias, for_k, for_v = _run(attend_to_keys, settings, keys, queries, reads | {"means": means}, writes)

    def total(sums: jax.Array, table: jax.Array) -> jax.Array:
        gradient = exact_sums.rounded(sums).reshape(table.shape) * settings.to_gradient
        return gradient + faults.blank(table.shape, table.dtype, q_offsets)

    return for_q, for_k, for_v, for_bias, to_biases(jax.tree.map(total, tuple(sums), tables))
