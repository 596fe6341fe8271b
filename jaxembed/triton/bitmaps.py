"""Makes bitmaps, and lists their marked positions."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.triton.launch import launch


@triton.jit
def lowest_bit(x: tl.tensor) -> tl.tensor:
    """Returns the index of the lowest set bit of a uint32, from the exponent of that bit as a float."""
    return ((x ^ (x & (x - 1))).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _count_bits(x: tl.tensor) -> tl.tensor:
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def list_marks(
    words: tl.tensor, ends: tl.tensor, first: tl.tensor, size: int, positions: tl.tensor, GROUP: tl.constexpr
) -> None:
    """One program serves a group of words. Each round removes every word's lowest mark."""
    group = tl.program_id(0)
    skipped = tl.load(first)
    start = tl.load(ends + group - 1, group > 0, 0) - skipped
    word = group * GROUP + tl.arange(0, GROUP)
    bits = tl.load(words + word)
    if (start < size) & (tl.load(ends + group) > skipped):
        counts = _count_bits(bits)
        number = start + tl.cumsum(counts) - counts
        left = tl.max(counts)
        while left > 0:
            is_listed = (bits != 0) & (number >= 0) & (number < size)
            tl.store(positions + number, word * 32 + lowest_bit(bits), is_listed)
            bits &= bits - 1
            number += 1
            left -= 1


def marked_positions(marks: tuple[jax.Array, jax.Array], first: jax.Array, *, size: int) -> jax.Array:
    words, ends = marks
    return launch(
        list_marks,
        len(words),
        reads={"words": words, "ends": ends, "first": first.reshape(1), "size": size},
        writes={"positions": jnp.full(size, 2**31 - 1, jnp.int32)},
        warps=8,
        GROUP=words.shape[1],
    )[0]
