"""Rows of 8, 4 or 2-bit integers, each row with a scale and a bias."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends import registry
from jaxembed.backends.arithmetic.limits import narrow
from jaxembed.backends.dispatch import op
from jaxembed.backends.formats import NARROWEST_RANGE, Rowwise
from jaxembed.data import faults, validation
from jaxembed.data.validation import one_of
from jaxembed.ops.quantize import checks
from jaxembed.ops.quantize.bits import divide, encode_float, pack, pad_to, unpack


def quantize_rowwise(
    x: Any,
    bits: int = 8,
    *,
    scale_dtype: Any = None,
    scale_first: bool = False,
    alignment: int = 1,
    min_max: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """Packs the last axis of `x` into codes that span its range, a scale and a bias, with FBGEMM's bytes.

    A value is `code * scale + bias`. The first code of a byte is in its lowest bits. A row decodes as NaN
    if it has a NaN or an infinity. A row whose scale or bias would overflow, as float16 ones do at 65,504, is
    an error, or under `jit`, NaN. A float16 scale is rounded to a multiple of 6e-8, so values under about
    1e-4 need `scale_dtype=jnp.float32`.

    Args:
      x: float32, bfloat16 or float16, with one axis or more.
      bits: 8, 4 or 2.
      scale_dtype: of the scale and the bias: by default float32 for 8 bits, and otherwise float16.
      scale_first: whether those two come before the codes.
      alignment: the codes are padded to a multiple of so many bytes. On a GPU, FBGEMM's 8-bit format has 4.
      min_max: `[..., 2]`, a range for each row to use in place of its own. Values outside it are cut off.
      implementation: "xla" or "triton"; None picks the fastest that can run.

    >>> quantize_rowwise(jnp.array([0, 1, 2.5, 15]), 4).tobytes().hex(" ")
    '10 f2 00 3c 00 00'
    """
    registry.check_name(implementation)
    x, layout = checks.as_values("x", x), _layout(bits, scale_dtype, scale_first, alignment)
    if min_max is not None:
        min_max = checks.as_values("min_max", min_max)
        if min_max.shape != (*x.shape[:-1], 2):
            raise ValueError(
                f"`min_max` has shape {min_max.shape}; pass a pair for each row of `x`: {(*x.shape[:-1], 2)}."
            )
        min_max = lax.stop_gradient(min_max).astype(jnp.float32).reshape(-1, 2)
        faults.found(
            min_max[:, 0] > min_max[:, 1], "`min_max` has pairs in falling order; put each minimum first."
        )
    if x.size and faults.can_raise(x := lax.stop_gradient(x), min_max):
        _check_ranges(x, min_max, layout)

    def encode(rows: jax.Array) -> jax.Array:
        return encode_rowwise(rows, min_max, layout=layout, implementation=implementation)

    return checks.by_rows(encode, x, layout.row_bytes(x.shape[-1]), jnp.uint8)


def dequantize_rowwise(
    packed: Any,
    bits: int = 8,
    dtype: Any = jnp.float32,
    *,
    dim: int | Sequence[int] | None = None,
    scale_dtype: Any = None,
    scale_first: bool = False,
    alignment: int = 1,
    implementation: str | None = None,
) -> jax.Array:
    """The inverse of `quantize_rowwise`, given the same options.

    Args:
      packed: uint8, with a row along its last axis.
      bits: as in `quantize_rowwise`, as are the arguments not listed here.
      dtype: float32, bfloat16 or float16.
      dim: the last dim of the original, to drop any padding. Or a list of dims, for arrays that were
        quantized one by one and then joined along the last axis.

    >>> dequantize_rowwise(quantize_rowwise(jnp.array([1.0, 2.2, 4.0]), 2), 2, dim=3)
    Array([1., 2., 4.], dtype=float32)
    """
    registry.check_name(implementation)
    packed, layout = checks.as_bytes("packed", packed), _layout(bits, scale_dtype, scale_first, alignment)
    dtype, width = validation.float_dtype("dtype", dtype), packed.shape[-1]

    def decode(part: jax.Array, dim: int, dtype: Any = dtype) -> jax.Array:
        checks.check_decodable(functools.partial(decode, part, dim), part, dtype)
        options = {"layout": layout, "dim": dim, "dtype": dtype, "implementation": implementation}
        return checks.by_rows(functools.partial(decode_rowwise, **options), part, dim, dtype)

    if isinstance(dim, Sequence) or jnp.ndim(0 if dim is None else dim):
        dims = [validation.whole_number("dim", each, 0) for each in dim]  # type: ignore[union-attr]
        edges = [0, *itertools.accumulate(map(layout.row_bytes, dims))]
        if not dims or edges[-1] != width:
            raise ValueError(
                f"`dim` is {dims}, which takes {edges[-1]} bytes, but the last axis of `packed` has {width}. "
                "List the dim of each part, and pass the options that they were quantized with."
            )
        parts = zip(itertools.pairwise(edges), dims, strict=True)
        return jnp.concatenate([decode(packed[..., start:stop], dim) for (start, stop), dim in parts], -1)
    code_bytes = width - layout.row_bytes(0)
    if code_bytes < 0 or code_bytes % layout.alignment:
        raise ValueError(
            f"The last axis of `packed` has {width} bytes, but a row has {layout.row_bytes(0)} for its scale "
            f"and bias and a multiple of {layout.alignment} for codes. Pass the options that made it."
        )
    return decode(packed, checks.decoded_dim(dim, width, code_bytes * 8 // layout.bits, layout.row_bytes))


def _layout(bits: Any, scale_dtype: Any, scale_first: Any, alignment: Any) -> Rowwise:
    bits = one_of("bits", bits, (8, 4, 2))
    if scale_dtype is None:
        scale_dtype = jnp.float32 if bits == 8 else jnp.float16
    scale_dtype = validation.float_dtype("scale_dtype", scale_dtype, (jnp.float32, jnp.float16))
    alignment = one_of("alignment", alignment, (1, 2, 4, 8, 16))
    return Rowwise(bits, scale_dtype.itemsize, validation.as_flag("scale_first", scale_first), alignment)


def _check_ranges(x: jax.Array, min_max: jax.Array | None, layout: Rowwise) -> None:
    x = x.astype(jnp.float32)
    low, high = (x.min(-1), x.max(-1)) if min_max is None else min_max.T.reshape(2, *x.shape[:-1])
    lost = jnp.isfinite(low) & jnp.isfinite(high) & ~_fits(low, high, layout)
    hint = "pass scale_dtype=jnp.float32" if layout.field_bytes == 2 else "scale the values down"
    problem = f"the range of its row overflows a float{8 * layout.field_bytes} scale or bias; {hint}"
    checks.refuse("x", x, lost[..., None] & (abs(x) == abs(x).max(-1, keepdims=True)), problem)


def _fits(low: jax.Array, high: jax.Array, layout: Rowwise) -> jax.Array:
    """Returns whether the format's scale and bias can represent this range without overflowing."""
    if layout.field_bytes == 4:
        return (low <= high) & jnp.isfinite(high - low)
    most = float(jnp.finfo(jnp.float16).max)
    return (low <= high) & (abs(low) <= most) & (high - low <= most * (2**layout.bits - 1))


