"""Copies scattered rows between pinned host memory and a GPU buffer, while JAX runs other work.

JAX has one stream for all its kernels, so this kernel is compiled and launched without JAX.
"""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import triton
import triton.language as tl
from triton.compiler import ASTSource

from jaxembed.backends.registry import compute_capability_of, triton_is_interpreted
from jaxembed.triton import launch, standalone
from jaxembed.triton.driver import Driver, Handle

# A few programs saturate the link to the host, which leaves the rest of the GPU to the training step.
_PROGRAMS = 16
_WARPS = 8
_TILE = 4096  # words


@triton.jit
def copy_rows(
    host: tl.tensor,
    buffer: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TO_HOST: tl.constexpr,
) -> None:
    """Copies between `buffer[i]` and `host[rows[i] - first_row]`, and skips any negative `rows[i]`."""
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        at = first + tl.arange(0, ROWS).to(tl.int64)
        row = tl.load(rows + at, mask=at < count, other=-1).to(tl.int64)
        for start in range(0, WIDTH, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            mask = (row >= 0)[:, None] & (columns < WIDTH)
            on_host, on_device = (
                host + (row - first_row)[:, None] * WIDTH + columns,
                buffer + at[:, None] * WIDTH + columns,
            )
            if TO_HOST:
                tl.store(on_host, tl.load(on_device, mask=mask), mask=mask)
            else:
                tl.store(on_device, tl.load(on_host, mask=mask), mask=mask)


class Pinned(NamedTuple):
    """An array in pinned host memory."""

    array: np.ndarray  # uint8 [rows, bytes of a row]
    address: int  # at which the GPU reaches the array
    first_row: int  # the row number that refers to the array's first row


class Rows(NamedTuple):
    """A slice of an int32 array of row numbers on the device."""

    array: jax.Array
    start: int  # in the flat array
    length: int


class Link:
    """Copies rows in one direction, to the host or from it. Only one thread may use it at a time."""

    def __init__(self, device: Any, to_host: bool) -> None:
        self._device, self._to_host = device, to_host
        self._streams: list[Handle] = []

    def copy(
        self, hosts: Sequence[Pinned], buffers: Sequence[jax.Array], rows: Rows, few: bool = False
    ) -> None:
        """Starts one copy for each host array. The arrays must be ready, and stay alive until `wait` returns.

        Args:
          hosts: the host arrays, such as a table and its optimizer state.
          buffers: a device array for each. They are changed in place when copying from the host.
          rows: for each of the first rows of the buffers, its row in the host arrays.
          few: whether most of `rows` are negative, in which case more programs are launched.
        """
        for number, (host, buffer) in enumerate(zip(hosts, buffers, strict=True)):
            row_bytes = host.array.shape[1]
            addresses = (
                host.address,
                buffer.unsafe_buffer_pointer(),
                rows.array.unsafe_buffer_pointer() + 4 * rows.start,
            )
            word, constants = _settings(row_bytes, self._to_host)
            tiles = -(-rows.length // constants["ROWS"])
            grid = tiles if few else min(tiles, _PROGRAMS)
            if not grid or not row_bytes:
                continue
            if triton_is_interpreted():
                sizes, kinds = (host.array.nbytes, buffer.nbytes, 4 * rows.length), (word, word, 4)
                views = dict(zip(copy_rows.arg_names, map(_view, addresses, sizes, kinds), strict=False))
                launch.interpret_now(
                    copy_rows, (grid,), views, first_row=host.first_row, count=rows.length, **constants
                )
                continue
            gpu = _driver(self._device)
            self._streams += [gpu.stream() for _ in range(number + 1 - len(self._streams))]
            function, binary = _loaded(self._device, row_bytes, self._to_host)
            arguments = *addresses, host.first_row, rows.length, *[0] * binary.unused
            gpu.launch(self._streams[number], function, grid, 32 * _WARPS, binary.shared_bytes, arguments)

    def wait(self) -> None:
        for stream in self._streams:
            _driver(self._device).wait(stream)


def pin(device: Any, array: np.ndarray) -> int:
    """Pins `array` for as long as that object lives, and returns the address at which kernels reach it."""
    return array.ctypes.data if triton_is_interpreted() else _driver(device).pin(array)


def compile_for(compute_capability: int, row_bytes: int, to_host: bool) -> standalone.Binary:
    word, constants = _settings(row_bytes, to_host)
    kinds = [f"*i{8 * word}"] * 2 + ["*i32", "i64", "i64"] + ["constexpr"] * len(constants)
    aligned = {(at,): [["tt.divisibility", 16]] for at in (0, 1)}
    source = ASTSource(copy_rows, dict(zip(copy_rows.arg_names, kinds, strict=True)), constants, aligned)
    return standalone.compile_for(compute_capability, source, _WARPS)


def _settings(row_bytes: int, to_host: bool) -> tuple[int, dict[str, Any]]:
    """Returns the size in bytes of the words that the kernel copies, and the kernel's constants."""
    word = math.gcd(row_bytes, 4)
    columns = min(triton.next_power_of_2(max(row_bytes // word, 1)), 256)
    rows = min(_TILE // columns, 512)
    return word, {"WIDTH": row_bytes // word, "ROWS": rows, "COLUMNS": columns, "TO_HOST": to_host}


@functools.cache
def _driver(device: Any) -> Driver:
    return Driver(device.local_hardware_id)


@functools.cache
def _loaded(device: Any, row_bytes: int, to_host: bool) -> tuple[Handle, standalone.Binary]:
    try:
        binary = compile_for(compute_capability_of(device), row_bytes, to_host)
    except RuntimeError as error:
        raise RuntimeError(
            f"The kernel that copies pinned rows could not be compiled: {error}. Pass pin_memory=False to "
            "TableCache, which is slower."
        ) from error
    return _driver(device).load(binary.code, binary.name), binary


def _view(address: int, size: int, word: int) -> np.ndarray:
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), f"i{word}")
