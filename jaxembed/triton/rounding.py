"""Stochastic rounding inside a kernel, with the same random bits as the XLA version."""

import triton
import triton.language as tl


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def random_bits(row: tl.tensor, column: tl.tensor, seed: tl.tensor) -> tl.tensor:
    return scramble(scramble(row.to(tl.uint32) ^ seed) + column.to(tl.uint32) * 0x9E3779B9)


@triton.jit
def _add_and_truncate(x: tl.tensor, noise: tl.tensor, DROPPED_BITS: tl.constexpr) -> tl.tensor:
    bits = x.to(tl.uint32, bitcast=True) + (noise >> (32 - DROPPED_BITS))
    return (bits >> DROPPED_BITS << DROPPED_BITS).to(tl.float32, bitcast=True)


@triton.jit
def round_stochastically(
    x: tl.tensor, DTYPE: tl.constexpr, row: tl.tensor, column: tl.tensor, seed: tl.tensor
) -> tl.tensor:
    """Rounds `x` to a float32 that `DTYPE` holds exactly."""
    noise = random_bits(row, column, seed)
    if tl.bfloat16 == DTYPE:
        rounded = _add_and_truncate(x, noise, 16)
    else:
        # Subnormals have the spacing of the smallest normals, so they are shifted up, rounded and moved back.
        shift = tl.where(tl.abs(x) < 2.0**-14, tl.where(x < 0, -(2.0**-14), 2.0**-14), 0.0)
        rounded = _add_and_truncate(x + shift, noise, 13) - shift
    return tl.where(x != x, x, rounded)
