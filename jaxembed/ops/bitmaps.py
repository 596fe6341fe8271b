"""Masks with one bit for each position, whose marked positions can be listed a chunk at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.dispatch import op

_GROUP = 512  # the words that share a count


def bitmap_of(mask: jax.Array) -> jax.Array:
    """Packs a mask into uint32 words, from the lowest bit up."""
    lanes = jnp.pad(mask, (0, -len(mask) % 32)).reshape(-1, 32).astype(jnp.uint32)
    return (lanes << lax.iota(jnp.uint32, 32)).sum(1, jnp.uint32)


def with_marks(bitmap: jax.Array, positions: jax.Array, is_marked: jax.Array) -> jax.Array:
    """Marks some distinct `positions`, none of which is marked yet."""
    words = jnp.where(is_marked, positions >> 5, len(bitmap))
    return bitmap.at[words].add(jnp.uint32(1) << (positions & 31).astype(jnp.uint32), mode="drop")


class Marks(NamedTuple):
    """A bitmap whose marks have been counted."""

    words: jax.Array  # `[groups, words]`
    ends: jax.Array  # the number of marks up to the end of each group

    @classmethod
    def of(cls, bitmap: jax.Array) -> "Marks":
        words = jnp.pad(bitmap, (0, -len(bitmap) % _GROUP)).reshape(-1, _GROUP)
        return cls(words, jnp.cumsum(lax.population_count(words).sum(1, jnp.int32)))

    @property
    def total(self) -> jax.Array:
        return self.ends[-1]


@op("bitmaps")
def marked_positions(marks: Marks, first: jax.Array, *, size: int) -> jax.Array:
    """Returns the positions of `size` marks, from mark number `first` on. Past the last, it gives 2**31 - 1."""
    words, numbers = marks.words.ravel(), first + lax.iota(jnp.int32, size)
    ends = jnp.cumsum(lax.population_count(words), dtype=jnp.int32)
    word = jnp.searchsorted(ends, numbers, side="right", method="scan_unrolled")
    bits, from_end = words.at[word].get(mode="clip"), ends.at[word].get(mode="clip") - numbers
    lane = jnp.zeros_like(bits)
    for width in (16, 8, 4, 2, 1):
        has_enough = lax.population_count(bits >> (lane + width)).astype(jnp.int32) >= from_end
        lane += jnp.where(has_enough, jnp.uint32(width), 0)
    return jnp.where(numbers < marks.total, word * 32 + lane.astype(jnp.int32), 2**31 - 1)
