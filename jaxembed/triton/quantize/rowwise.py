"""Kernels that encode and decode the row-wise integer formats."""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.backends.formats import NARROWEST_RANGE, Rowwise
from jaxembed.triton.launch import launch
from jaxembed.triton.quantize import tuning
from jaxembed.triton.quantize.codes import cut_off, halves, nearest_integer, pack, unpack

_NARROWEST_RANGE = tl.constexpr(NARROWEST_RANGE)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _tile(rows: int, PARTS: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Returns this program's rows, their mask, and which of the `PARTS` of a wide row it handles."""
    first = (tl.program_id(0) // PARTS).to(tl.int64) * ROWS
    exists = tl.arange(0, ROWS)[:, None] < tl.minimum(rows - first, ROWS).to(tl.int32)
    part = 0
    if PARTS > 1:
        part = (tl.program_id(0) % PARTS).to(tl.int64)
    return first + tl.arange(0, ROWS)[:, None], exists, part


@triton.jit
def _to_half(x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, -65504.0), 65504.0).to(tl.float16)


@triton.jit
def _store_word(target: tl.tensor, word: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr) -> None:
    if ALIGNED:
        tl.store(target.to(tl.pointer_type(tl.int32)), word, mask)
    else:
        for byte in tl.static_range(4):
            tl.store(target + byte, (word >> 8 * byte).to(tl.uint8), mask)


@triton.jit
def _load_word(source: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    if ALIGNED:
        word = tl.load(source.to(tl.pointer_type(tl.int32)), mask, 0)
    else:
        word = tl.load(source, mask, 0).to(tl.int32)
        for byte in tl.static_range(1, 4):
            word |= tl.load(source + byte, mask, 0).to(tl.int32) << 8 * byte
    return word


@triton.jit
def encode_rows(
    x: tl.tensor,
    min_max: tl.tensor,
    rows: int,
    packed: tl.tensor,
    DIM: tl.constexpr,
    BITS: tl.constexpr,
    FIELD_BYTES: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    CODES_AT: tl.constexpr,
    FIELDS_AT: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    TOP: tl.constexpr = 2.0**BITS - 1
    row, exists, part = _tile(rows, PARTS, ROWS)
    column = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_row = (column < DIM) | (DIM == PARTS * COLUMNS)
    values = tl.load(x + row * DIM + column, exists & in_row, 0.0).to(tl.float32)
    if min_max is None:
        low = tl.min(tl.where(in_row, values, _INFINITY), 1, keep_dims=True)
        seen = tl.where(values == values, values, _INFINITY)  # `tl.max` would ignore a NaN
        high = tl.max(tl.where(in_row, seen, -_INFINITY), 1, keep_dims=True)
    else:
        low = tl.load(min_max + 2 * row, exists, 0.0)
        high = tl.load(min_max + 2 * row + 1, exists, 0.0)
    finite = (low <= high) & (high - low < _INFINITY)
    if FIELD_BYTES == 2:
        finite &= (tl.abs(low) <= 65504.0) & (high - low <= 65504.0 * TOP)
    low = tl.where(tl.abs(low) < 2.0**-126, 0.0, low)

    top = tl.full((ROWS, 1), TOP, tl.float32)
    target = packed + row * (CODE_BYTES + 2 * FIELD_BYTES)
    if FIELD_BYTES == 4:  # every part of a wide row writes the same scale and bias
        bias = low
        varies = high - low >= _NARROWEST_RANGE
        span = tl.where(varies, high - low, 1.0)  # which also keeps the divisions off their slow path
        scale = tl.where(varies, tl.div_rn(span, top), 0.0).to(tl.int32, bitcast=True)
        inverse = tl.where(varies, tl.div_rn(top, span), 0.0)
        _store_word(target + FIELDS_AT, tl.where(finite, scale, 0x7FC00000), exists, CODE_BYTES % 4 == 0)
        word = tl.where(finite, bias.to(tl.int32, bitcast=True), 0x7FC00000)
    else:
        bias = _to_half(low).to(tl.float32)
        scale = _to_half(tl.div_rn(high - bias, top)).to(tl.float32)
        scale = tl.where(scale == 0, 1.0, scale)
        inverse = tl.div_rn(tl.full((ROWS, 1), 1.0, tl.float32), scale)
        word = scale.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
        word |= bias.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32) << 16
        word = tl.where(finite, word, 0x7E007E00)
    _store_word(target + FIELDS_AT + 2 * FIELD_BYTES - 4, word, exists, CODE_BYTES % 4 == 0)

    codes = nearest_integer(tl.minimum(tl.maximum((values - bias) * inverse, 0.0), TOP))
    byte = part * (COLUMNS * BITS // 8) + tl.arange(0, COLUMNS * BITS // 8)[None, :]
    written = exists & ((byte < CODE_BYTES) | (CODE_BYTES == PARTS * COLUMNS * BITS // 8))
    tl.store(target + CODES_AT + byte, pack(tl.where(finite & in_row, codes, 0), BITS), written)


@triton.jit
def decode_rows(
    packed: tl.tensor,
    rows: int,
    output: tl.tensor,
    DIM: tl.constexpr,
    BITS: tl.constexpr,
    FIELD_BYTES: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    CODES_AT: tl.constexpr,
    FIELDS_AT: tl.constexpr,
    LARGEST: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, exists, part = _tile(rows, PARTS, ROWS)
    source = packed + row * (CODE_BYTES + 2 * FIELD_BYTES)
    byte = part * (COLUMNS * BITS // 8) + tl.arange(0, COLUMNS * BITS // 8)[None, :]
    read = exists & ((byte < CODE_BYTES) | (CODE_BYTES == PARTS * COLUMNS * BITS // 8))
    codes = tl.load(source + CODES_AT + byte, read, 0)
    word = _load_word(source + FIELDS_AT, exists, CODE_BYTES % 4 == 0)
    if FIELD_BYTES == 4:
        scale = word.to(tl.float32, bitcast=True)
        bias = _load_word(source + FIELDS_AT + 4, exists, CODE_BYTES % 4 == 0).to(tl.float32, bitcast=True)
    else:
        scale, bias = halves(word)
    values = unpack(codes, scale, bias, BITS)
    if LARGEST is not None:
        size = cut_off(tl.abs(values), LARGEST)
        values = tl.where(tl.abs(values) < _INFINITY, tl.where(values < 0, -size, size), values)
    column = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    written = exists & ((column < DIM) | (DIM == PARTS * COLUMNS))
    tl.store(output + row * DIM + column, values.to(output.dtype.element_ty), written)


def _launch(
    kernel: Any, rows: int, dim: int, layout: Rowwise, reads: dict[str, Any], **rest: Any
) -> jax.Array:
    codes_at, fields_at = layout.starts(dim)
    padded = layout.code_bytes(dim) * 8 // layout.bits
    tile = tuning.for_streaming(padded, rows)
    parts = triton.cdiv(padded, tile.columns)
    (output,) = launch(
        kernel,
        triton.cdiv(rows, tile.rows) * parts,
        reads=reads | {"rows": rows},
        DIM=dim,
        BITS=layout.bits,
        FIELD_BYTES=layout.field_bytes,
        CODE_BYTES=layout.code_bytes(dim),
        CODES_AT=codes_at,
        FIELDS_AT=fields_at,
        PARTS=parts,
        **tile.settings,
        **rest,
    )
    return output


def encode_rowwise(x: jax.Array, min_max: jax.Array | None, *, layout: Rowwise) -> jax.Array:
    rows, dim = x.shape
    if min_max is not None or dim > tuning.WIDEST_ROW:  # the kernel then does not look for NaN itself
        min_max = jnp.stack([x.min(1), x.max(1)], 1).astype(jnp.float32) if min_max is None else min_max
        min_max = jnp.where(jnp.isfinite(x).all(1, keepdims=True), min_max, jnp.nan)
    writes = {"packed": jax.ShapeDtypeStruct((rows, layout.row_bytes(dim)), jnp.uint8)}
    return _launch(encode_rows, rows, dim, layout, {"x": x, "min_max": min_max}, writes=writes)


def decode_rowwise(packed: jax.Array, *, layout: Rowwise, dim: int, dtype: Any) -> jax.Array:
    writes = {"output": jax.ShapeDtypeStruct((len(packed), dim), dtype)}
    largest = None if dtype == jnp.float32 else float(jnp.finfo(dtype).max)
    return _launch(decode_rows, len(packed), dim, layout, {"packed": packed}, writes=writes, LARGEST=largest)
