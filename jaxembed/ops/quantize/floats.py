"""Small floats: 8-bit ones, alone or with a scale for each row, and the simulated MSFP."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.arithmetic.floats import bits_of, float_of
from jaxembed.backends.arithmetic.limits import narrow
from jaxembed.data import faults, validation
from jaxembed.data.validation import one_of
from jaxembed.ops.quantize import bits, checks


class Hfp8(NamedTuple):
    """An 8-bit float format with a configurable exponent, whose largest magnitude is `most`."""

    exponent_bits: int
    bias: int
    most: float

    @property
    def has_nan(self) -> bool:
        """Whether no value rounds to the last code, which then stands for NaN, as in e4m3fn and e5m2."""
        return self.most <= 2.0 ** (2**self.exponent_bits - 1 - self.bias) * (
            2 - 1.5 * 2.0 ** (self.exponent_bits - 7)
        )

    def encode_or_nan(self, x: jax.Array, hint: str | None) -> jax.Array:
        """Encodes `x`, using the last code for NaN and infinity.

        If `hint` is None, values past `most` are clamped. Otherwise they are an error that gives the hint,
        or NaN under `jit`.
        """
        size = abs(x.astype(jnp.float32))
        lost = ~jnp.isfinite(size)
        if hint is not None:
            checks.refuse("x", x, ~lost & (size > self.most), f"these floats end at {self.most:g}; {hint}")
            lost |= size > self.most
        if not self.has_nan:
            checks.refuse("x", x, lost, "this `max_value` leaves no code for NaN; lower it")
            return self.encode(x)
        return jnp.where(lost, np.uint8(_NAN), self.encode(x))

    def decode_or_nan(self, codes: jax.Array) -> jax.Array:
        return faults.spoil(self.decode(codes), self.has_nan and codes & _NAN == _NAN)

    def encode(self, x: jax.Array) -> jax.Array:
        if native := _NATIVE.get(self.exponent_bits):
            info = jnp.finfo(native)
            factor = 2.0 ** (self.bias + info.minexp - 1)
            if self.most * factor <= float(info.max):
                magnitude = jnp.fmin(abs(x.astype(jnp.float32)), self.most)
                return jnp.copysign(magnitude * factor, x.astype(jnp.float32)).astype(native).view(jnp.uint8)
        codes = bits.encode_float(x, self.exponent_bits, 7 - self.exponent_bits, self.bias, self.most)
        return codes.astype(jnp.uint8)

    def decode(self, codes: jax.Array) -> jax.Array:
        """Decodes with bit operations, because JAX's dtypes use their last codes for infinity or NaN."""
        return bits.decode_float(codes, self.exponent_bits, 7 - self.exponent_bits, self.bias)


_NAN = 0x7F
_NATIVE = {4: jnp.float8_e4m3fn, 5: jnp.float8_e5m2}
SCALED = {"e4m3": Hfp8(4, 15, 0.9375), "e5m2": Hfp8(5, 31, 0.875)}
_MOST_SCALED = 2.0**125  # past it, the scale of a row would be subnormal
_TRAILER = 8  # bytes after the codes of a row: a float32 scale and an int32


def quantize_hfp8(x: Any, exponent_bits: int = 4, bias: int = 7, max_value: float | None = None) -> jax.Array:
    """Each value as a byte with a sign, `exponent_bits` of exponent and the rest of fraction, as in FBGEMM.

    Rounding is to nearest, ties to even. With the defaults, the bytes of values up to 240 are those of
    `jnp.float8_e4m3fn`. A NaN or an infinity gets the last code, which decodes as NaN.

    Args:
      x: float32, bfloat16 or float16, with one axis or more.
      exponent_bits: from 1 to 6.
      bias: of the exponent, from 0 to 120.
      max_value: cuts off larger magnitudes, before rounding, as FBGEMM does. Without it the last exponent is
        unused, so that values end at 240 with the other defaults. A larger one is an error, or under `jit`,
        NaN. A `max_value` that rounds to the last code leaves none for NaN, which `jit` then cuts off too.

    >>> dequantize_hfp8(quantize_hfp8(jnp.array([0.3, -1000.0]), max_value=240))
    Array([   0.3125, -240.    ], dtype=float32)
    """
    hint = "lower `bias`, or pass `max_value` to cut values off" if max_value is None else None
    return _hfp8(exponent_bits, bias, max_value).encode_or_nan(
        lax.stop_gradient(checks.as_values("x", x)), hint
    )


