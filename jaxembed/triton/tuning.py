"""Block shapes for the kernels, as pure functions of shapes and dtypes. Measured on an H100."""

from typing import NamedTuple

WARP = 32
MAX_UPDATE_DIM = 16384  # one program holds a whole row of every array in registers


class PoolConfig(NamedTuple):
    bags: int  # per program
    columns: int  # per program
    unroll: int  # rows of each bag in flight
    warps: int
    prefetch: bool = True
    evict: str = ''


class UpdateConfig(NamedTuple):
    lanes: int  # chunks that a program walks side by side
    chunk: int  # entries per chunk
    unroll: int  # entries of each chunk in flight
    warps: int
    prefetch: bool = True
    evict: str = ''


def power_of_two(x: float) -> int:
    """The smallest power of two that is at least `x`."""
    return 1 << max(-int(-x // 1) - 1, 0).bit_length()


def _rows_per_load(columns: int, itemsize: int) -> int:
    """How many rows a warp covers when each thread loads 16 bytes."""
    return min(max(WARP * 16 // (columns * itemsize), 1), WARP // 2)


def pool_config(dim: int, itemsize: int, ids_per_bag: float) -> PoolConfig:
    columns = min(power_of_two(dim), 256)
    rows = _rows_per_load(columns, itemsize)
    if ids_per_bag < 2:
        return PoolConfig(4 * rows, columns, 1, 1)
    return PoolConfig(2 * rows, columns, 4, 1)


def update_config(dim: int, itemsize: int, entries: int) -> UpdateConfig:
    columns = power_of_two(dim)
    lanes = _rows_per_load(columns, itemsize)
    # Long chunks leave fewer runs unfinished, but a small batch needs short ones to fill the GPU.
    chunk = min(max(power_of_two(entries / (lanes * 16384)), 16), 64)
    return UpdateConfig(lanes, chunk, 4, min(max(columns // 256, 1), 16))


def rows_per_program(columns: int) -> int:
    """For kernels in which each position is handled alone, by four warps."""
    return min(max(2048 // columns, 1), 128)
