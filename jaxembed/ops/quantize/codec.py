"""One interface to the formats in which activations and gradients are sent between devices."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends import registry
from jaxembed.backends.arithmetic.limits import narrow
from jaxembed.data import validation
from jaxembed.data.validation import one_of
from jaxembed.ops.quantize import checks, floats, mx4, rowwise

_CASTS = ("float32", "bfloat16", "float16")
_FP8 = {"fp8": "e4m3", "fp8_e5m2": "e5m2"}
FORMATS = (*_CASTS, *_FP8, "int8", "mx4")


@dataclasses.dataclass(frozen=True)
class Codec:
    """Encodes the last axis of an array for sending. A flat array gets the bytes of FBGEMM's codec.

    Attributes:
      format: "float32", "bfloat16", "float16", "fp8", "fp8_e5m2" (for gradients), "int8" or "mx4".
      row_dim: how many values share a scale; the last row is filled up. For "fp8", None means no scale,
        so that values must lie within ±0.9375.
      loss_scale: for the 16-bit formats, a factor that keeps small gradients from becoming zero.
        In float16, magnitudes must then be at most `65504 / loss_scale`.
      rounding: for "mx4", as in `quantize_mx4`.
      implementation: for "int8" and "mx4", as in `quantize_rowwise` and `quantize_mx4`.

    >>> codec = Codec("mx4")
    >>> encoded = codec.encode(jnp.ones((5, 40)))
    >>> encoded.shape, codec.decode(encoded, 40).shape
    ((5, 34), (5, 40))
    """

    format: str
    _: dataclasses.KW_ONLY
    row_dim: int | None = 32
    loss_scale: float | None = None
    rounding: str = "even"
    implementation: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", checks.format_name("format", self.format, FORMATS))
        one_of("rounding", self.rounding, ("even", "nearest", "floor", "ceil"))
        registry.check_name(self.implementation)
        if self.format == "mx4":
            mx4.as_mx4(self.row_dim, "e2m1", "row_dim")
        elif self.row_dim is not None or self.format not in (*_CASTS, "fp8"):
            validation.whole_number("row_dim", self.row_dim, 1)
        if self.loss_scale is not None:
            object.__setattr__(self, "loss_scale", checks.positive_number("loss_scale", self.loss_scale))
            if self.format not in _CASTS[1:]:
                raise ValueError(f"`loss_scale` is for float16 and bfloat16; leave it out for {self.format}.")

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of what `encode` returns."""
        return jnp.dtype(self.format if self.format in _CASTS else jnp.uint8)

    def encoded_size(self, dim: int) -> int:
        """The last dim of the encoding of `dim` values."""
        values = jax.ShapeDtypeStruct((validation.whole_number("dim", dim, 0),), jnp.float32)
        return jax.eval_shape(self.encode, values).shape[0]

    def encode(self, x: Any) -> jax.Array:
        """The array to send in the place of `x`.

        A value that is too large for the format is an error, or under `jit`, decodes as NaN. FBGEMM cuts
        such values off; for that, clip them first. NaN and infinity decode as one of those.
        """
        x = lax.stop_gradient(checks.as_values("x", x))
        if self.format in _CASTS:
            values, most = x.astype(jnp.float32), float(jnp.finfo(self.dtype).max)
            scaled = values * (self.loss_scale or 1)
            lost = jnp.isfinite(values) & (abs(scaled) > most)
            hint = "lower `loss_scale`, or use another format"
            checks.refuse("x", x, lost, f"this codec ends at {most / (self.loss_scale or 1):g}; {hint}")
            return jnp.where(lost, jnp.nan, scaled).astype(self.dtype)
        if self.row_dim is None:
            return floats.SCALED["e4m3"].encode_or_nan(
                x, "give the codec a `row_dim`, so that it scales them"
            )
        if self.format == "mx4":
            return mx4.quantize_mx4(x, self.row_dim, self.rounding, implementation=self.implementation)
        if missing := -x.shape[-1] % self.row_dim:  # zeros could widen the last row's range
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)], mode="edge")
        rows = x.reshape(*x.shape[:-1], x.shape[-1] // self.row_dim, self.row_dim)
        if self.format == "int8":
            encoded = rowwise.quantize_rowwise(rows, alignment=4, implementation=self.implementation)
        else:
            encoded = floats.quantize_fp8_rowwise(rows, _FP8[self.format])
        return lax.collapse(encoded, -2)

    def decode(self, encoded: Any, dim: int, dtype: Any = jnp.float32) -> jax.Array:
        """The inverse of `encode`, for an original whose last dim was `dim`."""
        encoded = (checks.as_values if self.format in _CASTS else checks.as_bytes)("encoded", encoded)
        dtype, size = validation.float_dtype("dtype", dtype), self.encoded_size(dim)
        if (encoded.dtype, encoded.shape[-1]) != (self.dtype, size):
            raise ValueError(
                f"`encoded` is {encoded.dtype}{list(encoded.shape)}, but {dim} values are {size} of "
                f"{self.dtype} in this codec. Pass the original's last dim, to the codec that encoded it."
            )
        if self.format in _CASTS:
            values = encoded.astype(jnp.float32) / (self.loss_scale or 1)
            checks.check_decodable(values.astype, encoded, dtype)
            return narrow(values, dtype)
        if self.row_dim is None:
            return floats.SCALED["e4m3"].decode_or_nan(encoded).astype(dtype)
        if self.format == "mx4":
            return mx4.dequantize_mx4(
                encoded, self.row_dim, dtype, dim=dim, implementation=self.implementation
            )
        rows = encoded.reshape(*encoded.shape[:-1], -(-dim // self.row_dim), self.encoded_size(1))
        if self.format == "int8":
            values = rowwise.dequantize_rowwise(
                rows, 8, dtype, dim=self.row_dim, alignment=4, implementation=self.implementation
            )
        else:
            values = floats.dequantize_fp8_rowwise(rows, _FP8[self.format], dtype, dim=self.row_dim)
        return lax.collapse(values, -2)[..., :dim]


def as_codec(argument: str, given: Any) -> Codec:
    """Converts an argument that is either a codec or the name of a format to a codec."""
    return given if isinstance(given, Codec) else Codec(checks.format_name(argument, given, FORMATS))