def dequantize_hfp8(
    packed: Any,
    exponent_bits: int = 4,
    bias: int = 7,
    dtype: Any = jnp.float32,
    *,
    max_value: float | None = None,
) -> jax.Array:
    """The inverse of `quantize_hfp8`. It needs the same `max_value` if that rounds to the last code."""
    packed, dtype = checks.as_bytes("packed", packed), validation.float_dtype("dtype", dtype)
    values = _hfp8(exponent_bits, bias, max_value).decode_or_nan(packed)
    checks.check_decodable(values.astype, packed, dtype)
    return narrow(values, dtype)


def _hfp8(exponent_bits: Any, bias: Any, max_value: Any) -> Hfp8:
    exponent_bits = one_of("exponent_bits", exponent_bits, range(1, 7))
    if (bias := validation.whole_number("bias", bias, 0)) > 120:
        raise ValueError(f"`bias` is {bias}, but float32 cannot hold the values of one above 120; lower it.")
    largest = 2.0 ** (2**exponent_bits - 1 - bias) * (2 - 2.0 ** (exponent_bits - 7))
    most = largest / 2 if max_value is None else checks.positive_number("max_value", max_value)
    if most > largest:
        raise ValueError(f"`max_value` is {most}, but these floats end at {largest}; lower it, or `bias`.")
    return Hfp8(exponent_bits, bias, most)


