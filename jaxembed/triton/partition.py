"""A stable counting sort by bucket, with no atomics.

1. `count_buckets` counts the ids of each bucket in each chunk. It also saves *marks*, which are the counts so
   far at every `STRETCH` ids.
2. A prefix sum of the counts, bucket by bucket, says where each chunk's ids of each bucket start, and
   `move_to_buckets` moves them there.
3. `measure_bags` computes the length of each bag in each bucket from the marks.

A count within a chunk needs only 10 bits, so one int32 *packed sum* counts three buckets at once.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends.partitions import PARTITION_CHUNK
from jaxembed.backends.registry import UnsupportedCase
from jaxembed.triton.jagged.offsets import running_totals
from jaxembed.triton.lanes import within
from jaxembed.triton.launch import launch

_CHUNK = tl.constexpr(PARTITION_CHUNK)
_BITS = tl.constexpr(PARTITION_CHUNK.bit_length())
_FULL = tl.constexpr(2**_BITS.value - 1)
_FIELDS = tl.constexpr(3)
_EDGES = 256  # the bag boundaries that one program of `measure_bags` handles
_MOST_BUCKETS = 1024  # the work on a chunk, and the number of counts, grow with the buckets


@triton.jit
def _read(buckets: tl.tensor, position: tl.tensor, capacity: int) -> tl.tuple:
    """Returns each position's bucket, the packed sum that counts it, and its bit offset in that sum."""
    bucket = tl.load(buckets + position).to(tl.int32)
    return bucket, tl.where(position < capacity, bucket // _FIELDS, -1), bucket % _FIELDS * _BITS


@triton.jit
def _flat_index(bucket: tl.tensor, chunk: tl.tensor, chunks: int) -> tl.tensor:
    return tl.cast(bucket, tl.int64) * chunks + chunk


@triton.jit
def count_buckets(
    buckets: tl.tensor,
    capacity: int,
    chunks: int,
    counts: tl.tensor,
    marks: tl.tensor,
    BUCKETS: tl.constexpr,
    STRETCH: tl.constexpr,
) -> None:
    """Counts the buckets of one chunk. `marks` gets each packed sum as it stands before each stretch."""
    MARKS: tl.constexpr = _CHUNK // STRETCH
    stretch, field = tl.program_id(0) * MARKS + tl.arange(0, MARKS), tl.arange(0, 4)
    _, group, shift = _read(buckets, stretch[:, None] * STRETCH + tl.arange(0, STRETCH)[None, :], capacity)
    for turn in range((BUCKETS + _FIELDS - 1) // _FIELDS):
        sums = tl.sum(tl.where(group == turn, 1 << shift, 0), 1)
        tl.store(marks + _flat_index(turn, stretch, chunks * MARKS), tl.cumsum(sums, 0) - sums)
        bucket = turn * _FIELDS + field
        exists = (field < _FIELDS) & (bucket < BUCKETS)
        count = (tl.sum(sums) >> field * _BITS) & _FULL
        tl.store(counts + _flat_index(bucket, tl.program_id(0), chunks), count, exists)


@triton.jit
def move_to_buckets(
    ids: tl.tensor,
    buckets: tl.tensor,
    starts: tl.tensor,
    capacity: int,
    chunks: int,
    moved: tl.tensor,
    order: tl.tensor,
    destinations: tl.tensor,
    BUCKETS: tl.constexpr,
) -> None:
    position = tl.program_id(0) * _CHUNK + tl.arange(0, _CHUNK)
    bucket, group, shift = _read(buckets, position, capacity)
    exists = position < capacity
    given = tl.load(ids + position, exists)
    destination = tl.load(starts + _flat_index(bucket, tl.program_id(0), chunks))
    seen = tl.zeros_like(position)
    for turn in range((BUCKETS + _FIELDS - 1) // _FIELDS):
        seen = tl.where(group == turn, tl.cumsum(tl.where(group == turn, 1 << shift, 0), 0), seen)
    destination += ((seen >> shift) & _FULL) - 1
    tl.store(moved + destination, given, exists)
    if order is not None:
        tl.store(order + destination, position, exists)
    if destinations is not None:
        tl.store(destinations + position, destination, exists)


@triton.jit
def _count_before(
    buckets: tl.tensor, marks: tl.tensor, offset: tl.tensor, chunks: int, STRETCH: tl.constexpr
) -> tl.tuple:
    """Returns each offset's chunk, and this program's packed sum over that chunk's ids before the offset."""
    MARKS: tl.constexpr = _CHUNK // STRETCH
    stretch = tl.minimum(offset // STRETCH, chunks * MARKS - 1)
    # Whole stretches are read, which lets the loads be wide.
    position = stretch[:, None] * STRETCH + tl.arange(0, STRETCH)[None, :]
    bucket = tl.load(buckets + position).to(tl.int32) - tl.program_id(1) * _FIELDS
    counted = (position < offset[:, None]) & within(bucket, _FIELDS)
    rest = tl.sum(tl.where(counted, 1 << tl.where(counted, bucket, 0) * _BITS, 0), 1)
    return stretch // MARKS, tl.load(marks + _flat_index(tl.program_id(1), stretch, chunks * MARKS)) + rest


@triton.jit
def measure_bags(
    buckets: tl.tensor,
    marks: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    bags: int,
    chunks: int,
    lengths: tl.tensor,
    BUCKETS: tl.constexpr,
    STRETCH: tl.constexpr,
    EDGES: tl.constexpr,
) -> None:
    lane = tl.arange(0, EDGES)
    bag = tl.program_id(0) * (EDGES - 1) + lane
    chunk, before = _count_before(buckets, marks, tl.load(offsets + bag, bag <= bags, 0), chunks, STRETCH)
    for field in tl.static_range(_FIELDS):
        bucket = tl.program_id(1) * _FIELDS + field
        if bucket < BUCKETS:
            start = tl.load(starts + _flat_index(bucket, chunk, chunks)) + ((before >> field * _BITS) & _FULL)
            stop = tl.gather(start, tl.minimum(lane + 1, EDGES - 1), 0)
            tl.store(
                lengths + _flat_index(bucket, bag, bags), stop - start, (bag < bags) & (lane < EDGES - 1)
            )


def partition(
    ids: jax.Array, buckets: jax.Array, offsets: jax.Array, *, count: int, with_order: bool, with_places: bool
) -> tuple[jax.Array, jax.Array, jax.Array | None, jax.Array | None]:
    if count > _MOST_BUCKETS:
        raise UnsupportedCase(f"the Triton kernels take up to {_MOST_BUCKETS} buckets, but got {count}.")
    capacity, bags, chunks = len(ids), len(offsets) - 1, triton.cdiv(len(ids), _CHUNK.value)
    stretch = 16 if count <= 64 else 64  # so that the marks take at most 22 bytes for each id

    def integers(size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((size,), jnp.int32)

    reads = {"buckets": buckets, "capacity": capacity, "chunks": chunks}
    writes: dict[str, jax.ShapeDtypeStruct | None] = {
        "counts": integers((count + 1) * chunks),
        "marks": integers(triton.cdiv(count + 1, _FIELDS.value) * len(buckets) // stretch),
    }
    counts, marks = launch(
        count_buckets, chunks, reads=reads, writes=writes, warps=1, BUCKETS=count + 1, STRETCH=stretch
    )
    starts = running_totals(counts, most=2**31 - 1)

    reads |= {"ids": ids, "starts": starts}
    writes = {
        "moved": jax.ShapeDtypeStruct(ids.shape, ids.dtype),
        "order": integers(capacity) if with_order else None,
        "destinations": integers(capacity) if with_places else None,
    }
    moved, order, destinations = launch(
        move_to_buckets, chunks, reads=reads, writes=writes, warps=2, BUCKETS=count + 1
    )

    (lengths,) = launch(
        measure_bags,
        (triton.cdiv(bags, _EDGES - 1), triton.cdiv(count, _FIELDS.value)),
        reads={
            "buckets": buckets,
            "marks": marks,
            "offsets": offsets,
            "starts": starts,
            "bags": bags,
            "chunks": chunks,
        },
        writes={"lengths": integers(count * bags)},
        warps=4,
        BUCKETS=count,
        STRETCH=stretch,
        EDGES=_EDGES,
    )
    return lengths, moved, order, destinations
