"""MX4: groups of 4-bit floats that share a power of two as their scale."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends import registry
from jaxembed.backends.arithmetic.floats import MAGNITUDE, ONE, bits_of
from jaxembed.backends.arithmetic.limits import mx4_value
from jaxembed.backends.arithmetic.mx4 import code_of, scale_of
from jaxembed.backends.arithmetic.rounding import random_bits
from jaxembed.backends.dispatch import op
from jaxembed.backends.formats import Mx4, Mx4Rounding
from jaxembed.data import validation
from jaxembed.data.validation import one_of
from jaxembed.ops.quantize import bits, checks

_FRACTION_BITS = {"e2m1": 1, "e3m0": 0}
_ABOVE_ROOT_OF_TWO = 0x3504F4  # the fraction bits of the smallest float32 above the square root of 2


def quantize_mx4(
    x: Any,
    group_size: int = 32,
    rounding: str = "even",
    *,
    format: str = "e2m1",
    key: jax.Array | None = None,
    stochastic_casting: bool = True,
    implementation: str | None = None,
) -> jax.Array:
    """Packs the last axis of `x` into MX4, with FBGEMM's bytes.

    A group takes `group_size / 2` bytes of codes and then one for its scale. The last is padded with zeros.
    Values go to the nearest code, ties away from zero. A group with a NaN or an infinity decodes as NaN.

    Args:
      x: float32, bfloat16 or float16, with one axis or more.
      group_size: an even number from 8 to 128.
      rounding: how a group's largest magnitude is rounded to a power of two to find the scale: "even",
        "nearest", "floor", "ceil", or with a `key`, "stochastic".
      format: "e2m1", whose magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6; or "e3m0", with 0 and the powers
        of two from 0.25 to 16. Without a `key`, e3m0 sends all below 0.25 to zero, as FBGEMM does.
      key: a JAX random key, to round values up or down so that each decodes to itself on average.
        A scale is then raised if its group's largest value would be cut off.
      stochastic_casting: False keeps the `key` for the scale alone.
      implementation: "xla", "triton" or "pallas"; None picks the fastest that can run.

    >>> quantize_mx4(jnp.array([0.5, 1, 1.5, 2, 3, 4, 6, -6]), 8).tobytes().hex(" ")
    '21 43 65 f7 7f'
    """
    registry.check_name(implementation)
    x, mx4 = checks.as_values("x", x), as_mx4(group_size, format)
    random_values = validation.as_flag("stochastic_casting", stochastic_casting) and key is not None
    how = _rounding(rounding, mx4, random_values)
    if how.random_scale and key is None:
        raise ValueError('rounding="stochastic" needs a `key`; pass key=jax.random.key(seed).')
    seeds = jax.random.bits(validation.check_key(key), (2,), jnp.uint32) if any(how[1:]) else None

    def encode(rows: jax.Array) -> jax.Array:
        return encode_mx4(rows, seeds, mx4=mx4, how=how, implementation=implementation)

    return checks.by_rows(encode, x, mx4.groups(x.shape[-1]) * mx4.group_bytes, jnp.uint8)


def dequantize_mx4(
    packed: Any,
    group_size: int = 32,
    dtype: Any = jnp.float32,
    *,
    format: str = "e2m1",
    dim: int | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The inverse of `quantize_mx4`, given the same `group_size` and `format`.

    Args:
      packed: uint8, with whole groups along its last axis.
      group_size: as in `quantize_mx4`, as are the arguments not listed here.
      dtype: float32, bfloat16 or float16.
      dim: the last dim of the original, to drop the padding.

    >>> dequantize_mx4(quantize_mx4(jnp.array([1.0, 2.9, -12.0])), dim=3)
    Array([  1.,   3., -12.], dtype=float32)
    """
    registry.check_name(implementation)
    packed, mx4 = checks.as_bytes("packed", packed), as_mx4(group_size, format)
    dtype, width = validation.float_dtype("dtype", dtype), packed.shape[-1]
    if width % mx4.group_bytes:
        raise ValueError(
            f"The last axis of `packed` has {width} bytes, which is no multiple of the {mx4.group_bytes} "
            f"in a group of {mx4.group_size}. Pass the `group_size` that it was quantized with."
        )
    most = width // mx4.group_bytes * mx4.group_size
    dim = checks.decoded_dim(dim, width, most, lambda dim: mx4.groups(dim) * mx4.group_bytes)

    def decode(dtype: Any) -> jax.Array:
        rows = functools.partial(decode_mx4, mx4=mx4, dim=dim, dtype=dtype, implementation=implementation)
        return checks.by_rows(rows, packed, dim, dtype)

    checks.check_decodable(decode, packed, dtype)
    return decode(dtype)


