"""Distributes a block of rows over a program's 128 threads, and loads and stores it as scattered rows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxembed.backends.partitions import WARP
from jaxembed.pallas import threads

THREADS = 128


@dataclasses.dataclass(frozen=True)
class Tile:
    """The register layout of arrays that are `[num_rows, width]`, or `[num_rows]` with one number per row.

    A *team* of threads within one warp holds each row, so that nothing done to a row needs a barrier.
    """

    team: int
    vector: int  # numbers that a thread holds side by side
    width: int  # a multiple of `team * vector`
    repeats: int = 1  # rows per team

    @classmethod
    def covering(cls, dim: int, vector: int = 4, repeats: int = 1) -> "Tile":
        """Returns the narrowest tile that holds whole rows of `dim`, with vectors of at most `vector`."""
        vector = math.gcd(dim, vector)
        team = min(pl.next_power_of_2(dim // vector), WARP)
        return cls(team, vector, pl.cdiv(dim, team * vector) * team * vector, repeats)

    @property
    def num_rows(self) -> int:
        return THREADS // self.team * self.repeats

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, self.width

    def layout(self, ndim: int = 2) -> Any:
        # Mosaic GPU rejects a tiling with a level that splits nothing, so two cases have one level fewer.
        whole, per_warp = ((threads // self.team, self.team * self.vector) for threads in (THREADS, WARP))
        if self.team == WARP:
            layout = plgpu.Layout.TILED(plgpu.Tiling((whole, (self.vector,))), (-3,), (-2,), -1)
        elif self.team == 1:
            layout = plgpu.Layout.TILED(plgpu.Tiling((whole, per_warp)), (-4,), (-2,), -1)
        else:
            layout = plgpu.Layout.TILED(plgpu.Tiling((whole, per_warp, (self.vector,))), (-5,), (-3, -2), -1)
        return layout if ndim == 2 else layout.reduce(1)

    def rows(self) -> jax.Array:
        """Returns the index of each row."""
        return self.pin(lax.iota(jnp.int32, self.num_rows))

    def columns(self) -> jax.Array:
        """Returns the column index of each element."""
        return self.pin(lax.broadcasted_iota(jnp.int32, self.shape, 1))

    def zeros(self) -> jax.Array:
        return self.broadcast(jnp.float32(0))

    def pin(self, x: jax.Array) -> jax.Array:
        """Gives `x` this tile's layout."""
        return plgpu.layout_cast(x, self.layout(x.ndim))

    def per_row(self, x: Any) -> jax.Array:
        """Repeats a scalar for each row."""
        return self.pin(jnp.broadcast_to(x, (self.num_rows,)))

    def broadcast(self, x: jax.Array) -> jax.Array:
        """Broadcasts a scalar, or one number per row, to the whole tile."""
        return self.pin(x if x.ndim == 2 else lax.broadcast_in_dim(x, self.shape, range(x.ndim)))

    def warp_max(self, x: jax.Array) -> jax.Array:
        """Returns the maximum over this warp's rows of one number per row. See `threads.warp_max`."""
        return threads.warp_max(x.astype(jnp.int32), self.layout(1))

    def warp_any(self, mask: jax.Array) -> jax.Array:
        return self.warp_max(jnp.where(mask, 1, 0)) > 0

    def take(self, ref: Any, index: jax.Array, mask: jax.Array, fill: Any = 0, column: int = 0) -> jax.Array:
        """Loads one number per row, `ref[index]` or `ref[index, column]`, or `fill` where `mask` is false."""
        fills = [self.per_row(jnp.asarray(fill, ref.dtype))]
        return threads.load(ref, index, self.per_row(column), mask, fills, self.layout(1))[0]

    def put(self, ref: Any, index: jax.Array, mask: jax.Array, value: jax.Array, column: int = 0) -> None:
        threads.store(ref, index, self.per_row(column), mask, [value.astype(ref.dtype)], self.layout(1))

    def load(self, ref: Any, row: jax.Array, mask: jax.Array, dim: int, first: Any = 0) -> jax.Array:
        """Loads `ref[row]` from column `first` on, with zeros past `dim` and where `mask` is false."""
        return self.load_interleaved(ref, row, mask, dim, first, 1)[0]

    def store(
        self, ref: Any, row: jax.Array, mask: jax.Array, value: jax.Array, dim: int, first: Any = 0
    ) -> None:
        self.store_interleaved(ref, row, mask, [value], dim, first)

    def load_interleaved(
        self, ref: Any, row: jax.Array, mask: jax.Array, dim: int, first: Any, ways: int
    ) -> list[jax.Array]:
        """Like `load`, for rows in which the elements of `ways` arrays alternate."""
        fills = [self.broadcast(jnp.zeros((), ref.dtype))] * ways
        return threads.load(ref, *self._addresses(row, mask, dim, first), fills, self.layout())

    def store_interleaved(
        self, ref: Any, row: jax.Array, mask: jax.Array, values: Sequence[jax.Array], dim: int, first: Any = 0
    ) -> None:
        values = [x.astype(ref.dtype) for x in values]
        threads.store(ref, *self._addresses(row, mask, dim, first), values, self.layout())

    def _addresses(self, row: jax.Array, mask: jax.Array, dim: int, first: Any) -> tuple[Any, Any, Any]:
        column, mask = self.columns() + first, self.broadcast(mask)
        return self.broadcast(row), column, mask & (column < dim) if dim % self.width else mask