def quantize_fp8_rowwise(x: Any, format: str = "e4m3", *, row_dim: int | None = None) -> jax.Array:
    """Packs the last axis of `x` into 8-bit floats that are scaled to fit it, with FBGEMM's bytes.

    A row is its codes, padded to a multiple of 4, a float32 scale, and an int32. One with a NaN or an
    infinity decodes as NaN. A magnitude above `2**125` is an error, or under `jit` makes its row NaN.

    Args:
      x: float32, bfloat16 or float16, with one axis or more.
      format: "e4m3", or for gradients, "e5m2".
      row_dim: a multiple of 4, for FBGEMM's padded form. The last axis is then cut into rows of this size,
        whose int32s tell how much of the last is padding.

    >>> dequantize_fp8_rowwise(quantize_fp8_rowwise(jnp.array([7.5, 1.0, -0.3])), dim=3)
    Array([ 7.5   ,  1.    , -0.3125], dtype=float32)
    """
    x, kind = checks.as_values("x", x), SCALED[one_of("format", format, SCALED)]
    dim = x.shape[-1]
    size = -(-dim // 4) * 4 if row_dim is None else _row_dim(row_dim)
    count = 1 if row_dim is None else -(-dim // size)
    if faults.can_raise(x := lax.stop_gradient(x)):
        too_large = jnp.isfinite(x) & (abs(x.astype(jnp.float32)) > _MOST_SCALED)
        checks.refuse("x", x, too_large, "scaled 8-bit floats end at 2**125; scale the values down")

    def encode(rows: jax.Array) -> jax.Array:
        values = bits.pad_to(rows.astype(jnp.float32), count * size).reshape(len(rows), count, size)
        finite = (abs(values) <= _MOST_SCALED).all(2, keepdims=True)
        # FBGEMM puts a lower bound on the largest magnitude, but only when there are more than 20 rows.
        floor = 1e-20 if row_dim is None and len(rows) > 20 else 0.0
        scale = bits.divide(kind.most, jnp.maximum(abs(values).max(2, keepdims=True), floor) + 1e-20)
        # The last row's int32 counts its padding, and each earlier row's is minus its distance to the last.
        # FBGEMM makes that distance one larger if the array has several rows and needs no padding.
        marks = np.arange(1 - count, 1, dtype=np.int32) - (len(rows) > 1 and dim % size == 0)
        marks[-1] = 0 if row_dim is None else count * size - dim
        scale_bits = jnp.where(finite, bits_of(scale), 0x7FC00000)
        trailer = jnp.concatenate(jnp.broadcast_arrays(scale_bits, jnp.asarray(marks)[:, None]), axis=2)
        return jnp.concatenate(
            [kind.encode(jnp.where(finite, values * scale, 0)), trailer.view(jnp.uint8)], 2
        )

    return checks.by_rows(encode, x, count * (size + _TRAILER), jnp.uint8)


def dequantize_fp8_rowwise(
    packed: Any,
    format: str = "e4m3",
    dtype: Any = jnp.float32,
    *,
    row_dim: int | None = None,
    dim: int | None = None,
) -> jax.Array:
    """The inverse of `quantize_fp8_rowwise`, given the same `format` and `row_dim`.

    Args:
      packed: uint8. With `row_dim`, it may be several results joined along the last axis.
      format: as in `quantize_fp8_rowwise`, as is `row_dim`.
      dtype: float32, bfloat16 or float16.
      dim: the last dim of the original, to drop the padding. With `row_dim` it is read from `packed`,
        except under `jit`, where it is required.
    """
    packed, kind = checks.as_bytes("packed", packed), SCALED[one_of("format", format, SCALED)]
    dtype, width = validation.float_dtype("dtype", dtype), packed.shape[-1]
    size = max(width - _TRAILER, 0) // 4 * 4 if row_dim is None else _row_dim(row_dim)
    count, extra = divmod(width, size + _TRAILER)
    if extra or (row_dim is None and count != 1):
        raise ValueError(
            f"The last axis of `packed` has {width} bytes, which are no whole rows of {size} codes and "
            f"{_TRAILER} more bytes. Pass the `row_dim` that it was quantized with."
        )
    rows = packed.reshape(*packed.shape[:-1], count, size + _TRAILER)
    values = kind.decode(rows[..., :size]) / rows[..., size : size + 4].view(jnp.float32)
    checks.check_decodable(values.astype, packed, dtype)
    values = narrow(values, dtype).reshape(*packed.shape[:-1], count * size)
    if row_dim is None:
        return values[..., : checks.decoded_dim(dim, width, size, lambda dim: -(-dim // 4) * 4 + _TRAILER)]
    return _without_padding(values, rows[..., -4:].view(jnp.int32), size, dim)


def _without_padding(values: jax.Array, marks: jax.Array, size: int, dim: Any) -> jax.Array:
    count = marks.shape[-2]
    pads = jnp.clip(marks.ravel()[:count], 0, size) if marks.size else jnp.zeros(count, jnp.int32)
    ends = jnp.cumsum(size - pads)
    stored = None if validation.is_traced(ends) or not marks.size else int(ends[-1])
    if dim is None and validation.is_traced(marks):
        raise ValueError("Under jit, `dim` is required with `row_dim`; pass the last dim of the original.")
    dim = stored if dim is None else validation.whole_number("dim", dim, 0)
    if dim is not None and (dim > count * size or stored not in (None, dim)):
        holds = f"at most {count * size}" if stored is None else stored
        raise ValueError(f"`dim` is {dim}, but `packed` holds {holds} values; pass the original's last dim.")
    if dim is not None and marks.size:
        values = faults.spoil(
            values, faults.found(ends[-1] != dim, f"`packed` does not hold `dim`, {dim}, values.")
        )
    if dim in (None, count * size):
        return values
    columns = jnp.arange(dim, dtype=pads.dtype)
    before = jnp.cumulative_sum(pads, dtype=pads.dtype, include_initial=True)
    skipped = before[jnp.searchsorted(ends, columns, side="right")]
    return jnp.take(values, columns + skipped, axis=-1)


def _row_dim(row_dim: Any) -> int:
    if (size := validation.whole_number("row_dim", row_dim, 4)) % 4:
        raise ValueError(f"`row_dim` must be a multiple of 4, but got {size}.")
    return size


def fake_quantize_msfp(x: Any, box_size: int, fraction_bits: int, bias: int, max_value: float) -> jax.Array:
    """Rounds `x` as Microsoft Floating Point would, keeping its dtype. Gradients pass straight through.

    Each `box_size` values along the last axis share `n`, their largest binary exponent. A value with exponent
    `e` is rounded, ties to even, to a multiple of `2 ** (n - fraction_bits + max(0, 1 - bias - e))`, and then
    cut off at `max_value`. A NaN or an infinity makes its box NaN.

    >>> fake_quantize_msfp(jnp.array([4.3, 0.6, 0.6, 0.1]), 2, 2, 15, 100.0)
    Array([4.   , 1.   , 0.625, 0.125], dtype=float32)
    """
    x, box_size = checks.as_values("x", x), validation.whole_number("box_size", box_size, 1)
    fraction_bits = one_of("fraction_bits", fraction_bits, range(1, 24))
    bias, dim = min(validation.whole_number("bias", bias, 0), 128), x.shape[-1]
    most = min(checks.positive_number("max_value", max_value), float(jnp.finfo(x.dtype).max))

    def simulate(rows: jax.Array) -> jax.Array:
        size = min(box_size, dim)
        boxes = bits.pad_to(rows.astype(jnp.float32), -(-dim // size) * size).reshape(len(rows), -1, size)
        exponents = (bits_of(boxes) >> 23 & 255) - 127
        step = exponents.max(2, keepdims=True) - fraction_bits + jnp.maximum(1 - bias - exponents, 0)
        step = jnp.clip(step, -126, 126)
        rounded = jnp.rint(boxes * float_of(127 - step << 23)) * float_of(127 + step << 23)
        rounded = jnp.where(jnp.isfinite(boxes).all(2, keepdims=True), rounded, jnp.nan)
        return jnp.clip(rounded, -most, most).reshape(len(rows), -1)[:, :dim].astype(x.dtype)

    return bits.straight_through(x, checks.by_rows(simulate, x, dim, x.dtype))
