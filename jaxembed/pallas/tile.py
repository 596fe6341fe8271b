"""How a program's 128 threads hold a block of rows, and moving such a block to and from scattered rows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxembed.pallas import threads

THREADS = 128
WARP = 32


@dataclasses.dataclass(frozen=True)
class Tile:
    """Arrays are `[height, width]`, or `[height]` with a number per row.

    A *team* of threads within one warp holds each row, so that nothing done to a row needs a barrier.
    """

    team: int
    vector: int  # numbers that a thread holds side by side
    width: int  # a multiple of `team * vector`
    repeats: int = 1  # rows per team

    @classmethod
    def covering(cls, dim: int, vector: int = 4, repeats: int = 1) -> "Tile":
        """The narrowest tile that holds whole rows of `dim`, with at most `vector` numbers side by side."""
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
        # Mosaic GPU wants a tiling with no level that divides nothing.
        whole, per_warp = ((threads // self.team, self.team * self.vector) for threads in (THREADS, WARP))
        if self.team == WARP:
            layout = plgpu.Layout.TILED(plgpu.Tiling((whole, (self.vector,))), (-3,), (-2,), -1)
        elif self.team == 1:
            layout = plgpu.Layout.TILED(plgpu.Tiling((whole, per_warp)), (-4,), (-2,), -1)
        else:
            layout = plgpu.Layout.TILED(plgpu.Tiling((whole, per_warp, (self.vector,))), (-5,), (-3, -2), -1)
        return layout if ndim == 2 else layout.reduce(1)

    def rows(self) -> jax.Array:
        """Counts the rows."""
        return self.pin(lax.iota(jnp.int32, self.num_rows))

    def columns(self) -> jax.Array:
        """The column of each number."""
        return self.pin(lax.broadcasted_iota(jnp.int32, self.shape, 1))

    def zeros(self) -> jax.Array:
        return self.spread(jnp.float32(0))

    def pin(self, x: jax.Array) -> jax.Array:
        return plgpu.layout_cast(x, self.layout(x.ndim))

    def per_row(self, x: Any) -> jax.Array:
        """A scalar, repeated for each row."""
        return self.pin(jnp.broadcast_to(x, (self.num_rows,)))

    def spread(self, x: jax.Array) -> jax.Array:
        """A scalar or a number per row, repeated in each column."""
        return self.pin(x if x.ndim == 2 else lax.broadcast_in_dim(x, self.shape, range(x.ndim)))

    def warp_max(self, x: jax.Array) -> jax.Array:
        """Of a number per row. See `threads.warp_max`."""
        return threads.warp_max(x.astype(jnp.int32), self.layout(1))

    def warp_any(self, mask: jax.Array) -> jax.Array:
        return self.warp_max(jnp.where(mask, 1, 0)) > 0

    def take(self, ref: Any, index: jax.Array, mask: jax.Array, fill: Any = 0, column: int = 0) -> jax.Array:
        """One number per row: `ref[index]`, or `ref[index, column]`, where `mask` holds."""
        fills = [self.per_row(jnp.asarray(fill, ref.dtype))]
        return threads.load(ref, index, self.per_row(column), mask, fills, self.layout(1))[0]

    def put(self, ref: Any, index: jax.Array, mask: jax.Array, value: jax.Array, column: int = 0) -> None:
        threads.store(ref, index, self.per_row(column), mask, [value.astype(ref.dtype)], self.layout(1))

    def load(self, ref: Any, row: jax.Array, mask: jax.Array, dim: int, first: Any = 0) -> jax.Array:
        """The columns from `first` on of `ref[row]`. Past `dim`, and where `mask` does not hold, zeros."""
        return self.load_interleaved(ref, row, mask, dim, first, 1)[0]

    def store(
        self, ref: Any, row: jax.Array, mask: jax.Array, value: jax.Array, dim: int, first: Any = 0
    ) -> None:
        self.store_interleaved(ref, row, mask, [value], dim, first)

    def load_interleaved(
        self, ref: Any, row: jax.Array, mask: jax.Array, dim: int, first: Any, ways: int
    ) -> list[jax.Array]:
        """`load` for rows in which `ways` arrays take turns."""
        fills = [self.spread(jnp.zeros((), ref.dtype))] * ways
        return threads.load(ref, *self._places(row, mask, dim, first), fills, self.layout())

    def store_interleaved(
        self, ref: Any, row: jax.Array, mask: jax.Array, values: Sequence[jax.Array], dim: int, first: Any = 0
    ) -> None:
        values = [x.astype(ref.dtype) for x in values]
        threads.store(ref, *self._places(row, mask, dim, first), values, self.layout())

    def _places(self, row: jax.Array, mask: jax.Array, dim: int, first: Any) -> tuple[Any, Any, Any]:
        column, mask = self.columns() + first, self.spread(mask)
        return self.spread(row), column, mask & (column < dim) if dim % self.width else mask
