"""Computes each id's bucket and its new id within that bucket, for shards of equal size."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends.partitions import PARTITION_CHUNK, bucket_buffer
from jaxembed.data import faults
from jaxembed.triton.launch import launch
from jaxembed.triton.search import PROBES, rows_of_block, top_stride


@triton.jit
def _route(
    given: tl.tensor,
    feature: tl.tensor,
    block_sizes: tl.tensor,
    total_num_blocks: tl.tensor,
    keep_ids: tl.tensor,
    COUNT: tl.constexpr,
    MARKER: tl.constexpr,
) -> tl.tuple:
    size = tl.load(block_sizes + feature)
    ids = given.to(size.dtype)
    per_bucket = tl.full((), 1, size.dtype)
    if total_num_blocks is not None:
        per_bucket = tl.maximum(tl.load(total_num_blocks + feature) // COUNT, 1).to(size.dtype)
    blocks = per_bucket * COUNT
    block = ids // tl.maximum(size, 1).to(size.dtype)
    inside = block < tl.where(size > 0, blocks, 0)
    bucket = tl.where(inside, block, ids % blocks) // per_bucket
    new = tl.where(inside, ids - bucket * per_bucket * size, ids // blocks).to(given.dtype)
    if MARKER is not None:
        new = tl.where(inside | (size == 0), new, tl.full((), MARKER, given.dtype))
        if MARKER < 0:
            new = tl.where(given < 0, tl.where(given == -1, given, tl.full((), MARKER, given.dtype)), new)
    return bucket.to(tl.int32), tl.where(tl.load(keep_ids + feature) != 0, given, new)


@triton.jit
def route_ids(
    ids: tl.tensor,
    starts: tl.tensor,
    block_sizes: tl.tensor,
    total_num_blocks: tl.tensor,
    keep_ids: tl.tensor,
    features: int,
    first_stride: int,
    capacity: int,
    buckets: tl.tensor,
    renamed: tl.tensor,
    COUNT: tl.constexpr,
    MARKER: tl.constexpr,
    BLOCK: tl.constexpr,
    PROBES: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK
    position, stop = first + tl.arange(0, BLOCK), tl.minimum(tl.load(starts + features), capacity)
    feature, low, high = rows_of_block(starts, first, position, features, first_stride, BLOCK, PROBES)
    # Nearly always one feature has the whole block, so that it needs one divisor and no mask.
    if (low == high) & (first + BLOCK <= stop):
        bucket, new = _route(
            tl.load(ids + position), low, block_sizes, total_num_blocks, keep_ids, COUNT, MARKER
        )
        tl.store(buckets + position, bucket.to(buckets.dtype.element_ty))
        tl.store(renamed + position, new)
    else:
        live = position < stop
        given = tl.load(ids + position, live, 0)
        bucket, new = _route(given, feature, block_sizes, total_num_blocks, keep_ids, COUNT, MARKER)
        tl.store(buckets + position, tl.where(live, bucket, COUNT).to(buckets.dtype.element_ty))
        tl.store(renamed + position, tl.where(live, new, 0), position < capacity)


def route_evenly(
    ids: jax.Array,
    starts: jax.Array,
    block_sizes: jax.Array,
    total_num_blocks: jax.Array | None,
    keep_ids: jax.Array,
    *,
    count: int,
    wrap: bool,
) -> tuple[jax.Array, jax.Array]:
    keys, renamed = launch(
        route_ids,
        triton.cdiv(len(ids), PARTITION_CHUNK),
        reads={
            "ids": ids,
            "starts": starts,
            "block_sizes": block_sizes,
            "total_num_blocks": total_num_blocks,
            "keep_ids": keep_ids.astype(jnp.int32),
            "features": len(block_sizes),
            "first_stride": top_stride(len(block_sizes)),
            "capacity": len(ids),
        },
        writes={
            "buckets": bucket_buffer(len(ids), count),
            "renamed": jax.ShapeDtypeStruct(ids.shape, ids.dtype),
        },
        warps=1,
        COUNT=count,
        MARKER=None if wrap else int(faults.marker(ids.dtype)),
        BLOCK=PARTITION_CHUNK,
        PROBES=PROBES,
    )
    return keys, renamed