def to_half(x: jax.Array) -> jax.Array:
    """Rounds to the nearest finite float16, and keeps NaN.

    This does not use a cast, because XLA may skip the rounding of a cast that is widened again.
    """
    half = encode_float(x, 5, 10, 15, float(jnp.finfo(jnp.float16).max))
    return jnp.where(jnp.isnan(x), 0x7E00, half).astype(jnp.uint16).view(jnp.float16)


@op("quantize.rowwise")
def encode_rowwise(x: jax.Array, min_max: jax.Array | None, *, layout: Rowwise) -> jax.Array:
    x, top = x.astype(jnp.float32), 2**layout.bits - 1
    low, high = (x.min(1), x.max(1)) if min_max is None else min_max.T
    finite = jnp.isfinite(x).all(1) & _fits(low, high, layout)
    low = jnp.where(abs(low) < jnp.finfo(jnp.float32).tiny, 0, low)  # platforms differ on -0 and subnormals
    if layout.field_bytes == 4:
        bias, varies = low, high - low >= NARROWEST_RANGE
        scale = jnp.where(varies, divide(high - low, top), 0)
        inverse = jnp.where(varies, divide(top, high - low), 0)
    else:
        bias = to_half(low)
        low = bias.astype(jnp.float32)
        scale = to_half(divide(high - low, top))
        scale = jnp.where(scale == 0, 1, scale)
        inverse = jnp.sign(scale).astype(jnp.float32) * divide(1, abs(scale))
    codes = jnp.rint(jnp.clip((x - low[:, None]) * inverse[:, None], 0, top))
    codes = pad_to(jnp.where(finite[:, None], codes, 0), layout.code_bytes(x.shape[1]) * 8 // layout.bits)
    fields = jnp.stack([scale, bias], 1)
    fields = jnp.where(
        finite[:, None], fields.view(jnp.uint8), np.full((1, 2), np.nan, fields.dtype).view(np.uint8)
    )
    parts = [pack(codes, layout.bits), fields]
    return jnp.concatenate(parts[::-1] if layout.scale_first else parts, axis=1)


@op("quantize.rowwise")
def decode_rowwise(packed: jax.Array, *, layout: Rowwise, dim: int, dtype: Any) -> jax.Array:
    codes_at, fields_at = layout.starts(dim)
    codes = unpack(packed[:, codes_at : codes_at + layout.code_bytes(dim)], layout.bits)[:, :dim]
    fields = packed[:, fields_at : fields_at + 2 * layout.field_bytes].view(f"float{8 * layout.field_bytes}")
    scale, bias = jnp.split(fields.astype(jnp.float32), 2, axis=1)
    return narrow(codes.astype(jnp.float32) * scale + bias, dtype)
