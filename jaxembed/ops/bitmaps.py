"""Masks with one bit for each position, whose marked positions can be listed a chunk at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.dispatch import op

_GROUP = 256  # the words that share a count


def bitmap_of(mask: jax.Array) -> jax.Array:
    """Packs a mask into uint32 words, from the lowest bit up."""
    lanes = jnp.pad(mask, (0, -len(mask) % 32)).reshape(-1, 32).astype(jnp.uint32)
    return (lanes << lax.iota(jnp.uint32, 32)[None]).sum(1, jnp.uint32)


def with_marks(bitmap: jax.Array, positions: jax.Array, is_marked: jax.Array) -> jax.Array:
    """Marks some distinct `positions`, none of which is marked yet."""
    words = jnp.where(is_marked, positions >> 5, len(bitmap))
    return bitmap.at[words].add(jnp.uint32(1) << (positions & 31).astype(jnp.uint32), mode="drop")


class Marks(NamedTuple):
    """A bitmap whose marks have been counted."""

    words: jax.Array  # `[groups, words]`
    counts: jax.Array  # of each group

    @classmethod
    def of(cls, bitmap: jax.Array) -> "Marks":
        words = jnp.pad(bitmap, (0, -len(bitmap) % _GROUP)).reshape(-1, _GROUP)
        # Without the barrier, XLA would count all the words again for `total`.
        return cls(words, lax.optimization_barrier(lax.population_count(words).sum(1, jnp.int32)))

    @property
    def total(self) -> jax.Array:
        return self.counts.sum(dtype=jnp.int32)

    def for_chunks[T](
        self,
        size: int,
        most: int,
        function: Callable[[jax.Array, T], T],
        carry: T,
        implementation: str | None,
    ) -> T:
        """Runs `carry = function(positions, carry)` on the marks, of which there are up to `most`, in order.

        It runs at least once, since on a GPU the host waits for the device at every test of the loop.
        """
        size, total = min(size, most), self.total

        def step(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
            positions = marked_positions(self, state[0], size=size, implementation=implementation)
            return state[0] + size, function(positions, state[1])

        state = step((jnp.int32(0), carry))
        return state[1] if size == most else lax.while_loop(lambda state: state[0] < total, step, state)[1]


@op("bitmaps")
def marked_positions(marks: Marks, first: jax.Array, *, size: int) -> jax.Array:
    """Returns the positions of `size` marks, from number `first` on. Any past the last is 2**31 - 1."""
    words, numbers = marks.words.ravel(), first + lax.iota(jnp.int32, size)
    ends = jnp.cumsum(lax.population_count(words), dtype=jnp.int32)
    word = jnp.searchsorted(ends, numbers, side="right", method="scan_unrolled")
    bits, from_end = words.at[word].get(mode="clip"), ends.at[word].get(mode="clip") - numbers
    lane = jnp.zeros_like(bits)
    for width in (16, 8, 4, 2, 1):
        has_enough = lax.population_count(bits >> (lane + width)).astype(jnp.int32) >= from_end
        lane += jnp.where(has_enough, jnp.uint32(width), 0)
    return jnp.where(numbers < marks.total, word * 32 + lane.astype(jnp.int32), 2**31 - 1)
