"""Quantized formats, as the ops and their kernels share them."""

import dataclasses
from typing import Any, NamedTuple

import jax

CODE_BITS = {"int8": 8, "int4": 4, "int2": 2, "fp8": 8}  # of the formats of `PackedRows`
NARROWEST_RANGE = 2.0**-100  # a row that spans less counts as constant, which keeps its scale a normal number


class Mx4(NamedTuple):
    """Groups of 4-bit floats, each followed by a byte with the exponent of its scale."""

    group_size: int
    fraction_bits: int  # 1 for e2m1, 0 for e3m0

    @property
    def group_bytes(self) -> int:
        return self.group_size // 2 + 1

    @property
    def smallest_normal(self) -> float:
        return 1.0 if self.fraction_bits else 0.25

    def groups(self, dim: int) -> int:
        return -(-dim // self.group_size)


class Mx4Rounding(NamedTuple):
    """The exponent of a scale is read from the bits of its group's largest magnitude, plus an increment."""

    increment: int  # the least one, if it is random
    random_scale: bool
    random_values: bool


class Rowwise(NamedTuple):
    """Rows of integer codes with a scale and a bias."""

    bits: int
    field_bytes: int  # of the scale, and of the bias
    scale_first: bool
    alignment: int  # of the number of bytes of codes

    def code_bytes(self, dim: int) -> int:
        return -(-dim * self.bits // (8 * self.alignment)) * self.alignment

    def row_bytes(self, dim: int) -> int:
        return self.code_bytes(dim) + 2 * self.field_bytes

    def starts(self, dim: int) -> tuple[int, int]:
        """The first byte of the codes, and of the scale."""
        return (2 * self.field_bytes, 0) if self.scale_first else (0, self.code_bytes(dim))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedRows:
    """A stack of quantized tables.

    Scales lie apart from codes. That keeps rows aligned, and the scales of a table small enough to cache.
    """

    codes: Any  # uint32 [rows, words], the first code of a word in its lowest bits
    scales: Any  # uint32 [rows]: a float16 scale, and above it a float16 bias; None for "fp8"
    format: str = dataclasses.field(metadata={"static": True})
    dim: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.dim

    @property
    def words(self) -> int:
        """Of a row's codes."""
        return -(-self.dim * CODE_BITS[self.format] // 32)

    @property
    def row_bytes(self) -> int:
        return 4 * (self.words + (self.format != "fp8"))

    @property
    def is_whole(self) -> bool:
        """Whether the arrays are those that the format and the dim call for."""
        rows, words = self.shape[0], self.words
        shapes = [(rows, words)] if self.format == "fp8" else [(rows, words), (rows,)]
        return [(x.shape, x.dtype) for x in jax.tree.leaves(self)] == [(x, "uint32") for x in shapes]


type Stack = jax.Array | PackedRows


def format_of(stack: Any) -> str:
    return stack.format if isinstance(stack, PackedRows) else str(stack.dtype)
