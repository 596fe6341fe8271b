"""The quantized formats as NumPy loops over one row, sharing no code with the library."""

import math

import numpy as np

GRIDS = {"e2m1": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]), "e3m0": np.array([0, 0.25, 0.5, 1, 2, 4, 8, 16])}
f32 = np.float32


def each_row(function, x, *arguments, **options):
    rows = [function(row, *arguments, **options) for row in np.asarray(x).reshape(-1, np.shape(x)[-1])]
    return np.array(rows).reshape(*np.shape(x)[:-1], -1)


def _pack(codes, bits, size):
    number = sum(int(code) << bits * at for at, code in enumerate(codes))
    return number.to_bytes(size, "little")


def _unpack(data, bits, count):
    number = int.from_bytes(bytes(data), "little")
    return np.array([number >> bits * at & 2**bits - 1 for at in range(count)])


def mx4_bytes(row, size, rounding, format):
    grid, data = GRIDS[format], b""
    for first in range(0, len(row), size):
        group = row[first : first + size].astype(np.float64)
        fraction, exponent = math.frexp(abs(group).max())
        limit = {"floor": 2, "ceil": 1, "nearest": 2**0.5, "even": 1.75 if format == "e2m1" else 1.5}[
            rounding
        ]
        exponent += (2 * fraction > limit) - 1 - int(format[1])
        exponent = min(max(exponent, -127), 125) if group.any() else -127
        codes = []
        for value in group:
            scaled = abs(value) / 2.0**exponent
            code = 7 - abs(grid[::-1] - scaled).argmin()  # of two, the larger
            codes.append((0 if format == "e3m0" and scaled < 0.25 else code) + 8 * np.signbit(value))
        data += _pack(codes, 4, size // 2) + bytes([exponent + 127])
    return np.frombuffer(data, np.uint8)


def mx4_values(data, size, format):
    values = []
    for group in data.reshape(-1, size // 2 + 1):
        for code in _unpack(group[:-1], 4, size):
            values.append((-1.0) ** (code // 8) * GRIDS[format][code % 8] * 2.0 ** (int(group[-1]) - 127))
    return values


def rowwise_bytes(row, bits, scale_dtype, scale_first=False, alignment=1):
    row, top = row.astype(f32), f32(2**bits - 1)
    if scale_dtype == "float32":
        bias, span = row.min(), row.max() - row.min()
        scale, inverse = span / top, top / span if span else f32(0)
    else:
        bias = f32(np.float16(row.min()))
        scale = f32(np.float16((row.max() - bias) / top)) or f32(1)
        inverse = f32(1) / scale
    codes = np.clip(np.rint((row - bias) * inverse), 0, top)
    codes = _pack(codes, bits, math.ceil(len(row) * bits / 8 / alignment) * alignment)
    fields = np.array([scale, bias], scale_dtype).tobytes()
    return np.frombuffer(fields + codes if scale_first else codes + fields, np.uint8)


def rowwise_values(data, dim, bits, scale_dtype, scale_first=False, alignment=1):
    size = 2 * np.dtype(scale_dtype).itemsize
    fields, codes = (data[:size], data[size:]) if scale_first else (data[-size:], data[:-size])
    scale, bias = np.frombuffer(bytes(fields), scale_dtype).astype(np.float64)
    return _unpack(codes, bits, dim) * scale + bias


def hfp8_values(codes, exponent_bits, bias):
    exponent, fraction = np.divmod(codes.astype(int) % 128, 2 ** (7 - exponent_bits))
    significand = (exponent > 0) + fraction / 2 ** (7 - exponent_bits)
    return np.where(codes >= 128, -1.0, 1.0) * significand * 2.0 ** (np.maximum(exponent, 1) - bias)


def hfp8_bytes(row, exponent_bits, bias, most):
    grid, codes = hfp8_values(np.arange(128), exponent_bits, bias), []
    for value in row.astype(np.float64):
        distances = abs(grid - np.fmin(abs(value), f32(most)))
        nearest = np.flatnonzero(distances == distances.min())
        codes.append(min(nearest, key=lambda code: code % 2) + 128 * np.signbit(value))
    return np.array(codes, np.uint8)


def fp8_bytes(row, format, size):
    """Rows of `size` values, each with its scale, and zero in place of the int32 that follows."""
    exponent_bits, bias, most = {"e4m3": (4, 15, 0.9375), "e5m2": (5, 31, 0.875)}[format]
    data = b""
    for first in range(0, len(row), size):
        part = row[first : first + size].astype(f32)
        scale = f32(most) / (abs(part).max() + f32(1e-20))
        codes = hfp8_bytes(part * scale, exponent_bits, bias, most).tobytes()
        data += codes.ljust(size, b"\0") + scale.tobytes() + bytes(4)
    return np.frombuffer(data, np.uint8)


def msfp_values(row, size, fraction_bits, bias, most):
    values = []
    for first in range(0, len(row), size):
        box = row[first : first + size].astype(np.float64)
        shared = math.frexp(abs(box).max())[1] - 1
        for value in box:
            step = 2.0 ** (shared - fraction_bits + max(0, 1 - bias - (math.frexp(value)[1] - 1)))
            values.append(np.clip(round(value / step) * step, -most, most))
    return values


def served(table, format):
    """What a table reads as, once it is in a serving format."""
    if format == "fp8":
        return hfp8_values(each_row(hfp8_bytes, table, 4, 7, 240), 4, 7)
    if not format.startswith("int"):
        return table.astype(format).astype(np.float64)
    bits, dim = int(format[3:]), table.shape[1]
    rows = each_row(rowwise_bytes, table, bits, "float32" if bits == 8 else "float16", True)
    if bits == 8:
        rows = np.hstack([rows[:, :8].copy().view(f32).astype(np.float16).view(np.uint8), rows[:, 8:]])
    return each_row(rowwise_values, rows, dim, bits, "float16", True)
