"""Matrix products on the tensor cores, at a precision given in JAX's terms."""

from typing import Any

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import lax

from jaxembed.backends.registry import UnsupportedCase, triton_is_interpreted

_INTERPRETED = tl.constexpr(triton_is_interpreted())
_FOR_FLOAT32 = {
    lax.Precision.DEFAULT: "tf32",
    lax.Precision.HIGH: "tf32",
    lax.Precision.HIGHEST: "ieee",
    lax.DotAlgorithmPreset.DEFAULT: "tf32",
    lax.DotAlgorithmPreset.TF32_TF32_F32: "tf32",
    lax.DotAlgorithmPreset.TF32_TF32_F32_X3: "tf32x3",
    lax.DotAlgorithmPreset.F32_F32_F32: "ieee",
}
_NATIVE = {"bfloat16": lax.DotAlgorithmPreset.BF16_BF16_F32, "float16": lax.DotAlgorithmPreset.F16_F16_F32}


def check_float(dtype: Any) -> None:
    """Declines any other dtype, such as float64, because the kernels compute in float32."""
    if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise UnsupportedCase(f"the Triton kernel takes float32, bfloat16 or float16, but got {dtype}.")


def arithmetic(dtype: Any, precision: Any) -> str | None:
    """Returns Triton's `input_precision` for float32, or None for 16-bit floats, whose products are exact."""
    check_float(dtype)
    if precision in _FOR_FLOAT32:
        return _FOR_FLOAT32[precision] if dtype == jnp.float32 else None
    if precision != _NATIVE.get(dtype.name):
        raise UnsupportedCase(f"the Triton kernel cannot multiply {dtype} with precision={precision}.")
    return None


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, ARITHMETIC: tl.constexpr) -> tl.tensor:
    """Returns `total + a @ b` in float32. `total` may be None."""
    if _INTERPRETED:  # the interpreter would multiply the bits of bfloat16 values as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=ARITHMETIC)


@triton.jit
def read(
    source: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads a `[ROWS, WIDTH]` tile of a row-major matrix, with zeros outside its first `count` by `width`."""
    down, across = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    return tl.load(source + (down * stride + across), (down < count) & (across < width), 0.0)


@triton.jit
def write(
    target: tl.tensor, tile: tl.tensor, kept: tl.tensor, count: tl.tensor, width: tl.tensor, stride: tl.tensor
) -> None:
    """Stores the first `count` by `width` of a tile, with zeros for the rows from `kept` on."""
    down, across = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tile = tl.where(down < kept, tile, 0.0).to(target.dtype.element_ty)
    tl.store(target + (down * stride + across), tile, (down < count) & (across < width))
