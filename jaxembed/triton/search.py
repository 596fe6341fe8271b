"""Searching a sorted array with one warp, which probes many places in each round."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.triton.launch import launch

PROBES = 32


def top_stride(count: int, probes: int = PROBES) -> int:
    """The distance between the probes of the first round."""
    stride = 1
    while stride * probes < count:
        stride *= probes
    return stride


@triton.jit
def narrow(
    values: tl.tensor,
    target: tl.tensor,
    low: tl.tensor,
    stride: tl.tensor,
    count: int,
    PROBES: tl.constexpr,
    spacing: int = 1,
) -> tl.tensor:
    """The last of the positions `low, low + stride, ...` whose value is at most `target`; else `low`.

    The values lie `spacing` apart.
    """
    step = tl.arange(0, PROBES) * stride
    inside = step < count - low
    passed = inside & (tl.load(values + (low + step) * spacing, inside, 0) <= target)
    return low + tl.max(tl.where(passed, step, 0))


@triton.jit
def bracket(
    offsets: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    rows: int,
    first_stride: int,
    PROBES: tl.constexpr,
    spacing: int = 1,
) -> tl.tuple:
    """The rows of the positions `first` and `last`, found by a wide search in a few rounds."""
    low = first * 0
    high = first * 0
    stride = first * 0 + first_stride
    while stride > 0:
        low = narrow(offsets, first, low, stride, rows, PROBES, spacing)
        high = narrow(offsets, last, high, stride, rows, PROBES, spacing)
        stride = stride // PROBES
    return low, high


@triton.jit
def rows_between(offsets: tl.tensor, position: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The row of each `position`, found by a binary search of the rows from `low` to `high`."""
    row = low + position * 0
    span = high - low + 1
    while span > 1:
        half = span // 2
        row = tl.where(tl.load(offsets + row + half) <= position, row + half, row)
        span -= half
    return row


@triton.jit
def rows_of_block(
    offsets: tl.tensor,
    first: tl.tensor,
    position: tl.tensor,
    rows: int,
    first_stride: int,
    BLOCK: tl.constexpr,
    PROBES: tl.constexpr,
) -> tl.tuple:
    """The row of each `position`, of `BLOCK` from `first` on; then the least and the greatest of those."""
    low, high = bracket(offsets, first, first + BLOCK - 1, rows, first_stride, PROBES)
    return rows_between(offsets, position, low, high), low, high


@triton.jit
def find_cut(
    keys: tl.tensor,
    capacity: int,
    first_key: int,
    num_rows: int,
    first_stride: int,
    shortest: int,
    most: int,
    cut: tl.tensor,
    PROBES: tl.constexpr,
) -> None:
    low = tl.program_id(0)  # zero
    high = low
    stride = low + first_stride
    while stride > 0:
        low = narrow(keys, first_key - 1, low, stride, capacity, PROBES)
        high = narrow(keys, first_key + num_rows - 1, high, stride, capacity, PROBES)
        stride = stride // PROBES
    skipped = low + (tl.load(keys + low) < first_key).to(tl.int32)
    count = high + (tl.load(keys + high) < first_key + num_rows).to(tl.int32) - skipped
    length = tl.maximum(tl.cdiv(count, most) + 7, shortest) // 8 * 8  # a multiple of every unrolling
    tl.store(cut, skipped)
    tl.store(cut + 1, count)
    tl.store(cut + 2, length)
    tl.store(cut + 3, tl.cdiv(count, length))


@triton.jit
def read_cut(cut: tl.tensor) -> tl.tuple:
    """How many entries come first, how many are cut, the length of a chunk, and the number of chunks."""
    return tl.load(cut), tl.load(cut + 1), tl.load(cut + 2), tl.load(cut + 3)


def cut_entries(keys: jax.Array, first_key: int, num_rows: int, shortest: int, most: int) -> jax.Array:
    """Cuts the sorted keys of `height` rows into at most `most` chunks, no shorter than `shortest`."""
    reads = {"keys": keys, "capacity": len(keys), "first_key": first_key, "num_rows": num_rows}
    reads |= {"first_stride": top_stride(len(keys)), "shortest": shortest, "most": most}
    writes = {"cut": jax.ShapeDtypeStruct((4,), jnp.int32)}
    return launch(find_cut, 1, reads=reads, writes=writes, warps=1, PROBES=PROBES)[0]
