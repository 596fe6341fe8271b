"""Emits the code that reads and writes a row in each format. Addresses are int64 and count bytes."""

from typing import Any

import numpy as np
from llvmlite import ir

from jaxembed.backends.arithmetic.limits import NAN_WORD
from jaxembed.backends.arithmetic.rounding import random_bits
from jaxembed.backends.formats import CODE_BITS
from jaxembed.numba.lanes import BYTE, FLOAT, HALF, INT, SHORT, Value, call, mangled

_STORED = {"float32": FLOAT, "float16": HALF, "bfloat16": SHORT, "int32": INT, "bool": BYTE}
BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int32": 32, "bool": 8, **CODE_BITS}


def in_row(count: Value, width: int) -> Value:
    """Marks the first `count` of `width` lanes."""
    return count.constant(range(width)).compare("<", count)


def load_elements(address: Value, element: ir.Type, count: Value, width: int | None) -> Value:
    """Reads `count` elements into `width` lanes, whose others are zero. Without a width, it reads one."""
    builder, kind = address.builder, ir.VectorType(element, width) if width else element
    pointer = builder.inttoptr(address.ir, kind.as_pointer())
    if not width:
        return address.holding(builder.load(pointer, align=1))
    operands = pointer, INT(1), in_row(count, width).ir, kind(None)
    return address.holding(call(builder, f"llvm.masked.load.{mangled(kind)}.p0", kind, *operands))


def load(format: str, address: Value, count: Value, width: int | None, scales: Any = None) -> Value:
    """Reads a row, with floats as float32. `scales` is its word of `PackedRows.scales`.

    The lanes from `count` on are meaningless if the format has scales, and otherwise zero.
    """
    if format in _STORED:
        return widen(load_elements(address, _STORED[format], count, width), format)
    assert width
    bits = CODE_BITS[format]
    per_word = 32 // bits
    words = load_elements(
        address, INT, (count + (per_word - 1)) >> (per_word.bit_length() - 1), width // per_word
    )
    lanes = np.arange(width)
    if bits == 8:
        codes = words.holding(words.builder.bitcast(words.ir, ir.VectorType(BYTE, width)))
    else:
        codes = (words.pick(lanes // per_word) >> lanes % per_word * bits) & (2**bits - 1)
    if format == "fp8":  # its bits are the highest of a float16, but for one bit of the exponent
        codes = codes.cast("zext", SHORT)
        values = widen((((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).cast("bitcast", HALF), "float16") * 256
        return words.compare("!=", NAN_WORD).pick(lanes // per_word).choose(values, np.nan)
    scale, bias = (
        widen(x.cast("trunc", SHORT).cast("bitcast", HALF), "float16") for x in (scales, scales >> 16)
    )
    return codes.cast("uitofp", FLOAT).call("fmuladd", scale, bias)


def store(format: str, address: Value, count: Value, value: Value) -> None:
    """Writes the first `count` lanes of `value`, or one number, rounding to nearest."""
    value, builder = narrow(value, format), address.builder
    pointer = builder.inttoptr(address.ir, value.ir.type.as_pointer())
    if value.width:
        name = f"llvm.masked.store.{mangled(value.ir.type)}.p0"
        call(builder, name, ir.VoidType(), value.ir, pointer, INT(1), in_row(count, value.width).ir)
    else:
        builder.store(value.ir, pointer, align=1)


def widen(stored: Value, format: str) -> Value:
    if format == "bfloat16":
        return (stored.cast("zext", INT) << 16).cast("bitcast", FLOAT)
    if format == "float16":
        return stored.cast("fpext", FLOAT)
    return stored.compare("!=", 0) if format == "bool" else stored


def narrow(value: Value, format: str) -> Value:
    if format == "bfloat16":
        bits = value.cast("bitcast", INT)
        nearest = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
        return value.compare("==", value).choose(nearest, 0x7FC0).cast("trunc", SHORT)
    if format == "float16":
        return value.cast("fptrunc", HALF)
    return value.cast("zext", BYTE) if format == "bool" else value


def round_stochastically(x: Value, format: str, row: Any, columns: Any, seed: Any) -> Value:
    """Returns what `rounding.round_stochastically` gives for the same random bits, but still as float32."""
    noise: Any = random_bits(row, columns, seed)

    def add_and_truncate(x: Value, dropped: int) -> Value:
        return ((x.cast("bitcast", INT) + (noise >> 32 - dropped)) & -(2**dropped)).cast("bitcast", FLOAT)

    if format == "bfloat16":
        rounded = add_and_truncate(x, 16)
    else:
        shift = x.compare("<", 0).choose(x.constant(-(2.0**-14)), 2.0**-14)
        shift = x.call("fabs").compare("<", 2.0**-14).choose(shift, 0)
        rounded = add_and_truncate(x + shift, 13) - shift
    return x.compare("==", x).choose(rounded, x)
