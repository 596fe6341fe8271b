"""Divides the sorted entries of some ranges of rows into chunks, and tells each program its range."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from jaxembed.backends.optimizer_ir import RowRange
from jaxembed.triton.launch import launch
from jaxembed.triton.search import PROBES, top_stride
from jaxembed.triton.tuning import power_of_two

# The work partition has a row for each range. The first five columns are the fields of `RowRange`.
STACK, FIRST_ROW, FIRST_KEY, ROWS, DIM_UNITS, FIRST_ENTRY, ENTRIES, FIRST_CHUNK, LENGTH, FIELDS = map(
    tl.constexpr, range(10)
)


@triton.jit
def _count_below(
    keys: tl.tensor,
    target: tl.tensor,
    known: tl.tensor,
    stride: tl.tensor,
    capacity: int,
    PROBES: tl.constexpr,
) -> tl.tensor:
    """Refines `known`, a lower bound on the number of keys below each target, to within `stride`."""
    step = (tl.arange(0, PROBES)[None, :] + 1).to(tl.int64) * stride
    inside = step <= capacity - known
    is_below = inside & (tl.load(keys + (known + step - 1), inside, 0) < target)
    return known + tl.sum(is_below.to(tl.int32), 1, keep_dims=True) * stride


@triton.jit
def partition_work(
    keys: tl.tensor,
    known: tl.tensor,
    capacity: int,
    first_stride: int,
    shortest: int,
    most: int,
    multiple: int,
    work: tl.tensor,
    RANGES: tl.constexpr,
    PROBES: tl.constexpr,
) -> None:
    along = tl.arange(0, RANGES)[:, None] * FIELDS
    about = work + along
    for field in tl.static_range(FIRST_ENTRY):
        tl.store(about + field, tl.load(known + along + field))
    first_key = tl.load(known + along + FIRST_KEY)
    end_key = first_key + tl.load(known + along + ROWS)
    first = tl.zeros((RANGES, 1), tl.int32)
    end = first
    stride = tl.program_id(0) + first_stride  # there is one program
    while stride > 0:
        first = _count_below(keys, first_key, first, stride, capacity, PROBES)
        end = _count_below(keys, end_key, end, stride, capacity, PROBES)
        stride = stride // PROBES
    # The length is a multiple of every unrolling factor.
    length = tl.maximum(tl.cdiv(tl.sum(end - first), most) + 7, shortest) // 8 * 8
    chunks = tl.cdiv(tl.cdiv(end - first, length), multiple) * multiple
    first_chunk = tl.cumsum(chunks, 0) - chunks
    tl.store(about + FIRST_ENTRY, first)
    tl.store(about + ENTRIES, end - first)
    tl.store(about + FIRST_CHUNK, tl.where((end > first) | (along == 0), first_chunk, 2**31 - 1))
    tl.store(about + LENGTH, length + first * 0)


@triton.jit
def range_of(work: tl.tensor, chunk: tl.tensor, RANGES: tl.constexpr) -> tl.tensor:
    """Returns the range that has `chunk`. A chunk past the last gets a range too, and is empty."""
    number = chunk * 0
    if RANGES > 1:
        each = tl.arange(0, RANGES)
        number = tl.max(tl.where(tl.load(work + each * FIELDS + FIRST_CHUNK) <= chunk, each, 0))
    return number


def work_partition(
    keys: jax.Array, ranges: Sequence[RowRange], shortest: int, most: int, multiple: int
) -> jax.Array:
    """Divides the ranges' entries into about `most` equal chunks, of at least `shortest` entries.

    No chunk has entries of two ranges, and each range's first chunk is a multiple of `multiple`.
    """
    known = np.zeros((power_of_two(len(ranges)), FIELDS.value), np.int32)
    known[: len(ranges), : FIRST_ENTRY.value] = [x[: FIRST_ENTRY.value] for x in ranges]
    reads = {"keys": keys, "known": jnp.asarray(known), "capacity": len(keys)}
    probes = PROBES if len(ranges) <= 8 else 8  # one program makes all the probes of a round
    reads |= {
        "first_stride": top_stride(len(keys), probes),
        "shortest": shortest,
        "most": most,
        "multiple": multiple,
    }
    options = {"warps": min(len(known) * probes // 32, 16), "RANGES": len(known), "PROBES": probes}
    writes = {"work": jax.ShapeDtypeStruct(known.shape, jnp.int32)}
    return launch(partition_work, 1, reads=reads, writes=writes, **options)[0]
