"""Packing codes into bytes inside a kernel, and reading the rows of a stack in any format."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import triton
import triton.language as tl

from jaxembed.backends.arithmetic.limits import NAN_WORD, ROUNDED_UP
from jaxembed.backends.descriptors import LookupPlan
from jaxembed.backends.formats import CODE_BITS, PackedRows, Stack
from jaxembed.triton.widths import launches

_INTEGRAL = tl.constexpr(2.0**23)  # adding this to a small float leaves it, rounded, in the lowest bits
_NAN_WORD = tl.constexpr(NAN_WORD - 2**32)  # as an int32
_ROUNDED_UP = tl.constexpr(ROUNDED_UP)


@triton.jit
def pack(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Packs `[rows, columns]` int32 codes into bytes, with the first code in the lowest bits."""
    for level in tl.static_range(2):
        if BITS << level < 8:
            low, high = tl.split(tl.reshape(codes, (codes.shape[0], codes.shape[1] // 2, 2)))
            codes = low | high << (BITS << level)
    return codes.to(tl.uint8)


@triton.jit
def nearest_integer(x: tl.tensor) -> tl.tensor:
    """Rounds `0 <= x < 256`, ties to even, by adding, which a GPU does several times faster than a cast."""
    return (x + _INTEGRAL).to(tl.int32, bitcast=True) & 255


@triton.jit
def _field(words: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr, IS_FLOAT: tl.constexpr) -> tl.tensor:
    """Returns the value of the code at bit `SHIFT` of each word, as a float32."""
    if IS_FLOAT:  # moves the e4m3 bits into a float32, and then corrects for the different exponent bias
        placed = (words << (24 - SHIFT) >> 4) & -0x78100000
        factor = tl.where(words == _NAN_WORD, 0x7FC00000, 127 + 120 << 23)  # NaN, or 2**120
        value = placed.to(tl.float32, bitcast=True) * factor.to(tl.float32, bitcast=True)
    else:  # makes a float32 that equals a power of two plus the code, and then subtracts that power
        placed = (words >> SHIFT // 16 * 16) & ((1 << BITS) - 1 << SHIFT % 16) | (150 - SHIFT % 16 << 23)
        value = placed.to(tl.float32, bitcast=True) - (1 << 23 - SHIFT % 16)
    return value


@triton.jit
def _interleave(
    words: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    SHIFT: tl.constexpr,
    STEP: tl.constexpr,
    BITS: tl.constexpr,
    WORD_BITS: tl.constexpr,
    IS_FLOAT: tl.constexpr,
) -> tl.tensor:
    """Decodes the codes at bits `SHIFT`, `SHIFT + STEP` and so on, and stacks them in order on new axes."""
    if STEP == WORD_BITS:
        values = _field(words, SHIFT, BITS, IS_FLOAT)
        if bias is not None:
            values = values * scale + bias
        elif scale is not None:
            values = values * scale
    else:
        values = tl.join(
            _interleave(words, scale, bias, SHIFT, 2 * STEP, BITS, WORD_BITS, IS_FLOAT),
            _interleave(words, scale, bias, SHIFT + STEP, 2 * STEP, BITS, WORD_BITS, IS_FLOAT),
        )
    return values


@triton.jit
def unpack(
    words: tl.tensor, scale: tl.tensor, bias: tl.tensor, BITS: tl.constexpr, IS_FLOAT: tl.constexpr = False
) -> tl.tensor:
    """Returns `code * scale + bias` for each code in `[rows, words]`. No code moves to another thread."""
    WORD_BITS: tl.constexpr = words.dtype.primitive_bitwidth
    values = _interleave(words.to(tl.int32), scale, bias, 0, BITS, BITS, WORD_BITS, IS_FLOAT)
    return tl.reshape(values, (words.shape[0], words.shape[1] * (WORD_BITS // BITS)))


@triton.jit
def cut_off(size: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """Clamps magnitudes to `LARGEST`, or gives NaN if they are far past it, as `limits.narrow` does."""
    kept = tl.minimum(size, LARGEST, propagate_nan=tl.PropagateNan.ALL)
    if LARGEST < _ROUNDED_UP:
        kept = tl.where(size > _ROUNDED_UP, float("nan"), kept)
    return kept


@triton.jit
def halves(word: tl.tensor) -> tl.tuple:
    """Returns the two float16 numbers in a 32-bit word, as float32."""
    low = word.to(tl.int16).to(tl.float16, bitcast=True)
    high = (word >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def load_packed(
    codes: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    valid: tl.tensor,
    tile: tl.tensor,
    DIM: tl.constexpr,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Loads one tile of columns for `decode_packed`. Decoding is separate so that loads can overlap."""
    WORDS: tl.constexpr = (DIM * BITS + 31) // 32
    TILE: tl.constexpr = COLUMNS * BITS // 32
    word = tile * TILE + tl.arange(0, TILE)[None, :]
    loaded = (tl.load(codes + word + row.to(tl.int64) * WORDS, valid & (word < WORDS), 0),)
    if scales is not None:
        loaded = loaded + (tl.load(scales + row, valid, 0),)
    return loaded


@triton.jit
def decode_packed(loaded: tl.tuple, id_weight: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Decodes the result of `load_packed` to float32 rows, times `id_weight` unless that is None."""
    if len(loaded) == 1:
        values = unpack(loaded[0], id_weight, None, BITS, True)
    else:
        scale, bias = halves(loaded[1])
        if id_weight is not None:
            scale *= id_weight
            bias *= id_weight
        values = unpack(loaded[0], scale, bias, BITS)
    return values


@triton.jit
def dim_at(fact: tl.tensor, DIM: tl.constexpr, DIMS_DIFFER: tl.constexpr) -> tl.tensor:
    """Returns the dim that `fact` points to, in a form that tells the compiler how rows are aligned."""
    return tl.load(fact) // DIM * DIM if DIMS_DIFFER else DIM


def stack_launches(
    stacks: Sequence[Stack], plan: LookupPlan, kind: Callable[[int], Hashable]
) -> Iterator[tuple[list[int], dict[str, Any], dict[str, Any]]]:
    """Yields, for each launch that `plan` needs, the numbers of its stacks, their operands and constants.

    Float stacks share a launch if they have one dtype, and dims of one `kind`. `DIM` divides all of these
    dims, and `BITS` is 0. A quantized stack has a launch of its own.
    """

    def sharers(at: int) -> Hashable:
        stack = stacks[at]
        return at if isinstance(stack, PackedRows) else (stack.dtype, kind(stack.shape[1]))

    for chosen in launches(plan.stacks_read, sharers):
        first, dims = stacks[chosen[0]], {stacks[at].shape[1] for at in chosen}
        constants = {"DIM": math.gcd(*dims), "DIMS_DIFFER": len(dims) > 1, "BITS": 0}
        operands: dict[str, Any] = {"stacks": tuple(stacks[at] for at in chosen), "scales": None}
        if isinstance(first, PackedRows):
            operands, constants["BITS"] = (
                {"stacks": (first.codes,), "scales": first.scales},
                CODE_BITS[first.format],
            )
        yield chosen, operands, constants
