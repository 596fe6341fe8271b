"""A stable counting sort by bucket, with no atomics.

One kernel counts the buckets of each chunk of ids. A running sum of the counts, bucket by bucket, says where
each chunk's share of each bucket goes, and a second kernel puts it there. A third finds where the bags begin.
Counts within a chunk take 10 bits, so one int32 sum serves three buckets.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.triton.launch import launch

_BITS = tl.constexpr(10)
_FULL = tl.constexpr(2**_BITS.value - 1)
_CHUNK = tl.constexpr(2 ** (_BITS.value - 1))
_FIELDS = tl.constexpr(3)
_MOST_BUCKETS = 1024  # the work on a chunk, and the number of counts, grow with the buckets


@triton.jit
def _read_chunk(buckets: tl.tensor, capacity: int) -> tl.tuple:
    """The positions of this program's chunk, their buckets, and which sum counts each at which bit."""
    position = tl.program_id(0) * _CHUNK + tl.arange(0, _CHUNK)
    bucket = tl.load(buckets + position, position < capacity, 0).to(tl.int32)
    return position, bucket, tl.where(position < capacity, bucket // _FIELDS, -1), bucket % _FIELDS * _BITS


@triton.jit
def _slot(bucket: tl.tensor, chunk: tl.tensor, chunks: int) -> tl.tensor:
    return bucket.to(tl.int64) * chunks + chunk


@triton.jit
def count_buckets(
    buckets: tl.tensor, capacity: int, chunks: int, counts: tl.tensor, BUCKETS: tl.constexpr
) -> None:
    _, _, group, shift = _read_chunk(buckets, capacity)
    field = tl.arange(0, 4)
    for turn in range((BUCKETS + _FIELDS - 1) // _FIELDS):
        total = tl.sum(tl.where(group == turn, 1 << shift, 0))
        bucket = turn * _FIELDS + field
        exists = (field < _FIELDS) & (bucket < BUCKETS)
        tl.store(counts + _slot(bucket, tl.program_id(0), chunks), (total >> field * _BITS) & _FULL, exists)


@triton.jit
def move_to_buckets(
    ids: tl.tensor,
    buckets: tl.tensor,
    starts: tl.tensor,
    capacity: int,
    chunks: int,
    moved: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    BUCKETS: tl.constexpr,
) -> None:
    position, bucket, group, shift = _read_chunk(buckets, capacity)
    exists = position < capacity
    given = tl.load(ids + position, exists)
    place = tl.load(starts + _slot(bucket, tl.program_id(0), chunks))
    seen = tl.zeros_like(position)
    for turn in range((BUCKETS + _FIELDS - 1) // _FIELDS):
        seen = tl.where(group == turn, tl.cumsum(tl.where(group == turn, 1 << shift, 0), 0), seen)
    place += ((seen >> shift) & _FULL) - 1
    tl.store(moved + place, given, exists)
    tl.store(order + place, position, exists)
    if places is not None:
        tl.store(places + position, place, exists)


@triton.jit
def find_bags(
    order: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    bags: int,
    chunks: int,
    size: int,
    edges: tl.tensor,
) -> None:
    # In each bucket, a bag begins at the first id that came from its offset or later: in that offset's chunk.
    at = tl.program_id(0) * _CHUNK + tl.arange(0, _CHUNK)
    edge = tl.minimum(at, size - 1)
    offset = tl.load(offsets + edge % bags)
    share = starts + _slot(edge // bags, tl.minimum(offset // _CHUNK, chunks - 1), chunks)
    low, high = tl.load(share), tl.load(share + 1)
    for done in tl.static_range(_BITS):
        probe = low + (_CHUNK >> done)
        low = tl.where(tl.load(order + probe - 1, probe <= high, 2**31 - 1) < offset, probe, low)
    tl.store(edges + at, low, at < size)


def partition(
    ids: jax.Array, buckets: jax.Array, offsets: jax.Array, *, count: int, with_places: bool
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
    if count > _MOST_BUCKETS:
        raise NotImplementedError(f"the Triton kernels take up to {_MOST_BUCKETS} buckets, but got {count}.")
    capacity, bags, chunks = len(ids), len(offsets) - 1, triton.cdiv(len(ids), _CHUNK.value)

    def integers(size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((size,), jnp.int32)

    reads = {"buckets": buckets, "capacity": capacity, "chunks": chunks}
    writes: dict[str, jax.ShapeDtypeStruct | None] = {"counts": integers((count + 1) * chunks)}
    (counts,) = launch(count_buckets, chunks, reads=reads, writes=writes, warps=1, BUCKETS=count + 1)
    starts = jnp.cumulative_sum(counts, include_initial=True)

    reads |= {"ids": ids, "starts": starts}
    writes = {"moved": jax.ShapeDtypeStruct(ids.shape, ids.dtype), "order": integers(capacity)}
    writes["places"] = integers(capacity) if with_places else None
    moved, order, places = launch(
        move_to_buckets, chunks, reads=reads, writes=writes, warps=1, BUCKETS=count + 1
    )

    size = count * bags + 1
    reads = {
        "order": order,
        "offsets": offsets,
        "starts": starts,
        "bags": bags,
        "chunks": chunks,
        "size": size,
    }
    grid = triton.cdiv(size, _CHUNK.value)
    (edges,) = launch(find_bags, grid, reads=reads, writes={"edges": integers(size)}, warps=4)
    return jnp.diff(edges), moved, order, places
