"""Rows cut into tiles of one size, so that XLA can work on them with dense ops.

The padding that this adds is under one tile per row. Work on pairs of tiles is done in loops whose trip
counts come from the lengths, so it never costs the square of the capacity or of the longest row.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.ops.jagged.layout import locate, take
from jaxembed.ops.segments import segment_sum

_GROUP_ELEMENTS = 2**21  # the most scores or products that `sweep` holds at once


class Tiles(NamedTuple):
    row: jax.Array  # [tiles]; past the last row for a spare tile
    along: jax.Array  # [tiles, size]
    position: jax.Array  # [tiles, size]; past the buffer where not live
    live: jax.Array  # [tiles, size]

    def read(self, values: jax.Array) -> jax.Array:
        return take(values, self.position)

    def write(self, target: jax.Array, tiles: jax.Array) -> jax.Array:
        return target.at[self.position].set(tiles.astype(target.dtype), mode="drop")


@dataclasses.dataclass(frozen=True)
class Rows:
    """The first `limit` values of each row of a buffer."""

    offsets: jax.Array
    capacity: int
    limit: int

    @property
    def count(self) -> int:
        return len(self.offsets) - 1

    @property
    def tile_size(self) -> int:
        """The largest power of two up to the mean length, kept between 4 and 64, and at most `limit`."""
        return min(max(1 << max((self.capacity // self.count).bit_length() - 1, 0), 4), 64, self.limit)

    def bounds(self, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the starts of these rows, and their lengths before `limit` is applied."""
        edges = jnp.clip(self.offsets, 0, self.capacity)
        return take(edges, row), take(jnp.maximum(jnp.diff(edges), 0), row)

    def tile_counts(self, row: jax.Array) -> jax.Array:
        return -(-jnp.minimum(self.bounds(row)[1], self.limit) // self.tile_size)

    def tiles(self, row: jax.Array, number: jax.Array) -> Tiles:
        """Returns tile `number` of each of these rows."""
        start, length = self.bounds(row)
        first = jnp.broadcast_to(number, row.shape).astype(jnp.int32) * self.tile_size
        along = first[:, None] + jnp.arange(self.tile_size, dtype=jnp.int32)[None]
        live = along < jnp.minimum(length, self.limit)[:, None]
        return Tiles(row, along, jnp.where(live, start[:, None] + along, self.capacity), live)

    def numbered(self) -> tuple[jax.Array, jax.Array]:
        """Returns the row of every tile and its number in that row. Spare tiles pad the two lists."""
        counts = self.tile_counts(jnp.arange(self.count))
        edges = jnp.cumulative_sum(counts, dtype=jnp.int32, include_initial=True)
        most = min(
            self.capacity // self.tile_size + self.count, self.count * -(-self.limit // self.tile_size)
        )
        row, number, inside = locate(edges, min(most, self.capacity))
        return jnp.where(inside, row, self.count), jnp.where(inside, number, 0)

    def all_tiles(self) -> Tiles:
        return self.tiles(*self.numbered())

    def sum_tiles(self, tiles: Tiles, values: jax.Array) -> jax.Array:
        """Adds up one value per tile of `all_tiles`, by row."""
        return segment_sum(values, tiles.row, self.count)


type Fold = Callable[[Callable[[Tiles, Any], Any], Any], Any]


def sweep[T](
    mine: Rows, theirs: Rows, heads: int, body: Callable[[Tiles, Fold, T], T], state: T, reach: Any = None
) -> T:
    """Calls `body(tiles, fold, state)` on groups of the tiles of `mine`, and returns the last state.

    The partners of a tile are the tiles of the same row in `theirs`. `fold(step, start)` calls
    `step(partners, carry)` with the first partner of each tile in the group, then with the second, and so on.
    Tiles with similar numbers of partners are grouped together, so that little work is wasted.

    If given, `reach(row, first, last)` returns the range along their row that a tile's values, from `first`
    to `last`, have to meet. Partners outside it may be left out.
    """
    row, number = mine.numbered()
    skipped, partners = jnp.zeros_like(row), theirs.tile_counts(row)
    if reach:
        low, high = reach(row, number * mine.tile_size, (number + 1) * mine.tile_size - 1)
        skipped += jnp.maximum(low, 0) // theirs.tile_size
        partners = jnp.maximum(jnp.minimum(partners, -(-high // theirs.tile_size)) - skipped, 0)
    size = max(min(_GROUP_ELEMENTS // (mine.tile_size * theirs.tile_size * heads), len(row) // 16), 1)
    order = jnp.argsort(partners, descending=True)
    padded = (row, mine.count), (number, 0), (skipped, 0), (partners, 0)
    lists = [jnp.pad(x[order], (0, size), constant_values=pad) for x, pad in padded]

    def group(index: jax.Array, state: T) -> T:
        row, number, first, counts = (lax.dynamic_slice_in_dim(x, index * size, size) for x in lists)

        def fold(step: Callable[[Tiles, Any], Any], start: Any) -> Any:
            return lax.fori_loop(0, counts[0], lambda at, x: step(theirs.tiles(row, first + at), x), start)

        return body(mine.tiles(row, number), fold, state)

    return lax.fori_loop(0, -(-jnp.count_nonzero(partners) // size), group, state)