def fake_quantize_mx4(
    x: Any,
    group_size: int = 32,
    rounding: str = "even",
    *,
    format: str = "e2m1",
    key: jax.Array | None = None,
    stochastic_casting: bool = True,
    implementation: str | None = None,
) -> jax.Array:
    """`x` after a round trip through `quantize_mx4`, for quantization-aware training.

    The result has the shape and dtype of `x`, and gradients pass straight through.

    >>> jax.value_and_grad(lambda x: fake_quantize_mx4(x).sum())(jnp.array([2.9, 6.0]))
    (Array(9., dtype=float32), Array([1., 1.], dtype=float32))
    """
    x = checks.as_values("x", x)
    options: dict[str, Any] = {"format": format, "implementation": implementation}
    packed = quantize_mx4(x, group_size, rounding, key=key, stochastic_casting=stochastic_casting, **options)
    return bits.straight_through(x, dequantize_mx4(packed, group_size, x.dtype, dim=x.shape[-1], **options))


def as_mx4(group_size: Any, format: Any, name: str = "group_size") -> Mx4:
    group_size = validation.whole_number(name, group_size, 1)
    if group_size % 2 or not 8 <= group_size <= 128:
        raise ValueError(f"`{name}` must be an even number from 8 to 128 for MX4, but got {group_size}.")
    return Mx4(group_size, _FRACTION_BITS[one_of("format", format, _FRACTION_BITS)])


def _rounding(name: Any, mx4: Mx4, random_values: bool) -> Mx4Rounding:
    increments = {
        "even": (ONE >> mx4.fraction_bits + 1) - 1,
        "nearest": ONE - _ABOVE_ROOT_OF_TWO,
        "floor": 0,
        "ceil": ONE - 1,
        "stochastic": 0,
    }
    increment = increments[one_of("rounding", name, increments)]
    if random_values and mx4.fraction_bits:  # e2m1 ends at 1.5 times a power of two; e3m0 has room to spare
        increment = max(increment, ONE // 2 - 1)
    return Mx4Rounding(increment, name == "stochastic", random_values)


@op("quantize.mx4")
def encode_mx4(x: jax.Array, seeds: jax.Array | None, *, mx4: Mx4, how: Mx4Rounding) -> jax.Array:
    values = bits_of(bits.pad_to(x, mx4.groups(x.shape[1]) * mx4.group_size)).reshape(-1, mx4.group_size)

    def noise(seed: int, columns: int) -> jax.Array:
        assert seeds is not None
        groups, columns_ = lax.iota(jnp.uint32, len(values))[:, None], lax.iota(jnp.uint32, columns)
        return random_bits(groups, columns_[None], seeds[seed])

    largest = (values & MAGNITUDE).max(1, keepdims=True)
    scale = scale_of(largest, noise(0, 1) if how.random_scale else None, mx4, how)
    codes = code_of(values, scale, noise(1, mx4.group_size) if how.random_values else None, mx4)
    return jnp.concatenate([bits.pack(codes, 4), scale.astype(jnp.uint8)], axis=1).reshape(len(x), -1)


@op("quantize.mx4")
def decode_mx4(packed: jax.Array, *, mx4: Mx4, dim: int, dtype: Any) -> jax.Array:
    groups = packed.reshape(-1, mx4.group_bytes)
    codes, scale = bits.unpack(groups[:, :-1], 4).astype(jnp.int32), groups[:, -1:].astype(jnp.int32)
    return mx4_value(codes, scale, mx4, dtype).reshape(len(packed), -1)[:, :dim]
