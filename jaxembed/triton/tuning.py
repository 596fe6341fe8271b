"""Block shapes for the kernels, as pure functions of shapes. Measured on an H100."""

from typing import NamedTuple

from jaxembed.backends.partitions import WARP


class PoolConfig(NamedTuple):
    lanes: int  # bags that a program sums side by side
    turns: int  # how many such sets of bags a program sums, one after another
    columns: int  # per program
    unroll: int  # rows of each bag in flight


def power_of_two(x: float) -> int:
    """Returns the smallest power of two that is at least `x`."""
    return 1 << max(-int(-x // 1) - 1, 0).bit_length()


def _lanes(columns: int) -> int:
    """Returns how many rows a warp covers when each thread takes four numbers."""
    return min(max(WARP * 4 // columns, 1), WARP // 2)


def pool_config(dim: int, bags: int, ids_per_bag: float) -> PoolConfig:
    columns = min(power_of_two(dim), 256)
    lanes = _lanes(columns)
    if ids_per_bag < 2:
        lanes, turns, unroll = min(max(512 // columns, 1), WARP // 2), 2, 1
    else:
        turns, unroll = 4 if ids_per_bag < 16 else 1, 8 if ids_per_bag >= 12 and columns <= 128 else 4
    # A GPU starts under two programs per nanosecond, which many short bags would outrun.
    return PoolConfig(lanes, turns if bags // lanes >= 100_000 else 1, columns, unroll)


def rows_per_program(columns: int) -> int:
    """Returns how many ids a program of four warps takes, in the kernels that handle each id alone."""
    return min(max(2048 // columns, 1), 128)
