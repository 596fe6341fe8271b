"""Lists the marked positions of a bitmap."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.triton.launch import launch


@triton.jit
def lowest_bit(x: tl.tensor) -> tl.tensor:
    """Returns the index of the lowest set bit of an unsigned integer, from its exponent as a float."""
    return ((x ^ (x & (x - 1))).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _count_bits(x: tl.tensor) -> tl.tensor:
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def list_marks(
    words: tl.tensor,
    counts: tl.tensor,
    first: tl.tensor,
    groups: int,
    size: int,
    positions: tl.tensor,
    GROUP: tl.constexpr,
) -> None:
    """One program serves a group of words. Each round removes every word's lowest mark."""
    group, lanes = tl.program_id(0), tl.arange(0, GROUP)
    word = group * GROUP + lanes
    bits = tl.load(words + word)
    start = -tl.load(first)
    listed = start
    for other in range(0, groups, GROUP):
        each = tl.load(counts + other + lanes, other + lanes < groups, 0)
        start += tl.sum(tl.where(other + lanes < group, each, 0))
        listed += tl.sum(each)
    for unused in range(tl.maximum(listed, 0) + group * GROUP, size, groups * GROUP):
        tl.store(positions + unused + lanes, 2**31 - 1, unused + lanes < size)
    if (start < size) & (start + tl.load(counts + group) > 0):
        marks = _count_bits(bits)
        number = start + tl.cumsum(marks) - marks
        left = tl.max(marks)
        while left > 0:
            is_listed = (bits != 0) & (number >= 0) & (number < size)
            tl.store(positions + number, word * 32 + lowest_bit(bits), is_listed)
            bits &= bits - 1
            number += 1
            left -= 1


def marked_positions(marks: tuple[jax.Array, jax.Array], first: jax.Array, *, size: int) -> jax.Array:
    words, counts = marks
    return launch(
        list_marks,
        len(words),
        reads={
            "words": words,
            "counts": counts,
            "first": first.reshape(1),
            "groups": len(words),
            "size": size,
        },
        writes={"positions": jax.ShapeDtypeStruct((size,), jnp.int32)},
        warps=words.shape[1] // 32,
        GROUP=words.shape[1],
    )[0]
