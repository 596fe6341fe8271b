"""Sending each id to the shard that holds its row."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxembed.backends import registry
from jaxembed.backends.dispatch import op
from jaxembed.data import faults, packing, validation
from jaxembed.ops.inputs import feature_edges
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.segments import sort_with_order
from jaxembed.ops.sparse.lengths import from_lengths
from jaxembed.ops.sparse.routing import Routing, as_routing


class Bucketized(NamedTuple):
    """All but `lengths` have the capacity of the given ids, and zeros for padding."""

    lengths: jax.Array  # flat, ordered by bucket, feature, sample
    indices: jax.Array  # in that order, and within a bag in the given one
    weights: jax.Array | None
    positions: jax.Array | None  # for each new id, how far along its given bag it was
    unbucketize_permute: jax.Array | None  # for each given id, its position in `indices`
    buckets: jax.Array | None  # for each given id


def block_bucketize_sparse_features(
    lengths: Any,
    indices: Any,
    block_sizes: Any,
    num_buckets: int,
    weights: Any = None,
    *,
    batch_sizes: Any = None,
    total_num_blocks: Any = None,
    boundaries: Any = None,
    keep_ids: Any = False,
    wrap_ids: bool = False,
    return_positions: bool = False,
    return_permute: bool = False,
    return_buckets: bool = False,
    implementation: str | None = None,
) -> Bucketized:
    """Splits every bag among `num_buckets` shards of its table's rows, and renumbers the ids within each.

    A table is `n` blocks of `s` rows, and each bucket holds `k = n // num_buckets` blocks in a row. An id
    below `s * n` goes to bucket `id // (s * k)`, as `id % (s * k)`. If `s` is 0, every id goes to
    bucket `id % n // k`, as `id // n`. Padding, which is -1, stays -1. An id that no shard holds is an error;
    under `jit` it becomes the most negative integer, for which a lookup gives NaN.

    Args:
      lengths: of every feature's bags in turn, flat or as `[features, batch]`.
      indices: the ids, and then any padding.
      block_sizes: `s`, for each feature.
      num_buckets: how many shards there are.
      weights: one for each id, of any shape. The result is differentiable in them.
      batch_sizes: how many bags each feature has, if not equally many. Bags after those must be empty.
      total_num_blocks: `n`, for each feature: a multiple of `num_buckets`, which is the default.
      boundaries: `[features, num_buckets + 1]` rising ids, for uneven shards. An id goes to the interval that
        holds it, less that interval's start.
        Where `s` is 0, it is `id % n * last boundary // n` that chooses the bucket, and the
        new id is `id // n`.
      keep_ids: leaves the ids as they are. One flag for all features, or one for each.
      wrap_ids: deals out ids that no shard holds as FBGEMM does, though they may then name real rows: as if
        `s` were 0, or with `boundaries`, to bucket `id % num_buckets` as `id // num_buckets`. Negative ids,
        -1 too, are then read as unsigned.
      return_positions: fills in `positions`.
      return_permute: fills in `unbucketize_permute`.
      return_buckets: fills in `buckets`.
      implementation: "xla" or "triton"; None picks the fastest that can run.

    Returns:
      A named tuple of `lengths`, `indices`, `weights`, `positions`, `unbucketize_permute` and `buckets`,
      with None for those not asked for. If `rows` has an embedding for each new id,
      `rows[unbucketize_permute]` has them in the order of the given ids.

    >>> result = block_bucketize_sparse_features([3, 1], [7, 1, 5, 2], [5], 2, return_permute=True)
    >>> result.lengths.tolist(), result.indices.tolist(), result.unbucketize_permute.tolist()
    ([1, 1, 2, 0], [1, 2, 2, 0], [2, 0, 3, 1])
    """
    registry.check_name(implementation)
    lengths = packing.as_array("lengths", lengths)
    flat = layout.namespace(lengths).asarray(lengths).ravel() if lengths.ndim == 2 else lengths
    x, fault = from_lengths("indices", indices, *checks.as_lengths("lengths", flat), implementation)
    packing.check_index_vector("indices", x.values)
    ids = x.values if x.values.dtype.itemsize >= 4 else x.values.astype(jnp.int32)
    count, bags = validation.whole_number("num_buckets", num_buckets, 1), len(flat)
    if count * max(bags, 1) > packing.MAX_VALUES:
        raise ValueError(
            f"`num_buckets` is {count:,}, which for {bags:,} bags makes more than {packing.MAX_VALUES:,} "
            "lengths; use fewer buckets or smaller batches."
        )
    routing, wrong = as_routing(ids.dtype, count, block_sizes, total_num_blocks, boundaries, keep_ids)
    features = len(routing.block_sizes)
    if (batch_sizes is None and bags % features) or (lengths.ndim == 2 and len(lengths) != features):
        raise ValueError(
            f"`lengths` has shape {lengths.shape}, but `block_sizes` has {features} features. Give each "
            "feature equally many bags, or pass flat lengths and `batch_sizes`."
        )
    edges, wrong_sizes = feature_edges(features, bags, batch_sizes)
    fault |= wrong | wrong_sizes
    if not validation.is_traced(x.offsets, edges) and x.offsets[int(edges[-1])] != x.offsets[-1]:
        raise ValueError(
            f"`batch_sizes` add up to {edges[-1]}, but later bags have ids too; give every bag a feature."
        )
    if batch_sizes is not None:
        later = jnp.asarray(x.offsets)[edges[-1]] != x.offsets[-1]
        fault |= faults.found(later, "Bags after those of `batch_sizes` have ids; give every bag a feature.")
    flags = {"positions": return_positions, "permute": return_permute, "buckets": return_buckets}
    wanted = tuple(validation.as_flag(f"return_{name}", flag) for name, flag in flags.items())
    weights = None if weights is None else faults.guard(checks.as_weights(weights, len(ids)), fault)
    wrap = validation.as_flag("wrap_ids", wrap_ids)
    if not wrap and faults.can_raise(ids, x.offsets, edges, *routing):
        _check_held(ids, jnp.asarray(x.offsets)[edges], routing, count)
    result = _bucketize(ids, x.offsets, edges, routing, weights, count, wrap, wanted, implementation)
    # A fault is marked in the lengths but not in the ids. That saves a pass, and no op reads the ids alone.
    spoiled = jax.tree.map(lambda x: faults.spoil(x, fault), result[2:])
    return Bucketized(faults.spoil_lengths(result.lengths, len(ids), fault), result.indices, *spoiled)


def _check_held(ids: jax.Array, starts: jax.Array, routing: Routing, count: int) -> None:
    outside = routing.buckets(ids, starts, count, False, "xla")[1] == faults.marker(ids.dtype)
    hint = "Correct the ids or the shards' sizes, or pass wrap_ids=True to deal them out as FBGEMM does"
    if not validation.is_traced(outside, ids) and outside.any():
        raise ValueError(
            f"`indices[{outside.argmax()}]` is {ids[outside.argmax()]}, which no shard holds. {hint}."
        )
    faults.found(outside, f"`indices` has an id that no shard holds. {hint}.")


@jax.jit(static_argnums=(5, 6, 7, 8))
def _bucketize(
    ids: jax.Array,
    offsets: jax.Array,
    edges: jax.Array,
    routing: Routing,
    weights: jax.Array | None,
    count: int,
    wrap: bool,
    wanted: tuple[bool, bool, bool],
    implementation: str | None,
) -> Bucketized:
    with_positions, with_permute, with_buckets = wanted
    offsets = jnp.minimum(offsets, len(ids))
    buckets, ids = routing.buckets(ids, offsets[edges].at[-1].set(offsets[-1]), count, wrap, implementation)
    live = jnp.arange(len(ids), dtype=jnp.int32) < offsets[-1]
    if layout.is_empty(offsets, len(ids)):
        lengths = jnp.zeros(count * (len(offsets) - 1), jnp.int32)
        order = destinations = jnp.zeros(len(ids), jnp.int32)
    else:
        lengths, ids, order, destinations = partition(
            ids,
            buckets,
            offsets,
            count=count,
            with_order=with_positions or weights is not None,
            with_places=with_permute,
            implementation=implementation,
        )
    return Bucketized(
        lengths,
        ids,
        None if weights is None else layout.take(weights, order, live),
        layout.take(layout.locate(offsets, len(ids)).along, order, live) if with_positions else None,
        layout.where(live, destinations) if with_permute else None,
        layout.where(live, buckets[: len(ids)].astype(jnp.int32)) if with_buckets else None,
    )


@op("partition")
def partition(
    ids: jax.Array, buckets: jax.Array, offsets: jax.Array, *, count: int, with_order: bool, with_places: bool
) -> tuple[jax.Array, jax.Array, jax.Array | None, jax.Array | None]:
    """Sorts ids stably by bucket. Padding has the bucket `count`, and `offsets` rise from 0 within the ids.

    `buckets` has the type that `partitions.bucket_buffer` gives.

    Returns:
      The length of each bag in each bucket, the sorted ids, where each came from, and where each went.
    """
    buckets = buckets[: len(ids)]
    bags, order = len(offsets) - 1, sort_with_order(buckets)[1]
    bag = layout.locate(offsets, len(ids)).row
    lengths = jnp.zeros((count, bags), jnp.int32).at[buckets.astype(jnp.int32), bag].add(1, mode="drop")
    position = jnp.arange(len(ids), dtype=jnp.int32)
    destinations = position.at[order].set(position) if with_places else None
    return lengths.ravel(), ids[order], order if with_order else None, destinations
