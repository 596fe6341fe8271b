"""Copies scattered rows between pinned host memory and a GPU buffer, beside whatever JAX is running.

JAX has one stream for its kernels, so these are compiled and launched without it.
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
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from jaxembed.backends.registry import triton_is_interpreted
from jaxembed.triton import launch
from jaxembed.triton.driver import Driver, Handle

# The link is slow, so a few programs fill it, and the rest of the GPU is left to the step.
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
    """Row `i` of `buffer` is row `rows[i] - first_row` of `host`. A negative `rows[i]` is skipped."""
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        at = first + tl.arange(0, ROWS).to(tl.int64)
        row = tl.load(rows + at, mask=at < count, other=-1).to(tl.int64)
        for start in range(0, WIDTH, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            mask = (row >= 0)[:, None] & (columns < WIDTH)
            far, near = (
                host + (row - first_row)[:, None] * WIDTH + columns,
                buffer + at[:, None] * WIDTH + columns,
            )
            if TO_HOST:
                tl.store(far, tl.load(near, mask=mask), mask=mask)
            else:
                tl.store(near, tl.load(far, mask=mask), mask=mask)


class Pinned(NamedTuple):
    array: np.ndarray  # uint8 [rows, bytes of a row]
    address: int  # for the GPU
    first_row: int  # the number that its first row goes by


class Rows(NamedTuple):
    """A stretch of an int32 array on the device."""

    array: jax.Array
    start: int  # in the flat array
    length: int


class Link:
    """Carries rows one way, for one thread at a time."""

    def __init__(self, device: Any, to_host: bool) -> None:
        self._device, self._to_host = device, to_host
        self._streams: list[Handle] = []

    def copy(
        self, hosts: Sequence[Pinned], buffers: Sequence[jax.Array], rows: Rows, few: bool = False
    ) -> None:
        """Starts copying each column. The arrays must be ready, and be kept until `wait` has returned.

        Args:
          hosts: the columns.
          buffers: one for each, changed in place if they are the target.
          rows: which rows of `hosts` the first of `buffers` are.
          few: whether most of `rows` are negative.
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
            function, shared = _loaded(self._device, row_bytes, self._to_host)
            arguments = *addresses, host.first_row, rows.length, 0, 0  # Triton adds two, for scratch memory
            gpu.launch(self._streams[number], function, grid, 32 * _WARPS, shared, arguments)

    def wait(self) -> None:
        for stream in self._streams:
            _driver(self._device).wait(stream)


def pin(device: Any, array: np.ndarray) -> int:
    """The address at which kernels reach `array`, as long as that object lives."""
    return array.ctypes.data if triton_is_interpreted() else _driver(device).pin(array)


def compile_for(compute_capability: int, row_bytes: int, to_host: bool) -> Any:
    word, constants = _settings(row_bytes, to_host)
    kinds = [f"*i{8 * word}"] * 2 + ["*i32", "i64", "i64"] + ["constexpr"] * len(constants)
    aligned = {(at,): [["tt.divisibility", 16]] for at in (0, 1)}
    source = ASTSource(copy_rows, dict(zip(copy_rows.arg_names, kinds, strict=True)), constants, aligned)
    options = {"num_warps": _WARPS, "num_stages": 1, "enable_fp_fusion": True}
    return triton.compile(source, GPUTarget("cuda", compute_capability, 32), options)


def _settings(row_bytes: int, to_host: bool) -> tuple[int, dict[str, Any]]:
    """The bytes of a word, and the kernel's constants."""
    word = math.gcd(row_bytes, 4)
    columns = min(triton.next_power_of_2(max(row_bytes // word, 1)), 256)
    rows = min(_TILE // columns, 512)
    return word, {"WIDTH": row_bytes // word, "ROWS": rows, "COLUMNS": columns, "TO_HOST": to_host}


@functools.cache
def _driver(device: Any) -> Driver:
    return Driver(device.local_hardware_id)


@functools.cache
def _loaded(device: Any, row_bytes: int, to_host: bool) -> tuple[Handle, int]:
    kernel = compile_for(int(device.compute_capability.replace(".", "")), row_bytes, to_host)
    return _driver(device).load(kernel.asm["cubin"], kernel.metadata.name), kernel.metadata.shared


def _view(address: int, size: int, word: int) -> np.ndarray:
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), f"i{word}")
