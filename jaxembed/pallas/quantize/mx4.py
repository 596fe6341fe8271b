"""Kernels that encode and decode MX4. A tile's row is one group, and a column is a byte with two codes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxembed.backends.arithmetic.floats import MAGNITUDE, bits_of
from jaxembed.backends.arithmetic.limits import mx4_value
from jaxembed.backends.arithmetic.mx4 import code_of, scale_of
from jaxembed.backends.arithmetic.rounding import random_bits
from jaxembed.backends.formats import Mx4, Mx4Rounding
from jaxembed.backends.registry import UnsupportedCase
from jaxembed.pallas import tuning
from jaxembed.pallas.launch import launch
from jaxembed.pallas.tile import Tile

MAX_GROUPS = 2**31 - 2**16  # so that the count fits in int32 even when rounded up to whole tiles


def encode_groups(
    program: jax.Array, *, x: Any, seeds: Any, packed: Any, mx4: Mx4, how: Mx4Rounding, tile: Tile
) -> None:
    group, pairs = program * tile.num_rows + tile.rows(), mx4.group_size // 2
    exists, number = group < x.shape[0], group.astype(jnp.uint32)
    values = [bits_of(half) for half in tile.load_interleaved(x, group, exists, pairs, 0, 2)]
    largest = jnp.maximum(values[0] & MAGNITUDE, values[1] & MAGNITUDE).max(1)
    scale_noise = random_bits(number, jnp.zeros_like(number), seeds[0]) if how.random_scale else None
    scale = scale_of(largest, scale_noise, mx4, how)

    def codes(half: int) -> jax.Array:
        column = (tile.columns() * 2 + half).astype(jnp.uint32)
        noise = random_bits(tile.broadcast(number), column, seeds[1]) if how.random_values else None
        return code_of(values[half], tile.broadcast(scale), noise, mx4)

    tile.store(packed, group, exists, codes(0) | codes(1) << 4, pairs)
    tile.put(packed, group, exists, scale, column=pairs)


def decode_groups(program: jax.Array, *, packed: Any, output: Any, mx4: Mx4, tile: Tile) -> None:
    group, pairs = program * tile.num_rows + tile.rows(), mx4.group_size // 2
    exists = group < packed.shape[0]
    codes, scale = tile.load(packed, group, exists, pairs), tile.take(packed, group, exists, column=pairs)
    codes, scale = codes.astype(jnp.int32), tile.broadcast(scale.astype(jnp.int32))
    values = [mx4_value(half, scale, mx4, output.dtype) for half in (codes, codes >> 4)]
    tile.store_interleaved(output, group, exists, values, pairs)


def _launch(kernel: Any, groups: int, mx4: Mx4, **arguments: Any) -> jax.Array:
    if groups > MAX_GROUPS:
        raise UnsupportedCase(f"the Pallas kernels take up to {MAX_GROUPS:,} groups, but got {groups:,}.")
    tile = tuning.for_mx4(mx4.group_size)
    return launch(kernel, pl.cdiv(groups, tile.num_rows), mx4=mx4, tile=tile, **arguments)[0]


def encode_mx4(x: jax.Array, seeds: jax.Array | None, *, mx4: Mx4, how: Mx4Rounding) -> jax.Array:
    groups = jnp.pad(x, ((0, 0), (0, -x.shape[1] % mx4.group_size))).reshape(-1, mx4.group_size)
    writes = {"packed": jax.ShapeDtypeStruct((len(groups), mx4.group_bytes), jnp.uint8)}
    packed = _launch(
        encode_groups, len(groups), mx4, reads={"x": groups, "seeds": seeds}, writes=writes, how=how
    )
    return packed.reshape(len(x), -1)


def decode_mx4(packed: jax.Array, *, mx4: Mx4, dim: int, dtype: Any) -> jax.Array:
    groups = packed.reshape(-1, mx4.group_bytes)
    writes = {"output": jax.ShapeDtypeStruct((len(groups), mx4.group_size), dtype)}
    output = _launch(decode_groups, len(groups), mx4, reads={"packed": groups}, writes=writes)
    return output.reshape(len(packed), -1)[:, :dim]
