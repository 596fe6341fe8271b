"""Converts stacks of tables in any format to and from float rows and FBGEMM's inference rows.

An inference row of an integer format is a float16 scale, a float16 bias and the codes. The other formats have
only their values.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.arithmetic.limits import NAN_WORD
from jaxembed.backends.formats import CODE_BITS, PackedRows, Stack
from jaxembed.data import faults
from jaxembed.ops.quantize import bits, rowwise
from jaxembed.ops.quantize.floats import Hfp8

_FP8 = Hfp8(4, 7, 240.0)
SCALED = "int8", "int4", "int2"  # the formats whose rows have a scale and a bias
HEADER = 4  # the bytes of those two
LARGEST = {
    **dict.fromkeys(("int8", "int4", "int2", "float16"), float(jnp.finfo(jnp.float16).max)),
    "fp8": _FP8.most,
    "bfloat16": float(jnp.finfo(jnp.bfloat16).max),
    "float32": float(jnp.finfo(jnp.float32).max),
}
# A row keeps its format's precision if its largest magnitude is at least this. For fp8 that is the least
# normal number. For the others, float16's steps of 2**-24 then cost no more than bfloat16 or the codes do.
SMALLEST = {
    **dict.fromkeys(("int8", "int4", "int2", "float16"), 2.0**-17),
    "fp8": 2.0**-6,
    **dict.fromkeys(("bfloat16", "float32"), 0.0),
}
_FLOAT16_STEP = 2.0**-24  # between the smallest float16 numbers


def row_bytes(format: str, dim: int, alignment: int = 1) -> int:
    """Returns the size of an inference row in bytes."""
    if format in CODE_BITS:
        size = -(-dim * CODE_BITS[format] // 8) + HEADER * (format in SCALED)
    else:
        size = dim * jnp.dtype(format).itemsize
    return size + -size % alignment


def encode(values: jax.Array, format: str, implementation: str | None) -> Stack:
    """Encodes `[rows, dim]` floats as a stack. A row with a value outside the format decodes as NaN."""
    values = values.astype(jnp.float32)
    lost = ~(abs(values) <= LARGEST[format]).all(1)
    return spoil(_encode(jnp.where(lost[:, None], 0, values), format, implementation), lost)


def spoil(stack: Stack, lost: jax.Array) -> Stack:
    """Makes the rows that are `lost` decode as NaN."""
    if not isinstance(stack, PackedRows):
        return faults.spoil(stack, lost)
    if stack.scales is None:
        return dataclasses.replace(stack, codes=jnp.where(lost[:, None], np.uint32(NAN_WORD), stack.codes))
    return dataclasses.replace(stack, scales=jnp.where(lost, np.uint32(0x7E007E00), stack.scales))


def _encode(values: jax.Array, format: str, implementation: str | None) -> Stack:
    if format not in CODE_BITS:
        return values.astype(format)
    if format == "fp8":
        rows = _FP8.encode(values)
    elif format == "int8":
        # FBGEMM finds the codes with a float32 scale and bias, and then narrows those. Where that would move
        # a value by over half a step, the scale is first raised to one that float16 holds.
        low, high = values.min(1), values.max(1)
        steps = jnp.ceil(bits.divide((high - low) / _FLOAT16_STEP, 255))
        high = jnp.where(steps < 256, low + steps * (255 * _FLOAT16_STEP), high)
        options: Any = {"min_max": jnp.stack([low, high], 1), "implementation": implementation}
        wide = rowwise.quantize_rowwise(values, scale_first=True, **options)
        rows = jnp.concatenate(
            [rowwise.to_half(wide[:, :8].view(jnp.float32)).view(jnp.uint8), wide[:, 8:]], 1
        )
    else:
        rows = rowwise.quantize_rowwise(
            values, CODE_BITS[format], scale_first=True, implementation=implementation
        )
    return from_bytes(rows, format, values.shape[1])


def decode(stack: Stack) -> jax.Array:
    """Returns the rows of a stack in float32."""
    if not isinstance(stack, PackedRows):
        return jnp.asarray(stack, jnp.float32)
    codes = bits.unpack(jnp.asarray(stack.codes), CODE_BITS[stack.format])[:, : stack.dim]
    if stack.format == "fp8":
        lost = jnp.repeat(jnp.asarray(stack.codes) == np.uint32(NAN_WORD), 4, axis=1)[:, : stack.dim]
        return faults.spoil(_FP8.decode(codes), lost)
    # An export with symbolic sizes cannot hold a bitcast that changes the width.
    both = jnp.asarray(stack.scales)[:, None]
    scale, bias = (x.astype(jnp.uint16).view(jnp.float16).astype(jnp.float32) for x in (both, both >> 16))
    return codes.astype(jnp.float32) * scale + bias


def from_bytes(rows: Any, format: str, dim: int) -> Any:
    """Converts inference rows to a stack. NumPy input gives NumPy arrays, and JAX input JAX arrays."""
    xp = np if isinstance(rows, np.ndarray) else jnp

    def part(start: int, stop: int, dtype: Any) -> Any:
        padded = xp.pad(rows[:, start:stop], ((0, 0), (0, (start - stop) % jnp.dtype(dtype).itemsize)))
        return (np.ascontiguousarray(padded) if xp is np else padded).view(dtype)

    size = row_bytes(format, dim)
    if format not in CODE_BITS:
        return part(0, size, jnp.dtype(format))
    if format == "fp8":
        return PackedRows(part(0, size, np.uint32), None, format, dim)
    return PackedRows(part(HEADER, size, np.uint32), part(0, HEADER, np.uint32)[:, 0], format, dim)


def join(codes: np.ndarray, scales: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """Returns unpadded inference rows, from uint8 codes and float16 `[rows, 1]` scales and biases."""
    return np.concatenate([scales.view(np.uint8), biases.view(np.uint8), codes], axis=1)


def to_bytes(stack: Any, width: int) -> np.ndarray:
    """Converts a stack of NumPy arrays to inference rows, padded with zeros to `width` bytes."""
    arrays = [stack.scales, stack.codes] if isinstance(stack, PackedRows) else [stack]
    rows, start = np.zeros((stack.shape[0], width), np.uint8), 0
    for array in (x for x in arrays if x is not None):
        part = np.ascontiguousarray(array.reshape(len(rows), -1)).view(np.uint8)[:, : width - start]
        rows[:, start : start + part.shape[1]] = part
        start += part.shape[1]
    return rows
