"""Kernels that encode and decode MX4. Each row of a tile is one group."""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends.formats import Mx4, Mx4Rounding
from jaxembed.triton.launch import launch
from jaxembed.triton.quantize import tuning
from jaxembed.triton.quantize.codes import cut_off, pack
from jaxembed.triton.rounding import random_bits


@triton.jit
def _tile(
    groups: int, DIM: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Returns this program's groups and their mask, and the flat indices of their values and their mask."""
    first = tl.program_id(0).to(tl.int64) * ROWS
    group = first + tl.arange(0, ROWS)[:, None]
    exists = tl.arange(0, ROWS)[:, None] < tl.minimum(groups - first, ROWS).to(tl.int32)
    column = tl.arange(0, COLUMNS)[None, :]
    present = exists & ((column < GROUP) | (GROUP == COLUMNS))
    if DIM % GROUP == 0:
        index = group * GROUP + column
    else:
        PER_ROW: tl.constexpr = DIM // GROUP + 1
        in_row = group % PER_ROW * GROUP + column
        index = group // PER_ROW * DIM + in_row
        present &= in_row < DIM
    return group, exists, index, present


@triton.jit
def encode_groups(
    x: tl.tensor,
    seeds: tl.tensor,
    groups: int,
    packed: tl.tensor,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
    INCREMENT: tl.constexpr,
    RANDOM_SCALE: tl.constexpr,
    RANDOM_VALUES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    DROPPED: tl.constexpr = 23 - FRACTION_BITS
    group, exists, index, present = _tile(groups, DIM, GROUP, ROWS, COLUMNS)
    values = tl.load(x + index, present, 0.0).to(tl.float32)
    bits = values.to(tl.int32, bitcast=True)

    largest = tl.max(bits & 0x7FFFFFFF, 1, keep_dims=True)
    increment = INCREMENT
    if RANDOM_SCALE:
        noise = random_bits(group, tl.zeros((1, 1), tl.int32), tl.load(seeds)) >> (32 - DROPPED)
        increment = tl.maximum(noise.to(tl.int32), INCREMENT)
    scale = tl.minimum(tl.maximum((largest + increment >> 23) - (3 - FRACTION_BITS), 0), 252)
    scaled = values * (254 - scale << 23).to(tl.float32, bitcast=True)

    if RANDOM_VALUES:
        scaled = tl.abs(scaled)
        noise = random_bits(group, tl.arange(0, COLUMNS)[None, :], tl.load(seeds + 1)) >> (32 - DROPPED)
        nudge = noise.to(tl.int32)
    else:  # without its last bits, the sum below cannot round up to a tie
        scaled = (scaled.to(tl.int32, bitcast=True) & 0x7FFF8000).to(tl.float32, bitcast=True)
        if FRACTION_BITS == 0:
            scaled = tl.where(scaled < SMALLEST_NORMAL, 0.0, scaled)
        nudge = 1 << DROPPED - 1
    # MX4's subnormals are mapped to [half, 2 * half), so that adjacent codes are equally far apart in bits.
    half = tl.full((), SMALLEST_NORMAL / 2, tl.float32)
    position = tl.maximum(scaled, scaled * 0.5 + half).to(tl.int32, bitcast=True)
    codes = tl.minimum(position + (nudge - half.to(tl.int32, bitcast=True)) >> DROPPED, 7) | bits >> 28 & 8

    finite = largest < 0x7F800000
    target = packed + group * (GROUP // 2 + 1)
    byte = tl.arange(0, COLUMNS // 2)[None, :]
    written = exists & ((byte < GROUP // 2) | (GROUP == COLUMNS))
    tl.store(target + byte, pack(tl.where(finite, codes, 0), 4), written)
    tl.store(target + GROUP // 2, tl.where(finite, scale, 255).to(tl.uint8), exists)


@triton.jit
def _value_of(
    byte: tl.tensor,
    scale: tl.tensor,
    SHIFT: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
    LARGEST: tl.constexpr,
) -> tl.tensor:
    """Decodes the code at bit `SHIFT`: undoes the mapping of subnormals, scales, and restores the sign."""
    half = tl.full((), SMALLEST_NORMAL / 2, tl.float32).to(tl.int32, bitcast=True)
    moved = (((byte & 7 << SHIFT) << 23 - FRACTION_BITS - SHIFT) + half).to(tl.float32, bitcast=True)
    magnitude = tl.minimum(moved, moved * 2 - SMALLEST_NORMAL) * scale
    magnitude = cut_off(magnitude, LARGEST)
    return (magnitude.to(tl.int32, bitcast=True) | byte << 28 - SHIFT & -(2**31)).to(tl.float32, bitcast=True)


@triton.jit
def decode_groups(
    packed: tl.tensor,
    groups: int,
    output: tl.tensor,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    group, exists, index, present = _tile(groups, DIM, GROUP, ROWS, COLUMNS)
    source = packed + group * (GROUP // 2 + 1)
    byte = tl.arange(0, COLUMNS // 2)[None, :]
    codes = tl.load(source + byte, exists & ((byte < GROUP // 2) | (GROUP == COLUMNS)), 0).to(tl.int32)
    exponent = tl.load(source + GROUP // 2, exists, 0).to(tl.int32)
    # Byte 0 stands for a subnormal, and 255 for NaN. Both have the fraction's first bit set.
    scale = exponent << 23 | tl.where((exponent == 0) | (exponent == 255), 1 << 22, 0)
    scale = scale.to(tl.float32, bitcast=True)
    values = tl.interleave(
        _value_of(codes, scale, 0, FRACTION_BITS, SMALLEST_NORMAL, LARGEST).to(output.dtype.element_ty),
        _value_of(codes, scale, 4, FRACTION_BITS, SMALLEST_NORMAL, LARGEST).to(output.dtype.element_ty),
    )
    tl.store(output + index, values, present)


def _launch(kernel: Any, rows: int, dim: int, mx4: Mx4, reads: dict[str, Any], **rest: Any) -> jax.Array:
    groups = rows * mx4.groups(dim)
    tile = tuning.for_streaming(mx4.group_size, groups)
    (output,) = launch(
        kernel,
        triton.cdiv(groups, tile.rows),
        reads=reads | {"groups": groups},
        DIM=dim if dim % mx4.group_size else mx4.group_size,  # whole groups need no kernel for each dim
        GROUP=mx4.group_size,
        FRACTION_BITS=mx4.fraction_bits,
        SMALLEST_NORMAL=mx4.smallest_normal,
        **tile.settings,
        **rest,
    )
    return output


def encode_mx4(x: jax.Array, seeds: jax.Array | None, *, mx4: Mx4, how: Mx4Rounding) -> jax.Array:
    rows, dim = x.shape
    return _launch(
        encode_groups,
        rows,
        dim,
        mx4,
        {"x": x, "seeds": seeds},
        writes={"packed": jax.ShapeDtypeStruct((rows, mx4.groups(dim) * mx4.group_bytes), jnp.uint8)},
        INCREMENT=how.increment,
        RANDOM_SCALE=how.random_scale,
        RANDOM_VALUES=how.random_values,
    )


def decode_mx4(packed: jax.Array, *, mx4: Mx4, dim: int, dtype: Any) -> jax.Array:
    writes = {"output": jax.ShapeDtypeStruct((len(packed), dim), dtype)}
    largest = float(jnp.finfo(dtype).max)
    return _launch(decode_groups, len(packed), dim, mx4, {"packed": packed}, writes=writes, LARGEST=largest)
