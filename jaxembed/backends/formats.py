"""Descriptions of the quantized formats, which the ops and their kernels share."""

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
    """How MX4 rounds.

    The increment is added to the bits of a group's largest magnitude, and the scale comes from the exponent
    of that sum.
    """

    increment: int  # with `random_scale`, this is the smallest increment
    random_scale: bool
    random_values: bool


class Rowwise(NamedTuple):
    """Rows of integer codes with a scale and a bias."""

    bits: int
    field_bytes: int  # the size of the scale, which is also that of the bias
    scale_first: bool
    alignment: int  # the codes of a row are padded to a multiple of this many bytes

    def code_bytes(self, dim: int) -> int:
        return -(-dim * self.bits // (8 * self.alignment)) * self.alignment

    def row_bytes(self, dim: int) -> int:
        return self.code_bytes(dim) + 2 * self.field_bytes

    def starts(self, dim: int) -> tuple[int, int]:
        """Returns the byte offsets, within a row, of the codes and of the scale."""
        return (2 * self.field_bytes, 0) if self.scale_first else (0, self.code_bytes(dim))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedRows:
    """A stack of quantized tables.

    Scales and codes are separate arrays. That keeps each row of codes aligned, and keeps a table's scales
    compact enough to stay in the GPU's cache.
    """

    codes: Any  # uint32 [rows, words], the first code of a word in its lowest bits
    scales: Any  # uint32 [rows]: a float16 scale in the low half, a float16 bias in the high; None for "fp8"
    format: str = dataclasses.field(metadata={"static": True})
    dim: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.dim

    @property
    def words(self) -> int:
        """The number of 32-bit words that hold the codes of one row."""
        return -(-self.dim * CODE_BITS[self.format] // 32)

    @property
    def row_bytes(self) -> int:
        return 4 * (self.words + (self.format != "fp8"))

    @property
    def is_whole(self) -> bool:
        """Whether the arrays have the shapes and dtypes that the format and the dim require."""
        rows, words = self.shape[0], self.words
        shapes = [(rows, words)] if self.format == "fp8" else [(rows, words), (rows,)]
        return [(x.shape, x.dtype) for x in jax.tree.leaves(self)] == [(x, "uint32") for x in shapes]


type Stack = jax.Array | PackedRows


def format_of(stack: Any) -> str:
    return stack.format if isinstance(stack, PackedRows) else str(stack.dtype)
